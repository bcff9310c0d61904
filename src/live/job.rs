//! One command in a live sandbox. Ending it ends its whole tree, and nothing else.

use std::{
    ffi::OsString,
    fs::File,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::PathBuf,
    sync::{Arc, atomic::Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use isolate::{
    Ending, Notice, Request, Target,
    sys::{self, fd::Passed},
};
use launch::{
    Cannot, Error, GRACE, Result, Source, Status, has_passed, lock, milliseconds,
    plan::Program,
    readable,
    spec::Variable,
    supervisor::{
        ENDED, FileId, Linger, Process, RulesetState, Streams, Transfers, channel_pair, explain,
        file_id, is_anonymous_pipe,
    },
    wait_for,
};

use super::{
    exec::{Exec, JobOutcome},
    fork::Template,
    handle::Live,
    sweep::{offer_descendants_to_oom_killer, signal_descendants},
};
use crate::{
    events::{self, Context, Event, JobEnd},
    helper::OWN_PROGRAM,
    masks::watcher::{Attended, Work},
    terminal::screen::Screen,
    vm::{self, End, Line},
};

/// The pause between two sweeps over a tree that is being killed.
const SWEEP_PAUSE: Duration = Duration::from_millis(2);

pub(crate) enum JobEvent {
    Started,
    Stopped,
    /// Which of the caller's sources are ready.
    Ready([bool; 5]),
    /// The caller may take the rest of the output, and must then `deliver` or `conclude`.
    Exited(Ending),
    Ended(JobOutcome),
}

/// An exec parent that waits for its command.
pub(crate) struct ExecParent<'a> {
    live: &'a Live,
    channel: OwnedFd,
    process: Process,
    /// The terminal that it made.
    terminal: Option<FileId>,
    /// For a template's fork init stands in, and gets this end of the channel once there is one.
    /// `process` is then the fork itself.
    adoption: Option<(Template, OwnedFd)>,
    is_init: bool,
}

fn sandbox_gone() -> Error {
    Error::setup(ENDED)
}

fn hear(channel: &OwnedFd) -> Result<Option<(Notice, Passed)>> {
    Notice::receive(channel.as_fd()).cannot("hear from the sandbox")
}

fn hear_answer(live: &Live, channel: &OwnedFd) -> Result<(Notice, Passed)> {
    match hear(channel)?.ok_or_else(sandbox_gone)? {
        (Notice::Failed(failure), _) => Err(explain::failure(failure, live.init(), None)),
        answer => Ok(answer),
    }
}

impl<'a> ExecParent<'a> {
    /// `None` if the sandbox was too busy to answer before `deadline`.
    pub(crate) fn new(live: &'a Live, deadline: Option<Instant>) -> Result<Option<Self>> {
        let (channel, exec_parents_end) = channel_pair()?;
        live.init()
            .ask(Request::ExecParent, &[exec_parents_end.as_fd()])?;
        drop(exec_parents_end);
        while wait_for([Some(readable(channel.as_fd()))], deadline)? == [false] {
            if has_passed(deadline) {
                return Ok(None);
            }
        }
        let process = match hear_answer(live, &channel)? {
            (Notice::ExecParent, [Some(pidfd), ..]) => Process::from_pidfd(pidfd),
            _ => None,
        };
        let process = process.ok_or_else(sandbox_gone)?;
        Ok(Some(Self {
            live,
            channel,
            process,
            terminal: None,
            adoption: None,
            is_init: false,
        }))
    }

    /// Like `new`, unless `exec` is the interpreter that a template is to fork.
    pub(crate) fn of(
        live: &'a Live,
        exec: &Exec,
        deadline: Option<Instant>,
    ) -> Result<Option<Self>> {
        let Some(template) = lock(&live.forking.source).take_if(|_| exec.interpreter) else {
            return Self::new(live, deadline);
        };
        let (channel, inits_end) = channel_pair()?;
        Ok(Some(Self {
            live,
            channel,
            process: Process::of_init(live.init()).ok_or_else(sandbox_gone)?,
            terminal: None,
            adoption: Some((template, inits_end)),
            is_init: true,
        }))
    }

    fn ask(&self, request: Request, fds: &[BorrowedFd]) -> Result<()> {
        match self.is_init {
            true => self.live.init().ask(request, fds),
            false => (request.send(self.channel.as_fd(), fds)).cannot("reach the sandbox"),
        }
    }

    /// The master of a new pseudo-terminal.
    pub(crate) fn new_terminal(&mut self) -> Result<OwnedFd> {
        self.ask(Request::Terminal, &[])?;
        let (Notice::Terminal, [Some(master), ..]) = hear_answer(self.live, &self.channel)? else {
            return Err(sandbox_gone());
        };
        let peer = sys::terminal::open_peer(master.as_fd()).cannot("open the terminal")?;
        self.terminal = identity(&peer.into());
        Ok(master)
    }

    pub(crate) fn start(
        self,
        exec: Exec,
        mut fds: Vec<File>,
        asked_at: Instant,
        timeout_at: Option<Instant>,
        closing: BorrowedFd<'a>,
    ) -> Result<Job<'a>> {
        let (init, bus) = (self.live.init(), self.live.bus());
        let max_output = init.resources.enforced.limits.max_output;
        let (user, mut environment) = self.live.user(exec.user.as_deref())?;
        let image = self.live.sandbox.features.image.as_ref();
        let ids = (image.zip(user)).map_or(Vec::new(), |(image, user)| image.ids_of(&user));
        if exec.terminal.is_some() && environment.get("TERM").is_none() {
            environment.set("TERM", "xterm-256color");
        }
        let variable = |(name, value): (String, String)| Variable {
            name: name.into(),
            value: Some(value.into()),
        };
        environment.apply(&Vec::from_iter(
            exec.env.into_iter().flatten().map(variable),
        ))?;
        let mut argv: Vec<_> = exec.argv.into_iter().map(OsString::from).collect();
        let below = exec.cwd.iter().flatten();
        let cwd: PathBuf = self.live.cwd().iter().chain(below).collect();
        let mut program = Program::new(&argv, &environment, &cwd, &ids)?;
        let name = program.name.clone();

        let (mut extras, mut line) = (fds.split_off(fds.len().min(3)), None);
        if !exec.has_own_streams && !extras.iter().all(is_anonymous_pipe) {
            return Err(Error::invalid(
                "a descriptor after the third must be a pipe",
            ));
        }
        if let Some(vm) = &self.live.sandbox.features.vm {
            match (extras.is_empty(), exec.has_own_streams) {
                (true, _) => {}
                // A file call has brought this program along, which the guest has too.
                (false, true) => argv[0] = OWN_PROGRAM.into(),
                (false, false) => return Err(vm::refusal("a descriptor after the third")),
            }
            program = vm.stand_in(&argv, &environment, (&cwd, &ids), false)?;
            let (ours, theirs) = Line::new()?;
            (line, extras) = (Some(ours), vec![theirs]);
        }
        let missing = |_| Error::invalid("attach the three standard streams");
        let streams: [File; 3] = fds.try_into().map_err(missing)?;
        let is_own = |stream| self.terminal.is_some() && identity(stream) == self.terminal;
        let is_own = streams.each_ref().map(is_own);
        let (on_terminal, held) = (is_own[0], false);
        let is_own = |number| {
            exec.has_own_streams || (is_own[number] && (number == 0 || max_output.is_none()))
        };
        let Streams { inside, transfers } =
            Streams::connect(streams, is_own, init, RulesetState::Enforced, Screen::sink)?;

        let image = program.image()?;
        let files = [&image].into_iter().chain(&inside).chain(&extras);
        let orders = lock(&self.live.forking.inside).take_if(|_| exec.interpreter);
        let fds: Vec<_> = (files.map(AsFd::as_fd))
            .chain(orders.as_ref().map(AsFd::as_fd))
            .collect();
        let work = Work {
            parent: Some(self.process.pid()),
            is_busy: !exec.internal,
        };
        let mut job = Job {
            attended: self.live.sandbox.mask_watcher.attend(init, work)?,
            number: bus.next_number(),
            oom_kills_before: self.live.oom_kills(),
            transfers: Transfers::start(transfers, max_output)?,
            exec_parent: self,
            closing,
            name,
            line,
            cwd,
            asked_at,
            timeout_at,
            outputs: (!exec.internal).then(|| [1, 2].map(|number| identity(&inside[number]))),
            exited: None,
            has_started: false,
            has_ended: false,
        };
        bus.record(|| Event::Command {
            number: job.number,
            argv: exec.logged_as.unwrap_or_else(|| events::words(&argv)),
            user: exec.user,
            internal: exec.internal,
            caller: exec.traceparent.as_deref().and_then(Context::parse),
        })?;
        if let Some((template, inits_end)) = job.exec_parent.adoption.take() {
            let (live, streams) = (job.exec_parent.live, [0, 1, 2].map(|at| inside[at].as_fd()));
            // After a failure the process is still init, so dropping the job ends the sandbox.
            job.exec_parent.process = template.fork_into(live, streams, inits_end.as_fd())?;
            return Ok(job);
        }
        job.exec_parent
            .ask(Request::Start { on_terminal, held }, &fds)?;
        drop(extras);
        if let Some(line) = &mut job.line {
            let started = line.await_start(init, (&job.name, &job.cwd), timeout_at);
            if let Err(error) = started {
                job.has_ended = true;
                job.record_end(Status::SetupFailed, None, Some(error.to_string()))?;
                return Err(error);
            }
        }
        Ok(job)
    }
}

