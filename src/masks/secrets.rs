//! Decides which of the entries that were found are masked, and what stands in for each.

use std::{
    fs, io,
    os::{
        fd::AsRawFd,
        unix::{ffi::OsStrExt, fs::MetadataExt, net::UnixDatagram},
    },
    path::{Path, PathBuf},
};

use isolate::{Cover, StandIn};
use launch::{Error, Result, holds, plan::Granted, quoted};
use nix::{fcntl::OFlag, unistd::geteuid};

use super::{
    Guard, HIDDEN, Role, Scan, hide,
    history::{GitStatus, History},
    if_there, ignore, is_granted,
    names::{self, Suspect},
    search::{Finding, FindingKind},
    stand_in,
    state::from_variable,
};
use crate::{
    autorun,
    git::config,
    plain_file::{self, Stamp},
    view::is_system,
};

pub(super) const SOCKET: &str = "a socket or pipe of the host";
const LOCKED: &str = "it can't be searched for secrets";
/// How much of a file is read to tell whether it holds a key or a login.
const MAX_READ: u64 = 64 << 10;
/// How much the stand-ins that come from git's history may hold together.
const MAX_CONTENTS: usize = 16 << 20;
/// Terraform takes an empty state for a new one, and would make every resource again.
const STATE_NOTE: &[u8] = b"hutch has masked this file; grant it by name to use it\n";

