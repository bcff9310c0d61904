//! `diff` and `apply` on the `--cow` folders of a running sandbox.

use std::{
    cell::Cell,
    env,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::{Path, PathBuf},
};

use launch::{
    error::{Cannot, Error, ErrorKind, Result},
    spec::ByteSize,
};
use rustix::fs::{
    FileType, MemfdFlags, Mode, OFlags, SeekFrom, fstat, ftruncate, memfd_create, open, seek, tell,
};

use super::{files, worker_call::WorkerCall};
use crate::{
    files::{
        layers,
        worker::wire::{Bytes, DiffFormat, Slot, Task},
        workspace::apply::{Applied, Verdict, Verdicts},
    },
    live::{
        Access,
        gate::Wanted,
        pause::{Pause, Work},
    },
    policy::judge_changes,
    sandbox::Sandbox,
};

const MAX_SPOOL: u64 = 1 << 30;

pub(super) fn check(sandbox: &Sandbox, what: &str) -> Result<()> {
    match sandbox.features.cows.folders.is_empty() {
        false => Ok(()),
        true => Err(Error::invalid(format!(
            "there is nothing to {what}: this sandbox has no --cow folder"
        ))),
    }
}

/// A nameless file to hold a diff, if `output` could keep its writer waiting.
pub(super) fn spool_for(output: &OwnedFd) -> Result<Option<OwnedFd>> {
    if fstat(output).is_ok_and(|it| FileType::from_raw_mode(it.st_mode).is_file()) {
        return Ok(None);
    }
    let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
    open(env::temp_dir(), flags, Mode::RUSR | Mode::WUSR)
        .or_else(|_| memfd_create(c"hutch-diff", MemfdFlags::CLOEXEC))
        .map(Some)
        .cannot("make room for the diff")
}

/// Takes back what an earlier attempt wrote. The first call notes the file's offset and size.
pub(super) fn start_over(file: &OwnedFd, start: &mut Option<(u64, u64)>) -> Result<()> {
    let writing = "write the diff";
    if let Some((offset, size)) = *start {
        ftruncate(file, size).cannot(writing)?;
        return seek(file, SeekFrom::Start(offset))
            .map(drop)
            .cannot(writing);
    }
    let size = fstat(file).cannot(writing)?.st_size as u64;
    *start = Some((tell(file).cannot(writing)?, size));
    Ok(())
}

pub(super) fn pour(spool: &OwnedFd, output: &OwnedFd, wanted: Wanted) -> Result<()> {
    let mut call = WorkerCall::default();
    let (from, to) = (call.pass(spool), call.pass(output));
    call.run(Task::Pour { from, to }, wanted)
}

/// Writes to `spool`, if there is one, in the style that suits `output`, and returns warnings.
pub(super) fn diff(
    sandbox: &Sandbox,
    format: DiffFormat,
    skip_ignored: bool,
    max_bytes: Option<u64>,
    output: &OwnedFd,
    spool: Option<&OwnedFd>,
    wanted: Wanted,
) -> Result<Vec<String>> {
    let room = spool.map_or(u64::MAX, |_| files::room(sandbox).min(MAX_SPOOL));
    let (homes, mut call) = (homes(sandbox)?, WorkerCall::default());
    let task = Task::Diff {
        layers: pass(&mut call, sandbox, &homes),
        format,
        skip_ignored,
        output: call.pass(output),
        spool: call.pass(spool.unwrap_or(output)),
        max_bytes: max_bytes.unwrap_or(u64::MAX).min(room),
    };
    let warnings: Option<_> = call.run(task, wanted)?;
    warnings.ok_or_else(|| {
        Error::invalid(match max_bytes.filter(|&asked| asked <= room) {
            Some(asked) => {
                format!("the diff exceeds max_bytes={asked}; raise that, or leave out the patch")
            }
            None => format!(
                "the diff exceeds {}, the most that is held for a reader (four times --disk, up \
                 to {}); have it written to a file, or leave out the patch",
                ByteSize(room),
                ByteSize(MAX_SPOOL)
            ),
        })
    })
}

/// The indexes of the `--cow` folders that differ from the host's.
pub(super) fn changed(sandbox: &Sandbox, wanted: Wanted) -> Result<Vec<usize>> {
    let (homes, mut call) = (homes(sandbox)?, WorkerCall::default());
    let layers = pass(&mut call, sandbox, &homes);
    call.run(Task::Compare { layers }, wanted)
}

