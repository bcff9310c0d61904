//! The journal of an apply, and recovery by it. It lies in the user's state folder: a layer may
//! vanish with its sandbox, and a file in the project could be planted there.
//!
//! Recovery goes by what it finds on the host, writes no data, and may itself be interrupted.

use std::{
    ffi::{OsStr, OsString},
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::{Path, PathBuf},
};

use launch::{Cannot, Error, Result, cause};
use rustix::{
    fs::{self, FlockOperation, Mode, RenameFlags},
    io::Errno,
};
use serde::{Deserialize, Serialize};

use super::{backup::Backup, report::PathNote, stamp};
use crate::{
    files::workspace::{
        store::{make_private, store},
        stored::{self, StoredPath},
    },
    tree,
};

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Journal {
    /// Sets this apply's spare names apart from all others.
    pub(super) token: String,
    /// Until this is set, nothing of the host's has been moved.
    pub(super) staged: bool,
    pub(super) swaps: Vec<Swap>,
    pub(super) modes: Vec<ModeChange>,
}

/// A file or a whole tree that is added, replaced or removed by one rename.
#[derive(Serialize, Deserialize)]
pub(super) struct Swap {
    pub(super) path: StoredPath,
    /// The stamps of the two trees.
    pub(super) old: u64,
    pub(super) new: u64,
    pub(super) new_inode: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct ModeChange {
    pub(super) path: StoredPath,
    pub(super) old: u32,
    pub(super) new: u32,
}

impl Journal {
    /// The name, beside a swap's target, of the new entry before the swap and the old one after.
    pub(super) fn spare(&self, index: usize) -> OsString {
        format!(".hutch-{}-{index}", self.token).into()
    }
}

/// A host folder, locked against other applies, and the place of its journal.
pub(super) struct HostFolder {
    source: PathBuf,
    lower: OwnedFd,
    journals: OwnedFd,
    /// The journal's name while recovery would undo the apply, and once it would finish it.
    open: String,
    sealed: String,
}

fn place(source: &Path) -> Result<(PathBuf, [String; 2])> {
    let key = stamp::hash(source.as_os_str().as_encoded_bytes().iter().copied());
    let names = ["open", "sealed"].map(|state| format!("{key:016x}.{state}"));
    Ok((store()?.with_file_name("journals"), names))
}

pub(super) fn exists(source: &Path) -> Result<bool> {
    let (folder, names) = place(source)?;
    Ok(names.iter().any(|name| folder.join(name).exists()))
}

impl HostFolder {
    pub(super) fn lock(source: &Path, lower: &OwnedFd) -> Result<Self> {
        let (folder, [open, sealed]) = place(source)?;
        let action = format!("keep a journal in {}", folder.display());
        let journals = make_private(&folder).cannot(action)?;
        let action = format!("lock {}", source.display());
        let lower = tree::open_folder(lower, ".").cannot(&action)?;
        fs::flock(&lower, FlockOperation::LockExclusive).cannot(&action)?;
        Ok(Self {
            source: source.into(),
            lower,
            journals,
            open,
            sealed,
        })
    }

    pub(super) fn write(&self, journal: &Journal) -> io::Result<()> {
        stored::write(self.journals.as_fd(), &self.open, journal, true)
    }

    /// From here on, the apply is finished rather than undone.
    pub(super) fn seal(&self) -> io::Result<()> {
        fs::renameat(&self.journals, &self.open, &self.journals, &self.sealed)?;
        Ok(fs::fsync(&self.journals)?)
    }

    /// Leaves no journal and no spare name behind. Returns what it had to set aside.
    pub(super) fn recover(&self) -> Result<Vec<PathNote>> {
        let mut kept = Vec::new();
        for name in [&self.open, &self.sealed] {
            if let Err(error) = self.replay(name, &mut kept) {
                let (source, why) = (self.source.display(), cause(error));
                return Err(Error::setup(format!(
                    "cannot clear up after an apply to {source}: {why}; the next apply will try again"
                )));
            }
        }
        Ok(kept)
    }

