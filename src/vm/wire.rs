//! What the supervisor, the stand-ins and the guest's agent tell each other.

use std::{net::Ipv4Addr, path::PathBuf};

use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};

use crate::helper::{HelperRole, PACKET, subcommand};

pub(crate) const SUBCOMMAND: &str = subcommand!("vm");
pub(crate) const SUPPLIER: HelperRole = HelperRole {
    name: "helper for --vm",
    arguments: &[SUBCOMMAND, "supply"],
    longest_message: PACKET,
    lingers: false,
};
/// Where the sandbox has QEMU, the kernel and hutch.
pub(crate) const FOLDER: &str = "/.hutch/vm";
/// On this address of the sandbox's loopback, the monitor passes two ports on to the agent.
pub(crate) const DOOR: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 2);
#[cfg(feature = "services")]
pub(crate) const COMMAND_PORT: u16 = 61001;
/// A client sends a port of the guest's loopback, and a byte that says whether it only asks about
/// it. It gets a byte if a server listens there, and is then joined to that.
pub(crate) const DIAL_PORT: u16 = 61002;
/// Has the monitor's stand-in end the guest in order. The kernel never sends it.
pub(crate) const SHUT_DOWN: Signal = Signal::SIGSTKFLT;

/// All that a saved guest depends on, apart from its files.
#[derive(Clone, Copy, Hash, Serialize, Deserialize)]
pub(crate) struct Machine {
    pub(crate) megabytes: u64,
    pub(crate) cores: usize,
    pub(crate) is_emulated: bool,
}

/// The supplier answers with the folder of files and the machine that it has, or with an error.
/// The saved guest and the lock on that folder are attached.
#[derive(Serialize, Deserialize)]
pub(crate) struct Wish {
    pub(crate) kernel: Option<PathBuf>,
    /// If it is emulated, KVM is still preferred.
    pub(crate) machine: Machine,
}

/// What makes a restored guest this sandbox's.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Furnishing {
    /// The places that the host may change or read meanwhile, of which nothing is cached.
    pub(crate) shared: Vec<PathBuf>,
    /// Whether the root itself can be written, as an image's can.
    pub(crate) is_writable: bool,
    /// Those of `--allow-net localhost:PORT`.
    pub(crate) host_ports: Vec<u16>,
    pub(crate) pids: Option<u64>,
    pub(crate) disk: Option<u64>,
}

/// A stand-in's first argument. The command follows, and its variables are the stand-in's.
#[derive(Serialize, Deserialize)]
pub(crate) struct Order {
    /// For the sandbox's own command, which also keeps the monitor.
    pub(crate) machine: Option<Machine>,
    /// Without it, a new guest is booted and saved to the output.
    pub(crate) furnishing: Option<Furnishing>,
    pub(crate) cwd: PathBuf,
    /// The uid, the gid and the groups.
    pub(crate) ids: Vec<u32>,
}

/// From a stand-in, on its fourth descriptor. It only passes on what the guest says.
#[derive(Serialize, Deserialize)]
pub(crate) enum Notice {
    Started,
    /// Each with its errno.
    NoFolder(i32),
    NotExecuted(i32),
    Ended {
        wait_status: i32,
        is_out_of_memory: bool,
    },
    Fault(String),
}
