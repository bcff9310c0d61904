//! The record locks of the guest's processes. They are settled among themselves here, and one open
//! file holds them all on the host: a process may lock through several, and several through one.

use std::{collections::HashMap, ops::Range, os::fd::OwnedFd};

use nix::fcntl::{FcntlArg, fcntl};
use rustix::{
    fs::{FlockOperation, flock},
    io::{Errno, Result, fcntl_dupfd_cloexec},
};

use super::message::{Fields, Reply};

const WHOLE: Range<u64> = 0..1 << 63;
/// For each file. Every change looks at them all.
const MOST_LOCKS: usize = 4096;
const READ: u32 = libc::F_RDLCK as _;
const WRITE: u32 = libc::F_WRLCK as _;
const UNLOCK: u32 = libc::F_UNLCK as _;

#[derive(Clone)]
pub(super) struct Lock {
    /// The open file through which it was taken.
    pub(super) handle: u64,
    pub(super) owner: u64,
    pid: u32,
    kind: u32,
    bytes: Range<u64>,
    is_flock: bool,
}

struct LockedFile {
    file: OwnedFd,
    held: Vec<Lock>,
}

/// By the number of each file.
#[derive(Default)]
pub(super) struct Locks(HashMap<u64, LockedFile>);

impl Lock {
    pub(super) fn read(handle: u64, asked: &mut Fields) -> Result<Self> {
        let ([owner, first, last], [kind, pid, flags]) = (asked.u64s()?, asked.u32s()?);
        let lock = Self {
            handle,
            owner,
            pid,
            kind,
            bytes: first..last.min(WHOLE.end - 1) + 1,
            is_flock: flags & 1 != 0,
        };
        let is_sound = kind <= UNLOCK && !lock.bytes.is_empty();
        is_sound.then_some(lock).ok_or(Errno::INVAL)
    }

    fn overlaps(&self, bytes: &Range<u64>) -> bool {
        self.bytes.start < bytes.end && bytes.start < self.bytes.end
    }

    fn excludes(&self, other: &Self) -> bool {
        self.owner != other.owner
            && self.overlaps(&other.bytes)
            && (self.kind == WRITE || other.kind == WRITE)
    }
}

fn record(kind: u32, bytes: &Range<u64>) -> libc::flock {
    let length = (bytes.end - bytes.start) * u64::from(bytes.end != WHOLE.end);
    libc::flock {
        l_type: kind as _,
        l_whence: libc::SEEK_SET as _,
        l_start: bytes.start as _,
        l_len: length as _,
        l_pid: 0,
    }
}

fn call(file: &OwnedFd, order: FcntlArg) -> Result<()> {
    (fcntl(file, order).map(drop)).map_err(|it| Errno::from_raw_os_error(it as i32))
}

fn set(file: &OwnedFd, kind: u32, bytes: &Range<u64>) -> Result<()> {
    call(file, FcntlArg::F_OFD_SETLK(&record(kind, bytes)))
}

impl Locks {
    /// It never waits: `AGAIN` says that another lock is in the way.
    pub(super) fn change(&mut self, node: u64, file: &OwnedFd, new: &Lock) -> Result<()> {
        match (new.is_flock, new.kind) {
            (true, READ) => flock(file, FlockOperation::NonBlockingLockShared),
            (true, WRITE) => flock(file, FlockOperation::NonBlockingLockExclusive),
            (true, _) => flock(file, FlockOperation::Unlock),
            (false, UNLOCK) => self.release_part(node, &new.bytes, |it| it.owner == new.owner),
            (false, _) => {
                let mut locked = match self.0.remove(&node) {
                    Some(locked) => locked,
                    None => LockedFile {
                        file: fcntl_dupfd_cloexec(file, 0)?,
                        held: Vec::new(),
                    },
                };
                let taken = locked.take(new, file);
                (self.0).extend((!locked.held.is_empty()).then_some((node, locked)));
                taken
            }
        }
    }

