//! Lines of JSON over a Unix socket, with descriptors attached. Every line is bounded.

use std::{
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::net::UnixStream,
    },
    time::{Duration, Instant},
};

use isolate::sys::{self, fd::MAX_PASSED};
use launch::{
    error::{Cannot, Error, Result},
    waiting::{has_passed, wait_for},
};
use nix::{
    errno::Errno,
    poll::PollFlags,
    sys::socket::{getsockopt, sockopt},
};
use serde::Serialize;

use super::{Reply, Request};

const MAX_LINE: usize = 4 << 20;
/// How long a peer may leave a message unread.
const PATIENCE: Duration = Duration::from_secs(10);

pub(crate) struct Connection {
    socket: UnixStream,
    unread: Vec<u8>,
    /// How much of `unread` is known to hold no line end.
    searched: usize,
    fds: Vec<OwnedFd>,
}

impl Connection {
    pub(super) fn new(socket: UnixStream) -> Self {
        Self {
            socket,
            unread: Vec::new(),
            searched: 0,
            fds: Vec::new(),
        }
    }

    fn send(&self, message: &impl Serialize, mut fds: &[BorrowedFd]) -> Result<()> {
        let sending = "write to the control socket";
        let mut line = serde_json::to_vec(message).cannot(sending)?;
        line.push(b'\n');
        let (mut rest, deadline) = (&line[..], Some(Instant::now() + PATIENCE));
        while !rest.is_empty() {
            match sys::fd::send(self.as_fd(), rest, fds) {
                Err(Errno::EAGAIN) if !has_passed(deadline) => {
                    wait_for([Some((self.as_fd(), PollFlags::POLLOUT))], deadline)?;
                }
                sent => (rest, fds) = (&rest[sent.cannot(sending)?..], &[]),
            }
        }
        Ok(())
    }

    pub(crate) fn ask(&self, request: &Request, fds: &[BorrowedFd]) -> Result<()> {
        self.send(&request.versioned(), fds)
    }

    pub(crate) fn reply(&self, reply: &Reply, fds: &[BorrowedFd]) -> Result<()> {
        self.send(reply, fds)
    }

    /// Who is at the other end, as the kernel tells it.
    pub(super) fn peer(&self) -> Result<String> {
        let peer =
            getsockopt(&self.socket, sockopt::PeerCredentials).cannot("identify the client")?;
        Ok(format!("uid {}, pid {}", peer.uid(), peer.pid()))
    }

    /// Whether the peer has closed the connection. One that has only stopped sending still listens.
    pub(super) fn has_left(&self) -> bool {
        let hang_up = Some((self.as_fd(), PollFlags::empty()));
        wait_for([hang_up], Some(Instant::now())).is_ok_and(|[has_left]| has_left)
    }

    /// Reads once, and says whether the peer is still there.
    pub(crate) fn fill(&mut self) -> Result<bool> {
        let mut chunk = [0; 8192];
        let (length, fds) = match sys::fd::receive(self.as_fd(), &mut chunk) {
            Err(Errno::ECONNRESET) => return Ok(false),
            received => received.cannot("read from the control socket")?,
        };
        self.unread.extend(&chunk[..length]);
        self.fds.extend(fds.into_iter().flatten());
        if self.unread.len() > MAX_LINE || self.fds.len() >= MAX_PASSED {
            return Err(Error::invalid(
                "a message is limited to 4 MiB and 7 descriptors",
            ));
        }
        Ok(length > 0)
    }

    fn take_line(&mut self) -> Option<Vec<u8>> {
        let end = self.unread[self.searched..]
            .iter()
            .position(|&byte| byte == b'\n');
        let end = end.map(|end| self.searched + end);
        self.searched = end.map_or(self.unread.len(), |_| 0);
        Some(self.unread.drain(..=end?).collect())
    }

    /// The descriptors that have come so far.
    pub(crate) fn take_fds(&mut self) -> Vec<OwnedFd> {
        std::mem::take(&mut self.fds)
    }

    /// The next request, if a whole one has been read.
    pub(super) fn take_request(&mut self) -> Result<Option<Request>> {
        self.take_line()
            .map(|line| Request::parse(&line))
            .transpose()
    }

    /// The next reply, if a whole one has been read. An error reply is an error.
    pub(crate) fn take_reply(&mut self) -> Result<Option<Reply>> {
        let reply = self.take_line().map(|line| serde_json::from_slice(&line));
        match reply.transpose().cannot("understand the sandbox's reply")? {
            Some(Reply::Error { kind, message }) => Err(Error::new(kind, message)),
            reply => Ok(reply),
        }
    }

    pub(crate) fn call(&mut self, request: &Request, patience: Option<Duration>) -> Result<Reply> {
        self.ask(request, &[])?;
        self.socket
            .set_read_timeout(patience)
            .cannot("set a timeout")?;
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
        self.socket.as_fd()
    }
}
