//! gzip and zstd as streams. zlib-rs is called directly, as flate2 would link it into `hutch` too.

use std::io::{self, BufRead, BufReader, Cursor, ErrorKind, Read, Write};

use ring::digest::{Context, SHA256};
use ruzstd::decoding::{
    BlockDecodingStrategy, FrameDecoder,
    errors::{FrameDecoderError, ReadFrameHeaderError},
};
use zlib_rs::{Deflate, DeflateFlush, Inflate, InflateFlush, Status};

use super::oci::Digest;

/// How much is read or written at once.
pub(crate) const PIECE: usize = 256 << 10;
/// zlib's way to ask for the largest window, with gzip's header.
const GZIP_WINDOW: u8 = 15 + 16;
/// Higher ones take twice the time to save a twentieth.
const LEVEL: i32 = 2;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Compression {
    None,
    Gzip,
    Zstd,
}

impl Compression {
    /// As Docker does, this goes by the first bytes, since media types are often wrong.
    pub(crate) fn of(start: &[u8]) -> Self {
        match start {
            [0x1f, 0x8b, 8, ..] => Self::Gzip,
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Self::Zstd,
            _ => Self::None,
        }
    }

    /// What follows a layer's media type.
    pub(crate) fn suffix(self) -> &'static str {
        match self {
            Self::None => "",
            Self::Gzip => "+gzip",
            Self::Zstd => "+zstd",
        }
    }
}

/// What `source` holds, whether it is compressed or not.
pub(crate) fn decompressed<'a>(mut source: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut start = Vec::new();
    source.by_ref().take(4).read_to_end(&mut start)?;
    let compression = Compression::of(&start);
    let source = BufReader::with_capacity(PIECE, Cursor::new(start).chain(source));
    Ok(match compression {
        Compression::None => Box::new(source),
        Compression::Gzip => Box::new(Gunzip {
            source,
            member: None,
        }),
        Compression::Zstd => Box::new(Unzstd {
            source,
            frame: FrameDecoder::new(),
        }),
    })
}

fn damaged(format: &str, why: impl std::fmt::Display) -> io::Error {
    io::Error::new(
        ErrorKind::InvalidData,
        format!("its {format} data is damaged ({why})"),
    )
}

/// Reads one member after another, as eStargz has one for each file.
struct Gunzip<R> {
    source: R,
    member: Option<Inflate>,
}

impl<R: BufRead> Read for Gunzip<R> {
    fn read(&mut self, to: &mut [u8]) -> io::Result<usize> {
        loop {
            let input = self.source.fill_buf()?;
            if to.is_empty() || (input.is_empty() && self.member.is_none()) {
                return Ok(0);
            }
            let member = self
                .member
                .get_or_insert_with(|| Inflate::new(true, GZIP_WINDOW));
            let before = (member.total_in(), member.total_out());
            let status = member.decompress(input, to, InflateFlush::NoFlush);
            let status = status.map_err(|why| damaged("gzip", why.as_str()))?;
            let (taken, made) = (member.total_in() - before.0, member.total_out() - before.1);
            self.source.consume(taken as usize);
            if status == Status::StreamEnd {
                self.member = None;
            } else if (taken, made) == (0, 0) {
                return Err(damaged("gzip", "it ends early"));
            }
            if made > 0 {
                return Ok(made as usize);
            }
        }
    }
}

/// Reads one frame after another, and passes those that zstd:chunked keeps its tables in.
struct Unzstd<R> {
    source: R,
    frame: FrameDecoder,
}

impl<R: BufRead> Read for Unzstd<R> {
    fn read(&mut self, to: &mut [u8]) -> io::Result<usize> {
        while self.frame.can_collect() == 0 {
            let step = if !self.frame.is_finished() {
                let some = BlockDecodingStrategy::UptoBytes(PIECE);
                self.frame.decode_blocks(&mut self.source, some).map(drop)
            } else if self.source.fill_buf()?.is_empty() {
                return Ok(0);
            } else {
                self.frame.reset(&mut self.source)
            };
            match step {
                Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame {
                    length,
                    ..
                })) => drop(io::copy(
                    &mut (&mut self.source).take(length.into()),
                    &mut io::sink(),
                )?),
                step => step.map_err(|why| damaged("zstd", why))?,
            }
        }
        self.frame.read(to)
    }
}

/// What it is given is only whole after [`finish`](Self::finish).
pub(crate) struct Gzip<W> {
    to: W,
    state: Deflate,
    buffer: Vec<u8>,
}

impl<W: Write> Gzip<W> {
    pub(crate) fn new(to: W) -> Self {
        Self {
            to,
            state: Deflate::new(LEVEL, true, GZIP_WINDOW),
            buffer: vec![0; PIECE],
        }
    }

    fn step(&mut self, bytes: &[u8], flush: DeflateFlush) -> io::Result<(usize, Status)> {
        let before = (self.state.total_in(), self.state.total_out());
        let status = self.state.compress(bytes, &mut self.buffer, flush);
        let status = status.map_err(|why| io::Error::other(why.as_str()))?;
        let made = (self.state.total_out() - before.1) as usize;
        self.to.write_all(&self.buffer[..made])?;
        Ok(((self.state.total_in() - before.0) as usize, status))
    }

    pub(crate) fn finish(mut self) -> io::Result<W> {
        while self.step(&[], DeflateFlush::Finish)?.1 != Status::StreamEnd {}
        Ok(self.to)
    }
}

impl<W: Write> Write for Gzip<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut rest = bytes;
        while !rest.is_empty() {
            rest = &rest[self.step(rest, DeflateFlush::NoFlush)?.0..];
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.to.flush()
    }
}

/// Takes the digest and the size of what is read or written through it.
pub(crate) struct Hashed<T> {
    inner: T,
    hasher: Context,
    size: u64,
}

impl<T> Hashed<T> {
    pub(crate) fn new(inner: T) -> Self {
        Self {
            inner,
            hasher: Context::new(&SHA256),
            size: 0,
        }
    }

    pub(crate) fn finish(self) -> (T, Digest, u64) {
        (self.inner, Digest::from_hasher(self.hasher), self.size)
    }

    fn note(&mut self, bytes: &[u8]) -> usize {
        self.hasher.update(bytes);
        self.size += bytes.len() as u64;
        bytes.len()
    }
}

impl<T: Read> Read for Hashed<T> {
    fn read(&mut self, to: &mut [u8]) -> io::Result<usize> {
        let length = self.inner.read(to)?;
        Ok(self.note(&to[..length]))
    }
}

impl<T: Write> Write for Hashed<T> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let length = self.inner.write(bytes)?;
        Ok(self.note(&bytes[..length]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}
