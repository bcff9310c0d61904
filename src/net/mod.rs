//! The network: what a sandbox may reach, how it gets there, and the ports that lead in.

// Without the feature there is no relay, and the supervisor uses only a part of what they share.
#![cfg_attr(not(feature = "services"), allow(dead_code))]

pub(crate) mod allowlist;
mod budget;
#[cfg(feature = "services")]
mod confine;
#[cfg(feature = "services")]
mod connection;
mod connection_log;
mod connections;
#[cfg(feature = "services")]
mod delivery;
pub(crate) mod divert;
mod dns;
mod endpoint;
mod firewall;
mod flow;
pub(crate) mod forward;
mod framing;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
pub(crate) mod grants;
mod greeting;
mod host_check;
#[cfg(feature = "services")]
mod http;
pub(crate) mod http_rule;
pub(crate) mod inside;
pub(crate) mod names;
pub(crate) mod netlink;
pub(crate) mod network;
pub(crate) mod plan;
mod program;
pub(crate) mod proxy;
mod public;
pub(crate) mod publish;
mod quota;
mod records;
#[cfg(feature = "services")]
pub(crate) mod relay;
mod relay_warnings;
pub(crate) mod rules;
pub(crate) mod secrets;
#[cfg(test)]
mod tests;
pub(crate) mod trust;
mod uplink;
mod upstream;
pub(crate) mod wire;
