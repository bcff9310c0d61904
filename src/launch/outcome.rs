//! How a sandbox ended and what was enforced on it. As JSON, this is the `--report` format.

use std::time::Duration;

use serde::{Deserialize, Serialize};

const REPORT_VERSION: u32 = 1;

/// How a sandbox ended.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Outcome {
    version: u32,
    /// The sandbox's random id.
    pub id: String,
    /// What ended it.
    pub status: Status,
    /// The command's exit code, if it exited by itself.
    pub exit_code: Option<i32>,
    /// The signal that ended the command, if one did.
    pub signal: Option<i32>,
    /// Milliseconds from the launch to the end.
    pub wall_ms: f64,
    /// CPU milliseconds of all its processes, where that is known.
    pub cpu_ms: Option<f64>,
    /// The most memory that it held at once. Without a cgroup, the most that was seen.
    pub peak_memory_bytes: Option<u64>,
    /// What the caller should know, such as a default limit that this host can't enforce.
    #[serde(serialize_with = "crate::error::as_escaped")]
    pub warnings: Vec<String>,
    /// The protections that were in force.
    pub enforced: Enforced,
    /// A fault of the sandbox that spoils the run, such as output that could not be written.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// The hash of its last record in the audit log. Kept elsewhere, it
    /// proves later that the log is whole.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub audit_head: Option<String>,
    /// How many warnings, after the plan's, were shown as they happened.
    #[serde(skip)]
    #[doc(hidden)]
    pub echoed: usize,
    /// The end of the output that was relayed, for a hint after a failure.
    #[serde(skip)]
    #[doc(hidden)]
    pub last_output: Vec<u8>,
}

/// What ended a sandbox.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Status {
    /// The command exited by itself.
    Exited,
    /// A signal ended the command.
    Signaled,
    /// The wall time ran out.
    Timeout,
    /// The CPU time ran out.
    CpuTime,
    /// The memory limit was reached.
    Memory,
    /// The output limit was passed.
    Output,
    /// The changes in a workspace passed the disk limit.
    Disk,
    /// The audit log could not be written.
    AuditFailed,
    /// The command never ran. The library reports this as an [`Error`](crate::Error) instead.
    SetupFailed,
}

/// The protections that were in force. `None` means not enforced.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Enforced {
    /// Whether the sandbox had namespaces of its own.
    pub namespaces: bool,
    /// The Landlock ABI version that was in force.
    pub landlock_abi: Option<u32>,
    /// The seccomp profile's name or path.
    pub seccomp: Option<String>,
    /// `Some(false)` if an option would have held system calls, and the host lets none be held.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub held_calls: Option<bool>,
    /// The cgroup version: `v1` or `v2`.
    pub cgroup: Option<&'static str>,
    /// The policy's file or URL.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub policy: Option<String>,
    /// The digest of the container image that was the root.
    pub image: Option<String>,
    /// What ran a microVM around the command: `kvm` or `emulated`.
    pub vm: Option<&'static str>,
    /// The resource limits.
    pub limits: Limits,
    /// What enforced each of them.
    pub limited_by: LimitedBy,
}

/// What enforces a limit.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Means {
    /// The sandbox's cgroup.
    Cgroup,
    /// The supervisor, which measures from outside.
    Supervisor,
    /// A resource limit of each process.
    Rlimit,
    /// The size of the scratch space's file system.
    Tmpfs,
}

/// What enforced each of the [`Limits`]. `None` means unlimited.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct LimitedBy {
    /// For memory.
    pub memory: Option<Means>,
    /// For processes and threads.
    pub pids: Option<Means>,
    /// For scratch space.
    pub disk: Option<Means>,
    /// For the CPU quota.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpus: Option<Means>,
    /// For CPU time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_time: Option<Means>,
    /// For wall time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Means>,
    /// For output.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_output: Option<Means>,
}

/// The resource limits that were in force. `None` means unlimited.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Limits {
    /// Bytes of memory and swap.
    pub memory: Option<u64>,
    /// Processes and threads.
    pub pids: Option<u64>,
    /// Bytes of scratch space, and of changes to copy-on-write folders.
    pub disk: Option<u64>,
    /// The CPU quota, in cores.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpus: Option<f64>,
    /// CPU time.
    #[serde(rename = "cpu_time_ms", serialize_with = "as_milliseconds")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_time: Option<Duration>,
    /// Wall time.
    #[serde(rename = "timeout_ms", serialize_with = "as_milliseconds")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Duration>,
    /// Bytes of standard output and error.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_output: Option<u64>,
}

pub fn milliseconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1000.0
}

fn as_milliseconds<S: serde::Serializer>(
    time: &Option<Duration>,
    to: S,
) -> Result<S::Ok, S::Error> {
    time.map(milliseconds).serialize(to)
}

impl Outcome {
    #[doc(hidden)]
    pub fn new(id: String, status: Status) -> Self {
        Self {
            version: REPORT_VERSION,
            id,
            status,
            exit_code: None,
            signal: None,
            wall_ms: 0.0,
            cpu_ms: None,
            peak_memory_bytes: None,
            warnings: Vec::new(),
            enforced: Enforced::default(),
            error: None,
            audit_head: None,
            echoed: 0,
            last_output: Vec::new(),
        }
    }

    /// Whether the command exited by itself with code 0, and nothing was lost.
    pub fn success(&self) -> bool {
        self.exit_status() == 0
    }

    /// The status that the `hutch` command exits with.
    pub fn exit_status(&self) -> u8 {
        exit_status(
            self.status,
            self.exit_code,
            self.signal,
            self.error.is_some(),
        )
    }
}

pub fn exit_status(
    status: Status,
    exit_code: Option<i32>,
    signal: Option<i32>,
    has_fault: bool,
) -> u8 {
    match status {
        Status::Exited if exit_code == Some(0) && has_fault => 125,
        Status::Exited => exit_code.unwrap_or_default() as u8,
        Status::Signaled => 128 + signal.unwrap_or_default() as u8,
        Status::Timeout => 124,
        Status::CpuTime | Status::Memory | Status::Output | Status::Disk => 137,
        Status::AuditFailed | Status::SetupFailed => 125,
    }
}

/// The exit code and the signal in a wait status.
pub fn decode(wait_status: i32) -> (Option<i32>, Option<i32>) {
    (
        libc::WIFEXITED(wait_status).then(|| libc::WEXITSTATUS(wait_status)),
        libc::WIFSIGNALED(wait_status).then(|| libc::WTERMSIG(wait_status)),
    )
}
