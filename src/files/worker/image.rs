//! The root of a sandbox in an image. That overlay can't be replaced while the sandbox runs, so it
//! is copied and restored through its mount.
//!
//! An overlay never shows an entry of its lower layers again once that has been changed or removed.
//! So what it still shows of the image is right for every snapshot, and only the paths in its upper
//! layer need a look. What a rollback brings back of the image becomes a copy there.

use std::{
    collections::HashSet,
    fs::File,
    io,
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
};

use isolate::sys::folder::ENTRY_BYTES;
use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
};
use rustix::{
    fs::{CWD, OFlags},
    io::Errno,
    mount::{OpenTreeFlags, open_tree},
};

use super::{
    archive::{
        BLOCK, Extents, Listing, Saved, SavedKind, attributes, enter, locate, open_entry, walking,
    },
    capture::add_weight,
    wire::Bytes,
};
use crate::{
    files::workspace::layer::is_opaque,
    tree::{self, Mounts},
};

/// The changes to a root. They are looked up one by one, since a rollback must cope with any number.
pub(super) struct Touched<'a> {
    pub(super) upper: &'a OwnedFd,
    /// What the launch made counts too. Some of it lies in a layer that only the sandbox has, so
    /// every snapshot must hold it.
    pub(super) made: &'a [Bytes],
}

impl Touched<'_> {
    /// `None` if `path` is as in the image. Else, whether all that the image has below it is hidden.
    fn look(&self, path: &Path) -> io::Result<Option<bool>> {
        let is_on_way = |made: &Bytes| {
            (made.as_path().strip_prefix("/")).is_ok_and(|made| made.starts_with(path))
        };
        let handle = tree::open(
            self.upper,
            path,
            OFlags::PATH | OFlags::NOFOLLOW,
            Mounts::Refuse,
        );
        match handle.map(File::from) {
            Ok(entry) if entry.metadata()?.is_dir() => {
                is_opaque(tree::open_folder(entry, ".")?.as_fd()).map(Some)
            }
            Ok(_) => Ok(Some(true)),
            Err(error)
                if matches!(
                    Errno::from_io_error(&error),
                    Some(Errno::NOENT | Errno::NOTDIR | Errno::LOOP)
                ) =>
            {
                Ok(self.made.iter().any(is_on_way).then_some(false))
            }
            Err(error) => Err(error),
        }
    }

    /// Whether a walk of a tree can pass over `path`, which it can only in a root.
    pub(super) fn spares(touched: Option<&Self>, path: &Path) -> io::Result<bool> {
        touched.map_or(Ok(false), |it| Ok(it.look(path)?.is_none()))
    }

    /// Adds what only the upper layer tells to a listing of the merged tree, which has this `weight`.
    pub(super) fn annotate(&self, listing: &mut Listing, mut weight: usize) -> io::Result<()> {
        let removed = Saved {
            kind: SavedKind::Whiteout,
            ..Saved::default()
        };
        walking(self.upper, |walk| {
            while let Some(name) = walk.next_name()? {
                let path = Bytes::of(&walk.path);
                match listing.get_mut(&path) {
                    Some(entry) if entry.kind == SavedKind::Folder => {
                        enter(walk, name.as_ref())?;
                        entry.is_opaque = is_opaque(walk.folder.as_fd())?;
                    }
                    Some(_) => {}
                    None => {
                        weight = add_weight(weight, &path, &removed)?;
                        listing.insert(path, removed.clone());
                    }
                }
            }
            Ok(())
        })
    }

    /// Turns a snapshot's listing into all that a rollback has to see to, by adding the entries of
    /// the image that showed then and have been changed or removed since.
    pub(super) fn complete(
        &self,
        listing: &mut Listing,
        image: Option<&OwnedFd>,
    ) -> io::Result<()> {
        image.map_or(Ok(()), |image| self.add_originals(listing, image))?;
        listing.retain(|_, entry| entry.kind != SavedKind::Whiteout);
        Ok(())
    }

    fn add_originals(&self, listing: &mut Listing, image: &OwnedFd) -> io::Result<()> {
        // The folders in which the overlay shows nothing of the image any more.
        let mut hidden = HashSet::<PathBuf>::new();
        walking(image, |walk| {
            while let Some(name) = walk.next_name()? {
                let (name, path) = (Path::new(&name), Bytes::of(&walk.path));
                let hid = |saved: &Saved| saved.kind != SavedKind::Folder || saved.is_opaque;
                let found = match walk.path.parent() {
                    _ if listing.get(&path).is_some_and(hid) => continue,
                    Some(folder) if hidden.contains(folder) => Some(true),
                    _ => self.look(&walk.path)?,
                };
                let Some(hides) = found else {
                    continue;
                };
                let entry = original(&walk.folder, name, &path)?;
                if entry.kind == SavedKind::Folder {
                    hidden.extend(hides.then(|| walk.path.clone()));
                    enter(walk, name)?;
                }
                listing.entry(path).or_insert(entry);
            }
            Ok(())
        })
    }
}

fn original(folder: impl AsFd, name: &Path, path: &Bytes) -> io::Result<Saved> {
    let handle = locate(&folder, name)?.ok_or(io::ErrorKind::CrossesDevices)?;
    let status = handle.metadata()?;
    let mut entry = Saved::of(&handle, &status, true)?;
    // No entry of a snapshot may pass for a hard link to this one.
    entry.inode = !entry.inode;
    if status.is_dir() || status.is_file() {
        let file = open_entry(folder, name, OFlags::RDONLY)?;
        entry.attributes = attributes(&file)?;
        if let SavedKind::File(contents) = &mut entry.kind {
            *contents = Extents::in_image(&file, path)?;
        }
    }
    Ok(entry)
}

/// About what these entries count against `--disk`.
pub(super) fn size(listing: &Listing) -> u64 {
    let size = |entry: &Saved| match &entry.kind {
        SavedKind::File(contents) => contents.extents.iter().map(|it| it.length).sum(),
        SavedKind::Folder => BLOCK,
        _ => 0,
    };
    let mut counted = HashSet::new();
    let entries = listing.values().filter(|it| counted.insert(it.inode));
    entries
        .map(|it| size(it).next_multiple_of(BLOCK).max(ENTRY_BYTES))
        .sum()
}

/// The sandbox's root with nothing mounted on it, so that what a grant covers is seen to as well.
pub(super) fn bare_root() -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    Ok(open_tree(CWD, c"/", flags)?)
}

/// The image's `layers`, which lie in the working folder, as one tree that can only be read. It
/// moves this process to a mount namespace of its own.
pub(super) fn open_image(layers: &[String]) -> io::Result<Option<OwnedFd>> {
    let Some(lowest) = layers.first() else {
        return Ok(None);
    };
    // The kernel makes no overlay of one layer.
    if layers.len() > 1 {
        unshare(CloneFlags::CLONE_NEWNS)?;
        let top_down = Vec::from_iter(layers.iter().rev().map(String::as_str));
        let options = format!("userxattr,lowerdir={}", top_down.join(":"));
        let (kind, flags) = (Some("overlay"), MsFlags::MS_RDONLY);
        mount(kind, lowest.as_str(), kind, flags, Some(options.as_str()))?;
    }
    tree::open_folder(CWD, lowest).map(Some)
}
