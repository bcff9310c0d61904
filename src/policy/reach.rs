//! Keeps a policy file out of the workload's reach. A read-only mount on it would not do: that goes
//! when an editor on the host replaces the file, which is then reloaded.

use std::path::{self, Path, PathBuf};

use super::engine::is_url;
use crate::{
    error::{Cannot, Error, Result, quoted},
    trail::Trail,
};

pub(crate) struct PolicyFile {
    given: PathBuf,
}

impl PolicyFile {
    /// `None` for the URL of a server.
    pub(crate) fn at(source: &Path) -> Result<Option<Self>> {
        if is_url(source) {
            return Ok(None);
        }
        let given = path::absolute(source).cannot("find the policy")?;
        Ok(Some(Self { given }))
    }

    /// The file, and every folder and link on the way to it, as far as that leads now.
    pub(crate) fn way(&self) -> Vec<PathBuf> {
        let mut trail = Trail::new(Path::new("/"));
        if trail.follow(&self.given).is_err() {
            // Whoever can write where the way breaks off can continue it.
            trail.passed.push(trail.end.join("_"));
        }
        trail.passed
    }

    /// Refuses a `--rw` grant of `source` through which the policy could be changed.
    pub(crate) fn keep_from(&self, source: &Path) -> Result<()> {
        let way = self.way();
        let is_inside = |entry: &PathBuf| entry.parent().is_some_and(|it| it.starts_with(source));
        match way.iter().any(is_inside) || way.last().is_some_and(|file| file == source) {
            false => Ok(()),
            true => Err(Error::invalid(format!(
                "--rw {} would let the sandbox change its own policy, {}; move the policy \
                 out of it and name it by its real path, or use --cow in place of --rw",
                quoted(source),
                quoted(&self.given)
            ))),
        }
    }
}
