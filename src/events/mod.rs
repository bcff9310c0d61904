//! What happens in a sandbox, as the audit log stores it and a trace shows it. Text that comes from
//! inside is untrusted, and no event holds the value of an environment variable.

pub(crate) mod bus;
mod context;
mod labels;
pub(crate) mod log;
pub(crate) mod trace;

use std::ffi::OsStr;

use launch::{
    Limits, Outcome, Status,
    spec::{ByteSize, Span},
    text,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub(crate) use self::{context::Context, labels::labels};

#[derive(Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub(crate) enum Event {
    /// The first event of a sandbox.
    Start {
        name: Option<String>,
        /// Empty for a live sandbox.
        argv: Vec<String>,
        cwd: String,
        /// The options as a config file would spell them, with only the names of variables.
        options: Value,
        enforced: Value,
    },
    /// A command or cell was sent through hutch. `number` counts both, from 1.
    Command {
        number: u64,
        argv: Vec<String>,
        /// Only if the client has named one.
        #[serde(skip_serializing_if = "Option::is_none")]
        user: Option<String>,
        /// A helper of the client's own, such as the SDK's interpreter.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        internal: bool,
        /// The span that asked for it.
        #[serde(skip)]
        caller: Option<Context>,
    },
    Cell {
        number: u64,
        code: String,
        #[serde(skip)]
        caller: Option<Context>,
    },
    Finished(JobEnd),
    /// A process inside executes a program.
    Exec {
        #[serde(flatten)]
        file: FileUse,
        argv: Vec<String>,
    },
    Open {
        #[serde(flatten)]
        file: FileUse,
        write: bool,
    },
    /// `change` is `create`, `remove` or `modify`, or `rename_from` or `link_from` followed by the
    /// matching `_to`.
    FileChange {
        #[serde(flatten)]
        file: FileUse,
        change: String,
    },
    /// A thread has been refused this call for the `count`th time: 1, 10, 100 and so on.
    DeniedSyscall {
        pid: u32,
        syscall: String,
        errno: String,
        count: u64,
    },
    /// A connection is about to leave the host. The `Connection` with its number tells the rest.
    Connect {
        number: u64,
        host: String,
        port: u16,
    },
    Connection(ConnectionEnd),
    HttpRequest(HttpRequest),
    Decision(Decision),
    /// A policy was loaded, or rejected.
    Policy {
        source: String,
        revision: Option<String>,
        error: Option<String>,
    },
    Approval(Approval),
    /// `kind` is the option's config key.
    Grant {
        kind: String,
        target: String,
        seconds: Option<f64>,
    },
    Revoke {
        target: String,
        expired: bool,
    },
    Snapshot {
        mark: u64,
    },
    Rollback {
        mark: u64,
    },
    /// The root was saved as an image.
    Commit {
        image: String,
        digest: String,
    },
    /// Changes are about to be written to the host: those at and below `paths`, or all.
    Applying {
        paths: Vec<String>,
    },
    /// What was written. A long list takes several events.
    Apply {
        paths: Vec<String>,
        error: Option<String>,
    },
    /// A grant, rollback or change of a limit that was recorded has not taken effect.
    Failed {
        action: String,
        error: String,
    },
    /// A limit struck, or was changed. `value` is spelled as in a config file.
    Limit {
        limit: String,
        value: Value,
        struck: bool,
    },
    /// So many events of one kind were not recorded, because they came too fast.
    Dropped {
        kind: String,
        count: u64,
    },
    /// The last event of a sandbox.
    Exit(SandboxEnd),
}

/// The end of the command or cell with this number.
#[derive(Serialize, Deserialize)]
pub(crate) struct JobEnd {
    pub(crate) number: u64,
    pub(crate) status: Status,
    pub(crate) exit_code: Option<i32>,
    pub(crate) error: Option<String>,
    /// Whether it is only a guest's word.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) advisory: bool,
}

