//! One operation in building the sandbox's root. `--dry-run` prints the list, and an error after
//! clone is reported as an index into it.

use std::{
    ffi::{CStr, CString},
    os::fd::OwnedFd,
    sync::atomic::AtomicU64,
    time::Duration,
};

use nix::mount::MsFlags;

use crate::ruleset::Rights;

pub struct Step {
    /// Relative to the new root.
    pub path: CString,
    pub action: Action,
}

pub enum Action {
    Folder(u32),
    File(Vec<u8>),
    /// A file to mount on. It fails to open while a granted file is being replaced.
    Placeholder,
    Link(CString),
    /// Shows a part of the system, or of the new root if the source is relative.
    Bind(CString),
    /// Makes all that is mounted so far read-only.
    Seal,
    /// Lets no file be executed or mapped as code, but those of this mount. As a process's memory
    /// is a file too, `/proc` becomes read-only. It is the last step.
    RunOnly(CString),
    /// Lays that over the layers of `Setup::image`. Later steps are in the result.
    Image,
    /// Makes an entry in the image, where it may exist already.
    Ensure(Box<Action>),
    Mount {
        kind: &'static CStr,
        flags: MsFlags,
        options: CString,
    },
    Grant(Tree),
    Overlay(Overlay),
    /// Has init keep the folder of layer homes open, which the next mounts cover.
    HoldHomes,
    /// A mask, or another cover on an entry of the host.
    Guard(Covered),
    /// Allows all below each entry of a folder, but for links and mounts.
    AllowEntries,
    Allow {
        rights: Rights,
        is_folder: bool,
    },
}

/// A host path that was granted. Links on the way to it or to its place are never followed.
pub struct Tree {
    pub source: CString,
    /// The mounts, if the supervisor had to prepare them.
    pub prepared: Option<OwnedFd>,
    pub is_folder: bool,
    pub mount_flags: u64,
    /// Filled in by init, in its own copy.
    pub mount_id: AtomicU64,
}

/// A `--cow` folder.
pub struct Overlay {
    /// Its flags and its mount id are those of the overlay.
    pub lower: Tree,
    pub home: Home,
}

/// The folder that holds an overlay's `upper` and `work`.
pub enum Home {
    Disk(Tree),
    /// Its name in the folder of `Action::HoldHomes`.
    Scratch(CString),
}

impl Tree {
    pub fn folder(source: CString, prepared: Option<OwnedFd>) -> Self {
        Self {
            source,
            prepared,
            is_folder: true,
            mount_flags: libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV,
            mount_id: 0.into(),
        }
    }
}

impl Action {
    /// The host's trees that it mounts. The first is the one that the workload sees.
    pub fn trees(&self) -> impl Iterator<Item = &Tree> {
        let trees = match self {
            Self::Grant(tree) => [Some(tree), None],
            Self::Overlay(Overlay { lower, home }) => match home {
                Home::Disk(home) => [Some(lower), Some(home)],
                Home::Scratch(_) => [Some(lower), None],
            },
            _ => [None, None],
        };
        trees.into_iter().flatten()
    }

    /// Closes the mounts that the supervisor prepared.
    pub fn let_go(&mut self) {
        match self {
            Self::Grant(tree) => tree.prepared = None,
            Self::Overlay(Overlay { lower, home }) => {
                lower.prepared = None;
                if let Home::Disk(home) = home {
                    home.prepared = None;
                }
            }
            _ => {}
        }
    }
}

/// What goes on a place.
#[derive(Clone, PartialEq)]
pub struct Covered {
    pub cover: Cover,
    pub why: &'static str,
    pub stand_in: StandIn,
}

/// What is mounted on an entry.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Cover {
    /// The entry itself, so that it can't be moved aside.
    Pin,
    ReadOnly,
    Mask,
}

/// It is always read-only. The default one can't be opened.
#[derive(Clone, Default, PartialEq)]
pub struct StandIn {
    /// For a link, its target. A link that is masked itself has none, and gets a file.
    pub contents: Vec<u8>,
    /// With the type of the entry that it stands for.
    pub mode: u32,
    pub modified: Duration,
}

impl StandIn {
    pub fn is_folder(&self) -> bool {
        self.mode & libc::S_IFMT == libc::S_IFDIR
    }

    pub fn is_closed(&self) -> bool {
        self.mode & 0o777 == 0
    }
}
