//! Follows a caller's path name by name, as the kernel would for that caller, and judges where it
//! has led. The judgement rests on the open file alone, so a wrong turn gains the caller nothing.

use std::{
    ffi::{OsStr, OsString},
    os::{
        fd::{AsFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
};

use isolate::sys::mount;
use nix::{
    Result,
    errno::Errno,
    fcntl::{OFlag, openat, readlinkat},
    sys::{
        stat::{Mode, fstat},
        statfs::{PROC_SUPER_MAGIC, fstatfs},
    },
};

use super::credentials::Credentials;
use crate::calls::caller::Caller;

/// The kernel's limit.
const MAX_LINKS: usize = 40;

/// The sandbox's files as one thread sees them.
pub(super) struct View<'a> {
    caller: Caller<'a>,
    pub(super) user: &'a Credentials,
    pub(super) root: OwnedFd,
    own_mounts: &'a [PathBuf],
}

pub(super) enum Found {
    Entry(OwnedFd),
    /// A folder, and the name that is free in it.
    Room(OwnedFd, OsString),
}

impl Found {
    pub(super) fn entry(self) -> Result<OwnedFd> {
        match self {
            Self::Entry(entry) => Ok(entry),
            Self::Room(..) => Err(Errno::ENOENT),
        }
    }
}

impl<'a> View<'a> {
    pub(super) fn of(
        caller: Caller<'a>,
        user: &'a Credentials,
        own_mounts: &'a [PathBuf],
    ) -> Result<Self> {
        Ok(Self {
            caller,
            user,
            root: caller.entry("root")?,
            own_mounts,
        })
    }

    /// Whether `entry` lies in the root or in scratch space. Nothing moves from one mount to
    /// another, and no other mount can get the id of one that is held open.
    pub(super) fn is_own(&self, entry: &OwnedFd) -> Result<bool> {
        let id_of = |fd: &OwnedFd| mount::id_of(fd.as_fd(), c"");
        let id = id_of(entry)?;
        let is_at = |path: &PathBuf| {
            let top = self.caller.open_plain(&self.root, path, OFlag::empty());
            top.is_ok_and(|top| id_of(&top) == Ok(id))
        };
        Ok(id == id_of(&self.root)? || self.own_mounts.iter().any(is_at))
    }

    /// `folder` is the argument of an `*at` call. `follows` is about a link in the last place.
    pub(super) fn find(&self, folder: u64, path: &Path, follows: bool) -> Result<Found> {
        let start = self.caller.start_of(folder, path)?;
        (self.user).acting(|| self.walk(start, path.as_os_str(), follows))
    }

    fn walk(&self, mut at: OwnedFd, path: &OsStr, follows: bool) -> Result<Found> {
        if path.is_empty() {
            return Err(Errno::ENOENT);
        }
        let wants_folder = path.as_bytes().ends_with(b"/");
        let (mut ahead, mut links) = (names_backwards(path), 0);
        while let Some(name) = ahead.pop() {
            let is_proc = fstatfs(&at)?.filesystem_type() == PROC_SUPER_MAGIC;
            let step = |flags| {
                let flags = OFlag::O_PATH | OFlag::O_CLOEXEC | flags;
                let open = || openat(&at, &*name, flags, Mode::empty());
                match is_proc {
                    true => self.user.overriding(open),
                    false => open(),
                }
            };
            if name == ".." && self.is_root(&at)? {
                continue;
            }
            let next = match step(OFlag::O_NOFOLLOW) {
                Err(Errno::ENOENT) if ahead.is_empty() => return Ok(Found::Room(at, name)),
                next => next?,
            };
            let is_followed = follows || wants_folder || !ahead.is_empty();
            if kind(&next)? != libc::S_IFLNK || !is_followed {
                at = next;
                continue;
            }
            links += 1;
            let [process, thread] = self.user.inner_ids;
            match name.as_bytes() {
                _ if links > MAX_LINKS => return Err(Errno::ELOOP),
                b"self" if is_proc => ahead.push(process.to_string().into()),
                b"thread-self" if is_proc => ahead.push(thread.to_string().into()),
                // Such a link leads to an open file, whatever its text says.
                _ if is_proc => at = step(OFlag::empty())?,
                _ => {
                    let target = readlinkat(&next, "")?;
                    if target.as_bytes().starts_with(b"/") {
                        at = self.root.try_clone().map_err(|_| Errno::EMFILE)?;
                    }
                    ahead.extend(names_backwards(&target));
                }
            }
        }
        match wants_folder && kind(&at)? != libc::S_IFDIR {
            true => Err(Errno::ENOTDIR),
            false => Ok(Found::Entry(at)),
        }
    }

    fn is_root(&self, folder: &OwnedFd) -> Result<bool> {
        let id_of = |fd: &OwnedFd| mount::id_of(fd.as_fd(), c"");
        Ok(mount::is_root(folder.as_fd())? && id_of(folder)? == id_of(&self.root)?)
    }
}

pub(super) fn kind(entry: &OwnedFd) -> Result<u32> {
    Ok(fstat(entry)?.st_mode & libc::S_IFMT)
}

/// `Path` would drop a `.`, which needs a folder and the right to search it.
fn names_backwards(path: &OsStr) -> Vec<OsString> {
    let names = path.as_bytes().rsplit(|&byte| byte == b'/');
    let names = names.filter(|name| !name.is_empty());
    names.map(|name| OsStr::from_bytes(name).into()).collect()
}
