//! Which limits apply and what enforces them. A limit that the caller set is enforced or refused;
//! a default that this host can't enforce becomes a warning.

use crate::{
    cgroup::{self, Cgroup},
    error::{Error, ErrorKind, Result},
    outcome::Limits,
    spec::{ByteSize, Layer, Limit, Span, Spec},
};

const DEFAULT_MEMORY: u64 = 2 << 30;
const DEFAULT_PIDS: u64 = 1024;
const DEFAULT_DISK: u64 = 1 << 30;

/// The kernel's most, less one for init.
const MAX_PIDS: u64 = (1 << 22) - 1;

pub(super) struct Enforcement {
    pub(super) limits: Limits,
    pub(super) cgroup: Option<Cgroup>,
    pub(super) task_rlimit: Option<u64>,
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

pub(super) fn wanted(spec: &Spec) -> Result<Limits> {
    let set = set_by_caller(spec);
    let out_of_range = [
        (
            set.memory.is_some_and(|bytes| bytes < 1 << 20),
            "--memory must be at least 1M",
        ),
        (
            set.disk.is_some_and(|bytes| bytes < 4096),
            "--disk must be at least 4K",
        ),
        (
            set.pids.is_some_and(|n| !(1..=MAX_PIDS).contains(&n)),
            "--pids must be from 1 to 4194303",
        ),
        (
            set.cpus.is_some_and(|n| !(0.01..=1e5).contains(&n)),
            "--cpus must be from 0.01 to 100000",
        ),
        (
            set.cpu_time.is_some_and(|time| time.is_zero()),
            "--cpu-time must be more than zero",
        ),
        (
            set.timeout.is_some_and(|time| time.is_zero()),
            "--timeout must be more than zero",
        ),
    ];
    if let Some((_, rule)) = out_of_range.iter().find(|(broken, _)| *broken) {
        return Err(Error::invalid(format!(
            "{rule}; write \"none\" to lift the limit"
        )));
    }
    let cgroup = spec.uses(Layer::Cgroup);
    Ok(Limits {
        memory: set
            .memory
            .or((cgroup && spec.memory.is_none()).then_some(DEFAULT_MEMORY)),
        pids: set
            .pids
            .or((cgroup && spec.pids.is_none()).then_some(DEFAULT_PIDS)),
        disk: set
            .disk
            .or((spec.disk.is_none() && spec.uses(Layer::Namespaces)).then_some(DEFAULT_DISK)),
        ..set
    })
}

/// The first of `limits` that nothing but a cgroup can enforce, as its flag.
fn needing_cgroup(limits: &Limits) -> Option<String> {
    (limits
        .memory
        .map(|bytes| format!("--memory {}", ByteSize(bytes))))
    .or(limits.cpus.map(|cores| format!("--cpus {cores}")))
    .or(limits
        .cpu_time
        .map(|time| format!("--cpu-time {}", Span(time))))
}

/// init counts as a task, and the caller's number is for the command's own.
fn with_init(pids: Option<u64>) -> Option<u64> {
    pids.map(|pids| pids + 1)
}

fn create(id: &str, limits: &Limits) -> Result<Cgroup> {
    let limits = cgroup::Limits {
        memory: limits.memory,
        pids: with_init(limits.pids),
        cpus: limits.cpus,
        count_cpu_time: limits.cpu_time.is_some(),
    };
    Cgroup::create(id, &limits)
}

pub(super) fn enforce(
    id: &str,
    spec: &Spec,
    wanted: Limits,
    warnings: &mut Vec<String>,
) -> Result<Enforcement> {
    // The kernel counts RLIMIT_NPROC for each user namespace, so it can limit tasks by itself.
    let set = set_by_caller(spec);
    let has_rlimit = spec.uses(Layer::Namespaces);
    let by_rlimit = |limits: Limits, cgroup| {
        if let (Some(pids), false) = (set.pids, has_rlimit) {
            return Err(Error::unsupported(format!(
                "--pids {pids} needs a cgroup under --without namespaces, and this run has none; \
                 drop it, or set the limit on the container"
            )));
        }
        let pids = limits.pids.filter(|_| has_rlimit);
        Ok(Enforcement {
            task_rlimit: with_init(pids),
            limits: Limits { pids, ..limits },
            cgroup,
        })
    };
    let required = needing_cgroup(&set);
    if let (Some(flag), false) = (&required, spec.uses(Layer::Cgroup)) {
        return Err(Error::invalid(format!(
            "{flag} contradicts --without cgroup; drop one of them"
        )));
    }
    if !spec.uses(Layer::Cgroup) || (needing_cgroup(&wanted).is_none() && wanted.pids.is_none()) {
        return by_rlimit(wanted, None);
    }
    // A quota can only be set later if the controller is there from the start.
    let with_cpus = Limits {
        cpus: wanted.cpus.or(Some(f64::INFINITY)),
        ..wanted
    };
    let roomy =
        (spec.is_changeable() && wanted.cpus.is_none()).then(|| create(id, &with_cpus).ok());
    let obstacle = match roomy.flatten().map_or_else(|| create(id, &wanted), Ok) {
        Err(error) if error.kind() == ErrorKind::Unsupported => error,
        created => {
            return Ok(Enforcement {
                limits: wanted,
                cgroup: Some(created?),
                task_rlimit: None,
            });
        }
    };
    // The missing controller may be one that only a default needs.
    let cgroup = required.map(|flag| {
        create(id, &Limits { pids: None, ..set })
            .map_err(|error| Error::new(error.kind(), format!("{flag} needs a cgroup: {error}")))
    });
    let cgroup = cgroup.transpose()?;
    let unlimited = match (
        wanted.memory != set.memory,
        wanted.pids.is_some() && !has_rlimit,
    ) {
        (true, true) => Some("memory and tasks are"),
        (true, false) => Some("memory is"),
        (false, true) => Some("tasks are"),
        (false, false) => None,
    };
    warnings.extend(
        unlimited.map(|what| format!("{what} not limited, for want of a cgroup: {obstacle}")),
    );
    let memory = set.memory;
    by_rlimit(Limits { memory, ..wanted }, cgroup)
}

/// Sets the limits that `spec` names on a running sandbox. `limits` follows each change that is made.
pub(crate) fn change(cgroup: Option<&Cgroup>, limits: &mut Limits, spec: &Spec) -> Result<()> {
    let new = wanted(spec)?;
    let cgroup = || {
        cgroup.ok_or_else(|| {
            Error::unsupported(
                "this sandbox has no cgroup, so its limits can't change; run \"hutch doctor\"",
            )
        })
    };
    let none = cgroup::Limits::default();
    if spec.memory.is_some() {
        cgroup()?.change(
            "memory",
            &cgroup::Limits {
                memory: new.memory.or(Some(u64::MAX)),
                ..none
            },
        )?;
        limits.memory = new.memory;
    }
    if spec.pids.is_some() {
        cgroup()?.change(
            "pids",
            &cgroup::Limits {
                pids: with_init(new.pids).or(Some(u64::MAX)),
                ..none
            },
        )?;
        limits.pids = new.pids;
    }
    if spec.cpus.is_some() {
        cgroup()?.change(
            "cpu",
            &cgroup::Limits {
                cpus: new.cpus.or(Some(f64::INFINITY)),
                ..none
            },
        )?;
        limits.cpus = new.cpus;
    }
    if spec.cpu_time.is_some() {
        limits.cpu_time = new.cpu_time;
    }
    if spec.timeout.is_some() {
        limits.timeout = new.timeout;
    }
    Ok(())
}
