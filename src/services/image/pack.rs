//! Writes an overlay's upper folder as a layer. A sandbox filled it, so no link is followed.

use std::{
    collections::HashMap,
    ffi::OsStr,
    fs::File,
    io::{self, BufWriter, Read, Write},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
};

use launch::cause;
use rustix::fs::{self, FileType, Stat};
use serde::{Deserialize, Serialize};
use tar::{EntryType, Header};

use super::{
    compression::{Gzip, Hashed, PIECE},
    entries::{ATTRIBUTE, BLOCK, invalid},
    oci::{Descriptor, Digest, LAYER},
    unpack::{Budget, OPAQUE, WHITEOUT, is_kept},
};
use crate::{
    files::workspace::layer::{is_opaque, is_whiteout},
    tree::{self, Walk},
};

/// The most that a header's own fields hold of a name, and of a size or a time.
const SHORT_NAME: usize = 100;
const SMALL_NUMBER: u64 = (1 << 33) - 1;

#[derive(Serialize, Deserialize)]
pub(crate) struct Packed {
    pub(crate) blob: Descriptor,
    pub(crate) diff_id: Digest,
    pub(crate) is_empty: bool,
}

/// `left_out` has absolute paths. What a folder among them holds is still packed, and then so is
/// that folder.
pub(crate) fn layer(upper: BorrowedFd, left_out: &[PathBuf], to: File) -> io::Result<Packed> {
    let to = BufWriter::with_capacity(PIECE, Hashed::new(Gzip::new(Hashed::new(to))));
    let mut packer = Packer::new(to);
    let mut walk = Walk::of(upper)?;
    while let Some((name, status)) = walk.next_entry()? {
        let path = walk.path.clone();
        let is_left_out = left_out.iter().any(|it| it.strip_prefix("/") == Ok(&path));
        let at = |error| io::Error::other(format!("/{}: {}", tree::abridged(&path), cause(error)));
        packer
            .take(&mut walk, &name, &status, is_left_out)
            .map_err(at)?;
    }
    packer.to.write_all(&[0; 2 * BLOCK as usize])?;
    let (compressed, diff_id, _) = packer.to.into_inner()?.finish();
    let (_, digest, size) = compressed.finish()?.finish();
    let blob = Descriptor::new(&format!("{LAYER}+gzip"), digest, size);
    let is_empty = packer.budget.entries == Budget::WHOLE.entries;
    Ok(Packed {
        blob,
        diff_id,
        is_empty,
    })
}

pub(super) struct Packer<W> {
    to: W,
    /// The first name of each file that has several.
    linked: HashMap<(u64, u64), PathBuf>,
    /// The headers of the folders on the way here that are left out unless they hold something.
    waiting: Vec<(PathBuf, Vec<u8>)>,
    budget: Budget,
    pub(super) keeps_acls: bool,
}

impl<W: Write> Packer<W> {
    pub(super) fn new(to: W) -> Self {
        Self {
            to,
            linked: HashMap::new(),
            waiting: Vec::new(),
            budget: Budget::WHOLE,
            keeps_acls: true,
        }
    }

    /// Whether the file has been written under another name.
    pub(super) fn has_taken(&self, status: &Stat) -> bool {
        self.linked.contains_key(&tree::identity(status))
    }

    /// Writes the entry that `walk` is at under the walk's path, and enters it if it is a folder.
    pub(super) fn take(
        &mut self,
        walk: &mut Walk,
        name: &OsStr,
        status: &Stat,
        is_left_out: bool,
    ) -> io::Result<()> {
        let (path, folder, kind) = (
            walk.path.clone(),
            walk.folder.as_fd(),
            tree::file_type(status),
        );
        self.waiting.retain(|(folder, _)| path.starts_with(folder));
        if is_left_out && kind != FileType::Directory {
            return Ok(());
        } else if name.as_bytes().starts_with(WHITEOUT.as_bytes()) {
            return Err(invalid(
                "in an image, such a name stands for a deletion; rename it",
            ));
        } else if path.as_os_str().len() + OPAQUE.len() + 2 >= libc::PATH_MAX as usize {
            return Err(invalid("its path is too long for an image"));
        }
        // A layer can't hold a socket, but what that replaced must stay away.
        if kind == FileType::Socket || is_whiteout(folder, name, status)? {
            let marker = [WHITEOUT.as_bytes(), name.as_bytes()].concat();
            return self.put(
                &Described::marker(&path.with_file_name(OsStr::from_bytes(&marker))),
                0,
            );
        }
        let mut entry = Described::of(&path, status);
        if kind != FileType::Directory && status.st_nlink > 1 {
            let first = self
                .linked
                .entry(tree::identity(status))
                .or_insert_with(|| path.clone());
            if *first != path {
                entry.link(EntryType::Link, first.as_os_str().as_bytes());
                return self.put(&entry.finish(), 0);
            }
        }
        match kind {
            FileType::Directory => {
                let folder = tree::open_folder(folder, name)?;
                entry.name(&path.join(""));
                entry.header.set_entry_type(EntryType::Directory);
                entry.attributes(folder.as_fd(), self.keeps_acls)?;
                match is_left_out {
                    true => self.waiting.push((path.clone(), entry.finish())),
                    false => self.put(&entry.finish(), 0)?,
                }
                if is_opaque(folder.as_fd())? && !is_left_out {
                    self.put(&Described::marker(&path.join(OPAQUE)), 0)?;
                }
                walk.enter(folder)
            }
            FileType::RegularFile => {
                let (file, size) = (tree::open_file(folder, name)?, status.st_size as u64);
                entry.size(size);
                entry.attributes(file.as_fd(), self.keeps_acls)?;
                self.put(&entry.finish(), size)?;
                if io::copy(&mut file.take(size), &mut self.to)? < size {
                    return Err(invalid("it shrank while it was read"));
                }
                self.to.write_all(padding(size))
            }
            FileType::Symlink => {
                entry.link(
                    EntryType::Symlink,
                    fs::readlinkat(folder, name, Vec::new())?.as_bytes(),
                );
                self.put(&entry.finish(), 0)
            }
            FileType::Fifo => {
                entry.header.set_entry_type(EntryType::Fifo);
                self.put(&entry.finish(), 0)
            }
            _ => Ok(()),
        }
    }

