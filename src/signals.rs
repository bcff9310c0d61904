//! Passes the signals that hutch receives on to the command, which is in a session of its own.

use std::os::fd::{AsFd, BorrowedFd};

use isolate::{Target, sys};
use launch::{Cannot, Result};
use nix::{
    sys::{
        signal::{SigSet, Signal, killpg, raise},
        signalfd::{SfdFlags, SignalFd},
    },
    unistd::getpgrp,
};

use crate::{sandbox::Run, terminal::Terminal};

const CAUGHT: [Signal; 16] = [
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTERM,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
    Signal::SIGALRM,
    Signal::SIGABRT,
    Signal::SIGIO,
    Signal::SIGPROF,
    Signal::SIGPWR,
    Signal::SIGVTALRM,
    Signal::SIGXCPU,
    Signal::SIGWINCH,
    Signal::SIGTSTP,
    // It ends the interrupts of a cell, which may be in a guest.
    Signal::SIGURG,
];

pub(crate) struct Signals(SignalFd);

impl Signals {
    pub(crate) fn catch() -> Result<Self> {
        // What nohup has told us to ignore, the command must not get either.
        let is_wanted =
            |signal: &Signal| *signal != Signal::SIGHUP || !sys::signal::is_ignored(*signal as i32);
        let set: SigSet = CAUGHT.into_iter().filter(is_wanted).collect();
        set.thread_block()
            .and_then(|()| {
                SignalFd::with_flags(&set, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)
            })
            .map(Self)
            .cannot("catch signals")
    }

    pub(crate) fn release() -> Result<()> {
        SigSet::from_iter(CAUGHT)
            .thread_unblock()
            .cannot("stop catching signals")
    }

    /// Does what Ctrl-Z would have done, had the terminal not been raw. `pass_on` sees to the rest.
    pub(crate) fn suspend_own_job() -> Result<()> {
        killpg(getpgrp(), Signal::SIGTSTP).cannot("suspend")
    }

    /// For a sandbox with no command to pass them to: the next one, if it asks for the end.
    pub(crate) fn next_fatal(&self) -> Result<Option<i32>> {
        Ok((self.next()?)
            .filter(|signal| ![libc::SIGWINCH, libc::SIGTSTP, libc::SIGURG].contains(signal)))
    }

    fn next(&self) -> Result<Option<i32>> {
        let info = self.0.read_signal().cannot("read a signal")?;
        Ok(info.map(|info| info.ssi_signo as i32))
    }

    pub(crate) fn pass_on(&self, command: &mut impl Foreground) -> Result<()> {
        while let Some(signal) = self.next()? {
            match signal {
                // Nothing may run while its supervisor is stopped.
                libc::SIGTSTP => {
                    command.signal(libc::SIGSTOP, Target::Everything);
                    match command.terminal() {
                        Some(terminal) => terminal.while_given_back(stop_until_continued),
                        None => stop_until_continued(),
                    }
                    command.signal(libc::SIGCONT, Target::Everything);
                }
                libc::SIGWINCH => {
                    let terminal = command.terminal().inspect(|terminal| terminal.resize());
                    // The kernel tells the foreground job of a controlling terminal itself.
                    if !terminal.is_some_and(|terminal| terminal.serves(0)) {
                        command.signal(libc::SIGWINCH, Target::ItsGroup);
                    }
                }
                // A terminal sends these to a whole job.
                libc::SIGINT | libc::SIGQUIT | libc::SIGHUP => {
                    command.signal(signal, Target::ItsGroup)
                }
                _ => command.signal(signal, Target::Command),
            }
        }
        Ok(())
    }
}

/// A command that hutch stands in for in the caller's shell.
pub(crate) trait Foreground {
    fn signal(&mut self, signal: i32, target: Target);
    fn terminal(&self) -> Option<&Terminal>;
}

impl Foreground for Run {
    fn signal(&mut self, signal: i32, target: Target) {
        self.signal(signal, target);
    }

    fn terminal(&self) -> Option<&Terminal> {
        self.hooks.terminal.as_deref()
    }
}

/// Unlike SIGSTOP, this does nothing where no shell could continue us.
fn stop_until_continued() {
    let stop = SigSet::from(Signal::SIGTSTP);
    let _ = raise(Signal::SIGTSTP)
        .and_then(|()| stop.thread_unblock())
        .and_then(|()| stop.thread_block());
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
