//! Finds out which of a policy's rules hold for an input. The work is done by a process of its own,
//! which is killed when it is late and replaced when it is gone or the policy's file has changed.
//!
//! One thread, the loader, reads the file and starts every process. A thread that asks may have
//! given up the rights for that, and a process dies with the thread that started it.

mod file;
mod process;
mod source;
pub(crate) mod wire;

use std::{
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex,
        mpsc::{self, Receiver, RecvTimeoutError, Sender},
    },
    time::{Duration, Instant},
};

use launch::{Cannot, Error, Result, lock};
use serde::Serialize;
use sha2::{Digest, Sha256};

use self::{
    file::{FileChange, WatchedFile},
    process::EngineProcess,
    wire::{Policy, Problem},
};
pub(crate) use self::{
    source::{is_url, shown},
    wire::Rules,
};
use crate::{
    events::{Event, bus::EventBus},
    helper,
};

/// How often the file is looked at while nothing is asked.
const ROUND: Duration = Duration::from_millis(500);
/// How long a question may wait for those before it.
const QUEUE_PATIENCE: Duration = Duration::from_secs(5);
const LOADER_GONE: &str = "the policy's thread has ended";

type Warn = Box<dyn Fn(&str) + Send>;

pub(crate) struct PolicyEngine {
    state: Arc<Mutex<EngineState>>,
    /// Calls the loader, who drops the enclosed sender when all is up to date.
    bell: Sender<Sender<()>>,
}

struct EngineState {
    name: String,
    program: PathBuf,
    bus: EventBus,
    file: Option<WatchedFile>,
    /// The last good one.
    policy: Policy,
    revision: Option<String>,
    /// Or why there is none.
    process: Result<EngineProcess>,
    has_told_of_writer: bool,
    warn: Option<Warn>,
    /// From before there was anyone to warn.
    untold: Vec<String>,
}

impl PolicyEngine {
    /// Fails if the policy has an error. A server is not contacted before the first question.
    pub(crate) fn start(source: &Path, services: Option<&Path>, bus: EventBus) -> Result<Self> {
        let (engine, problems) = Self::try_start(source, services, bus)?;
        engine.ok_or_else(|| rejection(&shown(source), &problems))
    }

    /// All that is wrong with a policy, and an engine unless there is an error among it.
    pub(crate) fn try_start(
        source: &Path,
        services: Option<&Path>,
        bus: EventBus,
    ) -> Result<(Option<Self>, Vec<Problem>)> {
        let (file, policy) = match is_url(source) {
            true => (None, source::server(source)?),
            false => WatchedFile::open(source).map(|(file, text)| (file, Policy::Rego(text)))?,
        };
        let state = Arc::new(Mutex::new(EngineState {
            name: shown(source),
            program: helper::find(services, "--policy")?,
            bus,
            file,
            policy: policy.clone(),
            revision: None,
            process: Err(Error::setup("no policy is loaded")),
            has_told_of_writer: false,
            warn: None,
            untold: Vec::new(),
        }));
        let ((bell, calls), (report, loaded)) = (mpsc::channel(), mpsc::channel());
        let shared = Arc::clone(&state);
        let loader = move || {
            let _ = report.send(lock(&shared).load(policy));
            serve(&shared, &calls);
        };
        helper::spawn_thread(loader).cannot("start a thread for the policy")?;
        let problems: Vec<_> = (loaded.recv()).map_err(|_| Error::setup(LOADER_GONE))??;
        let is_loaded = !problems.iter().any(Problem::is_error);
        Ok((is_loaded.then_some(Self { state, bell }), problems))
    }

    /// Names who is told of a doubtful policy and of a rejected change, earlier ones included.
    /// `warn` must not call the engine.
    pub(crate) fn on_warning(&self, warn: impl Fn(&str) + Send + 'static) {
        let mut state = lock(&self.state);
        state.untold.drain(..).for_each(|line| warn(&line));
        state.warn = Some(Box::new(warn));
    }

    pub(crate) fn may_deny_reads(&self) -> bool {
        (lock(&self.state).process.as_ref()).map_or(true, |it| it.may_deny_reads)
    }

    /// An error is the reason for a refusal. A file that was saved before this call counts in it.
    pub(crate) fn evaluate(&self, input: &impl Serialize) -> Result<Rules, String> {
        let began = Instant::now();
        let mut state = lock(&self.state);
        let is_stale = state
            .file
            .as_ref()
            .is_some_and(WatchedFile::may_have_changed);
        let mut needs_loader = is_stale || state.process.is_err();
        while began.elapsed() < QUEUE_PATIENCE {
            if !needs_loader {
                return state.ask(input);
            }
            drop(state);
            let (done, wait) = mpsc::channel();
            self.bell.send(done).map_err(|_| LOADER_GONE)?;
            let _ = wait.recv();
            state = lock(&self.state);
            // Another question may have cost the new process its life already.
            needs_loader = (state.process.as_ref()).is_err_and(|error| *error == lost());
        }
        Err(format!(
            "policy {} is busy: earlier decisions took more than {}s",
            state.name,
            QUEUE_PATIENCE.as_secs()
        ))
    }
}

