//! Keeps the users of an image, and setuid and setgid bits, out of the host's files. A filter can't
//! tell where a file lies, so these calls are held, and the deputy judges them.

use std::{
    os::fd::AsFd,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc::{self, SyncSender},
    },
    thread,
};

use isolate::sys::listener::{self, Response};
use launch::seccomp::Filter;
use libc::{O_CLOEXEC, O_CREAT, O_DIRECTORY, O_TMPFILE};
use nix::errno::Errno;

use super::{
    Held, denials,
    deputy::{Deputy, NOT_OWN, Task},
    filter::ALLOW,
    watch::Log,
};

const SET_IDS: u64 = (libc::S_ISUID | libc::S_ISGID) as u64;
/// With this many calls waiting for the deputy, the dispatcher waits too.
const MAX_QUEUED: usize = 1024;

pub(super) struct Owners {
    pub(super) deputy: Arc<Deputy>,
    /// The uid and gid on the host of root inside.
    pub(super) root: (u32, u32),
    /// As it was before it let the calls with those bits through.
    pub(super) profile: Filter,
    /// Whether there is, or was, a folder that other users must be kept out of.
    pub(super) judges_creations: Arc<AtomicBool>,
    pub(super) is_audited: bool,
    /// The deputy can take long, as the overlay copies a file whose owner changes.
    pub(super) queue: Option<SyncSender<(Held, Task)>>,
}

impl Owners {
    /// Gives the call back if it is none of its business.
    pub(super) fn handle(&mut self, held: Held) -> Option<Held> {
        let arguments = held.arguments();
        let opens_new = |flags: u64| flags as i32 & (O_CREAT | O_TMPFILE & !O_DIRECTORY) != 0;
        let (mode, creates) = match held.name {
            "chown" | "lchown" | "fchown" | "fchownat" => return self.pass(held, Task::Change),
            "chmod" | "fchmod" => (Some(1), false),
            "fchmodat" | "fchmodat2" => (Some(2), false),
            "creat" | "mknod" => (Some(1), true),
            "mknodat" => (Some(2), true),
            "open" if opens_new(arguments[1]) => (Some(2), true),
            "openat" if opens_new(arguments[2]) => (Some(3), true),
            "mkdir" | "mkdirat" | "symlink" | "symlinkat" | "bind" => (None, true),
            _ => (None, false),
        };
        if let Some(mode) = mode.filter(|&mode| arguments[mode] & SET_IDS != 0) {
            // The bits must open no call that the profile closes.
            let mut plain = held.call.data;
            plain.args[mode] &= !SET_IDS;
            return match denials::run(self.profile.program(), &plain) {
                Some(ALLOW) => self.pass(held, Task::Change),
                verdict => {
                    let errno = verdict.and_then(denials::errno_in);
                    held.answer(Response::Deny(errno.unwrap_or(libc::EPERM)));
                    None
                }
            };
        }
        match creates && self.judges_creations.load(SeqCst) && !held.caller().acts_as(self.root) {
            true => self.pass(held, Task::Create),
            false => Some(held),
        }
    }

    fn log(&self) -> Option<Log> {
        (self.is_audited).then(|| Log::new(self.deputy.brief.bus.clone()))
    }

    fn pass(&mut self, held: Held, task: Task) -> Option<Held> {
        if self.queue.is_none() {
            let (queue, calls) = mpsc::sync_channel(MAX_QUEUED);
            let (deputy, mut log) = (Arc::clone(&self.deputy), self.log());
            let work = move || {
                (calls.into_iter()).for_each(|(held, it)| settle(&deputy, held, it, &mut log))
            };
            self.queue = thread::Builder::new().spawn(work).ok().map(|_| queue);
        }
        match &self.queue {
            Some(queue) => (queue.send((held, task)))
                .unwrap_or_else(|unsent| unsent.0.0.answer(Response::Return(Err(Errno::EIO)))),
            None => settle(&self.deputy, held, task, &mut self.log()),
        }
        None
    }
}

fn settle(deputy: &Deputy, held: Held, task: Task, log: &mut Option<Log>) {
    let (success, refusal) = match task {
        Task::Create => (Response::Proceed, Errno::EACCES),
        _ => (Response::Return(Ok(())), Errno::EPERM),
    };
    let failure = match held.confirm().and_then(|()| deputy.ask(&held, task, None)) {
        Ok(None) => return held.answer(success),
        Ok(Some(file)) => {
            let flags = match (held.name, held.arguments()) {
                ("open", [_, flags, ..]) | ("openat", [_, _, flags, ..]) => flags as i32,
                _ => 0,
            };
            let (listener, closes) = (held.listener.as_fd(), flags & O_CLOEXEC != 0);
            match listener::answer_with(listener, &held.call, file.as_fd(), closes) {
                Ok(()) => return,
                Err(errno) => errno,
            }
        }
        Err(NOT_OWN) => {
            if let Some(log) = log {
                log.count_denial(&held, refusal as i32);
            }
            refusal
        }
        Err(errno) => errno,
    };
    held.answer(Response::Return(Err(failure)));
}
