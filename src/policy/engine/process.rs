//! The supervisor's hold on one engine process. A process that is late or has crashed is never asked
//! again, so an answer can't be taken for that of another question.

use std::{
    io::{self, BufRead, BufReader, ErrorKind, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream,
    },
    path::Path,
    process::Child,
    time::Duration,
};

use isolate::sys;
use launch::error::{Cannot, Error, Result};
use serde::{Serialize, de::DeserializeOwned};

use super::wire::{self, Loaded, Policy, Problem, Rules, Vigil};
use crate::helper;

const LOAD_PATIENCE: Duration = Duration::from_secs(20);
const PATIENCE: Duration = Duration::from_secs(2);

/// Dropping it ends the process, and so does the end of the thread that started it.
pub(super) struct Process {
    child: Child,
    /// The program that embeds us may reap our children, which frees their ids.
    pidfd: Option<OwnedFd>,
    socket: BufReader<UnixStream>,
    line: Vec<u8>,
    vigil: Vigil,
    pub(super) may_deny_reads: bool,
}

impl Process {
    /// The process is only of use if none of the problems is an error.
    pub(super) fn start(program: &Path, policy: &Policy) -> Result<(Self, Vec<Problem>)> {
        let action = format!("start the policy engine {}", program.display());
        let (socket, engines_end) = UnixStream::pair().cannot(&action)?;
        let child = helper::command(program, wire::SUBCOMMAND, engines_end)
            .spawn()
            .cannot(&action)?;
        let mut process = Self {
            pidfd: sys::process::open_pidfd(child.id() as i32).ok(),
            child,
            socket: BufReader::new(socket),
            line: Vec::new(),
            vigil: Vigil::default(),
            may_deny_reads: true,
        };
        process.set_patience(LOAD_PATIENCE).cannot(&action)?;
        let loaded: Loaded = process.exchange(policy).map_err(|error| {
            let why = describe(&error, LOAD_PATIENCE);
            Error::setup(format!(
                "cannot {action}: it {why}; check that it is of this version"
            ))
        })?;
        process.set_patience(PATIENCE).cannot(&action)?;
        process.may_deny_reads = loaded.may_deny_reads;
        Ok((process, loaded.problems))
    }

    /// The outer error says what became of the process, which must then be dropped.
    pub(super) fn ask(&mut self, input: &impl Serialize) -> Result<Result<Rules, String>, String> {
        self.exchange(input)
            .map_err(|error| describe(&error, PATIENCE))
    }

    fn set_patience(&self, patience: Duration) -> io::Result<()> {
        self.socket.get_ref().set_read_timeout(Some(patience))?;
        self.socket.get_ref().set_write_timeout(Some(patience))
    }

    fn exchange<T: DeserializeOwned>(&mut self, question: &impl Serialize) -> io::Result<T> {
        self.line.clear();
        serde_json::to_writer(&mut self.line, question)?;
        self.line.push(b'\n');
        self.socket.get_mut().write_all(&self.line)?;
        self.line.clear();
        self.vigil.keep(self.socket.get_ref());
        self.socket.read_until(b'\n', &mut self.line)?;
        Ok(serde_json::from_slice(&self.line)?)
    }
}

fn describe(error: &io::Error, patience: Duration) -> String {
    match error.kind() {
        ErrorKind::WouldBlock => format!("gave no answer within {}s", patience.as_secs()),
        _ => format!("crashed, or needed more than {} MiB", wire::MEMORY_MIB),
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // These only fail when it has gone.
        match &self.pidfd {
            Some(pidfd) => drop(sys::process::signal(pidfd.as_fd(), libc::SIGKILL)),
            None => drop(self.child.kill()),
        }
        let _ = self.child.wait();
    }
}
