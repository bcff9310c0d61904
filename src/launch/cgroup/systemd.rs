//! What systemd's layout means for a sandbox's place. Inside a unit that is not delegated, systemd
//! takes controllers away at its next reload and stops the whole unit for one out-of-memory kill,
//! so no sandbox is ever put there.

use std::{
    ffi::OsStr,
    path::{Path, PathBuf},
    process::{self, Command, Stdio},
    sync::Mutex,
    thread::sleep,
    time::{Duration, Instant, SystemTime},
};

use nix::unistd::geteuid;

use crate::{
    error::{Error, Result, cause},
    kernel_file::read_text,
    mutex::lock,
};

const PATIENCE: Duration = Duration::from_secs(10);

fn name(cgroup: &Path) -> &str {
    cgroup.file_name().and_then(OsStr::to_str).unwrap_or("")
}

/// Whether `cgroup` belongs to one of the kinds of unit that hold a caller.
pub(super) fn is_unit(cgroup: &Path) -> bool {
    name(cgroup).ends_with(".service") || name(cgroup).ends_with(".scope")
}

pub(super) fn is_user_manager(unit: &Path) -> bool {
    name(unit).starts_with("user@")
}

pub(super) fn is_login(unit: &Path) -> bool {
    name(unit).starts_with("session-") && name(unit).ends_with(".scope")
}

/// Whether systemd has marked `unit` as having `Delegate=yes`.
pub(super) fn is_marked_delegated(unit: &Path) -> bool {
    ["user.delegate", "trusted.delegate"].iter().any(|mark| {
        let mut value = [0];
        rustix::fs::getxattr(unit, *mark, &mut value).is_ok() && value == *b"1"
    })
}

/// The cgroup of this user's service manager, if that runs.
pub(super) fn user_manager(mount: &Path) -> PathBuf {
    mount.join(format!(
        "user.slice/user-{0}.slice/user@{0}.service",
        geteuid()
    ))
}

/// Moves this process from its login or system service to a new scope under the user's manager.
/// Their cgroups are root's, and the kernel lets no process in one start a process in another.
pub(super) fn enter_own_scope() -> Result<()> {
    static ONE_THREAD_ASKS: Mutex<()> = Mutex::new(());
    let _asking = lock(&ONE_THREAD_ASKS);
    let arrived = || read_text("/proc/self/cgroup").is_ok_and(|table| table.contains("/user@"));
    if arrived() {
        return Ok(());
    }
    request_scope()?;
    // The reply only says that the job is queued.
    let asked = Instant::now();
    while !arrived() {
        if asked.elapsed() > PATIENCE {
            return Err(no_scope("it did not start the scope"));
        }
        sleep(Duration::from_micros(500));
    }
    Ok(())
}

/// Asks through `busctl`, which comes with systemd: a D-Bus client of our own would make the
/// binary larger, and so every launch slower, on all hosts.
fn request_scope() -> Result<()> {
    let bus = format!("/run/user/{}/bus", geteuid());
    if !Path::new(&bus).exists() {
        return Err(Error::unsupported(
            "this login or service has none of its own, and no user bus to ask systemd for one; \
             install dbus-user-session and log in again",
        ));
    }
    let pid = process::id().to_string();
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let scope = format!("hutch-{pid}-{}.scope", now.subsec_nanos());
    // The caller's PATH may lead to a folder that a sandbox can write.
    let reply = Command::new("busctl")
        .env_clear()
        .env("PATH", "/usr/bin:/bin:/run/current-system/sw/bin")
        .env("DBUS_SESSION_BUS_ADDRESS", format!("unix:path={bus}"))
        .args(["--user", "--quiet", "--timeout=10", "call"])
        .args(["org.freedesktop.systemd1", "/org/freedesktop/systemd1"])
        .args(["org.freedesktop.systemd1.Manager", "StartTransientUnit"])
        .args(["ssa(sv)a(sa(sv))", &scope, "fail", "2"])
        .args(["PIDs", "au", "1", &pid])
        .args(["CollectMode", "s", "inactive-or-failed", "0"])
        .stdin(Stdio::null())
        .output();
    match reply {
        Ok(reply) if !reply.status.success() => {
            let complaint = String::from_utf8_lossy(&reply.stderr);
            Err(no_scope(
                complaint.lines().next().unwrap_or("busctl failed"),
            ))
        }
        // A caller that ignores SIGCHLD is not told the status. The move itself will show.
        Err(error) if error.raw_os_error() != Some(libc::ECHILD) => {
            Err(no_scope(&format!("busctl: {}", cause(error))))
        }
        _ => Ok(()),
    }
}

fn no_scope(why: &str) -> Error {
    Error::unsupported(format!(
        "this login or service has none of its own, and systemd gave none ({why}); \
         start hutch with \"systemd-run --user --scope\", or set Delegate=yes on the service"
    ))
}
