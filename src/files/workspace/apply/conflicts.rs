//! Whether the host changed a path after the start of the run that first changed it inside.

use std::path::Path;

use rustix::fs::Stat;

use super::stamp;
use crate::files::workspace::first_changes::{FirstChanges, Time};

pub(super) const CHANGED: &str = "changed on the host";
const DELETED: &str = "deleted on the host";

/// What became of `path`, at which the host now has `host`, if that is a conflict.
pub(super) fn at(record: &FirstChanges, path: &Path, host: Option<&Stat>) -> Option<&'static str> {
    let since = record.since(path).unwrap_or_default();
    let known = record.known.get(path).filter(|known| known.at >= since);
    let stamp = host.map_or(stamp::ABSENT, stamp::of_entry);
    if known.is_some_and(|known| known.stamps.contains(&stamp)) {
        return None;
    }
    // An entry keeps its times when a folder above it is swapped, but then it is another inode.
    let is_another = record
        .first(path)
        .is_some_and(|first| first.displaced || first.inode != host.map(|host| host.st_ino));
    match host {
        None => (is_another || known.is_some()).then_some(DELETED),
        Some(host) => (is_another || Time::changed(host).is_after(since)).then_some(CHANGED),
    }
}
