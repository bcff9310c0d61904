//! A running sandbox's further commands, and changes to its grants, its limits and its files.

mod access;
mod exec;
mod expiry;
mod fork;
mod fork_order;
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
mod sweep;
mod usage;

pub use self::{access::Revoked, frozen::EndedProcess};
pub(crate) use self::{
    access::{Access, Listed, NewGrant, Resource},
    exec::{Exec, JobOutcome, Size, duration},
    fork::Template,
    handle::Live,
    job::{ExecParent, Job, JobEvent},
    leftovers::{Helpers, Pulse},
    snapshots::{
        ApplyOptions, DiffOptions, RolledBack, Snapshots, commit, correct_report, diff,
        keep_changes,
    },
    usage::{JobLimits, Meter, Usage},
};
