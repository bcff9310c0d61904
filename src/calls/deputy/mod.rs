//! The deputy of a sandbox in an image: a helper process that is root of the sandbox's user
//! namespace. It acts on the files of the users in there, which the supervisor can neither see nor
//! change. It stays outside the pid namespace, so nothing inside sees it, and starts when it is
//! first needed. This file is the supervisor's side.

mod changes;
mod credentials;
mod hand_back;
mod lookup;
pub(crate) mod serve;

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::PathBuf,
    process::Stdio,
    sync::{Arc, Mutex},
};

use isolate::sys::privileges;
use launch::{Cannot, Error, lock, spawn_thread};
use nix::{
    Result,
    errno::Errno,
    fcntl::OFlag,
    unistd::{getegid, geteuid},
};
use serde::{Deserialize, Serialize};

use super::{Held, use_files_as};
use crate::{
    events::bus::EventBus,
    helper::{self, HelperProcess, HelperRole, LastingProgram, PACKET},
    plain_file,
};

pub(crate) const SUBCOMMAND: &str = helper::subcommand!("deputy");

const ROLE: HelperRole = HelperRole {
    name: "deputy",
    arguments: &[SUBCOMMAND],
    longest_message: PACKET,
    // It may have files to hand back.
    lingers: true,
};

/// The answer to a task whose target is not the sandbox's own. No such call gives it by itself.
pub(super) const NOT_OWN: Errno = Errno::EXDEV;

/// Its answer is a count, or an errno below zero, and may have a descriptor attached.
#[derive(Serialize, Deserialize)]
enum Job {
    /// For the held call with this id, thread, number and arguments. Its listener is attached.
    Call(Task, u64, u32, i32, [u64; 6]),
    /// Other users might create files in the attached folder of the host.
    Watch,
    /// The sandbox has ended. Count the files that had to be handed back.
    HandBack,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Task {
    /// Make the call, which sets an owner or a setuid or setgid bit.
    Change,
    /// Say whether the call may create what it names.
    Create,
    /// Make the call's folder movable.
    Rename,
    /// Open this file for reading, with these flags.
    Read(Vec<u8>, i32),
    /// Find this path from the attached folder, with these flags of open and of openat2.
    Find(Vec<u8>, i32, u64),
}

/// What a sandbox's deputies have in common.
pub(super) struct Brief {
    pub(super) program: launch::Result<LastingProgram>,
    /// The mounts of the sandbox's own, besides the root.
    pub(super) own_mounts: Vec<&'static str>,
    /// A pidfd.
    pub(super) init: OwnedFd,
    pub(super) is_stand_in: bool,
    pub(super) bus: EventBus,
    /// The host's folders that the sandbox writes, or did.
    pub(super) written: Mutex<Vec<PathBuf>>,
    /// Why a deputy first failed.
    pub(super) trouble: Mutex<Option<String>>,
}

pub(super) struct Deputy {
    pub(super) brief: Arc<Brief>,
    at_post: Mutex<Option<AtPost>>,
}

struct AtPost {
    process: HelperProcess,
    /// How many of the written folders it has been told of.
    watched: usize,
}

impl Deputy {
    pub(super) fn new(brief: Arc<Brief>) -> Self {
        let at_post = Mutex::default();
        Self { brief, at_post }
    }

    pub(super) fn ask(
        &self,
        held: &Held,
        task: Task,
        folder: Option<BorrowedFd>,
    ) -> Result<Option<OwnedFd>> {
        let (call, is_creation) = (&held.call, matches!(task, Task::Create));
        let job = Job::Call(task, call.id, call.pid, call.data.nr, call.data.args);
        let fds = Vec::from_iter([held.listener.as_fd()].into_iter().chain(folder));
        let mut at_post = lock(&self.at_post);
        let mut work = || {
            let deputy = match &mut *at_post {
                Some(deputy) => deputy,
                none => none.insert(self.start()?),
            };
            let watched = match is_creation {
                true => deputy.watch(&self.brief),
                false => Ok(()),
            };
            (watched.and_then(|()| deputy.exchange(&job, &fds))).cannot("hear from the deputy")
        };
        match work() {
            Ok((0.., file)) => Ok(file),
            Ok((failure, _)) => Err(Errno::from_raw(-failure as i32)),
            Err(error) => {
                *at_post = None;
                lock(&self.brief.trouble).get_or_insert(error.to_string());
                self.brief.bus.failed("held_calls", error);
                Err(Errno::EIO)
            }
        }
    }

    /// Dismisses the deputy, and says how many files it has handed back.
    pub(super) fn dismiss(&self) -> io::Result<u64> {
        let Some(mut deputy) = lock(&self.at_post).take() else {
            return Ok(0);
        };
        deputy.watch(&self.brief)?;
        let (count, _) = deputy.exchange(&Job::HandBack, &[])?;
        (count.try_into()).map_err(|_| io::Error::from_raw_os_error(-count as i32))
    }

    fn start(&self) -> launch::Result<AtPost> {
        let brief = Arc::clone(&self.brief);
        let start = move || {
            // Root's stand-in may be unable to reach the program.
            if brief.is_stand_in {
                (privileges::use_capabilities(u64::MAX))
                    .and_then(|()| use_files_as((geteuid().as_raw(), getegid().as_raw())))
                    .cannot("start the deputy")?;
            }
            let program = brief.program.as_ref().map_err(Error::clone)?;
            let process = ROLE.start(&program.path, Stdio::null())?;
            (process.channel)
                .send(&brief.own_mounts, &[brief.init.as_fd()], None)
                .cannot("start the deputy")?;
            Ok(AtPost {
                process,
                watched: 0,
            })
        };
        let thread = spawn_thread(start).cannot("start the deputy")?;
        (thread.join()).unwrap_or_else(|_| Err(Error::setup("cannot start the deputy")))
    }
}

impl AtPost {
    /// A copy of a large file to the upper layer takes as long as it takes.
    fn exchange(&mut self, job: &Job, fds: &[BorrowedFd]) -> io::Result<(i64, Option<OwnedFd>)> {
        let channel = &mut self.process.channel;
        channel.send(job, fds, None)?;
        Ok((channel.receive(None)?, channel.fds.pop()))
    }

    fn watch(&mut self, brief: &Brief) -> io::Result<()> {
        let news = lock(&brief.written)[self.watched..].to_vec();
        for path in news {
            self.watched += 1;
            // Nothing can be created in a file, or in a folder that has gone.
            if let Ok(folder) = plain_file::open_with(&path, OFlag::O_PATH | OFlag::O_DIRECTORY) {
                self.exchange(&Job::Watch, &[folder.as_fd()])?;
            }
        }
        Ok(())
    }
}
