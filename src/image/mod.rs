//! What a launch needs of a container image. All that fills the store is in `services::image`.

pub(crate) mod changes;
pub(crate) mod commit;
pub(crate) mod ids;
pub(crate) mod name;
pub(crate) mod reference;
pub(crate) mod root;
pub(crate) mod store;
pub(crate) mod user;
mod view;
