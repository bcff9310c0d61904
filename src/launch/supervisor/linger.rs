//! The grace that a command's left-over processes get. A shell does not wait for a process
//! substitution, so its last output is often still on its way when the command exits. Nothing tells
//! such a process from a daemon, except that it is at work.

use std::{
    fs::{File, Metadata},
    os::{
        fd::AsRawFd,
        unix::fs::{MetadataExt, OpenOptionsExt},
    },
    time::{Duration, Instant},
};

use nix::fcntl::{FcntlArg, fcntl};

use super::{
    streams::is_anonymous_pipe,
    transfer::LARGEST_PIPE,
    tree::{Process, Stat, current_call, tasks},
};
use crate::{spec::Span, waiting::has_passed};

/// For processes that sleep.
const SHORTEST: Duration = Duration::from_millis(250);
/// For processes that run, or wait for their reader.
const LONGEST: Duration = Duration::from_secs(2);
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(10);
/// A look is not instantaneous, so one can miss work that passes from process to process.
const IDLE_LOOKS: u32 = 5;
const WRITING_CALLS: [libc::c_long; 6] = [
    libc::SYS_write,
    libc::SYS_writev,
    libc::SYS_sendto,
    libc::SYS_sendmsg,
    libc::SYS_sendfile,
    libc::SYS_splice,
];

/// A file's device and inode.
pub type FileId = (u64, u64);

pub fn file_id(file: Metadata) -> FileId {
    (file.dev(), file.ino())
}

pub struct Linger {
    /// Where the processes go on afterwards, the wait only lasts while one writes to these.
    outputs: Option<[Option<FileId>; 2]>,
    began: Instant,
    look_at: Instant,
    idle_looks: u32,
    has_seen_work: bool,
}

impl Linger {
    pub fn new(outputs: Option<[Option<FileId>; 2]>) -> Self {
        let began = Instant::now();
        Self {
            outputs,
            began,
            look_at: began + SHORTEST_PAUSE,
            idle_looks: 0,
            has_seen_work: false,
        }
    }

    pub fn deadline(&self) -> Instant {
        self.look_at
    }

    /// Looks at the processes below `parent`, if that is due.
    pub fn is_over(&mut self, parent: Option<&Process>) -> bool {
        if !has_passed(Some(self.look_at)) {
            return false;
        }
        let (mut is_busy, mut matters) = (false, self.outputs.is_none());
        let look = |process: &Process| {
            is_busy |= is_at_work(process);
            matters = matters || self.writes_to_outputs(process);
        };
        let is_whole = parent.is_none_or(|parent| parent.each_of_workload(look));
        self.idle_looks = (self.idle_looks + 1) * u32::from(is_whole && !is_busy);
        self.has_seen_work = is_busy;
        let waited = self.began.elapsed();
        self.look_at = Instant::now() + waited.clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        (is_whole && !matters)
            || (waited >= SHORTEST && self.idle_looks >= IDLE_LOOKS)
            || waited >= LONGEST
    }

    /// What to say if the processes are ended now.
    pub(crate) fn warning(&self) -> Option<String> {
        self.has_seen_work.then(|| {
            format!(
                "ended processes that the command left at work (they get {} at most); to let them \
                 finish, have the command wait for them",
                Span(LONGEST)
            )
        })
    }

    fn writes_to_outputs(&self, process: &Process) -> bool {
        [1, 2].into_iter().any(|stream| {
            match process.file(stream).and_then(|it| it.metadata()) {
                Ok(file) => self
                    .outputs
                    .is_some_and(|it| it.contains(&Some(file_id(file)))),
                // An undumpable process keeps its descriptors to itself.
                Err(error) => error.kind() == std::io::ErrorKind::PermissionDenied,
            }
        })
    }
}

fn is_at_work(process: &Process) -> bool {
    tasks(process.pid()).any(|task| {
        if Stat::of(&task).is_some_and(|stat| stat.is_running()) {
            return true;
        }
        let is_writing = current_call(&task).is_some_and(|number| WRITING_CALLS.contains(&number));
        if is_writing {
            for stream in [1, 2] {
                // Whatever can't be widened has until the end of the grace.
                let _ = process.file(stream).and_then(widen);
            }
        }
        is_writing
    })
}

/// Makes room in a pipe for the rest of the output, which can then wait for its reader for ever.
fn widen(place: File) -> std::io::Result<()> {
    if is_anonymous_pipe(&place) {
        let own = format!("/proc/self/fd/{}", place.as_raw_fd());
        let pipe = File::options()
            .read(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(own)?;
        fcntl(pipe, FcntlArg::F_SETPIPE_SZ(LARGEST_PIPE as i32))?;
    }
    Ok(())
}
