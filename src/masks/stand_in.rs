//! What the sandbox sees in place of a masked entry.

use std::time::UNIX_EPOCH;

use isolate::StandIn;

use crate::plain_file::Stamp;

/// A file or folder that archives, copies and git take as they would the real one.
pub(super) fn like(entry: &Stamp, contents: Vec<u8>) -> StandIn {
    StandIn {
        contents,
        mode: entry.mode & (libc::S_IFMT | 0o777) | 0o400,
        modified: (entry.modified.duration_since(UNIX_EPOCH)).unwrap_or_default(),
    }
}

/// A program that opens it gets an error, and never takes the entry for empty or gone.
pub(super) fn closed(entry: &Stamp) -> StandIn {
    StandIn {
        mode: entry.mode & libc::S_IFMT,
        ..like(entry, Vec::new())
    }
}
