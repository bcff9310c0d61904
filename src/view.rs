//! Which of the host's paths a sandbox sees, and where. It only answers questions, and is never
//! what keeps a path out.

use std::path::{Path, PathBuf};

use launch::plan::{Granted, system::PROGRAM_FOLDERS};

/// The grants, with the outer ones first.
#[derive(Clone, Default)]
pub(crate) struct View(Vec<Granted>);

/// Whether every sandbox has `path`, going by its spelling.
pub(crate) fn is_system(path: &Path) -> bool {
    let top = path.iter().nth(1).filter(|_| path.is_absolute());
    top.is_some_and(|top| PROGRAM_FOLDERS.iter().any(|folder| top == *folder))
        && !path.iter().any(|part| part == "..")
}

/// Where `path` is if the tree at `from` is at `to`.
pub(crate) fn rebase(path: &Path, from: &Path, to: &Path) -> Option<PathBuf> {
    Some(to.iter().chain(path.strip_prefix(from).ok()?).collect())
}

/// Whether one of the paths lies in the other.
pub(crate) fn overlap(one: &Path, other: &Path) -> bool {
    one.starts_with(other) || other.starts_with(one)
}

impl View {
    pub(crate) fn of(grants: &[Granted]) -> Self {
        Self(grants.into())
    }

    /// The host's path for one that lies in a grant inside.
    pub(crate) fn on_host(&self, inside: &Path) -> Option<PathBuf> {
        (self.0.iter().rev()).find_map(|it| rebase(inside, &it.dest, &it.source))
    }

    /// Whether a tree is a file of this name, or a folder that holds one.
    pub(crate) fn has_program(&self, name: &str) -> bool {
        let mut sources = self.0.iter().map(|it| &it.source);
        sources.any(|it| it.is_file() && it.ends_with(name) || it.join(name).is_file())
    }

    /// Where a grant shows a real path of the host.
    pub(crate) fn inside(&self, real: &Path) -> Option<PathBuf> {
        (self.0.iter().rev()).find_map(|it| rebase(real, &it.source, &it.dest))
    }

    /// Whether a path inside lies in a grant, and in none that is writable.
    pub(crate) fn is_read_only(&self, inside: &Path) -> bool {
        let holders = || self.0.iter().filter(|it| inside.starts_with(&it.dest));
        holders().next().is_some() && !holders().any(|it| it.writable)
    }

    /// Whether a real path of the host appears anywhere inside.
    pub(crate) fn holds(&self, real: &Path) -> bool {
        is_system(real) || self.inside(real).is_some()
    }
}
