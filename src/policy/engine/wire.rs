//! What the supervisor and the engine process say to each other.
//! A [`Policy`] is answered by [`Loaded`]. After that, each input is answered by
//! [`Rules`] or the text of an error. A process serves one policy for all of its life.

use std::{
    os::fd::AsFd,
    time::{Duration, Instant},
};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::{Deserialize, Serialize};

use crate::helper::{self, Channel, HelperRole};

pub(crate) const SUBCOMMAND: &str = helper::subcommand!("judge");
pub(crate) const ENGINE: HelperRole = HelperRole {
    name: "policy engine",
    arguments: &[SUBCOMMAND],
    longest_message: (MEMORY_MIB as usize) << 20,
    lingers: false,
};
pub(crate) const MEMORY_MIB: u64 = 256;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum Policy {
    Rego(String),
    /// `url` names the package's document, and holds no secret.
    Server {
        url: String,
        token: Option<String>,
    },
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Loaded {
    pub(crate) problems: Vec<Problem>,
    /// False if the policy's text shows that `deny` holds for no `read_file`.
    pub(crate) may_deny_reads: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Problem {
    pub(crate) line: Option<u32>,
    pub(crate) column: Option<u32>,
    pub(crate) severity: Severity,
    pub(crate) message: String,
}

/// A policy with an error is not loaded.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Severity {
    Error,
    Warning,
}

impl Problem {
    pub(crate) fn is_error(&self) -> bool {
        self.severity == Severity::Error
    }

    /// As a compiler would put it: `FILE:LINE:COLUMN: message`.
    pub(crate) fn in_file(&self, file: &str) -> String {
        let numbers = self.line.iter().chain(&self.column);
        let place: String = numbers.map(|number| format!(":{number}")).collect();
        let label = if self.is_error() { "" } else { "warning: " };
        format!("{file}{place}: {label}{}", self.message)
    }
}

/// Which of a policy's rules hold for one input.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Rules {
    pub(crate) allow: bool,
    pub(crate) ask: bool,
    pub(crate) deny: bool,
    /// The strings in `deny` if it holds, or else those in `ask`. They may quote the input.
    pub(crate) reasons: Vec<String>,
    /// The SHA-256 of the policy's text. A server's policy has none.
    #[serde(skip)]
    pub(crate) revision: Option<String>,
}

/// Spins for a line before its reader goes to sleep: waking an idle core takes longer than most
/// decisions, and questions come in bursts. Yielding would cost a whole time slice on a busy host.
#[derive(Default)]
pub(crate) struct Vigil {
    /// After a wait in vain, the other side may need this very core, so some waits are left out.
    to_skip: u8,
}

impl Vigil {
    pub(crate) fn keep(&mut self, channel: &Channel) {
        if self.to_skip > 0 {
            self.to_skip -= 1;
            return;
        }
        let until = Instant::now() + Duration::from_micros(200);
        let mut source = [PollFd::new(channel.as_fd(), PollFlags::POLLIN)];
        while poll(&mut source, PollTimeout::ZERO) == Ok(0) {
            if Instant::now() > until {
                self.to_skip = 16;
                return;
            }
        }
    }
}
