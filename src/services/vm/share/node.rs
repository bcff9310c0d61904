//! A file as the guest holds it. Every call goes by its descriptor, and so follows no link.

use std::{
    mem::MaybeUninit,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    rc::Rc,
};

use rustix::{
    buffer::spare_capacity,
    fs::{
        self, AtFlags, CWD, Gid, Mode, OFlags, RawDir, SeekFrom, Stat, Timespec, Timestamps, Uid,
        XattrFlags,
    },
    io::{self, Errno, Result},
};

use super::{
    LONGEST_ATTRIBUTE,
    message::{Fields, Reply},
};
use crate::plain_file::FileId;

/// So many reads in a row past the end of a file that has shrunk are the kernel's, not a program's.
const MOST_EMPTY_READS: u32 = 100;

#[derive(Clone)]
pub(super) struct Node {
    handle: Rc<OwnedFd>,
    /// The folder and the name by which it was found.
    place: Option<(Rc<OwnedFd>, Rc<[u8]>)>,
    /// The guest's user who holds it, and owns what is made in it.
    user: u32,
}

pub(super) struct Opened {
    pub(super) file: OwnedFd,
    pub(super) id: FileId,
    /// As the guest knows it.
    size: u64,
    empty_reads: u32,
}

impl AsFd for Node {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.handle.as_fd()
    }
}

/// On x86_64 the protocol's flags are the kernel's. No open may wait, as one of a pipe would.
fn open_flags(asked: u32) -> OFlags {
    let passed = OFlags::ACCMODE | OFlags::EXCL | OFlags::TRUNC | OFlags::APPEND | OFlags::SYNC;
    OFlags::from_bits_retain(asked) & passed | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC
}

pub(super) fn describe(it: &Stat) -> Reply {
    const BASIC_FIELDS: u64 = 0x7ff;
    let start = Reply::default().u64s(&[BASIC_FIELDS]);
    (start.qid(it.st_mode, it.st_dev, it.st_ino))
        .u32s(&[it.st_mode, it.st_uid, it.st_gid])
        .u64s(&[it.st_nlink as _, it.st_rdev, it.st_size as _])
        .u64s(&[it.st_blksize as _, it.st_blocks as _])
        .u64s(&[it.st_atime as _, it.st_atime_nsec as _])
        .u64s(&[it.st_mtime as _, it.st_mtime_nsec as _])
        .u64s(&[it.st_ctime as _, it.st_ctime_nsec as _])
        .u64s(&[0; 4])
}

