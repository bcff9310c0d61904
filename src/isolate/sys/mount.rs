//! The descriptor-based mount calls.

use std::{
    ffi::CStr,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
};

use nix::Result;
use rustix::{
    fs::{AtFlags, StatxAttributes, StatxFlags, statx},
    mount::{
        FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags, OpenTreeFlags, fsconfig_create,
        fsconfig_set_flag, fsconfig_set_string, fsmount, fsopen, move_mount, open_tree,
    },
};

use super::{done, for_nix};

/// The source of every `--cow` overlay in the mount table, which tells it from one of the host.
pub const OVERLAY_SOURCE: &CStr = c"hutch-cow";

/// The same for the root of a sandbox in an image.
pub const IMAGE_SOURCE: &CStr = c"hutch-image";

/// A detached copy of the mounts at and below `source`.
pub fn clone_tree(source: BorrowedFd) -> Result<OwnedFd> {
    copy_of(source, OpenTreeFlags::AT_RECURSIVE)
}

fn copy_of(source: BorrowedFd, depth: OpenTreeFlags) -> Result<OwnedFd> {
    let copy = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    open_tree(source, c"", copy | OpenTreeFlags::AT_EMPTY_PATH | depth).map_err(for_nix)
}

/// A detached mount of a new file system, with these `settings` and `switches`.
fn new_mount(kind: &CStr, settings: &[(&CStr, &CStr)], switches: &[&CStr]) -> Result<OwnedFd> {
    let mount = fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC).and_then(|context| {
        for &(key, value) in settings {
            fsconfig_set_string(&context, key, value)?;
        }
        for &switch in switches {
            fsconfig_set_flag(&context, switch)?;
        }
        fsconfig_create(&context)?;
        let (flags, attributes) = (FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty());
        fsmount(context, flags, attributes)
    });
    mount.map_err(for_nix)
}

/// A detached tmpfs with nothing in it.
pub(crate) fn empty_folder() -> Result<OwnedFd> {
    new_mount(c"tmpfs", &[], &[])
}

/// A detached overlay that needs no privilege on the host.
pub(crate) fn overlay(lower: &CStr, upper: &CStr, work: &CStr) -> Result<OwnedFd> {
    let settings = [
        (c"source", OVERLAY_SOURCE),
        (c"lowerdir", lower),
        (c"upperdir", upper),
        (c"workdir", work),
        (c"index", c"off"),
        // One device number throughout, or `du -x` and its like would skip the files.
        (c"xino", c"on"),
    ];
    // Without `volatile`, unmounting waits until the upper layer's file system is all written out.
    new_mount(c"overlay", &settings, &[c"userxattr", c"volatile"])
}

pub(crate) fn attach(tree: BorrowedFd, target: BorrowedFd) -> Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    move_mount(tree, c"", target, c"", flags).map_err(for_nix)
}

/// Sets `MOUNT_ATTR_*` flags on a mount and all below it. It also makes them private, or a
/// later mount on the host would appear there without the flags.
pub(crate) fn restrict(tree: BorrowedFd, flags: u64) -> Result<()> {
    let attributes = libc::mount_attr {
        attr_set: flags,
        propagation: libc::MS_PRIVATE,
        ..UNCHANGED
    };
    change(tree, libc::AT_RECURSIVE, &attributes)
}

/// Makes a mount read-only, and leaves those below it as they are.
pub(crate) fn make_top_read_only(tree: BorrowedFd) -> Result<()> {
    let attributes = libc::mount_attr {
        attr_set: libc::MOUNT_ATTR_RDONLY,
        ..UNCHANGED
    };
    change(tree, 0, &attributes)
}

/// Shifts the owners in a detached tree through the id maps of the user namespace `map`.
pub fn shift_owners(tree: BorrowedFd, map: BorrowedFd, submounts: bool) -> Result<()> {
    let depth = if submounts { libc::AT_RECURSIVE } else { 0 };
    let attributes = libc::mount_attr {
        attr_set: libc::MOUNT_ATTR_IDMAP,
        userns_fd: map.as_raw_fd() as u64,
        ..UNCHANGED
    };
    change(tree, depth, &attributes)
}

pub(crate) fn let_run(mount: BorrowedFd) -> Result<()> {
    let attributes = libc::mount_attr {
        attr_clr: libc::MOUNT_ATTR_NOEXEC,
        ..UNCHANGED
    };
    change(mount, 0, &attributes)
}

const UNCHANGED: libc::mount_attr = libc::mount_attr {
    attr_set: 0,
    attr_clr: 0,
    propagation: 0,
    userns_fd: 0,
};

fn change(tree: BorrowedFd, depth: i32, attributes: &libc::mount_attr) -> Result<()> {
    // SAFETY: the path is a valid string, and the attributes are passed with their size.
    done(unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            tree.as_raw_fd(),
            c"".as_ptr(),
            libc::AT_EMPTY_PATH | depth,
            attributes,
            size_of_val(attributes),
        )
    })
}

/// A detached, writable view of one mount, without those on top of it.
pub(crate) fn writable_view(mount: BorrowedFd) -> Result<OwnedFd> {
    let view = copy_of(mount, OpenTreeFlags::empty())?;
    let attributes = libc::mount_attr {
        attr_clr: libc::MOUNT_ATTR_RDONLY,
        ..UNCHANGED
    };
    change(view.as_fd(), 0, &attributes).map(|()| view)
}

/// The id that mountinfo gives the mount of `name`, or of `folder` itself for an empty name.
pub fn id_of(folder: BorrowedFd, name: &CStr) -> Result<u64> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW | AtFlags::STATX_DONT_SYNC;
    let found = statx(folder, name, flags, StatxFlags::MNT_ID);
    Ok(found.map_err(for_nix)?.stx_mnt_id)
}

/// Whether a mount starts at `entry`.
pub fn is_root(entry: BorrowedFd) -> Result<bool> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    let found = statx(entry, c"", flags, StatxFlags::empty()).map_err(for_nix)?;
    Ok(found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}
