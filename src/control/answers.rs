//! The requests of the control protocol that list, answer and await approvals. They are served
//! before the launch as well as after it.

use std::{
    os::fd::{AsFd, BorrowedFd},
    time::Instant,
};

use launch::{
    error::{Error, Result},
    waiting::{has_passed, readable, wait_for},
};

use super::{
    Connection, Reply, Request,
    message::{AnswerRequest, Pending},
};
use crate::policy::{Action, Authority, Ruling};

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
    authority: Option<&Authority>,
    Pending { wait, after }: Pending,
    client: &Connection,
    closing: BorrowedFd,
) -> Result<()> {
    let approvals = authority.map(|authority| &authority.approvals);
    let watch = approvals.map(|it| it.watch()).transpose()?;
    let mut waits = wait;
    loop {
        let requests = approvals.map_or_else(Vec::new, |it| it.pending(after));
        if !waits || !requests.is_empty() {
            return client.reply(&Reply::Pending { requests }, &[]);
        }
        let others = [closing, client.as_fd()];
        waits = match &watch {
            Some(watch) => watch.wait(others.map(Some))?,
            None => wait_for(others.map(|fd| Some(readable(fd))), None)? == [false; 2],
        };
    }
}

pub(super) fn answer(
    authority: Option<&Authority>,
    answer: AnswerRequest,
    client: &Connection,
) -> Result<()> {
    let authority = authority.ok_or_else(|| {
        Error::invalid("this sandbox holds no requests; that takes --policy or --ask")
    })?;
    let (id, by) = (answer.id, client.peer()?);
    authority.approvals.answer(id, answer.try_into()?, &by)?;
    client.reply(&Reply::Answered, &[])
}

pub(super) enum Clearance {
    Given,
    TimedOut,
    /// The client has left, or sent this signal.
    Withdrawn(i32),
}

/// Puts a client's command or cell to the policy, and waits if it is held. With `tells`, the client
/// hears of that.
pub(super) fn clear(
    authority: Option<&Authority>,
    action: impl FnOnce() -> Action,
    client: &mut Connection,
    deadline: Option<Instant>,
    tells: bool,
) -> Result<Clearance> {
    let ticket = match authority.map(|authority| authority.decide(&action())) {
        None | Some(Ruling::Allowed) => return Ok(Clearance::Given),
        Some(Ruling::Refused(line)) => return Err(Error::refused(line)),
        Some(Ruling::Held(ticket)) => ticket,
    };
    if tells {
        let request = ticket.request();
        client.reply(&Reply::Held { request }, &[])?;
    }
    loop {
        if let Some(end) = given_up(client, None)? {
            return Ok(end);
        }
        match ticket.wait_unless([Some(client.as_fd()), None], deadline) {
            Some(verdict) => return verdict.map(|()| Clearance::Given).map_err(Error::refused),
            None if has_passed(deadline) => return Ok(Clearance::TimedOut),
            None => {}
        }
    }
}

/// Whether a request that has to wait is over: by its deadline, or by its client's word.
pub(super) fn given_up(
    client: &mut Connection,
    deadline: Option<Instant>,
) -> Result<Option<Clearance>> {
    let [has_spoken] = wait_for([Some(readable(client.as_fd()))], Some(Instant::now()))?;
    let has_left = has_spoken && !client.fill()?;
    while let Some(request) = client.take_request()? {
        match request {
            Request::Kill => return Ok(Some(Clearance::Withdrawn(libc::SIGKILL))),
            Request::Signal { signal, .. } if FATAL.contains(&signal) => {
                return Ok(Some(Clearance::Withdrawn(signal)));
            }
            Request::Signal { .. } => {}
            _ => return Err(Error::invalid("a held request takes only kill and signal")),
        }
    }
    Ok(match has_left {
        true => Some(Clearance::Withdrawn(libc::SIGKILL)),
        false => has_passed(deadline).then_some(Clearance::TimedOut),
    })
}
