//! Describes this user's workspaces. It takes no lock, so a run may be changing what it reads.

use std::{
    collections::HashSet,
    io,
    os::fd::{AsFd, BorrowedFd},
    path::Path,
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
    let names = match std::fs::File::open(&store).and_then(tree::names) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        result => result.cannot(format_args!("list {}", store.display()))?,
    };
    let names = names.iter().filter_map(|name| name.to_str());
    let kept = names.filter(|name| check_name("workspace", name).is_ok());
    Ok(kept.map(|name| describe(name, &store.join(name))).collect())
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
        listed.size_bytes = disk_usage(folder.as_fd()).ok();
        let sources = read_sources(path)?;
        listed.folders = sources.iter().map(|it| it.display().to_string()).collect();
        listed.snapshots = tags(folder.as_fd()).cannot(action)?;
        Ok(())
    };
    listed.error = fill().err().map(|error| error.to_string());
    listed
}

/// Counts as `du` does: a hard link once, and blocks that reflinks share each time.
fn disk_usage(top: BorrowedFd) -> io::Result<u64> {
    let (mut walk, mut bytes, mut linked) = (Walk::of(top)?, 0, HashSet::new());
    while let Some((name, status)) = walk.next_entry()? {
        if tree::is_folder(&status) {
            walk.enter(tree::open_folder(&walk.folder, &name)?)?;
        } else if status.st_nlink > 1 && !linked.insert(tree::identity(&status)) {
            continue;
        }
        bytes += status.st_blocks as u64 * 512;
    }
    Ok(bytes)
}
