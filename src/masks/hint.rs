//! Guesses, after a command has failed, which cover was in its way.

use std::{
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use isolate::Cover;
use launch::{is_among, quoted};

use super::{Guarded, HIDDEN, git::HOOKS, places};

/// Enough for any command that a person wrote, and a bound for one that a glob wrote.
const MAX_WORDS: usize = 1024;

/// The covers that no line at the launch has named: each place inside, with its host path and
/// reason.
pub(crate) struct Obstacles(Vec<(PathBuf, PathBuf, &'static str)>);

impl Guarded {
    pub(crate) fn obstacles(&self) -> Obstacles {
        let guards = self.guards.in_force(&self.grants).filter(|it| {
            let is_read_only = it.cover == Cover::ReadOnly && !it.role.is_own_config();
            // A sandbox may have planted a link, and a grant would follow it.
            it.why == HIDDEN || is_read_only && it.origin == it.entry
        });
        let shown = guards.flat_map(|it| {
            places(&it.entry, &self.grants).map(|(place, _)| (place, it.entry.clone(), it.why))
        });
        Obstacles(shown.collect())
    }
}

impl Obstacles {
    /// `cwd` is the working folder inside. An argument may be a script, so each of its words
    /// counts.
    pub(crate) fn hint(&self, argv: &[OsString], cwd: &Path) -> Option<String> {
        self.0.first()?;
        let is_separator = |byte: &u8| b" \t\n'\"=<>;&|(),".contains(byte);
        let words = argv.iter().flat_map(|it| it.as_bytes().split(is_separator));
        let words: Vec<_> = words.filter(|it| !it.is_empty()).take(MAX_WORDS).collect();
        let has = |list| words.iter().any(|it| is_among(list, it));
        let removes = has("remove rm rmdir rmtree");
        let installs_hooks = has("pre-commit lefthook husky prek lfs") && has("install init");
        let paths = Vec::from_iter(words.iter().map(|it| cwd.join(OsStr::from_bytes(it))));
        let (_, entry, why) = self.0.iter().find(|(place, _, why)| {
            (installs_hooks && *why == HOOKS)
                || (paths.iter())
                    .any(|it| it.starts_with(place) || removes && place.starts_with(it))
        })?;
        Some(match *why {
            HIDDEN => format!("{} is hidden, by --hide or by the policy", quoted(entry)),
            _ => format!(
                "{0} is read-only ({why}); to let the command change it, add --rw {0}",
                quoted(entry)
            ),
        })
    }
}
