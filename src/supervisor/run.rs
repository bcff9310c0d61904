//! One command in a sandbox of its own, from launch to outcome.

mod outcome;

use std::{
    ffi::OsString,
    fs::File,
    io::IsTerminal,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use super::{
    clocks::{Clocks, Ends},
    cow, disk, explain,
    init::Init,
    linger::Linger,
    live::{self, Live},
    network::Uploads,
    relay::Relays,
    streams::{Ruleset, Streams},
    terminal::{Borrowed, Keyboard, Terminal},
    watch::{Watch, Watched, time_to_spend},
};
use crate::{
    child::{Ending, Notice, Request, Target},
    error::{Cannot, Error, Result},
    outcome::{INTERRUPTS, Means, Outcome, Status, is_kill},
    plan::{Plan, Program},
    waiting::{GRACE, has_passed, readable, wait_for},
};

pub(crate) enum Event {
    /// The command has been executed.
    Started,
    /// The user typed Ctrl-Z, and the command has stopped.
    Suspended,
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

pub(crate) struct Run {
    init: Arc<Init>,
    /// A live sandbox has none of its own.
    program: Option<Program>,
    relays: Option<Arc<Relays>>,
    terminal: Option<Borrowed>,
    phase: Phase,
    launched: Instant,
    wall_time: Duration,
    clocks: Arc<Clocks>,
    cpu_check_at: Option<Instant>,
    watch: Arc<Watch>,
    watch_start: WatchStart,
    /// The grace of what the command has left running, while it lasts.
    linger: Option<Linger>,
    /// A warning that the grace was not enough.
    cut_short: Option<String>,
    /// What the sandbox sent, while it is on its way.
    uploads: Option<Uploads>,
    disk: Option<disk::Watch>,
    /// When to stop waiting for init or for the output.
    give_up_at: Option<Instant>,
    /// A slow reader gets all the output, unless time is up or the caller wants an end.
    is_urgent: bool,
    /// What went wrong in init after the command had started.
    fault: Option<String>,
}

impl Run {
    pub(crate) fn launch(
        plan: Plan,
        argv: &[OsString],
        streams: [OwnedFd; 3],
        keyboard: Keyboard,
    ) -> Result<Self> {
        let launched = Instant::now();
        let mut streams = streams.map(File::from);
        let has_terminal = streams.iter().any(File::is_terminal);
        let environment = plan.environment.for_command(has_terminal);
        let program = Program::new(&plan.toolchains.command(argv), &environment, &plan.cwd)?;
        let disk = disk::Watch::of(&plan)?;
        let init = Init::launch(plan)?;
        let (plan, limits) = (&init.plan, init.plan.enforced.limits);

        let (terminal, terminal_relays) = match has_terminal {
            true => {
                let master = init.new_terminal()?;
                let joined = Terminal::join(&mut streams, master, keyboard)
                    .cannot("connect the terminal")?;
                (Some(joined.0), joined.1)
            }
            false => (None, Vec::new()),
        };
        let is_terminal = |number| {
            terminal
                .as_ref()
                .is_some_and(|terminal| terminal.serves(number))
        };
        // This adds Landlock rules, and init enforces the ruleset once it has the command.
        let Streams { inside, mut relays } =
            Streams::connect(streams, is_terminal, plan, Ruleset::Open)?;
        relays.extend(terminal_relays);
        let relays = Relays::start(relays, limits.max_output)?;
        let image = program.image()?;
        let fds: Vec<_> = [&image]
            .into_iter()
            .chain(&inside)
            .map(AsFd::as_fd)
            .collect();
        let held = plan.network.starts_at_launch();
        init.ask(
            Request::Start {
                on_terminal: is_terminal(0),
                held,
            },
            &fds,
        )?;
        if held && init.network.open(&init)? {
            init.ask(Request::Proceed, &[])?;
        }
        let mut run = Self::watching(init, launched, disk);
        (run.program, run.relays, run.terminal) = (Some(program), relays, terminal);
        Ok(run)
    }

    /// A sandbox with no command of its own. It lasts until `end` or a limit.
    pub(crate) fn launch_idle(plan: Plan) -> Result<Self> {
        let launched = Instant::now();
        let disk = disk::Watch::of(&plan)?;
        let init = Init::launch(plan)?;
        init.ask(Request::Idle, &[])?;
        if init.plan.network.starts_at_launch() {
            init.network.open(&init)?;
        }
        Ok(Self::watching(init, launched, disk))
    }

    /// A handle for starting further commands. The sandbox is only removed once it is dropped too.
    pub(crate) fn live(&self) -> Result<Live> {
        self.clocks.share()?;
        let (init, clocks) = (Arc::clone(&self.init), Arc::clone(&self.clocks));
        Live::new(
            init,
            clocks,
            Arc::clone(&self.watch),
            self.program.is_some(),
        )
    }

    fn watching(init: Init, launched: Instant, disk: Option<disk::Watch>) -> Self {
        cow::sweep(&init);
        let limits = init.plan.enforced.limits;
        let clocks = Clocks::new(Ends {
            timeout_at: init.plan.timeout_at(launched),
            cpu_time: limits.cpu_time,
        });
        Self {
            init: init.into(),
            program: None,
            relays: None,
            terminal: None,
            phase: Phase::Starting,
            launched,
            wall_time: Duration::ZERO,
            clocks: clocks.into(),
            cpu_check_at: None,
            watch: Arc::default(),
            watch_start: WatchStart::Unneeded,
            linger: None,
            cut_short: None,
            uploads: None,
            disk,
            give_up_at: None,
            is_urgent: false,
            fault: None,
        }
    }

    /// Supervises until something happens that the caller must know, or `wake` is readable.
    pub(crate) fn next_event(&mut self, wake: Option<BorrowedFd>) -> Result<Event> {
        loop {
            self.keep_time()?;
            let is_delivered = self.uploads.is_none()
                && (self.relays.as_ref()).is_none_or(|relays| relays.is_drained());
            if let Phase::Draining(ending) = self.phase
                && (is_delivered || has_passed(self.give_up_at))
            {
                self.hear_of_uploads();
                return Ok(Event::Ended(self.outcome(ending).into()));
            }
            let [
                notice,
                memory,
                output,
                surveyed,
                unlogged,
                rung,
                sent,
                woken,
            ] = self.sleep(wake)?;
            if rung {
                self.clocks.acknowledge();
                self.take_up_limits();
            }
            if sent || has_passed(self.uploads.as_ref().map(Uploads::deadline)) {
                self.hear_of_uploads();
            }
            if unlogged {
                self.end(Status::AuditFailed);
            }
            self.watch_disk(surveyed);
            if (memory || rung && self.program.is_some()) && self.ran_out_of_memory()? {
                self.end(Status::Memory);
            }
            if let Some(relays) = self.relays.as_ref().filter(|_| output) {
                relays.acknowledge();
                if relays.is_over_budget() {
                    self.end(Status::Output);
                }
            }
            if notice && let Some(event) = self.hear()? {
                return Ok(event);
            }
            if woken {
                return Ok(Event::Woken);
            }
        }
    }

    pub(crate) fn terminal(&self) -> Option<&Terminal> {
        self.terminal.as_deref()
    }

    /// Passes a signal on to the command.
    pub(crate) fn signal(&mut self, signal: i32, target: Target) {
        // Delivery is as good as a signal's: a flood may be thinned.
        let _ = self.init.ask(Request::Signal(signal, target), &[]);
        // With no command to receive it, the signal must still end a set-up or reader that hangs.
        let has_command = matches!(self.phase, Phase::Running) && self.linger.is_none();
        if INTERRUPTS.contains(&signal) && !has_command {
            self.hurry();
        }
    }

    /// Ends every process. init is asked first, because it knows the CPU time.
    pub(crate) fn end(&mut self, verdict: Status) {
        self.clocks.verdict.get_or_init(|| verdict);
        self.linger = None;
        self.uploads.iter().for_each(Uploads::hurry);
        self.is_urgent |= matches!(verdict, Status::Timeout | Status::Signaled);
        let is_draining = matches!(self.phase, Phase::Draining(_));
        if !is_draining {
            let _ = self.init.ask(Request::Finish, &[]);
        }
        if !is_draining || self.is_urgent {
            self.give_up_at.get_or_insert(Instant::now() + GRACE);
        }
    }

    /// Cuts short every wait that follows the command's end.
    fn hurry(&mut self) {
        self.is_urgent = true;
        self.stop_lingering();
        self.uploads.iter().for_each(Uploads::hurry);
        self.give_up_at.get_or_insert(Instant::now() + GRACE);
    }

    fn stop_lingering(&mut self) {
        if let Some(linger) = self.linger.take() {
            self.cut_short = linger.warning();
            let _ = self.init.ask(Request::Finish, &[]);
        }
    }

    fn hear_of_uploads(&mut self) {
        let loss = self.uploads.take().and_then(Uploads::loss);
        self.fault = self.fault.take().or(loss);
    }

    /// Kills the sandbox at once, whoever else holds a handle on it.
    pub(crate) fn abort(&self) {
        self.init.kill();
    }

    /// A quicker drop, for a process that is about to exit.
    pub(crate) fn leave(mut self) {
        if let (Phase::Draining(Some(_)), Some(init)) = (self.phase, Arc::get_mut(&mut self.init))
            && init.release()
        {
            // Freeing the rest would only dirty pages that init still shares.
            std::mem::forget(Arc::clone(&self.init));
        }
    }

    fn verdict(&self) -> Option<Status> {
        self.clocks.verdict.get().copied()
    }

    fn sleep(&self, wake: Option<BorrowedFd>) -> Result<[bool; 8]> {
        let alive = !matches!(self.phase, Phase::Draining(_));
        let cgroup = self
            .init
            .plan
            .cgroup
            .as_ref()
            .filter(|_| alive && self.verdict().is_none() && self.program.is_some());
        let disk = self
            .disk
            .as_ref()
            .filter(|_| matches!(self.phase, Phase::Running));
        let alarm = self.init.plan.journal.alarm();
        let sources = [
            alive.then(|| readable(self.init.as_fd())),
            cgroup.and_then(|cgroup| cgroup.oom_watch()),
            self.relays.as_ref().map(|relays| readable(relays.news())),
            disk.and_then(disk::Watch::news).map(readable),
            alarm
                .filter(|_| alive && self.verdict().is_none())
                .map(readable),
            self.clocks.news().filter(|_| alive).map(readable),
            self.uploads.as_ref().map(|it| readable(it.as_fd())),
            wake.map(readable),
        ];
        let deadlines = [
            self.clocks.ends().timeout_at,
            self.cpu_check_at,
            match self.watch_start {
                WatchStart::At(at) if alive => Some(at),
                _ => None,
            },
            self.linger.as_ref().map(Linger::deadline),
            self.uploads.as_ref().map(Uploads::deadline),
            disk.and_then(disk::Watch::deadline),
            self.give_up_at,
        ];
        wait_for(sources, deadlines.into_iter().flatten().min())
    }

    fn hear(&mut self) -> Result<Option<Event>> {
        let (notice, attached) = self.init.hear()?.unzip();
        let ending = match notice {
            Some(Notice::Started) => {
                if let Some([Some(homes), ..]) = attached {
                    self.init.homes.get_or_init(|| homes);
                }
                self.phase = Phase::Running;
                if let Err(error) = (self.init.guardian).start(&self.init, self.program.is_some()) {
                    self.fault = Some(error.to_string());
                    self.end(Status::Signaled);
                }
                self.init.can_be_released();
                self.give_up_at = self.give_up_at.filter(|_| self.verdict().is_some());
                self.take_up_limits();
                return Ok(Some(Event::Started));
            }
            Some(Notice::Gauges) => {
                let gauges = attached.unwrap_or_default();
                if let Err(error) = self.watch.start(&self.init, &self.clocks, gauges) {
                    self.fault = Some(error.to_string());
                    self.end(Status::Signaled);
                }
                return Ok(None);
            }
            Some(Notice::LeftRunning) => {
                self.linger = self.verdict().is_none().then(|| Linger::new(None));
                return Ok(None);
            }
            Some(Notice::Failed(failure)) => {
                let program = self
                    .program
                    .as_ref()
                    .map(|program| (&*program.name, &*program.cwd));
                let error = explain::failure(failure, &self.init.plan, program);
                if matches!(self.phase, Phase::Starting) {
                    return Err(error);
                }
                // The command ran, so this must not pass for a failed set-up.
                self.fault = Some(error.to_string());
                return Ok(None);
            }
            Some(
                Notice::Stopped
                | Notice::Terminal
                | Notice::Keeper
                | Notice::Namespaces
                | Notice::Mounted(_),
            ) => {
                let is_wished = self.terminal().is_some_and(Terminal::take_suspend_wish);
                return Ok(is_wished.then_some(Event::Suspended));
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
            return Err(Error::setup(
                "the sandbox was killed while it was being set up",
            ));
        }
        self.phase = Phase::Draining(ending);
        self.init.plan.authority().inspect(|it| it.close());
        self.relays.iter().for_each(|relays| relays.finish());
        self.wall_time = self.launched.elapsed();
        (self.cpu_check_at, self.linger, self.disk) = (None, None, None);
        self.watch.stop();
        self.init.guardian.close(&self.init, ending.is_some());
        // What a limit or a kill has ended is not waited for. A live sandbox always ends with a
        // kill, but its commands have ended by themselves.
        let is_orderly = |ending: Ending| self.program.is_none() || !is_kill(ending.wait_status);
        if self.verdict().is_none() && ending.is_some_and(is_orderly) {
            self.uploads = self.init.network.deliver()?;
        }
        if self.is_urgent {
            self.uploads.iter().for_each(Uploads::hurry);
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
        let means = self.init.plan.means(&limits);
        let is_ours = |means| means == Some(Means::Supervisor);
        let watched = Watched {
            memory: limits.memory.filter(|_| is_ours(means.memory)),
            cpu_time: cpu_time.filter(|_| is_ours(means.cpu_time)),
        };
        self.cpu_check_at = cpu_time.map(|_| Instant::now());
        if watched != Watched::default() || self.watch_start != WatchStart::Unneeded {
            self.watch.hold_to(watched);
        }
        // Others may ask a live sandbox what it uses at any time.
        let is_asked = self.program.is_none() && !self.init.plan.counts_memory();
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
            let counted = self.init.plan.cgroup.as_ref().and_then(|it| it.cpu_time());
            match limit.checked_sub(counted.unwrap_or_else(|| self.watch.cpu_time_seen())) {
                // The watch rings when its count passes the limit.
                Some(_) if counted.is_none() => {}
                Some(left) => self.cpu_check_at = Instant::now().checked_add(time_to_spend(left)),
                None => self.end(Status::CpuTime),
            }
        }
        if !is_draining
            && self
                .give_up_at
                .take_if(|at| has_passed(Some(*at)))
                .is_some()
        {
            self.init.kill();
        }
        Ok(())
    }

    fn watch_disk(&mut self, surveyed: bool) {
        let (Some(watch), Phase::Running) = (&mut self.disk, self.phase) else {
            return;
        };
        match watch.is_passed(&self.init, surveyed) {
            Ok(false) => return,
            Ok(true) => {}
            Err(error) => {
                self.fault = Some(format!("cannot hold the workspace to --disk: {error}"))
            }
        }
        self.disk = None;
        self.init.is_over_disk.store(true, Relaxed);
        self.end(Status::Disk);
    }

    fn ran_out_of_memory(&self) -> Result<bool> {
        Ok(live::memory_kills(&self.init, &self.watch)? > 0)
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        self.watch.stop();
        self.init.guardian.stop();
    }
}
