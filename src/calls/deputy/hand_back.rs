//! Gives the caller the files that other users of a sandbox have created in the host's folders.
//! Only a path that changes between the deputy's look and the kernel's lets them, but the caller
//! could not remove what they left.

use std::{
    collections::HashSet,
    ffi::OsString,
    io,
    mem::take,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    time::{Duration, UNIX_EPOCH},
};

use rustix::fs::{AtFlags, FileType, Gid, OFlags, StatxFlags, Uid, chownat, fstat, stat, statx};

use crate::{
    files::workspace::store::store_of,
    plain_file,
    tree::{self, Mounts, Walk, WalkStep},
};

/// File systems round their times, and a server has its own clock.
const SLACK: Duration = Duration::from_secs(2);

pub(super) struct Strays {
    folders: Vec<OwnedFd>,
    /// Whose creations have been left to the kernel. The caller's other containers have files with
    /// subordinate ids too, so only the new ones of these users count.
    uids: HashSet<u32>,
    gids: HashSet<u32>,
    /// In seconds, a little before the first of those creations.
    since: i64,
    /// The store of images, where such files belong.
    store: Option<(u64, u64)>,
}

impl Strays {
    pub(super) fn new() -> Self {
        let now = plain_file::clock().duration_since(UNIX_EPOCH + SLACK);
        let store = store_of("images").ok().and_then(|it| stat(it).ok());
        Self {
            folders: Vec::new(),
            uids: HashSet::new(),
            gids: HashSet::new(),
            since: now.unwrap_or_default().as_secs() as i64,
            store: store.as_ref().map(tree::identity),
        }
    }

    pub(super) fn watch(&mut self, folder: OwnedFd) {
        self.folders.push(folder);
    }

    pub(super) fn expect(&mut self, (uid, gid): (u32, u32)) {
        match uid {
            0 => self.gids.insert(gid),
            _ => self.uids.insert(uid),
        };
    }

    pub(super) fn may_exist(&self) -> bool {
        !(self.folders.is_empty() || self.uids.is_empty() && self.gids.is_empty())
    }

    /// Says how many there were. A failure in one folder spares no other.
    pub(super) fn hand_back(&mut self) -> io::Result<u64> {
        if !self.may_exist() {
            return Ok(0);
        }
        let folders = take(&mut self.folders);
        let counts = Vec::from_iter(folders.iter().map(|it| self.search(it)));
        counts.into_iter().sum()
    }

    fn search(&self, top: &OwnedFd) -> io::Result<u64> {
        let mut count = 0;
        let names = self.visit(tree::open_folder(top, ".")?.as_fd(), &mut count)?;
        let mut walk = Walk::over(top, names)?;
        while let Some(step) = walk.step() {
            match step {
                WalkStep::Done => walk.folder.climb_to(walk.depth())?,
                // What root of the sandbox can't open, nobody in there could.
                WalkStep::Entry(name) => {
                    if let Ok(folder) = tree::open_folder(&walk.folder, name) {
                        walk.descend(self.visit(folder.as_fd(), &mut count)?);
                        walk.folder.enter_opened(folder)?;
                    }
                }
            }
        }
        Ok(count)
    }

    /// Hands back what a newly opened folder holds, and gives the names of the folders in it.
    fn visit(&self, folder: BorrowedFd, count: &mut u64) -> io::Result<Vec<OsString>> {
        let (status, mut entries) = (fstat(folder)?, Vec::new());
        if Some(tree::identity(&status)) == self.store {
            return Ok(Vec::new());
        }
        let has_changed = status.st_ctime >= self.since;
        tree::list(folder, |name, kind, _| {
            let is_folder = kind == FileType::Directory;
            entries.extend((has_changed || is_folder).then(|| (name.to_owned(), is_folder)));
            true
        })?;
        for (name, _) in entries.iter().filter(|_| has_changed) {
            let flags = OFlags::PATH | OFlags::NOFOLLOW;
            if let Ok(entry) = tree::open(folder, name, flags, Mounts::Cross) {
                *count += u64::from(self.claim(&entry)?);
            }
        }
        Ok(entries
            .into_iter()
            .filter(|it| it.1)
            .map(|it| it.0)
            .collect())
    }

    fn claim(&self, entry: &OwnedFd) -> io::Result<bool> {
        let wanted = StatxFlags::BASIC_STATS | StatxFlags::BTIME;
        let status = statx(entry, "", AtFlags::EMPTY_PATH, wanted)?;
        let born = match status.stx_mask & StatxFlags::BTIME.bits() {
            0 => status.stx_ctime,
            _ => status.stx_btime,
        };
        let is_stray = match status.stx_uid {
            0 => self.gids.contains(&status.stx_gid),
            uid => self.uids.contains(&uid),
        };
        if !is_stray || born.tv_sec < self.since {
            return Ok(false);
        }
        match chownat(
            entry,
            "",
            Some(Uid::ROOT),
            Some(Gid::ROOT),
            AtFlags::EMPTY_PATH,
        ) {
            // An owner who is not in the map shows as nobody.
            Err(rustix::io::Errno::PERM) => Ok(false),
            result => Ok(result.map(|()| true)?),
        }
    }
}
