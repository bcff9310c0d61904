//! Snapshots, rollbacks, diffs and applies of a live sandbox's files. The workload stands still
//! meanwhile, and when a rollback fails half way, the sandbox ends.

mod errand;
mod files;
mod review;
mod vault;

use std::{
    collections::BTreeMap,
    os::fd::{BorrowedFd, OwnedFd},
    path::PathBuf,
    sync::Mutex,
};

use serde::{Deserialize, Serialize};

use self::files::{Files, Mark};
use super::{
    Access, EndedProcess, Live,
    frozen::{Frozen, describe, end_each},
    paths::Paths,
    tree::Process,
};
use crate::{
    error::{Error, ErrorKind, Result, quoted},
    event::Event,
    mutex::lock,
    plan::Plan,
    worker::wire::DiffFormat,
    workspace::apply::Applied,
};

const MAX_MARKS: usize = 256;
/// How many processes an error names.
const MAX_NAMED: usize = 10;
const MAX_WARNINGS: usize = 100;

/// What a rollback had to do.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct RolledBack {
    ended: Vec<EndedProcess>,
    warnings: Vec<String>,
}

#[derive(Default)]
pub(crate) struct Marks {
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    files: Option<Files>,
    /// An apply leaves only their numbers.
    marks: BTreeMap<u64, Option<Mark>>,
    made: u64,
    /// The mark that was last taken or gone back to, which the files are likeliest to resemble.
    nearest: u64,
}

impl State {
    fn release(&mut self, plan: &Plan, mark: Option<Mark>) {
        if let Some((files, mark)) = self.files.as_mut().zip(mark) {
            files.release(plan, &mark);
        }
    }
}

impl Marks {
    /// With `alone`, no process but the `spared` may exist.
    pub(crate) fn snapshot(&self, access: &Access, spared: &[u32], alone: bool) -> Result<u64> {
        let (live, state) = (access.live(), &mut *lock(&self.state));
        let files = match &mut state.files {
            Some(files) => files,
            empty => empty.insert(Files::new(&live.init)?),
        };
        let marks = || state.marks.values().flatten();
        if marks().count() >= MAX_MARKS {
            return Err(Error::invalid(format!(
                "the limit of {MAX_MARKS} marks is reached; forget one"
            )));
        }
        let nearest = state.marks.get(&state.nearest).and_then(Option::as_ref);
        let mark = access.undisturbed(|paths| {
        if alone && let Some(others) = name_each(live, |process| !is_among(process, spared)) {
            return Err(Error::invalid(format!(
                "cannot take a snapshot while other processes run: {others}; wait for them or end them"
            )));
        }
            files::check(&live.init, paths)?;
            let frozen = Frozen::new(&live.process);
            let mark = files.capture(&live.init, nearest.or(marks().last()))?;
            if let Some(restless) = name_each(live, |process| frozen.has_stirred(process)) {
                files.release(live.plan(), &mark);
                return Err(Error::invalid(format!(
                    "cannot take a snapshot, because {restless} did not stay stopped; try again, or end it"
                )));
            }
            Ok(mark)
        })?;
        state.made += 1;
        state.nearest = state.made;
        state.marks.insert(state.made, Some(mark));
        (live.plan().journal).record(|| Event::Snapshot { mark: state.made })?;
        Ok(state.made)
    }

    pub(crate) fn rollback(
        &self,
        access: &Access,
        number: u64,
        spared: &[u32],
    ) -> Result<RolledBack> {
        let (live, state) = (access.live(), &mut *lock(&self.state));
        let mark = state.marks.get(&number).ok_or_else(|| no_such(number))?;
        let (mark, files) = mark.as_ref().zip(state.files.as_ref()).ok_or_else(|| {
            Error::invalid(format!(
                "cannot roll back to mark {number}: an apply has since changed the host's files, \
                 which the mark rests on; take a new snapshot"
            ))
        })?;
        if live.has_own_command {
            return Err(Error::invalid(
                "a rollback would end the command of \"hutch run\"; use a sandbox from \"hutch start\"",
            ));
        }
        let journal = &live.plan().journal;
        journal.record(|| Event::Rollback { mark: number })?;
        let restored = access.undisturbed(|paths| {
            files::check(&live.init, paths)?;
            let ended = end_all_but(live, spared)?;
            let _frozen = Frozen::new(&live.process);
            let warnings = files.restore(&live.init, paths, mark);
            let warnings = warnings.map(|own| not_restored(paths).into_iter().chain(own).collect());
            // Nothing may run again on files that are half restored.
            Ok((ended, warnings.inspect_err(|_| live.init.kill())))
        });
        let (ended, warnings) = restored.map_err(|error| journal.failed("rollback", error))?;
        let mut warnings: Vec<_> = warnings.map_err(|error| {
            journal.failed(
                "rollback",
                access.end_because("a rollback failed half way", &error),
            )
        })?;
        warnings.truncate(MAX_WARNINGS);
        state.nearest = number;
        Ok(RolledBack { ended, warnings })
    }

