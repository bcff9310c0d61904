//! One layer's way to the host: plan, stage, swap, seal, conclude.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
    time::UNIX_EPOCH,
};

use launch::{Cannot, Result};
use rustix::{
    fs::{self, Mode, RenameFlags, Stat},
    io::Errno,
};

use super::{
    Fingerprint, Options, Verdicts,
    backup::Backup,
    journal::{HostFolder, Journal, ModeChange, Swap, rename},
    outline::only_sets_mode,
    report::{Applied, PathNote},
    select::{OUTDATED, Selection},
    stage::{self, Incoming, Staging},
    stamp::{self, ABSENT},
    tidy,
};
use crate::{
    files::workspace::{
        Layer, UPPER, crash,
        first_changes::{FirstChanges, KnownStates, Time},
        indexes,
        layer::make_opaque,
    },
    tree,
};

const CHANGED: &str = "changed on the host";
const DELETED: &str = "deleted on the host";

pub(super) struct Transaction<'a> {
    layer: &'a Layer,
    site: &'a HostFolder,
    pub(super) selection: Selection<'a>,
    record: FirstChanges,
    journal: Journal,
    /// The stamp of each touched host path, before and after.
    stamps: BTreeMap<PathBuf, [u64; 2]>,
    narrowed: Vec<PathNote>,
}

impl<'a> Transaction<'a> {
    /// Writes nothing.
    pub(super) fn plan(
        layer: &'a Layer,
        site: &'a HostFolder,
        selection: Selection<'a>,
        conflicts: &mut Vec<PathNote>,
    ) -> Result<Self> {
        let now = UNIX_EPOCH.elapsed().unwrap_or_default();
        let mut this = Self {
            layer,
            site,
            selection,
            record: FirstChanges::of(layer)?,
            journal: Journal {
                token: format!("{:x}", now.as_nanos()),
                ..Journal::default()
            },
            stamps: BTreeMap::new(),
            narrowed: Vec::new(),
        };
        let staged = indexes::Staged::read(layer.home.as_fd());
        for change in this.selection.taken.clone() {
            let path = change.path.as_path();
            let last = this.journal.swaps.last();
            let in_swap = last.is_some_and(|swap| path.starts_with(&swap.path.0));
            let mut judge = |path: &Path, host: Option<&Stat>| {
                let stamp = host.map_or(ABSENT, stamp::of_entry);
                this.stamps.insert(path.into(), [stamp, ABSENT]);
                let reason = conflict_at(&this.record, path, host)
                    .filter(|_| !staged.host_only_refreshed(&layer.source, path));
                conflicts.extend(reason.map(|why| PathNote::new(&layer.source, path, why)));
            };
            let action = || action("read", layer, path);
            if in_swap {
                if change.before.is_none() {
                    judge(path, None);
                }
                continue;
            }
            let (parent, name) = tree::open_parent(layer.lower.as_fd(), path).cannot(action())?;
            if let Some(after) = change.after.as_ref().filter(|_| only_sets_mode(change)) {
                let mut host = tree::open_folder(parent, name)
                    .and_then(|folder| Ok(fs::fstat(folder)?))
                    .cannot(action())?;
                judge(path, Some(&host));
                let (old, new) = (host.st_mode & 0o7777, after.mode);
                let before = stamp::of_entry(&host);
                host.st_mode ^= old ^ new;
                let stamps = [before, stamp::of_entry(&host)];
                this.stamps.insert(path.into(), stamps);
                let path = path.into();
                this.journal.modes.push(ModeChange { path, old, new });
                continue;
            }
            // The very look that finds no conflict yields the stamp for the last moment's check.
            let visit = |below: &Path, host: &_| judge(&joined(path, below), Some(host));
            let old = stamp::survey(parent.as_fd(), name, visit).cannot(action())?;
            if old == ABSENT {
                judge(path, None);
            }
            this.journal.swaps.push(Swap {
                path: path.into(),
                old,
                new: ABSENT,
                new_inode: None,
            });
        }
        Ok(this)
    }

