//! The requests and replies of the control protocol.

use std::{collections::BTreeMap, path::PathBuf};

use isolate::Target;
use launch::{
    Error, ErrorKind, Result, Status,
    spec::{ByteSize, Cores, Count, Limit, Secret, Span, Spec},
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    connection::MAX_BYTES,
    files::{Entry, FileCall, FileError},
    notebook::{CellDone, NotebookOptions, RunCell},
    shared::Order,
    store,
};
use crate::{
    files::workspace::apply::Applied,
    live::{
        ApplyOptions, DiffOptions, Exec, JobLimits, JobOutcome, Listed, NewGrant, Resource,
        Revoked, RolledBack, Size, Usage, duration,
    },
    net::{grants::NetGrant, publish::Publication},
    policy::{self, HeldRequest},
};

pub(super) const VERSION: u64 = 1;
const NAME_ONE: &str = "name one path or one host, or one rule, secret or port";

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "op", rename_all = "snake_case")]
pub(crate) enum Request {
    Info,
    Terminal,
    /// Between the supervisors of a forked pool.
    Template,
    Exec(Exec),
    Signal {
        signal: i32,
        target: Target,
    },
    Kill,
    Input,
    CloseInput,
    CloseOutput {
        stream: Stream,
    },
    Resize(Size),
    Shared,
    Follow {
        shared: String,
    },
    Order {
        shared: String,
        order: Order,
    },
    Store(store::Access),
    File(FileCall),
    Entry(Entry),
    Grant(Grant),
    Revoke(Revoke),
    Limit(NewLimits),
    Measure(JobLimits),
    Usage,
    Notes,
    Snapshot(Snapshot),
    Rollback(Rollback),
    Forget {
        mark: Option<u64>,
        key: Option<String>,
    },
    Commit {
        image: String,
    },
    Diff(DiffOptions),
    Apply(ApplyOptions),
    Pending(Pending),
    Answer(AnswerRequest),
    Permit {
        argv: Vec<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        user: Option<String>,
    },
    User {
        user: Option<String>,
    },
    Cell {
        code: String,
        traceparent: Option<String>,
    },
    CellEnded {
        number: u64,
        status: Status,
        error: Option<String>,
    },
    Notebook(NotebookOptions),
    RunCell(RunCell),
    Cancel,
    PauseTimeout,
    ResumeTimeout,
    Interrupt {
        #[serde(default)]
        notebook: String,
    },
    Restart {
        #[serde(default)]
        notebook: String,
        #[serde(default)]
        remove: bool,
    },
    PrepareStop,
    Stop {
        #[serde(default)]
        at_once: bool,
    },
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Pending {
    pub(crate) wait: bool,
    pub(crate) after: u64,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct AnswerRequest {
    pub(crate) id: u64,
    pub(crate) approve: bool,
    pub(crate) seconds: Option<f64>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Grant {
    pub(crate) ro: Option<PathBuf>,
    pub(crate) rw: Option<PathBuf>,
    pub(crate) allow_net: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) allow_http: Option<String>,
    /// A table, as in a config file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) secret: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) publish: Option<Value>,
    pub(crate) seconds: Option<f64>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Revoke {
    pub(crate) path: Option<PathBuf>,
    pub(crate) host: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) allow_http: Option<String>,
    /// Its name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) secret: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) publish: Option<Value>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct NewLimits {
    pub(crate) memory: Option<Limit<ByteSize>>,
    pub(crate) pids: Option<Limit<Count>>,
    pub(crate) cpus: Option<Limit<Cores>>,
    /// These two count from the request.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) timeout: Option<Limit<Span>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) cpu_time: Option<Limit<Span>>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Snapshot {
    pub(crate) spare: Vec<u32>,
    pub(crate) alone: bool,
    /// With this, the notebook is part of the snapshot, with its variables or without.
    pub(crate) variables: Option<bool>,
    pub(crate) notebook: String,
    pub(crate) key: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Rollback {
    pub(crate) mark: u64,
    #[serde(default)]
    pub(crate) spare: Vec<u32>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub(crate) enum Reply {
    Info(Box<Info>),
    Terminal,
    Started,
    Output {
        stream: Stream,
    },
    Taken {
        size: usize,
    },
    Shared {
        commands: Vec<Value>,
    },
    Stored {
        value: Option<String>,
        changed: bool,
    },
    Data,
    Entry(Entry),
    FileDone {
        error: Option<FileError>,
    },
    Stopped,
    Ended(JobOutcome),
    Granted {
        #[serde(serialize_with = "launch::as_escaped")]
        warnings: Vec<String>,
        /// The host's, for a port that was published.
        #[serde(skip_serializing_if = "Option::is_none")]
        port: Option<u16>,
    },
    Revoked(Revoked),
    Usage(Usage),
    Notes {
        #[serde(serialize_with = "launch::as_escaped")]
        notes: Vec<String>,
    },
    Snapshot {
        mark: u64,
    },
    RolledBack(RolledBack),
    Forgotten,
    Committed {
        digest: String,
    },
    Diffed {
        #[serde(serialize_with = "launch::as_escaped")]
        warnings: Vec<String>,
    },
    Applied(Applied),
    Pending {
        requests: Vec<HeldRequest>,
    },
    Answered,
    Held {
        request: HeldRequest,
    },
    Permitted,
    User {
        uid: u32,
        gid: u32,
        home: String,
    },
    Cell {
        number: u64,
    },
    Notebook {
        python: Option<String>,
        running: bool,
    },
    CellStarted,
    CellTimedOut,
    Result {
        main: bool,
        /// Each media type, and how many of the reply's bytes it has.
        forms: Vec<(String, usize)>,
    },
    CellDone(CellDone),
    LimitReached {
        status: Status,
    },
    Noted,
    StoppedSandbox {
        report: Value,
    },
    Error {
        kind: ErrorKind,
        message: String,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Stream {
    Stdout,
    Stderr,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Info {
    pub(crate) version: u64,
    pub(crate) id: String,
    pub(crate) name: Option<String>,
    pub(crate) socket: String,
    pub(crate) pid: u32,
    pub(crate) home: String,
    /// The name under which it is kept.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) kept_home: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) image: Option<ImageInfo>,
    pub(crate) tmp: String,
    pub(crate) cwd: String,
    pub(crate) path: String,
    pub(crate) grants: Vec<Listed>,
    /// A sandbox that an earlier release started has none.
    #[serde(default)]
    pub(crate) labels: BTreeMap<String, String>,
    pub(crate) idle_timeout_ms: Option<f64>,
    pub(crate) ends_in_ms: Option<f64>,
    pub(crate) age_ms: f64,
    pub(crate) cpu_ms: f64,
    pub(crate) memory_bytes: u64,
    pub(crate) commands: usize,
    #[serde(serialize_with = "launch::as_escaped")]
    pub(crate) warnings: Vec<String>,
    pub(crate) enforced: Value,
    pub(crate) watched: bool,
    #[serde(default)]
    pub(crate) holds_requests: bool,
    pub(crate) workspace: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ImageInfo {
    pub(crate) name: String,
    pub(crate) digest: String,
    /// Who runs a command that names no user.
    pub(crate) user: String,
    pub(crate) entrypoint: Vec<String>,
    pub(crate) cmd: Vec<String>,
}

pub(super) type Fields = serde_json::Map<String, Value>;

fn malformed(error: serde_json::Error) -> Error {
    Error::invalid(format!("malformed request: {error}"))
}

/// A message's fields, and how many raw bytes follow its line.
pub(super) fn parse_line(line: &[u8]) -> Result<(Fields, usize)> {
    let mut fields: Fields = serde_json::from_slice(line).map_err(malformed)?;
    match fields.remove("bytes").map_or(Ok(0), serde_json::from_value) {
        Ok(size @ ..=MAX_BYTES) => Ok((fields, size)),
        _ => Err(Error::invalid(
            "\"bytes\" must be a whole number, of 64 MiB at most",
        )),
    }
}

impl Request {
    #[cfg(any(test, fuzzing))]
    pub(super) fn parse(line: &[u8]) -> Result<Self> {
        Self::from_fields(parse_line(line)?.0)
    }

    pub(super) fn from_fields(mut fields: Fields) -> Result<Self> {
        if fields.remove("version") != Some(VERSION.into()) {
            return Err(Error::unsupported(format!(
                "this sandbox speaks version {VERSION} of the protocol; use the hutch that started it"
            )));
        }
        serde_json::from_value(fields.into()).map_err(malformed)
    }

    /// The arguments, variables and code that it names.
    pub(super) fn texts_for_inside(&self) -> Vec<&String> {
        match self {
            Self::Exec(it) => (it
                .argv
                .iter()
                .chain(it.env.iter().flat_map(BTreeMap::values)))
            .collect(),
            Self::Permit { argv, .. } => argv.iter().collect(),
            Self::Cell { code, .. } => vec![code],
            _ => Vec::new(),
        }
    }

    /// Whether it is for a command that runs.
    pub(super) fn is_follow_up(&self) -> bool {
        matches!(
            self,
            Self::Signal { .. }
                | Self::Kill
                | Self::Input
                | Self::CloseInput
                | Self::CloseOutput { .. }
                | Self::Resize(_)
        )
    }

    pub(crate) fn versioned(&self) -> impl Serialize {
        #[derive(Serialize)]
        struct Versioned<'a> {
            version: u64,
            #[serde(flatten)]
            request: &'a Request,
        }
        Versioned {
            version: VERSION,
            request: self,
        }
    }
}

impl TryFrom<Grant> for NewGrant {
    type Error = Error;

    fn try_from(grant: Grant) -> Result<Self> {
        let (writable, lasts) = (
            grant.rw.is_some(),
            duration(grant.seconds, "a grant's time")?,
        );
        let has_two_paths = writable && grant.ro.is_some();
        let named = Revoke {
            path: grant.ro.or(grant.rw),
            host: grant.allow_net,
            allow_http: grant.allow_http,
            secret: grant.secret.as_ref().map(|_| String::new()),
            publish: grant.publish,
        };
        let resource = Resource::try_from(named)?;
        match grant
            .secret
            .map(Secret::deserialize)
            .transpose()
            .map_err(malformed)?
        {
            _ if has_two_paths => Err(Error::invalid(NAME_ONE)),
            None => Ok(Self::new(resource, writable, lasts)),
            // The supervisor's variables and folder are not the client's.
            Some(it)
                if it.value.is_some() || it.file.as_ref().is_some_and(|it| it.is_absolute()) =>
            {
                Self::of_secret(it, lasts)
            }
            Some(_) => Err(Error::invalid(
                "give the secret a value, or a file's absolute path",
            )),
        }
    }
}

impl TryFrom<AnswerRequest> for policy::Answer {
    type Error = Error;

    fn try_from(answer: AnswerRequest) -> Result<Self> {
        let lasts = duration(answer.seconds, "an answer's time")?;
        Ok(match answer.approve {
            true => lasts.map_or(Self::Approve, Self::ApproveFor),
            false => lasts.map_or(Self::Deny, Self::DenyFor),
        })
    }
}

impl TryFrom<Revoke> for Resource {
    type Error = Error;

    fn try_from(it: Revoke) -> Result<Self> {
        let grant = match (it.path, it.host, it.allow_http, it.secret, it.publish) {
            (Some(path), None, None, None, None) if path.is_absolute() => {
                return Ok(Self::Path(path));
            }
            (Some(path), None, None, None, None) => {
                Err(format!("{path:?} must be an absolute path"))
            }
            (None, Some(host), None, None, None) => host.parse().map(NetGrant::Host),
            (None, None, Some(rule), None, None) => rule.parse().map(NetGrant::Requests),
            (None, None, None, Some(name), None) => Ok(NetGrant::secret_named(&name)),
            (None, None, None, None, Some(port)) => Ok(NetGrant::Port(Publication::read(&port)?)),
            _ => Err(NAME_ONE.into()),
        };
        grant.map(Self::Net).map_err(Error::invalid)
    }
}

impl From<NewLimits> for Spec {
    fn from(new: NewLimits) -> Self {
        let mut spec = Self::default();
        (spec.memory, spec.pids, spec.cpus) = (new.memory, new.pids, new.cpus);
        (spec.timeout, spec.cpu_time) = (new.timeout, new.cpu_time);
        spec
    }
}

impl From<Error> for Reply {
    fn from(error: Error) -> Self {
        let (kind, message) = (error.kind(), error.to_string());
        Self::Error { kind, message }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_survives_the_round_trip() {
        let request = Request::Signal {
            signal: 2,
            target: Target::ItsGroup,
        };
        let line = serde_json::to_string(&request.versioned()).unwrap();
        assert_eq!(
            line,
            r#"{"version":1,"op":"signal","signal":2,"target":"group"}"#
        );
        assert!(matches!(
            Request::parse(line.as_bytes()),
            Ok(Request::Signal { signal: 2, .. })
        ));
    }
}
