//! Plain HTTP through a proxy that gives no tunnel for it, as a stock Squid does not. A proxy goes
//! wherever a request says, so it never gets the client's own bytes: one request is written anew,
//! for the host that was allowed, and whatever follows that request is dropped.

use std::mem;

use httparse::{EMPTY_HEADER, Status};

use super::framing::{Body, is_named};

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
    /// The value of `Proxy-Authorization`.
    pub(super) login: Option<String>,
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
    Body(Body),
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

pub(super) fn login_line(login: Option<&str>) -> String {
    login.map_or(String::new(), |it| format!("Proxy-Authorization: {it}\r\n"))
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

    /// Squid's own error pages can quote the request, and so the login.
    pub(super) fn check_answer(&self, status: u16, is_squids: bool) -> Result<(), String> {
        match status == 407 || is_squids && self.login.is_some() {
            true => Err(super::proxy::declined(status)),
            false => Ok(()),
        }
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
        let body = Body::of(request.headers, minor > 0)?;
        let framing = match body {
            Some(Body::Bytes(length)) => format!("Content-Length: {length}\r\n"),
            Some(_) => "Transfer-Encoding: chunked\r\n".into(),
            None => String::new(),
        };
        let (authority, login) = (&self.authority, login_line(self.login.as_deref()));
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
        Ok(Some((used, body.map_or(Stage::Surplus, Stage::Body))))
    }

    fn response_head(&self, bytes: &[u8], out: &mut Vec<u8>) -> Parsed {
        let mut headers = [EMPTY_HEADER; MOST_HEADERS];
        let mut response = httparse::Response::new(&mut headers);
        let parsed = response.parse(bytes);
        let Status::Complete(used) = parsed.map_err(|_| "its answer is not HTTP")? else {
            return Ok(None);
        };
        let status = response.code.unwrap_or(0);
        let is_squids = (response.headers.iter()).any(|it| is_named(it, "x-squid-error"));
        self.check_answer(status, is_squids)?;
        out.extend(&bytes[..used]);
        Ok(Some(match status {
            ..200 => (used, Stage::ResponseHead),
            _ => (used, Stage::ResponseBody),
        }))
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
        Ok(Some(match self.stage {
            Stage::RequestHead => return self.forwarding.request_head(bytes, out),
            Stage::ResponseHead => return self.forwarding.response_head(bytes, out),
            Stage::Surplus => (bytes.len(), Stage::Surplus),
            Stage::ResponseBody => {
                out.extend(bytes);
                (bytes.len(), Stage::ResponseBody)
            }
            Stage::Body(body) => match body.step(bytes, out)? {
                Some((used, rest)) => (used, rest.map_or(Stage::Surplus, Stage::Body)),
                None => return Ok(None),
            },
        }))
    }
}