/// A path that a process names. It is empty if the process's memory can't be read.
#[derive(Serialize, Deserialize)]
pub(crate) struct FileUse {
    pub(crate) pid: u32,
    pub(crate) path: String,
    /// Where its links lead.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) target: Option<String>,
}

/// A connection has ended, or was refused. Without a port, it was the look-up of a name.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct ConnectionEnd {
    /// `None` if no `Connect` came before it.
    pub(crate) number: Option<u64>,
    pub(crate) host: String,
    pub(crate) port: Option<u16>,
    pub(crate) refused: Option<String>,
    pub(crate) sent_bytes: u64,
    pub(crate) received_bytes: u64,
    pub(crate) wall_ms: f64,
}

/// A request to a host with a secret or a rule is about to go out, or was refused.
#[derive(Serialize, Deserialize)]
pub(crate) struct HttpRequest {
    /// That of its connection.
    pub(crate) number: Option<u64>,
    pub(crate) host: String,
    pub(crate) port: u16,
    pub(crate) method: String,
    /// Without the query, which often holds a token.
    pub(crate) path: String,
    /// The names of those that it carries.
    pub(crate) secrets: Vec<String>,
    pub(crate) refused: Option<String>,
}

/// A policy's verdict, under the names of OPA's decision log.
#[derive(Serialize, Deserialize)]
pub(crate) struct Decision {
    pub(crate) decision_id: String,
    pub(crate) path: String,
    pub(crate) input: Value,
    pub(crate) result: Value,
    pub(crate) metrics: Value,
    pub(crate) error: Option<String>,
}

/// The answer to a held request. `by` is `None` if nobody gave one in time.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Approval {
    pub(crate) request: u64,
    pub(crate) input: Value,
    pub(crate) approved: bool,
    pub(crate) by: Option<String>,
    pub(crate) seconds: Option<f64>,
    /// An earlier answer for a time covers the request.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) repeated: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct SandboxEnd {
    status: Status,
    exit_code: Option<i32>,
    signal: Option<i32>,
    wall_ms: f64,
    cpu_ms: Option<f64>,
    peak_memory_bytes: Option<u64>,
    error: Option<String>,
    /// Whether it is only a guest's word.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    advisory: bool,
}

/// The others are verdicts of the supervisor's.
fn is_commands_own(status: Status) -> bool {
    matches!(status, Status::Exited | Status::Signaled | Status::Memory)
}

impl Event {
    pub(crate) fn exit(outcome: &Outcome) -> Self {
        Self::Exit(SandboxEnd {
            advisory: outcome.enforced.vm.is_some() && is_commands_own(outcome.status),
            status: outcome.status,
            exit_code: outcome.exit_code,
            signal: outcome.signal,
            wall_ms: outcome.wall_ms,
            cpu_ms: outcome.cpu_ms,
            peak_memory_bytes: outcome.peak_memory_bytes,
            error: outcome.error.clone(),
        })
    }

    /// The limit that `status` stands for, if it is one.
    pub(crate) fn struck(status: Status, limits: &Limits) -> Option<Self> {
        let size = |bytes: Option<u64>| bytes.map(|bytes| ByteSize(bytes).to_string());
        let time = |time: Option<_>| time.map(|time| Span(time).to_string());
        let (limit, value) = match status {
            Status::Timeout => ("timeout", time(limits.timeout)),
            Status::CpuTime => ("cpu_time", time(limits.cpu_time)),
            Status::Memory => ("memory", size(limits.memory)),
            Status::Output => ("max_output", size(limits.max_output)),
            Status::Disk => ("disk", size(limits.disk)),
            _ => return None,
        };
        Some(Self::Limit {
            limit: limit.into(),
            value: json!(value),
            struck: true,
        })
    }
}

pub(crate) fn words(argv: &[impl AsRef<OsStr>]) -> Vec<String> {
    argv.iter().map(text).collect()
}
