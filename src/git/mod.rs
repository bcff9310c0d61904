//! Reads a git repository that a sandbox may have written. git itself would run what the repository
//! names, and its libraries map files and follow links, so this reads the little that hutch needs
//! through `plain_file`.

pub(crate) mod config;
mod index;
pub(crate) mod objects;
pub(crate) mod portable;
pub(crate) mod settings;
#[cfg(test)]
mod tests;

use std::{
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use launch::resolver::real_path;
use sha2::Digest;

pub(crate) use self::index::{Index, Tracked};
use crate::plain_file;

/// Each path is free of links.
pub(crate) struct Repository {
    /// The top of the checkout.
    pub(crate) top: PathBuf,
    /// Where the checkout's index is.
    pub(crate) folder: PathBuf,
    /// Where the objects and the config are. Several checkouts can share it.
    pub(crate) common: PathBuf,
    pub(crate) settings: Vec<config::Setting>,
}

/// The folder that a `.git` entry is, or names.
pub(crate) fn folder_of(dot_git: &Path) -> Option<PathBuf> {
    let real = real_path(dot_git).ok()?;
    match real.is_dir() {
        true => Some(real),
        false => named_in(&real, b"gitdir:", dot_git.parent()?),
    }
}

/// Where the repository at `folder` keeps its objects, config and hooks.
pub(crate) fn common_of(folder: &Path) -> PathBuf {
    named_in(&folder.join("commondir"), b"", folder).unwrap_or_else(|| folder.into())
}

fn named_in(file: &Path, prefix: &[u8], base: &Path) -> Option<PathBuf> {
    let text = plain_file::read(file, 8 << 10).ok()?;
    let path = OsStr::from_bytes(text.strip_prefix(prefix)?.trim_ascii());
    real_path(&base.join(path)).ok()
}

/// That of SHA-256 or of SHA-1.
fn id_length(settings: &[config::Setting]) -> usize {
    match config::last(settings, "extensions", "objectformat") {
        Some(b"sha256") => 32,
        _ => 20,
    }
}

impl Repository {
    pub(crate) fn at(top: &Path) -> Option<Self> {
        let folder = folder_of(&top.join(".git"))?;
        let common = common_of(&folder);
        Some(Self {
            settings: config::read(&common.join("config")).unwrap_or_default(),
            top: top.into(),
            folder,
            common,
        })
    }

    /// `None` if it can't be read. A repository without one tracks nothing.
    pub(crate) fn index(&self) -> Option<Index> {
        Index::read(&self.folder, id_length(&self.settings))
    }

    /// The entries of the index that are wanted, by their paths in the checkout.
    pub(crate) fn tracked(
        &self,
        is_wanted: impl Fn(&[u8], u32) -> bool,
    ) -> Option<Vec<(PathBuf, Tracked)>> {
        let mut found = Vec::new();
        self.index()?.each(is_wanted, |path, tracked| {
            found.push((self.top.join(OsStr::from_bytes(path)), tracked));
        });
        Some(found)
    }

    /// The name that a file with these contents has as an object.
    pub(crate) fn id_of(&self, contents: &[u8]) -> Vec<u8> {
        let object = [format!("blob {}\0", contents.len()).as_bytes(), contents].concat();
        match id_length(&self.settings) {
            32 => sha2::Sha256::digest(object).to_vec(),
            _ => sha1_smol::Sha1::from(object).digest().bytes().into(),
        }
    }

    /// The contents of a file of at most `limit` bytes, if this repository itself holds them.
    pub(crate) fn blob(&self, id: &[u8], limit: usize) -> Option<Vec<u8>> {
        let contents = objects::read(&self.common.join("objects"), id, limit)?;
        (self.id_of(&contents) == id).then_some(contents)
    }
}