impl Scan<'_> {
    /// Adds a mask that fails to open. A folder is shown empty.
    pub(super) fn close(&mut self, guard: Guard) -> Result<()> {
        let followed = self.follow(guard)?;
        self.guards.found.extend(followed.map(closed));
        Ok(())
    }

    pub(super) fn hide_paths(&mut self) -> Result<()> {
        for path in self.finder.hidden.paths.clone() {
            self.depend_on(&path)?;
            self.hide(&path, Role::Fixed)?;
        }
        Ok(())
    }

    fn hide(&mut self, path: &Path, role: Role) -> Result<()> {
        let (entries, passed) = if_there(path, hide::resolve(path))?.unwrap_or_default();
        for entry in &entries {
            let mut guard = Guard::new(&entries[0], Cover::Mask, role, HIDDEN);
            guard.entry.clone_from(entry);
            let is_found_by_name = role != Role::Fixed && entry == path;
            if !is_found_by_name {
                guard.way.clone_from(&passed);
            }
            self.guards.found.push(closed(guard));
        }
        Ok(())
    }

    /// Masks what the grants show of home folders. Returns the folders of credentials that git
    /// tracks a part of, which are masked file by file.
    pub(super) fn mask_in_homes(&mut self) -> Result<Vec<PathBuf>> {
        let (mut listed, settings) = (Vec::new(), from_variable("XDG_CONFIG_HOME"));
        for grant in self.grants.iter().filter(|grant| grant.is_named) {
            for home in homes(&grant.source, self.finder.home.as_deref()) {
                listed.extend(listed_below(&home, "", grant));
            }
            if let Some(settings) = &settings {
                listed.extend(listed_below(settings, ".config/", grant));
            }
        }
        listed.sort();
        listed.dedup();
        let (mut piecemeal, mut history) = (Vec::new(), History::of([].into_iter()));
        for (path, why) in listed {
            let Some(guard) = self.follow(Guard::new(&path, Cover::Mask, Role::Fixed, why))? else {
                continue;
            };
            let Some(stamp) = self.depend_on(&guard.entry)? else {
                continue;
            };
            let is_folder = stamp.is(libc::S_IFDIR);
            if is_folder
                && let Some(checkout) = history.around(&guard.entry, |it| self.is_granted(it))
                && checkout.may_track_in(&guard.entry)
            {
                piecemeal.push(guard.entry);
                continue;
            }
            let guard = Guard {
                role: Role::Secret,
                stand_in: stand_in::like(&stamp, Vec::new()),
                ..guard
            };
            if is_folder && is_granted(&guard.entry, self.new) && !guard.is_lifted(self.grants) {
                self.finder.whole.push(guard.clone());
            }
            self.guards.found.push(guard);
        }
        Ok(piecemeal)
    }

    pub(super) fn mask_secrets(&mut self, found: &[Finding]) -> Result<()> {
        for Finding { path, kind } in found {
            let guard = |role, why| Guard::new(path, Cover::Mask, role, why);
            match *kind {
                FindingKind::File(suspect) => self.mask_file(path, suspect)?,
                FindingKind::Hidden => self.hide(path, Role::Secret)?,
                FindingKind::Socket if self.finder.masks_sockets && self.is_reachable(path) => {
                    self.close(guard(Role::Secret, SOCKET))?
                }
                FindingKind::Pipe if self.finder.masks_pipes && !self.is_written(path) => {
                    self.close(guard(Role::Secret, SOCKET))?
                }
                FindingKind::Locked => self.lock(guard(Role::Fixed, LOCKED))?,
                _ => {}
            }
        }
        self.match_git_status();
        Ok(())
    }

    /// A command could close a folder of its own to the next search, and then open it again.
    /// One that it closes meanwhile has its masks already.
    fn lock(&mut self, guard: Guard) -> Result<()> {
        let folder = &guard.entry;
        let overrides = self.is_open_to_root(folder);
        let is_callers = fs::metadata(folder).is_ok_and(|it| it.uid() == geteuid().as_raw());
        let Ok(stamp) = Stamp::of(folder) else {
            return Ok(());
        };
        let can_open = |it: &Granted| (it.writable || overrides) && folder.starts_with(&it.source);
        if !((overrides || is_callers) && self.new.iter().any(can_open)) {
            if is_callers && self.is_written(folder) && !self.finder.locked.contains(&stamp) {
                self.finder.closed.push(folder.clone());
            }
            return Ok(());
        }
        if self.new.iter().any(|it| it.source == *folder) {
            return Err(Error::invalid(format!(
                "cannot look for what to mask in {0}: permission denied; run chmod u+rx {0}",
                quoted(folder)
            )));
        }
        self.finder.locked.push(stamp);
        let stand_in = stand_in::closed(&stamp);
        self.guards.found.push(Guard { stand_in, ..guard });
        Ok(())
    }

    /// Whether root of an image may get into what the caller can't read. Any owner but the host's
    /// root may be the caller, or one of the caller's subordinate ids.
    fn is_open_to_root(&self, entry: &Path) -> bool {
        let may_be_mapped = |owner| owner != 0 || geteuid().is_root();
        self.finder.overrides_modes && fs::metadata(entry).is_ok_and(|it| may_be_mapped(it.uid()))
    }

    /// A socket that a past run left in a writable folder must stay free to be removed.
    fn is_reachable(&self, socket: &Path) -> bool {
        let is_dead = || {
            let held = plain_file::open_with(socket, OFlag::O_PATH)?;
            // Whoever listens notices nothing of this.
            UnixDatagram::unbound()?.connect(format!("/proc/self/fd/{}", held.as_raw_fd()))
        };
        (self.grants.iter()).any(|it| socket.starts_with(&it.source) && !it.is_cow)
            && !(self.is_written(socket)
                && is_dead().is_err_and(|it| it.kind() == io::ErrorKind::ConnectionRefused))
    }

    fn mask_file(&mut self, path: &Path, suspect: Suspect) -> Result<()> {
        let Some(own) = self.depend_on(path)? else {
            return Ok(());
        };
        let mut guard = Guard::new(path, Cover::Mask, Role::Secret, "");
        let mut stamp = own;
        if own.is(libc::S_IFLNK) {
            let Some(followed) = self.follow(guard)? else {
                return Ok(());
            };
            guard = followed;
            let real = fs::canonicalize(path).unwrap_or_default();
            let is_example = names::is_example(real.file_name().unwrap_or_default().as_bytes());
            let is_shown = guard.entry == real || is_system(&real) || crate::etc::has_own(&real);
            // A folder with an environment file's name is a virtual environment.
            let is_venv = real.is_dir() && suspect == Suspect::Secret(names::ENVIRONMENT);
            let holds_link = guard.origin.starts_with(&real);
            match self.depend_on(&guard.entry)? {
                Some(target) if is_shown && !(is_example || is_venv || holds_link) => {
                    stamp = target
                }
                _ => return Ok(()),
            }
        }
        let start = |limit| if_there(path, plain_file::read_start(&guard.entry, limit));
        let is_key = |start: Option<Vec<u8>>, test: fn(&[u8]) -> bool| {
            start.map_or_else(|| self.is_open_to_root(&guard.entry), |it| test(&it))
        };
        guard.why = match suspect {
            // A copy of a stand-in must stay free to be removed.
            _ if stamp.is(libc::S_IFREG) && stamp.size == 0 => return Ok(()),
            Suspect::Secret(why) => why,
            Suspect::KeyStore => "a store of keys",
            Suspect::Key if is_key(start(MAX_READ)?, has_key) => "a private key",
            Suspect::Unmarked if is_key(start(64)?, starts_as_key) => "a private key",
            Suspect::Settings if stamp.size > MAX_READ => "credentials",
            Suspect::Settings if !start(MAX_READ)?.is_some_and(|it| is_plain(&it)) => "credentials",
            _ => return Ok(()),
        };
        let is_state = guard.why == names::TERRAFORM;
        let note = if is_state { STATE_NOTE } else { b"" };
        guard.stand_in = stand_in::like(&stamp, note.into());
        self.guards.found.push(guard);
        Ok(())
    }

    /// Makes each mask one that git has no reason to record.
    fn match_git_status(&mut self) {
        let masks = std::mem::take(&mut self.guards.found);
        let files: Vec<_> = masks.iter().map(|it| it.entry.clone()).collect();
        let (mut history, mut room) = (History::of(files.iter().map(|it| &**it)), MAX_CONTENTS);
        for mut guard in masks {
            let (entry, stand_in) = (&guard.entry, &mut guard.stand_in);
            let is_shown = |path: &Path| self.is_granted(path);
            let checkout = is_shown(entry).then(|| history.around(entry, is_shown));
            let checkout = checkout.flatten();
            let status = match checkout {
                None => GitStatus::Untracked,
                Some(_) if stand_in.is_folder() && guard.why != HIDDEN => GitStatus::Untracked,
                Some(it) if stand_in.is_folder() && it.may_track_in(entry) => GitStatus::Unknown,
                Some(it) => it.status(entry),
            };
            match status {
                GitStatus::Untracked if stand_in.is_folder() || guard.why == SOCKET => {}
                GitStatus::Untracked => {
                    let top = checkout.map(|it| &*it.repository.top);
                    guard.ignore_line = ignore::line_for(entry, top).filter(|_| is_shown(entry));
                }
                _ if stand_in.is_closed() => {}
                GitStatus::Unchanged => {
                    self.guards.committed.push(guard.entry);
                    continue;
                }
                GitStatus::Changed(blob) if blob.len() <= room => {
                    room -= blob.len();
                    stand_in.contents = blob;
                }
                _ => (stand_in.mode, stand_in.contents) = (stand_in.mode & !0o777, Vec::new()),
            }
            self.guards.found.push(guard);
        }
        for checkout in history.checkouts() {
            let repository = &checkout.repository;
            let index = repository.folder.join("index");
            (self.finder.dependencies).insert(index.into(), checkout.index_stamp);
            let has_own = config::last(&repository.settings, "core", "excludesfile").is_some();
            if has_own || !self.finder.has_ignore_file {
                let file = repository.common.join("info/exclude");
                (self.guards.exclude_files).push((repository.top.clone(), file));
            }
        }
    }
}