impl Node {
    pub(super) fn open(folder: impl AsFd, name: &[u8], user: u32) -> Result<Self> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let handle = fs::openat(folder, name, flags, Mode::empty())?;
        Ok(Self::new(handle, user))
    }

    fn new(handle: OwnedFd, user: u32) -> Self {
        let (handle, place) = (handle.into(), None);
        Self {
            handle,
            place,
            user,
        }
    }

    pub(super) fn entry(&self, name: &[u8]) -> Result<Self> {
        let place = Some((Rc::clone(&self.handle), name.into()));
        Self::open(self, name, self.user).map(|it| Self { place, ..it })
    }

    /// It leads to the file itself, even if that is a link or has no name left.
    pub(super) fn path(&self) -> String {
        format!("/proc/self/fd/{}", self.handle.as_raw_fd())
    }

    pub(super) fn qid(&self, reply: Reply) -> Result<Reply> {
        fs::fstat(self).map(|it| reply.qid(it.st_mode, it.st_dev, it.st_ino))
    }

    pub(super) fn reopen(&self, flags: u32) -> Result<Opened> {
        let flags = open_flags(flags) - OFlags::EXCL;
        match fs::open(self.path(), flags, Mode::empty()) {
            Err(Errno::ACCESS) if !flags.intersects(OFlags::ACCMODE | OFlags::TRUNC) => {}
            file => return Opened::new(file?),
        }
        // A policy allows a read only by the file's name.
        let (folder, name) = self.place.as_ref().ok_or(Errno::ACCESS)?;
        let file = fs::openat(folder, &**name, flags | OFlags::NOFOLLOW, Mode::empty())?;
        let (file, ours) = (Opened::new(file)?, fs::fstat(self)?);
        // The guest then looks the name up again.
        let is_ours = file.id == (ours.st_dev, ours.st_ino);
        is_ours.then_some(file).ok_or(Errno::STALE)
    }

    pub(super) fn create(
        &self,
        name: &[u8],
        flags: u32,
        mode: Mode,
        group: u32,
    ) -> Result<(Self, Opened)> {
        let flags = open_flags(flags) | OFlags::CREATE | OFlags::NOFOLLOW;
        let file = fs::openat(self, name, flags, mode)?;
        let new = Self::new(io::fcntl_dupfd_cloexec(&file, 0)?, self.user);
        Ok((new.given_to(group), Opened::new(file)?))
    }

    /// For a new file. Outside an image's root there is only one owner to be had.
    pub(super) fn given_to(self, group: u32) -> Self {
        if fs::fstat(&self).is_ok_and(|it| (it.st_uid, it.st_gid) != (self.user, group)) {
            let _ = self.set_owner(self.user, group);
        }
        self
    }

    /// An id with every bit set stays as it is.
    fn set_owner(&self, user: u32, group: u32) -> Result<()> {
        let user = (user != u32::MAX).then(|| Uid::from_raw(user));
        let group = (group != u32::MAX).then(|| Gid::from_raw(group));
        fs::chownat(self, "", user, group, AtFlags::EMPTY_PATH)
    }

    pub(super) fn change(&self, asked: &mut Fields, opened: Option<&Opened>) -> Result<()> {
        let (which, mode) = (asked.u32()?, asked.u32()?);
        let [has_mode, has_user, has_group, has_size] = [1, 2, 4, 8].map(|bit| which & bit != 0);
        let (user, group, size) = (asked.u32()?, asked.u32()?, asked.u64()?);
        let mut time = |is_changed: u32, is_given: u32| {
            let (tv_sec, nanoseconds) = (asked.u64()? as _, asked.u64()? as _);
            let tv_nsec = match (which & is_changed, which & is_given) {
                (0, _) => fs::UTIME_OMIT,
                (_, 0) => fs::UTIME_NOW,
                _ => nanoseconds,
            };
            Result::Ok(Timespec { tv_sec, tv_nsec })
        };
        let times = Timestamps {
            last_access: time(0x10, 0x80)?,
            last_modification: time(0x20, 0x100)?,
        };
        if has_size {
            // Its mode may no longer allow another open.
            match opened.map(|it| fs::ftruncate(&it.file, size)) {
                Some(Ok(())) => {}
                _ => fs::ftruncate(self.reopen(OFlags::WRONLY.bits())?.file, size)?,
            }
        }
        if has_user || has_group {
            let id = |is_asked: bool, id| if is_asked { id } else { u32::MAX };
            self.set_owner(id(has_user, user), id(has_group, group))?;
        }
        if has_mode {
            fs::chmod(self.path(), Mode::from_raw_mode(mode))?;
        }
        // A truncation has set the time, which may take more rights to do again.
        if which & 0x180 != 0 || which & 0x30 != 0 && !has_size {
            fs::utimensat(CWD, self.path(), &times, AtFlags::empty())?;
        }
        Ok(())
    }

    /// With no name, the list of names.
    pub(super) fn attribute(&self, name: &[u8]) -> Result<Vec<u8>> {
        let mut value = Vec::with_capacity(LONGEST_ATTRIBUTE);
        match name {
            [] => fs::listxattr(self.path(), spare_capacity(&mut value)),
            _ => fs::getxattr(self.path(), name, spare_capacity(&mut value)),
        }?;
        Ok(value)
    }

    /// The guest asks for a removal as for a replacement by nothing.
    pub(super) fn set_attribute(&self, name: &[u8], value: &[u8], flags: u32) -> Result<()> {
        match (value, XattrFlags::from_bits_truncate(flags)) {
            ([], XattrFlags::REPLACE) => fs::removexattr(self.path(), name),
            (_, flags) => fs::setxattr(self.path(), name, value, flags),
        }
    }

    pub(super) fn describe_file_system(&self) -> Result<Reply> {
        let it = fs::fstatfs(self)?;
        let start = Reply::default().u32s(&[it.f_type as _, it.f_bsize as _]);
        let counts = [it.f_blocks, it.f_bfree, it.f_bavail, it.f_files, it.f_ffree];
        Ok(start.u64s(&counts).u64s(&[0]).u32s(&[it.f_namelen as _]))
    }
}

impl Opened {
    fn new(file: OwnedFd) -> Result<Self> {
        let status = fs::fstat(&file)?;
        Ok(Self {
            file,
            id: (status.st_dev, status.st_ino),
            size: status.st_size as u64,
            empty_reads: 0,
        })
    }

    /// The guest is being told this.
    pub(super) fn note(&mut self, status: &Stat) {
        if self.id == (status.st_dev, status.st_ino) {
            self.size = status.st_size as u64;
        }
    }

    pub(super) fn read(&mut self, offset: u64, count: usize) -> Result<Reply> {
        let mut data = vec![0; count];
        let count = io::pread(&self.file, &mut data, offset)?;
        // Linux 6.12 asks for ever for what the host has cut off.
        let is_cut_off = count == 0 && offset < self.size;
        self.empty_reads = (self.empty_reads + 1) * u32::from(is_cut_off);
        if self.empty_reads > MOST_EMPTY_READS {
            self.empty_reads = 0;
            return Err(Errno::NODATA);
        }
        Ok(Reply::of_data(&data[..count]))
    }

    pub(super) fn write(&mut self, offset: u64, data: &[u8]) -> Result<usize> {
        let count = io::pwrite(&self.file, data, offset)?;
        self.size = self.size.max(offset + count as u64);
        Ok(count)
    }

    pub(super) fn list(&self, offset: u64, most: usize) -> Result<Reply> {
        fs::seek(&self.file, SeekFrom::Start(offset))?;
        let mut buffer = vec![MaybeUninit::uninit(); most.max(1024)];
        let (mut entries, mut listed) = (RawDir::new(&self.file, &mut buffer), Reply::default());
        while let Some(entry) = entries.next().transpose()? {
            let mode = entry.file_type().as_raw_mode();
            let fields = Reply::default().qid(mode, self.id.0, entry.ino());
            let fields = fields.u64s(&[entry.next_entry_cookie()]);
            // A type that is not known has every bit here, and none there.
            let fields = fields.bytes(&[(mode >> 12) as u8 % 15]);
            let fields = fields.text(entry.file_name().to_bytes());
            if listed.0.len() + fields.0.len() > most {
                break;
            }
            listed = listed.bytes(&fields.0);
        }
        Ok(Reply::of_data(&listed.0))
    }
}
