//! Puts a secret in the place of its placeholder: in a request's headers, Basic logins and query.
//! Never in its body, which a host is meant to store and to hand back.

use base64::{Engine, engine::general_purpose::STANDARD};
use hyper::{
    header::{AUTHORIZATION, HOST, HeaderValue},
    http::request::Parts,
};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::net::secrets::Key;

const IN_QUERY: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~');

pub(super) fn for_query(text: &str) -> String {
    utf8_percent_encode(text, IN_QUERY).to_string()
}

/// Says whether the request had the placeholder.
pub(super) fn swap(head: &mut Parts, key: &Key) -> bool {
    let replaced = |text: &[u8], value: &str| {
        let text = str::from_utf8(text).ok()?;
        (text.contains(&key.placeholder)).then(|| text.replace(&key.placeholder, value))
    };
    let in_login = |text: &[u8]| {
        let (scheme, login) = text.split_at_checked("basic ".len())?;
        let login = scheme.eq_ignore_ascii_case(b"basic ").then_some(login)?;
        let login = replaced(&STANDARD.decode(login.trim_ascii()).ok()?, &key.value)?;
        Some(format!("Basic {}", STANDARD.encode(login)))
    };
    let mut had_it = false;
    for (name, value) in head.headers.iter_mut().filter(|it| it.0 != HOST) {
        let login = (name == AUTHORIZATION).then(|| in_login(value.as_bytes()));
        let text = (login.flatten()).or_else(|| replaced(value.as_bytes(), &key.value));
        if let Some(Ok(new)) = text.map(HeaderValue::try_from) {
            (*value, had_it) = (new, true);
        }
    }
    let query = (head.uri.query()).and_then(|it| replaced(it.as_bytes(), &for_query(&key.value)));
    if let Some(Ok(uri)) = query.map(|query| format!("{}?{query}", head.uri.path()).try_into()) {
        (head.uri, had_it) = (uri, true);
    }
    had_it
}
