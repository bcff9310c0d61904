//! Moving about in an untrusted tree: no link is followed, no path is too long, and few descriptors
//! are open at any depth.

use std::{
    ffi::{OsStr, OsString},
    fs::File,
    io::{self, Result},
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
};

use rustix::{
    fs::{
        AtFlags, Dir, FileType, Mode, OFlags, ResolveFlags, Stat, fstat, openat, openat2, statat,
        unlinkat,
    },
    io::Errno,
};

use crate::sys::folder;

const READ: OFlags = OFlags::NOFOLLOW.union(OFlags::CLOEXEC);
/// How many levels from its top a cursor keeps open. Climbing to one of those opens nothing.
const HELD_LEVELS: usize = 4;

/// Opens the folder `name` for listing. A link is an error.
pub(crate) fn open_folder(parent: impl AsFd, name: impl AsRef<OsStr>) -> Result<OwnedFd> {
    let flags = READ | OFlags::DIRECTORY;
    Ok(openat(parent, name.as_ref(), flags, Mode::empty())?)
}

/// Opens the regular file `name` for reading. Anything else is an error, and never blocks.
pub(crate) fn open_file(parent: impl AsFd, name: impl AsRef<OsStr>) -> Result<File> {
    let flags = READ | OFlags::NONBLOCK | OFlags::NOCTTY;
    let file = openat(parent, name.as_ref(), flags, Mode::empty())?;
    match file_type(&fstat(&file)?) {
        FileType::RegularFile => Ok(file.into()),
        _ => Err(io::Error::other("it is not a regular file")),
    }
}

/// Opens the folder that holds `path`, which is relative to `top`, and gives the last name.
pub(crate) fn open_parent<'a>(top: BorrowedFd, path: &'a Path) -> Result<(OwnedFd, &'a OsStr)> {
    let (parent, last) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
    Ok((open_below(top, parent)?, last))
}

/// Opens the folder `path`, which is relative to `top`, and may be empty or of any length.
pub(crate) fn open_below(top: BorrowedFd, path: &Path) -> Result<OwnedFd> {
    let how = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    let (mut folder, mut rest) = (None::<OwnedFd>, path.as_os_str().as_bytes());
    while !rest.is_empty() {
        let fitting = rest.get(..libc::PATH_MAX as usize);
        let cut = fitting.and_then(|it| it.iter().rposition(|&byte| byte == b'/'));
        let (part, after) = cut.map_or((rest, &[][..]), |cut| (&rest[..cut], &rest[cut + 1..]));
        let at = folder.as_ref().map_or(top, AsFd::as_fd);
        folder = Some(openat2(
            at,
            part,
            READ | OFlags::DIRECTORY,
            Mode::empty(),
            how,
        )?);
        rest = after;
    }
    folder.map_or_else(|| open_folder(top, "."), Ok)
}

/// The status of `name` itself, if there is such an entry.
pub(crate) fn look(parent: impl AsFd, name: impl AsRef<OsStr>) -> Result<Option<Stat>> {
    match statat(parent, name.as_ref(), AtFlags::SYMLINK_NOFOLLOW) {
        Err(Errno::NOENT) => Ok(None),
        result => Ok(Some(result?)),
    }
}

pub(super) fn is_folder(parent: BorrowedFd, name: &OsStr) -> Result<bool> {
    Ok(look(parent, name)?.is_some_and(|it| file_type(&it) == FileType::Directory))
}

pub(crate) fn file_type(status: &Stat) -> FileType {
    FileType::from_raw_mode(status.st_mode)
}

/// What `folder` holds, in the order of the names' bytes.
pub(crate) fn names(folder: impl AsFd) -> Result<Vec<OsString>> {
    let mut names = Vec::new();
    for entry in Dir::new(open_folder(folder, ".")?)? {
        match entry?.file_name().to_bytes() {
            b"." | b".." => {}
            name => names.push(OsStr::from_bytes(name).to_owned()),
        }
    }
    names.sort_unstable();
    Ok(names)
}

/// Removes `name` and all below it, whatever the modes and the depth. It need not exist.
pub(crate) fn remove_tree(parent: impl AsFd, name: impl AsRef<OsStr>) -> Result<()> {
    let (parent, name) = (parent.as_fd(), name.as_ref());
    match unlinkat(parent, name, AtFlags::empty()) {
        Ok(()) | Err(Errno::NOENT) => return Ok(()),
        Err(Errno::ISDIR) => {}
        Err(error) => return Err(error.into()),
    }
    let flags = READ | OFlags::PATH | OFlags::DIRECTORY;
    folder::empty(openat(parent, name, flags, Mode::empty())?.as_fd())?;
    Ok(unlinkat(parent, name, AtFlags::REMOVEDIR)?)
}

/// A place in a tree. It only climbs back to a folder that it came from.
pub(crate) struct Cursor {
    folder: OwnedFd,
    above: Vec<Above>,
}

enum Above {
    Held(OwnedFd),
    /// The identity that ".." must have.
    Closed((u64, u64)),
}

