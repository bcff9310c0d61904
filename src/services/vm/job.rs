//! One command in the guest. Its cgroup holds all that it starts.

use std::{
    fs::{self, File},
    io,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::{fs::fchown, process::ExitStatusExt},
    },
    path::{Path, PathBuf},
    process::{Child, Command},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use isolate::{Ending, Target, sys};
use launch::{Cannot, Result, Source, Status, has_passed, kernel_file, readable, wait_for};

use super::{
    Launch, Wiring,
    agent::tell,
    guest::{self, WORK},
};
use crate::{
    control::{Attended, Connection, Reply, Streams, attend},
    live::{JobEvent, JobOutcome},
    vm::wire::{COMMAND_PORT, Notice},
};

pub(super) const STALL_TIME: Duration = Duration::from_secs(5);
pub(super) const LOST: &str = "some of what the sandbox sent was lost: the server did not take it";
/// What a command leaves running may write its output for so long, while it is at work.
const LINGER_TIME: Duration = Duration::from_secs(2);
const LOOK_EVERY: Duration = Duration::from_millis(50);
static JOBS: AtomicU64 = AtomicU64::new(0);

struct Job {
    child: Child,
    pidfd: OwnedFd,
    cgroup: PathBuf,
    has_started: bool,
    /// Once it has exited: the end of the lingering, the next look, and the CPU time at the last.
    lingering: Option<(Instant, Instant, u64)>,
}

/// Sends all of its replies.
pub(super) fn run(launch: &Launch, client: &mut Connection) -> Result<()> {
    if launch.argv.is_empty() {
        // It spares only the caller and init.
        let _ = sys::process::kill(-1, libc::SIGKILL);
        let notice = match await_sent() {
            true => Notice::Started,
            false => Notice::Fault(LOST.into()),
        };
        return tell(client, notice);
    }
    let errno = |error: io::Error| error.raw_os_error().unwrap_or(libc::EINVAL);
    if let Err(error) = fs::metadata(launch.cwd.join(".")) {
        return tell(client, Notice::NoFolder(errno(error)));
    }
    let (mut streams, theirs) = wire(launch.wiring)?;
    let cgroup = PathBuf::from(format!("{WORK}/{}", JOBS.fetch_add(1, Relaxed)));
    let command = prepare(launch, theirs, &cgroup).cannot("prepare the command")?;
    let child = match { command }.spawn() {
        Ok(child) => child,
        Err(error) => return tell(client, Notice::NotExecuted(errno(error))),
    };
    let mut job = Job {
        pidfd: sys::process::open_pidfd(child.id() as i32).cannot("watch the command")?,
        child,
        cgroup,
        has_started: false,
        lingering: None,
    };
    let attended =
        tell(client, Notice::Started).and_then(|()| attend(client, &mut job, &mut streams, ()));
    let mut outcome = attended.inspect_err(|_| drop(job.kill(Status::Signaled)))?;
    streams.discard_from_now_on();
    if launch.is_own {
        job.kill(Status::Signaled)?;
        outcome.error = (!await_sent()).then(|| LOST.into());
    }
    // It stays while something runs in it.
    let _ = fs::remove_dir(&job.cgroup);
    client.queue(&Reply::Ended(outcome), &[]);
    client.drain(None)
}

fn wire(wiring: Wiring) -> Result<(Streams, Vec<File>)> {
    let open = || File::options().read(true).write(true).open("/dev/pts/ptmx");
    let terminal = match wiring {
        Wiring::Socket => return Streams::on_socket().cannot("connect the standard streams"),
        Wiring::Terminal(size) => Some((size, open().cannot("open a terminal")?.into())),
        Wiring::Pipes | Wiring::Merged => None,
    };
    let (streams, mut theirs) = Streams::open(terminal, true, None)?;
    if matches!(wiring, Wiring::Merged) {
        theirs[2] = theirs[1]
            .try_clone()
            .cannot("connect the standard streams")?;
    }
    Ok((streams, theirs))
}

