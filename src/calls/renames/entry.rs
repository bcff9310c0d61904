//! Entries of an overlay that the workload can change at any time. Each is opened without following
//! a link or entering a mount, and then changed through its descriptor.

use std::{
    ffi::{OsStr, OsString},
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
};

use nix::{
    Result,
    errno::Errno,
    fcntl::{AT_FDCWD, OFlag, readlink},
    sys::{
        stat::{FchmodatFlags, FileStat, Mode, UtimensatFlags, fchmodat, fstat, utimensat},
        time::TimeSpec,
    },
    unistd::fchownat,
};
use rustix::fs::{Access, AtFlags, CWD, OFlags, RenameFlags};

use crate::{
    calls::{by_descriptor, caller::Caller},
    tree::{self, Mounts},
};

/// A name in a folder.
pub(in crate::calls) struct Operand {
    pub(super) folder: OwnedFd,
    pub(super) name: OsString,
}

impl Operand {
    /// What a descriptor and the address of a path name, as arguments of the caller's.
    pub(super) fn named(caller: Caller, (start, address): (u64, u64)) -> Result<Self> {
        let path = caller.path(address)?;
        let mut parts = path.as_os_str().as_bytes().rsplit(|&byte| byte == b'/');
        // `Path` would take `a/.` for `a`.
        let name = parts.find(|part| !part.is_empty());
        let name = name.filter(|name| !matches!(*name, b"." | b".."));
        let (name, parent) = name.zip(path.parent()).ok_or(Errno::EBUSY)?;
        Ok(Self {
            folder: caller.find(start, &Path::new(".").join(parent), OFlag::O_DIRECTORY)?,
            name: OsStr::from_bytes(name).into(),
        })
    }

    pub(super) fn open(&self) -> Result<Inode> {
        Inode::open(&self.folder, &self.name)
    }
}

pub(super) struct Inode {
    pub(super) fd: OwnedFd,
    /// As it was when it was opened.
    pub(super) status: FileStat,
}

impl Inode {
    pub(super) fn open(folder: &OwnedFd, path: impl AsRef<Path>) -> Result<Self> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW;
        let fd = tree::open(folder, path, flags, Mounts::Refuse).map_err(errno)?;
        Ok(Self {
            status: fstat(&fd)?,
            fd,
        })
    }

    pub(super) fn is_folder(&self) -> bool {
        self.status.st_mode & libc::S_IFMT == libc::S_IFDIR
    }

    /// Its path inside the sandbox.
    pub(super) fn path(&self) -> Result<PathBuf> {
        readlink(&self.handle()).map(PathBuf::from)
    }

    pub(super) fn handle(&self) -> PathBuf {
        by_descriptor(self.fd.as_fd())
    }

    pub(super) fn names(&self) -> Result<Vec<OsString>> {
        tree::names(&self.fd).map_err(errno)
    }

    /// Makes the overlay copy it to the upper layer, by a change that changes nothing.
    pub(super) fn copy_up(&self) -> Result<()> {
        self.touch(TimeSpec::UTIME_OMIT, &fstat(&self.fd)?)
    }

    /// Whether it may be a folder with a part in the lower layer. Once copied up, the overlay gives
    /// those one link. Btrfs does so for every folder.
    pub(super) fn may_be_merged(&self) -> Result<bool> {
        if !self.is_folder() {
            return Ok(false);
        }
        if self.status.st_nlink != 1 {
            self.copy_up()?;
        }
        Ok(fstat(&self.fd)?.st_nlink == 1)
    }

    /// Runs `change` while the owner may write this folder. Any other entry is left as it is.
    pub(super) fn unlocked<T>(&self, change: impl FnOnce() -> Result<T>) -> Result<T> {
        let mode = self.status.st_mode;
        if !self.is_folder() || mode & libc::S_IWUSR != 0 {
            return change();
        }
        self.set_mode(mode | libc::S_IWUSR)?;
        let result = change();
        self.set_mode(mode).and(result)
    }

    pub(super) fn set_mode(&self, mode: u32) -> Result<()> {
        let mode = Mode::from_bits_truncate(mode);
        fchmodat(AT_FDCWD, &self.handle(), mode, FchmodatFlags::FollowSymlink)
    }

    pub(super) fn set_owner(&self, like: &FileStat) -> Result<()> {
        let (uid, gid) = (Some(like.st_uid.into()), Some(like.st_gid.into()));
        fchownat(&self.fd, "", uid, gid, nix::fcntl::AtFlags::AT_EMPTY_PATH)
    }

    pub(super) fn set_times(&self, like: &FileStat) -> Result<()> {
        self.touch(TimeSpec::new(like.st_atime, like.st_atime_nsec), like)
    }

    fn touch(&self, accessed: TimeSpec, like: &FileStat) -> Result<()> {
        let modified = TimeSpec::new(like.st_mtime, like.st_mtime_nsec);
        let follow = UtimensatFlags::FollowSymlink;
        utimensat(AT_FDCWD, &self.handle(), &accessed, &modified, follow)
    }

    /// Both are folders.
    pub(super) fn copy_attributes(&self, to: &Self) -> Result<()> {
        let [from, to] = [self, to].map(|it| tree::open_folder(&it.fd, ".").map_err(errno));
        tree::copy_attributes(from?.as_fd(), to?.as_fd(), tree::is_owners_attribute).map_err(errno)
    }

    /// Moves the entry `name` of this folder to the folder `to`, and replaces nothing.
    pub(super) fn hand_over(&self, name: &OsStr, to: &Self) -> Result<()> {
        // Moving a folder rewrites its "..", which takes the right to write it.
        Self::open(&self.fd, name)?.unlocked(|| {
            rustix::fs::renameat_with(&self.fd, name, &to.fd, name, RenameFlags::NOREPLACE)
                .map_err(errno)
        })
    }
}

pub(super) fn check_writable(folder: &Path) -> Result<()> {
    let rights = Access::WRITE_OK | Access::EXEC_OK;
    rustix::fs::accessat(CWD, folder, rights, AtFlags::EACCESS).map_err(errno)
}

fn errno(error: impl Into<io::Error>) -> Errno {
    Errno::try_from(error.into()).unwrap_or(Errno::EIO)
}
