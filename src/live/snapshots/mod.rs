//! Snapshots, rollbacks, diffs and applies of a live sandbox's files. The workload stands still
//! meanwhile. Work that is no longer wanted stops and leaves nothing behind, except a rollback that
//! has begun: that is seen through, and if it fails half way, the sandbox ends.

mod files;
mod review;
mod store;
mod unapplied;
mod worker_call;

use std::{
    cell::Cell,
    collections::BTreeMap,
    os::fd::{BorrowedFd, OwnedFd},
    path::PathBuf,
    sync::Mutex,
};

use launch::{
    error::{Error, Result, quoted},
    mutex::lock,
    supervisor::tree::Process,
};
use serde::{Deserialize, Serialize};

use self::files::{Files, Mark};
pub(crate) use self::unapplied::{correct_report, keep_changes};
use super::{
    Access, EndedProcess, Live,
    frozen::{describe, end_each, name_each},
    gate::Wanted,
    pause::{ATTEMPTS, Pause, Work},
};
use crate::{
    events::Event,
    files::{worker::wire::DiffFormat, workspace::apply::Applied},
    sandbox::Sandbox,
};

const MAX_MARKS: usize = 256;
const MAX_WARNINGS: usize = 100;

/// What a rollback had to do.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct RolledBack {
    ended: Vec<EndedProcess>,
    #[serde(serialize_with = "launch::error::as_escaped")]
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
    fn release(&mut self, sandbox: &Sandbox, mark: Option<Mark>) {
        if let Some((files, mark)) = self.files.as_mut().zip(mark) {
            files.release(sandbox, &mark);
        }
    }
}

impl Marks {
    /// With `alone`, no process but the `spared` may exist.
    pub(crate) fn snapshot(
        &self,
        access: &Access,
        spared: &[u32],
        alone: bool,
        wanted: Wanted,
    ) -> Result<u64> {
        let work = Work::begin(access, wanted)?;
        let (live, state) = (access.live(), &mut *lock(&self.state));
        let files = match &mut state.files {
            Some(files) => files,
            empty => empty.insert(Files::new(&live.sandbox)?),
        };
        let marks = || state.marks.values().flatten();
        if marks().count() >= MAX_MARKS {
            return Err(Error::invalid(format!(
                "the limit of {MAX_MARKS} marks is reached; forget one"
            )));
        }
        let nearest = state.marks.get(&state.nearest).and_then(Option::as_ref);
        let is_other = |process: &Process| !is_among(process, spared);
        if alone && let Some(others) = name_each(&live.process, is_other) {
            return Err(Error::invalid(format!(
                "cannot take a snapshot while other processes run: {others}; wait for them or end them"
            )));
        }
        files.check(&live.sandbox)?;
        let mark = work.paused(|pause| {
            let (earlier, revokes) = (nearest.or(marks().last()), access.revokes());
            let mark = files.capture(&live.sandbox, earlier, revokes, &|| pause.check());
            // A revoke takes its names out of the scratch folders.
            let held = match access.revokes() == revokes {
                true => pause.check(),
                false => Err(pause.broken_by("the grants")),
            };
            if let (Ok(mark), Err(_)) = (&mark, &held) {
                files.release(&live.sandbox, mark);
            }
            held.and(mark)
        })?;
        state.made += 1;
        state.nearest = state.made;
        state.marks.insert(state.made, Some(mark));
        (live.journal()).record(|| Event::Snapshot { mark: state.made })?;
        Ok(state.made)
    }

    /// Once it has begun, it only stops when the sandbox is no longer `alive`.
    pub(crate) fn rollback(
        &self,
        access: &Access,
        number: u64,
        spared: &[u32],
        [wanted, alive]: [Wanted; 2],
    ) -> Result<RolledBack> {
        let has_begun = Cell::new(false);
        let wanted = || if has_begun.get() { alive() } else { wanted() };
        let work = Work::begin(access, &wanted)?;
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
        let journal = live.journal();
        journal.record(|| Event::Rollback { mark: number })?;
        let restore = || {
            files.check(&live.sandbox)?;
            work.check_pausable(|process| is_among(process, spared))?;
            wanted()?;
            has_begun.set(true);
            let mut ended = end_all_but(live, spared)?;
            let warnings = work.paused(|pause| {
                let warnings = restore_whole(access, (files, mark), pause, &mut ended, alive);
                // Nothing may run again on files that are half restored.
                Ok(warnings.inspect_err(|_| live.init().kill()))
            })?;
            Ok((ended, warnings))
        };
        let (ended, warnings) = restore().map_err(|error| journal.failed("rollback", error))?;
        let warnings = warnings.map_err(|error| {
            journal.failed(
                "rollback",
                access.end_because("a rollback failed half way", &error),
            )
        })?;
        let warnings = not_restored(access, mark).into_iter().chain(warnings);
        let warnings = warnings.take(MAX_WARNINGS).collect();
        state.nearest = number;
        Ok(RolledBack { ended, warnings })
    }

