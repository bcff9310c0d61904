//! Lists the granted folders, nearest to the top first, for entries whose names call for a look.
//! It follows no link, and is bounded. A repeated search lists only the folders that have changed.

use std::{
    collections::{HashMap, VecDeque},
    ffi::{OsStr, OsString},
    fs::File,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    io,
    mem::take,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    time::{Duration, Instant, SystemTime},
};

use launch::{Result, is_among};
use nix::{fcntl::OFlag, sys::statfs};
use rustix::fs::FileType;

use super::{
    drafts,
    hide::Globs,
    if_there,
    names::{self, Suspect},
};
use crate::{
    autorun,
    plain_file::{self, Stamp},
    tree,
};

pub(super) const MAX_ENTRIES: usize = 500_000;
pub(super) const MAX_TIME: Duration = Duration::from_secs(2);
/// How many files are read whose names give no sign of what they hold.
pub(super) const MAX_UNMARKED: usize = 256;

/// A `.git` with more entries is searched again whenever its times change.
const MAX_COMPARED: usize = 1024;

/// Why an entry needs a look.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum FindingKind {
    File(Suspect),
    Socket,
    Pipe,
    /// It matches one of the caller's globs.
    Hidden,
    /// A folder that can't be listed.
    Locked,
    Autorun(&'static str),
    /// A `.git`, or another folder that git would take for a repository.
    Repository,
}

/// What the folders above an entry say about it.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Inherited {
    holds_credentials: bool,
    holds_tests: bool,
    holds_test_data: bool,
    /// Only the caller's globs count here.
    holds_dependencies: bool,
    /// The host may run an entry here, whatever its name starts with.
    is_near_autorun: bool,
}

impl Inherited {
    pub(super) fn at_top(folder: &Path, holds_credentials: bool, home: Option<&Path>) -> Self {
        Self {
            holds_credentials,
            is_near_autorun: autorun::why(folder, true, home).is_some(),
            ..Self::default()
        }
    }

    fn kind_of(self, name: &[u8], file_type: FileType) -> Option<FindingKind> {
        let suspect = match file_type {
            FileType::Socket => return Some(FindingKind::Socket),
            FileType::Fifo => return Some(FindingKind::Pipe),
            FileType::RegularFile | FileType::Symlink if !self.holds_test_data => {
                let is_credentials = self.holds_credentials
                    || (file_type == FileType::Symlink
                        && is_among(names::CREDENTIAL_FOLDERS, name));
                match is_credentials {
                    true => Suspect::Secret("credentials"),
                    false => names::suspect(name)?,
                }
            }
            _ => return None,
        };
        match suspect {
            Suspect::Secret(_) | Suspect::Settings => Some(FindingKind::File(suspect)),
            _ if self.holds_tests || file_type == FileType::Symlink => None,
            _ => Some(FindingKind::File(suspect)),
        }
    }
}

struct ListedFolder {
    /// `None` if it must be listed again in any case.
    stamp: Option<Stamp>,
    context: Inherited,
    size: usize,
    /// An empty name stands for the folder itself.
    found: Vec<(OsString, FindingKind)>,
    folders: Vec<(OsString, Inherited)>,
    /// Only for a `.git` in which nothing but the names tells the search anything.
    names: Option<(Stamp, DirEntries)>,
}

impl ListedFolder {
    fn is_current(&mut self, path: &Path) -> bool {
        if self.stamp.is_some() && self.stamp == Stamp::of(path).ok() {
            return true;
        }
        // Every sandbox makes and removes a draft of git's config there, and so changes its times.
        let relist = |(then, names): &(Stamp, DirEntries)| {
            let file = File::from(plain_file::open_with(path, OFlag::O_DIRECTORY).ok()?);
            let (now, mut entries) = (Stamp::from(file.metadata().ok()?), DirEntries::default());
            let settled = Some(now).filter(has_settled);
            let is_whole = tree::list(file, |name, file_type, _| {
                entries.push(name.as_bytes(), file_type);
                entries.types.len() < MAX_COMPARED
            });
            let is_same = now.is_same_file(then) && now.mode == then.mode;
            (is_whole.ok()? && is_same && entries.without_drafts().eq(names.without_drafts()))
                .then_some(settled)
        };
        let settled = self.names.as_ref().and_then(relist);
        self.stamp = settled.flatten();
        settled.is_some()
    }
}

/// Where to search, and for what besides the usual.
pub(super) struct SearchScope<'a> {
    pub(super) tops: Vec<(PathBuf, Inherited)>,
    /// Folders that are masked whole.
    pub(super) masked: Vec<PathBuf>,
    pub(super) globs: &'a Globs,
    pub(super) has_new_grant: bool,
    pub(super) home: Option<&'a Path>,
}

