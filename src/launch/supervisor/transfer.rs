//! Copies a standard stream between the host and a pipe, and counts the output. Each copy has a
//! thread, so a reader that stalls never holds up a timeout.

use std::{
    fs::File,
    io::{self, ErrorKind, Read, Write},
    os::fd::{AsFd, BorrowedFd},
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::Instant,
};

use isolate::sys::signal::AllBlocked;
use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::eventfd::{EfdFlags, EventFd},
};

use crate::{
    error::{Cannot, Result, cause},
    mutex::lock,
    waiting::{has_passed, readable, wait_for},
};

const CHUNK: usize = 64 * 1024;
/// Room for an error message and the lines that usually follow it.
const TAIL: usize = 2048;
/// The most that an unprivileged process can leave in a pipe, unless the host raised that.
pub(crate) const LARGEST_PIPE: usize = 1 << 20;

pub enum Transfer {
    /// A copy of the input that goes by rules of its own, as that of a terminal's keys does.
    Custom(Box<dyn FnOnce() -> io::Result<()> + Send>),
    Input {
        host: File,
        pipe: File,
    },
    Output {
        pipe: File,
        host: Arc<dyn Sink>,
    },
}

/// Where output goes on the host.
pub trait Sink: Send + Sync {
    fn write(&self, bytes: &[u8]) -> io::Result<()>;

    /// Undoes what the output has done to a terminal. More may follow.
    fn reset(&self) {}
}

/// What the copying threads have to tell the supervisor.
pub struct Transfers {
    news: EventFd,
    /// Set once the command has ended. A terminal, or a pipe that others hold, has no end.
    finished: EventFd,
    budget: AtomicU64,
    over_budget: AtomicBool,
    open_outputs: AtomicUsize,
    loss: OnceLock<String>,
    tail: Mutex<Vec<u8>>,
}

