//! The descriptor-based mount calls.

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use nix::Result;

use super::{done, new_fd};

/// A detached copy of the mounts at and below `source`.
pub(crate) fn clone_tree(source: BorrowedFd) -> Result<OwnedFd> {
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
pub(crate) fn empty_folder() -> Result<OwnedFd> {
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

pub(crate) fn attach(tree: BorrowedFd, target: BorrowedFd) -> Result<()> {
    let flags = libc::MOVE_MOUNT_F_EMPTY_PATH | libc::MOVE_MOUNT_T_EMPTY_PATH;
    let (tree, target, empty) = (tree.as_raw_fd(), target.as_raw_fd(), c"".as_ptr());
    // SAFETY: both paths are valid strings.
    done(unsafe { libc::syscall(libc::SYS_move_mount, tree, empty, target, empty, flags) })
}

/// Sets `MOUNT_ATTR_*` flags on a mount and all below it. It also makes them private, or a
/// later mount on the host would appear there without the flags.
pub(crate) fn restrict(tree: BorrowedFd, flags: u64) -> Result<()> {
    set_attributes(tree, libc::AT_RECURSIVE, flags, libc::MS_PRIVATE, 0)
}

/// Shifts the owners in a detached tree through the id maps of the user namespace `map`.
pub(crate) fn shift_owners(tree: BorrowedFd, map: BorrowedFd, submounts: bool) -> Result<()> {
    let depth = if submounts { libc::AT_RECURSIVE } else { 0 };
    set_attributes(
        tree,
        depth,
        libc::MOUNT_ATTR_IDMAP,
        0,
        map.as_raw_fd() as u64,
    )
}

fn set_attributes(
    tree: BorrowedFd,
    depth: i32,
    set: u64,
    propagation: u64,
    map: u64,
) -> Result<()> {
    let attributes = libc::mount_attr {
        attr_set: set,
        attr_clr: 0,
        propagation,
        userns_fd: map,
    };
    // SAFETY: the path is a valid string, and the attributes are passed with their size.
    done(unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            tree.as_raw_fd(),
            c"".as_ptr(),
            libc::AT_EMPTY_PATH | depth,
            &attributes,
            size_of_val(&attributes),
        )
    })
}
