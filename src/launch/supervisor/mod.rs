//! The side of a sandbox that stays outside its namespaces and its cgroup, and so survives every
//! limit. It launches init, watches the limits, and says how things ended.

pub(crate) mod clocks;
pub mod explain;
mod hooks;
pub(crate) mod init;
pub(crate) mod linger;
pub(crate) mod run;
pub(crate) mod streams;
pub(crate) mod transfer;
pub(crate) mod tree;
pub(crate) mod watch;

pub use self::{
    clocks::Clocks,
    hooks::{Hooks, Waits},
    init::{ENDED, Init, Namespaces, channel_pair},
    linger::{FileId, Linger, file_id},
    run::{Run, RunEvent},
    streams::{RulesetState, Streams, hand_in_pipe},
    transfer::{Sink, Transfer, Transfers},
    tree::{Known, Process, Stat, tasks},
    watch::Watch,
};
