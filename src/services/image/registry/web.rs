//! One request to a registry, its token server or its storage: proxies, redirects and retries.

use std::{
    collections::HashMap,
    io::{self, ErrorKind, Read},
    net::IpAddr,
    sync::{
        Condvar, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use isolate::sys;
use launch::lock;
use ureq::{
    Agent, Body,
    http::{self, Method, Uri},
    tls::RootCerts,
};

use crate::services::http::{config, pause_in, through_proxy};

const ATTEMPTS: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// A server that asks for more has a quota, and nobody wants to wait for that in silence.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const PATIENCE: Option<Duration> = Some(Duration::from_secs(30));
const MAX_REDIRECTS: usize = 10;

pub(super) type Response = http::Response<Body>;

pub(super) struct Request<'a> {
    pub(super) method: Method,
    pub(super) url: &'a str,
    pub(super) header: Option<(&'static str, &'a str)>,
    /// Goes only to the origin of `url`, as does the form.
    pub(super) authorization: Option<&'a str>,
    pub(super) form: &'a str,
}

pub(super) struct Answer {
    pub(super) response: Response,
    /// The origin that answered, if a redirect led to another.
    pub(super) elsewhere: Option<String>,
}

pub(super) enum Failure {
    /// The server answered a greeting of TLS with something else.
    NoTls(String),
    Passing(String),
    Lasting(String),
}

impl From<Failure> for String {
    fn from(failure: Failure) -> Self {
        let (Failure::NoTls(why) | Failure::Passing(why) | Failure::Lasting(why)) = failure;
        why
    }
}

#[derive(Default)]
pub(super) struct Web {
    /// One for each origin, as each may have another proxy.
    agents: Mutex<HashMap<String, Agent>>,
    /// Whether plain HTTP may be spoken, and then only on loopback.
    pub(super) allows_plain: AtomicBool,
    /// Until then a host that is not there is a mistake in the name, and is not tried again.
    pub(super) has_answered: AtomicBool,
    is_closed: Mutex<bool>,
    closing: Condvar,
}

impl Web {
    /// Any status is an answer, though one that may pass is only returned from the last attempt.
    pub(super) fn send(&self, request: &Request) -> Result<Answer, Failure> {
        let mut failures = 0;
        loop {
            let outcome = self.follow(request);
            let asked = match &outcome {
                Ok(Answer { response, .. }) => match response.status().as_u16() {
                    408 | 429 | 500 | 502..=504 => {
                        header(response, "retry-after").and_then(pause_in)
                    }
                    _ => return outcome,
                },
                Err(Failure::Passing(_)) => None,
                Err(_) => return outcome,
            };
            failures += 1;
            if !self.pause(failures, asked) {
                return outcome;
            }
        }
    }

    /// Waits for the next attempt, as long as the server has `asked`. False if there is to be none.
    pub(super) fn pause(&self, failures: u32, asked: Option<Duration>) -> bool {
        let pause = asked.unwrap_or_else(|| pause_after(failures));
        let wait = || {
            self.closing
                .wait_timeout_while(lock(&self.is_closed), pause, |it| !*it)
        };
        failures < ATTEMPTS
            && pause <= LONGEST_PAUSE
            && wait().is_ok_and(|(is_closed, _)| !*is_closed)
    }

    /// Ends the pauses and the downloads, so that a pull that has failed says so soon.
    pub(super) fn close(&self) {
        *lock(&self.is_closed) = true;
        self.closing.notify_all();
    }

    pub(super) fn is_closed(&self) -> bool {
        *lock(&self.is_closed)
    }

    fn follow(&self, request: &Request) -> Result<Answer, Failure> {
        let mut url = parse(request.url)?;
        let first = origin(&url);
        for _ in 0..=MAX_REDIRECTS {
            let here = origin(&url);
            let response = self.exchange(request, &url, here == first)?;
            let is_redirect = matches!(response.status().as_u16(), 301..=303 | 307 | 308);
            match header(&response, "location") {
                Some(location) if is_redirect => url = parse(&joined(&url, location))?,
                _ => {
                    let elsewhere = (here != first).then_some(here);
                    return Ok(Answer {
                        response,
                        elsewhere,
                    });
                }
            }
        }
        Err(Failure::Lasting(format!(
            "{first} redirects more than {MAX_REDIRECTS} times"
        )))
    }

    fn exchange(
        &self,
        request: &Request,
        url: &Uri,
        is_trusted: bool,
    ) -> Result<Response, Failure> {
        let origin = origin(url);
        let may_be_plain = self.allows_plain.load(Relaxed) && is_loopback(url);
        if url.scheme_str() != Some("https") && !may_be_plain {
            return Err(Failure::Lasting(format!(
                "the registry leads on to {origin}, which is not HTTPS; have its owner correct that"
            )));
        }
        let mut builder = http::Request::builder().method(&request.method).uri(url);
        let authorization = request.authorization.filter(|_| is_trusted);
        for (name, value) in request
            .header
            .into_iter()
            .chain(authorization.map(|it| ("authorization", it)))
        {
            builder = builder.header(name, value);
        }
        let agent = lock(&self.agents)
            .entry(origin.clone())
            .or_insert_with(|| agent(url))
            .clone();
        let sent = match request.form {
            "" => builder.body(()).map(|it| agent.run(it)),
            form => builder
                .body(if is_trusted { form } else { "" })
                .map(|it| agent.run(it)),
        };
        let sent = sent.unwrap_or_else(|error| Err(error.into()));
        let response = sent.map_err(|error| self.judge(&origin, error))?;
        self.has_answered.store(true, Relaxed);
        Ok(response)
    }

    fn judge(&self, origin: &str, error: ureq::Error) -> Failure {
        let tls = match &error {
            ureq::Error::Rustls(error) => Some(error),
            ureq::Error::Io(error) => error.get_ref().and_then(|it| it.downcast_ref()),
            _ => None,
        };
        match tls {
            Some(rustls::Error::InvalidMessage(_)) => {
                return Failure::NoTls(format!(
                    "{origin} does not speak TLS, which only a registry on loopback may do without; \
                     give it TLS, or copy the image with `skopeo copy --src-tls-verify=false \
                     docker://REF oci:DIR`"
                ));
            }
            Some(error @ (rustls::Error::InvalidCertificate(_) | rustls::Error::General(_))) => {
                return Failure::Lasting(format!(
                    "{origin} is not trusted ({error}); if its authority is your own, add that to \
                     the system's or name its file in SSL_CERT_FILE"
                ));
            }
            Some(error) => return Failure::Lasting(format!("TLS with {origin} failed: {error}")),
            None => {}
        }
        let (may_pass, why) = match error {
            ureq::Error::Io(error) => {
                use ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
                let was_cut = matches!(
                    error.kind(),
                    BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof
                );
                (was_cut || self.has_answered.load(Relaxed), cause(error))
            }
            ureq::Error::Timeout(_) | ureq::Error::HostNotFound => {
                (self.has_answered.load(Relaxed), error.to_string())
            }
            _ => (false, error.to_string()),
        };
        let why = format!("no answer from {origin}: {why}");
        match may_pass {
            true => Failure::Passing(format!("{why}; try again later")),
            // The proxy's errors bring their own advice.
            false if why.contains("NO_PROXY") => Failure::Lasting(why),
            false => Failure::Lasting(format!(
                "{why}; check the name, the network and HTTPS_PROXY"
            )),
        }
    }
}

fn agent(url: &Uri) -> Agent {
    let config = config(RootCerts::PlatformVerifier, None)
        // A digest and a range are of the bytes as they are stored.
        .accept_encoding("identity")
        .timeout_resolve(PATIENCE)
        .timeout_connect(PATIENCE)
        .timeout_recv_response(PATIENCE)
        .timeout_per_write(PATIENCE)
        .timeout_per_read(PATIENCE);
    through_proxy(config.build(), url)
}

/// Doubles each time, and varies so that machines that failed together don't return together.
fn pause_after(failures: u32) -> Duration {
    let [jitter] = sys::random().unwrap_or([0]);
    (FIRST_PAUSE * (1 << (failures - 1))).mul_f64(0.75 + f64::from(jitter) / 512.0)
}

pub(super) fn cause(error: io::Error) -> String {
    match error.kind() {
        // rustls would send the user to its manual.
        ErrorKind::UnexpectedEof => "the connection was closed".into(),
        _ => launch::cause(error),
    }
}

pub(super) fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// The whole body, which is `what` in a message.
pub(super) fn read(response: Response, limit: u64, what: &str) -> Result<Vec<u8>, Failure> {
    let mut bytes = Vec::new();
    let mut body = response.into_body().into_reader().take(limit + 1);
    match body.read_to_end(&mut bytes) {
        Err(error) => Err(Failure::Passing(format!(
            "{what} broke off: {}; try again later",
            cause(error)
        ))),
        Ok(count) if count as u64 > limit => Err(Failure::Lasting(format!(
            "{what} is larger than the limit of {} MiB",
            limit >> 20
        ))),
        Ok(_) => Ok(bytes),
    }
}

/// A message never shows more of a URL than this, as the rest may be signed.
fn origin(url: &Uri) -> String {
    let scheme = url.scheme_str().unwrap_or_default();
    let host = url.host().unwrap_or_default().to_ascii_lowercase();
    match (scheme, url.port_u16()) {
        (_, None) | ("https", Some(443)) | ("http", Some(80)) => format!("{scheme}://{host}"),
        (_, Some(port)) => format!("{scheme}://{host}:{port}"),
    }
}

pub(super) fn is_loopback(url: &Uri) -> bool {
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|it: IpAddr| it.is_loopback())
}

