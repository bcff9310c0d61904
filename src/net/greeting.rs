//! Reads a TLS hello or the head of an HTTP request, for the host that it asks for. Many sites
//! share one address, so that must be the host that was allowed.

use httparse::{EMPTY_HEADER, Status};

use super::framing::{Body, is_named};

/// The longest greeting that is held back. Browsers' hellos and request heads are far shorter.
const LONGEST: usize = 64 * 1024;
const MOST_HEADERS: usize = 1024;
pub(super) const TLS_HANDSHAKE: u8 = 22;
const METHODS: [&str; 9] = [
    "GET ", "HEAD ", "POST ", "PUT ", "DELETE ", "CONNECT ", "OPTIONS ", "TRACE ", "PATCH ",
];

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Inspection {
    NeedMore,
    /// It is no request yet, and other protocols must not wait for the end of the line.
    Undecided,
    /// It is TLS for this host, or no HTTP/1.
    Pass,
    /// A request for this host, whose head has this many bytes.
    Request(usize, Option<Body>),
    /// Why, as a sentence that is safe to print.
    Refuse(String),
}

#[derive(Debug)]
pub(crate) struct Inspector {
    allowed: String,
}

impl Inspector {
    pub(crate) fn new(name: &str) -> Self {
        Self {
            allowed: name.strip_suffix('.').unwrap_or(name).to_ascii_lowercase(),
        }
    }

    pub(crate) fn inspect(&self, client_bytes_so_far: &[u8]) -> Inspection {
        let bytes = &client_bytes_so_far[..client_bytes_so_far.len().min(LONGEST)];
        let verdict = match bytes {
            [TLS_HANDSHAKE] | [TLS_HANDSHAKE, 3, ..] => self.tls(bytes),
            _ => self.http(bytes),
        };
        match verdict {
            Inspection::NeedMore if bytes.len() == LONGEST => {
                Inspection::Refuse(self.unreadable("overlong greeting"))
            }
            Inspection::Undecided if bytes.len() == LONGEST => Inspection::Pass,
            verdict => verdict,
        }
    }

    fn tls(&self, mut records: &[u8]) -> Inspection {
        let mut handshake = Vec::new();
        loop {
            let Some(header) = records.split_off(..3) else {
                return Inspection::NeedMore;
            };
            if header[0] != TLS_HANDSHAKE {
                return Inspection::Refuse(self.unreadable("malformed TLS hello"));
            }
            let Some(fragment) = field(&mut records, 2) else {
                return Inspection::NeedMore;
            };
            handshake.extend_from_slice(fragment);
            if let Some((&kind, mut rest)) = handshake.split_first()
                && let Some(hello) = field(&mut rest, 3)
            {
                return match server_names(hello).filter(|_| kind == 1) {
                    Some(names) => self.compare("TLS server name", names, Inspection::Pass),
                    None => Inspection::Refuse(self.unreadable("malformed TLS hello")),
                };
            }
        }
    }

    fn http(&self, all: &[u8]) -> Inspection {
        // Servers skip empty lines before a request.
        let bytes = all.trim_ascii_start();
        // Servers take request lines that httparse does not, and those must not pass unread.
        let mut lines = bytes.split_inclusive(|&byte| byte == b'\n');
        let first = lines.next().unwrap_or_default();
        if !first.ends_with(b"\n") {
            return match may_start_request(first) {
                true => Inspection::NeedMore,
                false if first[0].is_ascii_graphic() => Inspection::Undecided,
                false => Inspection::Pass,
            };
        }
        let words = first.split(u8::is_ascii_whitespace);
        let words: Vec<_> = words.filter(|word| !word.is_empty()).collect();
        let [method, target, .., version] = words[..] else {
            return Inspection::Pass;
        };
        if !starts_with(version, b"HTTP/") || words == [&b"PRI"[..], b"*", b"HTTP/2.0"] {
            return Inspection::Pass;
        }
        let mut hosts = Vec::new();
        if method == b"CONNECT" {
            hosts.push(without_port(target));
        } else if !target.starts_with(b"/")
            && let Some(scheme) = target.windows(3).position(|three| three == b"://")
        {
            let mut parts = target[scheme + 3..].split(|byte| b"/?#".contains(byte));
            hosts.extend(parts.next().map(without_port));
        }
        let lines = lines.filter(|line| line.ends_with(b"\n"));
        let (count, length) = lines.fold((0, 0), |sum, line| (sum.0 + 1, sum.1 + line.len()));
        let mut room = vec![EMPTY_HEADER; MOST_HEADERS.min(count)];
        match httparse::parse_headers(&bytes[first.len()..][..length], &mut room) {
            Ok(Status::Partial) => Inspection::NeedMore,
            Ok(Status::Complete((used, headers))) => {
                let named = headers.iter().filter(|it| is_named(it, "host"));
                hosts.extend(named.map(|it| without_port(it.value)));
                let length = all.len() - bytes.len() + first.len() + used;
                match Body::of(headers, !version.ends_with(b".0")) {
                    Ok(body) => self.compare("HTTP host", hosts, Inspection::Request(length, body)),
                    Err(_) => Inspection::Refuse(self.unreadable("HTTP request of unclear length")),
                }
            }
            // Servers differ on what a folded or broken header means.
            Err(_) => Inspection::Refuse(self.unreadable("malformed HTTP head")),
        }
    }

