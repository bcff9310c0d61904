//! What this machine offers, and why it refused something. The diagnoses run only after a
//! failure, for a feature that asks, or for `hutch doctor`, so a plain launch pays nothing for them.

mod apparmor;
mod kernel;
mod refusal;

use std::{
    env,
    ffi::{OsStr, OsString},
    fs,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::PathBuf,
};

use nix::unistd::geteuid;

pub use self::{
    kernel::{gvisor_lacks, kernel_is_before, listener_obstacle, nftables_refused},
    refusal::{clone_refused, namespaces_refused, proc_refused, set_up_refused},
};

/// Whether an orphan is sure to be reaped. A container's PID 1 is often a program that never does.
pub(crate) fn reaps_orphans() -> bool {
    const INITIAL_PID_NAMESPACE: u64 = 0xefff_fffc;
    fs::metadata("/proc/self/ns/pid")
        .is_ok_and(|namespace| namespace.ino() == INITIAL_PID_NAMESPACE)
}

pub fn callers_home() -> Option<PathBuf> {
    let named = env::var_os("HOME").filter(|home| !home.is_empty());
    named.or_else(|| from_passwd(5)).map(PathBuf::from)
}

/// Whether systemd keeps the caller's own manager running when the caller is not logged in.
pub(crate) fn caller_lingers() -> bool {
    from_passwd(0).is_some_and(|name| {
        PathBuf::from("/var/lib/systemd/linger")
            .join(name)
            .is_file()
    })
}

/// A field of the caller's entry. The standard library's way would link libc's name services,
/// which load shared libraries into a static program.
fn from_passwd(index: usize) -> Option<OsString> {
    let (users, uid) = (fs::read("/etc/passwd").ok()?, geteuid().to_string());
    users.split(|&byte| byte == b'\n').find_map(|line| {
        let field = |index| line.split(|&byte| byte == b':').nth(index);
        (field(2)? == uid.as_bytes()).then_some(OsStr::from_bytes(field(index)?).into())
    })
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
