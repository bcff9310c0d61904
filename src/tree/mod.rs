//! Works on a tree that untrusted code has filled, and may still be changing. All is done by
//! descriptor: no link is followed, no path is too long, and few descriptors are open at any depth.

mod walk;

use std::{
    ffi::{OsStr, OsString},
    fs::File,
    io::{self, Result},
    ops::Range,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

use isolate::sys::folder;
use rustix::{
    buffer::spare_capacity,
    fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags, SeekFrom, Stat, XattrFlags},
    io::Errno,
};

pub(crate) use self::walk::{Cursor, Walk, WalkStep};

const FOLDER: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW);
/// The kernel's bound on an extended attribute, and on a file's list of their names.
pub(crate) const MAX_ATTRIBUTE: usize = 64 << 10;

#[derive(Clone, Copy)]
pub(crate) enum Mounts {
    Cross,
    /// A mount on the way, or on the entry itself, is `EXDEV`.
    Refuse,
}

/// Opens `path` through no link. It may be empty or of any length, and if it is relative, it can't
/// lead out of `top`. With `PATH | NOFOLLOW`, the last name may be a link.
pub(crate) fn open(
    top: impl AsFd,
    path: impl AsRef<Path>,
    flags: OFlags,
    mounts: Mounts,
) -> Result<OwnedFd> {
    let open = |at: &Option<OwnedFd>, part: &[u8], flags| {
        let mut how = ResolveFlags::NO_SYMLINKS;
        how.set(ResolveFlags::BENEATH, !part.starts_with(b"/"));
        how.set(ResolveFlags::NO_XDEV, matches!(mounts, Mounts::Refuse));
        let at = at.as_ref().map_or(top.as_fd(), AsFd::as_fd);
        let part = if part.is_empty() { b"." } else { part };
        fs::openat2(at, part, flags | OFlags::CLOEXEC, Mode::empty(), how)
    };
    let (mut at, mut rest) = (None, path.as_ref().as_os_str().as_bytes());
    while let Some(fitting) = rest.get(..libc::PATH_MAX as usize) {
        let cut = fitting.iter().rposition(|&byte| byte == b'/');
        let (part, after) = rest.split_at(cut.filter(|&it| it > 0).ok_or(Errno::NAMETOOLONG)?);
        at = Some(open(&at, part, FOLDER | OFlags::PATH)?);
        rest = &after[after.iter().take_while(|&&byte| byte == b'/').count()..];
    }
    Ok(open(&at, rest, flags)?)
}

/// Opens the folder `path` for listing, as [`open`] does.
pub(crate) fn open_below(top: impl AsFd, path: &Path) -> Result<OwnedFd> {
    open(top, path, FOLDER, Mounts::Cross)
}

/// Opens the folder that holds `path`, and gives the last name.
pub(crate) fn open_parent(top: impl AsFd, path: &Path) -> Result<(OwnedFd, &OsStr)> {
    let (parent, last) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
    Ok((open_below(top, parent)?, last))
}

/// Opens the folder `name` for listing. It must be no link, but a way to it is trusted.
pub(crate) fn open_folder(parent: impl AsFd, name: impl AsRef<OsStr>) -> Result<OwnedFd> {
    let flags = FOLDER | OFlags::CLOEXEC;
    Ok(fs::openat(parent, name.as_ref(), flags, Mode::empty())?)
}

/// Opens the regular file `path` for reading. Anything else is an error, and never blocks.
pub(crate) fn open_file(top: impl AsFd, path: impl AsRef<Path>) -> Result<File> {
    let file = open(top, path, OFlags::NONBLOCK | OFlags::NOCTTY, Mounts::Cross)?;
    match file_type(&fs::fstat(&file)?) {
        FileType::RegularFile => Ok(file.into()),
        _ => Err(io::Error::other("it is not a regular file")),
    }
}

/// Makes the new file `name`, for writing.
pub(crate) fn create_file(parent: impl AsFd, name: &OsStr, mode: Mode) -> Result<File> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    Ok(fs::openat(parent, name, flags, mode)?.into())
}

/// The status of `name` itself, if there is such an entry.
pub(crate) fn look(parent: impl AsFd, name: impl AsRef<OsStr>) -> Result<Option<Stat>> {
    match fs::statat(parent, name.as_ref(), AtFlags::SYMLINK_NOFOLLOW) {
        Err(Errno::NOENT) => Ok(None),
        result => Ok(Some(result?)),
    }
}

/// The status of the entry at `path` itself.
pub(crate) fn status(top: impl AsFd, path: &Path) -> Result<Stat> {
    let entry = open(top, path, OFlags::PATH | OFlags::NOFOLLOW, Mounts::Cross)?;
    Ok(fs::fstat(entry)?)
}

pub(crate) fn file_type(status: &Stat) -> FileType {
    FileType::from_raw_mode(status.st_mode)
}

pub(crate) fn is_folder(status: &Stat) -> bool {
    file_type(status) == FileType::Directory
}

