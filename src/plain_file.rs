//! Opens and inspects files in folders that a sandbox can write: through no link, never waiting,
//! and within a bound.

use std::{
    fs::{self, File, Metadata},
    io::{self, Read},
    os::{fd::OwnedFd, unix::fs::MetadataExt},
    path::Path,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use nix::{
    fcntl::{AT_FDCWD, OFlag, OpenHow, ResolveFlag, openat2},
    time::ClockId,
};

/// A device and an inode.
pub(crate) type FileId = (u64, u64);

/// What changes whenever a file or a folder does.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Stamp {
    pub(crate) id: FileId,
    pub(crate) mode: u32,
    pub(crate) size: u64,
    pub(crate) links: u64,
    pub(crate) modified: SystemTime,
    /// Unlike `modified`, nobody can set it.
    pub(crate) changed: SystemTime,
    pub(crate) born: Option<SystemTime>,
}

impl From<Metadata> for Stamp {
    fn from(it: Metadata) -> Self {
        Self {
            id: (it.dev(), it.ino()),
            mode: it.mode(),
            size: it.size(),
            links: it.nlink(),
            modified: it.modified().unwrap_or(UNIX_EPOCH),
            changed: UNIX_EPOCH + Duration::new(it.ctime().max(0) as u64, it.ctime_nsec() as u32),
            born: it.created().ok(),
        }
    }
}

impl Stamp {
    /// A link stands for itself.
    pub(crate) fn of(path: &Path) -> io::Result<Self> {
        fs::symlink_metadata(path).map(Into::into)
    }

    /// An inode's number goes to a new file as soon as it is free.
    pub(crate) fn is_same_file(&self, other: &Self) -> bool {
        (self.id, self.born) == (other.id, other.born)
    }

    /// `kind` is one of `S_IFREG` and its kin.
    pub(crate) fn is(&self, kind: u32) -> bool {
        self.mode & libc::S_IFMT == kind
    }
}

/// The longest step of the [`clock`]. A file that has been changed may be ahead of it by that much.
pub(crate) const TICK: Duration = Duration::from_millis(10);

/// No file that is changed from now on has an earlier time.
pub(crate) fn clock() -> SystemTime {
    UNIX_EPOCH + (ClockId::CLOCK_REALTIME_COARSE.now()).map_or(Duration::ZERO, Into::into)
}

pub(crate) fn open_with(path: &Path, flags: OFlag) -> io::Result<OwnedFd> {
    let how = OpenHow::new().flags(flags | OFlag::O_CLOEXEC);
    let how = how.resolve(ResolveFlag::RESOLVE_NO_SYMLINKS);
    Ok(openat2(AT_FDCWD, path, how)?)
}

/// A regular file, and its size.
pub(crate) fn open(path: &Path) -> io::Result<(File, u64)> {
    let file = File::from(open_with(path, OFlag::O_NONBLOCK | OFlag::O_NOCTTY)?);
    match file.metadata()? {
        found if found.is_file() => Ok((file, found.len())),
        _ => Err(io::ErrorKind::InvalidData.into()),
    }
}

/// At most the first `limit` bytes.
pub(crate) fn read_start(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let (file, size) = open(path)?;
    read_from(&file, size.min(limit))
}

/// The next `size` bytes, or as many as there are.
pub(crate) fn read_from(file: &File, size: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(size as usize);
    file.take(size).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// The start of a regular file, through links. Keep it out of messages: one may lead to a secret.
pub(crate) fn text_through_links(path: &Path, limit: u64) -> Option<String> {
    // Merely opening a device can set it going.
    let start = path.is_file().then(|| read_start(path, limit))?;
    let start = start.or_else(|_| read_start(&path.canonicalize()?, limit));
    Some(String::from_utf8_lossy(&start.ok()?).into())
}

/// All of a file of at most `limit` bytes.
pub(crate) fn read(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    match read_start(path, limit + 1)? {
        bytes if bytes.len() as u64 > limit => Err(io::ErrorKind::FileTooLarge.into()),
        bytes => Ok(bytes),
    }
}
