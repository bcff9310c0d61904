//! Carries out one request of the guest's kernel.

use std::{collections::HashMap, os::fd::OwnedFd};

use rustix::{
    fs::{
        self, Access, AtFlags, CWD, FallocateFlags, FileType, FlockOperation, Mode, OFlags,
        RenameFlags, XattrFlags,
    },
    io::{Errno, Result},
};

use super::{
    locks::{Lock, Locks},
    message::{Fields, Head, LONGEST_DATA, Reply, kind},
    node::{Node, clear_set_ids, status_of},
    nodes::Nodes,
    opened::Opened,
};

/// Reads side by side, `O_TRUNC` in the open, long writes, lookups side by side, long messages, and
/// setuid bits that we clear, which saves a question before each write.
const FEATURES: u32 = 1 | 1 << 3 | 1 << 5 | 1 << 18 | 1 << 22 | 1 << 28;
/// Both kinds of lock, and a look at a file's time before each read from the cache.
const SHARING: u32 = 1 << 1 | 1 << 10 | 1 << 12;
/// Links are cached, and so are ACLs, a change of which is known to change the mode.
const CACHING: u32 = 1 << 23 | 1 << 20;
/// What the guest does with an open file's contents.
const BYPASS_CACHE: u32 = 1;
const KEEP_CACHE: u32 = 2;

pub(super) struct Share {
    pub(super) nodes: Nodes,
    opened: HashMap<u64, Opened>,
    last_handle: u64,
    locks: Locks,
}

impl Share {
    pub(super) fn new(nodes: Nodes) -> Self {
        Self {
            nodes,
            opened: HashMap::new(),
            last_handle: 0,
            locks: Locks::default(),
        }
    }

    pub(super) fn answer(&mut self, head: Head, asked: &mut Fields) -> Result<Reply> {
        use kind::*;
        match head.kind {
            INIT => {
                let [_, _, read_ahead, offered] = asked.u32s()?;
                let own = if self.nodes.is_cached {
                    CACHING
                } else {
                    SHARING
                };
                let start = [7, 33, read_ahead, offered & (FEATURES | own), 0];
                let sizes = [LONGEST_DATA, 1, LONGEST_DATA / 4096].map(|it| it as u32);
                Ok(Reply::default().u32s(&start).u32s(&sizes).u32s(&[0; 8]))
            }
            READ | WRITE | READDIR | FSYNC | FSYNCDIR | FALLOCATE | FLUSH | RELEASE
            | RELEASEDIR | GETLK | SETLK | SETLKW => self.use_file(head, asked.u64()?, asked),
            LOOKUP | SYMLINK | MKDIR | MKNOD | LINK | CREATE | TMPFILE => self.enter(head, asked),
            OPEN | OPENDIR => self.open(head.node, asked),
            _ => self.act_on(&self.nodes.get(head.node)?, head.kind, asked),
        }
    }

    fn use_file(&mut self, head: Head, handle: u64, asked: &mut Fields) -> Result<Reply> {
        let opened = self.opened.get_mut(&handle).ok_or(Errno::BADF)?;
        let file = &opened.file;
        match head.kind {
            kind::READ | kind::WRITE | kind::READDIR => {
                let (offset, [count, how, .., flags, _]) = (asked.u64()?, asked.u32s::<6>()?);
                let count = LONGEST_DATA.min(count as usize);
                if head.kind == kind::WRITE && how & 4 != 0 {
                    clear_set_ids(file)?;
                }
                return match head.kind {
                    kind::READ => opened.read(offset, count),
                    kind::WRITE => opened.write(offset, asked.bytes(count)?, flags),
                    _ => opened.list(offset, count),
                };
            }
            kind::FSYNC | kind::FSYNCDIR => fs::fsync(file),
            kind::FALLOCATE => {
                let ([offset, length], mode) = (asked.u64s()?, asked.u32()?);
                fs::fallocate(file, FallocateFlags::from_bits_retain(mode), offset, length)
            }
            kind::GETLK => {
                return self
                    .locks
                    .find(head.node, file, &Lock::read(handle, asked)?);
            }
            kind::SETLK | kind::SETLKW => {
                (self.locks).change(head.node, file, &Lock::read(handle, asked)?)
            }
            // There the guest keeps the locks, so it need not tell of each close.
            kind::FLUSH if self.nodes.is_cached => Err(Errno::NOSYS),
            kind::FLUSH => {
                let [_, owner] = asked.u64s()?;
                self.locks.release(head.node, |it| it.owner == owner)
            }
            _ => {
                // The record locks of others may keep it open.
                let _ = fs::flock(file, FlockOperation::Unlock);
                self.opened.remove(&handle);
                self.locks.release(head.node, |it| it.handle == handle)
            }
        }?;
        Ok(Reply::default())
    }

