//! The programs of the command are installed side by side, and find each other that way.

use std::{
    env,
    ffi::{CString, OsString},
    path::PathBuf,
    process::Command,
};

use launch::{Cannot, Error, Result, cause};
use nix::unistd::execv;

fn own_path() -> Result<PathBuf> {
    env::current_exe().cannot("find the hutch program")
}

pub(super) fn sibling(name: &str) -> Result<PathBuf> {
    Ok(own_path()?.with_file_name(name))
}

/// This program with the same `line`, and one more flag for its subcommand.
pub(super) fn again(line: &[OsString], flag: &str) -> Result<Command> {
    let mut command = Command::new(own_path()?);
    command.arg(&line[1]).arg(flag).args(&line[2..]);
    Ok(command)
}

/// Replaces this process with `hutch-services`. It only returns if that fails.
pub(super) fn to_services(arguments: &[OsString]) -> Error {
    let path = match sibling("hutch-services") {
        Ok(path) => path.into_os_string(),
        Err(error) => return error,
    };
    // These all came from the kernel, so none holds a zero byte.
    let c_string = |text: &OsString| CString::new(text.as_encoded_bytes()).unwrap_or_default();
    let Err(errno) = execv(
        &c_string(&path),
        &arguments.iter().map(c_string).collect::<Vec<_>>(),
    );
    Error::setup(format!(
        "this needs {}: {}; install it beside hutch",
        path.display(),
        cause(errno)
    ))
}
