//! Tells the host's entries, which are covered, from those that the sandbox has made.
//!
//! An entry is the host's if it was there at the grant, if the sandbox can't write there, or if no
//! process inside has run meanwhile. In doubt, a file that the host would run counts as planted.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    ffi::OsString,
    fs,
    os::{fd::OwnedFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
    time::{Duration, Instant, SystemTime},
};

use nix::{
    fcntl::{AtFlags, OFlag},
    sys::stat::fstatat,
};

use super::activity::{Window, file_clock};
use crate::{
    git::{
        config::{self, Setting},
        settings::is_risky,
    },
    plain_file::{self, FileId, Stamp},
    plan::{Cover, Finder, Guard, Guards, Role, Shown},
};

/// An editor moves a file aside before it writes the new one.
const SAVING: Duration = Duration::from_secs(2);
const MAX_WINDOWS: usize = 4096;
/// How many folders with secrets are held open, to be found again wherever they are moved.
const MAX_HELD: usize = 128;

/// An entry, by what stays the same when a folder above it is moved or the file is replaced.
pub(super) type Key = (FileId, OsString);

/// With when each was first missed, if it has gone.
type Hosts = BTreeMap<Key, Option<Instant>>;

pub(super) struct Authors {
    pub(super) began: SystemTime,
    has_mounts: bool,
    hosts: Hosts,
    /// The sandbox's own files with a secret's name, as it left them.
    own: BTreeMap<Key, Stamp>,
    /// What it has made that the host would run.
    pub(super) planted: BTreeMap<Key, Guard>,
    pub(super) configs: BTreeMap<Key, Config>,
    /// The folders of the host's secrets in writable grants, and where each secret belongs.
    pub(super) held: BTreeMap<FileId, (OwnedFd, BTreeSet<PathBuf>)>,
    /// Those of the secrets that the last search did not find.
    pub(super) strayed: Vec<(FileId, PathBuf)>,
    /// The past windows in which the sandbox ran, oldest first.
    windows: VecDeque<Window>,
    /// Whether a search has been cut short, so that the next may find old files.
    was_cut: bool,
}

/// A git config in a writable grant.
pub(super) struct Config {
    /// The risky settings that the host has made.
    pub(super) accepted: Vec<Setting>,
    /// The file that has been read-only inside all along.
    pub(super) covered: Option<FileId>,
}

pub(super) struct Sorted {
    pub(super) hosts: Guards,
    pub(super) new_secrets: Vec<Guard>,
}

pub(super) fn key(path: &Path) -> Option<Key> {
    let folder = fs::symlink_metadata(path.parent()?).ok()?;
    Some(((folder.dev(), folder.ino()), path.file_name()?.into()))
}

pub(super) fn is_written(path: &Path, grants: &[Shown]) -> bool {
    (grants.iter()).any(|it| it.writes_host() && path.starts_with(&it.source))
}

pub(super) fn risky(settings: &[Setting], is_submodule: bool) -> Vec<Setting> {
    let risky = settings.iter().filter(|it| is_risky(it, is_submodule));
    risky.cloned().collect()
}

impl Authors {
    pub(super) fn new(has_mounts: bool) -> Self {
        Self {
            began: file_clock(),
            has_mounts,
            hosts: BTreeMap::new(),
            own: BTreeMap::new(),
            planted: BTreeMap::new(),
            configs: BTreeMap::new(),
            held: BTreeMap::new(),
            strayed: Vec::new(),
            windows: VecDeque::new(),
            was_cut: false,
        }
    }

    /// Takes what the `new` grants bring as the host's, and returns all that is.
    pub(super) fn welcome(
        &mut self,
        guards: &Guards,
        grants: &[Shown],
        new: &[Shown],
        finder: &Finder,
    ) -> Guards {
        self.was_cut |= finder.cut_short().is_some();
        let older = &grants[..grants.len() - new.len()];
        let mut hosts = guards.clone();
        hosts.found.retain(|guard| {
            let key = key(&guard.origin);
            let is_hosts = !is_written(&guard.origin, older)
                || guard.role == Role::Fixed
                || key.as_ref().is_some_and(|key| self.hosts.contains_key(key));
            if let Some(key) = key.filter(|_| is_hosts) {
                self.enter(key, guard, grants, !is_written(&guard.origin, older));
            }
            is_hosts
        });
        hosts
    }

    /// `is_beyond_doubt` says that the sandbox has had no hand in its contents.
    fn enter(&mut self, key: Key, guard: &Guard, grants: &[Shown], is_beyond_doubt: bool) {
        if let Role::GitConfig { is_submodule, .. } = guard.role
            && is_beyond_doubt
        {
            let stamp = Stamp::of(&guard.entry).ok().filter(|_| self.has_mounts);
            let config = Config {
                accepted: risky(
                    &config::read(&guard.entry).unwrap_or_default(),
                    is_submodule,
                ),
                covered: stamp.map(|it| it.id),
            };
            self.configs.insert(key.clone(), config);
        }
        let folder = guard.origin.parent().unwrap_or(&guard.origin);
        if guard.is_movable_secret() && is_written(folder, grants) && !guard.is_lifted(grants) {
            let has_room = self.held.len() < MAX_HELD && !self.held.contains_key(&key.0);
            let opened = has_room.then(|| plain_file::open_with(folder, OFlag::O_PATH));
            if let Some(Ok(folder)) = opened {
                self.held.insert(key.0, (folder, BTreeSet::new()));
            }
            if let Some((_, secrets)) = self.held.get_mut(&key.0) {
                secrets.retain(|it| it.file_name() != guard.origin.file_name());
                secrets.insert(guard.origin.clone());
            }
        }
        self.hosts.insert(key, None);
    }

