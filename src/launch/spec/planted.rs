//! Refuses a path in an option that leads through a link which a sandbox may have made.

use std::{
    fs,
    path::{self, Path},
};

use super::Spec;
use crate::{
    error::{Error, Result},
    resolver::{Link, PathResolver},
};

/// An earlier run may have replaced a path in a writable folder with a link to a private one.
pub fn refuse_planted_link(flag: &str, path: &Path, spec: &Spec) -> Result<()> {
    if spec.rw.is_empty() && spec.cow.is_empty() {
        return Ok(());
    }
    let mut resolver = PathResolver::new(Path::new("/"));
    // A path that leads nowhere has still crossed the links so far.
    let _ = path::absolute(path).and_then(|path| resolver.follow(&path));
    for Link { place: link, .. } in &resolver.links {
        let Ok(target) = fs::canonicalize(link) else {
            continue;
        };
        let grants = spec.rw.iter().chain(&spec.cow);
        let mut writable = grants.flat_map(|grant| fs::canonicalize(&grant.path));
        if writable.any(|folder| link.starts_with(&folder) && !target.starts_with(&folder)) {
            return Err(Error::invalid(format!(
                "{flag} {}: {} is a link out of a writable grant, so a sandbox may have planted \
                 it; name {target:?} itself if you mean it",
                path.display(),
                link.display(),
            )));
        }
    }
    Ok(())
}
