//! Holds a sandbox to its memory and CPU time where no cgroup does. A thread looks at the processes
//! from outside, and the less room is left, the sooner it looks again. It only starts once a limit
//! could have been reached, so a short command pays nothing.

mod cpu;
mod memory;

use std::{
    sync::{
        Arc, Condvar, Mutex, OnceLock, PoisonError,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use isolate::sys::fd::Passed;
use nix::unistd::{SysconfVar, sysconf};

pub use self::memory::HOSTS_MEMFD;
use self::{
    cpu::CpuMeter,
    memory::{Census, Gauges},
};
use super::{
    clocks::Clocks,
    init::Init,
    tree::{Known, Process},
};
use crate::{
    error::{Cannot, Error, Result},
    mutex::lock,
    waiting::{has_passed, spawn_thread},
};

/// The fastest growth that the pauses allow for.
const BYTES_A_SECOND: f64 = 8e9;
const SHORTEST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const TASKS_PAUSE: Duration = Duration::from_millis(200);
/// A pause lasts at least this many times as long as the look before it.
const REST: u32 = 4;
/// The same for a measurement that only serves the report's peak.
const REST_AFTER_PEAK: u32 = 100;
/// How long a question about the present use may take.
const ANSWER_TIME: Duration = Duration::from_millis(100);

/// The limits that are the watch's to hold.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Watched {
    pub(crate) memory: Option<u64>,
    /// Since the launch.
    pub(crate) cpu_time: Option<Duration>,
    /// Of all users together, since `RLIMIT_NPROC` counts for each.
    pub(crate) tasks: Option<u64>,
}

impl Watched {
    /// How long it takes at least to get from this use to a limit.
    pub(crate) fn safe_for(self, memory: u64, cpu_time: Duration) -> Option<Duration> {
        let fill = |limit: u64| limit.saturating_sub(memory) as f64 / BYTES_A_SECOND;
        let pauses = [
            self.memory.map(fill).map(Duration::from_secs_f64),
            (self.cpu_time).map(|limit| time_to_spend(limit.saturating_sub(cpu_time))),
            self.tasks.map(|_| TASKS_PAUSE),
        ];
        let pause = pauses.into_iter().flatten().min()?;
        Some(pause.clamp(SHORTEST_PAUSE, LONGEST_PAUSE))
    }
}

/// CPU time can't be spent faster than on every core at once.
pub(crate) fn time_to_spend(cpu_time: Duration) -> Duration {
    let cores = sysconf(SysconfVar::_NPROCESSORS_CONF).ok().flatten();
    SHORTEST_PAUSE.max(cpu_time / cores.unwrap_or(1024) as u32)
}

#[derive(Default)]
pub struct Watch {
    init: OnceLock<Process>,
    gauges: Mutex<Gauges>,
    cpu: Mutex<CpuMeter>,
    orders: Mutex<Orders>,
    new_orders: Condvar,
    peak: AtomicU64,
    kills: AtomicU64,
    is_crowded: AtomicBool,
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Orders {
    limits: Watched,
    is_over: bool,
}

impl Watch {
    /// init, as `/proc` shows it.
    pub fn root(&self, init: &Init) -> Option<&Process> {
        if self.init.get().is_none() {
            let _ = self.init.set(Process::of_init(init)?);
        }
        self.init.get()
    }

    pub(crate) fn hold_to(&self, limits: Watched) {
        lock(&self.orders).limits = limits;
        self.new_orders.notify_one();
    }

    /// `clocks` ring when a limit has been reached.
    pub(crate) fn start(
        self: &Arc<Self>,
        init: &Init,
        clocks: &Arc<Clocks>,
        gauges: Passed,
    ) -> Result<()> {
        // Without init, the sandbox is about to report its end.
        if self.root(init).is_some_and(|root| !root.is_inspectable()) {
            return Err(Error::unsupported(
                "cannot watch the sandbox's memory and CPU time, as /proc hides its processes; \
                 mount /proc without hidepid, or lift both limits",
            ));
        }
        *lock(&self.gauges) = Gauges::new(gauges);
        clocks.share()?;
        let (watch, clocks) = (Arc::clone(self), Arc::clone(clocks));
        let keep = move || _ = watch.init.get().map(|init| watch.keep(init, &clocks));
        spawn_thread(keep).cannot("start a thread to watch the limits")?;
        Ok(())
    }

    pub(crate) fn stop(&self) {
        if self.init.get().is_some() {
            lock(&self.orders).is_over = true;
            self.new_orders.notify_one();
            // An open folder would keep the scratch space.
            *lock(&self.gauges) = Gauges::default();
        }
    }

    fn keep(&self, init: &Process, clocks: &Clocks) {
        let (mut orders, mut memory) = (Orders::default(), MemoryGuard::default());
        let (mut pause, mut cpu_time) = (None, Duration::ZERO);
        loop {
            let (last, now) = (orders, lock(&self.orders));
            let longest = pause.unwrap_or(Duration::MAX);
            let waited = (self.new_orders).wait_timeout_while(now, longest, |now| *now == last);
            orders = *waited.unwrap_or_else(PoisonError::into_inner).0;
            if orders.is_over {
                return;
            }
            let mut cpu = lock(&self.cpu);
            if orders == last && memory.is_settled && cpu.total == cpu_time && cpu.is_still() {
                continue;
            }
            let (began, limits) = (Instant::now(), orders.limits);
            cpu_time = cpu.read(init);
            // Children that come and go between two looks may leave no trace of their time.
            let is_hurried = cpu.has_turnover && limits.cpu_time.is_some();
            let is_crowded = limits.tasks.is_some_and(|limit| cpu.tasks > limit);
            drop(cpu);
            self.is_crowded.fetch_or(is_crowded, SeqCst);
            if is_crowded || limits.cpu_time.is_some_and(|limit| cpu_time > limit) {
                clocks.ring();
            }
            let census = limits.memory.map(|limit| (self.census(init), limit));
            let rest = began.elapsed() * REST;
            memory.is_settled = true;
            let used = census.map_or(0, |(census, limit)| {
                let used = memory.judge(&census, limit, self);
                if let Some(victim) = memory.victim(&census, used > limit) {
                    // The count comes first, so that the victim's end is known for what it is.
                    self.kills.fetch_add(1, SeqCst);
                    victim.signal(libc::SIGKILL);
                    clocks.ring();
                }
                used
            });
            pause = limits.safe_for(used, cpu_time).map(|safe| {
                let pause = if is_hurried { SHORTEST_PAUSE } else { safe };
                pause.max(rest.min(LONGEST_PAUSE))
            });
        }
    }

    fn census(&self, init: &Process) -> Census {
        let gauged = lock(&self.gauges).read();
        Census::take(init, gauged)
    }

    /// The CPU time of all processes so far.
    pub fn cpu_time(&self, init: &Init) -> Duration {
        let mut cpu = lock(&self.cpu);
        self.root(init).map(|root| cpu.read(root));
        cpu.total
    }

    /// As `cpu_time`, at the last look.
    pub(crate) fn cpu_time_seen(&self) -> Duration {
        lock(&self.cpu).total
    }

    pub fn memory(&self, init: &Init) -> u64 {
        let deadline = Some(Instant::now() + ANSWER_TIME);
        let census = self.root(init).map(|root| self.census(root));
        // The limit holds a fork to all its pages, also those that a template outside shares.
        census.map_or(0, |it| it.exactly(deadline).max(it.at_least()))
    }

    /// Whether a look has found more tasks than the limit.
    pub(crate) fn is_crowded(&self) -> bool {
        self.is_crowded.load(SeqCst)
    }

    /// The most memory that any look found.
    pub(crate) fn peak_memory(&self) -> u64 {
        self.peak.load(SeqCst)
    }

    /// How many processes have been killed for want of memory, by it or by the kernel.
    pub fn memory_kills(&self, init: &Init) -> Result<u64> {
        Ok(init.cgroup().map_or(Ok(0), |it| it.oom_kills())? + self.kills.load(SeqCst))
    }
}

/// Decides when the exact figure is worth its cost, and when it justifies a kill.
#[derive(Default)]
struct MemoryGuard {
    /// The last exact figure, and the upper bound at that time.
    exact: u64,
    at_most: u64,
    check_at: Option<Instant>,
    peak_at: Option<Instant>,
    /// Whether the last look needs no other after it, as long as nothing runs.
    is_settled: bool,
    victim: Option<Known>,
}

impl MemoryGuard {
    /// The memory in use, which is only above `limit` if that is certain.
    fn judge(&mut self, census: &Census, limit: u64, watch: &Watch) -> u64 {
        let (at_least, at_most) = (census.at_least(), census.at_most());
        let peak = watch.peak.fetch_max(at_least, SeqCst);
        if at_least > limit {
            return at_least;
        }
        let is_due = |at: Option<Instant>| at.is_none() || has_passed(at);
        // Writing to a page that a fork shares does not raise the bound, so this can be too low.
        let guess = self.exact + at_most.saturating_sub(self.at_most);
        if at_most > limit {
            if guess <= limit && !is_due(self.check_at) {
                self.is_settled = false;
                return guess;
            }
        } else if at_most <= peak || !is_due(self.peak_at) {
            return at_most;
        }
        let began = Instant::now();
        let mut exact = census.exactly(None);
        // Shares shift while they are added up, so one sum is not enough to kill for.
        if let Some(init) = watch.init.get().filter(|_| exact > limit) {
            exact = exact.min(watch.census(init).exactly(None));
        }
        let (now, took) = (Instant::now(), began.elapsed());
        (self.exact, self.at_most) = (exact, at_most);
        self.check_at = Some(now + took * REST);
        self.peak_at = Some(now + took * REST_AFTER_PEAK);
        watch.peak.fetch_max(exact, SeqCst);
        exact
    }

    /// The process to kill. The last one may still be on its way out.
    fn victim(&mut self, census: &Census, is_over: bool) -> Option<Process> {
        let largest = census.largest().filter(|_| is_over)?;
        self.is_settled = false;
        (self.victim.replace(largest) != Some(largest)).then(|| largest.open())?
    }
}
