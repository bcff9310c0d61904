//! What the sandbox sees in place of a masked entry.

use std::time::{Duration, UNIX_EPOCH};

use crate::plain_file::Stamp;

/// It is always read-only. The default one can't be opened.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct StandIn {
    /// For a link, its target. A link that is masked itself has none, and gets a file.
    pub(crate) contents: Vec<u8>,
    /// With the type of the entry that it stands for.
    pub(crate) mode: u32,
    pub(crate) modified: Duration,
}

impl StandIn {
    /// A file or folder that archives, copies and git take as they would the real one.
    pub(super) fn like(entry: &Stamp, contents: Vec<u8>) -> Self {
        Self {
            contents,
            mode: entry.mode & (libc::S_IFMT | 0o777) | 0o400,
            modified: (entry.modified.duration_since(UNIX_EPOCH)).unwrap_or_default(),
        }
    }

    /// A program that opens it gets an error, and never takes the entry for empty or gone.
    pub(super) fn closed(entry: &Stamp) -> Self {
        Self {
            mode: entry.mode & libc::S_IFMT,
            ..Self::like(entry, Vec::new())
        }
    }

    pub(crate) fn is_folder(&self) -> bool {
        self.mode & libc::S_IFMT == libc::S_IFDIR
    }

    pub(super) fn is_closed(&self) -> bool {
        self.mode & 0o777 == 0
    }
}
