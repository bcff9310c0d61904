//! File calls. For each, this very program runs inside as a command, so it has exactly the
//! workload's rights and view, and needs nothing of the sandbox's root.

pub(super) mod answers;
pub(crate) mod inside;
mod trees;
pub(crate) mod wire;

use std::{
    fs::File,
    io,
    net::Shutdown,
    os::{
        fd::{AsFd, OwnedFd},
        unix::{fs::MetadataExt, net::UnixStream},
    },
    sync::atomic::Ordering::Relaxed,
    time::Instant,
};

use launch::{
    Cannot, Error, GRACE, Result, Status, has_passed, lock, readable, supervisor::HOSTS_MEMFD, text,
};
use nix::{errno::Errno, poll::PollFlags};
use serde_json::json;

use self::answers::{Answers, garbled};
pub(crate) use self::wire::{Call, Entry, FileCall, FileError};
use super::{Connection, Exec, Reply, Request, Server};
use crate::{
    helper::{OWN_PROGRAM, sealed_copy},
    live::{ExecParent, Job, JobEvent, duration},
};

/// A sealed copy of this program. The file itself would be open to the workload's `chmod`, through
/// `/proc`. So would a copy that sandboxes shared. Each gets only one, as its workload can keep
/// that in memory.
fn program(server: &Server) -> io::Result<File> {
    let mut kept = lock(&server.file_program);
    if let Some(copy) = &*kept {
        return copy.try_clone();
    }
    let copy = sealed_copy(&mut File::open(OWN_PROGRAM)?)?;
    HOSTS_MEMFD.store(copy.metadata()?.ino(), Relaxed);
    kept.insert(copy).try_clone()
}

fn check(call: &FileCall, has_bytes: bool) -> Result<()> {
    let fault = if !call.path.is_possible() || call.to.iter().any(|it| !it.is_possible()) {
        "a path holds a zero byte, or is longer than 4096 bytes"
    } else if call.to.is_some() != (call.call == Call::Move) {
        "a move needs \"to\", and no other call takes it"
    } else if call.call != Call::Write && (has_bytes || call.more) {
        "only a write takes \"bytes\" and \"more\""
    } else if call.depth == Some(0) {
        "\"depth\" must be 1 or more"
    } else {
        return Ok(());
    };
    Err(Error::invalid(fault))
}

/// Does the call, and sends all of its replies.
pub(super) fn serve(server: &Server, client: &mut Connection, call: &FileCall) -> Result<()> {
    let error = server.while_busy(|| relay(server, client, call))?.err();
    client.queue(&Reply::FileDone { error }, &[]);
    client.drain(Some(server.closing()))
}

type Verdict = Result<(), FileError>;

fn relay(server: &Server, client: &mut Connection, call: &FileCall) -> Result<Verdict> {
    let (asked_at, content) = (Instant::now(), client.take_bytes());
    check(call, !content.is_empty())?;
    let timeout = duration(call.timeout, "the timeout")?;
    let deadline = timeout.and_then(|time| asked_at.checked_add(time));
    let late = || {
        let message = format!("not done within {} s", call.timeout.unwrap_or_default());
        Ok(Err(FileError::new(Errno::ETIMEDOUT, message)))
    };
    let program = program(server)
        .cannot("copy hutch into memory for a file call (vm.memfd_noexec must be below 2)")?;
    // Unlike a pipe, a socket can't be opened through /proc.
    let (socket, theirs) = UnixStream::pair().cannot("start a file call")?;
    let theirs = File::from(OwnedFd::from(theirs));
    let copies = theirs
        .try_clone()
        .and_then(|it| Ok((it, theirs.try_clone()?)));
    let (second, third) = copies.cannot("start a file call")?;

    let give_up = || (has_passed(deadline) || client.has_left()).then_some(());
    let Ok(pass) = server.access.gate().pass(give_up) else {
        return late();
    };
    let Some(exec_parent) = ExecParent::new(server.live(), deadline)? else {
        return late();
    };
    let name = json!(call.call).as_str().unwrap_or_default().into();
    let paths = [&call.path]
        .into_iter()
        .chain(&call.to)
        .map(|it| text(&it.0));
    let exec = Exec {
        argv: vec!["/proc/self/fd/3".into(), inside::SUBCOMMAND.into()],
        user: call.user.clone(),
        internal: true,
        has_own_streams: true,
        logged_as: Some(["file".into(), name].into_iter().chain(paths).collect()),
        ..Exec::default()
    };
    lock(&server.helpers).add(&exec.argv);
    let mut relay = Relay {
        inside: Connection::to_client(socket.try_clone().cannot("start a file call")?),
        answers: Answers::to(call),
        takes_input: call.more || call.call == Call::Upload,
        verdict: None,
    };
    (relay.inside).queue(&Request::File(call.clone()).versioned(), &content);
    drop(content);
    let fds = vec![theirs, second, third, program];
    let mut job = exec_parent.start(exec, fds, asked_at, deadline, server.closing())?;
    let status = relay.attend(client, &mut job, pass)?;
    // What it has said is bounded by the socket's buffer from here on.
    socket.shutdown(Shutdown::Read).cannot("end a file call")?;
    while relay.verdict.is_none() && relay.hear(client) {}
    match relay.verdict {
        Some(verdict) => Ok(verdict),
        None if has_passed(deadline) => late(),
        None => server.check_alive().map(|()| {
            let status = json!(status).as_str().unwrap_or_default().to_owned();
            let message = format!("its process inside ended early ({status})");
            Err(FileError::new(Errno::EPROTO, message))
        }),
    }
}

