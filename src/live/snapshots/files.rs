//! Copies a sandbox's own files into archives, and back. What lies in memory is kept in memory,
//! and a layer on disk beside itself, where reflinks can reach.

use std::{collections::BTreeMap, os::fd::OwnedFd, path::PathBuf, sync::Mutex};

use launch::{
    cgroup::Cgroup,
    error::{Cannot, Error, Result},
    mutex::lock,
    spec::ByteSize,
    supervisor::init::Namespaces,
};
use nix::sys::sysinfo::sysinfo;
use rustix::fs::{MemfdFlags, Mode, OFlags, memfd_create, openat};

use super::{store::Vault, worker_call::WorkerCall};
use crate::{
    files::{
        layers,
        worker::wire::{Bytes, Captured, Method, Task, Tree},
    },
    live::{gate::Wanted, paths::Paths},
    sandbox::Sandbox,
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
    fn is_on_disk(self, sandbox: &Sandbox) -> bool {
        matches!(self, Self::Layer(index) if sandbox.features.cows.folders[index].home.is_some())
    }

    fn vault(self, sandbox: &Sandbox) -> usize {
        self.is_on_disk(sandbox).into()
    }

    fn home(self, sandbox: &Sandbox) -> Result<Option<OwnedFd>> {
        match self {
            Self::Scratch => Ok(None),
            Self::Layer(index) => layers::home(&sandbox.features.cows, index).map(Some),
        }
    }
}

/// The most that the host keeps for a sandbox in one archive or spool.
pub(super) fn room(sandbox: &Sandbox) -> u64 {
    (sandbox.init.resources.enforced.limits.disk).map_or(u64::MAX, |disk| {
        disk.saturating_mul(ROOM_PER_DISK).max(LEAST_ROOM)
    })
}

impl Files {
    pub(super) fn new(sandbox: &Sandbox) -> Result<Self> {
        if !sandbox.init.plan.has_namespaces {
            return Err(Error::unsupported(
                "there are no snapshots under --without namespaces, where scratch space can share \
                 files with a grant",
            ));
        }
        let is_granted = |path: &PathBuf| {
            let mut grants = sandbox.features.live_paths.at_launch.iter();
            grants.any(|grant| path.starts_with(&grant.dest))
        };
        let folders = (sandbox.features.live_paths.own_mounts.iter())
            .filter(|(path, is_scratch)| *is_scratch && !is_granted(path));

        let making = "make room for marks";
        let room = room(sandbox);
        let in_memory = memfd_create(c"hutch-marks", MemfdFlags::CLOEXEC).cannot(making)?;
        let memory = sysinfo().cannot(making)?.ram_total();
        let mut vaults = vec![Vault::new(in_memory, room.min(memory / 4))];
        if let Some(index) = sandbox
            .features
            .cows
            .folders
            .iter()
            .position(|cow| cow.home.is_some())
        {
            let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
            let file = openat(
                layers::home(&sandbox.features.cows, index)?,
                c".",
                flags,
                Mode::RUSR | Mode::WUSR,
            );
            vaults.push(Vault::new(file.cannot(making)?, room));
        }
        Ok(Self {
            namespaces: sandbox.init.namespaces()?,
            folders: folders.map(|(path, _)| path.clone()).collect(),
            overlays: Paths::new(sandbox).into(),
            vaults,
        })
    }

    /// Fails if a rollback would be refused.
    pub(super) fn check(&self, sandbox: &Sandbox) -> Result<()> {
        (0..sandbox.features.cows.folders.len())
            .try_for_each(|index| lock(&self.overlays).check_swap(sandbox, index))
    }

