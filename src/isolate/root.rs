//! Builds the new root from the steps of a `Setup`, and moves into it.
//!
//! Until the pivot, the new root is the working folder: relative paths are the sandbox's, and
//! absolute ones are still the host's.

use std::{
    ffi::CStr,
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
    sync::atomic::Ordering::Relaxed,
};

use nix::{
    errno::Errno,
    fcntl::{AT_FDCWD, OFlag, open, openat},
    mount::{MntFlags, MsFlags, mount, umount2},
    sys::stat::{FileStat, Mode, SFlag, fstat, mknod, umask},
    unistd::{chdir, mkdir, pivot_root, symlinkat, write},
};
use rustix::fs::{OFlags, ResolveFlags, openat2};

use crate::{
    Failure, Rights, Ruleset, Setup, Stage,
    cover::{HOSTS_SPARE, StandIns},
    failure::{During, Result},
    image_root, overlay,
    step::{Action, Cover, Covered, Step, Tree},
    sys,
};

/// Any folder would do. This one always exists, and no grant comes from below it.
pub(crate) const SITE: &CStr = c"/proc";
const NONE: Option<&CStr> = None;

/// `layers` is the folder of an image's.
pub(crate) fn build(setup: &Setup, layers: Option<OwnedFd>) -> Result<()> {
    // Later mounts on the host must not show up here.
    let private = MsFlags::MS_REC | MsFlags::MS_PRIVATE;
    mount(NONE, c"/", NONE, private, NONE).during(Stage::Namespaces)?;
    let (tmpfs, options) = (Some(c"tmpfs"), Some(c"mode=755"));
    mount(tmpfs, SITE, tmpfs, MsFlags::empty(), options).during(Stage::Root)?;
    chdir(SITE).during(Stage::Root)?;
    let (callers_umask, mut stand_ins) = (umask(Mode::empty()), StandIns::at(HOSTS_SPARE));
    for (index, step) in setup.steps.iter().enumerate() {
        let stage = Stage::Step;
        let taken = match (&step.action, setup.image.zip(layers.as_ref())) {
            (Action::Image, Some((image, folder))) => image.mount(folder.as_fd()),
            _ => take(step, setup, &mut stand_ins),
        };
        taken.map_err(|errno| Failure {
            stage,
            index,
            errno,
        })?;
    }
    // An image's programs install files for its other users.
    umask((setup.image).map_or(callers_umask, |_| Mode::S_IWGRP | Mode::S_IWOTH));
    Ok(())
}

pub(crate) fn enter(setup: &Setup) -> nix::Result<()> {
    // The kernel's settings have been written by now.
    if (setup.steps.last()).is_some_and(|it| matches!(it.action, Action::RunOnly(_))) {
        sys::mount::restrict(locate(c"proc")?.as_fd(), libc::MOUNT_ATTR_RDONLY)?;
    }
    // The old root ends up on top of the new one, from where it is detached whole.
    pivot_root(c".", c".")?;
    umount2(c".", MntFlags::MNT_DETACH)
}

pub(crate) fn take(step: &Step, setup: &Setup, stand_ins: &mut StandIns) -> nix::Result<()> {
    let path = &*step.path;

    match &step.action {
        Action::Folder(mode) => mkdir(path, Mode::from_bits_truncate(*mode)),
        Action::Placeholder => mknod(path, SFlag::S_IFREG, Mode::empty(), 0),
        Action::File(contents) => {
            let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL;
            fill(
                open(path, flags, Mode::from_bits_truncate(0o644))?,
                contents,
            )
        }
        Action::Link(target) => symlinkat(&**target, AT_FDCWD, path),
        Action::Bind(source) => {
            let flags = MsFlags::MS_BIND | MsFlags::MS_REC;
            mount(Some(&**source), path, NONE, flags, NONE)
        }
        Action::Seal => {
            let flags = libc::MOUNT_ATTR_RDONLY | libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV;
            sys::mount::restrict(AT_FDCWD, flags)
        }
        Action::RunOnly(mount) => sys::mount::restrict(AT_FDCWD, libc::MOUNT_ATTR_NOEXEC)
            .and_then(|()| sys::mount::let_run(locate(mount)?.as_fd())),
        Action::Image => Err(Errno::EINVAL),
        Action::Ensure(entry) => image_root::ensure(path, entry),
        Action::Mount {
            kind,
            flags,
            options,
        } => mount(Some(*kind), path, Some(*kind), *flags, Some(&**options)),
        Action::Grant(tree) => attach(tree, mounts_of(tree)?.as_fd(), path),
        Action::Overlay(layers) => attach(&layers.lower, overlay::make(layers)?.as_fd(), path),
        Action::HoldHomes => overlay::hold_homes(path),
        Action::Guard(covered) if is_gone_from_overlay(path, covered, setup) => Ok(()),
        Action::Guard(covered) => stand_ins.cover(path, covered),
        Action::AllowEntries => (setup.ruleset).map_or(Ok(()), |it| allow_entries(it, path)),
        Action::Allow { rights, is_folder } => match &setup.ruleset {
            Some(ruleset) => ruleset.allow(locate(path)?.as_fd(), *is_folder, *rights),
            None => Ok(()),
        },
    }
}

