//! Applies an untrusted layer to a tree, as Docker does. In an overlay of the layers below, what
//! that leaves in the upper folder is the unpacked layer.

mod place;
mod stream;

use std::{
    collections::HashMap,
    ffi::{OsStr, OsString},
    fs::File,
    hash::{BuildHasher, RandomState},
    io::{self, BufRead, Read},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::{ffi::OsStrExt, fs::FileExt},
    },
    path::{Component, Path, PathBuf},
};

use launch::cause;
use rustix::{
    fs::{self, AtFlags, FileType, Gid, Mode, Timespec, Timestamps, Uid, XattrFlags},
    io::Errno,
};
use serde::{Deserialize, Serialize};

use self::place::Place;
use super::{
    entries::{Entries, Entry, Kind, invalid},
    oci::{Digest, MAX_BYTES},
};
use crate::{
    image::ids::ID_COUNT,
    tree::{self, Walk, WalkStep},
};

pub(crate) const WHITEOUT: &str = ".wh.";
pub(crate) const OPAQUE: &str = ".wh..wh..opq";
/// What AUFS kept for itself, such as the targets of its hard links.
const AUFS: &str = ".wh..wh.";
const ACLS: [&str; 2] = ["system.posix_acl_access", "system.posix_acl_default"];
const MAX_ENTRIES: u64 = 4_000_000;

/// What an image may still unpack to.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Budget {
    pub(crate) bytes: u64,
    pub(crate) entries: u64,
}

impl Budget {
    pub(crate) const WHOLE: Self = Self {
        bytes: MAX_BYTES,
        entries: MAX_ENTRIES,
    };

    pub(crate) fn spend(&mut self, entries: u64, bytes: u64) -> io::Result<()> {
        let too_many = || {
            invalid(format!(
                "the image is past the limit of {MAX_ENTRIES} files"
            ))
        };
        self.entries = self.entries.checked_sub(entries).ok_or_else(too_many)?;
        self.bytes = self.bytes.checked_sub(bytes).ok_or_else(too_large)?;
        Ok(())
    }
}

fn too_large() -> io::Error {
    invalid(format!(
        "the image unpacks to more than the limit of {} GiB",
        MAX_BYTES >> 30
    ))
}

/// Whether a layer keeps this extended attribute. The overlay would obey those of its own.
pub(crate) fn is_kept(attribute: &[u8], with_acls: bool) -> bool {
    tree::is_owners_attribute(attribute)
        && !attribute.starts_with(b"user.overlay.")
        && (with_acls || attribute.starts_with(b"user."))
}

/// Applies the layer in `blob` to `root`, and returns its digest without compression.
/// Unless it `has_owners`, all its files are ours.
pub(crate) fn layer(
    blob: impl Read + Send,
    root: BorrowedFd,
    has_owners: bool,
    budget: &mut Budget,
) -> io::Result<Digest> {
    stream::read_ahead(blob, budget.bytes, |tar| {
        apply(tar, root, has_owners, budget)
    })
}

/// The digest that [`layer`] would return.
pub(crate) fn diff_id(blob: impl Read + Send) -> io::Result<Digest> {
    stream::read_ahead(blob, MAX_BYTES, |_| Ok(()))
}

/// As [`layer`], for a stream that is not compressed. The process must have no umask.
pub(crate) fn apply(
    tar: impl BufRead,
    root: BorrowedFd,
    has_owners: bool,
    budget: &mut Budget,
) -> io::Result<()> {
    let mut unpacker = Unpacker::new(root, has_owners, budget);
    let mut entries = Entries::new(tar);
    while let Some(entry) = entries.next_entry()? {
        let at =
            |error| io::Error::other(format!("{}: {}", tree::abridged(&entry.path), cause(error)));
        unpacker.take(&entry, &mut entries).map_err(at)?;
    }
    unpacker.place.enter(Path::new("/"))?;
    for name in tree::names(root)? {
        if name.as_bytes().starts_with(AUFS.as_bytes()) {
            remove(root, &name)?;
        }
    }
    unpacker.finish()
}

