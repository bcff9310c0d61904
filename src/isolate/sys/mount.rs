//! The descriptor-based mount calls.

use std::{
    ffi::CStr,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
};

use nix::{Result, errno::Errno};
use rustix::fs::{AtFlags, StatxAttributes, StatxFlags, statx};

use super::{done, new_fd};

/// The source of every `--cow` overlay in the mount table, which tells it from one of the host.
pub const OVERLAY_SOURCE: &CStr = c"hutch-cow";

/// A detached copy of the mounts at and below `source`.
pub fn clone_tree(source: BorrowedFd) -> Result<OwnedFd> {
    let at = (libc::AT_EMPTY_PATH | libc::AT_RECURSIVE) as u32;
    let flags = libc::OPEN_TREE_CLONE | libc::OPEN_TREE_CLOEXEC | at;
    let source = source.as_raw_fd();
    // SAFETY: the path is a valid string, and the call returns a new descriptor.
    unsafe {
        new_fd(libc::syscall(
            libc::SYS_open_tree,
            source,
            c"".as_ptr(),
            flags,
        ))
    }
}

/// A detached tmpfs with nothing in it.
pub fn empty_folder() -> Result<OwnedFd> {
    use rustix::mount::{
        FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen,
    };
    let mount = fsopen(c"tmpfs", FsOpenFlags::FSOPEN_CLOEXEC).and_then(|context| {
        fsconfig_create(&context)?;
        fsmount(
            context,
            FsMountFlags::FSMOUNT_CLOEXEC,
            MountAttrFlags::empty(),
        )
    });
    mount.map_err(|errno| nix::errno::Errno::from_raw(errno.raw_os_error()))
}

/// A detached overlay that needs no privilege on the host.
pub fn overlay(lower: &CStr, upper: &CStr, work: &CStr) -> Result<OwnedFd> {
    use rustix::mount::{
        FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsconfig_set_flag,
        fsconfig_set_string, fsmount, fsopen,
    };
    let mount = fsopen(c"overlay", FsOpenFlags::FSOPEN_CLOEXEC).and_then(|context| {
        for (key, value) in [
            (c"source", OVERLAY_SOURCE),
            (c"lowerdir", lower),
            (c"upperdir", upper),
            (c"workdir", work),
            (c"index", c"off"),
            // One device number throughout, or `du -x` and its like would skip the files.
            (c"xino", c"on"),
        ] {
            fsconfig_set_string(&context, key, value)?;
        }
        fsconfig_set_flag(&context, c"userxattr")?;
        // Otherwise unmounting waits until the upper layer's whole file system is written out.
        fsconfig_set_flag(&context, c"volatile")?;
        fsconfig_create(&context)?;
        fsmount(
            context,
            FsMountFlags::FSMOUNT_CLOEXEC,
            MountAttrFlags::empty(),
        )
    });
    mount.map_err(|errno| Errno::from_raw(errno.raw_os_error()))
}

pub fn attach(tree: BorrowedFd, target: BorrowedFd) -> Result<()> {
    let flags = libc::MOVE_MOUNT_F_EMPTY_PATH | libc::MOVE_MOUNT_T_EMPTY_PATH;
    let (tree, target, empty) = (tree.as_raw_fd(), target.as_raw_fd(), c"".as_ptr());
    // SAFETY: both paths are valid strings.
    done(unsafe { libc::syscall(libc::SYS_move_mount, tree, empty, target, empty, flags) })
}

/// Sets `MOUNT_ATTR_*` flags on a mount and all below it. It also makes them private, or a
/// later mount on the host would appear there without the flags.
pub fn restrict(tree: BorrowedFd, flags: u64) -> Result<()> {
    change(
        tree,
        libc::AT_RECURSIVE,
        &libc::mount_attr {
            attr_set: flags,
            propagation: libc::MS_PRIVATE,
            ..UNCHANGED
        },
    )
}

/// Makes a mount read-only, and leaves those below it as they are.
pub fn make_top_read_only(tree: BorrowedFd) -> Result<()> {
    let attributes = libc::mount_attr {
        attr_set: libc::MOUNT_ATTR_RDONLY,
        ..UNCHANGED
    };
    change(tree, 0, &attributes)
}

/// Shifts the owners in a detached tree through the id maps of the user namespace `map`.
pub fn shift_owners(tree: BorrowedFd, map: BorrowedFd, submounts: bool) -> Result<()> {
    let depth = if submounts { libc::AT_RECURSIVE } else { 0 };
    change(
        tree,
        depth,
        &libc::mount_attr {
            attr_set: libc::MOUNT_ATTR_IDMAP,
            userns_fd: map.as_raw_fd() as u64,
            ..UNCHANGED
        },
    )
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
pub fn writable_view(mount: BorrowedFd) -> Result<OwnedFd> {
    let flags = libc::OPEN_TREE_CLONE | libc::OPEN_TREE_CLOEXEC | libc::AT_EMPTY_PATH as u32;
    let (mount, empty) = (mount.as_raw_fd(), c"".as_ptr());
    // SAFETY: the path is a valid string, and the call returns a new descriptor.
    let view = unsafe { new_fd(libc::syscall(libc::SYS_open_tree, mount, empty, flags)) }?;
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
    found
        .map(|found| found.stx_mnt_id)
        .map_err(|error| Errno::from_raw(error.raw_os_error()))
}

/// Whether a mount starts at `entry`.
pub fn is_root(entry: BorrowedFd) -> Result<bool> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    let found = statx(entry, c"", flags, StatxFlags::empty());
    found
        .map(|found| found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
        .map_err(|error| Errno::from_raw(error.raw_os_error()))
}
