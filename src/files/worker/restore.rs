//! Makes a tree what a listing says, in place. All that is wrong goes first, so the tree never
//! takes more room than it did before or will afterwards. What is right already is not touched.

use std::{
    collections::{HashMap, HashSet},
    fs::File,
    io,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    path::{Path, PathBuf},
};

use rustix::{
    fs::{
        AtFlags, FileType, Gid, Mode, OFlags, Timespec, Timestamps, Uid, XattrFlags, chmodat,
        chownat, fremovexattr, fsetxattr, linkat, mkdirat, mknodat, symlinkat, unlinkat, utimensat,
    },
    io::Errno,
};

use super::{
    archive::{Archive, Listing, Saved, SavedKind, attributes, enter, locate, open_entry, walking},
    at,
    image::Touched,
    wire::Bytes,
};
use crate::tree::{Walk, WalkStep};

pub(super) struct Restoration<'a> {
    archive: &'a Archive,
    root: &'a OwnedFd,
    listing: Listing,
    /// The paths that hold the right entry.
    present: HashSet<PathBuf>,
    /// Those of them whose contents have to be written again.
    emptied: HashSet<PathBuf>,
    /// The paths that a grant, or the way to one, has taken.
    taken: HashSet<PathBuf>,
    /// For an inode of the listing, a path at which it exists.
    homes: HashMap<u64, PathBuf>,
    /// For an inode of the tree, the one of the listing that it stands for.
    roles: HashMap<u64, u64>,
}

impl<'a> Restoration<'a> {
    /// Removes what differs from `listing`, except mounts and the links in `kept`. Of an image's
    /// root, it looks only at what is `touched`.
    pub(super) fn prune(
        archive: &'a Archive,
        root: &'a OwnedFd,
        listing: Listing,
        kept: &[Bytes],
        touched: Option<&Touched>,
    ) -> io::Result<Self> {
        let mut this = Self {
            archive,
            root,
            listing,
            present: HashSet::from([PathBuf::new()]),
            emptied: HashSet::new(),
            taken: HashSet::new(),
            homes: HashMap::new(),
            roles: HashMap::new(),
        };
        walking(root, |walk| {
            while let Some(name) = walk.next_name()? {
                if Touched::spares(touched, &walk.path)? {
                    continue;
                }
                let (name, path) = (Path::new(&name), walk.path.clone());
                if this.adopt(walk, name)? {
                    if this.listing[&Bytes::of(&path)].kind == SavedKind::Folder {
                        enter(walk, name)?;
                    }
                    this.present.insert(path);
                } else if !remove(walk, name, kept)? {
                    this.taken.insert(path);
                }
            }
            Ok(())
        })?;
        Ok(this)
    }

    /// Whether the walk's entry can serve as the listed one.
    fn adopt(&mut self, walk: &Walk, name: &Path) -> io::Result<bool> {
        let Walk { folder, path, .. } = walk;
        let wanted = self.listing.get(&Bytes::of(path));
        let (Some(wanted), Some(handle)) = (wanted, locate(folder, name)?) else {
            return Ok(false);
        };
        let status = handle.metadata()?;
        if let Some(&role) = self.roles.get(&status.ino()) {
            return Ok(role == wanted.inode);
        }
        let serves = match &wanted.kind {
            _ if self.homes.contains_key(&wanted.inode) => false,
            SavedKind::File(contents) if status.is_file() => {
                let open = |access| open_entry(folder, name, access);
                // A process that had the file open at the snapshot goes on to see it by its name.
                self.archive.matches(contents, &open(OFlags::RDONLY)?)?
                    || (status.ino() == wanted.inode
                        && open(OFlags::WRONLY | OFlags::TRUNC).is_ok()
                        && self.emptied.insert(path.into()))
            }
            kind => *kind == SavedKind::of(&handle, &status)?,
        };
        if serves && !matches!(wanted.kind, SavedKind::Folder | SavedKind::Whiteout) {
            self.roles.insert(status.ino(), wanted.inode);
            self.homes.insert(wanted.inode, path.into());
        }
        Ok(serves)
    }

    /// Makes what is missing, and returns warnings with their paths. `own_fds` is `/proc/self/fd`.
    pub(super) fn fill(mut self, own_fds: &File) -> io::Result<Vec<(PathBuf, &'static str)>> {
        let (listing, mut warnings) = (std::mem::take(&mut self.listing), Vec::new());
        let mut folders = Folders(self.root, None);
        let entries = || listing.iter().map(|(path, entry)| (path.as_path(), entry));
        for (path, entry) in entries().filter(|(path, _)| path.parent().is_some()) {
            if !self.present.contains(split(path).0) {
                continue;
            }
            let warning = match (entry.kind == SavedKind::Mount, self.taken.contains(path)) {
                (true, true) => continue,
                (true, false) => "was a grant, and a rollback brings none back",
                (false, true) => "is not restored, since a grant has its place",
                (false, false) => {
                    let made = (folders.of(path)).and_then(|it| self.make(it, path, entry));
                    made.map_err(at(path))?;
                    self.present.insert(path.into());
                    continue;
                }
            };
            warnings.push((path.into(), warning));
        }
        // This comes last, since making an entry changes its folder's time.
        for (path, entry) in entries().filter(|(path, _)| self.present.contains(*path)) {
            let labelled = (folders.of(path)).and_then(|it| label(it, path, entry, own_fds));
            labelled.map_err(at(path))?;
        }
        Ok(warnings)
    }

