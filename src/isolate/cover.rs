//! Mounts the covers that keep a granted folder's secrets and control files back.

use std::{
    ffi::CStr,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use nix::{
    Result,
    errno::Errno,
    fcntl::{OFlag, openat},
    sched::{CloneFlags, unshare},
    sys::{
        stat::{
            FchmodatFlags, Mode, SFlag, UtimensatFlags, fchmodat, fstat, mkdirat, mknodat,
            utimensat,
        },
        time::TimeSpec,
    },
    unistd::{fchdir, geteuid, symlinkat},
};

use crate::{
    Setup, namespaces,
    root::{SITE, fill, locate, locate_entry},
    step::{Action, Cover, Covered, StandIn, Step},
    sys,
};

/// Where the tmpfs of the stand-ins can lie in a copy of the host's mounts, once the grants have
/// been taken from it.
pub(crate) const HOSTS_SPARE: &CStr = c"/dev";

/// A tmpfs in which stand-ins are made. Before Linux 6.15 nothing can be mounted from it unless it
/// is mounted itself, so it covers a `site` in a tree that is about to be thrown away.
pub(crate) struct StandIns {
    site: &'static CStr,
    folder: Option<OwnedFd>,
    made: usize,
}

impl StandIns {
    pub(crate) fn at(site: &'static CStr) -> Self {
        Self {
            site,
            folder: None,
            made: 0,
        }
    }

    /// A detached, read-only mount.
    fn make(&mut self, stand_in: &StandIn, is_folder: bool) -> Result<OwnedFd> {
        let folder = match &self.folder {
            Some(folder) => folder,
            None => {
                let folder = sys::mount::empty_folder()?;
                sys::mount::attach(folder.as_fd(), locate(self.site)?.as_fd())?;
                self.folder.insert(folder)
            }
        };
        self.made += 1;
        let buffer = &mut [0; 48];
        let name = sys::folder::short_path(buffer, format_args!("{}", self.made));
        let is_link = !is_folder
            && stand_in.mode & libc::S_IFMT == libc::S_IFLNK
            && !stand_in.contents.is_empty();
        if is_link {
            symlinkat(&*stand_in.contents, folder, name)?;
        } else if is_folder {
            mkdirat(folder, name, Mode::S_IRWXU)?;
        } else if stand_in.mode & libc::S_IFMT == libc::S_IFSOCK {
            mknodat(folder, name, SFlag::S_IFSOCK, Mode::S_IRWXU, 0)?;
        } else if stand_in.is_closed() && geteuid().is_root() {
            // No mode stops root of an image, but a device on this mount opens for nobody.
            mknodat(folder, name, SFlag::S_IFCHR, Mode::S_IRWXU, 0)?;
        } else {
            let flags = OFlag::O_WRONLY | OFlag::O_CREAT;
            let file = openat(folder, name, flags, Mode::S_IRWXU)?;
            fill(file, &stand_in.contents)?;
        }
        let mode = Mode::from_bits_truncate(stand_in.mode & 0o777);
        let time = TimeSpec::from(stand_in.modified);
        if !is_link {
            utimensat(folder, name, &time, &time, UtimensatFlags::FollowSymlink)?;
            fchmodat(folder, name, mode, FchmodatFlags::FollowSymlink)?;
        }
        let flags = OFlag::O_PATH | OFlag::O_NOFOLLOW;
        let made = openat(folder, name, flags, Mode::empty())?;
        let mask = sys::mount::clone_tree(made.as_fd())?;
        let flags = libc::MOUNT_ATTR_RDONLY | libc::MOUNT_ATTR_NODEV | libc::MOUNT_ATTR_NOSUID;
        sys::mount::restrict(mask.as_fd(), flags).map(|()| mask)
    }

    /// The detached mount that goes on `entry`. Only a mask may be made outside its namespace.
    pub(crate) fn cover_for(&mut self, entry: BorrowedFd, covered: &Covered) -> Result<OwnedFd> {
        if covered.cover == Cover::Mask {
            let is_folder = fstat(entry)?.st_mode & libc::S_IFMT == libc::S_IFDIR;
            return self.make(&covered.stand_in, is_folder);
        }
        let mount = sys::mount::clone_tree(entry)?;
        if covered.cover == Cover::ReadOnly {
            sys::mount::make_top_read_only(mount.as_fd())?;
        }
        Ok(mount)
    }

    pub(crate) fn cover(&mut self, path: &CStr, covered: &Covered) -> Result<()> {
        // The host may replace the entry just before its cover is on.
        let mut result = Ok(());
        for _ in 0..64 {
            let entry = match locate_entry(path) {
                // It is gone, or out of the workload's reach too.
                Err(Errno::ENOENT | Errno::ENOTDIR | Errno::EACCES | Errno::ESTALE) => {
                    return Ok(());
                }
                entry => entry?,
            };
            let mount = self.cover_for(entry.as_fd(), covered);
            result = mount.and_then(|it| sys::mount::attach(it.as_fd(), entry.as_fd()));
            if !result.is_err_and(may_be_replaced) {
                break;
            }
        }
        result
    }
}

/// What a mount gives for an entry that has gone since it was opened. It is EINVAL if the entry's
/// own mount went with it.
pub(crate) fn may_be_replaced(errno: Errno) -> bool {
    matches!(errno, Errno::ENOENT | Errno::EINVAL | Errno::ESTALE)
}

/// A copy of the detached `folder` with `guards` on it. Older kernels can't mount on a detached
/// tree, so it is put together in a mount namespace that nobody else sees.
pub(crate) fn covered(setup: &Setup, folder: BorrowedFd, guards: &[Step]) -> Result<OwnedFd> {
    unshare(CloneFlags::CLONE_NEWNS)?;
    // Private, or the covers would spread to the host's mount.
    sys::mount::restrict(folder, 0)?;
    sys::mount::attach(folder, locate(SITE)?.as_fd())?;
    fchdir(folder)?;
    // Files can only be created by a mapped user.
    namespaces::become_user(setup)?;
    let mut stand_ins = StandIns::at(HOSTS_SPARE);
    for step in guards {
        if let Action::Guard(covered) = &step.action {
            stand_ins.cover(&step.path, covered)?;
        }
    }
    sys::mount::clone_tree(folder)
}
