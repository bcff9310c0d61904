//! Holds back what a client sends to a name until it is known to ask for that host: a TLS hello, or
//! the head of each plain HTTP request. Any other protocol passes as it is.

use std::mem;

use super::{
    framing::Body,
    greeting::{Inspection, Inspector},
};

/// For a line between chunks, or the trailers.
const LONGEST_WAIT: usize = 64 << 10;

pub(super) struct HostCheck {
    inspector: Inspector,
    /// `None` where a request may start.
    body: Option<Body>,
    pending: Vec<u8>,
    /// So much of `pending` has gone out, before it was known to start a request.
    passed: usize,
    has_had_request: bool,
    is_finished: bool,
}

impl HostCheck {
    pub(super) fn new(name: &str) -> Self {
        Self {
            inspector: Inspector::new(name),
            body: None,
            pending: Vec::new(),
            passed: 0,
            has_had_request: false,
            is_finished: false,
        }
    }

    /// Takes the next bytes, and returns those to pass on. An error is the line for the user.
    pub(super) fn pass(&mut self, bytes: &[u8]) -> Result<Vec<u8>, String> {
        let mut pending = mem::take(&mut self.pending);
        pending.extend(bytes);
        let (mut rest, mut out) = (&pending[..], Vec::new());
        while !rest.is_empty()
            && let Some(used) = self.step(rest, &mut out)?
        {
            rest = &rest[used..];
        }
        self.pending = rest.into();
        Ok(out)
    }

    /// How many bytes it is done with, unless it needs more.
    fn step(&mut self, bytes: &[u8], out: &mut Vec<u8>) -> Result<Option<usize>, String> {
        if let Some(body) = self.body {
            return match body.step(bytes, out) {
                Ok(Some((used, rest))) => {
                    self.body = rest;
                    Ok(Some(used))
                }
                Ok(None) if bytes.len() <= LONGEST_WAIT => Ok(None),
                _ => Err(self.inspector.unreadable("malformed HTTP chunk")),
            };
        }
        let used = match self.inspector.inspect(bytes) {
            Inspection::Refuse(why) => return Err(why),
            // Some clients end a body with a line that its length leaves out.
            Inspection::NeedMore if self.has_had_request && bytes.trim_ascii().is_empty() => {
                bytes.len()
            }
            Inspection::NeedMore => return Ok(None),
            Inspection::Undecided => {
                out.extend(&bytes[mem::replace(&mut self.passed, bytes.len())..]);
                return Ok(None);
            }
            Inspection::Pass => {
                self.is_finished = true;
                bytes.len()
            }
            Inspection::Request(length, body) => {
                (self.body, self.has_had_request) = (body, true);
                length
            }
        };
        out.extend(&bytes[mem::take(&mut self.passed)..used]);
        Ok(Some(used))
    }

    /// Whether all further bytes pass as they are.
    pub(super) fn is_finished(&self) -> bool {
        self.is_finished
    }

    pub(super) fn holds_bytes(&self) -> bool {
        self.pending.len() > self.passed
    }
}
