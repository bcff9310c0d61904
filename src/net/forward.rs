//! Plain HTTP through a proxy that gives no tunnel for it, as a stock Squid does not. A proxy goes
//! wherever a request says, so it never gets the client's own bytes: one request is written anew,
//! for the host that was allowed, and whatever follows that request is dropped.

use std::mem;

use httparse::{EMPTY_HEADER, Header, Status};

const LONGEST_HEAD: usize = 64 << 10;
const MOST_HEADERS: usize = 256;
/// These speak to the proxy, or are written anew.
const WITHHELD: [&str; 9] = [
    "connection",
    "content-length",
    "host",
    "keep-alive",
    "max-forwards",
    "proxy-authorization",
    "proxy-connection",
    "transfer-encoding",
    "upgrade",
];

/// What it takes to ask one proxy for one host's pages.
#[derive(Debug, Clone)]
pub(crate) struct Forwarding {
    /// The host, with its port unless that is 80.
    pub(super) authority: String,
    /// The whole header line, or nothing.
    pub(super) login: String,
    /// How a message about a failure starts.
    pub(super) failure: String,
}

/// Rewrites one direction of a forwarded connection.
#[derive(Debug)]
pub(crate) struct Rewriter {
    forwarding: Forwarding,
    stage: Stage,
    pending: Vec<u8>,
}

/// What comes next.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Stage {
    RequestHead,
    Body(u64),
    ChunkSize,
    /// With no bytes left, its line end is due.
    Chunk(u64),
    Surplus,
    ResponseHead,
    ResponseBody,
}

/// How many bytes were used, and what follows them. `None` if more are needed.
type Parsed = Result<Option<(usize, Stage)>, String>;

