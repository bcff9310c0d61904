//! Tells the changes that could harm the host, whatever a policy says of them: above all, those to
//! files that it would run or obey unasked.

use std::{
    cell::RefCell,
    collections::{HashMap, HashSet},
    env,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::{Path, PathBuf},
    rc::Rc,
};

use launch::Result;

use super::{git, git_named, outline::within};
use crate::{
    autorun,
    files::workspace::{Change, Kind, Layer},
};

const CONTROLS_GIT: &str = "it controls git";
const NAMED_BY_GIT: &str = "git runs or obeys it";
const MAY_BE_NAMED: &str = "git may run it, as its settings are malformed or too large to check";

/// `None` if any file may be among them.
type Named = Option<Rc<[PathBuf]>>;

pub(super) struct Hazards<'a> {
    layer: &'a Layer,
    upper: OwnedFd,
    home: Option<PathBuf>,
    named: HashSet<&'a Path>,
    removed: HashSet<&'a Path>,
    /// For a folder on the host, what the settings of the repositories at and above it name.
    named_by_git: RefCell<HashMap<PathBuf, Named>>,
}

impl<'a> Hazards<'a> {
    pub(super) fn new(
        layer: &'a Layer,
        changes: &'a [Change],
        chosen: &'a [PathBuf],
    ) -> Result<Self> {
        // With a slash at its end, a path chooses no more than a folder above it would.
        let named = (chosen.iter())
            .filter(|path| !path.as_os_str().as_encoded_bytes().ends_with(b"/"))
            .filter_map(|path| within(layer, path));
        let removed = changes.iter().filter(|change| change.after.is_none());
        Ok(Self {
            layer,
            upper: layer.upper()?,
            home: env::home_dir().and_then(|home| home.canonicalize().ok()),
            named: named.collect(),
            removed: removed.map(|it| it.path.as_path()).collect(),
            named_by_git: RefCell::default(),
        })
    }

    /// Why `change` must not reach the host.
    pub(super) fn of(&self, change: &Change) -> Option<String> {
        let path = &*change.path;
        let [before, after] = [&change.before, &change.after].map(Option::as_ref);
        let kinds = [before, after].map(|it| it.map(|it| it.kind));
        let [old_mode, new_mode] = [before, after].map(|it| it.map_or(0, |it| it.mode));
        let why = match kinds {
            [_, Some(Kind::Device)] => return Some("a device".into()),
            [_, Some(Kind::Socket)] => return Some("a socket".into()),
            _ if self.named.contains(path) => None,
            [None, _] if git::completes_repository(self.trees(), path) => Some(CONTROLS_GIT),
            // A folder's mode can turn hooks off, or let other users plant some.
            [Some(Kind::Folder), Some(Kind::Folder)] => {
                self.at(path, new_mode & !old_mode & 0o022 != 0)
            }
            [None, Some(Kind::Folder)] if new_mode & 0o002 != 0 => self.at(path, false),
            [None | Some(Kind::Folder), None | Some(Kind::Folder)] => None,
            [_, None] => (self.at(path, kinds[0] == Some(Kind::Link)))
                .filter(|_| !self.goes_with_its_project(path)),
            _ => self.at(path, kinds.contains(&Some(Kind::Link))),
        };
        why.map(|why| format!("{why}; name it to apply it"))
    }

    /// Why the host would act on a file at `path`. A link, if `is_link`, also counts where it
    /// stands in for a folder on the way to such a file.
    pub(super) fn at(&self, path: &Path, is_link: bool) -> Option<&'static str> {
        if git::is_control(self.trees(), path, is_link) {
            return Some(CONTROLS_GIT);
        }
        let whole = self.layer.source.join(path);
        let folded = git::fold_path(&whole);
        // Hooks at the very top do not make hooks of all below.
        let top = git::fold_path(&self.layer.source);
        let counts = |named: &PathBuf| match top.starts_with(named) {
            true => folded.parent() == Some(named),
            false => folded.starts_with(named) || is_link && named.starts_with(&folded),
        };
        let Some(named) = self.named_by_git(whole.parent()?) else {
            return Some(MAY_BE_NAMED);
        };
        let by_git = named.iter().any(counts);
        (by_git.then_some(NAMED_BY_GIT)).or(autorun::why(&whole, is_link, self.home.as_deref()))
    }

    /// Whether a removal is part of that of a `.git`, or of a folder that is nothing special.
    fn goes_with_its_project(&self, path: &Path) -> bool {
        let above = path.ancestors().skip(1);
        let removed: Vec<_> = above.take_while(|it| self.removed.contains(it)).collect();
        let is_plain = |top: &&Path| self.at(top, true).is_none();
        removed.iter().any(|it| git::is_git_folder(it)) || removed.last().is_some_and(is_plain)
    }

    fn named_by_git(&self, folder: &Path) -> Named {
        if let Some(known) = self.named_by_git.borrow().get(folder) {
            return known.clone();
        }
        let mut named = (folder.parent()).map_or(Some(Rc::default()), |it| self.named_by_git(it));
        let dot_git = folder.join(".git");
        let inside = dot_git.strip_prefix(&self.layer.source);
        if dot_git.exists() || inside.is_ok_and(|it| git::exists(self.upper.as_fd(), it)) {
            let own = git_named::files(folder, self.home.as_deref());
            named = named.zip(own).map(|(above, own)| {
                // What lies in `.git` has rules of its own, which let samples through.
                let own = own.iter().filter(|it| !it.starts_with(&dot_git));
                let mut all: Vec<_> = own.map(|it| git::fold_path(it)).collect();
                all.extend_from_slice(&above);
                all.sort();
                all.dedup();
                all.into()
            });
        }
        (self.named_by_git.borrow_mut()).insert(folder.into(), named.clone());
        named
    }

    fn trees(&self) -> [BorrowedFd<'_>; 2] {
        [self.layer.lower.as_fd(), self.upper.as_fd()]
    }
}
