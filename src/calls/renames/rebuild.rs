//! Replaces a folder of an overlay by an equal one that lies wholly in the upper layer.
//!
//! It works from the leaves up, and copies a folder's files where they are before it moves them
//! to a twin. So at most one folder is split, for a short time, and no file is ever removed.

use std::{
    collections::HashMap,
    ffi::{OsStr, OsString},
    os::fd::OwnedFd,
    path::{Path, PathBuf},
};

use isolate::sys;
use nix::{
    Result,
    errno::Errno,
    fcntl::{AT_FDCWD, AtFlags, renameat},
    sys::{
        stat::{FileStat, Mode, fstat, mkdirat},
        statfs::fstatfs,
    },
    unistd::{UnlinkatFlags, linkat, unlinkat},
};

use super::entry::{Inode, Operand};
use crate::files::workspace::twins;

/// Each level holds a descriptor and a stack frame.
const MAX_DEPTH: usize = 128;

/// Tells files apart. Btrfs repeats inode numbers in its subvolumes, hence the time.
type FileKey = (u64, u64, i64, i64);

fn id_of(it: &FileStat) -> FileKey {
    (it.st_dev, it.st_ino, it.st_mtime, it.st_mtime_nsec)
}

/// `is_wanted` fails when the work should stop. After any failure the tree holds what it held.
pub(super) fn make_movable(
    place: &Operand,
    user: Option<(u32, u32)>,
    is_wanted: &dyn Fn() -> Result<()>,
) -> Result<()> {
    let top = place.open()?;
    if !is_stuck(&place.folder, &place.name, &top)? {
        return Ok(());
    }
    let mut rebuild = Rebuild {
        top: &top,
        user,
        is_wanted,
        copies: HashMap::new(),
    };
    // A copy in the upper layer can't be taken back, so foreseeable failures come first.
    let bytes = rebuild.survey(&top, 0)?;
    let space = fstatfs(&top.fd)?;
    if space.blocks() > 0 && bytes / space.block_size() as u64 > space.blocks() {
        return Err(Errno::ENOSPC);
    }
    rebuild.folder(&place.folder, &place.name, &top, Path::new(""))
}

/// Whether the overlay refuses to move `folder`. It says so before it looks at the target, so a
/// move onto a folder that is not empty asks the question and changes nothing.
fn is_stuck(parent: &OwnedFd, name: &OsStr, folder: &Inode) -> Result<bool> {
    if !folder.may_be_merged()? {
        return Ok(false);
    }
    let twin = Twin::beside(parent, name)?;
    mkdirat(&twin.entry.fd, twins::FILLER, Mode::S_IRWXU)?;
    let refusal = renameat(parent, name, parent, &*twin.name);
    unlinkat(&twin.entry.fd, twins::FILLER, UnlinkatFlags::RemoveDir)?;
    Ok(refusal == Err(Errno::EXDEV))
}

fn spare_name(like: &OsStr) -> Result<OsString> {
    Ok(twins::name(like, u32::from_ne_bytes(sys::random()?)))
}

/// A new folder. Dropping it removes it, if it is empty and still has its name.
struct Twin<'a> {
    parent: &'a OwnedFd,
    name: OsString,
    entry: Inode,
}

impl<'a> Twin<'a> {
    fn beside(parent: &'a OwnedFd, like: &OsStr) -> Result<Self> {
        let name = spare_name(like)?;
        mkdirat(parent, &*name, Mode::S_IRWXU)?;
        let entry = Inode::open(parent, &name)
            .inspect_err(|_| _ = unlinkat(parent, &*name, UnlinkatFlags::RemoveDir))?;
        Ok(Self {
            parent,
            name,
            entry,
        })
    }
}

impl Drop for Twin<'_> {
    fn drop(&mut self) {
        let _ = unlinkat(self.parent, &*self.name, UnlinkatFlags::RemoveDir);
    }
}

struct Rebuild<'a> {
    top: &'a Inode,
    /// The only owner whose files can be copied up, if there is such a limit.
    user: Option<(u32, u32)>,
    is_wanted: &'a dyn Fn() -> Result<()>,
    /// For each lower file with several names, its copy and that copy's path below `top`.
    copies: HashMap<FileKey, (FileKey, PathBuf)>,
}