pub(super) fn parse(url: &str) -> Result<Uri, Failure> {
    let is_web = |it: &Uri| matches!(it.scheme_str(), Some("http" | "https"));
    url.parse().ok().filter(is_web).ok_or_else(|| {
        let shown = url.split('?').next().unwrap_or_default();
        Failure::Lasting(format!(
            "the registry leads to '{shown:.200}', which is not an HTTP address"
        ))
    })
}

fn joined(base: &Uri, location: &str) -> String {
    let (origin, path) = (origin(base), base.path());
    let start = location
        .split_inclusive([':', '/', '?'])
        .next()
        .unwrap_or_default();
    match location.as_bytes() {
        _ if start.ends_with(':') => location.into(),
        [b'/', b'/', ..] => format!("{}:{location}", base.scheme_str().unwrap_or_default()),
        [b'/', ..] => format!("{origin}{location}"),
        [b'?', ..] => format!("{origin}{path}{location}"),
        _ => format!(
            "{origin}{}/{location}",
            path.rsplit_once('/').unwrap_or_default().0
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::{joined, origin};

    #[test]
    fn a_redirect_is_relative_to_the_address_that_gave_it() {
        let base = "https://A.test:443/v2/b?c=d".parse().unwrap();
        for (location, whole) in [
            ("http://e.test/f", "http://e.test/f"),
            ("//e.test/f", "https://e.test/f"),
            ("/f?u=http://g", "https://a.test/f?u=http://g"),
            ("f/sha256:0", "https://a.test/v2/f/sha256:0"),
            ("?e:f", "https://a.test/v2/b?e:f"),
        ] {
            assert_eq!(joined(&base, location), whole);
        }
        let disguised = "https://a.test@e.test:444/".parse().unwrap();
        assert_eq!(origin(&disguised), "https://e.test:444");
    }
}