    pub(super) fn stage(&mut self, verdicts: Option<&Verdicts>, backs_up: bool) -> Result<()> {
        if self.selection.taken.is_empty() {
            return Ok(());
        }
        let layer = self.layer;
        let whole = action("apply the changes to", layer, Path::new(""));
        self.stamp_parents().cannot(&whole)?;
        // Before the host is touched: even an apply that is undone leaves new change times there.
        self.remember(|stamps| stamps[..1].into()).cannot(&whole)?;
        self.site.write(&self.journal).cannot(&whole)?;

        let mut stage = Staging::new(layer, &self.selection, verdicts.is_some()).cannot(&whole)?;
        let (swaps, mut approved) = (&self.journal.swaps, Vec::new());
        for change in &self.selection.taken {
            let Some(after) = change.after.as_ref().filter(|_| !only_sets_mode(change)) else {
                continue;
            };
            let index = swaps.partition_point(|swap| swap.path.0 <= change.path) - 1;
            let top = &swaps[index].path.0;
            let below = change.path.strip_prefix(top).unwrap_or(Path::new(""));
            let place = joined(&top.with_file_name(self.journal.spare(index)), below);
            let verdict = verdicts.and_then(|all| all.get(&layer.source.join(&change.path)));
            let fingerprint = verdict.and_then(|it| *it.as_ref().ok()?);
            let staged = Incoming {
                path: &change.path,
                entry: after,
                is_approved: fingerprint.is_some(),
            };
            (stage.copy(staged, &place)).cannot(action("write", layer, &change.path))?;
            approved.extend(fingerprint.map(|fingerprint| (staged, place, fingerprint)));
        }
        self.narrowed = stage.complete_folders().cannot(&whole)?;
        // A process can wake itself and write to the layer, but these copies are out of its reach.
        for (Incoming { path, entry, .. }, place, fingerprint) in approved {
            let checked = match Fingerprint::at(layer.lower.as_fd(), &place, entry.mode) {
                Ok(staged) if staged != fingerprint => Err(io::Error::other(OUTDATED)),
                result => result,
            };
            checked.cannot(action("write", layer, path))?;
        }
        if backs_up {
            self.backup()?.fill(layer, &self.selection.taken)?;
        }
        self.stamp_staged().cannot(&whole)?;
        self.flush().cannot(&whole)?;
        self.remember(|stamps| stamps.into()).cannot(&whole)?;
        self.journal.staged = true;
        self.site.write(&self.journal).cannot(&whole)
    }

    /// Returns the conflict, if the host changed something at the last moment.
    pub(super) fn swap(&self) -> Result<Option<PathNote>> {
        let layer = self.layer;
        for (index, swap) in self.journal.swaps.iter().enumerate() {
            let path = &swap.path.0;
            if !self.exchange(index).cannot(action("write", layer, path))? {
                return Ok(Some(PathNote::new(&layer.source, path, CHANGED)));
            }
        }
        for change in self.journal.modes.iter().rev() {
            let action = action("set the mode of", layer, &change.path.0);
            let folder = self.open(&change.path.0).cannot(&action)?;
            fs::fchmod(folder, Mode::from_raw_mode(change.new)).cannot(&action)?;
        }
        Ok(None)
    }

    pub(super) fn seal(&self) -> Result<()> {
        if self.selection.taken.is_empty() {
            return Ok(());
        }
        let sealed = self.flush().and_then(|()| self.site.seal());
        sealed.cannot(action("apply the changes to", self.layer, Path::new("")))
    }

    pub(super) fn drop_backup(&self) -> Result<()> {
        (self.backup()?.remove()).cannot(action("drop the backup of", self.layer, Path::new("")))
    }

    fn backup(&self) -> Result<Backup> {
        Backup::of(&self.layer.source, &self.journal.token)
    }

    pub(super) fn conclude(mut self, options: Options, report: &mut Applied) -> Result<()> {
        let (layer, source) = (self.layer, self.layer.source.display());
        let action = format!("drop the changes that were applied to {source} from their layer");
        if !options.mounted {
            tidy::drop_all_but(layer, &self.selection.left).cannot(&action)?;
            self.record = self.record.updated(layer).cannot(&action)?;
            if self.selection.left.is_empty() {
                crash::absolve(layer).cannot(&action)?;
            }
        } else {
            self.close_new_folders().cannot(&action)?;
            let taken = self.selection.taken.iter();
            indexes::Staged::update(layer, |staged| {
                taken.for_each(|it| staged.note(&layer.source, &it.path))
            })
            .cannot(&action)?;
        }
        self.remember(|stamps| stamps[1..].into()).cannot(&action)?;
        let taken = self.selection.taken.iter();
        (report.applied).extend(taken.map(|it| PathNote::new(&layer.source, &it.path, "")));
        report.withheld.append(&mut self.narrowed);
        Ok(())
    }

    /// An overlay that still takes a folder for its own keeps no record of a removal there. In an
    /// opaque folder it needs none.
    fn close_new_folders(&self) -> io::Result<()> {
        let upper = tree::open_folder(&self.layer.home, UPPER)?;
        for swap in self.journal.swaps.iter().filter(|swap| swap.new != ABSENT) {
            let (parent, name) = tree::open_parent(upper.as_fd(), &swap.path.0)?;
            make_opaque(parent.as_fd(), name)?;
        }
        Ok(())
    }

