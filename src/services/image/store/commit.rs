//! Makes a new image from a stored one, with other settings or one more layer.

use std::{
    fs,
    os::fd::{AsFd, BorrowedFd},
    path::PathBuf,
};

use launch::{Cannot, Result};
use serde_json::{Value, json};

use super::Store;
use crate::{
    image::{ids::IdMap, store::Stored},
    services::image::{
        oci::{self, ARCHITECTURE, CONFIG, Descriptor, MANIFEST, Manifest},
        pack::Packed,
        worker::Task,
    },
};

/// An image's documents, to change and to commit.
#[derive(Clone)]
pub(crate) struct Image {
    /// All of it, with the fields that hutch does not know. `Env` and its like are in `"config"`.
    pub(crate) config: Value,
    pub(crate) layers: Vec<Descriptor>,
}

pub(crate) struct Changes<'a> {
    /// The upper folder of an overlay of the image's layers. It is only read.
    pub(crate) upper: BorrowedFd<'a>,
    /// Absolute paths. A folder among them is still kept if anything else in it is.
    pub(crate) left_out: &'a [PathBuf],
}

impl Image {
    pub(crate) fn scratch() -> Self {
        let config = json!({"architecture": ARCHITECTURE, "os": "linux", "config": {}});
        Self {
            config,
            layers: Vec::new(),
        }
    }

    fn push(&mut self, list: &[&str], item: Value) {
        match list
            .iter()
            .fold(&mut self.config, |value, key| &mut value[key])
        {
            Value::Array(items) => items.push(item),
            other => *other = json!([item]),
        }
    }
}

impl Store {
    pub(crate) fn manifest(&self, digest: &str) -> Result<(Manifest, Vec<u8>)> {
        let bytes = self.document(&self.describe(digest)?)?;
        Ok((Manifest::parse(&bytes)?, bytes))
    }

    pub(crate) fn image(&self, stored: &Stored) -> Result<Image> {
        let (manifest, _) = self.manifest(&stored.digest)?;
        let mut config: serde_json::Map<_, _> =
            oci::parse("config", &self.document(&manifest.config)?)?;
        for key in ["config", "rootfs"] {
            if !config.get(key).is_some_and(Value::is_object) {
                config.insert(key.into(), json!({}));
            }
        }
        let layers = manifest.layers.iter().map(|it| self.as_oci_layer(it));
        Ok(Image {
            config: config.into(),
            layers: layers.collect::<Result<_>>()?,
        })
    }

    /// With the media type that its bytes have in an OCI manifest.
    pub(crate) fn as_oci_layer(&self, layer: &Descriptor) -> Result<Descriptor> {
        let start = crate::plain_file::read_from(&self.blob(layer)?, 4).cannot("read a layer")?;
        let suffix = crate::services::image::compression::Compression::of(&start).suffix();
        Ok(Descriptor {
            media_type: [oci::LAYER, suffix].concat(),
            ..layer.clone()
        })
    }

    /// Stores `image` under its digest, with a layer for `changes` if there are any. `made_by`
    /// goes in its history.
    ///
    /// The layer is packed and unpacked again, so what runs here is what an export gives others.
    pub(crate) fn commit(
        &self,
        image: Image,
        changes: Option<Changes>,
        made_by: &str,
        ids: &IdMap,
    ) -> Result<Stored> {
        let packed = changes.map(|it| self.pack(it, ids)).transpose()?;
        self.commit_packed(image, packed, made_by, ids)
    }

    pub(super) fn commit_packed(
        &self,
        mut image: Image,
        packed: Option<Packed>,
        made_by: &str,
        ids: &IdMap,
    ) -> Result<Stored> {
        let packed = packed.filter(|it| !it.is_empty);
        let now = jiff::Timestamp::now().to_string();
        let mut step = json!({"created": now, "created_by": made_by});
        // Tools expect a history, once there is one, to have a step for each layer.
        if image.config["history"].as_array().is_none_or(Vec::is_empty) {
            image.config["history"] = vec![json!({}); image.layers.len()].into();
        }
        image.config["rootfs"]["type"] = "layers".into();
        if image.layers.is_empty() {
            image.config["rootfs"]["diff_ids"] = json!([]);
        }
        match packed {
            Some(Packed { blob, diff_id, .. }) => {
                image.push(&["rootfs", "diff_ids"], json!(diff_id));
                image.layers.push(blob);
            }
            None => step["empty_layer"] = true.into(),
        }
        image.push(&["history"], step);
        image.config["created"] = now.into();
        let config = self.put(CONFIG, image.config.to_string().as_bytes())?;
        let manifest = Manifest {
            config,
            layers: image.layers,
        }
        .to_json();
        self.add(&self.put(MANIFEST, &manifest[..])?, ids, |_| Ok(()))
    }

    pub(super) fn pack(&self, changes: Changes, ids: &IdMap) -> Result<Packed> {
        let (file, path) = self.scratch_file().cannot("store a layer")?;
        let (draft, task) = (
            self.draft(ids)?,
            Task::Pack {
                left_out: changes.left_out.into(),
            },
        );
        let packed: Packed = draft
            .start(None, task, &[changes.upper, file.as_fd()])?
            .finish()?;
        fs::rename(path, self.incoming_path(&packed.blob.digest)).cannot("store a layer")?;
        Ok(packed)
    }
}
