//! Images in files: OCI layouts, their archives, and those of `docker save`.

mod export;
mod files;

use std::io::Read;

use launch::{Cannot, Error, Result};
use serde::Deserialize;

pub(crate) use self::export::export;
use self::files::Files;
use super::{
    oci::{
        self, CONFIG, Descriptor, Digest, Index, LAYER, MANIFEST, MAX_INDEXES, MAX_LAYERS,
        Manifest, TAG,
    },
    store::Store,
};
use crate::image::{
    ids::IdMap,
    name::Name,
    reference::{Format, Source},
    store::Stored,
};

/// Where Docker and containerd keep the whole name, beside the bare tag.
const FULL_NAME: &str = "io.containerd.image.name";

pub(crate) fn load(store: &Store, source: &Source, ids: &IdMap) -> Result<Stored> {
    let files = match source.format {
        Format::Layout => Files::Folder(source.path.clone()),
        _ => Files::of_archive(store, &source.path).cannot("read the archive")?,
    };
    let (table, other_table, other) = match source.format {
        Format::DockerArchive => ("manifest.json", "index.json", "oci-archive"),
        _ => ("index.json", "manifest.json", "docker-archive"),
    };
    if files.open(table).is_err() && files.open(other_table).is_ok() {
        return Err(Error::invalid(format!(
            "it has no {table}; name it with {other}:"
        )));
    }
    let (table, tag) = (read(&files, table)?, source.tag.as_deref());
    match source.format {
        Format::DockerArchive => load_saved(store, &files, &table, tag, ids),
        _ => load_layout(store, &files, &table, tag, ids),
    }
}

fn open(files: &Files, name: &str) -> Result<impl Read> {
    files
        .open(name)
        .cannot(format_args!("read its {name:.200}"))
}

fn read(files: &Files, name: &str) -> Result<Vec<u8>> {
    let (mut file, mut bytes) = (open(files, name)?.take(oci::MAX_DOCUMENT + 1), Vec::new());
    file.read_to_end(&mut bytes)
        .cannot(format_args!("read its {name:.200}"))?;
    oci::check_document_size(bytes.len() as u64).map(|()| bytes)
}

fn is_same_name(one: &str, other: &str) -> bool {
    one == other || Name::parse(one).is_ok_and(|one| Name::parse(other) == Ok(one))
}

fn no_such_tag<'a>(wanted: Option<&str>, tags: impl Iterator<Item = &'a str>) -> Error {
    let tags = Vec::from_iter(tags.take(20).map(|it| format!("{it:.200}"))).join(", ");
    let fault = match wanted {
        Some(tag) => format!("it has no image with the tag {tag}"),
        None => "it does not hold exactly one image".into(),
    };
    Error::invalid(match &*tags {
        "" => format!("{fault}, and no tags"),
        _ => format!("{fault}; after the path, add a colon and one of {tags}"),
    })
}

fn load_layout(
    store: &Store,
    files: &Files,
    index: &[u8],
    tag: Option<&str>,
    ids: &IdMap,
) -> Result<Stored> {
    let all = oci::parse::<Index>("index.json", index)?.manifests;
    let is_chosen = |entry: &&Descriptor| {
        tag.is_none_or(|tag| {
            entry.annotation(TAG) == Some(tag)
                || entry
                    .annotation(FULL_NAME)
                    .is_some_and(|it| is_same_name(it, tag))
        })
    };
    let chosen = Index {
        manifests: all.iter().filter(is_chosen).cloned().collect(),
    };
    // Entries with one tag are one image for several platforms.
    let is_one = chosen.manifests.first().is_some_and(|first| {
        let is_alike =
            |it: &Descriptor| it.annotation(TAG) == first.annotation(TAG) && it.platform.is_some();
        chosen
            .manifests
            .iter()
            .all(|it| it.digest == first.digest || is_alike(it))
    });
    if !is_one {
        let tags = all
            .iter()
            .flat_map(|it| it.annotation(FULL_NAME).or(it.annotation(TAG)));
        return Err(no_such_tag(tag, tags));
    }
    let copy = |blob: &Descriptor| match store.has_blob(blob) {
        true => Ok(()),
        false => store.put_blob(
            blob,
            open(files, &format!("blobs/sha256/{}", blob.digest.hex()))?,
        ),
    };
    let mut next = chosen.pick()?.clone();
    for _ in 0..MAX_INDEXES {
        oci::check_document_size(next.size)?;
        copy(&next)?;
        let bytes = store.document(&next)?;
        match Index::parse(&bytes)? {
            Some(index) => next = index.pick()?.clone(),
            None => {
                copy(&Manifest::parse(&bytes)?.config)?;
                return store.add(&next, ids, copy);
            }
        }
    }
    Err(Error::invalid(format!(
        "its indexes are nested more than {MAX_INDEXES} deep"
    )))
}

/// An image in the table of `docker save`. It has no manifest, so it gets one.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<String>>,
}

fn load_saved(
    store: &Store,
    files: &Files,
    table: &[u8],
    tag: Option<&str>,
    ids: &IdMap,
) -> Result<Stored> {
    let all: Vec<Saved> = oci::parse("manifest.json", table)?;
    let has = |image: &Saved, tag| {
        image
            .repo_tags
            .iter()
            .flatten()
            .any(|it| is_same_name(it, tag))
    };
    let chosen = Vec::from_iter(all.iter().filter(|it| tag.is_none_or(|tag| has(it, tag))));
    let [image] = chosen[..] else {
        let tags = all.iter().flat_map(|it| it.repo_tags.iter().flatten());
        return Err(no_such_tag(tag, tags.map(String::as_str)));
    };
    let config = store.put(CONFIG, &read(files, &image.config)?[..])?;
    // Its name is its digest, and it has those of the layers.
    let hex = image.config.rsplit(['/', ':']).next().unwrap_or_default();
    if let Ok(digest) = Digest::try_from(format!("sha256:{}", hex.trim_end_matches(".json"))) {
        Descriptor::new(CONFIG, digest, config.size).verify(&config)?;
    }
    let mut manifest = Manifest {
        config,
        layers: Vec::new(),
    };
    for name in image.layers.iter().flatten().take(MAX_LAYERS + 1) {
        let layer = store.put(LAYER, open(files, name)?)?;
        manifest.layers.push(store.as_oci_layer(&layer)?);
        // Past a limit, copy no more.
        Manifest::parse(&manifest.to_json())?;
    }
    store.add(&store.put(MANIFEST, &manifest.to_json()[..])?, ids, |_| {
        Ok(())
    })
}
