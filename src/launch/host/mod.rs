//! What this machine offers, and why it refused something. The diagnoses run only after a
//! failure, for a feature that asks, or for `hutch doctor`, so a plain launch pays nothing.

mod apparmor;
mod refusal;

use std::{
    env,
    ffi::{OsStr, OsString},
    fs, io,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
};

use caps::{CapSet, Capability};
use nix::unistd::geteuid;

pub use self::refusal::denial;
pub(crate) use self::refusal::{clone_refused, namespaces_refused, proc_refused, set_up_refused};
use crate::error::{Cannot, Result};

/// gVisor gives this as the build date of the kernel that it stands in for.
const GVISORS_DATE: &str = "Sun Jan 10 15:06:54 PST 2016";

pub fn kernel_version() -> String {
    fs::read_to_string("/proc/version").unwrap_or_default()
}

/// The cause and the fix, if this is gVisor. No option of Linux helps there.
pub fn gvisor_lacks(what: &str) -> Option<String> {
    (kernel_version().contains(GVISORS_DATE)).then(|| {
        format!("this host is gVisor, which has no {what}; use a runtime with a Linux kernel")
    })
}

/// Goes by the number, so a distribution may have brought a later feature back to it.
pub(crate) fn kernel_is_before(major: u32, minor: u32) -> bool {
    let version = kernel_version();
    let release = version.split(' ').nth(2).unwrap_or_default();
    let numbers: Vec<u32> = release.split('.').map_while(|it| it.parse().ok()).collect();
    numbers.len() >= 2 && (numbers[0], numbers[1]) < (major, minor)
}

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
    from_passwd(0).is_some_and(|name| Path::new("/var/lib/systemd/linger").join(name).is_file())
}

/// A field of the caller's entry. The standard library's way would link libc's name services,
/// which load shared libraries into a static program.
pub fn from_passwd(index: usize) -> Option<OsString> {
    let (users, uid) = (fs::read("/etc/passwd").ok()?, geteuid().to_string());
    users.split(|&byte| byte == b'\n').find_map(|line| {
        let field = |index| line.split(|&byte| byte == b':').nth(index);
        (field(2)? == uid.as_bytes()).then_some(OsStr::from_bytes(field(index)?).into())
    })
}

/// Whether a sysctl, named as below `/proc/sys`, exists and has this value.
pub fn sysctl_is(name: &str, value: &str) -> bool {
    fs::read_to_string(format!("/proc/sys/{name}")).is_ok_and(|text| text.trim() == value)
}

pub(crate) fn has(capability: Capability) -> Result<bool> {
    let held = caps::has_cap(None, CapSet::Effective, capability);
    held.map_err(io::Error::other)
        .cannot("read this process's capabilities")
}

fn is_administrator() -> bool {
    has(Capability::CAP_SYS_ADMIN).unwrap_or(false)
}