/// The absolute path that a name in an archive stands for.
pub(crate) fn cleaned(name: &Path) -> io::Result<PathBuf> {
    if name.as_os_str().len() >= libc::PATH_MAX as usize {
        return Err(Errno::NAMETOOLONG.into());
    }
    let mut path = PathBuf::from("/");
    for part in name.components() {
        match part {
            Component::Normal(name) => path.push(name),
            Component::ParentDir if !path.pop() && name.is_relative() => {
                return Err(invalid("it leads out of the image"));
            }
            _ => {}
        }
    }
    Ok(path)
}

/// The paths of this layer, which its own whiteouts spare. A keyed hash stands for each, so that
/// long ones take no more memory.
#[derive(Default)]
struct Written(HashMap<u64, Kind>, RandomState);

impl Written {
    fn kind(&self, path: &Path) -> Option<Kind> {
        self.0.get(&self.1.hash_one(path)).copied()
    }

    fn note(&mut self, path: &Path, kind: Kind) {
        self.0.insert(self.1.hash_one(path), kind);
        for folder in path.ancestors().skip(1) {
            if self.kind(folder).is_some() {
                break;
            }
            self.0.insert(self.1.hash_one(folder), Kind::Folder);
        }
    }
}

pub(super) struct Unpacker<'a> {
    place: Place<'a>,
    written: Written,
    has_owners: bool,
    budget: &'a mut Budget,
}

impl<'a> Unpacker<'a> {
    pub(super) fn new(root: BorrowedFd<'a>, has_owners: bool, budget: &'a mut Budget) -> Self {
        Self {
            place: Place::new(root),
            written: Written::default(),
            has_owners,
            budget,
        }
    }

    pub(super) fn finish(mut self) -> io::Result<()> {
        self.place.leave()
    }

    pub(super) fn take(&mut self, entry: &Entry, bytes: &mut impl BufRead) -> io::Result<()> {
        self.budget.spend(1, entry.size)?;
        let path = cleaned(&entry.path)?;
        let Some((parent, name)) = path.parent().zip(path.file_name()) else {
            // The root's mode and owner are a sandbox's own.
            return match entry.kind {
                Kind::Folder => Ok(()),
                _ => Err(invalid("only a folder can be the root")),
            };
        };
        let hidden = name.as_bytes().strip_prefix(WHITEOUT.as_bytes());
        if name == OPAQUE {
            return self.hide(parent, None);
        } else if let Some(hidden) = hidden.filter(|it| !it.starts_with(WHITEOUT.as_bytes())) {
            return match hidden {
                b"" | b"." | b".." => Err(invalid("it is a whiteout of no name")),
                _ => self.hide(parent, Some(OsStr::from_bytes(hidden))),
            };
        }
        self.place.make(parent, self.budget)?;
        let mut kind = entry.kind;
        match entry.kind {
            Kind::File => self.file(name, entry, bytes)?,
            Kind::Folder => self.folder(name, entry)?,
            Kind::Link | Kind::Fifo => self.special(name, entry)?,
            Kind::HardLink => kind = self.hard_link(name, &cleaned(&entry.target)?)?,
            // It still replaces what was there, which is all that the overlay's whiteout 0:0 means.
            Kind::Device => self.place.clear(name)?,
        }
        self.written.note(&path, kind);
        Ok(())
    }

