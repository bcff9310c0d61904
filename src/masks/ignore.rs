//! Has git inside pass over the masked files that it does not track. Otherwise `git add -A` would
//! commit a stand-in, and the host's next `git commit -a` the secret.

use std::{collections::BTreeSet, os::unix::ffi::OsStrExt, path::Path};

use isolate::Cover;
use launch::{plan::Granted, quoted};

use super::{
    Guard, Guards, Role, SET_ASIDE,
    names::{CREDENTIAL_FOLDERS, Suspect, suspect},
    stand_in,
};
use crate::{
    git::config::MAX_BYTES,
    plain_file::{self, Stamp},
};

/// A name that tells counts in any folder, as the sandbox may rename the secret's own. Any other
/// would make git drop innocent files.
pub(super) fn line_for(entry: &Path, top: Option<&Path>) -> Option<Vec<u8>> {
    let is_keys = |it: &&Path| CREDENTIAL_FOLDERS.split(' ').any(|name| it.ends_with(name));
    let suspect = suspect(entry.file_name()?.as_bytes());
    let tells = matches!(suspect, Some(Suspect::Secret(_) | Suspect::KeyStore));
    let (start, from) = match (entry.ancestors().find(is_keys), top) {
        (Some(folder), _) => ("**/", folder.parent()?),
        (None, Some(top)) if !tells => ("/", top),
        (None, _) => (if tells { "" } else { "/" }, entry.parent()?),
    };
    let mut line = start.as_bytes().to_vec();
    for &byte in entry.strip_prefix(from).ok()?.as_os_str().as_bytes() {
        match byte {
            b'\n' | b'\r' => line.push(b'?'),
            b'*' | b'?' | b'[' | b'\\' | b'!' | b'#' | b' ' => line.extend([b'\\', byte]),
            _ => line.push(byte),
        }
    }
    line.push(b'\n');
    Some(line)
}

impl Guards {
    pub(crate) fn ignore_lines(&self, grants: &[Granted]) -> BTreeSet<Vec<u8>> {
        let mut lines = self.lines_below(Path::new("/"), grants);
        lines.extend(self.has_set_aside.then(|| format!("*{SET_ASIDE}\n").into()));
        lines
    }

    fn lines_below(&self, top: &Path, grants: &[Granted]) -> BTreeSet<Vec<u8>> {
        let below = self.in_force(grants).filter(|it| it.entry.starts_with(top));
        let mut lines = BTreeSet::new();
        lines.extend(below.flat_map(|it| it.ignore_line.clone()));
        lines
    }

    /// Warns of a repository that has no list to add the lines to.
    pub(crate) fn unignored(&self, grants: &[Granted]) -> Option<String> {
        let (top, file) = self.exclude_files.iter().find(|(top, file)| {
            (grants.iter()).any(|it| it.writable && file.starts_with(&it.source))
                && !self.lines_below(top, grants).is_empty()
                && plain_file::read(file, MAX_BYTES).is_err()
        })?;
        Some(format!(
            "git inside can stage the stand-ins in {} that it does not ignore; to have it ignore \
             them all, make {} an empty file",
            quoted(top),
            quoted(file)
        ))
    }

    /// Covers that add the lines to the repositories' own lists.
    pub(super) fn exclusions(&self, grants: &[Granted]) -> impl Iterator<Item = Guard> {
        self.exclude_files.iter().filter_map(|(top, file)| {
            let lines = Some(self.lines_below(top, grants)).filter(|it| !it.is_empty())?;
            let mut text = plain_file::read(file, MAX_BYTES).ok()?;
            text.push(b'\n');
            text.extend(lines.into_iter().flatten());
            Some(Guard {
                stand_in: stand_in::like(&Stamp::of(file).ok()?, text),
                ..Guard::new(file, Cover::Mask, Role::Fixed, "it lists the masks for git")
            })
        })
    }
}
