//! Waiting for a few descriptors, any of which may be absent, until a deadline, and the threads
//! that wait for the rest.

use std::{
    io,
    os::fd::BorrowedFd,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use isolate::sys::signal::AllBlocked;
use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, ppoll},
};

use crate::error::{Cannot, Result};

/// How long a process, or a reader of the output, may take once the end has been decided.
pub const GRACE: Duration = Duration::from_secs(1);

pub type Source<'a> = (BorrowedFd<'a>, PollFlags);

pub fn readable(fd: BorrowedFd) -> Source {
    (fd, PollFlags::POLLIN)
}

pub fn has_passed(deadline: Option<Instant>) -> bool {
    deadline.is_some_and(|deadline| deadline <= Instant::now())
}

/// Which sources are ready. It may return early with none.
pub fn wait_for<const N: usize>(
    sources: [Option<Source>; N],
    deadline: Option<Instant>,
) -> Result<[bool; N]> {
    let mut fds: Vec<_> = sources
        .iter()
        .flatten()
        .map(|&(fd, flags)| PollFd::new(fd, flags))
        .collect();
    let timeout =
        deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()).into());
    match ppoll(&mut fds, timeout, None) {
        Err(Errno::EINTR) => return Ok([false; N]),
        result => result.cannot("watch the sandbox")?,
    };
    let mut ready = fds.iter().map(|fd| fd.any() != Some(false));
    Ok(sources.map(|source| source.is_some() && ready.next() == Some(true)))
}

/// The thread takes none of the program's signals.
pub fn spawn_thread<T: Send + 'static>(
    job: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    let _blocked = AllBlocked::new()?;
    thread::Builder::new().spawn(job)
}
