//! Where workspaces are kept, and their life from making to discarding.
//! `docs/reference/workspaces.md` describes the format. Each change to it is one rename.

use std::{
    env,
    fmt::Display,
    fs::{self, DirBuilder, File},
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::DirBuilderExt,
    },
    path::{Path, PathBuf},
    time::Duration,
};

use launch::{Cannot, Error, ErrorKind, Result};
use rustix::fs::{CWD, Mode, fstat, mkdirat};

use super::{
    apply, first_changes,
    layer::{self, Layer},
    lock::{self, LOCK},
    manifest::{self, MANIFEST, read_sources},
    twins,
};
use crate::tree;

/// Exists once a run under a policy has used the workspace, and names that policy.
const POLICY: &str = "policy";
pub(super) const LAYERS: &str = "layers";
/// Starts the name of a workspace that nobody wants once it is unlocked.
pub(crate) const TEMPORARY: &str = ".temporary-";
/// An open workspace, locked for as long as it lives.
#[derive(Debug)]
pub(crate) struct Workspace {
    pub(crate) name: String,
    pub(super) path: PathBuf,
    pub(crate) folder: OwnedFd,
    /// The layer home of each is named for its index.
    pub(crate) sources: Vec<PathBuf>,
    /// The layers that a run is writing.
    running: Vec<Layer>,
    lock: File,
}

impl Workspace {
    pub(crate) fn open(name: &str) -> Result<Self> {
        check_name("workspace", name)?;
        Self::lock(name, false)?.loaded()
    }

    /// Opens or makes the workspace, with a layer for each of `sources`, which are real host paths.
    pub(crate) fn for_run(name: &str, sources: &[&Path]) -> Result<Self> {
        check_name("workspace", name)?;
        let mut workspace = Self::with_layers(name, sources)?;
        for source in sources {
            apply::recover(source)?;
            let layer = workspace.layer(source)?;
            twins::mend(&layer)?;
            first_changes::begin_run(&layer)?;
            workspace.running.push(layer);
        }
        Ok(workspace)
    }

    /// A workspace that is removed on drop, or by a later call if its process was killed.
    #[inline(never)]
    pub(crate) fn temporary(id: &str, sources: &[&Path]) -> Result<Self> {
        sweep();
        Self::with_layers(&format!("{TEMPORARY}{id}"), sources)
    }

    fn with_layers(name: &str, sources: &[&Path]) -> Result<Self> {
        check_apart(sources)?;
        let mut workspace = Self::lock(name, true)?.loaded()?;
        for source in sources {
            workspace.add(source)?;
        }
        Ok(workspace)
    }

    /// Even if this process is killed or leaves first, the workspace stays in use until `init` has
    /// gone too.
    pub(crate) fn note_sandbox(&self, init: impl Display) -> Result<()> {
        lock::note_sandbox(&self.lock, init).cannot(format_args!("lock workspace {}", self.name))
    }

    /// The layer home of `source`, which is one of those that the workspace was opened for.
    pub(crate) fn home_of(&self, source: &Path) -> PathBuf {
        let index = self.sources.iter().take_while(|it| *it != source).count();
        self.path.join(LAYERS).join(index.to_string())
    }

    pub(crate) fn layer(&self, source: &Path) -> Result<Layer> {
        let path = self.home_of(source);
        let home = tree::open_folder(CWD, &path).cannot(format_args!("open {}", path.display()))?;
        Layer::open(source, home)
    }

    pub(crate) fn layers(&self) -> Result<Vec<Layer>> {
        let mended = |layer| twins::mend(&layer).map(|()| layer);
        let layers = self.sources.iter().map(|it| self.layer(it));
        layers.map(|layer| layer.and_then(mended)).collect()
    }

    /// The layers of a workspace that another process holds, for reading only.
    pub(crate) fn layers_if_in_use(name: &str) -> Result<Option<Vec<Layer>>> {
        check_name("workspace", name)?;
        let path = store()?.join(name);
        if !lock::is_locked(&path) {
            return Ok(None);
        }
        let action = format!("open the workspace {}", path.display());
        let folder = lock::open_own(&path).cannot(&action)?;
        let open = |(index, source): (usize, &PathBuf)| {
            let home = tree::open_below(folder.as_fd(), &Path::new(LAYERS).join(index.to_string()));
            Layer::open(source, home.cannot(&action)?)
        };
        let layers: Result<_> = read_sources(&path)?.iter().enumerate().map(open).collect();
        layers.map(Some)
    }

    /// From now on, its changes are only applied under a policy.
    pub(crate) fn note_policy(&self, policy: &str) -> Result<()> {
        let path = self.path.join(POLICY);
        fs::write(&path, policy).cannot(format_args!("write {}", path.display()))
    }

    /// Fails if the changes may not be applied without a policy.
    pub(crate) fn refuse_unjudged(&self) -> Result<()> {
        let path = self.path.join(POLICY);
        let policy = match fs::read_to_string(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            result => result.cannot(format_args!("read {}", path.display()))?,
        };
        Err(Error::invalid(format!(
            "nothing was applied, as workspace {} was written under the policy {policy}; name \
             that or another with --policy",
            self.name
        )))
    }

    /// Drops the changes and the snapshots. The name is free at once, even if this is killed.
    pub(crate) fn discard(mut self) -> Result<()> {
        let action = format!("discard workspace {}", self.name);
        self.sources.iter().try_for_each(|it| apply::recover(it))?;
        sweep();
        let inode = fstat(&self.folder).cannot(&action)?.st_ino;
        let doomed = self.path.with_file_name(format!("{TEMPORARY}{inode}"));
        fs::rename(&self.path, &doomed).cannot(&action)?;
        self.path = doomed;
        self.remove().cannot(action)
    }

