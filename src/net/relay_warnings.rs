//! What the network relay has to tell the user. A thread of its own listens and echoes, so that a
//! full standard error never holds up the supervisor. Each line counts once, and few are kept.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    thread,
    time::Instant,
};

use isolate::sys::signal::AllBlocked;
use launch::{
    error::Result,
    mutex::lock,
    supervisor::init::channel_pair,
    waiting::{GRACE, readable, wait_for},
};

use super::wire;

const MOST_LINES: usize = 20;
const LONGEST_LINE: usize = 800;
/// More than the socket's queue holds.
const MOST_AT_ONCE: usize = 1024;
const TOO_MANY: &str = "further network refusals are not shown";
const DIED: &str = "the network relay has ended, so the network is off";

#[derive(Default)]
struct Heard {
    all: Vec<String>,
    fresh: Vec<String>,
    echoed: usize,
    is_echoing: bool,
    is_over: bool,
    is_stopped: bool,
}

impl Heard {
    fn add(&mut self, line: &str) {
        for lines in [&mut self.all, &mut self.fresh] {
            let has = |line: &str| lines.iter().any(|known| known == line);
            // The end of the whole network is worth a line more.
            let is_vital = line == DIED || line.contains(" limit ");
            let has_room = lines.len() < MOST_LINES + if is_vital { 4 } else { 0 };
            let line = if has_room || has(line) {
                line
            } else {
                TOO_MANY
            };
            if !has(line) {
                lines.push(line.into());
            }
        }
    }
}

pub(crate) struct RelayWarnings {
    socket: OwnedFd,
    writer: Mutex<Option<OwnedFd>>,
    heard: Mutex<Heard>,
    echo_ended: Condvar,
}

impl RelayWarnings {
    pub(crate) fn new() -> Result<Self> {
        let (socket, writer) = channel_pair()?;
        Ok(Self {
            socket,
            writer: Some(writer).into(),
            heard: Mutex::default(),
            echo_ended: Condvar::new(),
        })
    }

    /// The relay's end. It must be the only holder, so that its death closes the socket.
    pub(crate) fn take_writer(&self) -> Option<OwnedFd> {
        lock(&self.writer).take()
    }

    /// Listens until the relay has gone.
    pub(crate) fn follow(self: &Arc<Self>, echo: Option<fn(&str)>) -> io::Result<()> {
        let warnings = Arc::clone(self);
        let _blocked = AllBlocked::new()?;
        let listen = move || {
            while wait_for([Some(readable(warnings.socket.as_fd()))], None).is_ok() {
                let mut heard = warnings.collect();
                while let Some(echo) = echo.filter(|_| !heard.is_stopped)
                    && let Some(line) = heard.all.get(heard.echoed).cloned()
                {
                    heard.echoed += 1;
                    heard.is_echoing = true;
                    drop(heard);
                    echo(&line);
                    heard = lock(&warnings.heard);
                    heard.is_echoing = false;
                    warnings.echo_ended.notify_all();
                }
                if heard.is_over || heard.is_stopped {
                    return;
                }
            }
        };
        thread::Builder::new().spawn(listen).map(drop)
    }

    pub(crate) fn take_fresh(&self) -> Vec<String> {
        std::mem::take(&mut self.collect().fresh)
    }

    /// From here on, the relay's end is no warnings.
    pub(crate) fn stop(&self) {
        self.collect().is_stopped = true;
    }

    /// Every line, and how many of them were echoed.
    pub(crate) fn finish(&self) -> (Vec<String>, usize) {
        let waited = self
            .echo_ended
            .wait_timeout_while(lock(&self.heard), GRACE, |heard| heard.is_echoing);
        let (heard, _) = waited.unwrap_or_else(PoisonError::into_inner);
        (heard.all.clone(), heard.echoed)
    }

    fn collect(&self) -> MutexGuard<'_, Heard> {
        let mut heard = lock(&self.heard);
        let socket = self.socket.as_fd();
        for _ in 0..MOST_AT_ONCE {
            let is_waiting = wait_for([Some(readable(socket))], Some(Instant::now())) == Ok([true]);
            if heard.is_over || heard.is_stopped || !is_waiting {
                break;
            }
            match wire::receive(socket) {
                Some((line, _)) => heard.add(&line[..line.floor_char_boundary(LONGEST_LINE)]),
                None => {
                    heard.is_over = true;
                    heard.add(DIED);
                }
            }
        }
        heard
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_refusals_is_bounded_and_does_not_hide_the_relays_end() {
        let mut heard = Heard::default();
        for number in 0..1000 {
            heard.add(&format!("refused {}", number / 2));
        }
        heard.add(DIED);
        assert_eq!(heard.all[..2], ["refused 0", "refused 1"]);
        assert_eq!(heard.all[MOST_LINES..], [TOO_MANY, DIED]);
    }
}
