//! Empties a folder that untrusted code has filled. No link is followed, and neither memory nor
//! descriptors grow with the depth: what lies deeper is moved up, and removed in a later pass.

use std::{
    io::Write,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
};

use nix::{
    Result,
    errno::Errno,
    fcntl::{AT_FDCWD, OFlag, openat, renameat},
    sys::stat::{FchmodatFlags, Mode, fchmodat},
    unistd::{UnlinkatFlags, unlinkat},
};

use super::fd::each_name;

/// Formats a short path without allocating.
pub fn short_path<'a>(buffer: &'a mut [u8; 48], path: std::fmt::Arguments) -> &'a [u8] {
    let mut rest = &mut buffer[..];
    let _ = rest.write_fmt(path);
    let unused = rest.len();
    &buffer[..buffer.len() - unused]
}

/// Stops when `top` is empty, or when a whole pass has changed nothing.
pub fn empty(top: BorrowedFd) -> Result<()> {
    let mut moved = 0u64;
    loop {
        let changed = each_entry(unlock(top)?.as_fd(), |name| {
            remove(top, name) || hollow(top, name, &mut moved) == Ok(true)
        })?;
        if !changed {
            return Ok(());
        }
    }
}

/// Removes or moves up what the folder `name` holds. Says whether anything changed.
fn hollow(top: BorrowedFd, name: &[u8], moved: &mut u64) -> Result<bool> {
    let folder = unlock(locate(top, name)?.as_fd())?;
    let folder = folder.as_fd();
    each_entry(folder, |name| {
        remove(folder, name) || move_up(folder, name, top, moved).is_ok()
    })
}

fn move_up(folder: BorrowedFd, name: &[u8], top: BorrowedFd, moved: &mut u64) -> Result<()> {
    // Moving a folder rewrites its "..", which takes the right to write it.
    unlock(locate(folder, name)?.as_fd())?;
    loop {
        *moved += 1;
        let mut buffer = [0; 48];
        let new_name = short_path(&mut buffer, format_args!("{moved}"));
        match renameat(folder, name, top, new_name) {
            Err(Errno::ENOTEMPTY | Errno::EEXIST | Errno::ENOTDIR) => {}
            result => return result,
        }
    }
}

/// Says whether `change` was true for any entry.
fn each_entry(folder: BorrowedFd, mut change: impl FnMut(&[u8]) -> bool) -> Result<bool> {
    let mut changed = false;
    each_name(folder, |name| {
        changed |= !matches!(name, b"." | b"..") && change(name);
        true
    })?;
    Ok(changed)
}

fn remove(folder: BorrowedFd, name: &[u8]) -> bool {
    unlinkat(folder, name, UnlinkatFlags::NoRemoveDir).is_ok()
        || unlinkat(folder, name, UnlinkatFlags::RemoveDir).is_ok()
}

fn locate(parent: BorrowedFd, name: &[u8]) -> Result<OwnedFd> {
    let flags = OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
    openat(parent, name, flags, Mode::empty())
}

/// Gives the owner full rights to `folder`, and opens it for listing.
fn unlock(folder: BorrowedFd) -> Result<OwnedFd> {
    let (mut buffer, fd) = ([0; 48], folder.as_raw_fd());
    let path = short_path(&mut buffer, format_args!("/proc/thread-self/fd/{fd}"));
    fchmodat(AT_FDCWD, path, Mode::S_IRWXU, FchmodatFlags::FollowSymlink)?;
    let flags = OFlag::O_DIRECTORY | OFlag::O_CLOEXEC;
    openat(folder, c".", flags, Mode::empty())
}
