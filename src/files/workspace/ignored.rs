//! Tells the changes that git ignores. Only the host's rules count, so that no edit to a
//! `.gitignore` in the sandbox can hide another edit.

use std::{
    collections::HashMap,
    env,
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    rc::Rc,
};

use gix_ignore::glob::{Pattern, pattern::Case, wildmatch::Mode};
use nix::fcntl::OFlag;

use super::{Change, Kind, Layer, indexes};
use crate::{
    git::{
        Repository, config,
        portable::{IGNORE, Portable},
        settings,
    },
    plain_file,
};

/// Why a change is ignored.
pub(super) struct Ignored {
    /// The file or the outermost folder that the rule matches, on the host.
    pub(super) top: PathBuf,
    pub(super) rule: String,
}

/// One answer for each of `changes`, which are in their usual order.
pub(super) fn among(layer: &Layer, changes: &[Change]) -> Vec<Option<Rc<Ignored>>> {
    let mut rules = IgnoreRules::above(&layer.source);
    let paths = Vec::from_iter(changes.iter().map(|it| layer.source.join(&it.path)));
    let judge = |(change, path): (&Change, &PathBuf)| {
        let mut sides = change.before.iter().chain(&change.after);
        rules.go_to(path.parent()?);
        rules.judge(path, sides.all(|it| it.kind == Kind::Folder))
    };
    let mut found: Vec<_> = changes.iter().zip(&paths).map(judge).collect();

    // git ignores no file that it tracks, on the host or after a `git add -f` inside.
    let matched = (0..paths.len()).filter(|&at| found[at].is_some());
    let places: HashMap<_, _> = matched.map(|at| (&*paths[at], at)).collect();
    for repository in rules.repositories.iter().filter(|_| !places.is_empty()) {
        let Some(index) = repository.index() else {
            let inside = (places.iter()).filter(|(path, _)| path.starts_with(&repository.top));
            inside.for_each(|(_, &at)| found[at] = None);
            continue;
        };
        let below = repository.folder.strip_prefix(&layer.source).ok();
        let theirs = below.and_then(|folder| indexes::in_upper(layer, &folder.join("index")));
        let mut keep = |path: &[u8]| {
            if let Some(&at) = places.get(&*repository.top.join(OsStr::from_bytes(path))) {
                found[at] = None;
            }
        };
        for index in [index].iter().chain(&theirs) {
            index.each(|_, _| true, |path, _| keep(path));
        }
    }
    // Nor does it ignore the folders above such a file.
    let mut next_kept = Path::new("");
    for (path, found) in paths.iter().zip(&mut found).rev() {
        if found.is_none() || next_kept.starts_with(path) {
            (*found, next_kept) = (None, path);
        }
    }
    found
}

/// The rules of each folder from the top of a checkout down to the current one.
#[derive(Default)]
struct IgnoreRules {
    levels: Vec<Level>,
    repositories: Vec<Repository>,
}

struct Level {
    folder: PathBuf,
    /// The weakest first.
    patterns: Vec<Pattern>,
    /// Whether the rules of the folders above end here.
    is_top: bool,
    ignored: Option<Rc<Ignored>>,
}

impl IgnoreRules {
    fn above(source: &Path) -> Self {
        let mut rules = Self::default();
        let top = source.ancestors().find(|it| it.join(".git").exists());
        rules.enter(top.unwrap_or(source).into());
        rules.go_to(source);
        // Whoever works on an ignored folder wants to see the changes in it.
        if rules.levels.iter().any(|level| level.ignored.is_some()) {
            rules.levels.clear();
            rules.enter(source.into());
        }
        rules
    }

    fn go_to(&mut self, folder: &Path) {
        let is_left = |level: &mut Level| !folder.starts_with(&level.folder);
        while self.levels.pop_if(is_left).is_some() {}
        let mut path = (self.levels.last()).map_or_else(PathBuf::new, |it| it.folder.clone());
        for name in folder.iter().skip(path.iter().count()) {
            path.push(name);
            self.enter(path.clone());
        }
    }

    fn enter(&mut self, folder: PathBuf) {
        let is_on_host = || plain_file::open_with(&folder, OFlag::O_PATH).is_ok();
        let repository = Repository::at(&folder).filter(|_| is_on_host());
        let starts_anew = repository.is_some() || self.levels.is_empty();
        let ignored = (!starts_anew).then(|| self.judge(&folder, true)).flatten();
        let mut texts = Vec::new();
        if starts_anew {
            texts.extend(users_rules(&folder, repository.as_ref()));
            let excluded = repository.as_ref().map(|it| it.common.join("info/exclude"));
            texts.extend(excluded.and_then(|file| read(&file)));
        }
        if ignored.is_none() {
            texts.extend(read(&folder.join(".gitignore")));
        }
        let lines = texts.iter().flat_map(|text| gix_ignore::parse(text, false));
        let patterns = lines.map(|(pattern, ..)| pattern).collect();
        self.repositories.extend(repository);
        self.levels.push(Level {
            is_top: starts_anew || folder.ends_with(".git"),
            folder,
            patterns,
            ignored,
        });
    }

    /// `path` lies in the current folder.
    fn judge(&self, path: &Path, is_folder: bool) -> Option<Rc<Ignored>> {
        let inherited = self.levels.last()?.ignored.clone();
        if inherited.is_some() || path.ends_with(".git") {
            return inherited;
        }
        let top = self.levels.iter().rposition(|level| level.is_top)?;
        let levels = self.levels[top..].iter().rev();
        let mut levels = levels.filter(|level| !level.patterns.is_empty());
        let rule = levels.find_map(|level| {
            let below = path.strip_prefix(&level.folder).ok()?;
            let below = below.as_os_str().as_bytes();
            let name = below.iter().rposition(|&it| it == b'/').map(|at| at + 1);
            let (case, mode) = (Case::Sensitive, Mode::NO_MATCH_SLASH_LITERAL);
            level.patterns.iter().rfind(|pattern| {
                pattern.matches_repo_relative_path(below.into(), name, Some(is_folder), case, mode)
            })
        })?;
        (!rule.is_negative()).then(|| {
            let (top, rule) = (path.into(), rule.to_string());
            Rc::new(Ignored { top, rule })
        })
    }
}

fn read(file: &Path) -> Option<Vec<u8>> {
    plain_file::read(file, config::MAX_BYTES).ok()
}

/// The rules for all of the user's repositories, unless this one names another file.
fn users_rules(top: &Path, repository: Option<&Repository>) -> Option<Vec<u8>> {
    let home = env::home_dir();
    match repository.and_then(|it| config::last(&it.settings, "core", "excludesfile")) {
        Some(named) => {
            let file = settings::path_from(top, named, home.as_deref());
            read(&file.canonicalize().ok()?)
        }
        None => {
            let mut files = Portable::of(home.as_deref(), top, &[]).files.into_iter();
            files.find_map(|(name, text)| (name == IGNORE).then_some(text))
        }
    }
}
