//! What a client gets back. A host that may know a secret has its reply unpacked and scrubbed, piece
//! by piece as it comes.

use std::{
    error::Error,
    io::{self, ErrorKind, Write},
    mem,
    pin::Pin,
    task::{Context, Poll, ready},
};

use flate2::write::{MultiGzDecoder, ZlibDecoder};
use hyper::{
    HeaderMap, Response,
    body::{Body, Buf, Bytes, Frame, Incoming, SizeHint},
    ext::ReasonPhrase,
    header::{CONTENT_ENCODING, CONTENT_LENGTH, HeaderValue, TRANSFER_ENCODING},
};

use super::{request::is, scrub::Scrub};

pub(super) enum Reply {
    Own(Option<String>),
    Passed(Box<Passed>),
}

pub(super) struct Passed {
    body: Incoming,
    /// Whether only the end of the connection ends it.
    has_no_length: bool,
    decoder: Option<Decoder>,
    undecoded: Bytes,
    /// An empty body may claim a coding too.
    has_begun: bool,
    scrub: Option<Scrub>,
    has_ended: bool,
}

enum Decoder {
    Gzip(MultiGzDecoder<Vec<u8>>),
    Deflate(ZlibDecoder<Vec<u8>>),
}

impl Decoder {
    /// An error means that the reply could hide a secret.
    fn of(headers: &HeaderMap) -> Result<Option<Self>, ()> {
        let in_transfer = headers.get_all(TRANSFER_ENCODING).into_iter();
        let mut codings = (in_transfer.filter(|it| !is(it, "chunked")))
            .chain(headers.get_all(CONTENT_ENCODING))
            .filter(|it| !is(it, "identity") && !it.is_empty());
        match (codings.next(), codings.next()) {
            (None, _) => Ok(None),
            (Some(it), None) if is(it, "gzip") || is(it, "x-gzip") => {
                Ok(Some(Self::Gzip(MultiGzDecoder::new(Vec::new()))))
            }
            (Some(it), None) if is(it, "deflate") => {
                Ok(Some(Self::Deflate(ZlibDecoder::new(Vec::new()))))
            }
            _ => Err(()),
        }
    }

    /// One write fills a small buffer at most, so no reply can swell in memory.
    fn step(&mut self, input: &mut Bytes) -> io::Result<Vec<u8>> {
        let writer: &mut dyn Write = match self {
            Self::Gzip(it) => it,
            Self::Deflate(it) => it,
        };
        match writer.write(input)? {
            0 => return Err(ErrorKind::InvalidData.into()),
            used => input.advance(used),
        }
        writer.flush()?;
        Ok(mem::take(match self {
            Self::Gzip(it) => it.get_mut(),
            Self::Deflate(it) => it.get_mut(),
        }))
    }

    fn finish(self) -> io::Result<Vec<u8>> {
        match self {
            Self::Gzip(it) => it.finish(),
            Self::Deflate(it) => it.finish(),
        }
    }
}

/// `None` if it is compressed in a way that can't be read.
pub(super) fn pass(response: Response<Incoming>, scrub: Option<Scrub>) -> Option<Response<Reply>> {
    let (mut head, body) = response.into_parts();
    let headers = &mut head.headers;
    let has_no_length = ![CONTENT_LENGTH, TRANSFER_ENCODING]
        .iter()
        .any(|it| headers.contains_key(it));
    let mut decoder = None;
    if let Some(scrub) = &scrub {
        if !body.is_end_stream() {
            decoder = Decoder::of(headers).ok()?;
        }
        let names = headers
            .keys()
            .filter(|it| scrub.whole(it.as_ref()).is_some());
        let mut dropped = Vec::from_iter(names.cloned());
        if decoder.is_some() {
            dropped.extend([CONTENT_ENCODING, CONTENT_LENGTH, TRANSFER_ENCODING]);
        }
        dropped
            .into_iter()
            .for_each(|name| drop(headers.remove(name)));
        for value in headers.values_mut() {
            if let Some(clean) = scrub.whole(value.as_bytes()) {
                *value = HeaderValue::try_from(clean).ok()?;
            }
        }
        head.extensions.remove::<ReasonPhrase>();
    }
    let passed = Passed {
        has_ended: body.is_end_stream(),
        body,
        has_no_length,
        decoder,
        undecoded: Bytes::new(),
        has_begun: false,
        scrub,
    };
    Some(Response::from_parts(head, Reply::Passed(passed.into())))
}

/// Many servers end TLS without a word, and their clients take that for a proper end.
pub(super) fn is_curt_end(error: &(dyn Error + 'static)) -> bool {
    let mut causes = std::iter::successors(Some(error), |it| (*it).source());
    let is_end = |it: &io::Error| it.kind() == ErrorKind::UnexpectedEof;
    causes.any(|it| it.downcast_ref().is_some_and(is_end))
}

impl Passed {
    /// The next piece as the server meant it, which may be empty.
    fn poll_plain(&mut self, context: &mut Context<'_>) -> Poll<io::Result<Bytes>> {
        if let Some(decoder) = self.decoder.as_mut().filter(|_| !self.undecoded.is_empty()) {
            return Poll::Ready(decoder.step(&mut self.undecoded).map(Into::into));
        }
        let piece = match ready!(Pin::new(&mut self.body).poll_frame(context)) {
            // Trailers are dropped.
            Some(Ok(frame)) => frame.into_data().unwrap_or_default(),
            Some(Err(error)) if !(self.has_no_length && is_curt_end(&error)) => {
                return Poll::Ready(Err(io::Error::other(error)));
            }
            _ => {
                self.has_ended = true;
                let decoder = self.decoder.take().filter(|_| self.has_begun);
                let rest = decoder.map(Decoder::finish).transpose();
                return Poll::Ready(rest.map(|it| it.unwrap_or_default().into()));
            }
        };
        self.has_begun |= !piece.is_empty();
        Poll::Ready(Ok(match self.decoder {
            Some(_) => mem::replace(&mut self.undecoded, piece),
            None => piece,
        }))
    }
}

impl Body for Reply {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let passed = match self.get_mut() {
            Self::Own(text) => {
                return Poll::Ready(text.take().map(|it| Ok(Frame::data(it.into()))));
            }
            Self::Passed(passed) => passed,
        };
        while !passed.has_ended {
            let piece = ready!(passed.poll_plain(context))?;
            let clean = (passed.scrub.as_mut()).and_then(|it| it.piece(&piece, passed.has_ended));
            let piece = clean.map_or(piece, Into::into);
            if !piece.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(piece))));
            }
        }
        Poll::Ready(None)
    }

    fn is_end_stream(&self) -> bool {
        matches!(self, Self::Passed(it) if it.has_ended)
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Own(text) => SizeHint::with_exact(text.as_ref().map_or(0, String::len) as u64),
            Self::Passed(_) => SizeHint::default(),
        }
    }
}
