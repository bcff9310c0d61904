//! The fields of a 9P2000.L message: little-endian numbers, and texts with their length.

use rustix::io::{Errno, Result};

/// What is left of a request.
pub(super) struct Fields<'a>(pub(super) &'a [u8]);

impl<'a> Fields<'a> {
    pub(super) fn bytes(&mut self, count: usize) -> Result<&'a [u8]> {
        self.0.split_off(..count).ok_or(Errno::PROTO)
    }

    fn number(&mut self, size: usize) -> Result<u64> {
        let bytes = self.bytes(size)?.iter().rev();
        Ok(bytes.fold(0, |sum, &it| sum << 8 | u64::from(it)))
    }

    pub(super) fn u16(&mut self) -> Result<u16> {
        self.number(2).map(|it| it as u16)
    }

    pub(super) fn u32(&mut self) -> Result<u32> {
        self.number(4).map(|it| it as u32)
    }

    pub(super) fn u64(&mut self) -> Result<u64> {
        self.number(8)
    }

    pub(super) fn text(&mut self) -> Result<&'a [u8]> {
        let length = self.u16()?;
        self.bytes(length.into())
    }

    /// One entry of a folder. A path could lead through a link.
    pub(super) fn name(&mut self) -> Result<&'a [u8]> {
        let is_entry = |it: &&[u8]| !it.contains(&b'/') && !matches!(*it, b"" | b"." | b"..");
        Some(self.text()?).filter(is_entry).ok_or(Errno::INVAL)
    }
}

/// A reply's fields.
#[derive(Default)]
pub(super) struct Reply(pub(super) Vec<u8>);

impl Reply {
    pub(super) fn bytes(mut self, bytes: &[u8]) -> Self {
        self.0.extend(bytes);
        self
    }

    pub(super) fn u32s(self, numbers: &[u32]) -> Self {
        (numbers.iter()).fold(self, |reply, it| reply.bytes(&it.to_le_bytes()))
    }

    pub(super) fn u64s(self, numbers: &[u64]) -> Self {
        (numbers.iter()).fold(self, |reply, it| reply.bytes(&it.to_le_bytes()))
    }

    pub(super) fn text(self, text: &[u8]) -> Self {
        self.bytes(&(text.len() as u16).to_le_bytes()).bytes(text)
    }

    /// The guest has one device for all the files, so theirs is mixed into the inode's number.
    /// With version 0 it would cache nothing.
    pub(super) fn qid(self, mode: u32, device: u64, inode: u64) -> Self {
        let kind = match mode & libc::S_IFMT {
            libc::S_IFDIR => 0x80,
            libc::S_IFLNK => 0x02,
            _ => 0,
        };
        let number = inode ^ (device.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 33 << 32);
        self.bytes(&[kind]).u32s(&[1]).u64s(&[number])
    }

    pub(super) fn of_data(data: &[u8]) -> Self {
        Self::default().u32s(&[data.len() as u32]).bytes(data)
    }
}
