//! Reads the entries of an untrusted tar stream.
//!
//! The crate tar decodes each header. Its own reader would take a long name of any length into
//! memory, and it splits pax records at line ends, which a name or an attribute may hold.

use std::{
    ffi::OsStr,
    io::{self, BufRead, ErrorKind, Read},
    ops::Range,
    os::unix::ffi::OsStrExt,
    path::PathBuf,
};

use rustix::fs::Timespec;
use tar::{EntryType, GnuExtSparseHeader, GnuSparseHeader, Header};

pub(crate) const BLOCK: u64 = 512;
/// For all that describes one entry, as in Go's reader.
const MAX_DESCRIPTION: u64 = 1 << 20;
pub(crate) const ATTRIBUTE: &[u8] = b"SCHILY.xattr.";

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    File,
    Folder,
    Link,
    HardLink,
    Fifo,
    Device,
}

#[derive(Debug)]
pub(crate) struct Entry {
    pub(crate) kind: Kind,
    /// This and the next are as the archive has them.
    pub(crate) path: PathBuf,
    pub(crate) target: PathBuf,
    pub(crate) mode: u32,
    pub(crate) uid: u64,
    pub(crate) gid: u64,
    pub(crate) modified: Timespec,
    pub(crate) attributes: Vec<(Vec<u8>, Vec<u8>)>,
    /// With a sparse file's holes.
    pub(crate) size: u64,
    /// Where the bytes that follow belong. They are in order, and within `size`.
    pub(crate) stretches: Vec<Range<u64>>,
}

/// Reading it gives the bytes of the last entry.
pub(crate) struct Entries<R> {
    source: R,
    /// What is left of that entry, and the padding after it.
    unread: u64,
    padding: u64,
}

pub(crate) fn invalid(why: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, why.into())
}

fn cut_short() -> io::Error {
    invalid("the archive ends in the middle of an entry")
}

fn number<T: std::str::FromStr>(text: &[u8]) -> io::Result<T> {
    let parsed = str::from_utf8(text).ok().and_then(|it| it.parse().ok());
    parsed.ok_or_else(|| invalid("an extended header has a number that is not valid"))
}

fn path(bytes: &[u8]) -> PathBuf {
    OsStr::from_bytes(bytes).into()
}

fn split_at_first(bytes: &[u8], mark: u8) -> Option<(&[u8], &[u8])> {
    let at = bytes.iter().position(|&byte| byte == mark)?;
    Some((&bytes[..at], &bytes[at + 1..]))
}

/// Seconds, with a fraction or without.
fn time(text: &[u8]) -> io::Result<Timespec> {
    let (whole, fraction) = split_at_first(text, b'.').unwrap_or((text, b""));
    let digits = Vec::from_iter(fraction.iter().chain(b"000000000").take(9).copied());
    let (seconds, rest) = (number::<i64>(whole)?, i64::from(number::<u32>(&digits)?));
    let (tv_sec, tv_nsec) = match text.starts_with(b"-") && rest > 0 {
        true => (seconds.saturating_sub(1), 1_000_000_000 - rest),
        false => (seconds, rest),
    };
    Ok(Timespec { tv_sec, tv_nsec })
}

/// Each is "LENGTH KEY=VALUE\n", where the length counts all of it.
fn pax_records(mut bytes: &[u8]) -> io::Result<Vec<(&[u8], &[u8])>> {
    let mut records = Vec::new();
    while !bytes.is_empty() {
        let record = split_at_first(bytes, b' ').and_then(|(digits, _)| {
            let (record, rest) = bytes.split_at_checked(number(digits).ok()?)?;
            bytes = rest;
            split_at_first(record.get(digits.len() + 1..)?.strip_suffix(b"\n")?, b'=')
        });
        records.push(record.ok_or_else(|| invalid("an extended header is not valid"))?);
    }
    Ok(records)
}

/// Some writers leave a field blank for zero.
fn or_zero<T: Default>(field: &[u8], value: io::Result<T>) -> io::Result<T> {
    match field.iter().all(|byte| b"\0 ".contains(byte)) {
        true => Ok(T::default()),
        false => value,
    }
}

