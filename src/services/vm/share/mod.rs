//! Serves the sandbox's root to the guest over 9P2000.L, for the places that can change. QEMU's own
//! server finds an open file again by its name, and so would truncate one that has replaced it.
//! This one holds a descriptor for each. It runs in the sandbox, which alone decides what is allowed.

mod locks;
mod message;
mod node;
#[cfg(test)]
mod tests;

use std::{
    collections::HashMap,
    io::{self, BufReader, Read, Write},
    net::TcpStream,
};

use rustix::{
    fs::{self, AtFlags, CWD, FileType, Mode},
    io::{Errno, Result},
};

use self::{
    locks::Locks,
    message::{Fields, Reply},
    node::{Node, Opened},
};

pub(super) const LONGEST_MESSAGE: u32 = 512_000;
/// A message's length, kind and tag.
const HEAD: usize = 7;
const LONGEST_ATTRIBUTE: usize = 64 << 10;

/// The kinds of request. That of a reply is the next number.
mod kind {
    pub(super) const ERROR: u8 = 6;
    pub(super) const STATFS: u8 = 8;
    pub(super) const OPEN: u8 = 12;
    pub(super) const CREATE: u8 = 14;
    pub(super) const SYMLINK: u8 = 16;
    pub(super) const MKNOD: u8 = 18;
    pub(super) const READLINK: u8 = 22;
    pub(super) const GETATTR: u8 = 24;
    pub(super) const SETATTR: u8 = 26;
    pub(super) const XATTRWALK: u8 = 30;
    pub(super) const XATTRCREATE: u8 = 32;
    pub(super) const READDIR: u8 = 40;
    pub(super) const FSYNC: u8 = 50;
    pub(super) const LOCK: u8 = 52;
    pub(super) const GETLOCK: u8 = 54;
    pub(super) const LINK: u8 = 70;
    pub(super) const MKDIR: u8 = 72;
    pub(super) const RENAMEAT: u8 = 74;
    pub(super) const UNLINKAT: u8 = 76;
    pub(super) const VERSION: u8 = 100;
    pub(super) const ATTACH: u8 = 104;
    pub(super) const FLUSH: u8 = 108;
    pub(super) const WALK: u8 = 110;
    pub(super) const READ: u8 = 116;
    pub(super) const WRITE: u8 = 118;
    pub(super) const CLUNK: u8 = 120;
}

/// An extended attribute, which is read or written as if it were a file.
struct Attribute {
    value: Vec<u8>,
    /// Its name and flags, if it is to be set when it is closed.
    setting: Option<(Vec<u8>, u32)>,
}

/// Each map goes by the numbers that the guest has chosen.
struct Share {
    root: Vec<u8>,
    nodes: HashMap<u32, Node>,
    opened: HashMap<u32, Opened>,
    attributes: HashMap<u32, Attribute>,
    locks: Locks,
}

/// Answers in turn until the guest leaves, or sends a message of no possible length.
pub(super) fn serve(guest: &TcpStream) -> io::Result<()> {
    let (mut share, mut requests) = (Share::new(b"/"), BufReader::new(guest));
    loop {
        let mut head = [0; HEAD];
        requests.read_exact(&mut head)?;
        let length = Fields(&head).u32()? as usize;
        if !(HEAD..=LONGEST_MESSAGE as usize).contains(&length) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut fields = vec![0; length - HEAD];
        requests.read_exact(&mut fields)?;
        let (kind, reply) = match share.answer(head[4], &mut Fields(&fields)) {
            Ok(reply) => (head[4], reply),
            Err(errno) => (
                kind::ERROR,
                Reply::default().u32s(&[errno.raw_os_error() as u32]),
            ),
        };
        let start = Reply::default().u32s(&[(HEAD + reply.0.len()) as u32]);
        let whole = start.bytes(&[kind + 1, head[5], head[6]]).bytes(&reply.0);
        { guest }.write_all(&whole.0)?;
    }
}

impl Share {
    fn new(root: &[u8]) -> Self {
        Self {
            root: root.into(),
            nodes: HashMap::new(),
            opened: HashMap::new(),
            attributes: HashMap::new(),
            locks: Locks::default(),
        }
    }

    fn node(&self, fid: u32) -> Result<Node> {
        self.nodes.get(&fid).cloned().ok_or(Errno::BADF)
    }

    fn answer(&mut self, kind: u8, asked: &mut Fields) -> Result<Reply> {
        let reply = Reply::default();
        match kind {
            kind::VERSION => {
                let longest = asked.u32()?.min(LONGEST_MESSAGE);
                Ok(reply.u32s(&[longest]).text(b"9P2000.L"))
            }
            // The request that it is about has been answered.
            kind::FLUSH => Ok(reply),
            kind::ATTACH => {
                let (fid, ..) = (asked.u32()?, asked.u32()?, asked.text()?, asked.text()?);
                let root = Node::open(CWD, &self.root, asked.u32()?)?;
                self.nodes.insert(fid, root.clone());
                root.qid(reply)
            }
            kind::READ | kind::WRITE | kind::READDIR => {
                let (fid, offset, count) = (asked.u32()?, asked.u64()?, asked.u32()?);
                let count = count.min(LONGEST_MESSAGE - 32) as usize;
                self.transfer(kind, fid, offset, count, asked)
            }
            _ => {
                let fid = asked.u32()?;
                self.act_on(fid, &self.node(fid)?, kind, asked)
            }
        }
    }

