//! `hutch stop`: ends a live sandbox, returns once it is gone, and says what went with it.

use launch::{Error, GRACE, Result};

use super::{print, say};
use crate::control::{self, Reply, Request};

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Print the sandbox's report
    #[arg(long)]
    json: bool,

    /// The sandbox's name or id
    name: String,
}

pub(super) fn main(arguments: &Arguments) -> Result<u8> {
    let connect = || control::connect(&arguments.name);
    // The report begins with the warnings that the start has printed.
    let already_said = match connect()?.call(&Request::Info, Some(GRACE / 4)) {
        Ok(Reply::Info(info)) => info.warnings.len(),
        _ => 0,
    };
    let Reply::StoppedSandbox { report } =
        connect()?.call(&Request::Stop { at_once: false }, None)?
    else {
        return Ok(0);
    };
    if arguments.json {
        return print(&format!("{report}\n")).map(|()| 0);
    }
    let warnings = report["warnings"].as_array().into_iter().flatten();
    (warnings.skip(already_said).flat_map(|it| it.as_str())).for_each(say);
    (report["error"].as_str()).map_or(Ok(0), |error| Err(Error::setup(error.to_owned())))
}
