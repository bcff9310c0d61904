//! The HTTP client of the exporter, the policy engine and image pulls, with the relay's rules on
//! proxies and on sources of names.

use std::{
    io::{self, Read, Write},
    net::TcpStream,
    time::Duration,
};

use isolate::sys;
use jiff::{Timestamp, fmt::rfc2822::DateTimeParser};
use ureq::{
    Agent, Error,
    config::{Config, ConfigBuilder},
    http::Uri,
    tls::{ClientCert, RootCerts, TlsConfig},
    typestate::AgentScope,
    unversioned::{
        resolver::{ResolvedSocketAddrs, Resolver},
        transport::{
            Buffers, ConnectionDetails, Connector, LazyBuffers, NextTimeout, RustlsConnector,
            Transport,
        },
    },
};

use crate::net::{
    forward::Rewriter,
    proxy::{Proxies, Proxy},
};

/// For a client that goes straight to its server.
pub(super) fn config(roots: RootCerts, client: Option<ClientCert>) -> ConfigBuilder<AgentScope> {
    sys::resolver::use_only_built_in_sources();
    // ring has no post-quantum key exchange, which is all that rustls holds against it.
    #[allow(deprecated)]
    let provider = rustls::crypto::ring::default_provider();
    let tls = TlsConfig::builder().unversioned_rustls_crypto_provider(provider.into());
    Agent::config_builder()
        .proxy(None)
        // The headers hold credentials for one address alone.
        .max_redirects(0)
        .http_status_as_error(false)
        .user_agent(concat!("hutch/", env!("CARGO_PKG_VERSION")))
        .tls_config(tls.root_certs(roots).client_cert(client).build())
}

/// Goes through the host's proxy for `url`, if it has one.
pub(super) fn through_proxy(config: Config, url: &Uri) -> Agent {
    let is_plain = url.scheme_str() == Some("http");
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
    let host = host.to_ascii_lowercase();
    let port = url.port_u16().unwrap_or(if is_plain { 80 } else { 443 });
    let Some(proxy) = Proxies::from_env().choose(&host, port, is_plain).cloned() else {
        return config.new_agent();
    };
    let connector = ThroughProxy { proxy, host, port }.chain(RustlsConnector::default());
    Agent::with_parts(config, connector, LeftToProxy)
}

/// `Retry-After` is a number of seconds or a date.
pub(super) fn pause_in(retry_after: &str) -> Option<Duration> {
    if let Ok(seconds) = retry_after.parse() {
        return Some(Duration::from_secs(seconds));
    }
    let date = DateTimeParser::new().parse_timestamp(retry_after).ok()?;
    date.duration_since(Timestamp::now()).try_into().ok()
}

#[derive(Debug)]
struct LeftToProxy;

impl Resolver for LeftToProxy {
    fn resolve(&self, _: &Uri, _: &Config, _: NextTimeout) -> Result<ResolvedSocketAddrs, Error> {
        Ok(self.empty())
    }
}

#[derive(Debug)]
struct ThroughProxy {
    proxy: Proxy,
    host: String,
    port: u16,
}

impl Connector for ThroughProxy {
    type Out = ProxyTransport;

    fn connect(
        &self,
        details: &ConnectionDetails,
        _: Option<()>,
    ) -> Result<Option<ProxyTransport>, Error> {
        let route = (self.proxy).reach(&self.host, self.port, &|| !details.needs_tls());
        let (stream, forwarding) = route.map_err(io::Error::other)?;
        let config = details.config;
        Ok(Some(ProxyTransport {
            stream,
            rewriter: forwarding.map(|it| it.request()),
            buffers: LazyBuffers::new(config.input_buffer_size(), config.output_buffer_size()),
        }))
    }
}

#[derive(Debug)]
struct ProxyTransport {
    stream: TcpStream,
    rewriter: Option<Rewriter>,
    buffers: LazyBuffers,
}

impl Transport for ProxyTransport {
    fn buffers(&mut self) -> &mut dyn Buffers {
        &mut self.buffers
    }

    fn transmit_output(&mut self, amount: usize, timeout: NextTimeout) -> Result<(), Error> {
        (self.stream).set_write_timeout(timeout.for_write().not_zero().map(|it| *it))?;
        let bytes = &self.buffers.output()[..amount];
        let rewritten = self.rewriter.as_mut().map(|it| it.rewrite(bytes));
        let rewritten = rewritten.transpose().map_err(io::Error::other)?;
        Ok((self.stream).write_all(rewritten.as_deref().unwrap_or(bytes))?)
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, Error> {
        let timeout = timeout.for_read();
        (self.stream).set_read_timeout(timeout.not_zero().map(|it| *it))?;
        let count = match self.stream.read(self.buffers.input_append_buf()) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                Err(Error::Timeout(timeout.reason))
            }
            read => Ok(read?),
        }?;
        self.buffers.input_appended(count);
        Ok(count > 0)
    }

    /// Keeps it from being used again, as a forwarded connection takes only one request.
    fn is_open(&mut self) -> bool {
        false
    }
}
