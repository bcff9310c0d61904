//! One kernel process: its replies, and the ways to stop it. Whatever it sends is bounded, and
//! only ever taken as bytes.

use std::time::{Duration, Instant};

use isolate::{Target, sys};
use launch::error::{Cannot, Error, Result};
use nix::sys::signal::Signal;

use super::{
    answer::{Excerpt, Images},
    commands::how_it_ended,
    process::{PATIENCE, Process, TICK},
    sandbox::Sandbox,
    wire::{self, Fields, FrameMark, Frames, Piece, inside},
};

/// One is not always enough: `os.system` ignores it, and only its child ends.
const INTERRUPTS: usize = 4;
const INTERRUPT_TIME: Duration = Duration::from_millis(500);
pub(super) const STAND_IN: &str = inside!("stand_in.py");

/// All that arrives for one request.
#[derive(Default)]
pub(super) struct Heard {
    pub(super) streams: [Excerpt; 2],
    pub(super) values: Excerpt,
    pub(super) images: Images,
    pub(super) fields: Fields,
    done: [bool; 2],
    missed_interrupt: bool,
}

impl Heard {
    pub(super) fn is_complete(&self) -> bool {
        self.done == [true; 2]
    }

    /// Keeps the form of a value that a model reads best.
    pub(super) fn show(&mut self, forms: &Fields) {
        let mut images = ["image/png", "image/jpeg"]
            .iter()
            .filter_map(|it| forms.get(*it));
        if !images.any(|image| self.images.add(image))
            && let Some(text) = forms.get("text/markdown").or(forms.get("text/plain"))
        {
            self.values.add(text);
            self.values.add(b"\n");
        }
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

pub(super) struct Kernel {
    process: Process,
    frames: [Frames; 2],
    pub(super) mark: FrameMark,
    /// Set once parked forks share its tree, which must then never be ended whole.
    pub(super) keeper: Option<u32>,
    was_signalled: bool,
}

impl Kernel {
    pub(super) fn launch(sandbox: &Sandbox) -> Result<Self> {
        let mut mark: FrameMark = sys::random()
            .cannot("start Python")?
            .map(|byte| byte & 0x7f);
        mark[0] = 0xff;
        let boot = wire::boot(&mark);
        // -u also takes the buffer from C's stdout, which keeps all output in order.
        let (code, size) = (inside!("kernel_boot.txt"), boot.len().to_string());
        let mut process = sandbox.start(sandbox.helper(&[&sandbox.python, "-uc", code, &size]))?;
        process.send(&boot);
        Self::greet(process, mark, "start Python").map(|(kernel, _)| kernel)
    }

    /// A new fork of a parked kernel, and what it says of its processes.
    pub(super) fn resume(
        sandbox: &Sandbox,
        address: &str,
        mark: FrameMark,
    ) -> Result<(Self, Fields)> {
        let mut exec = sandbox.script(STAND_IN, &["resume", address]);
        exec.cwd = Some("/".into());
        Self::greet(
            sandbox.start(exec)?,
            mark,
            "roll back, and nothing has changed",
        )
    }

    fn greet(process: Process, mark: FrameMark, action: &str) -> Result<(Self, Fields)> {
        let mut kernel = Self {
            process,
            frames: Default::default(),
            mark,
            keeper: None,
            was_signalled: false,
        };
        let heard = kernel.hear()?;
        if heard.is_complete() {
            return Ok((kernel, heard.fields));
        }
        let (why, said) = (kernel.loss().unwrap_or_default(), heard.streams[1].text());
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
    pub(super) fn ask(&mut self, request: &str, address: &str) -> Result<Heard> {
        self.process.send(&wire::marks_request(request, address));
        self.hear()
    }

    /// Waits for a reply that no cell delays, or for the kernel's end.
    fn hear(&mut self) -> Result<Heard> {
        let (mut heard, deadline) = (Heard::default(), Instant::now() + PATIENCE);
        while self.listen(&mut heard)? {
            if Instant::now() > deadline {
                return Err(Error::setup("Python did not answer in time"));
            }
        }
        Ok(heard)
    }

    /// Waits a tick at most. False once the reply is complete or the kernel has ended.
    pub(super) fn listen(&mut self, heard: &mut Heard) -> Result<bool> {
        self.deliver(heard);
        if !heard.is_complete() {
            self.process.pump(heard.done.map(|done| !done), TICK)?;
            self.deliver(heard);
        }
        Ok(!heard.is_complete() && self.process.ending.is_none())
    }

    /// Stops at the reply's end: what follows belongs to the next.
    fn deliver(&mut self, heard: &mut Heard) {
        for (stream, unread) in self.process.unread.iter_mut().enumerate() {
            while !heard.done[stream]
                && let Some(piece) = self.frames[stream].next(unread, &self.mark)
            {
                heard.take(stream, piece);
            }
        }
    }

    /// False if the cell runs on.
    pub(super) fn interrupt(&mut self, heard: &mut Heard) -> Result<bool> {
        self.was_signalled = true;
        for _ in 0..INTERRUPTS {
            self.process.signal(Signal::SIGINT, Target::ItsGroup);
            let deadline = Instant::now() + INTERRUPT_TIME;
            while Instant::now() < deadline {
                if !self.listen(heard)? {
                    self.process.signal(Signal::SIGURG, Target::Command);
                    return Ok(true);
                }
                // It came before the cell had begun.
                if std::mem::take(&mut heard.missed_interrupt) {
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
