//! Writes a stored image as an OCI archive.

use std::{
    collections::{BTreeMap, HashSet},
    fs::{self, File},
    io::{self, BufWriter, Read, Write},
    path::Path,
};

use launch::{Cannot, Result, plan::new_id};
use rustix::{
    fs::{CWD, Mode, OFlags, ResolveFlags, openat2},
    io::Errno,
};
use serde_json::json;

use super::FULL_NAME;
use crate::{
    image::reference::Reference,
    services::image::{
        compression::{Hashed, PIECE},
        entries::BLOCK,
        oci::{CONFIG, Descriptor, INDEX, MANIFEST, Manifest, TAG},
        pack::{file_header, padding},
        store::{Store, not_stored},
    },
    tree,
};

/// A file at `path` is replaced only by a whole archive. A pipe or a descriptor is written as it is.
pub(crate) fn export(store: &Store, reference: &Reference, path: &Path) -> Result<()> {
    let image = store.current(reference)?;
    let digest = image
        .ok_or_else(|| not_stored(&reference.to_string()))?
        .digest;
    let action = format!("write {}", path.display());
    if path.metadata().is_ok_and(|it| !it.is_file()) || is_descriptor(path) {
        let to = File::options()
            .write(true)
            .truncate(true)
            .open(path)
            .cannot(&action)?;
        return write(store, reference, &digest, &to, &action);
    }
    let path = path.canonicalize().unwrap_or_else(|_| path.into());
    let name = path.file_name().unwrap_or_default();
    let draft = path.with_file_name(tree::name_after(name, 200, &format!(".{}", new_id()?)));
    let to = File::create_new(&draft).cannot(&action)?;
    let kept = path
        .metadata()
        .map_or(Ok(()), |old| to.set_permissions(old.permissions()));
    (kept.cannot(&action))
        .and_then(|()| write(store, reference, &digest, &to, &action))
        .and_then(|()| to.sync_data().cannot(&action))
        .and_then(|()| fs::rename(&draft, &path).cannot(&action))
        .inspect_err(|_| drop(fs::remove_file(&draft)))
}

/// Such as /dev/stdout. The name that it seems to lead to may be gone, or another file's by now.
fn is_descriptor(path: &Path) -> bool {
    let (flags, how) = (OFlags::PATH | OFlags::CLOEXEC, ResolveFlags::NO_MAGICLINKS);
    path.is_symlink() && openat2(CWD, path, flags, Mode::empty(), how).err() == Some(Errno::LOOP)
}

fn write(
    store: &Store,
    reference: &Reference,
    digest: &str,
    to: &File,
    action: &str,
) -> Result<()> {
    let (stored, mut bytes) = store.manifest(digest)?;
    let layers = stored.layers.iter().map(|it| store.as_oci_layer(it));
    let manifest = Manifest {
        config: Descriptor {
            media_type: CONFIG.into(),
            ..stored.config.clone()
        },
        layers: layers.collect::<Result<_>>()?,
    };
    // An OCI manifest keeps its digest. Other tools refuse Docker's media types in a layout.
    if manifest.to_json() != stored.to_json() {
        bytes = manifest.to_json();
    }
    let mut names = BTreeMap::from([(TAG.to_owned(), "latest".to_owned())]);
    if let Reference::Registry(name) = reference
        && name.digest().is_none()
    {
        names.extend([
            (TAG.into(), name.version.clone()),
            (FULL_NAME.into(), name.to_string()),
        ]);
    }
    let entry = Descriptor {
        annotations: Some(names),
        ..Descriptor::of(MANIFEST, &bytes)
    };
    let index = json!({"schemaVersion": 2, "mediaType": INDEX, "manifests": [entry]}).to_string();

    let mut to = BufWriter::with_capacity(PIECE, to);
    let mut append = |name: &str, size: u64, source: &mut dyn Read| {
        to.write_all(&file_header(name, size))?;
        io::copy(source, &mut to)?;
        to.write_all(padding(size))
    };
    let place = |blob: &Descriptor| format!("blobs/sha256/{}", blob.digest.hex());
    for (name, mut bytes) in [
        ("oci-layout", &br#"{"imageLayoutVersion":"1.0.0"}"#[..]),
        ("index.json", index.as_bytes()),
        (&place(&entry), &bytes),
    ] {
        append(name, bytes.len() as u64, &mut bytes).cannot(action)?;
    }
    let mut seen = HashSet::new();
    for blob in [&manifest.config].into_iter().chain(&manifest.layers) {
        if seen.insert(&blob.digest) {
            let mut source = Hashed::new(store.blob(blob)?);
            append(&place(blob), blob.size, &mut source).cannot(action)?;
            let (_, digest, size) = source.finish();
            blob.verify(&Descriptor::new("", digest, size))?;
        }
    }
    (to.write_all(&[0; 2 * BLOCK as usize])
        .and_then(|()| to.flush()))
    .cannot(action)
}
