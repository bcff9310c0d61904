//! Snapshots, rollbacks, commits, diffs and applies of a live sandbox's files. The workload stands
//! still meanwhile. Work that is no longer wanted stops and leaves nothing behind, except a rollback
//! that has begun: that is seen through, and if it fails half way, the sandbox ends.

mod commit;
mod files;
mod review;
mod store;
mod unapplied;
mod worker_call;

use std::{cell::Cell, collections::BTreeMap, os::fd::BorrowedFd, path::PathBuf, sync::Mutex};

use launch::{Error, Result, kernel_file, lock, quoted, supervisor::Process};
use serde::{Deserialize, Serialize};

use self::files::{Files, Snapshot};
pub(crate) use self::{
    commit::commit,
    review::{ApplyOptions, DiffOptions, diff},
    unapplied::{correct_report, keep_changes},
};
use super::{
    Access, EndedProcess, Live,
    frozen::{end_each, has_any, inner_pid, name_each},
    gate::Wanted,
    pause::{ATTEMPTS, Pause, Work},
};
use crate::{events::Event, files::workspace::apply::Applied};

const MAX_SNAPSHOTS: usize = 256;
const MAX_WARNINGS: usize = 100;

/// What a rollback had to do.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct RolledBack {
    ended: Vec<EndedProcess>,
    #[serde(serialize_with = "launch::as_escaped")]
    pub(crate) warnings: Vec<String>,
    /// Whether a notebook's variables went back too.
    #[serde(default)]
    pub(crate) variables: bool,
}

#[derive(Default)]
pub(crate) struct Snapshots(Mutex<State>);

#[derive(Default)]
struct State {
    files: Option<Files>,
    /// An apply leaves only their numbers.
    taken: BTreeMap<u64, Option<Snapshot>>,
    made: u64,
    /// The snapshot that was last taken or gone back to, which the files are likeliest to resemble.
    nearest: u64,
}

impl State {
    fn release(&mut self, snapshots: impl IntoIterator<Item = Snapshot>) {
        if let Some(files) = &mut self.files {
            snapshots.into_iter().for_each(|it| files.release(&it));
        }
    }
}

