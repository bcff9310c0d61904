//! What `--cow` folders changed: where it is kept, and how it is compared, copied and dropped.
//! A sandbox wrote the layers, so all work on them is done by descriptor and follows no link.

pub(crate) mod access;
pub(crate) mod apply;
pub(crate) mod changes;
mod copy;
mod crash;
pub(crate) mod diff;
mod first_changes;
mod ignored;
mod indexes;
pub(crate) mod layer;
pub(super) mod listing;
pub(super) mod lock;
pub(crate) mod manifest;
mod snapshots;
pub(crate) mod store;
mod stored;
pub(crate) mod twins;

pub(crate) use self::{
    access::gain_rights,
    changes::{Change, Entry, Kind, changes, same_contents},
    indexes::Staged,
    layer::{Layer, UPPER, WORK},
    listing::{Listed, list},
    store::{Workspace, check_name, store},
};
