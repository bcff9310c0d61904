//! The side of a sandbox that stays outside its namespaces and its cgroup, and so survives every
//! limit. It launches init, watches the limits, and says how things ended.

mod access;
mod calls;
mod clocks;
mod connections;
mod cow;
mod disk;
mod expiry;
mod explain;
mod frozen;
mod gate;
mod guardian;
mod hosts;
mod init;
mod job;
mod leftovers;
mod linger;
mod live;
mod marks;
mod network;
mod paths;
mod pause;
mod relay;
mod relay_warnings;
mod run;
mod screen;
mod streams;
mod terminal;
mod tree;
mod watch;

pub use self::{access::Revoked, frozen::EndedProcess};
pub(crate) use self::{
    access::{Access, Listed, Resource},
    job::{Job, JobEvent, JobOutcome, Keeper, Order},
    leftovers::{Helpers, Pulse},
    live::Live,
    marks::{Marks, RolledBack, correct_report, keep_changes},
    relay::Relays,
    run::{Event, Run},
    terminal::{Borrowed, Keyboard, Terminal},
};
pub(crate) use screen::is_full_screen;
