//! Takes the sources of a `COPY` out of a build's context or an image, as a tar stream. Either may
//! be untrusted, so its links resolve inside it, and the kernel is never left to follow one.

use std::{
    ffi::OsStr,
    fs::File,
    io::{self, BufRead, BufReader, BufWriter, ErrorKind, Read, Seek, Write},
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::{Path, PathBuf},
};

use launch::{Error, Result, cause, resolver, spec::ByteSize};
use rustix::fs::{self, FileType, OFlags, Stat};
use serde::{Deserialize, Serialize};

use super::patterns::{self, Ignored, clean};
use crate::{
    masks,
    plain_file::FileId,
    services::image::{
        compression::{Hashed, PIECE, decompressed},
        entries::{Entries, invalid},
        oci::Digest,
        pack::{self, Packer},
    },
    tree::{self, Mounts, Walk},
};

/// The first name of each path in the stream says what its source is. A folder's entries follow
/// one for the folder itself, and the others have one more name.
pub(super) const FOLDER: &str = "folder";
pub(super) const FILE: &str = "file";
pub(super) const ARCHIVE: &str = "archive";
/// Four times the memory that `xz -9` asks for.
const MAX_XZ_KIB: u32 = 260 << 10;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Source {
    /// It may have wildcards.
    Path(String),
    Text {
        name: String,
        body: String,
    },
}

/// Holds one step's files to `--disk`.
pub(super) struct Room {
    limit: Option<u64>,
    taken: u64,
}

impl Room {
    pub(super) fn new(limit: Option<u64>) -> Self {
        Self { limit, taken: 0 }
    }

    pub(super) fn take(&mut self, bytes: u64) -> io::Result<()> {
        self.taken = self.taken.saturating_add(bytes);
        match self.limit.filter(|&it| self.taken > it) {
            Some(limit) => Err(invalid(format!(
                "the step writes more than --disk {}; copy less, or raise that",
                ByteSize(limit)
            ))),
            None => Ok(()),
        }
    }
}

pub(super) struct Tree {
    top: OwnedFd,
    /// `None` in an image, whose files keep their owners.
    context: Option<Context>,
}

struct Context {
    ignored: Ignored,
    /// hutch's own state, which has other sandboxes' files.
    state: Option<FileId>,
    /// Those that hold the values of `--secret`.
    secret_files: Vec<FileId>,
}

fn shown(path: &Path, error: io::Error) -> Error {
    Error::invalid(format!(
        "cannot copy {}: {}",
        tree::abridged(path),
        cause(error)
    ))
}

impl Tree {
    /// hutch's state folder must exist by now.
    pub(super) fn of_context(top: OwnedFd, ignored: Ignored, secret_files: &[PathBuf]) -> Self {
        let state = masks::state_folder().and_then(|it| fs::stat(it).ok());
        let state = state.as_ref().map(tree::identity);
        let secret_files = secret_files.iter().flat_map(fs::stat);
        let secret_files = secret_files.map(|it| tree::identity(&it)).collect();
        Self {
            top,
            context: Some(Context {
                ignored,
                state,
                secret_files,
            }),
        }
    }

    pub(super) fn of_image(top: OwnedFd) -> Self {
        Self { top, context: None }
    }

    /// Returns the secrets that came along with a folder or a pattern.
    pub(super) fn gather(
        &self,
        sources: &[Source],
        is_add: bool,
        mut room: Room,
        to: &File,
    ) -> Result<Vec<PathBuf>> {
        let (mut to, mut secrets) = (BufWriter::with_capacity(PIECE, to), Vec::new());
        for source in sources {
            match source {
                Source::Text { name, body } => {
                    let size = body.len() as u64;
                    let header = pack::file_header(&format!("{FILE}/{name}"), size);
                    let entry = [&header, body.as_bytes(), pack::padding(size)].concat();
                    to.write_all(&entry)
                        .map_err(|why| shown(name.as_ref(), why))?;
                }
                Source::Path(pattern) => {
                    for (path, real) in self.select(pattern)? {
                        self.pack(&path, &real, is_add, &mut room, &mut to, &mut secrets)?;
                    }
                    secrets.retain(|it| *it != clean(pattern));
                }
            }
        }
        to.flush().map_err(|why| shown("the files".as_ref(), why))?;
        Ok(secrets)
    }

