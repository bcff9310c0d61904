//! Puts a grant that has been decided on into a running sandbox's tree, and takes its names out.

use std::{os::fd::AsFd, path::Path};

use isolate::step::{Step, Tree};
use launch::error::Result;
use nix::{
    errno::Errno,
    sys::stat::{FileStat, fstat},
};

use super::{Mount, PathGrant, is_scratch};
use crate::{
    mounts::{Mounts, names::Names},
    policy::reads::judged_shelf,
    sandbox::Sandbox,
    shown::{SHELF, Shown, shelf_for},
};

/// The way into the sandbox's tree, opened at the first change.
pub(super) struct Tools {
    pub(super) mounts: Mounts,
    /// As the workload sees it.
    pub(super) tree: Names,
    /// The root's own tmpfs, writable.
    skeleton: Names,
}

impl Tools {
    pub(super) fn open(sandbox: &Sandbox) -> Result<Self> {
        let mounts = Mounts::of(&sandbox.init)?;
        let (tree, skeleton) = mounts.roots()?;
        let names = |root| Names::new(root, &sandbox.init.plan.identity);
        Ok(Self {
            mounts,
            tree: names(tree),
            skeleton: names(skeleton),
        })
    }

    fn names(&self, sandbox: &Sandbox, path: &Path) -> &Names {
        if is_scratch(sandbox, path) {
            &self.tree
        } else {
            &self.skeleton
        }
    }

    /// Frees a name in scratch space of an empty folder, and says whether it is free.
    pub(super) fn vacate(&self, path: &Path) -> bool {
        let is_folder = |it: FileStat| it.st_mode & libc::S_IFMT == libc::S_IFDIR;
        match self.tree.open(path) {
            Ok(found) => fstat(found).is_ok_and(is_folder) && self.tree.remove(path).is_ok(),
            // A rollback can bring back the link to a grant that has been revoked since.
            Err(Errno::ELOOP) => {
                (self.tree.target_of(path)).is_ok_and(|target| {
                    target.starts_with(judged_shelf()) && self.tree.open(&target).is_err()
                }) && self.tree.remove(path).is_ok()
            }
            Err(errno) => errno == Errno::ENOENT,
        }
    }

    pub(super) fn show(
        &self,
        sandbox: &Sandbox,
        shown: Shown,
        (tree, guards): (&Tree, &[Step]),
        number: &str,
    ) -> nix::Result<PathGrant> {
        let dest = &shown.dest.clone();
        // Scratch space has a Landlock rule already, which a judged grant must stay clear of.
        let in_scratch = is_scratch(sandbox, dest);
        let shelf = match shown.is_judged {
            true => Some(judged_shelf()),
            false => (!in_scratch).then(|| shelf_for(shown.writable)),
        };
        // The last name stays, for its extension.
        let shelved = shelf.map(|it| it.join(number).join(dest.file_name().unwrap_or_default()));
        let place = shelved.as_deref().unwrap_or(dest);
        self.names(sandbox, place).make(place, tree.is_folder)?;
        let id = self
            .mounts
            .attach(&sandbox.init, tree, guards, self.tree.open(place)?.as_fd())?;

        let displaced = (!in_scratch && self.skeleton.open(dest).is_ok())
            .then(|| Path::new(SHELF).join(number));
        let named = match (&shelved, &displaced) {
            (Some(place), Some(aside)) => self
                .skeleton
                .link(aside, place)
                .and_then(|()| self.skeleton.swap(aside, dest)),
            (Some(place), None) => self.names(sandbox, dest).link(dest, place),
            (None, _) => Ok(()),
        };
        if let Err(errno) = named {
            return self.mounts.detach(id, place, true).and(Err(errno));
        }
        // A second name is a convenience, and its place may be taken.
        if let Some(alias) = &shown.alias {
            let _ = self.names(sandbox, alias).link(alias, dest);
        }
        Ok(PathGrant {
            shown,
            expires_at: None,
            mount: Mount::Later(id),
            shelved,
            displaced,
        })
    }

    pub(super) fn unname(&self, sandbox: &Sandbox, grant: &PathGrant) -> nix::Result<()> {
        let dest = &grant.shown.dest;
        // In scratch space the link is the workload's, and a grant inside another has none.
        if is_scratch(sandbox, dest) || matches!(grant.mount, Mount::AtLaunch) {
            let names = self.names(sandbox, dest);
            if names.is_link_to(dest, grant.place()) {
                let _ = names.remove(dest);
            }
            return Ok(());
        }
        if let Some(aside) = &grant.displaced {
            self.skeleton.swap(aside, dest)?;
        }
        self.skeleton
            .remove(grant.displaced.as_ref().unwrap_or(dest))
    }

    /// Removes the empty places that a grant leaves. They give no access, so failing is harmless.
    pub(super) fn tidy(&self, sandbox: &Sandbox, grant: &PathGrant) {
        let dest = &grant.shown.dest;
        if let Some(alias) = &grant.shown.alias
            && self.names(sandbox, alias).is_link_to(alias, dest)
        {
            let _ = self.names(sandbox, alias).remove(alias);
        }
        if let Some(shelved) = &grant.shelved {
            shelved
                .ancestors()
                .take(2)
                .for_each(|made| _ = self.skeleton.remove(made));
        } else {
            // In scratch space, a file that the grant only covered is the workload's.
            let names = self.names(sandbox, dest);
            let is_placeholder = |file| {
                fstat(file)
                    .is_ok_and(|it| it.st_size == 0 || it.st_mode & libc::S_IFMT == libc::S_IFDIR)
            };
            if names.open(dest).is_ok_and(is_placeholder) {
                let _ = names.remove(dest);
            }
        }
        if !is_scratch(sandbox, dest) {
            let is_folder = |path: &&Path| self.skeleton.open(path).is_ok();
            let _ = dest
                .ancestors()
                .skip(1)
                .filter(is_folder)
                .try_for_each(|above| self.skeleton.remove(above));
        }
    }
}
