//! Fills the root of a sandbox that has namespaces: the system, the grants over it, and the masks
//! over those. Each step is inlined, so that `hutch` drops the parts that it can't reach.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

use super::{
    Environment, Identity, Judged, LivePaths, NetworkPlan, Toolchains, certificates, cow::Cows,
    grants::Granted, guards::Guarded, identity::OwnerMaps, layout::Layout, rootfs, runtimes,
    system,
};
use crate::{cgroup::Cgroup, error::Result, extras, ruleset::Rights, spec::Spec};

pub(super) struct Root<'a> {
    spec: &'a Spec,
    grants: &'a [Granted],
    identity: &'a Identity,
    layout: &'a mut Layout,
    warnings: &'a mut Vec<String>,
    maps: OwnerMaps,
    /// `None` if the system is the host's.
    rootfs: Option<PathBuf>,
}

impl<'a> Root<'a> {
    #[inline(always)]
    pub(super) fn new(
        spec: &'a Spec,
        grants: &'a [Granted],
        identity: &'a Identity,
        rootfs: Option<PathBuf>,
        layout: &'a mut Layout,
        warnings: &'a mut Vec<String>,
    ) -> Self {
        Self {
            spec,
            grants,
            identity,
            layout,
            warnings,
            maps: OwnerMaps::default(),
            rootfs,
        }
    }

    #[inline(always)]
    pub(super) fn furnish(&mut self, home: &Path, disk: Option<u64>, cows: &Cows) -> Result<()> {
        system::furnish(self.layout, home, disk, &cows.scratch_folders(self.grants))
    }

    #[inline(always)]
    pub(super) fn show_system(
        &mut self,
        network: &NetworkPlan,
        environment: &mut Environment,
    ) -> Result<()> {
        match &self.rootfs {
            Some(root) => rootfs::show(self.layout, root, |part| {
                part.tree(self.identity, &mut self.maps, self.warnings)
            })?,
            None => system::show_hosts(self.layout)?,
        }
        if self.spec.is_changeable() || network.starts_at_launch() {
            extras::require()?;
            let has_hosts_system = self.rootfs.is_none();
            certificates::carry_in(self.layout, environment, has_hosts_system, self.warnings)?;
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn show_cgroup(&mut self, cgroup: Option<&Cgroup>, argv: &[OsString]) -> Result<()> {
        let Some(cgroup) = cgroup else {
            return Ok(());
        };
        let for_java = runtimes::caters_for_java(self.spec, argv);
        system::show_cgroup(self.layout, cgroup, for_java)
    }

    /// Makes room for later grants and for rollbacks. `read_only` leaves the toolchains out.
    #[inline(always)]
    pub(super) fn allow_changes(
        &mut self,
        live_paths: &mut LivePaths,
        cows: &mut Cows,
        read_only: &[PathBuf],
    ) -> Result<()> {
        if self.spec.is_changeable() {
            extras::require()?;
            live_paths.prepare(self.layout)?;
            cows.allow_swaps(self.layout, self.grants, read_only)?;
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn show_grants(
        &mut self,
        guarded: &mut Guarded,
        judged: Option<&Judged>,
        cows: &mut Cows,
    ) -> Result<()> {
        let (grants, layout) = (self.grants, &mut *self.layout);
        for (index, grant) in grants.iter().enumerate() {
            if !guarded.needs_mount(index) {
                guarded.places.push(None);
                continue;
            }
            let mut tree = |part: &Granted| part.tree(self.identity, &mut self.maps, self.warnings);
            (judged.iter()).try_for_each(|it| it.make_room(layout, grant))?;
            match grant.is_cow {
                true => layout.overlay(&grant.dest, cows.overlay(grant, tree)?)?,
                false => layout.grant(&grant.dest, tree(grant)?, grant.rights())?,
            }
            guarded.places.push(Some(layout.place_of(&grant.dest)));
            let shown = &mut guarded.grants[index];
            if shown.is_named && grant.metadata.is_file() && !grant.is_judged {
                shown.can_follow = allow_successors(layout, grant, grants, judged.is_some())?;
            }
        }
        for grant in grants {
            layout.alias(grant.alias.as_deref(), &grant.dest)?;
        }
        (judged.iter()).try_for_each(|it| it.settle(layout, &mut cows.folders))
    }

    #[inline(always)]
    pub(super) fn link(&mut self, toolchains: &Toolchains) -> Result<()> {
        toolchains.link(self.layout)
    }
}

/// A Landlock rule sits on an inode, so a file that the host saves under a granted name needs one
/// on the folder. The mounts still keep the rest there read-only. Says whether there is such a rule.
fn allow_successors(
    layout: &mut Layout,
    file: &Granted,
    grants: &[Granted],
    has_policy: bool,
) -> Result<bool> {
    let folder = file.dest.parent().unwrap_or(&file.dest);
    let mut outer = grants.iter().filter(|it| folder.starts_with(&it.dest));
    if layout.is_scratch(folder) || outer.any(|it| it.writable || !(file.writable || it.is_judged))
    {
        return Ok(true);
    }
    // Only Landlock keeps these from being read, or written.
    let needs_landlock =
        |it: &Granted| it.is_judged || (file.writable && !it.writable && it.is_special());
    let meets = |it: &&Granted| it.dest.starts_with(folder) || folder.starts_with(&it.dest);
    if (folder.parent().is_none() && (file.writable || has_policy))
        || grants.iter().filter(meets).any(needs_landlock)
    {
        return Ok(false);
    }
    layout.allow(folder, Rights::ReadAndRun)?;
    if file.writable {
        layout.allow(folder, Rights::Update)?;
    }
    Ok(true)
}
