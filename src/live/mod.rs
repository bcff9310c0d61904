//! The side of a sandbox that stays outside its namespaces and its cgroup, and so survives every
//! limit. It launches init, watches the limits, and says how things ended.

mod access;
mod expiry;
mod freezer;
mod frozen;
mod gate;
pub(crate) mod handle;
mod hosts;
mod job;
mod leftovers;
mod limits;
mod paths;
mod pause;
mod snapshots;

pub use self::{access::Revoked, frozen::EndedProcess};
pub(crate) use self::{
    access::{Access, Listed, Resource},
    handle::Live,
    job::{Job, JobEvent, JobOutcome, Keeper, Order},
    leftovers::{Helpers, Pulse},
    snapshots::{Marks, RolledBack, correct_report, keep_changes},
};
