//! The processes of `--vm`: the supplier on the host, the stand-ins and the monitor in the sandbox,
//! and the agent in the guest.

mod agent;
mod files;
mod fuse;
mod guest;
mod job;
mod monitor;
mod share;
mod stand_in;
mod supplier;

use std::{ffi::OsString, net::Ipv4Addr, time::Duration};

use launch::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::{
    live::Size,
    vm::wire::{Furnishing, Notice},
};

/// The guest's network is a /24 of the range for benchmarks, which no real host has.
const NETWORK: Ipv4Addr = Ipv4Addr::new(198, 19, 255, 0);
/// It stands for the sandbox's 127.0.0.1.
const GATEWAY: Ipv4Addr = Ipv4Addr::new(198, 19, 255, 2);
const GUEST: Ipv4Addr = Ipv4Addr::new(198, 19, 255, 15);
/// The agent takes the connections on which the files are served here.
const SHARE_PORT: u16 = 61003;
/// What a new guest writes to its console once it can be saved.
const BOOTED: &str = "hutch: the guest has booted";
/// The agent shows that it is alive so often.
const PULSE: Duration = Duration::from_secs(1);

/// The first message to a restored guest, after its greeting. A `Notice` answers it, and comes again with each pulse.
#[derive(Serialize, Deserialize)]
struct Setup {
    furnishing: Furnishing,
    seed: [u8; 32],
    /// Since 1970.
    now: Duration,
}

/// Starts each later connection. A `Notice` answers it, and the rest is the control protocol's.
#[derive(Default, Serialize, Deserialize)]
struct Launch {
    /// Without one, all commands are ended, and the answer comes once what they sent has left.
    argv: Vec<OsString>,
    variables: Vec<(OsString, OsString)>,
    cwd: std::path::PathBuf,
    ids: Vec<u32>,
    wiring: Wiring,
    /// Whether the sandbox ends with it.
    is_own: bool,
}

#[derive(Serialize, Deserialize)]
struct Told {
    notice: Notice,
}

/// What the standard streams are.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
enum Wiring {
    #[default]
    Pipes,
    /// One pipe keeps both outputs in order.
    Merged,
    Socket,
    Terminal(Size),
}

/// `arguments` follow the subcommand.
pub(crate) fn main(arguments: &[OsString]) -> Result<u8> {
    let first = arguments.first().and_then(|it| it.to_str());
    match first.unwrap_or_default() {
        "supply" => supplier::main(),
        "init" if std::process::id() == 1 => guest::init(),
        "agent" if std::os::unix::process::parent_id() == 1 => agent::main(),
        order => match serde_json::from_str(order) {
            Ok(order) => stand_in::main(order, &arguments[1..]),
            Err(_) => Err(Error::invalid("only hutch itself starts the parts of --vm")),
        },
    }
}
