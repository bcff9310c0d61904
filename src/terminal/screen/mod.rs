//! Where the command's output goes. On a terminal it is filtered, and the modes that it set are
//! undone.

mod filter;
mod modes;
#[cfg(test)]
mod tests;

use std::{
    fs::File,
    io::{self, IsTerminal},
    os::fd::AsFd,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread,
    time::{Duration, Instant},
};

use launch::{GRACE, lock, supervisor::Sink};
use nix::poll::{PollFd, PollFlags, poll};

use self::{filter::Filter, modes::Modes};

/// The `hutch` command has one terminal, and its threads that print know nothing of its output.
static IS_FULL_SCREEN: AtomicBool = AtomicBool::new(false);

/// Whether the output has switched to the alternate screen, where a line would be drawn over.
pub(crate) fn is_full_screen() -> bool {
    IS_FULL_SCREEN.load(SeqCst)
}

pub(crate) struct Screen {
    host: File,
    /// `None` for a file or a pipe, which gets every byte. It is held during a write, so that a
    /// reset never lands inside a sequence.
    filter: Option<Mutex<Filter>>,
    is_closed: AtomicBool,
}

impl Screen {
    pub(crate) fn sink(host: File) -> Arc<dyn Sink> {
        Self::new(host)
    }

    pub(crate) fn new(host: File) -> Arc<Self> {
        Arc::new(Self {
            filter: host.is_terminal().then(Mutex::default),
            is_closed: false.into(),
            host,
        })
    }

    /// Undoes the modes for good.
    pub(crate) fn close(&self) {
        self.is_closed.store(true, SeqCst);
        self.reset();
    }

    /// Undoes the modes for as long as `pause` takes. It says whether the terminal is ours again.
    pub(crate) fn while_reset(&self, pause: impl FnOnce() -> bool) {
        let mut saved = None;
        self.send(|modes| saved.insert(std::mem::take(modes)).undo());
        if let (true, Some(saved)) = (pause(), saved) {
            // Output that was on its way may have changed them since.
            self.send(|modes| std::mem::replace(modes, saved).undo() + &modes.redo());
        }
    }

    /// Gives up on a terminal that takes no output, which must not hold up a timeout.
    fn send(&self, sequences: impl FnOnce(&mut Modes) -> String) {
        let Some(filter) = &self.filter else {
            return;
        };
        let deadline = Instant::now() + GRACE;
        let mut filter = loop {
            match filter.try_lock() {
                Ok(filter) => break filter,
                Err(_) if Instant::now() > deadline => return,
                Err(_) => thread::sleep(Duration::from_millis(1)),
            }
        };
        let text = sequences(&mut filter.modes);
        let room = &mut [PollFd::new(self.host.as_fd(), PollFlags::POLLOUT)];
        if !text.is_empty() && poll(room, GRACE.as_millis() as u16) == Ok(1) {
            let _ = self.host.write(text.as_bytes());
        }
    }
}

impl Sink for Screen {
    fn write(&self, bytes: &[u8]) -> io::Result<()> {
        let Some(filter) = &self.filter else {
            return self.host.write(bytes);
        };
        let mut filter = lock(filter);
        if self.is_closed.load(SeqCst) {
            return Ok(());
        }
        let text = filter.pass(bytes);
        let is_full_screen = filter.modes.is_full_screen();
        // It holds from before the switch is written until the switch back has been.
        IS_FULL_SCREEN.fetch_or(is_full_screen, SeqCst);
        let written = self.host.write(text.as_bytes());
        IS_FULL_SCREEN.store(is_full_screen, SeqCst);
        written
    }

    fn reset(&self) {
        self.send(|modes| std::mem::take(modes).undo());
    }
}