    /// Where `path` leads, with no link on the way.
    pub(super) fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        let read_link = |entry: &Path, _| {
            let entry = clean(entry);
            let opened = tree::open(
                &self.top,
                &entry,
                OFlags::PATH | OFlags::NOFOLLOW,
                Mounts::Cross,
            )?;
            let status = fs::fstat(&opened)?;
            if !self.admits(&entry, &status)? {
                return Err(io::Error::other(".dockerignore leaves it out"));
            }
            let is_link = tree::file_type(&status) == FileType::Symlink;
            let target = is_link
                .then(|| fs::readlinkat(&opened, "", Vec::new()))
                .transpose()?;
            Ok(target.map(|it| OsStr::from_bytes(it.as_bytes()).into()))
        };
        let real = resolver::resolve("/".as_ref(), "/".into(), path, read_link);
        real.map(clean).map_err(|end| end.error)
    }

    /// Whether the entry, or something in it, belongs to the build.
    fn admits(&self, path: &Path, status: &Stat) -> io::Result<bool> {
        let Some(Context { ignored, state, .. }) = &self.context else {
            return Ok(true);
        };
        let is_out = if tree::is_folder(status) {
            ignored.has_all_of(path)
        } else {
            ignored.has(path)
        };
        if !is_out && Some(tree::identity(status)) == *state {
            let path = path.display();
            return Err(invalid(format!(
                "{path} has hutch's own state; add it to .dockerignore"
            )));
        }
        Ok(!is_out)
    }

    /// Each path that `pattern` names, and where that leads. Wildcards need not match anything.
    fn select(&self, pattern: &str) -> Result<Vec<(PathBuf, PathBuf)>> {
        let whole = clean(pattern);
        let mut paths = vec![PathBuf::new()];
        for part in whole.iter().map(OsStr::to_string_lossy) {
            if !patterns::has_wildcards(&part) {
                paths.iter_mut().for_each(|it| it.push(&*part));
                continue;
            }
            let wanted = patterns::for_name(&part).map_err(Error::invalid)?;
            for path in std::mem::take(&mut paths) {
                let folder = self
                    .resolve(&path)
                    .and_then(|it| tree::open_below(&self.top, &it));
                let names = unless_absent(&path, folder.and_then(tree::read_names))?;
                let names = names
                    .into_iter()
                    .flatten()
                    .filter(|it| wanted.is_match(&it.to_string_lossy()));
                paths.extend(names.map(|it| path.join(it)));
            }
        }
        let mut found = Vec::new();
        for path in paths {
            let real = match self.resolve(&path) {
                real if patterns::has_wildcards(pattern) => unless_absent(&path, real)?,
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    let place = self
                        .context
                        .as_ref()
                        .map_or("that image", |_| "the build's context");
                    return Err(Error::invalid(format!(
                        "there is no {pattern} in {place}; paths and links start at its top, \
                         and can't leave it"
                    )));
                }
                real => Some(real.map_err(|why| shown(&path, why))?),
            };
            found.extend(real.map(|real| (path, real)));
        }
        Ok(found)
    }

    fn pack(
        &self,
        named: &Path,
        real: &Path,
        is_add: bool,
        room: &mut Room,
        to: impl Write,
        secrets: &mut Vec<PathBuf>,
    ) -> Result<()> {
        let parent = tree::open_below(&self.top, real.parent().unwrap_or(real));
        let name = real.file_name().unwrap_or(".".as_ref());
        let walk = parent.and_then(|it| Walk::over(it, vec![name.into()]));
        let (mut walk, mut packer) = (walk.map_err(|why| shown(named, why))?, Packer::new(to));
        // Those in a context name the host's users.
        packer.keeps_acls = self.context.is_none();
        while let Some((name, mut status)) = walk.next_entry().map_err(|why| shown(named, why))? {
            let is_top = walk.depth() == 0;
            let path = PathBuf::from_iter(real.iter().chain(walk.path.iter().skip(1)));
            let mut take = || {
                let kind = tree::file_type(&status);
                let is_device = matches!(kind, FileType::CharacterDevice | FileType::BlockDevice);
                if is_device || kind == FileType::Socket || !self.admits(&path, &status)? {
                    return Ok(());
                }
                let mut is_left_out = false;
                if let Some(context) = &self.context {
                    (status.st_uid, status.st_gid) = (0, 0);
                    is_left_out = !is_top && context.ignored.has(&path);
                    let is_secret = masks::is_secret(name.as_bytes(), kind == FileType::Directory)
                        || context.secret_files.contains(&tree::identity(&status));
                    if is_secret && !is_left_out {
                        secrets.push(if is_top { named.into() } else { path.clone() });
                    }
                }
                if kind == FileType::RegularFile && !packer.has_taken(&status) {
                    room.take(status.st_size as u64)?;
                }
                if is_top {
                    let own = named.file_name().unwrap_or(&name);
                    walk.path = match kind {
                        FileType::Directory => FOLDER.into(),
                        FileType::RegularFile
                            if is_add && is_archive(tree::open_file(&walk.folder, &name)?) =>
                        {
                            Path::new(ARCHIVE).join(own)
                        }
                        _ => Path::new(FILE).join(own),
                    };
                }
                packer.take(&mut walk, &name, &status, is_left_out)
            };
            take().map_err(|why| shown(&path, why))?;
        }
        Ok(())
    }
}

