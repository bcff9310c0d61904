//! One `--cow` folder: the host's tree below, and the layer home that holds what was changed.

use std::{
    ffi::OsStr,
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::{Path, PathBuf},
};

use launch::{Cannot, Error, Result};
use rustix::{
    fs::{self, FileType, Mode, OFlags, Stat, XattrFlags},
    io::Errno,
};

use crate::tree;

/// The overlay's upper layer, in a layer home.
pub(crate) const UPPER: &str = "upper";
/// The overlay's own scratch folder, in a layer home.
pub(crate) const WORK: &str = "work";
pub(super) const OPAQUE: &str = "user.overlay.opaque";

#[derive(Debug)]
pub(crate) struct Layer {
    /// The folder's real path on the host.
    pub(crate) source: PathBuf,
    /// That folder.
    pub(crate) lower: OwnedFd,
    /// The folder that holds [`UPPER`] and [`WORK`].
    pub(crate) home: OwnedFd,
}

impl Layer {
    pub(crate) fn open(source: &Path, home: OwnedFd) -> Result<Self> {
        Ok(Self {
            source: source.into(),
            lower: open_source(source)?,
            home,
        })
    }

    pub(crate) fn upper(&self) -> Result<OwnedFd> {
        let source = self.source.display();
        tree::open_folder(&self.home, UPPER).cannot(format_args!("open the changes to {source}"))
    }
}

pub(super) fn open_source(source: &Path) -> Result<OwnedFd> {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    match fs::open(source, flags, Mode::empty()) {
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Err(Error::invalid(format!(
            "the workspace holds changes to {}, which is no longer a folder; \
             put it back, or discard the workspace",
            source.display()
        ))),
        result => result.cannot(format_args!("open {}", source.display())),
    }
}

/// Makes the layer home `name`, with no changes in it. The sandbox sees the upper layer's mode as
/// that of the folder.
pub(super) fn make_home(parent: BorrowedFd, name: &str, mode: Mode) -> io::Result<()> {
    fs::mkdirat(parent, name, Mode::RWXU)?;
    let home = tree::open_folder(parent, name)?;
    fs::mkdirat(&home, WORK, Mode::RWXU)?;
    fs::mkdirat(&home, UPPER, Mode::RWXU)?;
    Ok(fs::fchmod(tree::open_folder(&home, UPPER)?, mode)?)
}

/// Whether the entry `name` of an upper folder stands for a deletion.
pub(crate) fn is_whiteout(folder: BorrowedFd, name: &OsStr, status: &Stat) -> io::Result<bool> {
    match tree::file_type(status) {
        FileType::CharacterDevice => Ok(status.st_rdev == 0),
        FileType::RegularFile if status.st_size == 0 => {
            let file = tree::open_file(folder, name)?;
            Ok(mark(file.as_fd(), "user.overlay.whiteout")?.is_some())
        }
        _ => Ok(false),
    }
}

/// Whether an upper folder hides the host's folder of its name, and so all folders below it do.
pub(crate) fn is_opaque(folder: BorrowedFd) -> io::Result<bool> {
    Ok(mark(folder, OPAQUE)?.is_some_and(|value| value == b"y"))
}

/// Does nothing unless `name` is a folder.
pub(super) fn make_opaque(upper: BorrowedFd, name: &OsStr) -> io::Result<()> {
    if tree::holds_folder(upper, name)? {
        let folder = tree::open_folder(upper, name)?;
        fs::fsetxattr(folder, OPAQUE, b"y", XattrFlags::empty())?;
    }
    Ok(())
}

/// Whether the overlay made an upper file or folder as a copy of one of the host's.
pub(super) fn was_copied_up(entry: BorrowedFd) -> bool {
    matches!(mark(entry, "user.overlay.origin"), Ok(Some(_)))
}

fn mark(file: BorrowedFd, name: &str) -> io::Result<Option<Vec<u8>>> {
    let mut value = [0u8; 8];
    match fs::fgetxattr(file, name, &mut value) {
        Ok(length) => Ok(Some(value[..length].to_vec())),
        Err(Errno::RANGE) => Ok(Some(Vec::new())),
        Err(Errno::NODATA | Errno::NOTSUP) => Ok(None),
        Err(error) => Err(error.into()),
    }
}
