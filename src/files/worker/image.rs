//! The root of a sandbox in an image. That overlay can't be replaced while the sandbox runs, so it
//! is copied and restored through its mount.
//!
//! An overlay never shows an entry of its lower layers again once that has been changed or removed.
//! So what it still shows of the image is right for every snapshot, and only the paths in its upper
//! layer need a look. What a rollback brings back of the image becomes a copy there.

use std::{
    collections::{BTreeMap, HashSet},
    io,
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
};

use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
};
use rustix::{
    fs::{CWD, OFlags},
    mount::{OpenTreeFlags, open_tree},
};

use super::{
    archive::{
        BLOCK, Extents, Listing, Saved, SavedKind, attributes, enter, locate, open_entry, walking,
    },
    capture::add_weight,
    wire::Bytes,
};
use crate::{files::workspace::layer::is_opaque, tree};

/// The paths in an upper layer, and whether each hides all that the image has there and below.
pub(super) struct Touched(BTreeMap<Bytes, bool>);

impl Touched {
    /// What the launch `made` counts too. Some of it lies in a layer that only the sandbox has, so
    /// every snapshot must hold it.
    pub(super) fn in_layer(upper: impl AsFd, made: &[Bytes]) -> io::Result<Self> {
        let (mut found, mut weight) = (BTreeMap::new(), 0);
        walking(upper, |walk| {
            while let Some((name, status)) = walk.next_entry()? {
                let (path, mut hides) = (Bytes::of(&walk.path), true);
                if tree::is_folder(&status) {
                    let folder = open_entry(&walk.folder, name.as_ref(), OFlags::DIRECTORY)?;
                    hides = is_opaque(folder.as_fd())?;
                    walk.enter(folder.into())?;
                }
                weight = add_weight(weight, &path, &Saved::default())?;
                found.insert(path, hides);
            }
            Ok(())
        })?;
        for path in made.iter().flat_map(|it| it.as_path().strip_prefix("/")) {
            for way in path.ancestors().filter(|it| it.parent().is_some()) {
                found.entry(Bytes::of(way)).or_insert(way == path);
            }
        }
        Ok(Self(found))
    }

    pub(super) fn contains(&self, path: &Path) -> bool {
        self.0.contains_key(&Bytes::of(path))
    }

    /// Adds what only the upper layer tells to a listing of the merged tree.
    pub(super) fn annotate(&self, listing: &mut Listing) {
        let removed = Saved {
            kind: SavedKind::Whiteout,
            ..Saved::default()
        };
        for (path, &hides) in &self.0 {
            let entry = listing.entry(path.clone());
            entry.or_insert_with(|| removed.clone()).hides_image = hides;
        }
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
                let is_lost = walk.path.parent().is_some_and(|it| hidden.contains(it));
                let Some(hides) = is_lost.then_some(true).or(self.0.get(&path).copied()) else {
                    continue;
                };
                if listing.get(&path).is_some_and(|saved| saved.hides_image) {
                    continue;
                }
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

/// The least room that these entries take on disk.
pub(super) fn size(listing: &Listing) -> u64 {
    let mut counted = HashSet::new();
    let size = |entry: &Saved| match &entry.kind {
        SavedKind::File(contents) if counted.insert(entry.inode) => {
            let lengths = contents.extents.iter().map(|extent| extent.length);
            lengths.sum::<u64>().next_multiple_of(BLOCK)
        }
        _ => 0,
    };
    listing.values().map(size).sum()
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
