//! The log's file, which many sandboxes append to at once. A line is written whole or is the last
//! thing that its writer did, and the next line always starts afresh.

use std::{
    fs::{self, File, Metadata, OpenOptions, TryLockError},
    io::{self, Write},
    os::{
        fd::{AsFd, AsRawFd},
        unix::fs::{FileExt, MetadataExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use launch::{
    Error, Result, cause,
    spec::{Spec, refuse_planted_link},
};
use nix::sys::{
    resource::{Resource, getrlimit},
    stat::fstat,
};

use super::record::OPENING;

/// Another writer holds the lock for microseconds, unless it has been stopped.
const LOCK_PATIENCE: Duration = Duration::from_secs(1);
const LOCK_PAUSE: Duration = Duration::from_micros(50);

pub(super) struct LogFile {
    file: File,
    /// How long the file was after our last line. While that holds, it ends in a line break.
    known_length: u64,
    /// Passing RLIMIT_FSIZE would kill the supervisor without a word.
    max_length: u64,
    is_lock_stuck: bool,
}

impl LogFile {
    pub(super) fn open(path: &Path, spec: &Spec) -> Result<Self> {
        refuse_planted_link("--audit", path, spec)?;
        let refuse = |why: &str| Error::invalid(format!("--audit {}: {why}", path.display()));
        let not_plain = "it is not a regular file, so it can't be kept from the sandbox; name one";
        if fs::metadata(path).is_ok_and(|found| !found.is_file()) {
            return Err(refuse(not_plain));
        }
        let mut options = OpenOptions::new();
        options.read(true).append(true).create(true).mode(0o600);
        let opened = (options.custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)).open(path);
        let unusable = |error: io::Error| match error.raw_os_error() {
            Some(libc::ELOOP) => {
                refuse("it is a link, which a sandbox may have planted; name the real file")
            }
            _ => refuse(&(cause(error) + "; name a file that you can read and write")),
        };
        let file = opened.map_err(unusable)?;
        let found = file.metadata().map_err(unusable)?;
        if !found.is_file() {
            return Err(refuse(not_plain));
        }
        if found.nlink() > 1 {
            return Err(refuse(
                "it has other hard links, through which a sandbox could change it; remove them, \
                 or name a new file",
            ));
        }
        if is_standard_stream(&found) {
            return Err(refuse(
                "it is also a standard stream, which the command can reach; name another file",
            ));
        }
        if !starts_like_a_log(&file) {
            return Err(refuse(
                "it holds something other than an audit log; name a log or a new file",
            ));
        }
        Ok(Self {
            file,
            known_length: 0,
            max_length: getrlimit(Resource::RLIMIT_FSIZE).map_or(u64::MAX, |limits| limits.0),
            is_lock_stuck: false,
        })
    }

    pub(super) fn real_path(&self) -> io::Result<PathBuf> {
        fs::read_link(format!("/proc/self/fd/{}", self.file.as_raw_fd()))
    }

    /// `line` ends in a line break.
    pub(super) fn append(&mut self, line: &[u8]) -> io::Result<()> {
        self.lock();
        let written = self.write(line);
        let _ = self.file.unlock();
        written
    }

    /// Appending is atomic by itself. The lock only keeps a line that is being written from
    /// looking torn, so going on without it costs an empty line at worst.
    fn lock(&mut self) {
        let give_up_at = Instant::now() + LOCK_PATIENCE;
        while let Err(TryLockError::WouldBlock) = self.file.try_lock() {
            self.is_lock_stuck |= Instant::now() > give_up_at;
            if self.is_lock_stuck {
                return;
            }
            thread::sleep(LOCK_PAUSE);
        }
        self.is_lock_stuck = false;
    }

    fn write(&mut self, line: &[u8]) -> io::Result<()> {
        let found = self.file.metadata()?;
        if found.nlink() == 0 {
            return Err(io::Error::other("it has been deleted"));
        }
        let (length, mut last) = (found.len(), [b'\n']);
        if length + line.len() as u64 >= self.max_length {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        if length != self.known_length && length > 0 {
            self.file.read_at(&mut last, length - 1)?;
        }
        let mended;
        let line = match last {
            [b'\n'] => line,
            _ => {
                mended = [b"\n", line].concat();
                &mended
            }
        };
        self.file.write_all(line)?;
        self.known_length = length + line.len() as u64;
        Ok(())
    }
}

/// A mistyped name must not spoil another file. The first line may be torn anywhere, and a crash
/// can leave zeros in its place.
fn starts_like_a_log(file: &File) -> bool {
    let mut start = [0; 64];
    let length = file.read_at(&mut start, 0).unwrap_or(0);
    let start = &start[..length];
    let start = start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(start);
    (start.trim_ascii_start().iter().zip(OPENING.as_bytes()))
        .take_while(|&(&found, _)| found != b'\n' && found != 0)
        .all(|(found, expected)| found == expected)
}

fn is_standard_stream(file: &Metadata) -> bool {
    let (input, output, errors) = (io::stdin(), io::stdout(), io::stderr());
    let streams = [input.as_fd(), output.as_fd(), errors.as_fd()];
    (streams.into_iter().flat_map(fstat))
        .any(|it| (it.st_dev, it.st_ino) == (file.dev(), file.ino()))
}
