//! Adds up the CPU time of a tree of processes, with those that have exited. It never counts more
//! than was used.

use std::{collections::HashMap, time::Duration};

use isolate::sys;

use crate::supervisor::tree::{Known, Process, Stat};

#[derive(Default)]
pub(super) struct CpuMeter {
    /// Each living process's own time at the last reading.
    living: HashMap<Known, Duration>,
    /// The sum of the last readings of those that have gone.
    gone: Duration,
    pub(super) total: Duration,
    /// How many processes and threads the last reading met.
    pub(super) tasks: u64,
    /// Whether the last reading met every process.
    is_whole: bool,
    /// Whether a process went between the last two readings.
    pub(super) has_turnover: bool,
}

impl CpuMeter {
    pub(super) fn read(&mut self, init: &Process) -> Duration {
        let mut before = std::mem::take(&mut self.living);
        let (mut reaped, mut tasks) = (Duration::ZERO, 0);
        // Parents come first, so time that passes to one meanwhile is not counted twice.
        let mut add = |process: &Process, stat: &Stat| {
            let known = process.known_by(stat);
            let earlier = before.remove(&known).unwrap_or_default();
            let own = sys::process::cpu_time(known.pid).unwrap_or(earlier);
            if self.living.insert(known, own).is_none() {
                reaped += stat.childrens_time();
                tasks += stat.field(20);
            }
        };
        Stat::of(&init.folder()).inspect(|stat| add(init, stat));
        self.is_whole = init.walk_whole(&mut add);
        (self.tasks, self.has_turnover) = (tasks, false);
        for (known, own) in before {
            if known.open().is_some() {
                self.living.insert(known, own);
            } else {
                self.gone += own;
                self.has_turnover = true;
            }
        }
        // The kernel forgets the time of a child whose parent ignores SIGCHLD.
        let total = self.living.values().sum::<Duration>() + reaped.max(self.gone);
        self.total = self.total.max(total);
        self.total
    }

    /// Whether no process has run since the last reading. This takes one call for each.
    pub(super) fn is_still(&self) -> bool {
        self.is_whole
            && (self.living.iter())
                .all(|(known, own)| sys::process::cpu_time(known.pid) == Ok(*own))
    }
}
