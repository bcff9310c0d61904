//! A lock that is granted in the order of arrival, and that a waiter can give up on.

use std::{
    collections::VecDeque,
    ops::{Deref, DerefMut},
    sync::{Mutex, MutexGuard},
    thread::{self, Thread},
};

use launch::lock;

use super::TICK;

#[derive(Default)]
pub(super) struct Turns<T> {
    /// The first has the turn.
    queue: Mutex<VecDeque<Thread>>,
    value: Mutex<T>,
}

pub(super) struct Turn<'a, T> {
    value: MutexGuard<'a, T>,
    _place: Place<'a>,
}

/// This thread's place in a queue.
struct Place<'a>(&'a Mutex<VecDeque<Thread>>);

impl<T> Turns<T> {
    /// While it waits, it keeps asking whether to `give_up`.
    pub(super) fn take<E>(&self, mut give_up: impl FnMut() -> Option<E>) -> Result<Turn<'_, T>, E> {
        let (own, place) = (thread::current(), Place(&self.queue));
        lock(&self.queue).push_back(own.clone());
        while lock(&self.queue)[0].id() != own.id() {
            if let Some(reason) = give_up() {
                return Err(reason);
            }
            thread::park_timeout(TICK);
        }
        Ok(Turn {
            value: lock(&self.value),
            _place: place,
        })
    }

    pub(super) fn try_take(&self) -> Option<Turn<'_, T>> {
        self.take(|| Some(())).ok()
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let (mut queue, own) = (lock(self.0), thread::current().id());
        queue.retain(|it| it.id() != own);
        queue.front().inspect(|next| next.unpark());
    }
}

impl<T> Deref for Turn<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for Turn<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}
