//! Makes and removes folders and links in a running sandbox, as its user, following no link.

use std::{
    ffi::OsStr,
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
};

use launch::plan::Identity;
use nix::{
    Result,
    errno::Errno,
    fcntl::{OFlag, OpenHow, RenameFlags, ResolveFlag, openat2, readlinkat, renameat2},
    sys::stat::{Mode, SFlag, mkdirat, mknodat},
    unistd::{Gid, Uid, UnlinkatFlags, setfsgid, setfsuid, symlinkat, unlinkat},
};

/// A view of the sandbox's tree. Paths are absolute, as the sandbox spells them.
pub(crate) struct Names {
    pub(crate) root: OwnedFd,
    pub(crate) owner: (Uid, Gid),
}

impl Names {
    pub(crate) fn new(root: OwnedFd, identity: &Identity) -> Self {
        Self {
            root,
            owner: (identity.host_uid.into(), identity.host_gid.into()),
        }
    }

    /// The sandbox's file systems only take files of its user. This affects one thread.
    pub(crate) fn as_owner<T>(&self, action: impl FnOnce() -> Result<T>) -> Result<T> {
        let (uid, gid) = (setfsuid(self.owner.0), setfsgid(self.owner.1));
        let result = action();
        setfsuid(uid);
        setfsgid(gid);
        result
    }

    pub(crate) fn open(&self, path: &Path) -> Result<OwnedFd> {
        self.open_with(path, OFlag::empty())
    }

    /// The last name may be a link, which then stands for itself.
    pub(crate) fn open_entry(&self, path: &Path) -> Result<OwnedFd> {
        self.open_with(path, OFlag::O_NOFOLLOW)
    }

    fn open_with(&self, path: &Path, flags: OFlag) -> Result<OwnedFd> {
        let how = OpenHow::new().flags(OFlag::O_PATH | OFlag::O_CLOEXEC | flags);
        let resolve = ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_SYMLINKS;
        openat2(&self.root, path, how.resolve(resolve))
    }

    fn entry<'a>(&self, path: &'a Path) -> Result<(OwnedFd, &'a OsStr)> {
        let (folder, name) = path.parent().zip(path.file_name()).ok_or(Errno::EINVAL)?;
        Ok((self.open(folder)?, name))
    }

    fn with_parents<'a>(&self, path: &'a Path) -> Result<(OwnedFd, &'a OsStr)> {
        match (self.entry(path), path.parent()) {
            (Err(Errno::ENOENT), Some(parent)) => {
                self.make(parent, true).and_then(|()| self.entry(path))
            }
            (entry, _) => entry,
        }
    }

    /// Makes a folder or an empty file, unless something is there.
    pub(crate) fn make(&self, path: &Path, is_folder: bool) -> Result<()> {
        let ((folder, name), mode) = (self.with_parents(path)?, Mode::from_bits_truncate(0o755));
        let made = self.as_owner(|| match is_folder {
            true => mkdirat(&folder, name, mode),
            false => mknodat(&folder, name, SFlag::S_IFREG, Mode::empty(), 0),
        });
        match made {
            Err(Errno::EEXIST) => Ok(()),
            made => made,
        }
    }

    pub(crate) fn link(&self, path: &Path, target: &Path) -> Result<()> {
        let (folder, name) = self.with_parents(path)?;
        self.as_owner(|| symlinkat(target, folder.as_fd(), name))
    }

    pub(crate) fn target_of(&self, path: &Path) -> Result<PathBuf> {
        let (folder, name) = self.entry(path)?;
        readlinkat(folder, name).map(PathBuf::from)
    }

    /// Removes `path` if it is still a link to `target`. One that stays gives no access.
    pub(crate) fn remove_link(&self, path: &Path, target: &Path) {
        if self.target_of(path).is_ok_and(|found| found == target) {
            let _ = self.remove(path);
        }
    }

    pub(crate) fn swap(&self, one: &Path, other: &Path) -> Result<()> {
        let (one, other) = (self.entry(one)?, self.entry(other)?);
        let exchange = RenameFlags::RENAME_EXCHANGE;
        self.as_owner(|| renameat2(&one.0, one.1, &other.0, other.1, exchange))
    }

    /// Removes a link, a file or an empty folder.
    pub(crate) fn remove(&self, path: &Path) -> Result<()> {
        let (folder, name) = self.entry(path)?;
        let unlink = |flags| self.as_owner(|| unlinkat(&folder, name, flags));
        match unlink(UnlinkatFlags::NoRemoveDir) {
            Err(Errno::EISDIR) => unlink(UnlinkatFlags::RemoveDir),
            result => result,
        }
    }
}
