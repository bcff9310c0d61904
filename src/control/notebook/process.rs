//! One of the notebook's processes inside, and the pipes to it. It is an `internal` command on a
//! connection of its own, so it starts, is recorded and ends as any client's does.

use std::{
    collections::{BTreeMap, VecDeque},
    io::{self, PipeReader, PipeWriter, Read, Write},
    os::fd::AsFd,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use isolate::Target;
use launch::{Cannot, Error, Result, Source, has_passed, readable, supervisor::ENDED, wait_for};
use nix::{
    fcntl::{FcntlArg, OFlag, fcntl},
    poll::PollFlags,
};

use super::modules::BOOT;
use crate::{
    control::{Connection, Exec, Reply, Request, Server, connect},
    live::JobOutcome,
};

/// Only something stuck takes this long over a step that runs no cell.
pub(super) const PATIENCE: Duration = Duration::from_secs(120);
/// A small cell takes less time than falling asleep and being woken from another core.
const STAY_AWAKE: Duration = Duration::from_micros(300);
const CHUNK: usize = 1 << 16;
/// As much as the largest pipe holds.
const LAST_CHUNKS: usize = 16;

/// Takes what has been read from the output (0) or the errors (1).
pub(super) type Reader<'a> = &'a mut dyn FnMut(usize, &[u8]);

/// Dropping one that still runs ends its whole tree.
pub(super) struct Process {
    control: Connection,
    input: PipeWriter,
    unsent: VecDeque<u8>,
    is_deaf: bool,
    has_started: bool,
    outputs: [Option<PipeReader>; 2],
    chunk: Vec<u8>,
    sent_at: Instant,
    /// Not for a pool's job, whose neighbours can use the core.
    pub(super) stays_awake: bool,
    pub(super) ending: Option<JobOutcome>,
}

impl Process {
    /// A failure to start is an error of a later `pump`.
    pub(super) fn start(
        server: &Server,
        argv: &[&str],
        env: BTreeMap<String, String>,
        cwd: Option<&Path>,
    ) -> Result<Self> {
        let pipe = || io::pipe().cannot("make a pipe for Python");
        let ((stdin, input), (output, stdout), (errors, stderr)) = (pipe()?, pipe()?, pipe()?);
        fcntl(&input, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).cannot("set up a pipe")?;
        let exec = Exec {
            argv: argv.iter().map(|&word| word.into()).collect(),
            env: Some(env),
            cwd: cwd.map(Into::into),
            internal: true,
            interpreter: argv.contains(&BOOT),
            ..Exec::default()
        };
        let control = connect(&server.live().init().plan.id);
        let control = control.map_err(|error| server.check_alive().err().unwrap_or(error))?;
        let theirs = [stdin.as_fd(), stdout.as_fd(), stderr.as_fd()];
        control.ask(&Request::Exec(exec), &theirs)?;
        Ok(Self {
            control,
            input,
            unsent: VecDeque::new(),
            is_deaf: false,
            has_started: false,
            outputs: [Some(output), Some(errors)],
            chunk: vec![0; CHUNK],
            sent_at: Instant::now(),
            stays_awake: true,
            ending: None,
        })
    }

    /// Waits until it has been started, before anything is sent to it.
    pub(super) fn await_start(&mut self) -> Result<()> {
        while !self.has_started && self.ending.is_none() {
            self.hear(&mut |_, _| {})?;
        }
        Ok(())
    }

    /// Runs it to its end, and returns the start of its output and of its errors.
    pub(super) fn complete(mut self) -> Result<(bool, [String; 2])> {
        let (mut said, deadline) = ([vec![], vec![]], Instant::now() + PATIENCE);
        let mut keep = |stream: usize, bytes: &[u8]| {
            if said[stream].len() < libc::PATH_MAX as usize {
                said[stream].extend(bytes);
            }
        };
        while self.ending.is_none() && !has_passed(Some(deadline)) {
            self.pump([true; 2], None, deadline, &mut keep)?;
        }
        let is_success = self.ending.is_some_and(|it| it.exit_code == Some(0));
        let said = said.map(|bytes| String::from_utf8_lossy(&bytes).into());
        Ok((is_success, said))
    }

    /// Writes what fits now. `pump` writes the rest.
    pub(super) fn send(&mut self, bytes: &[u8]) {
        self.unsent.extend(bytes);
        self.write();
    }

    /// How much of what was sent it has not read.
    pub(super) fn unread_input(&self) -> usize {
        self.unsent.len() + rustix::io::ioctl_fionread(&self.input).unwrap_or(0) as usize
    }

    pub(super) fn signal(&self, signal: i32, target: Target) {
        // If it has ended, the next `pump` says so.
        let _ = self.control.ask(&Request::Signal { signal, target }, &[]);
    }

    pub(super) fn kill(&self) {
        let _ = self.control.ask(&Request::Kill, &[]);
    }

    /// Waits once, and moves a bounded number of bytes, from the `wanted` streams only.
    /// Says whether the `other` source is ready.
    pub(super) fn pump(
        &mut self,
        wanted: [bool; 2],
        other: Option<Source>,
        until: Instant,
        reader: Reader,
    ) -> Result<bool> {
        if self.ending.is_some() {
            return Ok(false);
        }
        let [output, errors] = self.sources(wanted);
        let has_input = !self.unsent.is_empty() && !self.is_deaf;
        let input = has_input.then(|| (self.input.as_fd(), PollFlags::POLLOUT));
        let control = Some(readable(self.control.as_fd()));
        let sources = [output, errors, input, control, other];
        let ready = loop {
            let now = Instant::now();
            let is_awake = self.stays_awake && now < until.min(self.sent_at + STAY_AWAKE);
            match wait_for(sources, Some(if is_awake { now } else { until }))? {
                ready if is_awake && !ready.contains(&true) => thread::yield_now(),
                ready => break ready,
            }
        };
        self.read([ready[0], ready[1]], reader);
        if ready[2] {
            self.write();
        }
        if ready[3] {
            self.hear(reader)?;
        }
        Ok(ready[4])
    }

    fn sources(&self, wanted: [bool; 2]) -> [Option<Source<'_>>; 2] {
        [0, 1].map(|at| {
            Some(readable(
                self.outputs[at].as_ref().filter(|_| wanted[at])?.as_fd(),
            ))
        })
    }

    fn read(&mut self, ready: [bool; 2], reader: Reader) {
        for stream in (0..2).filter(|&at| ready[at]) {
            match (self.outputs[stream].as_mut()).map(|pipe| pipe.read(&mut self.chunk)) {
                Some(Ok(length @ 1..)) => reader(stream, &self.chunk[..length]),
                _ => self.outputs[stream] = None,
            }
        }
    }

    fn write(&mut self) {
        self.sent_at = Instant::now();
        match self.input.write(self.unsent.as_slices().0) {
            Ok(length) => drop(self.unsent.drain(..length)),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            // Nobody reads any more, and a pipe in that state is always ready to fail.
            Err(_) => self.is_deaf = true,
        }
        if self.unsent.is_empty() {
            self.unsent = VecDeque::new();
        }
    }

    fn hear(&mut self, reader: Reader) -> Result<()> {
        if !self.control.fill()? {
            return Err(Error::setup(ENDED));
        }
        while let Some(reply) = self.control.take_reply()? {
            self.has_started |= matches!(reply, Reply::Started);
            if let Reply::Ended(outcome) = reply {
                self.ending = Some(outcome);
                // What it left running may write on, so there is no waiting for the end of file.
                for _ in 0..LAST_CHUNKS {
                    let ready = wait_for(self.sources([true; 2]), Some(Instant::now()))?;
                    if ready == [false; 2] {
                        break;
                    }
                    self.read(ready, reader);
                }
            }
        }
        Ok(())
    }
}
