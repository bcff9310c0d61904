//! Lets a folder of the host be renamed in a `--cow` folder, and one of an image in the root, where
//! the overlay would say EXDEV. The folder is rebuilt in the upper layer, and then the kernel makes
//! the caller's own call. So a path that changes in the caller's memory gains it nothing.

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
    fcntl::{OFlag, readlink},
    sys::{
        stat::fstat,
        statfs::{OVERLAYFS_SUPER_MAGIC, fstatfs},
    },
};

use self::entry::{Inode, Operand};
use super::{
    Held, by_descriptor,
    caller::{Caller, HERE},
    deputy::{Deputy, Task},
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
        let may_need_help = match held.deputy {
            Some(_) => may_move_folder(&held),
            None => Rename::of(&held, false).map(|rename| rename.is_some()),
        };
        if may_need_help != Ok(true) {
            return held.answer(Response::Proceed);
        }
        if self.queue.is_none() {
            self.queue = self.start_worker(held.deputy.as_deref());
        }
        let unsent = match &self.queue {
            Some(queue) => queue.try_send(held),
            None => Err(TrySendError::Disconnected(held)),
        };
        if let Err(TrySendError::Full(held) | TrySendError::Disconnected(held)) = unsent {
            held.answer(Response::Proceed);
        }
    }

    fn start_worker(&self, deputy: Option<&Deputy>) -> Option<SyncSender<Held>> {
        let (queue, waiting) = mpsc::sync_channel::<Held>(QUEUE);
        let (user, at_work) = (self.user, Arc::clone(&self.at_work));
        // A rebuild would hold up all else that the first deputy does.
        let deputy = deputy.map(|first| Deputy::new(Arc::clone(&first.brief)));
        let work = move || {
            for held in waiting {
                let _at_work = lock(&at_work);
                // The tree may have changed while the call waited, so it is looked up again.
                let prepare = |rename: Rename| rename.prepare(&rename.folders()?, &held, user);
                let prepared = match &deputy {
                    Some(deputy) => deputy.ask(&held, Task::Rename, None).map(drop),
                    None => Rename::of(&held, false).and_then(|it| it.map_or(Ok(()), prepare)),
                };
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

/// The source and the target, each as a folder and the address of a path, and the flags.
fn operands(held: &Held) -> ((u64, u64), (u64, u64), u32) {
    let [a, b, c, d, e, _] = held.arguments();
    match held.name {
        "rename" => ((HERE, a), (HERE, b), 0),
        "renameat" => ((a, b), (c, d), 0),
        _ => ((a, b), (c, d), e as u32),
    }
}

/// All that the supervisor can tell in an image, whose folders it may be unable to touch.
fn may_move_folder(held: &Held) -> Result<bool> {
    let (caller, ((start, address), _, flags)) = (held.caller(), operands(held));
    let source = caller.find(start, &caller.path(address)?, OFlag::O_NOFOLLOW)?;
    Ok(flags == libc::RENAME_EXCHANGE || fstat(source)?.st_mode & libc::S_IFMT == libc::S_IFDIR)
}

/// A rename within a `--cow` folder, or within the root of an image.
pub(super) struct Rename {
    from: Operand,
    to: Operand,
    flags: u32,
    is_in_root: bool,
}

impl Rename {
    /// `None` if the kernel is sure to need no help.
    pub(super) fn of(held: &Held, has_image: bool) -> Result<Option<Self>> {
        let (caller, (from, to, flags)) = (held.caller(), operands(held));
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
        let is_in_root =
            has_image && mount == sys::mount::id_of(caller.entry("root")?.as_fd(), c"")?;
        if mount != sys::mount::id_of(to.folder.as_fd(), c"")?
            || !(is_in_root || is_cow(caller, mount)?)
        {
            return Ok(None);
        }
        held.confirm()?;
        let needs_help = source.may_be_merged()? || (is_exchange && to.open()?.may_be_merged()?);
        Ok(needs_help.then_some(Self {
            from,
            to,
            flags,
            is_in_root,
        }))
    }

    /// The folders that it moves. Nothing is copied for a rename that would fail anyway.
    pub(super) fn folders(&self) -> Result<Vec<&Operand>> {
        let Self {
            from, to, flags, ..
        } = self;
        let source = from.open()?;
        let target = match to.open() {
            Err(Errno::ENOENT) => None,
            result => Some(result?),
        };
        let mut moves = vec![(from, &source, to)];
        match (&target, *flags) {
            (Some(target), libc::RENAME_EXCHANGE) => moves.push((to, target, from)),
            (None, libc::RENAME_EXCHANGE) | (Some(_), libc::RENAME_NOREPLACE) => {
                return Ok(Vec::new());
            }
            (Some(target), _) if !target.is_folder() => return Ok(Vec::new()),
            _ => {}
        }
        moves.retain(|(_, entry, _)| entry.is_folder());
        for (from, folder, to) in &moves {
            check_move(from, folder, to)?;
        }
        if let Some(target) = target.as_ref().filter(|_| *flags == 0) {
            if target.path()? == source.path()? {
                return Ok(Vec::new());
            }
            // The overlay would say EXDEV first, and make the caller try a copy.
            if !target.names()?.is_empty() {
                return Err(Errno::ENOTEMPTY);
            }
        }
        Ok(moves.into_iter().map(|(place, ..)| place).collect())
    }

    /// `user` is the only owner whose files a `--cow` folder can copy.
    pub(super) fn prepare(
        &self,
        folders: &[&Operand],
        held: &Held,
        user: (u32, u32),
    ) -> Result<()> {
        let (user, is_wanted) = ((!self.is_in_root).then_some(user), || held.confirm());
        (folders.iter()).try_for_each(|place| rebuild::make_movable(place, user, &is_wanted))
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
