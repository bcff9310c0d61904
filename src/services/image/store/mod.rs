//! The store of images, for those who change it. `docs/reference/image-store.md` has the format.
//!
//! Whoever adds holds a shared lock on the store, and whoever removes an exclusive one. What is
//! being added lies in folders of its own until all of it has been verified, so a failure or a kill
//! changes nothing that another can see.

mod add;
mod blobs;
pub(crate) mod clean;
mod commit;
mod committer;
mod draft;
mod fetch;
pub(super) mod seals;

use std::{
    fs::{self, DirBuilder, File},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

use launch::{Cannot, Error, Result, plan::new_id};
use nix::unistd::geteuid;
use rustix::{
    fs::{FlockOperation, flock},
    io::retry_on_intr,
};

pub(crate) use self::{
    commit::{Changes, Image},
    committer::serve_commit,
    fetch::{not_stored, serve_fetch},
};
use crate::{
    files::workspace::manifest,
    image::{
        ids::IdMap,
        name::Name,
        store::{self, NAMES, Stored, TREES, VERSION, record_path},
    },
};

const FORMAT: &str = "store.json";
const BLOBS: &str = "blobs/sha256";
const TURNS: &str = "turns";
/// Has a folder of blobs for each `Store` that is open.
const INCOMING: &str = "incoming";
/// In the folder of a map.
const DRAFTS: &str = "drafts";
/// What the name of a build step's record starts with. No image's full name does.
const STEP: &str = "step:";

/// While it is open, nothing is removed.
pub(crate) struct Store {
    top: PathBuf,
    /// The top folder, which has the lock.
    lock: File,
    incoming: PathBuf,
}

impl Store {
    pub(crate) fn open() -> Result<Self> {
        let store = Self::unlocked()?;
        if store.try_alone() {
            // What stays is reported by "hutch image prune".
            let _ = store.sweep();
        }
        store.wait_for(FlockOperation::LockShared)?;
        store
            .furnish()
            .cannot(format_args!("write to {}", store.top.display()))?;
        Ok(store)
    }

    fn unlocked() -> Result<Self> {
        let top = store::top()?;
        let action = format!("open the store of images {}", top.display());
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&top);
        let lock = made.and_then(|()| File::open(&top)).cannot(&action)?;
        let status = lock.metadata().cannot(&action)?;
        if status.uid() != geteuid().as_raw() {
            return Err(Error::invalid(format!(
                "cannot {action}: it belongs to another user; set XDG_STATE_HOME"
            )));
        }
        if manifest::read(&top, FORMAT, VERSION)?.is_none() || status.mode() & 0o7777 != 0o700 {
            // Layers have setuid files, and must inherit no group or ACL.
            let _ = rustix::fs::fremovexattr(&lock, "system.posix_acl_default");
            (lock.set_permissions(PermissionsExt::from_mode(0o700))).cannot(&action)?;
        }
        let incoming = top.join(INCOMING).join(new_id()?);
        Ok(Self {
            top,
            lock,
            incoming,
        })
    }

    fn try_alone(&self) -> bool {
        flock(&self.lock, FlockOperation::NonBlockingLockExclusive).is_ok()
    }

    fn wait_for(&self, lock: FlockOperation) -> Result<()> {
        retry_on_intr(|| flock(&self.lock, lock)).cannot("lock the store of images")
    }

    fn furnish(&self) -> io::Result<()> {
        for folder in ["blobs", BLOBS, NAMES, TREES, INCOMING] {
            make_folder(&self.top.join(folder), None)?;
        }
        make_folder(&self.incoming, None)?;
        match self.top.join(FORMAT) {
            path if path.exists() => Ok(()),
            path => self.write_whole(&path, format!("{{\"version\":{VERSION}}}").as_bytes()),
        }
    }

    /// A new file, which goes when the store is closed unless it has been moved.
    pub(crate) fn scratch_file(&self) -> io::Result<(File, PathBuf)> {
        let path = self.incoming.join(new_id().map_err(io::Error::other)?);
        Ok((File::create_new(&path)?, path))
    }

    fn write_whole(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        let (mut file, draft) = self.scratch_file()?;
        io::Write::write_all(&mut file, bytes)?;
        file.sync_data()?;
        fs::rename(draft, path)
    }

    /// Makes `name` mean `image`. What it meant before stays until it is pruned.
    pub(crate) fn name(&self, image: Stored, name: &Name) -> Result<Stored> {
        self.record(image, name.to_string(), String::new())
    }

    /// Keeps what a build step with this key made, until it is pruned.
    pub(crate) fn remember_step(&self, image: Stored, key: &str) -> Result<Stored> {
        self.record(image, format!("{STEP}{key}"), String::new())
    }

    pub(crate) fn find_step(&self, key: &str, ids: &IdMap) -> Result<Option<Stored>> {
        Stored::find_record(&format!("{STEP}{key}"), ids)
    }

    fn record(&self, image: Stored, name: String, stamp: String) -> Result<Stored> {
        let image = Stored {
            name,
            stamp,
            ..image
        };
        let path = record_path(&self.top, &image.name);
        let bytes = serde_json::to_vec(&image).map_err(io::Error::from);
        (bytes.and_then(|bytes| self.write_whole(&path, &bytes)))
            .cannot(format_args!("store the name {}", image.name))?;
        Ok(image)
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        // What stays is swept later.
        let _ = fs::remove_dir_all(&self.incoming);
    }
}

/// Makes sure of a folder that all can pass, as root of a map must. It belongs to root of `owner`.
fn make_folder(path: &Path, owner: Option<&IdMap>) -> io::Result<()> {
    match fs::create_dir(path) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
        _ => {}
    }
    // Its maker may have been killed before this.
    let status = fs::metadata(path)?;
    if status.mode() & 0o7777 != 0o755 {
        fs::set_permissions(path, PermissionsExt::from_mode(0o755))?;
    }
    match owner.map(IdMap::root) {
        Some((uid, gid)) if (uid, gid) != (status.uid(), status.gid()) => {
            std::os::unix::fs::chown(path, Some(uid), Some(gid))
        }
        _ => Ok(()),
    }
}

/// What a folder holds, if it exists.
fn names_in(folder: &Path) -> Result<Vec<String>> {
    match File::open(folder).and_then(crate::tree::read_names) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        names => {
            let names = names.cannot(format_args!("list {}", folder.display()))?;
            Ok(names.into_iter().flat_map(|it| it.into_string()).collect())
        }
    }
}
