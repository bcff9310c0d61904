//! Makes and removes folders and links in a running sandbox, as its user, following no link.

use std::{
    ffi::{CString, OsStr},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::{Path, PathBuf},
};

use isolate::sys::errand::Errand;
use nix::{
    Result,
    errno::Errno,
    fcntl::{OFlag, OpenHow, RenameFlags, ResolveFlag, readlinkat, renameat2},
    unistd::{Gid, Uid, UnlinkatFlags, setfsgid, setfsuid},
};

/// A view of the sandbox's tree. Paths are absolute, as the sandbox spells them.
pub(crate) struct Names {
    pub(crate) root: OwnedFd,
    /// Where `root` is. Nothing outside it can be reached.
    pub(super) top: &'static Path,
    pub(crate) owner: (Uid, Gid),
    /// In an image, whose root passes the folders of its other users.
    pub(super) user_namespace: Option<OwnedFd>,
}

pub(super) fn c_string(text: &OsStr) -> Result<CString> {
    CString::new(text.as_encoded_bytes()).or(Err(Errno::EINVAL))
}

impl Names {
    /// The sandbox's file systems only take files of its user. This affects one thread.
    pub(crate) fn as_owner<T>(&self, action: impl FnOnce() -> Result<T>) -> Result<T> {
        let (uid, gid) = (setfsuid(self.owner.0), setfsgid(self.owner.1));
        let result = action();
        setfsuid(uid);
        setfsgid(gid);
        result
    }

    fn run(&self, errand: Errand, folder: BorrowedFd, name: &OsStr) -> Result<Option<OwnedFd>> {
        let name = &c_string(name)?;
        let done = match errand {
            Errand::Open(_) => errand.run(folder, name),
            _ => self.as_owner(|| errand.run(folder, name)),
        };
        match (done, &self.user_namespace) {
            (Err(Errno::EACCES | Errno::EPERM), Some(user)) => {
                errand.run_as_root(user.as_fd(), folder, name)
            }
            (done, _) => done,
        }
    }

    pub(crate) fn open(&self, path: &Path) -> Result<OwnedFd> {
        self.open_with(path, OFlag::empty())
    }

    /// The last name may be a link, which then stands for itself.
    pub(crate) fn open_entry(&self, path: &Path) -> Result<OwnedFd> {
        self.open_with(path, OFlag::O_NOFOLLOW)
    }

    fn open_with(&self, path: &Path, flags: OFlag) -> Result<OwnedFd> {
        let below = Path::new("/").join(path.strip_prefix(self.top).or(Err(Errno::EXDEV))?);
        let how = OpenHow::new().flags(OFlag::O_PATH | OFlag::O_CLOEXEC | flags);
        let resolve = ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_SYMLINKS;
        let open = Errand::Open(how.resolve(resolve));
        (self.run(open, self.root.as_fd(), below.as_os_str())?).ok_or(Errno::EPROTO)
    }

    fn entry<'a>(&self, path: &'a Path) -> Result<(OwnedFd, &'a OsStr)> {
        let (folder, name) = path.parent().zip(path.file_name()).ok_or(Errno::EINVAL)?;
        Ok((self.open(folder)?, name))
    }

    fn create(&self, path: &Path, errand: Errand) -> Result<()> {
        let (folder, name) = match (self.entry(path), path.parent()) {
            (Err(Errno::ENOENT), Some(parent)) => {
                self.make(parent, true).and_then(|()| self.entry(path))
            }
            (entry, _) => entry,
        }?;
        self.run(errand, folder.as_fd(), name).map(drop)
    }

    /// Makes a folder or an empty file, unless something is there.
    pub(crate) fn make(&self, path: &Path, is_folder: bool) -> Result<()> {
        match self.create(
            path,
            if is_folder {
                Errand::MakeFolder
            } else {
                Errand::MakeFile
            },
        ) {
            Err(Errno::EEXIST) => Ok(()),
            made => made,
        }
    }

    pub(crate) fn link(&self, path: &Path, target: &Path) -> Result<()> {
        self.create(path, Errand::Link(&c_string(target.as_os_str())?))
    }

    pub(crate) fn target_of(&self, path: &Path) -> Result<PathBuf> {
        readlinkat(self.open_entry(path)?, "").map(PathBuf::from)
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
        let unlink = |flags| self.run(Errand::Remove(flags), folder.as_fd(), name);
        match unlink(UnlinkatFlags::NoRemoveDir) {
            Err(Errno::EISDIR) => unlink(UnlinkatFlags::RemoveDir),
            result => result,
        }
        .map(drop)
    }
}
