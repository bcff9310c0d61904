//! Refuses a request that a server could take for another than the one that is judged, and takes
//! from the rest what only speaks to the next hop.

use hyper::{
    HeaderMap, Method, Uri, Version,
    header::{
        CONNECTION, CONTENT_LENGTH, EXPECT, HOST, HeaderName, HeaderValue, PROXY_AUTHORIZATION,
        SEC_WEBSOCKET_EXTENSIONS, TE, TRAILER, TRANSFER_ENCODING, UPGRADE,
    },
    http::request::Parts,
};
use launch::is_among;

use crate::net::endpoint::Endpoint;

const LONGEST_METHOD: usize = 32;
/// Frameworks take these in place of the request's own host, and may then lead a client there.
const OTHER_HOST: &str =
    "forwarded x-forwarded-host x-forwarded-server x-host x-http-host-override";
/// And these in place of its method or path. Some read `_` for `-`.
const OTHER_REQUEST: &str = "x-http-method x-http-method-override x-method-override x-original-url \
    x-original-uri x-rewrite-url";

/// An error says what is wrong with it.
pub(super) fn check(head: &Parts, target: &Endpoint) -> Result<(), String> {
    let (method, headers) = (head.method.as_str(), &head.headers);
    let is_plain = method
        .bytes()
        .all(|it| it.is_ascii_uppercase() || it == b'-');
    // The last two have the request sent back.
    if !is_plain
        || method.len() > LONGEST_METHOD
        || is_among("CONNECT TRACE TRACK", method.as_bytes())
    {
        return Err("its method is not passed on".into());
    }
    let hosts = Vec::from_iter(headers.get_all(HOST).iter().map(HeaderValue::as_bytes));
    let in_uri = head.uri.authority().map(|it| it.as_str().as_bytes());
    if hosts.len() > 1 || !hosts.into_iter().chain(in_uri).all(|it| names(it, target)) {
        return Err("it names another host, or more than one".into());
    }
    let codings = Vec::from_iter(headers.get_all(TRANSFER_ENCODING));
    match codings[..] {
        [] => {}
        [only] if is(only, "chunked") && !headers.contains_key(CONTENT_LENGTH) => {}
        _ => return Err("its length is unclear".into()),
    }
    if let Some(name) = headers.keys().find(|it| is_listed(OTHER_HOST, it)) {
        return Err(format!("its header {name} may stand for another host"));
    }
    Ok(())
}

/// What would have a server act on another method or path. That only matters where those are judged.
pub(super) fn disguise(head: &Parts) -> Option<String> {
    let mut keys = head.uri.query().unwrap_or_default().split(['&', ';']);
    let is_method = |pair: &str| {
        let key = percent_encoding::percent_decode_str(pair).take_while(|it| *it != b'=');
        is_among("_method $httpMethod", &Vec::from_iter(key))
    };
    let header = head.headers.keys().find(|it| is_listed(OTHER_REQUEST, it));
    let what = header.map(|name| format!("its header {name}"));
    let what = what.or_else(|| keys.any(is_method).then(|| "its query".into()))?;
    Some(format!("{what} stands for another method or path"))
}

fn is_listed(list: &str, name: &HeaderName) -> bool {
    is_among(list, name.as_str().replace('_', "-").as_bytes())
}

pub(super) fn is(value: &HeaderValue, word: &str) -> bool {
    value.as_bytes().eq_ignore_ascii_case(word.as_bytes())
}

pub(super) fn is_websocket(headers: &HeaderMap) -> bool {
    headers.get(UPGRADE).is_some_and(|it| is(it, "websocket"))
}

fn names(authority: &[u8], target: &Endpoint) -> bool {
    let port = format!(":{}", target.port);
    let host = authority.strip_suffix(port.as_bytes()).unwrap_or(authority);
    let host = host.strip_suffix(b".").unwrap_or(host);
    target.host.names().into_iter().any(|name| {
        let name = if name.contains(':') {
            format!("[{name}]")
        } else {
            name
        };
        host.eq_ignore_ascii_case(name.as_bytes())
    })
}

/// Makes a checked request one for the server. Says whether it asks for a WebSocket.
pub(super) fn tidy(head: &mut Parts, target: &Endpoint, has_body: bool) -> bool {
    let headers = &mut head.headers;
    let is_upgrade = is_websocket(headers) && head.method == Method::GET && !has_body;
    // An extension would compress the frames.
    for name in [
        CONNECTION,
        EXPECT,
        PROXY_AUTHORIZATION,
        SEC_WEBSOCKET_EXTENSIONS,
        TE,
        TRAILER,
        UPGRADE,
    ] {
        headers.remove(name);
    }
    if is_upgrade {
        headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
    } else if has_body && !matches!(head.method, Method::POST | Method::PUT | Method::PATCH) {
        // A server that expects no body would read it as the next request.
        headers.insert(CONNECTION, HeaderValue::from_static("close"));
    }
    if let (false, Ok(host)) = (headers.contains_key(HOST), target.to_string().try_into()) {
        headers.insert(HOST, host);
    }
    head.uri = (head.uri.path_and_query().cloned()).map_or_else(Uri::default, Uri::from);
    head.version = Version::HTTP_11;
    is_upgrade
}