pub(crate) fn holds_folder(parent: impl AsFd, name: &OsStr) -> Result<bool> {
    Ok(look(parent, name)?.is_some_and(|it| is_folder(&it)))
}

pub(crate) fn identity(status: &Stat) -> (u64, u64) {
    (status.st_dev, status.st_ino)
}

/// Shows `visit` the name, type and inode of each entry of a newly opened folder, for as long as
/// it returns true. Says whether that was to the end.
pub(crate) fn list(
    opened: impl AsFd,
    mut visit: impl FnMut(&OsStr, FileType, u64) -> bool,
) -> Result<bool> {
    let stop = folder::find(opened.as_fd(), |entry| {
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        let kind = match entry.file_type() {
            FileType::Unknown => look(&opened, name).transpose()?.map(|it| file_type(&it)),
            kind => Ok(kind),
        };
        (kind.map(|kind| (!visit(name, kind, entry.ino())).then_some(()))).transpose()
    })?;
    Ok(stop.transpose()?.is_none())
}

/// What a newly opened folder holds, in the order of the names' bytes.
pub(crate) fn read_names(opened: impl AsFd) -> Result<Vec<OsString>> {
    let mut names = Vec::<OsString>::new();
    list(opened, |name, _, _| {
        names.push(name.into());
        true
    })?;
    names.sort_unstable();
    Ok(names)
}

/// As [`read_names`], for any descriptor of a folder.
pub(crate) fn names(folder: impl AsFd) -> Result<Vec<OsString>> {
    read_names(open_folder(folder, ".")?)
}

/// Removes `name` and all below it, whatever the modes and the depth. It need not exist.
pub(crate) fn remove_tree(parent: impl AsFd, name: impl AsRef<OsStr>) -> Result<()> {
    let (parent, name) = (parent.as_fd(), name.as_ref());
    match fs::unlinkat(parent, name, AtFlags::empty()) {
        Ok(()) | Err(Errno::NOENT) => return Ok(()),
        Err(Errno::ISDIR) => {}
        Err(error) => return Err(error.into()),
    }
    let flags = FOLDER | OFlags::PATH | OFlags::CLOEXEC;
    folder::empty(fs::openat(parent, name, flags, Mode::empty())?.as_fd())?;
    Ok(fs::unlinkat(parent, name, AtFlags::REMOVEDIR)?)
}

/// Whether a file's owner can set this extended attribute. The rest are the host's to give.
pub(crate) fn is_owners_attribute(name: &[u8]) -> bool {
    name.starts_with(b"user.") || name.starts_with(b"system.posix_acl_")
}

/// Shows `visit` the name and the value of each extended attribute that is `wanted`.
pub(crate) fn each_attribute(
    file: BorrowedFd,
    mut wanted: impl FnMut(&[u8]) -> bool,
    mut visit: impl FnMut(&[u8], &[u8]) -> rustix::io::Result<()>,
) -> Result<()> {
    match fs::flistxattr_query(file) {
        Ok(0) | Err(Errno::NOTSUP) => return Ok(()),
        result => result?,
    };
    let [mut names, mut value] = [MAX_ATTRIBUTE; 2].map(Vec::with_capacity);
    fs::flistxattr(file, spare_capacity(&mut names))?;
    for name in names.split(|&byte| byte == 0) {
        if !name.is_empty() && wanted(name) {
            value.clear();
            fs::fgetxattr(file, name, spare_capacity(&mut value))?;
            visit(name, &value)?;
        }
    }
    Ok(())
}

pub(crate) fn copy_attributes(
    from: BorrowedFd,
    to: BorrowedFd,
    wanted: impl FnMut(&[u8]) -> bool,
) -> Result<()> {
    let set = |name: &[u8], value: &[u8]| fs::fsetxattr(to, name, value, XattrFlags::empty());
    each_attribute(from, wanted, set)
}

/// The first stretch of `file` at or after `offset` that is not a hole.
pub(crate) fn next_data(file: &File, offset: u64) -> Result<Option<Range<u64>>> {
    match fs::seek(file, SeekFrom::Data(offset)) {
        Ok(start) => Ok(Some(start..fs::seek(file, SeekFrom::Hole(start))?)),
        Err(Errno::NXIO) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// At most the first `length` bytes of `name`, and then `ending`.
pub(crate) fn name_after(name: &OsStr, length: usize, ending: &str) -> OsString {
    let start = &name.as_bytes()[..name.len().min(length)];
    OsStr::from_bytes(&[start, ending.as_bytes()].concat()).into()
}

/// A path for a message. One from a layer can be of any length.
pub(crate) fn abridged(path: &Path) -> String {
    let bytes = path.as_os_str().as_bytes();
    match bytes.len().checked_sub(200) {
        Some(cut @ 1..) => format!("...{}", String::from_utf8_lossy(&bytes[cut..])),
        _ => path.display().to_string(),
    }
}
