//! Lists the steps that build the root of a sandbox with namespaces: the system first, and the
//! grants over it. Features add their own steps before and after the grants.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
    sync::Mutex,
};

use isolate::{Action, Tree};

use super::{
    Plan, Resources,
    grants::Granted,
    identity::OwnerMaps,
    layout::{Layout, c_path},
    rootfs, runtimes, system,
};
use crate::{error::Result, mutex::lock, spec::Spec};

/// Those of a forked pool's last sandbox, as each map takes a process to make.
static KEPT_MAPS: Mutex<Option<OwnerMaps>> = Mutex::new(None);

pub struct Root {
    pub layout: Layout,
    maps: OwnerMaps,
    keeps_maps: bool,
    /// The granted folders that are ready to be mounted.
    trees: Vec<(Granted, Tree)>,
}

impl Root {
    /// Starts with what every sandbox has. `layer_homes` are folders, with their modes, to make in
    /// a part of the scratch space that the command can't see.
    pub fn new(
        plan: &mut Plan,
        resources: &Resources,
        spec: &Spec,
        argv: &[OsString],
        layer_homes: &[(PathBuf, u32)],
    ) -> Result<Self> {
        let closes_top = plan.closes_top();
        let kept = spec.is_forked.then(|| lock(&KEPT_MAPS).take()).flatten();
        let (mut layout, mut maps) = (Layout::default(), kept.unwrap_or_default());
        let mut tree = |part: &Granted| part.tree(&plan.identity, &mut maps, &mut plan.warnings);
        let homes = [&*plan.home, &plan.scratch_home];
        let disk = plan.scratch_limit.or(resources.enforced.limits.disk);
        if plan.is_image {
            layout = system::furnish_image(closes_top, disk, layer_homes)?;
        } else {
            system::furnish(&mut layout, homes, disk, layer_homes)?;
            match &plan.rootfs {
                Some(root) => rootfs::show(&mut layout, root, &mut tree)?,
                None => system::show_hosts(&mut layout)?,
            }
        }
        if let Some(cgroup) = &resources.cgroup {
            system::show_cgroup(&mut layout, cgroup, runtimes::caters_for_java(spec, argv))?;
        }
        let folders = plan.grants.iter().filter(|it| it.metadata.is_dir());
        let trees = folders
            .map(|it| Ok((it.clone(), tree(it)?)))
            .collect::<Result<_>>()?;
        Ok(Self {
            layout,
            maps,
            keeps_maps: spec.is_forked,
            trees,
        })
    }

    /// Prepares a host path for mounting.
    pub fn tree(&mut self, plan: &mut Plan, part: &Granted) -> Result<Tree> {
        let is_it = |it: &Granted| {
            (&it.source, &it.dest, it.writable) == (&part.source, &part.dest, part.writable)
        };
        match self.trees.iter().position(|it| is_it(&it.0)) {
            Some(index) => Ok(self.trees.remove(index).1),
            None => part.tree(&plan.identity, &mut self.maps, &mut plan.warnings),
        }
    }

    pub fn mount(&mut self, plan: &mut Plan, grant: &Granted) -> Result<()> {
        let tree = self.tree(plan, grant)?;
        self.layout.grant(&grant.dest, tree, grant.rights())
    }

    /// Lets each grant be reached as the caller spelled it. It must follow their mounts.
    pub fn link_aliases(&mut self, plan: &Plan) -> Result<()> {
        (plan.grants.iter()).try_for_each(|it| self.layout.alias(it.alias.as_deref(), &it.dest))
    }

    /// All that a sandbox without features has besides.
    pub(crate) fn fill(&mut self, plan: &mut Plan) -> Result<()> {
        for grant in plan.grants.clone() {
            self.mount(plan, &grant)?;
        }
        self.link_aliases(plan)?;
        system::own_files()
            .into_iter()
            .try_for_each(|(path, text)| {
                (self.layout).make(Path::new("/").join(path), Action::File(text.into()))
            })
    }

    pub fn finish(
        self,
        Plan { cwd, is_image, .. }: &Plan,
        resources: &mut Resources,
    ) -> Result<()> {
        if !is_image && self.layout.is_scratch(cwd) {
            resources.disposable_cwd = Some((c_path(cwd)?, self.layout.visible_entries(cwd)));
        }
        if self.keeps_maps {
            *lock(&KEPT_MAPS) = Some(self.maps);
        }
        resources.steps = self.layout.into_steps();
        Ok(())
    }
}
