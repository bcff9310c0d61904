//! An exec parent looks after one command of a live sandbox. It adopts the command's orphans, so
//! the command's whole tree is always the exec parent's descendants, and can be ended apart from
//! the rest.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use nix::sys::{prctl, signalfd::SignalFd};

use crate::{
    Ending, Notice, Setup, Stage,
    failure::{During, Result},
    init::largest_process,
    parent::{self, EXEC_PARENT_EXIT_SIGNAL, Turn},
    sys,
    workload::Workload,
};

/// Forks an exec parent that takes its orders from `channel`. A failure is that command's only.
pub(crate) fn spawn(
    setup: &Setup,
    channel: OwnedFd,
    inits_channel: BorrowedFd,
    children: &SignalFd,
) {
    let channel = channel.as_fd();
    // SAFETY: init has one thread, and the child ends in `exit`.
    let _ = match unsafe { sys::process::fork(EXEC_PARENT_EXIT_SIGNAL as i32, None) }
        .during(Stage::Process)
    {
        Ok(Some(exec_parent)) => Notice::ExecParent.send(channel, &[exec_parent.as_fd()]),
        Err(failure) => Notice::Failed(failure).send(channel, &[]),
        Ok(None) => {
            // The supervisor must notice when init dies, even if an exec parent outlives it.
            // SAFETY: the exec parent never returns to this descriptor's owner.
            drop(unsafe { OwnedFd::from_raw_fd(inits_channel.as_raw_fd()) });
            if let Err(failure) = keep(setup, channel, children) {
                let _ = Notice::Failed(failure).send(channel, &[]);
            }
            // What the command left running stays ours, and is not taken for a stray.
            while sys::process::reap(None, true).is_ok() {}
            sys::process::exit(0)
        }
    };
}

fn keep(setup: &Setup, channel: BorrowedFd, children: &SignalFd) -> Result<()> {
    prctl::set_child_subreaper(true).during(Stage::Process)?;
    let Some(workload) = Workload::receive(channel)? else {
        return Ok(());
    };
    let command = workload.start(setup, None)?;
    Notice::Started.send(channel, &[]).during(Stage::Channel)?;
    loop {
        match parent::next_turn(channel, children, Some(command))? {
            Turn::Exited {
                wait_status,
                lingers,
            } => {
                let ending = Ending {
                    lingers,
                    largest_process: largest_process(),
                    ..Ending::of(wait_status)
                };
                return Notice::Ended(ending)
                    .send(channel, &[])
                    .during(Stage::Channel);
            }
            Turn::Asked(..) | Turn::Alone => {}
            Turn::Abandoned => return Ok(()),
        }
    }
}
