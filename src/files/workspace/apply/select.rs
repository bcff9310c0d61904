//! Decides which changes go to the host, before anything is written. A change that stays behind
//! holds back each one that would lose something without it.

use std::{
    collections::HashMap,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::{Path, PathBuf},
};

use launch::{Error, Result};

use super::{
    Fingerprint, Verdicts,
    hazards::Hazards,
    moves::{self, Move},
    outline::{Outline, Placed, is_folder, only_sets_mode, within},
    report::PathNote,
};
use crate::{
    files::workspace::{Change, Entry, Kind, Layer, ignored},
    tree,
};

/// The setuid and setgid bits.
pub(super) const PRIVILEGED: u32 = 0o6000;
pub(super) const OUTDATED: &str = "it changed while it waited for approval; apply again";
const MAY_HAVE_MOVED: &str =
    "it may have been moved to a path that changed while it waited for approval; apply again";
/// The work on one change grows with its depth.
const MAX_DEPTH: usize = 256;

/// One layer's changes. Both lists have each folder before what it holds.
#[derive(Default)]
pub(super) struct Selection<'a> {
    pub(super) taken: Vec<&'a Change>,
    pub(super) left: Vec<&'a Change>,
    /// For a taken path, the host's entry that was moved there, or else the one that it replaces.
    pub(super) predecessors: HashMap<&'a Path, (&'a Layer, &'a Path)>,
}

#[derive(Clone, PartialEq)]
enum Fate {
    Taken,
    Unchosen,
    Ignored,
    /// It has no reason of its own if it stays with a folder above.
    Withheld(Option<String>),
}

pub(super) struct Chooser<'a> {
    outline: Outline<'a>,
    uppers: Vec<OwnedFd>,
    fates: Vec<Fate>,
    /// For each change, whether all at and below it is known to stay.
    is_held: Vec<bool>,
    /// The changes that stay, and whose moves have not been looked at.
    staying: Vec<usize>,
    moves: Vec<Move<'a>>,
}