    fn make(&mut self, folder: &File, path: &Path, entry: &Saved) -> io::Result<()> {
        let (name, private) = (split(path).1, Mode::RWXU);
        let node = |kind| mknodat(folder, name, kind, private, 0);
        if !self.present.contains(path) {
            if let Some(home) = self.homes.get(&entry.inode) {
                let (outer, first) = split(home);
                let outer = open_entry(self.root, outer, OFlags::DIRECTORY)?;
                return Ok(linkat(outer, first, folder, name, AtFlags::empty())?);
            }
            match &entry.kind {
                SavedKind::Folder => return Ok(mkdirat(folder, name, private)?),
                SavedKind::Whiteout => return Ok(node(FileType::CharacterDevice)?),
                SavedKind::Mount => return Ok(()),
                SavedKind::File(_) => node(FileType::RegularFile)?,
                SavedKind::Link(target) => symlinkat(&target.0[..], folder, name)?,
                SavedKind::Fifo => node(FileType::Fifo)?,
                SavedKind::Socket => node(FileType::Socket)?,
            }
            self.homes.insert(entry.inode, path.into());
        } else if !self.emptied.contains(path) {
            return Ok(());
        }
        match &entry.kind {
            SavedKind::File(contents) => {
                (self.archive).fetch(contents, &open_entry(folder, name, OFlags::WRONLY)?)
            }
            _ => Ok(()),
        }
    }
}

/// A path's folder and its last name. The root is "." in itself.
fn split(path: &Path) -> (&Path, &Path) {
    let name = path.file_name().unwrap_or(".".as_ref());
    (path.parent().unwrap_or(path), name.as_ref())
}

/// Removes the walk's entry with all that it holds, except mounts, the paths in `kept`, and the
/// folders that lead to those. Says whether it is gone.
pub(super) fn remove(walk: &mut Walk, name: &Path, kept: &[Bytes]) -> io::Result<bool> {
    let (top, mut step) = (walk.depth(), Some(WalkStep::Entry(name.into())));
    // The folders on the way that lie less deep than this hold something that stays.
    let mut staying = None;
    loop {
        let depth = walk.depth();
        match step {
            Some(WalkStep::Entry(name)) => {
                let path = walk.path.as_os_str().as_encoded_bytes();
                let is_kept = kept.iter().any(|it| it.0 == path);
                match locate(&walk.folder, name.as_ref())?.filter(|_| !is_kept) {
                    None => staying = Some(depth),
                    Some(entry) if entry.metadata()?.is_dir() => enter(walk, name.as_ref())?,
                    Some(_) if unlink(walk, AtFlags::empty())? => {}
                    Some(_) => staying = Some(depth),
                }
            }
            _ => {
                walk.folder.leave()?;
                if staying > Some(depth) || !unlink(walk, AtFlags::REMOVEDIR)? {
                    staying = Some(depth);
                }
            }
        }
        if walk.depth() == top {
            return Ok(staying.is_none());
        }
        step = walk.step();
    }
}

/// Removes the walk's entry. False if it is a mount point, which a bare root does not show.
fn unlink(walk: &Walk, flags: AtFlags) -> io::Result<bool> {
    match unlinkat(&walk.folder, split(&walk.path).1, flags) {
        Err(Errno::BUSY) => Ok(false),
        result => Ok(result.map(|()| true)?),
    }
}

/// Opens the folders of a tree, and remembers the last.
struct Folders<'a>(&'a OwnedFd, Option<(&'a Path, File)>);

impl<'a> Folders<'a> {
    /// The one that holds `entry`.
    fn of(&mut self, entry: &'a Path) -> io::Result<&File> {
        let path = split(entry).0;
        let folder = match self.1.take() {
            Some((known, folder)) if known.as_os_str() == path.as_os_str() => folder,
            _ => open_entry(self.0, path, OFlags::DIRECTORY)?,
        };
        Ok(&self.1.insert((path, folder)).1)
    }
}

/// Sets an entry's extended attributes, owner, mode and times, where they differ.
fn label(folder: &File, path: &Path, entry: &Saved, own_fds: &File) -> io::Result<()> {
    let name = split(path).1;
    if matches!(entry.kind, SavedKind::Folder | SavedKind::File(_)) {
        let file = open_entry(folder, name, OFlags::RDONLY)?;
        let found = attributes(&file)?;
        let is_surplus = |name: &&Bytes| !entry.attributes.contains_key(name);
        for name in found.keys().filter(is_surplus) {
            fremovexattr(&file, &name.0[..])?;
        }
        for (name, value) in &entry.attributes {
            if found.get(name) != Some(value) {
                fsetxattr(&file, &name.0[..], &value.0, XattrFlags::empty())?;
            }
        }
    }
    let handle = locate(folder, name)?.ok_or(io::ErrorKind::CrossesDevices)?;
    let status = handle.metadata()?;
    let owner = (entry.owner).filter(|&owner| owner != (status.uid(), status.gid()));
    if let Some((user, group)) = owner {
        let (user, group) = (Uid::from_raw(user), Gid::from_raw(group));
        chownat(&handle, c"", Some(user), Some(group), AtFlags::EMPTY_PATH)?;
    }
    // A change of owner clears the setuid and setgid bits.
    if (owner.is_some() || status.mode() & 0o7777 != entry.mode) && !status.is_symlink() {
        // By name, this would follow a link that had just been put there.
        let (number, mode) = (handle.as_raw_fd(), Mode::from_raw_mode(entry.mode));
        chmodat(own_fds, number.to_string(), mode, AtFlags::empty())?;
    }
    if (status.mtime(), status.mtime_nsec()) != entry.modified {
        let time = |(tv_sec, tv_nsec)| Timespec { tv_sec, tv_nsec };
        let times = Timestamps {
            last_access: time(entry.accessed),
            last_modification: time(entry.modified),
        };
        utimensat(folder, name, &times, AtFlags::SYMLINK_NOFOLLOW)?;
    }
    Ok(())
}
