//! The file that holds a sandbox's snapshots. It has no name, so it goes with its last descriptor.
//! It only grows at its end, and snapshots share the contents of a file that did not change.

use std::{
    collections::BTreeMap,
    fs::{File, Metadata},
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::{FileExt, FileTypeExt, MetadataExt},
    },
    path::Path,
};

use rustix::fs::{OFlags, copy_file_range, readlinkat};
use serde::{Deserialize, Serialize};

use super::wire::{Bytes, Span};
use crate::tree::{self, Mounts, Walk};

/// Whole blocks can be shared with a reflink, and freed with a hole.
pub(super) const BLOCK: u64 = 4096;
const CHUNK: u64 = 128 << 10;

/// A tree's entries by path, so each folder comes before what it holds. The root's path is empty.
pub(super) type Listing = BTreeMap<Bytes, Saved>;
pub(super) type Xattrs = BTreeMap<Bytes, Bytes>;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Saved {
    pub(super) kind: SavedKind,
    /// Entries with the same one are hard links.
    pub(super) inode: u64,
    pub(super) mode: u32,
    pub(super) accessed: (i64, i64),
    pub(super) modified: (i64, i64),
    pub(super) attributes: Xattrs,
    /// Its user and group, in a tree that can have several.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) owner: Option<(u32, u32)>,
    /// In the root of an image: whether this folder shows nothing of the image's.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) is_opaque: bool,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) enum SavedKind {
    Folder,
    File(Extents),
    Link(Bytes),
    Fifo,
    Socket,
    /// How an overlay's upper layer says that an entry was removed.
    Whiteout,
    /// A grant, which is no part of a snapshot.
    #[default]
    Mount,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Extents {
    pub(super) size: u64,
    /// The parts of the file that are no holes.
    pub(super) extents: Vec<Span>,
    /// Where those lie in the archive, one after the other.
    pub(super) stored: Span,
    /// The image's file that has them instead.
    #[serde(skip)]
    original: Option<Bytes>,
}

impl Saved {
    /// The contents and the attributes are left empty.
    pub(super) fn of(entry: &File, status: &Metadata, has_owners: bool) -> io::Result<Self> {
        Ok(Self {
            kind: SavedKind::of(entry, status)?,
            inode: status.ino(),
            mode: status.mode() & 0o7777,
            accessed: (status.atime(), status.atime_nsec()),
            modified: (status.mtime(), status.mtime_nsec()),
            owner: has_owners.then(|| (status.uid(), status.gid())),
            ..Self::default()
        })
    }
}

impl SavedKind {
    /// A file's contents are left empty.
    pub(super) fn of(entry: &File, status: &Metadata) -> io::Result<Self> {
        Ok(match status.file_type() {
            kind if kind.is_dir() => Self::Folder,
            kind if kind.is_file() => Self::File(Extents::default()),
            kind if kind.is_symlink() => {
                Self::Link(Bytes(readlinkat(entry, c"", [])?.into_bytes()))
            }
            kind if kind.is_fifo() => Self::Fifo,
            kind if kind.is_socket() => Self::Socket,
            kind if kind.is_char_device() && status.rdev() == 0 => Self::Whiteout,
            _ => return Err(io::Error::other("it is a device")),
        })
    }
}

/// Opens a file or a folder, and leaves its times alone. A FIFO in its place does not block.
pub(super) fn open_entry(top: impl AsFd, path: &Path, access: OFlags) -> io::Result<File> {
    let flags = access | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::NOATIME;
    tree::open(top, path, flags, Mounts::Refuse).map(File::from)
}

/// A handle on the entry itself, or `None` if something is mounted on it.
pub(super) fn locate(folder: impl AsFd, name: &Path) -> io::Result<Option<File>> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW;
    match tree::open(folder, name, flags, Mounts::Refuse) {
        Err(error) if error.kind() == io::ErrorKind::CrossesDevices => Ok(None),
        result => Ok(Some(result?.into())),
    }
}

/// Runs `work` on a walk of `root`, and adds to its error the path that it has come to.
pub(super) fn walking<T>(
    root: impl AsFd,
    work: impl FnOnce(&mut Walk) -> io::Result<T>,
) -> io::Result<T> {
    let top = open_entry(root, "".as_ref(), OFlags::DIRECTORY)?;
    let mut walk = Walk::over(&top, tree::read_names(&top)?)?;
    work(&mut walk).map_err(super::at(&walk.path))
}

pub(super) fn enter(walk: &mut Walk, name: &Path) -> io::Result<()> {
    walk.enter(open_entry(&walk.folder, name, OFlags::DIRECTORY)?.into())
}

/// The extended attributes that a sandbox or its overlays can set.
pub(super) fn attributes(file: &File) -> io::Result<Xattrs> {
    let mut found = Xattrs::new();
    tree::each_attribute(file.as_fd(), tree::is_owners_attribute, |name, value| {
        found.insert(Bytes(name.into()), Bytes(value.into()));
        Ok(())
    })?;
    Ok(found)
}

