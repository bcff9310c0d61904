//! What this machine offers, and why it refused something. All but `reaps_orphans` runs only
//! after a failure or for `hutch doctor`, so a launch pays nothing for it.

mod apparmor;
mod refusal;
pub(crate) mod trial;

use std::{fs, os::unix::fs::MetadataExt};

pub(crate) use self::refusal::{clone_refused, namespaces_refused, proc_refused, set_up_refused};

/// Whether an orphan is sure to be reaped. A container's PID 1 is often a program that never does.
pub(crate) fn reaps_orphans() -> bool {
    const INITIAL_PID_NAMESPACE: u64 = 0xefff_fffc;
    fs::metadata("/proc/self/ns/pid")
        .is_ok_and(|namespace| namespace.ino() == INITIAL_PID_NAMESPACE)
}

/// Whether a sysctl, named as below `/proc/sys`, exists and has this value.
fn sysctl_is(name: &str, value: &str) -> bool {
    fs::read_to_string(format!("/proc/sys/{name}")).is_ok_and(|text| text.trim() == value)
}

fn is_administrator() -> bool {
    caps::has_cap(
        None,
        caps::CapSet::Effective,
        caps::Capability::CAP_SYS_ADMIN,
    )
    .unwrap_or(false)
}
