//! Holds the workload still for work on its files. Work counts only if the pause held throughout.
//!
//! SIGSTOP comes first: it needs no cgroup, and moving a process to the freezer waits for an RCU
//! grace period. But a process can arrange to be continued. Then the freezer takes over, and
//! without one the work is refused.

use std::{
    cell::Cell,
    collections::HashSet,
    fs::File,
    io::{BufRead, BufReader},
    sync::MutexGuard,
    thread::sleep,
    time::Instant,
};

use launch::{Error, Result, has_passed, lock, supervisor::Process};

use super::{
    Access, EndedProcess, Live,
    freezer::Freezer,
    frozen::{Frozen, PAUSE, SETTLING, end_each, has_any, name_each},
    gate::{PATIENCE, Turn, Wanted},
};

/// How often work is begun before a broken pause refuses it.
pub(super) const ATTEMPTS: usize = 3;

/// A turn at the sandbox's files. While it lasts, no command starts, and no folder is rebuilt for
/// a rename. Revokes and expiries go on.
pub(super) struct Work<'a> {
    access: &'a Access,
    wanted: Wanted<'a>,
    _renames: Option<MutexGuard<'a, ()>>,
    _turn: Turn<'a>,
}

impl<'a> Work<'a> {
    pub(super) fn begin(access: &'a Access, wanted: Wanted<'a>) -> Result<Self> {
        let turn = access.gate().take_turn(wanted)?;
        let calls = access.live().sandbox.calls.as_ref();
        Ok(Self {
            access,
            wanted,
            _renames: calls.map(|calls| calls.pause()),
            _turn: turn,
        })
    }

    /// Fails if a pause of the chosen processes is sure to be refused.
    pub(super) fn check_pausable(&self, is_chosen: impl Fn(&Process) -> bool) -> Result<()> {
        freezer_for(self.access.live(), is_chosen).map(drop)
    }

    /// Runs `work` with the workload paused, and again if it fails for a broken pause.
    pub(super) fn paused<T>(&self, mut work: impl FnMut(&mut Pause) -> Result<T>) -> Result<T> {
        let (live, mut attempt) = (self.access.live(), 1);
        loop {
            (self.wanted)()?;
            let changes = self.access.path_changes();
            let freezer = freezer_for(live, |_| true)?;
            let freezer = freezer.or_else(|| (attempt > 1).then(|| new_freezer(live).ok())?);
            let mut pause = Pause {
                access: self.access,
                wanted: self.wanted,
                hold: None,
                is_broken: false.into(),
            };
            let result = pause.begin(freezer).and_then(|()| work(&mut pause));
            // What a grant or a revoke has done is not the workload's doing.
            let is_broken = result.is_err() && pause.is_broken.get();
            attempt += usize::from(is_broken && self.access.path_changes() == changes);
            if !is_broken || attempt > ATTEMPTS {
                return result;
            }
        }
    }
}

pub(super) struct Pause<'a> {
    access: &'a Access,
    wanted: Wanted<'a>,
    hold: Option<Hold<'a>>,
    is_broken: Cell<bool>,
}

enum Hold<'a> {
    Signals(Frozen<'a>),
    Freezer {
        _freezer: Freezer,
        members: HashSet<i32>,
    },
}