pub(super) fn starts_like_a_request(bytes: &[u8]) -> bool {
    let mut headers = [EMPTY_HEADER; MOST_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    request.parse(bytes).is_ok() && request.method.is_some_and(is_forwarded)
}

/// The proxy itself answers TRACE, with the request and so with the login.
fn is_forwarded(method: &str) -> bool {
    let is_plain = |it: u8| it.is_ascii_uppercase() || it == b'-';
    method.bytes().all(is_plain) && !matches!(method, "CONNECT" | "TRACE")
}

impl Forwarding {
    pub(crate) fn request(&self) -> Rewriter {
        self.rewriter(Stage::RequestHead)
    }

    pub(super) fn response(&self) -> Rewriter {
        self.rewriter(Stage::ResponseHead)
    }

    fn rewriter(&self, stage: Stage) -> Rewriter {
        Rewriter {
            forwarding: self.clone(),
            stage,
            pending: Vec::new(),
        }
    }

    fn request_head(&self, bytes: &[u8], out: &mut Vec<u8>) -> Parsed {
        let mut headers = [EMPTY_HEADER; MOST_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        let parsed = request.parse(bytes);
        let Status::Complete(used) =
            parsed.map_err(|_| "it gives no tunnel, and this is not HTTP")?
        else {
            return Ok(None);
        };
        let (method, target) = (request.method.unwrap_or(""), request.path.unwrap_or(""));
        let path = match target.strip_prefix("http://") {
            Some(rest) => rest.find('/').map_or("/", |start| &rest[start..]),
            None => target,
        };
        if !is_forwarded(method) || !path.starts_with('/') {
            return Err("it gives no tunnel, which this kind of request needs".into());
        }
        let minor = request.version.unwrap_or(0);
        let (framing, next) = framing(request.headers, minor)?;
        let (authority, login) = (&self.authority, &self.login);
        let start = format!(
            "{method} http://{authority}{path} HTTP/1.{minor}\r\nHost: {authority}\r\n\
             Connection: close\r\n{login}{framing}"
        );
        out.extend(start.as_bytes());
        for header in &*request.headers {
            if !WITHHELD.iter().any(|name| is_named(header, name)) {
                out.extend([header.name.as_bytes(), b": ", header.value, b"\r\n"].concat());
            }
        }
        out.extend(b"\r\n");
        Ok(Some((used, next)))
    }

    fn response_head(&self, bytes: &[u8], out: &mut Vec<u8>) -> Parsed {
        let mut headers = [EMPTY_HEADER; MOST_HEADERS];
        let mut response = httparse::Response::new(&mut headers);
        let parsed = response.parse(bytes);
        let Status::Complete(used) = parsed.map_err(|_| "its answer is not HTTP")? else {
            return Ok(None);
        };
        let status = response.code.unwrap_or(0);
        // Squid's own error pages can quote the request, and so the login.
        let is_squids = (response.headers.iter()).any(|it| is_named(it, "x-squid-error"));
        if status == 407 || is_squids && !self.login.is_empty() {
            return Err(super::proxy::declined(status));
        }
        out.extend(&bytes[..used]);
        Ok(Some(match status {
            ..200 => (used, Stage::ResponseHead),
            _ => (used, Stage::ResponseBody),
        }))
    }
}

pub(super) fn is_named(header: &Header, name: &str) -> bool {
    header.name.eq_ignore_ascii_case(name)
}

/// The header line that says where the body ends. A request that could be read in two ways is
/// refused.
fn framing(headers: &[Header], minor_version: u8) -> Result<(String, Stage), &'static str> {
    const UNCLEAR: &str = "the length of the request is unclear";
    let mut found = (headers.iter())
        .filter(|it| is_named(it, "content-length") || is_named(it, "transfer-encoding"));
    match (found.next(), found.next()) {
        (None, _) => Ok((String::new(), Stage::Surplus)),
        (Some(header), None) if is_named(header, "content-length") => {
            let length = String::from_utf8_lossy(header.value).parse();
            let length = length.map_err(|_| UNCLEAR)?;
            Ok((format!("Content-Length: {length}\r\n"), Stage::Body(length)))
        }
        (Some(header), None)
            if header.value.eq_ignore_ascii_case(b"chunked") && minor_version > 0 =>
        {
            Ok(("Transfer-Encoding: chunked\r\n".into(), Stage::ChunkSize))
        }
        _ => Err(UNCLEAR),
    }
}

impl Rewriter {
    /// Takes the next bytes, and returns those to pass on. An error is the line for the user.
    pub(crate) fn rewrite(&mut self, bytes: &[u8]) -> Result<Vec<u8>, String> {
        let mut pending = mem::take(&mut self.pending);
        pending.extend(bytes);
        let (mut rest, mut out) = (&pending[..], Vec::new());
        while !rest.is_empty() {
            let step = match self.step(rest, &mut out) {
                Ok(None) if rest.len() > LONGEST_HEAD => Err("a head is over 64 KiB".into()),
                step => step,
            };
            match step.map_err(|why| format!("{}: {why}", self.forwarding.failure))? {
                Some((used, next)) => (rest, self.stage) = (&rest[used..], next),
                None => break,
            }
        }
        self.pending = rest.into();
        Ok(out)
    }

    /// Whether all further bytes pass as they are.
    pub(super) fn is_finished(&self) -> bool {
        self.stage == Stage::ResponseBody
    }

    pub(super) fn holds_bytes(&self) -> bool {
        !self.pending.is_empty()
    }

    fn step(&self, bytes: &[u8], out: &mut Vec<u8>) -> Parsed {
        const MALFORMED: &str = "a chunk of the request is malformed";
        Ok(Some(match self.stage {
            Stage::RequestHead => return self.forwarding.request_head(bytes, out),
            Stage::ResponseHead => return self.forwarding.response_head(bytes, out),
            Stage::Surplus | Stage::Body(0) => (bytes.len(), Stage::Surplus),
            Stage::ResponseBody => (copy(bytes, u64::MAX, out), Stage::ResponseBody),
            Stage::Body(left) => {
                let used = copy(bytes, left, out);
                (used, Stage::Body(left - used as u64))
            }
            Stage::ChunkSize => match httparse::parse_chunk_size(bytes).map_err(|_| MALFORMED)? {
                Status::Partial => return Ok(None),
                Status::Complete((used, 0)) => {
                    out.extend(b"0\r\n\r\n");
                    (used, Stage::Surplus)
                }
                Status::Complete((used, size)) => {
                    out.extend(format!("{size:x}\r\n").as_bytes());
                    (used, Stage::Chunk(size))
                }
            },
            Stage::Chunk(0) => match bytes {
                [b'\r'] => return Ok(None),
                [b'\r', b'\n', ..] => (copy(bytes, 2, out), Stage::ChunkSize),
                _ => return Err(MALFORMED.into()),
            },
            Stage::Chunk(left) => {
                let used = copy(bytes, left, out);
                (used, Stage::Chunk(left - used as u64))
            }
        }))
    }
}

fn copy(bytes: &[u8], most: u64, out: &mut Vec<u8>) -> usize {
    let count = most.min(bytes.len() as u64) as usize;
    out.extend(&bytes[..count]);
    count
}
