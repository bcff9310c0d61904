//! Where homes are kept, and how they are made, listed and removed. `docs/reference/homes.md`
//! describes the format.

use std::{
    fs::DirBuilder,
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::DirBuilderExt,
    },
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use launch::{Cannot, Error, ErrorKind, Result};
use rustix::{
    fs::{self, CWD, FlockOperation, Mode},
    io::{Errno, retry_on_intr},
};

use super::furnish::unlocked;
use crate::{
    files::workspace::{
        check_name,
        listing::{names_in, survey},
        lock::{self, LOCK},
        manifest,
        store::{TEMPORARY, store_of},
    },
    tree,
};

pub(super) const FILES: &str = "files";
const MANIFEST: &str = "home.json";
const VERSION: u64 = 1;

pub(super) fn place_of(name: &str) -> Result<PathBuf> {
    check_name("home", name)?;
    Ok(store_of("homes")?.join(name))
}

/// The right to set a home up, to start using it, or to remove it. Others wait for theirs.
pub(crate) struct Turn {
    /// If this process is killed, the turn lasts for as long as another has a copy of this.
    pub(crate) folder: OwnedFd,
}

impl Turn {
    /// Fails for a newer format, and for a damaged one if it is to `create` what is missing.
    pub(super) fn take(name: &str, path: &Path, create: bool) -> Result<Self> {
        let action = format!("open the home {}", path.display());
        loop {
            match Self::wait_at(path).cannot(&action)? {
                Some(turn) => {
                    return match manifest::read(path, MANIFEST, VERSION) {
                        Err(error) if create || error.kind() == ErrorKind::Unsupported => {
                            Err(error)
                        }
                        _ => Ok(turn),
                    };
                }
                None if create => {
                    let made = DirBuilder::new().recursive(true).mode(0o700).create(path);
                    made.cannot(&action)?
                }
                None => {
                    return Err(Error::invalid(format!(
                        "there is no home named {name}; see \"hutch home list\""
                    )));
                }
            }
        }
    }

    /// `None` if there is no such folder, or it was discarded during the wait.
    fn wait_at(path: &Path) -> io::Result<Option<Self>> {
        let folder = match lock::open_own(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            opened => opened?,
        };
        retry_on_intr(|| fs::flock(&folder, FlockOperation::LockExclusive))?;
        let (held, turn) = (tree::identity(&fs::fstat(&folder)?), Self { folder });
        let current = tree::look(CWD, path)?.map(|it| tree::identity(&it));
        Ok((current == Some(held)).then_some(turn))
    }

    /// Completes a home that is new, or whose maker was killed.
    pub(super) fn open_files(&self, path: &Path) -> io::Result<OwnedFd> {
        if tree::look(&self.folder, MANIFEST)?.is_none() {
            match fs::mkdirat(&self.folder, FILES, Mode::from_raw_mode(0o755)) {
                Ok(()) | Err(Errno::EXIST) => {}
                Err(errno) => return Err(errno.into()),
            }
            let text = format!("{{\"version\":{VERSION}}}");
            manifest::replace(path, MANIFEST, text.as_bytes(), true)?;
        }
        unlocked(&self.folder, FILES.as_ref())
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        // A copy of the descriptor outlives this one.
        let _ = fs::flock(&self.folder, FlockOperation::Unlock);
    }
}

#[derive(Default, serde::Serialize)]
pub(crate) struct Listed {
    pub(crate) name: String,
    /// Unknown if a folder moved, or was closed to us, during the count.
    pub(crate) size_bytes: Option<u64>,
    pub(crate) in_use: bool,
    /// Since a sandbox last used it.
    pub(crate) idle_seconds: Option<u64>,
    /// Why it can't be used. One such home does not hide the others.
    pub(crate) error: Option<String>,
}

/// It takes no turn, so a sandbox may be changing what it reads.
pub(crate) fn list() -> Result<Vec<Listed>> {
    let store = store_of("homes")?;
    let describe = |name: String| {
        let path = store.join(&name);
        let (size_bytes, idle) = inspect(&path);
        let in_use = lock::is_locked(&path);
        let opened = lock::open_own(&path).cannot(format_args!("open {}", path.display()));
        let checked = opened.and_then(|_| manifest::read(&path, MANIFEST, VERSION));
        Listed {
            name,
            size_bytes,
            in_use,
            idle_seconds: idle.map(|idle| if in_use { 0 } else { idle.as_secs() }),
            error: checked.err().map(|error| error.to_string()),
        }
    };
    Ok(names_in(&store)?.into_iter().map(describe).collect())
}

fn since(time: SystemTime) -> Duration {
    time.elapsed().unwrap_or_default()
}

/// When a sandbox last started or ended on it, or else when it was made.
fn last_visit(path: &Path) -> Option<SystemTime> {
    let status = (path.join(LOCK).metadata()).or_else(|_| path.metadata());
    status.ok()?.modified().ok()
}

/// Its size, and how long it has been idle. A sandbox that was killed has left no time of its end,
/// so the last change to a file counts too.
fn inspect(path: &Path) -> (Option<u64>, Option<Duration>) {
    let files = tree::open_folder(CWD, path.join(FILES));
    let (bytes, changed) = files.and_then(|it| survey(it.as_fd())).ok().unzip();
    (bytes, last_visit(path).max(changed).map(since))
}

pub(crate) fn discard(name: &str) -> Result<()> {
    match retire(name, |_| true)? {
        true => sweep(),
        false => Err(Error::invalid(format!(
            "the home {name} is in use; end its sandboxes first"
        ))),
    }
}

/// Discards the homes that have been idle for longer than `age`. Returns their names, and why
/// others could not be looked at.
pub(crate) fn prune(age: Duration) -> Result<(Vec<String>, Vec<Error>)> {
    let is_old = |path: &Path| {
        last_visit(path).is_some_and(|time| since(time) > age) && inspect(path).1 > Some(age)
    };
    let (mut gone, mut errors) = (Vec::new(), Vec::new());
    for name in names_in(&store_of("homes")?)? {
        match retire(&name, is_old) {
            Ok(is_gone) => gone.extend(is_gone.then_some(name)),
            Err(error) => errors.extend(place_of(&name)?.exists().then_some(error)),
        }
    }
    errors.extend(sweep().err());
    Ok((gone, errors))
}

/// Frees the name in one step, if the home is not in use and `is_doomed`.
fn retire(name: &str, is_doomed: impl Fn(&Path) -> bool) -> Result<bool> {
    let (path, action) = (place_of(name)?, format!("discard the home {name}"));
    let turn = Turn::take(name, &path, false)?;
    if lock::is_locked(&path) || !is_doomed(&path) {
        return Ok(false);
    }
    let inode = fs::fstat(&turn.folder).cannot(&action)?.st_ino;
    let doomed = path.with_file_name(format!("{TEMPORARY}{inode}"));
    fs::rename(&path, doomed).map(|()| true).cannot(action)
}

/// Removes the retired homes, also those of a `discard` that was killed.
fn sweep() -> Result<()> {
    let entries = std::fs::read_dir(store_of("homes")?).into_iter();
    let mut result = Ok(());
    for entry in entries.flatten().flatten() {
        if (entry.file_name().as_encoded_bytes()).starts_with(TEMPORARY.as_bytes()) {
            let path = entry.path();
            let remove =
                |turn: Option<_>| turn.map_or(Ok(()), |_turn| tree::remove_tree(CWD, &path));
            let removed = Turn::wait_at(&path).and_then(remove);
            result = result.and(removed.cannot(format_args!("remove {}", path.display())));
        }
    }
    result
}
