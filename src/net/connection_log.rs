//! The relay's line to a supervisor that has a policy, a log or a trace. A connection waits for its
//! verdict on a socket of its own, so silence and a supervisor's death both end in a refusal.

use std::{
    io,
    net::TcpStream,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use launch::{cause, lock};
use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, PollTimeout, poll},
};

use super::wire::{self, Clearance, ConnectionReport, Question};
use crate::{events::ConnectionEnd, helper::Channel};

/// For the policy's part. The supervisor times a person's answer.
const PATIENCE_MILLISECONDS: u16 = 60_000;
const NO_VERDICT: &str = "hutch gave no verdict on it";
const GAVE_UP: &str = "the client gave up before it was allowed";

pub(super) struct ConnectionLog {
    channel: Channel,
    /// Only one thread waits for room, so that thousands are not woken for each packet.
    turn: Mutex<()>,
    /// Refusals that the supervisor has not heard of.
    dropped: AtomicU64,
}

impl ConnectionLog {
    pub(super) fn new(socket: OwnedFd) -> Self {
        Self {
            channel: Channel::new(socket, wire::SHORT),
            turn: Mutex::default(),
            dropped: AtomicU64::new(0),
        }
    }

    /// Returns once the connection is allowed and on record. An error says why it is not.
    pub(super) fn clear(
        &self,
        question: Question,
        client: Option<&TcpStream>,
    ) -> Result<(), String> {
        let failed = |error: io::Error| format!("cannot ask about it: {}", cause(error));
        let (mut ours, theirs) = Channel::pair(wire::SHORT).map_err(failed)?;
        (self.send(&ConnectionReport::Question(question), &[theirs.as_fd()])).map_err(failed)?;
        drop(theirs);
        let (mut timeout, mut leaving) = (PATIENCE_MILLISECONDS.into(), PollFlags::empty());
        loop {
            let mut fds = vec![PollFd::new(ours.as_fd(), PollFlags::POLLIN)];
            fds.extend(client.map(|it| PollFd::new(it.as_fd(), leaving)));
            match poll::<PollTimeout>(&mut fds, timeout) {
                Err(Errno::EINTR) => continue,
                Ok(0) | Err(_) => return Err(NO_VERDICT.into()),
                Ok(_) if fds.get(1).is_some_and(|it| it.any() != Some(false)) => {
                    return Err(GAVE_UP.into());
                }
                Ok(_) => {}
            }
            match ours.receive(None) {
                Ok(Clearance::Allowed) => return Ok(()),
                Ok(Clearance::Refused(why)) => return Err(why),
                // A client that has closed looks like one that has only finished sending. An
                // approval must not send the request of a program that has long since failed.
                Ok(Clearance::Held) => {
                    leaving = PollFlags::from_bits_retain(libc::POLLRDHUP);
                    timeout = PollTimeout::NONE;
                }
                Err(_) => return Err(NO_VERDICT.into()),
            }
        }
    }

    /// Waits for room, so a slow log slows the connections.
    pub(super) fn enter(&self, end: ConnectionEnd) {
        if self.send(&ConnectionReport::Ended(end), &[]).is_err() {
            self.count_dropped(1);
        }
    }

    /// The relay must stay free to take a revoke, so this does not wait.
    pub(super) fn enter_refusal(&self, host: String, port: Option<u16>, why: &str) {
        let end = ConnectionEnd {
            host,
            port,
            refused: Some(wire::shorten(why)),
            ..ConnectionEnd::default()
        };
        self.offer(&ConnectionReport::Ended(end));
    }

    /// Never waits. A refusal that finds no room is counted.
    pub(super) fn offer(&self, refusal: &ConnectionReport) {
        match self.channel.try_send(refusal) {
            Ok(()) => self.offer_dropped(),
            Err(_) => self.count_dropped(1),
        }
    }

    pub(super) fn count_dropped(&self, count: u64) {
        self.dropped.fetch_add(count, Relaxed);
    }

    /// Passes the count on if there is room.
    pub(super) fn offer_dropped(&self) {
        let count = self.dropped.swap(0, Relaxed);
        let report = ConnectionReport::Dropped(count);
        if count > 0 && self.channel.try_send(&report).is_err() {
            self.count_dropped(count);
        }
    }

    pub(super) fn finish(&self) {
        if let count @ 1.. = self.dropped.swap(0, Relaxed) {
            // It only fails when the supervisor has gone.
            let _ = self.send(&ConnectionReport::Dropped(count), &[]);
        }
    }

    fn send(&self, report: &ConnectionReport, fds: &[BorrowedFd]) -> io::Result<()> {
        let _turn = lock(&self.turn);
        self.channel.send(report, fds, None)
    }
}
