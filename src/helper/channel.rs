//! Typed messages over a Unix socket: one bounded line of JSON each, with descriptors attached.
//! A channel for short messages keeps packets apart, so a message goes whole or not at all, and
//! threads may share the sending side. One for long messages is a stream.

use std::{
    io::{self, ErrorKind},
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    time::Instant,
};

use isolate::sys::{self, fd::MAX_PASSED};
use launch::{Source, has_passed, readable, wait_for};
use nix::{
    errno::Errno,
    poll::PollFlags,
    sys::socket::{AddressFamily, Shutdown, SockFlag, SockType, shutdown, socketpair},
};
use serde::{Serialize, de::DeserializeOwned};

/// The highest limit of a channel for short messages.
pub(crate) const PACKET: usize = 128 << 10;
/// How much of a stream is read at once.
const PIECE: usize = 64 << 10;

pub(crate) struct Channel {
    socket: OwnedFd,
    /// The limit on a message, which both ends must share.
    longest: usize,
    packet: Vec<u8>,
    unread: Vec<u8>,
    /// How much of `unread` is known to hold no line end.
    searched: usize,
    /// Those that have come, until they are taken.
    pub(crate) fds: Vec<OwnedFd>,
}

impl Channel {
    pub(crate) fn new(socket: impl Into<OwnedFd>, longest: usize) -> Self {
        Self {
            socket: socket.into(),
            longest,
            packet: Vec::new(),
            unread: Vec::new(),
            searched: 0,
            fds: Vec::new(),
        }
    }

    /// Our end, and the one to pass on.
    pub(crate) fn pair(longest: usize) -> io::Result<(Self, OwnedFd)> {
        let kind = match longest {
            ..=PACKET => SockType::SeqPacket,
            _ => SockType::Stream,
        };
        let (ours, theirs) = socketpair(AddressFamily::Unix, kind, None, SockFlag::SOCK_CLOEXEC)?;
        Ok((Self::new(ours, longest), theirs))
    }

    /// Waits for room until the deadline.
    pub(crate) fn send(
        &self,
        message: &impl Serialize,
        mut fds: &[BorrowedFd],
        deadline: Option<Instant>,
    ) -> io::Result<()> {
        let put = |bytes: &[u8], fds: &[BorrowedFd]| loop {
            match sys::fd::send(self.as_fd(), bytes, fds) {
                Err(Errno::EAGAIN) => wait((self.as_fd(), PollFlags::POLLOUT), deadline)?,
                sent => return io::Result::Ok(sent?),
            }
        };
        // JSON skips the blanks that carry descriptors ahead.
        while fds.len() > MAX_PASSED {
            put(b" ", &fds[..MAX_PASSED])?;
            fds = &fds[MAX_PASSED..];
        }
        let mut rest = &line(message)?[..];
        while !rest.is_empty() {
            (rest, fds) = (&rest[put(rest, fds)?..], &[]);
        }
        Ok(())
    }

    /// For a channel of short messages. It never waits, and fails if there is no room.
    pub(crate) fn try_send(&self, message: &impl Serialize) -> io::Result<()> {
        let line = line(message)?;
        if line.len() > self.longest {
            return Err(Errno::EMSGSIZE.into());
        }
        Ok(sys::fd::send(self.as_fd(), &line, &[]).map(drop)?)
    }

    /// Has the peer read to its end, even if a fork of ours holds a copy of the socket.
    pub(crate) fn stop_sending(&self) {
        let _ = shutdown(self.socket.as_raw_fd(), Shutdown::Write);
    }

