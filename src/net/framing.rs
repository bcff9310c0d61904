//! Where the body of a plain HTTP request ends, for those that pass it on without taking it apart.

use httparse::{EMPTY_HEADER, Header, Status};

const MOST_TRAILERS: usize = 64;

/// What is left of a body.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Body {
    Bytes(u64),
    ChunkSize,
    /// With no bytes left, its line end is due.
    Chunk(u64),
    Trailers,
}

pub(super) fn is_named(header: &Header, name: &str) -> bool {
    header.name.eq_ignore_ascii_case(name)
}

impl Body {
    /// A request that could be read in two ways is refused. Only HTTP/1.1 `has_chunks`.
    pub(super) fn of(headers: &[Header], has_chunks: bool) -> Result<Option<Self>, &'static str> {
        const UNCLEAR: &str = "the length of the request is unclear";
        let mut found = (headers.iter())
            .filter(|it| is_named(it, "content-length") || is_named(it, "transfer-encoding"));
        match (found.next(), found.next()) {
            (None, _) => Ok(None),
            (Some(header), None) if is_named(header, "content-length") => {
                let digits = String::from_utf8_lossy(header.value);
                let length = digits.parse().ok().filter(|_| !digits.starts_with('+'));
                Ok(Some(Self::Bytes(length.ok_or(UNCLEAR)?)))
            }
            (Some(header), None) if header.value.eq_ignore_ascii_case(b"chunked") && has_chunks => {
                Ok(Some(Self::ChunkSize))
            }
            _ => Err(UNCLEAR),
        }
    }

    /// Returns how many bytes it has used and what is left then, unless it needs more. The lines
    /// between chunks are written anew, as servers differ on odd ones.
    pub(super) fn step(
        self,
        bytes: &[u8],
        out: &mut Vec<u8>,
    ) -> Result<Option<(usize, Option<Self>)>, &'static str> {
        const MALFORMED: &str = "a chunk of the request is malformed";
        let mut copy = |most: u64| {
            let count = most.min(bytes.len() as u64);
            out.extend(&bytes[..count as usize]);
            (count as usize, most - count)
        };
        Ok(Some(match self {
            Self::Bytes(left) => match copy(left) {
                (used, 0) => (used, None),
                (used, left) => (used, Some(Self::Bytes(left))),
            },
            Self::Chunk(0) => match bytes {
                [b'\r'] => return Ok(None),
                [b'\r', b'\n', ..] => (copy(2).0, Some(Self::ChunkSize)),
                _ => return Err(MALFORMED),
            },
            Self::Chunk(left) => {
                let (used, left) = copy(left);
                (used, Some(Self::Chunk(left)))
            }
            Self::ChunkSize => match httparse::parse_chunk_size(bytes).map_err(|_| MALFORMED)? {
                Status::Partial => return Ok(None),
                Status::Complete((used, size)) => {
                    out.extend(format!("{size:x}\r\n").as_bytes());
                    let next = (size > 0).then_some(Self::Chunk(size));
                    (used, next.or(Some(Self::Trailers)))
                }
            },
            Self::Trailers => {
                let mut room = [EMPTY_HEADER; MOST_TRAILERS];
                let parsed = httparse::parse_headers(bytes, &mut room).map_err(|_| MALFORMED)?;
                let Status::Complete((used, trailers)) = parsed else {
                    return Ok(None);
                };
                for it in trailers.iter().filter(|it| !is_named(it, "host")) {
                    out.extend([it.name.as_bytes(), b": ", it.value, b"\r\n"].concat());
                }
                out.extend(b"\r\n");
                (used, None)
            }
        }))
    }
}
