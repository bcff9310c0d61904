//! The relay's own connection to the host. It is only made for a request that is allowed, and made
//! again when the host has closed it.

use std::{
    cell::Cell,
    io,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use hyper::{
    Request, Response,
    body::Incoming,
    client::conn::http1::{self, SendRequest},
    header::PROXY_AUTHORIZATION,
};
use hyper_util::rt::TokioIo;
use tokio::task::JoinHandle;

use super::{
    BUFFER,
    authority::Authority,
    progress::{Progress, Upload},
    refusal::Refusal,
    socket::Side,
};
use crate::net::{connection, firewall::Admission, forward::Forwarding, proxy::Proxies};

/// Sites set cookies by the hundred.
const MOST_HEADERS: usize = 512;

pub(super) struct Upstream<'a> {
    admission: &'a Arc<Admission>,
    proxies: &'a Proxies,
    /// It speaks TLS if the client does.
    authority: Option<&'a Authority>,
    pub(super) progress: &'a Arc<Progress>,
    idle: Cell<Option<Link>>,
    driver: Cell<Option<JoinHandle<hyper::Result<()>>>>,
}

struct Link {
    sender: SendRequest<Upload>,
    forwarding: Option<Forwarding>,
}

/// Why there is no response.
pub(super) enum Failure {
    Refused(Refusal),
    /// The client is to see its connection break, and knows best whether to try again.
    Broken(io::Error),
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

fn broken(error: impl std::error::Error + Send + Sync + 'static) -> Failure {
    Failure::Broken(io::Error::other(error))
}

impl<'a> Upstream<'a> {
    pub(super) fn new(
        admission: &'a Arc<Admission>,
        proxies: &'a Proxies,
        authority: Option<&'a Authority>,
        progress: &'a Arc<Progress>,
    ) -> Self {
        Self {
            admission,
            proxies,
            authority,
            progress,
            idle: Cell::new(None),
            driver: Cell::new(None),
        }
    }

    pub(super) fn has_tls(&self) -> bool {
        self.authority.is_some()
    }

    /// Blocking is fine here: this thread serves one client, and that one request at a time.
    async fn connect(&self) -> Result<Link, Failure> {
        let admission = self.admission;
        let route = connection::connect(admission, self.proxies, &|| !self.has_tls());
        let (socket, forwarding) = route.map_err(Refusal::bad_gateway)?;
        let socket = Arc::new(socket);
        if !admission.attach(&socket) {
            return Err(Failure::Broken(io::ErrorKind::ConnectionAborted.into()));
        }
        self.progress.start_over(&socket);
        let side = Side::Server(Arc::clone(self.progress));
        let stream = connection::tune(&socket).and_then(|()| side.stream(&socket, admission));
        let mut stream = stream.map_err(Failure::Broken)?;
        if let Some(authority) = self.authority {
            let secured = authority.connect(stream, &admission.account.target).await;
            stream = secured.map_err(Refusal::bad_gateway)?;
        }
        let handshake = http1::Builder::new()
            .preserve_header_case(true)
            .title_case_headers(true)
            .allow_obsolete_multiline_headers_in_responses(true)
            .allow_spaces_after_header_name_in_responses(true)
            .max_headers(MOST_HEADERS)
            .max_buf_size(BUFFER)
            .handshake(TokioIo::new(stream));
        let (sender, driver) = handshake.await.map_err(broken)?;
        // Its errors reach the request or the body that they concern.
        self.driver.set(Some(tokio::spawn(driver.with_upgrades())));
        Ok(Link { sender, forwarding })
    }

    /// Has a connection ready for [`send`](Self::send).
    pub(super) async fn prepare(&self) -> Result<(), Failure> {
        // While a person was asked, the loop has not seen whether the host hung up.
        tokio::task::yield_now().await;
        if let Some(mut link) = self.idle.take()
            && link.sender.ready().await.is_ok()
            && !self.progress.is_shut.load(Relaxed)
        {
            self.idle.set(Some(link));
            return Ok(());
        }
        self.progress.is_connecting.store(true, Relaxed);
        let link = self.connect().await;
        self.progress.is_connecting.store(false, Relaxed);
        link.map(|link| self.idle.set(Some(link)))
    }

    pub(super) async fn send(
        &self,
        mut request: Request<Incoming>,
    ) -> Result<Response<Incoming>, Failure> {
        let unprepared = || Failure::Broken(io::ErrorKind::NotConnected.into());
        let mut link = self.idle.take().ok_or_else(unprepared)?;
        if let Some(Forwarding {
            authority, login, ..
        }) = &link.forwarding
        {
            let uri = format!("http://{authority}{}", request.uri()).try_into();
            *request.uri_mut() = uri.map_err(broken)?;
            if let Some(login) = login {
                let login = login.try_into().map_err(broken)?;
                request.headers_mut().insert(PROXY_AUTHORIZATION, login);
            }
        }
        let request = request.map(|body| Upload::new(body, self.progress));
        let response = link.sender.send_request(request).await.map_err(|error| {
            if error.is_parse() {
                let target = &self.admission.account.target;
                return Refusal::bad_gateway(format!(
                    "dropped a reply from {target}, a host of --secret or --allow-http: {error}"
                ))
                .into();
            }
            if !self.progress.await_sent() {
                self.admission.note_loss();
            }
            broken(error)
        })?;
        if let Some(forwarding) = &link.forwarding {
            let is_squids = response.headers().contains_key("x-squid-error");
            let checked = forwarding.check_answer(response.status().as_u16(), is_squids);
            checked
                .map_err(|why| Refusal::bad_gateway(format!("{}: {why}", forwarding.failure)))?;
        }
        self.idle.set(Some(link));
        Ok(response)
    }

    /// A server may answer first, and then read the body that is still on its way.
    pub(super) async fn finish(&self) {
        drop(self.idle.take());
        if let Some(driver) = self.driver.take() {
            let _ = driver.await;
        }
    }
}