/// Each side is only read once the other has taken all that came before.
struct Relay<'a> {
    inside: Connection,
    answers: Answers<'a>,
    takes_input: bool,
    verdict: Option<Verdict>,
}

impl Relay<'_> {
    /// Returns once the process has ended, and so has freed its place under the task limit.
    fn attend<P>(&mut self, client: &mut Connection, job: &mut Job, pass: P) -> Result<Status> {
        let (mut pass, mut is_heard) = (Some(pass), true);
        loop {
            // If it takes no more, its answer says why.
            let is_fed = self.feed(client)?;
            let is_read = client.flush()?;
            let wants_input = self.takes_input && is_fed == Some(true);
            let mut interest = PollFlags::empty();
            interest.set(PollFlags::POLLIN, wants_input);
            let (outer, inner) = (client.as_fd(), self.inside.as_fd());
            let sources = [
                Some((outer, interest)),
                (is_heard && is_read).then(|| readable(inner)),
                (!is_read).then_some((outer, PollFlags::POLLOUT)),
                (is_fed == Some(false)).then_some((inner, PollFlags::POLLOUT)),
                None,
            ];
            match job.next_event(sources)? {
                JobEvent::Ready([asked, answered, ..]) => {
                    if asked && !(wants_input && client.fill()?) {
                        return Err(Error::setup("it was cancelled, as its client has left"));
                    }
                    if answered && (!self.hear(client) || self.verdict.is_some()) {
                        is_heard = false;
                        if let Some(Err(error)) = &self.verdict
                            && [libc::EFBIG, libc::EPROTO].contains(&error.errno)
                        {
                            return Ok(job.kill(Status::Signaled)?.status);
                        }
                        job.end_by(Instant::now() + GRACE);
                    }
                }
                JobEvent::Exited(ending) => return Ok(job.conclude(Some(ending), None)?.status),
                JobEvent::Ended(outcome) => return Ok(outcome.status),
                JobEvent::Started | JobEvent::Stopped => drop(pass.take()),
            }
        }
    }

    /// Passes the client's input on. Says whether all has gone, or `None` if nothing more can.
    fn feed(&mut self, client: &mut Connection) -> Result<Option<bool>> {
        loop {
            let is_fed = self.inside.flush().ok();
            if is_fed != Some(true) || !self.takes_input {
                return Ok(is_fed);
            }
            match client.take_request()? {
                Some(it @ (Request::Input | Request::Entry(_) | Request::CloseInput)) => {
                    self.takes_input = !matches!(it, Request::CloseInput);
                    self.inside.queue(&it.versioned(), &client.take_bytes());
                }
                Some(_) => {
                    return Err(Error::invalid(
                        "until close_input, a file call takes only input and entry",
                    ));
                }
                None => return Ok(is_fed),
            }
        }
    }

    /// Reads once, and queues the answers. Says whether the process is still there.
    fn hear(&mut self, client: &mut Connection) -> bool {
        let is_there = self.inside.fill().unwrap_or_else(|_| {
            self.verdict = Some(Err(garbled()));
            false
        });
        while self.verdict.is_none()
            && let Some(reply) = self.inside.take_reply().transpose()
        {
            let (reply, bytes) = (reply.map_err(|_| garbled()), self.inside.take_bytes());
            match reply.and_then(|it| self.answers.check(it, bytes.len())) {
                Ok(Some(reply)) => client.queue(&reply, &bytes),
                end => self.verdict = Some(end.map(drop)),
            }
        }
        is_there
    }
}
