//! Keeps a loss of power from leaving a layer in use whose files never reached the disk.
//!
//! Syncing each file would take longer than the rest of a pull, and syncing the file system would
//! also write out every sandbox's disposable root. So a new layer is only trusted until the host
//! restarts. If it then still has its fingerprint, it is on the disk, and trusted for good.

use std::{
    fs, io,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::{ffi::OsStrExt, fs::symlink},
    },
    path::Path,
};

use launch::{Cannot, Result, plan::new_id};
use ring::digest::{Context, SHA256};

use super::{Store, draft::Draft};
use crate::{
    image::store::{LAYERS, PROVEN, SEALS, boot_id, is_trusted},
    services::image::{oci::Digest, worker::Task},
    tree::{self, Walk},
};

/// Of every entry's name, kind, mode, owner and size. A file whose bytes were lost is short.
pub(crate) fn fingerprint(layer: BorrowedFd) -> io::Result<Digest> {
    let (mut walk, mut hasher) = (Walk::of(layer)?, Context::new(&SHA256));
    while let Some((name, status)) = walk.next_entry()? {
        let (depth, is_folder) = (walk.depth(), tree::is_folder(&status));
        let (mode, uid, gid) = (status.st_mode, status.st_uid, status.st_gid);
        let size = if is_folder { 0 } else { status.st_size };
        hasher.update(name.as_bytes());
        hasher.update(format!("/{depth} {mode} {uid} {gid} {size}/").as_bytes());
        if is_folder {
            walk.enter(tree::open_folder(&walk.folder, &name)?)?;
        }
    }
    Ok(Digest::from_hasher(hasher))
}

impl Store {
    /// Whether the layer `id` is there and can be used.
    pub(super) fn has_layer(&self, draft: &Draft, id: &str) -> Result<bool> {
        let _turn = self.take_turn(id)?;
        if is_trusted(&draft.folder, id, &boot_id()?) {
            return Ok(true);
        }
        let sealed = fs::read_link(draft.folder.join(SEALS).join(id));
        let (Ok(sealed), Ok(layer)) = (sealed, fs::File::open(draft.folder.join(LAYERS).join(id)))
        else {
            return Ok(false);
        };
        let found: Digest = draft
            .start(None, Task::Fingerprint, &[layer.as_fd()])?
            .finish()?;
        let is_whole = sealed.ends_with(found.hex());
        if is_whole {
            seal(&draft.folder, id, PROVEN, &found)?;
        }
        Ok(is_whole)
    }

    /// Makes the tree at `path` in a draft the layer `id`, unless another process was faster.
    pub(super) fn place_layer(
        &self,
        draft: &Draft,
        path: &Path,
        id: &str,
        fingerprint: &Digest,
    ) -> Result<()> {
        let (_turn, boot) = (self.take_turn(id)?, boot_id()?);
        if is_trusted(&draft.folder, id, &boot) {
            return Ok(());
        }
        let path = draft.folder.join(path);
        set_aside(&draft.folder, id, &path.with_extension("damaged"))?;
        fs::rename(path, draft.folder.join(LAYERS).join(id)).cannot("store a layer")?;
        seal(&draft.folder, id, &boot, fingerprint)
    }
}

/// Takes a layer out of use in one step, if it is there. `folder` is the map's.
pub(super) fn set_aside(folder: &Path, id: &str, to: &Path) -> Result<()> {
    let if_there = |result: io::Result<()>| match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result.cannot("remove a layer"),
    };
    if_there(fs::remove_file(folder.join(SEALS).join(id)))?;
    if_there(fs::rename(folder.join(LAYERS).join(id), to))
}

/// A link is written and read in one call each.
fn seal(folder: &Path, id: &str, state: &str, fingerprint: &Digest) -> Result<()> {
    let draft = folder.join(super::DRAFTS).join(new_id()?);
    symlink(Path::new(state).join(fingerprint.hex()), &draft)
        .and_then(|()| fs::rename(draft, folder.join(SEALS).join(id)))
        .cannot("seal a layer")
}