impl Drop for PolicyEngine {
    fn drop(&mut self) {
        let mut state = lock(&self.state);
        state.file = None;
        state.process = Err(lost());
    }
}

fn lost() -> Error {
    Error::setup("the policy engine has ended")
}

fn serve(state: &Mutex<EngineState>, calls: &Receiver<Sender<()>>) {
    let round = match lock(state).file {
        Some(_) => ROUND,
        None => Duration::MAX,
    };
    loop {
        match calls.recv_timeout(round) {
            Ok(_done) => {
                let mut state = lock(state);
                state.reload();
                state.revive();
            }
            Err(RecvTimeoutError::Timeout) => lock(state).reload(),
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}

impl EngineState {
    fn ask(&mut self, input: &impl Serialize) -> Result<Rules, String> {
        let process = self.process.as_mut().map_err(|error| error.to_string())?;
        let name = &self.name;
        match process.ask(input) {
            Ok(Ok(rules)) => Ok(Rules {
                revision: self.revision.clone(),
                ..rules
            }),
            Ok(Err(why)) => Err(format!("policy {name} failed: {why}")),
            Err(fate) => {
                self.process = Err(lost());
                Err(format!("policy {name} {fate}"))
            }
        }
    }

    /// Puts a policy in force, unless one of its problems is an error.
    fn load(&mut self, policy: Policy) -> Result<Vec<Problem>> {
        let (process, problems) = EngineProcess::start(&self.program, &policy)?;
        if problems.iter().any(Problem::is_error) {
            return Ok(problems);
        }
        let revision = revision_of(&policy);
        self.record(revision.clone(), None)?;
        (self.policy, self.revision, self.process) = (policy, revision, Ok(process));
        for problem in &problems {
            self.warn(format!("policy {}", problem.in_file(&self.name)));
        }
        Ok(problems)
    }

    fn reload(&mut self) {
        let text = match self
            .file
            .as_mut()
            .map_or(FileChange::None, WatchedFile::take_change)
        {
            FileChange::None => return,
            FileChange::StillOpen if self.has_told_of_writer => return,
            FileChange::StillOpen => {
                self.has_told_of_writer = true;
                let name = &self.name;
                return self.warn(format!(
                    "policy {name} is still being written; the previous policy stays until it is closed"
                ));
            }
            FileChange::Text(text) => text,
        };
        self.has_told_of_writer = false;
        let policy = text.map(Policy::Rego);
        if policy.as_ref() == Ok(&self.policy) {
            return;
        }
        let revision = policy.as_ref().ok().and_then(revision_of);
        let error = match policy.and_then(|policy| self.load(policy)) {
            Ok(problems) if !problems.iter().any(Problem::is_error) => return,
            Ok(problems) => rejection(&self.name, &problems),
            Err(error) => error,
        };
        // Nothing goes ahead on this record, and a log that fails stops the sandbox by itself.
        let _ = self.record(revision, Some(error.to_string()));
        self.warn(format!("{error}; the previous policy stays in force"));
    }

    fn revive(&mut self) {
        if self.process.is_err() {
            self.process =
                EngineProcess::start(&self.program, &self.policy).map(|(process, _)| process);
        }
    }

    fn record(&self, revision: Option<String>, error: Option<String>) -> Result<()> {
        self.bus.record(|| Event::Policy {
            source: self.name.clone(),
            revision,
            error,
        })
    }

    fn warn(&mut self, line: String) {
        match &self.warn {
            Some(warn) => warn(&line),
            None => self.untold.push(line),
        }
    }
}

fn revision_of(policy: &Policy) -> Option<String> {
    let Policy::Rego(text) = policy else {
        return None;
    };
    let hash = Sha256::digest(text);
    Some(hash.iter().map(|byte| format!("{byte:02x}")).collect())
}

fn rejection(name: &str, problems: &[Problem]) -> Error {
    let mut errors = problems.iter().filter(|problem| problem.is_error());
    let first = errors.next().map(|problem| problem.in_file(name));
    let more = match errors.count() {
        0 => String::new(),
        count => format!(" (\"hutch policy check\" shows {count} more)"),
    };
    Error::invalid(format!("policy {}{more}", first.unwrap_or_default()))
}