    fn worker_call<'a>(
        &'a self,
        sandbox: &Sandbox,
        part: Part,
        home: Option<&'a OwnedFd>,
    ) -> (WorkerCall<'a>, Vec<Tree>) {
        // On disk, the files of root's stand-in are root's own.
        let mut call = match part.is_on_disk(sandbox) && sandbox.init.plan.identity.is_stand_in {
            true => WorkerCall::default(),
            false => WorkerCall::inside(&self.namespaces),
        };
        let home = home.map(|home| call.pass(home));
        let paths = match part {
            Part::Scratch => &self.folders[..],
            Part::Layer(index) => std::slice::from_ref(&sandbox.features.cows.folders[index].dest),
        };
        let paths = paths.iter().map(|path| Bytes::of(path));
        (call, paths.map(|path| Tree { path, home }).collect())
    }

    /// What is as in the `earlier` mark takes no more room.
    pub(super) fn capture(
        &mut self,
        sandbox: &Sandbox,
        earlier: Option<&Mark>,
        revokes: u64,
        wanted: Wanted,
    ) -> Result<Mark> {
        let mut mark = Mark {
            parts: BTreeMap::new(),
            revokes,
        };
        let layers = (0..sandbox.features.cows.folders.len()).map(Part::Layer);
        for part in layers.chain([Part::Scratch]) {
            let earlier = earlier.and_then(|mark| mark.parts.get(&part));
            let trees =
                self.capture_part(sandbox, part, earlier.map_or(&[], Vec::as_slice), wanted);
            let trees = trees.inspect_err(|_| self.release(sandbox, &mark))?;
            self.vaults[part.vault(sandbox)].keep(&trees);
            mark.parts.insert(part, trees);
        }
        Ok(mark)
    }

    fn capture_part(
        &self,
        sandbox: &Sandbox,
        part: Part,
        earlier: &[Captured],
        wanted: Wanted,
    ) -> Result<Vec<Captured>> {
        let (vault, home) = (&self.vaults[part.vault(sandbox)], part.home(sandbox)?);
        let (mut call, trees) = self.worker_call(sandbox, part, home.as_ref());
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
        sandbox: &Sandbox,
        mark: &Mark,
        aliases: &[PathBuf],
        wanted: Wanted,
    ) -> Result<Vec<String>> {
        let (sandbox, mut paths) = (sandbox, lock(&self.overlays));
        let aliases: Vec<_> = aliases.iter().map(|alias| Bytes::of(alias)).collect();
        let restore =
            |part, method| self.restore_part(sandbox, mark, part, method, &aliases, wanted);
        let mut swap = |index, method| {
            paths.swap(sandbox, index, || {
                restore(Part::Layer(index), method).map(drop)
            })
        };
        let (in_scratch, on_disk): (Vec<_>, Vec<_>) = (0..sandbox.features.cows.folders.len())
            .partition(|&index| sandbox.features.cows.folders[index].home.is_none());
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
        sandbox: &Sandbox,
        mark: &Mark,
        part: Part,
        method: Method,
        aliases: &[Bytes],
        wanted: Wanted,
    ) -> Result<Vec<String>> {
        let (home, entrances) = (part.home(sandbox)?, entrances(sandbox)?);
        let (mut call, trees) = self.worker_call(sandbox, part, home.as_ref());
        let listings = mark
            .parts
            .get(&part)
            .into_iter()
            .flatten()
            .map(|it| it.listing);
        let task = Task::Restore {
            archive: call.pass(&self.vaults[part.vault(sandbox)]),
            trees: trees.into_iter().zip(listings).collect(),
            kept: if part == Part::Scratch { aliases } else { &[] }.into(),
            method,
            cgroup: entrances.iter().map(|file| call.pass(file)).collect(),
        };
        call.run(task, wanted)
    }

    /// Frees what no other mark needs, and what a failed one left.
    pub(super) fn release(&mut self, sandbox: &Sandbox, mark: &Mark) {
        for (part, trees) in &mark.parts {
            self.vaults[part.vault(sandbox)].release(trees);
        }
        self.vaults.iter().for_each(Vault::trim);
    }
}

/// The files that take a process into the sandbox's cgroup.
fn entrances(sandbox: &Sandbox) -> Result<Vec<OwnedFd>> {
    let opening = "open the sandbox's cgroup";
    let cgroup = sandbox.init.resources.cgroup.as_ref();
    let files = cgroup.map(Cgroup::files).unwrap_or_default();
    let flags = OFlags::WRONLY | OFlags::CLOEXEC;
    let v2 =
        (files.folder).map(|it| openat(it, c"cgroup.procs", flags, Mode::empty()).cannot(opening));
    let v1 = files
        .entrances
        .iter()
        .map(|it| it.try_clone_to_owned().cannot(opening));
    v1.chain(v2).collect()
}
