//! Masks hutch's own files: its state folder, the audit log and the files of secrets. No grant by
//! name shows those.

use std::{
    env,
    fs::{self, DirBuilder},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
};

use isolate::Cover;
use launch::{Error, Result, cause, plan::Granted, quoted, resolver::real_path};
use nix::unistd::geteuid;

use super::{Guard, Role, Scan, is_granted};
use crate::{etc, view::overlap};

pub(super) const STATE: &str = "hutch's own state";
pub(super) const LOG: &str = "the audit log";
pub(super) const SECRET_FILE: &str = "the file of a --secret";

pub(super) fn from_variable(name: &str) -> Option<PathBuf> {
    (env::var_os(name).map(PathBuf::from)).filter(|path| path.is_absolute())
}

pub(crate) fn state_folder() -> Option<PathBuf> {
    let in_home = || Some(launch::host::callers_home()?.join(".local/state"));
    let states = from_variable("XDG_STATE_HOME").or_else(in_home)?;
    Some(states.join("hutch"))
}

/// The real path of a state folder that is yet to be made, if a grant would then show it. A mask
/// needs something to lie on.
pub(super) fn missing_state(grants: &[Granted]) -> Option<PathBuf> {
    let state = state_folder().filter(|_| grants.iter().any(|grant| grant.is_named))?;
    let nearest = state.ancestors().find(|it| it.exists());
    let nearest = nearest.filter(|it| *it != state)?;
    let real = real_path(nearest).ok()?;
    // Root must not leave a folder of its own in another user's home.
    let is_own = fs::metadata(&real).is_ok_and(|it| it.is_dir() && it.uid() == geteuid().as_raw());
    (is_own && is_granted(&real, grants)).then_some(real.join(state.strip_prefix(nearest).ok()?))
}

pub(super) fn make_state(state: &Path) -> Result<()> {
    match DirBuilder::new().recursive(true).mode(0o700).create(state) {
        Err(error) if error.kind() == io::ErrorKind::ReadOnlyFilesystem => Ok(()),
        made => made.map_err(|error| {
            Error::invalid(format!(
                "cannot make {} to mask it ({STATE}): {}; set XDG_STATE_HOME to a folder outside \
                 the grants",
                quoted(state),
                cause(error)
            ))
        }),
    }
}

impl Scan<'_> {
    pub(super) fn hide_own_files(&mut self) -> Result<()> {
        let log = self.finder.log.iter().map(|it| (it.clone(), LOG));
        let secrets = self
            .finder
            .secret_files
            .iter()
            .map(|it| (it.clone(), SECRET_FILE));
        for (file, why) in Vec::from_iter(log.chain(secrets)) {
            let real = real_path(&file).ok();
            if self.new.iter().any(|it| Some(&it.source) == real.as_ref()) {
                let advice = if why == LOG {
                    "grant a copy"
                } else {
                    "drop that grant"
                };
                return Err(Error::invalid(format!(
                    "cannot grant {}: it is {why}, which the sandbox must not reach; {advice}",
                    quoted(&file)
                )));
            }
            self.close(Guard::new(&file, Cover::Mask, Role::Fixed, why))?;
        }
        Ok(())
    }

    pub(super) fn hide_state(&mut self) -> Result<()> {
        // Later sandboxes get their `/etc` from these, so one is made before a sandbox can make it.
        for cache in etc::cache_folders() {
            if self.grants.iter().any(|it| overlap(&cache, &it.source)) {
                let _ = etc::claim_cache(&cache);
                self.hide_store(&cache)?;
            }
        }
        state_folder().map_or(Ok(()), |state| self.hide_store(&state))
    }

    /// A sandbox that could write there would choose what `apply` does, and where.
    fn hide_store(&mut self, state: &Path) -> Result<()> {
        let Ok(real) = real_path(state) else {
            return Ok(());
        };
        self.close(Guard::new(state, Cover::Mask, Role::Fixed, STATE))?;
        // These are large, so their owner may have moved them to another disk.
        for store in ["workspaces", "homes", "images"].map(|name| real.join(name)) {
            if state.ends_with("hutch") && store.is_symlink() {
                self.hide_store(&store)?;
            }
        }
        match self.new.iter().find(|it| it.source.starts_with(&real)) {
            None => Ok(()),
            Some(grant) => Err(Error::invalid(format!(
                "{} is part of {STATE}, which no sandbox may see; use \"hutch workspace diff\" or --home",
                quoted(&grant.source)
            ))),
        }
    }
}
