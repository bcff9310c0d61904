//! A sandbox for code that AI agents write: namespaces, Landlock, seccomp and cgroup limits, with
//! no daemon, no setuid bit and no container runtime. Start at [`Command`].
//!
//! What these pages hide serves the `hutch` programs and may change in any release, as may the
//! `clap` trait of [`Layer`].

#[cfg(not(all(
    target_os = "linux",
    any(target_arch = "x86_64", target_arch = "aarch64")
)))]
compile_error!("hutch runs on Linux, on x86_64 and aarch64");

mod audit;
mod autorun;
mod cgroup;
mod child;
mod cli;
mod command;
mod control;
mod error;
mod event;
mod extras;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod git;
mod helper;
mod host;
mod journal;
mod learn;
mod mount_table;
mod mutex;
mod net;
mod outcome;
mod plain_file;
mod plan;
mod policy;
mod ruleset;
mod running;
mod seccomp;
#[cfg(feature = "services")]
mod services;
mod spec;
mod stdio;
mod supervisor;
mod sys;
mod text_file;
mod trail;
mod tree;
mod waiting;
mod words;
mod worker;
mod workspace;

#[doc(hidden)]
pub use cli::{main as cli_main, services_main};
pub use command::Command;
pub use error::{Error, ErrorKind};
pub use outcome::{Enforced, LimitedBy, Limits, Means, Outcome, Status};
pub use policy::{Answer, HeldRequest};
pub use running::{Child, Output};
pub use spec::Layer;
pub use stdio::Stdio;
pub use supervisor::{EndedProcess, Revoked};
