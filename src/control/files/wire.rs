//! A file call and its answers, as a client and the process inside both spell them.

use std::{
    ffi::OsString,
    io,
    ops::Deref,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
};

use nix::errno::Errno;
use serde::{Deserialize, Serialize};

pub(super) const MAX_PATH: usize = libc::PATH_MAX as usize;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct FileCall {
    pub(crate) call: Call,
    pub(crate) path: Name,
    pub(crate) to: Option<Name>,
    /// Who makes the call in an image, if not the sandbox's own user.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) user: Option<String>,
    #[serde(default)]
    pub(crate) offset: u64,
    pub(crate) length: Option<u64>,
    pub(crate) depth: Option<usize>,
    #[serde(default)]
    pub(crate) follow: bool,
    #[serde(default)]
    pub(crate) recursive: bool,
    /// Whether `input` requests follow a `write`.
    #[serde(default)]
    pub(crate) more: bool,
    pub(crate) max_bytes: Option<u64>,
    pub(crate) max_entries: Option<u64>,
    /// In seconds.
    pub(crate) timeout: Option<f64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Call {
    Read,
    Write,
    #[default]
    Stat,
    List,
    Mkdir,
    Move,
    Remove,
    Download,
    Upload,
}

/// `path` starts at the call's own, which is the empty one.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub(crate) path: Name,
    pub(crate) kind: EntryKind,
    pub(crate) mode: u32,
    #[serde(default)]
    pub(crate) size: u64,
    /// In seconds since the epoch.
    pub(crate) modified: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) target: Option<Name>,
    /// Why a listing leaves out what this folder holds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) error: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum EntryKind {
    File,
    Folder,
    Link,
    Other,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct FileError {
    pub(crate) errno: i32,
    pub(crate) code: String,
    pub(crate) message: String,
    /// Where it failed, if that is not the call's own path.
    pub(crate) path: Option<Name>,
}

impl FileError {
    pub(super) fn new(errno: Errno, message: impl Into<String>) -> Self {
        Self {
            errno: errno as i32,
            code: format!("{errno:?}"),
            message: message.into(),
            path: None,
        }
    }
}

impl<E: Into<io::Error>> From<E> for FileError {
    fn from(error: E) -> Self {
        let error = error.into();
        let errno = error.raw_os_error().map_or(Errno::EIO, Errno::from_raw);
        let text = error.to_string();
        Self::new(errno, text.split(" (os error").next().unwrap_or_default())
    }
}

/// A path. In JSON it is text, or else the numbers of its bytes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(from = "Spelling", into = "Spelling")]
pub(crate) struct Name(pub(crate) PathBuf);

#[derive(Serialize, Deserialize)]
#[serde(untagged, expecting = "a path is a string, or an array of bytes")]
enum Spelling {
    Text(String),
    Bytes(Vec<u8>),
}

impl From<Spelling> for Name {
    fn from(spelling: Spelling) -> Self {
        Self(match spelling {
            Spelling::Text(text) => text.into(),
            Spelling::Bytes(bytes) => OsString::from_vec(bytes).into(),
        })
    }
}

impl From<Name> for Spelling {
    fn from(name: Name) -> Self {
        let text = name.0.into_os_string().into_string();
        text.map_or_else(|bytes| Self::Bytes(bytes.into_vec()), Self::Text)
    }
}

impl From<&str> for Name {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl Deref for Name {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

impl Name {
    pub(super) fn bytes(&self) -> &[u8] {
        self.as_os_str().as_encoded_bytes()
    }

    /// Whether the kernel would take it.
    pub(super) fn is_possible(&self) -> bool {
        self.bytes().len() <= MAX_PATH && !self.bytes().contains(&0)
    }
}

/// Follows the entries of a tree, which come depth first and start with its top.
#[derive(Default)]
pub(super) struct Descent {
    /// The innermost folder that may still get entries.
    folder: Option<PathBuf>,
    has_begun: bool,
}

impl Descent {
    /// For the entries of a folder that is not among them.
    pub(super) fn below_top() -> Self {
        Self {
            folder: Some(PathBuf::new()),
            has_begun: true,
        }
    }

    /// How many names the entry's path has. `None` unless it lies in a folder that has come.
    pub(super) fn admit(&mut self, entry: &Entry) -> Option<usize> {
        let is_name = |it: &[u8]| !matches!(it, b"" | b"." | b"..") && it.len() <= 255;
        let is_below = entry.path.bytes().split(|&it| it == b'/').all(is_name);
        let parent = entry.path.parent();
        let fits = match self.has_begun {
            true => is_below && self.folder.as_ref()?.starts_with(parent?),
            false => entry.path.bytes().is_empty(),
        };
        let has_target = entry.target.as_ref().map(Name::is_possible);
        let is_link = (entry.kind == EntryKind::Link).then_some(true);
        if !fits || !entry.path.is_possible() || has_target != is_link {
            return None;
        }
        let inner = (entry.kind == EntryKind::Folder).then_some(&*entry.path);
        (self.folder, self.has_begun) = (inner.or(parent).map(Into::into), true);
        Some(entry.path.iter().count())
    }
}
