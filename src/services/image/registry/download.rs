//! Reads a blob from a registry, and takes it up again where a connection broke.

use std::io::{self, ErrorKind, Read};

use launch::{Error, Result};
use ureq::{BodyReader, http::StatusCode};

use super::{client::Client, progress::Progress, web::cause};
use crate::services::image::{
    oci::{Descriptor, Digest},
    store::Store,
};

/// What the downloads of one pull share.
pub(super) struct Downloads<'a> {
    client: &'a Client<'a>,
    progress: Progress,
}

/// Its bytes are unchecked, and it may give more than `size`: the store sees to both.
struct Download<'a> {
    shared: &'a Downloads<'a>,
    digest: &'a Digest,
    size: u64,
    position: u64,
    body: Option<BodyReader<'static>>,
    /// Why the registry did not deliver, if that was the reason for a failed read.
    failure: Option<String>,
}

impl<'a> Downloads<'a> {
    pub(super) fn new(client: &'a Client<'a>, progress: Progress) -> Self {
        Self { client, progress }
    }

    pub(super) fn put(&self, blob: &Descriptor, store: &Store) -> Result<()> {
        let (digest, size) = (&blob.digest, blob.size);
        let mut download = Download {
            shared: self,
            digest,
            size,
            position: 0,
            body: None,
            failure: None,
        };
        store
            .put_blob(blob, &mut download)
            .map_err(|error| match download.failure {
                Some(why) => Error::setup(format!("the blob {digest}: {why}")),
                None => error,
            })
    }
}

impl Download<'_> {
    /// The outer error is final, and the inner one is a broken connection.
    fn attempt(&mut self, buffer: &mut [u8]) -> Result<io::Result<usize>, String> {
        let mut body = match self.body.take() {
            Some(body) => body,
            None => {
                let range = format!("bytes={}-", self.position);
                let range = (self.position > 0).then_some(("range", range.as_str()));
                let response = self
                    .shared
                    .client
                    .get(&format!("blobs/{}", self.digest), range)?;
                // A server may ignore the range.
                let is_rest = response.status() == StatusCode::PARTIAL_CONTENT;
                let mut body = response.into_body().into_reader();
                let mut known = (&mut body).take(if is_rest { 0 } else { self.position });
                if let Err(error) = io::copy(&mut known, &mut io::sink()) {
                    return Ok(Err(error));
                }
                body
            }
        };
        Ok(match body.read(buffer) {
            Ok(0) if self.position < self.size && !buffer.is_empty() => {
                Err(ErrorKind::UnexpectedEof.into())
            }
            Err(_) if self.position >= self.size => Ok(0),
            read => read.inspect(|_| self.body = Some(body)),
        })
    }

    fn read_or_resume(&mut self, buffer: &mut [u8]) -> Result<usize, String> {
        let (web, mut failures) = (&self.shared.client.web, 0);
        loop {
            if web.is_closed() {
                return Err("the pull has failed".into());
            }
            let error = match self.attempt(buffer)? {
                Ok(count) => return Ok(count),
                Err(error) => error,
            };
            failures += 1;
            if !web.pause(failures, None) {
                let (position, size, why) = (self.position, self.size, cause(error));
                return Err(format!(
                    "it broke off after {position} of {size} bytes: {why}; try again later"
                ));
            }
        }
    }
}

impl Read for Download<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.body.is_none() && self.position >= self.size {
            return Ok(0);
        }
        let count = self.read_or_resume(buffer).map_err(|why| {
            self.failure = Some(why);
            ErrorKind::Other
        })?;
        self.position += count as u64;
        self.shared.progress.advance(count);
        Ok(count)
    }
}
