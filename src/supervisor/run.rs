//! One command in a sandbox of its own, from launch to outcome.

use std::{
    ffi::OsString,
    fs::File,
    io::IsTerminal,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use nix::unistd::{SysconfVar, sysconf};

use super::{
    clocks::{Clocks, Ends},
    cow, disk, explain,
    init::Init,
    live::{self, Live},
    relay::Relays,
    streams::{Ruleset, Streams},
    terminal::{Borrowed, Keyboard, Terminal},
};
use crate::{
    child::{Ending, Notice, Request, Target},
    error::{Cannot, Error, Result},
    event,
    outcome::{Outcome, Status, decode, milliseconds},
    plan::{Plan, Program},
    spec::ByteSize,
    waiting::{GRACE, has_passed, readable, wait_for},
};

/// The shortest pause between two readings of the CPU time.
const CPU_TIME_STEP: Duration = Duration::from_millis(5);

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
        Ok(Self {
            program: Some(program),
            relays,
            terminal,
            ..Self::watching(init, launched, disk)
        })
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
        Live::new(init, clocks, self.program.is_some())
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
            cpu_check_at: limits.cpu_time.map(|_| launched),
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
            if let Phase::Draining(ending) = self.phase
                && (self
                    .relays
                    .as_ref()
                    .is_none_or(|relays| relays.is_drained())
                    || has_passed(self.give_up_at))
            {
                return self
                    .outcome(ending)
                    .map(|outcome| Event::Ended(outcome.into()));
            }
            let [notice, memory, output, surveyed, unlogged, rung, woken] = self.sleep(wake)?;
            if rung {
                self.clocks.acknowledge();
                self.cpu_check_at = Some(Instant::now());
            }
            if unlogged {
                self.end(Status::AuditFailed);
            }
            self.watch_disk(surveyed);
            if memory && self.ran_out_of_memory()? {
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
        let is_fatal = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT].contains(&signal);
        if is_fatal && !matches!(self.phase, Phase::Running) {
            self.give_up_at.get_or_insert(Instant::now() + GRACE);
        }
    }

    /// Ends every process. init is asked first, because it knows the CPU time.
    pub(crate) fn end(&mut self, verdict: Status) {
        self.clocks.verdict.get_or_init(|| verdict);
        self.is_urgent |= matches!(verdict, Status::Timeout | Status::Signaled);
        let is_draining = matches!(self.phase, Phase::Draining(_));
        if !is_draining {
            let _ = self.init.ask(Request::Finish, &[]);
        }
        if !is_draining || self.is_urgent {
            self.give_up_at.get_or_insert(Instant::now() + GRACE);
        }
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
            std::mem::forget(self.init);
        }
    }

    fn verdict(&self) -> Option<Status> {
        self.clocks.verdict.get().copied()
    }

    fn sleep(&self, wake: Option<BorrowedFd>) -> Result<[bool; 7]> {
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
            wake.map(readable),
        ];
        let deadlines = [
            self.clocks.ends().timeout_at,
            self.cpu_check_at,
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
                self.init.can_be_released();
                self.give_up_at = self.give_up_at.filter(|_| self.verdict().is_some());
                return Ok(Some(Event::Started));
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
        self.cpu_check_at = None;
        self.disk = None;
        self.give_up_at = self.is_urgent.then(|| Instant::now() + GRACE);
        Ok(None)
    }

    fn keep_time(&mut self) -> Result<()> {
        let is_draining = matches!(self.phase, Phase::Draining(_));
        let mut ends = self.clocks.ends();
        let is_late = ends.timeout_at.take_if(|at| has_passed(Some(*at)));
        let cpu_limit = ends.cpu_time;
        drop(ends);
        if is_late.is_some() {
            self.end(Status::Timeout);
        }
        let is_due = self.cpu_check_at.take_if(|at| has_passed(Some(*at)));
        if let (Some(_), Some(limit), false) = (is_due, cpu_limit, is_draining) {
            let used = live::cpu_time(&self.init)?;
            // The rest can't be spent faster than on every core at once.
            let cores = sysconf(SysconfVar::_NPROCESSORS_CONF)
                .ok()
                .flatten()
                .unwrap_or(1024);
            match limit.checked_sub(used) {
                Some(left) => {
                    self.cpu_check_at =
                        Instant::now().checked_add(CPU_TIME_STEP.max(left / cores as u32))
                }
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

    fn cpu_time(&self) -> Option<Duration> {
        self.init.plan.cgroup.as_ref()?.cpu_time()
    }

    fn ran_out_of_memory(&self) -> Result<bool> {
        let plan = &self.init.plan;
        match (&plan.cgroup, plan.enforced.limits.memory) {
            (Some(cgroup), Some(_)) => Ok(cgroup.oom_kills()? > 0),
            _ => Ok(false),
        }
    }

    fn outcome(&self, ending: Option<Ending>) -> Result<Outcome> {
        let plan = &self.init.plan;
        let wait_status = ending.map_or(libc::SIGKILL, |ending| ending.wait_status);
        let (exit_code, signal) = decode(wait_status);
        let by_itself = exit_code.map_or(Status::Signaled, |_| Status::Exited);
        let flooded = self
            .relays
            .as_ref()
            .is_some_and(|relays| relays.is_over_budget());
        // A kill that came too late changed nothing.
        let verdict = self
            .verdict()
            .filter(|verdict| *verdict != Status::Signaled);
        let status = verdict
            .or(flooded.then_some(Status::Output))
            .unwrap_or(by_itself);

        let mut outcome = Outcome::new(plan.id.clone(), status);
        outcome.exit_code = exit_code;
        outcome.signal = signal;
        outcome.wall_ms = milliseconds(self.wall_time);
        outcome.cpu_ms = self
            .cpu_time()
            .or(ending.map(|ending| ending.cpu_time))
            .map(milliseconds);
        outcome.peak_memory_bytes = plan.cgroup.as_ref().and_then(|cgroup| cgroup.peak_memory());
        outcome.error = self.fault.clone().or_else(|| self.relays.as_ref()?.loss());
        outcome.enforced = self.init.enforced();
        let (refusals, echoed) = self.init.network.close();
        let (echoed_notes, notes) =
            (plan.authority()).map_or_else(Default::default, |it| it.approvals.finish_notes());
        outcome.echoed = echoed_notes.len() + echoed;
        outcome.warnings = [
            plan.warnings.clone(),
            echoed_notes,
            refusals,
            notes,
            self.closing_warnings(ending),
        ]
        .concat();
        Ok(outcome)
    }

    /// For a limit that refused something, and let the command go on.
    fn record_strike(&self, limit: &str, value: impl ToString) {
        // A failure shows when the exit is recorded.
        let _ = self.init.plan.journal.record(|| event::Event::Limit {
            limit: limit.into(),
            value: value.to_string().into(),
            struck: true,
        });
    }

    fn closing_warnings(&self, ending: Option<Ending>) -> Vec<String> {
        let plan = &self.init.plan;
        let limits = *self.init.limits();
        let mut warnings = Vec::new();
        if let (Some(cgroup), Some(pids)) = (&plan.cgroup, limits.pids)
            && cgroup.refused_forks() > 0
        {
            self.record_strike("pids", pids);
            warnings.push(format!(
                "the task limit refused a new process or thread (--pids {pids})"
            ));
        }
        if let Some(disk) = limits
            .disk
            .filter(|_| ending.is_some_and(|ending| ending.scratch_is_full))
        {
            self.record_strike("disk", ByteSize(disk));
            warnings.push(format!(
                "the scratch space ran full (--disk {})",
                ByteSize(disk)
            ));
        }
        if let Some(count @ 1..) = ending.map(|ending| ending.dropped_entries) {
            let (files, them) = if count == 1 {
                ("file", "it")
            } else {
                ("files", "them")
            };
            warnings.push(format!(
                "dropped {count} {files} that the command left in {}; to keep {them}, work in a \
                 folder granted with --rw",
                plan.cwd.display()
            ));
        }
        warnings.extend(cow::dropped_changes(&self.init));
        warnings
    }
}
