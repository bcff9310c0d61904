//! Each request of one connection, from its verdict to its reply.

use std::{
    cell::Cell,
    future::poll_fn,
    io,
    net::TcpStream,
    pin::Pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Instant,
};

use hyper::{
    Request, Response, StatusCode,
    body::{Body, Incoming},
    header::{ACCEPT_ENCODING, EXPECT, HeaderValue},
    http::request::Parts,
    upgrade::{self, OnUpgrade},
};
use launch::lock;

use super::{
    Interceptor,
    refusal::Refusal,
    reply::{self, Reply},
    request,
    scrub::Scrub,
    swap::swap,
    upstream::{Failure, Upstream},
    websocket::Tunnel,
};
use crate::{
    events::HttpRequest,
    net::{
        allowlist::Allowlist,
        endpoint::{Endpoint, Host},
        firewall::Admission,
        http_rule,
        wire::{self, ConnectionReport, Question, RequestHead},
    },
};

/// Many clients read no answer until they have sent their body. So much of it is read for nothing.
const MOST_DRAINED: usize = 64 << 20;

pub(super) struct Exchange<'a> {
    admission: &'a Arc<Admission>,
    client: &'a TcpStream,
    interceptor: &'a Interceptor,
    upstream: &'a Upstream<'a>,
    /// What the connection goes on as, once its last response is out.
    pub(super) tunnel: Cell<Option<Tunnel>>,
}

impl<'a> Exchange<'a> {
    pub(super) fn new(
        admission: &'a Arc<Admission>,
        client: &'a TcpStream,
        interceptor: &'a Interceptor,
        upstream: &'a Upstream<'a>,
    ) -> Self {
        Self {
            admission,
            client,
            interceptor,
            upstream,
            tunnel: Cell::new(None),
        }
    }

    pub(super) fn target(&self) -> &Endpoint {
        &self.admission.account.target
    }

    fn list(&self) -> Arc<Allowlist> {
        Arc::clone(&self.admission.firewall.state().list)
    }

    /// An error ends the client's connection.
    pub(super) async fn answer(&self, request: Request<Incoming>) -> io::Result<Response<Reply>> {
        let (head, body) = request.into_parts();
        if let Err(refusal) = self.judge(&head) {
            drain(&head, body).await;
            return Ok(refusal.into_response());
        }
        let answered = match self.upstream.prepare().await {
            Ok(()) => self.forward(head, body).await,
            Err(failure) => {
                drain(&head, body).await;
                self.admission.note_loss();
                Err(failure)
            }
        };
        answered.or_else(|failure| match failure {
            Failure::Broken(error) => Err(error),
            Failure::Refused(refusal) => {
                self.admission.refuse(&refusal.line);
                Ok(refusal.into_response())
            }
        })
    }

    /// Returns once the request is allowed, counted and on record, or its refusal has been told.
    fn judge(&self, head: &Parts) -> Result<(), Refusal> {
        let (firewall, target, list) = (&self.admission.firewall, self.target(), self.list());
        let keys = list.secrets.iter().filter(|it| target.is_among(&it.hosts));
        let carried = keys.filter(|key| swap(&mut head.clone(), key));
        let mut asked = RequestHead {
            method: wire::shorten(head.method.as_str()),
            paths: vec![wire::shorten(head.uri.path())],
            secrets: carried.map(|key| key.name.clone()).collect(),
        };
        let checked = self.check(head, &list, &mut asked);
        let is_listed = checked.inspect_err(|it| self.turn_down(&asked, it))?;
        if let Some(log) = &firewall.log {
            let question = Question {
                id: self.admission.account.id,
                host: target.host.to_string(),
                port: target.port,
                is_listed,
                request: Some(asked.clone()),
            };
            // The supervisor tells the user of its own refusals.
            let verdict = log.clear(question, Some(self.client));
            let option = if is_listed {
                "--policy"
            } else {
                "--allow-http"
            };
            verdict.map_err(|why| Refusal::forbidden(format!("{why} ({option})")))?;
        }
        let counted = firewall.state().budget.requests.take(Instant::now());
        (counted.map_err(Refusal::spent)).inspect_err(|it| self.turn_down(&asked, it))
    }

