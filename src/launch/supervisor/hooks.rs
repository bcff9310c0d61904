//! The points at which features plug into a [`Run`](super::Run). `()` is the lack of any.

use std::{os::fd::OwnedFd, time::Instant};

use crate::{
    error::Result,
    outcome::{Outcome, Status},
    waiting::Source,
};

/// What the supervisor's loop waits for on the features' behalf.
#[derive(Default)]
pub struct Waits<'a> {
    pub sources: [Option<Source<'a>>; 4],
    pub deadline: Option<Instant>,
    /// Whether the outcome must wait, although every process has gone.
    pub holds_outcome: bool,
}

pub trait Hooks {
    /// The sandbox is set up, and its own command, if it has one, has been executed. `layer_homes`
    /// is the hidden part of the scratch space. An error ends the sandbox.
    fn started(&mut self, _layer_homes: Option<OwnedFd>, _has_command: bool) -> Result<()> {
        Ok(())
    }

    fn waits(&self) -> Waits<'_> {
        Waits::default()
    }

    /// The loop has woken, and these of `Waits::sources` are ready. A verdict ends the sandbox.
    fn woken(&mut self, _ready: [bool; 4]) -> Option<Status> {
        None
    }

    /// A limit or the caller wants the end, so nothing more is worth a long wait.
    fn hurry(&mut self) {}

    /// init has ended. `is_reaped` says that it reaped all the others first, and `is_orderly` that
    /// no limit or kill cut their work short.
    fn ended(&mut self, _is_reaped: bool, _is_orderly: bool) -> Result<()> {
        Ok(())
    }

    /// Adds to the outcome. `strikes` are the limits that refused something and let the command go
    /// on, each with its value.
    fn report(&mut self, _outcome: &mut Outcome, _strikes: &[(&str, String)]) {}

    /// Finishes what would otherwise be done once init has exited, and says whether it could.
    fn release(&mut self) -> bool {
        true
    }
}

impl Hooks for () {}
