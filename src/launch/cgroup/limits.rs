//! The limits that a cgroup enforces, and how each is written on v1 and v2.
//! A limit that the kernel did not take is an error.

use std::{
    error::Error as _,
    io,
    path::{Path, PathBuf},
};

use cgroups_rs::fs::{
    MaxValue, cpu::CpuController, error::Error as ControllerError, memory::MemController,
    pid::PidController,
};
use nix::{errno::Errno, sys::sysinfo::sysinfo};

use super::hierarchy::Version;
use crate::{
    error::{Cannot, Error, Result},
    outcome::Limits,
};

const CPU_PERIOD_MICROS: u64 = 100_000;
/// The kernel's least quota is a millisecond in each period.
const FEWEST_CPUS: f64 = 0.01;
/// More than any host has, and within what the kernel takes as a quota.
const MOST_CPUS: f64 = 1e6;
/// The kernel never has more tasks than this, and rejects a higher limit.
const MOST_TASKS: u64 = 1 << 22;

/// init counts as a task, and the caller's number is for the command's own.
pub(crate) fn with_init(pids: Option<u64>) -> Option<u64> {
    pids.map(|pids| pids.saturating_add(1))
}

/// The controllers that `limits` need. On v1, counting CPU time costs one more hierarchy.
pub(super) fn controllers(limits: &Limits, version: Version) -> Vec<&'static str> {
    let controllers = [
        limits.memory.map(|_| "memory"),
        limits.pids.map(|_| "pids"),
        limits.cpus.map(|_| "cpu"),
        (limits.cpu_time.is_some() && version == Version::V1).then_some("cpuacct"),
    ];
    controllers.into_iter().flatten().collect()
}

pub(super) fn check(limits: &Limits) -> Result<()> {
    match limits.cpus {
        Some(cpus) if cpus.is_nan() || cpus < FEWEST_CPUS => Err(Error::invalid(
            "the CPU share is less than the kernel can enforce; ask for at least 0.01",
        )),
        _ => Ok(()),
    }
}

/// Writes or lifts the limit that belongs to `controller`.
pub(super) fn apply(limits: &Limits, controller: &str, folder: &Path, v2: bool) -> Result<()> {
    match controller {
        "memory" => limit_memory(folder, v2, memory_bytes(limits)),
        "pids" => limit_tasks(folder, v2, with_init(limits.pids).unwrap_or(MOST_TASKS)),
        "cpu" => limit_cpus(folder, v2, limits.cpus.unwrap_or(f64::INFINITY)),
        _ => Ok(()),
    }
}

/// v1 keeps the sum with swap above the memory limit, so that is raised first.
pub(super) fn make_way_on_v1(limits: &Limits, folder: &Path) {
    let memory = MemController::new(folder.to_owned(), PathBuf::new(), false);
    // This fails when both are to go down.
    let _ = memory.set_memswap_limit(memory_bytes(limits));
}

fn memory_bytes(limits: &Limits) -> i64 {
    let bytes = limits.memory.and_then(|bytes| bytes.try_into().ok());
    bytes.unwrap_or(i64::MAX)
}

fn limit_memory(folder: &Path, v2: bool, bytes: i64) -> Result<()> {
    let memory = MemController::new(folder.to_owned(), PathBuf::new(), v2);
    let limited = memory.set_limit(bytes).map_err(errno_of);
    limited.cannot(format_args!("limit the memory of {}", folder.display()))?;
    // v1 limits the sum of memory and swap. v2 limits swap apart, so it gets none.
    let (file, swap) = match v2 {
        true => ("memory.swap.max", 0),
        false => ("memory.memsw.limit_in_bytes", bytes),
    };
    match memory.set_memswap_limit(swap).map_err(errno_of) {
        Err(_) if folder.join(file).try_exists().is_ok_and(|exists| !exists) => {
            let host = sysinfo().cannot("learn whether this host has swap")?;
            match host.swap_total() {
                0 => Ok(()),
                _ => Err(Error::unsupported(
                    "the memory controller does not count this host's swap; \
                     boot with swapaccount=1 or turn swap off",
                )),
            }
        }
        limited => limited.cannot(format_args!("limit the swap of {}", folder.display())),
    }
}

fn limit_tasks(folder: &Path, v2: bool, tasks: u64) -> Result<()> {
    PidController::new(folder.to_owned(), PathBuf::new(), v2)
        .set_pid_max(MaxValue::Value(tasks.min(MOST_TASKS) as i64))
        .map_err(errno_of)
        .cannot(format_args!("limit the tasks of {}", folder.display()))
}

fn limit_cpus(folder: &Path, v2: bool, cpus: f64) -> Result<()> {
    let quota = match cpus.is_finite() {
        true => (cpus.min(MOST_CPUS) * CPU_PERIOD_MICROS as f64).round() as i64,
        false => -1,
    };
    let cpu = CpuController::new(folder.to_owned(), PathBuf::new(), v2);
    let limited = cpu.set_cfs_quota_and_period(Some(quota), Some(CPU_PERIOD_MICROS));
    let file = if v2 { "cpu.max" } else { "cpu.cfs_quota_us" };
    match limited.map_err(errno_of) {
        // The quota is in range, so v1 is saying that an ancestor's is smaller. That one binds.
        Err(Errno::EINVAL) if !v2 => Ok(()),
        Err(_) if !folder.join(file).exists() => Err(Error::unsupported(
            "the cpu controller has no quotas; use a kernel with CONFIG_CFS_BANDWIDTH",
        )),
        limited => limited.cannot(format_args!("limit the CPU share of {}", folder.display())),
    }
}

fn errno_of(error: ControllerError) -> Errno {
    let source = error.source().and_then(|source| source.downcast_ref());
    source
        .and_then(io::Error::raw_os_error)
        .map_or(Errno::EIO, Errno::from_raw)
}