fn extents(file: &File, size: u64) -> io::Result<Vec<Span>> {
    let (mut extents, mut end) = (Vec::new(), 0);
    while let Some(data) = tree::next_data(file, end)?.filter(|data| data.start < size) {
        end = data.end.clamp(data.start, size);
        let (start, length) = (data.start, end - data.start);
        extents.push(Span { start, length });
    }
    Ok(extents)
}

impl Extents {
    pub(super) fn in_image(file: &File, path: &Bytes) -> io::Result<Self> {
        let size = file.metadata()?.len();
        Ok(Self {
            size,
            extents: extents(file, size)?,
            stored: Span::default(),
            original: Some(path.clone()),
        })
    }

    /// Each extent, with its place in the archive or in the original.
    fn pieces(&self) -> impl Iterator<Item = (Span, u64)> {
        self.extents.iter().scan(self.stored.start, |next, extent| {
            *next += extent.length;
            match self.original {
                Some(_) => Some((*extent, extent.start)),
                None => Some((*extent, *next - extent.length)),
            }
        })
    }
}

/// The kernel makes a reflink where it can.
fn copy(from: &File, mut source: u64, to: &File, mut target: u64, length: u64) -> io::Result<()> {
    let end = source + length;
    while source < end {
        let rest = (end - source) as usize;
        let copied = copy_file_range(from, Some(&mut source), to, Some(&mut target), rest);
        if !matches!(copied, Ok(1..)) {
            break;
        }
    }
    let mut buffer = vec![0; CHUNK.min(end - source) as usize];
    while source < end {
        let length = CHUNK.min(end - source);
        from.read_exact_at(&mut buffer[..length as usize], source)?;
        to.write_all_at(&buffer[..length as usize], target)?;
        (source, target) = (source + length, target + length);
    }
    Ok(())
}

pub(super) struct Archive {
    pub(super) file: File,
    /// The part that may still be written.
    pub(super) free: Span,
    /// The sandbox's image as it was at the launch, for a rollback of its root.
    pub(super) image: Option<OwnedFd>,
}

impl Archive {
    fn original(&self, contents: &Extents) -> io::Result<Option<File>> {
        let original = self.image.as_ref().zip(contents.original.as_ref());
        (original.map(|(image, path)| open_entry(image, path.as_path(), OFlags::RDONLY)))
            .transpose()
    }

    fn reserve(&mut self, length: u64) -> io::Result<Span> {
        let (start, length) = (self.free.start, length.next_multiple_of(BLOCK));
        let left = self.free.length.checked_sub(length);
        self.free.length = left.ok_or(io::ErrorKind::FileTooLarge)?;
        self.free.start += length;
        Ok(Span { start, length })
    }

    pub(super) fn store(&mut self, file: &File) -> io::Result<Extents> {
        let size = file.metadata()?.len();
        let extents = extents(file, size)?;
        let contents = Extents {
            stored: self.reserve(extents.iter().map(|extent| extent.length).sum())?,
            size,
            extents,
            original: None,
        };
        for (extent, place) in contents.pieces() {
            copy(file, extent.start, &self.file, place, extent.length)?;
        }
        Ok(contents)
    }

    /// `file` must be empty.
    pub(super) fn fetch(&self, contents: &Extents, file: &File) -> io::Result<()> {
        let original = self.original(contents)?;
        let source = original.as_ref().unwrap_or(&self.file);
        for (extent, place) in contents.pieces() {
            copy(source, place, file, extent.start, extent.length)?;
        }
        file.set_len(contents.size)
    }

    /// Times prove nothing, since a write through a mapping leaves them alone.
    pub(super) fn matches(&self, contents: &Extents, file: &File) -> io::Result<bool> {
        let size = file.metadata()?.len();
        if size != contents.size || extents(file, size)? != contents.extents {
            return Ok(false);
        }
        let original = self.original(contents)?;
        let source = original.as_ref().unwrap_or(&self.file);
        let [mut ours, mut theirs] = [(); 2].map(|()| vec![0; CHUNK.min(size) as usize]);
        for (extent, place) in contents.pieces() {
            for done in (0..extent.length).step_by(CHUNK as usize) {
                let length = CHUNK.min(extent.length - done) as usize;
                source.read_exact_at(&mut ours[..length], place + done)?;
                file.read_exact_at(&mut theirs[..length], extent.start + done)?;
                if ours[..length] != theirs[..length] {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    pub(super) fn store_listing(&mut self, listing: &Listing) -> io::Result<Span> {
        let mut text = serde_json::to_vec(listing)?;
        let span = self.reserve(text.len() as u64)?;
        text.resize(span.length as usize, b' ');
        self.file.write_all_at(&text, span.start).map(|()| span)
    }

    pub(super) fn listing(&self, span: Span) -> io::Result<Listing> {
        let mut text = vec![0; span.length as usize];
        self.file.read_exact_at(&mut text, span.start)?;
        Ok(serde_json::from_slice(&text)?)
    }
}
