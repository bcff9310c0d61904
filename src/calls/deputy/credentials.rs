//! The deputy takes on a caller's credentials, so that the kernel decides what that user may do.

use isolate::sys::{self, privileges};
use nix::{
    Result,
    errno::Errno,
    sys::stat::{Mode, umask},
    unistd::{Gid, setgroups},
};

use crate::calls::caller::{Caller, Status};

/// Only a thread itself can change its credentials, so they stay as they are while it is held.
pub(super) struct Credentials {
    /// The uid and gid that it reaches and makes files with.
    pub(super) ids: (u32, u32),
    groups: Vec<Gid>,
    capabilities: u64,
    umask: Mode,
    /// The ids of its process and its own, as seen inside.
    pub(super) inner_ids: [u32; 2],
}

impl Credentials {
    pub(super) fn of(caller: Caller) -> Result<Self> {
        Self::from_status(&caller.status()?).ok_or(Errno::EPERM)
    }

    fn from_status(status: &Status) -> Option<Self> {
        let number = |name, radix| u64::from_str_radix(status.field(name)?, radix).ok();
        let groups = status.field("Groups:")?.split_whitespace();
        Some(Self {
            ids: status.file_ids()?,
            groups: (groups.map(|it| it.parse().ok().map(Gid::from_raw))).collect::<Option<_>>()?,
            capabilities: number("CapEff:", 16)?,
            umask: Mode::from_bits_truncate(number("Umask:", 8)? as u32),
            inner_ids: [status.last("NStgid:")?, status.last("NSpid:")?],
        })
    }

    /// Does `work` with these rights on files, and no others.
    pub(super) fn acting<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let result = self.take_on().and_then(|()| work());
        // As half of one user and half of another, the deputy could not judge the next call.
        (privileges::use_capabilities(u64::MAX))
            .and_then(|()| self.use_files_as((0, 0)))
            .unwrap_or_else(|_| sys::process::exit(1));
        result
    }

    fn take_on(&self) -> Result<()> {
        match setgroups(&self.groups) {
            // With a single user nobody can change them, so they are the caller's already.
            Err(Errno::EPERM) if self.ids == (0, 0) => {}
            result => result?,
        }
        umask(self.umask);
        self.use_files_as(self.ids)?;
        privileges::use_capabilities(self.capabilities)
    }

    /// Most calls are root's, whose ids are the deputy's own.
    fn use_files_as(&self, (uid, gid): (u32, u32)) -> Result<()> {
        match self.ids {
            (0, 0) => Ok(()),
            _ => privileges::use_files_as(uid, gid),
        }
    }

    /// Within `acting`, for a look into `/proc`, where a process may always see itself.
    pub(super) fn overriding<T>(&self, look: impl FnOnce() -> Result<T>) -> Result<T> {
        let result = privileges::use_capabilities(u64::MAX).and_then(|()| look());
        privileges::use_capabilities(self.capabilities).and(result)
    }
}
