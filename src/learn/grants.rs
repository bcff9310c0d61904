//! Joins what the sandboxes needed into grants. A part of a grant can show more than the whole
//! did, since a grant by name lifts a guard and a folder shows what another grant had covered.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use isolate::Cover;
use launch::{
    Error, Result,
    plan::{Granted, MAX_GRANTS},
    spec::{Grant, Spec},
};

use super::{run::LoggedRun, uses::Uses};
use crate::{masks, view, view::rebase};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    ReadOnly,
    Writable,
    Cow,
}

impl Kind {
    fn of(grant: &Granted, is_written: bool) -> Self {
        match (is_written && grant.writable, grant.is_cow) {
            (false, _) => Self::ReadOnly,
            (true, false) => Self::Writable,
            (true, true) => Self::Cow,
        }
    }

    pub(super) fn key(self) -> &'static str {
        match self {
            Self::ReadOnly => "ro",
            Self::Writable => "rw",
            Self::Cow => "cow",
        }
    }
}

#[derive(Clone)]
pub(super) struct Entry {
    pub(super) kind: Kind,
    pub(super) dest: PathBuf,
    source: PathBuf,
    /// As the caller spelled it, which may lead through a link.
    path: PathBuf,
    /// For a logged grant inside another one, how it was granted.
    nested_as: Option<Kind>,
}

impl Entry {
    fn new(grant: &Granted, dest: &Path, is_written: bool) -> Option<Self> {
        let path = grant.alias.as_ref().unwrap_or(&grant.source);
        Some(Self {
            kind: Kind::of(grant, is_written),
            dest: dest.into(),
            source: rebase(dest, &grant.dest, &grant.source)?,
            path: rebase(dest, &grant.dest, path)?,
            nested_as: None,
        })
    }

    pub(super) fn grant(&self) -> Grant {
        Grant {
            path: self.path.clone(),
            dest: (self.dest != self.source).then(|| self.dest.clone()),
        }
    }

    fn stands_for(&self, inner: &Self) -> bool {
        let is_enough = inner.kind == self.kind || inner.kind == Kind::ReadOnly;
        let is_within_rights = self.kind == Kind::ReadOnly
            || (inner.nested_as).is_none_or(|logged| logged == self.kind);
        let is_same = rebase(&inner.dest, &self.dest, &self.source).as_ref() == Some(&inner.source);
        is_enough && is_within_rights && is_same
    }
}

/// Whether a path of the host appears in a sandbox with these grants.
pub(super) fn shows(entries: &[Entry], path: &Path) -> bool {
    view::is_system(path) || entries.iter().any(|it| path.starts_with(&it.source))
}

/// Where the files are more than a sandbox can be granted, the deepest give way to their folders.
pub(super) fn least(runs: &[LoggedRun]) -> Result<Vec<Entry>> {
    let needs = runs.iter().flat_map(|run| run.uses.needs.keys());
    let mut depth = needs.map(|path| path.iter().count()).max().unwrap_or(0);
    loop {
        let mut entries = join(runs.iter().flat_map(|run| entries(&run.uses, depth)))?;
        if entries.len() <= MAX_GRANTS {
            lift_new_guards(runs, &mut entries)?;
        }
        if entries.len() <= MAX_GRANTS || depth == 0 {
            return Ok(entries);
        }
        depth -= 1;
    }
}

fn entries(uses: &Uses, depth: usize) -> Vec<Entry> {
    let entry = |(need, &is_written): (&PathBuf, &bool)| {
        let grant = uses.holder(need)?;
        let depth = depth.max(grant.dest.iter().count());
        let dest: PathBuf = need.iter().take(depth).collect();
        let part = Entry::new(grant, &dest, is_written)?;
        // Only the whole grant is sure to find a guarded path again.
        let holds_guarded = uses.kept_back.iter().any(|(guarded, cover)| {
            guarded.starts_with(&part.source) && (*cover == Cover::Mask || is_written)
        });
        match holds_guarded {
            true => Entry::new(grant, &grant.dest, is_written),
            false => Some(part),
        }
    };
    let mut entries: Vec<_> = uses.needs.iter().filter_map(entry).collect();
    for grant in &uses.grants {
        let is_above = |it: &Entry| grant.dest.starts_with(&it.dest) && grant.dest != it.dest;
        if entries.iter().any(is_above) {
            let nested_as = Some(Kind::of(grant, true));
            let whole = Entry::new(grant, &grant.dest, false);
            entries.extend(whole.map(|whole| Entry { nested_as, ..whole }));
        }
    }
    entries
}

/// One entry for each place, and none that the entry above it makes needless.
fn join(entries: impl Iterator<Item = Entry>) -> Result<Vec<Entry>> {
    let mut by_place: BTreeMap<PathBuf, Entry> = BTreeMap::new();
    for new in entries {
        let old = by_place.entry(new.dest.clone()).or_insert(new.clone());
        if old.kind == Kind::ReadOnly {
            old.kind = new.kind;
        }
        old.nested_as = old.nested_as.or(new.nested_as);
        if old.source != new.source || ![old.kind, Kind::ReadOnly].contains(&new.kind) {
            return Err(Error::invalid(format!(
                "the sandboxes have different grants at {}; give each a log of its own",
                new.dest.display()
            )));
        }
    }
    let mut kept: BTreeMap<PathBuf, Entry> = BTreeMap::new();
    for (place, entry) in by_place {
        let above = place.ancestors().find_map(|it| kept.get(it));
        if !above.is_some_and(|above| above.stands_for(&entry)) {
            kept.insert(place, entry);
        }
    }
    Ok(kept.into_values().collect())
}

/// A narrower grant may mask a file that was used: it lacks the history, or the folder of test
/// data, that kept the file open.
fn lift_new_guards(runs: &[LoggedRun], entries: &mut Vec<Entry>) -> Result<()> {
    let mut spec = Spec::default();
    for entry in &*entries {
        match entry.kind {
            Kind::ReadOnly => spec.ro.push(entry.grant()),
            Kind::Writable => spec.rw.push(entry.grant()),
            Kind::Cow => spec.cow.push(entry.grant()),
        }
    }
    let (_, kept_back) = masks::kept_back(&spec)?;
    for uses in runs.iter().map(|run| &run.uses) {
        for (need, &is_written) in &uses.needs {
            let entry = uses
                .holder(need)
                .and_then(|it| Entry::new(it, need, is_written));
            entries.extend(entry.filter(|entry| {
                let is_masked = |(guarded, cover): &(PathBuf, Cover)| {
                    *cover == Cover::Mask && entry.source.starts_with(guarded)
                };
                kept_back.iter().any(is_masked) && !entries.iter().any(|it| it.dest == entry.dest)
            }));
        }
    }
    Ok(())
}
