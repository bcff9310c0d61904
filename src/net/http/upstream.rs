//! The relay's own connection to the host. It is only made for a request that is allowed, and made
//! again when the host has closed it.

use std::{
    cell::Cell,
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use hyper::{
    Request, Response,
    body::Incoming,
    client::conn::http1::{self, SendRequest},
    header::PROXY_AUTHORIZATION,
};
use hyper_util::rt::TokioIo;

use super::{BUFFER, authority::Authority, refusal::Refusal, socket::Side};
use crate::net::{connection, firewall::Admission, forward::Forwarding, proxy::Proxies};

pub(super) struct Upstream<'a> {
    admission: &'a Arc<Admission>,
    proxies: &'a Proxies,
    /// It speaks TLS if the client does.
    authority: Option<&'a Authority>,
    is_connecting: &'a AtomicBool,
    idle: Cell<Option<Link>>,
}

struct Link {
    sender: SendRequest<Incoming>,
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
        is_connecting: &'a AtomicBool,
    ) -> Self {
        Self {
            admission,
            proxies,
            authority,
            is_connecting,
            idle: Cell::new(None),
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
        let stream =
            connection::tune(&socket).and_then(|()| Side::Server.stream(&socket, admission));
        let mut stream = stream.map_err(Failure::Broken)?;
        if let Some(authority) = self.authority {
            let secured = authority.connect(stream, &admission.account.target).await;
            stream = secured.map_err(Refusal::bad_gateway)?;
        }
        let handshake = http1::Builder::new()
            .preserve_header_case(true)
            .title_case_headers(true)
            .allow_obsolete_multiline_headers_in_responses(true)
            .max_buf_size(BUFFER)
            .handshake(TokioIo::new(stream));
        let (sender, driver) = handshake.await.map_err(broken)?;
        // Its errors reach the request or the body that they concern.
        tokio::spawn(driver.with_upgrades());
        Ok(Link { sender, forwarding })
    }

    /// Has a connection ready for [`send`](Self::send).
    pub(super) async fn prepare(&self) -> Result<(), Failure> {
        // While a person was asked, the loop has not seen whether the host hung up.
        tokio::task::yield_now().await;
        if let Some(mut link) = self.idle.take()
            && link.sender.ready().await.is_ok()
        {
            self.idle.set(Some(link));
            return Ok(());
        }
        self.is_connecting.store(true, Relaxed);
        let link = self.connect().await;
        self.is_connecting.store(false, Relaxed);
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
        let response = link.sender.send_request(request).await.map_err(broken)?;
        if let Some(forwarding) = &link.forwarding {
            let is_squids = response.headers().contains_key("x-squid-error");
            let checked = forwarding.check_answer(response.status().as_u16(), is_squids);
            checked
                .map_err(|why| Refusal::bad_gateway(format!("{}: {why}", forwarding.failure)))?;
        }
        self.idle.set(Some(link));
        Ok(response)
    }
}
