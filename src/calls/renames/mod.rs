//! Lets a folder of the host be renamed in a `--cow` folder, where the overlay would say EXDEV.
//! The folder is rebuilt in the upper layer, and then the kernel makes the caller's own call. So a
//! path that changes in the caller's memory gains it nothing.

mod entry;
mod rebuild;

use std::{
    os::fd::AsFd,
    path::Path,
    sync::{
        Arc, Mutex,
        mpsc::{self, SyncSender, TrySendError},
    },
    thread,
};

use isolate::sys::{self, listener::Response, mount::OVERLAY_SOURCE};
use launch::{kernel_file, lock};
use nix::{
    Result,
    errno::Errno,
    fcntl::readlink,
    sys::statfs::{OVERLAYFS_SUPER_MAGIC, fstatfs},
};

use self::entry::{Inode, Operand};
use super::{
    Held, by_descriptor,
    caller::{Caller, HERE},
};

/// How many renames may wait for the one that is being prepared.
const QUEUE: usize = 4096;

pub(super) struct Renames {
    /// The workload's uid and gid on the host.
    user: (u32, u32),
    at_work: Arc<Mutex<()>>,
    /// Leads to the thread that rebuilds folders, once one was needed.
    queue: Option<SyncSender<Held>>,
}

impl Renames {
    pub(super) fn new(user: (u32, u32), at_work: Arc<Mutex<()>>) -> Self {
        Self {
            user,
            at_work,
            queue: None,
        }
    }

    pub(super) fn handle(&mut self, held: Held) {
        if !Rename::of(&held).is_ok_and(|rename| rename.is_some()) {
            return held.answer(Response::Proceed);
        }
        if self.queue.is_none() {
            self.queue = self.start_worker();
        }
        let unsent = match &self.queue {
            Some(queue) => queue.try_send(held),
            None => Err(TrySendError::Disconnected(held)),
        };
        if let Err(TrySendError::Full(held) | TrySendError::Disconnected(held)) = unsent {
            held.answer(Response::Proceed);
        }
    }

    fn start_worker(&self) -> Option<SyncSender<Held>> {
        let (queue, waiting) = mpsc::sync_channel::<Held>(QUEUE);
        let (user, at_work) = (self.user, Arc::clone(&self.at_work));
        let work = move || {
            for held in waiting {
                let _at_work = lock(&at_work);
                // The tree may have changed while the call waited, so it is looked up again.
                let prepared = Rename::of(&held)
                    .and_then(|rename| rename.map_or(Ok(()), |rename| rename.prepare(&held, user)));
                held.answer(match prepared {
                    Err(Errno::ENOSPC | Errno::EDQUOT | Errno::ENOTEMPTY) => {
                        Response::Return(prepared)
                    }
                    // The kernel names the fault, or says EXDEV, on which many programs copy.
                    _ => Response::Proceed,
                });
            }
        };
        thread::Builder::new().spawn(work).ok().map(|_| queue)
    }
}

/// A rename within a `--cow` folder.
struct Rename {
    from: Operand,
    to: Operand,
    flags: u32,
}

impl Rename {
    /// `None` if the kernel is sure to need no help.
    fn of(held: &Held) -> Result<Option<Self>> {
        let (caller, [a, b, c, d, e, _]) = (held.caller(), held.arguments());
        let (from, to, flags) = match held.name {
            "rename" => ((HERE, a), (HERE, b), 0),
            "renameat" => ((a, b), (c, d), 0),
            _ => ((a, b), (c, d), e as u32),
        };
        let is_exchange = flags == libc::RENAME_EXCHANGE;
        let from = Operand::named(caller, from)?;
        let source = from.open()?;
        if !(is_exchange || (source.is_folder() && flags & !libc::RENAME_NOREPLACE == 0))
            || fstatfs(&source.fd)?.filesystem_type() != OVERLAYFS_SUPER_MAGIC
        {
            return Ok(None);
        }
        let to = Operand::named(caller, to)?;
        let mount = sys::mount::id_of(from.folder.as_fd(), c"")?;
        if mount != sys::mount::id_of(to.folder.as_fd(), c"")? || !is_cow(caller, mount)? {
            return Ok(None);
        }
        held.confirm()?;
        let needs_help = source.may_be_merged()? || (is_exchange && to.open()?.may_be_merged()?);
        Ok(needs_help.then_some(Self { from, to, flags }))
    }

    /// Copies nothing for a rename that would fail anyway.
    fn prepare(&self, held: &Held, user: (u32, u32)) -> Result<()> {
        let Self { from, to, flags } = self;
        let source = from.open()?;
        let target = match to.open() {
            Err(Errno::ENOENT) => None,
            result => Some(result?),
        };
        let mut moves = vec![(from, &source, to)];
        match (&target, *flags) {
            (Some(target), libc::RENAME_EXCHANGE) => moves.push((to, target, from)),
            (None, libc::RENAME_EXCHANGE) | (Some(_), libc::RENAME_NOREPLACE) => return Ok(()),
            (Some(target), _) if !target.is_folder() => return Ok(()),
            _ => {}
        }
        moves.retain(|(_, entry, _)| entry.is_folder());
        for (from, folder, to) in &moves {
            check_move(from, folder, to)?;
        }
        if let Some(target) = target.as_ref().filter(|_| *flags == 0) {
            if target.path()? == source.path()? {
                return Ok(());
            }
            // The overlay would say EXDEV first, and make the caller try a copy.
            if !target.names()?.is_empty() {
                return Err(Errno::ENOTEMPTY);
            }
        }
        let is_wanted = || held.confirm();
        (moves.iter()).try_for_each(|(place, ..)| rebuild::make_movable(place, user, &is_wanted))
    }
}

fn check_move(from: &Operand, folder: &Inode, to: &Operand) -> Result<()> {
    let [old_parent, new_parent] = [from, to].map(|place| by_descriptor(place.folder.as_fd()));
    entry::check_writable(&old_parent)?;
    entry::check_writable(&new_parent)?;
    let destination = readlink(&new_parent)?;
    if destination != readlink(&old_parent)? {
        entry::check_writable(&by_descriptor(folder.fd.as_fd()))?;
    }
    match Path::new(&destination).starts_with(folder.path()?) {
        true => Err(Errno::EINVAL),
        false => Ok(()),
    }
}

/// A grant can be an overlay of the host's, and ours get new ids when they are mounted anew.
fn is_cow(caller: Caller, mount: u64) -> Result<bool> {
    let table = caller.facts("mountinfo")?;
    let id = mount.to_string();
    let found = kernel_file::mounts(&table).find(|it| it.id == id.as_bytes());
    Ok(found.is_some_and(|it| it.kind == b"overlay" && it.source == OVERLAY_SOURCE.to_bytes()))
}
