//! What keeps a sandbox from being idle, and its end once nothing does.

use std::{
    sync::Mutex,
    time::{Duration, Instant},
};

use launch::{Error, Result, lock, readable, wait_for};

use super::Server;
use crate::live::{Pulse, keep_changes};

/// How often the processes are looked at in one idle timeout.
const LOOKS: u32 = 4;

pub(super) struct Activity(Mutex<State>);

#[derive(Clone, Copy)]
struct State {
    /// How many requests have ever begun.
    begun: u64,
    /// The requests under way that `info` counts.
    commands: usize,
    /// Those that keep the sandbox up.
    holds: usize,
    last: Instant,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Command,
    /// It may wait for ever for its next order, so only its work counts.
    Helper,
    /// It runs in a helper, which is counted already.
    Cell,
}

/// A request that is under way.
pub(super) struct Busy<'a>(&'a Activity, Kind);

impl Activity {
    pub(super) fn new() -> Self {
        Self(Mutex::new(State {
            begun: 0,
            commands: 0,
            holds: 0,
            last: Instant::now(),
        }))
    }

    pub(super) fn begin(&self, kind: Kind) -> Busy<'_> {
        self.count(kind, 1);
        Busy(self, kind)
    }

    fn count(&self, kind: Kind, change: isize) {
        let mut state = lock(&self.0);
        state.begun += u64::from(change > 0);
        if kind != Kind::Cell {
            state.commands = state.commands.saturating_add_signed(change);
        }
        if kind != Kind::Helper {
            state.holds = state.holds.saturating_add_signed(change);
        }
        state.last = Instant::now();
    }

    pub(super) fn commands(&self) -> usize {
        self.now().commands
    }

    fn now(&self) -> State {
        *lock(&self.0)
    }

    fn touch(&self) {
        lock(&self.0).last = Instant::now();
    }
}

impl Drop for Busy<'_> {
    fn drop(&mut self) {
        self.0.count(self.1, -1);
    }
}

impl Server {
    /// Returns when the sandbox has ended. One whose changes can't be kept stays up.
    pub(super) fn end_when_idle(&self, limit: Duration) -> Result<()> {
        let mut pulse = Pulse::of(self.live());
        loop {
            let left = limit.saturating_sub(self.activity.now().last.elapsed());
            let look_at = Instant::now().checked_add(left.min(limit / LOOKS));
            let [has_ended] = wait_for([Some(readable(self.closing()))], look_at)?;
            if has_ended || self.check_alive().is_err() {
                return Ok(());
            }
            if pulse.shows_work(self.live()) || self.activity.now().holds > 0 {
                self.activity.touch();
            }
            let idle = self.activity.now();
            if idle.last.elapsed() < limit || idle.holds > 0 {
                continue;
            }
            let wanted = || match self.activity.now().begun == idle.begun {
                true => self.check_alive(),
                false => Err(Error::setup("it is in use again")),
            };
            // What they still have to write belongs to the changes.
            self.let_interpreters_exit();
            let end = |workspace: Option<&str>| self.end_idle(workspace);
            if let Err(error) = keep_changes(&self.access, self.policy.as_deref(), &wanted, end)
                && wanted().is_ok()
            {
                self.access.note(format!(
                    "the sandbox outlasts its idle timeout, as its changes would be lost: {error}"
                ));
                self.activity.touch();
            }
        }
    }
}
