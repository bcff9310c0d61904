//! A list of grants with a thread that takes each away when its time is up. Paths and hosts have
//! one each, so that neither waits for the other.

use std::{
    sync::{
        Condvar, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use launch::lock;

pub(super) struct Timed<T> {
    list: Mutex<T>,
    changed: Condvar,
    is_closed: AtomicBool,
}

impl<T> Timed<T> {
    pub(super) fn new(list: T) -> Self {
        Self {
            list: list.into(),
            changed: Condvar::new(),
            is_closed: false.into(),
        }
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, T> {
        lock(&self.list)
    }

    /// Like `lock`, and the thread looks at the list again afterwards.
    pub(super) fn change(&self) -> MutexGuard<'_, T> {
        let list = self.lock();
        self.changed.notify_all();
        list
    }

    /// Ends the thread.
    pub(super) fn close(&self) {
        let _list = self.change();
        self.is_closed.store(true, Relaxed);
    }

    /// The life of the thread. `next` finds the earliest expiry, and the index of its grant.
    pub(super) fn watch(
        &self,
        next: impl Fn(&T) -> Option<(Instant, usize)>,
        expire: impl Fn(&mut T, usize),
    ) {
        let mut list = self.lock();
        while !self.is_closed.load(Relaxed) {
            match next(&list).map(|(at, index)| (at - Instant::now(), index)) {
                Some((Duration::ZERO, index)) => expire(&mut list, index),
                due => {
                    let left = due.map_or(Duration::MAX, |(left, _)| left);
                    let waited = self.changed.wait_timeout(list, left);
                    list = waited.unwrap_or_else(PoisonError::into_inner).0;
                }
            }
        }
    }
}
