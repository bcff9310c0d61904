//! Reads OpenTelemetry's standard variables. Headers and endpoints may hold credentials, so no
//! message repeats their values.

use std::{env, time::Duration};

use launch::cause;
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

use crate::events::Context;

const ENDPOINT: &str = "OTEL_EXPORTER_OTLP_ENDPOINT";
const TRACES_ENDPOINT: &str = "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT";
/// Stands in for "no limit", so that an exporter always ends.
const LONGEST_WAIT: Duration = Duration::from_secs(300);

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct OtlpSettings {
    pub(crate) url: String,
    pub(crate) headers: Vec<(String, String)>,
    pub(crate) timeout: Duration,
    /// The longest that a finished span waits for its batch.
    pub(crate) delay: Duration,
    pub(crate) gzip: bool,
    /// The paths of PEM files.
    pub(crate) authority: Option<String>,
    pub(crate) client_chain_and_key: Option<(String, String)>,
    pub(crate) resource: Vec<(String, String)>,
}

/// All that a plain launch pays for tracing.
pub(crate) fn has_endpoint() -> bool {
    [ENDPOINT, TRACES_ENDPOINT]
        .iter()
        .any(|name| env::var_os(name).is_some_and(|value| !value.is_empty()))
}

pub(super) fn is_switched_off() -> bool {
    let names_otlp = |list: String| list.split(',').any(|name| name.trim() == "otlp");
    word("OTEL_SDK_DISABLED").as_deref() == Some("true")
        || !word("OTEL_TRACES_EXPORTER").is_none_or(names_otlp)
}

pub(super) fn shows_failures() -> bool {
    word("OTEL_LOG_LEVEL").as_deref() == Some("debug")
}

impl OtlpSettings {
    /// An error says why nothing can be sent. A lesser fault is a warning, and the default holds.
    pub(super) fn read(warnings: &mut Vec<String>) -> Result<Self, String> {
        if let Some((name, protocol)) = exporter_option("PROTOCOL")
            && !protocol.eq_ignore_ascii_case("http/protobuf")
        {
            return Err(format!(
                "{name} is {protocol}, but hutch speaks only http/protobuf; set \
                 OTEL_EXPORTER_OTLP_TRACES_PROTOCOL to that, and {TRACES_ENDPOINT} to the \
                 collector's HTTP address, such as http://localhost:4318/v1/traces"
            ));
        }
        let client_chain_and_key = match (pem("CLIENT_CERTIFICATE")?, pem("CLIENT_KEY")?) {
            (None, None) => None,
            (chain, key) => Some(chain.zip(key).ok_or(
                "set both OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and OTEL_EXPORTER_OTLP_CLIENT_KEY",
            )?),
        };
        let is_gzip = |text: &str| match &*text.to_ascii_lowercase() {
            "gzip" => Some(true),
            "none" => Some(false),
            _ => None,
        };
        let time = |text: &str| text.parse().ok().map(Duration::from_millis);
        let (timeout, delay) = (exporter_option("TIMEOUT"), named("OTEL_BSP_SCHEDULE_DELAY"));
        let timeout = parsed(timeout, "whole milliseconds", time, warnings);
        let delay = parsed(delay, "whole milliseconds", time, warnings);
        let gzip = exporter_option("COMPRESSION");
        Ok(Self {
            url: url()?,
            headers: headers()?,
            timeout: match timeout.unwrap_or(Duration::from_secs(10)) {
                Duration::ZERO => LONGEST_WAIT,
                timeout => timeout.min(LONGEST_WAIT),
            },
            delay: delay.unwrap_or(Duration::from_secs(5)).min(LONGEST_WAIT),
            gzip: parsed(gzip, "gzip or none", is_gzip, warnings).unwrap_or(false),
            authority: pem("CERTIFICATE")?,
            client_chain_and_key,
            resource: resource(warnings),
        })
    }
}

