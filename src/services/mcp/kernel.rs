//! One kernel process: its replies, and the ways to stop it. Whatever it sends is bounded, and
//! only ever taken as bytes.

use std::time::{Duration, Instant};

use isolate::{Target, sys};
use launch::{Cannot, Error, Result};
use nix::sys::signal::Signal;

use super::{
    answer::{Excerpt, Values},
    commands::how_it_ended,
    process::{PATIENCE, Process, TICK},
    sandbox::LiveSandbox,
    wire::{self, Fields, FrameMark, Frames, Piece, inside},
};

/// One is not always enough: `os.system` ignores it, and only its child ends.
const INTERRUPTS: usize = 4;
const INTERRUPT_TIME: Duration = Duration::from_millis(500);
pub(super) const STAND_IN: &str = inside!("stand_in.py");

/// All that arrives for one request.
#[derive(Default)]
pub(super) struct Response {
    pub(super) streams: [Excerpt; 2],
    pub(super) values: Values,
    pub(super) fields: Fields,
    done: [bool; 2],
    missed_interrupt: bool,
}

impl Response {
    pub(super) fn is_complete(&self) -> bool {
        self.done == [true; 2]
    }

    pub(super) fn show(&mut self, fields: &Fields) {
        let forms = fields.iter().map(|(name, form)| (&**name, &**form));
        (self.values).add(&Vec::from_iter(
            forms.filter(|(name, _)| name.contains('/')),
        ));
    }

    fn take(&mut self, stream: usize, piece: Piece) {
        match piece {
            Piece::Output(bytes) => self.streams[stream].add(&bytes),
            Piece::Message(wire::DONE, message) => {
                self.done[stream] = true;
                if stream == 1 {
                    self.fields = wire::unpack(&message);
                }
            }
            Piece::Message(wire::MISSED_INTERRUPT, _) => self.missed_interrupt = true,
            Piece::Message(_, message) => self.show(&wire::unpack(&message)),
        }
    }
}

/// A fork of a kernel, which waits at an address with the variables that it had.
#[derive(Clone)]
pub(super) struct Parked {
    pub(super) pid: u32,
    pub(super) address: String,
    pub(super) mark: FrameMark,
}

pub(super) struct Kernel {
    process: Process,
    frames: [Frames; 2],
    pub(super) mark: FrameMark,
    /// Set once parked forks share its tree, which must then never be ended whole.
    pub(super) keeper: Option<u32>,
    was_signalled: bool,
}

impl Kernel {
    pub(super) fn launch(sandbox: &LiveSandbox) -> Result<Self> {
        let random = sys::random().cannot("start Python")?;
        let mut mark: FrameMark = random.map(|byte| byte & 0x7f);
        mark[0] = 0xff;
        let boot = wire::boot(&mark);
        // -u also takes the buffer from C's stdout, which keeps all output in order.
        let (code, size) = (inside!("kernel_boot.txt"), boot.len().to_string());
        let exec = sandbox.helper(&[&sandbox.python, "-uc", code, &size]);
        let mut process = Process::start(sandbox.connect()?, exec)?;
        process.send(&boot);
        Self::greet(process, mark, "start Python").map(|(kernel, _)| kernel)
    }

    /// A new fork of a parked kernel, and what it says of its processes.
    pub(super) fn resume(sandbox: &LiveSandbox, parked: &Parked) -> Result<(Self, Fields)> {
        let mut exec = sandbox.script(STAND_IN, &["resume", &parked.address]);
        exec.cwd = Some("/".into());
        let process = Process::start(sandbox.connect()?, exec)?;
        Self::greet(process, parked.mark, "roll back, and nothing has changed")
    }

    fn greet(process: Process, mark: FrameMark, action: &str) -> Result<(Self, Fields)> {
        let mut kernel = Self {
            process,
            frames: Default::default(),
            mark,
            keeper: None,
            was_signalled: false,
        };
        let response = kernel.hear()?;
        if response.is_complete() {
            return Ok((kernel, response.fields));
        }
        let (why, said) = (
            kernel.loss().unwrap_or_default(),
            response.streams[1].text(),
        );
        Err(Error::setup(format!("cannot {action}: {why}\n{said}")))
    }

    pub(super) fn send_cell(&mut self, code: &str) {
        let is_fenced = std::mem::take(&mut self.was_signalled);
        self.process.send(&wire::cell(code, is_fenced));
    }

    pub(super) fn send_exit(&mut self) {
        self.process.send(&wire::exit());
    }

    /// Has it do its part of a snapshot or a rollback.
    pub(super) fn ask(&mut self, request: &str, address: &str) -> Result<Response> {
        self.process.send(&wire::marks_request(request, address));
        self.hear()
    }

    /// Waits for a reply that no cell delays, or for the kernel's end.
    fn hear(&mut self) -> Result<Response> {
        let (mut response, deadline) = (Response::default(), Instant::now() + PATIENCE);
        while self.listen(&mut response)? {
            if Instant::now() > deadline {
                return Err(Error::setup("Python did not answer in time"));
            }
        }
        Ok(response)
    }

    /// Waits a tick at most. False once the reply is complete or the kernel has ended.
    pub(super) fn listen(&mut self, response: &mut Response) -> Result<bool> {
        self.deliver(response);
        if !response.is_complete() {
            self.process.pump(response.done.map(|done| !done), TICK)?;
            self.deliver(response);
        }
        Ok(!response.is_complete() && self.process.ending.is_none())
    }

    /// Stops at the reply's end: what follows belongs to the next.
    fn deliver(&mut self, response: &mut Response) {
        for (stream, unread) in self.process.unread.iter_mut().enumerate() {
            while !response.done[stream]
                && let Some(piece) = self.frames[stream].next(unread, &self.mark)
            {
                response.take(stream, piece);
            }
        }
    }

    /// False if the cell runs on.
    pub(super) fn interrupt(&mut self, response: &mut Response) -> Result<bool> {
        self.was_signalled = true;
        for _ in 0..INTERRUPTS {
            self.process.signal(Signal::SIGINT, Target::ItsGroup);
            let deadline = Instant::now() + INTERRUPT_TIME;
            while Instant::now() < deadline {
                if !self.listen(response)? {
                    self.process.signal(Signal::SIGURG, Target::Command);
                    return Ok(true);
                }
                // It came before the cell had begun.
                if std::mem::take(&mut response.missed_interrupt) {
                    std::thread::sleep(Duration::from_millis(5));
                    self.process.signal(Signal::SIGINT, Target::ItsGroup);
                }
            }
        }
        Ok(false)
    }

    /// Why it has ended, if it has.
    pub(super) fn loss(&mut self) -> Option<String> {
        if let Err(error) = self.process.pump([false; 2], Duration::ZERO) {
            return Some(error.to_string());
        }
        let ending = self.process.ending.as_ref()?;
        Some(match ending.exit_code {
            Some(wire::LOST_DESCRIPTORS_EXIT) => "the code closed Python's own descriptors".into(),
            _ => format!("Python {}", how_it_ended(ending)),
        })
    }

    /// Ends it, and leaves the parked forks alive.
    pub(super) fn end(mut self) {
        match self.keeper {
            Some(_) => self.process.signal(Signal::SIGKILL, Target::ItsGroup),
            None => self.process.kill(),
        }
        // If the sandbox has gone, so has the kernel.
        let _ = self.process.await_end();
    }
}