    fn transfer(
        &mut self,
        kind: u8,
        fid: u32,
        offset: u64,
        count: usize,
        asked: &mut Fields,
    ) -> Result<Reply> {
        let written = |count: usize| Reply::default().u32s(&[count as u32]);
        let value = self.attributes.get_mut(&fid).map(|it| &mut it.value);
        match (kind, value, self.opened.get_mut(&fid)) {
            (kind::READ, Some(value), _) => {
                let rest = value.get(offset as usize..).unwrap_or_default();
                Ok(Reply::of_data(&rest[..count.min(rest.len())]))
            }
            (kind::WRITE, Some(value), _) if value.len() + count <= LONGEST_ATTRIBUTE => {
                value.extend(asked.bytes(count)?);
                Ok(written(count))
            }
            (kind::READ, _, Some(file)) => file.read(offset, count),
            (kind::WRITE, _, Some(file)) => file.write(offset, asked.bytes(count)?).map(written),
            (kind::READDIR, _, Some(folder)) => folder.list(offset, count),
            _ => Err(Errno::BADF),
        }
    }

    fn act_on(&mut self, fid: u32, node: &Node, kind: u8, asked: &mut Fields) -> Result<Reply> {
        let (mut reply, mode) = (Reply::default(), Mode::from_raw_mode);
        match kind {
            kind::WALK => {
                let (new, count, mut node) = (asked.u32()?, asked.u16()?, node.clone());
                reply = reply.bytes(&count.to_le_bytes());
                for _ in 0..count {
                    node = node.entry(asked.name()?)?;
                    reply = node.qid(reply)?;
                }
                self.nodes.insert(new, node);
            }
            kind::CLUNK => {
                self.nodes.remove(&fid);
                (self.opened.remove(&fid)).map_or(Ok(()), |it| self.locks.close(fid, &it))?;
                if let Some(Attribute { value, setting }) = self.attributes.remove(&fid) {
                    setting.map_or(Ok(()), |it| node.set_attribute(&it.0, &value, it.1))?;
                }
            }
            kind::OPEN => {
                self.opened.insert(fid, node.reopen(asked.u32()?)?);
                reply = node.qid(reply)?.u32s(&[0]);
            }
            kind::CREATE => {
                let (name, flags, rights) = (asked.name()?, asked.u32()?, asked.u32()?);
                let (new, file) = node.create(name, flags, mode(rights), asked.u32()?)?;
                reply = new.qid(reply)?.u32s(&[0]);
                self.nodes.insert(fid, new);
                self.opened.insert(fid, file);
            }
            kind::SYMLINK | kind::MKDIR | kind::MKNOD => {
                let name = asked.name()?;
                match kind {
                    kind::SYMLINK => fs::symlinkat(asked.text()?, node, name),
                    kind::MKDIR => fs::mkdirat(node, name, mode(asked.u32()?)),
                    _ => match (asked.u32()?, asked.u64()?) {
                        (all, 0) => {
                            fs::mknodat(node, name, FileType::from_raw_mode(all), mode(all), 0)
                        }
                        _ => Err(Errno::PERM),
                    },
                }?;
                reply = node.entry(name)?.given_to(asked.u32()?).qid(reply)?;
            }
            kind::LINK => {
                let (file, follow) = (self.node(asked.u32()?)?, AtFlags::SYMLINK_FOLLOW);
                fs::linkat(CWD, file.path(), node, asked.name()?, follow)?;
            }
            kind::RENAMEAT => {
                fs::renameat(node, asked.name()?, self.node(asked.u32()?)?, asked.name()?)?;
            }
            kind::UNLINKAT => {
                let (name, flags) = (asked.name()?, AtFlags::from_bits_truncate(asked.u32()?));
                fs::unlinkat(node, name, flags)?;
            }
            kind::READLINK => reply = reply.text(fs::readlinkat(node, "", [])?.as_bytes()),
            kind::GETATTR => {
                let status = fs::fstat(node)?;
                self.opened.values_mut().for_each(|it| it.note(&status));
                reply = node::describe(&status);
            }
            kind::SETATTR => node.change(asked, self.opened.get(&fid))?,
            kind::STATFS => reply = node.describe_file_system()?,
            kind::FSYNC => fs::fsync(&self.opened.get(&fid).ok_or(Errno::BADF)?.file)?,
            kind::XATTRWALK => {
                let (new, value) = (asked.u32()?, node.attribute(asked.text()?)?);
                reply = reply.u64s(&[value.len() as u64]);
                self.nodes.insert(new, node.clone());
                let setting = None;
                self.attributes.insert(new, Attribute { value, setting });
            }
            kind::XATTRCREATE => {
                let (name, _, flags) = (asked.text()?, asked.u64()?, asked.u32()?);
                let (value, setting) = (Vec::new(), Some((name.into(), flags)));
                self.attributes.insert(fid, Attribute { value, setting });
            }
            kind::LOCK | kind::GETLOCK => {
                let opened = self.opened.get(&fid).ok_or(Errno::BADF)?;
                reply = match kind {
                    kind::LOCK => self.locks.change(fid, opened, asked),
                    _ => self.locks.find(opened, asked),
                }?;
            }
            _ => return Err(Errno::OPNOTSUPP),
        }
        Ok(reply)
    }
}
