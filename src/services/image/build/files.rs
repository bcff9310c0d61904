//! A build's work on an image's files. It is done by a worker whose root is that image, so every
//! path and link here stays inside it.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, ErrorKind, Seek},
    os::{fd::AsFd, unix::ffi::OsStrExt},
    path::{Path, PathBuf},
};

use launch::{Cannot, Error, Result, cause, resolver};
use rustix::fs::Timespec;
use serde::{Deserialize, Serialize};

use super::{
    chmod,
    gather::{self, ARCHIVE, FOLDER, Room, Source},
    patterns::clean,
};
use crate::{
    image::user::User,
    plain_file,
    services::image::{
        compression::PIECE,
        entries::{Entries, Entry, Kind, invalid},
        unpack::{self, Budget, Unpacker, WHITEOUT},
    },
    tree,
};

const MAX_USERS: u64 = 16 << 20;

#[derive(Serialize, Deserialize)]
pub(crate) enum FileTask {
    /// Writes these to the descriptor, within this `--disk`.
    Gather(Vec<Source>, Option<u64>),
    /// Places what the descriptor holds.
    Place(Placement),
    /// Removes these real paths.
    Remove(Vec<PathBuf>),
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Placement {
    /// An absolute path.
    pub(super) dest: String,
    /// Whether that is a folder whatever the sources are.
    pub(super) is_folder: bool,
    /// Whether it stands for a mount, which hides what was there.
    pub(super) is_mount: bool,
    pub(super) chown: Option<String>,
    pub(super) chmod: Option<String>,
    /// Not part of a step's key.
    pub(super) disk: Option<u64>,
}

/// Real paths.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Placed {
    pub(super) dest: PathBuf,
    /// The folders that were made on the way there.
    pub(super) made: Vec<PathBuf>,
}

impl FileTask {
    pub(crate) fn perform(self, stream: Option<File>, has_owners: bool) -> Result<Placed> {
        let root = File::open("/").cannot("open the image")?;
        let stream = || stream.ok_or_else(|| Error::setup("the order lacks a descriptor"));
        match self {
            Self::Gather(sources, disk) => {
                gather::from_root(&sources, Room::new(disk), &stream()?)?
            }
            Self::Place(placement) => {
                let placed = place(&placement, &root, stream()?, has_owners);
                return placed.map_err(|why| Error::invalid(why.to_string()));
            }
            Self::Remove(paths) => {
                for path in paths {
                    // Then the step has replaced a folder on the way, and all in it.
                    if let Ok((parent, name)) = tree::open_parent(&root, &path) {
                        unpack::remove(parent.as_fd(), name).cannot("drop what a mount held")?;
                    }
                }
            }
        }
        Ok(Placed::default())
    }
}

fn at(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::other(format!("{}: {}", tree::abridged(path), cause(error)))
}

fn place(
    placement: &Placement,
    root: &File,
    mut stream: File,
    has_owners: bool,
) -> io::Result<Placed> {
    let read_link = |entry: &Path, _| Ok(fs::read_link(entry).ok());
    let dest = resolver::resolve("/".as_ref(), "/".into(), placement.dest.as_ref(), read_link);
    let dest = dest.map_err(|end| at(placement.dest.as_ref())(end.error))?;
    if placement.is_mount {
        let (parent, name) = dest
            .parent()
            .zip(dest.file_name())
            .ok_or_else(|| invalid("a mount can't be at /"))?;
        if let Ok(parent) = tree::open_below(root, parent) {
            unpack::remove(parent.as_fd(), name)?;
        }
    }
    let made = dest
        .ancestors()
        .skip(1)
        .take_while(|it| !it.exists())
        .map(Into::into)
        .collect();
    let (mut budget, mut lone_files) = (Budget::WHOLE, 0);
    let chown = placement.chown.as_deref().filter(|_| has_owners);
    let mut placer = Placer {
        unpacker: Unpacker::new(root.as_fd(), has_owners, &mut budget),
        owner: chown.map(owner).transpose()?,
        placement,
        dest: &dest,
        room: Room::new(placement.disk),
    };
    if placement.is_folder {
        placer.make_folder(&dest)?;
    }
    stream.rewind()?;
    let mut entries = Entries::new(BufReader::with_capacity(PIECE, stream));
    while let Some(mut entry) = entries.next_entry()? {
        let kind = PathBuf::from_iter(entry.path.iter().take(1));
        let below = |path: &Path| path.strip_prefix(&kind).map(clean).unwrap_or_default();
        let (name, first_name) = (below(&entry.path), below(&entry.target));
        if kind == Path::new(ARCHIVE) {
            placer.unpack(&mut entries).map_err(at(&name))?;
            continue;
        }
        if entry.kind == Kind::HardLink {
            entry.target = dest.join(first_name);
        }
        let is_lone = kind != Path::new(FOLDER);
        lone_files += usize::from(is_lone);
        if is_lone && !dest.is_dir() && lone_files == 1 {
            placer.make_folder(dest.parent().unwrap_or(&dest))?;
            placer.put(dest.clone(), entry, &mut entries)?;
        } else if lone_files > 0 && !dest.is_dir() {
            return Err(invalid(format!(
                "several sources need a folder; write {}/",
                placement.dest
            )));
        } else if name == Path::new("") {
            placer.make_folder(&dest)?;
        } else {
            placer.put(dest.join(name), entry, &mut entries)?;
        }
    }
    placer.unpacker.finish()?;
    Ok(Placed { dest, made })
}

