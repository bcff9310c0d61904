//! Has a granted file follow its path. A mount stays with the file that it was made of, and most
//! programs save by putting a new file in the old one's place.

use std::{os::fd::AsFd, path::PathBuf};

use launch::{Cannot, Error, Result, plan::Granted, quoted, supervisor::Init};
use nix::errno::Errno;

use super::{
    authors::key,
    covers::{GrantMounts, MountedGrant},
};
use crate::{masks::is_written, plain_file::Stamp, shown::current_tree, view::rebase};

impl MountedGrant {
    pub(super) fn new(shown: &Granted, place: Option<PathBuf>, id: Option<u64>) -> Self {
        let path = shown.is_named.then_some(&*shown.source);
        Self {
            stamp: path.and_then(|it| Stamp::of(it).ok()),
            folder: path.and_then(key).map(|it| it.0),
            shown: shown.clone(),
            place,
            id,
        }
    }

    pub(super) fn may_be(&self, file: &Stamp) -> bool {
        self.stamp.is_none_or(|it| it.is_same_file(file))
    }

    /// Whether it was of this `kind`, and another of that kind has its name now.
    fn is_replaced(&self, kind: u32) -> bool {
        self.stamp.is_some_and(|it| it.is(kind))
            && Stamp::of(&self.shown.source).is_ok_and(|now| now.is(kind) && !self.may_be(&now))
    }

    fn stale(&self, fix: &str) -> Error {
        Error::invalid(format!(
            "{} has been replaced on the host, and the sandbox still has the old one; {fix}",
            quoted(&self.shown.source)
        ))
    }
}

impl GrantMounts {
    pub(super) fn follow_files(&mut self, init: &Init) -> Result<()> {
        for index in 0..self.mounted.len() {
            let (own, outer) = (&self.mounted[index], self.outer(index));
            // Without its own mount, a folder inside a writable one would be writable too.
            let is_guard = !own.shown.writable && outer.is_some_and(|it| it.shown.writable);
            if own.place.is_some()
                && (own.is_replaced(libc::S_IFREG) || is_guard && own.is_replaced(libc::S_IFDIR))
            {
                self.open(init)?;
                self.follow(init, index)?;
            }
        }
        Ok(())
    }

    fn outer(&self, index: usize) -> Option<&MountedGrant> {
        let dest = &self.mounted[index].shown.dest;
        let mut earlier = self.mounted[..index].iter();
        earlier.rfind(|it| it.place.is_some() && dest.starts_with(&it.shown.dest))
    }

    fn follow(&mut self, init: &Init, index: usize) -> Result<()> {
        let own = &self.mounted[index];
        let new = MountedGrant::new(&own.shown, own.place.clone(), None);
        let path = &own.shown.source;
        // The sandbox may have moved another folder there, with a secret of that name in it.
        let others = [&self.grants()[..index], &self.grants()[index + 1..]].concat();
        let is_moved = new.folder != own.folder && is_written(path, &others);
        if is_moved || new.stamp.is_none() {
            return Ok(());
        }
        if !own.shown.can_follow {
            return Err(own.stale("grant its folder instead"));
        }
        let (Some(handles), old) = (&self.handles, self.locate(own)?) else {
            return Ok(());
        };
        let action = format!("mount the new {}", quoted(path));
        // The next turn takes up a file that has been saved once more.
        let is_saved_again = || Stamp::of(path).ok() != new.stamp;
        let tree = match current_tree(&own.shown, &init.plan.identity) {
            Err(_) if is_saved_again() => return Ok(()),
            tree => tree?,
        };
        if let Some((old, id)) = old.as_ref().zip(own.id) {
            // The kernel may have been quicker.
            let _ = handles.mounts.detach(id, old, true);
        }
        let target = match (self.outer(index), old) {
            (Some(outer), _) => self
                .locate(outer)?
                .and_then(|top| rebase(&own.shown.dest, &outer.shown.dest, &top)),
            (None, old) => old.or(own.place.clone()),
        };
        let Some((target, place)) = self.find_at(target)? else {
            return Ok(());
        };
        let is_inner = self.outer(index).is_some();
        let id = match handles.mounts.attach(init, &tree, &[], target.as_fd()) {
            Err(errno) if is_saved_again() || is_inner && errno == Errno::ENOENT => {
                if !is_inner {
                    // With the old mount gone, nothing else tells where the sandbox had moved it.
                    self.mounted[index].place = Some(place);
                }
                return Ok(());
            }
            id => id.cannot(action)?,
        };
        self.mounted[index] = new;
        self.mounted[index].id = Some(id);
        Ok(())
    }

    /// A process keeps its working folder whatever is mounted, so a folder can't follow its path.
    pub(super) fn refuse_replaced_folders(&self) -> Result<()> {
        let mut mounted = self.mounted.iter().enumerate();
        let stale = mounted
            .find(|(index, it)| self.outer(*index).is_none() && it.is_replaced(libc::S_IFDIR));
        stale.map_or(Ok(()), |(_, it)| {
            Err(it.stale("revoke it and grant it again, or start a new sandbox"))
        })
    }
}
