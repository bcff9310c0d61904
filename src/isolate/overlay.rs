//! Makes the overlay of a `--cow` folder.
//!
//! Before Linux 6.15 a layer must be mounted in the mounter's namespace, so both are put on a
//! stage for a moment. That also gives them plain names, whatever the host's paths hold.

use std::{
    ffi::CStr,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::OnceLock,
};

use nix::{
    Result,
    errno::Errno,
    fcntl::{OFlag, open, openat},
    mount::{MntFlags, umount2},
    sys::{
        stat::{Mode, mkdirat},
        statvfs::{FsFlags, fstatvfs},
    },
    unistd::fchdir,
};

use crate::{
    root::{locate, mounts_of},
    step::{Home, Overlay},
    sys,
};

const FOLDER: OFlag = OFlag::O_DIRECTORY.union(OFlag::O_CLOEXEC);

/// The folder of the layer homes in scratch space, once another mount has covered it. Only init's
/// copy is ever set.
static HOMES: OnceLock<OwnedFd> = OnceLock::new();

pub(crate) fn hold_homes(path: &CStr) -> Result<()> {
    let folder = open(path, FOLDER, Mode::empty())?;
    HOMES.set(folder).map_err(|_| Errno::EEXIST)
}

pub(crate) fn homes() -> Option<BorrowedFd<'static>> {
    HOMES.get().map(AsFd::as_fd)
}

/// A detached overlay. The working folder must be the sandbox's root, and is so again afterwards.
pub(crate) fn make(overlay: &Overlay) -> Result<OwnedFd> {
    let lower = mounts_of(&overlay.lower)?;
    let home = match &overlay.home {
        Home::Disk(tree) => mounts_of(tree)?,
        Home::Scratch(name) => {
            let home = openat(homes().ok_or(Errno::EBADF)?, &**name, FOLDER, Mode::empty())?;
            sys::mount::clone_tree(home.as_fd())?
        }
    };
    let (root, stage) = (locate(c".")?, sys::mount::empty_folder()?);
    sys::mount::attach(stage.as_fd(), locate(c"sys")?.as_fd())?;
    fchdir(&stage)?;
    for (name, layer) in [(c"lower", lower), (c"home", home)] {
        mkdirat(&stage, name, Mode::S_IRWXU)?;
        sys::mount::restrict(layer.as_fd(), libc::MOUNT_ATTR_NOSUID)?;
        sys::mount::attach(layer.as_fd(), locate(name)?.as_fd())?;
    }
    let merged = sys::mount::overlay(c"lower", c"home/upper", c"home/work")?;
    // Where the kernel can't make its work folder, it falls back to read-only and succeeds.
    if fstatvfs(&merged)?.flags().contains(FsFlags::ST_RDONLY) {
        return Err(Errno::EROFS);
    }
    umount2(c".", MntFlags::MNT_DETACH)?;
    fchdir(root)?;
    Ok(merged)
}
