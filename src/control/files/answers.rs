//! Checks what the process inside says, since the workload may have taken its place. So a client
//! gets only what its call can have as an answer, and no more than it asked for.

use std::path::PathBuf;

use launch::escaped;
use nix::errno::Errno;

use super::wire::{Call, Descent, Entry, EntryKind, FileCall, FileError, Name};
use crate::control::Reply;

const MAX_BYTES: u64 = 4 << 30;
const MAX_ENTRIES: u64 = 1_000_000;
const MAX_REASON: usize = 200;

pub(in crate::control) struct Answers<'a> {
    call: &'a FileCall,
    descent: Descent,
    last: Option<PathBuf>,
    takes_data: bool,
    bytes: u64,
    entries: u64,
}

pub(super) fn garbled() -> FileError {
    FileError::new(Errno::EPROTO, "its process inside gave a garbled answer")
}

fn tame(reason: &str) -> String {
    escaped(&reason[..reason.floor_char_boundary(MAX_REASON)])
}

impl<'a> Answers<'a> {
    pub(in crate::control) fn to(call: &'a FileCall) -> Self {
        Self {
            call,
            descent: match call.call {
                Call::List => Descent::below_top(),
                _ => Descent::default(),
            },
            last: None,
            takes_data: call.call == Call::Read,
            bytes: 0,
            entries: 0,
        }
    }

    /// The reply to pass on, with its `size` raw bytes. `None` when the call has succeeded.
    pub(in crate::control) fn check(
        &mut self,
        reply: Reply,
        size: usize,
    ) -> Result<Option<Reply>, FileError> {
        let needs_entry = matches!(self.call.call, Call::Stat | Call::Download);
        match (reply, size) {
            (Reply::Data, 1..) if self.takes_data => self.count(size).map(|()| Some(Reply::Data)),
            (Reply::Entry(entry), 0) => self.entry(entry).map(|it| Some(Reply::Entry(it))),
            (Reply::FileDone { error: Some(it) }, 0) => Err(FileError {
                path: it.path.filter(Name::is_possible),
                ..FileError::new(Errno::from_raw(it.errno), tame(&it.message))
            }),
            (Reply::FileDone { .. }, 0) if self.last.is_some() || !needs_entry => Ok(None),
            _ => Err(garbled()),
        }
    }

    fn entry(&mut self, entry: Entry) -> Result<Entry, FileError> {
        let deepest = match self.call.call {
            Call::Stat => 0,
            Call::List => self.call.depth.unwrap_or(1),
            Call::Download => usize::MAX,
            _ => return Err(garbled()),
        };
        let depth = self.descent.admit(&entry).filter(|&it| it <= deepest);
        // In ascending order no name comes twice, first for a link and then for a folder.
        let last = self.last.replace(entry.path.to_path_buf());
        let (Some(depth), true) = (depth, last < self.last) else {
            return Err(garbled());
        };
        if self.call.call == Call::List {
            let target = entry.target.as_ref().map_or(0, |it| it.bytes().len());
            self.count(entry.path.bytes().len() + target)?;
        }
        self.takes_data = self.call.call == Call::Download && entry.kind == EntryKind::File;
        self.entries += u64::from(depth > 0);
        match self.call.max_entries.unwrap_or(MAX_ENTRIES) {
            most if self.entries > most => Err(FileError::new(
                Errno::EFBIG,
                format!("More entries than max_entries={most}"),
            )),
            _ => Ok(Entry {
                mode: entry.mode & 0o7777,
                modified: entry.modified.or(Some(0.0)),
                error: entry.error.as_deref().map(tame),
                ..entry
            }),
        }
    }

    fn count(&mut self, size: usize) -> Result<(), FileError> {
        self.bytes += size as u64;
        match self.call.max_bytes.unwrap_or(MAX_BYTES) {
            _ if self.call.length.is_some_and(|it| self.bytes > it) => Err(garbled()),
            most if self.bytes > most => Err(FileError::new(
                Errno::EFBIG,
                format!("Larger than max_bytes={most}"),
            )),
            _ => Ok(()),
        }
    }
}
