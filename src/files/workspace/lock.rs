//! The lock that gives a workspace one user at a time. Its file names the holder, and the init of
//! the last sandbox. A kept home has the same lock, which its sandboxes share.

use std::{
    fmt::Display,
    fs::{self, DirBuilder, File},
    io,
    os::{
        fd::OwnedFd,
        unix::fs::{DirBuilderExt, FileExt},
    },
    path::Path,
    process, thread,
    time::{Duration, Instant},
};

use launch::{Cannot, Error, Result};
use nix::{
    errno::Errno,
    fcntl::{FcntlArg, fcntl},
    unistd::geteuid,
};
use rustix::fs::{CWD, Mode, OFlags, fstat, openat};

use crate::tree;

pub(crate) const LOCK: &str = "lock";
/// Where the lock file names the last sandbox's init, after the holder's process id.
const INIT_AT: u64 = 11;
/// How long the sandbox of a killed run gets to end.
const LAST_BREATH: Duration = Duration::from_secs(2);

/// Returns the workspace's folder, and its lock file, which holds the lock while it is open.
pub(super) fn take(name: &str, path: &Path, create: bool) -> Result<(OwnedFd, File)> {
    let action = format!("open the workspace {}", path.display());
    loop {
        if create {
            let made = DirBuilder::new().recursive(true).mode(0o700).create(path);
            made.cannot(&action)?;
        }
        let (folder, lock) = match open_lock(path) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error).cannot(&action)?,
            Err(_) if create => continue,
            Err(_) => {
                return Err(Error::invalid(format!(
                    "there is no workspace named {name}; see \"hutch workspace list\""
                )));
            }
            Ok(opened) => opened,
        };
        match fcntl(&lock, FcntlArg::F_OFD_SETLK(&whole_file())) {
            Err(Errno::EAGAIN | Errno::EACCES) => return Err(in_use(name, &lock)),
            result => result.cannot(&action)?,
        };
        // It may have been discarded between the open and the lock.
        let held = tree::identity(&fstat(&lock).cannot(&action)?);
        let current = tree::look(CWD, path.join(LOCK)).cannot(&action)?;
        if current.is_some_and(|status| tree::identity(&status) == held) {
            outwait_sandbox(name, &lock)?;
            // Only for the message, and a full disk must not stop a discard.
            let _ = lock.write_all_at(format!("{:<10}\n", process::id()).as_bytes(), 0);
            return Ok((folder, lock));
        }
    }
}

pub(super) fn note_sandbox(lock: &File, init: impl Display) -> io::Result<()> {
    let line = format!("{:<40}\n", life_of(init).unwrap_or_default());
    lock.write_all_at(line.as_bytes(), INIT_AT)
}

pub(crate) fn open_own(workspace: &Path) -> io::Result<OwnedFd> {
    let folder = tree::open_folder(CWD, workspace)?;
    if fstat(&folder)?.st_uid != geteuid().as_raw() {
        return Err(io::Error::other("it belongs to another user"));
    }
    Ok(folder)
}

fn open_lock(workspace: &Path) -> io::Result<(OwnedFd, File)> {
    let folder = open_own(workspace)?;
    open_in(&folder).map(|lock| (folder, lock))
}

pub(crate) fn open_in(folder: &OwnedFd) -> io::Result<File> {
    let flags = OFlags::RDWR | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(openat(folder, LOCK, flags, Mode::RUSR | Mode::WUSR)?.into())
}

pub(crate) fn share(lock: &File) -> io::Result<()> {
    let range = libc::flock {
        l_type: libc::F_RDLCK as _,
        ..whole_file()
    };
    Ok(fcntl(lock, FcntlArg::F_OFD_SETLK(&range)).map(drop)?)
}

fn whole_file() -> libc::flock {
    libc::flock {
        l_type: libc::F_WRLCK as _,
        l_whence: libc::SEEK_SET as _,
        l_start: 0,
        l_len: 0,
        l_pid: 0,
    }
}

/// Asks without taking the lock, which would turn a run away.
pub(crate) fn is_locked(workspace: &Path) -> bool {
    File::open(workspace.join(LOCK)).is_ok_and(|lock| has_other_holder(&lock))
}

pub(crate) fn has_other_holder(lock: &File) -> bool {
    let mut range = whole_file();
    fcntl(lock, FcntlArg::F_OFD_GETLK(&mut range)).is_ok()
        && range.l_type != libc::F_UNLCK as libc::c_short
}

/// The id and the start time of a process that has not ended. An init ends after all its sandbox.
fn life_of(pid: impl Display) -> Option<String> {
    let facts = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let facts = String::from_utf8_lossy(&facts);
    let mut fields = facts.rsplit_once(") ")?.1.split(' ');
    fields.next().filter(|state| !matches!(*state, "Z" | "X"))?;
    Some(format!("{pid} {}", fields.nth(18)?))
}

fn outwait_sandbox(name: &str, lock: &File) -> Result<()> {
    let text = io::read_to_string(lock).unwrap_or_default();
    let noted = text.get(INIT_AT as usize..).unwrap_or_default().trim();
    let Some((pid, _)) = noted.split_once(' ') else {
        return Ok(());
    };
    let deadline = Instant::now() + LAST_BREATH;
    while life_of(pid).is_some_and(|life| life == noted) {
        if Instant::now() > deadline {
            return Err(Error::invalid(format!(
                "workspace {name} is in use by the sandbox of a killed run; end process {pid}"
            )));
        }
        thread::sleep(Duration::from_micros(200));
    }
    Ok(())
}

fn in_use(name: &str, lock: &File) -> Error {
    let text = io::read_to_string(lock).unwrap_or_default();
    let holder = text.split_whitespace().next().and_then(|pid| {
        let pid: u32 = pid.parse().ok()?;
        let line = fs::read(format!("/proc/{pid}/cmdline")).ok()?;
        let job = String::from_utf8_lossy(line.split(|&byte| byte == 0).nth(1).unwrap_or_default());
        Some(match &*job {
            "run" | "start" | "workspace" => format!("process {pid} (hutch {job})"),
            _ => format!("process {pid}"),
        })
    });
    Error::invalid(format!(
        "workspace {name} is in use by {}; wait for it to end, or use another workspace",
        holder.as_deref().unwrap_or("another process")
    ))
}
