//! Keeps the host's files that a partial apply replaces or deletes. A change that stayed behind may
//! hold their only other copy, and goes with its workspace.

use std::{
    ffi::OsString,
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::{Path, PathBuf},
    time::Duration,
};

use launch::{Cannot, Result};
use rustix::{
    fs::{self, AtFlags, CWD, Mode},
    io::Errno,
};

use super::report::PathNote;
use crate::{
    files::workspace::{
        Change, Kind, Layer, copy, crash,
        first_changes::Time,
        store::{age, make_private, store},
    },
    tree,
};

const DAYS: u64 = 30;

/// The folder for one apply's displaced files. It need not exist.
pub(super) struct Backup {
    all: PathBuf,
    name: OsString,
}

fn all() -> Result<PathBuf> {
    Ok(store()?.with_file_name("backups"))
}

impl Backup {
    /// `token` is that of the apply's journal, by which recovery finds the backup.
    pub(super) fn of(source: &Path, token: &str) -> Result<Self> {
        let folder = source.file_name().unwrap_or_default();
        let name = tree::name_after(folder, 180, &format!("-{token}"));
        Ok(Self { all: all()?, name })
    }

    /// Saves what `changes` would take from the host, under the paths that it has there.
    pub(super) fn fill(&self, layer: &Layer, changes: &[&Change]) -> Result<()> {
        let mut files = changes.iter().filter_map(|change| {
            let kind = change.before.as_ref()?.kind;
            matches!(kind, Kind::File | Kind::Link).then_some((&change.path, kind))
        });
        if files.clone().next().is_none() {
            return Ok(());
        }
        let place = self.all.join(&self.name);
        let action = format!("keep a backup in {}", place.display());
        let top = make_private(&place).cannot(&action)?;
        files.try_for_each(|(path, kind)| {
            save(layer.lower.as_fd(), top.as_fd(), path, kind).cannot(format_args!(
                "keep a backup of {} in {}",
                tree::abridged(path),
                self.all.display()
            ))
        })?;
        crash::flush(top.as_fd(), Time::default()).cannot(action)
    }

    pub(super) fn remove(&self) -> io::Result<()> {
        tree::remove_tree(CWD, self.all.join(&self.name))
    }

    /// Tells where the files are, if there are any.
    pub(super) fn note(&self) -> Option<PathNote> {
        let why = format!("the files that a partial apply replaced or deleted, for {DAYS} days");
        let exists = self.all.join(&self.name).exists();
        exists.then(|| PathNote::new(&self.all, self.name.as_ref(), &why))
    }
}

fn save(host: BorrowedFd, top: BorrowedFd, path: &Path, kind: Kind) -> io::Result<()> {
    let (from, name) = tree::open_parent(host, path)?;
    let to = make_folders(top, path.parent().unwrap_or(path))?;
    // The host is about to drop its name for the file, so a second name takes no time and no room.
    if fs::linkat(&from, name, &to, name, AtFlags::empty()).is_ok() {
        return Ok(());
    }
    if kind == Kind::Link {
        let target = fs::readlinkat(from, name, Vec::new())?;
        return Ok(fs::symlinkat(target, to, name)?);
    }
    let original = tree::open_file(from, name)?;
    let status = fs::fstat(&original)?;
    let mode = Mode::from_raw_mode(status.st_mode) & Mode::RWXU;
    let saved = tree::create_file(to, name, mode)?;
    copy::copy_contents(&original, &saved)?;
    Ok(fs::futimens(saved, &copy::times(&status))?)
}

fn make_folders(top: BorrowedFd, path: &Path) -> io::Result<OwnedFd> {
    path.iter().try_fold(top.try_clone_to_owned()?, |at, name| {
        match fs::mkdirat(&at, name, Mode::RWXU) {
            Ok(()) | Err(Errno::EXIST) => tree::open_folder(at, name),
            Err(error) => Err(error.into()),
        }
    })
}

/// Removes the backups whose time is up. One that can't be removed is left for the next call.
pub(super) fn expire() {
    let entries = all().ok().and_then(|all| std::fs::read_dir(all).ok());
    for entry in entries.into_iter().flatten().flatten() {
        if age(&entry) > Some(Duration::from_hours(DAYS * 24)) {
            let _ = tree::remove_tree(CWD, entry.path());
        }
    }
}
