//! Who the workload is on the host. An ordinary caller's workload is that caller. Root's is an
//! unprivileged stand-in, because uid 0 owns the system's files even without capabilities.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::fs::MetadataExt,
    },
};

use caps::Capability;
use isolate::{USER_ID, sys};
use nix::unistd::{Pid, getegid, geteuid};

use crate::{
    error::{Cannot, Error, Result},
    host,
};

/// Above the ranges that useradd, /etc/subuid and systemd hand out, and below 2^31.
const STAND_IN_ID: u32 = 2_100_000_000;
const NOBODY_ID: u32 = 65534;

#[derive(Clone)]
pub struct Identity {
    pub host_uid: u32,
    pub host_gid: u32,
    pub is_stand_in: bool,
    /// The uid and gid that these are inside.
    pub inner_id: u32,
}

impl Identity {
    /// The caller, even if that is root: without a mount, no stand-in could write root's grants.
    pub(crate) fn unchanged() -> Self {
        Self {
            host_uid: geteuid().as_raw(),
            host_gid: getegid().as_raw(),
            is_stand_in: false,
            inner_id: USER_ID,
        }
    }

    pub fn of_caller() -> Result<Self> {
        let caller = Self::unchanged();
        // The real root owns /proc, under whatever uid our own user namespace shows it.
        let real_root = fs::metadata("/proc/version").cannot("inspect /proc, which hutch needs")?;
        if real_root.uid() != caller.host_uid || caller.host_uid == NOBODY_ID {
            return Ok(caller);
        }
        let id = stand_in_id(caller.host_uid)?;
        Ok(Self {
            host_uid: id,
            host_gid: id,
            is_stand_in: true,
            ..caller
        })
    }

    /// Whether the caller may prepare mounts outside the sandbox.
    pub(crate) fn can_mount(&self) -> Result<bool> {
        host::has(Capability::CAP_SYS_ADMIN)
    }

    /// Maps the user inside `process`'s new namespace to this identity.
    pub(crate) fn map_into(&self, process: Pid) -> io::Result<()> {
        if !self.is_stand_in {
            // The kernel's condition for an unprivileged gid map.
            write_proc(process, "setgroups", "deny")?;
        }
        self.write_maps(process, self.inner_id, self.inner_id)
    }

    fn write_maps(&self, process: Pid, uid: u32, gid: u32) -> io::Result<()> {
        write_proc(process, "uid_map", &format!("{uid} {} 1", self.host_uid))?;
        write_proc(process, "gid_map", &format!("{gid} {} 1", self.host_gid))
    }
}

fn stand_in_id(own_uid: u32) -> Result<u32> {
    let refuse = |obstacle: &str| {
        Error::unsupported(format!(
            "root's command must run as an unprivileged user, but {obstacle}; run hutch as an \
             ordinary user"
        ))
    };
    for needed in [Capability::CAP_SETUID, Capability::CAP_SETGID] {
        if !host::has(needed)? {
            return Err(refuse(&format!("this process lacks {needed}")));
        }
    }
    // A kernel without user namespaces has no map. The clone will say so.
    let Ok(map) = fs::read_to_string("/proc/self/uid_map") else {
        return Ok(STAND_IN_ID);
    };
    let numbers: Vec<u64> = map.split_whitespace().flat_map(str::parse).collect();
    let is_mapped = |id: u64| {
        let mut ranges = numbers.as_chunks().0.iter();
        ranges.any(|&[first, _, count]| (first..first + count).contains(&id))
    };
    [STAND_IN_ID, NOBODY_ID]
        .into_iter()
        .find(|&id| id != own_uid && is_mapped(id.into()))
        .ok_or_else(|| refuse("this user namespace maps no such user"))
}

fn write_proc(process: Pid, name: &str, text: &str) -> io::Result<()> {
    let path = format!("/proc/{process}/{name}");
    let mut file = File::options().write(true).open(path)?;
    file.write_all(text.as_bytes())
}

/// User namespaces that serve as id maps for mounts, one for each owner of a granted path.
#[derive(Default)]
pub struct OwnerMaps(Vec<((u32, u32), File)>);

impl OwnerMaps {
    /// A map through which the files of `uid` and `gid` belong to `borrower`.
    pub(crate) fn lending(
        &mut self,
        uid: u32,
        gid: u32,
        borrower: &Identity,
    ) -> Result<BorrowedFd<'_>> {
        let known = self.0.iter().position(|(owner, _)| *owner == (uid, gid));
        if known.is_none() {
            let holder = sys::process::empty_user_namespace().map_err(host::namespaces_refused)?;
            let map = (borrower.write_maps(holder, uid, gid))
                .and_then(|()| File::open(format!("/proc/{holder}/ns/user")));
            sys::process::reap(Some(holder), true).cannot("reap a helper process")?;
            let map = map.cannot(format_args!("map the files of uid {uid}"))?;
            self.0.push(((uid, gid), map));
        }
        Ok(self.0[known.unwrap_or(self.0.len() - 1)].1.as_fd())
    }
}
