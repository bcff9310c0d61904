//! The `--report` file. It may lie in a folder that the workload can write, so it is opened
//! before the run, and whatever then stands at its path is replaced and never followed.

use std::{
    fs::{File, OpenOptions},
    io::{self, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::OpenOptionsExt,
    },
    path::{Path, PathBuf},
};

use launch::{
    Cannot, Error, Outcome, Result, cause, escaped,
    spec::{Spec, refuse_planted_link},
};
use nix::{
    errno::Errno,
    fcntl::{AtFlags, OFlag, open, openat},
    sys::stat::{FileStat, Mode, fstat, fstatat, stat},
    unistd::{UnlinkatFlags, unlinkat},
};

pub(super) struct Report {
    path: PathBuf,
    file: File,
    /// The folder of a regular file. A stream has none.
    folder: Option<OwnedFd>,
}

impl Report {
    #[inline(never)]
    pub(super) fn create(path: &Path, spec: &Spec) -> Result<Self> {
        refuse_planted_link("--report", path, spec)?;
        let log = spec.audit.as_ref().and_then(|log| stat(log).ok());
        if log.is_some_and(|log| stat(path).map(identity) == Ok(identity(log))) {
            return Err(Error::invalid(format!(
                "--report {}: it would overwrite the audit log; name another file",
                path.display()
            )));
        }
        Self::open(path).map_err(|error| {
            let why = match error.raw_os_error() {
                Some(libc::ELOOP) => {
                    "it is a link, which a sandbox may have planted; name the real file".into()
                }
                _ => format!(
                    "{}; name a file in a folder that you can write",
                    cause(error)
                ),
            };
            Error::invalid(format!("--report {}: {why}", path.display()))
        })
    }

    fn open(path: &Path) -> io::Result<Self> {
        let is_stream = path.starts_with("/proc/self/fd")
            || (path.starts_with("/dev") && !path.starts_with("/dev/shm"));
        // Opening these anew would start a second offset in a file that they are redirected to.
        let (file, folder) = if path == Path::new("/dev/stdout") {
            (io::stdout().as_fd().try_clone_to_owned()?.into(), None)
        } else if path == Path::new("/dev/stderr") {
            (io::stderr().as_fd().try_clone_to_owned()?.into(), None)
        } else if is_stream {
            (OpenOptions::new().append(true).open(path)?, None)
        } else {
            let folder = open(
                &folder_of(path),
                OFlag::O_PATH | OFlag::O_CLOEXEC,
                Mode::empty(),
            )?;
            let mut options = unfollowed();
            let file = options.write(true).create(true).open(path)?;
            let found = file.metadata()?;
            if found.is_file() && found.len() > 0 {
                file.set_len(0)?;
                // ext4, XFS and btrfs write a truncated file to disk when it is next closed, and
                // the next run's truncation waits for that. This close finds nothing to write.
                drop(unfollowed().read(true).open(path));
            }
            (file, found.is_file().then_some(folder))
        };
        Ok(Self {
            path: path.into(),
            file,
            folder,
        })
    }

    #[inline(never)]
    pub(super) fn write(mut self, outcome: &Outcome) -> Result<()> {
        let written = serde_json::to_string(outcome)
            .map_err(io::Error::from)
            .and_then(|json| {
                self.reclaim()?;
                self.file.write_all((escaped(json) + "\n").as_bytes())
            });
        written.cannot(format_args!("write the report {}", self.path.display()))
    }

    fn reclaim(&mut self) -> io::Result<()> {
        let (Some(folder), Some(name)) = (&self.folder, self.path.file_name()) else {
            return Ok(());
        };
        if identity(stat(&folder_of(&self.path))?) != identity(fstat(folder)?) {
            return Err(io::Error::other(
                "its folder was replaced, so don't trust what stands there",
            ));
        }
        let ours = identity(fstat(&self.file)?);
        match fstatat(folder, name, AtFlags::AT_SYMLINK_NOFOLLOW) {
            Ok(found) if identity(found) == ours && found.st_size == 0 => return Ok(()),
            Ok(found) if identity(found) == ours => return self.file.set_len(0),
            Err(Errno::ENOENT) => {}
            _ => unlinkat(folder, name, UnlinkatFlags::NoRemoveDir)?,
        }
        let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
        self.file = openat(folder, name, flags, Mode::from_bits_truncate(0o666))?.into();
        Ok(())
    }
}

/// Without O_NONBLOCK, a FIFO that was left at the path would hang the launch.
fn unfollowed() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
    options
}

fn folder_of(path: &Path) -> PathBuf {
    Path::new(".").join(path.parent().unwrap_or(path))
}

fn identity(file: FileStat) -> (u64, u64) {
    (file.st_dev, file.st_ino)
}
