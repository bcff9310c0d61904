//! Which limits apply and what enforces them. A limit that the caller set is enforced or refused;
//! a default that this host can't enforce becomes a warning.

use std::{path::Path, time::Duration};

use super::Resources;
use crate::{
    cgroup::{Cgroup, with_init},
    error::{Error, ErrorKind, Result},
    outcome::{LimitedBy, Limits, Means},
    spec::{ByteSize, Layer, Limit, Span, Spec},
};

const DEFAULT_MEMORY: u64 = 2 << 30;
const DEFAULT_PIDS: u64 = 1024;
/// QEMU and the stand-ins need threads, whatever the guest may have.
const LEAST_PIDS_OF_VM: u64 = 256;
/// About so much of `--memory` goes to the monitor, the guest's kernel and its agent.
pub const VM_OVERHEAD: u64 = 320 << 20;
const DEFAULT_DISK: u64 = 1 << 30;
pub const DEFAULT_DISK_IN_IMAGE: u64 = 10 << 30;

/// The kernel's most, less one for init.
pub const MAX_PIDS: u64 = (1 << 22) - 1;

pub(crate) struct Enforcement {
    pub(crate) limits: Limits,
    pub(crate) cgroup: Option<Cgroup>,
    pub(crate) task_rlimit: Option<u64>,
}

/// The limits that the caller set, with no defaults.
fn set_by_caller(spec: &Spec) -> Limits {
    fn value<T>(limit: Option<Limit<T>>) -> Option<T> {
        limit?.0
    }
    Limits {
        memory: value(spec.memory).map(|size| size.0),
        pids: value(spec.pids).map(|count| count.0),
        disk: value(spec.disk).map(|size| size.0),
        cpus: value(spec.cpus).map(|cores| cores.0),
        cpu_time: value(spec.cpu_time).map(|span| span.0),
        timeout: value(spec.timeout).map(|span| span.0),
        max_output: value(spec.max_output).map(|size| size.0),
    }
}

fn broken_rule(set: &Limits) -> Option<&'static str> {
    if set.memory.is_some_and(|bytes| bytes < 1 << 20) {
        Some("--memory must be at least 1M")
    } else if set.disk.is_some_and(|bytes| bytes < 4096) {
        Some("--disk must be at least 4K")
    } else if set.pids.is_some_and(|n| !(1..=MAX_PIDS).contains(&n)) {
        Some("--pids must be from 1 to 4194303")
    } else if set.cpus.is_some_and(|n| !(0.01..=1e5).contains(&n)) {
        Some("--cpus must be from 0.01 to 100000")
    } else if set.cpu_time == Some(Duration::ZERO) {
        Some("--cpu-time must be more than zero")
    } else if set.timeout == Some(Duration::ZERO) {
        Some("--timeout must be more than zero")
    } else {
        None
    }
}

/// The limits that the caller set, and the defaults for those that it left alone.
pub fn wanted(spec: &Spec) -> Result<Limits> {
    let set = set_by_caller(spec);
    if let Some(rule) = broken_rule(&set) {
        return Err(Error::invalid(format!(
            "{rule}; write \"none\" to lift the limit"
        )));
    }
    let default_disk = (spec.image.as_ref()).map_or(DEFAULT_DISK, |_| DEFAULT_DISK_IN_IMAGE);
    let default_disk = spec.uses(Layer::Namespaces).then_some(default_disk);
    Ok(Limits {
        memory: spec.memory.map_or(Some(DEFAULT_MEMORY), |_| set.memory),
        pids: (spec.pids.map_or(Some(DEFAULT_PIDS), |_| set.pids))
            .map(|pids| pids.max(LEAST_PIDS_OF_VM * u64::from(spec.vm))),
        disk: spec.disk.map_or(default_disk, |_| set.disk),
        ..set
    })
}

/// Whether `/proc` shows the processes that the supervisor has to watch without a cgroup.
pub(crate) fn can_watch() -> bool {
    // The kernel may lack these lists, and hidepid hides init as it does another user's process.
    Path::new("/proc/1/task/1/children").exists()
}

const BLIND: &str = "without a cgroup, that takes a /proc without hidepid and a kernel with \
                     CONFIG_PROC_CHILDREN; run \"hutch doctor\"";

/// The first of `limits` that the supervisor would have to watch, as its flag.
fn watched(limits: &Limits, cgroup: Option<&Cgroup>) -> Option<String> {
    let means = means(limits, cgroup, None);
    let ours = Some(Means::Supervisor);
    let memory = limits.memory.filter(|_| means.memory == ours);
    let cpu_time = limits.cpu_time.filter(|_| means.cpu_time == ours);
    (memory.map(|bytes| format!("--memory {}", ByteSize(bytes))))
        .or(cpu_time.map(|time| format!("--cpu-time {}", Span(time))))
}

fn counts_memory(cgroup: Option<&Cgroup>) -> bool {
    cgroup.is_some_and(|cgroup| cgroup.oom_watch().is_some())
}

