//! Puts a grant that has been decided on into a running sandbox's tree, and takes its names out.

use std::{
    os::fd::AsFd,
    path::{Path, PathBuf},
    sync::Arc,
};

use isolate::{Step, Tree};
use launch::{Error, Result, lock, plan::Granted};
use nix::{
    errno::Errno,
    sys::stat::{FileStat, fstat},
};

use super::PathGrant;
use crate::{
    mounts::{Mounts, names::Names},
    policy::reads::judged_shelf,
    sandbox::Sandbox,
    shown::{SHELF, shelf_for},
};

/// The way into the sandbox's tree, opened at the first change.
pub(crate) struct Tools {
    pub(super) sandbox: Arc<Sandbox>,
    pub(super) mounts: Mounts,
    /// As the workload sees it.
    pub(super) tree: Names,
    /// The root's own tmpfs, writable. In an image, that is only the shelves.
    skeleton: Names,
}

impl Tools {
    pub(crate) fn open(sandbox: &Arc<Sandbox>) -> Result<Self> {
        if !sandbox.init.plan.has_namespaces {
            return Err(Error::unsupported(
                "paths can't change under --without namespaces, since that takes a mount; start a new sandbox",
            ));
        }
        let mounts = Mounts::of(&sandbox.init)?;
        let [tree, mut skeleton] = mounts.names(&sandbox.init, "/")?;
        if sandbox.init.plan.is_image {
            [_, skeleton] = mounts.names(&sandbox.init, SHELF)?;
        }
        Ok(Self {
            sandbox: Arc::clone(sandbox),
            mounts,
            tree,
            skeleton,
        })
    }

    pub(super) fn is_scratch(&self, path: &Path) -> bool {
        self.sandbox.features.live_paths.is_scratch(path)
    }

    fn names(&self, path: &Path) -> &Names {
        match self.is_scratch(path) {
            true => &self.tree,
            false => &self.skeleton,
        }
    }

    /// Frees a name in scratch space of an empty folder, and says whether it is free.
    pub(super) fn vacate(&self, path: &Path) -> bool {
        match self.tree.open(path) {
            Ok(found) => fstat(found).is_ok_and(is_folder) && self.tree.remove(path).is_ok(),
            // A rollback can bring back the link to a grant that has been revoked since.
            Err(Errno::ELOOP) => {
                (self.tree.target_of(path)).is_ok_and(|target| {
                    target.starts_with(SHELF) && self.tree.open(&target).is_err()
                }) && self.tree.remove(path).is_ok()
            }
            Err(errno) => errno == Errno::ENOENT,
        }
    }

    /// The folder that it is mounted in, unless it can be mounted at its own name.
    pub(super) fn shelf_of(&self, shown: &Granted) -> Option<PathBuf> {
        // Scratch space has a Landlock rule already, which a judged grant must stay clear of. For
        // the sake of those, a new place in an image may have none.
        let has_rule = self.is_scratch(&shown.dest) && !self.sandbox.init.plan.closes_top();
        match shown.is_judged {
            true => Some(judged_shelf()),
            false => (!has_rule).then(|| shelf_for(shown.writable)),
        }
    }

    /// In an image, refuses a place that lies behind a link, and notes what has to be made for it.
    pub(super) fn expect(&self, shown: &Granted) -> Result<(), String> {
        if !self.sandbox.init.plan.is_image {
            return Ok(());
        }
        if self
            .tree
            .open(&shown.dest)
            .is_err_and(|it| it == Errno::ELOOP)
        {
            return Err("the way there has a link inside the sandbox; grant it at launch, or with another DEST".into());
        }
        let is_missing = |path: &&Path| {
            self.tree
                .open_entry(path)
                .is_err_and(|it| it == Errno::ENOENT)
        };
        let places = shown.alias.iter().chain([&shown.dest]);
        let missing = places.flat_map(|it| it.ancestors().take_while(is_missing));
        lock(&self.sandbox.features.live_paths.made).extend(missing.map(Into::into));
        Ok(())
    }

