//! `diff` and `apply` on the `--cow` folders of a running sandbox.

use std::{
    env,
    os::fd::{BorrowedFd, OwnedFd},
    path::{Path, PathBuf},
};

use rustix::fs::{FileType, MemfdFlags, Mode, OFlags, fstat, memfd_create, open};

use super::{errand::Errand, files};
use crate::{
    error::{Cannot, Error, Result},
    plan::Plan,
    policy::judge_changes,
    spec::ByteSize,
    supervisor::{Access, cow, frozen::Frozen, init::Init},
    worker::wire::{Bytes, DiffFormat, Slot, Task},
    workspace::apply::{Applied, Verdicts},
};

const MAX_SPOOL: u64 = 1 << 30;

pub(super) fn check(plan: &Plan, what: &str) -> Result<()> {
    match plan.cows.is_empty() {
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

pub(super) fn pour(init: &Init, spool: &OwnedFd, output: &OwnedFd) -> Result<()> {
    let mut errand = Errand::default();
    let (from, to) = (errand.pass(spool), errand.pass(output));
    errand.run(Task::Pour { from, to }, Some(init.pidfd()))
}

/// Writes to `spool`, if there is one, in the style that suits `output`, and returns warnings.
pub(super) fn diff(
    init: &Init,
    format: DiffFormat,
    max_bytes: Option<u64>,
    output: &OwnedFd,
    spool: Option<&OwnedFd>,
) -> Result<Vec<String>> {
    let room = spool.map_or(u64::MAX, |_| files::room(&init.plan).min(MAX_SPOOL));
    let (homes, mut errand) = (homes(init)?, Errand::default());
    let task = Task::Diff {
        layers: pass(&mut errand, &init.plan, &homes),
        format,
        output: errand.pass(output),
        spool: errand.pass(spool.unwrap_or(output)),
        max_bytes: max_bytes.unwrap_or(u64::MAX).min(room),
    };
    let warnings: Option<_> = errand.run(task, Some(init.pidfd()))?;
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

/// What the policy, if there is one, says of the changes. It may wait for a person, so the workload
/// only stands still while they are listed.
pub(super) fn judge(
    access: &Access,
    chosen: &[PathBuf],
    client: BorrowedFd,
) -> Result<Option<Verdicts>> {
    let (init, plan) = (&access.live().init, access.live().plan());
    let Some(authority) = plan.authority.as_ref().filter(|it| it.has_policy()) else {
        let mut kept = plan.workspace.iter();
        return kept.try_for_each(|it| it.refuse_unjudged()).map(|()| None);
    };
    let (homes, mut errand) = (homes(init)?, Errand::default());
    let task = Task::Foresee {
        layers: pass(&mut errand, plan, &homes),
        chosen: (chosen.iter().map(|path| Bytes::of(&on_host(plan, path)))).collect(),
    };
    let changed: Vec<(Bytes, _)> = access.undisturbed(|_| {
        let _frozen = Frozen::new(&access.live().process);
        errand.run(task, None)
    })?;
    let by_path = |(path, fingerprint): (Bytes, _)| (path.as_path().into(), fingerprint);
    let changed = changed.into_iter().map(by_path).collect();
    let file = plan.policy_file.as_ref();
    Ok(Some(judge_changes(
        authority,
        file,
        changed,
        |_, ticket| ticket.wait_for_client(Some(client)),
    )))
}

/// It is finished even if the sandbox ends meanwhile.
pub(super) fn apply(
    init: &Init,
    chosen: &[PathBuf],
    verdicts: Option<Verdicts>,
) -> Result<Applied> {
    let by_bytes = |(path, verdict): (PathBuf, _)| (Bytes::of(&path), verdict);
    let (homes, mut errand) = (homes(init)?, Errand::default());
    let on_host = |path: &PathBuf| Bytes::of(&on_host(&init.plan, path));
    let task = Task::Apply {
        layers: pass(&mut errand, &init.plan, &homes),
        chosen: chosen.iter().map(on_host).collect(),
        verdicts: verdicts.map(|all| all.into_iter().map(by_bytes).collect()),
    };
    errand.run(task, None)
}

/// Has the overlays look at the host's folders anew, and drop the files that were replaced.
pub(super) fn refresh(init: &Init) -> Result<()> {
    let places = init.plan.cows.iter().map(|cow| Bytes::of(&cow.place));
    let task = Task::Refresh {
        places: places.collect(),
    };
    Errand::inside(&init.namespaces()?).run(task, Some(init.pidfd()))
}

fn homes(init: &Init) -> Result<Vec<OwnedFd>> {
    (0..init.plan.cows.len())
        .map(|index| cow::home(init, index))
        .collect()
}

fn pass<'a>(errand: &mut Errand<'a>, plan: &Plan, homes: &'a [OwnedFd]) -> Vec<(Bytes, Slot)> {
    let layers = plan.cows.iter().zip(homes);
    layers
        .map(|(cow, home)| (Bytes::of(&cow.source), errand.pass(home)))
        .collect()
}

/// A path may be spelled as the sandbox sees it, unless that is a layer's on the host too.
fn on_host(plan: &Plan, path: &Path) -> PathBuf {
    let mut cows = plan.cows.iter();
    let is_hosts = cows.clone().any(|cow| path.starts_with(&cow.source));
    let inside = cows.find_map(|cow| Some(cow.source.join(path.strip_prefix(&cow.dest).ok()?)));
    inside.filter(|_| !is_hosts).unwrap_or_else(|| path.into())
}
