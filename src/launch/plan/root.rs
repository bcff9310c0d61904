//! Lists the steps that build the root of a sandbox with namespaces: the system first, and the
//! grants over it. Features add their own steps before and after the grants.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

use isolate::{Action, Tree};

use super::{
    Plan, Resources,
    grants::Granted,
    identity::OwnerMaps,
    layout::{Layout, c_path},
    rootfs, runtimes, system,
};
use crate::{error::Result, spec::Spec};

pub struct Root<'a> {
    pub plan: &'a mut Plan,
    pub layout: Layout,
    resources: &'a mut Resources,
    maps: OwnerMaps,
}

impl<'a> Root<'a> {
    /// Starts with what every sandbox has. `layer_homes` are folders, with their modes, to make in
    /// a part of the scratch space that the command can't see.
    pub fn new(
        plan: &'a mut Plan,
        resources: &'a mut Resources,
        spec: &Spec,
        argv: &[OsString],
        layer_homes: &[(PathBuf, u32)],
    ) -> Result<Self> {
        let (mut layout, mut maps) = (Layout::default(), std::mem::take(&mut resources.owner_maps));
        let disk = resources.enforced.limits.disk;
        system::furnish(&mut layout, &plan.home, disk, layer_homes)?;
        match &plan.rootfs {
            Some(root) => rootfs::show(&mut layout, root, |part| {
                part.tree(&plan.identity, &mut maps, &mut plan.warnings)
            })?,
            None => system::show_hosts(&mut layout)?,
        }
        if let Some(cgroup) = &resources.cgroup {
            system::show_cgroup(&mut layout, cgroup, runtimes::caters_for_java(spec, argv))?;
        }
        Ok(Self {
            plan,
            layout,
            resources,
            maps,
        })
    }

    /// Prepares a host path for mounting.
    pub fn tree(&mut self, part: &Granted) -> Result<Tree> {
        part.tree(&self.plan.identity, &mut self.maps, &mut self.plan.warnings)
    }

    pub fn mount(&mut self, grant: &Granted) -> Result<()> {
        let tree = self.tree(grant)?;
        self.layout.grant(&grant.dest, tree, grant.rights())
    }

    /// Lets each grant be reached as the caller spelled it. It must follow their mounts.
    pub fn link_aliases(&mut self) -> Result<()> {
        let mut grants = self.plan.grants.iter();
        grants.try_for_each(|it| self.layout.alias(it.alias.as_deref(), &it.dest))
    }

    pub(crate) fn mount_grants(&mut self) -> Result<()> {
        for grant in self.plan.grants.clone() {
            self.mount(&grant)?;
        }
        self.link_aliases()
    }

    pub(crate) fn add_own_files(&mut self) -> Result<()> {
        let mut files = system::own_files().into_iter();
        files.try_for_each(|(path, text)| {
            (self.layout).make(Path::new("/").join(path), Action::File(text.into()))
        })
    }

    pub fn finish(self) -> Result<()> {
        let cwd = &self.plan.cwd;
        if self.layout.is_scratch(cwd) {
            self.resources.disposable_cwd = Some((c_path(cwd)?, self.layout.visible_entries(cwd)));
        }
        self.resources.steps = self.layout.into_steps();
        Ok(())
    }
}
