//! The server's ends of a command's pipes or terminal, for a client that passes no descriptors.
//! None of them ever blocks.

use std::{
    collections::VecDeque,
    fs::File,
    io::{self, ErrorKind, Read, Write},
    os::fd::{AsFd, OwnedFd},
    thread,
    time::Duration,
};

use isolate::sys;
use launch::{Cannot, Error, Result, Source, readable, spawn_thread, wait_for};
use nix::{
    fcntl::{FcntlArg, OFlag, fcntl},
    poll::PollFlags,
};

use super::{Connection, Reply, message::Stream};
use crate::live::Size;

const CHUNK: usize = 64 << 10;
/// With more input than this waiting, the client is not read.
const WINDOW: usize = 1 << 20;
/// More than a terminal can hold.
const TERMINAL_BYTES: usize = 1 << 20;
/// Between two reads of output that nobody wants, so that a flood costs the host next to nothing.
const DISCARD_PAUSE: Duration = Duration::from_millis(10);
const END_OF_FILE: u8 = 4;

/// The default has no streams, as when the client has passed its own.
#[derive(Default)]
pub(crate) struct Streams {
    input: Option<File>,
    outputs: [Option<File>; 2],
    /// The command's side, which it may close and open again as `/dev/tty`.
    terminal: Option<File>,
    unfed: VecDeque<u8>,
    takes_input: bool,
    is_mid_line: bool,
    /// How many bytes of input have come, have reached the command, and have been told of.
    received: usize,
    fed: usize,
    told: usize,
    /// How much more output the sandbox's limit allows.
    budget: Option<u64>,
    pub(super) is_flooding: bool,
}

