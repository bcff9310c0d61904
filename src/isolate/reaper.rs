//! A sandbox without namespaces. No kernel ends its processes when init dies, so a reaper stands
//! above init. Both adopt orphans and stay outside Landlock, and whichever is left cleans up.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::{
    errno::Errno,
    fcntl::{OFlag, open},
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{
        prctl,
        signal::{SigSet, Signal},
        signalfd::{SfdFlags, SignalFd},
        stat::Mode,
    },
    unistd::{setsid, write},
};

use crate::{
    Scratch, Setup, Stage,
    failure::{During, Result},
    init, processes,
    ruleset::Rights,
    sys::{self, privileges},
};

/// Makes the reaper kill init and all below it. The reaper itself is never killed.
pub const END_SIGNAL: Signal = Signal::SIGUSR1;

/// The life of the reaper, and of the init that it forks. Both return.
pub(crate) fn keep(setup: &Setup, scratch: &Scratch, channel: BorrowedFd) -> Result<()> {
    // A kill of the caller's process group must leave someone to clean up.
    setsid().during(Stage::Session)?;
    sys::signal::reset_dispositions().during(Stage::Session)?;
    prctl::set_child_subreaper(true).during(Stage::Process)?;
    // SAFETY: the child goes on in this module's code, and `spawn` ends it with `exit`.
    let outcome =
        match unsafe { sys::process::fork(0, setup.cgroup.folder) }.during(Stage::Process)? {
            Some(init) => watch(init.as_fd(), channel),
            None => become_init(&setup.cgroup.entrances)
                .and_then(|()| init::prepare(channel))
                .and_then(|prepared| init::serve(setup, channel, prepared, None)),
        };
    processes::end_all(setup, |_, _| ());
    scratch.remove();
    outcome
}

/// Returns when init has gone, the supervisor has gone, or the supervisor says so.
fn watch(init: BorrowedFd, channel: BorrowedFd) -> Result<()> {
    drop_privileges().during(Stage::Privileges)?;
    let order = SignalFd::with_flags(&SigSet::from(END_SIGNAL), SfdFlags::SFD_CLOEXEC);
    let order = order.during(Stage::Process)?;
    let mut sources = [
        PollFd::new(init, PollFlags::POLLIN),
        PollFd::new(order.as_fd(), PollFlags::POLLIN),
        PollFd::new(channel, PollFlags::empty()),
    ];
    while poll(&mut sources, PollTimeout::NONE) == Err(Errno::EINTR) {}
    Ok(())
}

fn become_init(task_files: &[BorrowedFd]) -> Result<()> {
    for file in task_files {
        write(file, b"0").during(Stage::Cgroup)?;
    }
    prctl::set_child_subreaper(true).during(Stage::Process)?;
    drop_privileges().during(Stage::Privileges)
}

fn drop_privileges() -> nix::Result<()> {
    prctl::set_dumpable(false)?;
    match privileges::capability_count().and_then(|count| privileges::narrow_bounding_set(count, 0))
    {
        // That takes a capability. With no_new_privs not even uid 0 regains one by exec.
        Err(Errno::EPERM) => {}
        result => result?,
    }
    privileges::clear_capabilities()?;
    prctl::set_no_new_privs()
}

/// Puts a command's own process under Landlock. Its rule on `/proc/self` only lasts while somebody
/// holds that folder, which is returned.
pub(crate) fn confine(setup: &Setup) -> Result<OwnedFd> {
    let ruleset = setup.ruleset.ok_or(Errno::ENOSYS).during(Stage::Landlock)?;
    let flags = OFlag::O_PATH | OFlag::O_CLOEXEC;
    let own = open(c"/proc/self", flags, Mode::empty()).during(Stage::Landlock)?;
    (ruleset.allow(own.as_fd(), true, Rights::Read))
        .and_then(|()| sys::landlock::enforce(ruleset.fd.as_fd()))
        .during(Stage::Landlock)?;
    Ok(own)
}
