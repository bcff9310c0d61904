//! Replaces the overlay of a `--cow` folder in a running sandbox. An overlay's layers must not
//! change under it, so that is the way to put back an earlier upper layer.

use std::{
    ffi::OsStr,
    os::{fd::AsFd, unix::ffi::OsStrExt},
    path::Path,
};

use isolate::{
    step::{Action, Home, Overlay, Step, Tree},
    sys,
};
use launch::error::{Cannot, Error, Result};
use nix::{
    fcntl::{OFlag, openat},
    sys::{
        stat::Mode,
        statfs::{OVERLAYFS_SUPER_MAGIC, fstatfs},
    },
};

use super::{Paths, Tools};
use crate::{
    files::{cow::Cow, layers, workspace::WORK},
    sandbox::Sandbox,
};

impl Paths {
    /// Fails if `swap` would refuse `plan.cows[index]`.
    pub(crate) fn check_swap(&mut self, sandbox: &Sandbox, index: usize) -> Result<()> {
        self.tools(sandbox)?
            .overlay_id(&sandbox.features.cows.folders[index])
            .map(drop)
    }

    /// Takes the overlay of `plan.cows[index]` away, runs `between`, and mounts a new one with all
    /// that lay on the old. A failure after the first of these ends the sandbox.
    pub(crate) fn swap(
        &mut self,
        sandbox: &Sandbox,
        index: usize,
        between: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let (tools, cow) = (self.tools(sandbox)?, &sandbox.features.cows.folders[index]);
        let id = tools.overlay_id(cow)?;
        let planned: Vec<_> = (sandbox.init.resources.steps.iter())
            .filter(|step| !matches!(step.action, Action::Allow { .. }))
            .filter(|step| Path::new("/").join(path_of(step)).starts_with(&cow.place))
            .skip_while(|step| !matches!(step.action, Action::Overlay(_)))
            .collect();
        let renewed = planned.iter().map(|step| tools.renew(sandbox, index, step));
        let renewed = renewed.collect::<Result<Vec<_>>>()?;
        let steps: Vec<_> = (renewed.iter().zip(planned))
            .map(|(renewed, planned)| renewed.as_ref().unwrap_or(planned))
            .collect();

        let replace = || {
            (tools.mounts.detach(id, &cow.place, true)).cannot("unmount it")?;
            between()?;
            // The old overlay's mark there would make the kernel refuse the new one.
            let flags = OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
            openat(
                layers::home(&sandbox.features.cows, index)?,
                WORK,
                flags,
                Mode::empty(),
            )
            .and_then(|work| match cow.home {
                Some(_) => sys::folder::empty(work.as_fd()),
                None => tools.tree.as_owner(|| sys::folder::empty(work.as_fd())),
            })
            .and_then(|()| tools.mounts.rebuild(&sandbox.init, &steps))
            .cannot("mount it again")
        };
        (sandbox
            .guardian
            .while_swapping(&sandbox.init, &cow.place, replace))
        .map_err(|error| {
            sandbox.init.kill();
            Error::setup(format!(
                "the sandbox was ended, because rolling back {} failed: {error}",
                cow.dest.display()
            ))
        })
    }
}

fn path_of(step: &Step) -> &OsStr {
    OsStr::from_bytes(step.path.to_bytes())
}

impl Tools {
    fn overlay_id(&self, cow: &Cow) -> Result<u64> {
        let refuse =
            |why| Error::invalid(format!("cannot roll back {}: {why}", cow.dest.display()));
        if !cow.is_swappable {
            return Err(refuse(
                "it lies in a read-only folder or covers one of the sandbox's own; give --cow \
                 another DEST",
            ));
        }
        let id = (self.tree.open(&cow.place).ok())
            .filter(|top| {
                fstatfs(top).is_ok_and(|it| it.filesystem_type() == OVERLAYFS_SUPER_MAGIC)
            })
            .and_then(|top| sys::mount::id_of(top.as_fd(), c"").ok());
        match id {
            Some(id)
                if self
                    .mounts
                    .locate(id)?
                    .is_some_and(|it| it.path == cow.place) =>
            {
                Ok(id)
            }
            _ => Err(refuse(
                "a folder above it was renamed; give that its name back",
            )),
        }
    }

    /// A copy of `step` with fresh mounts of the host's trees, if it has any.
    fn renew(&self, sandbox: &Sandbox, index: usize, step: &Step) -> Result<Option<Step>> {
        let fresh = |tree: &Tree| {
            let mut tree = launch::plan::grants::renewed(tree, &sandbox.init.plan.identity)?;
            if tree.prepared.is_none() {
                let copy = self.mounts.copy_from_host(&tree);
                tree.prepared = Some(copy.cannot(format_args!("open {:?}", tree.source))?);
            }
            Ok::<_, Error>(tree)
        };
        let action = match &step.action {
            Action::Grant(tree) => Action::Grant(fresh(tree)?),
            Action::Overlay(Overlay { lower, home }) => Action::Overlay(Overlay {
                lower: fresh(lower)?,
                home: Home::Disk(match home {
                    Home::Disk(home) => fresh(home)?,
                    Home::Scratch(name) => {
                        let copy = self
                            .mounts
                            .copy(layers::home(&sandbox.features.cows, index)?.as_fd());
                        Tree::folder(name.clone(), Some(copy.cannot("open the scratch space")?))
                    }
                }),
            }),
            _ => return Ok(None),
        };
        let path = step.path.clone();
        Ok(Some(Step { path, action }))
    }
}
