//! Answers the system calls that a sandbox without namespaces may only aim at its own things.
//! A target is opened once, judged by where the open file lies, and changed through that same
//! descriptor, by a thread that has the command's user and no capabilities.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
        unix::{ffi::OsStrExt, fs::FileExt},
    },
    path::{Path, PathBuf},
    thread,
};

use nix::{
    Result,
    errno::Errno,
    fcntl::{AT_FDCWD, AtFlags, OFlag, OpenHow, ResolveFlag, open, openat2},
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{
        stat::{FchmodatFlags, Mode, UtimensatFlags, fchmodat, fstat, utimensat},
        time::TimeSpec,
    },
    unistd::fchownat,
};

use crate::{
    plan::Fence,
    ruleset::Rights,
    seccomp,
    sys::{
        self,
        fd::Passed,
        listener::{self, Answer, Call},
    },
};

const HERE: u64 = libc::AT_FDCWD as u64;
const NO_FOLLOW: u64 = libc::AT_SYMLINK_NOFOLLOW as u64;
const EMPTY_PATH: u64 = libc::AT_EMPTY_PATH as u64;

/// Starts the thread, which ends when the sandbox and `fence` have gone.
pub(super) fn start(fence: &mut Fence) -> io::Result<()> {
    let writable = fence
        .places
        .iter()
        .filter(|place| place.rights == Rights::Own);
    let broker = Broker {
        writable: writable
            .map(|place| place.file.try_clone())
            .collect::<io::Result<_>>()?,
        names: seccomp::held_calls(),
    };
    let arrivals = fence.brokers_end.take().ok_or(Errno::EALREADY)?;
    let _blocked = sys::signal::AllBlocked::new()?;
    // If it fails, its listeners close, and every held call fails with ENOSYS.
    thread::Builder::new()
        .spawn(move || broker.serve(arrivals.as_fd()))
        .map(drop)
}

struct Broker {
    writable: Vec<File>,
    names: Vec<(u32, &'static str)>,
}

enum Change {
    Mode(u64),
    Owner(u64, u64),
    Times([TimeSpec; 2]),
}

impl Broker {
    fn serve(&self, arrivals: BorrowedFd) -> Result<()> {
        sys::privileges::clear_capabilities()?;
        // Each command's listener, and what must stay open for as long.
        let mut commands: Vec<(OwnedFd, Passed)> = Vec::new();
        loop {
            let sources = commands
                .iter()
                .map(|(listener, _)| listener.as_fd())
                .chain([arrivals]);
            let mut sources: Vec<_> = sources
                .map(|fd| PollFd::new(fd, PollFlags::POLLIN))
                .collect();
            match poll(&mut sources, PollTimeout::NONE) {
                Err(Errno::EINTR) => continue,
                result => result?,
            };
            let events: Vec<_> = sources
                .iter()
                .map(|fd| fd.revents().unwrap_or(PollFlags::POLLERR))
                .collect();
            let mut events = events.into_iter();
            commands.retain(|(listener, _)| match events.next() {
                Some(events) if events.contains(PollFlags::POLLIN) => {
                    // It only fails when the caller has been interrupted or killed.
                    let _ = self.answer_one(listener.as_fd());
                    true
                }
                events => !events.is_some_and(|events| events.contains(PollFlags::POLLHUP)),
            });
            if events.any(|events| !events.is_empty()) {
                let (1.., mut fds) = sys::fd::receive(arrivals, &mut [0])? else {
                    return Ok(());
                };
                commands.extend(fds[0].take().map(|listener| (listener, fds)));
            }
        }
    }

    fn answer_one(&self, listener: BorrowedFd) -> Result<()> {
        let call = listener::receive(listener)?;
        let answer = self
            .decide(listener, &call)
            .unwrap_or_else(|errno| Answer::Return(Err(errno)));
        listener::answer(listener, &call, answer)
    }

    fn decide(&self, listener: BorrowedFd, call: &Call) -> Result<Answer> {
        let known = self
            .names
            .iter()
            .find(|(number, _)| *number == call.data.nr as u32);
        let (caller, [a, b, c, d, e, _]) = (Caller(call.pid), call.data.args);
        let (target, change) = match known.ok_or(Errno::ENOSYS)?.1 {
            "chmod" => (caller.locate(HERE, a, 0), Change::Mode(b)),
            "fchmod" => (caller.descriptor(a), Change::Mode(b)),
            "fchmodat" => (caller.locate(a, b, 0), Change::Mode(c)),
            "fchmodat2" => (caller.locate(a, b, d), Change::Mode(c)),
            "chown" => (caller.locate(HERE, a, 0), Change::Owner(b, c)),
            "lchown" => (caller.locate(HERE, a, NO_FOLLOW), Change::Owner(b, c)),
            "fchown" => (caller.descriptor(a), Change::Owner(b, c)),
            "fchownat" => (caller.locate(a, b, e), Change::Owner(c, d)),
            "utime" => (caller.locate(HERE, a, 0), caller.times(b, None)?),
            "utimes" => (caller.locate(HERE, a, 0), caller.times(b, Some(1000))?),
            "futimesat" if b == 0 => (caller.descriptor(a), caller.times(c, Some(1000))?),
            "futimesat" => (caller.locate(a, b, 0), caller.times(c, Some(1000))?),
            "utimensat" if b == 0 => (caller.descriptor(a), caller.times(c, Some(1))?),
            "utimensat" => (caller.locate(a, b, d), caller.times(c, Some(1))?),
            "setpriority" | "ioprio_set" => return caller.only_itself(b),
            _ => return caller.only_itself(a),
        };
        listener::confirm(listener, call)?;
        Ok(Answer::Return(self.apply(target?.as_fd(), change)))
    }

