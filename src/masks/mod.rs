//! What a granted folder keeps back unless it is granted by name: its secrets, and what the host
//! would later run. The same search runs at the grant, and again whenever the folder has changed.

mod drafts;
mod git;
mod grants;
mod hide;
mod hint;
mod history;
mod ignore;
mod names;
mod places;
mod search;
mod secrets;
mod stand_in;
mod state;
pub(crate) mod watcher;

use std::{
    collections::{BTreeSet, HashMap},
    ffi::OsString,
    io,
    path::{Path, PathBuf},
};

use isolate::{Cover, StandIn};
use launch::{
    Cannot, Error, Result,
    plan::{Granted, HIDDEN},
    quoted,
    resolver::real_path,
};

#[cfg(feature = "services")]
pub(crate) use self::names::is_secret;
pub(crate) use self::{
    drafts::Drafts,
    grants::{Guarded, announce, kept_back},
    hide::MAX_HIDDEN,
    names::SET_ASIDE,
    places::{Covers, places},
    state::state_folder,
};
use self::{
    hide::Hidden,
    search::{Finding, FindingKind, Inherited, NameSearch, SearchScope},
};
use crate::{autorun, plain_file::Stamp};

/// How many folders with secrets may be moved. Each takes a descriptor of the supervisor's.
const MAX_MOVABLE: usize = 128;

/// What becomes of an entry that the sandbox has made itself.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Role {
    /// It is covered all the same.
    Fixed,
    /// It stays open.
    Secret,
    /// It stays writable, and what it leads to is guarded in its turn.
    Way,
    /// It is set aside when the command ends. Until then it may be a test's, or part of a checkout.
    Autorun,
    /// It is set aside at once, as git, a login or a shell on the host may come by at any time.
    Urgent,
    /// It loses the settings that run a program.
    GitConfig {
        is_submodule: bool,
        is_included: bool,
    },
}

impl Role {
    /// Whether it is a repository's own config, and not a file that one includes.
    fn is_own_config(self) -> bool {
        matches!(self, Self::GitConfig { is_included, .. } if !is_included)
    }
}

#[derive(Clone)]
pub(crate) struct Guard {
    /// The host path that called for it. Its parents are real folders.
    pub(crate) origin: PathBuf,
    /// What is covered: `origin`, or what that leads to.
    pub(crate) entry: PathBuf,
    /// The folders and links that must stay where they are.
    pub(crate) way: Vec<PathBuf>,
    /// A grant by name lifts it if it lies between this folder and `origin`.
    lifted_from: PathBuf,
    /// Whether one of git's settings leads to it, and not its own name or place.
    pub(crate) is_named_by_setting: bool,
    pub(crate) cover: Cover,
    pub(crate) role: Role,
    pub(crate) why: &'static str,
    stand_in: StandIn,
    /// What makes git pass over it, if git does not track it.
    ignore_line: Option<Vec<u8>>,
}

impl Guard {
    fn new(origin: &Path, cover: Cover, role: Role, why: &'static str) -> Self {
        Self {
            origin: origin.into(),
            entry: origin.into(),
            way: Vec::new(),
            lifted_from: origin.into(),
            is_named_by_setting: false,
            cover,
            role,
            why,
            stand_in: StandIn::default(),
            ignore_line: None,
        }
    }

    pub(crate) fn is_untracked(&self) -> bool {
        self.ignore_line.is_some()
    }

    /// Whether only the folders that it lies in lead the search to it.
    pub(crate) fn is_movable_secret(&self) -> bool {
        self.role == Role::Secret && self.why != secrets::SOCKET && self.way.is_empty()
    }

    pub(crate) fn is_lifted(&self, grants: &[Granted]) -> bool {
        let names_it = |Granted { source, .. }: &Granted| {
            *source == self.entry
                || (self.origin.starts_with(source) && source.starts_with(&self.lifted_from))
        };
        let mut named = grants.iter().filter(|it| it.is_named && names_it(it));
        self.why != HIDDEN && named.any(|it| it.writes_host() || self.cover == Cover::Mask)
    }
}

/// What one scan of the grants has found.
#[derive(Clone, Default)]
pub(crate) struct Guards {
    pub(crate) found: Vec<Guard>,
    /// Files with a secret's name that need no mask, because history shows them.
    pub(crate) committed: Vec<PathBuf>,
    /// Whether there are files that hutch has set aside.
    pub(crate) has_set_aside: bool,
    /// Each checkout's `info/exclude`, where the sandbox's global ignore file would not be read.
    exclude_files: Vec<(PathBuf, PathBuf)>,
}

impl Guards {
    /// Those that none of the `grants` lifts.
    fn in_force<'a>(&'a self, grants: &'a [Granted]) -> impl Iterator<Item = &'a Guard> {
        self.found.iter().filter(|it| !it.is_lifted(grants))
    }
}