    fn remove(&self) -> io::Result<()> {
        // The lock goes last, so that no sweep joins in.
        for name in tree::names(&self.folder)? {
            if name != LOCK {
                tree::remove_tree(&self.folder, name)?;
            }
        }
        match tree::remove_tree(CWD, &self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            result => result,
        }
    }

    fn lock(name: &str, create: bool) -> Result<Self> {
        let path = store()?.join(name);
        // A newer format is refused before its lock is written. Other faults show under the lock.
        if let Err(error) = read_sources(&path)
            && error.kind() == ErrorKind::Unsupported
        {
            return Err(error);
        }
        let (folder, lock) = lock::take(name, &path, create)?;
        Ok(Self {
            name: name.into(),
            path,
            folder,
            sources: Vec::new(),
            running: Vec::new(),
            lock,
        })
    }

    fn loaded(mut self) -> Result<Self> {
        self.sources = read_sources(&self.path)?;
        Ok(self)
    }

    fn add(&mut self, source: &Path) -> Result<()> {
        if self.sources.iter().any(|known| known == source) {
            return Ok(());
        }
        let overlaps = |known: &&PathBuf| known.starts_with(source) || source.starts_with(known);
        if let Some(known) = self.sources.iter().find(overlaps) {
            return Err(Error::invalid(format!(
                "cannot keep changes to both {} and {} in one workspace, as one holds the other; \
                 use another workspace",
                known.display(),
                source.display()
            )));
        }
        let action = format!("add {} to {}", source.display(), self.path.display());
        let mode = rustix::fs::stat(source).cannot(&action)?.st_mode;
        self.make_home(Mode::from_raw_mode(mode)).cannot(&action)?;
        self.sources.push(source.into());
        let is_kept = !self.name.starts_with(TEMPORARY);
        manifest::write(self, is_kept).cannot(action)
    }

    fn make_home(&self, mode: Mode) -> io::Result<()> {
        if tree::look(&self.folder, LAYERS)?.is_none() {
            mkdirat(&self.folder, LAYERS, Mode::RWXU)?;
        }
        let layers = tree::open_folder(&self.folder, LAYERS)?;
        let name = self.sources.len().to_string();
        // One that the manifest does not list is left from a run that was killed just here.
        if tree::look(&layers, &name)?.is_some() {
            let upper = Path::new(&name).join(layer::UPPER);
            let held = tree::open_folder(&layers, upper).and_then(tree::names);
            if held.is_ok_and(|names| !names.is_empty()) {
                let message = format!("{MANIFEST} does not list the changes in {LAYERS}/{name}");
                return Err(io::Error::other(message));
            }
            tree::remove_tree(&layers, &name)?;
        }
        layer::make_home(layers.as_fd(), &name, mode)
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        for layer in &self.running {
            // Whoever comes next does this if it fails, as after a kill.
            let _ = first_changes::end_run(layer);
        }
        if self.name.starts_with(TEMPORARY) {
            // What stays is swept later.
            let _ = self.remove();
        }
    }
}

/// The folder that holds this user's workspaces.
pub(crate) fn store() -> Result<PathBuf> {
    store_of("workspaces")
}

pub(crate) fn store_of(what: &str) -> Result<PathBuf> {
    let absolute = |name| Some(PathBuf::from(env::var_os(name)?)).filter(|it| it.is_absolute());
    let state = absolute("XDG_STATE_HOME").or_else(|| Some(absolute("HOME")?.join(".local/state")));
    let missing = || {
        Error::invalid(format!(
            "cannot tell where to keep {what}; set XDG_STATE_HOME"
        ))
    };
    Ok(state.ok_or_else(missing)?.join("hutch").join(what))
}

/// Makes a folder that only its owner can enter, with those above it, and opens it.
pub(super) fn make_private(path: &Path) -> io::Result<OwnedFd> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    tree::open_folder(CWD, path)
}

/// Checks the name of a workspace, a snapshot or a home, which becomes that of a folder.
pub(crate) fn check_name(what: &str, name: &str) -> Result<()> {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    let starts_well = name.starts_with(|first: char| first.is_ascii_alphanumeric());
    match starts_well && name.len() <= 64 && name.bytes().all(allowed) {
        true => Ok(()),
        false => Err(Error::invalid(format!(
            "{name:?} cannot name a {what}; use up to 64 letters, digits, \".\", \"_\" and \"-\", \
             and start with a letter or a digit"
        ))),
    }
}

/// The kernel refuses an overlay whose upper layer lies in its lower one.
fn check_apart(sources: &[&Path]) -> Result<()> {
    let store = store()?;
    let real = store.ancestors().find_map(|it| it.canonicalize().ok());
    let real = real.unwrap_or_default();
    match sources.iter().find(|source| real.starts_with(source)) {
        None => Ok(()),
        Some(source) => Err(Error::invalid(format!(
            "cannot keep the changes to {} in {}, which lies inside it; \
             set XDG_STATE_HOME to a folder elsewhere",
            source.display(),
            store.display()
        ))),
    }
}

pub(super) fn age(entry: &fs::DirEntry) -> Option<Duration> {
    entry.metadata().ok()?.modified().ok()?.elapsed().ok()
}

/// Removes the temporary and the half discarded workspaces of processes that were killed.
fn sweep() {
    let entries = store().ok().and_then(|store| fs::read_dir(store).ok());
    for entry in entries.into_iter().flatten().flatten() {
        let name = entry.file_name();
        let name = name.to_string_lossy();
        // One without a manifest may be about to be locked by its maker.
        let settled =
            || entry.path().join(MANIFEST).exists() || age(&entry) > Some(Duration::from_secs(60));
        if name.starts_with(TEMPORARY) && settled() {
            drop(Workspace::lock(&name, false));
        }
    }
}
