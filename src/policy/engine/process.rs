//! The supervisor's hold on one engine process. A process that is late or has crashed is never asked
//! again, so an answer can't be taken for that of another question.

use std::{
    path::Path,
    process::Stdio,
    time::{Duration, Instant},
};

use launch::Result;
use serde::Serialize;

use super::wire::{self, Loaded, Policy, Problem, Rules, Vigil};
use crate::helper::{self, HelperProcess};

const LOAD_PATIENCE: Duration = Duration::from_secs(20);
const PATIENCE: Duration = Duration::from_secs(2);

/// Dropping it ends the process, and so does the end of the thread that started it.
pub(super) struct EngineProcess {
    helper: HelperProcess,
    vigil: Vigil,
    pub(super) may_deny_reads: bool,
}

impl EngineProcess {
    /// The process is only of use if none of the problems is an error.
    pub(super) fn start(program: &Path, policy: &Policy) -> Result<(Self, Vec<Problem>)> {
        let mut helper = wire::ENGINE.start(program, Stdio::null())?;
        let loaded: Loaded = helper.open(policy, &[], LOAD_PATIENCE)?;
        let process = Self {
            helper,
            vigil: Vigil::default(),
            may_deny_reads: loaded.may_deny_reads,
        };
        Ok((process, loaded.problems))
    }

    /// The outer error says what became of the process, which must then be dropped.
    pub(super) fn ask(&mut self, input: &impl Serialize) -> Result<Result<Rules, String>, String> {
        let (channel, deadline) = (&mut self.helper.channel, Some(Instant::now() + PATIENCE));
        let answer = channel.send(input, &[], deadline).and_then(|()| {
            self.vigil.keep(channel);
            channel.receive(deadline)
        });
        answer.map_err(|error| {
            let if_gone = format!("crashed, or needed more than {} MiB", wire::MEMORY_MIB);
            helper::fate(&error, PATIENCE, &if_gone)
        })
    }
}
