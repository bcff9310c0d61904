//! Decides what a sandbox may do within its options: a Rego policy rules on each request, and a
//! person answers those that it holds. `docs/reference/policy.md` and `approvals.md` describe both.

mod action;
mod approvals;
mod authorizer;
mod callback;
mod changes;
mod denied;
pub(crate) mod engine;
pub(crate) mod notes;
mod reach;
pub(crate) mod reads;
mod risk;

pub use self::approvals::{Answer, HeldRequest};
pub(crate) use self::{
    action::Action,
    approvals::{Approvals, Ticket},
    authorizer::{Authorizer, Ruling},
    callback::Callback,
    changes::judge_changes,
    denied::denied_files,
    engine::{PolicyEngine, Rules},
    reach::{PolicyFile, ask_policy},
};
