//! What the supervisor and the relay say to each other: one line of text in each packet.
//! Orders get one answer each, on one socket. News for the user goes the other way, on another.

use std::os::fd::BorrowedFd;

use nix::errno::Errno;

use crate::sys::{self, fd::Passed};

/// The relay's subcommand. The number is the version of this protocol.
pub(crate) const SUBCOMMAND: &str = "relay-1";

/// Carries the news socket and the user and network namespaces. It comes first.
pub(crate) const OPEN: &str = "open";
/// Takes host rules, separated by spaces.
pub(crate) const ALLOW: &str = "allow";
pub(crate) const REVOKE: &str = "revoke";
pub(crate) const PRIVATE: &str = "private";
pub(crate) const CONNECTIONS: &str = "connections";
pub(crate) const BYTES: &str = "bytes";
/// Is answered once every refusal so far has been sent as news.
pub(crate) const FLUSH: &str = "flush";

/// An answer is a number, or else the text of an error.
pub(crate) fn send(socket: BorrowedFd, text: &str, fds: &[BorrowedFd]) -> nix::Result<()> {
    let text = &text.as_bytes()[..text.len().min(LONGEST)];
    sys::fd::send(socket, text, fds).map(drop)
}

/// So many rules fit in one order, however long they are.
pub(crate) const RULES_PER_ORDER: usize = 30;
const LONGEST: usize = 8192;

/// `None` once the other side has gone.
pub(crate) fn receive(socket: BorrowedFd) -> Option<(String, Passed)> {
    let mut bytes = [0; LONGEST];
    loop {
        match sys::fd::receive(socket, &mut bytes) {
            Err(Errno::EINTR) => {}
            Ok((0, _)) | Err(_) => return None,
            Ok((length, fds)) => {
                return Some((String::from_utf8_lossy(&bytes[..length]).into(), fds));
            }
        }
    }
}
