//! Brings the mounts of a running sandbox in line with the covers that are wanted. The kernel takes
//! a mount off when the host replaces the file below it.

use std::{
    collections::BTreeSet,
    fs::File,
    io::Write,
    iter::repeat,
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
};

use isolate::{Cover, Covered, sys};
use launch::{
    Cannot, Error, Result,
    plan::Granted,
    quoted,
    supervisor::{ENDED, Init},
};
use nix::{
    errno::Errno,
    fcntl::{OFlag, OpenHow, ResolveFlag, openat2},
    sys::{
        stat::{Mode, fstat, mkdirat},
        statfs::{TMPFS_MAGIC, fstatfs},
    },
};

use crate::{
    git::portable,
    masks::{Covers, Guarded, Guards, places},
    mounts::{Mounts, names::Names},
    namespaces::mount_id,
    plain_file::{FileId, Stamp},
    view::{is_system, rebase},
};

/// How many covers one mount helper mounts.
const BATCH: usize = 64;

pub(super) struct MountedGrant {
    pub(super) shown: Granted,
    /// Where it was mounted. `None` if an outer grant shows it.
    pub(super) place: Option<PathBuf>,
    /// `None` until init has been asked.
    pub(super) id: Option<u64>,
    /// What was at its path when it was last mounted, and the folder of that.
    pub(super) stamp: Option<Stamp>,
    pub(super) folder: Option<FileId>,
}

pub(super) struct Handles {
    pub(super) mounts: Mounts,
    pub(super) names: Names,
}

/// The grants of the moment, and what lies on them.
#[derive(Default)]
pub(super) struct GrantMounts {
    /// In the order of mounting.
    pub(super) mounted: Vec<MountedGrant>,
    /// Revoked grants that are owed a last scan.
    pub(super) released: Vec<Granted>,
    /// Whether the processes that held those have gone.
    pub(super) is_evicted: bool,
    system: Vec<Granted>,
    /// The host's entries.
    guards: Guards,
    pub(super) wanted: Covers,
    /// What was last mounted at each place.
    placed: Covers,
    /// The lines in the sandbox's ignore file. `None` if git does not read that.
    pub(super) ignored: Option<BTreeSet<Vec<u8>>>,
    /// The files of git's that have been written since the launch.
    pub(super) git_files: Vec<PathBuf>,
    pub(super) handles: Option<Handles>,
    is_closed: bool,
}

impl GrantMounts {
    pub(super) fn new(guarded: &Guarded) -> Self {
        let (finder, grants, guards) = (&guarded.finder, &guarded.grants, &guarded.guards);
        let places = guarded.places.iter().cloned().chain(repeat(None));
        let mounted = |(grant, place)| MountedGrant::new(grant, place, None);
        Self {
            mounted: grants.iter().zip(places).map(mounted).collect(),
            system: finder.views(&[]),
            guards: guards.clone(),
            placed: guarded.covers.clone(),
            wanted: guarded.covers.clone(),
            ignored: finder.has_ignore_file.then(|| guards.ignore_lines(grants)),
            ..Self::default()
        }
    }

    pub(super) fn grants(&self) -> Vec<Granted> {
        self.mounted.iter().map(|it| it.shown.clone()).collect()
    }

    pub(super) fn has_written(&self) -> bool {
        let mounted = self.mounted.iter().map(|it| &it.shown);
        mounted.chain(&self.released).any(Granted::writes_host)
    }

    fn views(&self) -> Vec<Granted> {
        [self.system.clone(), self.grants()].concat()
    }

    pub(super) fn close(&mut self) {
        (self.handles, self.is_closed) = (None, true);
    }

    /// The new grant has its covers already.
    pub(super) fn add(&mut self, init: &Init, new: MountedGrant, guards: Guards) -> Result<()> {
        let view = [new.shown.clone()];
        self.mounted.push(new);
        let own = guards.covers(&self.grants(), &view)?;
        self.placed.0.extend(own.0);
        self.want(init, guards)
    }

    pub(super) fn remove(&mut self, dest: &Path) -> Option<u64> {
        let index = self.mounted.iter().rposition(|it| it.shown.dest == dest)?;
        let id = self.mounted[index].id;
        let gone = (self.mounted).extract_if(index.., |it| it.shown.dest.starts_with(dest));
        self.released.extend(gone.map(|it| it.shown));
        self.is_evicted = false;
        for covers in [&mut self.wanted, &mut self.placed] {
            covers.0.retain(|place, _| !place.starts_with(dest));
        }
        id
    }

    /// All at and below `top` has been mounted anew.
    pub(super) fn renew(&mut self, init: &Init, top: &Path) -> Result<()> {
        self.open(init)?;
        for it in &mut self.mounted {
            if let (Some(place), Some(handles)) = (&it.place, &self.handles)
                && place.starts_with(top)
            {
                let opened = handles.names.open(place);
                let id = opened.and_then(|it| sys::mount::id_of(it.as_fd(), c""));
                it.id = Some(id.cannot(format_args!("find {}", quoted(place)))?);
                (self.placed.0).retain(|place, _| !place.starts_with(&it.shown.dest));
            }
        }
        self.remount(init)
    }