pub(super) struct Finding {
    pub(super) path: PathBuf,
    pub(super) kind: FindingKind,
}

#[derive(Default)]
pub(super) struct NameSearch {
    /// Keyed by text, which compares much faster than a path does.
    folders: HashMap<OsString, ListedFolder>,
    /// The first folder that a bound kept from being listed whole.
    pub(super) cut_at: Option<PathBuf>,
    /// Those of the entries that were listed when a grant was new, and the folders as `placed`.
    pub(super) first_inodes: Vec<u64>,
}

impl NameSearch {
    /// Forgets the folders that have changed, and says whether there were any.
    pub(super) fn is_stale(&mut self) -> bool {
        let count = self.folders.len();
        self.folders.retain(|path, it| it.is_current(path.as_ref()));
        self.folders.len() < count
    }

    pub(super) fn has_folder(&self, path: &Path) -> bool {
        self.folders.contains_key(path.as_os_str())
    }

    pub(super) fn run(&mut self, scope: &SearchScope) -> Result<Vec<Finding>> {
        let (mut known, mut found) = (take(&mut self.folders), Vec::new());
        let mut queue = VecDeque::from(scope.tops.clone());
        let mut lister = Lister {
            scope,
            left: MAX_ENTRIES,
            deadline: Instant::now() + MAX_TIME,
            is_cut: false,
            first_names: autorun::first_names(),
            inodes: Vec::new(),
            endings: Vec::new(),
        };
        let mut unmarked = 0;
        self.cut_at = None;
        while let Some((path, context)) = queue.pop_front() {
            // However large one grant is, the top of each other one is looked at.
            let is_top = || scope.tops.iter().any(|top| top.0 == path);
            if self.folders.contains_key(path.as_os_str()) || (lister.is_spent() && !is_top()) {
                lister.is_cut |= !self.folders.contains_key(path.as_os_str());
            } else if let Some(folder) = match known.remove(path.as_os_str()) {
                Some(folder) if folder.context == context => Some(folder),
                _ => lister.list(&path, context)?,
            } {
                lister.left = lister.left.saturating_sub(folder.size);
                for &(ref name, kind) in &folder.found {
                    let is_unmarked = kind == FindingKind::File(Suspect::Unmarked);
                    unmarked += usize::from(is_unmarked);
                    if !is_unmarked || unmarked <= MAX_UNMARKED {
                        let path = if name.is_empty() {
                            path.clone()
                        } else {
                            path.join(name)
                        };
                        found.push(Finding { path, kind });
                    }
                }
                let below = (folder.folders.iter()).map(|(name, it)| (path.join(name), *it));
                let is_masked = |it: &Path| scope.masked.iter().any(|masked| masked == it);
                queue.extend(below.filter(|(path, _)| !is_masked(path)));
                self.folders.insert(path.clone().into(), folder);
            }
            if lister.is_cut {
                self.cut_at.get_or_insert(path);
            }
        }
        if scope.has_new_grant {
            self.first_inodes.append(&mut lister.inodes);
        }
        Ok(found)
    }
}

struct Lister<'a> {
    scope: &'a SearchScope<'a>,
    left: usize,
    deadline: Instant,
    is_cut: bool,
    first_names: Vec<&'static str>,
    inodes: Vec<u64>,
    /// Those that have been met, and whether each is plain.
    endings: Vec<(Vec<u8>, bool)>,
}

/// A number for one folder at one path.
pub(super) fn placed(path: &Path, folder: &Stamp) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one((path.as_os_str(), folder.id, folder.born))
}

/// A change within one step of the file system's clock leaves a folder's times as they were.
pub(super) fn has_settled(stamp: &Stamp) -> bool {
    let since_epoch = stamp.changed.duration_since(SystemTime::UNIX_EPOCH);
    let is_coarse = since_epoch.is_ok_and(|it| it.subsec_nanos() == 0);
    let step = Duration::from_millis(if is_coarse { 2000 } else { 20 });
    // A time in the future, as from a server's clock, is as good as an old one.
    let age = plain_file::clock().duration_since(stamp.changed);
    age.map_or_else(
        |ahead| ahead.duration() > step && stamp.changed > SystemTime::now(),
        |age| age > step,
    )
}

