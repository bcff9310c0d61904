//! A short-lived process that measures upper layers while a workload writes to them. In the
//! sandbox's user namespace it may enter folders that their owner has locked.

use std::{
    mem::MaybeUninit,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
};

use nix::sched::{CloneFlags, setns};
use rustix::{
    fs::{AtFlags, FileType, Mode, OFlags, RawDir, SeekFrom, Stat, fstat, openat, seek, statat},
    io::{Errno, Result},
};

use crate::{
    ExitOnDrop,
    sys::{self, process::Forked},
};

const MAX_DEPTH: usize = 1 << 16;
/// What an entry costs at least, so that empty files are not free.
const ENTRY_BYTES: u64 = 512;

/// A folder that the walk has to come back to.
struct Level {
    inode: u64,
    next_entry: u64,
}

/// Forks a surveyor. It sends the bytes in `folders` down `channel`, or as many as it took to pass
/// `limit`. It sends nothing if it lost its way, as it does when a folder is moved under it.
pub fn send(
    folders: &[OwnedFd],
    limit: u64,
    user: Option<BorrowedFd>,
    channel: BorrowedFd,
) -> nix::Result<Forked> {
    let mut levels = Vec::with_capacity(MAX_DEPTH);
    let needed = folders.iter().map(AsFd::as_fd).chain(user).chain([channel]);
    let mut keep: Vec<_> = needed.map(|fd| fd.as_raw_fd()).collect();
    keep.sort_unstable();
    let _blocked = sys::signal::AllBlocked::new()?;
    // SAFETY: the child only runs this module's code, and ends in `exit` even if that panics.
    if let Some(surveyor) = unsafe { sys::process::fork(0, None) }? {
        return Ok(surveyor);
    }
    let _never_return = ExitOnDrop;
    // SAFETY: it uses only the kept descriptors, and never returns to the others' owners.
    let is_ready = unsafe { sys::fd::close_all_except(&keep) }.is_ok()
        && user.is_none_or(|user| setns(user, CloneFlags::CLONE_NEWUSER).is_ok());
    let mut total = 0;
    let measure = |folder: &OwnedFd| walk(folder, limit, &mut levels, &mut total).is_ok();
    if is_ready && folders.iter().all(measure) {
        let _ = sys::fd::send(channel, &total.to_ne_bytes(), &[]);
    }
    sys::process::exit(0)
}

fn enter(parent: impl AsFd, name: &std::ffi::CStr) -> Result<OwnedFd> {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW;
    openat(parent, name, flags, Mode::empty())
}

/// Holds one descriptor however deep it goes, and never grows `levels`.
fn walk(top: &OwnedFd, limit: u64, levels: &mut Vec<Level>, total: &mut u64) -> Result<()> {
    let mut folder = enter(top, c".")?;
    while *total <= limit {
        if let Some((inner, next_entry)) = count_to_next_folder(&folder, total)? {
            if levels.len() == MAX_DEPTH {
                return Err(Errno::LOOP);
            }
            let inode = fstat(&folder)?.st_ino;
            levels.push(Level { inode, next_entry });
            folder = inner;
        } else if let Some(level) = levels.pop() {
            folder = enter(&folder, c"..")?;
            if fstat(&folder)?.st_ino != level.inode {
                return Err(Errno::STALE);
            }
            seek(&folder, SeekFrom::Start(level.next_entry))?;
        } else {
            break;
        }
    }
    Ok(())
}

/// Adds up entries as far as the next folder, and returns that with the place to go on from.
fn count_to_next_folder(folder: &OwnedFd, total: &mut u64) -> Result<Option<(OwnedFd, u64)>> {
    let mut buffer = [MaybeUninit::uninit(); 2048];
    let mut entries = RawDir::new(folder, &mut buffer);
    while let Some(entry) = entries.next() {
        let entry = match entry {
            Err(Errno::NOENT) => break,
            entry => entry?,
        };
        let name = entry.file_name();
        if name == c"." || name == c".." {
            continue;
        }
        let visited = statat(folder, name, AtFlags::SYMLINK_NOFOLLOW).and_then(|status| {
            let is_folder = FileType::from_raw_mode(status.st_mode) == FileType::Directory;
            *total = total.saturating_add(share(&status, is_folder));
            is_folder.then(|| enter(folder, name)).transpose()
        });
        match visited {
            Ok(Some(inner)) => return Ok(Some((inner, entry.next_entry_cookie()))),
            // It was removed or replaced meanwhile.
            Ok(None) | Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => {}
            Err(errno) => return Err(errno),
        }
    }
    Ok(None)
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
