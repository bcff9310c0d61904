//! A container image as the root. The tmpfs that would otherwise be the root becomes its top layer,
//! so that hutch's own files and mount points cost no work on disk, and are no change to the image.

use std::{
    ffi::{CStr, CString},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    ptr,
};

use nix::{
    Result,
    errno::Errno,
    fcntl::{OFlag, openat},
    mount::{MsFlags, mount},
    sys::{
        stat::{Mode, fstat},
        statvfs::{FsFlags, fstatvfs},
    },
    unistd::{fchdir, mkdir, read, write},
};
use rustix::{
    fs::{self, AtFlags, CWD, FileType, Gid, OFlags, ResolveFlags, Uid},
    io,
};

use crate::{
    root::{fill, locate},
    step::Action,
    sys::{self, for_nix},
};

/// The folder of the tmpfs that the overlay is mounted on until the pivot.
const MOUNT_POINT: &CStr = c"/proc/proc";

pub struct ImageLayers {
    /// The host's folder where the other paths start. Only the caller can reach it.
    pub folder: CString,
    /// These two are yet to be made.
    pub upper: CString,
    pub work: CString,
    options: CString,
}

impl ImageLayers {
    /// `None` if the names do not fit the page that mount(2) reads. `layers` go from the top down.
    pub fn new<'a>(
        folder: CString,
        layers: impl Iterator<Item = &'a str>,
        home: &str,
    ) -> Option<Self> {
        let mut options = format!(
            "userxattr,volatile,index=off,xino=on,upperdir={home}/upper,workdir={home}/work,\
             lowerdir=/proc"
        );
        layers.for_each(|layer| options.extend([":", layer]));
        Some(Self {
            folder,
            upper: CString::new(format!("{home}/upper")).ok()?,
            work: CString::new(format!("{home}/work")).ok()?,
            options: CString::new(options)
                .ok()
                .filter(|it| it.count_bytes() < 4096)?,
        })
    }

    /// The working folder must be the sealed tmpfs, and is the overlay afterwards. `folder` is
    /// `self.folder`, opened.
    pub(crate) fn mount(&self, folder: BorrowedFd) -> Result<()> {
        let tmpfs = locate(c".")?;
        fchdir(folder)?;
        mkdir(&*self.upper, Mode::from_bits_truncate(0o755))?;
        mkdir(&*self.work, Mode::S_IRWXU)?;
        let (source, flags) = (
            sys::mount::IMAGE_SOURCE,
            MsFlags::MS_NOSUID | MsFlags::MS_NODEV,
        );
        let options = Some(&*self.options);
        mount(Some(source), MOUNT_POINT, Some(c"overlay"), flags, options)?;
        let root = locate(MOUNT_POINT)?;
        // Where the kernel can't make its work folder, it falls back to read-only and succeeds.
        if fstatvfs(&root)?.flags().contains(FsFlags::ST_RDONLY) {
            return Err(Errno::EROFS);
        }
        fchdir(root)?;
        for name in [c"dev", c"sys", c".hutch"] {
            let own = match fs::openat(&tmpfs, name, OFlags::PATH, fs::Mode::empty()) {
                Err(io::Errno::NOENT) => continue,
                own => sys::mount::clone_tree(own.map_err(for_nix)?.as_fd())?,
            };
            sys::mount::attach(own.as_fd(), locate(name)?.as_fd())?;
        }
        Ok(())
    }
}

/// Makes an entry in the image, through no link, for the owner of its folder. One that is there
/// will do, except for a file with contents. That excuses a failure, so nothing here uses errno.
#[inline(never)] // Its large frame would cost every launch a page fault.
pub(crate) fn ensure(path: &CStr, action: &Action) -> Result<()> {
    let mut parts = path.to_bytes().rsplitn(2, |&byte| byte == b'/');
    let (name, parent) = (parts.next().unwrap_or(b""), parts.next().unwrap_or(b"."));
    let (no_mode, inside) = (
        fs::Mode::empty(),
        ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV,
    );
    let mut buffer = [0; libc::PATH_MAX as usize];
    let copy = buffer.get_mut(..parent.len()).ok_or(Errno::ENAMETOOLONG)?;
    copy.copy_from_slice(parent);
    let parent = CStr::from_bytes_until_nul(&buffer).or(Err(Errno::ENAMETOOLONG))?;
    let name = &path[path.count_bytes() - name.len()..];
    let parent = fs::openat2(CWD, parent, OFlags::PATH, no_mode, inside).map_err(for_nix)?;
    let made = match action {
        Action::Folder(mode) => fs::mkdirat(&parent, name, fs::Mode::from_raw_mode(*mode)),
        Action::Link(target) => fs::symlinkat(&**target, &parent, name),
        Action::File(contents) => {
            let _ = fs::unlinkat(&parent, name, AtFlags::empty());
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL;
            let file = fs::openat(&parent, name, flags, fs::Mode::from_raw_mode(0o644));
            Ok(fill(file.map_err(for_nix)?, contents)?)
        }
        _ => fs::mknodat(&parent, name, FileType::RegularFile, no_mode, 0),
    };
    if made == Err(io::Errno::EXIST) {
        return Ok(());
    }
    made.map_err(for_nix)?;
    let owner = fstat(&parent)?;
    let (uid, gid) = (Uid::from_raw(owner.st_uid), Gid::from_raw(owner.st_gid));
    fs::chownat(
        &parent,
        name,
        Some(uid),
        Some(gid),
        AtFlags::SYMLINK_NOFOLLOW,
    )
    .map_err(for_nix)
}

/// Lets every user listen on every port, as in Docker. `proc` is the host's.
pub(crate) fn open_low_ports(proc: &OwnedFd) -> Result<()> {
    let path = c"sys/net/ipv4/ip_unprivileged_port_start";
    write(openat(proc, path, OFlag::O_WRONLY, Mode::empty())?, b"0").map(drop)
}

/// Root of a namespace may change its settings with no capability, and some of those are limits.
pub(crate) fn lock_kernel_settings() -> Result<()> {
    let settings = locate(c"proc/sys")?;
    let copy = sys::mount::clone_tree(settings.as_fd())?;
    sys::mount::make_top_read_only(copy.as_fd())?;
    sys::mount::attach(copy.as_fd(), settings.as_fd())
}

/// Root must see every user's processes, so an image's `/proc` hides none. Of init it then shows
/// the command line, which is a copy of the caller's.
pub(crate) fn wipe_command_line(proc: &OwnedFd) -> Result<()> {
    let mut buffer = [0; 1280];
    let stat = openat(proc, c"self/stat", OFlag::O_RDONLY, Mode::empty())?;
    let length = read(stat, &mut buffer)?;
    // The second field is a name that may hold anything, and these are the 48th and 49th.
    let fields = buffer[..length].rsplit(|&byte| byte == b')').next();
    let fields = fields.and_then(|it| str::from_utf8(it).ok()).unwrap_or("");
    let mut bounds = fields.split(' ').skip(46).map(str::parse::<usize>);
    let (Some(Ok(start @ 2..)), Some(Ok(end))) = (bounds.next(), bounds.next()) else {
        return Err(Errno::EPROTO);
    };
    let line = ptr::with_exposed_provenance_mut::<u8>(start);
    // SAFETY: the kernel put the arguments there, in memory that is now a copy of init's own, and
    // nothing after the clone reads them.
    let line = unsafe { std::slice::from_raw_parts_mut(line, end.saturating_sub(start)) };
    line.fill(0);
    if let Some(name) = line.get_mut(..5) {
        name.copy_from_slice(b"init\0");
    }
    Ok(())
}
