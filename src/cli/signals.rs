//! Passes the signals that hutch receives on to the command, which is in a session of its own.

use std::os::fd::{AsFd, BorrowedFd};

use nix::sys::{
    signal::{SigSet, Signal, raise},
    signalfd::{SfdFlags, SignalFd},
};

use crate::{
    child::Target,
    error::{Cannot, Result},
    supervisor::Run,
    sys,
};

const CAUGHT: [Signal; 9] = [
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTERM,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
    Signal::SIGALRM,
    Signal::SIGWINCH,
    Signal::SIGTSTP,
];

pub(super) struct Signals(SignalFd);

impl Signals {
    pub(super) fn catch() -> Result<Self> {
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

    pub(super) fn release() -> Result<()> {
        SigSet::from_iter(CAUGHT)
            .thread_unblock()
            .cannot("stop catching signals")
    }

    pub(super) fn pass_on(&self, run: &mut Run) -> Result<()> {
        while let Some(info) = self.0.read_signal().cannot("read a signal")? {
            match info.ssi_signo as i32 {
                // Nothing may run while its supervisor is stopped.
                libc::SIGTSTP => {
                    run.signal(libc::SIGSTOP, Target::Everything);
                    raise(Signal::SIGSTOP).cannot("suspend")?;
                    run.signal(libc::SIGCONT, Target::Everything);
                }
                // A terminal sends these to a whole job.
                signal @ (libc::SIGINT | libc::SIGQUIT | libc::SIGHUP | libc::SIGWINCH) => {
                    run.signal(signal, Target::ItsGroup);
                }
                signal => run.signal(signal, Target::Command),
            }
        }
        Ok(())
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
