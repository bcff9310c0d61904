//! The thread whose call is held, seen through `/proc`. Its other threads can change all that is
//! read here, and its id is only sure to be its own until `Held::confirm` fails.

use std::{
    ffi::OsStr,
    fs::File,
    io::IoSliceMut,
    os::{
        fd::{AsFd, OwnedFd},
        unix::{ffi::OsStrExt, fs::FileExt},
    },
    path::{Path, PathBuf},
};

use launch::kernel_file;
use nix::{
    Result,
    errno::Errno,
    fcntl::{OFlag, OpenHow, ResolveFlag, open, openat2, readlink},
    sys::{
        stat::Mode,
        uio::{RemoteIoVec, process_vm_readv},
    },
    unistd::Pid,
};

use super::{Held, by_descriptor, deputy::Task};

/// The working folder, as the argument of an `*at` call.
pub(super) const HERE: u64 = libc::AT_FDCWD as u64;

/// A rename or mount anywhere on the host makes a confined lookup of `..` ask for another try.
const LOOKUP_TRIES: usize = 64;

#[derive(Clone, Copy)]
pub(super) struct Caller<'a>(pub(super) &'a Held);

/// A thread's file `status`. Its ids are those of the reader's user namespace.
pub(super) struct Status(Vec<u8>);

impl Status {
    /// `name` ends in a colon. The kernel escapes the line ends in a thread's name.
    pub(super) fn field(&self, name: &str) -> Option<&str> {
        let mut lines = self.0.split(|&byte| byte == b'\n');
        let value = lines.find_map(|line| line.strip_prefix(name.as_bytes()))?;
        Some(str::from_utf8(value).ok()?.trim())
    }

    pub(super) fn last(&self, name: &str) -> Option<u32> {
        self.field(name)?.rsplit('\t').next()?.parse().ok()
    }

    /// The uid and gid that it reaches and makes files with.
    pub(super) fn file_ids(&self) -> Option<(u32, u32)> {
        self.last("Uid:").zip(self.last("Gid:"))
    }
}

impl Caller<'_> {
    pub(super) fn id(self) -> u32 {
        self.0.call.pid
    }

    /// One of its files in `/proc`.
    pub(super) fn facts(self, name: &str) -> Result<Vec<u8>> {
        kernel_file::read(format!("/proc/{}/{name}", self.id())).map_err(|_| Errno::EPERM)
    }

    pub(super) fn status(self) -> Result<Status> {
        self.facts("status").map(Status)
    }

    /// The id of its process, as seen inside.
    pub(super) fn inner_pid(self) -> Option<u32> {
        self.status().ok()?.last("NStgid:")
    }

    /// Whether it is known to reach and make files with this uid and gid.
    pub(super) fn acts_as(self, ids: (u32, u32)) -> bool {
        self.status().is_ok_and(|it| it.file_ids() == Some(ids))
    }

    /// Reads until `buffer` is full or the mapping ends.
    pub(super) fn read(self, address: u64, buffer: &mut [u8]) -> Result<&[u8]> {
        // Unlike the file in /proc, this also reaches a process that has made itself undumpable.
        let (base, len) = (address as usize, buffer.len());
        let (pid, there) = (Pid::from_raw(self.id() as i32), [RemoteIoVec { base, len }]);
        let length = match process_vm_readv(pid, &mut [IoSliceMut::new(buffer)], &there) {
            Err(Errno::EPERM | Errno::ENOSYS) => {
                // A container's own filter may refuse the call.
                let memory = File::open(format!("/proc/{pid}/mem")).map_err(|_| Errno::EPERM)?;
                memory.read_at(buffer, address).map_err(|_| Errno::EFAULT)?
            }
            result => result?,
        };
        Ok(&buffer[..length])
    }

    pub(super) fn path(self, address: u64) -> Result<PathBuf> {
        let mut buffer = [0; libc::PATH_MAX as usize];
        let bytes = self.read(address, &mut buffer)?;
        let length = bytes.iter().position(|&byte| byte == 0);
        Ok(OsStr::from_bytes(&bytes[..length.ok_or(Errno::ENAMETOOLONG)?]).into())
    }

    pub(super) fn entry(self, name: &str) -> Result<OwnedFd> {
        let path = format!("/proc/{}/{name}", self.id());
        open(&*path, OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty())
    }

    pub(super) fn descriptor(self, fd: u64) -> Result<OwnedFd> {
        let name = format!("fd/{}", fd as i32);
        let (flags, bounds) = (OFlag::empty(), ResolveFlag::empty());
        let found = match self.entry(&name) {
            Err(Errno::EACCES) => self.look_up(&self.entry("")?, name.as_ref(), flags, bounds),
            result => result,
        };
        match found {
            Err(Errno::ENOENT) => Err(Errno::EBADF),
            result => result,
        }
    }

    /// Where an `*at` call starts to look for `path`.
    pub(super) fn start_of(self, folder: u64, path: &Path) -> Result<OwnedFd> {
        match folder as i32 {
            _ if path.is_absolute() => self.entry("root"),
            libc::AT_FDCWD => self.entry("cwd"),
            _ => self.descriptor(folder),
        }
    }

    /// Only names what it finds. In an image, the deputy goes where only another user may.
    pub(super) fn look_up(
        self,
        start: &OwnedFd,
        path: &Path,
        flags: OFlag,
        bounds: ResolveFlag,
    ) -> Result<OwnedFd> {
        let how = OpenHow::new().flags(OFlag::O_PATH | OFlag::O_CLOEXEC | flags);
        let mut tries = (0..LOOKUP_TRIES).map(|_| openat2(start, path, how.resolve(bounds)));
        let settled = tries.find(|result| !matches!(result, Err(Errno::EAGAIN)));
        match (settled.unwrap_or(Err(Errno::EAGAIN)), &self.0.deputy) {
            (Err(Errno::EACCES), Some(deputy)) => {
                let task = Task::Find(
                    path.as_os_str().as_bytes().into(),
                    flags.bits(),
                    bounds.bits(),
                );
                (deputy.ask(self.0, task, Some(start.as_fd()))?).ok_or(Errno::EACCES)
            }
            (result, _) => result,
        }
    }

    /// Finds a path below `root` that has no link in it, but with `O_NOFOLLOW` for its last name.
    pub(super) fn open_plain(self, root: &OwnedFd, path: &Path, flags: OFlag) -> Result<OwnedFd> {
        let bounds = ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_SYMLINKS;
        self.look_up(root, path, flags, bounds)
    }

    /// Finds an entry that `flags` let through, as the caller would, never leaving its root.
    pub(super) fn find(self, start: u64, path: &Path, flags: OFlag) -> Result<OwnedFd> {
        let look_up = |start: &OwnedFd, path: &Path, bounds| {
            self.look_up(
                start,
                path,
                flags,
                bounds | ResolveFlag::RESOLVE_NO_MAGICLINKS,
            )
        };
        let start = self.start_of(start, path)?;
        if path.is_absolute() {
            return look_up(&start, path, ResolveFlag::RESOLVE_IN_ROOT);
        }
        match look_up(&start, path, ResolveFlag::RESOLVE_BENEATH) {
            // It leads upwards, or through an absolute link.
            Err(Errno::EXDEV) => {
                let whole = Path::new(&readlink(&by_descriptor(start.as_fd()))?).join(path);
                look_up(&self.entry("root")?, &whole, ResolveFlag::RESOLVE_IN_ROOT)
            }
            result => result,
        }
    }
}
