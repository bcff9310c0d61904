//! The side of a sandbox that stays outside its namespaces and its cgroup, and so survives every
//! limit. It launches init, watches the limits, and says how things ended.

mod access;
mod calls;
mod clocks;
mod connections;
mod cow;
mod disk;
mod explain;
mod frozen;
mod gate;
mod init;
mod job;
mod live;
mod marks;
mod network;
mod news;
mod paths;
mod relay;
mod run;
mod streams;
mod terminal;
mod tree;

pub use self::{access::Revoked, frozen::EndedProcess};
pub(crate) use self::{
    access::{Access, Listed, Resource},
    job::{Job, JobEvent, JobOutcome, Keeper, Order},
    live::Live,
    marks::{Marks, RolledBack},
    relay::Relays,
    run::{Event, Run},
    terminal::{Borrowed, Keyboard, Terminal},
};
