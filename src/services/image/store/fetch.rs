//! Gets an image from wherever its name says.

use std::{fs::File, os::unix::process::parent_id};

use launch::{Cannot, Error, Result};
use nix::{
    errno::Errno,
    fcntl::{FcntlArg, fcntl},
    sys::{prctl, signal::Signal},
};

use super::{Store, TURNS};
use crate::{
    image::{
        ids::IdMap,
        reference::Reference,
        store::{FETCHER, Stored, record_path, sha256},
    },
    services::image::{archive, registry},
};

impl Store {
    /// The image, which is first loaded, pulled or unpacked for `ids` if it has to be.
    pub(crate) fn fetch(&self, name: &str, ids: &IdMap) -> Result<Stored> {
        let reference = Reference::parse(name)?;
        let _turn = self.take_turn(&reference.to_string())?;
        if let Some(found) = Stored::find(name, ids)? {
            return Ok(found);
        }
        match self.current(&reference)?.filter(|it| self.has_blobs(it)) {
            Some(known) => {
                let image = self.add(&self.describe(&known.digest)?, ids, |_| Ok(()))?;
                Ok(Stored {
                    name: known.name,
                    ..image
                })
            }
            None => self.receive_image(&reference, ids),
        }
    }

    /// The image that the registry or the source has now.
    pub(crate) fn refresh(&self, name: &str, ids: &IdMap) -> Result<Stored> {
        let reference = Reference::parse(name)?;
        if !matches!(reference, Reference::Registry(_)) {
            return self.fetch(name, ids);
        }
        let _turn = self.take_turn(&reference.to_string())?;
        self.receive_image(&reference, ids)
    }

    /// The record, for whatever map, unless its source has changed.
    pub(crate) fn current(&self, reference: &Reference) -> Result<Option<Stored>> {
        let stamp = reference.stamp()?;
        let known = Stored::read(&record_path(&self.top, &reference.to_string()));
        Ok(known.filter(|it| it.stamp == stamp))
    }

    fn has_blobs(&self, image: &Stored) -> bool {
        self.manifest(&image.digest).is_ok_and(|(manifest, _)| {
            self.has_blob(&manifest.config) && manifest.layers.iter().all(|it| self.has_blob(it))
        })
    }

    fn receive_image(&self, reference: &Reference, ids: &IdMap) -> Result<Stored> {
        let stamp = reference.stamp()?;
        let image = match reference {
            Reference::Registry(name) => {
                let known = self.current(reference)?.filter(|it| self.has_blobs(it));
                registry::pull(self, name, known, ids)
            }
            Reference::Digest(digest) => Err(not_stored(digest)),
            Reference::Local(source) => archive::load(self, source, ids)
                .map_err(|why| Error::new(why.kind(), format!("cannot load {reference}: {why}"))),
        }?;
        self.record(image, reference.to_string(), stamp)
    }

    /// Of many sandboxes that lack the same image, one fetches it while the others wait. Each name
    /// and each layer has a byte to lock, so no file has to be cleaned up.
    pub(super) fn take_turn(&self, name: &str) -> Result<File> {
        let action = "wait for another fetch of the image";
        let mut options = File::options();
        let file = options
            .append(true)
            .create(true)
            .open(self.top.join(TURNS))
            .cannot(action)?;
        let byte = libc::flock {
            l_type: libc::F_WRLCK as i16,
            l_whence: libc::SEEK_SET as i16,
            l_start: i64::from_str_radix(&sha256(name)[..15], 16).unwrap_or(0),
            l_len: 1,
            l_pid: 0,
        };
        loop {
            match fcntl(&file, FcntlArg::F_OFD_SETLKW(&byte)) {
                Err(Errno::EINTR) => {}
                locked => return locked.map(|_| file).cannot(action),
            }
        }
    }
}

pub(crate) fn not_stored(name: &str) -> Error {
    Error::invalid(format!(
        "there is no image {name} in the store; see \"hutch image list\""
    ))
}

/// The helper's side of [`Stored::fetch`].
pub(crate) fn serve_fetch() -> Result<u8> {
    let (mut channel, [name, key, caller]) = FETCHER.take_up::<[String; 3]>()?;
    prctl::set_pdeathsig(Signal::SIGKILL).cannot("follow the caller")?;
    let Some(ids) = IdMap::from_key(&key).filter(|_| parent_id().to_string() == caller) else {
        return Ok(125);
    };
    // The store is closed by the time of the answer, after which we may be killed.
    let image = Store::open().and_then(|store| store.fetch(&name, &ids));
    let answer = match &image {
        Ok(image) => (None, image.digest.clone()),
        Err(error) => (Some(error.kind()), format!("{:.10000}", error.to_string())),
    };
    let sent = channel.send(&answer, &[], None);
    let _ = sent.and_then(|()| channel.receive::<()>(None));
    Ok(0)
}