impl Lister<'_> {
    fn is_spent(&self) -> bool {
        self.left == 0 || Instant::now() > self.deadline
    }

    fn list(&mut self, path: &Path, context: Inherited) -> Result<Option<ListedFolder>> {
        let (stamp, file) = match plain_file::open_with(path, OFlag::O_DIRECTORY).map(File::from) {
            Ok(file) => (file.metadata().map(Stamp::from), Some(file)),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                (Stamp::of(path), None)
            }
            Err(error) => (Err(error), None),
        };
        let is_too_deep = |it: &io::Error| it.raw_os_error() == Some(libc::ENAMETOOLONG);
        self.is_cut |= stamp.as_ref().is_err_and(is_too_deep);
        let Some(stamp) = if_there(path, stamp)? else {
            return Ok(None);
        };
        // The kernel's own file systems hold no secrets by name, and have no size.
        if stamp.size == 0 && file.as_ref().is_some_and(is_kernels) {
            return Ok(None);
        }
        self.inodes.push(placed(path, &stamp));
        // Asked first, or a change that the listing has missed could pass for an old one.
        let settled = Some(stamp).filter(has_settled);
        let mut entries = DirEntries::default();
        let is_whole = match &file {
            Some(file) => self.read(file, path, &mut entries)?,
            None => false,
        };
        if !is_whole {
            entries.guess(path);
        }
        let mut folder = ListedFolder {
            stamp: settled,
            context,
            size: entries.types.len() + 1,
            found: Vec::new(),
            folders: Vec::new(),
            names: None,
        };
        self.sort(path, &entries, &mut folder);
        // Without the right to search it, even the names that are listed lead nowhere.
        if file.is_none() || stamp.mode & 0o100 == 0 {
            folder.found.push((OsString::new(), FindingKind::Locked));
        }
        // A link, or an entry that was found, may be replaced by another of its name.
        let goes_by_names = path.ends_with(".git")
            && is_whole
            && folder.found.iter().all(|it| it.0.is_empty())
            && entries.iter().all(|it| it.1 != FileType::Symlink);
        folder.names = goes_by_names.then_some((stamp, entries));
        Ok(Some(folder))
    }

    /// Says whether it has read them all.
    fn read(&mut self, file: &File, path: &Path, entries: &mut DirEntries) -> Result<bool> {
        let is_whole = tree::list(file, |name, file_type, inode| {
            self.inodes.push(inode);
            entries.push(name.as_bytes(), file_type);
            let count = entries.types.len();
            let is_spent =
                count % 4096 == 4095 && (count > self.left || Instant::now() > self.deadline);
            self.is_cut |= is_spent;
            !is_spent
        });
        Ok(if_there(path, is_whole)? == Some(true))
    }

    fn has_plain_ending(&mut self, name: &[u8]) -> bool {
        const MAX_ENDINGS: usize = 64;
        let dot = name.iter().rposition(|&it| it == b'.');
        let Some(dot) = dot.filter(|_| !matches!(name, [b'.' | b'#', ..])) else {
            return false;
        };
        let (stem, ending) = (&name[..dot], &name[dot + 1..]);
        if matches!(ending, b"json" | b"txt") {
            let is_named = |first: &&str| first.as_bytes().eq_ignore_ascii_case(name);
            return !(names::may_name_key(stem) || self.first_names.iter().any(is_named));
        }
        match self.endings.iter().position(|it| it.0 == ending) {
            Some(index) => self.endings.swap(0, index),
            None if self.endings.len() == MAX_ENDINGS => return false,
            None => (self.endings).insert(0, (ending.into(), names::is_plain_ending(ending))),
        }
        self.endings[0].1
    }

    fn sort(&mut self, path: &Path, entries: &DirEntries, folder: &mut ListedFolder) {
        let (SearchScope { globs, home, .. }, mut context) = (self.scope, folder.context);
        let has = |wanted: &str| entries.iter().any(|(name, _)| name == wanted.as_bytes());
        let own_name = path.file_name().unwrap_or_default();
        context.holds_dependencies |= own_name == "target" && has("CACHEDIR.TAG");
        if has(".git") {
            (context.holds_tests, context.holds_test_data) = (false, false);
        }
        let is_repository =
            own_name == ".git" || has("HEAD") && (has("objects") || has("commondir"));
        if is_repository && !context.holds_dependencies {
            (folder.found).push((OsString::new(), FindingKind::Repository));
        }
        let is_near_autorun = context.is_near_autorun || autorun::is_home(path, *home);
        let mut unmarked = 0;
        let goes_by_name = globs.is_empty() && !context.holds_credentials && !is_near_autorun;
        for (name, file_type) in entries.iter() {
            if goes_by_name && file_type == FileType::RegularFile && self.has_plain_ending(name) {
                continue;
            }
            let own = OsStr::from_bytes(name);
            let mut add = |kind| folder.found.push((own.into(), kind));
            let is_folder = file_type == FileType::Directory;
            if globs.hide(path, own) {
                add(FindingKind::Hidden);
                continue;
            }
            let mut below = Inherited {
                is_near_autorun: false,
                ..context
            };
            if !context.holds_dependencies {
                let is_first = |first: &&str| first.as_bytes().eq_ignore_ascii_case(name);
                if is_near_autorun || self.first_names.iter().any(is_first) {
                    let entry = path.join(own);
                    match autorun::why(&entry, file_type == FileType::Symlink, *home) {
                        // The folder that the host runs stands for all in it.
                        Some(why) if autorun::why(path, false, *home).is_none() => {
                            add(FindingKind::Autorun(why))
                        }
                        _ => below.is_near_autorun = autorun::why(&entry, true, *home).is_some(),
                    }
                }
                if name == b".git" && !is_folder {
                    add(FindingKind::Repository);
                } else if let Some(kind) = context.kind_of(name, file_type) {
                    let is_unmarked = kind == FindingKind::File(Suspect::Unmarked);
                    unmarked += usize::from(is_unmarked);
                    if !is_unmarked || (unmarked <= MAX_UNMARKED && !is_repository) {
                        add(kind);
                    }
                }
            }
            if is_folder {
                below.holds_credentials |= is_among(names::CREDENTIAL_FOLDERS, name);
                below.holds_tests |= is_among(names::TESTS, name);
                below.holds_test_data |= is_among(names::TEST_DATA, name);
                below.holds_dependencies |= is_among(names::DEPENDENCIES, name)
                    || (is_repository && is_among("objects refs logs lfs rr-cache annex", name))
                    || (own_name == ".git" && !is_among("modules worktrees", name));
                if !below.holds_dependencies || !globs.is_empty() {
                    folder.folders.push((own.into(), below));
                }
            }
        }
    }
}

