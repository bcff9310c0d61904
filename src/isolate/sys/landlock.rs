//! The Landlock calls that run after clone, where the landlock crate would allocate.

use std::os::fd::{AsRawFd, BorrowedFd};

use nix::{Result, errno::Errno};

use super::done;

/// The kernel's Landlock ABI version.
pub fn abi() -> Result<i32> {
    const ASK_VERSION: u32 = 1;
    let call = libc::SYS_landlock_create_ruleset;
    // SAFETY: with this flag the kernel reads no attribute.
    let abi = unsafe { libc::syscall(call, 0usize, 0usize, ASK_VERSION) };
    Errno::result(abi).map(|abi| abi as i32)
}

pub fn allow(ruleset: BorrowedFd, beneath: BorrowedFd, rights: u64) -> Result<()> {
    const PATH_BENEATH: u32 = 1;
    #[repr(C, packed)]
    struct Rule(u64, i32);
    let (ruleset, rule) = (ruleset.as_raw_fd(), Rule(rights, beneath.as_raw_fd()));
    // SAFETY: `Rule` has the layout of landlock_path_beneath_attr.
    done(unsafe { libc::syscall(libc::SYS_landlock_add_rule, ruleset, PATH_BENEATH, &rule, 0) })
}

pub fn enforce(ruleset: BorrowedFd) -> Result<()> {
    // SAFETY: no memory is passed.
    done(unsafe { libc::syscall(libc::SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0) })
}