    /// Removes what the layers below have at `name` in `parent`, or else at all its names.
    fn hide(&mut self, parent: &Path, name: Option<&OsStr>) -> io::Result<()> {
        // Some builders replace a folder with a link, and then list what the folder held.
        let is_replaced = |it| self.written.kind(it).is_some_and(|it| it != Kind::Folder);
        if parent.ancestors().any(is_replaced) {
            return Ok(());
        }
        if name.is_none() {
            self.place.make(parent, self.budget)?;
            self.written.note(parent, Kind::Folder);
        }
        let folder = match self.place.enter(parent) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENOTDIR)) => {
                return Ok(());
            }
            entered => entered?,
        };
        let names = name.map_or_else(|| tree::names(folder), |it| Ok(vec![it.into()]))?;
        let mut walk = Walk::over(folder, names)?;
        while let Some((name, status)) = walk.next_entry()? {
            if self.written.kind(&parent.join(&walk.path)).is_none() {
                remove(walk.folder.as_fd(), &name)?;
                continue;
            }
            // Or else many whiteouts of one full folder would take quadratic time.
            self.budget.spend(1, 0)?;
            if tree::is_folder(&status) {
                walk.enter(tree::open_folder(&walk.folder, &name)?)?;
            }
        }
        self.place.doubt();
        Ok(())
    }

    fn file(&mut self, name: &OsStr, entry: &Entry, bytes: &mut impl BufRead) -> io::Result<()> {
        let mode = Mode::from_raw_mode(entry.mode & 0o777);
        let file = self
            .place
            .replace(name, |folder| tree::create_file(folder, name, mode))?;
        fill(&file, entry, bytes)?;
        let is_as_made = entry.mode == mode.bits() && !self.place.passes_on();
        self.describe(file.as_fd(), entry, is_as_made)
    }

    fn folder(&mut self, name: &OsStr, entry: &Entry) -> io::Result<()> {
        if !tree::holds_folder(self.place.folder()?, name)? {
            self.place
                .replace(name, |folder| Ok(fs::mkdirat(folder, name, Mode::RWXU)?))?;
        }
        let folder = tree::open_folder(self.place.folder()?, name)?;
        self.describe(folder.as_fd(), entry, false)
    }

    fn special(&mut self, name: &OsStr, entry: &Entry) -> io::Result<()> {
        let mode = Mode::from_raw_mode(entry.mode & 0o777);
        self.place.replace(name, |folder| match entry.kind {
            Kind::Link => Ok(fs::symlinkat(&entry.target, folder, name)?),
            _ => Ok(fs::mknodat(folder, name, FileType::Fifo, mode, 0)?),
        })?;
        let (folder, itself) = (self.place.folder()?, AtFlags::SYMLINK_NOFOLLOW);
        if let Some((uid, gid)) = self.owner(entry)? {
            fs::chownat(folder, name, Some(uid), Some(gid), itself)?;
        }
        Ok(fs::utimensat(folder, name, &times(entry.modified), itself)?)
    }

    /// Returns what the new name stands for.
    fn hard_link(&mut self, name: &OsStr, target: &Path) -> io::Result<Kind> {
        let known = self.written.kind(target);
        if known == Some(Kind::Device) {
            return self.place.clear(name).map(|()| Kind::Device);
        }
        let missing = || {
            invalid(format!(
                "it is a hard link to {}, which is no file in the image",
                tree::abridged(target)
            ))
        };
        let (parent, old_name) = target
            .parent()
            .zip(target.file_name())
            .ok_or_else(missing)?;
        let from = self.place.open(parent).map_err(|_| missing())?;
        let status = tree::look(&from, old_name)?.filter(|it| !tree::is_folder(it));
        let status = status.ok_or_else(missing)?;
        if known.is_none() {
            // The overlay copies it up.
            self.budget.spend(0, status.st_size as u64)?;
        }
        let present = tree::look(self.place.folder()?, name)?;
        if present.is_none_or(|it| tree::identity(&it) != tree::identity(&status))
            || name != old_name
        {
            let link =
                |to: BorrowedFd| Ok(fs::linkat(&from, old_name, to, name, AtFlags::empty())?);
            self.place.replace(name, link)?;
        }
        Ok(Kind::HardLink)
    }

    fn owner(&self, entry: &Entry) -> io::Result<Option<(Uid, Gid)>> {
        let (uid, gid) = (entry.uid, entry.gid);
        if self.has_owners && uid.max(gid) >= ID_COUNT.into() {
            return Err(invalid(format!(
                "its owner is {uid}:{gid}, and ids in an image end at {}; change the owner, or \
                 pass --single-user",
                ID_COUNT - 1
            )));
        }
        Ok(self
            .has_owners
            .then(|| (Uid::from_raw(uid as u32), Gid::from_raw(gid as u32))))
    }

    /// Gives an open file or folder all that the entry says of it. Most files are root's, and
    /// have their mode from the start.
    fn describe(&self, file: BorrowedFd, entry: &Entry, is_as_made: bool) -> io::Result<()> {
        let is_needed = |(uid, gid): &(Uid, Gid)| !(is_as_made && uid.is_root() && gid.is_root());
        if let Some((uid, gid)) = self.owner(entry)?.filter(is_needed) {
            fs::fchown(file, Some(uid), Some(gid))?;
        }
        if self.place.passes_on() {
            // It fails where there is none.
            let _ = ACLS.map(|name| fs::fremovexattr(file, name));
        }
        for (name, value) in &entry.attributes {
            // An ACL names other users.
            if is_kept(name, self.has_owners) {
                match fs::fsetxattr(file, &name[..], value, XattrFlags::empty()) {
                    Ok(()) | Err(Errno::NOTSUP) => {}
                    Err(errno) => {
                        let (name, why) = (String::from_utf8_lossy(name), cause(errno));
                        return Err(invalid(format!(
                            "cannot set its attribute {name:.255}: {why}"
                        )));
                    }
                }
            }
        }
        if !is_as_made || !entry.attributes.is_empty() {
            fs::fchmod(file, Mode::from_raw_mode(entry.mode))?;
        }
        Ok(fs::futimens(file, &times(entry.modified))?)
    }
}

