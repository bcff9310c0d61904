//! Signals all of a sandbox's processes. Without a pid namespace the host's are in reach too, so a
//! process is only signalled once it is known to descend from this one.

use std::os::fd::{AsFd, OwnedFd};

use nix::{
    errno::Errno,
    fcntl::{OFlag, open, openat},
    sys::stat::Mode,
    unistd::{Pid, getpid, read},
};

use crate::{
    Setup,
    sys::{self, folder::short_path, process::has_child},
};

/// The kernel's highest process id.
const MAX_PID: i32 = 1 << 22;
/// Bounds the climb from a process to its ancestors.
const MAX_DEPTH: usize = 4096;

/// Passes `signal` to every process but init.
pub(crate) fn signal_all(setup: &Setup, signal: i32) {
    if !has_child(None) {
        return;
    }
    if setup.has_namespaces() {
        // It only fails when nobody is left to signal.
        let _ = sys::process::kill_namespace(signal);
        return;
    }
    let own = getpid();
    each_process(|pid| {
        // The descriptor keeps naming this process, even if its id is given to another.
        if let Ok(process) = folder_of(pid)
            && descends_from(&process, own)
        {
            let _ = sys::process::signal(process.as_fd(), signal);
        }
    });
}

/// Kills and reaps every process but init, and tells `reaped` each one's wait status.
pub(crate) fn end_all(setup: &Setup, mut reaped: impl FnMut(Pid, i32)) {
    if setup.has_namespaces() {
        signal_all(setup, libc::SIGKILL);
        while let Ok(Some((pid, status))) = sys::process::reap(None, true) {
            reaped(pid, status);
        }
        return;
    }
    // The children of the killed become ours, so each round takes a generation or more.
    while has_child(None) {
        let mut found = false;
        each_process(|pid| found |= kill_if_child(pid));
        if !found {
            // With hidepid, /proc leaves out a process that has made itself undumpable.
            (2..=MAX_PID).for_each(|pid| found |= kill_if_child(Pid::from_raw(pid)));
        }
        while let Ok(Some((pid, status))) = sys::process::reap(None, std::mem::take(&mut found)) {
            reaped(pid, status);
        }
    }
}

/// A child's id, and that of a group it has made, stay its own until we reap it.
fn kill_if_child(pid: Pid) -> bool {
    let is_child = has_child(Some(pid));
    if is_child {
        let _ = sys::process::kill(-pid.as_raw(), libc::SIGKILL);
        let _ = sys::process::kill(pid.as_raw(), libc::SIGKILL);
    }
    is_child
}

fn each_process(mut visit: impl FnMut(Pid)) {
    let _ = sys::folder::each_name(c"/proc", |name| _ = parse(name).map(&mut visit));
}

fn parse(digits: &[u8]) -> Option<Pid> {
    str::from_utf8(digits).ok()?.parse().ok().map(Pid::from_raw)
}

fn folder_of(pid: Pid) -> nix::Result<OwnedFd> {
    let buffer = &mut [0; 48];
    let path = short_path(buffer, format_args!("/proc/{pid}"));
    open(path, OFlag::O_DIRECTORY | OFlag::O_CLOEXEC, Mode::empty())
}

fn descends_from(process: &OwnedFd, ancestor: Pid) -> bool {
    let mut parent = parent_of(process);
    for _ in 0..MAX_DEPTH {
        match parent {
            Ok(pid) if pid == ancestor => return true,
            Ok(pid) => parent = folder_of(pid).and_then(|folder| parent_of(&folder)),
            Err(_) => break,
        }
    }
    false
}

fn parent_of(process: &OwnedFd) -> nix::Result<Pid> {
    let mut buffer = [0; 256];
    let stat = openat(process, c"stat", OFlag::O_CLOEXEC, Mode::empty())?;
    let length = read(stat, &mut buffer)?;
    // The line is "PID (NAME) STATE PARENT ...", and the name may hold anything.
    let line = buffer.get(..length).unwrap_or_default();
    let rest = line.rsplit(|&byte| byte == b')').next();
    let parent = rest.and_then(|rest| rest.split(|&byte| byte == b' ').nth(2));
    parent.and_then(parse).ok_or(Errno::EPROTO)
}