/// What is missing or ignored is no match.
fn unless_absent<T>(path: &Path, result: io::Result<T>) -> Result<Option<T>> {
    match result {
        Err(why)
            if matches!(
                why.kind(),
                ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::Other
            ) =>
        {
            Ok(None)
        }
        result => result.map(Some).map_err(|why| shown(path, why)),
    }
}

/// The entries of a tar archive, in any compression that `ADD` knows.
pub(super) fn open_archive<'a>(
    mut source: impl Read + 'a,
) -> io::Result<Entries<impl BufRead + 'a>> {
    let mut start = Vec::new();
    source.by_ref().take(6).read_to_end(&mut start)?;
    let source = BufReader::new(io::Cursor::new(start.clone()).chain(source));
    let plain: Box<dyn Read + 'a> = match start[..] {
        [b'B', b'Z', b'h', _, 0x31, 0x41] => Box::new(bzip2::bufread::MultiBzDecoder::new(source)),
        [0xfd, b'7', b'z', b'X', b'Z', 0] => Box::new(lzma_rust2::XzReader::new_mem_limit(
            source, true, MAX_XZ_KIB,
        )),
        _ => decompressed(source)?,
    };
    Ok(Entries::new(BufReader::with_capacity(PIECE, plain)))
}

/// As in Docker, the contents decide and not the name.
fn is_archive(file: File) -> bool {
    let first = open_archive(file).and_then(|mut it| it.next_entry());
    first.map_or_else(
        |why| why.kind() == ErrorKind::OutOfMemory,
        |it| it.is_some(),
    )
}

/// Of all in a stream but its times, which a checkout changes.
pub(super) fn digest(mut stream: &File) -> io::Result<Digest> {
    stream.rewind()?;
    let mut entries = Entries::new(BufReader::with_capacity(PIECE, stream));
    let mut hashed = BufWriter::with_capacity(PIECE, Hashed::new(io::sink()));
    while let Some(mut entry) = entries.next_entry()? {
        entry.modified = Default::default();
        writeln!(hashed, "{entry:?}")?;
        io::copy(&mut entries, &mut hashed)?;
    }
    Ok(hashed.into_inner()?.finish().1)
}

/// A worker's task, in the image that is its root.
pub(super) fn from_root(sources: &[Source], room: Room, to: &File) -> Result<()> {
    let top = File::open("/").map_err(|why| shown("/".as_ref(), why))?;
    Tree::of_image(top.into())
        .gather(sources, false, room, to)
        .map(drop)
}
