//! What init and an exec parent have in common as a command's parent: they reap, pass signals on,
//! and tell when the command has stopped.

use std::os::fd::{AsFd, BorrowedFd};

use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{
        signal::{SigSet, Signal},
        signalfd::{SfdFlags, SignalFd},
        wait::{Id, WaitPidFlag, WaitStatus, waitid},
    },
    unistd::Pid,
};

use crate::{
    Notice, Request, Stage, Target,
    failure::{During, Result},
    sys::{self, fd::Passed},
};

/// What an exec parent's exit sends to init. The kernel resets this to SIGCHLD for every orphan, so
/// no other child of init can pass for an exec parent.
pub const EXEC_PARENT_EXIT_SIGNAL: Signal = Signal::SIGURG;

#[derive(Clone, Copy)]
pub(crate) struct Command {
    pub(crate) pid: Pid,
    pub(crate) on_terminal: bool,
}

pub(crate) enum Turn {
    /// The command has ended. It `lingers` if it ended by itself and left processes running.
    Exited { wait_status: i32, lingers: bool },
    /// With no command, the last child has been reaped.
    Alone,
    /// A request that is about more than the command.
    Asked(Request, Passed),
    /// The supervisor has closed the channel.
    Abandoned,
}

/// Readable when a child of whoever reads it has changed state.
pub(crate) fn watch_children() -> Result<SignalFd> {
    let signals = SigSet::from(Signal::SIGCHLD) | EXEC_PARENT_EXIT_SIGNAL;
    SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC).during(Stage::Process)
}

/// What a parent waits for.
pub(crate) fn sources<'a>(channel: BorrowedFd<'a>, children: &'a SignalFd) -> [PollFd<'a>; 2] {
    [channel, children.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN))
}

pub(crate) fn next_turn(
    channel: BorrowedFd,
    children: &SignalFd,
    command: Option<Command>,
) -> Result<Turn> {
    loop {
        let mut sources = sources(channel, children);
        match poll(&mut sources, PollTimeout::NONE) {
            Err(Errno::EINTR) => continue,
            result => result.during(Stage::Channel)?,
        };
        if sources[1].any() == Some(true) {
            children.read_signal().during(Stage::Process)?;
            if let Some(turn) = reap(command) {
                return Ok(turn);
            }
            if command.is_some_and(|command| command.on_terminal && has_stopped(command.pid)) {
                // A supervisor that is slow to listen has no use for more of these.
                let _ = Notice::Stopped.send(channel, &[]);
            }
        }
        if sources[0].any() == Some(true) {
            // A signal only fails when nobody is left to get it.
            let _ = match (Request::receive(channel).during(Stage::Channel)?, command) {
                (Some((Request::Signal(signal, Target::Command), _)), Some(command)) => {
                    sys::process::kill(command.pid.as_raw(), signal)
                }
                (Some((Request::Signal(signal, Target::ItsGroup), _)), Some(command)) => {
                    sys::process::kill(-command.pid.as_raw(), signal)
                }
                (Some((request, fds)), _) => return Ok(Turn::Asked(request, fds)),
                (None, _) => return Ok(Turn::Abandoned),
            };
        }
    }
}

/// Reaps the children that have ended.
fn reap(command: Option<Command>) -> Option<Turn> {
    let mut found = None;
    let has_more = loop {
        match sys::process::reap(None, false) {
            Ok(Some((pid, status))) if command.is_some_and(|it| it.pid == pid) => {
                found = Some(status)
            }
            Ok(Some(_)) => {}
            result => break result.is_ok(),
        }
    };
    let Some(wait_status) = found else {
        return (!has_more).then_some(Turn::Alone);
    };
    let lingers = has_more && !is_kill(wait_status);
    Some(Turn::Exited {
        wait_status,
        lingers,
    })
}

fn has_stopped(command: Pid) -> bool {
    let change = waitid(
        Id::Pid(command),
        WaitPidFlag::WSTOPPED | WaitPidFlag::WNOHANG,
    );
    matches!(change, Ok(WaitStatus::Stopped(..)))
}

/// The signals with which a user asks for the end.
pub const INTERRUPTS: [i32; 4] = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT];

/// Whether a wait status shows that somebody wanted the process ended.
pub fn is_kill(wait_status: i32) -> bool {
    let signal = libc::WTERMSIG(wait_status);
    libc::WIFSIGNALED(wait_status) && (signal == libc::SIGKILL || INTERRUPTS.contains(&signal))
}
