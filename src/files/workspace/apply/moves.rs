//! Tells which deletions and additions are moves. An overlay keeps no record of a rename, but a
//! rename keeps a file's contents and its time of modification.

use std::{
    collections::{BTreeMap, HashMap},
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::Path,
};

use launch::{Cannot, Result};

use super::{
    Fingerprint,
    outline::{Outline, is_folder, only_sets_mode},
};
use crate::{
    files::workspace::{Entry, Kind},
    tree,
};

/// The move of a file or of a folder. Its changes are given as places in the outline.
pub(super) struct Move<'a> {
    pub(super) from: usize,
    pub(super) to: &'a Path,
    /// The old and the new place of each entry that moved.
    pub(super) pairs: Vec<[usize; 2]>,
}

pub(super) fn find<'a>(outline: &Outline<'a>, uppers: &[OwnedFd]) -> Result<Vec<Move<'a>>> {
    let mut targets = BTreeMap::new();
    for (file, new) in moved_files(outline, uppers)? {
        let place = (outline.items[new].layer, &*outline.items[new].change.path);
        let (top, target) = widen(outline, file, place);
        // Of a folder that was spread over several, the rest moved one by one.
        if *targets.entry(top).or_insert(target) != target {
            targets.insert(file, place);
        }
    }
    let whole = |(top, target)| gather(outline, top, target);
    Ok(targets.into_iter().map(whole).collect())
}

/// Pairs each file or link that is gone with one like it that has come.
fn moved_files(outline: &Outline, uppers: &[OwnedFd]) -> Result<Vec<(usize, usize)>> {
    let mut ends = [Vec::new(), Vec::new()];
    let has_contents = |it: &&Entry| matches!(it.kind, Kind::File | Kind::Link);
    for (index, item) in outline.items.iter().enumerate() {
        let (before, after) = (item.change.before.as_ref(), item.change.after.as_ref());
        let gone = before.filter(|old| after.is_none_or(|new| new.kind != old.kind));
        let tops = [
            outline.layers[item.layer].lower.as_fd(),
            uppers[item.layer].as_fd(),
        ];
        for ((ends, top), entry) in ends.iter_mut().zip(tops).zip([gone, after]) {
            ends.extend(entry.filter(has_contents).map(|entry| End {
                index,
                top,
                path: &item.change.path,
                size: entry.size,
            }));
        }
    }
    // Each test costs more than the last, and is only put to those that have a match so far.
    let mut pairs = Vec::new();
    for same_size in alike(ends, |end| Ok(end.size))? {
        for same_time in alike(same_size, End::modified)? {
            for [old, new] in alike(same_time, End::contents)? {
                pairs.extend(old.iter().zip(new).map(|(old, new)| (old.index, new.index)));
            }
        }
    }
    pairs.sort_unstable();
    Ok(pairs)
}

/// What a change takes from the host, or brings to it.
struct End<'a> {
    index: usize,
    top: BorrowedFd<'a>,
    path: &'a Path,
    size: u64,
}

impl End<'_> {
    fn modified(&self) -> io::Result<(i64, u64)> {
        let status = tree::status(self.top, self.path)?;
        Ok((status.st_mtime, status.st_mtime_nsec))
    }

    fn contents(&self) -> io::Result<Fingerprint> {
        Fingerprint::at(self.top, self.path, 0)
    }
}

/// Sorts the old and the new `ends` into groups with one `key`, and keeps those that have both.
fn alike<'a, K: std::hash::Hash + Eq>(
    ends: [Vec<End<'a>>; 2],
    key: impl Fn(&End<'a>) -> io::Result<K>,
) -> Result<Vec<[Vec<End<'a>>; 2]>> {
    let mut groups = HashMap::<K, [Vec<End>; 2]>::new();
    for (side, ends) in ends.into_iter().enumerate() {
        for end in ends {
            let key = key(&end).cannot(format_args!("read {}", tree::abridged(end.path)))?;
            groups.entry(key).or_default()[side].push(end);
        }
    }
    let has_both = |group: &[Vec<End>; 2]| group.iter().all(|ends| !ends.is_empty());
    Ok(groups.into_values().filter(has_both).collect())
}

/// A layer, and a path in it.
type LayerPath<'a> = (usize, &'a Path);

/// A file that kept its name, and whose folder is gone, moved with that folder.
fn widen<'a>(
    outline: &Outline,
    mut top: usize,
    (layer, mut to): LayerPath<'a>,
) -> (usize, LayerPath<'a>) {
    let is_gone = |&folder: &usize| !is_folder(&outline.items[folder].change.after);
    while let Some(folder) = outline.items[top].parent.filter(is_gone)
        && let Some(above) = to.parent().filter(|it| *it != Path::new(""))
        && outline.items[top].change.path.file_name() == to.file_name()
    {
        (top, to) = (folder, above);
    }
    (top, (layer, to))
}

/// Within a folder that moved, names alone tell what became of each file, even an edited one.
fn gather<'a>(outline: &Outline, from: usize, (layer, to): LayerPath<'a>) -> Move<'a> {
    let top = outline.items[from];
    let pair = |old: usize| {
        let gone = outline.items[old].change;
        let below = gone.path.strip_prefix(&top.change.path).ok()?;
        let new = outline.find(layer, &to.join(below))?;
        let come = outline.items[new].change;
        (gone.before.is_some() && come.after.is_some() && !only_sets_mode(come))
            .then_some([old, new])
    };
    let pairs = (from..top.end).filter_map(pair).collect();
    Move { from, to, pairs }
}
