//! Reads the lines of a `mountinfo` file.

use std::{ffi::OsString, os::unix::ffi::OsStringExt, path::PathBuf};

pub struct Entry<'a> {
    pub id: &'a [u8],
    pub parent: &'a [u8],
    point: &'a [u8],
}

pub fn entries(table: &[u8]) -> impl Iterator<Item = Entry<'_>> {
    table.split(|&byte| byte == b'\n').filter_map(|line| {
        let mut fields = line.split(|&byte| byte == b' ');
        Some(Entry {
            id: fields.next()?,
            parent: fields.next()?,
            point: fields.nth(2)?,
        })
    })
}

impl Entry<'_> {
    /// The kernel writes white space and backslashes as three octal digits.
    pub fn point(&self) -> PathBuf {
        let mut pieces = self.point.split(|&byte| byte == b'\\');
        let mut bytes = pieces.next().unwrap_or_default().to_vec();
        for (digits, rest) in pieces.filter_map(|piece| piece.split_at_checked(3)) {
            bytes.push(
                digits
                    .iter()
                    .fold(0u8, |byte, digit| (byte << 3) | (digit & 7)),
            );
            bytes.extend(rest);
        }
        OsString::from_vec(bytes).into()
    }
}
