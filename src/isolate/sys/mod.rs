//! Safe wrappers for the system calls that nix lacks, or wraps with an allocation or a lock.
//! All but `guest`, `resolver` and `Meter::new` allocate nothing, and so may run between clone and exec.

pub mod cores;
mod entry;
pub mod errand;
pub mod fd;
pub mod folder;
pub mod guest;
pub mod image;
pub mod landlock;
pub mod listener;
pub mod mount;
pub mod net;
pub mod privileges;
pub mod process;
pub mod resolver;
pub mod signal;
pub mod terminal;

use std::os::fd::{FromRawFd, OwnedFd, RawFd};

use nix::{Result, errno::Errno};

fn done(result: impl Into<i64>) -> Result<()> {
    match result.into() {
        -1 => Err(Errno::last()),
        _ => Ok(()),
    }
}

pub(crate) fn for_nix(errno: rustix::io::Errno) -> Errno {
    Errno::from_raw(errno.raw_os_error())
}

/// # Safety
/// `result` must come straight from a call that returns -1 or a new descriptor.
unsafe fn new_fd(result: impl Into<i64>) -> Result<OwnedFd> {
    let fd = Errno::result(result.into())?;
    // SAFETY: the caller promises that nothing else owns the descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}

/// Random bytes from the kernel.
pub fn random<const N: usize>() -> Result<[u8; N]> {
    const {
        assert!(
            N <= 256,
            "only requests of up to 256 bytes are never cut short"
        )
    };
    let mut bytes = [0; N];
    // SAFETY: the buffer is writable for the length that is passed.
    done(unsafe { libc::syscall(libc::SYS_getrandom, bytes.as_mut_ptr(), N, 0) })?;
    Ok(bytes)
}
