//! Keeps commands from starting while a sandbox has to stand still, and lets work on its files
//! take turns. Whoever waits here can give up, and a revoke never waits for work.

use std::{
    sync::{Condvar, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use launch::{Error, Result, has_passed, lock};

/// How often a wait looks whether it is still wanted.
pub(super) const TICK: Duration = Duration::from_millis(20);
/// How long work on the files waits for a command to start, or for a process to stop.
pub(super) const PATIENCE: Duration = Duration::from_secs(5);

/// Fails, with the reason, once a request is no longer wanted.
pub(crate) type Wanted<'a> = &'a dyn Fn() -> Result<()>;

#[derive(Default)]
pub(crate) struct Gate {
    counts: Mutex<Counts>,
    changed: Condvar,
    /// Whether the freezer holds the workload. A revoke keeps this locked, so that no pause ends,
    /// and no freeze begins, in the middle of its own.
    pub(super) is_frozen: Mutex<bool>,
}

#[derive(Default)]
struct Counts {
    /// The work and the revokes that keep it closed.
    closers: usize,
    /// The commands before the gate, and those past it that have not started yet.
    waiting: usize,
    starting: usize,
}

/// Held by a command until it has started.
pub(crate) struct Pass<'a>(&'a Gate);

/// Keeps further work on the files from beginning. A revoke does not wait for it.
pub(crate) struct Respite<'a>(&'a Gate);

/// Keeps the gate closed.
pub(super) struct Turn<'a>(&'a Gate);

/// The gate as a revoke has closed it.
pub(super) struct Closed<'a> {
    _turn: Turn<'a>,
    pub(super) is_frozen: MutexGuard<'a, bool>,
    /// Whether every command that had passed has started.
    pub(super) is_clear: bool,
}

impl Gate {
    fn wait<E>(
        &self,
        is_ready: impl Fn(&Counts) -> bool,
        mut give_up: impl FnMut() -> Option<E>,
    ) -> Result<MutexGuard<'_, Counts>, E> {
        loop {
            let waited =
                (self.changed).wait_timeout_while(lock(&self.counts), TICK, |it| !is_ready(it));
            let counts = waited.unwrap_or_else(PoisonError::into_inner).0;
            if is_ready(&counts) {
                return Ok(counts);
            }
            drop(counts);
            if let Some(reason) = give_up() {
                return Err(reason);
            }
        }
    }

    fn change(&self, change: impl FnOnce(&mut Counts)) {
        change(&mut lock(&self.counts));
        self.changed.notify_all();
    }

    /// Waits until no path is being revoked and no files are worked on, and keeps either from
    /// beginning until a command has started. Meanwhile it keeps asking whether to `give_up`.
    pub(crate) fn pass<E>(&self, give_up: impl FnMut() -> Option<E>) -> Result<Pass<'_>, E> {
        let _place = self.line_up();
        self.wait(|it| it.closers == 0, give_up)?.starting += 1;
        Ok(Pass(self))
    }

    /// Waits until the workload runs, for one that is given a time to do something in.
    pub(crate) fn respite(&self, wanted: Wanted) -> Result<Respite<'_>> {
        let place = self.line_up();
        drop(self.wait(|it| it.closers == 0, || wanted().err())?);
        Ok(place)
    }

    fn line_up(&self) -> Respite<'_> {
        lock(&self.counts).waiting += 1;
        Respite(self)
    }

    /// For a revoke. The workload can stop a command before its exec, so the wait has an end.
    pub(super) fn close(&self, patience: Duration) -> Closed<'_> {
        lock(&self.counts).closers += 1;
        let deadline = Some(Instant::now() + patience);
        let give_up = || has_passed(deadline).then_some(());
        let is_clear = self.wait(|it| it.starting == 0, give_up).is_ok();
        Closed {
            _turn: Turn(self),
            is_frozen: lock(&self.is_frozen),
            is_clear,
        }
    }

    /// For work on the files. The commands that earlier work has held back go first.
    pub(super) fn take_turn(&self, wanted: Wanted) -> Result<Turn<'_>> {
        let is_free = |it: &Counts| it.closers == 0 && it.waiting == 0;
        self.wait(is_free, || wanted().err())?.closers += 1;
        let (turn, deadline) = (Turn(self), Some(Instant::now() + PATIENCE));
        let stuck = || {
            Error::invalid(
                "nothing was done, as a command is still starting and can't be paused; try again, \
                 or end that command",
            )
        };
        let give_up = || wanted().err().or_else(|| has_passed(deadline).then(stuck));
        drop(self.wait(|it| it.starting == 0, give_up)?);
        Ok(turn)
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        self.0.change(|counts| counts.starting -= 1);
    }
}

impl Drop for Respite<'_> {
    fn drop(&mut self) {
        self.0.change(|counts| counts.waiting -= 1);
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.change(|counts| counts.closers -= 1);
    }
}
