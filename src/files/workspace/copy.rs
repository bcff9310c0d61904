//! Copies a layer as it is: whiteouts, extended attributes, hard links, holes, modes and times.
//! Files share their blocks with the original where the file system has reflinks.

use std::{
    collections::HashMap,
    ffi::{OsStr, OsString},
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    os::fd::{AsFd, BorrowedFd},
    path::PathBuf,
};

use launch::{Cannot, Result};
use rustix::{
    fs::{self, AtFlags, FileType, Gid, Mode, Stat, Timespec, Timestamps, Uid},
    io::Errno,
};

use super::access;
use crate::tree::{self, Cursor, Walk, WalkStep};

/// Fills the empty folder `to` with a copy of these entries of `from`, and gives it `from`'s own
/// attributes. An ordinary user needs [`gain_rights`](super::gain_rights) first.
pub(super) fn copy_tree(from: BorrowedFd, names: Vec<OsString>, to: BorrowedFd) -> Result<()> {
    let mut walk = Walk::over(from, names).cannot("open the folder to copy")?;
    let result = copy_all(&mut walk, to);
    result.cannot(format_args!("copy ./{}", tree::abridged(&walk.path)))
}

fn copy_all(walk: &mut Walk, top: BorrowedFd) -> io::Result<()> {
    let (mut to, mut linked) = (Cursor::at(top)?, HashMap::<_, PathBuf>::new());
    while let Some(step) = walk.step() {
        let WalkStep::Entry(name) = step else {
            // Last, as filling a folder changes its times, and its default ACL would be inherited.
            copy_attributes(walk.folder.leave()?.as_fd(), to.leave()?.as_fd())?;
            continue;
        };
        let status = tree::look(&walk.folder, &name)?.ok_or(Errno::NOENT)?;
        if tree::is_folder(&status) {
            fs::mkdirat(&to, &name, Mode::RWXU)?;
            to.enter(&name)?;
            walk.enter(tree::open_folder(&walk.folder, &name)?)?;
        } else if let Some(first) = linked.get(&tree::identity(&status)) {
            let (parent, first) = tree::open_parent(top, first)?;
            fs::linkat(parent, first, &to, &name, AtFlags::empty())?;
        } else {
            copy_entry(walk.folder.as_fd(), to.as_fd(), &name, &status)?;
            if status.st_nlink > 1 {
                linked.insert(tree::identity(&status), walk.path.clone());
            }
        }
    }
    copy_attributes(walk.folder.as_fd(), to.as_fd())
}

/// Copies anything but a folder.
fn copy_entry(from: BorrowedFd, to: BorrowedFd, name: &OsStr, status: &Stat) -> io::Result<()> {
    let kind = tree::file_type(status);
    match kind {
        FileType::RegularFile => {
            let original = tree::open_file(from, name)?;
            let copy = tree::create_file(to, name, Mode::RUSR | Mode::WUSR)?;
            copy_contents(&original, &copy)?;
            return copy_attributes(original.as_fd(), copy.as_fd());
        }
        FileType::Symlink => fs::symlinkat(fs::readlinkat(from, name, Vec::new())?, to, name)?,
        // The only device that a sandbox can make is the whiteout, 0:0.
        FileType::CharacterDevice | FileType::BlockDevice if status.st_rdev != 0 => {
            return Err(io::Error::other("it is a device"));
        }
        _ => fs::mknodat(to, name, kind, Mode::empty(), 0)?,
    }
    let itself = AtFlags::SYMLINK_NOFOLLOW;
    if let Some((user, group)) = other_owner(status, &fs::statat(to, name, itself)?) {
        fs::chownat(to, name, user, group, itself)?;
    }
    if kind != FileType::Symlink {
        let mode = Mode::from_raw_mode(status.st_mode);
        fs::chmodat(to, name, mode, AtFlags::empty())?;
    }
    Ok(fs::utimensat(to, name, &times(status), itself)?)
}

/// Gives the empty file `to` the bytes of `from`: by a reflink, or else by a copy that keeps holes.
pub(crate) fn copy_contents(mut from: &File, mut to: &File) -> io::Result<()> {
    if fs::ioctl_ficlone(to, from).is_ok() {
        return Ok(());
    }
    let mut offset = 0;
    while let Some(data) = tree::next_data(from, offset)? {
        from.seek(SeekFrom::Start(data.start))?;
        to.seek(SeekFrom::Start(data.start))?;
        io::copy(&mut from.take(data.end - data.start), &mut to)?;
        offset = data.end;
    }
    to.set_len(from.metadata()?.len())
}

fn copy_attributes(from: BorrowedFd, to: BorrowedFd) -> io::Result<()> {
    let status = fs::fstat(from)?;
    // Before the mode, as a new owner clears the setuid bit.
    if let Some((user, group)) = other_owner(&status, &fs::fstat(to)?) {
        fs::fchown(to, user, group)?;
    }
    // The rest, such as security labels, are the host's to give.
    let mut has_acl = false;
    tree::copy_attributes(from, to, |name| {
        has_acl |= name.starts_with(b"system.posix_acl_");
        name.starts_with(b"user.")
    })?;
    if has_acl {
        access::copy(from, to)?;
    }
    fs::fchmod(to, Mode::from_raw_mode(status.st_mode))?;
    Ok(fs::futimens(to, &times(&status))?)
}

fn other_owner(wanted: &Stat, made: &Stat) -> Option<(Option<Uid>, Option<Gid>)> {
    let user = (wanted.st_uid != made.st_uid).then(|| Uid::from_raw(wanted.st_uid));
    let group = (wanted.st_gid != made.st_gid).then(|| Gid::from_raw(wanted.st_gid));
    (user.is_some() || group.is_some()).then_some((user, group))
}

pub(super) fn times(status: &Stat) -> Timestamps {
    let time = |tv_sec, nanoseconds| Timespec {
        tv_sec,
        tv_nsec: nanoseconds as _,
    };
    Timestamps {
        last_access: time(status.st_atime, status.st_atime_nsec),
        last_modification: time(status.st_mtime, status.st_mtime_nsec),
    }
}
