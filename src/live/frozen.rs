//! Stops a sandbox's processes for a while, or ends some of them, from outside.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    thread::sleep,
    time::{Duration, Instant},
};

use isolate::sys;
use launch::{
    kernel_file,
    supervisor::{Process, Stat, current_call, tasks},
};
use serde::{Deserialize, Serialize};

/// How long the signalled get to stop or to exit.
pub(super) const SETTLING: Duration = Duration::from_secs(1);
pub(super) const PAUSE: Duration = Duration::from_millis(1);
/// How many processes a message names.
const MAX_NAMED: usize = 10;

/// A process that a revoke ended.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct EndedProcess {
    /// Its id inside the sandbox.
    pub pid: u32,
    /// Its name, which the process chose itself.
    pub name: String,
}

impl EndedProcess {
    /// `None` for one that is on its way out already.
    fn of(process: &Process) -> Option<Self> {
        let (pid, name) = (
            inner_pid(process)?,
            status_field(&process.folder(), "Name:")?,
        );
        // This comes last, since an exit takes away what the caller has chosen it by.
        (!is_dying(process)).then_some(Self { pid, name })
    }

    /// As a message names it.
    pub(crate) fn label(&self) -> String {
        format!("{:?} (pid {})", self.name, self.pid)
    }
}

/// Whether a thread will run none of its own code again. Freeing its memory can still take long.
fn is_exiting(task: &Path) -> bool {
    const FLAGS: u64 = (libc::PF_EXITING | libc::PF_SIGNALED) as u64;
    const KILL_PENDING: u64 = 1 << (libc::SIGKILL - 1);
    Stat::of(task).is_none_or(|it| it.field(9) & FLAGS != 0 || it.field(31) & KILL_PENDING != 0)
}

pub(super) fn is_dying(process: &Process) -> bool {
    tasks(process.pid()).all(|task| is_exiting(&task))
}

/// Kills the chosen processes, and returns when no such process is alive. False if one may have
/// been missed.
pub(super) fn end_each(
    init: &Process,
    ended: &mut Vec<EndedProcess>,
    is_chosen: impl Fn(&Process) -> bool,
) -> bool {
    let deadline = Instant::now() + SETTLING;
    loop {
        let mut found = false;
        let is_whole = init.each_of_workload(|process| {
            if is_chosen(process) {
                found = true;
                let is_new = |new: &EndedProcess| !ended.iter().any(|it| it.pid == new.pid);
                ended.extend(EndedProcess::of(process).filter(is_new));
                process.signal(libc::SIGKILL);
            }
        });
        if is_whole && !found || Instant::now() > deadline {
            return is_whole;
        }
        sleep(PAUSE);
    }
}

fn status_field(task: &Path, name: &str) -> Option<String> {
    kernel_file::field(task.join("status"), name)
}

/// A process's id inside the sandbox.
pub(super) fn inner_pid(process: &Process) -> Option<u32> {
    inner_pid_of(&process.folder())
}

pub(super) fn inner_pid_of(task: &Path) -> Option<u32> {
    let ids = status_field(task, "NSpid:")?;
    ids.split_whitespace().last()?.parse().ok()
}

/// Unlike the names, this counts a process until it is dead.
pub(super) fn has_any(init: &Process, is_chosen: impl Fn(&Process) -> bool) -> bool {
    let mut found = false;
    init.each_of_workload(|process| found = found || is_chosen(process));
    found
}

/// The chosen processes as a message lists them, if there are any.
pub(super) fn name_each(init: &Process, is_chosen: impl Fn(&Process) -> bool) -> Option<String> {
    let mut names = Vec::new();
    init.each_of_workload(|process| {
        if is_chosen(process) {
            names.extend(EndedProcess::of(process).map(|it| it.label()));
        }
    });
    if names.len() > MAX_NAMED {
        let rest = names.split_off(MAX_NAMED).len();
        names.push(format!("and {rest} more"));
    }
    (!names.is_empty()).then(|| names.join(", "))
}

