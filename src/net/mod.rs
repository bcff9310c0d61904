//! The network allowlist: what a sandbox may reach, and how it gets there.

mod budget;
mod connection;
mod connection_log;
mod connections;
mod delivery;
pub(crate) mod divert;
mod dns;
mod endpoint;
mod firewall;
mod flow;
pub(crate) mod forward;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod greeting;
pub(crate) mod inside;
mod names;
mod netlink;
pub(crate) mod network;
pub(crate) mod plan;
pub(crate) mod proxy;
mod public;
mod quota;
mod records;
pub(crate) mod relay;
mod relay_warnings;
pub(crate) mod rules;
#[cfg(test)]
mod tests;
mod upstream;
pub(crate) mod wire;