    fn apply(&self, target: BorrowedFd, change: Change) -> Result<()> {
        // Landlock lets nothing be moved or linked across the edge of a writable place, so the
        // sandbox can't change this answer.
        let path = by_descriptor(target);
        let location = fs::read_link(&path).map_err(|_| Errno::EPERM)?;
        let mut places = self
            .writable
            .iter()
            .flat_map(|place| fs::read_link(by_descriptor(place.as_fd())));
        if !places.any(|place| location.starts_with(place)) {
            return Err(Errno::EPERM);
        }
        // The path leads to the open file and no further, even if that is a link.
        match change {
            Change::Mode(mode) if mode & 0o6000 != 0 => Err(Errno::EPERM),
            Change::Mode(_) if fstat(target)?.st_mode & libc::S_IFMT == libc::S_IFLNK => {
                Err(Errno::EOPNOTSUPP)
            }
            Change::Mode(mode) => {
                let mode = Mode::from_bits_truncate(mode as u32);
                fchmodat(AT_FDCWD, &path, mode, FchmodatFlags::FollowSymlink)
            }
            Change::Owner(uid, gid) => {
                let (uid, gid) = (Some((uid as u32).into()), Some((gid as u32).into()));
                fchownat(target, "", uid, gid, AtFlags::AT_EMPTY_PATH)
            }
            Change::Times([accessed, modified]) => utimensat(
                AT_FDCWD,
                &path,
                &accessed,
                &modified,
                UtimensatFlags::FollowSymlink,
            ),
        }
    }
}

fn by_descriptor(fd: BorrowedFd) -> PathBuf {
    format!("/proc/thread-self/fd/{}", fd.as_raw_fd()).into()
}

/// The thread whose call is held.
struct Caller(u32);

impl Caller {
    /// Any other id could pass to a process of the host before the kernel uses it.
    fn only_itself(&self, target: u64) -> Result<Answer> {
        let status = fs::read(format!("/proc/{}/status", self.0)).map_err(|_| Errno::EPERM)?;
        let as_leader = format!("Tgid:\t{}", target as u32);
        let mut lines = status.split(|&byte| byte == b'\n');
        match target as u32 == self.0 || lines.any(|line| line == as_leader.as_bytes()) {
            true => Ok(Answer::Proceed),
            false => Err(Errno::EPERM),
        }
    }

    /// Reads until `buffer` is full or the mapping ends.
    fn read<'a>(&self, address: u64, buffer: &'a mut [u8]) -> Result<&'a [u8]> {
        let memory = File::open(format!("/proc/{}/mem", self.0)).map_err(|_| Errno::EPERM)?;
        let length = memory.read_at(buffer, address).map_err(|_| Errno::EFAULT)?;
        Ok(&buffer[..length])
    }

    /// Two times, each of seconds and, if it has a `unit` in nanoseconds, a fraction.
    fn times(&self, address: u64, unit: Option<i64>) -> Result<Change> {
        if address == 0 {
            return Ok(Change::Times([TimeSpec::UTIME_NOW; 2]));
        }
        let mut buffer = [0; 32];
        let words = self.read(address, &mut buffer)?.as_chunks().0.iter();
        let words: Vec<_> = words.map(|word| i64::from_ne_bytes(*word)).collect();
        Ok(Change::Times(match (unit, &words[..]) {
            (None, &[accessed, modified, ..]) => {
                [accessed, modified].map(|seconds| TimeSpec::new(seconds, 0))
            }
            (Some(unit), &[a, b, c, d]) => [(a, b), (c, d)]
                .map(|(seconds, part)| TimeSpec::new(seconds, part.saturating_mul(unit))),
            _ => return Err(Errno::EFAULT),
        }))
    }

    fn entry(&self, name: &str) -> Result<OwnedFd> {
        let path = format!("/proc/{}/{name}", self.0);
        open(&*path, OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty())
    }

    fn descriptor(&self, fd: u64) -> Result<OwnedFd> {
        self.entry(&format!("fd/{}", fd as i32))
            .map_err(|errno| match errno {
                Errno::ENOENT => Errno::EBADF,
                other => other,
            })
    }

    /// Opens what the arguments of an `*at` call name.
    fn locate(&self, folder: u64, address: u64, flags: u64) -> Result<OwnedFd> {
        if flags as u32 & !(NO_FOLLOW | EMPTY_PATH) as u32 != 0 {
            return Err(Errno::EINVAL);
        }
        let mut buffer = [0; libc::PATH_MAX as usize];
        let bytes = self.read(address, &mut buffer)?;
        let length = bytes
            .iter()
            .position(|&byte| byte == 0)
            .ok_or(Errno::ENAMETOOLONG)?;
        let path = Path::new(OsStr::from_bytes(&bytes[..length]));
        let follows = flags & NO_FOLLOW == 0;
        // libc changes a file through this name where the kernel has no call for a descriptor.
        let own = path
            .to_str()
            .and_then(|path| path.strip_prefix("/proc/self/fd/")?.parse().ok());
        if let Some(fd) = own.filter(|_| follows) {
            return self.descriptor(fd);
        }
        let start = match folder as i32 {
            _ if path.is_absolute() => self.entry("root"),
            libc::AT_FDCWD => self.entry("cwd"),
            _ => self.descriptor(folder),
        }?;
        if length == 0 && flags & EMPTY_PATH != 0 {
            return Ok(start);
        }
        let last_link = if follows {
            OFlag::empty()
        } else {
            OFlag::O_NOFOLLOW
        };
        let how = OpenHow::new().flags(OFlag::O_PATH | OFlag::O_CLOEXEC | last_link);
        // The links in /proc would lead to the supervisor's own files.
        openat2(start, path, how.resolve(ResolveFlag::RESOLVE_NO_MAGICLINKS))
    }
}
