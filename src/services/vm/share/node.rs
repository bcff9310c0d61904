//! A file that the guest has looked up. Every call goes by its descriptor, and so follows no link.

use std::{
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    rc::Rc,
};

use rustix::{
    fs::{self, AtFlags, CWD, Gid, Mode, OFlags, Statx, StatxFlags, Timespec, Timestamps, Uid},
    io::{Errno, Result},
};

use super::{
    message::{Fields, Head, Reply},
    opened::Opened,
};

const LONGEST_ATTRIBUTE: u32 = 64 << 10;

#[derive(Clone)]
pub(super) struct Node {
    handle: Rc<OwnedFd>,
    /// The folder and the name by which it was last found.
    place: Option<(Rc<OwnedFd>, Rc<[u8]>)>,
}

impl AsFd for Node {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.handle.as_fd()
    }
}

/// On x86_64 the guest's flags are the host's. No open may wait, as one of a pipe would.
fn open_flags(asked: u32) -> OFlags {
    let passed = OFlags::ACCMODE | OFlags::EXCL | OFlags::TRUNC | OFlags::APPEND | OFlags::SYNC;
    OFlags::from_bits_retain(asked) & passed | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC
}

/// It leads to the file itself, even if that is a link or has no name left.
fn path_of(file: impl AsFd) -> String {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd())
}

pub(super) fn status_of(file: impl AsFd) -> Result<Statx> {
    let wanted = StatxFlags::BASIC_STATS | StatxFlags::MNT_ID;
    fs::statx(file, "", AtFlags::EMPTY_PATH, wanted)
}

/// As a write does, unless it is root's. The host's kernel takes ours for that in an image.
pub(super) fn clear_set_ids(file: impl AsFd) -> Result<()> {
    let mode = fs::fstat(&file)?.st_mode;
    let bits = mode & (libc::S_ISUID | (libc::S_ISGID * u32::from(mode & libc::S_IXGRP != 0)));
    if bits != 0 {
        // Where this is not allowed, the kernel does it.
        let _ = fs::chmod(path_of(&file), Mode::from_raw_mode(mode & !bits));
    }
    Ok(())
}

impl Node {
    pub(super) fn open(folder: impl AsFd, name: &[u8], flags: OFlags) -> Result<Self> {
        let flags = flags | OFlags::PATH | OFlags::CLOEXEC;
        let (handle, place) = (fs::openat(folder, name, flags, Mode::empty())?.into(), None);
        Ok(Self { handle, place })
    }

    fn at(self, folder: &Rc<OwnedFd>, name: &[u8]) -> Self {
        let place = Some((Rc::clone(folder), name.into()));
        Self { place, ..self }
    }

    pub(super) fn entry(&self, name: &[u8]) -> Result<Self> {
        Ok(Self::open(self, name, OFlags::NOFOLLOW)?.at(&self.handle, name))
    }

    /// What has its name now.
    pub(super) fn successor(&self) -> Result<Self> {
        let (folder, name) = self.place.as_ref().ok_or(Errno::NOENT)?;
        Ok(Self::open(folder, name, OFlags::NOFOLLOW)?.at(folder, name))
    }

    pub(super) fn path(&self) -> String {
        path_of(self)
    }

    pub(super) fn reopen(&self, flags: u32) -> Result<OwnedFd> {
        let flags = open_flags(flags) - OFlags::EXCL;
        match fs::open(self.path(), flags, Mode::empty()) {
            Err(Errno::ACCESS) if !flags.intersects(OFlags::ACCMODE | OFlags::TRUNC) => {}
            file => return file,
        }
        // A policy allows a read only by the file's name.
        let (folder, name) = self.place.as_ref().ok_or(Errno::ACCESS)?;
        let file = fs::openat(folder, &**name, flags | OFlags::NOFOLLOW, Mode::empty())?;
        // The guest then looks the name up again.
        self.is(&file)?.then_some(file).ok_or(Errno::STALE)
    }

    pub(super) fn is(&self, file: &OwnedFd) -> Result<bool> {
        let id = |file| fs::fstat(file).map(|it| (it.st_dev, it.st_ino));
        Ok(id(file.as_fd())? == id(self.as_fd())?)
    }

