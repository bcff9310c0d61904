//! PID 1 of a sandbox: it starts the command, passes signals on and reaps. When it exits, the
//! kernel ends every other process, so it exits as soon as the supervisor is gone.

use std::{
    ffi::{CStr, CString},
    os::fd::{AsFd, BorrowedFd},
    time::Duration,
};

use nix::{
    errno::Errno,
    fcntl::{OFlag, open},
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{
        resource::{UsageWho, getrusage},
        signal::{SigSet, Signal},
        signalfd::{SfdFlags, SignalFd},
        stat::Mode,
        statfs::statfs,
        time::TimeValLike,
        wait::{Id, WaitPidFlag, WaitStatus, waitid},
    },
    unistd::{Pid, write},
};

use super::{
    Ending, Notice, Request, Stage, Target,
    failure::{During, Result},
    tree,
    workload::Workload,
};
use crate::{cgroup::Cgroup, plan::Plan, sys};

pub(super) struct Prepared {
    deaths: SignalFd,
    workload: Workload,
}

pub(super) fn prepare(channel: BorrowedFd) -> Result<Prepared> {
    let deaths = SignalFd::with_flags(&SigSet::from(Signal::SIGCHLD), SfdFlags::SFD_CLOEXEC);
    Ok(Prepared {
        deaths: deaths.during(Stage::Process)?,
        workload: Workload::receive(channel)?,
    })
}

pub(super) fn serve(plan: &Plan, channel: BorrowedFd, prepared: Prepared) -> Result<()> {
    let Prepared { deaths, workload } = prepared;
    let on_terminal = workload.on_terminal;
    let command = workload.start(plan)?;
    Notice::Started.send(channel, &[]).during(Stage::Channel)?;

    let mut wait_status = None;
    while wait_status.is_none() {
        let mut sources = [channel, deaths.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        match poll(&mut sources, PollTimeout::NONE) {
            Err(Errno::EINTR) => continue,
            result => result.during(Stage::Channel)?,
        };
        if sources[1].any() == Some(true) {
            deaths.read_signal().during(Stage::Process)?;
            wait_status = reap(command);
            if on_terminal && has_stopped(command) {
                // A supervisor that is slow to listen has no use for more of these.
                let _ = Notice::Stopped.send(channel, &[]);
            }
        }
        if sources[0].any() == Some(true) {
            match Request::receive(channel).during(Stage::Channel)? {
                Some((Request::Signal(signal, target), _)) => {
                    pass_on(plan, signal, target, command)
                }
                Some(_) => break,
                None => return Ok(()),
            }
        }
    }

    let mut killed_status = None;
    tree::end_all(plan, |pid, status| {
        if pid == command {
            killed_status = Some(status);
        }
    });
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN).during(Stage::Process)?;
    let new_entries =
        |(folder, planned): &(CString, u64)| visible_entries(folder).saturating_sub(*planned);
    let ending = Ending {
        wait_status: wait_status.or(killed_status).unwrap_or(libc::SIGKILL),
        cpu_time: Duration::from_micros(
            (usage.user_time() + usage.system_time()).num_microseconds() as u64,
        ),
        dropped_entries: plan.disposable_cwd.as_ref().map_or(0, new_entries),
        scratch_is_full: plan.enforced.limits.disk.is_some() && scratch_is_full(),
    };
    for exit in plan.cgroup.iter().flat_map(Cgroup::exits) {
        write(exit, b"0").during(Stage::Cgroup)?;
    }
    Notice::Ended(ending)
        .send(channel, &[])
        .during(Stage::Channel)?;
    // Exiting keeps a core busy, so it waits until the supervisor has finished.
    while let Ok(Some(_)) = Request::receive(channel) {}
    Ok(())
}

fn pass_on(plan: &Plan, signal: i32, target: Target, command: Pid) {
    let target = match target {
        Target::Command => command.as_raw(),
        Target::ItsGroup => -command.as_raw(),
        Target::Everything => return tree::signal_all(plan, signal),
    };
    // It only fails when nobody is left to signal.
    let _ = sys::process::kill(target, signal);
}

/// Reaps the children that have ended. Returns the command's wait status.
fn reap(command: Pid) -> Option<i32> {
    let mut found = None;
    while let Ok(Some((pid, status))) = sys::process::reap(None, false) {
        if pid == command {
            found = Some(status);
        }
    }
    found
}

fn has_stopped(command: Pid) -> bool {
    let change = waitid(
        Id::Pid(command),
        WaitPidFlag::WSTOPPED | WaitPidFlag::WNOHANG,
    );
    matches!(change, Ok(WaitStatus::Stopped(..)))
}

/// Caches and settings start with a dot, and nobody misses those.
fn visible_entries(folder: &CStr) -> u64 {
    let mut count = 0;
    let _ = open(folder, OFlag::O_DIRECTORY | OFlag::O_CLOEXEC, Mode::empty()).and_then(|folder| {
        sys::fd::each_name(folder.as_fd(), |name| {
            count += u64::from(!name.starts_with(b"."));
            true
        })
    });
    count
}

fn scratch_is_full() -> bool {
    statfs(c"/dev/shm").is_ok_and(|space| {
        space.blocks() > 0 && (space.blocks_free() == 0 || space.files_free() == 0)
    })
}