impl<R: BufRead> Entries<R> {
    pub(crate) fn new(source: R) -> Self {
        Self {
            source,
            unread: 0,
            padding: 0,
        }
    }

    /// How many bytes lie before the next header.
    pub(crate) fn rest(&self) -> u64 {
        self.unread.saturating_add(self.padding)
    }

    fn expect(&mut self, size: u64) {
        (self.unread, self.padding) = (size, size.wrapping_neg() % BLOCK);
    }

    /// As in Docker, an archive may end without its closing blocks, or its last padding.
    fn next_header(&mut self) -> io::Result<Option<Header>> {
        io::copy(self, &mut io::sink())?;
        let padding = std::mem::take(&mut self.padding);
        io::copy(&mut (&mut self.source).take(padding), &mut io::sink())?;
        if self.source.fill_buf()?.is_empty() {
            return Ok(None);
        }
        let mut header = Header::new_old();
        let not_tar = || invalid("it is not a tar archive, or is damaged");
        match self.source.read_exact(header.as_mut_bytes()) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Err(not_tar()),
            result => result?,
        }
        if *header.as_bytes() == [0; BLOCK as usize] {
            return Ok(None);
        }
        let stated = header.cksum().ok();
        header.set_cksum();
        match stated == header.cksum().ok() {
            true => Ok(Some(header)),
            false => Err(not_tar()),
        }
    }

    pub(crate) fn next_entry(&mut self) -> io::Result<Option<Entry>> {
        let (mut name, mut target, mut pax, mut described) = (None, None, Vec::new(), 0u64);
        let header = loop {
            let Some(header) = self.next_header()? else {
                return Ok(None);
            };
            self.expect(or_zero(&header.as_old().size, header.entry_size())?);
            let kind = header.entry_type().as_byte();
            if !b"LKxg".contains(&kind) {
                break header;
            }
            described = described.saturating_add(self.unread).saturating_add(BLOCK);
            if described > MAX_DESCRIPTION {
                return Err(invalid(
                    "an entry's extended headers are past the limit of 1 MiB",
                ));
            }
            let mut bytes = Vec::new();
            self.read_to_end(&mut bytes)?;
            let text = split_at_first(&bytes, 0).map_or(&bytes[..], |it| it.0);
            match kind {
                b'L' => name = Some(path(text)),
                b'K' => target = Some(path(text)),
                b'x' => pax = bytes,
                _ => {}
            }
        };
        let (fields, own_target) = (header.as_old(), header.link_name_bytes());
        let mut entry = Entry {
            kind: Kind::File,
            path: name.unwrap_or_else(|| path(&header.path_bytes())),
            target: target.unwrap_or_else(|| path(&own_target.unwrap_or_default())),
            mode: or_zero(&fields.mode, header.mode())? & 0o7777,
            uid: or_zero(&fields.uid, header.uid())?,
            gid: or_zero(&fields.gid, header.gid())?,
            modified: Timespec {
                tv_sec: or_zero(&fields.mtime, header.mtime())? as i64,
                tv_nsec: 0,
            },
            attributes: Vec::new(),
            size: 0,
            stretches: Vec::new(),
        };
        let sparse_size = self.apply(&pax, &mut entry)?;
        entry.kind = match header.entry_type().as_byte() {
            b'0' if entry.path.as_os_str().as_bytes().ends_with(b"/") => Kind::Folder,
            b'0' | b'7' | b'S' => Kind::File,
            b'1' => Kind::HardLink,
            b'2' => Kind::Link,
            b'3' | b'4' => Kind::Device,
            b'5' => Kind::Folder,
            b'6' => Kind::Fifo,
            other => {
                let (path, other) = (crate::tree::abridged(&entry.path), other.escape_ascii());
                return Err(invalid(format!(
                    "the entry {path} has the unknown type '{other}'"
                )));
            }
        };
        if entry.kind != Kind::File {
            // Whatever its header says, no bytes follow.
            self.expect(0);
            return Ok(Some(entry));
        }
        let map = if header.entry_type() == EntryType::GNUSparse {
            let gnu = header.as_gnu().ok_or_else(bad_map)?;
            entry.size = gnu.real_size()?;
            self.old_sparse_map(&gnu.sparse, gnu.is_extended())?
        } else if let Some(size) = sparse_size {
            entry.size = size;
            self.sparse_map()?
        } else {
            entry.size = self.unread;
            vec![(0, self.unread)]
        };
        let (mut end, mut stored) = (0, 0);
        for (start, length) in map {
            let fits = |&it: &u64| start >= end && it <= entry.size;
            end = start.checked_add(length).filter(fits).ok_or_else(bad_map)?;
            stored += length;
            entry.stretches.push(start..end);
        }
        (stored == self.unread)
            .then_some(Some(entry))
            .ok_or_else(bad_map)
    }

    /// Returns the size of the entry if it is a sparse file.
    fn apply(&mut self, pax: &[u8], entry: &mut Entry) -> io::Result<Option<u64>> {
        let (mut sparse_name, mut sparse_size) = (None, None);
        for (key, value) in pax_records(pax)? {
            match key {
                _ if key.starts_with(ATTRIBUTE) => {
                    (entry.attributes).push((key[ATTRIBUTE.len()..].into(), value.into()))
                }
                _ if value.is_empty() => {}
                b"path" => entry.path = path(value),
                b"linkpath" => entry.target = path(value),
                b"uid" => entry.uid = number(value)?,
                b"gid" => entry.gid = number(value)?,
                b"mtime" => entry.modified = time(value)?,
                b"size" => self.expect(number(value)?),
                b"GNU.sparse.name" => sparse_name = Some(path(value)),
                b"GNU.sparse.realsize" => sparse_size = Some(number(value)?),
                b"GNU.sparse.size" | b"GNU.sparse.numblocks" => {
                    return Err(invalid(
                        "it has a sparse file in a format before 1.0; pack it again",
                    ));
                }
                _ => {}
            }
        }
        if let Some(name) = sparse_name {
            entry.path = name;
        }
        Ok(sparse_size)
    }

    /// Starts and lengths, as lines before the entry's bytes.
    fn sparse_map(&mut self) -> io::Result<Vec<(u64, u64)>> {
        let (size, mut lines) = (self.unread, self.by_ref().take(MAX_DESCRIPTION));
        let mut next = || {
            let mut line = Vec::new();
            lines.read_until(b'\n', &mut line)?;
            number::<u64>(line.strip_suffix(b"\n").ok_or_else(bad_map)?)
        };
        let map = (0..next()?).map(|_| Ok((next()?, next()?))).collect();
        let padding = (size - self.unread).wrapping_neg() % BLOCK;
        io::copy(&mut self.take(padding), &mut io::sink())?;
        map
    }

    /// Starts and lengths, in the header and in blocks that follow it.
    fn old_sparse_map(
        &mut self,
        first: &[GnuSparseHeader],
        mut has_more: bool,
    ) -> io::Result<Vec<(u64, u64)>> {
        let mut map = Vec::new();
        let mut add = |parts: &[GnuSparseHeader]| {
            for part in parts.iter().filter(|it| !it.is_empty()) {
                map.push((part.offset()?, part.length()?));
            }
            io::Result::Ok(())
        };
        add(first)?;
        for _ in 0..MAX_DESCRIPTION / BLOCK {
            if !has_more {
                return Ok(map);
            }
            let mut block = GnuExtSparseHeader::new();
            self.source.read_exact(block.as_mut_bytes())?;
            add(block.sparse())?;
            has_more = block.is_extended();
        }
        Err(bad_map())
    }
}

fn bad_map() -> io::Error {
    invalid("the map of a sparse file is not valid, or is past the limit of 1 MiB")
}

impl<R: BufRead> BufRead for Entries<R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.unread == 0 {
            return Ok(&[]);
        }
        match self.source.fill_buf()? {
            [] => Err(cut_short()),
            bytes => Ok(&bytes[..self.unread.min(bytes.len() as u64) as usize]),
        }
    }

    fn consume(&mut self, length: usize) {
        self.source.consume(length);
        self.unread -= length as u64;
    }
}

impl<R: BufRead> Read for Entries<R> {
    fn read(&mut self, to: &mut [u8]) -> io::Result<usize> {
        let length = self.fill_buf()?.read(to)?;
        self.consume(length);
        Ok(length)
    }
}