fn never_block(file: impl Into<OwnedFd>) -> io::Result<File> {
    let file = file.into();
    fcntl(&file, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    Ok(file.into())
}

impl Streams {
    /// Also returns the command's ends. A command that gets no input reads `/dev/null`.
    /// A `terminal` comes with its master.
    pub(crate) fn open(
        terminal: Option<(Size, OwnedFd)>,
        has_input: bool,
        budget: Option<u64>,
    ) -> Result<(Self, Vec<File>)> {
        let mut streams = Self {
            takes_input: true,
            budget,
            ..Self::default()
        };
        let (size, master) = terminal.unzip();
        let theirs = match master {
            Some(master) => streams.on_terminal(master),
            None => streams.on_pipes(has_input),
        };
        let theirs = theirs.cannot("connect the standard streams")?;
        size.map(|size| streams.resize(size)).transpose()?;
        Ok((streams, theirs))
    }

    /// One socket serves as all three.
    #[cfg(feature = "services")]
    pub(crate) fn on_socket() -> io::Result<(Self, Vec<File>)> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        let (ours, theirs) = (never_block(ours)?, File::from(OwnedFd::from(theirs)));
        let streams = Self {
            takes_input: true,
            input: Some(ours.try_clone()?),
            outputs: [Some(ours), None],
            ..Self::default()
        };
        Ok((
            streams,
            vec![theirs.try_clone()?, theirs.try_clone()?, theirs],
        ))
    }

    fn on_terminal(&mut self, master: OwnedFd) -> io::Result<Vec<File>> {
        let peer = File::from(sys::terminal::open_peer(master.as_fd())?);
        let master = never_block(master)?;
        (self.input, self.outputs[0]) = (Some(master.try_clone()?), Some(master));
        self.terminal = Some(peer.try_clone()?);
        Ok(vec![peer.try_clone()?, peer.try_clone()?, peer])
    }

    fn on_pipes(&mut self, has_input: bool) -> io::Result<Vec<File>> {
        let mut theirs = Vec::<OwnedFd>::new();
        if has_input {
            let (reader, writer) = io::pipe()?;
            self.input = Some(never_block(writer)?);
            theirs.push(reader.into());
        } else {
            theirs.push(File::open("/dev/null")?.into());
        }
        for output in &mut self.outputs {
            let (reader, writer) = io::pipe()?;
            *output = Some(never_block(reader)?);
            theirs.push(writer.into());
        }
        Ok(theirs.into_iter().map(File::from).collect())
    }

    pub(super) fn resize(&self, Size { rows, columns }: Size) -> Result<()> {
        let none = || Error::invalid("only a command that was given \"terminal\" can be resized");
        let terminal = self.terminal.as_ref().ok_or_else(none)?;
        sys::terminal::set_size(terminal.as_fd(), rows, columns).cannot("resize the terminal")
    }

    pub(super) fn add_input(&mut self, bytes: &[u8]) -> Result<()> {
        if !self.takes_input {
            return Err(Error::invalid(
                "the command's input is closed; \"more\": true keeps it open until close_input",
            ));
        }
        self.is_mid_line = (bytes.last()).map_or(self.is_mid_line, |it| !b"\r\n".contains(it));
        self.received += bytes.len();
        self.unfed.extend(bytes);
        Ok(())
    }

    pub(super) fn close_input(&mut self) {
        if std::mem::take(&mut self.takes_input) && self.terminal.is_some() {
            // In the middle of a line, the first only hands that over.
            let times = 1 + usize::from(self.is_mid_line);
            self.unfed.extend(&[END_OF_FILE; 2][..times]);
        }
    }

    pub(super) fn close_output(&mut self, stream: Stream) {
        self.outputs[usize::from(stream == Stream::Stderr)] = None;
    }

    /// Whether the client's next request can be read. A closed input can't grow.
    pub(super) fn has_room(&self) -> bool {
        self.unfed.len() <= WINDOW || !self.takes_input
    }

    /// Writes as much input as the command has room for.
    pub(super) fn feed(&mut self) {
        while let Some(input) = self.input.as_mut().filter(|_| !self.unfed.is_empty()) {
            match input.write(self.unfed.as_slices().0) {
                Ok(size @ 1..) => self.fed += self.unfed.drain(..size).len(),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                // It has closed its input, and takes no more.
                _ => self.input = None,
            }
        }
        self.input.take_if(|_| !self.takes_input);
    }

    /// Queues how much input has reached the command since the last time.
    pub(super) fn acknowledge(&mut self, client: &mut Connection) {
        let size = self.fed.min(self.received) - self.told;
        if size > 0 {
            self.told += size;
            client.queue(&Reply::Taken { size }, &[]);
        }
    }

    /// The two outputs, if they are `wanted`, and the input.
    pub(super) fn sources(&self, wanted: bool) -> [Option<Source<'_>>; 3] {
        let [out, err] = (self.outputs.each_ref()).map(|it| {
            it.as_ref()
                .filter(|_| wanted)
                .map(|it| readable(it.as_fd()))
        });
        let input = self.input.as_ref().filter(|_| !self.unfed.is_empty());
        [out, err, input.map(|it| (it.as_fd(), PollFlags::POLLOUT))]
    }

    /// Reads an output once, queues what the limit allows, and returns how much came.
    pub(super) fn pass_on(&mut self, index: usize, client: &mut Connection) -> usize {
        let mut buffer = [0; CHUNK];
        let size = match self.outputs[index].as_mut().map(|it| it.read(&mut buffer)) {
            Some(Ok(size @ 1..)) => size,
            Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => return 0,
            _ => {
                self.outputs[index] = None;
                return 0;
            }
        };
        let allowed = self.budget.map_or(size, |it| it.min(size as u64) as usize);
        self.budget = self.budget.map(|it| it - allowed as u64);
        self.is_flooding |= allowed < size;
        if allowed > 0 {
            let stream = [Stream::Stdout, Stream::Stderr][index];
            client.queue(&Reply::Output { stream }, &buffer[..allowed]);
        }
        size
    }

    /// Queues what the command has left unread. More could come for ever, from what it left running.
    pub(super) fn pass_on_the_rest(&mut self, client: &mut Connection) {
        for index in 0..2 {
            let output = self.outputs[index].as_ref();
            let capacity = output.and_then(|it| fcntl(it, FcntlArg::F_GETPIPE_SZ).ok());
            let mut left = capacity.map_or(TERMINAL_BYTES, |it| it as usize);
            while left > 0
                && let size @ 1.. = self.pass_on(index, client)
            {
                left = left.saturating_sub(size);
            }
        }
    }

    /// Goes on reading the pipes that something still holds, as `server &` does. With no reader,
    /// its next line of log would kill it. A terminal hangs up instead.
    pub(crate) fn discard_from_now_on(self) {
        let mut pipes = self.outputs;
        if self.terminal.is_some() || pipes.iter().all(Option::is_none) {
            return;
        }
        // The pipes end with the sandbox, at the latest.
        let _ = spawn_thread(move || {
            let mut buffer = vec![0; CHUNK];
            while pipes.iter().any(Option::is_some) {
                let sources =
                    (pipes.each_ref()).map(|it| it.as_ref().map(|it| readable(it.as_fd())));
                let _ = wait_for(sources, None);
                for pipe in &mut pipes {
                    pipe.take_if(|it| it.read(&mut buffer).is_ok_and(|size| size == 0));
                }
                thread::sleep(DISCARD_PAUSE);
            }
        });
    }
}