    /// Without a name, the file gets none.
    pub(super) fn create(
        &self,
        name: Option<&[u8]>,
        flags: u32,
        mode: Mode,
    ) -> Result<(Self, OwnedFd)> {
        let how = name.map_or(OFlags::TMPFILE, |_| OFlags::CREATE | OFlags::NOFOLLOW);
        let name = name.unwrap_or(b".");
        let file = fs::openat(self, name, open_flags(flags) | how, mode)?;
        let new = Self::open(CWD, path_of(&file).as_bytes(), OFlags::empty())?;
        Ok((new.at(&self.handle, name), file))
    }

    /// Gives a new entry to its maker. Outside an image's root there is only one owner to be had.
    pub(super) fn hand_over(&self, new: &Self, to: Head) -> Result<()> {
        let status = fs::fstat(new)?;
        let inherits = fs::fstat(self)?.st_mode & libc::S_ISGID != 0;
        let group = if inherits { status.st_gid } else { to.group };
        if (status.st_uid, status.st_gid) != (to.user, group) {
            let _ = new.set_owner(to.user, group);
        }
        Ok(())
    }

    /// An id with every bit set stays as it is.
    fn set_owner(&self, user: u32, group: u32) -> Result<()> {
        let user = (user != u32::MAX).then(|| Uid::from_raw(user));
        let group = (group != u32::MAX).then(|| Gid::from_raw(group));
        fs::chownat(self, "", user, group, AtFlags::EMPTY_PATH)
    }

    pub(super) fn change<'a>(
        &self,
        asked: &mut Fields,
        opened: impl Fn(u64) -> Option<&'a Opened>,
    ) -> Result<()> {
        let [which, _] = asked.u32s()?;
        let [handle, size, _, read_at, written_at, _] = asked.u64s()?;
        let [read_nanos, written_nanos, _, mode, _, user, group] = asked.u32s()?;
        let [has_mode, has_user, has_group, has_size, has_handle] =
            [1, 2, 4, 8, 0x40].map(|bit| which & bit != 0);
        if has_size {
            // Its mode may no longer allow another open.
            match opened(handle).filter(|_| has_handle) {
                Some(it) => fs::ftruncate(&it.file, size),
                None => fs::ftruncate(self.reopen(OFlags::WRONLY.bits())?, size),
            }?;
        }
        if has_size && which & 0x800 != 0 {
            clear_set_ids(self)?;
        }
        if has_user || has_group {
            let id = |is_asked: bool, id| if is_asked { id } else { u32::MAX };
            self.set_owner(id(has_user, user), id(has_group, group))?;
        }
        if has_mode {
            fs::chmod(self.path(), Mode::from_raw_mode(mode))?;
        }
        let time = |is_changed: u32, is_now: u32, seconds: u64, nanos: u32| Timespec {
            tv_sec: seconds as _,
            tv_nsec: match (which & is_changed, which & is_now) {
                (0, _) => fs::UTIME_OMIT,
                (_, 0) => nanos.into(),
                _ => fs::UTIME_NOW,
            },
        };
        let times = Timestamps {
            last_access: time(0x10, 0x80, read_at, read_nanos),
            last_modification: time(0x20, 0x100, written_at, written_nanos),
        };
        // A truncation has set the time, which may take more rights to do again.
        if which & 0x30 != 0 && !has_size {
            fs::utimensat(CWD, self.path(), &times, AtFlags::empty())?;
        }
        Ok(())
    }

    /// With no name, the list of names. With no room, their size.
    pub(super) fn attribute(&self, name: Option<&[u8]>, room: u32) -> Result<Reply> {
        let mut value = vec![0; room.min(LONGEST_ATTRIBUTE) as usize];
        let size = match name {
            None => fs::listxattr(self.path(), &mut value),
            Some(name) => fs::getxattr(self.path(), name, &mut value),
        }?;
        value.truncate(size);
        Ok(match room {
            0 => Reply::default().u32s(&[size as u32, 0]),
            _ => Reply(value),
        })
    }

    pub(super) fn describe_file_system(&self) -> Result<Reply> {
        let it = fs::fstatfs(self)?;
        let counts = [it.f_blocks, it.f_bfree, it.f_bavail, it.f_files, it.f_ffree];
        let sizes = [it.f_bsize, it.f_namelen, it.f_frsize].map(|it| it as u32);
        Ok(Reply::default().u64s(&counts).u32s(&sizes).u32s(&[0; 7]))
    }
}
