//! The layers of a running sandbox's `--cow` folders, as the supervisor reaches them.

use std::os::fd::OwnedFd;

use launch::{Cannot, Result};
use rustix::{
    fs::{CWD, OFlags},
    io::Errno,
};

use super::{
    cow::{Cows, SPENT},
    workspace::{UPPER, WORK},
};
use crate::tree::{self, Mounts};

/// The layer home of `cows.folders[index]`. One in scratch space only takes files of the sandbox's
/// user, and is known once the sandbox has started.
pub(crate) fn home(cows: &Cows, index: usize) -> Result<OwnedFd> {
    let cow = &cows.folders[index];
    let home = match (&cow.home, cows.homes.get()) {
        (Some(home), _) => tree::open_folder(CWD, home),
        (None, Some(homes)) => tree::open_folder(homes, index.to_string()),
        (None, None) => Err(Errno::AGAIN.into()),
    };
    home.cannot(format_args!("open the changes to {}", cow.source.display()))
}

pub(crate) fn upper(cows: &Cows, index: usize) -> Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::DIRECTORY;
    tree::open(home(cows, index)?, UPPER, flags, Mounts::Cross).cannot("open an upper layer")
}

/// Removes what earlier overlays left. If that fails, the next launch does it.
pub(crate) fn sweep(cows: &Cows) {
    if cows.workspace.is_none() {
        return;
    }
    for home in (0..cows.folders.len()).flat_map(|index| home(cows, index)) {
        let _ = tree::open_folder(home, WORK).and_then(|work| tree::remove_tree(work, SPENT));
    }
}

/// The line that says which changes end with the sandbox, if any do.
pub(crate) fn dropped_changes(cows: &Cows) -> Option<String> {
    if cows.keeps_changes || cows.folders.is_empty() {
        return None;
    }
    let is_changed = |index: &usize| home(cows, *index).is_ok_and(has_changes);
    say_dropped(cows, (0..cows.folders.len()).filter(is_changed))
}

/// That line, for the `--cow` folders with these indexes.
pub(crate) fn say_dropped(cows: &Cows, changed: impl IntoIterator<Item = usize>) -> Option<String> {
    let source = |index: usize| cows.folders[index].source.to_string_lossy();
    let changed: Vec<_> = changed.into_iter().map(source).collect();
    (!changed.is_empty()).then(|| {
        format!(
            "dropped the changes to {}; to keep them, add --workspace NAME",
            changed.join(" and ")
        )
    })
}

fn has_changes(home: OwnedFd) -> bool {
    let upper = tree::open_folder(home, UPPER);
    let listed = upper.and_then(|upper| tree::list(upper, |_, _, _| false));
    !listed.is_ok_and(|is_empty| is_empty)
}