/// Looks at a sandbox's grants, and remembers enough to tell when it must look again.
#[derive(Default)]
pub(crate) struct Finder {
    search: NameSearch,
    hidden: Hidden,
    /// The audit log, which is masked in any grant.
    pub(crate) log: Option<PathBuf>,
    /// So are these.
    pub(crate) secret_files: Vec<PathBuf>,
    /// The caller's.
    home: Option<PathBuf>,
    /// The system's folders, in which only `--hide` covers anything.
    system: Vec<Granted>,
    /// Whether Landlock leaves sockets, and pipes in read-only grants, within reach.
    masks_sockets: bool,
    masks_pipes: bool,
    /// Whether the command can be root of an image, whom no mode keeps out of the caller's files.
    overrides_modes: bool,
    /// Whether git inside reads the ignore file in the sandbox's own home.
    pub(crate) has_ignore_file: bool,
    /// Venvs whose Python is not in the sandbox.
    stranded: Vec<PathBuf>,
    /// The folders that have been masked whole since they were granted.
    whole: Vec<Guard>,
    /// Checkouts that an index names as parts of itself, wherever they lie.
    linked: BTreeSet<PathBuf>,
    /// The folders with secrets that are not pinned.
    movable: BTreeSet<PathBuf>,
    /// The folders that were masked at their grant, as they could not be looked into.
    locked: Vec<Stamp>,
    /// The caller's other folders in writable grants that the last scan could not look into.
    closed: Vec<PathBuf>,
    /// What else the last scan depended on.
    dependencies: HashMap<OsString, Option<Stamp>>,
    needs_rescan: bool,
}

/// One scan.
struct Scan<'a> {
    finder: &'a mut Finder,
    grants: &'a [Granted],
    /// Those of `grants` that no sandbox has had yet.
    new: &'a [Granted],
    guards: Guards,
}

impl Finder {
    pub(crate) fn is_stale(&mut self) -> bool {
        let mut dependencies = self.dependencies.iter();
        self.search.is_stale()
            || self.needs_rescan
            || dependencies.any(|(path, then)| *then != Stamp::of(path.as_ref()).ok())
    }

    fn find_home(&mut self) {
        let look_up = || real_path(&launch::host::callers_home()?).ok();
        self.home = self.home.take().or_else(look_up);
    }

    /// Calls for another scan.
    pub(crate) fn invalidate(&mut self) {
        self.needs_rescan = true;
    }

    /// Whether the file was in plain view when its folder was granted.
    pub(crate) fn has_listed(&self, file: &Stamp) -> bool {
        self.search.first_inodes.contains(&file.id.1)
    }

    /// Whether the folder that holds `entry` was in that place when it was granted.
    pub(crate) fn had_folder_of(&self, entry: &Path) -> bool {
        let folder = entry.parent().unwrap_or(entry);
        let placed = Stamp::of(folder).map(|it| search::placed(folder, &it));
        placed.is_ok_and(|it| self.search.first_inodes.contains(&it))
    }

    /// Says which part of `grants` the last scan left out, if it did.
    pub(crate) fn cut_short(&self) -> Option<String> {
        Some(format!(
            "the search for secrets stopped at {}, at its limit of {} entries or {} seconds; from \
             there on nothing is masked or guarded, so grant smaller folders",
            quoted(self.search.cut_at.as_ref()?),
            search::MAX_ENTRIES,
            search::MAX_TIME.as_secs()
        ))
    }

    /// `new` are those of `grants` that no sandbox has had yet.
    pub(crate) fn find(&mut self, grants: &[Granted], new: &[Granted]) -> Result<Guards> {
        (self.dependencies, self.needs_rescan) = (HashMap::new(), false);
        self.closed.clear();
        let mut scan = Scan {
            finder: self,
            grants,
            new,
            guards: Guards::default(),
        };
        scan.hide_own_files()?;
        scan.hide_paths()?;
        if grants.iter().any(|grant| grant.is_named) {
            scan.hide_state()?;
            scan.search()?;
        }
        scan.pin_further_secrets();
        let mut guards = scan.guards;
        guards.found.sort_by(|a, b| a.origin.cmp(&b.origin));
        Ok(guards)
    }
}

