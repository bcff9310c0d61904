//! Takes a sandbox's events from any thread, and passes them to the audit log and the trace.
//! Every sink sees `Start` first, `Exit` last, and the same order in between.

use std::{
    collections::BTreeSet,
    ffi::OsString,
    os::fd::{AsFd, BorrowedFd},
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use launch::{Cannot, Enforced, Error, Outcome, Result, Status, lock, spec::Spec};
use nix::sys::eventfd::{EfdFlags, EventFd};
use serde_json::{Value, json};

use super::{Event, JobEnd, log::Log, trace::Trace};
use crate::{events, files::workspace::apply::Applied};

const PATHS_IN_AN_EVENT: usize = 100;

/// The default one has no sinks.
#[derive(Clone, Default)]
pub(crate) struct EventBus {
    shared: Option<Arc<Shared>>,
    /// Why a trace is not quite what the environment asks for.
    pub(crate) warnings: Vec<String>,
}

struct Shared {
    has_vm: bool,
    log: Option<Log>,
    trace: Option<Trace>,
    jobs: AtomicU64,
    state: Mutex<State>,
    /// Readable once an event has been lost.
    alarm: EventFd,
}

#[derive(Default)]
struct State {
    /// `Start`, which is not complete until there is a plan, and the events that wait behind it.
    early: Vec<Event>,
    /// The commands and cells that have not finished.
    running: BTreeSet<u64>,
    fault: Option<Error>,
    has_ended: bool,
}

impl EventBus {
    /// Opens the sinks that `spec` asks for. `argv` is empty for a live sandbox.
    pub(crate) fn open(id: &str, spec: &Spec, argv: &[OsString]) -> Result<Self> {
        let log = (spec.audit.as_deref()).map(|path| Log::open(path, id, spec));
        let (log, mut warnings) = (log.transpose()?, Vec::new());
        let trace = Trace::start(id, spec, &mut warnings);
        if log.is_none() && trace.is_none() {
            let shared = None;
            return Ok(Self { shared, warnings });
        }
        // A command that holds a secret is refused, and logged all the same.
        let mut argv = events::words(argv);
        for value in spec
            .secret
            .iter()
            .flat_map(|it| &it.value)
            .map(|it| it.trim())
        {
            let quoting = argv.iter_mut().filter(|_| !value.is_empty());
            quoting.for_each(|word| *word = word.replace(value, "[secret]"));
        }
        let start = Event::Start {
            name: spec.name.clone(),
            argv,
            cwd: String::new(),
            options: spec.logged(),
            enforced: Value::Null,
        };
        let state = State {
            early: vec![start],
            ..State::default()
        };
        let shared = Some(Arc::new(Shared {
            has_vm: spec.vm,
            log,
            trace,
            jobs: 0.into(),
            state: state.into(),
            alarm: EventFd::from_flags(EfdFlags::EFD_CLOEXEC).cannot("watch the audit log")?,
        }));
        Ok(Self { shared, warnings })
    }

    /// Records the start, before any process of the sandbox exists.
    pub(crate) fn begin(&self, folder: &Path, protections: &Enforced) -> Result<()> {
        let Some(shared) = self.shared.as_ref() else {
            return Ok(());
        };
        let state = &mut *lock(&shared.state);
        if let Some(Event::Start { cwd, enforced, .. }) = state.early.first_mut() {
            *cwd = launch::text(folder);
            *enforced = json!(protections);
        }
        shared.catch_up(state)
    }

    /// Records the start of work on the host, for which there is no sandbox and no plan.
    pub(crate) fn begin_on_host(&self) -> Result<()> {
        (self.shared.as_ref()).map_or(Ok(()), |shared| shared.catch_up(&mut lock(&shared.state)))
    }

    /// Whatever the event stands for must not go ahead if this fails. The caller need not stop
    /// the sandbox: the supervisor hears the [`alarm`](Self::alarm).
    pub(crate) fn record(&self, event: impl FnOnce() -> Event) -> Result<()> {
        (self.shared.as_ref()).map_or(Ok(()), |it| it.record(event()))
    }

    pub(crate) fn is_on(&self) -> bool {
        self.shared.is_some()
    }

    /// Records that an action has not taken effect after all, and returns the error to pass on.
    pub(crate) fn failed(&self, action: &str, error: Error) -> Error {
        let recorded = self.record(|| Event::Failed {
            action: action.into(),
            error: error.to_string(),
        });
        recorded.err().unwrap_or(error)
    }

    /// Records an apply of the changes at and below `chosen`, and then what it has written.
    pub(crate) fn apply(
        &self,
        chosen: &[PathBuf],
        work: impl FnOnce() -> Result<Applied>,
    ) -> Result<Applied> {
        self.record(|| Event::Applying {
            paths: events::words(chosen),
        })?;
        let result = work();
        let (written, error) = match &result {
            Ok(report) => (&report.applied[..], report.refusal()),
            Err(error) => (&[][..], Some(error.clone())),
        };
        let mut batches = written.chunks(PATHS_IN_AN_EVENT);
        let first = batches.next().unwrap_or_default();
        for batch in [first].into_iter().chain(batches) {
            self.record(|| Event::Apply {
                paths: batch.iter().map(|note| note.host_path()).collect(),
                error: error.as_ref().map(Error::to_string),
            })
            .map_err(|why| {
                Error::setup(format!("{why}; {} changes were applied", written.len()))
            })?;
        }
        result
    }

    /// The number of the next command or cell.
    pub(crate) fn next_number(&self) -> u64 {
        (self.shared.as_ref()).map_or(0, |shared| shared.jobs.fetch_add(1, Relaxed) + 1)
    }

    pub(crate) fn alarm(&self) -> Option<BorrowedFd<'_>> {
        self.shared.as_ref().map(|shared| shared.alarm.as_fd())
    }

    /// Where the audit log is now, free of links.
    pub(crate) fn log_path(&self) -> Result<Option<PathBuf>> {
        let log = self.shared.as_ref().and_then(|shared| shared.log.as_ref());
        log.map(|log| log.real_path()).transpose()
    }

    /// Records the exit, unless that is done. `outcome` gets the log's last hash, or the reason
    /// why the log is not whole.
    pub(crate) fn end(&self, outcome: &mut Outcome) {
        if let Some(shared) = self.shared.as_ref() {
            shared.end(outcome);
        }
    }

    /// As [`end`](Self::end), for a sandbox that failed.
    pub(crate) fn fail(&self, id: &str, error: &Error) -> Outcome {
        let mut outcome = Outcome::new(id.into(), Status::SetupFailed);
        outcome.error = Some(error.to_string());
        self.end(&mut outcome);
        outcome
    }
}