fn is_kernels(folder: &File) -> bool {
    use statfs::{CGROUP_SUPER_MAGIC, CGROUP2_SUPER_MAGIC, PROC_SUPER_MAGIC, SYSFS_MAGIC};
    let kind = statfs::fstatfs(folder).map(|it| it.filesystem_type());
    matches!(
        kind,
        Ok(PROC_SUPER_MAGIC | SYSFS_MAGIC | CGROUP_SUPER_MAGIC | CGROUP2_SUPER_MAGIC)
    )
}

/// The names in a folder, end to end.
#[derive(Default)]
struct DirEntries {
    names: Vec<u8>,
    /// With where each name ends.
    types: Vec<(usize, FileType)>,
}

impl DirEntries {
    fn push(&mut self, name: &[u8], file_type: FileType) {
        self.names.extend_from_slice(name);
        self.types.push((self.names.len(), file_type));
    }

    /// Adds the entries that a program would look for by name.
    fn guess(&mut self, folder: &Path) {
        use names::{CREDENTIAL_FOLDERS, CREDENTIALS, SETTINGS, USUAL_DOTENV};
        let git = ".git HEAD objects commondir modules worktrees";
        let lists = [USUAL_DOTENV, CREDENTIALS, CREDENTIAL_FOLDERS, SETTINGS, git];
        let paths = autorun::each(&autorun::ANYWHERE).chain(autorun::each(&autorun::IN_HOME));
        let usual = lists.into_iter().flat_map(|list| list.split(' '));
        let mut names: Vec<_> = usual.chain(paths.flat_map(|it| it.0.split('/'))).collect();
        names.sort_unstable();
        names.dedup();
        for (listed, _) in self.iter() {
            if let Ok(index) = names.binary_search_by(|it| it.as_bytes().cmp(listed)) {
                names.remove(index);
            }
        }
        for name in names {
            if let Ok(stamp) = Stamp::of(&folder.join(name)) {
                self.push(name.as_bytes(), FileType::from_raw_mode(stamp.mode));
            }
        }
    }

    fn without_drafts(&self) -> impl Iterator<Item = (&[u8], FileType)> {
        self.iter().filter(|&(name, file_type)| {
            !(file_type == FileType::RegularFile
                && name.starts_with(drafts::PREFIX.as_bytes())
                && names::suspect(name).is_none())
        })
    }

    fn iter(&self) -> impl Iterator<Item = (&[u8], FileType)> {
        let mut start = 0;
        (self.types.iter())
            .map(move |&(end, it)| (&self.names[std::mem::replace(&mut start, end)..end], it))
    }
}