impl Rebuild<'_> {
    /// The bytes that the tree takes at least. Fails on a mount, and on what can't be copied up.
    fn survey(&self, entry: &Inode, depth: usize) -> Result<u64> {
        (self.is_wanted)()?;
        let status = &entry.status;
        if self
            .user
            .is_some_and(|user| user != (status.st_uid, status.st_gid))
        {
            return Err(Errno::EPERM);
        }
        if !entry.is_folder() {
            let bytes = status.st_size.min(status.st_blocks.saturating_mul(512));
            return Ok((bytes / (status.st_nlink as i64).max(1)) as u64);
        }
        if depth > MAX_DEPTH {
            return Err(Errno::ELOOP);
        }
        entry.names()?.iter().try_fold(0u64, |sum, name| {
            Ok(sum.saturating_add(self.survey(&Inode::open(&entry.fd, name)?, depth + 1)?))
        })
    }

    fn folder(&mut self, parent: &OwnedFd, name: &OsStr, old: &Inode, path: &Path) -> Result<()> {
        if path.iter().count() > MAX_DEPTH {
            return Err(Errno::ELOOP);
        }
        let mut is_replaced = false;
        let result = old.unlocked(|| {
            self.contents(old, path)?;
            replace(parent, name, old).inspect(|()| is_replaced = true)
        });
        if is_replaced {
            // The old folder has gone, and whether it got its mode back does not matter.
            return Ok(());
        }
        let _ = old.set_times(&old.status);
        result
    }

    /// Makes every entry of `folder` movable, in its place.
    fn contents(&mut self, folder: &Inode, path: &Path) -> Result<()> {
        for name in folder.names()? {
            (self.is_wanted)()?;
            let (entry, path) = (Inode::open(&folder.fd, &name)?, path.join(&name));
            if !entry.is_folder() {
                self.file(folder, &name, &entry, path)?;
            } else if is_stuck(&folder.fd, &name, &entry)? {
                self.folder(&folder.fd, &name, &entry, &path)?;
            }
        }
        Ok(())
    }

    /// The overlay would make a separate copy for each name of a file.
    fn file(&mut self, folder: &Inode, name: &OsStr, file: &Inode, path: PathBuf) -> Result<()> {
        let id = id_of(&file.status);
        if let Some((copy_id, copy_path)) = self.copies.get(&id)
            && let Ok(copy) = Inode::open(&self.top.fd, copy_path)
            && id_of(&copy.status) == *copy_id
        {
            let spare = spare_name(name)?;
            let follow = AtFlags::AT_SYMLINK_FOLLOW;
            linkat(AT_FDCWD, &copy.handle(), &folder.fd, &*spare, follow)?;
            return renameat(&folder.fd, &*spare, &folder.fd, name)
                .inspect_err(|_| _ = unlinkat(&folder.fd, &*spare, UnlinkatFlags::NoRemoveDir));
        }
        file.copy_up()?;
        if file.status.st_nlink > 1 {
            let copy_id = id_of(&fstat(&file.fd)?);
            if copy_id != id {
                self.copies.insert(id, (copy_id, path));
            }
        }
        Ok(())
    }
}

/// Moves all of `old` to a twin, and that onto `old`, which the overlay allows once it is empty.
fn replace(parent: &OwnedFd, name: &OsStr, old: &Inode) -> Result<()> {
    let twin = Twin::beside(parent, name)?;
    let new = &twin.entry;
    new.set_owner(&old.status)?;
    old.copy_attributes(new)?;
    let moved = (old.names()?.iter())
        .try_for_each(|name| old.hand_over(name, new))
        .and_then(|()| new.set_mode(old.status.st_mode))
        .and_then(|()| new.set_times(&old.status))
        .and_then(|()| renameat(parent, &*twin.name, parent, name));
    if let Err(errno) = moved {
        let _ = new.set_mode(libc::S_IRWXU);
        for name in new.names()? {
            // What can't go back stays in the twin.
            let _ = new.hand_over(&name, old);
        }
        return Err(errno);
    }
    Ok(())
}
