//! The side of a sandbox that stays outside its namespaces and its cgroup, and so survives every
//! limit. It launches init, watches the limits, and says how things ended.

mod clocks;
pub mod explain;
mod hooks;
mod init;
mod linger;
mod run;
mod streams;
mod transfer;
mod tree;
mod watch;

pub use self::{
    clocks::Clocks,
    hooks::{Hooks, Waits},
    init::{ENDED, Init, channel_pair},
    linger::{FileId, Linger, file_id},
    run::{Run, RunEvent},
    streams::{RulesetState, Streams, is_anonymous_pipe},
    transfer::{Sink, Transfer, Transfers},
    tree::{Known, Process, Stat, child_ids, current_call, tasks},
    watch::{HOSTS_MEMFD, Watch},
};
