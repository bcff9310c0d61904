//! The diff for a person: one line for each changed path.

use std::{collections::BTreeMap, ffi::OsStr, io, os::unix::ffi::OsStrExt, path::Path};

use super::{
    Section, Verb,
    page::{Colour, Page, escaped},
};
use crate::files::workspace::{
    Change, Entry, Kind, Layer,
    ignored::{self, Ignored},
};

/// An ignore rule with no more changes than this has them listed, as for one edit to `.env`.
const FEW: usize = 3;

/// With `fold`, git's objects and what it ignores are counted and not listed.
pub(super) fn write(sections: &[Section], fold: bool, page: &mut Page) -> io::Result<()> {
    for (layer, changes) in sections.iter().filter(|(_, changes)| !changes.is_empty()) {
        page.line(Colour::Bold, shown(&layer.source))?;
        match fold {
            true => write_folded(layer, changes, page)?,
            false => (changes.iter()).try_for_each(|change| write_change(change, page))?,
        }
    }
    let all = || sections.iter().flat_map(|(_, changes)| changes);
    let count = |verb| all().filter(|change| Verb::of(change) == verb).count();
    let total = match [Verb::Added, Verb::Modified, Verb::Deleted].map(count) {
        [0, 0, 0] => "no changes".into(),
        [added, modified, deleted] => {
            format!("{added} added, {modified} modified, {deleted} deleted")
        }
    };
    page.line(Colour::Plain, total)
}

fn write_folded(layer: &Layer, changes: &[Change], page: &mut Page) -> io::Result<()> {
    let ignored = ignored::among(layer, changes);
    let all = || changes.iter().zip(ignored.iter().map(Option::as_deref));
    let mut by_rule = BTreeMap::<&str, Vec<_>>::new();
    for (change, why) in all().filter_map(|(change, why)| Some((change, why?))) {
        by_rule.entry(&why.rule).or_default().push((change, why));
    }
    by_rule.retain(|_, group| group.len() > FEW);
    let mut objects = 0;
    for (change, why) in all() {
        if change.path.starts_with(Path::new(".git/objects")) {
            objects += 1;
        } else if why.is_none_or(|why| !by_rule.contains_key(&*why.rule)) {
            write_change(change, page)?;
        }
    }
    if objects > 0 {
        page.line(Colour::Plain, format!("  and {objects} in .git/objects/"))?;
    }
    (by_rule.values()).try_for_each(|group| page.line(Colour::Plain, folded(layer, group)))
}

/// The line for the changes that one rule ignores. It tells of any to the host's own files.
fn folded(layer: &Layer, group: &[(&Change, &Ignored)]) -> String {
    let Ignored { top, rule } = group[0].1;
    let first = shown(top.strip_prefix(&layer.source).unwrap_or(top));
    let place = match group.iter().all(|(_, why)| why.top == *top) {
        true => format!("in {first}/"),
        false => format!("under the rule {}, such as {first}", shown(rule)),
    };
    let count = |verb| group.iter().filter(|it| Verb::of(it.0) == verb).count();
    let detail = match [Verb::Modified, Verb::Deleted].map(count) {
        [0, 0] => String::new(),
        [modified, deleted] => format!(" ({modified} modified, {deleted} deleted)"),
    };
    format!("  and {} that git ignores {place}{detail}", group.len())
}

fn write_change(change: &Change, page: &mut Page) -> io::Result<()> {
    let (colour, letter) = match Verb::of(change) {
        Verb::Added => (Colour::Green, 'A'),
        Verb::Modified => (Colour::Yellow, 'M'),
        Verb::Deleted => (Colour::Red, 'D'),
    };
    let (path, detail) = (shown(&change.path), detail(change));
    page.line(colour, format!("  {letter} {path}{detail}"))
}

fn shown(text: impl AsRef<OsStr>) -> String {
    escaped(text.as_ref().as_bytes())
}

/// What follows the path.
fn detail(change: &Change) -> String {
    let Some(entry) = change.after.as_ref().or(change.before.as_ref()) else {
        return String::new();
    };
    let ending = match (&entry.target, entry.kind) {
        (Some(target), _) => format!(" -> {}", shown(target)),
        (_, Kind::Folder) => "/".into(),
        (_, Kind::File) => String::new(),
        _ => format!(" ({})", noun(entry)),
    };
    match (&change.before, &change.after) {
        (Some(old), Some(new)) if old.kind != new.kind => format!("{ending} (was a {})", noun(old)),
        (Some(old), Some(new)) if old.mode != new.mode => {
            format!("{ending} (mode {:03o} to {:03o})", old.mode, new.mode)
        }
        _ => ending,
    }
}

fn noun(entry: &Entry) -> &'static str {
    match entry.kind {
        Kind::File => "file",
        Kind::Folder => "folder",
        Kind::Link => "link",
        Kind::Fifo => "FIFO",
        Kind::Socket => "socket",
        Kind::Device => "device",
    }
}
