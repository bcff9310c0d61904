//! Lets an ordinary user read what a sandbox left in a layer with mode 000, without changing it.

use std::fs;

use launch::{Cannot, Error, Result, cause};
use nix::{
    sched::{CloneFlags, unshare},
    unistd::{getegid, geteuid},
};

/// Enters a user namespace that maps only the caller, in which modes don't bind it on its own
/// files, on the host's as well. The process must have one thread, and loses this at exec.
pub(crate) fn gain_rights() -> Result<()> {
    let (uid, gid) = (geteuid(), getegid());
    if uid.is_root() {
        return Ok(());
    }
    unshare(CloneFlags::CLONE_NEWUSER).map_err(|error| {
        Error::unsupported(format!(
            "cannot make the user namespace that reading a workspace takes: {}; \
             run \"hutch doctor\"",
            cause(error)
        ))
    })?;
    fs::write("/proc/self/setgroups", "deny")
        .and_then(|()| fs::write("/proc/self/uid_map", format!("{uid} {uid} 1")))
        .and_then(|()| fs::write("/proc/self/gid_map", format!("{gid} {gid} 1")))
        .cannot("map this user into a user namespace (run \"hutch doctor\")")
}
