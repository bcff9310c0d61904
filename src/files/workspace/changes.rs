//! What a layer changes. Only the upper layer is walked, and of the host's tree only what that
//! deletes or replaces, so the cost follows the changes.

use std::{
    ffi::{OsStr, OsString},
    fs::File,
    io,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::{ffi::OsStringExt, fs::FileExt},
    },
    path::PathBuf,
};

use launch::{Cannot, Error, Result};
use rustix::fs::{FileType, Stat, readlinkat};

use super::{
    Staged,
    layer::{Layer, is_opaque, is_whiteout},
};
use crate::tree::{self, Cursor, Walk};

/// The paths of nested folders add up with the square of the depth.
const MAX_DEPTH: usize = 1000;
const MAX_PATH_BYTES: usize = 512 << 20;
/// How often to look at an entry that a running sandbox keeps replacing.
const LOOKS: usize = 32;

/// A path that differs between the host and the sandbox. At least one side is there.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Change {
    /// Relative to the layer's folder, and never empty.
    pub(crate) path: PathBuf,
    /// What the host has now.
    pub(crate) before: Option<Entry>,
    /// What the sandbox sees.
    pub(crate) after: Option<Entry>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Entry {
    pub(crate) kind: Kind,
    /// The permission bits, with setuid, setgid and sticky.
    pub(crate) mode: u32,
    /// A file's length, and 0 for the other kinds.
    pub(crate) size: u64,
    /// Where a link points.
    pub(crate) target: Option<OsString>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Kind {
    File,
    Folder,
    Link,
    Fifo,
    Socket,
    Device,
}

impl Entry {
    pub(crate) fn read(folder: BorrowedFd, name: &OsStr, status: &Stat) -> io::Result<Self> {
        let (mut size, mut target) = (0, None);
        let kind = match tree::file_type(status) {
            FileType::RegularFile => {
                size = status.st_size as u64;
                Kind::File
            }
            FileType::Symlink => {
                let text = readlinkat(folder, name, Vec::new())?;
                target = Some(OsString::from_vec(text.into_bytes()));
                Kind::Link
            }
            FileType::Directory => Kind::Folder,
            FileType::Fifo => Kind::Fifo,
            FileType::Socket => Kind::Socket,
            _ => Kind::Device,
        };
        let mode = status.st_mode & 0o7777;
        Ok(Self {
            kind,
            mode,
            size,
            target,
        })
    }
}

/// Every changed path, sorted by name, each folder before what it holds. All that a deleted or
/// an added folder holds is listed too. Times, owners and the top folder's mode are not compared.
pub(crate) fn changes(layer: &Layer) -> Result<Vec<Change>> {
    let (upper, source) = (layer.upper()?, layer.source.display());
    let mut walk = Walk::of(upper).cannot(format_args!("list the changes to {source}"))?;
    let result = compare(layer.lower.as_fd(), &mut walk);
    if walk.depth() == MAX_DEPTH {
        let top: PathBuf = walk.path.iter().take(3).collect();
        return Err(Error::invalid(format!(
            "{source}/{} has changes over {MAX_DEPTH} folders deep, which can be neither listed \
             nor applied; undo them in a sandbox, roll back, or discard the workspace",
            top.display()
        )));
    }
    let path = tree::abridged(&walk.path);
    let mut changes = result.cannot(format_args!("compare {source}/{path}"))?;
    let staged = Staged::read(layer.home.as_fd());
    changes.retain(|change| !staged.sandbox_only_refreshed(layer, change));
    Ok(changes)
}

/// `walk` is of the upper layer.
fn compare(lower: BorrowedFd, walk: &mut Walk) -> io::Result<Vec<Change>> {
    // A cursor stays behind where its side has no folder to enter.
    let mut lower = Cursor::at(lower)?;
    // For each folder entered: whether the host's entries in it are hidden.
    let mut hidden = Vec::new();
    let (mut changes, mut path_bytes) = (Vec::new(), 0);
    while let Some(name) = walk.next_name()? {
        let (depth, upper) = (walk.depth(), &mut walk.folder);
        hidden.truncate(depth);
        lower.climb_to(depth)?;
        if depth == MAX_DEPTH {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let [below, above] = [&lower, upper].map(|it| (it.depth() == depth).then(|| it.as_fd()));
        let look = || Sides::read(below, above, &name);
        let sides = (1..LOOKS).fold(look(), |seen, _| seen.or_else(|_| look()))?;
        let was_folder = (sides.before.as_ref()).is_some_and(|it| it.kind == Kind::Folder);
        let is_folder = sides.folder.is_some();
        if sides.differs {
            path_bytes += walk.path.as_os_str().len();
            if path_bytes > MAX_PATH_BYTES {
                return Err(io::Error::other("the changed paths add up to over 512M"));
            }
            changes.push(Change {
                path: walk.path.clone(),
                before: sides.before,
                after: sides.after,
            });
        }
        if !was_folder && !is_folder {
            continue;
        }
        let (mut names, mut hides) = (Vec::new(), !is_folder || hidden.last() == Some(&true));
        if let Some(folder) = sides.folder {
            upper.enter_opened(folder)?;
            hides |= is_opaque(upper.as_fd())?;
            names = tree::names(upper)?;
        }
        if was_folder {
            lower.enter(&name)?;
            if hides {
                names.extend(tree::names(&lower)?);
                names.sort();
                names.dedup();
            }
        }
        hidden.push(hides);
        walk.descend(names);
    }
    Ok(changes)
}

/// One name, on both sides.
#[derive(Default)]
struct Sides {
    before: Option<Entry>,
    after: Option<Entry>,
    differs: bool,
    /// The upper layer's entry, if it is a folder.
    folder: Option<OwnedFd>,
}

impl Sides {
    fn read(
        lower: Option<BorrowedFd>,
        upper: Option<BorrowedFd>,
        name: &OsStr,
    ) -> io::Result<Self> {
        let mut sides = Self::default();
        if let Some(lower) = lower
            && let Some(status) = tree::look(lower, name)?
        {
            sides.before = Some(Entry::read(lower, name, &status)?);
        }
        if let Some(upper) = upper
            && let Some(status) = tree::look(upper, name)?
            && !is_whiteout(upper, name, &status)?
            && sides.after.insert(Entry::read(upper, name, &status)?).kind == Kind::Folder
        {
            sides.folder = Some(tree::open_folder(upper, name)?);
        }
        let is_file = sides.after.as_ref().is_some_and(|it| it.kind == Kind::File);
        let open = |folder| tree::open_file(folder, name);
        sides.differs = sides.before != sides.after;
        if let Some((lower, upper)) = lower.zip(upper).filter(|_| is_file && !sides.differs) {
            sides.differs = !same_contents(&open(lower)?, &open(upper)?)?;
        }
        Ok(sides)
    }
}

/// Compares two files, and skips the holes that both have.
pub(crate) fn same_contents(one: &File, other: &File) -> io::Result<bool> {
    let size = one.metadata()?.len();
    if size != other.metadata()?.len() {
        return Ok(false);
    }
    let chunk = size.min(1 << 17);
    let (mut ours, mut theirs) = (vec![0; chunk as usize], vec![0; chunk as usize]);
    let mut offset = 0;
    while offset < size {
        let data = [
            tree::next_data(one, offset)?,
            tree::next_data(other, offset)?,
        ];
        let Some(start) = data.into_iter().flatten().map(|data| data.start).min() else {
            break;
        };
        let length = size.saturating_sub(start).min(chunk) as usize;
        one.read_exact_at(&mut ours[..length], start)?;
        other.read_exact_at(&mut theirs[..length], start)?;
        if ours[..length] != theirs[..length] {
            return Ok(false);
        }
        offset = start + chunk;
    }
    Ok(true)
}
