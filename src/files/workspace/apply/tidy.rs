//! Takes out of a layer what the host now has too, so that later edits there show through.
//! No step changes what a sandbox would see.

use std::{
    ffi::OsStr,
    io,
    os::fd::{AsFd, BorrowedFd},
    path::Path,
};

use rustix::fs::{self, AtFlags, FileType, Gid, Mode, Uid};

use crate::{
    files::workspace::{
        Change, Layer, UPPER,
        layer::{OPAQUE, is_opaque, make_opaque},
    },
    tree::{self, Cursor, Walk, holds_folder},
};

/// In the layer home: the tree that is being removed.
const DOOMED: &str = "applied";

pub(super) fn drop_all_but(layer: &Layer, left: &[&Change]) -> io::Result<()> {
    let leads_to_left = |path: &Path| {
        let next = left.get(left.partition_point(|it| it.path < path));
        next.is_some_and(|it| it.path.starts_with(path))
    };
    let mut lower = Cursor::at(&layer.lower)?;
    let mut walk = Walk::of(tree::open_folder(&layer.home, UPPER)?)?;
    tree::remove_tree(&layer.home, DOOMED)?;
    while let Some(name) = walk.next_name()? {
        lower.climb_to(walk.depth())?;
        if !leads_to_left(&walk.path) {
            // In one go: what an opaque folder lacks counts as deleted.
            fs::renameat(&walk.folder, &name, &layer.home, DOOMED)?;
            tree::remove_tree(&layer.home, DOOMED)?;
        } else if holds_folder(&walk.folder, &name)? && holds_folder(&lower, &name)? {
            let upper = tree::open_folder(&walk.folder, &name)?;
            lower.enter(&name)?;
            if is_opaque(upper.as_fd())? {
                let is_pending = |name: &OsStr| leads_to_left(&walk.path.join(name));
                make_clear(upper.as_fd(), lower.as_fd(), is_pending)?;
            }
            walk.enter(upper)?;
        }
    }
    Ok(())
}

/// Lets the host's folder show through an opaque one, which then hides its entries one by one.
fn make_clear(
    upper: BorrowedFd,
    lower: BorrowedFd,
    is_pending: impl Fn(&OsStr) -> bool,
) -> io::Result<()> {
    let folder = fs::fstat(upper)?;
    let user = Some(Uid::from_raw(folder.st_uid));
    let group = Some(Gid::from_raw(folder.st_gid));
    for name in tree::names(lower)? {
        make_opaque(upper, &name)?;
        if is_pending(&name) && tree::look(upper, &name)?.is_none() {
            fs::mknodat(upper, &name, FileType::CharacterDevice, Mode::empty(), 0)?;
            fs::chownat(upper, &name, user, group, AtFlags::SYMLINK_NOFOLLOW)?;
        }
    }
    Ok(fs::fremovexattr(upper, OPAQUE)?)
}
