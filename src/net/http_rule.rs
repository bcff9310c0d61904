//! One `--allow-http`, and the forms in which a path is judged.

use std::{fmt, str::FromStr};

use launch::spec::HostRule;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode, percent_encode};
use serde::{Deserialize, Serialize};

/// In its normal form. Both readings must fit one message to the supervisor.
const LONGEST_PATH: usize = 3072;
/// What no path has as it is. With the percent sign, these keep a reading from being read again.
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'\\').add(b'%');
/// As often as a chain of proxies may decode a path.
const DECODINGS: usize = 4;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct HttpRule {
    /// None stands for all.
    pub(crate) methods: Vec<String>,
    pub(crate) host: HostRule,
    /// A `*` at its end stands for anything, and one elsewhere for anything but a slash.
    pub(crate) path: String,
}

impl FromStr for HttpRule {
    type Err = String;

    #[inline(never)]
    fn from_str(text: &str) -> Result<Self, String> {
        read(text.trim()).map_err(|why| format!("--allow-http {text:?}: {why}"))
    }
}

fn read(text: &str) -> Result<HttpRule, String> {
    let (methods, place) = text.rsplit_once(' ').unwrap_or(("", text));
    let methods = methods.split([',', ' ']).filter(|it| !it.is_empty());
    let methods = Vec::from_iter(methods.map(str::to_ascii_uppercase));
    let is_method = |it: &String| it.bytes().all(|it| it.is_ascii_uppercase() || it == b'-');
    if !methods.iter().all(is_method) {
        return Err("write it as in 'GET,HEAD example.com/docs/*'".into());
    }
    if let Some((_, rest)) = place.split_once("://") {
        return Err(format!("leave out the scheme, as in {rest:?}"));
    }
    let Some(start) = place.find('/') else {
        return Err(format!("add a path, as in \"{place}/*\""));
    };
    let (host, path) = place.split_at(start);
    if path.contains(['?', '#']) {
        return Err("a rule judges the path alone; leave out the query".into());
    }
    let host: HostRule = host.parse()?;
    host.check().map_err(|error| error.to_string())?;
    // With nothing on either side, a second star would only cost time.
    let path = normal(path.replace("**", "*").as_bytes())?;
    readings(&path)?;
    Ok(HttpRule {
        methods,
        host,
        path,
    })
}

impl fmt::Display for HttpRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let gap = if self.methods.is_empty() { "" } else { " " };
        let methods = self.methods.join(",");
        write!(f, "{methods}{gap}{}{}", self.host, self.path)
    }
}

impl HttpRule {
    /// `readings` are those of one path. The host is for the caller to check.
    pub(crate) fn allows(&self, method: &str, readings: &[String]) -> bool {
        let own = self::readings(&self.path).unwrap_or_default();
        let both = [
            (own.first(), readings.first()),
            (own.last(), readings.last()),
        ];
        (self.methods.is_empty() || self.methods.iter().any(|it| it == method))
            && (both.iter()).all(|it| it.0.zip(it.1).is_some_and(|it| matches(it.0, it.1)))
    }
}

fn matches(pattern: &str, path: &str) -> bool {
    let mut segments = path.split('/');
    let mut is_next = |wanted| segments.next().is_some_and(|it| matches_part(wanted, it));
    pattern.split('/').all(&mut is_next) && (pattern.ends_with('*') || segments.next().is_none())
}

fn matches_part(pattern: &str, segment: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else {
        return pattern == segment;
    };
    let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = segment.strip_prefix(start);
    let between = between.and_then(|it| it.strip_suffix(end));
    let after = |text, part| str::split_once(text, part).map(|it| it.1);
    between.is_some_and(|it| middle.split('*').try_fold(it, after).is_some())
}

/// The path in its normal form, and then as the most lenient server reads it, if that differs. An
/// error says what is ambiguous.
pub(crate) fn readings(path: &str) -> Result<Vec<String>, &'static str> {
    let strict = normal(path.as_bytes())?;
    let mut bytes = strict.clone().into_bytes();
    for _ in 0..DECODINGS {
        bytes = percent_decode(&bytes).collect();
    }
    let is_decoded = percent_decode(&bytes).eq(bytes.iter().copied());
    let text = (String::from_utf8(bytes).ok())
        .filter(|it| is_decoded && !it.contains('\0'))
        .ok_or("its path has escapes that stand for no text")?;
    let is_dots = |part: &str| part.starts_with('.') && part.trim_matches(['.', ' ']).is_empty();
    let segments = text.split(['/', '\\']);
    if (segments.flat_map(|it| it.split([';', '?', '#', '\t', '\r', '\n']).next())).any(is_dots) {
        return Err("its path has a segment of dots");
    }
    let mut lenient = String::new();
    let before_query = text.split(['?', '#']).next().unwrap_or_default();
    for segment in before_query.split(['/', '\\']) {
        if !lenient.ends_with('/') {
            lenient.push('/');
        }
        let name = segment.split(';').next().unwrap_or_default();
        lenient.extend(percent_encode(name.as_bytes(), ESCAPED));
    }
    let mut both = vec![strict, lenient];
    both.dedup();
    Ok(both)
}