    /// The relay's own part. Says whether the options allow the request, so that nobody is asked.
    fn check(
        &self,
        head: &Parts,
        list: &Allowlist,
        asked: &mut RequestHead,
    ) -> Result<bool, Refusal> {
        let (firewall, target) = (&self.admission.firewall, self.target());
        let unclear = |why| {
            let line =
                format!("refused a request to {target}, a host of --secret or --allow-http: {why}");
            Refusal::new(StatusCode::BAD_REQUEST, line)
        };
        request::check(head, target).map_err(unclear)?;
        let is_narrowed = target.is_among(&list.narrowed);
        let is_judged = is_narrowed || list.has_policy;
        match http_rule::readings(head.uri.path()) {
            Ok(paths) => asked.paths = paths,
            Err(why) if is_judged => return Err(unclear(why.into())),
            Err(_) => {}
        }
        if is_judged {
            request::disguise(head).map_or(Ok(()), |why| Err(unclear(why)))?;
        }
        let is_private = self.upstream.has_tls() || matches!(target.host, Host::Localhost);
        if let Some(name) = asked.secrets.first().filter(|_| !is_private) {
            return Err(Refusal::forbidden(format!(
                "refused to send --secret {name} to {target} without TLS; use https://"
            )));
        }
        let mut rules = (list.requests.iter()).filter(|it| target.is_allowed_by(&it.host));
        let is_listed = !is_narrowed || rules.any(|it| it.allows(&asked.method, &asked.paths));
        if !is_listed && !list.holds_unlisted {
            return Err(Refusal::unlisted(target, &asked.method, &asked.paths[0]));
        }
        let counted = firewall.state().budget.requests.check(Instant::now());
        counted.map(|()| is_listed).map_err(Refusal::spent)
    }

    fn turn_down(&self, asked: &RequestHead, refusal: &Refusal) {
        let firewall = &self.admission.firewall;
        firewall.say(&refusal.line);
        if let Some(log) = &firewall.log {
            log.offer(&ConnectionReport::Refused(HttpRequest {
                number: Some(self.admission.account.id),
                host: self.target().host.to_string(),
                port: self.target().port,
                method: asked.method.clone(),
                path: asked.paths[0].clone(),
                secrets: asked.secrets.clone(),
                refused: Some(wire::shorten(&refusal.line)),
            }));
        }
    }

    fn scrub(&self) -> Option<Scrub> {
        let scrubber = lock(&self.interceptor.scrubber).clone();
        let admission = Arc::clone(self.admission);
        let tell = move |name: &str| {
            admission.firewall.say(&format!(
                "a reply from {} held the secret {name}, so the sandbox got a placeholder there",
                admission.account.target
            ));
        };
        Some(Scrub::new(
            scrubber.filter(|it| it.concerns(self.target()))?,
            tell,
        ))
    }

    async fn forward(&self, mut head: Parts, body: Incoming) -> Result<Response<Reply>, Failure> {
        let target = self.target();
        let is_upgrade = request::tidy(&mut head, target, !body.is_end_stream());
        let client = head.extensions.remove::<OnUpgrade>().filter(|_| is_upgrade);
        // The scrubber learns of a secret before the list has it, so it is taken second.
        let (list, mut scrub) = (self.list(), self.scrub());
        if self.upstream.has_tls() || matches!(target.host, Host::Localhost) {
            let keys = list.secrets.iter().filter(|it| target.is_among(&it.hosts));
            keys.for_each(|key| _ = swap(&mut head, key));
        }
        if scrub.is_some() {
            (head.headers).insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        }
        let mut response = self.upstream.send(Request::from_parts(head, body)).await?;
        let unreadable = |what: &str| {
            Refusal::bad_gateway(format!(
                "dropped a reply from {target}, a host of --secret or --allow-http, as it {what}"
            ))
        };
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let client = client.filter(|_| request::is_websocket(response.headers()));
            self.upstream.progress.is_uploading.store(true, Relaxed);
            self.tunnel.set(Some(Tunnel {
                client: client.ok_or_else(|| unreadable("changes to an unknown protocol"))?,
                server: upgrade::on(&mut response),
                scrub: std::mem::replace(&mut scrub, self.scrub()),
            }));
        }
        let passed = reply::pass(response, scrub);
        Ok(passed.ok_or_else(|| unreadable("is compressed with neither gzip nor deflate"))?)
    }
}

async fn drain(head: &Parts, mut body: Incoming) {
    // Such a client waits to be asked for its body.
    let mut room = MOST_DRAINED * usize::from(!head.headers.contains_key(EXPECT));
    while room > 0
        && let Some(Ok(frame)) = poll_fn(|it| Pin::new(&mut body).poll_frame(it)).await
    {
        room = room.saturating_sub(frame.data_ref().map_or(0, |it| it.len()));
    }
}