    pub(super) fn show(
        &self,
        shown: Granted,
        tree: &Tree,
        guards: &[Step],
        number: &str,
    ) -> nix::Result<PathGrant> {
        let dest = &shown.dest.clone();
        let (in_scratch, shelf) = (self.is_scratch(dest), self.shelf_of(&shown));
        // The last name stays, for its extension.
        let shelved = shelf.map(|it| it.join(number).join(dest.file_name().unwrap_or_default()));
        let place = shelved.as_deref().unwrap_or(dest);
        self.names(place).make(place, tree.is_folder)?;
        let target = self.tree.open(place)?;
        let id = (self.mounts).attach(&self.sandbox.init, tree, guards, target.as_fd())?;

        let displaced = (!in_scratch && self.skeleton.open(dest).is_ok())
            .then(|| Path::new(SHELF).join(number));
        let named = match (&shelved, &displaced) {
            (Some(place), Some(aside)) => {
                (self.skeleton.link(aside, place)).and_then(|()| self.skeleton.swap(aside, dest))
            }
            (Some(place), None) => self.names(dest).link(dest, place),
            (None, _) => Ok(()),
        };
        if let Err(errno) = named {
            return self.mounts.detach(id, place, true).and(Err(errno));
        }
        // A second name is a convenience, and its place may be taken.
        if let Some(alias) = &shown.alias {
            let _ = self.names(alias).link(alias, dest);
        }
        Ok(PathGrant {
            shown,
            expires_at: None,
            later_id: Some(id),
            shelved,
            displaced,
        })
    }

    pub(super) fn unname(&self, grant: &PathGrant) -> nix::Result<()> {
        let dest = &grant.shown.dest;
        // In scratch space the link is the workload's, and a grant inside another has none.
        if self.is_scratch(dest) || grant.later_id.is_none() {
            self.names(dest).remove_link(dest, grant.place());
            return Ok(());
        }
        if let Some(aside) = &grant.displaced {
            self.skeleton.swap(aside, dest)?;
        }
        self.skeleton
            .remove(grant.displaced.as_ref().unwrap_or(dest))
    }

    /// Removes the empty places that a grant leaves. They give no access, so failing is harmless.
    pub(super) fn tidy(&self, grant: &PathGrant) {
        let dest = &grant.shown.dest;
        if let Some(alias) = &grant.shown.alias {
            self.names(alias).remove_link(alias, dest);
        }
        if let Some(shelved) = &grant.shelved {
            for made in shelved.ancestors().take(2) {
                let _ = self.skeleton.remove(made);
            }
        }
        if let Some(image) = &self.sandbox.features.image {
            // An image has empty entries of its own.
            let mut made = lock(&self.sandbox.features.live_paths.made);
            let places = grant.shown.alias.iter().chain([dest]);
            for path in places.flat_map(|it| it.ancestors()) {
                let is_ours = made.iter().chain(&image.made).any(|it| it == path);
                if is_ours && self.remove_placeholder(path) {
                    made.retain(|it| it != path);
                }
            }
        } else if grant.shelved.is_none() {
            self.remove_placeholder(dest);
        }
        if !self.is_scratch(dest) {
            let exists = |path: &&Path| self.skeleton.open(path).is_ok();
            let mut above = dest.ancestors().skip(1).filter(exists);
            let _ = above.try_for_each(|folder| self.skeleton.remove(folder));
        }
    }

    /// Says whether it is gone. In scratch space, a file that a grant only covered is the workload's.
    fn remove_placeholder(&self, path: &Path) -> bool {
        let names = self.names(path);
        match names.open(path).and_then(fstat) {
            Ok(it) => (it.st_size == 0 || is_folder(it)) && names.remove(path).is_ok(),
            Err(errno) => errno == Errno::ENOENT,
        }
    }
}

fn is_folder(file: FileStat) -> bool {
    file.st_mode & libc::S_IFMT == libc::S_IFDIR
}
