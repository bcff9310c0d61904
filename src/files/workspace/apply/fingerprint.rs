//! Names what a change would put on the host, so that an approval covers that and nothing else.

use std::{
    fs::File,
    io,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::fs::FileExt,
    },
    path::Path,
};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::select::PRIVILEGED;
use crate::{
    files::workspace::{Entry, Kind},
    tree,
};

const BLOCK: usize = 4096;
const CHUNK: usize = 32 * BLOCK;

/// A hash of an entry's kind, mode, target and contents, or of there being no entry.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Fingerprint([u8; 32]);

impl Fingerprint {
    /// `entry` is what was found at `path`, below `top`.
    pub(super) fn of(top: BorrowedFd, path: &Path, entry: Option<&Entry>) -> io::Result<Self> {
        let mut hash = Sha256::new();
        if let Some(entry) = entry {
            hash.update([entry.kind as u8]);
            let dropped_on_host = match entry.kind {
                Kind::Folder => 0,
                _ => PRIVILEGED,
            };
            hash.update((entry.mode & !dropped_on_host).to_le_bytes());
            hash.update(entry.size.to_le_bytes());
            if let Some(target) = &entry.target {
                hash.update(target.as_encoded_bytes());
            }
            if entry.kind == Kind::File {
                add_contents(&mut hash, &tree::open_file(top, path)?, entry.size)?;
            }
        }
        Ok(Self(hash.finalize().into()))
    }

    /// That of the entry at `path`, if it had `mode`.
    pub(super) fn at(top: BorrowedFd, path: &Path, mode: u32) -> io::Result<Self> {
        let (parent, name) = tree::open_parent(top, path)?;
        let status = tree::look(&parent, name)?.ok_or(Errno::NOENT)?;
        let entry = Entry::read(parent.as_fd(), name, &status)?;
        Self::of(top, path, Some(&Entry { mode, ..entry }))
    }
}

/// Blocks of zeros are left out: a hole costs no time, and a copy may have its holes elsewhere.
fn add_contents(hash: &mut Sha256, file: &File, size: u64) -> io::Result<()> {
    let (mut buffer, mut offset) = (vec![0; size.min(CHUNK as u64) as usize], 0);
    while let Some(data) = tree::next_data(file, offset)?.filter(|data| data.start < size) {
        offset = data.start - data.start % BLOCK as u64;
        while offset < data.end.min(size) {
            let chunk = &mut buffer[..(size - offset).min(CHUNK as u64) as usize];
            file.read_exact_at(chunk, offset)?;
            for block in chunk.chunks(BLOCK) {
                if block != &[0; BLOCK][..block.len()] {
                    hash.update(offset.to_le_bytes());
                    hash.update(block);
                }
                offset += block.len() as u64;
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn written(size: u64, parts: &[(u64, &[u8])]) -> Fingerprint {
        let folder = tempfile::tempdir().unwrap();
        let file = File::create(folder.path().join("file")).unwrap();
        file.set_len(size).unwrap();
        for (offset, bytes) in parts {
            file.write_all_at(bytes, *offset).unwrap();
        }
        let top = File::open(folder.path()).unwrap();
        Fingerprint::at(top.as_fd(), "file".as_ref(), 0).unwrap()
    }

    #[test]
    fn bytes_and_their_places_count_and_holes_do_not() {
        let (size, zeros) = (1_000_001, &vec![0; 900_000][..]);
        let sparse = written(size, &[(size - 1, b"a")]);
        assert!(sparse == written(size, &[(5, zeros), (size - 1, b"a")]));
        assert!(sparse != written(size, &[(size - 1, b"b")]));
        assert!(sparse != written(size + 1, &[(size - 1, b"a")]));
        assert!(written(size, &[(0, b"a")]) != written(size, &[(BLOCK as u64, b"a")]));
    }
}
