//! Describes this user's workspaces. It takes no lock, so a run may be changing what it reads.

use std::{
    collections::HashSet,
    io,
    os::fd::{AsFd, BorrowedFd},
    path::Path,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use launch::{Cannot, Result};
use rustix::fs::CWD;

use super::{
    lock::is_locked,
    manifest::read_sources,
    snapshots::tags,
    store::{check_name, store},
};
use crate::tree::{self, Walk};

#[derive(Default, serde::Serialize)]
pub(crate) struct Listed {
    pub(crate) name: String,
    pub(crate) folders: Vec<String>,
    pub(crate) snapshots: Vec<String>,
    /// Unknown if a folder moved, or was closed to us, during the count.
    pub(crate) size_bytes: Option<u64>,
    pub(crate) in_use: bool,
    /// Why it can't be used. One such workspace does not hide the others.
    pub(crate) error: Option<String>,
}

pub(crate) fn list() -> Result<Vec<Listed>> {
    let store = store()?;
    let describe = |name: &String| describe(name, &store.join(name));
    Ok(names_in(&store)?.iter().map(describe).collect())
}

/// The names that a user has given in `store`, which need not exist.
pub(crate) fn names_in(store: &Path) -> Result<Vec<String>> {
    let names = match std::fs::File::open(store).and_then(tree::names) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        result => result.cannot(format_args!("list {}", store.display()))?,
    };
    let names = names.iter().filter_map(|name| name.to_str());
    let kept = names.filter(|name| check_name("workspace", name).is_ok());
    Ok(kept.map(Into::into).collect())
}

fn describe(name: &str, path: &Path) -> Listed {
    let mut listed = Listed {
        name: name.into(),
        in_use: is_locked(path),
        ..Listed::default()
    };
    let mut fill = || -> Result<()> {
        let action = format!("read {}", path.display());
        let folder = tree::open_folder(CWD, path).cannot(&action)?;
        listed.size_bytes = survey(folder.as_fd()).ok().map(|(bytes, _)| bytes);
        let sources = read_sources(path)?;
        listed.folders = sources.iter().map(|it| it.display().to_string()).collect();
        listed.snapshots = tags(folder.as_fd()).cannot(action)?;
        Ok(())
    };
    listed.error = fill().err().map(|error| error.to_string());
    listed
}

/// The bytes below `top`, and the time of the last change. It counts as `du` does: a hard link
/// once, and blocks that reflinks share each time.
pub(crate) fn survey(top: BorrowedFd) -> io::Result<(u64, SystemTime)> {
    let mut changed = 0;
    let (mut walk, mut bytes, mut linked) = (Walk::of(top)?, 0, HashSet::new());
    while let Some((name, status)) = walk.next_entry()? {
        // A sandbox can set the first to the future, but not the second.
        changed = changed.max(status.st_mtime.min(status.st_ctime));
        if tree::is_folder(&status) {
            walk.enter(tree::open_folder(&walk.folder, &name)?)?;
        } else if status.st_nlink > 1 && !linked.insert(tree::identity(&status)) {
            continue;
        }
        bytes += status.st_blocks as u64 * 512;
    }
    Ok((bytes, UNIX_EPOCH + Duration::from_secs(changed as u64)))
}
