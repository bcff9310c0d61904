//! Reads the files of `/proc` and of cgroups.

use std::{
    ffi::OsString,
    fs::File,
    io::{self, Read},
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
};

/// Such a file reports no size, so `fs::read` would ask in vain and then read in small steps.
pub fn read(path: impl AsRef<Path>) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(4096);
    File::open(path)?.take(u64::MAX).read_to_end(&mut bytes)?;
    Ok(bytes)
}

pub fn read_text(path: impl AsRef<Path>) -> io::Result<String> {
    read(path).map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
}

/// The value of `key` in a file of "key value" lines.
pub fn counter(text: &str, key: &str) -> Option<u64> {
    text.lines()
        .find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok())
}

/// What follows `name` on its line of a file such as `status`.
pub fn field(path: impl AsRef<Path>, name: &str) -> Option<String> {
    let value = |line: &str| Some(line.strip_prefix(name)?.trim().into());
    read_text(path).ok()?.lines().find_map(value)
}

/// A line of `mountinfo`.
pub struct Mount<'a> {
    pub id: &'a [u8],
    pub parent: &'a [u8],
    root: &'a [u8],
    point: &'a [u8],
    /// These three are the file system's.
    pub kind: &'a [u8],
    pub source: &'a [u8],
    pub(crate) options: &'a [u8],
}

pub fn mounts(table: &[u8]) -> impl DoubleEndedIterator<Item = Mount<'_>> {
    table.split(|&byte| byte == b'\n').filter_map(|line| {
        let mut fields = line.split(|&byte| byte == b' ');
        Some(Mount {
            id: fields.next()?,
            parent: fields.next()?,
            root: fields.nth(1)?,
            point: fields.next()?,
            kind: fields.find(|field| *field == b"-").and(fields.next())?,
            source: fields.next()?,
            options: fields.next()?,
        })
    })
}

impl Mount<'_> {
    /// The folder of its file system that it shows.
    pub(crate) fn root(&self) -> PathBuf {
        unescape(self.root)
    }

    pub fn point(&self) -> PathBuf {
        unescape(self.point)
    }
}

/// The kernel writes white space and backslashes as three octal digits.
fn unescape(path: &[u8]) -> PathBuf {
    let mut pieces = path.split(|&byte| byte == b'\\');
    let mut bytes = pieces.next().unwrap_or_default().to_vec();
    let append = |byte: u8, digit: &u8| (byte << 3) | (digit & 7);
    for (digits, rest) in pieces.filter_map(|piece| piece.split_at_checked(3)) {
        bytes.push(digits.iter().fold(0, append));
        bytes.extend(rest);
    }
    OsString::from_vec(bytes).into()
}
