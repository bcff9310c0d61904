//! Finds out why the host refused the namespaces. Many causes share one errno, so a cause is
//! named only where the host shows a sign of it.

use std::path::Path;

use isolate::sys;
use nix::errno::Errno;

use super::{apparmor, gvisor_lacks, is_administrator, sysctl_is};
use crate::{
    error::{Error, cause},
    kernel_file,
};

const KINDS: [&str; 7] = ["user", "mnt", "pid", "net", "ipc", "uts", "cgroup"];

fn refusal(what: &str, errno: Errno, why: &str) -> Error {
    Error::unsupported(format!(
        "cannot {what} ({}): {why}, or pass --without namespaces for a weaker sandbox",
        cause(errno)
    ))
}

/// Explains a failure of the clone that starts init, which may also enter a v2 cgroup.
pub(crate) fn clone_refused(errno: Errno, enters_cgroup: bool) -> Error {
    if errno == Errno::ENOTTY {
        let why = gvisor_lacks("pidfds in this version")
            .unwrap_or_else(|| "this kernel has no pidfds; use Linux 5.19 or later".into());
        return Error::unsupported(format!("cannot start a sandbox: {why}"));
    }
    if !enters_cgroup || matches!(errno, Errno::ENOSPC | Errno::EAGAIN | Errno::ENOMEM) {
        return namespaces_refused(errno);
    }
    match sys::process::empty_user_namespace() {
        Err(errno) => return namespaces_refused(errno),
        Ok(probe) => _ = sys::process::reap(Some(probe), true),
    }
    let why = match errno {
        Errno::ENOSYS | Errno::EPERM if is_filtered() => {
            "a seccomp filter, such as a container's, hides clone3; allow that call"
        }
        Errno::ENOSYS | Errno::E2BIG => "this kernel can't start a process there; use Linux 5.19",
        Errno::EPERM => return namespaces_refused(errno),
        _ => "this user may not move processes there; run from a cgroup that is delegated to it",
    };
    Error::unsupported(format!(
        "cannot start the sandbox in its cgroup ({}): {why}, or pass --without cgroup",
        cause(errno)
    ))
}

/// Explains a failure to make a namespace.
pub(crate) fn namespaces_refused(errno: Errno) -> Error {
    let why = match errno {
        Errno::ENOSPC => used_up(),
        Errno::EPERM | Errno::EACCES | Errno::ENOSYS => forbidden(errno),
        Errno::EINVAL => gvisor_lacks("full set of them").unwrap_or_else(|| {
            "this kernel lacks them; use one with CONFIG_USER_NS and CONFIG_PID_NS".into()
        }),
        _ => return Error::setup(format!("cannot start the sandbox's init: {}", cause(errno))),
    };
    refusal("make the sandbox's namespaces", errno, &why)
}

/// Explains a failure to do `action` in a user namespace that the host did let us make.
pub(crate) fn set_up_refused(action: &str, errno: Errno) -> Error {
    match errno {
        Errno::EPERM | Errno::EACCES => refusal(action, errno, &denial()),
        Errno::EROFS => refusal(action, errno, "/proc is read-only; mount it writable"),
        _ => Error::setup(format!("cannot {action}: {}", cause(errno))),
    }
}

/// What denies this process something in its own user namespace, and the fix.
pub fn denial() -> String {
    (apparmor::restriction()
        .or_else(apparmor::confinement)
        .or_else(filter))
    .unwrap_or_else(|| "look for a denial in the kernel's log and lift it".into())
}

/// The kernel refuses a new `/proc` that would show what mounts hide in the caller's.
pub(crate) fn proc_refused(errno: Errno) -> Error {
    let action = "mount the sandbox's /proc";
    let table = kernel_file::read("/proc/self/mountinfo").unwrap_or_default();
    let mut points = kernel_file::mounts(&table).map(|mount| mount.point());
    // The kernel keeps these folders empty, so a mount on them hides nothing.
    let is_empty = |point: &Path| point.ends_with("binfmt_misc") || point.ends_with("nfsd");
    let is_in_proc = |point: &Path| point.parent().is_some_and(|it| it.starts_with("/proc"));
    match points.find(|point| is_in_proc(point) && !is_empty(point)) {
        Some(point) => {
            let point = point.display();
            let why = format!(
                "parts of this container's /proc are masked, such as {point}; unmask it (Docker: \
                 --security-opt systempaths=unconfined; Kubernetes: procMount: Unmasked)"
            );
            refusal(action, errno, &why)
        }
        None => set_up_refused(action, errno),
    }
}

fn used_up() -> String {
    let is_off = |kind: &&str| sysctl_is(&format!("user/max_{kind}_namespaces"), "0");
    match KINDS.into_iter().find(is_off) {
        Some(kind) => format!(
            "the sysctl user.max_{kind}_namespaces is 0; run `sudo sysctl -w \
             user.max_{kind}_namespaces=16384`"
        ),
        None => "the limit on their number or nesting is reached; raise the user.max_*_namespaces \
                 sysctls, on the host too if this is a container"
            .into(),
    }
}

/// In the order in which the kernel asks, except that a filter, which comes first, may be harmless.
fn forbidden(errno: Errno) -> String {
    if errno == Errno::EPERM
        && sysctl_is("kernel/unprivileged_userns_clone", "0")
        && !is_administrator()
    {
        return "the sysctl kernel.unprivileged_userns_clone is 0; run `sudo sysctl -w \
                kernel.unprivileged_userns_clone=1`"
            .into();
    }
    // AppArmor answers EACCES here, and Docker's filter EPERM.
    let by_apparmor = || apparmor::restriction().or_else(apparmor::confinement);
    let sign = match errno {
        Errno::EACCES => by_apparmor().or_else(filter),
        _ => filter().or_else(by_apparmor),
    };
    sign.unwrap_or_else(|| {
        "a chroot or a security module forbids them; leave the chroot, or lift the denial that the \
         kernel's log names"
            .into()
    })
}

fn is_filtered() -> bool {
    kernel_file::field("/proc/self/status", "Seccomp:").is_some_and(|mode| mode == "2")
}

fn filter() -> Option<String> {
    is_filtered().then(|| {
        "this process is under a seccomp filter, and a container's usual one forbids that; lift it \
         (Docker: --security-opt seccomp=unconfined; Kubernetes: a seccompProfile of type \
         Unconfined; systemd: RestrictNamespaces=no)"
            .into()
    })
}
