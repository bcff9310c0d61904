//! A sandbox for code that AI agents write: namespaces, Landlock, seccomp and cgroup limits, with
//! no daemon, no setuid bit and no container runtime. Start at [`Command`].
//!
//! What these pages hide serves the `hutch` programs and may change in any release, as may the
//! `clap` trait of [`Layer`].

mod autorun;
mod calls;
mod cli;
mod command;
mod control;
mod etc;
mod events;
mod files;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod git;
mod helper;
mod hint;
mod image;
mod learn;
mod listener;
mod live;
mod masks;
mod mounts;
mod namespaces;
mod net;
mod no_namespaces;
mod plain_file;
mod policy;
mod presets;
mod running;
mod sandbox;
#[cfg(feature = "services")]
mod services;
mod shown;
mod signals;
mod stdio;
mod terminal;
mod toolchain;
mod tree;
mod view;
mod vm;

pub use launch::{
    Enforced, Error, ErrorKind, LimitedBy, Limits, Means, Outcome, Status, spec::Layer,
};

#[doc(hidden)]
pub use self::cli::main as cli_main;
#[cfg(feature = "services")]
#[doc(hidden)]
pub use self::cli::relay_main;
#[doc(hidden)]
pub use self::cli::services_main;
pub use self::{
    command::Command,
    live::{EndedProcess, Revoked},
    policy::{Answer, HeldRequest},
    running::{Child, Output},
    stdio::Stdio,
};
