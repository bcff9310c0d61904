//! The supervisor's line to a stand-in, which tells how the command in the guest fares.

use std::{ffi::OsStr, fs::File, path::Path, time::Instant};

use isolate::{Failure, Stage};
use launch::{
    Cannot, Error, Result, Status,
    supervisor::{Init, explain},
};
use nix::errno::Errno;

use super::wire::Notice;
use crate::helper::{Channel, PACKET};

pub(crate) struct Line(Channel);

/// The fields of an outcome that are the guest's to tell.
pub(crate) struct End<'a> {
    pub(crate) status: &'a mut Status,
    pub(crate) exit_code: &'a mut Option<i32>,
    pub(crate) signal: &'a mut Option<i32>,
    pub(crate) error: &'a mut Option<String>,
}

impl Line {
    /// Also returns the stand-in's end.
    pub(crate) fn new() -> Result<(Self, File)> {
        let (ours, theirs) = Channel::pair(PACKET).cannot("make a line to the guest")?;
        Ok((Self(ours), theirs.into()))
    }

    /// If the deadline passes or the stand-in goes, the caller's own loop finds out why.
    #[inline(never)]
    pub(crate) fn await_start(
        &mut self,
        init: &Init,
        program: (&OsStr, &Path),
        deadline: Option<Instant>,
    ) -> Result<()> {
        let (stage, errno) = match self.0.receive(deadline) {
            Ok(Notice::NoFolder(errno)) => (Stage::WorkingFolder, errno),
            Ok(Notice::NotExecuted(errno)) => (Stage::Execute, errno),
            Ok(Notice::Fault(why)) => return Err(Error::setup(why)),
            _ => return Ok(()),
        };
        let (index, errno) = (0, Errno::from_raw(errno));
        let failure = Failure {
            stage,
            index,
            errno,
        };
        Err(explain::failure(failure, init, Some(program)))
    }

    /// Puts the command's end in place of its stand-in's, unless a limit of the host has struck.
    #[inline(never)]
    pub(crate) fn amend(&mut self, end: End) {
        match self.0.receive(Some(Instant::now())) {
            Ok(Notice::Ended {
                wait_status,
                is_out_of_memory,
            }) if *end.status == Status::Exited => {
                (*end.exit_code, *end.signal) = launch::decode(wait_status);
                *end.status = match is_out_of_memory {
                    true => Status::Memory,
                    false => end.exit_code.map_or(Status::Signaled, |_| Status::Exited),
                };
            }
            Ok(Notice::Fault(why)) => _ = end.error.get_or_insert(why),
            _ => {}
        }
    }
}
