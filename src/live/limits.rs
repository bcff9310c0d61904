//! Changes the limits of a running sandbox.

use launch::{
    cgroup,
    error::{Error, Result},
    outcome::Limits,
    plan::{
        Resources,
        limits::{wanted, with_init},
    },
    spec::Spec,
};

/// Sets the limits that `spec` names on a running sandbox. `limits` follows each change that is made.
/// `memory_in_use` is for a sandbox whose memory no cgroup counts.
pub(super) fn change(
    resources: &Resources,
    limits: &mut Limits,
    spec: &Spec,
    memory_in_use: impl FnOnce() -> u64,
) -> Result<()> {
    let new = wanted(spec)?;
    let cgroup = || {
        resources.cgroup.as_ref().ok_or_else(|| {
            Error::unsupported(
                "this sandbox has no cgroup, so --pids and --cpus can't change; run \"hutch doctor\"",
            )
        })
    };
    if spec.pids.is_some() || spec.cpus.is_some() {
        cgroup()?;
    }
    let none = cgroup::Limits::default();
    if spec.memory.is_some() && !resources.counts_memory() {
        let used = memory_in_use();
        if new.memory.is_some_and(|bytes| bytes < used) {
            return Err(Error::invalid(format!(
                "the sandbox uses {} MiB of memory, which is more than that; free some first",
                used.div_ceil(1 << 20)
            )));
        }
        limits.memory = new.memory;
    } else if spec.memory.is_some() {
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
