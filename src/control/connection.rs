//! Lines of JSON over a Unix socket, with descriptors attached. Every line is bounded.

use std::{
    io::ErrorKind,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::net::UnixStream,
    },
    time::{Duration, Instant},
};

use isolate::sys::fd::MAX_PASSED;
use launch::{Cannot, Error, Result, wait_for};
use nix::{
    poll::PollFlags,
    sys::{
        socket::{getsockopt, setsockopt, sockopt},
        time::{TimeVal, TimeValLike},
    },
};
use serde::Serialize;

use super::{Reply, Request};
use crate::helper::Channel;

const MAX_LINE: usize = 4 << 20;
/// How long a peer may leave a message unread.
const PATIENCE: Duration = Duration::from_secs(10);

pub(crate) struct Connection(Channel);

impl Connection {
    pub(super) fn new(socket: UnixStream) -> Self {
        Self(Channel::new(socket, MAX_LINE))
    }

    fn send(&self, message: &impl Serialize, fds: &[BorrowedFd]) -> Result<()> {
        (self.0.send(message, fds, Some(Instant::now() + PATIENCE)))
            .cannot("write to the control socket")
    }

    pub(crate) fn ask(&self, request: &Request, fds: &[BorrowedFd]) -> Result<()> {
        self.send(&request.versioned(), fds)
    }

    pub(crate) fn reply(&self, reply: &Reply, fds: &[BorrowedFd]) -> Result<()> {
        self.send(reply, fds)
    }

    /// Who is at the other end, as the kernel tells it.
    pub(super) fn peer(&self) -> Result<String> {
        let peer = getsockopt(self, sockopt::PeerCredentials).cannot("identify the client")?;
        Ok(format!("uid {}, pid {}", peer.uid(), peer.pid()))
    }

    /// Whether the peer has closed the connection. One that has only stopped sending still listens.
    pub(super) fn has_left(&self) -> bool {
        let hang_up = Some((self.as_fd(), PollFlags::empty()));
        wait_for([hang_up], Some(Instant::now())).is_ok_and(|[has_left]| has_left)
    }

    /// Reads once, and says whether the peer is still there.
    pub(crate) fn fill(&mut self) -> Result<bool> {
        let filled = self.0.fill();
        let is_too_long = (filled.as_ref()).is_err_and(|it| it.kind() == ErrorKind::InvalidData);
        if is_too_long || self.0.fds.len() >= MAX_PASSED {
            return Err(Error::invalid(
                "a message is limited to 4 MiB and 7 descriptors",
            ));
        }
        filled.cannot("read from the control socket")
    }

    /// The descriptors that have come so far.
    pub(crate) fn take_fds(&mut self) -> Vec<OwnedFd> {
        std::mem::take(&mut self.0.fds)
    }

    /// The next request, if a whole one has been read.
    pub(super) fn take_request(&mut self) -> Result<Option<Request>> {
        self.0
            .take_line()
            .map(|line| Request::parse(&line))
            .transpose()
    }

    /// The next reply, if a whole one has been read. An error reply is an error.
    pub(crate) fn take_reply(&mut self) -> Result<Option<Reply>> {
        let reply = self.0.take_line().map(|line| serde_json::from_slice(&line));
        match reply.transpose().cannot("understand the sandbox's reply")? {
            Some(Reply::Error { kind, message }) => Err(Error::new(kind, message)),
            reply => Ok(reply),
        }
    }

    pub(crate) fn call(&mut self, request: &Request, patience: Option<Duration>) -> Result<Reply> {
        self.ask(request, &[])?;
        // To the kernel, zero is no timeout.
        let patience = TimeVal::microseconds(patience.unwrap_or_default().as_micros() as i64);
        setsockopt(self, sockopt::ReceiveTimeout, &patience).cannot("set a timeout")?;
        loop {
            if let Some(reply) = self.take_reply()? {
                return Ok(reply);
            }
            if !self.fill()? {
                return Err(Error::setup("the sandbox has ended"));
            }
        }
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
