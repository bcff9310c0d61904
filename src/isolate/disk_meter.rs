//! A short-lived process that measures upper layers while a workload writes to them. In the
//! sandbox's user namespace it may enter folders that their owner has locked.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use nix::sched::{CloneFlags, setns};

use crate::{
    ExitOnDrop,
    sys::{self, folder::Meter, process::Forked},
};

/// Forks the meter. It sends the bytes in `folders` down `channel`, or as many as it took to pass
/// `limit`. It sends nothing if it lost its way, as it does when a folder is moved under it.
pub fn measure_disk(
    folders: &[OwnedFd],
    limit: u64,
    user: Option<BorrowedFd>,
    channel: BorrowedFd,
) -> nix::Result<Forked> {
    let mut meter = Meter::new(limit);
    let needed = folders.iter().map(AsFd::as_fd).chain(user).chain([channel]);
    let mut keep: Vec<_> = needed.map(|fd| fd.as_raw_fd()).collect();
    keep.sort_unstable();
    let _blocked = sys::signal::AllBlocked::new()?;
    // SAFETY: the child only runs this module's code, and ends in `exit` even if that panics.
    if let Some(child) = unsafe { sys::process::fork(0, None) }? {
        return Ok(child);
    }
    let _never_return = ExitOnDrop;
    // SAFETY: it uses only the kept descriptors, and never returns to the others' owners.
    let is_ready = unsafe { sys::fd::close_all_except(&keep) }.is_ok()
        && user.is_none_or(|user| setns(user, CloneFlags::CLONE_NEWUSER).is_ok());
    if is_ready && folders.iter().all(|it| meter.add(it.as_fd()).is_ok()) {
        let _ = sys::fd::send(channel, &meter.total.to_ne_bytes(), &[]);
    }
    sys::process::exit(0)
}
