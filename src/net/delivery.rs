//! The end of a sandbox's connections. Its programs take a byte for sent once the relay may have
//! it, so the relay sees those bytes out of the host before it ends, or says that it could not.

use std::{
    net::TcpStream,
    os::fd::{AsFd, AsRawFd},
    sync::{
        Arc,
        atomic::Ordering::{Acquire, Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use isolate::sys;
use launch::{readable, spec::Span, wait_for};
use nix::sys::socket::{MsgFlags, recv};

use super::{
    connection::reset_on_close,
    firewall::{Firewall, OpenConnection},
    greeting::TLS_HANDSHAKE,
    wire::DELIVERY_TIME,
};
use crate::helper::Channel;

const TLS_ALERT: u8 = 21;
const TLS_DATA: u8 = 23;
/// How long a peer may take no bytes at all, once their sender has gone.
pub(super) const STALL_TIME: Duration = Duration::from_secs(5);
/// A client that has refused our certificate says so as it exits, and the user is to be told.
const HEARING_TIME: Duration = Duration::from_millis(500);
/// No event says that a socket which has been shut has sent its last byte.
const SHORTEST_PAUSE: Duration = Duration::from_micros(200);
const LONGEST_PAUSE: Duration = Duration::from_millis(20);

/// The bytes that wait for the peer to make room. The kernel repeats those on the wire by itself.
fn unsent(server: &TcpStream) -> u64 {
    sys::net::unsent(server.as_fd()).map_or(0, |bytes| bytes.saturating_sub(1))
}

/// Whether the client has sent something that we have not read. A TLS hello that nobody is left
/// to follow up is no message, nor is the record with which TLS takes its leave.
pub(super) fn has_message(client: &TcpStream) -> bool {
    let (mut start, flags) = ([0; 32], MsgFlags::MSG_PEEK | MsgFlags::MSG_DONTWAIT);
    let count = recv(client.as_raw_fd(), &mut start, flags).unwrap_or(0);
    !matches!(
        (count, start),
        (0, _) | (_, [TLS_HANDSHAKE, 3, ..]) | (..32, [TLS_ALERT | TLS_DATA, 3, ..])
    )
}

/// Waits while a server is still taking the last bytes, and says whether it took them all.
pub(super) fn await_sent(server: &TcpStream) -> bool {
    let (mut left, mut moved_at) = (unsent(server), Instant::now());
    while left > 0 && server.peer_addr().is_ok() && moved_at.elapsed() < STALL_TIME {
        thread::sleep(LONGEST_PAUSE);
        if std::mem::replace(&mut left, unsent(server)) != left {
            moved_at = Instant::now();
        }
    }
    left == 0
}

/// How many bytes have gone out, if more are to follow.
fn progress(connection: &mut OpenConnection) -> Option<u64> {
    if connection.is_cut || connection.is_delivered {
        return None;
    }
    let (account, server) = (&connection.account, connection.server.as_deref());
    // This comes first, as its thread takes `is_passed_on` back before it reads.
    let is_unread = connection.client.as_deref().is_some_and(has_message);
    if server.is_none() && !account.is_intercepted {
        return is_unread.then_some(0);
    }
    let is_passed_on = !is_unread && account.is_passed_on.load(Acquire);
    let (sent, unsent) = (account.sent.load(Relaxed), server.map_or(0, unsent));
    let ends_cleanly = || server.is_none_or(|it| reset_on_close(it, false).is_ok());
    connection.is_delivered = is_passed_on && unsent == 0 && ends_cleanly();
    (!connection.is_delivered).then_some(sent.saturating_sub(unsent))
}

/// Waits until all has been delivered, and tells the supervisor.
pub(super) fn complete(firewall: &Firewall, supervisor: &Channel) {
    let began = Instant::now();
    let (mut moved_at, mut last, mut is_hurried) = (began, Vec::new(), false);
    let loss = loop {
        let mut state = firewall.state();
        let (mut now, mut pending) = (Vec::new(), None);
        for connection in state.connections.values_mut() {
            if let Some(bytes) = progress(connection) {
                now.push(bytes);
                pending = Some(Arc::clone(&connection.account));
            }
        }
        let Some(pending) = pending else {
            let is_unheard = |it: &OpenConnection| it.account.is_intercepted && it.server.is_none();
            if began.elapsed() < HEARING_TIME && state.connections.values().any(is_unheard) {
                drop(state);
                thread::sleep(SHORTEST_PAUSE);
                continue;
            }
            let why = "the server did not take it";
            break state.lost.take().map(|it| (it, why.into()));
        };
        drop(state);
        if now != last {
            (moved_at, last) = (Instant::now(), now);
        }
        let why = if is_hurried {
            "the wait for it was cut short".into()
        } else if moved_at.elapsed() >= STALL_TIME {
            format!("the server took nothing for {}", Span(STALL_TIME))
        } else if began.elapsed() >= DELIVERY_TIME {
            format!("the server had not taken it after {}", Span(DELIVERY_TIME))
        } else {
            let pause = began.elapsed().clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
            let until = Some(Instant::now() + pause);
            is_hurried = wait_for([Some(readable(supervisor.as_fd()))], until) != Ok([false]);
            continue;
        };
        break Some((pending, why));
    };
    let loss = loss.map(|(account, why)| {
        let target = &account.target;
        format!("some of what the sandbox sent to {target} was lost: {why}")
    });
    // It only fails when the supervisor has gone.
    let _ = supervisor.try_send(&loss);
}
