//! What the supervisor and init say to each other: a few numbers in each packet, and no text.

use std::{os::fd::BorrowedFd, time::Duration};

use nix::{
    Result,
    errno::Errno,
    sys::{
        resource::{UsageWho, getrusage},
        time::TimeValLike,
    },
};
use serde::{Deserialize, Serialize};

use crate::{
    Failure, Stage,
    sys::{self, fd::Passed},
};

type Words = [i64; 7];

/// The words that are left out are zero.
fn send(channel: BorrowedFd, first: &[i64], fds: &[BorrowedFd]) -> Result<()> {
    let words: Words = std::array::from_fn(|at| first.get(at).copied().unwrap_or(0));
    sys::fd::send(channel, words.map(i64::to_ne_bytes).as_flattened(), fds).map(drop)
}

fn receive(channel: BorrowedFd) -> Result<Option<(Words, Passed)>> {
    let mut bytes = Words::default().map(i64::to_ne_bytes);
    loop {
        match sys::fd::receive(channel, bytes.as_flattened_mut()) {
            // A peer that left messages unread causes one reset, ahead of its own last words.
            Err(Errno::ECONNRESET | Errno::EINTR) => {}
            Err(errno) => return Err(errno),
            Ok((0, _)) => return Ok(None),
            Ok((_, fds)) => return Ok(Some((bytes.map(i64::from_ne_bytes), fds))),
        }
    }
}

/// From the supervisor to init.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Request {
    /// The id maps are written, or a held command may start.
    Proceed,
    /// Make a pseudo-terminal, before `Start`.
    Terminal,
    /// Run a command. Its image and its standard streams are attached.
    Start {
        /// Whether its input is a terminal, for it to run on as the foreground job.
        on_terminal: bool,
        /// Whether to wait for `Proceed` first, with the sandbox set up.
        held: bool,
    },
    /// In place of `Start`: get ready, and run nothing.
    Idle,
    /// Fork an exec parent, whose channel is attached.
    ExecParent,
    /// Send the namespaces down the attached channel.
    Namespaces,
    /// Send every namespace, the user and pid ones first, and `/proc` down the attached channel.
    AllNamespaces,
    /// Take this child, a template's fork, for the command. Its end goes down the attached channel.
    Adopt(i32),
    /// Send the id of the mount that this step made down the attached channel.
    MountId(usize),
    /// Send what shows the memory that no process holds.
    Gauges,
    Signal(i32, Target),
    /// End every process, and report.
    Finish,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Target {
    #[serde(rename = "command")]
    Command,
    #[serde(rename = "group")]
    ItsGroup,
    #[serde(rename = "tree")]
    Everything,
}

impl Request {
    pub fn send(self, channel: BorrowedFd, fds: &[BorrowedFd]) -> Result<()> {
        let words: &[i64] = match self {
            Self::Proceed => &[0],
            Self::Start { on_terminal, held } => &[1, on_terminal.into(), held.into()],
            Self::Namespaces => &[7],
            Self::Terminal => &[4],
            Self::Idle => &[5],
            Self::ExecParent => &[6],
            Self::MountId(step) => &[8, step as i64],
            Self::Gauges => &[9],
            Self::AllNamespaces => &[10],
            Self::Adopt(pid) => &[11, pid.into()],
            Self::Signal(signal, target) => &[2, signal.into(), target as i64],
            Self::Finish => &[3],
        };
        send(channel, words, fds)
    }

    /// `None` means that the supervisor has gone.
    pub fn receive(channel: BorrowedFd) -> Result<Option<(Self, Passed)>> {
        let Some((words, fds)) = receive(channel)? else {
            return Ok(None);
        };
        let request = match words {
            [0, ..] => Self::Proceed,
            [1, on_terminal, held, ..] => Self::Start {
                on_terminal: on_terminal != 0,
                held: held != 0,
            },
            [7, ..] => Self::Namespaces,
            [9, ..] => Self::Gauges,
            [10, ..] => Self::AllNamespaces,
            [11, pid, ..] => Self::Adopt(pid as i32),
            [8, step, ..] => Self::MountId(step as usize),
            [4, ..] => Self::Terminal,
            [5, ..] => Self::Idle,
            [6, ..] => Self::ExecParent,
            [2, signal, 0, ..] => Self::Signal(signal as i32, Target::Command),
            [2, signal, 1, ..] => Self::Signal(signal as i32, Target::ItsGroup),
            [2, signal, 2, ..] => Self::Signal(signal as i32, Target::Everything),
            [3, ..] => Self::Finish,
            _ => return Err(Errno::EPROTO),
        };
        Ok(Some((request, fds)))
    }
}

