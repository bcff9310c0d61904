//! Finds out which of a policy's rules hold for an input. The work is done by a process of its own,
//! which is killed when it is late and replaced when it is gone or the policy's file has changed.
//!
//! One thread, the loader, reads the file and starts every process. A thread that asks may have
//! given up the rights for that, and a process dies with the thread that started it.

mod file;
mod source;
pub(crate) mod wire;

use std::{
    path::Path,
    process::Stdio,
    sync::{
        Arc, Mutex,
        mpsc::{self, Receiver, RecvTimeoutError, Sender},
    },
    time::{Duration, Instant},
};

use launch::{Cannot, Error, Result, lock, spawn_thread};
use serde::Serialize;
use sha2::{Digest, Sha256};

use self::{
    file::{FileChange, WatchedFile},
    wire::{Loaded, Policy, Problem, Vigil},
};
pub(crate) use self::{
    source::{is_url, shown},
    wire::Rules,
};
use crate::{
    events::{Event, bus::EventBus},
    helper,
    helper::{HelperProcess, LastingProgram},
};

/// How often the file is looked at while nothing is asked.
const ROUND: Duration = Duration::from_millis(500);
/// How long a question may wait for those before it.
const QUEUE_PATIENCE: Duration = Duration::from_secs(5);
const LOAD_PATIENCE: Duration = Duration::from_secs(20);
const PATIENCE: Duration = Duration::from_secs(2);
const LOADER_GONE: &str = "the policy's thread has ended";

/// Is told of a doubtful policy and of a rejected change. It must not call the engine.
type Warn = Box<dyn Fn(&str) + Send>;

pub(crate) struct PolicyEngine {
    state: Arc<Mutex<EngineState>>,
    /// Calls the loader, who drops the enclosed sender when all is up to date.
    bell: Sender<Sender<()>>,
}

struct EngineState {
    name: String,
    program: LastingProgram,
    bus: EventBus,
    file: Option<WatchedFile>,
    /// The last good one.
    policy: Policy,
    revision: Option<String>,
    may_deny_reads: bool,
    /// Or why there is none.
    process: Result<HelperProcess>,
    vigil: Vigil,
    warn: Warn,
}

impl PolicyEngine {
    /// Fails if the policy has an error. A server is not contacted before the first question.
    #[inline(never)]
    pub(crate) fn start(
        source: &Path,
        services: Option<&Path>,
        bus: EventBus,
        warn: Warn,
    ) -> Result<Self> {
        let (engine, problems) = Self::try_start(source, services, bus, warn)?;
        engine.ok_or_else(|| rejection(&shown(source), &problems))
    }

    /// All that is wrong with a policy, and an engine unless there is an error among it.
    pub(crate) fn try_start(
        source: &Path,
        services: Option<&Path>,
        bus: EventBus,
        warn: Warn,
    ) -> Result<(Option<Self>, Vec<Problem>)> {
        let (file, policy) = match is_url(source) {
            true => (None, source::server(source)?),
            false => WatchedFile::open(source).map(|(file, text)| (file, Policy::Rego(text)))?,
        };
        let state = Arc::new(Mutex::new(EngineState {
            name: shown(source),
            program: LastingProgram::find(services, "--policy", true)?,
            bus,
            file,
            policy: policy.clone(),
            revision: None,
            may_deny_reads: true,
            process: Err(Error::setup("no policy is loaded")),
            vigil: Vigil::default(),
            warn,
        }));
        let ((bell, calls), (report, loaded)) = (mpsc::channel(), mpsc::channel());
        let shared = Arc::clone(&state);
        let loader = move || {
            let _ = report.send(lock(&shared).load(policy));
            serve(&shared, &calls);
        };
        spawn_thread(loader).cannot("start a thread for the policy")?;
        let problems: Vec<_> = (loaded.recv()).map_err(|_| Error::setup(LOADER_GONE))??;
        let is_loaded = !problems.iter().any(Problem::is_error);
        Ok((is_loaded.then_some(Self { state, bell }), problems))
    }

    pub(crate) fn may_deny_reads(&self) -> bool {
        let state = lock(&self.state);
        state.may_deny_reads || state.process.is_err()
    }

    /// An error is the reason for a refusal. A file that was saved before this call counts in it.
    pub(crate) fn evaluate(&self, input: &impl Serialize) -> Result<Rules, String> {
        let began = Instant::now();
        let mut state = lock(&self.state);
        let is_stale = (state.file.as_ref()).is_some_and(WatchedFile::may_have_changed);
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
    /// A process that is late or has crashed is never asked again, so an answer can't be taken for
    /// that of another question.
    fn ask(&mut self, input: &impl Serialize) -> Result<Rules, String> {
        let process = self.process.as_mut().map_err(|error| error.to_string())?;
        let (name, deadline) = (&self.name, Some(Instant::now() + PATIENCE));
        let answer = process.channel.send(input, &[], deadline).and_then(|()| {
            self.vigil.keep(&process.channel);
            process.channel.receive::<Result<Rules, String>>(deadline)
        });
        match answer {
            Ok(Ok(rules)) => Ok(Rules {
                revision: self.revision.clone(),
                ..rules
            }),
            Ok(Err(why)) => Err(format!("policy {name} failed: {why}")),
            Err(error) => {
                let if_gone = format!("crashed, or needed more than {} MiB", wire::MEMORY_MIB);
                let fate = helper::fate(&error, PATIENCE, &if_gone);
                self.process = Err(lost());
                Err(format!("policy {name} {fate}"))
            }
        }
    }

    fn spawn(&self, policy: &Policy) -> Result<(HelperProcess, Loaded)> {
        let mut process = wire::ENGINE.start(&self.program.path, Stdio::null())?;
        let loaded = process.open(policy, &[], LOAD_PATIENCE)?;
        Ok((process, loaded))
    }

    /// Puts a policy in force, unless one of its problems is an error.
    fn load(&mut self, policy: Policy) -> Result<Vec<Problem>> {
        let (process, loaded) = self.spawn(&policy)?;
        let problems = loaded.problems;
        if problems.iter().any(Problem::is_error) {
            return Ok(problems);
        }
        let revision = revision_of(&policy);
        self.record(revision.clone(), None)?;
        (self.policy, self.revision, self.process) = (policy, revision, Ok(process));
        self.may_deny_reads = loaded.may_deny_reads;
        for problem in &problems {
            (self.warn)(&format!("policy {}", problem.in_file(&self.name)));
        }
        Ok(problems)
    }

    fn reload(&mut self) {
        let Some(file) = &mut self.file else { return };
        let text = match file.take_change() {
            FileChange::None => return,
            FileChange::StillOpen => {
                let name = &self.name;
                return (self.warn)(&format!(
                    "policy {name} is still being written; the previous policy stays until it is closed"
                ));
            }
            FileChange::Text(text) => text,
        };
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
        (self.warn)(&format!("{error}; the previous policy stays in force"));
    }

    fn revive(&mut self) {
        if self.process.is_err() {
            self.process = self.spawn(&self.policy).map(|(process, _)| process);
        }
    }

    fn record(&self, revision: Option<String>, error: Option<String>) -> Result<()> {
        self.bus.record(|| Event::Policy {
            source: self.name.clone(),
            revision,
            error,
        })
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
