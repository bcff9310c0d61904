//! What the supervisor and the worker say to each other: one [`Order`] with its descriptors, and
//! [`Progress`] in return.

use std::{collections::BTreeMap, path::Path};

use launch::ErrorKind;
use serde::{Deserialize, Serialize};

use crate::{
    files::workspace::{apply::Verdict, diff::Format},
    helper::{self, HelperRole},
};

pub(crate) const SUBCOMMAND: &str = helper::subcommand!("file-worker");
pub(crate) const WORKER: HelperRole = HelperRole {
    name: "worker",
    arguments: &[SUBCOMMAND],
    longest_message: 1 << 30,
    lingers: false,
};

#[derive(Serialize, Deserialize)]
pub(crate) enum Progress<T> {
    /// Asks whether to commit. The yes is a `()`, and the no is a kill.
    Prepared,
    Done(T),
    Failed(ErrorKind, String),
}

/// A descriptor, by its place among those that were sent.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Slot(pub(crate) usize);

#[derive(Serialize, Deserialize)]
pub(crate) struct Order {
    /// The sandbox's user and mount namespaces and its user's id, if the work is on that one's files.
    pub(crate) namespaces: Option<([Slot; 2], u32)>,
    /// For a task on `--cow` changes, each host folder with its layer home.
    pub(crate) layers: Vec<(Bytes, Slot)>,
    /// For a task on the root of a sandbox in an image.
    pub(crate) root: Option<Root>,
    pub(crate) task: Task,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Root {
    pub(crate) upper: Slot,
    /// The host's folder of the image's layers, and their names from the lowest up.
    pub(crate) folder: Bytes,
    pub(crate) layers: Vec<String>,
    /// What the launch has added to the image, by its paths in the sandbox.
    pub(crate) made: Vec<Bytes>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Task {
    /// Answers with a [`Captured`] for each tree, or with none if `free` is too small.
    Capture(CaptureTask),
    /// Answers with warnings.
    Restore(RestoreTask),
    /// Answers with the bytes that the root's changes would take after a rollback to this listing.
    Weigh { archive: Slot, listing: Span },
    /// Answers with warnings, or with none if it stopped at `max_bytes`.
    Diff(DiffTask),
    /// Answers with the indexes of the layers that change anything.
    Compare,
    /// Copies all of the file `from`, for as long as `to` has a reader.
    Pour { from: Slot, to: Slot },
    /// Answers with the host's paths that `Apply` would change, each with its fingerprint.
    Foresee(Choice),
    /// Has what the policy, if any, says of each of those paths. Answers with what was applied.
    Apply(Choice, Option<BTreeMap<Bytes, Verdict>>),
    /// Undoes or finishes an `Apply` that was killed.
    Recover,
    /// Has the overlays at these places forget what they have looked up.
    Refresh { places: Vec<Bytes> },
}

#[derive(Serialize, Deserialize)]
pub(crate) struct CaptureTask {
    pub(crate) archive: Slot,
    pub(crate) free: Span,
    /// Whether the files can belong to several users.
    pub(crate) has_owners: bool,
    /// Each with the listing that it is likeliest to resemble.
    pub(crate) trees: Vec<(Tree, Option<Span>)>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct RestoreTask {
    pub(crate) archive: Slot,
    pub(crate) trees: Vec<(Tree, Span)>,
    /// Links that lead to grants, by their paths in the sandbox.
    pub(crate) kept: Vec<Bytes>,
    pub(crate) method: Method,
    /// The files that take a process into the sandbox's cgroup.
    pub(crate) cgroup: Vec<Slot>,
    /// For a kept home, the file that is not empty while the work is half done. Such work is seen
    /// through even if the supervisor is killed.
    pub(crate) word: Option<Slot>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct DiffTask {
    pub(crate) format: Format,
    pub(crate) skip_ignored: bool,
    pub(crate) output: Slot,
    /// Takes the diff in `output`'s stead.
    pub(crate) spool: Slot,
    pub(crate) max_bytes: u64,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Choice {
    pub(crate) paths: Vec<Bytes>,
    pub(crate) skip_ignored: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Method {
    /// Only make room, by removing what differs.
    Prune,
    InPlace,
    /// Build an upper layer aside and exchange the two, so that a kill leaves one of them whole.
    Replace,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Tree {
    /// Where it shows in the sandbox.
    pub(crate) path: Bytes,
    /// The layer home, if the tree is the upper layer of a `--cow` folder.
    pub(crate) home: Option<Slot>,
}

/// A tree in the archive.
#[derive(Serialize, Deserialize)]
pub(crate) struct Captured {
    pub(crate) listing: Span,
    pub(crate) contents: Vec<Span>,
}

/// A part of a file.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Span {
    pub(crate) start: u64,
    pub(crate) length: u64,
}

/// A name that need not be UTF-8. In JSON, each byte is the character of that number.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub(crate) struct Bytes(pub(crate) Vec<u8>);

impl From<String> for Bytes {
    fn from(text: String) -> Self {
        Self(text.chars().map(|character| character as u8).collect())
    }
}

impl From<Bytes> for String {
    fn from(bytes: Bytes) -> Self {
        bytes.0.into_iter().map(char::from).collect()
    }
}

impl Bytes {
    pub(crate) fn of(path: &Path) -> Self {
        Self(path.as_os_str().as_encoded_bytes().into())
    }

    pub(crate) fn as_path(&self) -> &Path {
        use std::{ffi::OsStr, os::unix::ffi::OsStrExt};
        OsStr::from_bytes(&self.0).as_ref()
    }
}
