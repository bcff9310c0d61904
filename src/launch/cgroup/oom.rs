//! Tells the supervisor when the kernel kills a process of the sandbox for want of memory.
//! Only the kernel's count of kills is believed: a notification just says when to look.

use std::{
    fs::File,
    io::Write,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd},
        unix::fs::FileExt,
    },
    sync::Mutex,
    thread::sleep,
    time::{Duration, Instant},
};

use nix::{
    errno::Errno,
    fcntl::OFlag,
    poll::PollFlags,
    sys::eventfd::{EfdFlags, EventFd},
};

use super::{folder::Folder, hierarchy::Version};
use crate::{
    error::{Cannot, Error, Result},
    kernel_file::counter,
    mutex::lock,
};

/// How long after an alarm the kill may come. The kernel first logs a report, maybe to a console.
const PATIENCE: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(2);
/// What we add to the eventfd to keep it ready. The kernel adds 1, so the two can be told apart.
const REMINDER: u64 = 1 << 32;

pub(super) struct OomWatch {
    /// `memory.oom_control` on v1, `memory.events` on v2.
    counters: File,
    /// Only on v1: on v2 the counters themselves can be polled.
    alarm: Option<Alarm>,
}

/// v1 raises its alarm before it picks a victim, and also when an ancestor runs out of memory.
/// So a kill may follow, or not, and no second alarm says which.
struct Alarm {
    event: EventFd,
    state: Mutex<AlarmState>,
}

#[derive(Default)]
struct AlarmState {
    kills_seen: u64,
    expect_until: Option<Instant>,
}

impl OomWatch {
    pub(crate) fn new(folder: &Folder, version: Version) -> Result<Self> {
        if version == Version::V2 {
            let counters = folder.open("memory.events", OFlag::O_RDONLY)?;
            // The file polls as changed until its first read.
            count_kills(&counters)?;
            let alarm = None;
            return Ok(Self { counters, alarm });
        }
        let mut counters = folder.open("memory.oom_control", OFlag::O_RDWR)?;
        // A parent that has the killer off passes that on, and a hog would hang instead of ending.
        counters.write_all(b"0").cannot("turn on the OOM killer")?;
        let event = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)
            .cannot("make an eventfd")?;
        let request = format!("{} {}", event.as_raw_fd(), counters.as_raw_fd());
        folder
            .open("cgroup.event_control", OFlag::O_WRONLY)?
            .write_all(request.as_bytes())
            .cannot("watch the memory limit")?;
        let state = Mutex::default();
        let alarm = Some(Alarm { event, state });
        Ok(Self { counters, alarm })
    }

    pub(crate) fn readiness(&self) -> (BorrowedFd<'_>, PollFlags) {
        match &self.alarm {
            Some(alarm) => (alarm.event.as_fd(), PollFlags::POLLIN),
            None => (self.counters.as_fd(), PollFlags::POLLPRI),
        }
    }

    /// The count of kills. While one may be on its way, this pauses briefly and leaves the watch
    /// ready, so that the caller's loop comes back for it and serves its other events meanwhile.
    pub(crate) fn kills(&self) -> Result<u64> {
        let Some(alarm) = &self.alarm else {
            return count_kills(&self.counters);
        };
        let mut state = lock(&alarm.state);
        let raised = match alarm.event.read() {
            Err(Errno::EAGAIN) => 0,
            raised => raised.cannot("read the memory alarm")?,
        };
        if raised % REMINDER > 0 {
            state.expect_until = Some(Instant::now() + PATIENCE);
        }
        // The clock is read before the count, so the last look comes after the time is up.
        let expecting = state.expect_until.is_some_and(|end| Instant::now() < end);
        let kills = count_kills(&self.counters)?;
        if expecting && kills == state.kills_seen {
            sleep(PAUSE);
            let reminded = alarm.event.write(REMINDER);
            reminded.cannot("re-arm the memory alarm")?;
        } else {
            state.kills_seen = kills;
            state.expect_until = None;
        }
        Ok(kills)
    }
}

fn count_kills(counters: &File) -> Result<u64> {
    let mut buffer = [0; 512];
    let read = counters.read_at(&mut buffer, 0);
    let length = read.cannot("read the count of out-of-memory kills")?;
    counter(&String::from_utf8_lossy(&buffer[..length]), "oom_kill")
        .ok_or_else(|| Error::setup("the memory controller does not count out-of-memory kills"))
}
