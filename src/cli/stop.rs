//! `hutch stop`: ends a live sandbox, and returns once it is gone.

use super::print;
use crate::{
    control::{self, Reply, Request},
    error::Result,
};

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Print the sandbox's report
    #[arg(long)]
    json: bool,

    /// The sandbox's name or id
    name: String,
}

pub(super) fn main(arguments: &Arguments) -> Result<u8> {
    match control::connect(&arguments.name)?.call(&Request::Stop, None)? {
        Reply::StoppedSandbox { report } if arguments.json => {
            print(&format!("{report}\n")).map(|()| 0)
        }
        _ => Ok(0),
    }
}
