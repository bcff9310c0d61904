//! The `--cow` changes that would end with a live sandbox: says what they are, or keeps them as a
//! workspace.

use std::{
    fs::{self, File},
    io,
    os::fd::{AsRawFd, OwnedFd},
    path::Path,
    time::Instant,
};

use launch::{Cannot, Error, GRACE, Result, has_passed};

use super::{review, store::nameless_file, worker_call::WorkerCall};
use crate::{
    files::{
        worker::wire::{Bytes, CaptureTask, Captured, Method, RestoreTask, Span, Task, Tree},
        workspace::Workspace,
    },
    live::{Access, Live, gate::Wanted, pause::Work},
    sandbox::Sandbox,
};

/// The file in a layer home whose time is the start of the run.
const RUN: &str = "run";

/// Makes the report's line about dropped changes exact. It goes by the layers alone, and those
/// also hold what has been applied.
pub(crate) fn correct_report(live: &Live, are_kept: bool, warnings: &mut Vec<String>) {
    let cows = &live.sandbox.features.cows;
    let Some(line) = cows.dropped_changes() else {
        return;
    };
    let deadline = Some(Instant::now() + GRACE / 4);
    let in_time = || match has_passed(deadline) {
        true => Err(Error::setup("the end does not wait for this")),
        false => Ok(()),
    };
    let changed = match are_kept {
        true => Ok(Vec::new()),
        false => review::changed(&live.sandbox, &in_time),
    };
    if let Ok(changed) = changed {
        warnings.retain(|warning| *warning != line);
        warnings.extend(cows.say_dropped(changed));
    }
}

/// Copies the changes to a new workspace, if they have none, and then calls `end` with its name.
/// No command starts in between. After a failure there is no such workspace.
pub(crate) fn keep_changes(
    access: &Access,
    policy: Option<&str>,
    wanted: Wanted,
    end: impl Fn(Option<&str>),
) -> Result<()> {
    let (sandbox, work) = (&access.live().sandbox, Work::begin(access, wanted)?);
    if sandbox.features.cows.dropped_changes().is_none() {
        return wanted().map(|()| end(None));
    }
    work.paused(|pause| {
        let check = &|| pause.check();
        let changed = review::changed(sandbox, check)?;
        if changed.is_empty() {
            return check().map(|()| end(None));
        }
        let source = |&index: &usize| &*sandbox.cows()[index].source;
        let sources: Vec<_> = changed.iter().map(source).collect();
        let workspace = Workspace::for_run(&format!("idle-{}", sandbox.init.plan.id), &sources)?;
        let fill = || {
            policy.map_or(Ok(()), |policy| workspace.note_policy(policy))?;
            (changed.iter())
                .try_for_each(|&index| copy_layer(sandbox, index, &workspace, check))?;
            check()
        };
        if let Err(error) = fill() {
            return workspace.discard().and(Err(error));
        }
        end(Some(&workspace.name));
        Ok(())
    })
}

/// Goes by way of an archive, as a snapshot and a rollback do, so the layer arrives whole or not
/// at all, and as the caller's own.
fn copy_layer(
    sandbox: &Sandbox,
    index: usize,
    workspace: &Workspace,
    wanted: Wanted,
) -> Result<()> {
    let source = &sandbox.cows()[index].source;
    let action = format!("keep the changes to {}", source.display());
    let (from, to) = (sandbox.layer_home(index)?, workspace.layer(source)?.home);
    copy_records(&from, &workspace.home_of(source)).cannot(&action)?;
    let archive = nameless_file(&to).cannot(&action)?;
    let tree = |home| Tree {
        path: Bytes::of(source),
        home: Some(home),
    };

    let mut call = WorkerCall::default();
    let task = CaptureTask {
        has_owners: false,
        archive: call.pass(&archive),
        free: Span {
            start: 0,
            length: u64::MAX,
        },
        trees: vec![(tree(call.pass(&from)), None)],
    };
    let captured: Option<[Captured; 1]> = call.run(Task::Capture(task), wanted)?;
    let [captured] = (captured.ok_or(io::ErrorKind::FileTooLarge)).cannot(&action)?;

    let mut call = WorkerCall::default();
    let task = RestoreTask {
        archive: call.pass(&archive),
        trees: vec![(tree(call.pass(&to)), captured.listing)],
        kept: Vec::new(),
        method: Method::Replace,
        cgroup: Vec::new(),
        word: None,
    };
    call.run::<Vec<String>>(Task::Restore(task), wanted)
        .map(drop)
}

/// Conflicts count from the sandbox's start, when its layer was made, and from what applies noted.
fn copy_records(from: &OwnedFd, to: &Path) -> io::Result<()> {
    let from = format!("/proc/self/fd/{}", from.as_raw_fd());
    let born = fs::metadata(&from)?.created();
    File::open(to.join(RUN))?.set_modified(born.unwrap_or(std::time::UNIX_EPOCH))?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        if entry.file_type()?.is_file() {
            fs::copy(entry.path(), to.join(entry.file_name()))?;
        }
    }
    Ok(())
}
