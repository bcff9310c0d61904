//! git's index, in versions 2 to 4: which paths are tracked, and with what contents.

use std::{fs::File, io::ErrorKind, path::Path};

use sha2::{Digest, Sha256};

use super::{
    common_of, config,
    objects::{hex, take_offset},
};
use crate::plain_file;

/// About two million paths.
const MAX_BYTES: u64 = 256 << 20;
const MAX_PATH: usize = libc::PATH_MAX as usize;

pub(crate) struct Index {
    /// A split index has a second file, whose entries the first may overrule.
    files: Vec<Vec<u8>>,
    id_length: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Tracked {
    pub(crate) id: Vec<u8>,
    pub(crate) mode: u32,
    /// That of the file in the checkout when it was added, or zero.
    pub(crate) size: u32,
    /// False in a conflict, or if another entry may overrule this one.
    pub(crate) is_certain: bool,
}

impl Index {
    pub(super) fn read(folder: &Path, id_length: usize) -> Option<Self> {
        let files = match plain_file::read(&folder.join("index"), MAX_BYTES) {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            read => vec![read.ok()?],
        };
        let mut index = Self { files, id_length };
        if let Some(file) = index.files.first()
            && let Some(shared) = link(walk(file, id_length, |_, _| {})?, id_length)
        {
            let shared = folder.join(format!("sharedindex.{}", hex(shared)));
            let shared = plain_file::read(&shared, MAX_BYTES).ok()?;
            walk(&shared, id_length, |_, _| {})?;
            index.files.push(shared);
        }
        Some(index)
    }

    /// One file alone, in the format of the repository at `folder`.
    pub(crate) fn from_file(file: File, folder: &Path) -> Option<Self> {
        let size = Some(file.metadata().ok()?.len()).filter(|&it| it <= MAX_BYTES)?;
        let files = vec![plain_file::read_from(&file, size).ok()?];
        let settings = config::read(&common_of(folder).join("config")).unwrap_or_default();
        let id_length = super::id_length(&settings);
        Some(Self { files, id_length })
    }

    /// A hash of what is staged, without the times and inodes that git only caches. A split index
    /// has none.
    pub(crate) fn digest(&self) -> Option<[u8; 32]> {
        let mut hash = Sha256::new();
        let extensions = walk(self.files.first()?, self.id_length, |path, fields| {
            // The mode, the id and the flags.
            for part in [&fields[24..28], &fields[40..], path, b"\0"] {
                hash.update(part);
            }
        })?;
        (link(extensions, self.id_length).is_none()).then(|| hash.finalize().into())
    }

    /// Calls `visit` with each path that `is_wanted`.
    pub(crate) fn each(
        &self,
        is_wanted: impl Fn(&[u8], u32) -> bool,
        mut visit: impl FnMut(&[u8], Tracked),
    ) {
        for (number, file) in self.files.iter().enumerate() {
            walk(file, self.id_length, |path, fields| {
                let word = |at| u32::from_be_bytes(std::array::from_fn(|byte| fields[at + byte]));
                // In a split index, an entry that replaces a shared one has no path.
                if !path.is_empty() && is_wanted(path, word(24)) {
                    let stage = fields[40 + self.id_length] & 0x30;
                    let tracked = Tracked {
                        id: fields[40..40 + self.id_length].into(),
                        mode: word(24),
                        size: word(36),
                        is_certain: number == 0 && stage == 0,
                    };
                    visit(path, tracked);
                }
            });
        }
    }
}

/// Calls `visit` with each entry's path and fixed fields, and returns the extensions.
pub(super) fn walk(
    file: &[u8],
    id_length: usize,
    mut visit: impl FnMut(&[u8], &[u8]),
) -> Option<&[u8]> {
    let (&version, rest) = file.strip_prefix(b"DIRC\0\0\0")?.split_first()?;
    let (count, mut rest) = rest.split_first_chunk()?;
    (2..=4).contains(&version).then_some(())?;
    let mut path = Vec::new();
    for _ in 0..u32::from_be_bytes(*count) {
        let is_extended = rest.get(40 + id_length)? & 0x40 != 0;
        let fields = rest.split_off(..42 + id_length + 2 * usize::from(is_extended))?;
        // Version 4 stores how much to drop from the path before, and has no padding.
        let kept = match version {
            4 => (path.len() as u64).checked_sub(take_offset(&mut rest)?)?,
            _ => 0,
        };
        let length = rest.iter().position(|&byte| byte == 0)?;
        let padded = match version {
            4 => length + 1,
            _ => ((fields.len() + length + 8) & !7) - fields.len(),
        };
        path.truncate(kept as usize);
        path.extend_from_slice(&rest.split_off(..padded)?[..length]);
        (path.len() <= MAX_PATH).then(|| visit(&path, fields))?;
    }
    rest.get(..rest.len().checked_sub(id_length)?)
}

/// The id of the shared index, if this one is split.
fn link(mut extensions: &[u8], id_length: usize) -> Option<&[u8]> {
    loop {
        let name = extensions.split_off(..4)?;
        let length = u32::from_be_bytes(extensions.split_off(..4)?.try_into().ok()?);
        let body = extensions.split_off(..length as usize)?;
        if name == b"link" {
            let id = body.get(..id_length)?;
            return id.iter().any(|&it| it > 0).then_some(id);
        }
    }
}