    /// Says whether what it displaced was still as the plan found it.
    fn exchange(&self, index: usize) -> io::Result<bool> {
        let (swap, spare) = (&self.journal.swaps[index], self.journal.spare(index));
        let (parent, name) = tree::open_parent(self.layer.lower.as_fd(), &swap.path.0)?;
        let parent = parent.as_fd();
        let renamed = match (swap.old, swap.new) {
            (ABSENT, ABSENT) => Ok(()),
            (ABSENT, _) => rename(parent, &spare, name, RenameFlags::NOREPLACE),
            (_, ABSENT) => rename(parent, name, &spare, RenameFlags::NOREPLACE),
            _ => rename(parent, &spare, name, RenameFlags::EXCHANGE),
        };
        match renamed.as_ref().err().and_then(Errno::from_io_error) {
            Some(Errno::EXIST | Errno::NOENT) => Ok(false),
            _ => renamed.and_then(|()| Ok(stamp::of_tree(parent, &spare)? == swap.old)),
        }
    }

    fn parents(&self) -> BTreeSet<&Path> {
        let swaps = self.journal.swaps.iter();
        swaps.filter_map(|swap| swap.path.0.parent()).collect()
    }

    fn open(&self, folder: &Path) -> io::Result<OwnedFd> {
        tree::open_below(&self.layer.lower, folder)
    }

    /// Writing in a folder changes it too, which a later apply must not take for the host's doing.
    fn stamp_parents(&mut self) -> io::Result<()> {
        let pending: BTreeSet<_> = self.selection.left.iter().map(|it| &*it.path).collect();
        let mut stamps = Vec::new();
        for path in self.parents() {
            let host = fs::fstat(self.open(path)?)?;
            if !pending.contains(path) || conflict_at(&self.record, path, Some(&host)).is_none() {
                stamps.push((path.to_owned(), [stamp::of_entry(&host); 2]));
            }
        }
        for (path, stamps) in stamps {
            self.stamps.entry(path).or_insert(stamps);
        }
        Ok(())
    }

    fn stamp_staged(&mut self) -> io::Result<()> {
        for index in 0..self.journal.swaps.len() {
            let spare = self.journal.spare(index);
            let swap = &mut self.journal.swaps[index];
            let (parent, _) = tree::open_parent(self.layer.lower.as_fd(), &swap.path.0)?;
            swap.new = stamp::survey(parent.as_fd(), &spare, |below, status| {
                swap.new_inode.get_or_insert(status.st_ino);
                let stamps = self.stamps.entry(joined(&swap.path.0, below));
                stamps.or_insert([ABSENT; 2])[1] = stamp::of_entry(status);
            })?;
        }
        Ok(())
    }

    fn remember(&mut self, which: impl Fn(&[u64; 2]) -> Vec<u64>) -> io::Result<()> {
        let at = Time::now();
        for (path, stamps) in &self.stamps {
            let (path, stamps) = (path.as_path().into(), which(stamps));
            self.record.known.insert(path, KnownStates { at, stamps });
        }
        self.record.write(self.layer.home.as_fd())
    }

    fn flush(&self) -> io::Result<()> {
        if !stage::flushes_each(&self.selection) {
            return Ok(fs::syncfs(self.open(Path::new(""))?)?);
        }
        let mut folders = self.parents();
        folders.extend(self.journal.modes.iter().map(|it| it.path.0.as_path()));
        (folders.into_iter()).try_for_each(|folder| Ok(fs::fsync(self.open(folder)?)?))
    }
}

/// What became of `path`, at which the host now has `host`, if the host changed it after the start
/// of the run that first changed it inside.
fn conflict_at(record: &FirstChanges, path: &Path, host: Option<&Stat>) -> Option<&'static str> {
    let since = record.since(path).unwrap_or_default();
    let known = record.known.get(path).filter(|known| known.at >= since);
    let stamp = host.map_or(ABSENT, stamp::of_entry);
    if known.is_some_and(|known| known.stamps.contains(&stamp)) {
        return None;
    }
    // An entry keeps its times when a folder above it is swapped, but then it is another inode.
    let (first, inode) = (record.first(path), host.map(|host| host.st_ino));
    let is_another = first.is_some_and(|it| it.displaced || it.inode != inode);
    match host {
        None => (is_another || known.is_some()).then_some(DELETED),
        Some(host) => (is_another || Time::changed(host).is_after(since)).then_some(CHANGED),
    }
}

/// Unlike `join`, it adds no slash for an empty path.
fn joined(top: &Path, below: &Path) -> PathBuf {
    top.iter().chain(below).collect()
}

fn action(verb: &str, layer: &Layer, path: &Path) -> String {
    format!("{verb} {}", tree::abridged(&joined(&layer.source, path)))
}