/// What the policy, if there is one, says of the changes. It may wait for a person, so the workload
/// only stands still while they are listed.
pub(super) fn judge(
    access: &Access,
    chosen: &[PathBuf],
    skip_ignored: bool,
    client: BorrowedFd,
    wanted: Wanted,
) -> Result<Option<Verdicts>> {
    let sandbox = &access.live().sandbox;
    let Some(authority) = sandbox
        .features
        .authority
        .as_ref()
        .filter(|it| it.has_policy())
    else {
        let mut kept = sandbox.features.cows.workspace.iter();
        return kept.try_for_each(|it| it.refuse_unjudged()).map(|()| None);
    };
    let changed: Vec<(Bytes, _)> = Work::begin(access, wanted)?.paused(|pause| {
        let (homes, mut call) = (homes(sandbox)?, WorkerCall::default());
        let task = Task::Foresee {
            skip_ignored,
            layers: pass(&mut call, sandbox, &homes),
            chosen: (chosen.iter().map(|path| Bytes::of(&on_host(sandbox, path)))).collect(),
        };
        let changed = call.run(task, &|| pause.check());
        pause.check().and(changed)
    })?;
    let by_path = |(path, fingerprint): (Bytes, _)| (path.as_path().into(), fingerprint);
    let changed = changed.into_iter().map(by_path).collect();
    let file = sandbox.features.policy_file.as_ref();
    Ok(Some(judge_changes(
        authority,
        file,
        changed,
        |_, ticket| ticket.wait(Some(client)),
    )))
}

/// Also says whether the host may have changed. Its files are replaced only by copies that were made
/// while the pause held. When the apply is cut short, its journal is replayed at once.
pub(super) fn apply(
    sandbox: &Sandbox,
    chosen: &[PathBuf],
    skip_ignored: bool,
    verdicts: Option<&Verdicts>,
    pause: &Pause,
) -> (Result<Applied>, bool) {
    let homes = match homes(sandbox) {
        Ok(homes) => homes,
        Err(error) => return (Err(error), false),
    };
    let (is_cut_short, has_committed) = (Cell::new(false), Cell::new(false));
    let mut call = WorkerCall::committing(&has_committed);
    let by_bytes = |(path, verdict): (&PathBuf, &Verdict)| (Bytes::of(path), verdict.clone());
    let on_host = |path: &PathBuf| Bytes::of(&on_host(sandbox, path));
    let task = Task::Apply {
        skip_ignored,
        layers: pass(&mut call, sandbox, &homes),
        chosen: chosen.iter().map(on_host).collect(),
        verdicts: verdicts.map(|all| all.iter().map(by_bytes).collect()),
    };
    let check = || pause.check().inspect_err(|_| is_cut_short.set(true));
    match call.run::<Applied>(task, &check) {
        Ok(report) => {
            let has_written = !report.applied.is_empty();
            (Ok(report), has_written)
        }
        Err(error) if error.kind() == ErrorKind::InvalidInput && !is_cut_short.get() => {
            (Err(error), has_committed.get())
        }
        Err(error) => {
            let mut call = WorkerCall::default();
            let layers = pass(&mut call, sandbox, &homes);
            let error = match call.run(Task::Recover { layers }, &|| Ok(())) {
                Ok(()) => error,
                Err(why) => Error::new(error.kind(), format!("{error}; {why}")),
            };
            (Err(error), has_committed.get())
        }
    }
}

/// Has the overlays look at the host's folders anew, and drop the files that were replaced.
pub(super) fn refresh(sandbox: &Sandbox) -> Result<()> {
    let places = sandbox
        .features
        .cows
        .folders
        .iter()
        .map(|cow| Bytes::of(&cow.place));
    let task = Task::Refresh {
        places: places.collect(),
    };
    WorkerCall::inside(&sandbox.init.namespaces()?).run(task, &|| Ok(()))
}

fn homes(sandbox: &Sandbox) -> Result<Vec<OwnedFd>> {
    let cows = sandbox.features.cows.folders.iter().enumerate();
    cows.map(|(index, it)| {
        layers::home(&sandbox.features.cows, index).inspect(|home| it.staged.start(home.as_fd()))
    })
    .collect()
}

fn pass<'a>(
    call: &mut WorkerCall<'a>,
    sandbox: &Sandbox,
    homes: &'a [OwnedFd],
) -> Vec<(Bytes, Slot)> {
    let layers = sandbox.features.cows.folders.iter().zip(homes);
    layers
        .map(|(cow, home)| (Bytes::of(&cow.source), call.pass(home)))
        .collect()
}

/// A path may be spelled as the sandbox sees it, unless that is a layer's on the host too.
fn on_host(sandbox: &Sandbox, path: &Path) -> PathBuf {
    let mut cows = sandbox.features.cows.folders.iter();
    let is_hosts = cows.clone().any(|cow| path.starts_with(&cow.source));
    let inside = cows.find_map(|cow| Some(cow.source.join(path.strip_prefix(&cow.dest).ok()?)));
    inside.filter(|_| !is_hosts).unwrap_or_else(|| path.into())
}
