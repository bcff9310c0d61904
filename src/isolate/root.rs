//! Builds the new root from the plan's steps, and moves into it.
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
    fcntl::{AT_FDCWD, OFlag, OpenHow, ResolveFlag, open, openat2},
    mount::{MntFlags, MsFlags, mount, umount2},
    sys::stat::{Mode, SFlag, fstat, mknod, umask},
    unistd::{chdir, mkdir, pivot_root, symlinkat, write},
};

use crate::{
    Failure, Setup, Stage,
    cover::{HOSTS_SPARE, StandIns},
    failure::{During, Result},
    overlay,
    step::{Action, Cover, Covered, Step, Tree},
    sys,
};

/// Any folder would do. This one always exists, and no grant comes from below it.
pub(crate) const SITE: &CStr = c"/proc";
const NONE: Option<&CStr> = None;

pub(crate) fn build(setup: &Setup) -> Result<()> {
    // Later mounts on the host must not show up here.
    mount(
        NONE,
        c"/",
        NONE,
        MsFlags::MS_REC | MsFlags::MS_PRIVATE,
        NONE,
    )
    .during(Stage::Namespaces)?;
    mount(
        Some(c"tmpfs"),
        SITE,
        Some(c"tmpfs"),
        MsFlags::empty(),
        Some(c"mode=755"),
    )
    .during(Stage::Root)?;
    chdir(SITE).during(Stage::Root)?;
    let (callers_umask, mut stand_ins) = (umask(Mode::empty()), StandIns::at(HOSTS_SPARE));
    for (index, step) in setup.steps.iter().enumerate() {
        let stage = Stage::Step;
        take(step, setup, &mut stand_ins).map_err(|errno| Failure {
            stage,
            index,
            errno,
        })?;
    }
    umask(callers_umask);
    Ok(())
}

pub(crate) fn enter() -> nix::Result<()> {
    // The old root ends up on top of the new one, from where it is detached whole.
    pivot_root(c".", c".")?;
    umount2(c".", MntFlags::MNT_DETACH)
}

pub(crate) fn take(step: &Step, setup: &Setup, stand_ins: &mut StandIns) -> nix::Result<()> {
    let path = &*step.path;
    let readable = Mode::from_bits_truncate(0o644);
    match &step.action {
        Action::Folder(mode) => mkdir(path, Mode::from_bits_truncate(*mode)),
        Action::Placeholder => mknod(path, SFlag::S_IFREG, Mode::empty(), 0),
        Action::File(contents) => {
            let file = open(
                path,
                OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL,
                readable,
            )?;
            (write(file, contents)? == contents.len())
                .then_some(())
                .ok_or(Errno::ENOSPC)
        }
        Action::Link(target) => symlinkat(&**target, AT_FDCWD, path),
        Action::Bind(source) => mount(
            Some(&**source),
            path,
            NONE,
            MsFlags::MS_BIND | MsFlags::MS_REC,
            NONE,
        ),
        Action::Seal => {
            let flags = libc::MOUNT_ATTR_RDONLY | libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV;
            sys::mount::restrict(AT_FDCWD, flags)
        }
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
        Action::Allow { rights, is_folder } => match &setup.ruleset {
            Some(ruleset) => ruleset.allow(locate(path)?.as_fd(), *is_folder, *rights),
            None => Ok(()),
        },
    }
}

/// An earlier run may have removed or replaced an entry of a `--cow` folder. The host's is then
/// out of reach already.
fn is_gone_from_overlay(path: &CStr, covered: &Covered, setup: &Setup) -> bool {
    let lies_in = |step: &Step| {
        matches!(step.action, Action::Overlay(_))
            && matches!(
                path.to_bytes().strip_prefix(step.path.to_bytes()),
                Some([b'/', ..])
            )
    };
    setup.steps.iter().any(lies_in)
        && match locate_entry(path).and_then(fstat) {
            Ok(entry) => {
                covered.cover == Cover::Mask
                    && (entry.st_mode & libc::S_IFMT == libc::S_IFDIR)
                        != covered.stand_in.is_folder()
            }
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

/// The plan's paths hold no links, so one that turns up now was put there by someone else.
pub(crate) fn locate(path: &CStr) -> nix::Result<OwnedFd> {
    open_path(path, OFlag::empty())
}

/// Like `locate`, but the last name may be a link, which then stands for itself.
pub(crate) fn locate_entry(path: &CStr) -> nix::Result<OwnedFd> {
    open_path(path, OFlag::O_NOFOLLOW)
}

fn open_path(path: &CStr, flags: OFlag) -> nix::Result<OwnedFd> {
    let how = OpenHow::new().flags(OFlag::O_PATH | OFlag::O_CLOEXEC | flags);
    openat2(
        AT_FDCWD,
        path,
        how.resolve(ResolveFlag::RESOLVE_NO_SYMLINKS),
    )
}
