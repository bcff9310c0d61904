//! One kernel, the Python process that runs cells: what it says, and why it was lost.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use isolate::{Target, sys};
use launch::{Cannot, Result, Source, Status, has_passed};
use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};

use super::{
    Setup,
    modules::{BOOT, STAND_IN},
    process::Process,
    python::Python,
    wire::{self, Fields, FrameMark, Frames, Piece},
};
use crate::control::{Server, Stream};

const ENDING_TIME: Duration = Duration::from_secs(10);

/// Why the variables are gone.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Restart {
    Memory,
    Output,
    Crash,
    Exit,
    Descriptors,
    Uninterruptible,
}

#[derive(Clone)]
pub(super) struct Loss {
    pub(super) restart: Restart,
    pub(super) why: String,
}

/// What a kernel shows on the way to its reply.
pub(super) enum Shown {
    Output(Stream, Vec<u8>),
    Value(Vec<u8>),
}

/// All that arrives for one request.
#[derive(Default)]
pub(super) struct Response {
    pub(super) shown: Vec<Shown>,
    pub(super) fields: Fields,
    pub(super) missed_interrupt: bool,
    done: [bool; 2],
}

impl Response {
    pub(super) fn is_complete(&self) -> bool {
        self.done == [true; 2]
    }

    fn take(&mut self, stream: usize, piece: Piece) {
        match piece {
            Piece::Output(bytes) => {
                let stream = [Stream::Stdout, Stream::Stderr][stream];
                self.shown.push(Shown::Output(stream, bytes));
            }
            Piece::Message(wire::DONE, message) => {
                self.done[stream] = true;
                if stream == 1 {
                    self.fields = Fields::unpack(&message);
                }
            }
            Piece::Message(wire::MISSED_INTERRUPT, _) => self.missed_interrupt = true,
            Piece::Message(_, message) => self.shown.push(Shown::Value(message)),
        }
    }
}

/// Dropping it ends it, and all that it started unless it `shares_tree`.
pub(super) struct Kernel {
    pub(super) process: Process,
    frames: [Frames; 2],
    pub(super) mark: FrameMark,
    /// Its first reply, while that is still to come.
    pub(super) greeting: Option<Response>,
    /// The id inside of the process that adopts its orphans, as the kernel tells it.
    pub(super) exec_parent: Option<u32>,
    /// Whether parked forks are in its tree, which must then never be ended whole.
    pub(super) shares_tree: bool,
    /// Whether it may hold a cell's work, such as an open file.
    pub(super) is_used: bool,
    was_signalled: bool,
    was_killed: bool,
    last_request: usize,
}

impl Kernel {
    pub(super) fn launch(server: &Server, python: &Python, setup: &Setup) -> Result<Self> {
        let random: FrameMark = sys::random().cannot("start Python")?;
        let mut mark = random.map(|byte| byte & 0x7f);
        mark[0] = 0xff;
        let is_fork = server.live().awaits_fork();
        let boot = match is_fork {
            true => mark.into(),
            false => wire::boot(&mark, &setup.preload, &setup.bytecode),
        };
        // -u also takes the buffer from C's stdout, which keeps all output in order.
        let argv = [&python.path, "-uc", BOOT, &boot.len().to_string()];
        let mut process = Process::start(server, &argv, python.env.clone(), setup.cwd.as_deref())?;
        if is_fork {
            // It has only started once it is known to be confined.
            process.await_start()?;
            process.stays_awake = false;
        }
        process.send(&boot);
        Ok(Self::new(process, mark))
    }

    /// A new fork of the kernel that is parked at `address`.
    pub(super) fn resume(
        server: &Server,
        python: &Python,
        address: &str,
        mark: FrameMark,
    ) -> Result<Self> {
        let argv = [&python.path, "-ISc", STAND_IN, address];
        let process = Process::start(server, &argv, BTreeMap::new(), Some("/".as_ref()))?;
        let mut kernel = Self::new(process, mark);
        (kernel.shares_tree, kernel.is_used) = (true, true);
        Ok(kernel)
    }

    fn new(process: Process, mark: FrameMark) -> Self {
        Self {
            process,
            frames: Default::default(),
            mark,
            greeting: Some(Response::default()),
            exec_parent: None,
            shares_tree: false,
            is_used: false,
            was_signalled: false,
            was_killed: false,
            last_request: 0,
        }
    }

    pub(super) fn send(&mut self, request: &[u8]) {
        self.last_request = request.len();
        self.process.send(request);
    }

