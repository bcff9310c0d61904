//! Copies a sandbox's own files into archives, and back. What lies in memory is kept in memory,
//! and what lies on disk beside itself, where reflinks can reach.

use std::{
    collections::BTreeMap,
    fs::File,
    io,
    os::fd::{BorrowedFd, OwnedFd},
    path::PathBuf,
    sync::Arc,
};

use launch::{Cannot, Error, Result, cgroup::Cgroup, spec::ByteSize};
use nix::sys::sysinfo::sysinfo;
use rustix::fs::{MemfdFlags, Mode, OFlags, memfd_create, openat};

use super::{
    store::{SnapshotStore, nameless_file},
    worker_call::WorkerCall,
};
use crate::{
    files::{
        home::{KeptHome, Turn},
        worker::wire::{Bytes, CaptureTask, Captured, Method, RestoreTask, Task, Tree},
    },
    live::{gate::Wanted, paths::Tools},
    namespaces::Namespaces,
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
    KeptHome,
    /// The changes to an image.
    Root,
    /// The upper layer of the `--cow` folder with this index.
    Layer(usize),
}

pub(super) struct Snapshot {
    parts: BTreeMap<Part, Vec<Captured>>,
    /// How many paths had been revoked when it was taken.
    pub(super) revokes: u64,
    /// The sandbox that had last started on the kept home.
    visitor: Option<[u8; 16]>,
}

pub(super) struct Files {
    sandbox: Arc<Sandbox>,
    namespaces: Namespaces,
    folders: Vec<PathBuf>,
    /// A way of its own to the overlays, so that a rollback keeps no revoke waiting.
    overlays: Option<Tools>,
    /// The one in memory, and then the one on disk if a layer, the home or the root lies there.
    stores: Vec<SnapshotStore>,
}

/// The most that the host keeps for a sandbox in one archive or spool.
pub(super) fn room(sandbox: &Sandbox) -> u64 {
    (sandbox.init.resources.enforced.limits.disk).map_or(u64::MAX, |disk| {
        disk.saturating_mul(ROOM_PER_DISK).max(LEAST_ROOM)
    })
}

impl Files {
    pub(super) fn new(sandbox: &Arc<Sandbox>) -> Result<Self> {
        if !sandbox.init.plan.has_namespaces {
            return Err(Error::unsupported(
                "there are no snapshots under --without namespaces, where scratch space can share \
                 files with a grant",
            ));
        }
        let (paths, cows) = (&sandbox.features.live_paths, sandbox.cows());
        let is_granted =
            |path: &PathBuf| paths.at_launch.iter().any(|it| path.starts_with(&it.dest));
        let home = sandbox.features.home.as_ref();
        let is_kept = |path: &PathBuf| home.is_some() && *path == sandbox.init.plan.home;
        let folders = (paths.own_mounts.iter())
            .filter(|(path, is_scratch)| *is_scratch && !is_granted(path) && !is_kept(path))
            .filter(|(path, _)| path.parent().is_some());

        let making = "make room for marks";
        let room = room(sandbox);
        let in_memory = memfd_create(c"hutch-marks", MemfdFlags::CLOEXEC).cannot(making)?;
        let memory = sysinfo().cannot(making)?.ram_total();
        let mut stores = vec![SnapshotStore::new(in_memory, room.min(memory / 4))];
        if let Some(index) = cows.iter().position(|cow| cow.home.is_some()) {
            let file = nameless_file(sandbox.layer_home(index)?);
            stores.push(SnapshotStore::new(file.cannot(making)?, room));
        } else if let Some(home) = home {
            let file = nameless_file(&home.folder);
            stores.push(SnapshotStore::new(file.cannot(making)?, room));
        } else if let Some(image) = &sandbox.features.image {
            let file = nameless_file(&image.changes.folder);
            stores.push(SnapshotStore::new(file.cannot(making)?, room));
        }
        let overlays = (!cows.is_empty()).then(|| Tools::open(sandbox));
        Ok(Self {
            sandbox: Arc::clone(sandbox),
            namespaces: Namespaces::of(&sandbox.init)?,
            folders: folders.map(|(path, _)| path.clone()).collect(),
            overlays: overlays.transpose()?,
            stores,
        })
    }

    /// Fails if a rollback would be refused.
    pub(super) fn check(&self) -> Result<()> {
        let Some(overlays) = &self.overlays else {
            return Ok(());
        };
        (self.sandbox.cows().iter()).try_for_each(|cow| overlays.overlay_id(cow).map(drop))
    }

