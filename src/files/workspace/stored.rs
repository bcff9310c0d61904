//! Small versioned JSON files about a layer, each replaced by one rename.

use std::{
    borrow::Borrow,
    ffi::OsString,
    fs::File,
    io::{self, Write},
    os::{
        fd::BorrowedFd,
        unix::ffi::{OsStrExt, OsStringExt},
    },
    path::{Path, PathBuf},
};

use nix::unistd::{setfsgid, setfsuid};
use percent_encoding::{CONTROLS, percent_decode_str, percent_encode};
use rustix::{
    fs::{Mode, OFlags, fstat, openat, renameat},
    io::Errno,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::tree;

const VERSION: u64 = 1;

/// A path that is stored percent-encoded, as it need not be UTF-8.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub(super) struct StoredPath(pub(super) PathBuf);

impl From<String> for StoredPath {
    fn from(text: String) -> Self {
        Self(OsString::from_vec(percent_decode_str(&text).collect()).into())
    }
}

impl From<StoredPath> for String {
    fn from(path: StoredPath) -> Self {
        const ESCAPED: &percent_encoding::AsciiSet = &CONTROLS.add(b'%');
        percent_encode(path.0.as_os_str().as_bytes(), ESCAPED).collect()
    }
}

impl From<&Path> for StoredPath {
    fn from(path: &Path) -> Self {
        Self(path.into())
    }
}

impl Borrow<Path> for StoredPath {
    fn borrow(&self) -> &Path {
        &self.0
    }
}

#[derive(Serialize, Deserialize)]
struct StoredFile<T> {
    version: u64,
    contents: T,
}

pub(super) fn read<T: DeserializeOwned>(folder: BorrowedFd, name: &str) -> io::Result<Option<T>> {
    let text = match tree::open_file(folder, name) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        file => io::read_to_string(file?)?,
    };
    match serde_json::from_str::<StoredFile<serde::de::IgnoredAny>>(&text)?.version {
        VERSION => Ok(Some(serde_json::from_str::<StoredFile<T>>(&text)?.contents)),
        other => Err(io::Error::new(
            io::ErrorKind::Unsupported,
            format!("{name} has format version {other}; use a newer hutch"),
        )),
    }
}

/// Scratch space only takes files of the sandbox's user, which root is not.
fn as_owner<T>(folder: BorrowedFd, change: impl Fn() -> Result<T, Errno>) -> Result<T, Errno> {
    match change() {
        Err(Errno::OVERFLOW) => {
            let owner = fstat(folder)?;
            let (uid, gid) = (setfsuid(owner.st_uid.into()), setfsgid(owner.st_gid.into()));
            let result = change();
            setfsuid(uid);
            setfsgid(gid);
            result
        }
        result => result,
    }
}

/// A `durable` file outlasts a power cut.
pub(super) fn write(
    folder: BorrowedFd,
    name: &str,
    contents: &impl Serialize,
    durable: bool,
) -> io::Result<()> {
    let (draft, version) = (format!("{name}.new"), VERSION);
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC | OFlags::NOFOLLOW;
    let mode = Mode::RUSR | Mode::WUSR;
    let mut file = File::from(as_owner(folder, || {
        openat(folder, &draft, flags | OFlags::CLOEXEC, mode)
    })?);
    file.write_all(&serde_json::to_vec(&StoredFile { version, contents })?)?;
    if durable {
        file.sync_all()?;
    }
    as_owner(folder, || renameat(folder, &draft, folder, name))?;
    if durable {
        rustix::fs::fsync(tree::open_folder(folder, ".")?)?;
    }
    Ok(())
}
