//! The requests of the control protocol that list, answer and await approvals. They are served
//! before the launch as well as after it.

use std::{
    os::fd::{AsFd, BorrowedFd},
    time::Instant,
};

use launch::{Error, Result, Status, has_passed, readable, wait_for};

use super::{
    Connection, Reply, Request,
    message::{AnswerRequest, Pending},
};
use crate::policy::{Action, Authorizer, Ruling};

/// The signals that would have ended a command, had it been running.
const FATAL: [i32; 5] = [
    libc::SIGHUP,
    libc::SIGINT,
    libc::SIGQUIT,
    libc::SIGKILL,
    libc::SIGTERM,
];

/// A wait also ends, with an empty list, when `closing` is readable or the client stirs.
pub(super) fn list(
    authorizer: Option<&Authorizer>,
    Pending { wait, after }: Pending,
    client: &Connection,
    closing: BorrowedFd,
) -> Result<Reply> {
    let approvals = authorizer.map(|authorizer| &authorizer.approvals);
    let watch = approvals.map(|it| it.watch()).transpose()?;
    let mut waits = wait;
    loop {
        let requests = approvals.map_or_else(Vec::new, |it| it.pending(after));
        if !waits || !requests.is_empty() {
            return Ok(Reply::Pending { requests });
        }
        let others = [closing, client.as_fd()];
        waits = match &watch {
            Some(watch) => watch.wait(others.map(Some))?,
            None => wait_for(others.map(|fd| Some(readable(fd))), None)? == [false; 2],
        };
    }
}

pub(super) fn answer(
    authorizer: Option<&Authorizer>,
    answer: AnswerRequest,
    client: &Connection,
) -> Result<Reply> {
    let authorizer = authorizer.ok_or_else(|| {
        Error::invalid("this sandbox holds no requests; that takes --policy or --ask")
    })?;
    let (id, by) = (answer.id, client.peer()?);
    authorizer.approvals.answer(id, answer.try_into()?, &by)?;
    Ok(Reply::Answered)
}

/// Why a request that had to wait is over: its timeout, or a signal from its client.
pub(super) type GivenUp = (Status, Option<i32>);

const TIMED_OUT: GivenUp = (Status::Timeout, None);

/// Puts a client's command or cell to the policy, and waits if it is held. With `tells`, the client
/// hears of that. `None` lets it go ahead.
pub(super) fn clear(
    authorizer: Option<&Authorizer>,
    action: impl FnOnce() -> Action,
    client: &mut Connection,
    deadline: Option<Instant>,
    tells: bool,
) -> Result<Option<GivenUp>> {
    let ticket = match authorizer.map(|authorizer| authorizer.decide(&action())) {
        None | Some(Ruling::Allowed) => return Ok(None),
        Some(Ruling::Refused(line)) => return Err(Error::refused(line)),
        Some(Ruling::Held(ticket)) => ticket,
    };
    if tells {
        let request = ticket.request();
        client.reply(&Reply::Held { request }, &[])?;
    }
    loop {
        if let Some(end) = given_up(client, None)? {
            return Ok(Some(end));
        }
        match ticket.wait_unless([Some(client.as_fd()), None], deadline) {
            Some(verdict) => return verdict.map(|()| None).map_err(Error::refused),
            None if has_passed(deadline) => return Ok(Some(TIMED_OUT)),
            None => {}
        }
    }
}

/// Whether a request that has to wait is over: by its deadline, or by its client's word.
pub(super) fn given_up(
    client: &mut Connection,
    deadline: Option<Instant>,
) -> Result<Option<GivenUp>> {
    let by = |signal| Some((Status::Signaled, Some(signal)));
    let [has_spoken] = wait_for([Some(readable(client.as_fd()))], Some(Instant::now()))?;
    let has_left = has_spoken && !client.fill()?;
    while let Some(request) = client.take_request()? {
        match request {
            Request::Kill => return Ok(by(libc::SIGKILL)),
            Request::Signal { signal, .. } if FATAL.contains(&signal) => return Ok(by(signal)),
            Request::Signal { .. } => {}
            early if early.is_follow_up() => client.defer(early)?,
            _ => return Err(Error::invalid("a held request takes only kill and signal")),
        }
    }
    Ok(match has_left {
        true => by(libc::SIGKILL),
        false => has_passed(deadline).then_some(TIMED_OUT),
    })
}
