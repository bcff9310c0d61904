//! Stops a sandbox's processes for a while, or ends some of them, from outside.

use std::{
    collections::HashMap,
    fs,
    path::{Path, PathBuf},
    thread::sleep,
    time::{Duration, Instant},
};

use isolate::sys;
use launch::supervisor::tree::Process;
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
                let named = describe(&process.folder())
                    .filter(|named| !ended.iter().any(|it| it.pid == named.pid));
                ended.extend(named);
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
    let status = fs::read(task.join("status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    status
        .lines()
        .find_map(|line| Some(line.strip_prefix(name)?.trim().into()))
}

pub(super) fn describe(process: &Path) -> Option<EndedProcess> {
    Some(EndedProcess {
        pid: status_field(process, "NSpid:")?
            .split_whitespace()
            .last()?
            .parse()
            .ok()?,
        name: status_field(process, "Name:")?,
    })
}

/// The chosen processes as a message lists them, if there are any.
pub(super) fn name_each(init: &Process, is_chosen: impl Fn(&Process) -> bool) -> Option<String> {
    let mut names = Vec::new();
    init.each_of_workload(|process| {
        let named = is_chosen(process).then(|| describe(&process.folder()));
        names.extend(
            named
                .flatten()
                .map(|it| format!("{:?} (pid {})", it.name, it.pid)),
        );
    });
    if names.len() > MAX_NAMED {
        let rest = names.split_off(MAX_NAMED).len();
        names.push(format!("and {rest} more"));
    }
    (!names.is_empty()).then(|| names.join(", "))
}

pub(super) fn entries(folder: PathBuf) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
}

/// The workload, stopped until this is dropped.
pub(super) struct Frozen<'a> {
    init: &'a Process,
    /// Whether each process was running before, and how often it has been scheduled.
    processes: HashMap<PathBuf, (bool, Vec<Option<String>>)>,
    /// How many were alive when they last settled.
    count: usize,
}

fn is_stopped(process: &Path) -> bool {
    entries(process.join("task")).all(|task| is_task_stopped(&task))
}

fn is_task_stopped(task: &Path) -> bool {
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
    let call = fs::read_to_string(task.join("syscall")).unwrap_or_default();
    let number = call.split(' ').next().unwrap_or_default();
    (number.parse::<libc::c_long>()).is_ok_and(|number| CALLS.contains(&number))
}

fn is_held(process: &Path) -> bool {
    entries(process.join("task")).all(|task| is_task_stopped(&task) || awaits_its_child(&task))
}

fn switches(process: &Path) -> Vec<Option<String>> {
    entries(process.join("task"))
        .map(|task| status_field(&task, "voluntary_ctxt_switches:"))
        .collect()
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
                let folder = process.folder();
                let (is_running, switches) = (!is_stopped(&folder), switches(&folder));
                is_still &= !(is_running && process.signal(libc::SIGSTOP)) || is_held(&folder);
                let known = (self.processes.entry(folder)).or_insert((is_running, Vec::new()));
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
        let folder = process.folder();
        let mut states =
            entries(folder.join("task")).filter_map(|task| status_field(&task, "State:"));
        states.any(|state| state.starts_with('R'))
            || (self.processes.get(&folder)).is_none_or(|known| known.1 != switches(&folder))
    }

    /// A process can arrange to be continued, with a timer.
    pub(super) fn has_run(&self, process: &Process) -> bool {
        let folder = process.folder();
        !is_held(&folder)
            || self
                .processes
                .get(&folder)
                .is_none_or(|known| known.1 != switches(&folder))
    }
}

impl Drop for Frozen<'_> {
    fn drop(&mut self) {
        let mut stopped_by_us = Vec::new();
        self.init.each_of_workload(|process| {
            if self
                .processes
                .get(&process.folder())
                .is_none_or(|known| known.0)
            {
                stopped_by_us.push(process.pid());
            }
        });
        // Children go first, or a shell would wake to find its job stopped.
        for pid in stopped_by_us.into_iter().rev() {
            let _ = sys::process::kill(pid, libc::SIGCONT);
        }
    }
}