/// Whether this trace is recorded.
pub(super) fn is_sampled(
    id: [u8; 16],
    parent: Option<Context>,
    warnings: &mut Vec<String>,
) -> bool {
    let name = word("OTEL_TRACES_SAMPLER").unwrap_or_else(|| "parentbased_always_on".into());
    let for_roots = name.strip_prefix("parentbased_");
    let share = |text: &str| text.parse().ok().filter(|it| (0.0..=1.0).contains(it));
    let ratio = match for_roots.unwrap_or(&name) {
        "always_on" => 1.0,
        "always_off" => 0.0,
        "traceidratio" => {
            let ratio = named("OTEL_TRACES_SAMPLER_ARG");
            parsed(ratio, "a number from 0 to 1", share, warnings).unwrap_or(1.0)
        }
        _ => {
            let warning = format!("OTEL_TRACES_SAMPLER is ignored: hutch has no sampler {name}");
            warnings.push(warning);
            return parent.is_none_or(|parent| parent.is_sampled);
        }
    };
    // Only the low half of an id is sure to be random.
    let draw = u128::from_be_bytes(id) as u64;
    match parent {
        Some(parent) if for_roots.is_some() => parent.is_sampled,
        _ => ratio >= 1.0 || (draw as f64) < ratio * u64::MAX as f64,
    }
}

fn url() -> Result<String, String> {
    let (name, url) = match variable(TRACES_ENDPOINT) {
        Some(url) => (TRACES_ENDPOINT, url),
        None => {
            let base = variable(ENDPOINT).unwrap_or_default();
            let base = base.strip_suffix('/').unwrap_or(&base);
            (ENDPOINT, format!("{base}/v1/traces"))
        }
    };
    let is_url = url.split_once("://").is_some_and(|(scheme, rest)| {
        matches!(&*scheme.to_ascii_lowercase(), "http" | "https")
            && rest.starts_with(|first| first != '/')
            && rest.bytes().all(|byte| byte.is_ascii_graphic())
    });
    match is_url {
        true => Ok(url),
        false => Err(format!("{name} must be an http:// or https:// address")),
    }
}

fn headers() -> Result<Vec<(String, String)>, String> {
    let Some((name, list)) = exporter_option("HEADERS") else {
        return Ok(Vec::new());
    };
    let is_token = |byte: u8| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte);
    let is_header = |(name, value): &(String, String)| {
        name.bytes().all(is_token) && !value.contains(char::is_control)
    };
    pairs(&list)
        .filter(|headers| headers.iter().all(is_header))
        .ok_or_else(|| format!("{name} must be a list like name=value,name=value"))
}

fn resource(warnings: &mut Vec<String>) -> Vec<(String, String)> {
    let list = named("OTEL_RESOURCE_ATTRIBUTES");
    let given = parsed(list, "a list like key=value,key=value", pairs, warnings);
    let service = |name| (String::from("service.name"), name);
    // Of two with one key, the later holds.
    [service("hutch".into())]
        .into_iter()
        .chain(given.into_iter().flatten())
        .chain(variable("OTEL_SERVICE_NAME").map(service))
        .collect()
}

fn pairs(list: &str) -> Option<Vec<(String, String)>> {
    let decode = |text: &str| Some(percent_decode_str(text.trim()).decode_utf8().ok()?.into());
    let pair = |item: &str| {
        let (key, value) = item.split_once('=')?;
        decode(key)
            .filter(|key: &String| !key.is_empty())
            .zip(decode(value))
    };
    let items = list.split(',').filter(|item| !item.trim().is_empty());
    items.map(pair).collect()
}

fn pem(option: &str) -> Result<Option<String>, String> {
    let Some((name, path)) = exporter_option(option) else {
        return Ok(None);
    };
    match std::fs::read_to_string(&path) {
        Ok(text) if text.contains("-----BEGIN ") => Ok(Some(path)),
        Ok(_) => Err(format!("{name}: {path} is not a PEM file")),
        Err(error) => Err(format!("{name}: cannot read {path}: {}", cause(error))),
    }
}

fn parsed<T>(
    setting: Option<(String, String)>,
    expected: &str,
    parse: impl Fn(&str) -> Option<T>,
    warnings: &mut Vec<String>,
) -> Option<T> {
    let (name, text) = setting?;
    let value = parse(&text);
    if value.is_none() {
        warnings.push(format!("{name} is ignored: it must be {expected}"));
    }
    value
}

/// The variable that holds, and its value. The one for traces beats the one for all signals.
fn exporter_option(option: &str) -> Option<(String, String)> {
    named(&format!("OTEL_EXPORTER_OTLP_TRACES_{option}"))
        .or_else(|| named(&format!("OTEL_EXPORTER_OTLP_{option}")))
}

fn named(name: &str) -> Option<(String, String)> {
    Some((name.into(), variable(name)?))
}

fn word(name: &str) -> Option<String> {
    variable(name).map(|value| value.to_ascii_lowercase())
}

/// An empty variable counts as unset.
pub(super) fn variable(name: &str) -> Option<String> {
    let value = env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}