    /// Reads once, and says whether the peer is still there. Too long a message is `InvalidData`.
    pub(crate) fn fill(&mut self) -> io::Result<bool> {
        let size = match self.longest {
            ..=PACKET => self.longest,
            _ => PIECE,
        };
        if self.packet.is_empty() {
            self.packet = vec![0; size];
        }
        let (length, fds) = match sys::fd::receive(self.socket.as_fd(), &mut self.packet) {
            Err(Errno::EINTR) => return Ok(true),
            Err(Errno::ECONNRESET) => return Ok(false),
            received => received?,
        };
        self.unread.extend(&self.packet[..length]);
        self.fds.extend(fds.into_iter().flatten());
        match self.unread.len() > self.longest {
            true => Err(ErrorKind::InvalidData.into()),
            false => Ok(length > 0),
        }
    }

    /// The next message as it was sent, if all of it has been read.
    pub(crate) fn take_line(&mut self) -> Option<Vec<u8>> {
        let end = (self.unread[self.searched..].iter()).position(|&byte| byte == b'\n');
        let end = end.map(|end| self.searched + end);
        self.searched = end.map_or(self.unread.len(), |_| 0);
        let rest = self.unread.split_off(end? + 1);
        Some(std::mem::replace(&mut self.unread, rest))
    }

    /// Moves up to `most` of the bytes that follow a line.
    pub(crate) fn take_raw(&mut self, most: usize, to: &mut Vec<u8>) {
        let size = most.min(self.unread.len());
        to.extend_from_slice(&self.unread[..size]);
        self.unread.drain(..size);
        self.searched = 0;
    }

    /// Fails with `TimedOut` at the deadline, and with `UnexpectedEof` once the peer has gone.
    pub(crate) fn receive_line(&mut self, deadline: Option<Instant>) -> io::Result<Vec<u8>> {
        loop {
            if let Some(line) = self.take_line() {
                return Ok(line);
            }
            if deadline.is_some() {
                wait(readable(self.as_fd()), deadline)?;
            }
            if !self.fill()? {
                return Err(ErrorKind::UnexpectedEof.into());
            }
        }
    }

    pub(crate) fn receive<T: DeserializeOwned>(
        &mut self,
        deadline: Option<Instant>,
    ) -> io::Result<T> {
        Ok(serde_json::from_slice(&self.receive_line(deadline)?)?)
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn line(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    Ok(line)
}

fn wait(source: Source, deadline: Option<Instant>) -> io::Result<()> {
    while wait_for([Some(source)], deadline).map_err(io::Error::other)? == [false] {
        if has_passed(deadline) {
            return Err(ErrorKind::TimedOut.into());
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_message_arrives_with_all_its_descriptors_unless_it_is_past_the_limit() {
        let text = "\u{e9}\n".repeat(200_000);
        for (longest, expected) in [
            (1 << 20, Ok(&text)),
            (2 * PACKET, Err(ErrorKind::InvalidData)),
        ] {
            let (sender, socket) = Channel::pair(longest).unwrap();
            std::thread::scope(|scope| {
                scope.spawn(|| sender.send(&text, &[io::stdin().as_fd(); 17], None));
                let mut receiver = Channel::new(socket, longest);
                let received = receiver.receive::<String>(None);
                assert_eq!(received.as_ref().map_err(io::Error::kind), expected);
                assert_eq!(receiver.fds.len(), 17);
            });
        }
    }

    #[test]
    fn a_full_channel_drops_whole_messages_and_a_silent_one_times_out() {
        let (sender, socket) = Channel::pair(64).unwrap();
        let (mut receiver, now) = (Channel::new(socket, 64), Some(Instant::now()));
        assert!(sender.try_send(&"x".repeat(64)).is_err());
        let sent = (0..).take_while(|it| sender.try_send(it).is_ok());
        for number in Vec::from_iter(sent) {
            assert_eq!(receiver.receive::<u32>(now).unwrap(), number);
        }
        let mut failure = || receiver.receive::<u32>(now).unwrap_err().kind();
        assert_eq!(failure(), ErrorKind::TimedOut);
        sender.stop_sending();
        assert_eq!(failure(), ErrorKind::UnexpectedEof);
    }
}
