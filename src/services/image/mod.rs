//! All that fills the store of images, and takes images out of it.

pub(crate) mod archive;
pub(crate) mod build;
pub(crate) mod compression;
mod entries;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
pub(crate) mod oci;
mod pack;
mod registry;
pub(crate) mod store;
mod unpack;
pub(crate) mod worker;
