//! Which of the host's paths a sandbox sees, and where. It only answers questions, and is never
//! what keeps a path out.

use std::path::{Path, PathBuf};

use launch::plan::{grants::Granted, system::PROGRAM_FOLDERS};

#[derive(Clone, Default)]
pub(crate) struct View {
    /// The host's trees, each with its place inside. Outer ones come first.
    trees: Vec<(PathBuf, PathBuf)>,
    /// The places of those that are writable.
    writable: Vec<PathBuf>,
}

/// Whether every sandbox has `path`, going by its spelling.
pub(crate) fn is_system(path: &Path) -> bool {
    let top = path.iter().nth(1).filter(|_| path.is_absolute());
    top.is_some_and(|top| PROGRAM_FOLDERS.iter().any(|folder| top == *folder))
        && !path.iter().any(|part| part == "..")
}

impl View {
    pub(crate) fn of(grants: &[Granted]) -> Self {
        let pair = |grant: &Granted| (grant.source.clone(), grant.dest.clone());
        Self {
            trees: grants.iter().map(pair).collect(),
            writable: (grants
                .iter()
                .filter(|it| it.writable)
                .map(|it| it.dest.clone()))
            .collect(),
        }
    }

    /// The host's path for one that lies in a grant inside.
    pub(crate) fn on_host(&self, inside: &Path) -> Option<PathBuf> {
        self.trees.iter().rev().find_map(|(source, dest)| {
            Some(
                source
                    .iter()
                    .chain(inside.strip_prefix(dest).ok()?)
                    .collect(),
            )
        })
    }

    /// Whether a tree is a file of this name, or a folder that holds one.
    pub(crate) fn has_program(&self, name: &str) -> bool {
        let mut sources = self.trees.iter().map(|(source, _)| source);
        sources.any(|it| it.is_file() && it.ends_with(name) || it.join(name).is_file())
    }

    /// Where a grant shows a real path of the host.
    pub(crate) fn inside(&self, real: &Path) -> Option<PathBuf> {
        let mut trees = self.trees.iter().rev();
        trees.find_map(|(source, dest)| {
            Some(dest.iter().chain(real.strip_prefix(source).ok()?).collect())
        })
    }

    /// Whether a path inside lies in a grant, and in none that is writable.
    pub(crate) fn is_read_only(&self, inside: &Path) -> bool {
        self.on_host(inside).is_some() && !self.writable.iter().any(|it| inside.starts_with(it))
    }

    /// Whether a real path of the host appears anywhere inside.
    pub(crate) fn holds(&self, real: &Path) -> bool {
        is_system(real) || self.inside(real).is_some()
    }
}