impl<'a> Chooser<'a> {
    /// The `chosen` changes, less those that no policy could allow. `all` has each layer's.
    pub(super) fn of(
        layers: &'a [&'a Layer],
        all: &'a [Vec<Change>],
        chosen: &[PathBuf],
        skip_ignored: bool,
    ) -> Result<Self> {
        let outline = Outline::new(layers, all);
        let fates = choose(&outline, chosen)?;
        let unchosen = (0..fates.len()).filter(|&index| fates[index] == Fate::Unchosen);
        let uppers: Vec<_> = layers.iter().map(|it| it.upper()).collect::<Result<_>>()?;
        let mut this = Self {
            is_held: vec![false; fates.len()],
            staying: unchosen.collect(),
            moves: moves::find(&outline, &uppers)?,
            uppers,
            outline,
            fates,
        };
        let hazards = (layers.iter().zip(all))
            .map(|(layer, changes)| Hazards::new(layer, changes, chosen))
            .collect::<Result<Vec<_>>>()?;
        if skip_ignored {
            this.skip_ignored(all);
        }
        this.withhold(|item, _| hazards[item.layer].of(item.change));
        this.keep_moves_whole();
        Ok(this)
    }

    fn skip_ignored(&mut self, all: &[Vec<Change>]) {
        let layers = self.outline.layers.iter().zip(all);
        let found = layers.flat_map(|(layer, changes)| ignored::among(layer, changes));
        let places = found.enumerate().filter(|(_, why)| why.is_some());
        let places: Vec<_> = places.map(|(index, _)| index).collect();
        for &index in &places {
            self.fates[index] = Fate::Ignored;
        }
        for index in places {
            self.staying.push(index);
            self.hold_folders_above(index, "it holds a file that git ignores");
        }
    }

    /// Leaves only the changes that a policy has allowed.
    pub(super) fn obey(&mut self, verdicts: &Verdicts) {
        let (layers, mut any_outdated) = (self.outline.layers, false);
        self.withhold(|Placed { layer, change, .. }, upper| {
            match verdicts.get(&layers[*layer].source.join(&change.path)) {
                Some(Ok(None)) => None,
                Some(Ok(Some(approved))) => {
                    let now = Fingerprint::of(upper, &change.path, change.after.as_ref());
                    let is_outdated = now.ok() != Some(*approved);
                    any_outdated |= is_outdated;
                    is_outdated.then_some(OUTDATED)
                }
                Some(Err(why)) => Some(why.as_str()),
                None => Some("the policy has not allowed it"),
            }
        });
        // The edit that outdated an approval has also hidden where that file came from.
        self.withhold(|item, _| {
            (any_outdated && item.change.after.is_none()).then_some(MAY_HAVE_MOVED)
        });
        self.keep_moves_whole();
    }

    /// Each layer's selection, and the notes on what is withheld.
    pub(super) fn conclude(self) -> (Vec<Selection<'a>>, Vec<PathNote>) {
        let layers = self.outline.layers;
        let mut selections: Vec<_> = layers.iter().map(|_| Selection::default()).collect();
        let mut notes = Vec::new();
        let is_privileged = |it: &Entry| it.kind != Kind::Folder && it.mode & PRIVILEGED != 0;
        for (&Placed { layer, change, .. }, fate) in self.outline.items.iter().zip(&self.fates) {
            let why = match fate {
                Fate::Withheld(why) => why.as_deref(),
                Fate::Taken if change.after.as_ref().is_some_and(is_privileged) => {
                    Some("its setuid and setgid bits only")
                }
                _ => None,
            };
            notes.extend(why.map(|why| PathNote::new(&layers[layer].source, &change.path, why)));
            match fate {
                Fate::Taken => selections[layer].taken.push(change),
                _ => selections[layer].left.push(change),
            }
        }
        let items = &self.outline.items;
        let replaced = (0..items.len()).filter(|&index| items[index].change.before.is_some());
        let moved = self.moves.iter().flat_map(|it| &it.pairs).copied();
        for pair in replaced.map(|index| [index; 2]).chain(moved) {
            let [old, new] = pair.map(|index| items[index]);
            if self.fates[pair[1]] == Fate::Taken && new.change.after.is_some() {
                let predecessor = (layers[old.layer], &*old.change.path);
                (selections[new.layer].predecessors).insert(&new.change.path, predecessor);
            }
        }
        (selections, notes)
    }

    /// Puts each change that is still taken to `objection`, with its upper layer.
    fn withhold<T: AsRef<str>>(
        &mut self,
        mut objection: impl FnMut(&Placed, BorrowedFd) -> Option<T>,
    ) {
        for index in 0..self.fates.len() {
            let item = &self.outline.items[index];
            if self.fates[index] == Fate::Taken
                && let Some(why) = objection(item, self.uppers[item.layer].as_fd())
            {
                self.hold(index, why.as_ref());
            }
        }
    }

    /// Holds back a change with what lies below it, and the removal of the folders above it.
    fn hold(&mut self, top: usize, why: &str) {
        let item = self.outline.items[top];
        if self.is_held[top] {
            return;
        }
        if only_sets_mode(item.change) {
            return self.stay(top, Some(why));
        }
        let mut explained = top;
        for index in top..item.end {
            self.is_held[index] = true;
            if self.fates[index] == Fate::Taken {
                self.stay(index, (index >= explained).then_some(why));
                explained = explained.max(self.outline.items[index].end);
            }
        }
        self.hold_folders_above(top, "it holds a withheld file");
    }

    fn hold_folders_above(&mut self, index: usize, why: &str) {
        let mut above = self.outline.items[index].parent;
        while let Some(index) = above.filter(|&index| self.fates[index] == Fate::Taken) {
            let folder = self.outline.items[index];
            match &folder.change.after {
                None => self.stay(index, Some(why)),
                after if is_folder(after) => break,
                _ => return self.hold(index, why),
            }
            above = folder.parent;
        }
    }

    fn stay(&mut self, index: usize, why: Option<&str>) {
        self.fates[index] = Fate::Withheld(why.map(Into::into));
        self.staying.push(index);
    }

    fn keep_moves_whole(&mut self) {
        let moves = std::mem::take(&mut self.moves);
        let mut needing = HashMap::<_, Vec<_>>::new();
        for (number, it) in moves.iter().enumerate() {
            // Nothing is lost if an old folder, or a file that git ignores, stays behind.
            let binds = |&&[old, _]: &&[usize; 2]| {
                !is_folder(&self.outline.items[old].change.before)
                    && self.fates[old] != Fate::Ignored
            };
            for &index in it.pairs.iter().filter(binds).flatten() {
                needing.entry(index).or_default().push(number);
            }
        }
        let mut is_settled = vec![false; moves.len()];
        while !self.staying.is_empty() {
            for index in std::mem::take(&mut self.staying) {
                for number in needing.remove(&index).unwrap_or_default() {
                    if !std::mem::replace(&mut is_settled[number], true) {
                        self.hold_move(&moves[number], index);
                    }
                }
            }
        }
        self.moves = moves;
    }

    fn hold_move(&mut self, it: &Move, staying: usize) {
        let members = || [&it.from].into_iter().chain(it.pairs.as_flattened());
        if !members().any(|&index| self.fates[index] == Fate::Taken) {
            return;
        }
        let why = format!(
            "the move of {} to {} is applied only whole, and {} is {}",
            tree::abridged(&self.outline.items[it.from].change.path),
            tree::abridged(it.to),
            tree::abridged(&self.outline.items[staying].change.path),
            match self.fates[staying] {
                Fate::Unchosen => "not chosen",
                Fate::Ignored => "ignored by git",
                _ => "withheld",
            }
        );
        members().for_each(|&index| self.hold(index, &why));
    }
}

/// Takes what lies at and below the `chosen` paths, and the new folders above it.
fn choose(outline: &Outline, chosen: &[PathBuf]) -> Result<Vec<Fate>> {
    let at_first = match chosen {
        [] => Fate::Taken,
        _ => Fate::Unchosen,
    };
    let mut fates = vec![at_first; outline.items.len()];
    for path in chosen {
        let mut is_known = false;
        for (number, layer) in outline.layers.iter().enumerate() {
            if let Some(path) = within(layer, path) {
                let range = outline.at_and_below(number, path);
                is_known |= !range.is_empty() || path == Path::new("");
                fates[range].fill(Fate::Taken);
            }
        }
        if !is_known {
            let path = path.display();
            return Err(Error::invalid(format!(
                "nothing was applied, as there is no change at {path}; the diff lists the changes"
            )));
        }
    }
    for (index, item) in outline.items.iter().enumerate().rev() {
        if fates[index] != Fate::Taken {
            continue;
        }
        if item.change.path.iter().nth(MAX_DEPTH).is_some() {
            let top: PathBuf = item.change.path.iter().take(3).collect();
            return Err(Error::invalid(format!(
                "nothing was applied, as {} has changes over {MAX_DEPTH} folders deep; name the \
                 other paths to apply those",
                outline.layers[item.layer].source.join(top).display()
            )));
        }
        let is_new = |&above: &usize| !only_sets_mode(outline.items[above].change);
        if let Some(above) = item.parent.filter(is_new)
            && item.change.after.is_some()
        {
            fates[above] = Fate::Taken;
        }
    }
    Ok(fates)
}
