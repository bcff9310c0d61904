//! The deputy's own side. It has one thread, so it may enter a user namespace and change its ids.

use std::{
    env,
    ffi::OsStr,
    fs::File,
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use isolate::sys::{listener::Call, privileges};
use launch::{Cannot, readable, wait_for};
use nix::{
    Result,
    errno::Errno,
    fcntl::{OFlag, ResolveFlag},
    sched::{CloneFlags, setns},
    sys::prctl,
};

use super::{Job, ROLE, Task, changes, credentials::Credentials, hand_back::Strays, lookup::View};
use crate::calls::{Held, filter, reads, renames};

/// How long a sandbox whose supervisor has died may take to end.
const ENDING: Duration = Duration::from_secs(60);

struct Post {
    own_mounts: Vec<PathBuf>,
    strays: Strays,
    is_inside: bool,
}

pub(crate) fn main() -> launch::Result<u8> {
    let (mut channel, own_mounts) = ROLE.take_up()?;
    let init = channel.fds.pop();
    let mut post = Post {
        own_mounts,
        strays: Strays::new(),
        is_inside: false,
    };
    env::set_current_dir("/").cannot("leave the working folder")?;
    while let Ok(job) = channel.receive(None) {
        let (number, file) = match post.take(job, std::mem::take(&mut channel.fds)) {
            Ok((count, file)) => (count as i64, file),
            Err(errno) => (-(errno as i64), None),
        };
        let file = file.as_ref().map(AsFd::as_fd);
        if channel.send(&number, file.as_slice(), None).is_err() {
            break;
        }
    }
    if post.strays.may_exist() {
        let init = init.as_ref().map(|it| readable(it.as_fd()));
        wait_for([init], Some(Instant::now() + ENDING))?;
        post.strays.hand_back().cannot("hand files back")?;
    }
    Ok(0)
}

impl Post {
    fn take(&mut self, job: Job, fds: Vec<OwnedFd>) -> Result<(u64, Option<OwnedFd>)> {
        let mut fds = fds.into_iter();
        let mut attached = || fds.next().ok_or(Errno::EPROTO);
        match job {
            Job::Watch => {
                self.strays.watch(attached()?);
                Ok((0, None))
            }
            Job::HandBack => Ok((self.strays.hand_back().map_err(errno)?, None)),
            Job::Call(task, id, pid, nr, args) => {
                let data = libc::seccomp_data {
                    nr,
                    arch: 0,
                    instruction_pointer: 0,
                    args,
                };
                let flags = 0;
                let held = Held {
                    listener: attached()?.into(),
                    call: Call {
                        id,
                        pid,
                        flags,
                        data,
                    },
                    name: filter::name_of(nr).unwrap_or_default(),
                    deputy: None,
                };
                Ok((0, self.act(&held, task, attached())?))
            }
        }
    }

    fn act(&mut self, held: &Held, task: Task, folder: Result<OwnedFd>) -> Result<Option<OwnedFd>> {
        self.enter(held)?;
        let caller = held.caller();
        let path = |bytes| Path::new(OsStr::from_bytes(bytes));
        if let Task::Find(name, flags, bounds) = &task {
            let flags = OFlag::from_bits_retain(*flags);
            let bounds = ResolveFlag::from_bits_retain(*bounds);
            return (caller.look_up(&folder?, path(name), flags, bounds)).map(Some);
        }
        let user = Credentials::of(caller)?;
        let view = View::of(caller, &user, &self.own_mounts)?;
        match &task {
            Task::Change => changes::make(held, &view),
            Task::Create => {
                changes::admit_creation(held, &view)?;
                self.strays.expect(user.ids);
                Ok(None)
            }
            Task::Rename => {
                let rename = renames::Rename::of(held, true)?;
                let rename = rename.as_ref();
                let stuck = user.acting(|| rename.map_or(Ok(Vec::new()), |it| it.folders()))?;
                rename.map_or(Ok(()), |it| it.prepare(&stuck, held, (0, 0)))?;
                Ok(None)
            }
            Task::Read(name, flags) => {
                let flags = OFlag::from_bits_retain(*flags);
                (user.acting(|| reads::open_for(caller, &view.root, path(name), flags))).map(Some)
            }
            Task::Find(..) => Err(Errno::EPROTO),
        }
    }

    /// Every process of a sandbox has the same user namespace.
    fn enter(&mut self, held: &Held) -> Result<()> {
        if !self.is_inside {
            let namespace = File::open(format!("/proc/{}/ns/user", held.call.pid));
            held.confirm()?;
            setns(namespace.map_err(errno)?, CloneFlags::CLONE_NEWUSER)?;
            privileges::become_user(0, 0)?;
            prctl::set_dumpable(false)?;
            self.is_inside = true;
        }
        Ok(())
    }
}

fn errno(error: io::Error) -> Errno {
    Errno::try_from(error).unwrap_or(Errno::EIO)
}
