//! One command in a sandbox of its own, from launch to outcome.

mod outcome;

use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
    time::{Duration, Instant},
};

use isolate::{Ending, INTERRUPTS, Notice, Request, Target, is_kill};

use super::{
    Hooks,
    clocks::{Clocks, Ends},
    explain,
    init::{Init, KILLED_EARLY},
    linger::Linger,
    streams::Streams,
    transfer::Transfers,
    watch::{Watch, Watched, time_to_spend},
};
use crate::{
    error::{Error, Result},
    outcome::{Means, Outcome, Status},
    plan::{Program, limits::can_watch},
    waiting::{GRACE, has_passed, readable, wait_for},
};

pub enum RunEvent {
    /// The command has been executed.
    Started,
    /// A signal has stopped the command, which runs on a terminal.
    Stopped,
    /// The caller's own descriptor is readable.
    Woken,
    Ended(Box<Outcome>),
}

#[derive(Clone, Copy)]
enum Phase {
    Starting,
    Running,
    /// Every process is gone, and the last output is on its way. `None` if init was killed.
    Draining(Option<Ending>),
}

#[derive(Clone, Copy, PartialEq)]
enum WatchStart {
    Unneeded,
    At(Instant),
    /// init has been asked for the gauges, and the watch starts with its answer.
    Asked,
}

pub struct Run<H> {
    pub init: Arc<Init>,
    pub hooks: H,
    /// A live sandbox has none of its own.
    program: Option<Program>,
    transfers: Option<Arc<Transfers>>,

    phase: Phase,
    launched: Instant,
    wall_time: Duration,
    pub clocks: Arc<Clocks>,
    cpu_check_at: Option<Instant>,
    pub watch: Arc<Watch>,
    watch_start: WatchStart,
    /// The grace of what the command has left running, while it lasts.
    linger: Option<Linger>,
    /// A warning that the grace was not enough.
    cut_short: Option<String>,

    /// When to stop waiting for init or for the output.
    give_up_at: Option<Instant>,
    /// A slow reader gets all the output, unless time is up or the caller wants an end.
    is_urgent: bool,
    /// What went wrong in init after the command had started.
    fault: Option<String>,
}

impl<H: Hooks> Run<H> {
    /// The wall time counts from `launched`, and the timeout from `timed_from`.
    pub fn new(init: Arc<Init>, hooks: H, launched: Instant, timed_from: Instant) -> Self {
        let limits = init.resources.enforced.limits;
        let clocks = Clocks::new(Ends {
            timeout_at: limits.timeout.and_then(|it| timed_from.checked_add(it)),
            cpu_time: limits.cpu_time,
        });
        Self {
            init,
            hooks,
            program: None,
            transfers: None,

            phase: Phase::Starting,
            launched,
            wall_time: Duration::ZERO,
            clocks: clocks.into(),
            cpu_check_at: None,
            watch: Arc::default(),
            watch_start: WatchStart::Unneeded,
            linger: None,
            cut_short: None,

            give_up_at: None,
            is_urgent: false,
            fault: None,
        }
    }

    /// Gives the sandbox its own command. One that is `held` waits for [`Request::Proceed`].
    /// `on_terminal` says that its input is a terminal of the sandbox.
    pub fn start(
        &mut self,
        program: Program,
        Streams { inside, transfers }: Streams,
        on_terminal: bool,
        held: bool,
    ) -> Result<()> {
        self.transfers =
            Transfers::start(transfers, self.init.resources.enforced.limits.max_output)?;
        let image = program.image()?;
        let fds = Vec::from_iter([&image].into_iter().chain(&inside).map(AsFd::as_fd));
        self.program = Some(program);
        self.init.ask(Request::Start { on_terminal, held }, &fds)
    }

    /// In place of `start`. The sandbox then lasts until `end` or a limit.
    pub fn idle(&self) -> Result<()> {
        self.init.ask(Request::Idle, &[])
    }

    pub fn has_command(&self) -> bool {
        self.program.is_some()
    }

    /// Supervises until something happens that the caller must know, or `wake` is readable.
    pub fn next_event(&mut self, wake: Option<BorrowedFd>) -> Result<RunEvent> {
        loop {
            self.keep_time()?;
            let is_delivered = !self.hooks.waits().holds_outcome
                && (self.transfers.as_ref()).is_none_or(|transfers| transfers.is_drained());
            if let Phase::Draining(ending) = self.phase
                && (is_delivered || has_passed(self.give_up_at))
            {
                return Ok(RunEvent::Ended(self.outcome(ending).into()));
            }
            let [notice, memory, output, rung, woken, others @ ..] = self.sleep(wake)?;
            if rung {
                self.clocks.acknowledge();
                self.take_up_limits();
                if self.watch.is_crowded() && self.verdict().is_none() {
                    self.end_on_error(Err(Error::setup(
                        "the sandbox was ended, because its users together had more than twice the \
                         tasks of --pids; raise that",
                    )));
                }
            }
            if let Some(verdict) = self.hooks.woken(others) {
                self.end(verdict);
            }
            if (memory || rung && self.program.is_some()) && self.ran_out_of_memory()? {
                self.end(Status::Memory);
            }
            if let Some(transfers) = self.transfers.as_ref().filter(|_| output) {
                transfers.acknowledge();
                if transfers.is_over_budget() {
                    self.end(Status::Output);
                }
            }
            if notice && let Some(event) = self.hear()? {
                return Ok(event);
            }
            if woken {
                return Ok(RunEvent::Woken);
            }
        }
    }

