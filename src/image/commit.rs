//! What a supervisor says to the helper that saves its sandbox's root as an image: one [`Order`]
//! with the upper layer, and then [`Step`]s. Each gets an [`Answer`].

use std::ffi::OsString;

use launch::ErrorKind;
use serde::{Deserialize, Serialize};

use crate::helper::{self, HelperRole};

/// Under `hutch image`.
pub(crate) const SUBCOMMAND: &str = helper::subcommand!("committer");
pub(crate) const COMMITTER: HelperRole = HelperRole {
    name: "helper that commits images",
    arguments: &["image", SUBCOMMAND],
    longest_message: 16 << 20,
    lingers: false,
};

pub(crate) type Answer<T> = Result<T, (ErrorKind, String)>;

#[derive(Serialize, Deserialize)]
pub(crate) struct Order {
    pub(crate) caller: u32,
    /// The digest of the sandbox's image, and the key of its map.
    pub(crate) parent: String,
    pub(crate) ids: String,
    pub(crate) name: String,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Step {
    /// Packs the upper layer without these paths, in place of an earlier attempt.
    Pack(Vec<OsString>),
    /// Stores and names the image. Answers with its digest.
    Store,
}
