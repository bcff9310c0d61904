//! Manifests, configs and layers, each named after its digest. A new one can be read at once, but
//! only joins the store with an image that has it.

use std::{
    fs::{self, File},
    io::{self, BufWriter, Read},
    path::PathBuf,
};

use launch::{Cannot, Error, Result};

use super::Store;
use crate::{
    image::store::blob_path,
    services::image::{
        compression::{Hashed, PIECE},
        oci::{Descriptor, Digest, MAX_BYTES, check_document_size},
    },
};

impl Store {
    pub(super) fn incoming_path(&self, digest: &Digest) -> PathBuf {
        self.incoming.join(digest.hex())
    }

    pub(crate) fn has_blob(&self, blob: &Descriptor) -> bool {
        self.blob(blob).is_ok()
    }

    pub(crate) fn blob(&self, blob: &Descriptor) -> Result<File> {
        let digest = &blob.digest;
        let file = File::open(self.incoming_path(digest))
            .or_else(|_| File::open(blob_path(&self.top, digest.as_str())))
            .cannot(format_args!("open the blob {digest}"))?;
        let size = file
            .metadata()
            .cannot(format_args!("open the blob {digest}"))?
            .len();
        blob.verify(&Descriptor::new("", digest.clone(), size))
            .map(|()| file)
    }

    /// A manifest or a config.
    pub(crate) fn document(&self, blob: &Descriptor) -> Result<Vec<u8>> {
        check_document_size(blob.size)?;
        let mut bytes = Vec::new();
        (self.blob(blob)?.read_to_end(&mut bytes))
            .cannot(format_args!("read the blob {}", blob.digest))?;
        blob.verify(&Descriptor::of("", &bytes)).map(|()| bytes)
    }

    /// The manifest of a stored image.
    pub(crate) fn describe(&self, digest: &str) -> Result<Descriptor> {
        let status = fs::metadata(blob_path(&self.top, digest));
        let size = status.cannot(format_args!("open the blob {digest}"))?.len();
        let digest = Digest::try_from(digest.to_owned()).map_err(Error::invalid)?;
        Ok(Descriptor::new("", digest, size))
    }

    /// Keeps what `source` gives, if that is what `blob` describes. Threads may do so at once.
    pub(crate) fn put_blob(&self, blob: &Descriptor, source: impl Read) -> Result<()> {
        let source = source.take(blob.size.saturating_add(1));
        self.receive(source, |found| blob.verify(found)).map(drop)
    }

    /// Keeps what `source` gives, whatever that is.
    pub(crate) fn put(&self, media_type: &str, source: impl Read) -> Result<Descriptor> {
        let blob = self.receive(source.take(MAX_BYTES + 1), |_| Ok(()))?;
        Ok(Descriptor {
            media_type: media_type.into(),
            ..blob
        })
    }

    fn receive(
        &self,
        mut source: impl Read,
        check: impl FnOnce(&Descriptor) -> Result<()>,
    ) -> Result<Descriptor> {
        let action = "store a blob of the image";
        let (file, draft) = self.scratch_file().cannot(action)?;
        let mut to = BufWriter::with_capacity(PIECE, Hashed::new(file));
        let copied = io::copy(&mut source, &mut to).and_then(|_| Ok(to.into_inner()?.finish()));
        let kept = copied.cannot(action).and_then(|(_, digest, size)| {
            let found = Descriptor::new("", digest, size);
            check(&found)?;
            fs::rename(&draft, self.incoming_path(&found.digest)).cannot(action)?;
            Ok(found)
        });
        kept.inspect_err(|_| drop(fs::remove_file(&draft)))
    }

    /// Moves a new blob into the store.
    pub(super) fn publish(&self, blob: &Descriptor) -> io::Result<()> {
        let (from, to) = (
            self.incoming_path(&blob.digest),
            blob_path(&self.top, blob.digest.as_str()),
        );
        // A manifest that is there may be locked, so only a damaged blob is replaced.
        let moved = match fs::hard_link(&from, &to) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
            Err(_) if fs::metadata(&to)?.len() != blob.size => fs::rename(&from, to),
            _ => fs::remove_file(&from),
        };
        match moved {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            moved => moved,
        }
    }
}