    fn replay(&self, name: &str, kept: &mut Vec<PathNote>) -> io::Result<()> {
        let Some(journal) = stored::read::<Journal>(self.journals.as_fd(), name)? else {
            return Ok(());
        };
        let undoes = name == self.open;
        for change in journal.modes.iter().filter(|_| undoes && journal.staged) {
            if let Some(folder) = self.parent(&change.path.0.join("_"))?
                && fs::fstat(&folder)?.st_mode & 0o7777 == change.new
            {
                fs::fchmod(folder, Mode::from_raw_mode(change.old))?;
            }
        }
        for (index, swap) in journal.swaps.iter().enumerate() {
            let (path, spare) = (&swap.path.0, journal.spare(index));
            let (Some(parent), Some(target)) = (self.parent(path)?, path.file_name()) else {
                continue;
            };
            let parent = parent.as_fd();
            let is_cleared = match (journal.staged, undoes) {
                (false, _) => tree::remove_tree(parent, &spare).map(|()| true)?,
                (true, true) => undo(parent, target, &spare, swap)?,
                (true, false) => finish(parent, &spare, swap)?,
            };
            if !is_cleared {
                let ending = format!(".hutch-kept-{}-{index}", journal.token);
                let aside = tree::name_after(target, 180, &ending);
                rename(parent, &spare, &aside, RenameFlags::NOREPLACE)?;
                let why = "the host's own version, as the path was edited during an apply";
                let aside = path.with_file_name(aside);
                kept.push(PathNote::new(&self.source, &aside, why));
            }
            if undoes && journal.staged {
                fs::fsync(parent)?;
            }
        }
        let backup = Backup::of(&self.source, &journal.token).map_err(io::Error::other)?;
        match undoes {
            true => backup.remove()?,
            false => kept.extend(backup.note()),
        }
        tree::remove_tree(&self.journals, name)
    }

    /// The folder that holds `path`, unless its owner has since taken it away.
    fn parent(&self, path: &Path) -> io::Result<Option<OwnedFd>> {
        let is_gone = |errno| matches!(errno, Errno::NOENT | Errno::NOTDIR | Errno::LOOP);
        match tree::open_parent(self.lower.as_fd(), path) {
            Err(error) if Errno::from_io_error(&error).is_some_and(is_gone) => Ok(None),
            result => Ok(Some(result?.0)),
        }
    }
}

/// Takes a swap back, if it was made. False means that the spare name still holds the host's entry.
fn undo(parent: BorrowedFd, target: &OsStr, spare: &OsStr, swap: &Swap) -> io::Result<bool> {
    let at_spare = tree::look(parent, spare)?.map(|status| status.st_ino);
    if at_spare.is_none() || at_spare != swap.new_inode {
        let at_target = stamp::of_tree(parent, target)?;
        let is_ours = at_target == swap.new && at_target != stamp::ABSENT;
        match (at_spare.is_some(), is_ours) {
            (true, true) => rename(parent, spare, target, RenameFlags::EXCHANGE)?,
            (false, true) if swap.old == stamp::ABSENT => {
                rename(parent, target, spare, RenameFlags::NOREPLACE)?
            }
            (true, false) if at_target == stamp::ABSENT => {
                rename(parent, spare, target, RenameFlags::NOREPLACE)?
            }
            (is_displaced, _) => return Ok(!is_displaced),
        }
    }
    tree::remove_tree(parent, spare).map(|()| true)
}

/// Removes what a swap displaced, unless a program that had it open has written to it since.
fn finish(parent: BorrowedFd, spare: &OsStr, swap: &Swap) -> io::Result<bool> {
    let mut doomed = spare.to_owned();
    doomed.push("-old");
    match tree::look(parent, spare)? {
        None => {}
        Some(_) if stamp::of_tree(parent, spare)? != swap.old => return Ok(false),
        // Under its old name, a half removed tree would pass for an edited one.
        Some(status) if tree::is_folder(&status) => {
            rename(parent, spare, &doomed, RenameFlags::NOREPLACE)?
        }
        Some(_) => doomed = spare.into(),
    }
    tree::remove_tree(parent, doomed).map(|()| true)
}

pub(super) fn rename(at: BorrowedFd, from: &OsStr, to: &OsStr, how: RenameFlags) -> io::Result<()> {
    match rustix::io::retry_on_intr(|| fs::renameat_with(at, from, at, to, how)) {
        Err(Errno::INVAL) => Err(io::Error::other(
            "this file system cannot exchange two files; use \"diff --patch\" and \"git apply\"",
        )),
        result => Ok(result?),
    }
}
