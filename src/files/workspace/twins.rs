//! To rename a host folder, hutch moves its entries to a twin beside it, which then takes its name.
//! A kill in between leaves the folder split in two, and this joins it again.

use std::{
    ffi::{OsStr, OsString},
    io,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

use launch::{Cannot, Result};
use rustix::fs::{self, AtFlags, FileType, Mode, RenameFlags};

use super::{
    Layer,
    first_changes::{FirstChanges, RUN},
    layer::{is_whiteout, make_opaque},
};
use crate::tree;

/// An empty folder in a twin that only serves to ask the overlay a question.
pub(crate) const FILLER: &str = "filler";
const MARK: &str = ".hutch-rename-";
/// How much of an entry's name its twin's name repeats.
const NAME_BYTES: usize = 200;

pub(crate) fn name(like: &OsStr, number: u32) -> OsString {
    tree::name_after(like, NAME_BYTES, &format!("{MARK}{number:08x}"))
}

fn stem(twin: &OsStr) -> Option<&[u8]> {
    let (rest, number) = twin.as_bytes().split_last_chunk::<8>()?;
    (rest.strip_suffix(MARK.as_bytes())).filter(|_| number.iter().all(u8::is_ascii_hexdigit))
}

/// For a layer that is not mounted. It only looks if the last run did not end in order.
pub(super) fn mend(layer: &Layer) -> Result<()> {
    let action = format!("mend the changes to {}", layer.source.display());
    if tree::look(&layer.home, RUN).cannot(&action)?.is_none() {
        return Ok(());
    }
    let (record, upper) = (FirstChanges::of(layer)?, layer.upper()?);
    for path in record.new_paths() {
        // The workload can make such names too, so one that will not go back just stays.
        let _ = join(upper.as_fd(), path);
    }
    Ok(())
}

fn join(upper: BorrowedFd, path: &Path) -> io::Result<()> {
    let Some(stem) = path.file_name().and_then(stem) else {
        return Ok(());
    };
    let (parent, twin) = tree::open_parent(upper, path)?;
    let mut originals = vec![OsStr::from_bytes(stem).to_owned()];
    if stem.len() == NAME_BYTES {
        originals = tree::names(&parent)?;
        originals.retain(|name| name.as_bytes().starts_with(stem) && name != twin);
    }
    let (Some(status), [original]) = (tree::look(&parent, twin)?, &originals[..]) else {
        return Ok(());
    };
    match tree::file_type(&status) {
        FileType::Directory => {}
        // A further name for a file, which was about to take the original's.
        _ if status.st_nlink > 1 => return Ok(fs::unlinkat(parent, twin, AtFlags::empty())?),
        _ => return Ok(()),
    }
    let to = tree::open_folder(&parent, original)?;
    let from = tree::open_folder(&parent, twin)?;
    fs::fchmod(&from, Mode::RWXU)?;
    let names = tree::names(&from)?;
    let is_probe = names == [FILLER] && tree::look(&to, FILLER)?.is_none();
    if !is_probe || fs::unlinkat(&from, FILLER, AtFlags::REMOVEDIR).is_err() {
        (names.iter()).try_for_each(|name| hand_back(from.as_fd(), to.as_fd(), name))?;
    }
    Ok(fs::unlinkat(parent, twin, AtFlags::REMOVEDIR)?)
}

fn hand_back(from: BorrowedFd, to: BorrowedFd, name: &OsStr) -> io::Result<()> {
    let is_gone = |folder| match tree::look(folder, name)? {
        Some(status) => is_whiteout(folder, name, &status),
        None => Ok(false),
    };
    if !is_gone(from)? {
        let how = match is_gone(to)? {
            true => RenameFlags::EXCHANGE,
            false => RenameFlags::NOREPLACE,
        };
        // Marking and moving a folder both take the right to write it.
        let folder = tree::open_folder(from, name).ok();
        let mode = folder.as_ref().map(fs::fstat).transpose()?;
        let set_mode = |more| match folder.as_ref().zip(mode) {
            Some((it, status)) => fs::fchmod(it, Mode::from_raw_mode(status.st_mode) | more),
            None => Ok(()),
        };
        set_mode(Mode::WUSR)?;
        let moved = make_opaque(from, name)
            .and_then(|()| Ok(fs::renameat_with(from, name, to, name, how)?));
        set_mode(Mode::empty())?;
        moved?;
    }
    tree::remove_tree(from, name)
}