impl Shared {
    fn record(&self, mut event: Event) -> Result<()> {
        if let Event::Finished(end) = &mut event {
            end.advisory = self.has_vm && super::is_commands_own(end.status);
        }
        let state = &mut *lock(&self.state);
        if state.has_ended {
            return Err(Error::setup("the sandbox has ended"));
        }
        if !state.early.is_empty() {
            state.early.push(event);
            return Ok(());
        }
        self.pass_on(state, &event)
    }

    fn catch_up(&self, state: &mut State) -> Result<()> {
        let early = std::mem::take(&mut state.early);
        early.iter().try_for_each(|it| self.pass_on(state, it))
    }

    fn pass_on(&self, state: &mut State, event: &Event) -> Result<()> {
        match event {
            Event::Command { number, .. } | Event::Cell { number, .. } => {
                state.running.insert(*number);
            }
            Event::Finished(end) => _ = state.running.remove(&end.number),
            _ => {}
        }
        if let Some(Err(error)) = self.log.as_ref().map(|log| log.record(event)) {
            state.fault.get_or_insert(error);
            let _ = self.alarm.write(1);
        }
        self.trace.iter().for_each(|trace| trace.record(event));
        state.fault.clone().map_or(Ok(()), Err)
    }

    fn end(&self, outcome: &mut Outcome) {
        let state = &mut *lock(&self.state);
        if !std::mem::replace(&mut state.has_ended, true) {
            // A failure stays in `state.fault`.
            let _ = self.catch_up(state);
            for number in std::mem::take(&mut state.running) {
                let cut_short = Event::Finished(JobEnd {
                    advisory: false,
                    number,
                    status: Status::Signaled,
                    exit_code: None,
                    error: Some("the sandbox has ended".into()),
                });
                let _ = self.pass_on(state, &cut_short);
            }
            if let Some(limit) = Event::struck(outcome.status, &outcome.enforced.limits) {
                let _ = self.pass_on(state, &limit);
            }
            state.spoil(outcome);
            let _ = self.pass_on(state, &Event::exit(outcome));
        }
        state.spoil(outcome);
        outcome.audit_head = self.log.as_ref().and_then(|log| log.head());
    }
}

impl State {
    fn spoil(&self, outcome: &mut Outcome) {
        if let Some(fault) = &self.fault
            && outcome.status != Status::SetupFailed
        {
            outcome.status = Status::AuditFailed;
            outcome.error = Some(fault.to_string());
        }
    }
}