/// Unlike for `USER`, a number alone is the group's too.
fn owner(chown: &str) -> io::Result<(u64, u64)> {
    let asked = chown
        .parse::<u64>()
        .map_or(chown.into(), |id| format!("{id}:{id}"));
    let read =
        |path: &str| plain_file::text_through_links(path.as_ref(), MAX_USERS).unwrap_or_default();
    let user = User::find(&asked, &read("/etc/passwd"), &read("/etc/group"));
    let user =
        user.map_err(|why| invalid(format!("{chown} can't own files in the image: {why}")))?;
    Ok((user.uid.into(), user.gid.into()))
}

struct Placer<'a> {
    unpacker: Unpacker<'a>,
    placement: &'a Placement,
    dest: &'a Path,
    owner: Option<(u64, u64)>,
    room: Room,
}

impl Placer<'_> {
    /// `path` is real. What exists of it stays as it is.
    fn make_folder(&mut self, path: &Path) -> io::Result<()> {
        let missing = Vec::from_iter(path.ancestors().take_while(|it| !it.is_dir()));
        for folder in missing.into_iter().rev() {
            let is_mount = self.placement.is_mount && folder == self.dest;
            let owner = self.owner.filter(|_| is_mount || !self.placement.is_mount);
            let (uid, gid) = owner.unwrap_or_default();
            let entry = Entry {
                kind: Kind::Folder,
                path: folder.into(),
                target: PathBuf::new(),
                mode: if is_mount {
                    self.mode(0o755, true)
                } else {
                    0o755
                },
                uid,
                gid,
                modified: Timespec {
                    tv_sec: 0,
                    tv_nsec: rustix::fs::UTIME_NOW,
                },
                attributes: Vec::new(),
                size: 0,
                stretches: Vec::new(),
            };
            self.take(&entry, &mut io::empty()).map_err(at(folder))?;
        }
        Ok(())
    }

    fn mode(&self, mode: u32, is_folder: bool) -> u32 {
        let chmod = self.placement.chmod.as_deref();
        chmod
            .and_then(|it| chmod::apply(it, mode, is_folder))
            .unwrap_or(mode)
    }

    /// No name in an archive leads above the place where it is unpacked, though its links may.
    fn unpack(&mut self, archive: impl BufRead) -> io::Result<()> {
        self.make_folder(self.dest)?;
        let mut entries = gather::open_archive(archive)?;
        while let Some(mut entry) = entries.next_entry()? {
            if entry.kind == Kind::HardLink {
                entry.target = self.dest.join(clean(&entry.target));
            }
            let path = self.dest.join(clean(&entry.path));
            if path != self.dest {
                self.put(path, entry, &mut entries)?;
            }
        }
        Ok(())
    }

    fn put(&mut self, path: PathBuf, mut entry: Entry, bytes: &mut impl BufRead) -> io::Result<()> {
        (entry.uid, entry.gid) = self.owner.unwrap_or((entry.uid, entry.gid));
        entry.mode = self.mode(entry.mode, entry.kind == Kind::Folder);
        entry.path = path;
        self.take(&entry, bytes).map_err(at(&entry.path))
    }

    /// Where a layer would replace a folder with a file or the reverse, this is a mistake.
    fn take(&mut self, entry: &Entry, bytes: &mut impl BufRead) -> io::Result<()> {
        self.room.take(entry.size)?;
        if entry
            .path
            .iter()
            .any(|it| it.as_bytes().starts_with(WHITEOUT.as_bytes()))
        {
            return Err(invalid(
                "in an image, such a name stands for a deletion; rename it",
            ));
        }
        match (entry.path.symlink_metadata(), entry.kind == Kind::Folder) {
            (Err(error), _) if error.kind() != ErrorKind::NotFound => Err(error),
            // Such as /bin, whose files go to /usr/bin.
            (Ok(old), true) if old.is_symlink() && entry.path.is_dir() => Ok(()),
            (Ok(old), true) if !old.is_dir() => Err(invalid("it is not a folder; remove it first")),
            (Ok(old), false) if old.is_dir() => Err(invalid("it is a folder; remove it first")),
            _ => self.unpacker.take(entry, bytes),
        }
    }
}
