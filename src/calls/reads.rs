//! Opens the files of read-only grants that a policy allows, and hands them in. Landlock refuses
//! the workload all of them, so a call that is left to the kernel gains nothing by a race.

use std::{
    ffi::OsStr,
    os::{
        fd::{AsFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
    sync::{
        Arc,
        mpsc::{self, SyncSender},
    },
    thread,
};

use isolate::sys::listener::{self, Response};
use nix::{
    Result,
    errno::Errno,
    fcntl::{FcntlArg, OFlag, fcntl, open, readlink},
    sys::{
        stat::{Mode, fstat},
        statfs::{PROC_SUPER_MAGIC, fstatfs},
    },
};

use super::{
    Held, by_descriptor,
    caller::{Caller, HERE},
    deputy::Task,
};
use crate::policy::{Action, Authorizer, Ruling, reads::Judged};

/// The flags that shape an open file.
const KEPT: OFlag = (OFlag::O_APPEND.union(OFlag::O_DIRECT))
    .union(OFlag::O_NOATIME)
    .union(OFlag::O_NONBLOCK)
    .union(OFlag::O_SYNC);

/// With this many reads waiting for a server, the dispatcher waits too.
const MAX_QUEUED: usize = 1024;

pub(crate) struct Reads {
    decider: Decider,
    /// A server's answer takes long enough to be worth a thread, so that other calls go on.
    asks_server: bool,
    queue: Option<SyncSender<(WantedRead, Held)>>,
}

#[derive(Clone)]
struct Decider {
    judged: Arc<Judged>,
    authorizer: Arc<Authorizer>,
    /// The workload's uid and gid on the host. In an image they are root's.
    user: (u32, u32),
}

/// A file that the policy is asked about. Nothing is held open, which would hold up a revoke.
struct WantedRead {
    /// Its path inside, free of links.
    real: PathBuf,
    name: PathBuf,
    flags: OFlag,
    /// Whether the reader is a user of an image whose rights are not the dispatcher's.
    is_other_user: bool,
}

impl Reads {
    pub(crate) fn new(
        judged: Arc<Judged>,
        authorizer: Arc<Authorizer>,
        asks_server: bool,
        user: (u32, u32),
    ) -> Self {
        Self {
            decider: Decider {
                judged,
                authorizer,
                user,
            },
            asks_server,
            queue: None,
        }
    }

    pub(super) fn handle(&mut self, held: Held) {
        let Some(wanted) = self.decider.wanted(&held) else {
            return held.answer(Response::Proceed);
        };
        if self.asks_server && self.queue.is_none() {
            self.queue = self.decider.clone().on_own_thread();
        }
        match &self.queue {
            Some(queue) => (queue.send((wanted, held))).unwrap_or_else(|unsent| refuse(unsent.0.1)),
            None => self.decider.decide(wanted, held),
        }
    }
}

impl Decider {
    /// The dispatcher must start it, so that it has no more rights than that.
    fn on_own_thread(self) -> Option<SyncSender<(WantedRead, Held)>> {
        let (queue, reads) = mpsc::sync_channel::<(WantedRead, Held)>(MAX_QUEUED);
        let serve = move || {
            (reads.into_iter().filter(|(_, held)| held.confirm().is_ok()))
                .for_each(|(wanted, held)| self.decide(wanted, held));
        };
        thread::Builder::new().spawn(serve).ok().map(|_| queue)
    }

    fn decide(&self, wanted: WantedRead, held: Held) {
        let path = wanted.name.to_string_lossy().into();
        match self.authorizer.decide(&Action::ReadFile { path }) {
            Ruling::Allowed => wanted.hand_in(held, &self.judged),
            Ruling::Refused(_) => refuse(held),
            Ruling::Held(ticket) => {
                let (judged, spare) = (Arc::clone(&self.judged), held.clone());
                // The authorizer bounds the number of tickets, and so of these threads.
                let waiting = thread::Builder::new().spawn(move || match ticket.wait(None) {
                    Ok(()) => wanted.hand_in(held, &judged),
                    Err(_) => refuse(held),
                });
                if waiting.is_err() {
                    refuse(spare);
                }
            }
        }
    }

    /// `None` unless the call would read a plain file of a judged grant.
    fn wanted(&self, held: &Held) -> Option<WantedRead> {
        let (start, address, flags) = match (held.name, held.arguments()) {
            ("open", [address, flags, ..]) => (HERE, address, flags),
            ("openat", [start, address, flags, ..]) => (start, address, flags),
            _ => return None,
        };
        let flags = OFlag::from_bits_retain(flags as i32);
        let is_no_read = flags
            .intersects(OFlag::O_ACCMODE | OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_TRUNC)
            || flags.contains(OFlag::O_CREAT | OFlag::O_EXCL);
        if is_no_read || !self.judged.mounts().has_judged() {
            return None;
        }
        let (caller, last_link) = (held.caller(), flags & OFlag::O_NOFOLLOW);
        let file = (caller.find(start, &caller.path(address).ok()?, last_link)).ok()?;
        let shown = readlink(&by_descriptor(file.as_fd())).ok()?;
        // The host may have replaced it, and a grant of that one file still shows the old.
        let real = match shown.as_bytes().strip_suffix(b" (deleted)") {
            Some(real) if fstat(&file).ok()?.st_nlink == 0 => OsStr::from_bytes(real).into(),
            _ => PathBuf::from(shown),
        };
        let name = self.judged.mounts().name_of(&real)?;
        let is_other_user = held.deputy.is_some() && !caller.acts_as(self.user);
        (is_plain(&file) && held.confirm().is_ok()).then_some(WantedRead {
            real,
            name,
            flags,
            is_other_user,
        })
    }
}

impl WantedRead {
    fn hand_in(&self, held: Held, judged: &Judged) {
        let mounts = judged.mounts();
        if mounts.name_of(&self.real).as_ref() != Some(&self.name) {
            return refuse(held);
        }
        let closes = self.flags.contains(OFlag::O_CLOEXEC);
        let handed = self.open(&held).and_then(|file| {
            listener::answer_with(held.listener.as_fd(), &held.call, file.as_fd(), closes)
        });
        if handed.is_err() {
            held.answer(Response::Return(handed));
        }
    }

    fn open(&self, held: &Held) -> Result<OwnedFd> {
        let (caller, path) = (held.caller(), self.real.as_os_str().as_bytes());
        match held.deputy.as_ref().filter(|_| self.is_other_user) {
            Some(deputy) => (deputy.ask(held, Task::Read(path.into(), self.flags.bits()), None)?)
                .ok_or(Errno::EACCES),
            None => open_for(caller, &caller.entry("root")?, &self.real, self.flags),
        }
    }
}

/// Follows no link, so the file is the one that has the judged name.
pub(super) fn open_for(
    caller: Caller,
    root: &OwnedFd,
    real: &Path,
    flags: OFlag,
) -> Result<OwnedFd> {
    let found = caller.open_plain(root, real, OFlag::empty())?;
    if !is_plain(&found) {
        return Err(Errno::EACCES);
    }
    // The workload can take a lease on a file, for which an open would wait.
    let flags = flags & KEPT;
    let at_once = flags | OFlag::O_NONBLOCK | OFlag::O_CLOEXEC;
    let file = open(&by_descriptor(found.as_fd()), at_once, Mode::empty())?;
    fcntl(&file, FcntlArg::F_SETFL(flags)).map(|_| file)
}

fn refuse(held: Held) {
    held.answer(Response::Return(Err(Errno::EACCES)));
}

/// Opening a FIFO waits. A device, or a `/proc` that is mounted in a grant, would take the
/// supervisor for the one who asks.
fn is_plain(file: &OwnedFd) -> bool {
    fstat(file).is_ok_and(|it| it.st_mode & libc::S_IFMT == libc::S_IFREG)
        && fstatfs(file).is_ok_and(|it| it.filesystem_type() != PROC_SUPER_MAGIC)
}
