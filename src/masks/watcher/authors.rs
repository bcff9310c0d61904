//! Tells the host's entries, which are covered, from those that the sandbox has made.
//!
//! An entry is the host's if it was there at the grant, if the sandbox can't write there, or if no
//! process inside has run meanwhile. In doubt, a file that the host would run counts as planted.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque},
    ffi::OsString,
    mem::take,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use isolate::Cover;
use launch::{plan::Granted, quoted};
use nix::{
    fcntl::{AtFlags, OFlag},
    sys::stat::fstatat,
};

use super::activity::Window;
use crate::{
    git::{
        config::{self, Setting},
        settings::is_risky,
    },
    masks::{Finder, Guard, Guards, Role, SET_ASIDE, is_written},
    plain_file::{self, FileId, Stamp, TICK},
};

/// An editor moves a file aside before it writes the new one.
const SAVING: Duration = Duration::from_secs(2);
/// Until the kernel has written a page back, a further write to it is not counted.
const WRITE_BACK: Duration = Duration::from_secs(35);
const MAX_WINDOWS: usize = 4096;

/// An entry, by what stays the same when a folder above it is moved or the file is replaced.
pub(super) type Key = (FileId, OsString);

/// With when each was first missed, if it has gone.
type HostEntries = HashMap<Key, Option<SystemTime>>;

pub(super) struct Authors {
    pub(super) began: SystemTime,
    has_mounts: bool,
    hosts: HostEntries,
    /// The sandbox's own files with a secret's name, as it left them, with the path of each that
    /// the caller has yet to hear of.
    own: BTreeMap<Key, (Stamp, Option<PathBuf>)>,
    /// What it has made that the host would run. `None` for a copy of one of the host's.
    pub(super) planted: BTreeMap<Key, Option<Guard>>,
    pub(super) configs: HashMap<Key, KnownConfig>,
    /// What was known of the configs that this scan has found replaced by the host.
    pub(super) superseded: Vec<(Key, KnownConfig)>,
    /// The folders of the host's movable secrets, held open to be found again wherever they are
    /// moved, and where each secret belongs.
    pub(super) held: HashMap<FileId, (OwnedFd, BTreeSet<PathBuf>)>,
    /// Those of the secrets that the last search did not find.
    pub(super) strayed: Vec<(FileId, PathBuf)>,
    /// The past windows in which the sandbox ran, oldest first.
    windows: VecDeque<Window>,
    /// Whether a search has been cut short, so that the next may find old files.
    was_cut: bool,
}

/// A git config in a writable grant.
pub(super) struct KnownConfig {
    /// The risky settings that the host has made.
    pub(super) accepted: Vec<Setting>,
    /// The file that has been read-only inside all along.
    pub(super) covered: Option<Stamp>,
}

pub(super) fn key(path: &Path) -> Option<Key> {
    Some((Stamp::of(path.parent()?).ok()?.id, path.file_name()?.into()))
}

pub(super) fn risky(settings: &[Setting], is_submodule: bool) -> Vec<Setting> {
    let risky = settings.iter().filter(|it| is_risky(it, is_submodule));
    risky.cloned().collect()
}

impl Authors {
    pub(super) fn new(has_mounts: bool) -> Self {
        Self {
            began: plain_file::clock(),
            has_mounts,
            hosts: HashMap::new(),
            own: BTreeMap::new(),
            planted: BTreeMap::new(),
            configs: HashMap::new(),
            superseded: Vec::new(),
            held: HashMap::new(),
            strayed: Vec::new(),
            windows: VecDeque::new(),
            was_cut: false,
        }
    }

