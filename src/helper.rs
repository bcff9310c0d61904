//! Finds and starts `hutch-services`, which does the work that a supervisor keeps at arm's length.

use std::{
    env,
    os::{fd::OwnedFd, unix::process::CommandExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use launch::error::{Error, Result};

pub(crate) const SERVICES: &str = "hutch-services";

/// The `named` program, or else the installed one. `purpose` says in an error what needs it.
pub(crate) fn find(named: Option<&Path>, purpose: &str) -> Result<PathBuf> {
    if let Some(program) = named {
        return Ok(program.into());
    }
    let beside = env::current_exe().map(|own| own.with_file_name(SERVICES));
    let path = env::var_os("PATH").unwrap_or_default();
    // A relative entry could lead into a folder that the sandbox writes.
    let on_path = env::split_paths(&path).filter(|folder| folder.is_absolute());
    (beside
        .into_iter()
        .chain(on_path.map(|folder| folder.join(SERVICES))))
    .find(|program| Path::is_file(program))
    .ok_or_else(|| {
        Error::setup(format!(
            "{purpose} needs the program {SERVICES}; install it beside this one or on PATH"
        ))
    })
}

/// A service that speaks only through `socket`, its standard input. This holds that end open until
/// it is dropped.
pub(crate) fn command(program: &Path, subcommand: &str, socket: impl Into<OwnedFd>) -> Command {
    let mut command = Command::new(program);
    command
        .arg(subcommand)
        .stdin(socket.into())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        // Ctrl-C and Ctrl-Z are for the sandbox's command, and a service outlives them.
        .process_group(0);
    command
}