impl Transfers {
    pub fn start(transfers: Vec<Transfer>, max_output: Option<u64>) -> Result<Option<Arc<Self>>> {
        if transfers.is_empty() {
            return Ok(None);
        }
        let outputs = transfers
            .iter()
            .filter(|transfer| matches!(transfer, Transfer::Output { .. }));
        let event = || {
            EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)
                .cannot("relay the standard streams")
        };
        let shared = Arc::new(Self {
            news: event()?,
            finished: event()?,
            budget: max_output.unwrap_or(u64::MAX).into(),
            over_budget: false.into(),
            open_outputs: outputs.count().into(),
            loss: OnceLock::new(),
            tail: Mutex::default(),
        });
        // The threads inherit this, so they take none of the caller's signals, nor SIGPIPE.
        let _blocked = AllBlocked::new().cannot("relay the standard streams")?;
        for transfer in transfers {
            let shared = Arc::clone(&shared);
            let copy = thread::Builder::new().spawn(move || shared.copy(transfer));
            copy.cannot("start a thread for a standard stream")?;
        }
        Ok(Some(shared))
    }

    fn copy(&self, transfer: Transfer) {
        match transfer {
            Transfer::Custom(copy) => self.note_loss("input", copy()),
            Transfer::Input { host, pipe } => self.note_loss("input", copy_input(host, pipe)),
            Transfer::Output { mut pipe, host } => {
                let (mut buffer, mut is_open) = (vec![0; CHUNK], false);
                let copied = self.copy_output(&mut pipe, &*host, &mut buffer);
                self.note_loss("output", copied.map(|left_open| is_open = left_open));
                host.reset();
                let ends = is_open.then_some((pipe, host));
                self.open_outputs.fetch_sub(1, SeqCst);
                let _ = self.news.write(1);
                // What the command left running may go on writing, with nobody to report to.
                if let Some((mut pipe, host)) = ends {
                    while !self.is_over_budget()
                        && self
                            .pass_on(&mut pipe, &*host, &mut buffer)
                            .is_ok_and(|length| length > 0)
                    {}
                }
            }
        }
    }

    fn note_loss(&self, stream: &str, result: io::Result<()>) {
        // When a reader leaves, closing our end passes the broken pipe on.
        if let Err(error) = result
            && error.kind() != ErrorKind::BrokenPipe
        {
            let loss = format!("some of the command's {stream} was lost: {}", cause(error));
            let _ = self.loss.set(loss);
        }
    }

    /// Copies all that the command wrote, and returns whether the pipe still has a writer.
    fn copy_output(&self, pipe: &mut File, host: &dyn Sink, buffer: &mut [u8]) -> io::Result<bool> {
        let mut after_the_end = 0;
        loop {
            let mut sources =
                [pipe.as_fd(), self.finished.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            poll(&mut sources, PollTimeout::NONE)?;
            let [readable, finished] = sources.map(|source| source.any() != Some(false));
            // The end may have come after the pipe was looked at, so it gets a second look.
            let readable =
                readable || poll(&mut [PollFd::new(pipe.as_fd(), PollFlags::POLLIN)], 0u8)? > 0;
            if !readable || after_the_end > LARGEST_PIPE {
                return Ok(true);
            }
            match self.pass_on(pipe, host, buffer)? {
                0 => return Ok(false),
                length => after_the_end += if finished { length } else { 0 },
            }
        }
    }

    /// Reads once, and writes as much as the budget allows.
    fn pass_on(&self, pipe: &mut File, host: &dyn Sink, buffer: &mut [u8]) -> io::Result<usize> {
        let length = pipe.read(buffer)?;
        let spend = |left: u64| Some(left.saturating_sub(length as u64));
        let (Ok(left) | Err(left)) = self.budget.fetch_update(SeqCst, SeqCst, spend);
        let allowed = left.min(length as u64) as usize;
        if allowed < length && !self.over_budget.swap(true, SeqCst) {
            self.news.write(1)?;
        }
        let mut tail = lock(&self.tail);
        tail.extend(&buffer[allowed.saturating_sub(TAIL)..allowed]);
        let excess = tail.len().saturating_sub(TAIL);
        tail.drain(..excess);
        drop(tail);
        host.write(&buffer[..allowed]).map(|()| length)
    }

    pub(crate) fn last_output(&self) -> Vec<u8> {
        lock(&self.tail).clone()
    }

    /// Readable when one of the answers below has changed, until `acknowledge`.
    pub fn news(&self) -> BorrowedFd<'_> {
        self.news.as_fd()
    }

    /// Lets the output transfers end once they have passed on what is there.
    pub fn finish(&self) {
        let _ = self.finished.write(1);
    }

    /// Waits until the output that is there has been passed on, or one of `unless` is readable.
    pub fn drain(&self, deadline: Option<Instant>, unless: [Option<BorrowedFd>; 2]) -> Result<()> {
        self.finish();
        while !self.is_drained() && !has_passed(deadline) {
            let sources = [Some(self.news()), unless[0], unless[1]].map(|fd| fd.map(readable));
            if wait_for(sources, deadline)?[1..].contains(&true) {
                break;
            }
            self.acknowledge();
        }
        Ok(())
    }

    pub fn acknowledge(&self) {
        let _ = self.news.read();
    }

    pub fn is_over_budget(&self) -> bool {
        self.over_budget.load(SeqCst)
    }

    pub(crate) fn is_drained(&self) -> bool {
        self.open_outputs.load(SeqCst) == 0
    }

    pub fn loss(&self) -> Option<String> {
        let unread = || "some of the command's output was lost: nothing was reading it".into();
        self.loss
            .get()
            .cloned()
            .or_else(|| (!self.is_drained()).then(unread))
    }
}

fn copy_input(mut host: File, mut pipe: File) -> io::Result<()> {
    let mut buffer = vec![0; CHUNK];
    loop {
        // The pipe reports an error once the sandbox is gone. Nothing more is taken after that.
        let mut ends = [
            PollFd::new(host.as_fd(), PollFlags::POLLIN),
            PollFd::new(pipe.as_fd(), PollFlags::empty()),
        ];
        poll(&mut ends, PollTimeout::NONE)?;
        if ends[1].any() == Some(true) {
            return Ok(());
        }
        match host.read(&mut buffer) {
            Ok(0) => return Ok(()),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            length => pipe.write_all(&buffer[..length?])?,
        }
    }
}

impl Sink for File {
    /// Like `write_all`, for a descriptor that its owner may have made non-blocking.
    fn write(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            match nix::unistd::write(self, bytes) {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Err(Errno::EAGAIN) => {
                    let room = PollFd::new(self.as_fd(), PollFlags::POLLOUT);
                    poll(&mut [room], PollTimeout::NONE)?;
                }
                length => bytes = &bytes[length?..],
            }
        }
        Ok(())
    }
}