impl<'a> Pause<'a> {
    fn init(&self) -> &'a Process {
        &self.access.live().process
    }

    fn begin(&mut self, freezer: Option<Freezer>) -> Result<()> {
        let init = self.init();
        let Some(freezer) = freezer else {
            self.hold = Some(Hold::Signals(Frozen::new(init)));
            self.settle()?;
            // A timer may have been made since the last look.
            let wakers = name_each(init, has_waking_timer);
            return wakers.map_or(Ok(()), |names| Err(self.broken_by(&names)));
        };
        let mut is_frozen = lock(&self.access.gate().is_frozen);
        let (mut members, deadline) = (HashSet::new(), Some(Instant::now() + SETTLING));
        loop {
            // In this order, no process can have forked unseen.
            let (was_frozen, before) = (freezer.is_frozen(), members.len());
            let mut added = Ok(());
            let is_whole = init.each_of_workload(|process| {
                if added.is_ok() && members.insert(process.pid()) {
                    added = freezer.add(process.pid());
                }
            });
            added?;
            if was_frozen && is_whole && members.len() == before {
                break;
            } else if has_passed(deadline) {
                return Err(self.broken_by("a process that waits in the kernel"));
            }
            sleep(PAUSE);
        }
        self.hold = Some(Hold::Freezer {
            _freezer: freezer,
            members,
        });
        *is_frozen = true;
        Ok(())
    }

    /// A process stops only once it gets a core and leaves its system call.
    fn settle(&mut self) -> Result<()> {
        let deadline = Some(Instant::now() + PATIENCE);
        while let Some(Hold::Signals(stopped)) = &mut self.hold
            && !stopped.is_unbroken()
        {
            (self.wanted)()?;
            if has_passed(deadline) {
                return self.check();
            }
            stopped.settle();
        }
        Ok(())
    }

    fn has_stirred(&self, process: &Process) -> bool {
        match &self.hold {
            Some(Hold::Signals(stopped)) => stopped.has_stirred(process),
            Some(Hold::Freezer { members, .. }) => !members.contains(&process.pid()),
            None => true,
        }
    }

    pub(super) fn has_held(&self) -> bool {
        match &self.hold {
            Some(Hold::Signals(stopped)) => stopped.is_unbroken(),
            _ => !has_any(self.init(), |it| self.has_stirred(it)),
        }
    }

    /// Fails if the work is no longer wanted, or the workload has not stood still until now.
    pub(super) fn check(&self) -> Result<()> {
        (self.wanted)()?;
        if self.has_held() {
            return Ok(());
        }
        let names = name_each(self.init(), |it| self.has_stirred(it));
        Err(self.broken_by(names.as_deref().unwrap_or("a process")))
    }

    /// The error that has the work begun again.
    pub(super) fn broken_by(&self, names: &str) -> Error {
        self.is_broken.set(true);
        Error::invalid(format!(
            "nothing was done, as {names} did not stay paused; try again, or end it"
        ))
    }

    /// For work that can't be refused any more: ends what has left the pause, and begins it anew.
    pub(super) fn mend(&mut self, ended: &mut Vec<EndedProcess>) {
        end_each(self.init(), ended, |it| self.has_stirred(it));
        if let Some(Hold::Signals(stopped)) = &mut self.hold {
            stopped.settle();
        }
    }
}

impl Drop for Pause<'_> {
    fn drop(&mut self) {
        let mut is_frozen = lock(&self.access.gate().is_frozen);
        (self.hold, *is_frozen) = (None, false);
    }
}

fn new_freezer(live: &Live) -> Result<Freezer> {
    let cgroup = live.sandbox.init.cgroup();
    let missing = || Error::unsupported("this sandbox has no cgroup (see \"hutch doctor\")");
    Freezer::new(cgroup.ok_or_else(missing)?, &live.init().plan.id)
}

/// The freezer, if a signal would not hold one of the chosen processes.
fn freezer_for(live: &Live, is_chosen: impl Fn(&Process) -> bool) -> Result<Option<Freezer>> {
    let wakers = name_each(&live.process, |it| has_waking_timer(it) && is_chosen(it));
    let refuse = |names: &str, why| {
        Error::invalid(format!(
            "nothing was done, as {names} has a timer that would end its pause; end that process \
             first. Only a cgroup's freezer could hold it: {why}"
        ))
    };
    (wakers.map(|names| new_freezer(live).map_err(|why| refuse(&names, why)))).transpose()
}

fn has_waking_timer(process: &Process) -> bool {
    let wakes = format!("signal: {}/", libc::SIGCONT);
    File::open(process.folder().join("timers")).is_ok_and(|timers| {
        let mut lines = BufReader::new(timers).lines().map_while(Result::ok);
        lines.any(|line| line.starts_with(&wakes))
    })
}
