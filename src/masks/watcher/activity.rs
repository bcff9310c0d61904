//! What a sandbox's processes have done between two moments. The kernel does not record who made a
//! file, so this is what tells the sandbox's new files from the host's.

use std::{
    collections::HashMap,
    fs,
    path::Path,
    time::{Duration, SystemTime},
};

use launch::supervisor::{Init, Known, Process};
use nix::{
    sys::statfs::{BTRFS_SUPER_MAGIC, EXT4_SUPER_MAGIC, statfs},
    time::{ClockId, clock_getcpuclockid},
    unistd::Pid,
};

use super::Work;
use crate::plain_file;

#[derive(Clone, Copy, Default, PartialEq)]
struct IoBytes {
    /// Of files on a disk. Terminals, pipes and scratch space don't count.
    dirtied: u64,
    /// Read or written, anywhere.
    moved: u64,
}

#[derive(Clone, Copy, PartialEq)]
struct ProcessCounters {
    cpu_time: Duration,
    /// With those of the children that it has reaped. `None` if it keeps them to itself.
    bytes: Option<IoBytes>,
}

pub(super) struct Counters {
    at: SystemTime,
    processes: HashMap<Known, ProcessCounters>,
    /// Whether a process may have come and gone uncounted.
    is_blind: bool,
    /// Whether a living process may be missing.
    has_gaps: bool,
    is_over: bool,
}

pub(super) struct Window {
    pub(super) start: SystemTime,
    pub(super) end: SystemTime,
    pub(super) has_run: bool,
    /// `None` if it is not known.
    bytes: Option<IoBytes>,
}

pub(super) fn own_cpu_time() -> Duration {
    (ClockId::CLOCK_THREAD_CPUTIME_ID.now()).map_or(Duration::ZERO, Into::into)
}

impl Default for Counters {
    fn default() -> Self {
        Self {
            at: plain_file::clock(),
            processes: HashMap::new(),
            is_blind: false,
            has_gaps: false,
            is_over: false,
        }
    }
}

impl Counters {
    pub(super) fn of(init: &Init, attended: &[Work], last: &Self) -> Self {
        let (mut activity, mut parents) = (Self::default(), Vec::new());
        let Some(root) = Process::of_init(init).filter(Process::is_inspectable) else {
            return Self::gone(attended);
        };
        let is_whole = root.each_with_zombies(|process, stat| {
            let clock = clock_getcpuclockid(Pid::from_raw(process.pid())).and_then(ClockId::now);
            let done = ProcessCounters {
                cpu_time: clock.map_or(Duration::ZERO, Into::into),
                bytes: bytes_of(process),
            };
            parents.extend((!stat.is_dead()).then(|| stat.parent()));
            activity.processes.insert(process.known_by(stat), done);
        });
        if parents.contains(&root.pid()) {
            parents.push(init.pid().as_raw());
        }
        let mut awaited = attended.iter().flat_map(|it| it.parent);
        let lacks_command = awaited.any(|it| !parents.contains(&it));
        // An exec parent that is made during the walk also spoils it. But if no process has run
        // and no command has begun, there can be no new process to miss.
        let is_still = !lacks_command && !last.has_gaps && last.processes == activity.processes;
        activity.has_gaps = !is_whole && !is_still;
        activity.is_blind = activity.has_gaps || lacks_command;
        activity
    }

    /// Once the processes can't be asked any more.
    pub(super) fn gone(attended: &[Work]) -> Self {
        Self {
            is_blind: !attended.is_empty(),
            has_gaps: true,
            is_over: true,
            ..Self::default()
        }
    }

    fn total(&self) -> IoBytes {
        let all = self.processes.values().flat_map(|it| it.bytes);
        all.fold(IoBytes::default(), |sum, it| IoBytes {
            dirtied: sum.dirtied.wrapping_add(it.dirtied),
            moved: sum.moved.wrapping_add(it.moved),
        })
    }
}

fn bytes_of(process: &Process) -> Option<IoBytes> {
    let text = fs::read_to_string(process.folder().join("io")).ok()?;
    let field = |name| {
        text.lines()
            .find_map(|it| it.strip_prefix(name)?.parse::<u64>().ok())
    };
    Some(IoBytes {
        dirtied: field("write_bytes: ")?,
        moved: field("rchar: ")?.wrapping_add(field("wchar: ")?),
    })
}

impl Window {
    pub(super) fn between(then: &Counters, now: &Counters) -> Self {
        let mut changed = (now.processes.iter()).filter(|(known, it)| {
            then.processes.get(known).map(|it| it.cpu_time) != Some(it.cpu_time)
        });
        let has_run = now.is_blind || then.processes != now.processes;
        let is_counted = !now.is_blind && !now.is_over && changed.all(|it| it.1.bytes.is_some());
        let (first, last) = (then.total(), now.total());
        // A sum that has shrunk has lost a process to an exec parent.
        let grown =
            (last.dirtied.checked_sub(first.dirtied)).zip(last.moved.checked_sub(first.moved));
        Self {
            start: then.at,
            end: now.at,
            has_run,
            bytes: (grown.filter(|_| is_counted))
                .map(|(dirtied, moved)| IoBytes { dirtied, moved }),
        }
    }

    /// Whether the processes have written enough to have made a file of `size` in `folder`.
    pub(super) fn may_have_written(&self, size: u64, folder: &Path) -> bool {
        // Elsewhere a copy may share its source's blocks, or no page counts as dirty.
        let counts_pages = statfs(folder)
            .is_ok_and(|it| [EXT4_SUPER_MAGIC, BTRFS_SUPER_MAGIC].contains(&it.filesystem_type()));
        self.has_run
            && self.bytes.is_none_or(|it| match counts_pages {
                true => it.dirtied >= size.min(1),
                false => it.moved >= size.min(1024),
            })
    }
}
