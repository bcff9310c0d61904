//! Starts an init whose namespaces lie inside a template's, so that the template can fork into them.
//!
//! A process can only make a pid namespace below the one that it was born in. So one go-between
//! joins the template's namespaces, and a second, born there, clones init. Both share the
//! supervisor's memory while it waits, and all three are its children.

use std::{
    convert::Infallible,
    fs,
    os::fd::{AsFd, AsRawFd},
    sync::Mutex,
};

use nix::{
    Result,
    errno::Errno,
    fcntl::{OFlag, openat},
    sched::{CloneFlags, setns},
    sys::{prctl, stat::Mode},
    unistd::Pid,
};

use crate::{
    NAMESPACES, Nest, Setup, namespaces, root,
    sys::{
        self,
        folder::short_path,
        process::{Forked, Stack},
    },
};

/// init lives on its copy of the second.
static STACKS: Mutex<(Stack<{ 64 * 1024 }>, Stack<{ 512 * 1024 }>)> =
    Mutex::new((Stack::new(), Stack::new()));
const SHARED: i32 = libc::CLONE_VFORK | libc::CLONE_FILES;
/// The sandbox's user is the template's.
const SAME_USER: &[u8] = b"1000 1000 1";

/// All signals must be blocked. init's id maps are written when this returns.
pub(crate) fn spawn(
    setup: &Setup,
    nest: &Nest,
    be_init: impl Fn() -> Infallible,
) -> Result<Forked> {
    let stacks = STACKS.lock().map_err(|_| Errno::EINVAL)?;
    let (mut init, mut mapped, mut second) = (None, Err(Errno::ECHILD), Err(Errno::ECHILD));
    let mut clone_init = || {
        // SAFETY: the child only runs this crate's code, which never returns.
        mapped = match unsafe { sys::process::fork(NAMESPACES | libc::CLONE_PARENT, None) } {
            Ok(None) => match be_init() {},
            Ok(Some(made)) => write_maps(nest, init.insert(made).pid),
            Err(errno) => Err(errno),
        }
    };
    let mut join = || {
        second = enter(setup, nest).and_then(|()| {
            let flags = SHARED | libc::CLONE_PARENT;
            // SAFETY: the job only makes system calls, signals are blocked, the lock keeps the
            // stack for it, and CLONE_VFORK waits for its exit.
            unsafe { sys::process::share_memory(flags, &stacks.1, &mut clone_init) }
        })
    };
    // SAFETY: as above.
    let first = unsafe { sys::process::share_memory(SHARED, &stacks.0, &mut join) }?;
    sys::process::reap(Some(first), true)?;
    sys::process::reap(Some(second?), true)?;
    let mut init = init.ok_or(mapped.err().unwrap_or(Errno::ECHILD))?;
    // The clone told its number in the template's namespace.
    init.pid = our_number_for(&init)?;
    if let Err(errno) = mapped {
        init.signal(libc::SIGKILL)?;
        sys::process::reap(Some(init.pid), true)?;
        return Err(errno);
    }
    Ok(init)
}

fn enter(setup: &Setup, nest: &Nest) -> Result<()> {
    setns(nest.user, CloneFlags::CLONE_NEWUSER)?;
    setns(nest.pid, CloneFlags::CLONE_NEWPID)?;
    // Only a mapped user can make a user namespace.
    namespaces::become_user(setup)?;
    // That has changed this for the supervisor too, and would leave init's maps to root.
    prctl::set_dumpable(true)
}

fn write_maps(nest: &Nest, init: Pid) -> Result<()> {
    ["uid_map", "gid_map"].into_iter().try_for_each(|map| {
        let buffer = &mut [0; 48];
        let path = short_path(buffer, format_args!("{init}/{map}"));
        let flags = OFlag::O_WRONLY | OFlag::O_CLOEXEC;
        root::fill(openat(nest.proc, path, flags, Mode::empty())?, SAME_USER)
    })
}

fn our_number_for(process: &Forked) -> Result<Pid> {
    let facts = fs::read_to_string(format!("/proc/self/fdinfo/{}", process.as_fd().as_raw_fd()));
    let facts = facts.map_err(|_| Errno::ESRCH)?;
    let number = facts.lines().find_map(|line| line.strip_prefix("Pid:\t"));
    let number = number.and_then(|it| it.parse().ok()).filter(|&it| it > 0);
    number.map(Pid::from_raw).ok_or(Errno::ESRCH)
}
