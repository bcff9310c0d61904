//! The live sandbox as the tools use it: one connection for each request, which a cancelled call
//! closes. The server then undoes or ends what was under way.

use std::{
    os::fd::AsFd,
    time::{Duration, Instant},
};

use launch::{Error, Result, has_passed, wait_for};
use nix::poll::PollFlags;

use super::answer::ToolResult;
use crate::control::{self, Connection, Info, Reply, Request};

/// How soon a wait notices a cancellation.
const TICK: Duration = Duration::from_millis(25);

/// What ends a tool call early.
pub(super) struct ToolCall {
    pub(super) timeout: Duration,
    is_cancelled: Box<dyn Fn() -> bool + Send + Sync>,
}

impl ToolCall {
    pub(super) fn new(
        timeout: Duration,
        is_cancelled: impl Fn() -> bool + Send + Sync + 'static,
    ) -> Self {
        let is_cancelled = Box::new(is_cancelled);
        Self {
            timeout,
            is_cancelled,
        }
    }

    pub(super) fn seconds(&self) -> Option<f64> {
        Some(self.timeout.as_secs_f64())
    }

    fn check(&self) -> Result<()> {
        match (self.is_cancelled)() {
            true => Err(Error::setup("the call was cancelled")),
            false => Ok(()),
        }
    }
}

pub(super) struct LiveSandbox {
    /// As it was when the server started.
    pub(super) info: Info,
}

impl LiveSandbox {
    pub(super) fn send<'a>(
        &self,
        request: &Request,
        bytes: &[u8],
        call: &'a ToolCall,
    ) -> Result<Replies<'a>> {
        call.check()?;
        let mut connection = self.connect()?;
        connection.queue(&request.versioned(), bytes);
        Ok(Replies { connection, call })
    }

    /// For a request that is answered at once.
    pub(super) fn ask(&self, request: &Request) -> Result<Reply> {
        self.connect()?.call(request, None)
    }

    /// Adds what the sandbox has refused since the last call, which code often reports badly.
    pub(super) fn with_notes(&self, mut answer: ToolResult) -> ToolResult {
        if let Ok(Reply::Notes { notes }) = self.ask(&Request::Notes) {
            answer.note(notes);
        }
        answer
    }

    fn connect(&self) -> Result<Connection> {
        control::connect(&self.info.id).map_err(|_| ended())
    }
}

/// The replies to one request, each with its bytes.
pub(super) struct Replies<'a> {
    connection: Connection,
    call: &'a ToolCall,
}

impl Replies<'_> {
    pub(super) fn next(&mut self) -> Result<(Reply, Vec<u8>)> {
        self.next_before(None)?.ok_or_else(unexpected)
    }

    /// `None` if the deadline has passed first.
    pub(super) fn next_before(
        &mut self,
        deadline: Option<Instant>,
    ) -> Result<Option<(Reply, Vec<u8>)>> {
        loop {
            self.call.check()?;
            if let Some(reply) = self.connection.take_reply()? {
                return Ok(Some((reply, self.connection.take_bytes())));
            }
            // A server that has stopped reading says why in a reply.
            let is_sent = self.connection.flush().unwrap_or(true);
            let mut events = PollFlags::POLLIN;
            events.set(PollFlags::POLLOUT, !is_sent);
            let socket = self.connection.as_fd();
            let sources = [PollFlags::POLLIN, events].map(|events| Some((socket, events)));
            let [has_spoken, _] = wait_for(sources, Some(Instant::now() + TICK))?;
            if has_spoken && !self.connection.fill()? {
                return Err(ended());
            }
            if !has_spoken && has_passed(deadline) {
                return Ok(None);
            }
        }
    }
}

pub(super) fn ended() -> Error {
    Error::setup(
        "the sandbox has ended, by one of its limits, its idle timeout or \"hutch stop\"; \
         the user must restart this server",
    )
}

pub(super) fn unexpected() -> Error {
    Error::setup("the sandbox gave an unexpected reply")
}
