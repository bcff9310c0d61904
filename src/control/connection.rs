//! Lines of JSON over a Unix socket. A line may be followed by raw bytes, whose number it gives,
//! and may have descriptors attached. All three are bounded.

use std::{
    collections::VecDeque,
    io::ErrorKind,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::net::UnixStream,
    },
    time::{Duration, Instant},
};

use isolate::{sys, sys::fd::MAX_PASSED};
use launch::{Cannot, Error, GRACE, Result, has_passed, readable, supervisor::ENDED, wait_for};
use nix::{
    errno::Errno,
    poll::PollFlags,
    sys::{
        socket::{getsockopt, setsockopt, sockopt},
        time::{TimeVal, TimeValLike},
    },
};
use serde::Serialize;

use super::{
    Reply, Request,
    message::{Fields, parse_line},
};
use crate::helper::Channel;

pub(crate) const MAX_LINE: usize = 4 << 20;
/// A reply may list every path of an apply, or hold a cell's error.
const MAX_REPLY: usize = 256 << 20;
pub(crate) const MAX_BYTES: usize = 64 << 20;
/// How long a peer may leave a message unread.
const PATIENCE: Duration = Duration::from_secs(10);

pub(crate) struct Connection {
    channel: Channel,
    /// The message whose bytes are still coming, and their number.
    awaited: Option<(Fields, usize)>,
    bytes: Vec<u8>,
    /// What has been queued and not yet sent.
    outbox: VecDeque<u8>,
    /// What has come for a command that is yet to start, and its size.
    deferred: (Vec<(Request, Vec<u8>)>, usize),
}

impl Connection {
    pub(crate) fn to_client(socket: impl Into<OwnedFd>) -> Self {
        Self::new(socket.into(), MAX_LINE)
    }

    pub(super) fn to_server(socket: UnixStream) -> Self {
        Self::new(socket.into(), MAX_REPLY)
    }

    fn new(socket: OwnedFd, longest: usize) -> Self {
        Self {
            channel: Channel::new(socket, longest),
            awaited: None,
            bytes: Vec::new(),
            outbox: VecDeque::new(),
            deferred: Default::default(),
        }
    }

    /// Adds a message to the outbox, which must be empty again before `ask` or `reply`.
    /// A stream goes this way, as its reader may take as long as it likes.
    pub(crate) fn queue(&mut self, message: &impl Serialize, bytes: &[u8]) {
        #[derive(Serialize)]
        struct Sized<T> {
            #[serde(flatten)]
            message: T,
            #[serde(skip_serializing_if = "Option::is_none")]
            bytes: Option<usize>,
        }
        let sized = Sized {
            message,
            bytes: Some(bytes.len()).filter(|&it| it > 0),
        };
        serde_json::to_writer(&mut self.outbox, &sized).expect("a message is JSON");
        self.outbox.push_back(b'\n');
        self.outbox.extend(bytes);
    }

    /// Sends as much of the outbox as there is room for, and says whether that was all.
    pub(crate) fn flush(&mut self) -> Result<bool> {
        while !self.outbox.is_empty() {
            match sys::fd::send(self.as_fd(), self.outbox.as_slices().0, &[]) {
                Err(Errno::EAGAIN) => return Ok(false),
                sent => drop((self.outbox).drain(..sent.cannot("write to the control socket")?)),
            }
        }
        Ok(true)
    }

    /// Waits until the outbox is empty. Once `closing` is readable, the peer has only a moment.
    pub(crate) fn drain(&mut self, closing: Option<BorrowedFd>) -> Result<()> {
        let mut deadline = None;
        while !self.flush()? {
            if has_passed(deadline) {
                return Err(Error::setup(ENDED));
            }
            let closing = closing.filter(|_| deadline.is_none()).map(readable);
            if wait_for(
                [closing, Some((self.as_fd(), PollFlags::POLLOUT))],
                deadline,
            )?[0]
            {
                deadline = Some(Instant::now() + GRACE);
            }
        }
        Ok(())
    }

    fn send(&self, message: &impl Serialize, fds: &[BorrowedFd]) -> Result<()> {
        (self
            .channel
            .send(message, fds, Some(Instant::now() + PATIENCE)))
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
        let filled = self.channel.fill();
        let is_too_long = (filled.as_ref()).is_err_and(|it| it.kind() == ErrorKind::InvalidData);
        if is_too_long || self.channel.fds.len() >= MAX_PASSED {
            return Err(Error::invalid(
                "a message is limited to 4 MiB and 7 descriptors",
            ));
        }
        filled.cannot("read from the control socket")
    }

    /// The descriptors that have come so far.
    pub(crate) fn take_fds(&mut self) -> Vec<OwnedFd> {
        std::mem::take(&mut self.channel.fds)
    }

    /// The next request, if a whole one has been read.
    pub(super) fn take_request(&mut self) -> Result<Option<Request>> {
        self.take_message()?.map(Request::from_fields).transpose()
    }

    /// The same for a message that comes before the protocol's own.
    #[cfg(feature = "services")]
    pub(crate) fn take_opening<T: serde::de::DeserializeOwned>(&mut self) -> Result<Option<T>> {
        let message = self
            .take_message()?
            .map(|it| serde_json::from_value(it.into()));
        message.transpose().cannot("understand a message")
    }

    /// The bytes of the message that was taken last.
    pub(crate) fn take_bytes(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.bytes)
    }

    /// Keeps the request that was taken last, with its bytes.
    pub(super) fn defer(&mut self, request: Request) -> Result<()> {
        let bytes = self.take_bytes();
        self.deferred.1 += size_of::<Request>() + bytes.len();
        self.deferred.0.push((request, bytes));
        match self.deferred.1 {
            ..=MAX_BYTES => Ok(()),
            _ => Err(Error::invalid(
                "at most 64 MiB of input may come before a command has started; wait for started",
            )),
        }
    }

    pub(super) fn take_deferred(&mut self) -> Vec<(Request, Vec<u8>)> {
        std::mem::take(&mut self.deferred).0
    }

    pub(super) fn take_message(&mut self) -> Result<Option<Fields>> {
        if self.awaited.is_none()
            && let Some(line) = self.channel.take_line()
        {
            self.awaited = Some(parse_line(&line)?);
            self.bytes.clear();
        }
        let Some((_, size)) = self.awaited else {
            return Ok(None);
        };
        self.channel
            .take_raw(size - self.bytes.len(), &mut self.bytes);
        let whole = self.awaited.take_if(|_| self.bytes.len() == size);
        Ok(whole.map(|(fields, _)| fields))
    }

    /// The next reply, if a whole one has been read. An error reply is an error.
    pub(crate) fn take_reply(&mut self) -> Result<Option<Reply>> {
        let reply = self
            .take_message()?
            .map(|it| serde_json::from_value(it.into()));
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
        self.channel.as_fd()
    }
}
