//! The supervisor's account of an archive: which of its parts some mark still needs.

use std::{
    collections::HashMap,
    fs::File,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use rustix::fs::{FallocateFlags, fallocate};

use crate::files::worker::wire::{Captured, Span};

pub(super) struct Vault {
    file: File,
    /// How many bytes it may hold.
    pub(super) capacity: u64,
    /// How often each part is used.
    uses: HashMap<Span, usize>,
}

fn spans(trees: &[Captured]) -> impl Iterator<Item = Span> {
    trees
        .iter()
        .flat_map(|tree| tree.contents.iter().copied().chain([tree.listing]))
}

impl Vault {
    pub(super) fn new(file: OwnedFd, capacity: u64) -> Self {
        Self {
            file: file.into(),
            capacity,
            uses: HashMap::new(),
        }
    }

    /// The part that the next mark may fill.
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

    /// Drops what was written for a mark that was never kept.
    pub(super) fn trim(&self) {
        // What stays would be written over.
        let _ = self.file.set_len(self.free().start);
    }
}

impl AsFd for Vault {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
