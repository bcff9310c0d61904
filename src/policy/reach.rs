//! Keeps a policy file out of the workload's reach. A read-only mount on it would not do: that goes
//! when an editor on the host replaces the file, which is then reloaded.

use std::path::{self, Path, PathBuf};

use launch::{Cannot, Error, Result, plan::Granted, quoted, resolver::PathResolver, spec::Spec};

use super::{Action, Authorizer, engine::is_url};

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
        let mut resolver = PathResolver::new(Path::new("/"));
        if resolver.follow(&self.given).is_err() {
            // Whoever can write where the way breaks off can continue it.
            resolver.passed.push(resolver.end.join("_"));
        }
        resolver.passed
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

/// Puts each writable grant to the policy, if there is one, and returns the policy's file.
pub(crate) fn ask_policy(
    spec: &Spec,
    grants: &[Granted],
    authorizer: Option<&Authorizer>,
) -> Result<Option<PolicyFile>> {
    let Some((source, authorizer)) = spec.policy.as_deref().zip(authorizer) else {
        return Ok(None);
    };
    let file = PolicyFile::at(source)?;
    for grant in grants.iter().filter(|it| it.writable) {
        if let Some(file) = file.as_ref().filter(|_| !grant.is_cow) {
            file.keep_from(&grant.source)?;
        }
        authorizer.require_for_launch(&Action::Grant {
            path: grant.source.to_string_lossy().into(),
            access: grant.flag().trim_start_matches('-').into(),
        })?;
    }
    Ok(file)
}