fn identity(file: &File) -> Option<FileId> {
    file.metadata().ok().map(file_id)
}

/// A running command. Dropping it before its end kills it.
pub(crate) struct Job<'a> {
    exec_parent: ExecParent<'a>,
    attended: Attended<'a>,
    /// Its number in the event bus.
    number: u64,
    /// Readable once the sandbox has ended.
    closing: BorrowedFd<'a>,
    name: OsString,
    /// To its stand-in, in a microVM.
    line: Option<Line>,
    cwd: PathBuf,
    transfers: Option<Arc<Transfers>>,
    asked_at: Instant,
    timeout_at: Option<Instant>,
    oom_kills_before: u64,
    /// Where it writes, unless it is one of a client's own commands, which are not waited for.
    outputs: Option<[Option<FileId>; 2]>,
    /// Set while the processes that it left running may still have output to deliver.
    exited: Option<(Ending, Linger)>,
    has_started: bool,
    has_ended: bool,
}

impl Job<'_> {
    pub(crate) fn next_event(&mut self, [a, b, c, d, e]: [Option<Source>; 5]) -> Result<JobEvent> {
        loop {
            let is_late = has_passed(self.timeout_at);
            let is_over = |(_, linger): &mut (_, Linger)| {
                is_late || linger.is_over(Some(&self.exec_parent.process))
            };
            if let Some((ending, _)) = self.exited.take_if(is_over) {
                return Ok(JobEvent::Exited(ending));
            }
            if is_late {
                return self.kill(Status::Timeout).map(JobEvent::Ended);
            }
            let look_at = self.exited.as_ref().map(|(_, linger)| linger.deadline());
            let deadline = self.timeout_at.into_iter().chain(look_at).min();
            let news = self.transfers.as_ref().map(|transfers| transfers.news());
            let channel = Some(readable(self.exec_parent.channel.as_fd()));
            let sources = [channel, news.map(readable), a, b, c, d, e];
            let [notice, output, ready @ ..] = wait_for(sources, deadline)?;
            if output && self.is_flooding() {
                return self.kill(Status::Output).map(JobEvent::Ended);
            }
            if notice && let Some(event) = self.hear()? {
                return Ok(event);
            }
            if ready.contains(&true) {
                return Ok(JobEvent::Ready(ready));
            }
        }
    }

    fn hear(&mut self) -> Result<Option<JobEvent>> {
        // All that is left for the exec parent to do is to exit, after the last process.
        if let Some((ending, _)) = self.exited.take() {
            return Ok(Some(JobEvent::Exited(ending)));
        }
        let event = match hear(&self.exec_parent.channel)?.map(|(notice, _)| notice) {
            Some(Notice::Started) => {
                self.has_started = true;
                offer_descendants_to_oom_killer(self.exec_parent.live, &self.exec_parent.process);
                Ok(JobEvent::Started)
            }
            Some(Notice::Stopped) => Ok(JobEvent::Stopped),
            Some(Notice::Ended(ending)) if ending.lingers && self.outputs.is_some() => {
                self.exited = Some((ending, Linger::new(self.outputs)));
                return Ok(None);
            }
            Some(Notice::Ended(ending)) => Ok(JobEvent::Exited(ending)),
            Some(Notice::Failed(failure)) if !self.has_started => {
                self.has_ended = true;
                let init = self.exec_parent.live.init();
                let error = explain::failure(failure, init, Some((&self.name, &self.cwd)));
                self.record_end(Status::SetupFailed, None, Some(error.to_string()))?;
                Err(error)
            }
            // Without its exec parent nothing could end the command later, so it ends now.
            _ => {
                self.kill_tree();
                self.conclude(None, None).map(JobEvent::Ended)
            }
        };
        event.map(Some)
    }

    /// A slow reader gets all the output, unless someone wants an end.
    pub(crate) fn deliver(
        &mut self,
        ending: Ending,
        verdict: Option<Status>,
        wake: BorrowedFd,
    ) -> Result<JobOutcome> {
        if let Some(transfers) = &self.transfers {
            transfers.drain(self.timeout_at, [Some(wake), Some(self.closing)])?;
        }
        self.conclude(Some(ending), verdict)
    }

    /// Brings its timeout forward.
    pub(crate) fn end_by(&mut self, deadline: Instant) {
        self.timeout_at = Some(self.timeout_at.map_or(deadline, |at| at.min(deadline)));
    }

    fn is_flooding(&self) -> bool {
        let transfers = self.transfers.as_ref().inspect(|it| it.acknowledge());
        transfers.is_some_and(|it| it.is_over_budget())
    }

    pub(crate) fn signal(&mut self, signal: i32, target: Target) {
        // With no command to receive it, the signal must still end the grace.
        if self.exited.is_some() && isolate::INTERRUPTS.contains(&signal) {
            self.timeout_at = Some(Instant::now());
        }
        if target == Target::Everything {
            signal_descendants(&self.exec_parent.process, signal);
        } else {
            // Delivery is as good as a signal's: a flood may be thinned.
            let _ = self.exec_parent.ask(Request::Signal(signal, target), &[]);
        }
    }

    pub(crate) fn kill(&mut self, verdict: Status) -> Result<JobOutcome> {
        self.kill_tree();
        self.conclude(None, Some(verdict))
    }

    /// Sweeps until nothing is alive, or the grace is over: what is then left has been killed,
    /// and only waits for CPU time to exit.
    fn kill_tree(&self) {
        let (exec_parent, give_up_at) = (&self.exec_parent.process, Some(Instant::now() + GRACE));
        if self.exec_parent.is_init {
            // From now on the fork is a stray, like all that it has left to init.
            lock(&self.exec_parent.live.forking.fork).take();
        }
        // An exec parent that has not reported the start could still start the command after a
        // sweep.
        if !self.has_started {
            exec_parent.signal(libc::SIGSTOP);
        }
        // A process that moves to its exec parent during one walk is missed by it, but not by two.
        let (mut empty_sweeps, mut is_whole) = (0, false);
        let last_chance = give_up_at.map(|at| at + GRACE);
        while empty_sweeps < 2 && !has_passed(if is_whole { give_up_at } else { last_chance }) {
            let alive = signal_descendants(exec_parent, libc::SIGKILL)
                .zip(self.exec_parent.live.kill_strays());
            is_whole = alive.is_some();
            match alive {
                Some((0, 0)) => empty_sweeps += 1,
                _ => {
                    empty_sweeps = 0;
                    thread::sleep(SWEEP_PAUSE);
                }
            }
        }
        if !is_whole || !exec_parent.is_inspectable() {
            // The sweeps were outrun or blind, so only the sandbox's end is sure to end the tree.
            self.exec_parent.live.init().kill();
        }
        // The command may have stopped its exec parent, which has the dead to reap.
        match self.has_started {
            true => exec_parent.signal(libc::SIGCONT),
            false => exec_parent.signal(libc::SIGKILL),
        };
    }

    pub(crate) fn conclude(
        &mut self,
        ending: Option<Ending>,
        verdict: Option<Status>,
    ) -> Result<JobOutcome> {
        self.has_ended = true;
        let wall_ms = milliseconds(self.asked_at.elapsed());
        self.attended.end();
        lock(&self.exec_parent.live.forking.fork).take_if(|_| self.exec_parent.is_init);
        if let Some(transfers) = &self.transfers {
            transfers.drain(Some(Instant::now() + GRACE), [None; 2])?;
        }
        let (mut exit_code, mut signal) =
            launch::decode(ending.map_or(libc::SIGKILL, |ending| ending.wait_status));
        // A shell reports its child's kill as 137.
        let was_killed = signal == Some(libc::SIGKILL) || exit_code == Some(137);
        let live = self.exec_parent.live;
        ending.inspect(|it| live.note_peak(self.asked_at, it.largest_process));
        let mut status = match verdict.or(live.time_limit_struck().filter(|_| was_killed)) {
            Some(verdict) => verdict,
            None if was_killed && live.oom_kills() > self.oom_kills_before => Status::Memory,
            None if was_killed && live.sandbox.is_over_disk.load(Relaxed) => Status::Disk,
            None if self.is_flooding() => Status::Output,
            None => exit_code.map_or(Status::Signaled, |_| Status::Exited),
        };
        let mut error = live.fault().or_else(|| self.transfers.as_ref()?.loss());
        if let Some(line) = &mut self.line {
            line.amend(End {
                status: &mut status,
                exit_code: &mut exit_code,
                signal: &mut signal,
                error: &mut error,
            });
        }
        self.record_end(status, exit_code, error.clone())?;
        Ok(JobOutcome {
            status,
            exit_code,
            signal,
            wall_ms,
            cpu_ms: ending.map(|ending| milliseconds(ending.cpu_time)),
            error,
        })
    }

    fn record_end(
        &self,
        status: Status,
        exit_code: Option<i32>,
        error: Option<String>,
    ) -> Result<()> {
        let live = self.exec_parent.live;
        let mut limits = *live.init().limits();
        limits.timeout = self.timeout_at.map(|at| at - self.asked_at);
        let finished = Event::Finished(JobEnd {
            number: self.number,
            status,
            exit_code,
            error,
            advisory: false,
        });
        // The sandbox's own limits are recorded at its end.
        let struck = Event::struck(status, &limits);
        let struck = struck.filter(|_| live.time_limit_struck() != Some(status));
        let mut events = struck.into_iter().chain([finished]);
        events.try_for_each(|event| live.bus().record(|| event))
    }
}

impl Drop for Job<'_> {
    fn drop(&mut self) {
        if !self.has_ended {
            self.kill_tree();
            let _ = self.record_end(Status::Signaled, None, None);
        }
        self.transfers.iter().for_each(|it| it.finish());
    }
}
