//! A kept workspace's snapshots. Both ways, the copy is made aside and then put in place by one
//! rename, so a kill leaves all folders in the old state or all in the new one.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use launch::{Cannot, Error, Result};
use rustix::fs::{Mode, RenameFlags, mkdirat, renameat, renameat_with, stat};

use super::{
    copy::copy_tree,
    crash::flush,
    first_changes::Time,
    layer::{WORK, make_home},
    store::{LAYERS, Workspace, check_name},
};
use crate::tree;

const SNAPSHOTS: &str = "snapshots";
/// A copy in the making, or the state that a rollback replaced.
const STAGING: &str = "staging";

impl Workspace {
    pub(crate) fn snapshot(&self, tag: &str) -> Result<()> {
        check_name("snapshot", tag)?;
        let (name, folder) = (&self.name, self.folder.as_fd());
        let action = format!("take snapshot {tag} of workspace {name}");
        if tags(folder).cannot(&action)?.iter().any(|it| it == tag) {
            return Err(Error::invalid(format!(
                "workspace {name} already has a snapshot {tag}; choose another tag, or drop it with \
                 \"hutch workspace forget {name} {tag}\""
            )));
        }
        self.staged(&action, |staging| {
            for index in 0..self.sources.len() {
                let home = tree::open_folder(folder, format!("{LAYERS}/{index}"));
                copy_home(home.cannot(&action)?.as_fd(), staging, index)?;
            }
            if tree::look(folder, SNAPSHOTS).cannot(&action)?.is_none() {
                mkdirat(folder, SNAPSHOTS, Mode::RWXU).cannot(&action)?;
            }
            flush(staging, Time::default()).cannot(&action)?;
            renameat(folder, STAGING, folder, format!("{SNAPSHOTS}/{tag}")).cannot(&action)
        })
    }

    /// Every snapshot stays. A folder that was added after this one loses its changes.
    pub(crate) fn rollback(&self, tag: &str) -> Result<()> {
        let (name, folder) = (&self.name, self.folder.as_fd());
        let action = format!("roll workspace {name} back to {tag}");
        self.check_known(tag, &action)?;
        let snapshot = tree::open_folder(folder, format!("{SNAPSHOTS}/{tag}")).cannot(&action)?;
        self.staged(&action, |staging| {
            for (index, source) in self.sources.iter().enumerate() {
                match tree::open_folder(&snapshot, index.to_string()) {
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {
                        let mode = Mode::from_raw_mode(stat(source).map_or(0o755, |it| it.st_mode));
                        make_home(staging, &index.to_string(), mode).cannot(&action)?;
                    }
                    saved => {
                        let home = copy_home(saved.cannot(&action)?.as_fd(), staging, index)?;
                        mkdirat(home, WORK, Mode::RWXU).cannot(&action)?;
                    }
                }
            }
            flush(staging, Time::default()).cannot(&action)?;
            renameat_with(folder, STAGING, folder, LAYERS, RenameFlags::EXCHANGE).cannot(&action)
        })
    }

    /// Drops a snapshot. Its tag is free at once, even if this is killed.
    pub(crate) fn forget(&self, tag: &str) -> Result<()> {
        let action = format!("drop snapshot {tag} of workspace {}", self.name);
        self.check_known(tag, &action)?;
        self.staged(&action, |staging| {
            renameat(&self.folder, format!("{SNAPSHOTS}/{tag}"), staging, tag).cannot(&action)
        })
    }

    fn check_known(&self, tag: &str, action: &str) -> Result<()> {
        check_name("snapshot", tag)?;
        let known = tags(self.folder.as_fd()).cannot(action)?;
        if known.iter().any(|it| it == tag) {
            return Ok(());
        }
        let known = match known.is_empty() {
            true => "none".into(),
            false => known.join(", "),
        };
        Err(Error::invalid(format!(
            "workspace {} has no snapshot {tag}; it has {known}",
            self.name
        )))
    }

    /// Runs `work` on an empty staging folder, and removes whatever has that name afterwards.
    fn staged(&self, action: &str, work: impl FnOnce(BorrowedFd) -> Result<()>) -> Result<()> {
        tree::remove_tree(&self.folder, STAGING).cannot(action)?;
        let result = work(new_folder(&self.folder, STAGING).cannot(action)?.as_fd());
        let removed = tree::remove_tree(&self.folder, STAGING);
        result.and(removed.cannot(format_args!("clean up in workspace {}", self.name)))
    }
}

/// Copies the upper layer and the records beside it.
fn copy_home(home: BorrowedFd, parent: BorrowedFd, index: usize) -> Result<OwnedFd> {
    let action = "copy the workspace's records";
    let copy = new_folder(parent, &index.to_string()).cannot(action)?;
    let mut names = tree::names(home).cannot(action)?;
    names.retain(|name| name != WORK);
    copy_tree(home, names, copy.as_fd()).map(|()| copy)
}

fn new_folder(parent: impl AsFd, name: &str) -> io::Result<OwnedFd> {
    mkdirat(&parent, name, Mode::RWXU)?;
    tree::open_folder(parent, name)
}

/// The tags of a workspace's snapshots, oldest first.
pub(super) fn tags(workspace: BorrowedFd) -> io::Result<Vec<String>> {
    let snapshots = match tree::open_folder(workspace, SNAPSHOTS) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        result => result?,
    };
    let mut names = tree::names(&snapshots)?;
    names.sort_by_cached_key(|name| {
        let status = tree::look(&snapshots, name).ok().flatten();
        status.map(|status| (status.st_mtime, status.st_mtime_nsec))
    });
    Ok(names.iter().map(|it| it.display().to_string()).collect())
}
