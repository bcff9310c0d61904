//! What git knows about a secret. Where the sandbox can read the repository, a committed file is
//! no secret from it, and a stand-in that differs from the index would be committed as a change.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use crate::{
    git::{Index, Repository, Tracked},
    plain_file::{self, Stamp},
};

const MAX_BYTES: usize = 1 << 20;

pub(super) enum GitStatus {
    Untracked,
    /// It has the contents that the index names.
    Unchanged,
    /// With the index's contents.
    Changed(Vec<u8>),
    /// It may be tracked, and no stand-in would leave git's view of it as it is.
    Unknown,
}

/// The repositories that one scan of the grants has needed.
pub(super) struct History<'a> {
    /// The names of all the files that it will be asked about, so that one pass over an index does.
    names: HashSet<&'a [u8]>,
    /// By the top of the checkout. `None` if the sandbox can't read it.
    checkouts: BTreeMap<PathBuf, Option<Checkout>>,
}

pub(super) struct Checkout {
    pub(super) repository: Repository,
    index: Option<Index>,
    named: HashMap<PathBuf, Vec<Tracked>>,
    pub(super) index_stamp: Option<Stamp>,
}

impl<'a> History<'a> {
    pub(super) fn of(files: impl Iterator<Item = &'a Path>) -> Self {
        let names = files.flat_map(Path::file_name).map(OsStr::as_bytes);
        Self {
            names: names.collect(),
            checkouts: BTreeMap::new(),
        }
    }

    /// The checkout that holds `path`, if its repository `is_shown`.
    pub(super) fn around(
        &mut self,
        path: &Path,
        is_shown: impl Fn(&Path) -> bool,
    ) -> Option<&Checkout> {
        let is_top = |it: &&Path| self.checkouts.contains_key(*it) || it.join(".git").exists();
        let top = path.ancestors().skip(1).find(is_top)?;
        let open = || {
            let repository = Repository::at(top)?;
            (is_shown(&repository.folder) && is_shown(&repository.common))
                .then(|| Checkout::read(repository, &self.names))
        };
        let checkout = self.checkouts.entry(top.into()).or_insert_with(open);
        checkout.as_ref()
    }

    pub(super) fn checkouts(&self) -> impl Iterator<Item = &Checkout> {
        self.checkouts.values().flatten()
    }
}

impl Checkout {
    fn read(repository: Repository, names: &HashSet<&[u8]>) -> Self {
        let index_stamp = Stamp::of(&repository.folder.join("index")).ok();
        let (index, mut named) = (repository.index(), HashMap::<_, Vec<_>>::new());
        let is_named = |path: &[u8], _| {
            let name = path.rsplit(|&byte| byte == b'/').next();
            name.is_some_and(|name| names.contains(name))
        };
        if let Some(index) = &index {
            index.each(is_named, |path, tracked| {
                let path = repository.top.join(OsStr::from_bytes(path));
                named.entry(path).or_default().push(tracked);
            });
        }
        Self {
            repository,
            index,
            named,
            index_stamp,
        }
    }

    /// Whether the index may have an entry below `folder`.
    pub(super) fn may_track_in(&self, folder: &Path) -> bool {
        let own = folder.strip_prefix(&self.repository.top);
        let (Some(index), Ok(own)) = (&self.index, own) else {
            return true;
        };
        let own = own.as_os_str().as_bytes();
        let is_within = |it: &[u8], _| matches!(it.strip_prefix(own), Some([b'/', ..]));
        let mut tracks = false;
        index.each(is_within, |_, _| tracks = true);
        tracks
    }

    pub(super) fn status(&self, file: &Path) -> GitStatus {
        let entries = match (&self.index, self.named.get(file)) {
            (None, _) => return GitStatus::Unknown,
            (_, None) => return GitStatus::Untracked,
            (_, Some(entries)) => entries,
        };
        // The hash decides, never the index's times: an earlier sandbox could write those.
        if let Ok(contents) = plain_file::read(file, 16 * MAX_BYTES as u64) {
            let ids = [&contents, &with_unix_lines(&contents)].map(|it| self.repository.id_of(it));
            if entries.iter().any(|entry| ids.contains(&entry.id)) {
                return GitStatus::Unchanged;
            }
        }
        let entry = match &entries[..] {
            [only] if only.is_certain => only,
            _ => return GitStatus::Unknown,
        };
        // Any other size means that a filter, such as one that encrypts, would change the stand-in.
        let is_as_checked_out = |blob: &Vec<u8>| {
            let lines = blob.iter().filter(|&&byte| byte == b'\n').count();
            [0, blob.len(), blob.len() + lines].contains(&(entry.size as usize))
        };
        let blob = self.repository.blob(&entry.id, MAX_BYTES);
        match blob.filter(is_as_checked_out) {
            Some(blob) if entry.mode & libc::S_IFMT == libc::S_IFREG => GitStatus::Changed(blob),
            _ => GitStatus::Unknown,
        }
    }
}

fn with_unix_lines(text: &[u8]) -> Vec<u8> {
    let bytes = text.iter().enumerate();
    let kept = bytes.filter(|&(at, _)| !text[at..].starts_with(b"\r\n"));
    kept.map(|(_, &byte)| byte).collect()
}
