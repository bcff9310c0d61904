//! A command in the sandbox, and the pipes to it. Nothing here blocks on the command for longer
//! than a tick. Dropping one that still runs ends its whole tree.

use std::{
    collections::VecDeque,
    io::{self, PipeReader, PipeWriter, Read, Write},
    os::fd::AsFd,
    thread,
    time::{Duration, Instant},
};

use isolate::Target;
use launch::{Cannot, Error, Result, readable, wait_for};
use nix::{
    fcntl::{FcntlArg, OFlag, fcntl},
    poll::PollFlags,
    sys::signal::Signal,
};

use crate::{
    control::{Connection, Exec, Reply, Request},
    live::JobOutcome,
};

/// How soon a wait notices a cancellation or a deadline.
pub(super) const TICK: Duration = Duration::from_millis(25);
/// Only something stuck takes this long over a step that runs none of the model's code.
pub(super) const PATIENCE: Duration = Duration::from_secs(60);
const CHUNK: usize = 1 << 16;
/// As much as the largest pipe holds.
const LAST_CHUNKS: usize = 16;

pub(super) struct Process {
    control: Connection,
    input: Option<PipeWriter>,
    unsent: VecDeque<u8>,
    outputs: [Option<PipeReader>; 2],
    /// What it has written to each stream, for the owner to take after every `pump`.
    pub(super) unread: [Vec<u8>; 2],
    pub(super) ending: Option<JobOutcome>,
}

impl Process {
    /// A refusal, or a failure to start, is an error of a later `pump`.
    pub(super) fn start(control: Connection, exec: Exec) -> Result<Self> {
        let pipe = || io::pipe().cannot("make a pipe");
        let ((stdin, input), (output, stdout), (errors, stderr)) = (pipe()?, pipe()?, pipe()?);
        fcntl(&input, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).cannot("set up a pipe")?;
        let theirs = [stdin.as_fd(), stdout.as_fd(), stderr.as_fd()];
        control.ask(&Request::Exec(exec), &theirs)?;
        Ok(Self {
            control,
            input: Some(input),
            unsent: VecDeque::new(),
            outputs: [Some(output), Some(errors)],
            unread: Default::default(),
            ending: None,
        })
    }

    pub(super) fn send(&mut self, bytes: &[u8]) {
        self.unsent.extend(bytes);
    }

    pub(super) fn close_input_if_sent(&mut self) {
        self.input.take_if(|_| self.unsent.is_empty());
    }

    pub(super) fn signal(&self, signal: Signal, target: Target) {
        let signal = signal as i32;
        // If it has ended, the next `pump` says so.
        let _ = self.control.ask(&Request::Signal { signal, target }, &[]);
    }

    pub(super) fn kill(&self) {
        let _ = self.control.ask(&Request::Kill, &[]);
    }

    /// Waits a tick at most, and moves a bounded number of bytes, from the `wanted` streams only.
    pub(super) fn pump(&mut self, wanted: [bool; 2], wait: Duration) -> Result<()> {
        if self.ending.is_some() {
            return Ok(());
        }
        let input = self.input.as_ref().filter(|_| !self.unsent.is_empty());
        let [output, errors] = [0, 1].map(|at| {
            let pipe = self.outputs[at].as_ref().filter(|_| wanted[at]);
            pipe.map(|pipe| readable(pipe.as_fd()))
        });
        let input = input.map(|pipe| (pipe.as_fd(), PollFlags::POLLOUT));
        let sources = [output, errors, input, Some(readable(self.control.as_fd()))];
        let ready = wait_for(sources, Some(Instant::now() + wait))?;
        (0..2).filter(|&at| ready[at]).for_each(|at| self.read(at));
        if ready[2] {
            self.write();
        }
        if ready[3] { self.hear() } else { Ok(()) }
    }

    fn read(&mut self, stream: usize) {
        let mut chunk = [0; CHUNK];
        match self.outputs[stream].as_mut().map(|it| it.read(&mut chunk)) {
            Some(Ok(length @ 1..)) => self.unread[stream].extend(&chunk[..length]),
            _ => self.outputs[stream] = None,
        }
    }

    fn write(&mut self) {
        match (self.input.as_mut()).map(|pipe| pipe.write(self.unsent.as_slices().0)) {
            Some(Ok(length)) => drop(self.unsent.drain(..length)),
            Some(Err(error)) if error.kind() == io::ErrorKind::WouldBlock => {}
            _ => self.unsent.clear(),
        }
    }

    fn hear(&mut self) -> Result<()> {
        if !self.control.fill()? {
            return Err(ended());
        }
        while let Some(reply) = self.control.take_reply()? {
            if let Reply::Ended(outcome) = reply {
                self.ending = Some(outcome);
                return self.read_last_words();
            }
        }
        Ok(())
    }

    /// What it left running may write on, so there is no waiting for the end of file.
    fn read_last_words(&mut self) -> Result<()> {
        for _ in 0..LAST_CHUNKS {
            let pipes = self.outputs.each_ref().map(Option::as_ref);
            let sources = pipes.map(|pipe| pipe.map(|pipe| readable(pipe.as_fd())));
            let ready = wait_for(sources, Some(Instant::now()))?;
            (0..2).filter(|&at| ready[at]).for_each(|at| self.read(at));
        }
        Ok(())
    }

    /// Waits for the end that has been asked for, and reads no output until then.
    pub(super) fn await_end(&mut self) -> Result<()> {
        let deadline = Instant::now() + PATIENCE;
        while self.ending.is_none() {
            if Instant::now() > deadline {
                return Err(Error::setup("the sandbox's supervisor does not answer"));
            }
            self.pump([false; 2], TICK)?;
        }
        Ok(())
    }

    /// Discards further output, since a closed pipe would kill what runs in the background.
    pub(super) fn leave_running(self) {
        for mut pipe in self.outputs.into_iter().flatten() {
            let _ = thread::Builder::new().spawn(move || io::copy(&mut pipe, &mut io::sink()));
        }
    }
}

pub(super) fn ended() -> Error {
    Error::setup(
        "the sandbox has ended, by one of its limits, its idle timeout or \"hutch stop\"; \
         the user must restart this server",
    )
}
