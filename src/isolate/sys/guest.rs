//! What a microVM's agent and its stand-ins need.

use std::{
    fs::File,
    io::{self, Write},
    os::{
        fd::{AsFd, AsRawFd, OwnedFd, RawFd},
        unix::process::CommandExt,
    },
    process::Command,
};

use nix::{Result, sys::prctl, unistd::setsid};

use super::{done, new_fd, privileges, terminal};

const RNDADDENTROPY: u32 = 0x4008_5203;
const RNDRESEEDCRNG: u32 = 0x5207;

/// A copy of a descriptor that this process was started with. Its children get neither.
pub fn inherited(number: RawFd) -> Result<OwnedFd> {
    // SAFETY: neither call touches memory, and the second returns a new descriptor.
    unsafe {
        done(libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC))?;
        new_fd(libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 0))
    }
}

/// The processor's count of cycles, at a constant rate. Only x86_64 has guests.
pub fn cycles() -> u64 {
    // SAFETY: every x86_64 processor has the instruction, and it touches no memory.
    #[cfg(target_arch = "x86_64")]
    return unsafe { std::arch::x86_64::_rdtsc() };
    #[cfg(not(target_arch = "x86_64"))]
    0
}

/// Has all of the kernel's later random numbers depend on `seed`.
pub fn reseed(seed: &[u8; 32]) -> io::Result<()> {
    #[repr(C)]
    struct Entropy(i32, i32, [u8; 32]);
    let (device, entropy) = (File::open("/dev/urandom")?, Entropy(256, 32, *seed));
    // SAFETY: the first request reads two ints and as many bytes as the second of them says, and
    // the second reads nothing.
    unsafe {
        done(libc::ioctl(
            device.as_raw_fd(),
            RNDADDENTROPY as _,
            &entropy,
        ))?;
        Ok(done(libc::ioctl(device.as_raw_fd(), RNDRESEEDCRNG as _))?)
    }
}

/// Has the command join a cgroup by its file of `members`, lead a session, and take on `ids`: a
/// uid, a gid and the groups.
pub fn settle(command: &mut Command, mut members: File, ids: Vec<u32>, is_on_terminal: bool) {
    let input = io::stdin();
    let settle = move || {
        members.write_all(b"0")?;
        setsid()?;
        if is_on_terminal {
            terminal::take_control(input.as_fd())?;
        }
        let [uid, gid, groups @ ..] = &ids[..] else {
            return Err(io::ErrorKind::InvalidInput.into());
        };
        privileges::set_groups(groups)?;
        privileges::become_user(*uid, *gid)?;
        super::signal::unblock_all()?;
        Ok(prctl::set_no_new_privs()?)
    };
    // SAFETY: it only makes system calls, and allocates nothing.
    unsafe { command.pre_exec(settle) };
}
