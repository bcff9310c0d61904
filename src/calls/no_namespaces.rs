//! Answers the system calls that a sandbox without namespaces may only aim at its own things.
//! A target is opened once, judged by where the open file lies, and changed through that same
//! descriptor.

use std::{
    fs::{self, File},
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use isolate::{Rights, sys::listener::Response};
use nix::{
    Result,
    errno::Errno,
    fcntl::{AT_FDCWD, AtFlags, OFlag, OpenHow, ResolveFlag, openat2},
    sys::{
        stat::{FchmodatFlags, Mode, UtimensatFlags, fchmodat, fstat, utimensat},
        time::TimeSpec,
    },
    unistd::fchownat,
};

use super::{
    Held, by_descriptor,
    caller::{Caller, HERE},
};
use crate::no_namespaces::NoNamespaces;

const NO_FOLLOW: u64 = libc::AT_SYMLINK_NOFOLLOW as u64;
const EMPTY_PATH: u64 = libc::AT_EMPTY_PATH as u64;

pub(super) struct HostCalls {
    writable: Vec<File>,
}

enum Attribute {
    Mode(u64),
    Owner(u64, u64),
    Times([TimeSpec; 2]),
}

impl HostCalls {
    pub(super) fn new(no_namespaces: &NoNamespaces) -> io::Result<Self> {
        let places = no_namespaces.places.iter();
        let writable = places.filter(|place| place.rights == Rights::Own);
        let files: io::Result<_> = writable.map(|place| place.file.try_clone()).collect();
        files.map(|writable| Self { writable })
    }

    pub(super) fn handle(&self, held: Held) {
        let answer = self.decide(&held);
        held.answer(answer.unwrap_or_else(|errno| Response::Return(Err(errno))));
    }

    fn decide(&self, held: &Held) -> Result<Response> {
        let (caller, [a, b, c, d, e, _]) = (held.caller(), held.arguments());
        let (target, change) = match held.name {
            "chmod" => (locate(caller, HERE, a, 0), Attribute::Mode(b)),
            "fchmod" => (caller.descriptor(a), Attribute::Mode(b)),
            "fchmodat" => (locate(caller, a, b, 0), Attribute::Mode(c)),
            "fchmodat2" => (locate(caller, a, b, d), Attribute::Mode(c)),
            "chown" => (locate(caller, HERE, a, 0), Attribute::Owner(b, c)),
            "lchown" => (locate(caller, HERE, a, NO_FOLLOW), Attribute::Owner(b, c)),
            "fchown" => (caller.descriptor(a), Attribute::Owner(b, c)),
            "fchownat" => (locate(caller, a, b, e), Attribute::Owner(c, d)),
            "utime" => (locate(caller, HERE, a, 0), times(caller, b, None)?),
            "utimes" => (locate(caller, HERE, a, 0), times(caller, b, Some(1000))?),
            "futimesat" if b == 0 => (caller.descriptor(a), times(caller, c, Some(1000))?),
            "futimesat" => (locate(caller, a, b, 0), times(caller, c, Some(1000))?),
            "utimensat" if b == 0 => (caller.descriptor(a), times(caller, c, Some(1))?),
            "utimensat" => (locate(caller, a, b, d), times(caller, c, Some(1))?),
            "setpriority" | "ioprio_set" => return only_itself(caller, b),
            _ => return only_itself(caller, a),
        };
        held.confirm()?;
        Ok(Response::Return(self.apply(target?.as_fd(), change)))
    }

    fn apply(&self, target: BorrowedFd, change: Attribute) -> Result<()> {
        // Landlock lets nothing be moved or linked across the edge of a writable place, so the
        // sandbox can't change this answer.
        let path = by_descriptor(target);
        let location = fs::read_link(&path).map_err(|_| Errno::EPERM)?;
        let place_of = |file: &File| fs::read_link(by_descriptor(file.as_fd()));
        let mut places = self.writable.iter().flat_map(place_of);
        if !places.any(|place| location.starts_with(place)) {
            return Err(Errno::EPERM);
        }
        match change {
            Attribute::Mode(mode) if mode & 0o6000 != 0 => Err(Errno::EPERM),
            Attribute::Mode(_) if fstat(target)?.st_mode & libc::S_IFMT == libc::S_IFLNK => {
                Err(Errno::EOPNOTSUPP)
            }
            Attribute::Mode(mode) => {
                let mode = Mode::from_bits_truncate(mode as u32);
                fchmodat(AT_FDCWD, &path, mode, FchmodatFlags::FollowSymlink)
            }
            Attribute::Owner(uid, gid) => {
                let (uid, gid) = (Some((uid as u32).into()), Some((gid as u32).into()));
                fchownat(target, "", uid, gid, AtFlags::AT_EMPTY_PATH)
            }
            Attribute::Times([accessed, modified]) => {
                let follow = UtimensatFlags::FollowSymlink;
                utimensat(AT_FDCWD, &path, &accessed, &modified, follow)
            }
        }
    }
}

/// Any other id could pass to a process of the host before the kernel uses it.
fn only_itself(caller: Caller, target: u64) -> Result<Response> {
    let target = target as u32;
    match target == caller.id() || caller.status()?.last("Tgid:") == Some(target) {
        true => Ok(Response::Proceed),
        false => Err(Errno::EPERM),
    }
}

/// Two times, each of seconds and, if it has a `unit` in nanoseconds, a fraction.
fn times(caller: Caller, address: u64, unit: Option<i64>) -> Result<Attribute> {
    if address == 0 {
        return Ok(Attribute::Times([TimeSpec::UTIME_NOW; 2]));
    }
    let mut buffer = [0; 32];
    let words = caller.read(address, &mut buffer)?.as_chunks().0.iter();
    let words: Vec<_> = words.map(|word| i64::from_ne_bytes(*word)).collect();
    Ok(Attribute::Times(match (unit, &words[..]) {
        (None, &[accessed, modified, ..]) => {
            [accessed, modified].map(|seconds| TimeSpec::new(seconds, 0))
        }
        (Some(unit), &[a, b, c, d]) => [(a, b), (c, d)]
            .map(|(seconds, part)| TimeSpec::new(seconds, part.saturating_mul(unit))),
        _ => return Err(Errno::EFAULT),
    }))
}

/// Opens what the arguments of an `*at` call name.
fn locate(caller: Caller, folder: u64, address: u64, flags: u64) -> Result<OwnedFd> {
    if flags as u32 & !(NO_FOLLOW | EMPTY_PATH) as u32 != 0 {
        return Err(Errno::EINVAL);
    }
    let path = &caller.path(address)?;
    let follows = flags & NO_FOLLOW == 0;
    // libc changes a file through this name where the kernel has no call for a descriptor.
    let own = |path: &str| path.strip_prefix("/proc/self/fd/")?.parse().ok();
    if let Some(fd) = path.to_str().and_then(own).filter(|_| follows) {
        return caller.descriptor(fd);
    }
    let start = caller.start_of(folder, path)?;
    if path.as_os_str().is_empty() && flags & EMPTY_PATH != 0 {
        return Ok(start);
    }
    let mut last_link = OFlag::empty();
    last_link.set(OFlag::O_NOFOLLOW, !follows);
    let how = OpenHow::new().flags(OFlag::O_PATH | OFlag::O_CLOEXEC | last_link);
    // The links in /proc would lead to the supervisor's own files.
    openat2(start, path, how.resolve(ResolveFlag::RESOLVE_NO_MAGICLINKS))
}
