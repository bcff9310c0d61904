//! Numbers that change when a file or a tree does, and stay when it is only renamed.

use std::{ffi::OsStr, io, os::fd::BorrowedFd, path::Path};

use rustix::fs::{AtFlags, FileType, Stat, StatxAttributes, StatxFlags, statx};

use crate::tree::{self, Walk};

/// The stamp of a path with nothing at it.
pub(super) const ABSENT: u64 = 0;

/// FNV-1a, which is stored, and so must not change with the compiler as Rust's own hash may.
pub(super) fn hash(bytes: impl IntoIterator<Item = u8>) -> u64 {
    let mix = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    bytes.into_iter().fold(0xcbf2_9ce4_8422_2325, mix)
}

/// A folder's stamp says nothing of what it holds.
pub(super) fn of_entry(status: &Stat) -> u64 {
    let contents = match tree::file_type(status) {
        FileType::Directory => [0; 3],
        _ => [status.st_size, status.st_mtime, status.st_mtime_nsec as i64],
    };
    let fields = [status.st_ino as i64, status.st_mode.into()];
    let numbers = fields.into_iter().chain(contents);
    hash(numbers.flat_map(i64::to_le_bytes))
}

pub(super) fn of_tree(parent: BorrowedFd, name: &OsStr) -> io::Result<u64> {
    survey(parent, name, |_, _| {})
}

/// As [`of_tree`], and shows `visit` each entry, by its path below `name`.
pub(super) fn survey(
    parent: BorrowedFd,
    name: &OsStr,
    mut visit: impl FnMut(&Path, &Stat),
) -> io::Result<u64> {
    let (mut walk, mut stamp) = (Walk::over(parent, vec![name.into()])?, ABSENT);
    while let Some((entry, status)) = walk.next_entry()? {
        let path = walk.path.strip_prefix(name).unwrap_or(&walk.path);
        visit(path, &status);
        let numbers = [stamp, of_entry(&status)].map(u64::to_le_bytes);
        stamp = hash([numbers.as_flattened(), path.as_os_str().as_encoded_bytes()].concat());
        if tree::is_folder(&status) {
            let folder = tree::open_folder(&walk.folder, &entry)?;
            // Removing the tree would empty what is mounted there.
            let found = statx(&folder, "", AtFlags::EMPTY_PATH, StatxFlags::empty())?;
            if found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT) {
                let path = tree::abridged(&walk.path);
                return Err(io::Error::other(format!("{path} is a mount; unmount it")));
            }
            walk.enter(folder)?;
        }
    }
    Ok(stamp)
}
