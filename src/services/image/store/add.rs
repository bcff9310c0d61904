//! Turns verified blobs into a stored image.

use std::{
    fs,
    os::fd::AsFd,
    path::{Path, PathBuf},
};

use launch::{Cannot, Error, Result};

use super::Store;
use crate::{
    image::{
        ids::IdMap,
        store::{LAYERS, Stored, VERSION, blob_path},
    },
    services::image::{
        oci::{Config, Descriptor, Digest, Manifest},
        unpack::{self, Budget},
        worker::Task,
    },
};

impl Store {
    /// Unpacks the image for `ids`, and stores it under its digest: all of it, or nothing.
    ///
    /// The blobs of its manifest and config must have been put. Each layer's must be once `wait_for`
    /// has returned for it, so the first can be unpacked while others are still to come.
    pub(crate) fn add(
        &self,
        manifest: &Descriptor,
        ids: &IdMap,
        mut wait_for: impl FnMut(&Descriptor) -> Result<()>,
    ) -> Result<Stored> {
        let parts = Manifest::parse(&self.document(manifest)?)?;
        let config = Config::parse(&self.document(&parts.config)?, &parts)?;
        let (draft, layers) = (self.draft(ids)?, config.layer_ids());
        let (mut lowers, mut new, mut budget) = (Vec::new(), Vec::new(), Budget::WHOLE);
        for (index, (blob, diff_id)) in parts.layers.iter().zip(config.diff_ids()).enumerate() {
            wait_for(blob)?;
            let (id, mut path) = (&layers[index], Path::new(LAYERS).join(&layers[index]));
            let mut unpack = || {
                let file = self.blob(blob)?;
                let found: Digest;
                if !self.has_layer(&draft, id)? {
                    let root = draft.root(lowers.clone())?;
                    let upper = draft.upper(&root)?;
                    let fds = [file.as_fd(), upper.as_fd()];
                    let worker = draft.start(Some(&root), Task::Unpack(budget), &fds)?;
                    // While we have to wait anyway.
                    file.sync_data().cannot("store it")?;
                    let fingerprint: Digest;
                    (found, fingerprint, budget) = worker.finish()?;
                    path = root.upper;
                    new.push((path.clone(), id, fingerprint));
                } else if !blob_path(&self.top, blob.digest.as_str()).exists() {
                    // The same files, packed in another way.
                    found = unpack::diff_id(file).map_err(|why| Error::invalid(why.to_string()))?;
                } else {
                    return Ok(());
                }
                match found == *diff_id {
                    true => Ok(()),
                    false => Err(Error::invalid(format!(
                        "its contents have the digest {found}, and the image's config says {diff_id}"
                    ))),
                }
            };
            unpack().map_err(|why| {
                let (number, start) = (index + 1, &blob.digest.hex()[..12]);
                Error::new(
                    why.kind(),
                    format!("cannot unpack layer {number} ({start}): {why}"),
                )
            })?;
            lowers.push(path);
        }

        let action = "store the image";
        let blobs = || parts.layers.iter().chain([&parts.config, manifest]);
        // A lost layer can be unpacked again, but a blob that was built here has no other copy.
        for blob in blobs() {
            if let Ok(file) = fs::File::open(self.incoming_path(&blob.digest)) {
                file.sync_data().cannot(action)?;
            }
        }
        blobs()
            .try_for_each(|blob| self.publish(blob))
            .cannot(action)?;
        for (path, id, fingerprint) in new {
            self.place_layer(&draft, &path, id, &fingerprint)?;
        }
        let (settings, digest) = (
            config.config.unwrap_or_default(),
            manifest.digest.to_string(),
        );
        let image = Stored {
            version: VERSION,
            name: String::new(),
            digest: digest.clone(),
            stamp: String::new(),
            pulled: String::new(),
            env: settings.env.unwrap_or_default(),
            entrypoint: settings.entrypoint.unwrap_or_default(),
            cmd: settings.cmd.unwrap_or_default(),
            user: settings.user.unwrap_or_default(),
            working_dir: settings.working_dir.unwrap_or_default(),
            layers,
            folder: PathBuf::new(),
            held: None,
        };
        self.record(image, digest.clone(), String::new())?;
        let gone = || Error::setup(format!("the image {digest} went while it was being stored"));
        Stored::find_record(&digest, ids)?.ok_or_else(gone)
    }
}
