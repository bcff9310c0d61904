//! Makes the calls that set an owner, or a setuid or setgid bit, where the target is the sandbox's
//! own. A target is opened once, judged, and changed through that descriptor.

use std::{
    ffi::OsStr,
    os::{
        fd::{AsFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

use nix::{
    Result,
    errno::Errno,
    fcntl::{AT_FDCWD, AtFlags, FcntlArg, OFlag, fcntl, open, openat},
    sys::{
        stat::{FchmodatFlags, Mode, SFlag, fchmodat, mknodat},
        statfs::fstatfs,
        statvfs::{FsFlags, fstatvfs},
    },
    unistd::fchownat,
};

use super::{
    NOT_OWN,
    lookup::{Found, View, kind},
};
use crate::calls::{Held, by_descriptor, caller::HERE};

const NO_FOLLOW: u64 = libc::AT_SYMLINK_NOFOLLOW as u64;
const EMPTY_PATH: u64 = libc::AT_EMPTY_PATH as u64;
const CREAT: u64 = (libc::O_CREAT | libc::O_WRONLY | libc::O_TRUNC) as u64;
/// The file systems of pipes and of sockets, which have no name on any disk.
const NAMELESS: [u32; 2] = [0x5049_5045, 0x534f_434b];

/// Gives the file that the call returns, if it is an open.
pub(super) fn make(held: &Held, view: &View) -> Result<Option<OwnedFd>> {
    let (caller, [a, b, c, d, e, _]) = (held.caller(), held.arguments());
    let at = |folder, address, flags: u64| {
        if flags as u32 & !(NO_FOLLOW | EMPTY_PATH) as u32 != 0 {
            return Err(Errno::EINVAL);
        }
        let path = caller.path(address)?;
        match path.as_os_str().is_empty() && flags & EMPTY_PATH != 0 {
            true => caller.start_of(folder, &path),
            false => view.find(folder, &path, flags & NO_FOLLOW == 0)?.entry(),
        }
    };
    let call = Call { held, view };
    match held.name {
        "chmod" => call.set_mode(at(HERE, a, 0)?, b),
        "fchmod" => call.set_mode(caller.descriptor(a)?, b),
        "fchmodat" => call.set_mode(at(a, b, 0)?, c),
        "fchmodat2" => call.set_mode(at(a, b, d)?, c),
        "chown" => call.set_owner(at(HERE, a, 0)?, b, c),
        "lchown" => call.set_owner(at(HERE, a, NO_FOLLOW)?, b, c),
        "fchown" => call.set_owner(caller.descriptor(a)?, b, c),
        "fchownat" => call.set_owner(at(a, b, e)?, c, d),
        "mknod" => call.make_node(HERE, a, b),
        "mknodat" => call.make_node(a, b, c),
        "creat" => return call.open(HERE, a, CREAT, b).map(Some),
        "open" => return call.open(HERE, a, b, c).map(Some),
        "openat" => return call.open(a, b, c, d).map(Some),
        _ => Err(Errno::ENOSYS),
    }
    .map(|()| None)
}

/// Fails if the call would create an entry that is not the sandbox's own. The kernel then reads the
/// path again, so a race can get past this: `hand_back` repairs that.
pub(super) fn admit_creation(held: &Held, view: &View) -> Result<()> {
    let (caller, [a, b, c, ..]) = (held.caller(), held.arguments());
    let exclusive = (libc::O_CREAT | libc::O_EXCL) as u64;
    let (folder, address, flags) = match held.name {
        "open" => (HERE, a, b),
        "openat" => (a, b, c),
        "creat" => (HERE, a, CREAT),
        "mkdir" | "mknod" => (HERE, a, exclusive),
        "mkdirat" | "mknodat" => (a, b, exclusive),
        "symlink" | "bind" => (HERE, b, exclusive),
        "symlinkat" => (b, c, exclusive),
        _ => return Err(Errno::ENOSYS),
    };
    let path = match held.name {
        "bind" => {
            let mut buffer = [0; size_of::<libc::sockaddr_un>()];
            let length = buffer.len().min(c as u32 as usize);
            match socket_path(caller.read(address, &mut buffer[..length])?) {
                Some(path) => path.into(),
                None => return Ok(()),
            }
        }
        _ => caller.path(address)?,
    };
    let flags = OFlag::from_bits_retain(flags as i32);
    let place = match view.find(folder, &path, follows(flags))? {
        Found::Entry(folder) if flags.contains(OFlag::O_TMPFILE) => folder,
        Found::Entry(_) => return Ok(()),
        Found::Room(folder, _) => folder,
    };
    Call { held, view }.require_own(&place)
}

/// `None` for an address that names no file.
fn socket_path(address: &[u8]) -> Option<&Path> {
    let path = address.strip_prefix(&(libc::AF_UNIX as u16).to_ne_bytes())?;
    let path = path.split(|&byte| byte == 0).next()?;
    (!path.is_empty()).then(|| Path::new(OsStr::from_bytes(path)))
}

/// Whether an open follows a link in the last place.
fn follows(flags: OFlag) -> bool {
    !flags.contains(OFlag::O_NOFOLLOW) && !flags.contains(OFlag::O_CREAT | OFlag::O_EXCL)
}

struct Call<'a> {
    held: &'a Held,
    view: &'a View<'a>,
}

impl Call<'_> {
    fn require_own(&self, entry: &OwnedFd) -> Result<()> {
        self.held.confirm()?;
        match self.view.is_own(entry)? {
            true => Ok(()),
            false if fstatvfs(entry)?.flags().contains(FsFlags::ST_RDONLY) => Err(Errno::EROFS),
            false => Err(NOT_OWN),
        }
    }

    fn set_mode(&self, target: OwnedFd, mode: u64) -> Result<()> {
        self.require_own(&target)?;
        if kind(&target)? == libc::S_IFLNK {
            return Err(Errno::EOPNOTSUPP);
        }
        let (path, follow) = (by_descriptor(target.as_fd()), FchmodatFlags::FollowSymlink);
        (self.view.user).acting(|| fchmodat(AT_FDCWD, &path, permissions(mode), follow))
    }

    fn set_owner(&self, target: OwnedFd, uid: u64, gid: u64) -> Result<()> {
        // A service hands its output to the user that it goes on as.
        match NAMELESS.contains(&(fstatfs(&target)?.filesystem_type().0 as u32)) {
            true => self.held.confirm()?,
            false => self.require_own(&target)?,
        }
        let (uid, gid) = (Some((uid as u32).into()), Some((gid as u32).into()));
        (self.view.user).acting(|| fchownat(&target, "", uid, gid, AtFlags::AT_EMPTY_PATH))
    }

    fn make_node(&self, folder: u64, address: u64, mode: u64) -> Result<()> {
        let path = self.held.caller().path(address)?;
        let Found::Room(folder, name) = self.view.find(folder, &path, false)? else {
            return Err(Errno::EEXIST);
        };
        self.require_own(&folder)?;
        let kind = SFlag::from_bits_truncate(mode as u32 & libc::S_IFMT);
        (self.view.user).acting(|| mknodat(&folder, &*name, kind, permissions(mode), 0))
    }

    fn open(&self, folder: u64, address: u64, flags: u64, mode: u64) -> Result<OwnedFd> {
        let (flags, mode) = (OFlag::from_bits_retain(flags as i32), permissions(mode));
        // The kernel ignores the mode then, and such a descriptor can't be handed in.
        if flags.contains(OFlag::O_PATH) {
            return Err(Errno::EPERM);
        }
        let (path, user) = (self.held.caller().path(address)?, self.view.user);
        match self.view.find(folder, &path, follows(flags))? {
            Found::Entry(folder) if flags.contains(OFlag::O_TMPFILE) => {
                self.require_own(&folder)?;
                user.acting(|| openat(&folder, ".", flags, mode))
            }
            Found::Room(..) if !flags.contains(OFlag::O_CREAT) => Err(Errno::ENOENT),
            Found::Room(folder, name) => {
                self.require_own(&folder)?;
                user.acting(|| openat(&folder, &*name, flags | OFlag::O_EXCL, mode))
            }
            Found::Entry(_) if flags.contains(OFlag::O_EXCL) => Err(Errno::EEXIST),
            // The mode does not count, but the file could be gone if the kernel looked again.
            Found::Entry(file) => {
                self.require_own(&file)?;
                match kind(&file)? {
                    libc::S_IFREG => {}
                    libc::S_IFDIR => return Err(Errno::EISDIR),
                    libc::S_IFLNK => return Err(Errno::ELOOP),
                    _ => return Err(Errno::EPERM),
                }
                // An open would wait for whoever has a lease on the file.
                let at_once = (flags | OFlag::O_NONBLOCK) - OFlag::O_CREAT - OFlag::O_NOFOLLOW;
                let path = by_descriptor(file.as_fd());
                let file = user.acting(|| open(&path, at_once, Mode::empty()))?;
                fcntl(&file, FcntlArg::F_SETFL(flags)).map(|_| file)
            }
        }
    }
}

fn permissions(mode: u64) -> Mode {
    Mode::from_bits_truncate(mode as u32)
}
