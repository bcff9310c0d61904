//! What a running sandbox needs to know to gain or lose a path. Landlock's rules can't grow, so a
//! later grant is mounted below a folder that has a rule already, and linked to from its own name.

use std::{
    fs,
    path::{Path, PathBuf},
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

/// A host path, and where it shows.
#[derive(Clone)]
pub(crate) struct Shown {
    pub(crate) source: PathBuf,
    pub(crate) dest: PathBuf,
    pub(crate) alias: Option<PathBuf>,
    pub(crate) writable: bool,
    pub(crate) is_cow: bool,
    /// Whether a policy is asked about each file that is read.
    pub(crate) is_judged: bool,
    /// Whether the caller named it, unlike a part of a toolchain.
    pub(crate) is_named: bool,
    /// Whether Landlock would allow another file in its place.
    pub(crate) can_follow: bool,
}

#[derive(Default)]
pub(crate) struct LivePaths {
    /// In the order of mounting.
    pub(crate) at_launch: Vec<Shown>,
    /// The sandbox's own mounts, and whether each is scratch space.
    pub(crate) own_mounts: Vec<(PathBuf, bool)>,
    /// The real paths behind `--hide`.
    pub(crate) hidden: Vec<PathBuf>,
    /// The real paths that are masked by default, or would be if they were not granted by name.
    pub(crate) secrets: Vec<PathBuf>,
}

impl Shown {
    pub(crate) fn new(grant: &Granted, is_named: bool) -> Self {
        Self {
            source: grant.source.clone(),
            dest: grant.dest.clone(),
            alias: grant.alias.clone(),
            writable: grant.writable,
            is_cow: grant.is_cow,
            is_judged: grant.is_judged,
            is_named,
            can_follow: true,
        }
    }

    pub(crate) fn writes_host(&self) -> bool {
        self.writable && !self.is_cow
    }

    /// The name of the option that grants a path this way.
    pub(crate) fn kind(&self) -> &'static str {
        match (self.is_cow, self.writable) {
            (true, _) => "cow",
            (false, true) => "rw",
            (false, false) => "ro",
        }
    }

    /// Resolves a later grant. A link may be planted in those of the `others` that are writable.
    pub(crate) fn resolve<'a>(
        path: &Path,
        writable: bool,
        others: impl Iterator<Item = &'a Self>,
        identity: &Identity,
        warnings: &mut Vec<String>,
    ) -> Result<(Self, Tree)> {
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
        let tree = granted.tree(identity, &mut OwnerMaps::default(), warnings)?;
        Ok((Self::new(&granted, true), tree))
    }

    /// What is at its path now, for mounting once more.
    pub(crate) fn tree(&self, identity: &Identity) -> Result<Tree> {
        let granted = Granted::again(&self.source, self.writable)?;
        granted.tree(identity, &mut OwnerMaps::default(), &mut Vec::new())
    }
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
        let shown = |grant: &Granted| Shown::new(grant, named.contains(&grant.source));
        self.at_launch = grants.iter().map(shown).collect();
    }

    pub(crate) fn is_scratch(&self, path: &Path) -> bool {
        let innermost = self.own_mounts.iter().rfind(|it| path.starts_with(&it.0));
        innermost.is_some_and(|&(_, is_scratch)| is_scratch)
    }
}
