//! Pulls an image from an OCI registry into the store. Nothing that a registry says is taken on
//! trust, but for what a tag means.

mod challenge;
mod client;
mod download;
mod login;
mod progress;
mod web;

use std::{
    collections::HashSet,
    sync::{Mutex, mpsc},
    thread,
};

use launch::{Cannot, Error, Result, lock};

use self::{client::Client, download::Downloads, progress::Progress};
use super::{
    oci::{Config, Descriptor, Digest, Index, MAX_INDEXES, Manifest},
    store::Store,
};
use crate::image::{ids::IdMap, name::Name, store::Stored};

/// Layers are unpacked in order, so more would only take bandwidth from the one that is awaited.
const AT_ONCE: usize = 4;

/// Leaves the image to be named. `known` is what the name means so far, if all its blobs are there.
pub(crate) fn pull(
    store: &Store,
    name: &Name,
    known: Option<Stored>,
    ids: &IdMap,
) -> Result<Stored> {
    let client = Client::new(name);
    let attempt = || {
        // Docker Hub counts a request for a manifest against its quota, unless it is a HEAD.
        if let Some(known) = known.filter(|it| !it.pulled.is_empty())
            && client.present_digest().map_err(Error::setup)?.as_ref() == Some(&known.pulled)
        {
            let image = store.add(&store.describe(&known.digest)?, ids, |_| Ok(()))?;
            return Ok(Stored {
                pulled: known.pulled,
                ..image
            });
        }
        let top = client.manifest(&name.version).map_err(Error::setup)?;
        let pulled = Digest::of(&top).to_string();
        let bytes = for_this_host(&client, top)?;
        let (manifest, parts) = (store.put("", &bytes[..])?, Manifest::parse(&bytes)?);
        let image = receive(store, &client, &manifest, &parts, ids)?;
        Ok(Stored { pulled, ..image })
    };
    attempt().map_err(|why: Error| Error::new(why.kind(), format!("cannot pull {name}: {why}")))
}

/// Follows indexes to a manifest.
fn for_this_host(client: &Client, mut bytes: Vec<u8>) -> Result<Vec<u8>> {
    for _ in 0..MAX_INDEXES {
        let Some(index) = Index::parse(&bytes)? else {
            return Ok(bytes);
        };
        bytes = client
            .manifest(index.pick()?.digest.as_str())
            .map_err(Error::setup)?;
    }
    Err(Error::invalid(format!(
        "its indexes are nested more than {MAX_INDEXES} deep"
    )))
}

/// Unpacks each layer as soon as it has come, while the later ones download.
fn receive(
    store: &Store,
    client: &Client,
    manifest: &Descriptor,
    parts: &Manifest,
    ids: &IdMap,
) -> Result<Stored> {
    if !store.has_blob(&parts.config) {
        Downloads::new(client, Progress::NONE).put(&parts.config, store)?;
    }
    // An image for another host is refused before its layers are fetched.
    Config::parse(&store.document(&parts.config)?, parts)?;
    let mut awaited = HashSet::new();
    let is_missing = |it: &&Descriptor| !store.has_blob(it);
    let missing = parts.layers.iter().filter(is_missing);
    let missing = Vec::from_iter(missing.filter(|it| awaited.insert(it.digest.clone())));
    let progress = Progress::start(client.name, missing.iter().map(|it| it.size).sum());
    let (downloads, queue) = (
        &Downloads::new(client, progress),
        &Mutex::new(missing.iter()),
    );
    thread::scope(|scope| {
        let (report, reports) = mpsc::channel();
        let started = (0..AT_ONCE.min(missing.len())).try_for_each(|_| {
            let (report, next) = (report.clone(), || lock(queue).next());
            let work = move || {
                while let Some(blob) = next() {
                    let outcome = downloads.put(blob, store).map(|()| &blob.digest);
                    let has_failed = outcome.is_err();
                    if report.send(outcome).is_err() || has_failed {
                        return;
                    }
                }
            };
            thread::Builder::new().spawn_scoped(scope, work).map(drop)
        });
        drop(report);
        let wait_for = |blob: &Descriptor| {
            while awaited.contains(&blob.digest) {
                let ended = |_| Error::setup("its downloads ended early");
                awaited.remove(reports.recv().map_err(ended)??);
            }
            Ok(())
        };
        let image = started
            .cannot("start a download")
            .and_then(|()| store.add(manifest, ids, wait_for));
        client.web.close();
        image
    })
}
