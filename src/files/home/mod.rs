//! A home folder that `--home` keeps on disk. Several sandboxes may use one at once, and all that
//! it holds is theirs: it is worked on by descriptor, and no link in it is followed.

mod furnish;
mod store;

use std::{
    fs::{self, File},
    io,
    os::{fd::OwnedFd, unix::fs::FileExt},
    path::{Path, PathBuf},
    time::SystemTime,
};

use isolate::{Action, Tree};
use launch::{
    Cannot, Error, Result,
    plan::{Granted, Layout, Plan, Root, c_path},
    spec::Spec,
};

use self::store::{FILES, place_of};
pub(crate) use self::store::{Listed, Turn, discard, list, prune};
use super::workspace::lock;
use crate::git::portable;

/// This file is not empty while a rollback has changed a part of the home.
const ROLLING_BACK: &str = "rolling-back";

/// One sandbox's use of a kept home, which can't be discarded while this lives.
pub(crate) struct KeptHome {
    pub(crate) name: String,
    /// Its real path in the store.
    pub(crate) path: PathBuf,
    pub(crate) folder: OwnedFd,
    /// What the sandbox sees.
    pub(crate) files: OwnedFd,
    /// It holds a shared lock, and the id of the sandbox that came last.
    lock: File,
}

impl KeptHome {
    /// Opens or makes the home that `spec` names. A dry run only checks it.
    pub(crate) fn of(spec: &Spec, plan: &Plan) -> Result<Option<Self>> {
        let Some(name) = &spec.home else {
            return Ok(None);
        };
        let path = place_of(name)?;
        if let Some(grant) = plan
            .grants
            .iter()
            .find(|it| plan.home.starts_with(&it.dest))
        {
            return Err(Error::invalid(format!(
                "{} {} would cover the home folder of --home {name}; give it another DEST",
                grant.flag(),
                grant.source.display()
            )));
        }
        if spec.dry_run {
            return Ok(None);
        }
        let turn = Turn::take(name, &path, true)?;
        let join = || -> io::Result<Self> {
            let home = Self {
                name: name.clone(),
                path: path.canonicalize()?,
                files: turn.open_files(&path)?,
                lock: lock::open_in(&turn.folder)?,
                folder: turn.folder.try_clone()?,
            };
            if !lock::has_other_holder(&home.lock) {
                home.clear_furniture()?;
            }
            lock::share(&home.lock)?;
            home.lock.write_all_at(plan.id.as_bytes(), 0)?;
            Ok(home)
        };
        (join().map(Some)).cannot(format_args!("open the home {}", path.display()))
    }

    /// Mounts the home, if `spec` names one. It must come before the grants.
    pub(crate) fn mount(
        home: Option<&Self>,
        spec: &Spec,
        plan: &mut Plan,
        root: &mut Root,
    ) -> Result<()> {
        let as_home = |error: Error| {
            Error::new(
                error.kind(),
                error.to_string().replacen("--cow", "--home", 1),
            )
        };
        let tree = match (home, &spec.home) {
            (Some(home), _) => {
                (root.tree(plan, &Granted::layer(&home.path.join(FILES))?)).map_err(as_home)?
            }
            (None, Some(name)) => Tree::folder(c_path(place_of(name)?.join(FILES))?, None),
            (None, None) => return Ok(()),
        };
        root.layout.keep(&plan.home, tree)
    }

    /// Each sandbox has its own copy of the caller's git settings, and its own masks to ignore, so
    /// those stay in scratch space.
    #[inline(never)]
    pub(crate) fn link_git(layout: &mut Layout, plan: &Plan) -> Result<()> {
        let settings = plan.scratch_home.join(portable::FOLDER);
        layout.make(&settings, Action::Folder(0o755))?;
        layout.link(plan.home.join(portable::FOLDER), settings)?;
        layout.make(
            plan.home.join(portable::OWN_CONFIG),
            Action::File(Vec::new()),
        )
    }

    /// Keeps other sandboxes out until the result is dropped. `work` is what needs that.
    pub(crate) fn alone_for(&self, work: &str) -> Result<Turn> {
        let turn = Turn::take(&self.name, &self.path, false)?;
        match lock::has_other_holder(&self.lock) {
            false => Ok(turn),
            true => Err(Error::invalid(format!(
                "cannot {work} while another sandbox uses the home {}; end that one first",
                self.name
            ))),
        }
    }

    /// `restore` gets the file in which to leave word for the next sandbox.
    pub(crate) fn roll_back<T>(&self, restore: impl FnOnce(&File) -> Result<T>) -> Result<T> {
        let path = self.path.join(ROLLING_BACK);
        let word = File::options().append(true).create(true).open(&path);
        restore(&word.cannot(self.action("note a rollback in"))?)
            .inspect(|_| _ = fs::remove_file(path))
    }

    /// Says so once. The caller has the turn, so no rollback is under way.
    fn cut_rollback(&self) -> Option<String> {
        let path = self.path.join(ROLLING_BACK);
        let word = path.metadata().ok()?;
        fs::remove_file(path).ok().filter(|()| word.len() > 0)?;
        Some(format!(
            "a rollback of the home {} was cut short, so its files are of both times, and some \
             may be missing or incomplete; check them",
            self.name
        ))
    }

    /// It changes whenever a sandbox starts on this home.
    pub(crate) fn last_visitor(&self) -> Result<[u8; 16]> {
        let mut id = [0; 16];
        let read = self.lock.read_at(&mut id, 0);
        read.map(|_| id).cannot(self.action("read the lock of"))
    }

    fn action(&self, verb: &str) -> String {
        format!("{verb} the home {}", self.name)
    }
}

impl Drop for KeptHome {
    fn drop(&mut self) {
        // Failing that, its age counts from its last change.
        let _ = self.lock.set_modified(SystemTime::now());
    }
}

/// The part of `path` below the sandbox's `home`, if it lies there.
fn below<'a>(home: &Path, path: &'a Path) -> Option<&'a Path> {
    (path.strip_prefix(home).ok()).filter(|rest| !rest.as_os_str().is_empty())
}
