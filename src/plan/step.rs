//! One operation in building the sandbox's root. `--dry-run` prints the list, and an error after
//! clone is reported as an index into it.

use std::{
    ffi::{CStr, CString, OsStr},
    fmt,
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::Path,
    sync::atomic::AtomicU64,
};

use nix::mount::MsFlags;

use super::Covered;
use crate::{
    error::{Error, Result},
    ruleset::Rights,
};

pub(crate) struct Step {
    /// Relative to the new root.
    pub(crate) path: CString,
    pub(crate) action: Action,
}

pub(crate) enum Action {
    Folder(u32),
    File(Vec<u8>),
    /// A file to mount on. It fails to open while a granted file is being replaced.
    Placeholder,
    Link(CString),
    /// Shows a part of the system, or of the new root if the source is relative.
    Bind(CString),
    /// Makes all that is mounted so far read-only.
    Seal,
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
    Allow {
        rights: Rights,
        is_folder: bool,
    },
}

/// A host path that was granted. Links on the way to it or to its place are never followed.
pub(crate) struct Tree {
    pub(crate) source: CString,
    /// The mounts, if the supervisor had to prepare them.
    pub(crate) prepared: Option<OwnedFd>,
    pub(crate) is_folder: bool,
    pub(crate) mount_flags: u64,
    /// Filled in by init, in its own copy.
    pub(crate) mount_id: AtomicU64,
}

/// A `--cow` folder.
pub(crate) struct Overlay {
    /// Its flags and its mount id are those of the overlay.
    pub(crate) lower: Tree,
    pub(crate) home: Home,
}

/// The folder that holds an overlay's `upper` and `work`.
pub(crate) enum Home {
    Disk(Tree),
    /// Its name in the folder of `Action::HoldHomes`.
    Scratch(CString),
}

impl Tree {
    pub(crate) fn folder(source: CString, prepared: Option<OwnedFd>) -> Self {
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
    pub(crate) fn trees(&self) -> impl Iterator<Item = &Tree> {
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
    pub(crate) fn let_go(&mut self) {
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

pub(super) fn c_path(path: impl AsRef<Path>) -> Result<CString> {
    let path = path.as_ref();
    CString::new(path.as_os_str().as_bytes())
        .map_err(|_| Error::invalid(format!("the path {path:?} holds a zero byte")))
}

impl Step {
    pub(super) fn new(path: &Path, action: Action) -> Result<Self> {
        let path = match path.as_os_str().as_bytes() {
            b"/" => c".".into(),
            [b'/', below @ ..] | below => c_path(OsStr::from_bytes(below))?,
        };
        Ok(Self { path, action })
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path = self.path.to_string_lossy();
        let path = format_args!("/{}", if path == "." { "" } else { &path });
        match &self.action {
            Action::Folder(_) => write!(f, "make the folder {path}"),
            Action::File(_) | Action::Placeholder => write!(f, "make the file {path}"),
            Action::Link(target) => write!(f, "link {path} to {}", target.to_string_lossy()),
            Action::Bind(source) => match source.to_string_lossy() {
                host if host.starts_with('/') => write!(f, "mount the system's {host} at {path}"),
                _ => write!(f, "mount scratch space at {path}"),
            },
            Action::Overlay(Overlay { lower, home }) => {
                let source = lower.source.to_string_lossy();
                write!(
                    f,
                    "mount {source} copy-on-write at {path}, with changes in "
                )?;
                match home {
                    Home::Disk(home) => f.write_str(&home.source.to_string_lossy()),
                    Home::Scratch(_) => f.write_str("scratch space"),
                }
            }
            Action::HoldHomes => write!(f, "set scratch space aside for --cow changes"),
            Action::Guard(covered) => f.write_str(&covered.describe(path.to_string().as_ref())),
            Action::Seal => write!(f, "make everything so far read-only"),
            Action::Mount { kind, options, .. } => {
                let (kind, options) = (kind.to_string_lossy(), options.to_string_lossy());
                write!(f, "mount a new {kind} at {path} ({options})")
            }
            Action::Grant(tree) => {
                let access = match tree.mount_flags & libc::MOUNT_ATTR_RDONLY {
                    0 => "writable",
                    _ => "read-only",
                };
                write!(
                    f,
                    "mount {} {access} at {path}",
                    tree.source.to_string_lossy()
                )
            }
            Action::Allow { rights, .. } => {
                write!(f, "allow {} {path} in Landlock", rights.wording())
            }
        }
    }
}
