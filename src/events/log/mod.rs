//! The audit log: JSON Lines in which each sandbox's records form a hash chain.

mod chain;
mod file;
mod flood;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
pub(crate) mod reader;
mod record;
pub(crate) mod timeline;
pub(crate) mod verify;

pub(crate) use self::chain::Log;