fn prepare(launch: &Launch, streams: Vec<File>, cgroup: &Path) -> io::Result<Command> {
    let ([name, arguments @ ..], Ok([input, output, errors])) =
        (&launch.argv[..], <[_; 3]>::try_from(streams))
    else {
        return Err(io::ErrorKind::InvalidInput.into());
    };
    // Programs open them anew, as /dev/stdout.
    for stream in [&input, &output, &errors] {
        fchown(stream, launch.ids.first().copied(), None)?;
    }
    fs::create_dir(cgroup)?;
    if launch.is_own {
        fs::write(cgroup.join("memory.oom.group"), "1")?;
    }
    let mut command = Command::new(name);
    command
        .args(arguments)
        .env_clear()
        .envs(launch.variables.clone());
    command
        .current_dir(&launch.cwd)
        .stdin(input)
        .stdout(output)
        .stderr(errors);
    let members = File::options()
        .write(true)
        .open(cgroup.join("cgroup.procs"))?;
    let is_on_terminal = matches!(launch.wiring, Wiring::Terminal(_));
    sys::guest::settle(&mut command, members, launch.ids.clone(), is_on_terminal);
    Ok(command)
}

/// The guest is about to end, and with it what its kernel has yet to send.
fn await_sent() -> bool {
    let unsent = || {
        let table = kernel_file::read_text("/proc/net/tcp").unwrap_or_default();
        let rows = table
            .lines()
            .map(|it| Vec::from_iter(it.split_whitespace()));
        let own = format!(":{COMMAND_PORT:04X}");
        // A connection that is still being made has its first packet in the queue.
        let rows = rows.filter(|it| it.len() > 4 && !it[1].ends_with(&own) && it[3] != "02");
        let queued = rows.flat_map(|it| u64::from_str_radix(it[4].get(..8)?, 16).ok());
        queued.map(|bytes| bytes.saturating_sub(1)).sum::<u64>()
    };
    let (mut left, mut moved_at) = (unsent(), Instant::now());
    while left > 0 && moved_at.elapsed() < STALL_TIME {
        thread::sleep(LOOK_EVERY);
        if std::mem::replace(&mut left, unsent()) != left {
            moved_at = Instant::now();
        }
    }
    left == 0
}

impl Job {
    fn counter(&self, file: &str, key: &str) -> u64 {
        guest::counter(&self.cgroup, file, key)
    }

    fn signal_all(&self, signal: i32) {
        let members = kernel_file::read_text(self.cgroup.join("cgroup.procs"));
        for pid in members.unwrap_or_default().lines().flat_map(str::parse) {
            let _ = sys::process::kill(pid, signal);
        }
    }

    fn conclude(&mut self) -> Result<JobOutcome> {
        let end = self.child.wait().cannot("wait for the command")?;
        // A shell reports its child's kill as 137.
        let was_killed = end.signal() == Some(libc::SIGKILL) || end.code() == Some(137);
        let status = match was_killed && self.counter("memory.events", "oom_kill") > 0 {
            true => Status::Memory,
            false => end.code().map_or(Status::Signaled, |_| Status::Exited),
        };
        Ok(JobOutcome {
            exit_code: end.code(),
            ..JobOutcome::never_started(status, end.signal(), Duration::ZERO)
        })
    }
}

impl Attended for Job {
    fn next_event(&mut self, [a, b, c, d, e]: [Option<Source>; 5]) -> Result<JobEvent> {
        if !std::mem::replace(&mut self.has_started, true) {
            return Ok(JobEvent::Started);
        }
        let exit = self
            .lingering
            .is_none()
            .then(|| readable(self.pidfd.as_fd()));
        let look_at = self.lingering.map(|it| it.1);
        let [has_exited, ready @ ..] = wait_for([exit, a, b, c, d, e], look_at)?;
        if has_exited || has_passed(look_at) {
            let (now, used) = (Instant::now(), self.counter("cpu.stat", "usage_usec"));
            let (end, _, earlier) = self.lingering.unwrap_or((now + LINGER_TIME, now, 0));
            if self.counter("cgroup.events", "populated") == 0 || used == earlier || now > end {
                return self.conclude().map(JobEvent::Ended);
            }
            self.lingering = Some((end, now + LOOK_EVERY, used));
        }
        Ok(JobEvent::Ready(ready))
    }

    fn signal(&mut self, signal: i32, target: Target) {
        let pid = self.child.id() as i32;
        match target {
            Target::Everything => self.signal_all(signal),
            Target::ItsGroup => _ = sys::process::kill(-pid, signal),
            Target::Command => _ = sys::process::kill(pid, signal),
        }
    }

    fn kill(&mut self, _: Status) -> Result<JobOutcome> {
        // Before Linux 5.14 there is no such file.
        let _ = fs::write(self.cgroup.join("cgroup.kill"), "1");
        self.signal_all(libc::SIGKILL);
        self.conclude()
    }

    fn deliver(&mut self, _: Ending, _: Option<Status>, _: BorrowedFd) -> Result<JobOutcome> {
        self.conclude()
    }
}
