//! Decompresses a layer on one thread, while another hashes it and makes its files.

use std::{
    io::{self, BufRead, Read},
    sync::mpsc::{Receiver, Sender, channel, sync_channel},
    thread,
};

use ring::digest::{Context, SHA256};

use super::too_large;
use crate::services::image::{
    compression::{PIECE, decompressed},
    oci::Digest,
};

/// How many pieces may wait. A run of small files takes longer to make than to decompress.
const AHEAD: usize = 64;

pub(super) struct Stream {
    filled: Receiver<Vec<u8>>,
    /// A new buffer would cost its page faults again.
    emptied: Sender<Vec<u8>>,
    piece: Vec<u8>,
    taken: usize,
    hasher: Context,
    room: u64,
}

/// Has `reader` read what `blob` holds, and returns the digest of all of that.
pub(super) fn read_ahead(
    blob: impl Read + Send,
    room: u64,
    reader: impl FnOnce(&mut Stream) -> io::Result<()>,
) -> io::Result<Digest> {
    let ((to_reader, filled), (emptied, spare)) = (sync_channel(AHEAD), channel::<Vec<u8>>());
    let produce = move || {
        let mut source = decompressed(blob)?;
        loop {
            let mut piece = spare.try_recv().unwrap_or_default();
            piece.resize(PIECE, 0);
            let mut length = 0;
            while let more @ 1.. = source.read(&mut piece[length..])? {
                length += more;
            }
            piece.truncate(length);
            if length == 0 || to_reader.send(piece).is_err() {
                return io::Result::Ok(());
            }
        }
    };
    thread::scope(|scope| {
        let producer = thread::Builder::new().spawn_scoped(scope, produce)?;
        let (piece, hasher) = (Vec::new(), Context::new(&SHA256));
        let mut stream = Stream {
            filled,
            emptied,
            piece,
            taken: 0,
            hasher,
            room,
        };
        let read = reader(&mut stream).and_then(|()| io::copy(&mut stream, &mut io::sink()));
        drop(stream.filled);
        // Its error is the cause of any early end that the reader met.
        producer
            .join()
            .map_err(|_| io::Error::other("it does not decompress"))??;
        read.map(|_| Digest::from_hasher(stream.hasher))
    })
}

impl BufRead for Stream {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.taken == self.piece.len()
            && let Ok(next) = self.filled.recv()
        {
            let _ = self.emptied.send(std::mem::replace(&mut self.piece, next));
            self.taken = 0;
            self.room = (self.room.checked_sub(self.piece.len() as u64)).ok_or_else(too_large)?;
            self.hasher.update(&self.piece);
        }
        Ok(&self.piece[self.taken..])
    }

    fn consume(&mut self, length: usize) {
        self.taken += length;
    }
}

impl Read for Stream {
    fn read(&mut self, to: &mut [u8]) -> io::Result<usize> {
        let length = self.fill_buf()?.read(to)?;
        self.consume(length);
        Ok(length)
    }
}
