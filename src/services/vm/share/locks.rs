//! Holds on the host what the guest's processes have locked. The guest's kernel has settled their
//! claims among themselves before it asks, so one open file here holds the locks of them all.
//!
//! The protocol does not tell `flock` from a record lock on the whole file. So such a lock is taken
//! in both kinds, and in doubt is kept until its file is closed.

use std::{collections::HashMap, ops::Range, os::fd::OwnedFd};

use nix::fcntl::{FcntlArg, fcntl};
use rustix::{
    fs::{FlockOperation, flock},
    io::{Errno, Result, fcntl_dupfd_cloexec},
};

use super::{
    message::{Fields, Reply},
    node::Opened,
};
use crate::plain_file::FileId;

const WHOLE: Range<u64> = 0..1 << 63;
/// For each file. Every change looks at them all.
const MOST_LOCKS: usize = 4096;
/// The kinds of lock, and the answers to a request for one.
const READ: u8 = 0;
const WRITE: u8 = 1;
const UNLOCK: u8 = 2;
const GRANTED: u8 = 0;
const BLOCKED: u8 = 1;

#[derive(Clone)]
struct Lock {
    fid: u32,
    pid: u32,
    kind: u8,
    bytes: Range<u64>,
}

struct LockedFile {
    file: OwnedFd,
    held: Vec<Lock>,
}

#[derive(Default)]
pub(super) struct Locks(HashMap<FileId, LockedFile>);

fn range(asked: &mut Fields) -> Result<Range<u64>> {
    let (start, length) = (asked.u64()?, asked.u64()?);
    let end = start.saturating_add(if length == 0 { WHOLE.end } else { length });
    let bytes = start..end.min(WHOLE.end);
    (!bytes.is_empty()).then_some(bytes).ok_or(Errno::INVAL)
}

fn record(kind: u8, bytes: &Range<u64>) -> libc::flock {
    let length = (bytes.end - bytes.start) * u64::from(bytes.end != WHOLE.end);
    libc::flock {
        // On x86_64 the protocol's numbers are the kernel's.
        l_type: kind.into(),
        l_whence: libc::SEEK_SET as _,
        l_start: bytes.start as _,
        l_len: length as _,
        l_pid: 0,
    }
}

fn call(file: &OwnedFd, order: FcntlArg) -> Result<()> {
    (fcntl(file, order).map(drop)).map_err(|it| Errno::from_raw_os_error(it as i32))
}

fn set(file: &OwnedFd, kind: u8, bytes: &Range<u64>) -> Result<()> {
    call(file, FcntlArg::F_OFD_SETLK(&record(kind, bytes)))
}

impl Locks {
    pub(super) fn change(
        &mut self,
        fid: u32,
        opened: &Opened,
        asked: &mut Fields,
    ) -> Result<Reply> {
        let (kind, may_wait) = (asked.bytes(1)?[0], asked.u32()? & 1 != 0);
        let (bytes, pid) = (range(asked)?, asked.u32()?);
        let new = Lock {
            fid,
            pid,
            kind,
            bytes,
        };
        let mut locked = match self.0.remove(&opened.id) {
            Some(locked) => locked,
            None => LockedFile {
                file: fcntl_dupfd_cloexec(&opened.file, 0)?,
                held: Vec::new(),
            },
        };
        let done = match kind {
            READ | WRITE => locked.take(&new, &opened.file),
            UNLOCK => {
                // Every close sends this too, and only that of `flock` is sure to be one that waits.
                let is_meant = may_wait && new.bytes == WHOLE;
                locked.release(&new.bytes, |it| match it.bytes == WHOLE {
                    true => is_meant && it.fid == fid,
                    false => it.pid == pid,
                })
            }
            _ => Err(Errno::INVAL),
        };
        if !locked.held.is_empty() {
            self.0.insert(opened.id, locked);
        }
        match done {
            Err(Errno::AGAIN) => Ok(Reply::default().bytes(&[BLOCKED])),
            done => done.map(|()| Reply::default().bytes(&[GRANTED])),
        }
    }

    /// A lock of the host's. The guest does not say which kind it has in mind.
    pub(super) fn find(&self, opened: &Opened, asked: &mut Fields) -> Result<Reply> {
        asked.bytes(1)?;
        let mut found = record(WRITE, &range(asked)?);
        let file = self.0.get(&opened.id).map_or(&opened.file, |it| &it.file);
        call(file, FcntlArg::F_OFD_GETLK(&mut found))?;
        let reply = Reply::default().bytes(&[found.l_type as u8]);
        let reply = reply.u64s(&[found.l_start as _, found.l_len as _]);
        Ok(reply.u32s(&[0]).text(b""))
    }

