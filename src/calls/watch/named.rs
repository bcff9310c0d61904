//! What a path in a held call names: the absolute path, and where its links lead in the caller's
//! own root.

use std::{
    os::fd::{AsFd, OwnedFd},
    path::{Component, Path, PathBuf},
};

use launch::{resolver, text};
use nix::{
    Result,
    errno::Errno,
    fcntl::{OFlag, readlink, readlinkat},
};

use crate::{
    calls::{Held, by_descriptor, caller::Caller},
    events::FileUse,
};

#[derive(Default)]
pub(super) struct Named {
    /// Empty if the caller can't be read, and relative if its folder can't.
    path: PathBuf,
    target: Option<PathBuf>,
    /// Where it can't be told, a file neither exists nor is missing.
    pub(super) exists: bool,
    pub(super) missing: Option<Errno>,
    pub(super) was_absolute: bool,
}

impl Named {
    /// Fails if no path lies at the address.
    pub(super) fn read(caller: Caller, folder: u64, address: u64, follows: bool) -> Result<Self> {
        let given = match caller.path(address) {
            Err(errno @ (Errno::EFAULT | Errno::ENAMETOOLONG)) => return Err(errno),
            Err(_) => return Ok(Self::default()),
            Ok(given) => given,
        };
        let was_absolute = given.is_absolute();
        let start = || readlink(&by_descriptor(caller.start_of(folder, &given)?.as_fd()));
        let start = (!was_absolute).then(start).and_then(Result::ok);
        let path = Path::new(&start.unwrap_or_default()).join(&given);
        let mut named = Self {
            path: path.components().collect(),
            was_absolute,
            ..Self::default()
        };
        if let (true, Ok(root)) = (path.is_absolute(), caller.entry("root")) {
            let (target, found) = resolve(caller, &root, &named.path, follows);
            named.target = target.filter(|target| *target != named.path);
            // A removed file or folder still works through its descriptor.
            let is_removed = path.to_string_lossy().contains(" (deleted)");
            named.missing =
                (found.err().filter(is_absence)).filter(|_| was_absolute || !is_removed);
            named.exists = found.is_ok();
        }
        Ok(named)
    }

    pub(super) fn used_by(&self, held: &Held) -> FileUse {
        FileUse {
            pid: super::pid(held),
            path: text(&self.path),
            target: self.target.as_ref().map(text),
        }
    }
}

fn is_absence(errno: &Errno) -> bool {
    matches!(errno, Errno::ENOENT | Errno::ENOTDIR)
}

/// The path without links, if that is known, and whether it leads to a file.
fn resolve(
    caller: Caller,
    root: &OwnedFd,
    path: &Path,
    follows: bool,
) -> (Option<PathBuf>, Result<()>) {
    if !path.components().any(|part| part == Component::ParentDir) {
        match caller.open_plain(root, path, OFlag::empty()) {
            Err(Errno::ELOOP) => {}
            result => return (None, result.map(drop)),
        }
    }
    let read_link = |entry: &Path, is_last: bool| {
        // The links in there mean something else to each process.
        if entry == Path::new("/proc") {
            return Err(Errno::EXDEV.into());
        }
        let link = readlinkat(caller.open_plain(root, entry, OFlag::O_NOFOLLOW)?, "").ok();
        Ok(link.filter(|_| follows || !is_last).map(PathBuf::from))
    };
    let stop = match resolver::resolve(Path::new("/"), PathBuf::new(), path, read_link) {
        Ok(end) => return (Some(end), Ok(())),
        Err(stop) => stop,
    };
    let whole = stop.folder.join(stop.rest);
    match Errno::try_from(stop.error).unwrap_or(Errno::EIO) {
        Errno::ELOOP => (None, Err(Errno::ELOOP)),
        errno => (through_proc(caller, &whole).or(Some(whole)), Err(errno)),
    }
}

/// Follows the caller's own `exe`, `cwd`, `root` or `fd/N`.
fn through_proc(caller: Caller, path: &Path) -> Option<PathBuf> {
    let own = ["/proc/self", "/proc/thread-self"].map(|own| path.strip_prefix(own).ok());
    let mut names = own.into_iter().flatten().next()?.iter();
    let file = match names.next()?.to_str()? {
        "fd" => caller.descriptor(names.next()?.to_str()?.parse().ok()?),
        name @ ("exe" | "cwd" | "root") => caller.entry(name),
        _ => return None,
    };
    let mut target = PathBuf::from(readlink(&by_descriptor(file.ok()?.as_fd())).ok()?);
    target.extend(names);
    target.is_absolute().then_some(target)
}
