//! `git status` rewrites the index with fresh file times, on the host and inside. That is neither a
//! change nor a conflict, so indexes are compared by what they stage.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    fs, io,
    os::fd::{AsFd, BorrowedFd},
    path::Path,
};

use serde::{Deserialize, Serialize};

use super::{
    Change, Layer,
    stored::{self, StoredPath},
};
use crate::{git::Index, tree};

const RECORD: &str = "git-indexes.json";
const MAX_SUBMODULES: usize = 64;

/// What each of the host's indexes staged before a sandbox changed it. One that is missing here is
/// compared as any other file.
#[derive(Default, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Staged(BTreeMap<StoredPath, [u8; 32]>);

impl Staged {
    /// For the repository at `source`, and its submodules.
    pub(crate) fn now(source: &Path) -> Self {
        let (mut staged, modules) = (Self::default(), Path::new(".git/modules"));
        staged.note(source, ".git/index".as_ref());
        let entries = fs::read_dir(source.join(modules)).into_iter().flatten();
        for entry in entries.flatten().take(MAX_SUBMODULES) {
            staged.note(source, &modules.join(entry.file_name()).join("index"));
        }
        staged
    }

    pub(super) fn read(home: BorrowedFd) -> Self {
        (stored::read(home, RECORD).ok().flatten()).unwrap_or_default()
    }

    /// Gives a layer that has no workspace its record, once.
    pub(crate) fn start(&self, home: BorrowedFd) {
        if !self.0.is_empty() && matches!(tree::look(home, RECORD), Ok(None)) {
            // Scratch space may be full. Without the record, a refresh is a conflict.
            let _ = stored::write(home, RECORD, self, false);
        }
    }

    pub(super) fn update(layer: &Layer, change: impl FnOnce(&mut Self)) -> io::Result<()> {
        let old = Self::read(layer.home.as_fd());
        let mut new = old.clone();
        change(&mut new);
        match new == old {
            true => Ok(()),
            false => stored::write(layer.home.as_fd(), RECORD, &new, false),
        }
    }

    /// At a run's start, keeps only the notes on the indexes that earlier runs changed.
    pub(super) fn renew(&mut self, source: &Path, was_changed: impl Fn(&Path) -> bool) {
        self.0.retain(|path, _| was_changed(&path.0));
        let now = Self::now(source).0.into_iter();
        self.0.extend(now.filter(|(path, _)| !was_changed(&path.0)));
    }

    /// Notes the host's file at `path`, if it is an index.
    pub(super) fn note(&mut self, source: &Path, path: &Path) {
        (self.0).extend(on_host(source, path).map(|digest| (path.into(), digest)));
    }

    /// As `note`, for an index that no run's start looked for. `is_untouched` is asked after the
    /// file has been read.
    pub(super) fn note_late(
        &mut self,
        source: &Path,
        path: &Path,
        is_untouched: impl Fn() -> bool,
    ) {
        if !self.0.contains_key(path) {
            let digest = on_host(source, path).filter(|_| is_untouched());
            self.0.extend(digest.map(|digest| (path.into(), digest)));
        }
    }

    pub(super) fn host_only_refreshed(&self, source: &Path, path: &Path) -> bool {
        (self.0.get(path)).is_some_and(|&noted| on_host(source, path) == Some(noted))
    }

    pub(super) fn sandbox_only_refreshed(&self, layer: &Layer, change: &Change) -> bool {
        let path = &*change.path;
        let digest = (change.before.as_ref()).and_then(|_| in_upper(layer, path)?.digest());
        digest.is_some()
            && (digest.as_ref() == self.0.get(path) || digest == on_host(&layer.source, path))
    }
}

fn is_index(path: &Path) -> bool {
    path.ends_with("index") && path.iter().any(|name| name == OsStr::new(".git"))
}

fn on_host(source: &Path, path: &Path) -> Option<[u8; 32]> {
    let path = is_index(path).then(|| source.join(path))?;
    let (file, _) = crate::plain_file::open(&path).ok()?;
    Index::from_file(file, path.parent()?)?.digest()
}

/// The sandbox's version of the index at `path`, if it has one of its own.
pub(super) fn in_upper(layer: &Layer, path: &Path) -> Option<Index> {
    let upper = is_index(path).then(|| layer.upper().ok())??;
    let file = tree::open_file(upper, path).ok()?;
    Index::from_file(file, &layer.source.join(path.parent()?))
}
