//! How far a connection has come with what its client sent. hyper keeps that to itself, but the host
//! must see a client leave, and the user must hear of bytes that were lost.

use std::{
    net::{Shutdown, TcpStream},
    os::fd::AsFd,
    pin::Pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
};

use hyper::body::{Body, Bytes, Frame, Incoming, SizeHint};
use launch::lock;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::net::delivery;

#[derive(Default)]
pub(super) struct Progress {
    pub(super) is_connecting: AtomicBool,
    /// The client has more to send: a body, or a WebSocket's frames.
    pub(super) is_uploading: AtomicBool,
    /// The server's socket has no room.
    pub(super) is_blocked: AtomicBool,
    /// The server has hung up on a part of the last request.
    pub(super) is_cut_short: AtomicBool,
    /// The server has been told that the client has left.
    pub(super) is_shut: AtomicBool,
    server: Mutex<Option<Arc<TcpStream>>>,
}

impl Progress {
    pub(super) fn start_over(&self, server: &Arc<TcpStream>) {
        *lock(&self.server) = Some(Arc::clone(server));
        for flag in [&self.is_blocked, &self.is_cut_short, &self.is_shut] {
            flag.store(false, Relaxed);
        }
    }

    /// For when the event loop is idle. A server stops its work on a request that was given up.
    pub(super) fn pass_on_hang_up(&self, client: &TcpStream) {
        let busy = [&self.is_connecting, &self.is_uploading, &self.is_blocked];
        // nix has no name for it, and so no answer when it is among the events.
        let has_left = PollFlags::from_bits_retain(libc::POLLRDHUP);
        let shows = |it| poll(&mut [PollFd::new(client.as_fd(), it)], PollTimeout::ZERO) == Ok(1);
        if !busy.iter().any(|it| it.load(Relaxed))
            && shows(has_left)
            && let Some(server) = &*lock(&self.server)
        {
            self.is_shut.store(true, Relaxed);
            let is_reset = shows(PollFlags::empty());
            let _ = server.shutdown(match is_reset {
                true => Shutdown::Both,
                false => Shutdown::Write,
            });
        }
    }

    /// Waits while the server is taking the last bytes, and says whether it took them all.
    pub(super) fn await_sent(&self) -> bool {
        let server = lock(&self.server).clone();
        server.is_none_or(|it| delivery::await_sent(&it)) && !self.is_cut_short.load(Relaxed)
    }
}

/// A request's body on its way out.
pub(super) struct Upload {
    body: Incoming,
    has_ended: bool,
    progress: Arc<Progress>,
}

impl Upload {
    pub(super) fn new(body: Incoming, progress: &Arc<Progress>) -> Self {
        progress.is_uploading.store(true, Relaxed);
        Self {
            body,
            has_ended: false,
            progress: Arc::clone(progress),
        }
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        self.has_ended = !matches!(frame, Some(Ok(_)));
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        self.progress.is_uploading.store(false, Relaxed);
        if !self.has_ended && !self.body.is_end_stream() {
            self.progress.is_cut_short.store(true, Relaxed);
        }
    }
}