    /// A lock that is in the way of `wanted`.
    pub(super) fn find(&self, node: u64, file: &OwnedFd, wanted: &Lock) -> Result<Reply> {
        let locked = self.0.get(&node);
        let own = locked.and_then(|it| it.held.iter().find(|it| it.excludes(wanted)));
        let (kind, bytes) = own.map_or((wanted.kind, &wanted.bytes), |it| (it.kind, &it.bytes));
        let mut found = record(kind, bytes);
        if own.is_none() {
            let file = locked.map_or(file, |it| &it.file);
            call(file, FcntlArg::F_OFD_GETLK(&mut found))?;
        }
        let last = match found.l_len {
            0 => i64::MAX,
            length => found.l_start + (length - 1),
        };
        let reply = Reply::default().u64s(&[found.l_start as _, last as _]);
        Ok(reply.u32s(&[found.l_type as _, own.map_or(0, |it| it.pid)]))
    }

    pub(super) fn release(&mut self, node: u64, is_meant: impl Fn(&Lock) -> bool) -> Result<()> {
        self.release_part(node, &WHOLE, is_meant)
    }

    fn release_part(
        &mut self,
        node: u64,
        bytes: &Range<u64>,
        is_meant: impl Fn(&Lock) -> bool,
    ) -> Result<()> {
        let Some(locked) = self.0.get_mut(&node) else {
            return Ok(());
        };
        locked.cut(bytes, is_meant);
        locked.free_the_rest()?;
        if locked.held.is_empty() {
            self.0.remove(&node);
        }
        Ok(())
    }
}

impl LockedFile {
    fn take(&mut self, new: &Lock, own: &OwnedFd) -> Result<()> {
        if self.held.iter().any(|it| it.excludes(new)) {
            return Err(Errno::AGAIN);
        } else if self.held.len() >= MOST_LOCKS {
            return Err(Errno::NOLCK);
        }
        match set(&self.file, new.kind, &new.bytes) {
            Err(Errno::BADF) => (self.move_to(own)).and_then(|()| set(own, new.kind, &new.bytes)),
            taken => taken,
        }?;
        self.cut(&new.bytes, |it| it.owner == new.owner);
        self.held.push(new.clone());
        Ok(())
    }

    /// Goes on with a file that was opened with other rights.
    fn move_to(&mut self, file: &OwnedFd) -> Result<()> {
        let file = fcntl_dupfd_cloexec(file, 0)?;
        if (self.held.iter()).any(|it| set(&file, it.kind, &it.bytes).is_err()) {
            return set(&file, UNLOCK, &WHOLE).and(Err(Errno::NOLCK));
        }
        set(&std::mem::replace(&mut self.file, file), UNLOCK, &WHOLE)
    }

    /// Takes `bytes` out of the locks that are meant.
    fn cut(&mut self, bytes: &Range<u64>, is_meant: impl Fn(&Lock) -> bool) {
        let cut = (self.held).extract_if(.., |it| it.overlaps(bytes) && is_meant(it));
        for lock in Vec::from_iter(cut) {
            let rests = [lock.bytes.start..bytes.start, bytes.end..lock.bytes.end];
            let rests = rests.into_iter().filter(|it| !it.is_empty());
            (self.held).extend(rests.map(|bytes| Lock { bytes, ..lock }));
        }
    }

    /// Lets the host have all that is no longer held.
    fn free_the_rest(&mut self) -> Result<()> {
        self.held.sort_by_key(|it| it.bytes.start);
        let (mut free, end) = (0, WHOLE.end..WHOLE.end);
        for bytes in self.held.iter().map(|it| &it.bytes).chain([&end]) {
            if free < bytes.start {
                set(&self.file, UNLOCK, &(free..bytes.start))?;
            }
            free = free.max(bytes.end);
        }
        Ok(())
    }
}
