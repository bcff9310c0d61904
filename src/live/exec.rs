//! What a client asks of a command, and what it is told of that command's end.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use launch::{Error, Result, Status, milliseconds};
use serde::{Deserialize, Serialize};

/// A command as a client asks for it.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Exec {
    pub(crate) argv: Vec<String>,
    pub(crate) env: Option<BTreeMap<String, String>>,
    pub(crate) cwd: Option<PathBuf>,
    /// Who runs it in an image, if not the sandbox's own user.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) user: Option<String>,
    /// In seconds.
    pub(crate) timeout: Option<f64>,
    /// A helper of the client's own, which is not put to the policy.
    #[serde(default)]
    pub(crate) internal: bool,
    /// It shares what pip installs with the cells.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) pip_layer: bool,
    /// It is a notebook's, which in a forked pool is a template or its fork.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) interpreter: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) traceparent: Option<String>,
    /// Whether `input` requests follow.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) more: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) terminal: Option<Size>,
    /// The name under which it outlasts its client.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) shared: Option<String>,
    /// The server made its descriptors, which go in as they are, and counts its output.
    #[serde(skip)]
    pub(crate) has_own_streams: bool,
    /// What the audit log shows in place of `argv`.
    #[serde(skip)]
    pub(crate) logged_as: Option<Vec<String>>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Size {
    pub(crate) rows: u16,
    pub(crate) columns: u16,
}

/// A time that a client has given. `name` is for the error.
pub(crate) fn duration(seconds: Option<f64>, name: &str) -> Result<Option<Duration>> {
    let positive = |seconds| {
        (Duration::try_from_secs_f64(seconds)
            .ok()
            .filter(|it| !it.is_zero()))
        .ok_or_else(|| Error::invalid(format!("{name} must be more than zero seconds")))
    };
    seconds.map(positive).transpose()
}

/// How a command ended. The sandbox goes on.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct JobOutcome {
    pub(crate) status: Status,
    pub(crate) exit_code: Option<i32>,
    pub(crate) signal: Option<i32>,
    pub(crate) wall_ms: f64,
    pub(crate) cpu_ms: Option<f64>,
    pub(crate) error: Option<String>,
}

impl JobOutcome {
    pub(crate) fn never_started(status: Status, signal: Option<i32>, waited: Duration) -> Self {
        Self {
            status,
            exit_code: None,
            signal,
            wall_ms: milliseconds(waited),
            cpu_ms: None,
            error: None,
        }
    }

    pub(crate) fn exit_status(&self) -> u8 {
        let has_failed = self.error.is_some();
        launch::exit_status(self.status, self.exit_code, self.signal, has_failed)
    }
}
