//! The processes that no command is waiting for: whether they are at work, what they are
//! called, and how to end some.

use std::{
    cell::RefCell,
    collections::HashSet,
    fs::{self, File},
    io::Read,
    path::Path,
    time::{Duration, Instant},
};

use launch::supervisor::{Known, Process, Stat, current_call, tasks};

use super::{
    Live,
    frozen::{end_each, has_any, inner_pid, inner_pid_of, name_each},
};

/// Less of a core than one part in this many is a runtime's housekeeping, and no work.
const IDLE_SHARE: u32 = 1000;
/// A guest's kernel has more of that.
const GUESTS_IDLE_SHARE: u32 = 20;
/// How much of a command line tells a helper from other processes.
const MAX_LINE: usize = 256;

/// The sandbox's CPU time at the last look.
pub(crate) struct Pulse {
    at: Instant,
    cpu_time: Duration,
}

impl Pulse {
    pub(crate) fn of(live: &Live) -> Self {
        Self {
            at: Instant::now(),
            cpu_time: live.cpu_time(),
        }
    }

    /// Whether a process has computed since the last look, or will go on by itself after a sleep.
    pub(crate) fn shows_work(&mut self, live: &Live) -> bool {
        let before = std::mem::replace(self, Self::of(live));
        let used = self.cpu_time.saturating_sub(before.cpu_time);
        if live.has_vm() {
            return used > (self.at - before.at) / GUESTS_IDLE_SHARE;
        }
        used > (self.at - before.at) / IDLE_SHARE
            || has_any(&live.process, |it| tasks(it.pid()).any(|task| naps(&task)))
    }
}

impl Live {
    /// The workload's process with this id inside.
    pub(crate) fn find_process(&self, pid: u32) -> Option<Known> {
        let mut found = None;
        self.process.each_of_workload(|process| {
            if found.is_none() && inner_pid(process) == Some(pid) {
                found = known(process);
            }
        });
        found
    }

    pub(crate) fn end_process(&self, chosen: Known) {
        end_each(&self.process, &mut Vec::new(), |it| {
            known(it) == Some(chosen)
        });
    }

    /// Ends all that is below an exec parent, but for the `spared`. These are ids inside.
    /// A spared process's children go too: one that dies later would leave its own behind.
    pub(crate) fn end_children(&self, parent: u32, spared: &[u32]) {
        if self.has_vm() {
            return;
        }
        let below = RefCell::new(HashSet::new());
        // Parents are visited first.
        end_each(&self.process, &mut Vec::new(), |process| {
            let is_below = Stat::of(&process.folder()).is_some_and(|stat| {
                below.borrow().contains(&stat.parent())
                    || inner_pid_of(format!("/proc/{}", stat.parent()).as_ref()) == Some(parent)
            });
            below.borrow_mut().extend(is_below.then(|| process.pid()));
            is_below && inner_pid(process).is_some_and(|pid| !spared.contains(&pid))
        });
    }
}

fn known(process: &Process) -> Option<Known> {
    Stat::of(&process.folder()).map(|stat| process.known_by(&stat))
}

fn naps(task: &Path) -> bool {
    match current_call(task) {
        Some(libc::SYS_nanosleep | libc::SYS_clock_nanosleep) => true,
        // After a pause, a sleep goes on under this number, and so do these two waits.
        Some(libc::SYS_restart_syscall) => {
            let place = fs::read_to_string(task.join("wchan")).unwrap_or_default();
            !place.contains("poll") && !place.contains("futex")
        }
        _ => false,
    }
}

/// The clients' `internal` commands, known by their arguments, which their forks have too.
#[derive(Default)]
pub(crate) struct Helpers(HashSet<Vec<u8>>);

impl Helpers {
    pub(crate) fn add(&mut self, argv: &[String]) {
        let words = argv.iter().flat_map(|word| word.bytes().chain([0]));
        self.0.extend(arguments(words));
    }

    /// Lists all other processes, if there are any.
    pub(crate) fn name_others(&self, live: &Live) -> Option<String> {
        if live.process.is_alone() || live.has_vm() {
            return None;
        }
        // Without namespaces, init and the exec parents are among them, and are forks of this
        // process.
        let own = arguments_of(Path::new("/proc/self"));
        name_each(&live.process, |process| {
            let found = arguments_of(&process.folder());
            found != own && !found.is_some_and(|found| self.0.contains(&found))
        })
    }
}

fn arguments_of(process: &Path) -> Option<Vec<u8>> {
    let mut line = Vec::new();
    let file = File::open(process.join("cmdline")).ok()?;
    let most = libc::PATH_MAX as usize + MAX_LINE;
    file.take(most as u64).read_to_end(&mut line).ok()?;
    arguments(line.into_iter())
}

/// The program's own name is left out, since a shim may change it.
fn arguments(line: impl Iterator<Item = u8>) -> Option<Vec<u8>> {
    let start: Vec<_> = line.skip_while(|&byte| byte != 0).take(MAX_LINE).collect();
    (start.len() > 1).then_some(start)
}
