//! Notices that a policy's file has changed, and reads it once its writer is done: the first half
//! of a policy is often a valid one that lacks the `deny` rules.

use std::{
    fs::{self, File},
    os::{fd::AsFd, unix::fs::OpenOptionsExt},
    path::{self, Path, PathBuf},
    thread,
    time::Duration,
};

use isolate::sys;
use launch::{Cannot, Error, Result, text_file};

use crate::plain_file::Stamp;

/// How long a changed file must have been left alone.
const QUIET: Duration = Duration::from_millis(100);
/// Two writes within one tick of the kernel's clock may leave the same stamp.
const TICK: Duration = Duration::from_millis(10);
const ROLE: &str = "policy";

/// `None` stands for no regular file.
fn stamp_of(path: &Path) -> Option<Stamp> {
    let found = fs::metadata(path).ok()?;
    found.is_file().then(|| found.into())
}

fn wait_until_aged(stamp: Option<Stamp>, age: Duration) {
    let elapsed = stamp.and_then(|it| it.changed.elapsed().ok());
    thread::sleep(age.saturating_sub(elapsed.unwrap_or_default()));
}

pub(super) struct WatchedFile {
    /// With its links unresolved, because a link may be pointed at the next version.
    path: PathBuf,
    seen: Option<Stamp>,
    /// False if the file seemed open for writing from the start, as every file does on NFS.
    sees_writers: bool,
    has_told_of_writer: bool,
}

pub(super) enum FileChange {
    None,
    StillOpen,
    Text(Result<String>),
}

impl WatchedFile {
    /// A pipe is read once, and has nothing to watch.
    pub(super) fn open(source: &Path) -> Result<(Option<Self>, String)> {
        let seen = stamp_of(source);
        if seen.is_none() {
            return Ok((None, text_file::read(ROLE, source)?));
        }
        wait_until_aged(seen, TICK);
        let watched = Self {
            path: path::absolute(source).cannot("find the current folder")?,
            seen,
            sees_writers: !has_writer(source),
            has_told_of_writer: false,
        };
        Ok((Some(watched), text_file::read(ROLE, source)?))
    }

    pub(super) fn may_have_changed(&self) -> bool {
        stamp_of(&self.path) != self.seen
    }

    /// Gives each finished version once, and tells once that the next is still open.
    pub(super) fn take_change(&mut self) -> FileChange {
        for _ in 0..3 {
            let stamp = stamp_of(&self.path);
            if stamp == self.seen {
                break;
            }
            wait_until_aged(stamp, QUIET);
            let text = match stamp {
                Some(_) if self.sees_writers && has_writer(&self.path) => {
                    if std::mem::replace(&mut self.has_told_of_writer, true) {
                        break;
                    }
                    return FileChange::StillOpen;
                }
                Some(_) => text_file::read(ROLE, &self.path),
                None => Err(Error::invalid(format!(
                    "{ROLE} {}: the file is gone",
                    self.path.display()
                ))),
            };
            if stamp_of(&self.path) == stamp {
                (self.seen, self.has_told_of_writer) = (stamp, false);
                return FileChange::Text(text);
            }
        }
        FileChange::None
    }
}

fn has_writer(path: &Path) -> bool {
    let mut options = File::options();
    let file = options.read(true).custom_flags(libc::O_NONBLOCK).open(path);
    file.is_ok_and(|file| sys::fd::has_writer(file.as_fd()))
}