    pub(crate) fn forget(&self, live: &Live, number: u64) -> Result<()> {
        let state = &mut *lock(&self.state);
        let mark = state.marks.remove(&number).ok_or_else(|| no_such(number))?;
        state.release(live.plan(), mark);
        Ok(())
    }

    /// Returns warnings.
    pub(crate) fn diff(
        &self,
        access: &Access,
        format: DiffFormat,
        max_bytes: Option<u64>,
        output: &OwnedFd,
    ) -> Result<Vec<String>> {
        let live = access.live();
        review::check(live.plan(), "diff")?;
        let spool = review::spool_for(output)?;
        let warnings = access.undisturbed(|_| {
            let _frozen = Frozen::new(&live.process);
            review::diff(&live.init, format, max_bytes, output, spool.as_ref())
        })?;
        if let Some(spool) = spool {
            review::pour(&live.init, &spool, output)?;
        }
        Ok(warnings)
    }

    pub(crate) fn apply(
        &self,
        access: &Access,
        chosen: &[PathBuf],
        client: BorrowedFd,
    ) -> Result<Applied> {
        let live = access.live();
        review::check(live.plan(), "apply")?;
        let verdicts = review::judge(access, chosen, client)?;
        let state = &mut *lock(&self.state);
        access.undisturbed(|_| {
            let _frozen = Frozen::new(&live.process);
            // What can't be done afterwards has to be known before.
            review::refresh(&live.init)?;
            let applied =
                (live.plan().journal).apply(chosen, || review::apply(&live.init, chosen, verdicts));
            let is_host_unchanged = match &applied {
                Ok(report) => report.applied.is_empty(),
                Err(error) => error.kind() == ErrorKind::InvalidInput,
            };
            if is_host_unchanged {
                return applied;
            }
            let marks: Vec<_> = state.marks.values_mut().map(Option::take).collect();
            marks
                .into_iter()
                .for_each(|mark| state.release(live.plan(), mark));
            let refreshed = review::refresh(&live.init);
            applied.and_then(|report| {
                refreshed
                    .map(|()| report)
                    .map_err(|error| Error::setup(format!("the changes were applied, but {error}")))
            })
        })
    }
}

fn no_such(number: u64) -> Error {
    Error::invalid(format!(
        "this sandbox has no mark {number}; it was forgotten, or never taken"
    ))
}

/// The warning about the grants that write straight to the host.
fn not_restored(paths: &Paths) -> Option<String> {
    let shown = paths.grants.iter().map(|grant| &grant.shown);
    let names: Vec<_> = (shown.filter(|it| it.writable && !it.is_cow))
        .map(|it| quoted(&it.dest))
        .collect();
    (!names.is_empty()).then(|| {
        format!(
            "not rolled back, as --rw writes straight to the host: {}; a --cow folder does go back",
            names.join(", ")
        )
    })
}

fn is_among(process: &Process, pids: &[u32]) -> bool {
    describe(&process.folder()).is_some_and(|it| pids.contains(&it.pid))
}

/// The chosen processes as an error lists them, if there are any.
fn name_each(live: &Live, is_chosen: impl Fn(&Process) -> bool) -> Option<String> {
    let mut names = Vec::new();
    live.process.each_of_workload(|process| {
        let named = is_chosen(process).then(|| describe(&process.folder()));
        names.extend(
            named
                .flatten()
                .map(|it| format!("{:?} (pid {})", it.name, it.pid)),
        );
    });
    if names.len() > MAX_NAMED {
        let rest = names.split_off(MAX_NAMED).len();
        names.push(format!("and {rest} more"));
    }
    (!names.is_empty()).then(|| names.join(", "))
}

fn end_all_but(live: &Live, spared: &[u32]) -> Result<Vec<EndedProcess>> {
    // The spared keep running: a stopped process gets SIGHUP when its group is orphaned.
    let (mut ended, is_doomed) = (Vec::new(), |process: &Process| !is_among(process, spared));
    for _ in 0..10 {
        if end_each(&live.process, &mut ended, is_doomed) && name_each(live, is_doomed).is_none() {
            return Ok(ended);
        }
    }
    Err(Error::setup(
        "some processes would not end, so no file was changed; try again",
    ))
}
