//! Numbers the files that the guest has looked up, until it forgets them. A name that gets another
//! number than before tells the guest that the file has been replaced.

use std::{
    collections::HashMap,
    fs,
    os::unix::ffi::OsStrExt,
    path::PathBuf,
    time::{Duration, UNIX_EPOCH},
};

use rustix::{
    fs::{CWD, FileType, OFlags, Statx, fstatfs},
    io::{Errno, Result},
};

use super::{
    message::{Reply, device_of},
    node::{Node, status_of},
};
use crate::plain_file;

const ROOT: u64 = 1;

#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct Key {
    /// Its mount, its device and its inode. `None` if it is whatever has its name.
    file: Option<[u64; 3]>,
    /// Its folder's number and its name.
    place: Option<(u64, Vec<u8>)>,
}

struct Known {
    node: Node,
    key: Key,
    lookups: u64,
}

pub(super) struct Nodes {
    /// Whether only the guest changes these files, so that it may keep what it knows of them.
    pub(super) is_cached: bool,
    /// The guest mounts each granted path once, so it never asks whether such a file was replaced.
    granted: Vec<PathBuf>,
    began: Duration,
    known: HashMap<u64, Known>,
    numbers: HashMap<Key, u64>,
    last: u64,
}

impl Nodes {
    pub(super) fn new(root: &[u8], is_cached: bool, granted: Vec<PathBuf>) -> Result<Self> {
        let root = Known {
            node: Node::open(CWD, root, OFlags::DIRECTORY)?,
            key: Key::default(),
            lookups: 1,
        };
        let began = plain_file::clock().duration_since(UNIX_EPOCH);
        Ok(Self {
            is_cached,
            granted,
            began: began.unwrap_or_default(),
            known: [(ROOT, root)].into(),
            numbers: HashMap::new(),
            last: ROOT,
        })
    }

    pub(super) fn count(&self) -> usize {
        self.known.len()
    }

    pub(super) fn get(&self, number: u64) -> Result<Node> {
        let known = self.known.get(&number).ok_or(Errno::STALE)?;
        match self.is_granted(number) {
            true => known.node.successor(),
            false => Ok(known.node.clone()),
        }
    }

    pub(super) fn is_granted(&self, number: u64) -> bool {
        number != ROOT && (self.known.get(&number)).is_some_and(|it| it.key.file.is_none())
    }

    /// For how many seconds the guest may go by what it is told of a file.
    pub(super) fn validity(&self) -> u64 {
        u64::from(self.is_cached) << 30
    }

    fn key(&self, node: &Node, status: &Statx, folder: u64, name: &[u8]) -> Key {
        let is_file = FileType::from_raw_mode(status.stx_mode.into()) != FileType::Directory;
        let is_it = |path: &PathBuf| {
            path.as_os_str().as_bytes().ends_with(name)
                && fs::read_link(node.path()).is_ok_and(|it| it == *path)
        };
        let is_granted = is_file && self.granted.iter().any(is_it);
        // An overlay gives each name of a lower file a copy of its own at the first write.
        let changed = Duration::new(status.stx_ctime.tv_sec as _, status.stx_ctime.tv_nsec);
        let is_overlay = || fstatfs(node).is_ok_and(|it| it.f_type == libc::OVERLAYFS_SUPER_MAGIC);
        let has_twins = is_file && status.stx_nlink > 1 && changed < self.began && is_overlay();
        let goes_by_name = is_granted || has_twins;
        Key {
            file: (!is_granted).then(|| [status.stx_mnt_id, device_of(status), status.stx_ino]),
            place: goes_by_name.then(|| (folder, name.into())),
        }
    }

    /// Tells the guest of `node`, which is `name` in `folder`. It is a new name of `linked`, if any.
    pub(super) fn enter(
        &mut self,
        node: Node,
        (folder, name): (u64, &[u8]),
        linked: Option<u64>,
    ) -> Result<Reply> {
        let status = status_of(&node)?;
        let key = self.key(&node, &status, folder, name);
        self.last += 1;
        // To link a lower file copies it, which may change its inode's number.
        let linked = linked.filter(|_| self.is_cached);
        let number = linked.or(self.numbers.get(&key).copied());
        let number = number.unwrap_or(self.last);
        let (mut lookups, mut node) = (1, node);
        if let Some(old) = self.known.remove(&number) {
            self.numbers.remove(&old.key);
            lookups += old.lookups;
            // The entries in a folder share its descriptor.
            if FileType::from_raw_mode(status.stx_mode.into()) == FileType::Directory {
                node = old.node;
            }
        }
        self.numbers.insert(key.clone(), number);
        self.known.insert(number, Known { node, key, lookups });
        let start = Reply::default().u64s(&[number, 0, self.validity(), self.validity(), 0]);
        Ok(start.status(&status))
    }

    pub(super) fn forget(&mut self, number: u64, lookups: u64) {
        let Some(known) = self.known.get_mut(&number) else {
            return;
        };
        known.lookups = known.lookups.saturating_sub(lookups);
        if known.lookups == 0 {
            if self.numbers.get(&known.key) == Some(&number) {
                self.numbers.remove(&known.key);
            }
            self.known.remove(&number);
        }
    }
}
