//! What a running sandbox needs to know to gain or lose a path. Landlock's rules can't grow, so a
//! later grant is mounted below a folder that has a rule already, and linked to from its own name.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Mutex,
};

use isolate::{Action, Rights, Tree};
use launch::{
    Error, Result,
    plan::{Granted, Identity, Layout, OwnerMaps, grants},
    spec::{Grant, Spec, refuse_planted_link},
};

/// The folder that later grants are mounted in.
pub(crate) const SHELF: &str = "/.hutch";

pub(crate) fn shelf_for(writable: bool) -> PathBuf {
    Path::new(SHELF).join(if writable { "rw" } else { "ro" })
}

#[derive(Default)]
pub(crate) struct LivePaths {
    /// In the order of mounting.
    pub(crate) at_launch: Vec<Granted>,
    /// The sandbox's own mounts, and whether each is scratch space.
    pub(crate) own_mounts: Vec<(PathBuf, bool)>,
    /// The real paths behind `--hide`.
    pub(crate) hidden: Vec<PathBuf>,
    /// The real paths that are masked by default, or would be if they were not granted by name.
    pub(crate) secrets: Vec<PathBuf>,
    /// The entries that later grants have added to an image, for their revokes to remove.
    pub(crate) made: Mutex<Vec<PathBuf>>,
}

/// Resolves a later grant. A link may be planted in those of the `others` that are writable.
pub(crate) fn resolve_later<'a>(
    path: &Path,
    writable: bool,
    others: impl Iterator<Item = &'a Granted>,
) -> Result<Granted> {
    let as_grant = |path: &Path| Grant {
        path: path.into(),
        dest: None,
    };
    let mut spec = Spec::default();
    let writable_now = others.filter(|it| it.writable);
    spec.rw.extend(writable_now.map(|it| as_grant(&it.source)));
    refuse_planted_link(grants::flag(writable), path, &spec)?;
    let granted = Granted::new(&as_grant(path), writable)?;
    if granted.is_special() {
        let path = path.display();
        return Err(Error::invalid(format!(
            "{path} is a device, socket or pipe, which can only be granted at launch"
        )));
    }
    Ok(granted)
}

/// What is at a grant's path now, for mounting once more.
pub(crate) fn current_tree(grant: &Granted, identity: &Identity) -> Result<Tree> {
    let source = &grant.source;
    let granted = Granted {
        writable: grant.writable,
        is_cow: false,
        ..Granted::layer(source)?
    };
    if granted.is_special() {
        return Err(Error::setup(format!(
            "{source:?} is no longer a plain file"
        )));
    }
    granted.tree(identity, &mut OwnerMaps::default(), &mut Vec::new())
}

impl LivePaths {
    /// Adds the shelves to a `layout` that has no grants yet.
    pub(crate) fn prepare(&mut self, layout: &mut Layout) -> Result<()> {
        self.own_mounts = ["/etc", "/dev", "/sys", SHELF]
            .map(|own| (own.into(), false))
            .into();
        self.own_mounts.extend(layout.mounts());
        for (writable, rights) in [(false, Rights::ReadAndRun), (true, Rights::Own)] {
            layout.make(shelf_for(writable), Action::Folder(0o755))?;
            layout.allow(shelf_for(writable), rights)?;
        }
        Ok(())
    }

    pub(crate) fn note(&mut self, spec: &Spec, grants: &[Granted]) {
        let named = spec.ro.iter().chain(&spec.rw).chain(&spec.cow);
        let named: Vec<_> = named.flat_map(|it| fs::canonicalize(&it.path)).collect();
        self.at_launch = grants.into();
        for grant in &mut self.at_launch {
            grant.is_named = named.contains(&grant.source);
        }
    }

    pub(crate) fn is_scratch(&self, path: &Path) -> bool {
        let innermost = self.own_mounts.iter().rfind(|it| path.starts_with(&it.0));
        innermost.is_some_and(|&(_, is_scratch)| is_scratch)
    }
}
