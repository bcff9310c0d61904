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

use super::by_descriptor;

/// The working folder, as the argument of an `*at` call.
pub(super) const HERE: u64 = libc::AT_FDCWD as u64;

/// A rename or mount anywhere on the host makes a confined lookup of `..` ask for another try.
const LOOKUP_TRIES: usize = 64;

#[derive(Clone, Copy)]
pub(super) struct Caller(pub(super) u32);

/// Opens a path below `root` that has no link in it, but with `O_NOFOLLOW` for its last name.
pub(super) fn open_plain(root: &OwnedFd, path: &Path, flags: OFlag) -> Result<OwnedFd> {
    let how = OpenHow::new()
        .flags(OFlag::O_PATH | OFlag::O_CLOEXEC | flags)
        .resolve(ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_SYMLINKS);
    openat2(root, path, how)
}

impl Caller {
    /// One of its files in `/proc`.
    pub(super) fn facts(self, name: &str) -> Result<Vec<u8>> {
        kernel_file::read(format!("/proc/{}/{name}", self.0)).map_err(|_| Errno::EPERM)
    }

    /// The id of its process, as seen inside.
    pub(super) fn inner_pid(self) -> Option<u32> {
        let status = self.facts("status").ok()?;
        let mut lines = status.split(|&byte| byte == b'\n');
        let ids = lines.find_map(|line| line.strip_prefix(b"NStgid:"))?;
        let innermost = str::from_utf8(ids).ok()?.rsplit('\t').next()?;
        innermost.parse().ok()
    }

    /// Reads until `buffer` is full or the mapping ends.
    pub(super) fn read(self, address: u64, buffer: &mut [u8]) -> Result<&[u8]> {
        // Unlike the file in /proc, this also reaches a process that has made itself undumpable.
        let (base, len) = (address as usize, buffer.len());
        let (pid, there) = (Pid::from_raw(self.0 as i32), [RemoteIoVec { base, len }]);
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
        let path = format!("/proc/{}/{name}", self.0);
        open(&*path, OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty())
    }

    pub(super) fn descriptor(self, fd: u64) -> Result<OwnedFd> {
        match self.entry(&format!("fd/{}", fd as i32)) {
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

    /// Finds an entry that `flags` let through, as the caller would, never leaving its root.
    pub(super) fn find(self, start: u64, path: &Path, flags: OFlag) -> Result<OwnedFd> {
        let look_up = |start: &OwnedFd, path: &Path, bounds| {
            let how = OpenHow::new()
                .flags(OFlag::O_PATH | OFlag::O_CLOEXEC | flags)
                .resolve(bounds | ResolveFlag::RESOLVE_NO_MAGICLINKS);
            let mut tries = (0..LOOKUP_TRIES).map(|_| openat2(start, path, how));
            let settled = tries.find(|result| !matches!(result, Err(Errno::EAGAIN)));
            settled.unwrap_or(Err(Errno::EAGAIN))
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
