//! When a sandbox's wall time and CPU time run out. Any thread may set them anew, and the
//! supervisor's loop holds the sandbox to them.

use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::{Mutex, MutexGuard, OnceLock},
    time::{Duration, Instant},
};

use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::{
    error::{Cannot, Result},
    mutex::lock,
    outcome::Status,
};

pub struct Ends {
    pub timeout_at: Option<Instant>,
    /// The CPU time since the launch at which the limit strikes.
    pub cpu_time: Option<Duration>,
}

pub struct Clocks {
    ends: Mutex<Ends>,
    /// Why the supervisor ended the sandbox, if it did. It is set before any process is killed.
    pub verdict: OnceLock<Status>,
    /// A plain launch has no other thread to hear from.
    news: OnceLock<EventFd>,
}

impl Clocks {
    pub(crate) fn new(ends: Ends) -> Self {
        Self {
            ends: ends.into(),
            verdict: OnceLock::new(),
            news: OnceLock::new(),
        }
    }

    pub fn ends(&self) -> MutexGuard<'_, Ends> {
        lock(&self.ends)
    }

    /// Must come before another thread gets these clocks.
    pub fn share(&self) -> Result<()> {
        if self.news.get().is_none() {
            let news = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
            let _ = self.news.set(news.cannot("watch the limits")?);
        }
        Ok(())
    }

    /// Has the supervisor's loop look at the limits again.
    pub fn ring(&self) {
        let _ = self.news.get().map(|news| news.write(1));
    }

    /// Readable from `ring` until `acknowledge`.
    pub(crate) fn news(&self) -> Option<BorrowedFd<'_>> {
        self.news.get().map(AsFd::as_fd)
    }

    pub(crate) fn acknowledge(&self) {
        let _ = self.news.get().map(EventFd::read);
    }
}
