//! Finds the files that decide what git later runs on the host, and the logins in its configs.

use std::{
    collections::{BTreeSet, HashSet},
    fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use isolate::Cover;
use launch::{Error, Result, quoted, resolver::real_path};

use super::{
    Finder, Guard, Guards, Role, SET_ASIDE, Scan, is_granted,
    search::{Finding, FindingKind},
    stand_in,
};
use crate::{
    git::{
        self, Repository, config,
        settings::{self, without_logins},
    },
    plain_file::{self, Stamp},
};

pub(super) const HOOKS: &str = "git's hooks";
const CONFIG: &str = "git's config";
const SCRIPT: &str = "git's config names it";
const LOGIN: &str = "git's config, without its logins";
pub(super) const POINTER: &str = "it names a git repository";
/// git follows includes as deep.
const MAX_INCLUDES: usize = 10;
/// How many hooks, includes or gitlinks of one repository are looked at.
const MAX_PARTS: usize = 1024;
const GITLINK: u32 = 0o160000;

/// One repository's folder, and the checkout that it is for.
struct GitDir<'a> {
    folder: &'a Path,
    top: &'a Path,
    configs: BTreeSet<PathBuf>,
}

impl Finder {
    /// Adds the checkouts that the writable repositories' indexes name, as `git status` enters
    /// those wherever they lie. Only an index that has changed `since` is read.
    pub(crate) fn follow_gitlinks(&mut self, guards: &Guards, since: std::time::SystemTime) {
        let entries = guards.found.iter().filter(|it| it.why == POINTER);
        let tops = entries.filter(|it| it.origin.ends_with(".git"));
        let has_changed = |it: &&Guard| {
            let index = git::folder_of(&it.origin).map(|it| it.join("index"));
            index.is_some_and(|it| Stamp::of(&it).is_ok_and(|it| it.changed >= since))
        };
        let changed = tops.filter(has_changed).flat_map(|it| it.origin.parent());
        for repository in changed.flat_map(Repository::at) {
            let is_gitlink = |_: &[u8], mode| mode & libc::S_IFMT == GITLINK;
            let linked = repository.tracked(is_gitlink).unwrap_or_default();
            let dot_gits = linked.iter().flat_map(|it| fs::canonicalize(&it.0));
            for dot_git in dot_gits.map(|it| it.join(".git")).take(MAX_PARTS) {
                if dot_git.exists() && self.linked.insert(dot_git) {
                    self.needs_rescan = true;
                }
            }
        }
    }
}