    /// Takes what the `new` grants bring as the host's, and returns all that is.
    pub(super) fn add_grants(
        &mut self,
        guards: &Guards,
        grants: &[Granted],
        new: &[Granted],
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
    fn enter(&mut self, key: Key, guard: &Guard, grants: &[Granted], is_beyond_doubt: bool) {
        if let Role::GitConfig { is_submodule, .. } = guard.role
            && is_beyond_doubt
        {
            let covered = Stamp::of(&guard.entry).ok().filter(|_| self.has_mounts);
            let settings = config::read(&guard.entry).unwrap_or_default();
            let accepted = risky(&settings, is_submodule);
            let old = (self.configs).insert(key.clone(), KnownConfig { accepted, covered });
            let old = old.filter(|it| it.covered != covered);
            self.superseded.extend(old.map(|it| (key.clone(), it)));
        }
        let folder = guard.origin.parent().unwrap_or(&guard.origin);
        if guard.is_movable_secret() && is_written(folder, grants) && !guard.is_lifted(grants) {
            let is_new = !self.held.contains_key(&key.0);
            let opened = is_new.then(|| plain_file::open_with(folder, OFlag::O_PATH));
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

    /// Returns the host's entries, and the secrets that are new among them.
    pub(super) fn sort(
        &mut self,
        guards: &Guards,
        grants: &[Granted],
        finder: &Finder,
        window: &Window,
    ) -> (Guards, Vec<Guard>) {
        let keys: Vec<_> = guards.found.iter().map(|it| key(&it.origin)).collect();
        let mut known = take(&mut self.hosts);
        let (own, planted) = (take(&mut self.own), take(&mut self.planted));
        let pairs = || {
            (guards.found.iter().zip(&keys)).filter_map(|(guard, key)| Some((guard, key.as_ref()?)))
        };
        // What counts is when an entry came back, however late this scan is.
        for (guard, key) in pairs() {
            let is_late =
                |missed| last_changed(guard).is_some_and(|it| it.changed > missed + SAVING);
            if known.get(key).is_some_and(|it| it.is_some_and(is_late)) {
                known.remove(key);
            }
        }
        let originals = Vec::from_iter(pairs().filter(|it| known.contains_key(it.1)));
        let (mut hosts, mut new_secrets) = (guards.clone(), Vec::new());
        let mut sealed: Vec<&Path> = Vec::new();
        hosts.found.clear();
        for (guard, key) in pairs() {
            let is_run = !matches!(guard.role, Role::Fixed | Role::Secret);
            let is_known = known.contains_key(key) && !(is_run && planted.contains_key(key));
            let is_sealed = |it: &&Path| guard.origin.starts_with(it) && guard.origin != *it;
            let is_beyond_doubt = !(is_written(&guard.origin, grants)
                || is_written(&guard.entry, grants))
                || guard.role == Role::Fixed
                || guard.is_lifted(grants)
                || (self.has_mounts && sealed.iter().any(is_sealed));
            let is_hosts = match last_changed(guard) {
                _ if is_beyond_doubt || is_known => true,
                None => false,
                Some(stamp) if !is_run => {
                    let before = own.get(key).map(|it| &it.0);
                    let is_own = before == Some(&stamp)
                        || self.is_own(guard, (before, &stamp), finder, window);
                    let untold = own.get(key).map_or(Some(&guard.entry), |it| it.1.as_ref());
                    let untold = untold
                        .filter(|it| guard.is_announced() && !is_set_aside(it))
                        .cloned();
                    self.own
                        .extend(is_own.then(|| (key.clone(), (stamp, untold))));
                    !is_own
                }
                Some(stamp) => {
                    // Only the way to it is new.
                    let is_old = stamp.changed < self.began
                        && (self.was_cut
                            || guard.is_named_by_setting && finder.had_folder_of(&guard.origin));
                    let is_planted = planted.contains_key(key) || (window.has_run && !is_old);
                    let is_harmless = is_planted && originals.iter().any(|it| is_copy(guard, it.0));
                    if is_planted {
                        self.planted
                            .insert(key.clone(), (!is_harmless).then(|| guard.clone()));
                    }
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
            let is_unspoilt =
                is_beyond_doubt || !window.has_run || !is_known || !self.configs.contains_key(key);
            self.enter(key.clone(), guard, grants, is_unspoilt);
            hosts.found.push(guard.clone());
        }
        self.was_cut |= finder.cut_short().is_some();
        self.note_absences(known, &keys.iter().flatten().collect(), window);
        (hosts, new_secrets)
    }

    fn note_absences(&mut self, known: HostEntries, present: &HashSet<&Key>, window: &Window) {
        for (key, missed) in known.into_iter().filter(|it| !present.contains(&it.0)) {
            let missed = missed.unwrap_or(window.end);
            // The search began after the window did.
            if window.start < missed + SAVING {
                self.hosts.insert(key, Some(missed));
            }
        }
        let strayed = take(&mut self.strayed);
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

    /// `before` is how the sandbox last left the file, if it did.
    fn is_own(
        &self,
        guard: &Guard,
        (before, stamp): (Option<&Stamp>, &Stamp),
        finder: &Finder,
        window: &Window,
    ) -> bool {
        let may_be_dirty = |it: &Stamp| {
            let age = stamp.changed.duration_since(it.changed);
            it.is_same_file(stamp) && age.is_ok_and(|age| age < WRITE_BACK)
        };
        if !stamp.is(libc::S_IFREG) || before.is_some_and(may_be_dirty) {
            return window.has_run;
        }
        let folder = guard.entry.parent().unwrap_or(&guard.entry);
        let written = stamp.modified.max(stamp.born.unwrap_or(stamp.modified));
        let mut past = (self.windows.iter()).filter(|it| (it.start..it.end).contains(&written));
        window.has_run
            && match written {
                // It was moved there, and what the sandbox can move it could read already.
                _ if written < self.began => finder.has_listed(stamp),
                // So it was if it had been written just before the start.
                _ if written < stamp.changed.min(self.began + TICK) && finder.has_listed(stamp) => {
                    true
                }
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
    pub(super) fn has_pending_work(&self) -> bool {
        // A harmless copy may have been changed in place.
        !self.strayed.is_empty()
            || (self.planted.values())
                .any(|it| it.as_ref().is_none_or(|it| it.role == Role::Autorun))
    }

    /// A line on the new files with a secret's name that have been left open.
    pub(super) fn name_own_secrets(&mut self) -> Option<String> {
        let untold: Vec<_> = self.own.values_mut().flat_map(|it| it.1.take()).collect();
        let (first, rest) = untold.split_first()?;
        let others = if rest.is_empty() {
            ""
        } else {
            ", like some others,"
        };
        Some(format!(
            "{}{others} is not masked, as the sandbox seems to have written it; the next sandbox \
             masks it",
            quoted(first)
        ))
    }
}

/// Then the caller has been told of it already.
fn is_set_aside(path: &Path) -> bool {
    (path.as_os_str().as_encoded_bytes()).ends_with(SET_ASIDE.as_bytes())
}

/// Of a link and its target, the later.
fn last_changed(guard: &Guard) -> Option<Stamp> {
    let own = Stamp::of(&guard.origin).ok()?;
    let target = Stamp::of(&guard.entry).ok();
    Some(target.filter(|it| it.changed >= own.changed).unwrap_or(own))
}

/// A new worktree or clone brings the files that the host has already.
fn is_copy(new: &Guard, original: &Guard) -> bool {
    let read = |it: &Guard| plain_file::read(&it.origin, config::MAX_BYTES).ok();
    new.why == original.why
        && new.origin.file_name() == original.origin.file_name()
        && (new.role == Role::Autorun || new.is_named_by_setting)
        && read(new).is_some_and(|text| Some(text) == read(original))
}
