//! One direction of a connection. It reads only when it has passed on all that it holds, so a slow
//! reader slows the writer and the relay's memory stays bounded.

use std::{
    io::{self, ErrorKind, Read, Write},
    net::{Shutdown, TcpStream},
    os::fd::OwnedFd,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use nix::{
    fcntl::{FcntlArg, OFlag, SpliceFFlags, fcntl, splice},
    unistd::pipe2,
};

use super::{
    firewall::Firewall,
    forward::Rewriter,
    host_check::HostCheck,
    quota::{Quota, QuotaShare},
};

const BUFFER: usize = 16 << 10;
const PIPE_SIZE: usize = 512 << 10;
/// Pipes count against a quota that all the user's programs share, so only busy flows get one.
static PIPES: Quota = Quota::new(8);

/// Why a connection can't go on.
pub(super) enum Stop {
    Broken,
    /// With the line for the user.
    Refused(String),
}

impl From<io::Error> for Stop {
    fn from(_: io::Error) -> Self {
        Self::Broken
    }
}

struct Pipe {
    ends: (OwnedFd, OwnedFd),
    _slot: QuotaShare,
}

impl Pipe {
    fn new() -> Option<Self> {
        let _slot = PIPES.take()?;
        let ends = pipe2(OFlag::O_CLOEXEC).ok()?;
        // The default size works too.
        let _ = fcntl(&ends.0, FcntlArg::F_SETPIPE_SZ(PIPE_SIZE as i32));
        Some(Self { ends, _slot })
    }
}

pub(super) struct Flow<'a> {
    from: &'a TcpStream,
    to: &'a TcpStream,
    /// While there is one of these, every byte goes through it.
    check: Option<HostCheck>,
    rewriter: Option<Rewriter>,
    held: Vec<u8>,
    pipe: Option<Pipe>,
    in_pipe: usize,
    has_ended: bool,
    /// Counts the bytes that were passed on.
    passed: &'a AtomicU64,
}

/// `None` if the call should be tried again later.
fn ready(result: Result<usize, impl Into<io::Error>>) -> io::Result<Option<usize>> {
    match result.map_err(Into::into) {
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
            Ok(None)
        }
        result => result.map(Some),
    }
}

impl<'a> Flow<'a> {
    pub(super) fn new(
        from: &'a TcpStream,
        to: &'a TcpStream,
        check: Option<HostCheck>,
        rewriter: Option<Rewriter>,
        passed: &'a AtomicU64,
    ) -> Self {
        Self {
            from,
            to,
            check,
            rewriter,
            held: Vec::new(),
            pipe: None,
            in_pipe: 0,
            has_ended: false,
            passed,
        }
    }

    pub(super) fn wants_to_write(&self) -> bool {
        self.in_pipe > 0 || !self.held.is_empty()
    }

    pub(super) fn wants_to_read(&self) -> bool {
        !self.has_ended && !self.wants_to_write()
    }

    pub(super) fn has_ended(&self) -> bool {
        self.has_ended
    }

    pub(super) fn holds_bytes(&self) -> bool {
        self.in_pipe > 0
            || !self.held.is_empty()
            || self.check.as_ref().is_some_and(HostCheck::holds_bytes)
            || self.rewriter.as_ref().is_some_and(Rewriter::holds_bytes)
    }

    pub(super) fn has_spare_pipe(&self) -> bool {
        self.pipe.is_some() && self.in_pipe == 0
    }

    pub(super) fn rest(&mut self) {
        if self.has_spare_pipe() {
            self.pipe = None;
        }
    }

    /// Moves what can be moved without waiting.
    pub(super) fn advance(&mut self, firewall: &Firewall) -> Result<(), Stop> {
        if self.wants_to_read() {
            match self.read()? {
                None => {}
                Some(0) => self.end()?,
                Some(count) => {
                    let counted = firewall.state().budget.carry(count);
                    counted.map_err(Stop::Refused)?;
                    self.rewrite().map_err(Stop::Refused)?;
                }
            }
        }
        if self.wants_to_write() {
            self.write()?;
        }
        Ok(())
    }

    fn read(&mut self) -> io::Result<Option<usize>> {
        if let Some(pipe) = &self.pipe {
            let flags = SpliceFFlags::SPLICE_F_NONBLOCK;
            let moved = splice(self.from, None, &pipe.ends.1, None, PIPE_SIZE, flags);
            let count = ready(moved)?;
            self.in_pipe = count.unwrap_or(0);
            if self.in_pipe > 0 {
                return Ok(count);
            }
            // At TCP's urgent byte, splice finds nothing or a false end. Only a read gets past it.
        }
        let mut buffer = [0; BUFFER];
        let count = ready(self.from.read(&mut buffer))?;
        self.held.extend(&buffer[..count.unwrap_or(0)]);
        let is_plain_copy = self.check.is_none() && self.rewriter.is_none();
        if count == Some(BUFFER) && is_plain_copy && self.pipe.is_none() {
            self.pipe = Pipe::new();
        }
        Ok(count)
    }

    fn write(&mut self) -> io::Result<()> {
        let count = match &self.pipe {
            Some(pipe) if self.held.is_empty() => {
                let flags = SpliceFFlags::SPLICE_F_NONBLOCK;
                let moved = splice(&pipe.ends.0, None, self.to, None, self.in_pipe, flags);
                let count = ready(moved)?.unwrap_or(0);
                self.in_pipe -= count;
                count
            }
            _ => {
                let count = ready(self.to.write(&self.held))?.unwrap_or(0);
                self.held = self.held.split_off(count);
                count
            }
        };
        self.passed.fetch_add(count as u64, Relaxed);
        Ok(())
    }

    fn rewrite(&mut self) -> Result<(), String> {
        if let Some(check) = &mut self.check {
            self.held = check.pass(&self.held)?;
            self.check.take_if(|it| it.is_finished());
        }
        if let Some(rewriter) = &mut self.rewriter {
            self.held = rewriter.rewrite(&self.held)?;
            self.rewriter.take_if(|it| it.is_finished());
        }
        Ok(())
    }

    /// The other direction carries on.
    fn end(&mut self) -> Result<(), Stop> {
        // A greeting that was never finished was never checked.
        if self.holds_bytes() {
            return Err(Stop::Broken);
        }
        self.has_ended = true;
        self.pipe = None;
        Ok(self.to.shutdown(Shutdown::Write)?)
    }
}