    pub(super) fn send_cell(&mut self, code: &[u8], env: &BTreeMap<String, String>) {
        let is_fenced = std::mem::take(&mut self.was_signalled);
        self.is_used = true;
        self.send(&wire::cell(code, env, is_fenced));
    }

    /// Whether it ended before it had read any of the last request, which another can then take.
    pub(super) fn missed_request(&self) -> bool {
        self.has_ended() && self.process.unread_input() >= self.last_request
    }

    pub(super) fn has_ended(&self) -> bool {
        self.process.ending.is_some()
    }

    pub(super) fn is_answering(&self, response: &Response) -> bool {
        !response.is_complete() && !self.has_ended()
    }

    /// Waits once, and says whether the `other` source is ready. Unless it `reads`, the kernel's
    /// output stays in its pipes.
    pub(super) fn listen(
        &mut self,
        response: &mut Response,
        reads: bool,
        other: Option<Source>,
        until: Instant,
    ) -> Result<bool> {
        let shown = response.shown.len();
        self.deliver(response);
        if response.is_complete() || response.shown.len() > shown {
            return Ok(false);
        }
        let wanted = response.done.map(|done| reads && !done);
        let reader = &mut |stream: usize, bytes: &[u8]| self.frames[stream].add(bytes);
        let is_ready = self.process.pump(wanted, other, until, reader)?;
        self.deliver(response);
        Ok(is_ready)
    }

    /// Stops at the reply's end: what follows belongs to the next.
    fn deliver(&mut self, response: &mut Response) {
        for (stream, frames) in self.frames.iter_mut().enumerate() {
            while !response.done[stream]
                && let Some(piece) = frames.next(&self.mark)
            {
                response.take(stream, piece);
            }
        }
    }

    /// Waits for its end, and reads no output until then.
    pub(super) fn await_end(&mut self, until: Instant) -> Result<()> {
        let reader = &mut |stream: usize, bytes: &[u8]| self.frames[stream].add(bytes);
        loop {
            self.process.pump([false; 2], None, until, reader)?;
            if self.process.ending.is_some() || has_passed(Some(until)) {
                return Ok(());
            }
        }
    }

    pub(super) fn interrupt(&mut self) {
        self.was_signalled = true;
        self.process.signal(libc::SIGINT, Target::ItsGroup);
    }

    /// Tells it that no further interrupt is on its way.
    pub(super) fn end_interrupts(&self) {
        self.process.signal(libc::SIGURG, Target::Command);
    }

    pub(super) fn end(&mut self) {
        if !self.has_ended() {
            self.was_killed = true;
            match self.shares_tree {
                true => self.process.signal(libc::SIGKILL, Target::ItsGroup),
                false => self.process.kill(),
            }
            // If the sandbox has gone, so has the kernel.
            let _ = self.await_end(Instant::now() + ENDING_TIME);
        }
    }

    /// Whether it went unasked, and with the exec parent that counts its CPU time.
    pub(super) fn has_vanished(&self) -> bool {
        let ending = self.process.ending.as_ref().filter(|_| !self.was_killed);
        ending.is_some_and(|it| it.status == Status::Signaled && it.cpu_ms.is_none())
    }

    /// The limit of the whole sandbox that has ended it, if one has.
    pub(super) fn struck_limit(&self) -> Option<Status> {
        let status = self.process.ending.as_ref()?.status;
        matches!(status, Status::Timeout | Status::CpuTime | Status::Disk).then_some(status)
    }

    /// Why it has ended, if it has.
    pub(super) fn loss(&self) -> Option<Loss> {
        let ending = self.process.ending.as_ref()?;
        let (restart, why) = match (ending.status, ending.signal, ending.exit_code) {
            (Status::Memory, ..) => (Restart::Memory, "the sandbox ran out of memory".into()),
            (Status::Output, ..) => (Restart::Output, "the output limit was reached".into()),
            (_, Some(number), _) => {
                let name = Signal::try_from(number).map_or(number.to_string(), |it| it.to_string());
                (Restart::Crash, format!("Python was ended by {name}"))
            }
            (.., Some(wire::LOST_DESCRIPTORS_EXIT)) => (
                Restart::Descriptors,
                "the code closed the interpreter's own descriptors".into(),
            ),
            (.., code) => {
                let code = code.unwrap_or_default();
                (Restart::Exit, format!("Python exited with status {code}"))
            }
        };
        Some(Loss { restart, why })
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        self.end();
    }
}
