//! Lists, sends, builds and removes trees, for the process inside. The path of a call may lead
//! through links, and no link below it is followed.

use std::{
    ffi::{OsStr, OsString},
    fs::{File, create_dir_all},
    io::{Read, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::ffi::OsStringExt,
    },
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use nix::errno::Errno;
use rustix::fs::{self, AtFlags, CWD, FileType, Mode, OFlags, Stat};

use super::wire::{Descent, Entry, EntryKind, FileError, MAX_PATH, Name};
use crate::tree::{self, Cursor, Walk, WalkStep};

const CHUNK: usize = 256 << 10;

pub(super) type Result<T> = std::result::Result<T, FileError>;

pub(super) trait Sink {
    fn entry(&mut self, entry: Entry) -> Result<()>;

    /// A piece of the file whose entry came last.
    fn data(&mut self, bytes: &[u8]) -> Result<()>;
}

pub(super) trait At<T> {
    /// Names the place of a failure.
    fn at(self, path: &Path) -> Result<T>;
}

impl<T, E: Into<FileError>> At<T> for std::result::Result<T, E> {
    fn at(self, path: &Path) -> Result<T> {
        let path = || (!path.as_os_str().is_empty()).then(|| Name(path.into()));
        self.map_err(|error| FileError {
            path: path(),
            ..error.into()
        })
    }
}

fn not_regular() -> FileError {
    FileError::new(Errno::EINVAL, "Not a regular file")
}

/// Refuses a FIFO or a device, which may never end.
pub(super) fn open_regular(folder: impl AsFd, path: &Path, flags: OFlags) -> Result<File> {
    let flags = flags | OFlags::NONBLOCK | OFlags::NOCTTY;
    let file = fs::openat(folder, path, flags, Mode::from_raw_mode(0o666))?;
    match tree::file_type(&fs::fstat(&file)?) {
        FileType::RegularFile => Ok(file.into()),
        FileType::Directory => Err(Errno::EISDIR.into()),
        _ => Err(not_regular()),
    }
}

fn open_top(path: &Path) -> Result<OwnedFd> {
    Ok(fs::open(path, OFlags::DIRECTORY, Mode::empty())?)
}

pub(super) fn make_parents(path: &Path) -> Result<()> {
    match path.parent() {
        Some(parent) if parent.symlink_metadata().is_err() => Ok(create_dir_all(parent)?),
        _ => Ok(()),
    }
}

pub(super) fn pour(mut file: impl Read, sink: &mut impl Sink) -> Result<()> {
    let mut buffer = Vec::with_capacity(CHUNK);
    while (&mut file).take(CHUNK as u64).read_to_end(&mut buffer)? > 0 {
        sink.data(&buffer)?;
        buffer.clear();
    }
    Ok(())
}

fn describe(folder: impl AsFd, name: &OsStr, status: &Stat, path: &Path) -> Result<Entry> {
    if path.as_os_str().len() > MAX_PATH {
        return Err(FileError::new(Errno::ENAMETOOLONG, "Folders nest too deep"));
    }
    let kind = match tree::file_type(status) {
        FileType::RegularFile => EntryKind::File,
        FileType::Directory => EntryKind::Folder,
        FileType::Symlink => EntryKind::Link,
        _ => EntryKind::Other,
    };
    let target = (kind == EntryKind::Link).then(|| fs::readlinkat(folder, name, Vec::new()));
    let target = target.transpose()?;
    Ok(Entry {
        path: Name(path.into()),
        kind,
        mode: status.st_mode & 0o7777,
        size: status.st_size as u64,
        modified: Some(status.st_mtime as f64 + status.st_mtime_nsec as f64 / 1e9),
        target: target.map(|it| Name(OsString::from_vec(it.into_bytes()).into())),
        error: None,
    })
}

pub(super) fn top(path: &Path, follow: bool) -> Result<Entry> {
    let status = if follow {
        fs::stat(path)
    } else {
        fs::lstat(path)
    }?;
    describe(CWD, path.as_os_str(), &status, Path::new(""))
}

/// The next entry that is still there, and its name.
fn next(walk: &mut Walk) -> Result<Option<(OsString, Entry)>> {
    while let Some((name, status)) = walk.next_entry().at(&walk.path)? {
        match describe(&walk.folder, &name, &status, &walk.path) {
            Err(error) if error.errno == libc::ENOENT => {}
            entry => return Ok(Some((name, entry.at(&walk.path)?))),
        }
    }
    Ok(None)
}

pub(super) fn list(path: &Path, depth: usize, sink: &mut impl Sink) -> Result<()> {
    let mut walk = Walk::of(open_top(path)?)?;
    while let Some((name, mut entry)) = next(&mut walk)? {
        if entry.kind == EntryKind::Folder && walk.depth() + 1 < depth {
            // The second step fails for a folder that can be read and not searched.
            let inner = tree::open_folder(&walk.folder, name);
            let entered = inner.and_then(|it| walk.enter(tree::open_folder(it, ".")?));
            entry.error = entered.err().map(|it| FileError::from(it).message);
        }
        sink.entry(entry)?;
    }
    Ok(())
}

pub(super) fn send(path: &Path, follow: bool, sink: &mut impl Sink) -> Result<()> {
    let entry = top(path, follow)?;
    let mut walk = match entry.kind {
        EntryKind::Folder => Walk::of(open_top(path)?)?,
        EntryKind::Link => return sink.entry(entry),
        EntryKind::Other => return Err(not_regular()),
        EntryKind::File => {
            let file = open_regular(CWD, path, OFlags::RDONLY)?;
            return sink.entry(entry).and_then(|()| pour(file, sink));
        }
    };
    sink.entry(entry)?;
    while let Some((name, entry)) = next(&mut walk)? {
        let (kind, place) = (entry.kind, &walk.path.clone());
        let open = || open_regular(&walk.folder, name.as_ref(), OFlags::NOFOLLOW);
        let file = (kind == EntryKind::File).then(open).transpose().at(place)?;
        sink.entry(entry)?;
        if let Some(file) = file {
            pour(file, sink).at(place)?;
        } else if kind == EntryKind::Folder {
            (tree::open_folder(&walk.folder, name).and_then(|it| walk.enter(it))).at(place)?;
        }
    }
    Ok(())
}

/// Whether the file with this identity is at `path`, or below it.
pub(super) fn holds(path: &Path, identity: (u64, u64)) -> Result<bool> {
    let top = fs::lstat(path)?;
    if tree::identity(&top) == identity || !tree::is_folder(&top) {
        return Ok(tree::identity(&top) == identity);
    }
    let mut walk = Walk::of(open_top(path)?)?;
    while let Some((name, status)) = walk.next_entry().at(&walk.path)? {
        if tree::identity(&status) == identity {
            return Ok(true);
        }
        if tree::is_folder(&status) {
            let place = &walk.path.clone();
            (tree::open_folder(&walk.folder, name).and_then(|it| walk.enter(it))).at(place)?;
        }
    }
    Ok(false)
}

/// Unlike `tree::remove_tree`, it changes no mode and moves nothing, as it may fail half way.
pub(super) fn remove(path: &Path, recursive: bool) -> Result<()> {
    // With a slash at its end, a link would stand for the folder that it leads to.
    let path = path.components().as_path();
    if !tree::is_folder(&fs::lstat(path)?) {
        return Ok(fs::unlink(path)?);
    }
    if recursive {
        let mut walk = Walk::of(tree::open_folder(CWD, path)?)?;
        while let Some(step) = walk.step() {
            let place = &walk.path.clone();
            remove_step(&mut walk, step).at(place)?;
        }
    }
    Ok(fs::rmdir(path)?)
}

fn remove_step(walk: &mut Walk, step: WalkStep) -> Result<()> {
    let WalkStep::Entry(name) = step else {
        walk.folder.leave()?;
        let name = walk.path.file_name().unwrap_or_default();
        return Ok(fs::unlinkat(&walk.folder, name, AtFlags::REMOVEDIR)?);
    };
    match tree::look(&walk.folder, &name)? {
        Some(it) if tree::is_folder(&it) => walk.enter(tree::open_folder(&walk.folder, name)?)?,
        Some(_) => fs::unlinkat(&walk.folder, name, AtFlags::empty())?,
        None => {}
    }
    Ok(())
}

/// Writes a tree. What a file or a link replaces is never opened, and stays until the new one is
/// whole.
pub(super) struct Builder {
    target: PathBuf,
    descent: Descent,
    /// It starts at the folder that holds the target.
    folder: Option<Cursor>,
    /// The name that a new entry has until it is whole.
    draft: OsString,
    unfinished: Option<(OsString, Entry, Option<File>)>,
}

impl Builder {
    pub(super) fn at(target: &Path) -> Self {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self {
            target: target.into(),
            descent: Descent::default(),
            folder: None,
            draft: format!(".hutch-{:x}-{}", now.as_nanos(), std::process::id()).into(),
            unfinished: None,
        }
    }

    pub(super) fn finish(&mut self) -> Result<()> {
        let Some(folder) = &self.folder else {
            return Err(FileError::new(Errno::EINVAL, "No entry was sent"));
        };
        if let Some((name, entry, file)) = &self.unfinished {
            let since = (entry.modified).and_then(|it| Duration::try_from_secs_f64(it).ok());
            let time = since.and_then(|it| SystemTime::UNIX_EPOCH.checked_add(it));
            if let Some((file, time)) = file.as_ref().zip(time) {
                file.set_modified(time).at(&entry.path)?;
            }
            fs::renameat(folder, &self.draft, folder, name).at(&entry.path)?;
        }
        self.unfinished = None;
        Ok(())
    }

    /// Opens the folder that holds the target, and gives the target's name there.
    fn begin(&mut self) -> Result<OsString> {
        let target = std::path::absolute(&self.target)?;
        make_parents(&target)?;
        let holder = target.parent().zip(target.file_name());
        let (holder, name) = holder.unwrap_or((&target, ".".as_ref()));
        self.folder = Some(Cursor::from(fs::open(holder, OFlags::PATH, Mode::empty())?));
        Ok(name.into())
    }

    fn make(&mut self, entry: Entry, name: OsString, depth: usize) -> Result<()> {
        let folder = self.folder.as_mut().ok_or(Errno::EINVAL)?;
        folder.climb_to(depth)?;
        let mode = Mode::from_raw_mode(entry.mode & 0o777);
        let file = match (entry.kind, &entry.target) {
            (EntryKind::File, _) => Some(tree::create_file(&folder, &self.draft, mode)?),
            (EntryKind::Link, Some(target)) => {
                fs::symlinkat(&target.0, &folder, &self.draft)?;
                None
            }
            (EntryKind::Folder, _) => {
                match tree::look(&folder, &name)?.map(|it| tree::file_type(&it)) {
                    None => fs::mkdirat(&folder, &name, mode | Mode::RWXU)?,
                    Some(FileType::Symlink) => {
                        let message = "A link is in the folder's place";
                        return Err(FileError::new(Errno::ELOOP, message));
                    }
                    Some(_) => {}
                }
                return Ok(folder.enter(&name)?);
            }
            _ => return Err(not_regular()),
        };
        self.unfinished = Some((name, entry, file));
        Ok(())
    }
}

impl Sink for Builder {
    fn entry(&mut self, entry: Entry) -> Result<()> {
        let place = entry.path.clone();
        let Some(depth) = self.descent.admit(&entry) else {
            let message = "The top comes first, and then each entry after its folder";
            return Err(FileError::new(Errno::EINVAL, message)).at(&place);
        };
        let name = match place.file_name() {
            Some(name) => self.finish().map(|()| name.into()),
            None => self.begin(),
        }?;
        self.make(entry, name, depth).at(&place)
    }

    fn data(&mut self, bytes: &[u8]) -> Result<()> {
        match &mut self.unfinished {
            Some((_, entry, Some(file))) => file.write_all(bytes).at(&entry.path),
            _ if bytes.is_empty() => Ok(()),
            _ => Err(FileError::new(Errno::EINVAL, "Only a file takes input")),
        }
    }
}

impl Drop for Builder {
    fn drop(&mut self) {
        if let (Some(folder), Some(_)) = (&self.folder, &self.unfinished) {
            let _ = fs::unlinkat(folder, &self.draft, AtFlags::empty());
        }
    }
}
