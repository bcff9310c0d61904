//! Asks an OPA server through its Data API, over a connection that is kept open.

use std::{io::ErrorKind, time::Duration};

use launch::cause;
use serde_json::Value;
use ureq::{
    Agent,
    http::{StatusCode, Uri},
    tls::RootCerts,
};

use super::holding;
use crate::{policy::engine::Rules, services::http};

/// The answer holds all of the package's rules, long lists too.
const LARGEST_ANSWER: u64 = 8 << 20;
const IDLE: Duration = Duration::from_secs(300);

pub(super) struct OpaClient {
    agent: Agent,
    uri: Uri,
    token: Option<String>,
}

impl OpaClient {
    pub(super) fn new(url: &str, token: Option<String>) -> Result<Self, String> {
        // Otherwise a function that fails makes a `deny` undefined, and the request passes.
        let uri = format!("{url}?strict-builtin-errors=true").parse::<Uri>();
        let uri = uri.map_err(|error| format!("it is not a URL: {error}"))?;
        let authority = uri.authority().map_or("", |authority| authority.as_str());
        if uri.port_u16().is_none() && Some(authority) != uri.host() {
            return Err("its port is not a number up to 65535".into());
        }
        // The token and the questions go to the server that was named, and through no proxy.
        let config = http::config(RootCerts::PlatformVerifier, None).max_idle_age(IDLE);
        let agent = config.build().new_agent();
        Ok(Self { agent, uri, token })
    }

    pub(super) fn evaluate(&self, input: &str) -> Result<Rules, String> {
        let question = format!("{{\"input\":{input}}}");
        let answer = match self.post(&question) {
            // The server may close a kept connection just as it is used.
            Err(ureq::Error::Io(error)) if was_cut(error.kind()) => self.post(&question),
            answer => answer,
        };
        let (status, body) = answer.map_err(|error| match error {
            ureq::Error::Io(error) => format!("cannot reach the server: {}", cause(error)),
            error => format!("cannot ask the server: {error}"),
        })?;
        let mut body = serde_json::from_slice(&body).unwrap_or(Value::Null);
        if status != StatusCode::OK {
            let detail = self.detail(&body);
            return Err(format!("the server answered {status}{detail}"));
        }
        let body = body.as_object_mut();
        match (body.ok_or("the answer is not one of OPA's Data API")?).remove("result") {
            Some(Value::Object(document)) => holding::read(document),
            Some(_) => Err("the URL names a rule; name its package".into()),
            None => Err(format!(
                "{} is undefined on the server; load the policy there",
                self.uri.path()
            )),
        }
    }

    fn post(&self, question: &str) -> Result<(StatusCode, Vec<u8>), ureq::Error> {
        let mut request = self.agent.post(&self.uri).content_type("application/json");
        if let Some(token) = &self.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let (head, mut body) = request.send(question)?.into_parts();
        let body = body.with_config().limit(LARGEST_ANSWER).read_to_vec()?;
        Ok((head.status, body))
    }

    /// What the server says of its error. A gateway may quote the token in that.
    fn detail(&self, body: &Value) -> String {
        let message = (body["errors"][0]["message"].as_str()).or(body["message"].as_str());
        let detail = message.map_or_else(String::new, |message| format!(": {message}"));
        match &self.token {
            Some(token) => detail.replace(token, "…"),
            None => detail,
        }
    }
}

fn was_cut(kind: ErrorKind) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(kind, BrokenPipe | ConnectionReset | UnexpectedEof)
}