    pub(crate) fn forget(&self, live: &Live, number: u64) -> Result<()> {
        let state = &mut *lock(&self.state);
        let mark = state.marks.remove(&number).ok_or_else(|| no_such(number))?;
        state.release(&live.sandbox, mark);
        Ok(())
    }

    /// Returns warnings.
    pub(crate) fn diff(
        &self,
        access: &Access,
        format: DiffFormat,
        skip_ignored: bool,
        max_bytes: Option<u64>,
        output: &OwnedFd,
        wanted: Wanted,
    ) -> Result<Vec<String>> {
        let sandbox = &access.live().sandbox;
        review::check(sandbox, "diff")?;
        let spool = review::spool_for(output)?;
        let mut start = None;
        let warnings = Work::begin(access, wanted)?.paused(|pause| {
            review::start_over(spool.as_ref().unwrap_or(output), &mut start)?;
            let check = || pause.check();
            let warnings = review::diff(
                sandbox,
                format,
                skip_ignored,
                max_bytes,
                output,
                spool.as_ref(),
                &check,
            );
            check().and(warnings)
        })?;
        if let Some(spool) = spool {
            review::pour(&spool, output, wanted)?;
        }
        Ok(warnings)
    }

    pub(crate) fn apply(
        &self,
        access: &Access,
        chosen: &[PathBuf],
        skip_ignored: bool,
        client: BorrowedFd,
        wanted: Wanted,
    ) -> Result<Applied> {
        let sandbox = &access.live().sandbox;
        review::check(sandbox, "apply")?;
        let verdicts = review::judge(access, chosen, skip_ignored, client, wanted)?;
        let work = Work::begin(access, wanted)?;
        let state = &mut *lock(&self.state);
        // What can't be done afterwards has to be known before.
        review::refresh(sandbox)?;
        let mut refreshed = Ok(());
        let report = sandbox.features.journal.apply(chosen, || {
            work.paused(|pause| {
                let (applied, has_written) =
                    review::apply(sandbox, chosen, skip_ignored, verdicts.as_ref(), pause);
                if has_written {
                    let marks: Vec<_> = state.marks.values_mut().map(Option::take).collect();
                    marks
                        .into_iter()
                        .for_each(|mark| state.release(sandbox, mark));
                    refreshed = review::refresh(sandbox);
                }
                applied
            })
        })?;
        refreshed
            .map_err(|error| Error::setup(format!("the changes were applied, but {error}")))?;
        Ok(report)
    }
}

/// Restores the files, and again if a revoke or a process that left the pause got in the way.
fn restore_whole(
    access: &Access,
    (files, mark): (&Files, &Mark),
    pause: &mut Pause,
    ended: &mut Vec<EndedProcess>,
    alive: Wanted,
) -> Result<Vec<String>> {
    let (mut first_error, mut attempt) = (None, 1);
    while attempt <= ATTEMPTS {
        let (revokes, (_held, links)) = (access.revokes(), access.hold_grants());
        let restored = files.restore(&access.live().sandbox, mark, &links, alive);
        let is_revoked = access.revokes() != revokes;
        match restored {
            Ok(warnings) if !is_revoked && pause.has_held() => return Ok(warnings),
            Ok(_) => {}
            Err(error) => _ = first_error.get_or_insert(error),
        }
        attempt += usize::from(!is_revoked);
        pause.mend(ended);
    }
    Err(first_error.unwrap_or_else(|| Error::setup("processes kept leaving the pause")))
}

fn no_such(number: u64) -> Error {
    Error::invalid(format!(
        "this sandbox has no mark {number}; it was forgotten, or never taken"
    ))
}

/// The warning about the grants that have written straight to the host since `mark`.
fn not_restored(access: &Access, mark: &Mark) -> Option<String> {
    let places = access.writable_since(mark.revokes);
    let names: Vec<_> = places.iter().map(|place| quoted(place)).collect();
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

fn end_all_but(live: &Live, spared: &[u32]) -> Result<Vec<EndedProcess>> {
    // The spared keep running: a stopped process gets SIGHUP when its group is orphaned.
    let (mut ended, is_doomed) = (Vec::new(), |process: &Process| !is_among(process, spared));
    for _ in 0..10 {
        if end_each(&live.process, &mut ended, is_doomed)
            && name_each(&live.process, is_doomed).is_none()
        {
            return Ok(ended);
        }
    }
    Err(Error::setup(
        "some processes would not end, so no file was changed; try again",
    ))
}
