//! Lists, empties and measures folders that untrusted code has filled, for a process that may not
//! allocate. No link is followed, and descriptors do not grow with the depth.

use std::{
    ffi::CStr,
    io::Write,
    mem::MaybeUninit,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
};

use rustix::{
    fs::{self, AtFlags, CWD, FileType, Mode, OFlags, RawDir, RawDirEntry, SeekFrom, Stat},
    io::{Errno, Result},
};

use super::for_nix;

const MAX_DEPTH: usize = 1 << 16;
/// What an entry costs at least, so that empty files are not free.
pub const ENTRY_BYTES: u64 = 512;

/// Formats a short path without allocating.
pub(crate) fn short_path<'a>(buffer: &'a mut [u8; 48], path: std::fmt::Arguments) -> &'a [u8] {
    let mut rest = &mut buffer[..];
    let _ = rest.write_fmt(path);
    let unused = rest.len();
    &buffer[..buffer.len() - unused]
}

/// Goes on through the entries of `folder`, but for `.` and `..`, until `visit` finds something.
pub fn find<T>(
    folder: BorrowedFd,
    mut visit: impl FnMut(&RawDirEntry) -> Option<T>,
) -> Result<Option<T>> {
    let mut buffer = [MaybeUninit::uninit(); 4096];
    let mut entries = RawDir::new(folder, &mut buffer);
    while let Some(entry) = entries.next() {
        let entry = match entry {
            // The folder was removed meanwhile.
            Err(Errno::NOENT) => break,
            entry => entry?,
        };
        if !matches!(entry.file_name().to_bytes(), b"." | b"..")
            && let Some(found) = visit(&entry)
        {
            return Ok(Some(found));
        }
    }
    Ok(None)
}

/// Shows `visit` each name in the folder at `path`, which may be a link.
pub(crate) fn each_name(path: &CStr, mut visit: impl FnMut(&[u8])) -> nix::Result<()> {
    let folder = fs::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
    let listed = find(folder.map_err(for_nix)?.as_fd(), |entry| {
        visit(entry.file_name().to_bytes());
        None::<()>
    });
    listed.map(drop).map_err(for_nix)
}

fn open(parent: impl AsFd, name: &CStr, flags: OFlags) -> Result<OwnedFd> {
    let flags = flags | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    fs::openat(parent, name, flags, Mode::empty())
}

/// Stops when `top` is empty, or when a whole pass has changed nothing. What lies deep is moved up
/// and removed in a later pass, so no way back has to be remembered.
pub fn empty(top: BorrowedFd) -> nix::Result<()> {
    let mut moved = 0;
    let mut hollow = |_: BorrowedFd, name: &CStr| {
        let folder = open(top, name, OFlags::PATH)?;
        clear(folder.as_fd(), |folder, name| {
            move_up(folder, name, top, &mut moved)
        })
    };
    while clear(top, &mut hollow).map_err(for_nix)? {}
    Ok(())
}

/// Removes the entries of `folder`, and passes on those that stay. Says whether anything changed.
fn clear(
    folder: BorrowedFd,
    mut otherwise: impl FnMut(BorrowedFd, &CStr) -> Result<bool>,
) -> Result<bool> {
    unlock(folder)?;
    let mut changed = false;
    find(open(folder, c".", OFlags::RDONLY)?.as_fd(), |entry| {
        let name = entry.file_name();
        changed |= fs::unlinkat(folder, name, AtFlags::empty()).is_ok()
            || fs::unlinkat(folder, name, AtFlags::REMOVEDIR).is_ok()
            || otherwise(folder, name) == Ok(true);
        None::<()>
    })?;
    Ok(changed)
}

fn move_up(folder: BorrowedFd, name: &CStr, top: BorrowedFd, moved: &mut u64) -> Result<bool> {
    // Moving a folder rewrites its "..", which takes the right to write it.
    unlock(open(folder, name, OFlags::PATH)?.as_fd())?;
    loop {
        *moved += 1;
        let mut buffer = [0; 48];
        let new_name = short_path(&mut buffer, format_args!("{moved}"));
        match fs::renameat(folder, name, top, new_name) {
            Err(Errno::NOTEMPTY | Errno::EXIST | Errno::NOTDIR) => {}
            result => return result.map(|()| true),
        }
    }
}

/// Gives the owner full rights to `folder`.
fn unlock(folder: BorrowedFd) -> Result<()> {
    let (mut buffer, fd) = ([0; 48], folder.as_raw_fd());
    let path = short_path(&mut buffer, format_args!("/proc/thread-self/fd/{fd}"));
    fs::chmodat(CWD, path, Mode::RWXU, AtFlags::empty())
}

/// Adds up the bytes in trees, until they pass a limit. Only [`new`](Self::new) allocates.
pub(crate) struct Meter {
    pub(crate) total: u64,
    limit: u64,
    /// The folders to come back to: the inode of each, and the place of its next entry.
    above: Vec<(u64, u64)>,
}

impl Meter {
    pub(crate) fn new(limit: u64) -> Self {
        let (total, above) = (0, Vec::with_capacity(MAX_DEPTH));
        Self {
            total,
            limit,
            above,
        }
    }

    /// Fails if it loses its way, as it does when a folder is moved under it.
    pub(crate) fn add(&mut self, top: BorrowedFd) -> Result<()> {
        let mut folder = open(top, c".", OFlags::RDONLY)?;
        while self.total <= self.limit {
            if let Some(found) = find(folder.as_fd(), |it| self.count(&folder, it).transpose())? {
                let (inner, next_entry) = found?;
                if self.above.len() == MAX_DEPTH {
                    return Err(Errno::LOOP);
                }
                self.above.push((fs::fstat(&folder)?.st_ino, next_entry));
                folder = inner;
            } else if let Some((inode, next_entry)) = self.above.pop() {
                folder = open(&folder, c"..", OFlags::RDONLY)?;
                if fs::fstat(&folder)?.st_ino != inode {
                    return Err(Errno::STALE);
                }
                fs::seek(&folder, SeekFrom::Start(next_entry))?;
            } else {
                break;
            }
        }
        Ok(())
    }

    /// If the entry is a folder, returns it with the place to go on from.
    fn count(&mut self, folder: &OwnedFd, entry: &RawDirEntry) -> Result<Option<(OwnedFd, u64)>> {
        let name = entry.file_name();
        let counted = fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW).and_then(|status| {
            let is_folder = FileType::from_raw_mode(status.st_mode) == FileType::Directory;
            self.total = self.total.saturating_add(share(&status, is_folder));
            (is_folder.then(|| open(folder, name, OFlags::RDONLY))).transpose()
        });
        match counted {
            // It was removed or replaced meanwhile.
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
            inner => Ok(inner?.map(|inner| (inner, entry.next_entry_cookie()))),
        }
    }
}

/// Each name of a file bears a part of it.
#[allow(
    clippy::unnecessary_cast,
    reason = "the fields' types vary with the architecture"
)]
fn share(status: &Stat, is_folder: bool) -> u64 {
    let names = if is_folder { 1 } else { status.st_nlink as u64 };
    let bytes = (status.st_blocks as u64 * 512).max(ENTRY_BYTES);
    bytes.div_ceil(names.max(1))
}
