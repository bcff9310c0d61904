//! Says when git inside has failed to update a covered file. git goes on after that, and leaves the
//! file looking edited.

use std::{
    collections::BTreeMap,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use isolate::Cover;
use launch::{plan::Granted, quoted};

use crate::{
    git::{self, Repository},
    masks::{Guard, Guards, is_written},
    plain_file::{self, Stamp},
};

const MAX_BYTES: u64 = 16 << 20;

/// By the top of each checkout that has covers.
#[derive(Default)]
pub(super) struct Checkouts(BTreeMap<PathBuf, IndexState>);

struct IndexState {
    index: (PathBuf, Option<Stamp>),
    /// Those on its files and folders.
    covered: Vec<Guard>,
    /// What the index last named for the files in those.
    ids: BTreeMap<PathBuf, Vec<u8>>,
}

impl Checkouts {
    /// Notes the checkouts in `new` grants, before the sandbox has them.
    pub(super) fn add_grants(&mut self, guards: &Guards, grants: &[Granted], new: &[Granted]) {
        let is_kept = |it: &&Guard| {
            it.cover != Cover::Pin
                && !it.entry.iter().any(|name| name == ".git")
                && is_written(&it.entry, new)
        };
        let mut by_top = BTreeMap::<_, Vec<_>>::new();
        for guard in guards.in_force(grants).filter(is_kept) {
            let mut above = guard.entry.ancestors().skip(1);
            let top = above.find(|it| it.join(".git").exists());
            top.inspect(|top| by_top.entry(*top).or_default().push(guard.clone()));
        }
        for (top, covered) in by_top {
            // The search has read the index already, and found none of those in it.
            let checkout = match covered.iter().all(Guard::is_untracked) {
                true => git::folder_of(&top.join(".git")).map(|it| IndexState::empty(&it, covered)),
                false => IndexState::read(top, covered).map(|it| it.0),
            };
            self.0.extend(checkout.map(|it| (top.into(), it)));
        }
    }

    pub(super) fn compare(&mut self, notes: &mut Vec<String>) {
        for (top, then) in &mut self.0 {
            if Stamp::of(&then.index.0).ok() == then.index.1 {
                continue;
            }
            let Some((now, repository)) = IndexState::read(top, then.covered.clone()) else {
                continue;
            };
            let id_of = |file| Some(repository.id_of(&plain_file::read(file, MAX_BYTES).ok()?));
            let mut files = now.ids.keys().chain(then.ids.keys());
            let stale = files.find(|it| {
                now.ids.get(*it) != then.ids.get(*it) && now.ids.get(*it) != id_of(it).as_ref()
            });
            let cover =
                stale.and_then(|file| now.covered.iter().find(|it| file.starts_with(&it.entry)));
            notes.extend(stale.zip(cover).map(|(file, guard)| match guard.is_untracked() {
                true => format!(
                    "git has recorded the stand-in for {0}, so your next commit could store the \
                     secret; run git rm --cached {0}",
                    quoted(file)
                ),
                false => format!(
                    "git could not update {}, which is read-only ({}), so it differs from the index; \
                     add --rw {} to let git change it",
                    quoted(file),
                    guard.why,
                    quoted(&guard.entry)
                ),
            }));
            *then = now;
        }
    }
}

impl IndexState {
    fn empty(repository: &Path, covered: Vec<Guard>) -> Self {
        let path = repository.join("index");
        Self {
            index: (path.clone(), Stamp::of(&path).ok()),
            covered,
            ids: BTreeMap::new(),
        }
    }

    fn read(top: &Path, covered: Vec<Guard>) -> Option<(Self, Repository)> {
        let repository = Repository::at(top)?;
        let mut checkout = Self::empty(&repository.folder, covered);
        let own: Vec<_> = (checkout.covered.iter())
            .flat_map(|it| it.entry.strip_prefix(top))
            .collect();
        let is_covered = |path: &[u8], mode| {
            let rest = |it: &&Path| path.strip_prefix(it.as_os_str().as_bytes());
            let is_within = |it| matches!(rest(it), Some([] | [b'/', ..]));
            mode & libc::S_IFMT == libc::S_IFREG && own.iter().any(is_within)
        };
        for (path, tracked) in repository.tracked(is_covered)? {
            checkout.ids.insert(path, tracked.id);
        }
        Some((checkout, repository))
    }
}