#[inline(never)] // Its large frame would cost every launch a page fault.
fn allow_entries(ruleset: &Ruleset, path: &CStr) -> nix::Result<()> {
    let folder = open(path, OFlag::O_DIRECTORY, Mode::empty())?;
    let allow = |name: &CStr| {
        let entry = openat(
            &folder,
            name,
            OFlag::O_PATH | OFlag::O_NOFOLLOW,
            Mode::empty(),
        )?;
        match (
            fstat(&entry)?.st_mode & libc::S_IFMT,
            sys::mount::is_root(entry.as_fd())?,
        ) {
            (libc::S_IFLNK, _) | (_, true) => Ok(()),
            (kind, _) => ruleset.allow(entry.as_fd(), kind == libc::S_IFDIR, Rights::Own),
        }
    };
    let failure = sys::folder::find(folder.as_fd(), |entry| allow(entry.file_name()).err());
    failure.map_err(sys::for_nix)?.map_or(Ok(()), Err)
}

pub(crate) fn fill(file: OwnedFd, contents: &[u8]) -> nix::Result<()> {
    let is_whole = write(file, contents)? == contents.len();
    is_whole.then_some(()).ok_or(Errno::ENOSPC)
}

/// An earlier run may have removed or replaced an entry of a `--cow` folder. The host's is then
/// out of reach already.
fn is_gone_from_overlay(path: &CStr, covered: &Covered, setup: &Setup) -> bool {
    let lies_in = |step: &Step| {
        let rest = path.to_bytes().strip_prefix(step.path.to_bytes());
        matches!((&step.action, rest), (Action::Overlay(_), Some([b'/', ..])))
    };
    let has_other_type = |entry: FileStat| {
        (entry.st_mode & libc::S_IFMT == libc::S_IFDIR) != covered.stand_in.is_folder()
    };
    setup.steps.iter().any(lies_in)
        && match locate_entry(path) {
            Ok(entry) => covered.cover == Cover::Mask && fstat(entry).is_ok_and(has_other_type),
            Err(errno) => errno == Errno::ELOOP,
        }
}

/// The detached mounts of `tree`. It may be called once for each.
pub(crate) fn mounts_of(tree: &Tree) -> nix::Result<OwnedFd> {
    match &tree.prepared {
        // An open descriptor would keep the mount from ever being revoked.
        // SAFETY: each step runs once, and a child never drops its copy of the steps.
        Some(mounts) => Ok(unsafe { OwnedFd::from_raw_fd(mounts.as_raw_fd()) }),
        None => sys::mount::clone_tree(locate(&tree.source)?.as_fd()),
    }
}

fn attach(tree: &Tree, mounts: BorrowedFd, path: &CStr) -> nix::Result<()> {
    sys::mount::restrict(mounts, tree.mount_flags)?;
    tree.mount_id
        .store(sys::mount::id_of(mounts, c"")?, Relaxed);
    sys::mount::attach(mounts, locate(path)?.as_fd())
}

/// The steps' paths hold no links, so one that turns up now was put there by someone else.
pub(crate) fn locate(path: &CStr) -> nix::Result<OwnedFd> {
    open_path(path, OFlags::empty())
}

/// Like `locate`, but the last name may be a link, which then stands for itself.
pub(crate) fn locate_entry(path: &CStr) -> nix::Result<OwnedFd> {
    open_path(path, OFlags::NOFOLLOW)
}

/// Some of its errors excuse a cover, so they must not pass through errno, which the root builder
/// shares with init. rustix takes them straight from the kernel.
fn open_path(path: &CStr, flags: OFlags) -> nix::Result<OwnedFd> {
    let (flags, mode) = (
        OFlags::PATH | OFlags::CLOEXEC | flags,
        rustix::fs::Mode::empty(),
    );
    openat2(AT_FDCWD, path, flags, mode, ResolveFlags::NO_SYMLINKS).map_err(sys::for_nix)
}
