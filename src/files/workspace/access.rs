//! Lets an ordinary user read what a sandbox left in a layer with mode 000, without changing it,
//! and copies an entry's group and ACLs, which with its mode say who may use it.
//!
//! The user namespace of [`gain_rights`] has no names for other users and groups, so there the
//! copying goes to a helper process that has stayed outside.

use std::{
    fs::write,
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd},
    process::Stdio,
    sync::Mutex,
};

use launch::{Cannot, Error, Result, cause, lock};
use nix::{
    sched::{CloneFlags, unshare},
    unistd::{getegid, geteuid},
};
use rustix::{
    buffer::spare_capacity,
    fs::{self, Gid, XattrFlags},
    io::Errno,
};

use crate::{
    helper::{self, HelperProcess, HelperRole},
    tree,
};

/// Under `hutch workspace`.
pub(crate) const SUBCOMMAND: &str = "copy-access";
const COPIER: HelperRole = HelperRole {
    name: "helper that copies ACLs",
    arguments: &["workspace", SUBCOMMAND],
    longest_message: 64,
    lingers: false,
};
const ACLS: [&str; 2] = ["system.posix_acl_access", "system.posix_acl_default"];

/// Like the user namespace that it makes up for, it is the whole process's.
static HELPER: Mutex<Option<HelperProcess>> = Mutex::new(None);

/// Enters a user namespace that maps only the caller, in which modes don't bind it on its own
/// files, on the host's as well. The process must have one thread, and loses this at exec.
pub(crate) fn gain_rights() -> Result<()> {
    let (uid, gid) = (geteuid(), getegid());
    if uid.is_root() {
        return Ok(());
    }
    unshare(CloneFlags::CLONE_NEWUSER).map_err(|error| {
        Error::unsupported(format!(
            "cannot make the user namespace that reading a workspace takes: {}; \
             run \"hutch doctor\"",
            cause(error)
        ))
    })?;
    write("/proc/self/setgroups", "deny")
        .and_then(|()| write("/proc/self/uid_map", format!("{uid} {uid} 1")))
        .and_then(|()| write("/proc/self/gid_map", format!("{gid} {gid} 1")))
        .cannot("map this user into a user namespace (run \"hutch doctor\")")
}

/// Serves [`copy`] until it is dropped.
pub(crate) struct Helper(());

impl Helper {
    /// Must come before `gain_rights`. Root needs neither.
    pub(crate) fn start() -> Result<Self> {
        if !geteuid().is_root() {
            *lock(&HELPER) = Some(COPIER.start(helper::OWN_PROGRAM.as_ref(), Stdio::null())?);
        }
        Ok(Self(()))
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        lock(&HELPER).take();
    }
}

/// The helper's side: it gets two descriptors, and answers with an errno.
pub(crate) fn serve() -> Result<()> {
    let (mut channel, ()) = COPIER.take_up()?;
    while let [model, to] = &std::mem::take(&mut channel.fds)[..] {
        let copied = copy_here(model.as_fd(), to.as_fd()).map_err(Errno::raw_os_error);
        let sent = channel.send(&copied, &[], None);
        (sent.and_then(|()| channel.receive::<()>(None))).cannot("hear the next order")?;
    }
    Ok(())
}

/// Gives `to` the group and the ACLs of `model`, which may be open with `O_PATH`, and no others.
pub(super) fn copy(model: BorrowedFd, to: BorrowedFd) -> io::Result<()> {
    let Some(helper) = &mut *lock(&HELPER) else {
        return Ok(copy_here(model, to)?);
    };
    helper.channel.send(&(), &[model, to], None)?;
    let copied: Result<(), i32> = helper.channel.receive(None)?;
    copied.map_err(io::Error::from_raw_os_error)
}

fn copy_here(model: BorrowedFd, to: BorrowedFd) -> Result<(), Errno> {
    fs::fchown(to, None, Some(Gid::from_raw(fs::fstat(model)?.st_gid)))?;
    (ACLS.iter()).try_for_each(|name| set_acl(to, name, acl(model, name)?))
}

/// For an entry that can't get the group or the ACL of `model`. Takes its own ACLs away, and
/// returns the part of `mode` that then lets nobody new in.
pub(super) fn narrow(model: BorrowedFd, to: BorrowedFd, mode: u32) -> io::Result<u32> {
    ACLS.iter().try_for_each(|name| set_acl(to, name, None))?;
    let everyones = match acl(model, ACLS[0])? {
        Some(_) => 0,
        None => mode & (mode >> 3) & 0o7,
    };
    Ok(mode & !0o77 | everyones << 3 | everyones)
}

fn acl(entry: BorrowedFd, name: &str) -> Result<Option<Vec<u8>>, Errno> {
    let path = format!("/proc/self/fd/{}", entry.as_raw_fd());
    let mut value = Vec::with_capacity(tree::MAX_ATTRIBUTE);
    match fs::getxattr(path, name, spare_capacity(&mut value)) {
        Err(Errno::NODATA | Errno::NOTSUP) => Ok(None),
        result => result.map(|_| Some(value)),
    }
}

fn set_acl(entry: BorrowedFd, name: &str, acl: Option<Vec<u8>>) -> Result<(), Errno> {
    match acl {
        Some(acl) => fs::fsetxattr(entry, name, &acl, XattrFlags::empty()),
        None => match fs::fremovexattr(entry, name) {
            Err(Errno::NODATA | Errno::NOTSUP) => Ok(()),
            result => result,
        },
    }
}
