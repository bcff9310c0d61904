//! Copies a sandbox's own files into archives, and back. What lies in memory is kept in memory,
//! and a layer on disk beside itself, where reflinks can reach.

use std::{collections::BTreeMap, os::fd::OwnedFd, path::PathBuf, sync::Mutex};

use nix::sys::sysinfo::sysinfo;
use rustix::fs::{MemfdFlags, Mode, OFlags, memfd_create, openat};

use super::{vault::Vault, worker_call::WorkerCall};
use crate::{
    cgroup::{Cgroup, Entry},
    error::{Cannot, Error, Result},
    mutex::lock,
    plan::Plan,
    spec::ByteSize,
    supervisor::{
        cow,
        gate::Wanted,
        init::{Init, Namespaces},
        paths::Paths,
    },
    worker::wire::{Bytes, Captured, Method, Task, Tree},
};

/// An archive may take this many times `--disk`.
const ROOM_PER_DISK: u64 = 4;
/// So that a tiny `--disk` leaves room for the listings.
const LEAST_ROOM: u64 = 16 << 20;

/// What one worker copies.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Part {
    Scratch,
    /// The upper layer of the `--cow` folder with this index.
    Layer(usize),
}

pub(super) struct Mark {
    parts: BTreeMap<Part, Vec<Captured>>,
    /// How many paths had been revoked when it was taken.
    pub(super) revokes: u64,
}

pub(super) struct Files {
    namespaces: Namespaces,
    folders: Vec<PathBuf>,
    /// A way of its own to the overlays, so that a rollback keeps no revoke waiting.
    overlays: Mutex<Paths>,
    /// The one in memory, and then the one on disk if a layer lies there.
    vaults: Vec<Vault>,
}

impl Part {
    fn is_on_disk(self, plan: &Plan) -> bool {
        matches!(self, Self::Layer(index) if plan.cows[index].home.is_some())
    }

    fn vault(self, plan: &Plan) -> usize {
        self.is_on_disk(plan).into()
    }

    fn home(self, init: &Init) -> Result<Option<OwnedFd>> {
        match self {
            Self::Scratch => Ok(None),
            Self::Layer(index) => cow::home(init, index).map(Some),
        }
    }
}

/// The most that the host keeps for a sandbox in one archive or spool.
pub(super) fn room(plan: &Plan) -> u64 {
    (plan.enforced.limits.disk).map_or(u64::MAX, |disk| {
        disk.saturating_mul(ROOM_PER_DISK).max(LEAST_ROOM)
    })
}

impl Files {
    pub(super) fn new(init: &Init) -> Result<Self> {
        let plan = &init.plan;
        if plan.fence.is_some() {
            return Err(Error::unsupported(
                "there are no snapshots under --without namespaces, where scratch space can share \
                 files with a grant",
            ));
        }
        let is_granted = |path: &PathBuf| {
            let mut grants = plan.live_paths.at_launch.iter();
            grants.any(|grant| path.starts_with(&grant.dest))
        };
        let folders = (plan.live_paths.own_mounts.iter())
            .filter(|(path, is_scratch)| *is_scratch && !is_granted(path));

        let making = "make room for marks";
        let room = room(plan);
        let in_memory = memfd_create(c"hutch-marks", MemfdFlags::CLOEXEC).cannot(making)?;
        let memory = sysinfo().cannot(making)?.ram_total();
        let mut vaults = vec![Vault::new(in_memory, room.min(memory / 4))];
        if let Some(index) = plan.cows.iter().position(|cow| cow.home.is_some()) {
            let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
            let file = openat(
                cow::home(init, index)?,
                c".",
                flags,
                Mode::RUSR | Mode::WUSR,
            );
            vaults.push(Vault::new(file.cannot(making)?, room));
        }
        Ok(Self {
            namespaces: init.namespaces()?,
            folders: folders.map(|(path, _)| path.clone()).collect(),
            overlays: Paths::new(plan).into(),
            vaults,
        })
    }

    /// Fails if a rollback would be refused.
    pub(super) fn check(&self, init: &Init) -> Result<()> {
        (0..init.plan.cows.len()).try_for_each(|index| lock(&self.overlays).check_swap(init, index))
    }

