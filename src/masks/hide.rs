//! `--hide`: the paths and globs that the caller wants closed, as the host spells them.

use std::{
    ffi::OsStr,
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use glob::{MatchOptions, Pattern};
use launch::{
    Error, Result, cause,
    plan::Granted,
    quoted,
    resolver::PathResolver,
    spec::{is_glob, is_name_glob},
};

use super::{is_transient, places::places};
use crate::view::{View, overlap, rebase};

pub(crate) const MAX_HIDDEN: usize = 256;

#[derive(Clone, Default)]
pub(super) struct Hidden {
    pub(super) paths: Vec<PathBuf>,
    pub(super) globs: Globs,
}

#[derive(Clone, Default)]
pub(super) struct Globs {
    /// These match a name at any depth.
    names: Vec<Pattern>,
    paths: Vec<Pattern>,
}

impl Globs {
    pub(super) fn is_empty(&self) -> bool {
        self.names.is_empty() && self.paths.is_empty()
    }

    pub(super) fn hide(&self, folder: &Path, name: &OsStr) -> bool {
        let options = MatchOptions {
            require_literal_separator: true,
            ..MatchOptions::new()
        };
        let any = |patterns: &[Pattern], text: &OsStr| {
            (patterns.iter()).any(|it| it.matches_with(&text.to_string_lossy(), options))
        };
        any(&self.names, name)
            || (!self.paths.is_empty() && any(&self.paths, folder.join(name).as_ref()))
    }
}

impl Hidden {
    /// What a policy has `denied` is never a glob. `views` are the system's folders, and then the
    /// grants.
    pub(super) fn new(
        [asked, denied]: [&[PathBuf]; 2],
        views: &[Granted],
        grants: &[Granted],
        warnings: &mut Vec<String>,
    ) -> Result<Self> {
        if asked.len() > MAX_HIDDEN {
            return Err(Error::invalid(format!(
                "--hide takes at most {MAX_HIDDEN} paths; hide a common parent folder, or use a glob"
            )));
        }
        let (mut hidden, view) = (Self::default(), View::of(views));
        for (index, spelled) in asked.iter().chain(denied).enumerate() {
            // A path below a DEST means what the sandbox sees there. Any other is the host's.
            let path = view.on_host(spelled).unwrap_or_else(|| spelled.clone());
            let added = match index < asked.len() && is_glob(spelled) {
                true => hidden.add_glob(&path, grants),
                false => hidden.add_path(&path, views, grants, warnings),
            };
            added.map_err(|why| Error::invalid(format!("--hide {}: {why}", quoted(spelled))))?;
        }
        Ok(hidden)
    }

    fn add_glob(&mut self, glob: &Path, grants: &[Granted]) -> Result<(), String> {
        // Brackets are common in the names of web projects, so they stand for themselves.
        let pattern = |glob: &Path| {
            Pattern::new(&glob.to_string_lossy().replace('[', "[[]"))
                .map_err(|it| it.msg.to_owned())
        };
        if is_name_glob(glob) {
            self.globs.names.push(pattern(glob)?);
            return Ok(());
        }
        let glob = std::path::absolute(glob).map_err(cause)?;
        let base = glob.ancestors().find(|it| !is_glob(it)).unwrap_or(&glob);
        let real = fs::canonicalize(base).map_err(missing)?;
        if !(grants.iter()).any(|it| it.is_named && overlap(&it.source, &real)) {
            return Err(UNSHOWN.into());
        }
        let whole = rebase(&glob, base, &real).unwrap_or_default();
        self.globs.paths.push(pattern(&whole)?);
        Ok(())
    }

    #[inline(never)]
    fn add_path(
        &mut self,
        path: &Path,
        views: &[Granted],
        grants: &[Granted],
        warnings: &mut Vec<String>,
    ) -> Result<(), String> {
        let mut is_shown = false;
        for entry in &resolve(path).map_err(missing)?.0 {
            let metadata = fs::symlink_metadata(entry).map_err(missing)?;
            let covered: Vec<_> = places(entry, views).map(|(place, _)| place).collect();
            if let Some(grant) = grants.iter().find(|grant| {
                grant.source.starts_with(entry)
                    || covered.iter().any(|place| grant.dest.starts_with(place))
            }) {
                let source = quoted(&grant.source);
                return Err(format!(
                    "it would cover the grant of {source}; drop one of them"
                ));
            }
            if metadata.is_file() && metadata.nlink() > 1 {
                warnings.push(format!(
                    "--hide {}: the file has other hard links, and those are not hidden",
                    quoted(path)
                ));
            }
            is_shown |= !covered.is_empty();
        }
        self.paths.push(std::path::absolute(path).map_err(cause)?);
        is_shown.then_some(()).ok_or(UNSHOWN.into())
    }
}

const UNSHOWN: &str = "it is in no granted folder; grant one, or drop it";

fn missing(error: io::Error) -> String {
    format!("{}; check the path, or drop it", cause(error))
}

/// What to hide, which for a link is the link and its target, and all that lies on the way.
pub(super) fn resolve(path: &Path) -> io::Result<(Vec<PathBuf>, Vec<PathBuf>)> {
    let path = std::path::absolute(path)?;
    if let Some(resolver) = PathResolver::of(&path).filter(|it| it.links.is_empty()) {
        return Ok((vec![resolver.end], resolver.passed));
    }
    let mut resolver = PathResolver::new(Path::new("/"));
    let Some((parent, name)) = path.parent().zip(path.file_name()) else {
        resolver.follow(&path)?;
        return Ok((vec![resolver.end], resolver.passed));
    };
    resolver.follow(parent)?;
    let mut entries = vec![resolver.end.join(name)];
    match resolver.follow(name.as_ref()) {
        Ok(()) if resolver.end != entries[0] => entries.push(resolver.end),
        Err(error) if is_transient(&error) => return Err(error),
        // A link that leads nowhere has no target to hide.
        _ => {}
    }
    Ok((entries, resolver.passed))
}
