//! Notices that a policy's file has changed, and reads it once its writer is done: the first half
//! of a policy is often a valid one that lacks the `deny` rules.

use std::{
    fs::{self, File},
    os::{
        fd::AsFd,
        unix::fs::{MetadataExt, OpenOptionsExt},
    },
    path::{self, Path, PathBuf},
    thread,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use isolate::sys;
use launch::{
    error::{Cannot, Error, Result},
    text_file,
};

/// How long a changed file must have been left alone.
const QUIET: Duration = Duration::from_millis(100);
/// Two writes within one tick of the kernel's clock may leave the same stamp.
const TICK: Duration = Duration::from_millis(10);
const ROLE: &str = "policy";

/// Every write and every replacement changes it. `None` stands for no regular file.
#[derive(Clone, Copy, PartialEq)]
struct Stamp(Option<((u64, u64), u64, SystemTime)>);

impl Stamp {
    fn of(path: &Path) -> Self {
        let status = fs::metadata(path).ok().filter(fs::Metadata::is_file);
        Self(status.map(|it| {
            let changed = Duration::new(it.ctime().max(0) as u64, it.ctime_nsec() as u32);
            ((it.dev(), it.ino()), it.len(), UNIX_EPOCH + changed)
        }))
    }

    fn wait_until_aged(self, age: Duration) {
        let elapsed = self.0.and_then(|(.., changed)| changed.elapsed().ok());
        thread::sleep(age.saturating_sub(elapsed.unwrap_or_default()));
    }
}

pub(super) struct Watched {
    /// With its links unresolved, because a link may be pointed at the next version.
    path: PathBuf,
    seen: Stamp,
    /// False if the file seemed open for writing from the start, as every file does on NFS.
    sees_writers: bool,
}

pub(super) enum Change {
    None,
    StillOpen,
    Text(Result<String>),
}

impl Watched {
    /// A pipe is read once, and has nothing to watch.
    pub(super) fn open(source: &Path) -> Result<(Option<Self>, String)> {
        let seen = Stamp::of(source);
        if seen.0.is_none() {
            return Ok((None, text_file::read(ROLE, source)?));
        }
        seen.wait_until_aged(TICK);
        let watched = Self {
            path: path::absolute(source).cannot("find the current folder")?,
            seen,
            sees_writers: !has_writer(source),
        };
        Ok((Some(watched), text_file::read(ROLE, source)?))
    }

    pub(super) fn may_have_changed(&self) -> bool {
        Stamp::of(&self.path) != self.seen
    }

    /// Gives each finished version once.
    pub(super) fn take_change(&mut self) -> Change {
        for _ in 0..3 {
            let stamp = Stamp::of(&self.path);
            if stamp == self.seen {
                break;
            }
            stamp.wait_until_aged(QUIET);
            let text = match stamp.0 {
                Some(_) if self.sees_writers && has_writer(&self.path) => return Change::StillOpen,
                Some(_) => text_file::read(ROLE, &self.path),
                None => Err(Error::invalid(format!(
                    "{ROLE} {}: the file is gone",
                    self.path.display()
                ))),
            };
            if Stamp::of(&self.path) == stamp {
                self.seen = stamp;
                return Change::Text(text);
            }
        }
        Change::None
    }
}

fn has_writer(path: &Path) -> bool {
    let mut options = File::options();
    let file = options.read(true).custom_flags(libc::O_NONBLOCK).open(path);
    file.is_ok_and(|file| sys::fd::has_writer(file.as_fd()))
}
