//! Giving up ids, capabilities and system calls, for the calling thread alone.
//! libc's own wrappers would signal threads that don't exist after clone.

use nix::{Result, errno::Errno};
use seccompiler::sock_filter;

use super::done;

pub fn clear_groups() -> Result<()> {
    set_groups(&[])
}

pub fn set_groups(groups: &[u32]) -> Result<()> {
    // SAFETY: the list is passed with its length.
    done(unsafe { libc::syscall(libc::SYS_setgroups, groups.len(), groups.as_ptr()) })
}

pub fn become_user(uid: u32, gid: u32) -> Result<()> {
    // SAFETY: no memory is passed.
    unsafe {
        done(libc::syscall(libc::SYS_setresgid, gid, gid, gid))?;
        done(libc::syscall(libc::SYS_setresuid, uid, uid, uid))
    }
}

/// Changes the ids that files are reached and made with, and no others.
pub fn use_files_as(uid: u32, gid: u32) -> Result<()> {
    for (call, id) in [(libc::SYS_setfsgid, gid), (libc::SYS_setfsuid, uid)] {
        // SAFETY: no memory is passed. These calls only ever return the id that they found.
        let now = unsafe {
            libc::syscall(call, id);
            libc::syscall(call, id)
        };
        if now as u32 != id {
            return Err(Errno::EPERM);
        }
    }
    Ok(())
}

/// How many capabilities the kernel has, including those that are newer than this program.
pub fn capability_count() -> Result<usize> {
    const SINCE_LINUX_3_16: usize = 38;
    for capability in SINCE_LINUX_3_16..64 {
        // SAFETY: no memory is passed.
        match done(unsafe {
            libc::prctl(libc::PR_CAPBSET_READ, capability, 0usize, 0usize, 0usize)
        }) {
            Err(Errno::EINVAL) => return Ok(capability),
            result => result?,
        }
    }
    Ok(64)
}

/// `kept` has a bit for each capability that stays.
pub(crate) fn narrow_bounding_set(capability_count: usize, kept: u32) -> Result<()> {
    let mut dropped = (0..capability_count).filter(|it| u64::from(kept) >> it & 1 == 0);
    dropped.try_for_each(|capability| {
        // SAFETY: no memory is passed.
        done(unsafe { libc::prctl(libc::PR_CAPBSET_DROP, capability, 0usize, 0usize, 0usize) })
    })
}

pub const CAPABILITY_VERSION: u32 = 0x2008_0522;

/// Empties the effective, permitted and inheritable sets, and with them the ambient one.
pub fn clear_capabilities() -> Result<()> {
    set_capabilities(0)
}

/// Leaves only `kept`, in the effective and permitted sets.
pub(crate) fn set_capabilities(kept: u32) -> Result<()> {
    let (mut header, sets) = ([CAPABILITY_VERSION, 0], [kept, kept, 0, 0, 0, 0]);
    // SAFETY: version 3 takes a two-word header and two three-word sets.
    done(unsafe { libc::syscall(libc::SYS_capset, &mut header, &sets) })
}

/// Makes effective those of the permitted capabilities whose bits are in `mask`, and no others.
pub fn use_capabilities(mask: u64) -> Result<()> {
    let (mut header, mut sets) = ([CAPABILITY_VERSION, 0], [0u32; 6]);
    // SAFETY: both calls take a two-word header and two three-word sets.
    unsafe {
        done(libc::syscall(libc::SYS_capget, &mut header, &mut sets))?;
        (sets[0], sets[3]) = (sets[1] & mask as u32, sets[4] & (mask >> 32) as u32);
        done(libc::syscall(libc::SYS_capset, &mut header, &sets))
    }
}

pub fn install_filter(program: &[sock_filter]) -> Result<()> {
    install_filter_with(0, program).map(drop)
}

/// The result is a new descriptor if `flags` ask for a listener.
pub(super) fn install_filter_with(flags: libc::c_ulong, program: &[sock_filter]) -> Result<i64> {
    let program = libc::sock_fprog {
        len: program.len().try_into().map_err(|_| Errno::E2BIG)?,
        filter: program.as_ptr().cast_mut().cast(),
    };
    let mode = libc::SECCOMP_SET_MODE_FILTER;
    // SAFETY: seccompiler's instruction has the kernel's layout, and the kernel only reads it.
    Errno::result(unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &program) })
}