    /// Passes a signal on to the command.
    pub fn signal(&mut self, signal: i32, target: Target) {
        // Delivery is as good as a signal's: a flood may be thinned.
        let _ = self.init.ask(Request::Signal(signal, target), &[]);
        // With no command to receive it, the signal must still end a set-up or reader that hangs.
        let has_command = matches!(self.phase, Phase::Running) && self.linger.is_none();
        if INTERRUPTS.contains(&signal) && !has_command {
            self.hurry();
        }
    }

    /// Ends every process. init is asked first, because it knows the CPU time.
    pub fn end(&mut self, verdict: Status) {
        self.clocks.verdict.get_or_init(|| verdict);
        self.linger = None;
        self.hooks.hurry();
        self.is_urgent |= matches!(verdict, Status::Timeout | Status::Signaled);
        let is_draining = matches!(self.phase, Phase::Draining(_));
        if !is_draining {
            let _ = self.init.ask(Request::Finish, &[]);
        }
        if !is_draining || self.is_urgent {
            self.give_up_at.get_or_insert(Instant::now() + GRACE);
        }
    }

    fn end_on_error(&mut self, result: Result<()>) {
        if let Err(error) = result {
            self.fault = Some(error.to_string());
            self.end(Status::Signaled);
        }
    }

    /// Cuts short every wait that follows the command's end.
    fn hurry(&mut self) {
        self.is_urgent = true;
        self.stop_lingering();
        self.hooks.hurry();
        self.give_up_at.get_or_insert(Instant::now() + GRACE);
    }

    fn stop_lingering(&mut self) {
        if let Some(linger) = self.linger.take() {
            self.cut_short = linger.warning();
            let _ = self.init.ask(Request::Finish, &[]);
        }
    }

    /// A quicker drop, for a process that is about to exit.
    pub fn leave(mut self) {
        let has_reported = matches!(self.phase, Phase::Draining(Some(_)));
        if has_reported && self.init.can_be_released() && self.hooks.release() {
            self.init.cgroup().inspect(|it| it.remove());
            // init starts to exit when the channel closes, which is to be when we do. Freeing the
            // rest would only dirty pages that it still shares.
            std::mem::forget(Arc::clone(&self.init));
        }
    }

    fn verdict(&self) -> Option<Status> {
        self.clocks.verdict.get().copied()
    }

    fn sleep(&self, wake: Option<BorrowedFd>) -> Result<[bool; 9]> {
        let alive = !matches!(self.phase, Phase::Draining(_));
        let heeds_memory = alive && self.verdict().is_none() && self.program.is_some();
        let cgroup = self.init.cgroup().filter(|_| heeds_memory);
        let waits = self.hooks.waits();
        let [first, second, third, fourth] = waits.sources;
        let sources = [
            alive.then(|| readable(self.init.as_fd())),
            cgroup.and_then(|cgroup| cgroup.oom_watch()),
            self.transfers.as_deref().map(Transfers::news).map(readable),
            self.clocks.news().filter(|_| alive).map(readable),
            wake.map(readable),
            first,
            second,
            third,
            fourth,
        ];
        let deadlines = [
            self.clocks.ends().timeout_at,
            self.cpu_check_at,
            match self.watch_start {
                WatchStart::At(at) if alive => Some(at),
                _ => None,
            },
            self.linger.as_ref().map(Linger::deadline),
            waits.deadline,
            self.give_up_at,
        ];
        wait_for(sources, deadlines.into_iter().flatten().min())
    }

