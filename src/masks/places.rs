//! Turns guards on host paths into mounts on each place where the sandbox would see them.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
};

use isolate::{Action, Cover, Covered, Step};
use launch::{Error, Result, plan::Granted, quoted};

use super::{Finder, Guard, Guards, HIDDEN, Role, stand_in};
use crate::{plain_file::Stamp, view::rebase};

/// Each is a mount, and the kernel has a limit on those.
const MAX_COVERS: usize = 4096;

/// The mounts to make, by their places inside. Each comes after those above it.
#[derive(Clone, Default)]
pub(crate) struct Covers(pub(crate) BTreeMap<PathBuf, Covered>);

/// Every place inside where a host entry shows. A later view covers an earlier one.
pub(crate) fn places<'a>(
    entry: &'a Path,
    views: &'a [Granted],
) -> impl Iterator<Item = (PathBuf, &'a Granted)> {
    views.iter().enumerate().filter_map(move |(index, view)| {
        let place = rebase(entry, &view.source, &view.dest)?;
        let mut later = views[index + 1..].iter();
        (!later.any(|later| place.starts_with(&later.dest))).then_some((place, view))
    })
}

impl Finder {
    /// The system's folders, and then `grants`.
    pub(crate) fn views(&self, grants: &[Granted]) -> Vec<Granted> {
        [&self.system, grants].concat()
    }
}

impl Guards {
    /// `grants` may lift a guard. `views` are those to cover, in the order of mounting.
    pub(crate) fn covers(&self, grants: &[Granted], views: &[Granted]) -> Result<Covers> {
        let mut covers = Covers::default();
        let exclusions: Vec<_> = self.exclusions(grants).collect();
        let all = self.found.iter().chain(&exclusions);
        for guard in all.filter(|guard| !guard.is_lifted(grants)) {
            match guard.cover {
                Cover::Mask => covers.mask(guard, grants, views)?,
                _ => covers.add(guard, views),
            }
            for passed in &guard.way {
                let pin = Guard::new(passed, Cover::Pin, Role::Way, guard.why);
                covers.add(&pin, views);
            }
        }
        covers.drop_redundant();
        match covers.0.iter().nth(MAX_COVERS) {
            None => Ok(covers),
            Some((place, _)) => Err(Error::invalid(format!(
                "over {MAX_COVERS} paths would be masked or guarded, such as {}; --hide their \
                 folder, or grant smaller ones",
                quoted(place)
            ))),
        }
    }
}

impl Covers {
    /// A folder that holds a grant is masked entry by entry, around that grant.
    fn mask(&mut self, guard: &Guard, grants: &[Granted], views: &[Granted]) -> Result<()> {
        let entry = &guard.entry;
        if grants.iter().any(|grant| grant.source == *entry) {
            return Ok(());
        }
        if !grants.iter().any(|grant| grant.source.starts_with(entry)) {
            self.add(guard, views);
            return Ok(());
        }
        let around = Guard::new(entry, Cover::ReadOnly, guard.role, guard.why);
        self.add(&around, views);
        let refuse = |_| {
            Error::invalid(format!(
                "cannot mask {} ({}) around the grant inside it; grant all of it, or none",
                quoted(entry),
                guard.why
            ))
        };
        let listing = match fs::read_dir(entry) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            listing => listing.map_err(refuse)?,
        };
        for inner in listing.take(MAX_COVERS + 1) {
            let inner = inner.map_err(refuse)?.path();
            if let Ok(stamp) = Stamp::of(&inner) {
                let inner = Guard {
                    stand_in: stand_in::like(&stamp, Vec::new()),
                    ..Guard::new(&inner, Cover::Mask, guard.role, guard.why)
                };
                self.mask(&inner, grants, views)?;
            }
        }
        Ok(())
    }

    fn add(&mut self, guard: &Guard, views: &[Granted]) {
        for (place, view) in places(&guard.entry, views) {
            let is_needed = guard.cover == Cover::Mask
                || view.writes_host()
                || (view.is_cow && guard.why == HIDDEN);
            let rank = |cover, why| (cover as u8, why == HIDDEN);
            let old = self.0.get(&place).map(|it| rank(it.cover, it.why));
            if is_needed && place != view.dest && old < Some(rank(guard.cover, guard.why)) {
                let Guard { cover, why, .. } = *guard;
                let stand_in = guard.stand_in.clone();
                let covered = Covered {
                    cover,
                    why,
                    stand_in,
                };
                self.0.insert(place, covered);
            }
        }
    }

    /// Nothing can be mounted in a stand-in, and nothing moves in a read-only folder.
    fn drop_redundant(&mut self) {
        let mut above: Vec<(PathBuf, Cover)> = Vec::new();
        self.0.retain(|place, own| {
            above.retain(|(folder, _)| place.starts_with(folder));
            let outdoes = |cover: Cover| cover != Cover::Pin && cover >= own.cover;
            let is_needed = !above.iter().any(|it| outdoes(it.1));
            above.push((place.clone(), own.cover));
            is_needed
        });
    }

    /// The steps, with paths relative to the root of the views.
    pub(crate) fn into_steps(self) -> Result<Vec<Step>> {
        let step = |(place, it): (PathBuf, _)| launch::plan::step_at(&place, Action::Guard(it));
        self.0.into_iter().map(step).collect()
    }
}