impl Snapshots {
    /// With `alone`, no process but the `spared` may exist.
    pub(crate) fn take(
        &self,
        access: &Access,
        spared: &[u32],
        alone: bool,
        wanted: Wanted,
    ) -> Result<u64> {
        access.live().refuse_in_vm("a snapshot")?;
        let work = Work::begin(access, wanted)?;
        let (live, state) = (access.live(), &mut *lock(&self.0));
        let files = match &mut state.files {
            Some(files) => files,
            empty => empty.insert(Files::new(&live.sandbox)?),
        };
        let snapshots = || state.taken.values().flatten();
        if snapshots().count() >= MAX_SNAPSHOTS {
            return Err(Error::invalid(format!(
                "the limit of {MAX_SNAPSHOTS} marks is reached; forget one"
            )));
        }
        let nearest = state.taken.get(&state.nearest).and_then(Option::as_ref);
        let is_other = |process: &Process| !is_among(process, spared);
        if alone && let Some(others) = name_each(&live.process, is_other) {
            return Err(Error::invalid(format!(
                "cannot take a snapshot while other processes run: {others}; wait for them or end them"
            )));
        }
        files.check()?;
        let _home = files.hold_home(None)?;
        let snapshot = work.paused(|pause| {
            let (earlier, changes @ (_, revokes)) =
                (nearest.or(snapshots().last()), access.path_changes());
            let snapshot = files.capture(earlier, revokes, &|| pause.check());
            // A grant mounts over a name in the scratch folders, and a revoke takes names out.
            let held = match access.path_changes() == changes {
                true => pause.check(),
                false => Err(pause.broken_by("the grants")),
            };
            if let (Ok(snapshot), Err(_)) = (&snapshot, &held) {
                files.release(snapshot);
            }
            held.and(snapshot)
        })?;
        state.made += 1;
        state.nearest = state.made;
        state.taken.insert(state.made, Some(snapshot));
        (live.bus()).record(|| Event::Snapshot { mark: state.made })?;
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
        let (live, state) = (access.live(), &mut *lock(&self.0));
        let snapshot = state.taken.get(&number).ok_or_else(|| no_such(number))?;
        let (snapshot, files) = snapshot.as_ref().zip(state.files.as_ref()).ok_or_else(|| {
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
        let bus = live.bus();
        bus.record(|| Event::Rollback { mark: number })?;
        let restore = || {
            files.check()?;
            files.check_room(snapshot, &wanted)?;
            let turn = files.hold_home(Some(snapshot))?;
            work.check_pausable(|process| is_among(process, spared))?;
            wanted()?;
            has_begun.set(true);
            let mut ended = end_all_but(live, spared)?;
            let warnings = work.paused(|pause| {
                let restore =
                    |links: &[PathBuf]| files.restore(snapshot, turn.as_ref(), links, alive);
                let warnings = restore_whole(access, restore, pause, &mut ended);
                // Nothing may run again on files that are half restored.
                Ok(warnings.inspect_err(|_| live.init().kill()))
            })?;
            Ok((ended, warnings))
        };
        let (ended, warnings) = restore().map_err(|error| bus.failed("rollback", error))?;
        let end = |error| access.end_because("a rollback failed half way", &error);
        let warnings = warnings.map_err(|error| bus.failed("rollback", end(error)))?;
        let warnings = not_restored(access, snapshot)
            .into_iter()
            .chain(moved_grants(access))
            .chain(warnings);
        let warnings = warnings.take(MAX_WARNINGS).collect();
        state.nearest = number;
        Ok(RolledBack {
            ended,
            warnings,
            variables: false,
        })
    }

    pub(crate) fn is_usable(&self, number: u64) -> bool {
        matches!(lock(&self.0).taken.get(&number), Some(Some(_)))
    }

    pub(crate) fn forget(&self, number: u64) -> Result<()> {
        let state = &mut *lock(&self.0);
        let snapshot = state.taken.remove(&number).ok_or_else(|| no_such(number))?;
        state.release(snapshot);
        Ok(())
    }

    pub(crate) fn apply(
        &self,
        access: &Access,
        options: &ApplyOptions,
        client: BorrowedFd,
        wanted: Wanted,
    ) -> Result<Applied> {
        let sandbox = &access.live().sandbox;
        (access.live()).refuse_in_vm("an apply while the sandbox runs")?;
        review::check(sandbox, "apply")?;
        let verdicts = review::judge(access, options, client, wanted)?;
        let work = Work::begin(access, wanted)?;
        let state = &mut *lock(&self.0);
        // What can't be done afterwards has to be known before.
        review::refresh(sandbox)?;
        let mut refreshed = Ok(());
        let report = sandbox.features.bus.apply(options.chosen(), || {
            work.paused(|pause| {
                let has_written = Cell::new(false);
                let applied =
                    review::apply(sandbox, options, verdicts.as_ref(), pause, &has_written);
                if has_written.get() {
                    let stale: Vec<_> = state.taken.values_mut().flat_map(Option::take).collect();
                    state.release(stale);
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
    restore: impl Fn(&[PathBuf]) -> Result<Vec<String>>,
    pause: &mut Pause,
    ended: &mut Vec<EndedProcess>,
) -> Result<Vec<String>> {
    let (mut first_error, mut attempt) = (None, 1);
    while attempt <= ATTEMPTS {
        let (revokes, (_held, links)) = (access.revokes(), access.hold_grants());
        let restored = restore(&links);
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

/// The warning about the grants that have written straight to the host since `snapshot`.
fn not_restored(access: &Access, snapshot: &Snapshot) -> Option<String> {
    let places = access.writable_since(snapshot.revokes);
    let names: Vec<_> = places.iter().map(|place| quoted(place)).collect();
    (!names.is_empty()).then(|| {
        format!(
            "not rolled back, as --rw writes straight to the host: {}; a --cow folder does go back",
            names.join(", ")
        )
    })
}

/// Warnings about the grants in an image's root that went along with a folder that was renamed.
fn moved_grants(access: &Access) -> Vec<String> {
    let init = access.live().init();
    if !init.plan.is_image {
        return Vec::new();
    }
    // If it can't be read, the sandbox has ended.
    let Ok(table) = kernel_file::read(format!("/proc/{}/mountinfo", init.pid())) else {
        return Vec::new();
    };
    let points = kernel_file::mounts(&table).map(|mount| mount.point());
    let points = Vec::from_iter(points.filter(|point| point.parent().is_some()));
    let is_moved = |place: &PathBuf| !points.iter().any(|point| place.starts_with(point));
    let warning = |place: PathBuf| {
        let place = quoted(&place);
        format!("{place} was a grant, which has moved with a folder above it and is not moved back")
    };
    (access
        .grant_places()
        .into_iter()
        .filter(is_moved)
        .map(warning))
    .collect()
}

fn is_among(process: &Process, pids: &[u32]) -> bool {
    inner_pid(process).is_some_and(|pid| pids.contains(&pid))
}

fn end_all_but(live: &Live, spared: &[u32]) -> Result<Vec<EndedProcess>> {
    // The spared keep running: a stopped process gets SIGHUP when its group is orphaned.
    let (mut ended, is_doomed) = (Vec::new(), |process: &Process| !is_among(process, spared));
    for _ in 0..10 {
        if end_each(&live.process, &mut ended, is_doomed) && !has_any(&live.process, is_doomed) {
            return Ok(ended);
        }
    }
    Err(Error::setup(
        "some processes would not end, so no file was changed; try again",
    ))
}