    fn put(&mut self, headers: &[u8], size: u64) -> io::Result<()> {
        self.budget.spend(1, size)?;
        for (_, folder) in self.waiting.drain(..) {
            self.to.write_all(&folder)?;
        }
        self.to.write_all(headers)
    }
}

pub(crate) fn padding(size: u64) -> &'static [u8] {
    &[0; BLOCK as usize][..(size.wrapping_neg() % BLOCK) as usize]
}

/// An entry's header, and the pax records for what does not fit in that.
struct Described {
    header: Header,
    records: Vec<u8>,
    path: Vec<u8>,
}

impl Described {
    fn new(path: &Path) -> Self {
        let mut header = Header::new_ustar();
        header.set_entry_type(EntryType::Regular);
        header.set_mode(0);
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(0);
        Self {
            header,
            records: Vec::new(),
            path: path.as_os_str().as_bytes().into(),
        }
    }

    fn marker(path: &Path) -> Vec<u8> {
        Self::new(path).finish()
    }

    /// Times are in whole seconds, as in Docker's layers.
    fn of(path: &Path, status: &Stat) -> Self {
        let mut entry = Self::new(path);
        entry.header.set_mode(status.st_mode & 0o7777);
        entry.header.set_uid(status.st_uid.into());
        entry.header.set_gid(status.st_gid.into());
        match u64::try_from(status.st_mtime) {
            Ok(seconds @ ..=SMALL_NUMBER) => entry.header.set_mtime(seconds),
            _ => entry.record(b"mtime", status.st_mtime.to_string().as_bytes()),
        }
        entry
    }

    fn record(&mut self, key: &[u8], value: &[u8]) {
        let rest = key.len() + value.len() + " =\n".len();
        // The length counts its own digits.
        let digits = |length: usize| length.to_string().len();
        let length = rest + digits(rest + digits(rest));
        self.records
            .extend([format!("{length} ").as_bytes(), key, b"=", value, b"\n"].concat());
    }

    fn name(&mut self, path: &Path) {
        self.path = path.as_os_str().as_bytes().into();
    }

    fn size(&mut self, size: u64) {
        match size {
            ..=SMALL_NUMBER => self.header.set_size(size),
            _ => self.record(b"size", size.to_string().as_bytes()),
        }
    }

    fn link(&mut self, kind: EntryType, target: &[u8]) {
        self.header.set_entry_type(kind);
        self.header.as_old_mut().linkname = self.shortened(b"linkpath", target);
    }

    fn shortened(&mut self, key: &[u8], name: &[u8]) -> [u8; SHORT_NAME] {
        if name.len() > SHORT_NAME {
            self.record(key, name);
        }
        std::array::from_fn(|at| name.get(at).copied().unwrap_or(0))
    }

    fn attributes(&mut self, file: BorrowedFd, with_acls: bool) -> io::Result<()> {
        // A record's key ends at the first "=".
        let fits = |name: &[u8]| is_kept(name, with_acls) && !name.contains(&b'=');
        tree::each_attribute(file, fits, |name, value| {
            self.record(&[ATTRIBUTE, name].concat(), value);
            Ok(())
        })
    }

    fn finish(mut self) -> Vec<u8> {
        let path = std::mem::take(&mut self.path);
        self.header.as_old_mut().name = self.shortened(b"path", &path);
        self.header.set_cksum();
        if self.records.is_empty() {
            return self.header.as_bytes().into();
        }
        let (mut extension, size) = (Self::new("PaxHeader".as_ref()), self.records.len() as u64);
        extension.header.set_entry_type(EntryType::XHeader);
        extension.size(size);
        [
            &extension.finish(),
            &self.records,
            padding(size),
            self.header.as_bytes(),
        ]
        .concat()
    }
}

/// The header of a plain file in an archive of our own.
pub(crate) fn file_header(path: &str, size: u64) -> Vec<u8> {
    let mut entry = Described::new(path.as_ref());
    entry.header.set_mode(0o644);
    entry.size(size);
    entry.finish()
}
