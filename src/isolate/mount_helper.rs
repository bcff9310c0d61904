//! A short-lived process that joins a running sandbox's namespaces to change its mounts. It stays
//! outside the pid namespace, so nothing inside can see it.

use std::{
    ffi::CStr,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use nix::{
    errno::Errno,
    fcntl::{OFlag, open},
    mount::{MntFlags, umount2},
    sched::{CloneFlags, setns, unshare},
    sys::stat::Mode,
    unistd::fchdir,
};

use crate::{
    ExitOnDrop, Notice, Setup, Stage,
    cover::{self, HOSTS_SPARE, StandIns},
    namespaces, root,
    step::{Cover, Covered, Step, Tree},
    sys::{self, process::Forked},
};

pub enum MountTask<'a> {
    /// Fetch a folder of the sandbox, and a writable view of its mount.
    Folder(&'a CStr),
    /// Mount a tree with its guards on an entry of the sandbox, and fetch its mount's id.
    Attach(&'a Setup<'a>, &'a Tree, &'a [Step], BorrowedFd<'a>),
    /// Mount a cover on each of these entries of the sandbox that is still there.
    Cover(&'a Setup<'a>, &'a [(OwnedFd, &'a Covered)]),
    /// Fetch a detached copy of a tree of the host.
    CopyFromHost(&'a Tree),
    /// Fetch a detached copy of a folder that is mounted in the sandbox.
    Copy(BorrowedFd<'a>),
    /// Take steps whose trees are prepared. The first makes a mount, and the others mount on it.
    /// The workload sees the result appear at once.
    Rebuild(&'a Setup<'a>, &'a [&'a Step]),
    /// Unmount `name` in `folder` if it is the mount `id`. Without `lazily`, a mount that anyone
    /// still holds gives EBUSY.
    Detach {
        folder: &'a CStr,
        name: &'a CStr,
        id: u64,
        lazily: bool,
    },
}

/// Forks a mount helper, which answers on `channel`.
pub fn start_mount_helper(
    task: &MountTask,
    [user, mount]: [BorrowedFd; 2],
    channel: BorrowedFd,
) -> nix::Result<Forked> {
    let _blocked = sys::signal::AllBlocked::new()?;
    // SAFETY: the child only runs this module's code, and ends in `exit` even if that panics.
    if let Some(helper) = unsafe { sys::process::fork(0, None) }? {
        return Ok(helper);
    }
    let _never_return = ExitOnDrop;
    if let Err(errno) = run(task, user, mount, channel) {
        let _ = Notice::Failed(Stage::Step.failed()(errno)).send(channel, &[]);
    }
    sys::process::exit(0)
}

fn run(
    task: &MountTask,
    user: BorrowedFd,
    mount: BorrowedFd,
    channel: BorrowedFd,
) -> nix::Result<()> {
    setns(user, CloneFlags::CLONE_NEWUSER)?;
    let enter = || setns(mount, CloneFlags::CLONE_NEWNS);
    match *task {
        MountTask::Folder(path) => {
            enter()?;
            let folder = root::locate(path)?;
            let writable = sys::mount::writable_view(folder.as_fd())?;
            Notice::Mounted(0).send(channel, &[folder.as_fd(), writable.as_fd()])
        }
        MountTask::Attach(setup, tree, guards, target) => {
            let copy;
            let mounts = match &tree.prepared {
                Some(mounts) => mounts.as_fd(),
                None => {
                    copy = copy_from_host(tree)?;
                    copy.as_fd()
                }
            };
            let covered = (!guards.is_empty())
                .then(|| cover::covered(setup, mounts, guards))
                .transpose()?;
            let mounts = covered.as_ref().map_or(mounts, AsFd::as_fd);
            enter()?;
            sys::mount::restrict(mounts, tree.mount_flags)?;
            let id = sys::mount::id_of(mounts, c"")?;
            sys::mount::attach(mounts, target)?;
            Notice::Mounted(id).send(channel, &[])
        }
        MountTask::Cover(setup, entries) => {
            unshare(CloneFlags::CLONE_NEWNS)?;
            let own = open(c"/proc/self/ns/mnt", OFlag::empty(), Mode::empty())?;
            namespaces::become_user(setup)?;
            let mut stand_ins = StandIns::at(HOSTS_SPARE);
            for (entry, covered) in entries {
                let is_mask = covered.cover == Cover::Mask;
                let maker = if is_mask { own.as_fd() } else { mount };
                setns(maker, CloneFlags::CLONE_NEWNS)?;
                let attach = |cover: OwnedFd| {
                    enter().and_then(|()| sys::mount::attach(cover.as_fd(), entry.as_fd()))
                };
                match stand_ins.cover_for(entry.as_fd(), covered).and_then(attach) {
                    Err(errno) if !cover::may_be_replaced(errno) => return Err(errno),
                    // The supervisor checks what each entry has become.
                    _ => {}
                }
            }
            Notice::Mounted(0).send(channel, &[])
        }
        MountTask::CopyFromHost(tree) => {
            Notice::Mounted(0).send(channel, &[copy_from_host(tree)?.as_fd()])
        }
        MountTask::Copy(folder) => {
            enter()?;
            Notice::Mounted(0).send(channel, &[sys::mount::clone_tree(folder)?.as_fd()])
        }
        MountTask::Rebuild(setup, steps) => {
            let place = &steps.first().ok_or(Errno::EINVAL)?.path;
            enter()?;
            unshare(CloneFlags::CLONE_NEWNS)?;
            // An overlay writes to its layers as the user who mounted it.
            namespaces::become_user(setup)?;
            let mut stand_ins = StandIns::at(root::SITE);
            (steps.iter()).try_for_each(|step| root::take(step, setup, &mut stand_ins))?;
            let whole = sys::mount::clone_tree(root::locate(place)?.as_fd())?;
            enter()?;
            sys::mount::attach(whole.as_fd(), root::locate(place)?.as_fd())?;
            Notice::Mounted(0).send(channel, &[])
        }
        MountTask::Detach {
            folder,
            name,
            id,
            lazily,
        } => {
            enter()?;
            // The workload may rename the folders above, but never a mount point itself.
            let folder = root::locate(folder)?;
            if sys::mount::id_of(folder.as_fd(), name)? != id {
                return Err(Errno::ESTALE);
            }
            fchdir(folder)?;
            let mut flags = MntFlags::UMOUNT_NOFOLLOW;
            flags.set(MntFlags::MNT_DETACH, lazily);
            umount2(name, flags)?;
            Notice::Mounted(id).send(channel, &[])
        }
    }
}

/// Only a mount namespace that our user namespace owns may be copied from.
fn copy_from_host(tree: &Tree) -> nix::Result<OwnedFd> {
    unshare(CloneFlags::CLONE_NEWNS)?;
    sys::mount::clone_tree(root::locate(&tree.source)?.as_fd())
}
