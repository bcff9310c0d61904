//! What the network relay has to tell the user. A thread of its own listens and echoes, so that a
//! full standard error never holds up the supervisor.

use std::{
    io::{self, ErrorKind},
    os::fd::{AsFd, OwnedFd},
    sync::{Condvar, Mutex, MutexGuard, PoisonError},
    time::Instant,
};

use launch::{GRACE, lock, readable, wait_for};

use super::wire;
use crate::{helper::Channel, policy::notes::Notes};

/// More than the socket's queue holds.
const MOST_AT_ONCE: usize = 1024;
const TOO_MANY: &str = "further network refusals are not shown";
const DIED: &str = "the network relay has ended, so the network is off";

#[derive(Default)]
struct Inbox {
    notes: Notes,
    is_echoing: bool,
    is_over: bool,
    is_stopped: bool,
}

impl Inbox {
    fn add(&mut self, line: &str) {
        self.notes.too_many = Some(TOO_MANY);
        // The end of the whole network is worth a line more.
        let is_vital = line == DIED || line.contains(" limit ");
        self.notes.add(line, is_vital);
    }
}

pub(crate) struct RelayWarnings {
    /// The channel's socket, to wait on without the lock.
    pub(super) socket: OwnedFd,
    channel: Mutex<Channel>,
    heard: Mutex<Inbox>,
    echo_ended: Condvar,
}

impl RelayWarnings {
    /// Also returns the relay's end. It must be the only holder, so that its death shows.
    pub(crate) fn new() -> io::Result<(Self, Channel)> {
        let (channel, relays_end) = Channel::pair(wire::SHORT)?;
        let warnings = Self {
            socket: channel.as_fd().try_clone_to_owned()?,
            channel: channel.into(),
            heard: Mutex::default(),
            echo_ended: Condvar::new(),
        };
        Ok((warnings, Channel::new(relays_end, wire::SHORT)))
    }

    /// Listens until the relay has gone.
    pub(crate) fn follow(&self, echo: Option<fn(&str)>) {
        while wait_for([Some(readable(self.socket.as_fd()))], None).is_ok() {
            let mut heard = self.collect();
            while let Some(echo) = echo.filter(|_| !heard.is_stopped)
                && let Some(line) = heard.notes.next_to_echo()
            {
                heard.is_echoing = true;
                drop(heard);
                echo(&line);
                heard = lock(&self.heard);
                heard.is_echoing = false;
                self.echo_ended.notify_all();
            }
            if heard.is_over || heard.is_stopped {
                return;
            }
        }
    }

    pub(crate) fn take_fresh(&self) -> Vec<String> {
        self.collect().notes.take_fresh()
    }

    /// From here on, the relay's end is worth no warning.
    pub(crate) fn stop(&self) {
        self.collect().is_stopped = true;
    }

    /// Every line, and how many of them were echoed.
    pub(crate) fn finish(&self) -> (Vec<String>, usize) {
        let (heard, is_echoing) = (lock(&self.heard), |it: &mut Inbox| it.is_echoing);
        let waited = self.echo_ended.wait_timeout_while(heard, GRACE, is_echoing);
        let (mut heard, _) = waited.unwrap_or_else(PoisonError::into_inner);
        let (echoed, others) = heard.notes.finish();
        ([&echoed[..], &others].concat(), echoed.len())
    }

    fn collect(&self) -> MutexGuard<'_, Inbox> {
        let mut heard = lock(&self.heard);
        for _ in 0..MOST_AT_ONCE {
            if heard.is_over || heard.is_stopped {
                break;
            }
            match lock(&self.channel).receive::<String>(Some(Instant::now())) {
                Ok(line) => heard.add(&line),
                Err(error) if error.kind() == ErrorKind::TimedOut => break,
                Err(_) => {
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
        let mut heard = Inbox::default();
        for number in 0..1000 {
            heard.add(&format!("refused {}", number / 2));
        }
        heard.add(DIED);
        let (_, all) = heard.notes.finish();
        assert_eq!(all[..2], ["refused 0", "refused 1"]);
        assert_eq!(all[20..], [TOO_MANY, DIED]);
    }
}