impl Scan<'_> {
    pub(super) fn guard_repositories(&mut self, found: &[Finding]) -> Result<()> {
        let found = found.iter().filter(|it| it.kind == FindingKind::Repository);
        let mut paths: BTreeSet<_> = found.map(|it| it.path.clone()).collect();
        paths.extend(self.finder.linked.iter().cloned());
        // Those that a `.git` names come first, as only that tells where their checkout is.
        let (named, bare): (Vec<_>, Vec<_>) = paths.iter().partition(|it| it.ends_with(".git"));
        let mut seen = HashSet::new();
        for path in named.into_iter().chain(bare) {
            let is_named = path.ends_with(".git");
            if is_named && self.is_written(path) {
                let cover = match path.is_dir() {
                    true => Cover::Pin,
                    false => Cover::ReadOnly,
                };
                self.depend_on_unless_listed(path)?;
                self.add(Guard::new(path, cover, Role::Way, POINTER))?;
            }
            let Some(folder) = git::folder_of(path) else {
                // What it names may yet turn up where the search does not go.
                self.finder.needs_rescan |= self.is_written(path) && self.stamp_of(path)?.is_some();
                continue;
            };
            let top = path.parent().filter(|_| is_named).unwrap_or(&folder);
            for folder in [git::common_of(&folder), folder.clone()] {
                if self.is_granted(&folder)
                    && seen.insert((folder.clone(), is_named.then_some(path)))
                {
                    seen.insert((folder.clone(), None));
                    self.guard_repository(&folder, top)?;
                }
            }
        }
        Ok(())
    }

    /// The search tells by itself when a folder that it lists has changed.
    fn depend_on_unless_listed(&mut self, path: &Path) -> Result<()> {
        match self.finder.search.has_folder(path) {
            true => Ok(()),
            false => self.depend_on(path).map(drop),
        }
    }

    fn guard_repository(&mut self, folder: &Path, top: &Path) -> Result<()> {
        let git_dir = &mut GitDir {
            folder,
            top,
            configs: BTreeSet::new(),
        };
        let pointer = folder.join("commondir");
        self.depend_on_unless_listed(folder)?;
        let pointers_stamp = self.depend_on(&pointer)?;
        for name in ["config", "config.worktree"] {
            self.guard_config(&folder.join(name), git_dir, 0)?;
        }
        if !self.is_written(folder) {
            return Ok(());
        }
        for file in settings::users_files(self.finder.home.as_deref()) {
            self.guard_config(&file, git_dir, 1)?;
        }
        if let Some(stamp) = pointers_stamp {
            // `git worktree add` makes an empty one, and then has it lead to the repository that
            // holds it.
            let is_unwritten = stamp.is(libc::S_IFREG) && stamp.size == 0;
            let is_worktree = is_unwritten
                && folder.parent().is_some_and(|it| it.ends_with("worktrees"))
                || folder.ancestors().nth(2) == Some(&git::common_of(folder));
            let role = if is_worktree { Role::Way } else { Role::Urgent };
            self.add(Guard::new(&pointer, Cover::ReadOnly, role, POINTER))?;
        }
        self.guard_hooks(&folder.join("hooks"), top, false)
    }

    fn guard_config(&mut self, path: &Path, git_dir: &mut GitDir, depth: usize) -> Result<()> {
        let is_spent = depth > MAX_INCLUDES || git_dir.configs.len() > MAX_PARTS;
        if is_spent || !git_dir.configs.insert(path.into()) || self.depend_on(path)?.is_none() {
            return Ok(());
        }
        let mut above = git_dir.folder.ancestors().skip(1);
        let is_submodule =
            above.any(|it| it.ends_with("modules") && it.with_file_name("HEAD").exists());
        let role = Role::GitConfig {
            is_submodule,
            is_included: depth > 0,
        };
        let mut guard = Guard::new(path, Cover::ReadOnly, role, CONFIG);
        guard.is_named_by_setting = depth > 0;
        let Some(guard) = self.follow(guard)? else {
            return Ok(());
        };
        let stamp = self.depend_on(&guard.entry)?;
        let is_link = stamp.is_some_and(|it| it.is(libc::S_IFLNK));
        let real = match is_link.then(|| fs::canonicalize(&guard.entry)).transpose() {
            Ok(real) => real.unwrap_or_else(|| guard.entry.clone()),
            // A copy's link may come before its target, which can then turn up anywhere.
            Err(_) => {
                self.finder.needs_rescan |= self.is_written(&guard.entry);
                return Ok(());
            }
        };
        let text = plain_file::read_start(&real, config::MAX_BYTES + 1).unwrap_or_default();
        // git reads such a file, and hutch can't. One that the sandbox makes is set aside.
        if (text.len() as u64 > config::MAX_BYTES || text.contains(&0))
            && is_granted(git_dir.folder, self.new)
            && !self.grants.iter().any(|it| it.source == real)
        {
            return Err(Error::invalid(format!(
                "cannot check {0} ({CONFIG}): it is over 1 MiB or holds a zero byte; mend it, or \
                 add --ro {0} to go without the masks and guards that it calls for",
                quoted(&real)
            )));
        }
        let clean = without_logins(&text).filter(|_| self.is_granted(&real));
        if let Some((stamp, clean)) = stamp.zip(clean) {
            self.guards.found.push(Guard {
                cover: Cover::Mask,
                role: Role::Secret,
                why: LOGIN,
                stand_in: stand_in::like(&stamp, clean),
                ..guard.clone()
            });
        }
        if self.is_written(&guard.origin) || self.is_written(&guard.entry) {
            self.guards.found.push(guard);
        }
        let (home, top) = (self.finder.home.clone(), git_dir.top);
        let from =
            |folder: &Path, value: &[u8]| settings::path_from(folder, value, home.as_deref());
        for setting in config::parse(&text).unwrap_or_default() {
            let value = setting.text();
            match (&*setting.section, &*setting.key) {
                _ if value.is_empty() => {}
                ("include" | "includeif", "path") => {
                    self.guard_config(&from(&path.with_file_name(""), value), git_dir, depth + 1)?
                }
                ("core", "hookspath") => self.guard_hooks(&from(top, value), top, true)?,
                _ => {
                    let paths = settings::command_words(&setting).filter(|it| it.contains(&b'/'));
                    for script in paths.map(|it| from(top, it)).take(MAX_INCLUDES) {
                        if self.is_written(&script)
                            && self.depend_on(&script)?.is_some()
                            && !script.is_dir()
                        {
                            self.add(Guard {
                                is_named_by_setting: true,
                                ..Guard::new(&script, Cover::ReadOnly, Role::Urgent, SCRIPT)
                            })?;
                        }
                    }
                }
            }
        }
        Ok(())
    }

    fn guard_hooks(&mut self, hooks: &Path, top: &Path, is_named_by_setting: bool) -> Result<()> {
        let stamp = self.depend_on(hooks)?;
        let is_link = stamp.is_some_and(|it| it.is(libc::S_IFLNK));
        let Some(real) = real_path(hooks).ok().filter(|it| self.is_written(it)) else {
            return Ok(());
        };
        // Hooks at the very top would leave nothing writable.
        if top.starts_with(&real) {
            return Ok(());
        }
        // husky's hooks only call the scripts of the same names in the folder above.
        let husky = real.parent().filter(|_| real.ends_with(".husky/_"));
        let whole = husky.unwrap_or(&real);
        let guard = |path: &Path, role, is_named_by_setting| Guard {
            lifted_from: whole.into(),
            is_named_by_setting,
            ..Guard::new(path, Cover::ReadOnly, role, HOOKS)
        };
        let role = if is_link { Role::Urgent } else { Role::Way };
        self.add(guard(hooks, role, is_named_by_setting))?;
        if let Some(husky) = husky {
            self.add(guard(husky, Role::Way, false))?;
        }
        for folder in [&*real].into_iter().chain(husky) {
            self.depend_on(folder)?;
            let listed = fs::read_dir(folder).into_iter().flatten().flatten();
            let mut files: Vec<_> = listed.take(MAX_PARTS).map(|it| it.path()).collect();
            if files.len() == MAX_PARTS {
                files.extend(HOOK_NAMES.split(' ').map(|name| folder.join(name)));
            }
            for file in files.iter().filter(|it| is_hook(it)) {
                // A link is set aside itself, and not the files that it shows.
                self.add(guard(file, Role::Urgent, is_named_by_setting || is_link))?;
            }
        }
        Ok(())
    }
}

/// What is tried by name in a folder that is too full to list.
const HOOK_NAMES: &str = "applypatch-msg commit-msg fsmonitor-watchman post-applypatch \
    post-checkout post-commit post-index-change post-merge post-receive post-rewrite post-update \
    pre-applypatch pre-auto-gc pre-commit pre-merge-commit pre-push pre-rebase pre-receive \
    prepare-commit-msg proc-receive push-to-checkout reference-transaction sendemail-validate update";

fn is_hook(path: &Path) -> bool {
    let name = path.as_os_str().as_bytes();
    !(name.ends_with(b".sample") || name.ends_with(SET_ASIDE.as_bytes()) || path.is_dir())
}
