//! Copies a tree into the archive, apart from what is mounted in it.

use std::{
    collections::HashMap,
    io,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    path::Path,
};

use rustix::fs::OFlags;

use super::{
    archive::{Archive, Listing, Saved, SavedKind, attributes, enter, locate, open_entry, walking},
    image::Touched,
    wire::{Bytes, Captured, Span},
};

/// These two bound the worker's time and memory.
const MAX_PATH: usize = 16 << 10;
const MAX_LISTING: usize = 256 << 20;

struct Capture<'a> {
    archive: &'a mut Archive,
    earlier: Listing,
    has_owners: bool,
    /// The entries that have further names, by inode.
    linked: HashMap<u64, Saved>,
}

/// Files that are as in the `earlier` listing take no more room. Of an image's root, only what is
/// `touched` is copied.
pub(super) fn capture(
    archive: &mut Archive,
    root: &OwnedFd,
    earlier: Option<Span>,
    has_owners: bool,
    touched: Option<&Touched>,
) -> io::Result<Captured> {
    let mut capture = Capture {
        earlier: earlier.map_or(Ok(Listing::new()), |span| archive.listing(span))?,
        archive,
        has_owners,
        linked: HashMap::new(),
    };
    let top = capture.entry(root.as_fd(), ".".as_ref(), &Bytes::default())?;
    let (mut listing, mut weight) = (Listing::from([(Bytes::default(), top)]), 0);
    walking(root, |walk| {
        while let Some(name) = walk.next_name()? {
            if Touched::spares(touched, &walk.path)? {
                continue;
            }
            let path = Bytes::of(&walk.path);
            let entry = capture.entry(walk.folder.as_fd(), name.as_ref(), &path)?;
            weight = add_weight(weight, &path, &entry)?;
            if entry.kind == SavedKind::Folder {
                enter(walk, name.as_ref())?;
            }
            listing.insert(path, entry);
        }
        Ok(())
    })?;
    touched.map_or(Ok(()), |it| it.annotate(&mut listing, weight))?;
    let contents = listing.values().filter_map(|entry| match &entry.kind {
        SavedKind::File(contents) if contents.stored.length > 0 => Some(contents.stored),
        _ => None,
    });
    Ok(Captured {
        contents: contents.collect(),
        listing: archive.store_listing(&listing)?,
    })
}

/// The weight of a listing with one entry more, if that is within the bounds.
pub(super) fn add_weight(weight: usize, path: &Bytes, entry: &Saved) -> io::Result<usize> {
    let weight = weight + path.0.len() + entry.weight();
    if path.0.len() > MAX_PATH || weight > MAX_LISTING {
        let why = "there are too many files, or they are nested too deeply";
        return Err(io::Error::other(why));
    }
    Ok(weight)
}

impl Saved {
    /// Roughly the memory that it takes.
    fn weight(&self) -> usize {
        let size = |(name, value): (&Bytes, &Bytes)| name.0.len() + value.0.len();
        let attributes: usize = self.attributes.iter().map(size).sum();
        let rest = match &self.kind {
            SavedKind::File(contents) => size_of_val(&contents.extents[..]),
            SavedKind::Link(target) => target.0.len(),
            _ => 0,
        };
        size_of::<Self>() + attributes + rest
    }
}

impl Capture<'_> {
    fn entry(&mut self, folder: BorrowedFd, name: &Path, path: &Bytes) -> io::Result<Saved> {
        let Some(handle) = locate(folder, name)? else {
            return Ok(Saved::default());
        };
        let status = handle.metadata()?;
        if let Some(entry) = self.linked.get(&status.ino()) {
            return Ok(entry.clone());
        }
        let mut entry = Saved::of(&handle, &status, self.has_owners)?;
        if status.is_dir() || status.is_file() {
            let file = open_entry(folder, name, OFlags::RDONLY)?;
            entry.attributes = attributes(&file)?;
            if let SavedKind::File(contents) = &mut entry.kind {
                *contents = match self.earlier.get(path).map(|entry| &entry.kind) {
                    Some(SavedKind::File(known)) if self.archive.matches(known, &file)? => {
                        known.clone()
                    }
                    _ => self.archive.store(&file)?,
                };
            }
        }
        if status.nlink() > 1 && !status.is_dir() {
            self.linked.insert(entry.inode, entry.clone());
        }
        Ok(entry)
    }
}