    pub(super) fn want(&mut self, init: &Init, guards: Guards) -> Result<()> {
        let grants = self.grants();
        if !init.plan.has_namespaces {
            return guards.refuse_unmounted(&grants);
        }
        self.wanted = guards.covers(&grants, &self.views())?;
        self.guards = guards;
        self.unmask_committed(init)?;
        self.remount(init)?;
        self.extend_ignore_file(init, self.guards.ignore_lines(&grants))
    }

    pub(super) fn open(&mut self, init: &Init) -> Result<()> {
        if self.is_closed {
            return Err(Error::setup(ENDED));
        }
        if self.handles.is_none() {
            let mounts = Mounts::of(init)?;
            let [names, _] = mounts.names(init, "/")?;
            self.handles = Some(Handles { mounts, names });
        }
        for it in self.mounted.iter_mut().filter(|it| it.id.is_none()) {
            it.id = it.place.as_ref().map(|it| mount_id(init, it)).transpose()?;
        }
        Ok(())
    }

    pub(super) fn remount(&mut self, init: &Init) -> Result<()> {
        if !init.plan.has_namespaces {
            return Ok(());
        }
        self.follow_files(init)?;
        if self.wanted.0.is_empty() {
            return Ok(());
        }
        self.open(init)?;
        // The host may replace a file again before its cover is on. What is left after these
        // rounds is still being replaced, and has the next turn.
        for _ in 0..8 + self.wanted.0.len() / BATCH {
            let (mut tried, mut missing) = (Vec::new(), Vec::new());
            // Inner ones first, as an outer cover takes those below it along.
            for (place, wanted) in self.wanted.0.iter().rev() {
                let Some((entry, _)) = self.find(place)? else {
                    continue;
                };
                let placed = self.placed.0.get(place);
                let is_on = placed.is_some_and(|it| is_alike(it, wanted))
                    && sys::mount::is_root(entry.as_fd()) == Ok(true);
                if !is_on && missing.len() < BATCH {
                    tried.push((place, version_of(&entry)));
                    missing.push((entry, wanted));
                }
            }
            let (Some((first, _)), Some(handles)) = (tried.first(), &self.handles) else {
                break;
            };
            (handles.mounts.cover(init, &missing))
                .cannot(format_args!("mask {} again", quoted(first)))?;
            for ((place, then), (_, wanted)) in tried.into_iter().zip(&missing) {
                // Only the host's change excuses a cover that has not gone on.
                if then.is_some() && then == self.find(place)?.and_then(|it| version_of(&it.0)) {
                    return Err(Errno::EINVAL).cannot(format_args!("mask {} again", quoted(place)));
                }
                self.placed.0.insert(place.clone(), (*wanted).clone());
            }
        }
        Ok(())
    }

    /// Where a grant is now. The sandbox can move one that lies in a folder of its own.
    pub(super) fn locate(&self, grant: &MountedGrant) -> Result<Option<PathBuf>> {
        let (Some(handles), Some(place), Some(id)) = (&self.handles, &grant.place, grant.id) else {
            return Ok(None);
        };
        let found = handles.names.open(place);
        let path = match found.and_then(|it| sys::mount::id_of(it.as_fd(), c"")) == Ok(id) {
            true => Some(place.clone()),
            false => handles.mounts.locate(id)?.map(|it| it.path),
        };
        // One that lay on an entry of the host may have gone with that, and its id to another.
        let is_same = |path: &PathBuf| {
            let top = handles.names.open(path).map(File::from).ok();
            let top = top.and_then(|it| it.metadata().ok());
            top.is_none_or(|it| grant.may_be(&it.into()))
        };
        let mut others = self.mounted.iter().flat_map(|it| &it.place);
        let is_on_host = is_system(place) || others.any(|it| it != place && place.starts_with(it));
        Ok(path.filter(|path| grant.shown.is_cow || !is_on_host || is_same(path)))
    }

    /// The entry that was planned for `place`, and where it is now.
    fn find(&self, place: &Path) -> Result<Option<(OwnedFd, PathBuf)>> {
        let holders = self.mounted.iter().rev();
        for holder in holders.filter(|it| place.starts_with(&it.shown.dest)) {
            if let Some(top) = self.locate(holder)? {
                return self.find_at(rebase(place, &holder.shown.dest, &top));
            }
        }
        self.find_at(Some(place.into()))
    }