/// From init to the supervisor.
#[derive(Debug, Clone, Copy)]
pub enum Notice {
    /// The master of a new pseudo-terminal is attached.
    Terminal,
    /// A new exec parent's pidfd is attached.
    ExecParent,
    /// The namespaces that were asked for are attached.
    Namespaces,
    /// The id of a mount.
    Mounted(u64),
    /// From init, the folder of the layer homes in scratch space is attached, if there is one.
    Started,
    /// With namespaces, a scratch folder and the tables of System V's IPC are attached.
    Gauges,
    /// From init: the command has exited, and what it left running goes on until `Finish`.
    LeftRunning,
    /// A signal has stopped the command.
    Stopped,
    Failed(Failure),
    /// From init, every other process has ended. From an exec parent, its command has.
    Ended(Ending),
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Ending {
    pub wait_status: i32,
    pub cpu_time: Duration,
    /// How many entries the command left in a working folder that is about to vanish.
    pub dropped_entries: u64,
    pub scratch_is_full: bool,
    /// The most bytes that one process had resident, or 0 if that is not known.
    pub largest_process: u64,
    /// From an exec parent: the command ended by itself, and left processes running.
    pub lingers: bool,
}

impl Ending {
    /// The ending of a command that has been reaped.
    pub(crate) fn of(wait_status: i32) -> Self {
        let usage = getrusage(UsageWho::RUSAGE_CHILDREN);
        let micros = usage.map_or(0, |usage| {
            (usage.user_time() + usage.system_time()).num_microseconds()
        });
        Self {
            wait_status,
            cpu_time: Duration::from_micros(micros as u64),
            ..Self::default()
        }
    }
}

impl Notice {
    pub fn send(self, channel: BorrowedFd, fds: &[BorrowedFd]) -> Result<()> {
        let words: &[i64] = match self {
            Self::Started => &[0],
            Self::Terminal => &[3],
            Self::Stopped => &[4],
            Self::ExecParent => &[5],
            Self::Namespaces => &[6],
            Self::Mounted(id) => &[7, id as i64],
            Self::Gauges => &[8],
            Self::LeftRunning => &[9],
            Self::Failed(Failure {
                stage,
                index,
                errno,
            }) => &[1, stage as i64, index as i64, errno as i64],
            Self::Ended(ending) => &[
                2,
                ending.wait_status.into(),
                ending.cpu_time.as_micros() as i64,
                ending.dropped_entries as i64,
                ending.scratch_is_full.into(),
                ending.largest_process as i64,
                ending.lingers.into(),
            ],
        };
        send(channel, words, fds)
    }

    /// `None` means that init has gone.
    pub fn receive(channel: BorrowedFd) -> Result<Option<(Self, Passed)>> {
        let Some((words, fds)) = receive(channel)? else {
            return Ok(None);
        };
        let notice = match words {
            [0, ..] => Self::Started,
            [3, ..] => Self::Terminal,
            [4, ..] => Self::Stopped,
            [5, ..] => Self::ExecParent,
            [6, ..] => Self::Namespaces,
            [8, ..] => Self::Gauges,
            [9, ..] => Self::LeftRunning,
            [7, id, ..] => Self::Mounted(id as u64),
            [1, stage, index, errno, ..] => Self::Failed(Failure {
                stage: *Stage::ALL.get(stage as usize).ok_or(Errno::EPROTO)?,
                index: index as usize,
                errno: Errno::from_raw(errno as i32),
            }),
            [2, wait_status, cpu_time, dropped, full, largest, lingers] => Self::Ended(Ending {
                wait_status: wait_status as i32,
                cpu_time: Duration::from_micros(cpu_time as u64),
                dropped_entries: dropped as u64,
                scratch_is_full: full != 0,
                largest_process: largest as u64,
                lingers: lingers != 0,
            }),
            _ => return Err(Errno::EPROTO),
        };
        Ok(Some((notice, fds)))
    }
}
