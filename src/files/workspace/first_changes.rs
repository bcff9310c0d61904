//! Which run first changed each path of a layer, and what the host had there.
//!
//! A run's start only leaves a time. Its end, or whoever comes after a killed run, gives that time
//! to each path that has none yet. Where something is unknown, the earlier time holds.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Write},
    os::fd::{AsFd, BorrowedFd},
    path::{Path, PathBuf},
    time::{SystemTime, UNIX_EPOCH},
};

use launch::{Cannot, Result};
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Stat, StatxFlags};
use serde::{Deserialize, Serialize};

use super::{
    Staged, crash,
    layer::{Layer, UPPER, is_opaque, was_copied_up},
    stored::{self, StoredPath},
};
use crate::tree::{self, Cursor, Walk};

const RECORD: &str = "first-changes.json";
/// Holds the boot's id, and was last modified at the start of a run whose changes are not all
/// recorded and on disk.
pub(super) const RUN: &str = "run";
const RUN_DRAFT: &str = "run.new";

/// Seconds and nanoseconds since 1970.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Time(i64, u32);

impl Time {
    pub(super) fn now() -> Self {
        let now = UNIX_EPOCH.elapsed().unwrap_or_default();
        Self(now.as_secs() as i64, now.subsec_nanos())
    }

    /// No program can set this time back, and a rename moves it on too.
    pub(super) fn changed(status: &Stat) -> Self {
        Self(status.st_ctime, status.st_ctime_nsec as u32)
    }

    fn modified(status: &Stat) -> Self {
        Self(status.st_mtime, status.st_mtime_nsec as u32)
    }

    /// A file system that keeps only whole seconds gets the benefit of no doubt.
    pub(super) fn is_after(self, start: Self) -> bool {
        self > start || self == Self(start.0, 0)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct First {
    /// When the run began.
    pub(super) since: Time,
    /// The inode that the host had at this path when it was recorded.
    pub(super) inode: Option<u64>,
    /// The host seems to have taken away, during that run, what the sandbox had changed.
    pub(super) displaced: bool,
    /// Whether this stands for all below it too. A folder that the host's shows through doesn't.
    covers: bool,
}

/// States of a host path that are no news, because an apply left them or found them in order.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct KnownStates {
    pub(super) at: Time,
    pub(super) stamps: Vec<u64>,
}

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct FirstChanges {
    paths: BTreeMap<StoredPath, First>,
    pub(super) known: BTreeMap<StoredPath, KnownStates>,
}

pub(super) fn begin_run(layer: &Layer) -> Result<()> {
    let action = format!("note the run's start for {}", layer.source.display());
    if tree::look(&layer.home, RUN).cannot(&action)?.is_some() {
        end_run(layer)?;
    }
    // A record that can't be read is for the run's end to report.
    let record = std::cell::LazyCell::new(|| FirstChanges::read(layer.home.as_fd()).ok());
    let was_changed = |path: &Path| record.as_ref().is_none_or(|it| it.since(path).is_some());
    Staged::update(layer, |staged| staged.renew(&layer.source, was_changed)).cannot(&action)?;
    // An empty marker would say that the machine went down, so it gets its name only once written.
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::CLOEXEC;
    let marker =
        fs::openat(&layer.home, RUN_DRAFT, flags, Mode::RUSR | Mode::WUSR).cannot(&action)?;
    let mut marker = File::from(marker);
    (crash::boot().and_then(|boot| marker.write_all(&boot))).cannot(&action)?;
    // The kernel's own stamp may be a tick old, and so older than an edit made before the run.
    marker.set_modified(SystemTime::now()).cannot(&action)?;
    fs::renameat(&layer.home, RUN_DRAFT, &layer.home, RUN).cannot(action)
}

pub(super) fn end_run(layer: &Layer) -> Result<()> {
    let action = format!("record the changes to {}", layer.source.display());
    let old = FirstChanges::read(layer.home.as_fd()).cannot(&action)?;
    let mut new = old.updated(layer).cannot(&action)?;
    let mut known = std::mem::take(&mut new.known);
    known.retain(|path, _| new.since(&path.0).is_some());
    new.known = known;
    if new != old {
        stored::write(layer.home.as_fd(), RECORD, &new, false).cannot(&action)?;
    }
    // Without these notes, a refresh of a nested repository's index is a conflict.
    let _ = Staged::update(layer, |staged| {
        for (StoredPath(path), first) in &new.paths {
            staged.note_late(&layer.source, path, || {
                fs::lstat(layer.source.join(path)).is_ok_and(|host| {
                    first.inode == Some(host.st_ino)
                        && !first.displaced
                        && !Time::changed(&host).is_after(first.since)
                })
            });
        }
    });
    crash::settle(layer.home.as_fd()).cannot(&action)?;
    tree::remove_tree(&layer.home, RUN).cannot(action)
}

impl FirstChanges {
    /// The record of `layer`, with every path that is in it now.
    pub(super) fn of(layer: &Layer) -> Result<Self> {
        let record = Self::read(layer.home.as_fd()).and_then(|old| old.updated(layer));
        let source = layer.source.display();
        record.cannot(format_args!("tell when {source} was changed"))
    }