    fn compare(&self, what: &str, names: Vec<&[u8]>, if_same: Inspection) -> Inspection {
        let allowed = &self.allowed;
        let differs = |name: &&[u8]| {
            let name = name.strip_suffix(b".").unwrap_or(name);
            !name.eq_ignore_ascii_case(allowed.as_bytes())
        };
        let Some(name) = names.into_iter().find(differs) else {
            return if_same;
        };
        let name = name[..name.len().min(253)].escape_ascii();
        Inspection::Refuse(format!(
            "the {what} \"{name}\" differs from {allowed}, which the program connected to"
        ))
    }

    pub(super) fn unreadable(&self, what: &str) -> String {
        format!("the {what} sent to {} can't be checked", self.allowed)
    }
}

/// Takes a field that starts with its own length, in `width` bytes.
fn field<'a>(bytes: &mut &'a [u8], width: usize) -> Option<&'a [u8]> {
    let digits = bytes.split_off(..width)?.iter();
    let length = digits.fold(0, |sum, &byte| sum << 8 | usize::from(byte));
    bytes.split_off(..length)
}

/// Every server name in a ClientHello (RFC 8446, 4.1.2), since servers differ on which counts.
fn server_names(mut hello: &[u8]) -> Option<Vec<&[u8]>> {
    let _version_and_random = hello.split_off(..34)?;
    let _session = field(&mut hello, 1)?;
    let _ciphers = field(&mut hello, 2)?;
    let _compression = field(&mut hello, 1)?;
    let mut extensions = match hello {
        [] => hello,
        _ => field(&mut hello, 2)?,
    };
    let mut names = Vec::new();
    while !extensions.is_empty() {
        let kind = extensions.split_off(..2)?;
        let mut body = field(&mut extensions, 2)?;
        if kind == [0, 0] {
            let mut list = field(&mut body, 2)?;
            while list.split_off_first().is_some() {
                names.push(field(&mut list, 2)?);
            }
        }
    }
    Some(names)
}

fn may_start_request(line: &[u8]) -> bool {
    let known =
        |method: &&str| method.as_bytes().starts_with(line) || line.starts_with(method.as_bytes());
    let mut words = line.splitn(2, |&byte| byte == b' ');
    let is_method = |word: &[u8]| word.iter().all(u8::is_ascii_uppercase);
    let is_target = |word: &[u8]| word.starts_with(b"/") || starts_with(word, b"http");
    let looks_right = words.next().is_some_and(is_method) && words.next().is_some_and(is_target);
    let is_text = |byte: &u8| !byte.is_ascii_control() || byte.is_ascii_whitespace();
    line.iter().all(is_text) && (METHODS.iter().any(known) || looks_right)
}

fn starts_with(word: &[u8], start: &[u8]) -> bool {
    word.get(..start.len())
        .is_some_and(|own| own.eq_ignore_ascii_case(start))
}

fn without_port(authority: &[u8]) -> &[u8] {
    match authority.iter().rposition(|byte| !byte.is_ascii_digit()) {
        Some(colon) if authority[colon] == b':' => &authority[..colon],
        _ => authority,
    }
}
