//! Posts spans over OTLP/HTTP, and tries again after a passing failure until the timeout.

use std::{
    fs,
    io::{self, Write},
    sync::Mutex,
    thread,
    time::{Duration, Instant},
};

use flate2::{Compression, write::GzEncoder};
use isolate::sys;
use launch::{Cannot, Error, Result, lock};
use opentelemetry_proto::tonic::{
    collector::trace::v1::{ExportTraceServiceRequest, ExportTraceServiceResponse},
    common::v1::InstrumentationScope,
    resource::v1::Resource,
    trace::v1::{ResourceSpans, ScopeSpans, Span},
};
use prost::Message;
use ureq::{
    Agent,
    tls::{Certificate, ClientCert, PemItem, PrivateKey, RootCerts, parse_pem},
};

use super::spans::key_values;
use crate::{events::trace::OtlpSettings, services::http};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const FIRST_PAUSE: Duration = Duration::from_millis(500);
/// A collector that asks for more is tried again after this long.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
const MAX_ANSWER: u64 = 64 << 10;

pub(super) struct Collector {
    agent: Agent,
    settings: OtlpSettings,
    resource: Resource,
    /// The end of the pause that the collector asked for, which binds every batch.
    not_before: Mutex<Instant>,
}

enum PostFailure {
    Passing(String),
    Lasting(String),
}

impl Collector {
    pub(super) fn new(settings: &OtlpSettings) -> Result<Self> {
        let config = http::config(roots(settings)?, client_certificate(settings)?);
        let url = settings.url.parse();
        let url = url.map_err(|_| Error::invalid("the endpoint is not a URL"))?;
        let attributes = settings.resource.iter().cloned();
        let attributes = attributes.map(|(key, value)| (key, value.into()));
        Ok(Self {
            agent: http::through_proxy(config.build(), &url),
            not_before: Instant::now().into(),
            settings: settings.clone(),
            resource: Resource {
                attributes: key_values(attributes.collect()),
                ..Resource::default()
            },
        })
    }

    /// Returns how many of the spans were lost.
    pub(super) fn post(&self, spans: Vec<Span>) -> u64 {
        let count = spans.len() as u64;
        let body = self.encode(spans).map_err(|error| error.to_string());
        let (lost, why) = match body.and_then(|body| self.deliver(&body)) {
            Ok(answer) => answer.partial_success.map_or_else(Default::default, |it| {
                (count.min(it.rejected_spans.max(0) as u64), it.error_message)
            }),
            Err(why) => (count, why),
        };
        if lost > 0 {
            let why = why.escape_debug();
            let _ = writeln!(io::stderr(), "hutch: {lost} spans were not exported: {why}");
        }
        lost
    }

    fn encode(&self, spans: Vec<Span>) -> io::Result<Vec<u8>> {
        let scope = InstrumentationScope {
            name: "hutch".into(),
            version: VERSION.into(),
            ..InstrumentationScope::default()
        };
        let resource_spans = vec![ResourceSpans {
            resource: Some(self.resource.clone()),
            scope_spans: vec![ScopeSpans {
                scope: Some(scope),
                spans,
                ..ScopeSpans::default()
            }],
            ..ResourceSpans::default()
        }];
        let body = ExportTraceServiceRequest { resource_spans }.encode_to_vec();
        if !self.settings.gzip {
            return Ok(body);
        }
        let mut packer = GzEncoder::new(Vec::new(), Compression::fast());
        packer.write_all(&body)?;
        packer.finish()
    }

    fn deliver(&self, body: &[u8]) -> Result<ExportTraceServiceResponse, String> {
        let deadline = Instant::now() + self.settings.timeout;
        let (mut backoff, mut next) = (FIRST_PAUSE, Instant::now());
        let mut why = String::from("the collector asked for a pause");
        loop {
            next = next.max(*lock(&self.not_before));
            if next >= deadline {
                return Err(why);
            }
            thread::sleep(next.saturating_duration_since(Instant::now()));
            why = match self.attempt(body, deadline) {
                Ok(answer) => return Ok(answer),
                Err(PostFailure::Lasting(why)) => return Err(why),
                Err(PostFailure::Passing(why)) => why,
            };
            let [jitter] = sys::random().unwrap_or([0]);
            next = Instant::now() + backoff.mul_f64(0.5 + f64::from(jitter) / 512.0);
            backoff *= 2;
        }
    }

    fn attempt(
        &self,
        body: &[u8],
        deadline: Instant,
    ) -> Result<ExportTraceServiceResponse, PostFailure> {
        let left = deadline.saturating_duration_since(Instant::now());
        let request = self.agent.post(&self.settings.url).config();
        let mut request = request.timeout_global(Some(left)).build();
        for (name, value) in &self.settings.headers {
            request = request.header(name, value);
        }
        if self.settings.gzip {
            request = request.header("content-encoding", "gzip");
        }
        let sent = request.content_type("application/x-protobuf").send(body);
        let mut response = sent.map_err(|error| match &error {
            // This is how a certificate is refused.
            ureq::Error::Io(cause) if cause.kind() == io::ErrorKind::InvalidData => {
                PostFailure::Lasting(error.to_string())
            }
            _ => PostFailure::Passing(error.to_string()),
        })?;
        let why = format!("the collector answered {}", response.status());
        match response.status().as_u16() {
            200..300 => {
                let answer = response.body_mut().with_config().limit(MAX_ANSWER);
                let answer = answer.read_to_vec().unwrap_or_default();
                Ok(Message::decode(&answer[..]).unwrap_or_default())
            }
            429 | 502..=504 => {
                let asked = response.headers().get("retry-after");
                if let Some(pause) = asked.and_then(|it| http::pause_in(it.to_str().ok()?)) {
                    *lock(&self.not_before) = Instant::now() + pause.min(LONGEST_PAUSE);
                }
                Err(PostFailure::Passing(why))
            }
            _ => Err(PostFailure::Lasting(why)),
        }
    }
}

fn roots(settings: &OtlpSettings) -> Result<RootCerts> {
    Ok(match &settings.authority {
        Some(path) => RootCerts::new_with_certs(&certificates(path)?),
        None => RootCerts::PlatformVerifier,
    })
}

fn client_certificate(settings: &OtlpSettings) -> Result<Option<ClientCert>> {
    let Some((chain, key)) = &settings.client_chain_and_key else {
        return Ok(None);
    };
    let key = PrivateKey::from_pem(&read(key)?)
        .map_err(|error| Error::invalid(format!("{key} holds no private key: {error}")))?;
    Ok(Some(ClientCert::new_with_certs(&certificates(chain)?, key)))
}

fn certificates(path: &str) -> Result<Vec<Certificate<'static>>> {
    let certificate = |item| match item {
        Ok(PemItem::Certificate(certificate)) => Some(certificate),
        _ => None,
    };
    Ok(parse_pem(&read(path)?).filter_map(certificate).collect())
}

fn read(path: &str) -> Result<Vec<u8>> {
    fs::read(path).cannot(format_args!("read {path}"))
}
