//! What `--cow` folders changed: where it is kept, and how it is compared, copied and dropped.
//! A sandbox wrote the layers, so all work on them is done by descriptor and follows no link.

pub(crate) mod access;
pub(crate) mod apply;
mod changes;
mod copy;
mod crash;
pub(crate) mod diff;
mod first_changes;
mod ignored;
mod indexes;
pub(crate) mod layer;
mod listing;
mod lock;
mod manifest;
mod rights;
mod snapshots;
mod store;
mod stored;
pub(crate) mod twins;

pub(crate) use changes::{Change, Entry, Kind, changes, same_contents};
pub(crate) use indexes::Staged;
pub(crate) use layer::{Layer, UPPER, WORK};
pub(crate) use listing::{Listed, list};
pub(crate) use rights::gain_rights;
pub(crate) use store::{Workspace, check_name, store};
