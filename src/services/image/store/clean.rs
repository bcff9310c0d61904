//! Lists images, and removes them with the blobs and layers that no other has.

use std::{
    collections::HashSet,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use launch::{Cannot, Error, Result};
use rustix::fs::FlockOperation;
use serde::Serialize;

use super::{
    BLOBS, DRAFTS, INCOMING, STEP, Store, draft::remove_trees, names_in, not_stored,
    seals::set_aside,
};
use crate::image::{
    ids::IdMap,
    name::is_digest,
    reference::Reference,
    store::{self, LAYERS, NAMES, ROOTS, Stored, TREES, blob_path, record_path},
};

#[derive(Serialize)]
pub(crate) struct Listed {
    pub(crate) name: String,
    pub(crate) digest: String,
    /// Of the layers as they were received. Unknown if the image is damaged.
    pub(crate) size_bytes: Option<u64>,
    pub(crate) layers: usize,
    pub(crate) in_use: bool,
}

fn is_named(record: &Stored) -> bool {
    !is_digest(&record.name) && !record.name.starts_with(STEP)
}

/// It takes no lock on the store, so that it never waits.
pub(crate) fn list() -> Result<Vec<Listed>> {
    if !store::top()?.exists() {
        return Ok(Vec::new());
    }
    let store = Store::unlocked()?;
    let describe = |record: Stored| {
        let manifest = store.manifest(&record.digest).ok();
        Listed {
            size_bytes: manifest.map(|(it, _)| it.layers.iter().map(|it| it.size).sum()),
            layers: record.layers.len(),
            in_use: is_held(&blob_path(&store.top, &record.digest)),
            name: record.name,
            digest: record.digest,
        }
    };
    let mut listed = Vec::from_iter(store.records()?.into_iter().filter(is_named).map(describe));
    listed.sort_by(|one, other| one.name.cmp(&other.name));
    Ok(listed)
}

/// Frees the name, or all names of a digest. An image goes with its last name, unless it is in use.
/// Returns whether one stays for that reason.
pub(crate) fn remove(name: &str, on_wait: impl FnOnce()) -> Result<bool> {
    let (name, store) = (Reference::parse(name)?.to_string(), Store::alone(on_wait)?);
    let records = store.records()?;
    let found = records.iter().find(|it| it.name == name);
    let digest = &found.ok_or_else(|| not_stored(&name))?.digest;
    let mut is_wanted = false;
    for record in records
        .iter()
        .filter(|it| it.digest == *digest && is_named(it))
    {
        match record.name == name || *digest == name {
            true => remove_file(&record_path(&store.top, &record.name))?,
            false => is_wanted = true,
        }
    }
    if is_wanted {
        return Ok(false);
    }
    let is_gone = store.retire(digest)?;
    store.collect().map(|()| !is_gone)
}

/// Removes all that has no name and is not in use. Returns the digests of the images.
pub(crate) fn prune(on_wait: impl FnOnce()) -> Result<Vec<String>> {
    let (store, mut removed) = (Store::alone(on_wait)?, Vec::new());
    let records = store.records()?;
    let mut seen: HashSet<_> = records
        .iter()
        .filter(|it| is_named(it))
        .map(|it| &it.digest)
        .collect();
    for record in &records {
        if record.name.starts_with(STEP) {
            remove_file(&record_path(&store.top, &record.name))?;
        }
        if seen.insert(&record.digest) && store.retire(&record.digest)? {
            removed.push(record.digest.clone());
        }
    }
    removed.sort();
    let collected = store.collect();
    store
        .each_map(remove_dead_roots)
        .and(collected)
        .map(|()| removed)
}

impl Store {
    /// Waits until no pull, build or export is at work.
    fn alone(on_wait: impl FnOnce()) -> Result<Self> {
        let store = Self::unlocked()?;
        if !store.try_alone() {
            on_wait();
            store.wait_for(FlockOperation::LockExclusive)?;
        }
        Ok(store)
    }

    /// Those that are not damaged. One that can't be read is an error, or its image would seem unused.
    fn records(&self) -> Result<Vec<Stored>> {
        let (folder, mut records) = (self.top.join(NAMES), Vec::new());
        for path in names_in(&folder)?.iter().map(|key| folder.join(key)) {
            match fs::read(&path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                read => records.extend(Stored::parse(
                    &read.cannot(format_args!("read {}", path.display()))?,
                )),
            }
        }
        Ok(records)
    }

    /// Takes an image's manifest away, unless a sandbox holds it. Says whether it did.
    fn retire(&self, digest: &str) -> Result<bool> {
        let path = blob_path(&self.top, digest);
        let manifest = File::open(&path);
        if manifest.as_ref().is_ok_and(|it| it.try_lock().is_err()) {
            return Ok(false);
        }
        remove_file(&path).map(|()| true)
    }

    /// Removes what no manifest leads to.
    fn collect(&self) -> Result<()> {
        let (mut blobs, mut layers) = (HashSet::new(), HashSet::new());
        for record in self.records()? {
            if let Ok(false) = fs::exists(blob_path(&self.top, &record.digest)) {
                remove_file(&record_path(&self.top, &record.name))?;
                continue;
            }
            if blobs.insert(record.digest.clone()) {
                let (manifest, _) = self.manifest(&record.digest).map_err(|why| {
                    let digest = &record.digest;
                    Error::setup(format!("{why}; run \"hutch image remove {digest}\""))
                })?;
                let parts = manifest.layers.iter().chain([&manifest.config]);
                blobs.extend(parts.map(|it| it.digest.to_string()));
            }
            layers.extend(record.layers);
        }
        for hex in names_in(&self.top.join(BLOBS))? {
            if !blobs.contains(&format!("sha256:{hex}")) {
                remove_file(&self.top.join(BLOBS).join(hex))?;
            }
        }
        // Half of a layer must never be found under its name.
        let moved = self.each_map(|folder, _| {
            for id in names_in(&folder.join(LAYERS))?
                .iter()
                .filter(|it| !layers.contains(*it))
            {
                let aside = folder.join(DRAFTS).join(launch::plan::new_id()?);
                set_aside(folder, id, &aside)?;
            }
            Ok(())
        });
        self.sweep().and(moved)
    }

    /// Removes what killed processes were adding. We must be alone.
    pub(super) fn sweep(&self) -> Result<()> {
        for name in names_in(&self.top.join(INCOMING))? {
            let path = self.top.join(INCOMING).join(name);
            fs::remove_dir_all(&path).cannot(format_args!("remove {}", path.display()))?;
        }
        self.each_map(|folder, ids| remove_trees(folder, ids, paths_in(folder, DRAFTS)?))
    }

    /// A map whose ids the caller has lost does not keep the others from their turn.
    fn each_map(&self, work: impl Fn(&Path, &IdMap) -> Result<()>) -> Result<()> {
        let mut result = Ok(());
        for key in names_in(&self.top.join(TREES))? {
            let folder = self.top.join(TREES).join(&key);
            let done = IdMap::from_key(&key).map_or(Ok(()), |ids| work(&folder, &ids));
            result = result.and(done.map_err(|why| {
                Error::new(
                    why.kind(),
                    format!("cannot clean {}: {why}", folder.display()),
                )
            }));
        }
        result
    }
}

fn paths_in(folder: &Path, part: &str) -> Result<Vec<PathBuf>> {
    let names = names_in(&folder.join(part))?;
    Ok(names
        .iter()
        .map(|name| Path::new(part).join(name))
        .collect())
}

fn remove_dead_roots(folder: &Path, ids: &IdMap) -> Result<()> {
    let mut result = Ok(());
    for path in paths_in(folder, ROOTS)? {
        if let Ok(root) = File::open(folder.join(&path))
            && root.try_lock().is_ok()
        {
            result = result.and(remove_trees(folder, ids, vec![path]));
        }
    }
    result
}

fn is_held(path: &Path) -> bool {
    File::open(path).is_ok_and(|it| it.try_lock().is_err())
}

fn remove_file(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed.cannot(format_args!("remove {}", path.display())),
    }
}
