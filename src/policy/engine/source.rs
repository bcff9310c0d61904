//! What `--policy` names: a file, or an OPA server. A URL's token is taken out of it here, so that
//! no message and no log can hold it.

use std::{env, path::Path};

use launch::{Error, Result};
use percent_encoding::percent_decode_str;

use super::wire::Policy;

const TOKEN_VARIABLE: &str = "HUTCH_OPA_TOKEN";
const DATA_API: &str = "/v1/data";
const PACKAGE: &str = "/agent/sandbox";

pub(crate) fn is_url(source: &Path) -> bool {
    source.to_string_lossy().contains("://")
}

/// The source as it may be printed or logged.
pub(crate) fn shown(source: &Path) -> String {
    let text = source.to_string_lossy();
    let Some((scheme, rest)) = text.split_once("://") else {
        return text.into();
    };
    // A token that was not escaped may hold a slash, so the last "@" counts, wherever it is.
    let place = rest.rsplit('@').next().unwrap_or_default();
    let place = place.split(['?', '#']).next().unwrap_or_default();
    format!("{scheme}://{place}")
}

pub(super) fn server(source: &Path) -> Result<Policy> {
    let (text, shown) = (source.to_string_lossy(), shown(source));
    let refuse = |why: &str| Error::invalid(format!("--policy {shown}: {why}"));
    let (scheme, rest) = text.split_once("://").unwrap_or_default();
    let scheme = scheme.to_ascii_lowercase();
    if !["http", "https"].contains(&scheme.as_str()) {
        return Err(refuse("give a file's path, or an http or https URL"));
    }
    let (credentials, place) = rest.rsplit_once('@').unwrap_or(("", rest));
    if rest.contains(['?', '#']) {
        return Err(Error::invalid(format!(
            "--policy: the URL may have no query or fragment; put a token in {TOKEN_VARIABLE}"
        )));
    }
    if place.is_empty() || place.starts_with(['/', ':']) {
        return Err(refuse("the URL names no host"));
    }
    let (_user, token) = credentials.split_once(':').unwrap_or(("", credentials));
    let token = match token {
        "" => env::var(TOKEN_VARIABLE).unwrap_or_default().trim().into(),
        escaped => percent_decode_str(escaped).decode_utf8_lossy().into_owned(),
    };
    if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(refuse("the token may only hold visible ASCII characters"));
    }
    let place = place.trim_end_matches('/');
    let missing = match place.split_once(DATA_API) {
        None => [DATA_API, PACKAGE].concat(),
        Some((_, "")) => PACKAGE.into(),
        Some(_) => String::new(),
    };
    Ok(Policy::Server {
        url: format!("{scheme}://{place}{missing}"),
        token: (!token.is_empty()).then_some(token),
    })
}