    /// Fails if the root's changes would pass `--disk` after a rollback to `snapshot`. They can be
    /// larger than they were, by the copies of what comes back from the image.
    pub(super) fn check_room(&self, snapshot: &Snapshot, wanted: Wanted) -> Result<()> {
        let limit = self.sandbox.init.resources.enforced.limits.disk;
        let saved = snapshot.parts.get(&Part::Root).and_then(|it| it.first());
        let Some((limit, &Captured { listing, .. })) = limit.zip(saved) else {
            return Ok(());
        };
        let upper = self.home(Part::Root)?;
        let (mut call, _) = self.worker_call(Part::Root, upper.as_ref());
        let archive = call.pass(&self.stores[self.store_of(Part::Root)]);
        match call.run::<u64>(Task::Weigh { archive, listing }, wanted)? {
            size if size > limit => Err(Error::invalid(format!(
                "cannot roll back, and nothing has changed: with copies of the image's files that \
                 were since changed or removed, the root would take {}M, which is more than --disk \
                 {}; start a sandbox with a larger --disk",
                size.div_ceil(1 << 20),
                ByteSize(limit)
            ))),
            _ => Ok(()),
        }
    }

    /// Keeps other sandboxes off a kept home, whose work a rollback to `snapshot` would undo.
    pub(super) fn hold_home(&self, snapshot: Option<&Snapshot>) -> Result<Option<Turn>> {
        let Some(home) = &self.sandbox.features.home else {
            return Ok(None);
        };
        let turn = home.alone_for(snapshot.map_or("take a snapshot", |_| "roll back"))?;
        match snapshot.and_then(|it| it.visitor) {
            Some(visitor) if visitor != home.last_visitor()? => Err(Error::invalid(format!(
                "cannot roll back: another sandbox has since used the home {}, and its work would \
                 be lost; take a new snapshot",
                home.name
            ))),
            _ => Ok(Some(turn)),
        }
    }

    fn is_layer_on_disk(&self, part: Part) -> bool {
        matches!(part, Part::Layer(index) if self.sandbox.cows()[index].home.is_some())
    }

    fn store_of(&self, part: Part) -> usize {
        (matches!(part, Part::KeptHome | Part::Root) || self.is_layer_on_disk(part)).into()
    }

    /// The layer home, or for the root its upper layer.
    fn home(&self, part: Part) -> Result<Option<OwnedFd>> {
        match part {
            Part::Scratch | Part::KeptHome => Ok(None),
            Part::Root => (self.sandbox.features.image.as_ref())
                .map(|it| it.changes.upper())
                .transpose(),
            Part::Layer(index) => self.sandbox.layer_home(index).map(Some),
        }
    }

    fn worker_call<'a>(
        &'a self,

