//! The process that does one file call, inside the sandbox. Its standard input is its socket.

use std::{
    env,
    ffi::OsStr,
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom, Write},
    os::{
        fd::AsFd,
        unix::{ffi::OsStrExt, fs::MetadataExt, net::UnixStream},
    },
    path::{Path, PathBuf},
};

use nix::{
    errno::Errno,
    sys::{
        prctl,
        stat::{Mode, umask},
    },
};
use rustix::fs::{CWD, OFlags};

use super::{
    trees::{self, At, Builder, Result, Sink},
    wire::{Call, Entry, FileCall, FileError},
};
use crate::{
    control::{Connection, Reply, Request},
    helper::subcommand,
};

pub(crate) const SUBCOMMAND: &str = subcommand!("file");
/// Entries are sent this many at a time.
const BATCH: usize = 256;

struct Server {
    connection: Connection,
    queued: usize,
}

pub(crate) fn main() -> u8 {
    let _ = prctl::set_name(c"hutch-file");
    let Ok(socket) = io::stdin().as_fd().try_clone_to_owned() else {
        return 125;
    };
    let mut server = Server {
        connection: Connection::to_client(UnixStream::from(socket)),
        queued: 0,
    };
    let Ok((Request::File(call), content)) = server.next() else {
        return 125;
    };
    let error = perform(&call, content, &mut server).err();
    let has_failed = error.is_some();
    server.connection.queue(&Reply::FileDone { error }, &[]);
    server.drain().map_or(125, |()| has_failed.into())
}

impl Server {
    fn next(&mut self) -> Result<(Request, Vec<u8>)> {
        loop {
            if let Some(request) = self.connection.take_request().map_err(io::Error::other)? {
                return Ok((request, self.connection.take_bytes()));
            }
            if !self.connection.fill().map_err(io::Error::other)? {
                return Err(Errno::EPIPE.into());
            }
        }
    }

    fn drain(&mut self) -> Result<()> {
        self.queued = 0;
        Ok(self.connection.drain(None).map_err(io::Error::other)?)
    }
}

impl Sink for Server {
    fn entry(&mut self, entry: Entry) -> Result<()> {
        self.connection.queue(&Reply::Entry(entry), &[]);
        self.queued += 1;
        match self.queued {
            BATCH => self.drain(),
            _ => Ok(()),
        }
    }

    fn data(&mut self, bytes: &[u8]) -> Result<()> {
        self.connection.queue(&Reply::Data, bytes);
        self.drain()
    }
}

fn expanded(path: &Path) -> PathBuf {
    match (path.strip_prefix("~"), env::var_os("HOME")) {
        (Ok(_), Some(mut home)) => {
            home.push(OsStr::from_bytes(&path.as_os_str().as_bytes()[1..]));
            home.into()
        }
        _ => path.into(),
    }
}

fn perform(call: &FileCall, content: Vec<u8>, server: &mut Server) -> Result<()> {
    let path = &expanded(&call.path);
    // The standard library takes this for a folder that is there.
    if path.as_os_str().is_empty() {
        return Err(Errno::ENOENT.into());
    }
    match call.call {
        Call::Read => {
            let mut file = trees::open_regular(CWD, path, OFlags::RDONLY)?;
            if call.offset > 0 {
                file.seek(SeekFrom::Start(call.offset))?;
            }
            trees::pour(file.take(call.length.unwrap_or(u64::MAX)), server)
        }
        Call::Write => {
            trees::make_parents(path)?;
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC;
            let mut file = trees::open_regular(CWD, path, flags)?;
            file.write_all(&content)?;
            drop(content);
            match call.more {
                true => write_the_rest(file, server),
                false => Ok(()),
            }
        }
        Call::Stat => server.entry(trees::top(path, call.follow)?),
        Call::List => trees::list(path, call.depth.unwrap_or(1), server),
        Call::Mkdir => Ok(fs::create_dir_all(path)?),
        Call::Move => rename(path, &expanded(call.to.as_deref().ok_or(Errno::EINVAL)?)),
        Call::Remove => trees::remove(path, call.recursive),
        Call::Download => trees::send(path, true, server),
        Call::Upload => {
            let mut builder = Builder::at(path);
            loop {
                match server.next()? {
                    (Request::Entry(entry), bytes) => {
                        builder.entry(entry)?;
                        builder.data(&bytes)?;
                    }
                    (Request::Input, bytes) => builder.data(&bytes)?,
                    _ => return builder.finish(),
                }
            }
        }
    }
}

fn write_the_rest(mut file: File, server: &mut Server) -> Result<()> {
    loop {
        match server.next()? {
            (Request::Input, bytes) => file.write_all(&bytes)?,
            (Request::CloseInput, _) => return Ok(()),
            _ => return Err(FileError::new(Errno::EINVAL, "A write takes no entry")),
        }
    }
}

/// Between file systems it copies, and removes the source once all of it has arrived.
fn rename(from: &Path, to: &Path) -> Result<()> {
    let is_folder = fs::symlink_metadata(from)?.is_dir();
    trees::make_parents(to).at(to)?;
    match fs::rename(from, to) {
        Err(error) if error.kind() == io::ErrorKind::CrossesDevices => {}
        done => return Ok(done?),
    }
    if to.is_dir() {
        return Err(Errno::EEXIST).at(to);
    }
    let holder = std::path::absolute(to)?.with_file_name("");
    // Two mounts can show the same files, and the copy would then be removed with its source.
    let place = match is_folder {
        true => fs::metadata(&holder),
        false => fs::symlink_metadata(to),
    };
    if let Ok(place) = place
        && trees::holds(from, (place.dev(), place.ino()))?
    {
        let message = match is_folder {
            true => "A folder can't be moved into itself",
            false => "Both are the same file",
        };
        return Err(FileError::new(Errno::EINVAL, message));
    }
    // The copy keeps its modes.
    umask(Mode::empty());
    let mut builder = Builder::at(to);
    trees::send(from, false, &mut builder)?;
    builder.finish()?;
    trees::remove(from, true)
}