    pub(super) fn find_at(&self, path: Option<PathBuf>) -> Result<Option<(OwnedFd, PathBuf)>> {
        let (Some(path), Some(handles)) = (path, &self.handles) else {
            return Ok(None);
        };
        match handles.names.open_entry(&path) {
            // It is gone, or out of the workload's reach too. EXDEV says that its mount went during
            // the lookup, which wakes the watch.
            Err(
                Errno::ENOENT
                | Errno::EXDEV
                | Errno::ENOTDIR
                | Errno::ELOOP
                | Errno::EACCES
                | Errno::ESTALE
                | Errno::ENAMETOOLONG,
            ) => Ok(None),
            entry => {
                let entry = entry.cannot(format_args!("open {}", quoted(&path)))?;
                Ok(Some((entry, path)))
            }
        }
    }

    /// A stand-in from before a commit would be a change to git after it.
    fn unmask_committed(&mut self, init: &Init) -> Result<()> {
        let views = self.views();
        for entry in self.guards.committed.clone() {
            for (place, _) in places(&entry, &views) {
                let is_mask =
                    |it: &Covers| it.0.get(&place).map(|it| it.cover) == Some(Cover::Mask);
                if !is_mask(&self.placed) || is_mask(&self.wanted) {
                    continue;
                }
                self.placed.0.remove(&place);
                self.open(init)?;
                let real = Stamp::of(&entry).ok().map(|it| it.id);
                while let (Some((found, path)), Some(handles)) = (self.find(&place)?, &self.handles)
                    && fstatfs(&found).is_ok_and(|it| it.filesystem_type() == TMPFS_MAGIC)
                    && fstat(&found).is_ok_and(|it| Some((it.st_dev, it.st_ino)) != real)
                    && let Ok(id) = sys::mount::id_of(found.as_fd(), c"")
                    && handles.mounts.detach(id, &path, true).is_ok()
                {}
            }
        }
        Ok(())
    }

    fn extend_ignore_file(&mut self, init: &Init, mut lines: BTreeSet<Vec<u8>>) -> Result<()> {
        lines.retain(|line| self.ignored.as_ref().is_some_and(|it| !it.contains(line)));
        if lines.is_empty() {
            return Ok(());
        }
        let text: Vec<_> = lines.iter().flatten().copied().collect();
        match self.add_git_file(init, portable::IGNORE, &text)? {
            true => self.ignored.iter_mut().for_each(|it| it.append(&mut lines)),
            // The sandbox has filled or changed its home.
            false => self.ignored = None,
        }
        Ok(())
    }

    /// Appends to a file in git's folder in the sandbox's own home, and says whether that worked.
    pub(super) fn add_git_file(&mut self, init: &Init, name: &str, text: &[u8]) -> Result<bool> {
        self.open(init)?;
        let is_hosts = |it: &MountedGrant| init.plan.scratch_home.starts_with(&it.shown.dest);
        let is_own_home = !self.mounted.iter().any(is_hosts);
        let Some(Handles { names, .. }) = self.handles.as_ref().filter(|_| is_own_home) else {
            return Ok(false);
        };
        let resolve = ResolveFlag::RESOLVE_NO_XDEV | ResolveFlag::RESOLVE_NO_SYMLINKS;
        let open = |folder: &OwnedFd, name: &str, flags| {
            let mode = if flags == OFlag::O_PATH { 0 } else { 0o644 };
            let how = OpenHow::new()
                .flags(flags | OFlag::O_CLOEXEC)
                .resolve(resolve);
            openat2(folder, name, how.mode(Mode::from_bits_truncate(mode)))
        };
        let file = names.as_owner(|| {
            let mut folder = names.open(&init.plan.scratch_home)?;
            if init.plan.is_image && name == portable::CONFIG {
                let _ = open(
                    &folder,
                    portable::OWN_CONFIG,
                    OFlag::O_CREAT | OFlag::O_EXCL,
                );
            }
            for name in portable::FOLDER.split('/') {
                let _ = mkdirat(&folder, name, Mode::from_bits_truncate(0o755));
                folder = open(&folder, name, OFlag::O_PATH)?;
            }
            let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_APPEND | OFlag::O_NONBLOCK;
            open(&folder, name, flags)
        });
        let path = init.plan.scratch_home.join(portable::FOLDER).join(name);
        if file.is_ok() && !self.git_files.contains(&path) {
            self.git_files.push(path);
        }
        Ok(file.is_ok_and(|it| File::from(it).write_all(text).is_ok()))
    }
}

/// It differs once the entry has been covered, replaced or changed.
fn version_of(entry: &OwnedFd) -> Option<(u64, Stamp)> {
    let metadata = File::from(entry.try_clone().ok()?).metadata().ok()?;
    Some((sys::mount::id_of(entry.as_fd(), c"").ok()?, metadata.into()))
}

/// A new time alone is no reason for one more mount.
fn is_alike(one: &Covered, other: &Covered) -> bool {
    let shows = |it: &Covered| (it.cover, it.stand_in.mode);
    shows(one) == shows(other) && one.stand_in.contents == other.stand_in.contents
}