impl Cursor {
    pub(crate) fn at(top: impl AsFd) -> Result<Self> {
        let (folder, above) = (open_folder(top, ".")?, Vec::new());
        Ok(Self { folder, above })
    }

    /// How many folders it has entered and not left.
    pub(crate) fn depth(&self) -> usize {
        self.above.len()
    }

    pub(crate) fn enter(&mut self, name: &OsStr) -> Result<()> {
        self.enter_opened(open_folder(&self.folder, name)?)
    }

    /// `below` is an entry of the current folder, from [`open_folder`].
    pub(crate) fn enter_opened(&mut self, below: OwnedFd) -> Result<()> {
        if self.depth() < HELD_LEVELS {
            let above = std::mem::replace(&mut self.folder, below);
            self.above.push(Above::Held(above));
        } else {
            let above = identity(&fstat(&self.folder)?);
            self.above.push(Above::Closed(above));
            self.folder = below;
        }
        Ok(())
    }

    /// Returns the folder that it left.
    pub(crate) fn leave(&mut self) -> Result<OwnedFd> {
        let above = match self.above.pop().ok_or(Errno::XDEV)? {
            Above::Held(above) => above,
            Above::Closed(expected) => {
                let above = open_folder(&self.folder, "..")?;
                if identity(&fstat(&above)?) != expected {
                    return Err(io::Error::other("a folder was moved meanwhile"));
                }
                above
            }
        };
        Ok(std::mem::replace(&mut self.folder, above))
    }
}

impl AsFd for Cursor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.folder.as_fd()
    }
}

pub(crate) fn identity(status: &Stat) -> (u64, u64) {
    (status.st_dev, status.st_ino)
}

/// The order of a walk, without recursion: each folder comes before what it holds.
pub(crate) struct Walk {
    /// The entry or the folder that the last step named, relative to the top.
    pub(crate) path: PathBuf,
    pending: Vec<std::vec::IntoIter<OsString>>,
}

pub(crate) enum Step {
    Entry(OsString),
    /// The folder that was last descended into is done.
    Leave,
}

impl Walk {
    pub(crate) fn over(names: Vec<OsString>) -> Self {
        let (path, pending) = (PathBuf::new(), vec![names.into_iter()]);
        Self { path, pending }
    }

    /// Visits `names`, which the current entry holds, before that entry's siblings.
    pub(crate) fn descend(&mut self, names: Vec<OsString>) {
        self.pending.push(names.into_iter());
        // The next step takes one name off, as it does after an entry.
        self.path.push("_");
    }

    /// How many folders lie between the top and the current entry.
    pub(crate) fn depth(&self) -> usize {
        self.pending.len().saturating_sub(1)
    }

    pub(crate) fn step(&mut self) -> Option<Step> {
        self.path.pop();
        if let Some(name) = self.pending.last_mut()?.next() {
            self.path.push(&name);
            return Some(Step::Entry(name));
        }
        self.pending.pop();
        (!self.pending.is_empty()).then_some(Step::Leave)
    }
}

/// The first stretch of `file` at or after `offset` that is not a hole.
pub(crate) fn next_data(file: &File, offset: u64) -> Result<Option<std::ops::Range<u64>>> {
    use rustix::fs::{SeekFrom, seek};
    match seek(file, SeekFrom::Data(offset)) {
        Ok(start) => Ok(Some(start..seek(file, SeekFrom::Hole(start))?)),
        Err(Errno::NXIO) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// A path for a message. One from a layer can be of any length.
pub(crate) fn abridged(path: &Path) -> String {
    let bytes = path.as_os_str().as_bytes();
    match bytes.len().checked_sub(200) {
        Some(cut @ 1..) => format!("...{}", String::from_utf8_lossy(&bytes[cut..])),
        _ => path.display().to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Goes `depth` folders down, and tells whether one step back leads where it came from.
    fn returns(depth: usize, is_moved: bool) -> Result<bool> {
        let scratch = tempfile::tempdir()?;
        let top = scratch.path().join("top");
        let deepest = top.join("d/".repeat(depth));
        std::fs::create_dir_all(&deepest)?;
        let came_from = identity(&rustix::fs::stat(deepest.join(".."))?);
        let mut cursor = Cursor::at(File::open(&top)?)?;
        (0..depth).try_for_each(|_| cursor.enter("d".as_ref()))?;
        if is_moved {
            std::fs::rename(deepest, scratch.path().join("outside"))?;
        }
        cursor.leave()?;
        Ok(identity(&fstat(&cursor)?) == came_from)
    }

    #[test]
    fn a_cursor_never_climbs_out_through_a_folder_that_was_moved() {
        assert!((1..HELD_LEVELS + 3).all(|depth| returns(depth, false).unwrap()));
        assert!(returns(HELD_LEVELS, true).unwrap());
        let refusal = returns(HELD_LEVELS + 1, true).unwrap_err();
        assert_eq!(refusal.to_string(), "a folder was moved meanwhile");
        assert!(returns(0, false).is_err());
    }
}