impl Scan<'_> {
    fn search(&mut self) -> Result<()> {
        if !self.new.is_empty() {
            self.finder.find_home();
        }
        let piecemeal = self.mask_in_homes()?;
        let finder = &mut *self.finder;
        let home = finder.home.as_deref();
        let named = self.grants.iter().filter(|it| it.is_named);
        let top = |folder: &PathBuf, is_credentials| {
            let context = Inherited::at_top(folder, is_credentials, home);
            (folder.clone(), context)
        };
        let tops = piecemeal.iter().map(|folder| top(folder, true));
        let masks = (self.guards.found.iter()).filter(|it| it.role == Role::Fixed);
        let masks = (masks.chain(&finder.whole)).filter(|it| it.cover == Cover::Mask);
        let scope = SearchScope {
            tops: tops.chain(named.map(|it| top(&it.source, false))).collect(),
            masked: masks.map(|it| it.entry.clone()).collect(),
            globs: &finder.hidden.globs,
            has_new_grant: !self.new.is_empty(),
            home,
        };
        let found = finder.search.run(&scope)?;
        if let (Some(folder), false) = (&finder.search.cut_at, finder.hidden.globs.is_empty()) {
            return Err(Error::invalid(format!(
                "cannot match --hide's globs from {} on, as the search stops after {} entries or \
                 {} seconds; grant smaller folders, or name the paths",
                quoted(folder),
                search::MAX_ENTRIES,
                search::MAX_TIME.as_secs()
            )));
        }
        self.mask_secrets(&found)?;
        self.guard_repositories(&found)?;
        for venv in self.finder.stranded.clone() {
            let why = "its Python is not in the sandbox";
            self.add(Guard::new(&venv, Cover::ReadOnly, Role::Way, why))?;
        }
        for Finding { path, kind } in &found {
            if let (FindingKind::Autorun(why), true) = (kind, self.is_written(path)) {
                self.guard_autorun(path, why)?;
            }
        }
        Ok(())
    }

    /// A secret that could not be moved back must not be moved at all.
    fn pin_further_secrets(&mut self) {
        let movable = &mut self.finder.movable;
        for guard in &mut self.guards.found {
            let folder = guard.origin.parent().unwrap_or(&guard.origin);
            if !guard.is_movable_secret() || !is_written(folder, self.grants) {
                continue;
            }
            if movable.len() < MAX_MOVABLE {
                movable.insert(folder.into());
            } else if !movable.contains(folder) {
                guard.way = folder.ancestors().map(Into::into).collect();
            }
        }
    }

    fn guard_autorun(&mut self, path: &Path, why: &'static str) -> Result<()> {
        let tool = path.parent().filter(|folder| {
            let name = folder.file_name().unwrap_or_default();
            autorun::first_names().iter().any(|first| name == *first)
        });
        let role = match autorun::ANYWHERE.iter().any(|it| it.0 == why) {
            true => Role::Autorun,
            false => Role::Urgent,
        };
        self.add(Guard {
            lifted_from: tool.unwrap_or(path).into(),
            ..Guard::new(path, Cover::ReadOnly, role, why)
        })
    }

    fn is_granted(&self, path: &Path) -> bool {
        is_granted(path, self.grants)
    }

    fn is_written(&self, path: &Path) -> bool {
        is_written(path, self.grants)
    }

    /// The stamp of `path`, a change of which calls for another scan.
    fn depend_on(&mut self, path: &Path) -> Result<Option<Stamp>> {
        let stamp = self.stamp_of(path)?;
        self.finder.needs_rescan |= stamp.is_some_and(|it| !search::has_settled(&it));
        self.finder.dependencies.insert(path.into(), stamp);
        Ok(stamp)
    }

    /// As this scan first saw it.
    fn stamp_of(&self, path: &Path) -> Result<Option<Stamp>> {
        match self.finder.dependencies.get(path.as_os_str()) {
            Some(stamp) => Ok(*stamp),
            None => if_there(path, Stamp::of(path)),
        }
    }

    /// Guards what `guard.origin` leads to, if it exists.
    fn add(&mut self, guard: Guard) -> Result<()> {
        let followed = self.follow(guard)?;
        self.guards.found.extend(followed);
        Ok(())
    }

    /// Makes the guard's paths real. A link to nothing granted stands for itself.
    fn follow(&self, mut guard: Guard) -> Result<Option<Guard>> {
        let path = &guard.origin;
        // Most paths are absent, and this says so in one call.
        if self.stamp_of(path)?.is_none() {
            return Ok(None);
        }
        let Some((entries, passed)) = if_there(path, hide::resolve(path))? else {
            return Ok(None);
        };
        let own = entries[0].clone();
        let target = entries.get(1).filter(|it| self.is_granted(it));
        guard.entry = target.unwrap_or(&own).clone();
        // A pin is a mount, and no file can be renamed across one. So a folder is only pinned where
        // the next search would not find the entry by its name.
        if guard.entry != *path || guard.role == Role::Fixed {
            guard.way = passed;
        }
        if guard.lifted_from == *path {
            guard.lifted_from.clone_from(&own);
        }
        guard.origin = own;
        Ok(Some(guard))
    }
}

fn is_granted(path: &Path, grants: &[Granted]) -> bool {
    grants.iter().any(|it| path.starts_with(&it.source))
}

/// Whether the sandbox's writes at `path` reach the host.
pub(crate) fn is_written(path: &Path, grants: &[Granted]) -> bool {
    (grants.iter()).any(|it| it.writes_host() && path.starts_with(&it.source))
}

/// After these errors the path may well be there, and readable a moment later.
fn is_transient(error: &io::Error) -> bool {
    use libc::{EIO, EMFILE, ENFILE, ENOMEM, ETIMEDOUT};
    let code = error.raw_os_error();
    matches!(code, Some(EIO | EMFILE | ENFILE | ENOMEM | ETIMEDOUT))
}

/// `None` if `path` is absent, or out of the sandbox's reach too.
fn if_there<T>(path: &Path, result: io::Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if is_transient(&error) => {
            Err(error).cannot(format_args!("look for what to mask at {}", quoted(path)))
        }
        result => Ok(result.ok()),
    }
}
