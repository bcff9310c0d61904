//! FUSE's messages, as `linux/fuse.h` has them: little-endian numbers, and texts that end in a zero.

use rustix::{
    fs::Statx,
    io::{Errno, Result},
};

/// The most bytes in one read or write.
pub(super) const LONGEST_DATA: usize = 512 << 10;
pub(crate) const LONGEST_MESSAGE: usize = LONGEST_DATA + 4096;
/// A reply's length, its error, and its request's number.
pub(crate) const REPLY_HEAD: usize = 16;

/// The kinds of request.
pub(super) mod kind {
    pub(crate) const LOOKUP: u32 = 1;
    pub(crate) const FORGET: u32 = 2;
    pub(crate) const GETATTR: u32 = 3;
    pub(crate) const SETATTR: u32 = 4;
    pub(crate) const READLINK: u32 = 5;
    pub(crate) const SYMLINK: u32 = 6;
    pub(crate) const MKNOD: u32 = 8;
    pub(crate) const MKDIR: u32 = 9;
    pub(crate) const UNLINK: u32 = 10;
    pub(crate) const RMDIR: u32 = 11;
    pub(crate) const RENAME: u32 = 12;
    pub(crate) const LINK: u32 = 13;
    pub(crate) const OPEN: u32 = 14;
    pub(crate) const READ: u32 = 15;
    pub(crate) const WRITE: u32 = 16;
    pub(crate) const STATFS: u32 = 17;
    pub(crate) const RELEASE: u32 = 18;
    pub(crate) const FSYNC: u32 = 20;
    pub(crate) const SETXATTR: u32 = 21;
    pub(crate) const GETXATTR: u32 = 22;
    pub(crate) const LISTXATTR: u32 = 23;
    pub(crate) const REMOVEXATTR: u32 = 24;
    pub(crate) const FLUSH: u32 = 25;
    pub(crate) const INIT: u32 = 26;
    pub(crate) const OPENDIR: u32 = 27;
    pub(crate) const READDIR: u32 = 28;
    pub(crate) const RELEASEDIR: u32 = 29;
    pub(crate) const FSYNCDIR: u32 = 30;
    pub(crate) const GETLK: u32 = 31;
    pub(crate) const SETLK: u32 = 32;
    pub(crate) const SETLKW: u32 = 33;
    pub(crate) const ACCESS: u32 = 34;
    pub(crate) const CREATE: u32 = 35;
    pub(crate) const INTERRUPT: u32 = 36;
    pub(crate) const BATCH_FORGET: u32 = 42;
    pub(crate) const FALLOCATE: u32 = 43;
    pub(crate) const RENAME2: u32 = 45;
    pub(crate) const TMPFILE: u32 = 51;
}

/// Who asks what, about which file.
#[derive(Clone, Copy)]
pub(super) struct Head {
    pub(super) kind: u32,
    pub(super) number: u64,
    pub(super) node: u64,
    pub(super) user: u32,
    pub(super) group: u32,
}

/// What is left of a request.
pub(super) struct Fields<'a>(pub(super) &'a [u8]);

impl<'a> Fields<'a> {
    /// What follows a request's length.
    pub(super) fn head(&mut self) -> Result<Head> {
        let (kind, [number, node]) = (self.u32()?, self.u64s()?);
        let [user, group, _, _] = self.u32s()?;
        Ok(Head {
            kind,
            number,
            node,
            user,
            group,
        })
    }

    pub(super) fn bytes(&mut self, count: usize) -> Result<&'a [u8]> {
        self.0.split_off(..count).ok_or(Errno::PROTO)
    }

    pub(super) fn u32s<const N: usize>(&mut self) -> Result<[u32; N]> {
        let words = self.bytes(4 * N)?.as_chunks().0;
        Ok(std::array::from_fn(|at| u32::from_le_bytes(words[at])))
    }

    pub(super) fn u64s<const N: usize>(&mut self) -> Result<[u64; N]> {
        let words = self.bytes(8 * N)?.as_chunks().0;
        Ok(std::array::from_fn(|at| u64::from_le_bytes(words[at])))
    }

    pub(super) fn u32(&mut self) -> Result<u32> {
        self.u32s().map(|[it]| it)
    }

    pub(super) fn u64(&mut self) -> Result<u64> {
        self.u64s().map(|[it]| it)
    }

    pub(super) fn text(&mut self) -> Result<&'a [u8]> {
        let length = self.0.iter().position(|&it| it == 0).ok_or(Errno::PROTO)?;
        Ok(&self.bytes(length + 1)?[..length])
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

/// The guest has one device for all the files, so theirs is mixed into the inode's number.
pub(super) fn inode_number(device: u64, inode: u64) -> u64 {
    inode ^ (device.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 33 << 32)
}

pub(super) fn device_of(it: &Statx) -> u64 {
    rustix::fs::makedev(it.stx_dev_major, it.stx_dev_minor)
}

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

    pub(super) fn status(self, it: &Statx) -> Self {
        let times = [it.stx_atime, it.stx_mtime, it.stx_ctime];
        let device = rustix::fs::makedev(it.stx_rdev_major, it.stx_rdev_minor) as u32;
        self.u64s(&[inode_number(device_of(it), it.stx_ino)])
            .u64s(&[it.stx_size, it.stx_blocks])
            .u64s(&times.map(|it| it.tv_sec as u64))
            .u32s(&times.map(|it| it.tv_nsec))
            .u32s(&[it.stx_mode.into(), it.stx_nlink, it.stx_uid, it.stx_gid])
            .u32s(&[device, it.stx_blksize, 0])
    }

    /// The whole message that answers the request with this number.
    pub(super) fn to(number: u64, result: Result<Self>) -> Vec<u8> {
        let error = result.as_ref().err().map_or(0, |it| -it.raw_os_error());
        let fields = result.unwrap_or_default().0;
        let head = Self::default().u32s(&[(REPLY_HEAD + fields.len()) as u32, error as u32]);
        head.u64s(&[number]).bytes(&fields).0
    }
}