fn times(modified: Timespec) -> Timestamps {
    Timestamps {
        last_access: modified,
        last_modification: modified,
    }
}

/// Long runs of zeros become holes.
fn fill(file: &File, entry: &Entry, source: &mut impl BufRead) -> io::Result<()> {
    const HOLE: usize = 64 << 10;
    let mut length = 0;
    for stretch in &entry.stretches {
        let mut at = stretch.start;
        while at < stretch.end {
            let bytes = source.fill_buf()?;
            let bytes = &bytes[..(stretch.end - at).min(bytes.len() as u64) as usize];
            let size = bytes.len();
            if size < HOLE || bytes[0] != 0 || bytes[1..] != bytes[..size - 1] {
                file.write_all_at(bytes, at)?;
                length = at + size as u64;
            }
            source.consume(size);
            at += size as u64;
        }
    }
    if length < entry.size {
        file.set_len(entry.size)?;
    }
    Ok(())
}

/// Unlike [`tree::remove_tree`], it needs no /proc and renames no folder, which an overlay refuses.
pub(crate) fn remove(parent: BorrowedFd, name: &OsStr) -> io::Result<()> {
    let is_gone =
        |folder: BorrowedFd, name: &OsStr| match fs::unlinkat(folder, name, AtFlags::empty()) {
            Ok(()) | Err(Errno::NOENT) => Ok(true),
            Err(Errno::ISDIR) => Ok(false),
            Err(errno) => Err(errno),
        };
    if is_gone(parent, name)? {
        return Ok(());
    }
    let (mut walk, mut entered) = (
        Walk::over(parent, vec![name.into()])?,
        Vec::<OsString>::new(),
    );
    while let Some(step) = walk.step() {
        match step {
            WalkStep::Entry(name) if is_gone(walk.folder.as_fd(), &name)? => {}
            WalkStep::Entry(name) => {
                walk.enter(tree::open_folder(&walk.folder, &name)?)?;
                entered.push(name);
            }
            WalkStep::Done => {
                walk.folder.leave()?;
                let name = entered.pop().unwrap_or_default();
                fs::unlinkat(&walk.folder, name, AtFlags::REMOVEDIR)?;
            }
        }
    }
    Ok(())
}
