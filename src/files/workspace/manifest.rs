//! The file that lists a workspace's folders, and says which format the workspace has. A kept home
//! has such a file too.

use std::{
    fmt::Display,
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use launch::{Cannot, Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Workspace, stored::StoredPath};

pub(super) const MANIFEST: &str = "workspace.json";
const VERSION: u64 = 1;

#[derive(Serialize, Deserialize)]
struct Manifest {
    version: u64,
    folders: Vec<StoredPath>,
}

/// One that `is_kept` must outlast a crash.
pub(super) fn write(workspace: &Workspace, is_kept: bool) -> io::Result<()> {
    let manifest = Manifest {
        version: VERSION,
        folders: workspace.sources.iter().cloned().map(StoredPath).collect(),
    };
    let text = serde_json::to_vec(&manifest)?;
    replace(&workspace.path, MANIFEST, &text, is_kept)
}

pub(crate) fn replace(folder: &Path, name: &str, text: &[u8], is_kept: bool) -> io::Result<()> {
    let draft = folder.join(format!("{name}.new"));
    let mut file = File::create(&draft)?;
    file.write_all(text)?;
    if is_kept {
        file.sync_data()?;
    }
    fs::rename(draft, folder.join(name))
}

fn damaged(folder: &Path, name: &str, why: &dyn Display) -> Error {
    let folder = folder.display();
    Error::invalid(format!(
        "{folder}/{name} is damaged: {why}; repair it, or remove {folder}"
    ))
}

/// `None` if it has not been written yet. A format after `known` is `Unsupported`.
pub(crate) fn read(folder: &Path, name: &str, known: u64) -> Result<Option<Value>> {
    let path = folder.join(name);
    let text = match fs::read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        result => result.cannot(format_args!("read {}", path.display()))?,
    };
    let value: Value = serde_json::from_slice(&text).map_err(|it| damaged(folder, name, &it))?;
    match value["version"].as_u64() {
        None => Err(damaged(folder, name, &"it has no version")),
        Some(version) if version > known => Err(Error::unsupported(format!(
            "{} has format version {version}, and this hutch reads version {known}; \
             use a newer hutch",
            folder.display()
        ))),
        Some(_) => Ok(Some(value)),
    }
}

/// The folders whose changes `workspace` holds. It has none until its first run has set it up.
pub(super) fn read_sources(workspace: &Path) -> Result<Vec<PathBuf>> {
    let Some(value) = read(workspace, MANIFEST, VERSION)? else {
        return Ok(Vec::new());
    };
    let damaged = |why: &dyn Display| damaged(workspace, MANIFEST, why);
    let manifest = Manifest::deserialize(value).map_err(|it| damaged(&it))?;
    let sources: Vec<_> = manifest.folders.into_iter().map(|it| it.0).collect();
    match sources.iter().all(|source| source.is_absolute()) {
        true => Ok(sources),
        false => Err(damaged(&"a folder's path is not absolute")),
    }
}