    fn read(folder: BorrowedFd) -> io::Result<Self> {
        match stored::read(folder, RECORD) {
            // A power cut emptied it. What it held now counts from the layer's birth.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                let first = First {
                    since: birth(folder)?,
                    inode: None,
                    displaced: false,
                    covers: true,
                };
                let (paths, known) = ([(Path::new("").into(), first)].into(), BTreeMap::new());
                Ok(Self { paths, known })
            }
            record => Ok(record?.unwrap_or_default()),
        }
    }

    pub(super) fn write(&self, folder: BorrowedFd) -> io::Result<()> {
        stored::write(folder, RECORD, self, true)
    }

    pub(super) fn first(&self, path: &Path) -> Option<&First> {
        self.paths.get(path)
    }

    /// What the layer has and the host lacks, in the folders that both have.
    pub(super) fn new_paths(&self) -> impl Iterator<Item = &Path> {
        let new = self.paths.iter().filter(|(_, first)| first.inode.is_none());
        new.map(|(path, _)| &*path.0)
    }

    /// The start of the first run that changed `path`, or replaced a folder above it.
    pub(super) fn since(&self, path: &Path) -> Option<Time> {
        let own = self.first(path).map(|first| first.since);
        own.into_iter().chain(self.covered_since(path)).min()
    }

    fn covered_since(&self, path: &Path) -> Option<Time> {
        // The folders above a recorded path are recorded too, so the first gap ends the search.
        let mut above = PathBuf::new();
        let below_top = path.iter().map_while(|name| {
            above.push(name);
            self.first(&above)
        });
        let firsts = self.first(Path::new("")).into_iter().chain(below_top);
        firsts.filter(|it| it.covers).map(|it| it.since).min()
    }

    pub(super) fn updated(&self, layer: &Layer) -> io::Result<Self> {
        let start = match tree::look(&layer.home, RUN)? {
            Some(marker) => Time::modified(&marker),
            // A layer that lasts for one run is as old as that run.
            None => birth(layer.home.as_fd())?,
        };
        let mut new = Self {
            paths: self.attribute(layer, start)?,
            known: self.known.clone(),
        };
        // What was changed below a folder keeps its time when that folder is replaced later.
        for (path, first) in &self.paths {
            if new.first(&path.0).is_none() && new.covered_since(&path.0).is_some() {
                new.paths.insert(path.clone(), *first);
            }
        }
        Ok(new)
    }

    /// Walks only the folders that both the layer and the host have.
    fn attribute(&self, layer: &Layer, start: Time) -> io::Result<BTreeMap<StoredPath, First>> {
        let mut lower = Cursor::at(&layer.lower)?;
        let mut walk = Walk::of(tree::open_folder(&layer.home, UPPER)?)?;
        let is_ours = |path: &Path| self.known.get(path).is_some_and(|it| it.at > start);
        let written = |folder: &Stat| Time::modified(folder).is_after(start);
        // A rename changes a folder without modifying it, and modifies the folder above.
        let moved = |folder: &Stat, above: &Stat| {
            let changed = Time::changed(folder);
            changed.is_after(start) && changed != Time::modified(folder) && written(above)
        };
        let top = fs::fstat(&lower)?;
        let top_moved = tree::look(&lower, "..")?.is_some_and(|above| moved(&top, &above));
        // For each host folder entered: its status, whether it was moved into place, and since when
        // it is covered.
        let root = Path::new("");
        let mut folders = vec![(top, top_moved && !is_ours(root), self.covered_since(root))];
        let (mut paths, mut orphans, mut deletes) = (BTreeMap::new(), Vec::new(), false);
        while let Some((name, ours)) = walk.next_entry()? {
            let (depth, upper) = (walk.depth(), &mut walk.folder);
            lower.climb_to(depth)?;
            folders.truncate(depth + 1);
            let (folder, in_moved, above) = folders[depth];
            let path = StoredPath(walk.path.clone());
            let host = tree::look(&lower, &name)?;
            let shared = host.filter(|host| tree::is_folder(host) && tree::is_folder(&ours));
            // A folder that is closed to this process counts as replaced.
            let merged = shared.and_then(|_| {
                let in_lower = tree::open_folder(&lower, &name).ok()?;
                tree::look(&in_lower, ".").ok()?;
                let in_upper = tree::open_folder(&upper, &name).ok()?;
                is_opaque(in_upper.as_fd()).ok().filter(|it| !it)?;
                Some((tree::read_names(&in_upper).ok()?, in_upper, in_lower))
            });
            let covers = merged.is_none();
            deletes |= tree::file_type(&ours) == FileType::CharacterDevice;
            deletes |= covers && shared.is_some();
            let first = self.first(&path.0).filter(|it| it.covers == covers);
            if first.is_none()
                && host.is_none()
                && written(&folder)
                && !path.0.parent().is_some_and(is_ours)
                && is_copy(upper.as_fd(), &name, &ours)
            {
                orphans.push(path.clone());
            }
            let own = self.first(&path.0).filter(|it| it.covers);
            let covered = above.into_iter().chain(own.map(|it| it.since)).min();
            let first = first.copied().unwrap_or_else(|| First {
                since: covered.unwrap_or(start),
                inode: host.map(|host| host.st_ino),
                displaced: in_moved && host.is_some(),
                covers,
            });
            if let (Some((names, in_upper, in_lower)), Some(host)) = (merged, shared) {
                upper.enter_opened(in_upper)?;
                lower.enter_opened(in_lower)?;
                let moved = moved(&host, &folder) && !is_ours(&path.0);
                folders.push((host, in_moved || moved, covered));
                walk.descend(names);
            }
            paths.insert(path, first);
        }
        // A file that was renamed inside has no original under its name either.
        for path in orphans.into_iter().filter(|_| !deletes) {
            paths.entry(path).and_modify(|first| first.displaced = true);
        }
        Ok(paths)
    }
}

/// Whether the overlay made this entry as a copy of one of the host's.
fn is_copy(folder: BorrowedFd, name: &std::ffi::OsStr, status: &Stat) -> bool {
    let opened = match tree::file_type(status) {
        FileType::RegularFile if status.st_nlink == 1 => tree::open_file(folder, name),
        FileType::Directory => tree::open_folder(folder, name).map(File::from),
        _ => return false,
    };
    opened.is_ok_and(|it| was_copied_up(it.as_fd()))
}

fn birth(folder: BorrowedFd) -> io::Result<Time> {
    let status = fs::statx(folder, "", AtFlags::EMPTY_PATH, StatxFlags::BTIME)?;
    Ok(match status.stx_mask & StatxFlags::BTIME.bits() {
        0 => Time::default(),
        _ => Time(status.stx_btime.tv_sec, status.stx_btime.tv_nsec),
    })
}
