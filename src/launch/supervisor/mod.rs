//! The side of a sandbox that stays outside its namespaces and its cgroup, and so survives every
//! limit. It launches init, watches the limits, and says how things ended.

pub mod clocks;
pub mod explain;
mod hooks;
pub mod init;
pub mod linger;
pub mod run;
pub mod streams;
pub mod transfer;
pub mod tree;
pub mod watch;

pub use self::hooks::{Hooks, Waits};