    /// Finds or makes an entry.
    fn enter(&mut self, head: Head, asked: &mut Fields) -> Result<Reply> {
        let (folder, mode) = (self.nodes.get(head.node)?, Mode::from_raw_mode);
        let (mut linked, mut created) = (None, None);
        let name;
        match head.kind {
            kind::LOOKUP => name = asked.name()?,
            kind::SYMLINK => {
                name = asked.name()?;
                fs::symlinkat(asked.text()?, &folder, name)?;
            }
            kind::MKDIR => {
                let [rights, _] = asked.u32s()?;
                name = asked.name()?;
                fs::mkdirat(&folder, name, mode(rights))?;
            }
            kind::MKNOD => {
                let [all, 0, _, _] = asked.u32s()? else {
                    return Err(Errno::PERM);
                };
                name = asked.name()?;
                fs::mknodat(&folder, name, FileType::from_raw_mode(all), mode(all), 0)?;
            }
            kind::LINK => {
                let file = self.nodes.get(*linked.insert(asked.u64()?))?;
                name = asked.name()?;
                fs::linkat(CWD, file.path(), &folder, name, AtFlags::SYMLINK_FOLLOW)?;
            }
            _ => {
                let [flags, rights, _, _] = asked.u32s()?;
                let given = (head.kind == kind::CREATE)
                    .then(|| asked.name())
                    .transpose()?;
                name = given.unwrap_or(b"/");
                created = Some((folder.create(given, flags, mode(rights))?, flags));
            }
        }
        let new = match &created {
            Some(((new, _), _)) => new.clone(),
            None => match folder.entry(name) {
                // Programs look for many files that are not there. The guest remembers for a second.
                Err(Errno::NOENT) if head.kind == kind::LOOKUP && self.nodes.is_cached => {
                    return Ok(Reply::default().u64s(&[0, 0, 1]).u64s(&[0; 13]));
                }
                found => found?,
            },
        };
        if !matches!(head.kind, kind::LOOKUP | kind::LINK) {
            folder.hand_over(&new, head)?;
        }
        let reply = self.nodes.enter(new, (head.node, name), linked)?;
        Ok(match created {
            Some(((_, file), flags)) => self.keep_open(file, flags, None, reply),
            None => reply,
        })
    }

    fn open(&mut self, number: u64, asked: &mut Fields) -> Result<Reply> {
        let (node, [flags, how]) = (self.nodes.get(number)?, asked.u32s()?);
        let file = node.reopen(flags)?;
        if how & 1 != 0 {
            clear_set_ids(&node)?;
        }
        let granted = self.nodes.is_granted(number).then_some(number);
        if granted.is_some() {
            for earlier in self.opened.values_mut().filter(|it| it.granted == granted) {
                earlier.is_stale |= !node.is(&earlier.file)?;
            }
        }
        Ok(self.keep_open(file, flags, granted, Reply::default()))
    }

    fn keep_open(
        &mut self,
        file: OwnedFd,
        flags: u32,
        granted: Option<u64>,
        reply: Reply,
    ) -> Reply {
        let flags = OFlags::from_bits_retain(flags);
        // That rules out a shared map that can be written, whose pages the host would not share.
        let caching = match self.nodes.is_cached {
            true => KEEP_CACHE,
            false if flags.intersects(OFlags::ACCMODE) => BYPASS_CACHE,
            false => 0,
        };
        let opened = Opened {
            file,
            appends: flags.contains(OFlags::APPEND),
            is_checked: caching == 0,
            granted,
            is_stale: false,
        };
        self.last_handle += 1;
        self.opened.insert(self.last_handle, opened);
        reply.u64s(&[self.last_handle]).u32s(&[caching, 0])
    }

    fn act_on(&self, node: &Node, kind: u32, asked: &mut Fields) -> Result<Reply> {
        let reply = Reply::default();
        match kind {
            kind::GETATTR => {
                let ([has_handle, _], handle) = (asked.u32s()?, asked.u64()?);
                let status = match self.opened.get(&handle).filter(|_| has_handle & 1 != 0) {
                    Some(opened) => opened.status(),
                    None => status_of(node),
                };
                return Ok(reply.u64s(&[self.nodes.validity(), 0]).status(&status?));
            }
            kind::SETATTR => {
                node.change(asked, |handle| self.opened.get(&handle))?;
                let mut status = status_of(node)?;
                // The guest takes this reply's time without dropping the pages of an older one. It
                // asks again before any use, and must then find a change.
                status.stx_mtime.tv_nsec ^= u32::from(!self.nodes.is_cached);
                return Ok(reply.u64s(&[self.nodes.validity(), 0]).status(&status));
            }
            kind::READLINK => return Ok(Reply(fs::readlinkat(node, "", [])?.into_bytes())),
            kind::STATFS => return node.describe_file_system(),
            kind::GETXATTR | kind::LISTXATTR => {
                let [room, _] = asked.u32s()?;
                let name = (kind == kind::GETXATTR).then(|| asked.text()).transpose()?;
                return node.attribute(name, room);
            }
            kind::SETXATTR => {
                let ([size, flags], name) = (asked.u32s()?, asked.text()?);
                let flags = XattrFlags::from_bits_truncate(flags);
                fs::setxattr(node.path(), name, asked.bytes(size as usize)?, flags)
            }
            kind::REMOVEXATTR => fs::removexattr(node.path(), asked.text()?),
            kind::ACCESS => fs::access(node.path(), Access::from_bits_truncate(asked.u32()? as _)),
            kind::UNLINK => fs::unlinkat(node, asked.name()?, AtFlags::empty()),
            kind::RMDIR => fs::unlinkat(node, asked.name()?, AtFlags::REMOVEDIR),
            kind::RENAME | kind::RENAME2 => {
                let target = self.nodes.get(asked.u64()?)?;
                let flags = if kind == kind::RENAME {
                    0
                } else {
                    asked.u64()?
                };
                let flags = RenameFlags::from_bits_retain(flags as _);
                fs::renameat_with(node, asked.name()?, target, asked.name()?, flags)
            }
            // The guest then does without, and does not ask again.
            _ => Err(Errno::NOSYS),
        }?;
        Ok(reply)
    }
}
