//! What this machine offers, and why it refused something.

use std::{fs, os::unix::fs::MetadataExt};

use nix::errno::Errno;

use crate::error::{Error, cause};

/// Explains a failure to make the namespaces.
pub(crate) fn namespaces_refused(errno: Errno) -> Error {
    match errno {
        Errno::EPERM | Errno::EACCES | Errno::ENOSPC | Errno::EINVAL | Errno::ENOSYS => {
            Error::unsupported(format!(
                "this host refuses user namespaces ({}); check the user.max_user_namespaces sysctl",
                cause(errno)
            ))
        }
        _ => Error::setup(format!("cannot start the sandbox's init: {}", cause(errno))),
    }
}

/// Whether an orphan is sure to be reaped. A container's PID 1 is often a program that never does.
pub(crate) fn reaps_orphans() -> bool {
    const INITIAL_PID_NAMESPACE: u64 = 0xefff_fffc;
    fs::metadata("/proc/self/ns/pid")
        .is_ok_and(|namespace| namespace.ino() == INITIAL_PID_NAMESPACE)
}
