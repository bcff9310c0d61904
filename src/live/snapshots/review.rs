//! `diff` and `apply` on the `--cow` folders of a running sandbox.

use std::{
    cell::Cell,
    env,
    fs::File,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::PathBuf,
    time::Instant,
};

use launch::{Cannot, Error, ErrorKind, Result, has_passed, spec::ByteSize};
use rustix::fs::{
    FileType, MemfdFlags, Mode, OFlags, SeekFrom, fstat, ftruncate, memfd_create, open, seek, tell,
};
use serde::{Deserialize, Serialize};

use super::{files, worker_call::WorkerCall};
use crate::{
    files::{
        cow::Cow,
        worker::wire::{Bytes, Choice, DiffTask, Task},
        workspace::{
            apply::{Applied, Verdict, Verdicts},
            diff::Format,
        },
    },
    live::{
        Access,
        gate::{TICK, Wanted},
        pause::{Pause, Work},
    },
    namespaces::Namespaces,
    policy::judge_changes,
    sandbox::Sandbox,
};

const MAX_SPOOL: u64 = 1 << 30;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct DiffOptions {
    pub(crate) format: Format,
    pub(crate) max_bytes: Option<u64>,
    #[serde(default)]
    pub(crate) skip_ignored: bool,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ApplyOptions {
    paths: Option<Vec<PathBuf>>,
    #[serde(default)]
    skip_ignored: bool,
}

impl ApplyOptions {
    pub(super) fn chosen(&self) -> &[PathBuf] {
        self.paths.as_deref().unwrap_or_default()
    }

    fn choice(&self, sandbox: &Sandbox) -> Choice {
        Choice {
            paths: on_host(sandbox, self.chosen()),
            skip_ignored: self.skip_ignored,
        }
    }
}

pub(super) fn check(sandbox: &Sandbox, what: &str) -> Result<()> {
    match sandbox.cows().is_empty() {
        false => Ok(()),
        true => Err(Error::invalid(format!(
            "there is nothing to {what}: this sandbox has no --cow folder"
        ))),
    }
}

/// Returns warnings, and without an `output` a file to read the diff from.
pub(crate) fn diff(
    access: &Access,
    options: &DiffOptions,
    output: Option<&OwnedFd>,
    wanted: Wanted,
) -> Result<(Vec<String>, Option<File>)> {
    let sandbox = &access.live().sandbox;
    check(sandbox, "diff")?;
    let (spool, mut start) = (spool_for(output)?, None);
    let is_sent = output.is_none();
    let output = (output.or(spool.as_ref())).expect("without an output there is a spool");
    let warnings = Work::begin(access, wanted)?.paused(|pause| {
        start_over(spool.as_ref().unwrap_or(output), &mut start)?;
        let warnings = write_diff(sandbox, options, output, spool.as_ref(), &|| pause.check());
        pause.check().and(warnings)
    })?;
    if is_sent {
        seek(output, SeekFrom::Start(0)).cannot("read the diff")?;
        return Ok((warnings, spool.map(File::from)));
    }
    if let Some(spool) = &spool {
        let mut call = WorkerCall::default();
        let (from, to) = (call.pass(spool), call.pass(output));
        call.run::<()>(Task::Pour { from, to }, wanted)?;
    }
    Ok((warnings, None))
}

/// A nameless file to hold a diff, if `output` could keep its writer waiting.
fn spool_for(output: Option<&OwnedFd>) -> Result<Option<OwnedFd>> {
    let status = output.and_then(|it| fstat(it).ok());
    if status.is_some_and(|it| FileType::from_raw_mode(it.st_mode).is_file()) {
        return Ok(None);
    }
    let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
    open(env::temp_dir(), flags, Mode::RUSR | Mode::WUSR)
        .or_else(|_| memfd_create(c"hutch-diff", MemfdFlags::CLOEXEC))
        .map(Some)
        .cannot("make room for the diff")
}

/// Takes back what an earlier attempt wrote. The first call notes the file's offset and size.
fn start_over(file: &OwnedFd, start: &mut Option<(u64, u64)>) -> Result<()> {
    let writing = "write the diff";
    if let Some((offset, size)) = *start {
        ftruncate(file, size).cannot(writing)?;
        seek(file, SeekFrom::Start(offset)).cannot(writing)?;
    } else {
        let size = fstat(file).cannot(writing)?.st_size as u64;
        *start = Some((tell(file).cannot(writing)?, size));
    }
    Ok(())
}

/// Writes to `spool`, if there is one, in the style that suits `output`, and returns warnings.
fn write_diff(
    sandbox: &Sandbox,
    options: &DiffOptions,
    output: &OwnedFd,
    spool: Option<&OwnedFd>,
    wanted: Wanted,
) -> Result<Vec<String>> {
    let room = spool.map_or(u64::MAX, |_| files::room(sandbox).min(MAX_SPOOL));
    let homes = homes(sandbox)?;
    let mut call = WorkerCall::on_layers(sandbox.cows(), &homes);
    let task = DiffTask {
        format: options.format,
        skip_ignored: options.skip_ignored,
        output: call.pass(output),
        spool: call.pass(spool.unwrap_or(output)),
        max_bytes: options.max_bytes.unwrap_or(u64::MAX).min(room),
    };
    let warnings: Option<_> = call.run(Task::Diff(task), wanted)?;
    warnings.ok_or_else(|| {
        Error::invalid(match options.max_bytes.filter(|&asked| asked <= room) {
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
    WorkerCall::on_layers(sandbox.cows(), &homes(sandbox)?).run(Task::Compare, wanted)
}

/// What the policy, if there is one, says of the changes. It may wait for a person, so the workload
/// only stands still while they are listed.
pub(super) fn judge(
    access: &Access,
    options: &ApplyOptions,
    client: BorrowedFd,
    wanted: Wanted,
) -> Result<Option<Verdicts>> {
    let sandbox = &access.live().sandbox;
    let Some(authorizer) = sandbox.features.policy() else {
        let mut kept = sandbox.features.cows.workspace.iter();
        return kept.try_for_each(|it| it.refuse_unjudged()).map(|()| None);
    };
    let changed: Vec<(Bytes, _)> = Work::begin(access, wanted)?.paused(|pause| {
        let (homes, task) = (homes(sandbox)?, Task::Foresee(options.choice(sandbox)));
        let changed = WorkerCall::on_layers(sandbox.cows(), &homes).run(task, &|| pause.check());
        pause.check().and(changed)
    })?;
    let by_path = |(path, fingerprint): (Bytes, _)| (path.as_path().into(), fingerprint);
    let changed = changed.into_iter().map(by_path).collect();
    let file = sandbox.features.policy_file.as_ref();
    let verdicts = judge_changes(authorizer, file, changed, |_, ticket| {
        loop {
            // A stop waits for this request, which has the notebook's turn.
            wanted().map_err(|why| why.to_string())?;
            let soon = Some(Instant::now() + TICK);
            match ticket.wait_unless([Some(client), None], soon) {
                Some(verdict) => return verdict,
                None if has_passed(soon) => {}
                // The client has withdrawn it.
                None => return ticket.wait(Some(client)),
            }
        }
    });
    Ok(Some(verdicts))
}

/// `has_written` is set if the host may have changed. Its files are replaced only by copies made
/// while the pause held. When the apply is cut short, its event bus is replayed at once.
pub(super) fn apply(
    sandbox: &Sandbox,
    options: &ApplyOptions,
    verdicts: Option<&Verdicts>,
    pause: &Pause,
    has_written: &Cell<bool>,
) -> Result<Applied> {
    let (homes, is_cut_short) = (homes(sandbox)?, Cell::new(false));
    let call = || WorkerCall::on_layers(sandbox.cows(), &homes);
    let by_bytes = |(path, verdict): (&PathBuf, &Verdict)| (Bytes::of(path), verdict.clone());
    let verdicts = verdicts.map(|all| all.iter().map(by_bytes).collect());
    let task = Task::Apply(options.choice(sandbox), verdicts);
    let check = || pause.check().inspect_err(|_| is_cut_short.set(true));
    match call().committing(has_written).run::<Applied>(task, &check) {
        Err(error) if error.kind() != ErrorKind::InvalidInput || is_cut_short.get() => {
            match call().run(Task::Recover, &|| Ok(())) {
                Ok(()) => Err(error),
                Err(why) => Err(Error::new(error.kind(), format!("{error}; {why}"))),
            }
        }
        result => result.inspect(|report| has_written.set(!report.applied.is_empty())),
    }
}

/// Has the overlays look at the host's folders anew, and drop the files that were replaced.
pub(super) fn refresh(sandbox: &Sandbox) -> Result<()> {
    let places = (sandbox.cows().iter().map(|cow| Bytes::of(&cow.place))).collect();
    WorkerCall::inside(&sandbox.init, &Namespaces::of(&sandbox.init)?)
        .run(Task::Refresh { places }, &|| Ok(()))
}

fn homes(sandbox: &Sandbox) -> Result<Vec<OwnedFd>> {
    let open = |(index, cow): (_, &Cow)| {
        (sandbox.layer_home(index)).inspect(|home| cow.staged.start(home.as_fd()))
    };
    sandbox.cows().iter().enumerate().map(open).collect()
}

/// A path may be spelled as the sandbox sees it, unless that is a layer's on the host too.
fn on_host(sandbox: &Sandbox, paths: &[PathBuf]) -> Vec<Bytes> {
    let on_host = |path: &PathBuf| {
        let mut cows = sandbox.cows().iter();
        let is_hosts = cows.clone().any(|cow| path.starts_with(&cow.source));
        let inside = cows.find_map(|it| Some(it.source.join(path.strip_prefix(&it.dest).ok()?)));
        Bytes::of(inside.as_ref().filter(|_| !is_hosts).unwrap_or(path))
    };
    paths.iter().map(on_host).collect()
}