pub(crate) fn means(
    limits: &Limits,
    cgroup: Option<&Cgroup>,
    task_rlimit: Option<u64>,
) -> LimitedBy {
    let cgroup_or = |other, has_it| if has_it { Means::Cgroup } else { other };
    let counts_time = || cgroup.and_then(Cgroup::cpu_time).is_some();
    LimitedBy {
        memory: (limits.memory).map(|_| cgroup_or(Means::Supervisor, counts_memory(cgroup))),
        pids: (limits.pids).map(|_| cgroup_or(Means::Rlimit, task_rlimit.is_none())),
        disk: limits.disk.map(|_| Means::Tmpfs),
        cpus: limits.cpus.map(|_| Means::Cgroup),
        cpu_time: (limits.cpu_time).map(|_| cgroup_or(Means::Supervisor, counts_time())),
        timeout: limits.timeout.map(|_| Means::Supervisor),
        max_output: limits.max_output.map(|_| Means::Supervisor),
    }
}

impl Resources {
    /// Whether a cgroup counts the sandbox's memory.
    pub fn counts_memory(&self) -> bool {
        counts_memory(self.cgroup.as_ref())
    }

    /// What enforces each of `limits` on this sandbox.
    pub fn means(&self, limits: &Limits) -> LimitedBy {
        let mut means = means(limits, self.cgroup.as_ref(), self.task_rlimit);
        if self.image.is_some() {
            means.disk = limits.disk.map(|_| Means::Supervisor);
        }
        means
    }
}

/// A cgroup that enforces all of `wanted`. The error says why there is none.
fn create_whole(id: &str, spec: &Spec, wanted: Limits) -> Result<Cgroup> {
    // A controller can only be used later if it is there from the start.
    let roomy = Limits {
        cpus: wanted.cpus.or((!spec.is_forked).then_some(f64::INFINITY)),
        cpu_time: Some(Duration::MAX),
        ..wanted
    };
    let create = |limits| Cgroup::create(id, &limits);
    let roomy = spec.is_changeable().then(|| create(roomy).ok());
    roomy.flatten().map_or_else(|| create(wanted), Ok)
}

/// A cgroup for the limits that the caller set, as the missing controller may be one that only a
/// default needs. Only a quota has no other means.
fn create_partial(id: &str, set: Limits) -> Result<Option<Cgroup>> {
    if set.memory.is_none() && set.cpus.is_none() && set.cpu_time.is_none() {
        return Ok(None);
    }
    let quota = Limits {
        cpus: set.cpus,
        ..Limits::default()
    };
    match (Cgroup::create(id, &Limits { pids: None, ..set }), set.cpus) {
        (Err(error), None) if error.kind() == ErrorKind::Unsupported => Ok(None),
        (Err(_), Some(cores)) => Cgroup::create(id, &quota).map(Some).map_err(|error| {
            let message = format!("--cpus {cores} needs a cgroup: {error}");
            Error::new(error.kind(), message)
        }),
        (created, _) => created.map(Some),
    }
}

pub(super) fn enforce(
    id: &str,
    spec: &Spec,
    mut limits: Limits,
    warnings: &mut Vec<String>,
) -> Result<Enforcement> {
    let set = set_by_caller(spec);
    if let (Some(cores), false) = (set.cpus, spec.uses(Layer::Cgroup)) {
        return Err(Error::invalid(format!(
            "--cpus {cores} contradicts --without cgroup, as nothing else can throttle; drop one \
             of them, or bound the work with --cpu-time"
        )));
    }
    let is_wanted = limits.memory.or(limits.pids).is_some()
        || limits.cpus.is_some()
        || limits.cpu_time.is_some();
    let whole = (is_wanted && spec.uses(Layer::Cgroup)).then(|| create_whole(id, spec, limits));
    let (cgroup, obstacle) = match whole.transpose() {
        Ok(None) => (None, None),
        Err(error) if error.kind() == ErrorKind::Unsupported => {
            (create_partial(id, set)?, Some(error))
        }
        created => {
            return Ok(Enforcement {
                limits,
                cgroup: created?,
                task_rlimit: None,
            });
        }
    };
    if watched(&limits, cgroup.as_ref()).is_some() && !can_watch() {
        if let Some(flag) = watched(&set, cgroup.as_ref()) {
            return Err(Error::unsupported(format!(
                "cannot enforce {flag}: {BLIND}"
            )));
        }
        warnings.push(format!("memory is not limited: {BLIND}"));
        limits.memory = None;
    }
    // The kernel counts RLIMIT_NPROC per user namespace, so only there is it the sandbox's own.
    if !spec.uses(Layer::Namespaces) && limits.pids.take().is_some() {
        if let Some(pids) = set.pids {
            return Err(Error::unsupported(format!(
                "--pids {pids} needs a cgroup under --without namespaces, and this run has none; \
                 drop it, or set the limit on the container"
            )));
        }
        warnings.extend(
            obstacle.map(|why| format!("tasks are not limited, for want of a cgroup: {why}")),
        );
    }
    Ok(Enforcement {
        task_rlimit: with_init(limits.pids),
        limits,
        cgroup,
    })
}