    pub(super) fn close(&mut self, fid: u32, opened: &Opened) -> Result<()> {
        let Some(mut locked) = self.0.remove(&opened.id) else {
            return Ok(());
        };
        locked.release(&WHOLE, |it| it.fid == fid)?;
        (self.0).extend((!locked.held.is_empty()).then_some((opened.id, locked)));
        Ok(())
    }
}

impl LockedFile {
    fn take(&mut self, new: &Lock, own: &OwnedFd) -> Result<()> {
        // The guest has granted the new lock, so one that was kept in doubt has gone.
        let is_stale = |it: &Lock| it.fid != new.fid && (it.kind == WRITE || new.kind == WRITE);
        self.release(&WHOLE, |it| it.bytes == WHOLE && is_stale(it))?;
        if self.held.is_empty() {
            self.file = fcntl_dupfd_cloexec(own, 0)?;
        } else if self.held.len() >= MOST_LOCKS {
            return Err(Errno::NOLCK);
        }
        let is_whole = new.bytes == WHOLE;
        let taken = match set(&self.file, new.kind, &new.bytes) {
            // Only `flock` goes without the right to read or to write.
            Err(Errno::BADF) if is_whole => Ok(()),
            Err(Errno::BADF) => (self.move_to(own)).and_then(|()| set(own, new.kind, &new.bytes)),
            taken => taken,
        };
        taken?;
        if is_whole && let Err(errno) = self.set_flock(new.kind) {
            // As on the host, a failed change of a `flock` leaves none.
            self.cut(&WHOLE, |it| it.bytes == WHOLE && it.fid == new.fid);
            return self.settle().and(Err(errno));
        }
        self.cut(&new.bytes, |it| match it.bytes == WHOLE {
            true => is_whole && it.fid == new.fid,
            false => it.pid == new.pid,
        });
        self.held.push(new.clone());
        Ok(())
    }

    /// Goes on with a file that was opened with other rights.
    fn move_to(&mut self, file: &OwnedFd) -> Result<()> {
        let file = fcntl_dupfd_cloexec(file, 0)?;
        if (self.held.iter()).any(|it| set(&file, it.kind, &it.bytes).is_err()) {
            return set(&file, UNLOCK, &WHOLE).and(Err(Errno::NOLCK));
        }
        let old = std::mem::replace(&mut self.file, file);
        self.settle()?;
        flock(&old, FlockOperation::Unlock).and(set(&old, UNLOCK, &WHOLE))
    }

    fn release(&mut self, bytes: &Range<u64>, is_meant: impl Fn(&Lock) -> bool) -> Result<()> {
        match self.cut(bytes, is_meant) {
            true => self.settle(),
            false => Ok(()),
        }
    }

    /// Takes `bytes` out of the locks that are meant, and says whether there were any.
    fn cut(&mut self, bytes: &Range<u64>, is_meant: impl Fn(&Lock) -> bool) -> bool {
        let overlaps = |it: &Range<u64>| it.start < bytes.end && bytes.start < it.end;
        let cut = (self.held).extract_if(.., |it| overlaps(&it.bytes) && is_meant(it));
        let cut = Vec::from_iter(cut);
        for lock in &cut {
            let rests = [lock.bytes.start..bytes.start, bytes.end..lock.bytes.end];
            let rests = rests.into_iter().filter(|it| !it.is_empty());
            (self.held).extend(rests.map(|bytes| Lock { bytes, ..*lock }));
        }
        !cut.is_empty()
    }

    /// Lets the host have all that is no longer held.
    fn settle(&mut self) -> Result<()> {
        self.held.sort_by_key(|it| it.bytes.start);
        let (mut free, end) = (0, WHOLE.end..WHOLE.end);
        for bytes in self.held.iter().map(|it| &it.bytes).chain([&end]) {
            if free < bytes.start {
                set(&self.file, UNLOCK, &(free..bytes.start))?;
            }
            free = free.max(bytes.end);
        }
        let whole = self.held.iter().find(|it| it.bytes == WHOLE);
        self.set_flock(whole.map_or(UNLOCK, |it| it.kind))
    }

    fn set_flock(&self, kind: u8) -> Result<()> {
        let operation = match kind {
            READ => FlockOperation::NonBlockingLockShared,
            WRITE => FlockOperation::NonBlockingLockExclusive,
            _ => FlockOperation::Unlock,
        };
        flock(&self.file, operation)
    }
}
