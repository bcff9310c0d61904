//! What this machine offers, and why it refused something.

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
