//! A folder for trees that are being made, which goes with all in it when it is dropped.

use std::{
    fs::File,
    os::fd::BorrowedFd,
    path::{Path, PathBuf},
};

use launch::{Cannot, Result, plan::new_id};
use rustix::fs::CWD;

use super::{DRAFTS, Store, make_folder};
use crate::{
    image::{
        ids::IdMap,
        store::{LAYERS, ROOTS, SEALS, Stored, TREES},
    },
    services::image::worker::{Root, Task, Worker},
    tree,
};

pub(crate) struct Draft<'a> {
    ids: &'a IdMap,
    /// The map's.
    pub(super) folder: PathBuf,
    /// From there.
    path: PathBuf,
}

impl Store {
    pub(crate) fn draft<'a>(&'a self, ids: &'a IdMap) -> Result<Draft<'a>> {
        let folder = self.top.join(TREES).join(ids.key());
        let path = Path::new(DRAFTS).join(new_id()?);
        let action = format!("write to {}", folder.display());
        make_folder(&folder, None).cannot(&action)?;
        // A launch takes the last for a sign of the others.
        for part in [
            DRAFTS.as_ref(),
            path.as_path(),
            ROOTS.as_ref(),
            SEALS.as_ref(),
            LAYERS.as_ref(),
        ] {
            make_folder(&folder.join(part), Some(ids)).cannot(&action)?;
        }
        Ok(Draft { ids, folder, path })
    }
}

impl Draft<'_> {
    /// The files of `image`, or none, under a new upper folder.
    pub(crate) fn root_over(&self, image: Option<&Stored>) -> Result<Root> {
        let layers = image.iter().flat_map(|it| &it.layers);
        self.root(layers.map(|id| Path::new(LAYERS).join(id)).collect())
    }

    pub(super) fn root(&self, lowers: Vec<PathBuf>) -> Result<Root> {
        let upper = self.path.join(new_id()?);
        make_folder(&self.folder.join(&upper), Some(self.ids)).cannot("make a layer's folder")?;
        Ok(Root { lowers, upper })
    }

    /// What tasks have changed in `root`.
    pub(crate) fn upper(&self, root: &Root) -> Result<File> {
        File::open(self.folder.join(&root.upper)).cannot("open a layer's folder")
    }

    /// Starts `task` as root of the map, with `root` as its `/`.
    pub(crate) fn start(
        &self,
        root: Option<&Root>,
        task: Task,
        fds: &[BorrowedFd],
    ) -> Result<Worker> {
        Worker::start(&self.folder, self.ids, root, task, fds)
    }
}

impl Drop for Draft<'_> {
    fn drop(&mut self) {
        // What stays is swept later.
        let _ = remove_trees(&self.folder, self.ids, vec![self.path.clone()]);
    }
}

/// `paths` start at `folder`, which is that of `ids`. Only other users' folders take a worker.
pub(super) fn remove_trees(folder: &Path, ids: &IdMap, mut paths: Vec<PathBuf>) -> Result<()> {
    paths.retain(|path| tree::remove_tree(CWD, folder.join(path)).is_err());
    match paths.is_empty() {
        true => Ok(()),
        false => Worker::start(folder, ids, None, Task::Remove(paths), &[])?.finish(),
    }
}
