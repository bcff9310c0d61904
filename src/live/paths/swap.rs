//! Replaces the overlay of a `--cow` folder in a running sandbox. An overlay's layers must not
//! change under it, so that is the way to put back an earlier upper layer.

use std::{
    ffi::OsStr,
    os::{fd::AsFd, unix::ffi::OsStrExt},
    path::Path,
};

use isolate::{Action, Home, MountTask, Overlay, Step, Tree, sys};
use launch::{
    Cannot, Error, Result,
    plan::{Granted, OwnerMaps},
};
use nix::{
    fcntl::{OFlag, openat},
    sys::{
        stat::Mode,
        statfs::{OVERLAYFS_SUPER_MAGIC, Statfs, fstatfs},
    },
};

use super::Tools;
use crate::{
    files::{cow::Cow, workspace::WORK},
    sandbox::Sandbox,
};

impl Tools {
    /// Takes the overlay of the `--cow` folder with this index away, runs `between`, and mounts a
    /// new one with all that lay on the old. A failure after the first of these ends the sandbox.
    pub(crate) fn swap(&self, index: usize, between: impl FnOnce() -> Result<()>) -> Result<()> {
        let Sandbox {
            init, mask_watcher, ..
        } = &*self.sandbox;
        let cow = &self.sandbox.cows()[index];
        let id = self.overlay_id(cow)?;
        let place = |step: &Step| Path::new("/").join(OsStr::from_bytes(step.path.to_bytes()));
        let planned: Vec<_> = (init.resources.steps.iter())
            .filter(|step| !matches!(step.action, Action::Allow { .. }))
            .filter(|step| place(step).starts_with(&cow.place))
            .skip_while(|step| !matches!(step.action, Action::Overlay(_)))
            .collect();
        let fresh = planned.iter().map(|step| self.renew(index, step));
        let fresh = fresh.collect::<Result<Vec<_>>>()?;
        let steps: Vec<_> = (fresh.iter().zip(planned))
            .map(|(fresh, planned)| fresh.as_ref().unwrap_or(planned))
            .collect();

        let replace = || {
            (self.mounts.detach(id, &cow.place, true)).cannot("unmount it")?;
            between()?;
            // The old overlay's mark there would make the kernel refuse the new one.
            let flags = OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
            let home = self.sandbox.layer_home(index)?;
            openat(home, WORK, flags, Mode::empty())
                .and_then(|work| match cow.home {
                    Some(_) => sys::folder::empty(work.as_fd()),
                    None => self.tree.as_owner(|| sys::folder::empty(work.as_fd())),
                })
                .and_then(|()| self.mounts.run(&MountTask::Rebuild(&init.setup(), &steps)))
                .map(drop)
                .cannot("mount it again")
        };
        let swapped = mask_watcher.while_swapping(init, &cow.place, replace);
        let reason = format!("rolling back {} failed", cow.dest.display());
        swapped.map_err(|error| self.sandbox.end_because(reason, &error))
    }

    /// Fails if `swap` would refuse this folder.
    pub(crate) fn overlay_id(&self, cow: &Cow) -> Result<u64> {
        let refuse =
            |why| Error::invalid(format!("cannot roll back {}: {why}", cow.dest.display()));
        if !cow.is_swappable {
            return Err(refuse(
                "it lies in a read-only folder or covers one of the sandbox's own; give --cow \
                 another DEST",
            ));
        }
        let is_overlay = |it: Statfs| it.filesystem_type() == OVERLAYFS_SUPER_MAGIC;
        if let Ok(top) = self.tree.open(&cow.place)
            && fstatfs(&top).is_ok_and(is_overlay)
            && let Ok(id) = sys::mount::id_of(top.as_fd(), c"")
            && (self.mounts.locate(id)?).is_some_and(|it| it.path == cow.place)
        {
            return Ok(id);
        }
        Err(refuse(
            "a folder above it was renamed; give that its name back",
        ))
    }

    /// A copy of `step` with fresh mounts of the host's trees, if it has any.
    fn renew(&self, index: usize, step: &Step) -> Result<Option<Step>> {
        let identity = &self.sandbox.init.plan.identity;
        let fresh = |old: &Tree| {
            let mut granted = Granted::layer(OsStr::from_bytes(old.source.to_bytes()).as_ref())?;
            granted.writable = old.mount_flags & libc::MOUNT_ATTR_RDONLY == 0;
            // The launch has given these warnings.
            let mut tree = granted.tree(identity, &mut OwnerMaps::default(), &mut Vec::new())?;
            tree.mount_flags = old.mount_flags;
            if tree.prepared.is_none() {
                let copy = self.mounts.copy(&MountTask::CopyFromHost(&tree));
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
                        let home = self.sandbox.layer_home(index)?;
                        let copy = self.mounts.copy(&MountTask::Copy(home.as_fd()));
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
