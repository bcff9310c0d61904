//! A file or a folder that the guest has opened.

use std::{mem::MaybeUninit, os::fd::OwnedFd, thread, time::Duration};

use rustix::{
    fs::{self, OFlags, RawDir, SeekFrom, Statx},
    io::{self, Errno, Result},
};

use super::{
    message::{Reply, device_of, inode_number},
    node::status_of,
};
use crate::plain_file::{self, TICK};

pub(super) struct Opened {
    pub(super) file: OwnedFd,
    pub(super) appends: bool,
    /// Whether the guest keeps what it has read for as long as the file's time stays the same.
    pub(super) is_checked: bool,
    /// Its number, if it is a granted file. One that replaces it gets the same.
    pub(super) granted: Option<u64>,
    /// Whether the guest has opened such a successor, and keeps that one's pages in its place.
    pub(super) is_stale: bool,
}

impl Opened {
    /// The guest asks for this before it reads from its cache.
    pub(super) fn status(&self) -> Result<Statx> {
        match self.is_stale {
            true => Err(Errno::STALE),
            false => status_of(&self.file),
        }
    }

    pub(super) fn read(&self, offset: u64, count: usize) -> Result<Reply> {
        if self.is_stale {
            return Err(Errno::STALE);
        } else if self.is_checked {
            // A further write within this tick would leave the time as it is.
            let time = status_of(&self.file)?.stx_mtime;
            let time = Duration::new(time.tv_sec.max(0) as u64, time.tv_nsec);
            let now = plain_file::clock().duration_since(std::time::UNIX_EPOCH);
            if now.is_ok_and(|now| now <= time && time < now + TICK) {
                thread::sleep(TICK);
            }
        }
        let (mut data, mut filled) = (vec![0; count], 0);
        // The guest takes a short read for the file's end.
        while filled < count {
            match io::pread(&self.file, &mut data[filled..], offset + filled as u64)? {
                0 => break,
                more => filled += more,
            }
        }
        data.truncate(filled);
        Ok(Reply(data))
    }

    /// `flags` are the file's in the guest, which a program may have changed since the open.
    pub(super) fn write(&mut self, offset: u64, data: &[u8], flags: u32) -> Result<Reply> {
        let append = OFlags::from_bits_retain(flags) & OFlags::APPEND;
        if self.appends == append.is_empty() {
            fs::fcntl_setfl(&self.file, append | OFlags::NONBLOCK)?;
            self.appends = !self.appends;
        }
        let count = io::pwrite(&self.file, data, offset)?;
        Ok(Reply::default().u32s(&[count as u32, 0]))
    }

    pub(super) fn list(&self, offset: u64, most: usize) -> Result<Reply> {
        let device = device_of(&status_of(&self.file)?);
        fs::seek(&self.file, SeekFrom::Start(offset))?;
        let mut buffer = vec![MaybeUninit::uninit(); most.max(1024)];
        let (mut entries, mut listed) = (RawDir::new(&self.file, &mut buffer), Reply::default());
        while let Some(entry) = entries.next().transpose()? {
            let name = entry.file_name().to_bytes();
            let end = listed.0.len() + 24 + name.len().next_multiple_of(8);
            if end > most {
                break;
            }
            // A type that is not known has every bit here, and none there.
            let kind = (entry.file_type().as_raw_mode() >> 12) % 15;
            let numbers = [inode_number(device, entry.ino()), entry.next_entry_cookie()];
            listed = listed.u64s(&numbers).u32s(&[name.len() as u32, kind]);
            listed = listed.bytes(name);
            listed.0.resize(end, 0);
        }
        Ok(listed)
    }
}