    fn hear(&mut self) -> Result<Option<RunEvent>> {
        let (notice, attached) = self.init.hear()?.unzip();
        let ending = match notice {
            Some(Notice::Started) => {
                self.phase = Phase::Running;
                let layer_homes = attached.and_then(|[first, ..]| first);
                let started = self.hooks.started(layer_homes, self.program.is_some());
                self.end_on_error(started);
                self.init.can_be_released();
                self.give_up_at = self.give_up_at.filter(|_| self.verdict().is_some());
                self.take_up_limits();
                return Ok(Some(RunEvent::Started));
            }
            Some(Notice::Gauges) => {
                let gauges = attached.unwrap_or_default();
                let started = self.watch.start(&self.init, &self.clocks, gauges);
                self.end_on_error(started);
                return Ok(None);
            }
            Some(Notice::LeftRunning) => {
                self.linger = self.verdict().is_none().then(|| Linger::new(None));
                return Ok(None);
            }
            Some(Notice::Failed(failure)) => {
                let program = self.program.as_ref().map(|it| (&*it.name, &*it.cwd));
                let error = explain::failure(failure, &self.init, program);
                if matches!(self.phase, Phase::Starting) {
                    return Err(error);
                }
                // The command ran, so this must not pass for a failed set-up.
                self.fault = Some(error.to_string());
                return Ok(None);
            }
            Some(Notice::Stopped) => return Ok(Some(RunEvent::Stopped)),
            Some(
                Notice::Terminal | Notice::ExecParent | Notice::Namespaces | Notice::Mounted(_),
            ) => {
                return Ok(None);
            }
            Some(Notice::Ended(ending)) => Some(ending),
            None => None,
        };
        // A live sandbox outlasts a command that runs out of memory.
        let is_fatal = self.program.is_some() || (ending.is_none() && self.verdict().is_none());
        if is_fatal && self.ran_out_of_memory()? {
            self.clocks.verdict.get_or_init(|| Status::Memory);
        }
        if matches!(self.phase, Phase::Starting) && self.verdict().is_none() {
            return Err(Error::setup(KILLED_EARLY));
        }
        self.phase = Phase::Draining(ending);

        self.transfers.as_deref().inspect(|it| it.finish());
        self.wall_time = self.launched.elapsed();
        (self.cpu_check_at, self.linger) = (None, None);
        self.watch.stop();

        // What a limit or a kill has ended is not waited for. A live sandbox always ends with a
        // kill, but its commands have ended by themselves.
        let is_orderly = |ending: Ending| self.program.is_none() || !is_kill(ending.wait_status);
        let is_orderly = self.verdict().is_none() && ending.is_some_and(is_orderly);
        self.hooks.ended(ending.is_some(), is_orderly)?;
        if self.is_urgent {
            self.hooks.hurry();
        }
        self.give_up_at = self.is_urgent.then(|| Instant::now() + GRACE);
        Ok(None)
    }

    /// Acts on the limits as they are now.
    fn take_up_limits(&mut self) {
        if !matches!(self.phase, Phase::Running) {
            return;
        }
        let (limits, cpu_time) = (*self.init.limits(), self.clocks.ends().cpu_time);
        let means = self.init.resources.means(&limits);
        let is_ours = |means| means == Some(Means::Supervisor);
        let watched = Watched {
            memory: limits.memory.filter(|_| is_ours(means.memory)),
            cpu_time: cpu_time.filter(|_| is_ours(means.cpu_time)),
            // With this room, one user who reaches the limit only sees forks fail.
            tasks: (self.init.resources.task_rlimit.map(|tasks| tasks * 2))
                .filter(|_| self.init.plan.is_image && can_watch()),
        };
        self.cpu_check_at = cpu_time.map(|_| Instant::now());
        if watched != Watched::default() || self.watch_start != WatchStart::Unneeded {
            self.watch.hold_to(watched);
        }
        // Others may ask a live sandbox what it uses at any time.
        let is_asked = self.program.is_none() && !self.init.resources.counts_memory();
        let pause = (is_asked.then_some(Duration::ZERO)).or(watched.safe_for(0, Duration::ZERO));
        if let Some(pause) = pause.filter(|_| self.watch_start != WatchStart::Asked) {
            self.watch_start = WatchStart::At(self.launched + pause);
        }
    }

    fn keep_time(&mut self) -> Result<()> {
        let is_draining = matches!(self.phase, Phase::Draining(_));
        let mut ends = self.clocks.ends();
        let is_late = ends.timeout_at.take_if(|at| has_passed(Some(*at)));
        let cpu_limit = ends.cpu_time;
        drop(ends);
        match is_late {
            // The command itself was in time.
            Some(_) if self.linger.is_some() => self.hurry(),
            Some(_) => self.end(Status::Timeout),
            None => {}
        }
        if (self.linger.as_mut()).is_some_and(|it| it.is_over(self.watch.root(&self.init))) {
            self.stop_lingering();
        }
        if matches!(self.watch_start, WatchStart::At(at) if !is_draining && has_passed(Some(at))) {
            self.watch_start = WatchStart::Asked;
            self.init.ask(Request::Gauges, &[])?;
        }
        let is_due = self.cpu_check_at.take_if(|at| has_passed(Some(*at)));
        if let (Some(_), Some(limit), false) = (is_due, cpu_limit, is_draining) {
            let counted = self.init.cgroup().and_then(|it| it.cpu_time());
            match limit.checked_sub(counted.unwrap_or_else(|| self.watch.cpu_time_seen())) {
                // The watch rings when its count passes the limit.
                Some(_) if counted.is_none() => {}
                Some(left) => self.cpu_check_at = Instant::now().checked_add(time_to_spend(left)),
                None => self.end(Status::CpuTime),
            }
        }
        if !is_draining && has_passed(self.give_up_at) {
            self.give_up_at = None;
            self.init.kill();
        }
        Ok(())
    }

    fn ran_out_of_memory(&self) -> Result<bool> {
        Ok(self.watch.memory_kills(&self.init)? > 0)
    }
}

impl<H> Drop for Run<H> {
    fn drop(&mut self) {
        self.watch.stop();
    }
}
