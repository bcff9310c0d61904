//! The store of images as a launch sees it: one record to read, and one lock to take.
//! `docs/reference/image-store.md` describes the format.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::{self, Stdio},
};

use launch::{Cannot, Error, ErrorKind, Result, kernel_file, spec::Spec};
use nix::unistd::geteuid;
use rustix::{
    fs::{FlockOperation, flock},
    io::retry_on_intr,
};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{ids::IdMap, name::is_digest, reference::Reference};
use crate::{
    files::workspace::store::store_of,
    git::objects::hex,
    helper::{self, HelperRole, PACKET},
};

pub(crate) const VERSION: u64 = 1;
/// In the store.
pub(crate) const NAMES: &str = "names";
pub(crate) const TREES: &str = "trees";
/// In the folder of a map. They belong to root of that map.
pub(crate) const LAYERS: &str = "layers";
pub(crate) const ROOTS: &str = "roots";
pub(crate) const SEALS: &str = "seals";
/// In a seal, for the boot id of a layer that has outlasted a restart.
pub(crate) const PROVEN: &str = "proven";

/// Under `hutch image`.
pub(crate) const FETCH: &str = helper::subcommand!("fetch");
/// It is sent the name, the key of the map and our process id. It answers with the digest, and
/// holds the image until it is dropped.
pub(crate) const FETCHER: HelperRole = HelperRole {
    name: "helper that fetches images",
    arguments: &["image", FETCH],
    longest_message: PACKET,
    lingers: false,
};

/// The record of a name. Once it has been found, its layers stay for as long as it lives.
#[derive(Serialize, Deserialize)]
pub(crate) struct Stored {
    pub(crate) version: u64,
    /// In full.
    pub(crate) name: String,
    /// Of the manifest.
    pub(crate) digest: String,
    /// Of a local source, from before it was read.
    pub(crate) stamp: String,
    /// What a registry gave for the name: the digest of its index, or else of the manifest.
    #[serde(default)]
    pub(crate) pulled: String,
    pub(crate) env: Vec<String>,
    pub(crate) entrypoint: Vec<String>,
    pub(crate) cmd: Vec<String>,
    /// This and the next are empty if the image names none.
    pub(crate) user: String,
    pub(crate) working_dir: String,
    /// Folders in [`LAYERS`], from the lowest up. An image can have none.
    pub(crate) layers: Vec<String>,
    /// The map's folder.
    #[serde(skip)]
    pub(crate) folder: PathBuf,
    /// The manifest, with a shared lock.
    #[serde(skip)]
    pub(crate) held: Option<File>,
}

pub(crate) fn top() -> Result<PathBuf> {
    store_of("images")
}

pub(crate) fn sha256(bytes: impl AsRef<[u8]>) -> String {
    hex(&Sha256::digest(bytes))
}

pub(crate) fn record_path(top: &Path, full_name: &str) -> PathBuf {
    top.join(NAMES).join(sha256(full_name))
}

pub(crate) fn blob_path(top: &Path, digest: &str) -> PathBuf {
    top.join("blobs").join(digest.replace(':', "/"))
}

pub(crate) fn boot_id() -> Result<String> {
    let id = kernel_file::read_text("/proc/sys/kernel/random/boot_id");
    Ok(id.cannot("read the boot id")?.trim_ascii().into())
}

/// Whether a layer is in the `folder` of a map, and no loss of power can have harmed it.
pub(crate) fn is_trusted(folder: &Path, layer: &str, boot_id: &str) -> bool {
    let seal = fs::read_link(folder.join(SEALS).join(layer));
    seal.is_ok_and(|it| it.starts_with(PROVEN) || it.starts_with(boot_id))
        && folder.join(LAYERS).join(layer).exists()
}

impl Stored {
    /// The image, if it is unpacked for this map, and its source has not changed.
    pub(crate) fn find(name: &str, ids: &IdMap) -> Result<Option<Self>> {
        let reference = Reference::parse(name)?;
        let stamp = reference.stamp()?;
        let found = Self::find_record(&reference.to_string(), ids)?;
        Ok(found.filter(|it| it.stamp == stamp))
    }

    /// As [`find`](Self::find), but `hutch-services` loads, pulls or unpacks what is missing. That
    /// shows its progress on our standard error, unless the run is quiet.
    pub(crate) fn fetch(name: &str, ids: &IdMap, spec: &Spec) -> Result<Self> {
        if let Some(found) = Self::find(name, ids)? {
            return Ok(found);
        }
        let program = helper::find(spec.services.as_deref(), "an image that is not yet stored")?;
        let mut fetcher = FETCHER.start(
            &program,
            if spec.quiet {
                Stdio::null()
            } else {
                Stdio::inherit()
            },
        )?;
        let order = [name.into(), ids.key(), process::id().to_string()];
        let sent = fetcher.channel.send(&&order[..], &[], None);
        let answer = sent.and_then(|()| fetcher.channel.receive(None));
        let lost = || {
            Error::setup(format!(
                "{} ended before it had fetched {name}; check that it is of this version",
                program.display()
            ))
        };
        let (failure, text): (Option<ErrorKind>, String) = answer.map_err(|_| lost())?;
        if let Some(kind) = failure {
            return Err(Error::new(kind, text));
        }
        // By now the name could mean another.
        let mut found = Self::find_record(&text, ids)?.ok_or_else(lost)?;
        found.name = Reference::parse(name)?.to_string();
        Ok(found)
    }

    /// What is wrong with a store is left for whoever fetches the image to find, and to explain.
    pub(crate) fn find_record(full_name: &str, ids: &IdMap) -> Result<Option<Self>> {
        let top = top()?;
        let is_own = fs::metadata(&top).is_ok_and(|it| it.uid() == geteuid().as_raw());
        let found = is_own.then(|| Self::read(&record_path(&top, full_name)));
        let Some(mut found) = found.flatten() else {
            return Ok(None);
        };
        let manifest = match File::open(blob_path(&top, &found.digest)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            opened => opened.cannot(format_args!("open the image {full_name}"))?,
        };
        retry_on_intr(|| flock(&manifest, FlockOperation::LockShared)).cannot("lock the image")?;
        found.folder = top.join(TREES).join(ids.key());
        let (folder, boot) = (&found.folder, boot_id()?);
        // A removal takes the manifest first, under the lock.
        let is_whole = manifest.metadata().is_ok_and(|it| it.nlink() > 0)
            && folder.join(LAYERS).exists()
            && found.layers.iter().all(|id| is_trusted(folder, id, &boot));
        found.held = Some(manifest);
        Ok(is_whole.then_some(found))
    }

    /// A record alone, which holds nothing.
    pub(crate) fn read(path: &Path) -> Option<Self> {
        Self::parse(&fs::read(path).ok()?)
    }

    pub(crate) fn parse(bytes: &[u8]) -> Option<Self> {
        let record: Self = serde_json::from_slice(bytes).ok()?;
        (record.version == VERSION && is_digest(&record.digest)).then_some(record)
    }
}
