//! Whether this host lets a sandbox have a seccomp listener, which holding system calls takes.

use std::thread;

use isolate::sys;
use launch::host::{gvisor_lacks, kernel_version};
use nix::{errno::Errno, sys::prctl};

/// Why no system call can be held here, and the fix. Any other failure is left to the launch.
pub(crate) fn obstacle() -> Option<String> {
    if sys::listener::is_surely_available() {
        return None;
    }
    // The filter stays on the thread that installs it.
    let attempt = || prctl::set_no_new_privs().and_then(|()| sys::listener::try_one());
    let answer = thread::Builder::new().spawn(attempt).ok()?.join().ok()?;
    match answer.err()? {
        Errno::EBUSY if kernel_version().contains("microsoft") => Some(
            "WSL's mirrored networking holds the one seccomp listener that a process may have; set \
             networkingMode=nat in .wslconfig and run `wsl --shutdown`"
                .into(),
        ),
        Errno::EBUSY => Some(
            "a container or sandbox around hutch holds the one seccomp listener that a process may \
             have; switch off its interception of system calls, or run hutch outside it"
                .into(),
        ),
        Errno::EINVAL => Some(gvisor_lacks("seccomp listeners").unwrap_or_else(|| {
            "this kernel has no seccomp listeners; use Linux 5.19 or later".into()
        })),
        _ => None,
    }
}