/// As in RFC 3986, section 6.2.2: escapes have capital letters, and needless ones are undone.
fn normal(mut path: &[u8]) -> Result<String, &'static str> {
    let mut text = String::new();
    if !path.starts_with(b"/") {
        return Err("its path does not start with a slash");
    }
    while let Some(&first) = path.split_off_first() {
        let digit = |it: u8| char::from(it).to_digit(16).map(|it| it as u8);
        let (byte, is_plain) = match (first, path) {
            (b'%', [high, low, rest @ ..]) if digit(*high).and(digit(*low)).is_some() => {
                let byte = digit(*high).unwrap_or(0) << 4 | digit(*low).unwrap_or(0);
                path = rest;
                (
                    byte,
                    byte.is_ascii_alphanumeric() || b"-._~".contains(&byte),
                )
            }
            (b'%', _) => return Err("its path has a percent sign that starts no escape"),
            (byte, _) => (byte, byte.is_ascii_graphic() && !b"\"\\".contains(&byte)),
        };
        match is_plain {
            true => text.push(byte.into()),
            false => text.push_str(percent_encoding::percent_encode_byte(byte)),
        }
        if text.len() > LONGEST_PATH {
            return Err("its path is longer than 3072 characters");
        }
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz::dice::Dice;

    fn allows(rule: &str, request: &str) -> Option<bool> {
        let (method, path) = request.split_once(' ').unwrap();
        let rule: HttpRule = rule.parse().unwrap();
        Some(rule.allows(method, &readings(path).ok()?))
    }

    #[test]
    fn a_request_passes_if_both_readings_of_its_path_match() {
        for (rule, request, verdict) in [
            ("get, head a.org/x/*", "HEAD /x/a/b", Some(true)),
            ("GET a.org/x/*", "GET /%78/", Some(true)),
            ("GET a.org/x/*", "GET /x/@a%2fb", Some(true)),
            ("GET a.org/x/*", "get /x/a", Some(false)),
            ("a.org/x/*", "PUT /x", Some(false)),
            ("a.org/x/*", "PUT /xy/a", Some(false)),
            ("a.org/x/*", "PUT /X/a", Some(false)),
            ("a.org/x/*", "PUT /x%2fa", Some(false)),
            ("a.org/x/*", "PUT //x/a", Some(false)),
            ("a.org/x", "PUT /x/", Some(false)),
            ("a.org/*/log", "GET /a/log", Some(true)),
            ("a.org/*/log", "GET /a/b/log", Some(false)),
            ("a.org/*/log", "GET /a%2Fb/log", Some(false)),
            ("a.org/*/log", "GET /a%5cb/log", Some(false)),
            ("a.org/*/log", "GET /drop%3F/log", Some(false)),
            ("a.org/*/log", "GET //log", Some(false)),
            ("a.org/*.whl", "GET /a.whl", Some(true)),
            ("a.org/*.whl", "GET /drop;.whl", Some(false)),
            ("a.org/a*b*a", "GET /aba", Some(true)),
            ("a.org/a*a", "GET /a", Some(false)),
            ("a.org/p/a%2fb/*", "GET /p/a%2Fb/c", Some(true)),
            ("a.org/é", "GET /%c3%a9", Some(true)),
            ("a.org/x/*", "GET /x/.well-known/a..b", Some(true)),
            ("a.org/x/*", "GET /x/../y", None),
            ("a.org/x/*", "GET /x/%2e%2E/y", None),
            ("a.org/x/*", "GET /x/%252e%252e%252fy", None),
            ("a.org/x/*", "GET /x/..;/y", None),
            ("a.org/x/*", "GET /x/a\\..\\..\\y", None),
            ("a.org/x/*", "GET /x/%c0%ae%c0%ae/y", None),
            ("a.org/x/*", "GET /x/%u002e%u002e/y", None),
            ("a.org/x/*", "GET /x/a%00", None),
        ] {
            assert_eq!(allows(rule, request), verdict, "{rule}: {request}");
        }
    }

    #[test]
    fn a_wrong_rule_says_what_to_write() {
        for (text, advice) in [
            ("a.org", "\"a.org/*\""),
            ("GET https://a.org/x", "\"a.org/x\""),
            ("a.org/x?y=1", "query"),
            ("a.org/x GET", "GET,HEAD"),
            ("a.org/../x", "dots"),
            ("localhost/x", "port"),
        ] {
            let message = text.parse::<HttpRule>().unwrap_err();
            assert!(message.contains(advice), "{message}");
        }
    }

    #[test]
    fn no_path_that_a_rule_allows_leaves_its_folder_however_often_it_is_decoded() {
        let pieces = "/ / / . .. x %2e %2f %25 2e 2f %5c \\ ; %3f %20 é %".split(' ');
        let (pieces, mut dice, mut allowed) = (Vec::from_iter(pieces), Dice::new(), 0);
        let rule: HttpRule = "a.org/x/*".parse().unwrap();
        for _ in 0..20_000 {
            let tail = String::from_iter((0..dice.below(7)).map(|_| dice.pick(&pieces)));
            let path = format!("/x{tail}");
            if let Ok(own) = format!("GET a.org{path}").parse::<HttpRule>() {
                assert_eq!(own.to_string().parse(), Ok(own));
            }
            let Ok(read) = readings(&path) else { continue };
            assert_eq!(readings(&read[0]).as_ref(), Ok(&read), "{path}");
            if rule.allows("GET", &read) {
                allowed += 1;
                let mut bytes = path.clone().into_bytes();
                for _ in 0..6 {
                    let mut segments = bytes.split(|it| b"/\\".contains(it));
                    assert!(bytes.starts_with(b"/x/") && !segments.any(|it| it == b".."));
                    bytes = percent_decode(&bytes).collect();
                }
            }
        }
        assert!(allowed > 500, "{allowed}");
    }
}
