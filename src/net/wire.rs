//! What the supervisor and the relay say to each other: one line of text in each packet.
//! Orders get one answer each, on one socket. News for the user goes the other way, on another.
//! With a policy, a log or a trace, a third socket carries a report on each connection, as JSON.

use std::{os::fd::BorrowedFd, time::Duration};

use isolate::sys::{self, fd::Passed};
use nix::errno::Errno;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

/// The relay's subcommand. The number is the version of this protocol.
pub(crate) const SUBCOMMAND: &str = "relay-3";

/// Carries the warnings socket, the user and network namespaces, and any log socket. It comes first.
pub(crate) const OPEN: &str = "open";
/// Takes host rules, separated by spaces.
pub(crate) const ALLOW: &str = "allow";
pub(crate) const REVOKE: &str = "revoke";
/// Connections that no rule allows are to be asked about too.
pub(crate) const HOLD: &str = "hold";
pub(crate) const PRIVATE: &str = "private";
pub(crate) const CONNECTIONS: &str = "connections";
pub(crate) const BYTES: &str = "bytes";
/// Is answered once every refusal so far has been sent as warnings.
pub(crate) const FLUSH: &str = "flush";
/// The sandbox's processes have gone. It has no answer but on the socket that it carries: `DELIVERED`
/// once all that they sent has gone out, or else what was lost. Closing that socket's half hurries it.
pub(crate) const DELIVER: &str = "deliver";
pub(crate) const DELIVERED: &str = "delivered";
/// The longest that it waits.
pub(crate) const DELIVERY_TIME: Duration = Duration::from_secs(30);
/// Is answered once every connection has been cut and reported. It comes last.
pub(crate) const FINISH: &str = "finish";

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

/// What the relay tells a supervisor that has given it a log socket.
#[derive(Serialize, Deserialize)]
pub(crate) enum Report {
    /// Carries the socket for its verdicts, which the relay closes if it no longer cares.
    Question(Question),
    Ended(Passage),
    /// So many refusals came too fast to be told.
    Dropped(u64),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Question {
    pub(crate) id: u64,
    pub(crate) host: String,
    pub(crate) port: u16,
    /// Whether a rule allows it.
    pub(crate) is_listed: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Verdict {
    Allowed,
    Refused(String),
    /// A person is being asked, and another verdict follows.
    Held,
}

/// A connection that is over, or a refused look-up.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Passage {
    /// That of its question, if it came so far.
    pub(crate) id: Option<u64>,
    pub(crate) host: String,
    pub(crate) port: Option<u16>,
    pub(crate) refused: Option<String>,
    pub(crate) sent_bytes: u64,
    pub(crate) received_bytes: u64,
    pub(crate) wall_ms: f64,
}

/// So short that it fits in a packet, however JSON spells it.
pub(crate) fn shorten(reason: &str) -> String {
    reason[..reason.floor_char_boundary(LONGEST / 8)].into()
}

/// Sends a report or a verdict, if there is room.
pub(crate) fn put(
    socket: BorrowedFd,
    message: &impl Serialize,
    fds: &[BorrowedFd],
) -> nix::Result<()> {
    let text = serde_json::to_string(message).map_err(|_| Errno::EINVAL)?;
    send(socket, &text, fds)
}

/// A report or a verdict, or `None` once the other side has gone.
pub(crate) fn take<T: DeserializeOwned>(socket: BorrowedFd) -> nix::Result<Option<(T, Passed)>> {
    let mut bytes = [0; LONGEST];
    match sys::fd::receive(socket, &mut bytes)? {
        (0, _) => Ok(None),
        (length, fds) => serde_json::from_slice(&bytes[..length])
            .map(|message| Some((message, fds)))
            .map_err(|_| Errno::EBADMSG),
    }
}