        part: Part,
        home: Option<&'a OwnedFd>,
    ) -> (WorkerCall<'a>, Vec<Tree>) {
        // On disk, the files of root's stand-in are root's own.
        let mut call =
            match self.is_layer_on_disk(part) && self.sandbox.init.plan.identity.is_stand_in {
                true => WorkerCall::default(),
                false => WorkerCall::inside(&self.sandbox.init, &self.namespaces),
            };
        let home = match (part, self.sandbox.features.image.as_ref().zip(home)) {
            (Part::Root, Some((image, upper))) => {
                call.on_root(image, upper);
                None
            }
            _ => home.map(|home| call.pass(home)),
        };
        let paths = match part {
            Part::Scratch => &self.folders[..],
            Part::Root => &["/".into()],
            Part::KeptHome => std::slice::from_ref(&self.sandbox.init.plan.home),
            Part::Layer(index) => std::slice::from_ref(&self.sandbox.cows()[index].dest),
        };
        let paths = paths.iter().map(|path| Bytes::of(path));
        (call, paths.map(|path| Tree { path, home }).collect())
    }

    /// What is as in the `earlier` snapshot takes no more room.
    pub(super) fn capture(
        &mut self,

        earlier: Option<&Snapshot>,
        revokes: u64,
        wanted: Wanted,
    ) -> Result<Snapshot> {
        let home = self.sandbox.features.home.as_ref();
        let mut snapshot = Snapshot {
            parts: BTreeMap::new(),
            revokes,
            visitor: home.map(KeptHome::last_visitor).transpose()?,
        };
        let home = home.map(|_| Part::KeptHome);
        let layers = (0..self.sandbox.cows().len()).map(Part::Layer);
        let root = self.sandbox.features.image.as_ref().map(|_| Part::Root);
        for part in layers.chain(home).chain(root).chain([Part::Scratch]) {
            let earlier = earlier.and_then(|snapshot| snapshot.parts.get(&part));
            let trees = self.capture_part(part, earlier.map_or(&[], Vec::as_slice), wanted);
            let trees = trees.inspect_err(|_| self.release(&snapshot))?;
            let store = self.store_of(part);
            self.stores[store].keep(&trees);
            snapshot.parts.insert(part, trees);
        }
        Ok(snapshot)
    }

    fn capture_part(
        &self,

        part: Part,
        earlier: &[Captured],
        wanted: Wanted,
    ) -> Result<Vec<Captured>> {
        let (store, home) = (&self.stores[self.store_of(part)], self.home(part)?);
        let (mut call, trees) = self.worker_call(part, home.as_ref());
        let earlier = (0..).map(|index| earlier.get(index).map(|tree: &Captured| tree.listing));
        let task = CaptureTask {
            archive: call.pass(store),
            free: store.free(),
            has_owners: self.sandbox.init.plan.is_image
                && matches!(part, Part::Scratch | Part::Root),
            trees: trees.into_iter().zip(earlier).collect(),
        };
        let captured: Option<_> = call.run(Task::Capture(task), wanted)?;
        captured.ok_or_else(|| {
            Error::invalid(format!(
                "the marks would take more than their limit of {}; forget one, or remove files",
                ByteSize(store.capacity)
            ))
        })
    }

    /// Returns warnings. An error leaves the files half restored. `turn` is from `hold_home`.
    pub(super) fn restore(
        &self,
        snapshot: &Snapshot,
        turn: Option<&Turn>,
        aliases: &[PathBuf],
        wanted: Wanted,
    ) -> Result<Vec<String>> {
        let aliases: Vec<_> = aliases.iter().map(|alias| Bytes::of(alias)).collect();
        let restore =
            |part, method| self.restore_part(snapshot, part, method, &aliases, None, wanted);
        let restore_own = || {
            let mut warnings = restore(Part::Scratch, Method::InPlace)?;
            if self.sandbox.features.image.is_some() {
                warnings.extend(restore(Part::Root, Method::InPlace)?);
            }
            if let Some((home, turn)) = self.sandbox.features.home.as_ref().zip(turn) {
                // It outlasts the sandbox, so not even that one's end stops this.
                let (part, method) = (Part::KeptHome, Method::InPlace);
                warnings.extend(home.roll_back(|word| {
                    let kept_home = Some((turn, word));
                    self.restore_part(snapshot, part, method, &aliases, kept_home, &|| Ok(()))
                })?);
            }
            Ok(warnings)
        };
        let Some(overlays) = &self.overlays else {
            return restore_own();
        };
        let swap =
            |index, method| overlays.swap(index, || restore(Part::Layer(index), method).map(drop));
        let (on_disk, in_scratch): (Vec<_>, Vec<_>) = (0..self.sandbox.cows().len())
            .partition(|&index| self.is_layer_on_disk(Part::Layer(index)));
        for index in on_disk {
            swap(index, Method::Replace)?;
        }
        // These share one limit, so none is filled before all the others have made room.
        if let Some((_, later)) = in_scratch.split_first() {
            restore(Part::Scratch, Method::Prune)?;
            for &index in later {
                swap(index, Method::Prune)?;
            }
        }
        for index in in_scratch {
            swap(index, Method::InPlace)?;
        }
        restore_own()
    }

    fn restore_part(
        &self,

        snapshot: &Snapshot,
        part: Part,
        method: Method,
        aliases: &[Bytes],
        kept_home: Option<(&Turn, &File)>,
        wanted: Wanted,
    ) -> Result<Vec<String>> {
        // In the cgroup, the worker would end with the sandbox. A kept home or a root is not its
        // memory.
        let cgroup = self
            .sandbox
            .init
            .cgroup()
            .filter(|_| !matches!(part, Part::KeptHome | Part::Root));
        let (home, entrances) = (self.home(part)?, entrances(cgroup)?);
        let (mut call, trees) = self.worker_call(part, home.as_ref());
        let captured = snapshot.parts.get(&part).into_iter().flatten();
        let listings = captured.map(|it| it.listing);
        let task = RestoreTask {
            archive: call.pass(&self.stores[self.store_of(part)]),
            trees: trees.into_iter().zip(listings).collect(),
            kept: if let Part::Layer(_) = part {
                &[]
            } else {
                aliases
            }
            .into(),
            method,
            cgroup: entrances.iter().map(|file| call.pass(file)).collect(),
            word: kept_home.map(|(turn, word)| {
                // So the next sandbox waits for a worker that has outlasted us.
                call.pass(&turn.folder);
                call.pass(word)
            }),
        };
        call.run(Task::Restore(task), wanted)
    }

    /// Frees what no other snapshot needs, and what a failed one left.
    pub(super) fn release(&mut self, snapshot: &Snapshot) {
        for (&part, trees) in &snapshot.parts {
            let store = self.store_of(part);
            self.stores[store].release(trees);
        }
        self.stores.iter().for_each(SnapshotStore::trim);
    }
}

/// The files that take a process into the sandbox's cgroup.
fn entrances(cgroup: Option<&Cgroup>) -> Result<Vec<OwnedFd>> {
    let files = cgroup.map(Cgroup::files).unwrap_or_default();
    let flags = OFlags::WRONLY | OFlags::CLOEXEC;
    let v1 = files.entrances.iter().map(BorrowedFd::try_clone_to_owned);
    let v2 = (files.folder).map(|it| Ok(openat(it, c"cgroup.procs", flags, Mode::empty())?));
    (v1.chain(v2).collect::<io::Result<_>>()).cannot("open the sandbox's cgroup")
}