fn closed(mut guard: Guard) -> Guard {
    guard.stand_in = match Stamp::of(&guard.entry) {
        Ok(stamp) if stamp.is(libc::S_IFDIR) => stand_in::like(&stamp, Vec::new()),
        Ok(stamp) => stand_in::closed(&stamp),
        Err(_) => StandIn::default(),
    };
    guard
}

fn starts_as_key(start: &[u8]) -> bool {
    (start.starts_with(b"-----BEGIN ") && holds(start, "PRIVATE KEY"))
        || start.starts_with(b"PuTTY-User-Key-File-")
}

fn has_key(text: &[u8]) -> bool {
    let marks = [
        "PRIVATE KEY-----",
        "PRIVATE KEY BLOCK-----",
        "AGE-SECRET-KEY-",
    ];
    starts_as_key(text) || marks.iter().any(|mark| holds(text, mark))
}

/// Whether a package manager's settings hold nothing that looks like a login.
fn is_plain(settings: &[u8]) -> bool {
    let settings = String::from_utf8_lossy(settings).to_ascii_lowercase();
    settings.lines().map(str::trim).all(|line| {
        let has_user = line.split_once("//").is_some_and(|it| it.1.contains('@'));
        let mut words = "auth token password secret key".split(' ');
        let is_setting = line.contains(['=', ':', ' ']) || line.starts_with(['#', ';']);
        let is_text = !line.contains('\0');
        line.is_empty()
            || (is_text && is_setting && !has_user && !words.any(|word| line.contains(word)))
    })
}

/// The caller's home folder, and the others that `source` lies in or holds.
fn homes(source: &Path, callers: Option<&Path>) -> Vec<PathBuf> {
    let other = source.ancestors().find(|it| autorun::is_home(it, None));
    let mut homes: Vec<_> = callers.into_iter().chain(other).map(Into::into).collect();
    if source == Path::new("/home") {
        let listed = fs::read_dir(source).into_iter().flatten().flatten();
        homes.extend(listed.map(|it| it.path()));
    }
    homes
}

/// What `grant` shows of the listed paths that start with `prefix`, which `folder` stands for.
fn listed_below(folder: &Path, prefix: &str, grant: &Granted) -> Vec<(PathBuf, &'static str)> {
    let mut listed = Vec::new();
    // The caller's spelling counts too: `~/.config` is often a link into a folder of dotfiles.
    for granted in [&grant.source].into_iter().chain(&grant.alias) {
        let part = match granted.strip_prefix(folder) {
            Ok(part) => part.as_os_str().as_bytes(),
            Err(_) if folder.starts_with(granted) => b"",
            Err(_) => continue,
        };
        for (name, why) in autorun::each(&names::IN_HOME) {
            let is_below = |name: &&str| {
                part.is_empty() || matches!(name.as_bytes().strip_prefix(part), Some([b'/', ..]))
            };
            let name = name.strip_prefix(prefix).filter(is_below);
            listed.extend(name.map(|name| (folder.join(name), why)));
        }
    }
    listed
}
