//! The files of a folder or of an archive, by name. An archive is never extracted.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, BufReader, Read, Seek, SeekFrom, Take},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use crate::{
    plain_file,
    services::image::{
        compression::{Compression, decompressed},
        entries::{Entries, Kind, invalid},
        oci::MAX_BYTES,
        store::Store,
        unpack::cleaned,
    },
};

const MAX_MEMBERS: usize = 100_000;

pub(super) enum Files {
    Folder(PathBuf),
    Archive(File, HashMap<PathBuf, Member>),
}

pub(super) enum Member {
    File {
        start: u64,
        size: u64,
    },
    /// Docker saves a repeated layer as one.
    Link(PathBuf),
}

/// It never waits for a FIFO. A link may lead anywhere, as what it gives must match a digest.
fn open_plain(path: &Path) -> io::Result<File> {
    if !path.metadata()?.is_file() {
        return Err(invalid("it is not a regular file"));
    }
    File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
        .open(path)
}

impl Files {
    pub(super) fn of_archive(store: &Store, path: &Path) -> io::Result<Self> {
        let mut file = open_plain(path)?;
        let compression = Compression::of(&plain_file::read_from(&file, 4)?);
        file.rewind()?;
        if compression != Compression::None {
            let (mut plain, path) = store.scratch_file()?;
            std::fs::remove_file(path)?;
            if io::copy(&mut decompressed(file)?.take(MAX_BYTES), &mut plain)? == MAX_BYTES {
                return Err(invalid(format!(
                    "it is past the limit of {} GiB",
                    MAX_BYTES >> 30
                )));
            }
            file = plain;
        }
        let (mut members, mut at, end) = (HashMap::new(), 0, file.metadata()?.len());
        for _ in 0..MAX_MEMBERS {
            file.seek(SeekFrom::Start(at))?;
            let mut source = BufReader::new(&file);
            let mut entries = Entries::new(&mut source);
            let Some(entry) = entries.next_entry()? else {
                return Ok(Self::Archive(file, members));
            };
            let (rest, path) = (entries.rest(), cleaned(&entry.path)?);
            let start = source.stream_position()?;
            at = start.saturating_add(rest).min(end);
            let member = match entry.kind {
                Kind::File if entry.size > end.saturating_sub(start) => {
                    return Err(invalid("it ends in the middle of a file"));
                }
                Kind::File => Member::File {
                    start,
                    size: entry.size,
                },
                Kind::Link => Member::Link(cleaned(&path.with_file_name(entry.target))?),
                Kind::HardLink => Member::Link(cleaned(&entry.target)?),
                _ => continue,
            };
            members.insert(path, member);
        }
        Err(invalid(format!(
            "it has more than {MAX_MEMBERS} entries, so it is no image's"
        )))
    }

    /// Only one can be read at a time.
    pub(super) fn open(&self, name: &str) -> io::Result<Take<File>> {
        let (file, members) = match self {
            Self::Folder(folder) => return Ok(open_plain(&folder.join(name))?.take(u64::MAX)),
            Self::Archive(file, members) => (file, members),
        };
        let member = match members.get(&cleaned(name.as_ref())?) {
            Some(Member::Link(target)) => members.get(target),
            member => member,
        };
        let Some(&Member::File { start, size }) = member else {
            return Err(io::Error::from_raw_os_error(libc::ENOENT));
        };
        let mut file = file.try_clone()?;
        file.seek(SeekFrom::Start(start))?;
        Ok(file.take(size))
    }
}
