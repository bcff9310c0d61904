//! The layers of a running sandbox's `--cow` folders, as the supervisor reaches them.

use std::os::fd::OwnedFd;

use nix::{
    errno::Errno,
    fcntl::{OFlag, open, openat},
    sys::stat::Mode,
};

use super::init::Init;
use crate::{
    error::{Cannot, Result},
    extras,
    plan::SPENT,
    tree,
    workspace::{UPPER, WORK},
};

const FOLDER: OFlag = OFlag::O_DIRECTORY
    .union(OFlag::O_NOFOLLOW)
    .union(OFlag::O_CLOEXEC);

/// The layer home of `plan.cows[index]`. One in scratch space only takes files of the sandbox's
/// user, and is known once the sandbox has started.
pub(super) fn home(init: &Init, index: usize) -> Result<OwnedFd> {
    let cow = &init.plan.cows[index];
    let home = match (&cow.home, init.homes.get()) {
        (Some(home), _) => open(home, FOLDER, Mode::empty()),
        (None, Some(homes)) => openat(homes, &*index.to_string(), FOLDER, Mode::empty()),
        (None, None) => Err(Errno::EAGAIN),
    };
    home.cannot(format_args!("open the changes to {}", cow.source.display()))
}

pub(super) fn upper(init: &Init, index: usize) -> Result<OwnedFd> {
    let flags = FOLDER | OFlag::O_PATH;
    openat(home(init, index)?, UPPER, flags, Mode::empty()).cannot("open an upper layer")
}

/// Removes what earlier overlays left. If that fails, the next launch does it.
pub(super) fn sweep(init: &Init) {
    if init.plan.workspace.is_none() || extras::require().is_err() {
        return;
    }
    for home in (0..init.plan.cows.len()).flat_map(|index| home(init, index)) {
        if let Ok(work) = openat(home, WORK, FOLDER, Mode::empty()) {
            let _ = tree::remove_tree(&work, SPENT);
        }
    }
}

/// The line that says which changes end with the sandbox, if any do.
pub(super) fn dropped_changes(init: &Init) -> Option<String> {
    if init.plan.keeps_changes || init.plan.cows.is_empty() {
        return None;
    }
    extras::require().ok()?;
    let is_changed = |index: &usize| home(init, *index).is_ok_and(has_changes);
    say_dropped(init, (0..init.plan.cows.len()).filter(is_changed))
}

/// That line, for the `--cow` folders with these indexes.
pub(super) fn say_dropped(init: &Init, changed: impl IntoIterator<Item = usize>) -> Option<String> {
    let source = |index: usize| init.plan.cows[index].source.to_string_lossy();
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