/// The workload, stopped until this is dropped.
pub(super) struct Frozen<'a> {
    init: &'a Process,
    /// Whether each process was running before, and how often it has been scheduled.
    processes: HashMap<i32, (bool, Vec<Option<String>>)>,
    /// How many were alive when they last settled.
    count: usize,
}

fn is_stopped(task: &Path) -> bool {
    status_field(task, "State:").is_none_or(|state| state.starts_with(['T', 't', 'Z']))
}

/// After a vfork a task sleeps in that call, and can't stop while its child is stopped.
fn awaits_its_child(task: &Path) -> bool {
    const CALLS: &[libc::c_long] = &[
        libc::SYS_clone,
        libc::SYS_clone3,
        #[cfg(target_arch = "x86_64")]
        libc::SYS_vfork,
    ];
    current_call(task).is_some_and(|number| CALLS.contains(&number))
}

fn is_held(pid: i32) -> bool {
    tasks(pid).all(|task| is_stopped(&task) || awaits_its_child(&task))
}

fn switches(pid: i32) -> Vec<Option<String>> {
    let count = |task: PathBuf| status_field(&task, "voluntary_ctxt_switches:");
    tasks(pid).map(count).collect()
}

impl<'a> Frozen<'a> {
    pub(super) fn new(init: &'a Process) -> Self {
        let mut frozen = Self {
            init,
            processes: HashMap::new(),
            count: 0,
        };
        frozen.settle();
        frozen
    }

    /// Stops whatever runs. Only what runs after this counts as having run.
    pub(super) fn settle(&mut self) {
        let deadline = Instant::now() + SETTLING;
        loop {
            let mut is_still = true;
            self.count = 0;
            let is_whole = self.init.each_of_workload(|process| {
                let pid = process.pid();
                let (is_running, switches) = (!tasks(pid).all(|it| is_stopped(&it)), switches(pid));
                is_still &= !(is_running && process.signal(libc::SIGSTOP)) || is_held(pid);
                let known = self.processes.entry(pid).or_default();
                known.0 |= is_running;
                // A thread shows as stopped a moment before it leaves the processor.
                is_still &= known.1 == switches;
                known.1 = switches;
                self.count += 1;
            });
            if is_whole && is_still || Instant::now() > deadline {
                return;
            }
            sleep(PAUSE);
        }
    }

    /// Whether just the processes that settled are there, and none has stirred.
    pub(super) fn is_unbroken(&self) -> bool {
        let (mut count, mut is_still) = (0, true);
        self.init.each_of_workload(|process| {
            count += 1;
            is_still = is_still && !self.has_stirred(process);
        });
        is_still && count == self.count
    }

    /// Like `has_run`, but one that sleeps anywhere in the kernel counts as still.
    pub(super) fn has_stirred(&self, process: &Process) -> bool {
        let mut states = tasks(process.pid()).filter_map(|task| status_field(&task, "State:"));
        states.any(|state| state.starts_with('R')) || self.was_scheduled(process.pid())
    }

    /// A process can arrange to be continued, with a timer.
    pub(super) fn has_run(&self, process: &Process) -> bool {
        !is_held(process.pid()) || self.was_scheduled(process.pid())
    }

    fn was_scheduled(&self, pid: i32) -> bool {
        (self.processes.get(&pid)).is_none_or(|known| known.1 != switches(pid))
    }
}

impl Drop for Frozen<'_> {
    fn drop(&mut self) {
        let mut stopped_by_us = Vec::new();
        self.init.each_of_workload(|process| {
            if self.processes.get(&process.pid()).is_none_or(|it| it.0) {
                stopped_by_us.push(process.pid());
            }
        });
        // Children go first, or a shell would wake to find its job stopped.
        for pid in stopped_by_us.into_iter().rev() {
            let _ = sys::process::kill(pid, libc::SIGCONT);
        }
    }
}