    fn worker_call<'a>(
        &'a self,
        plan: &Plan,
        part: Part,
        home: Option<&'a OwnedFd>,
    ) -> (WorkerCall<'a>, Vec<Tree>) {
        // On disk, the files of root's stand-in are root's own.
        let mut call = match part.is_on_disk(plan) && plan.identity.is_stand_in {
            true => WorkerCall::default(),
            false => WorkerCall::inside(&self.namespaces),
        };
        let home = home.map(|home| call.pass(home));
        let paths = match part {
            Part::Scratch => &self.folders[..],
            Part::Layer(index) => std::slice::from_ref(&plan.cows[index].dest),
        };
        let paths = paths.iter().map(|path| Bytes::of(path));
        (call, paths.map(|path| Tree { path, home }).collect())
    }

    /// What is as in the `earlier` mark takes no more room.
    pub(super) fn capture(
        &mut self,
        init: &Init,
        earlier: Option<&Mark>,
        revokes: u64,
        wanted: Wanted,
    ) -> Result<Mark> {
        let mut mark = Mark {
            parts: BTreeMap::new(),
            revokes,
        };
        let layers = (0..init.plan.cows.len()).map(Part::Layer);
        for part in layers.chain([Part::Scratch]) {
            let earlier = earlier.and_then(|mark| mark.parts.get(&part));
            let trees = self.capture_part(init, part, earlier.map_or(&[], Vec::as_slice), wanted);
            let trees = trees.inspect_err(|_| self.release(&init.plan, &mark))?;
            self.vaults[part.vault(&init.plan)].keep(&trees);
            mark.parts.insert(part, trees);
        }
        Ok(mark)
    }

    fn capture_part(
        &self,
        init: &Init,
        part: Part,
        earlier: &[Captured],
        wanted: Wanted,
    ) -> Result<Vec<Captured>> {
        let (vault, home) = (&self.vaults[part.vault(&init.plan)], part.home(init)?);
        let (mut call, trees) = self.worker_call(&init.plan, part, home.as_ref());
        let earlier = (0..).map(|index| earlier.get(index).map(|tree: &Captured| tree.listing));
        let task = Task::Capture {
            archive: call.pass(vault),
            free: vault.free(),
            trees: trees.into_iter().zip(earlier).collect(),
        };
        let captured: Option<_> = call.run(task, wanted)?;
        captured.ok_or_else(|| {
            Error::invalid(format!(
                "the marks would take more than their limit of {}; forget one, or remove files",
                ByteSize(vault.capacity)
            ))
        })
    }

    /// Returns warnings. An error leaves the files half restored.
    pub(super) fn restore(
        &self,
        init: &Init,
        mark: &Mark,
        aliases: &[PathBuf],
        wanted: Wanted,
    ) -> Result<Vec<String>> {
        let (plan, mut paths) = (&init.plan, lock(&self.overlays));
        let aliases: Vec<_> = aliases.iter().map(|alias| Bytes::of(alias)).collect();
        let restore = |part, method| self.restore_part(init, mark, part, method, &aliases, wanted);
        let mut swap = |index, method| {
            paths.swap(init, index, || {
                restore(Part::Layer(index), method).map(drop)
            })
        };
        let (in_scratch, on_disk): (Vec<_>, Vec<_>) =
            (0..plan.cows.len()).partition(|&index| plan.cows[index].home.is_none());
        for index in on_disk {
            swap(index, Method::Replace)?;
        }
        // These share one limit, so none is filled before all the others have made room.
        if let Some((_, later)) = in_scratch.split_first() {
            restore(Part::Scratch, Method::Prune)?;
            later
                .iter()
                .try_for_each(|&index| swap(index, Method::Prune))?;
        }
        for index in in_scratch {
            swap(index, Method::InPlace)?;
        }
        restore(Part::Scratch, Method::InPlace)
    }

    fn restore_part(
        &self,
        init: &Init,
        mark: &Mark,
        part: Part,
        method: Method,
        aliases: &[Bytes],
        wanted: Wanted,
    ) -> Result<Vec<String>> {
        let (home, entrances) = (part.home(init)?, entrances(&init.plan)?);
        let (mut call, trees) = self.worker_call(&init.plan, part, home.as_ref());
        let listings = mark
            .parts
            .get(&part)
            .into_iter()
            .flatten()
            .map(|it| it.listing);
        let task = Task::Restore {
            archive: call.pass(&self.vaults[part.vault(&init.plan)]),
            trees: trees.into_iter().zip(listings).collect(),
            kept: if part == Part::Scratch { aliases } else { &[] }.into(),
            method,
            cgroup: entrances.iter().map(|file| call.pass(file)).collect(),
        };
        call.run(task, wanted)
    }

    /// Frees what no other mark needs, and what a failed one left.
    pub(super) fn release(&mut self, plan: &Plan, mark: &Mark) {
        for (part, trees) in &mark.parts {
            self.vaults[part.vault(plan)].release(trees);
        }
        self.vaults.iter().for_each(Vault::trim);
    }
}

/// The files that take a process into the sandbox's cgroup.
fn entrances(plan: &Plan) -> Result<Vec<OwnedFd>> {
    let opening = "open the sandbox's cgroup";
    match plan.cgroup.as_ref().map(Cgroup::entry) {
        None => Ok(Vec::new()),
        Some(Entry::Tasks(files)) => files
            .iter()
            .map(|file| file.try_clone_to_owned().cannot(opening))
            .collect(),
        Some(Entry::Clone(folder)) => {
            let flags = OFlags::WRONLY | OFlags::CLOEXEC;
            Ok(vec![
                openat(folder, c"cgroup.procs", flags, Mode::empty()).cannot(opening)?,
            ])
        }
    }
}
