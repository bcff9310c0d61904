//! The file that lists a workspace's folders, and says which format the workspace has.

use std::{
    fmt::Display,
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use launch::{Cannot, Error, Result};
use rustix::fs::renameat;
use serde::{Deserialize, Serialize};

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
    let (folder, sources) = (&workspace.folder, &workspace.sources);
    let manifest = Manifest {
        version: VERSION,
        folders: sources.iter().cloned().map(StoredPath).collect(),
    };
    let draft = format!("{MANIFEST}.new");
    let mut file = File::create(workspace.path.join(&draft))?;
    file.write_all(&serde_json::to_vec(&manifest)?)?;
    if is_kept {
        file.sync_data()?;
    }
    Ok(renameat(folder, draft, folder, MANIFEST)?)
}

/// The folders whose changes `workspace` holds. It has none until its first run has set it up.
pub(super) fn read_sources(workspace: &Path) -> Result<Vec<PathBuf>> {
    let path = workspace.join(MANIFEST);
    let text = match fs::read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        result => result.cannot(format_args!("read {}", path.display()))?,
    };
    let damaged = |why: &dyn Display| {
        let (path, workspace) = (path.display(), workspace.display());
        Error::invalid(format!(
            "{path} is damaged: {why}; repair it, or remove {workspace}"
        ))
    };
    let value: serde_json::Value = serde_json::from_slice(&text).map_err(|it| damaged(&it))?;
    if let Some(version) = value["version"].as_u64().filter(|&it| it > VERSION) {
        return Err(Error::unsupported(format!(
            "{} has format version {version}, and this hutch reads version {VERSION}; \
             use a newer hutch",
            workspace.display()
        )));
    }
    let manifest = Manifest::deserialize(value).map_err(|it| damaged(&it))?;
    let sources: Vec<_> = manifest.folders.into_iter().map(|it| it.0).collect();
    match sources.iter().all(|source| source.is_absolute()) {
        true => Ok(sources),
        false => Err(damaged(&"a folder's path is not absolute")),
    }
}
