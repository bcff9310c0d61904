//! The supervisor's account of an archive: which of its parts some snapshot still needs.

use std::{
    collections::HashMap,
    fs::File,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use rustix::fs::{FallocateFlags, Mode, OFlags, fallocate, openat};

use crate::files::worker::wire::{Captured, Span};

pub(super) struct SnapshotStore {
    file: File,
    /// How many bytes it may hold.
    pub(super) capacity: u64,
    /// How often each part is used.
    uses: HashMap<Span, usize>,
}

/// A file with no name, on the file system of `folder`.
pub(super) fn nameless_file(folder: impl AsFd) -> rustix::io::Result<OwnedFd> {
    let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
    openat(folder, c".", flags, Mode::RUSR | Mode::WUSR)
}

fn spans(trees: &[Captured]) -> impl Iterator<Item = Span> {
    (trees.iter()).flat_map(|tree| tree.contents.iter().copied().chain([tree.listing]))
}

impl SnapshotStore {
    pub(super) fn new(file: OwnedFd, capacity: u64) -> Self {
        Self {
            file: file.into(),
            capacity,
            uses: HashMap::new(),
        }
    }

    /// The part that the next snapshot may fill.
    pub(super) fn free(&self) -> Span {
        let ends = self.uses.keys().map(|span| span.start + span.length);
        let used = self.uses.keys().map(|span| span.length).sum();
        Span {
            start: ends.max().unwrap_or(0),
            length: self.capacity.saturating_sub(used),
        }
    }

    pub(super) fn keep(&mut self, trees: &[Captured]) {
        spans(trees).for_each(|span| *self.uses.entry(span).or_default() += 1);
    }

    /// Frees what only `trees` used.
    pub(super) fn release(&mut self, trees: &[Captured]) {
        for span in spans(trees) {
            match self.uses.get_mut(&span) {
                Some(uses @ 2..) => *uses -= 1,
                _ => {
                    self.uses.remove(&span);
                    // Where there are no holes, the room comes back when the sandbox ends.
                    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                    let _ = fallocate(&self.file, flags, span.start, span.length);
                }
            }
        }
    }

    /// Drops what was written for a snapshot that was never kept.
    pub(super) fn trim(&self) {
        // What stays would be written over.
        let _ = self.file.set_len(self.free().start);
    }
}

impl AsFd for SnapshotStore {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
