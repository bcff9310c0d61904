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
use crate::error::{Cannot, Error, Result};

const CPU_PERIOD_MICROS: u64 = 100_000;
/// The kernel's least quota is a millisecond in each period.
const FEWEST_CPUS: f64 = 0.01;
/// More than any host has, and within what the kernel takes as a quota.
const MOST_CPUS: f64 = 1e6;
/// The kernel never has more tasks than this, and rejects a higher limit.
const MOST_TASKS: u64 = 1 << 22;

/// What a cgroup is to enforce and count. `None` is no limit.
#[derive(Debug, Clone, Copy, Default)]
pub struct Limits {
    /// Bytes of memory and swap together.
    pub memory: Option<u64>,
    /// Processes and threads, init included.
    pub pids: Option<u64>,
    /// CPU time for each unit of wall time.
    pub cpus: Option<f64>,
    /// Whether `Cgroup::cpu_time` must answer. On v1 that costs one more hierarchy.
    pub count_cpu_time: bool,
}

impl Limits {
    pub(super) fn check(&self) -> Result<()> {
        match self.cpus {
            Some(cpus) if cpus.is_nan() || cpus < FEWEST_CPUS => Err(Error::invalid(
                "the CPU share is less than the kernel can enforce; ask for at least 0.01",
            )),
            _ => Ok(()),
        }
    }

    pub(super) fn controllers(&self, version: Version) -> Vec<&'static str> {
        let controllers = [
            self.memory.map(|_| "memory"),
            self.pids.map(|_| "pids"),
            self.cpus.map(|_| "cpu"),
            (self.count_cpu_time && version == Version::V1).then_some("cpuacct"),
        ];
        controllers.into_iter().flatten().collect()
    }

    /// Writes the limit that belongs to `controller`.
    pub(super) fn apply(&self, controller: &str, folder: &Path, version: Version) -> Result<()> {
        let v2 = version == Version::V2;
        match (controller, self.memory, self.pids, self.cpus) {
            ("memory", Some(bytes), _, _) => limit_memory(folder, v2, bytes),
            ("pids", _, Some(tasks), _) => limit_tasks(folder, v2, tasks),
            ("cpu", _, _, Some(cpus)) => limit_cpus(folder, v2, cpus),
            _ => Ok(()),
        }
    }
}

/// Prepares a new memory limit on a cgroup that has `used` bytes.
pub(super) fn make_way(
    folder: &Path,
    version: Version,
    bytes: u64,
    used: Option<u64>,
) -> Result<()> {
    // v2 would kill to get below it, and v1 would fail half way.
    if let Some(used) = used.filter(|&used| used > bytes) {
        return Err(Error::invalid(format!(
            "the sandbox uses {} MiB of memory, which is more than that; free some first",
            used.div_ceil(1 << 20)
        )));
    }
    if version == Version::V1 {
        // v1 keeps the sum with swap above the memory limit. This fails when both are to go down.
        let memory = MemController::new(folder.to_owned(), PathBuf::new(), false);
        let _ = memory.set_memswap_limit(i64::try_from(bytes).unwrap_or(i64::MAX));
    }
    Ok(())
}

fn limit_memory(folder: &Path, v2: bool, bytes: u64) -> Result<()> {
    let memory = MemController::new(folder.to_owned(), PathBuf::new(), v2);
    let bytes = i64::try_from(bytes).unwrap_or(i64::MAX);
    let limited = memory.set_limit(bytes).map_err(errno_of);
    limited.cannot(format_args!("limit the memory of {}", folder.display()))?;
    // v1 limits the sum of memory and swap. v2 limits swap apart, so it gets none.
    let (file, swap) = match v2 {
        true => ("memory.swap.max", 0),
        false => ("memory.memsw.limit_in_bytes", bytes),
    };
    match memory.set_memswap_limit(swap).map_err(errno_of) {
        Err(_) if folder.join(file).try_exists().is_ok_and(|exists| !exists) => {
            match sysinfo()
                .cannot("learn whether this host has swap")?
                .swap_total()
            {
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
    match limited.map_err(errno_of) {
        // The quota is in range, so v1 is saying that an ancestor's is smaller. That one binds.
        Err(Errno::EINVAL) if !v2 => Ok(()),
        Err(_)
            if !folder
                .join(if v2 { "cpu.max" } else { "cpu.cfs_quota_us" })
                .exists() =>
        {
            Err(Error::unsupported(
                "the cpu controller has no quotas; use a kernel with CONFIG_CFS_BANDWIDTH",
            ))
        }
        limited => limited.cannot(format_args!("limit the CPU share of {}", folder.display())),
    }
}

fn errno_of(error: ControllerError) -> Errno {
    let source = error.source().and_then(|source| source.downcast_ref());
    source
        .and_then(io::Error::raw_os_error)
        .map_or(Errno::EIO, Errno::from_raw)
}
