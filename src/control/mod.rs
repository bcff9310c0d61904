//! The control protocol of live sandboxes, from both sides.
//! `docs/reference/protocol.md` describes it.

mod activity;
mod address;
mod answers;
mod commands;
mod connection;
pub(crate) mod files;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod measure;
mod message;
mod notebook;
mod prelaunch;
mod server;
mod session;
mod shared;
mod store;
mod streams;

pub(crate) use self::{
    address::{Listeners, call, connect, leave_cause, live_ids},
    connection::Connection,
    message::{AnswerRequest, Grant, Info, NewLimits, Pending, Reply, Request, Revoke, Stream},
    prelaunch::serve_prelaunch,
    server::Server,
};
#[cfg(feature = "services")]
pub(crate) use self::{
    commands::{Attended, attend},
    connection::MAX_BYTES,
    message::{Rollback, Snapshot},
    notebook::{NotebookOptions, RunCell},
    streams::Streams,
};
pub(crate) use crate::live::Exec;