    pub(super) fn sort(
        &mut self,
        guards: &Guards,
        grants: &[Shown],
        finder: &Finder,
        window: &Window,
    ) -> Sorted {
        let keys: Vec<_> = guards.found.iter().map(|it| key(&it.origin)).collect();
        let present: BTreeSet<_> = keys.iter().flatten().collect();
        let mut known = std::mem::take(&mut self.hosts);
        known.retain(|_, missed| missed.is_none_or(|it| it.elapsed() < SAVING));
        let (own, planted) = (
            std::mem::take(&mut self.own),
            std::mem::take(&mut self.planted),
        );
        let (mut hosts, mut new_secrets) = (guards.clone(), Vec::new());
        let mut sealed: Vec<&Path> = Vec::new();
        hosts.found.clear();
        for (guard, key) in guards.found.iter().zip(&keys) {
            let Some(key) = key else {
                continue;
            };
            let is_run = !matches!(guard.role, Role::Fixed | Role::Secret);
            // While an entry was gone, the sandbox was free to make one of its name.
            let is_known = known.get(key).is_some_and(|missed| {
                !is_run || !planted.contains_key(key) && (missed.is_none() || !window.has_run)
            });
            let is_beyond_doubt = !is_written(&guard.origin, grants)
                && !is_written(&guard.entry, grants)
                || guard.role == Role::Fixed
                || guard.is_lifted(grants)
                || (self.has_mounts
                    && sealed
                        .iter()
                        .any(|it| guard.origin.starts_with(it) && guard.origin != *it));
            let stamp = Stamp::of(&guard.origin).ok();
            let is_hosts = match stamp {
                _ if is_beyond_doubt || is_known => true,
                None => false,
                Some(stamp) if !is_run => {
                    let stamp = Stamp::of(&guard.entry)
                        .ok()
                        .filter(|it| it.changed > stamp.changed)
                        .unwrap_or(stamp);
                    let is_own =
                        own.get(key) == Some(&stamp) || self.is_own(guard, &stamp, finder, window);
                    self.own.extend(is_own.then(|| (key.clone(), stamp)));
                    !is_own
                }
                Some(stamp) => {
                    let is_old = self.was_cut && stamp.changed < self.began;
                    let is_planted = planted.contains_key(key) || (window.has_run && !is_old);
                    self.planted
                        .extend(is_planted.then(|| (key.clone(), guard.clone())));
                    !is_planted
                }
            };
            if !is_hosts {
                continue;
            }
            if guard.is_announced() && !known.contains_key(key) && !guard.is_lifted(grants) {
                new_secrets.push(guard.clone());
            }
            if guard.cover != Cover::Pin && !guard.is_lifted(grants) && guard.entry.is_dir() {
                sealed.push(&guard.entry);
            }
            let is_unspoilt = is_beyond_doubt || !window.has_run || !is_known;
            self.enter(key.clone(), guard, grants, is_unspoilt);
            hosts.found.push(guard.clone());
        }
        self.was_cut |= finder.cut_short().is_some();
        self.note_absences(known, &present, window);
        Sorted { hosts, new_secrets }
    }

    fn note_absences(&mut self, known: Hosts, present: &BTreeSet<&Key>, window: &Window) {
        for (key, missed) in known.into_iter().filter(|it| !present.contains(&it.0)) {
            self.hosts
                .insert(key, missed.or_else(|| Some(Instant::now())));
        }
        let strayed = std::mem::take(&mut self.strayed);
        self.held.retain(|&id, (folder, secrets)| {
            secrets.retain(|secret| {
                let name = secret.file_name().unwrap_or_default();
                if present.contains(&(id, name.into())) {
                    return true;
                }
                let is_there = fstatat(&*folder, name, AtFlags::AT_SYMLINK_NOFOLLOW).is_ok();
                let entry = (id, secret.clone());
                let has_strayed = is_there
                    && (window.has_run || strayed.contains(&entry))
                    && key(secret).is_none_or(|it| it.0 != id);
                self.strayed.extend(has_strayed.then_some(entry));
                has_strayed
            });
            !secrets.is_empty()
        });
    }

    fn is_own(&self, guard: &Guard, stamp: &Stamp, finder: &Finder, window: &Window) -> bool {
        // An empty file holds no secret yet.
        if !stamp.is(libc::S_IFREG) || stamp.size == 0 {
            return window.has_run;
        }
        let folder = guard.entry.parent().unwrap_or(&guard.entry);
        let written = stamp
            .born
            .map_or(stamp.modified, |it| it.max(stamp.modified));
        let mut past = self
            .windows
            .iter()
            .filter(|it| (it.start..it.end).contains(&written));
        window.has_run
            && match written {
                // It was moved there, and what the sandbox can move it could read already.
                _ if written < self.began => finder.has_listed(stamp),
                _ if written >= window.start && window.may_have_written(stamp.size, folder) => true,
                _ => past.any(|it| it.may_have_written(stamp.size, folder)),
            }
    }

    pub(super) fn remember(&mut self, window: Window) {
        if self.windows.len() == MAX_WINDOWS {
            self.windows.pop_front();
        }
        self.windows.extend(window.has_run.then_some(window));
    }

    /// Whether something waits for a command's end.
    pub(super) fn has_unfinished_business(&self) -> bool {
        !self.strayed.is_empty() || self.planted.values().any(|it| it.role == Role::Autorun)
    }
}
