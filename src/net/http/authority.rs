//! Both ends of the relay's TLS: a certificate authority that only its sandbox trusts, whose key
//! never leaves this process, and the check of the real hosts.

use std::{
    collections::HashMap,
    error::Error,
    io,
    sync::{Arc, LazyLock, Mutex},
};

use launch::lock;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use rustls::{
    AlertDescription, ClientConfig, ConfigBuilder, RootCertStore, ServerConfig, WantsVerifier,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, ServerName, pem::PemObject},
    server::Acceptor,
};
use tokio_rustls::{LazyConfigAcceptor, TlsConnector};

use super::{refusal, socket::Stream};
use crate::net::{endpoint::Endpoint, flow::Stop};

const HTTP_1_1: &[u8] = b"http/1.1";
const PROTOCOLS: [&[u8]; 2] = [HTTP_1_1, b"http/1.0"];
/// A sandbox can make up any number of names below a wildcard.
const MOST_KEPT: usize = 256;

pub(super) struct Authority {
    /// As PEM text.
    pub(super) certificate: String,
    issuer: Issuer<'static, KeyPair>,
    servers: Mutex<HashMap<String, Arc<ServerConfig>>>,
    /// The launch does not wait for it.
    connector: LazyLock<TlsConnector, Box<dyn FnOnce() -> TlsConnector + Send>>,
}

fn provider() -> Arc<CryptoProvider> {
    // ring has no post-quantum key exchange, which is all that rustls holds against it.
    #[allow(deprecated)]
    rustls::crypto::ring::default_provider().into()
}

fn connector(builder: ConfigBuilder<ClientConfig, WantsVerifier>, roots: &str) -> TlsConnector {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(CertificateDer::pem_slice_iter(roots.as_bytes()).flatten());
    let mut config = builder.with_root_certificates(store).with_no_client_auth();
    config.alpn_protocols = vec![HTTP_1_1.into()];
    Arc::new(config).into()
}

impl Authority {
    pub(super) fn new(roots: &str) -> Result<Self, Box<dyn Error>> {
        let client = ClientConfig::builder_with_provider(provider());
        let client = client.with_safe_default_protocol_versions()?;
        let (mut own, key, roots) = (
            CertificateParams::default(),
            KeyPair::generate()?,
            roots.to_owned(),
        );
        (own.distinguished_name).push(DnType::CommonName, "The authority of one hutch sandbox");
        own.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        own.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        Ok(Self {
            certificate: own.self_signed(&key)?.pem(),
            issuer: Issuer::new(own, key),
            servers: Mutex::default(),
            connector: LazyLock::new(Box::new(move || connector(client, &roots))),
        })
    }

    /// Each has a key of its own, from which rcgen takes the serial number.
    fn issue(&self, names: Vec<String>) -> Result<ServerConfig, Box<dyn Error>> {
        let (mut leaf, key) = (CertificateParams::new(names)?, KeyPair::generate()?);
        leaf.distinguished_name.push(DnType::CommonName, "hutch");
        // Python from 3.13 on insists on these.
        (leaf.is_ca, leaf.use_authority_key_identifier_extension) = (IsCa::ExplicitNoCa, true);
        leaf.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let chain = vec![leaf.signed_by(&key, &self.issuer)?.into()];
        let builder = ServerConfig::builder_with_provider(provider());
        let builder = builder
            .with_safe_default_protocol_versions()?
            .with_no_client_auth();
        let mut config = builder.with_single_cert(chain, key.into())?;
        config.alpn_protocols = PROTOCOLS.map(Into::into).into();
        // A client that closes with a ticket unread resets its connection, and loses its request.
        config.send_tls13_tickets = 0;
        Ok(config)
    }

    fn server_for(&self, target: &Endpoint) -> Result<Arc<ServerConfig>, Box<dyn Error>> {
        let (servers, host) = (&mut *lock(&self.servers), target.host.to_string());
        if let Some(known) = servers.get(&host) {
            return Ok(Arc::clone(known));
        }
        if servers.len() == MOST_KEPT {
            servers.clear();
        }
        let config = Arc::new(self.issue(target.host.names())?);
        servers.insert(host, Arc::clone(&config));
        Ok(config)
    }

    /// Answers a client as `target`, whatever name it asks for.
    pub(super) async fn accept(&self, client: Stream, target: &Endpoint) -> Result<Stream, Stop> {
        let start = LazyConfigAcceptor::new(Acceptor::default(), client).await?;
        let is_spoken = |it: &[u8]| PROTOCOLS.contains(&it);
        let has_protocol = (start.client_hello().alpn()).is_none_or(|mut all| all.any(is_spoken));
        let failed = |why| Stop::Refused(format!("cannot make a certificate for {target}: {why}"));
        let error = match start
            .into_stream(self.server_for(target).map_err(failed)?)
            .await
        {
            Ok(stream) => return Ok(Box::new(stream)),
            Err(_) if !has_protocol => return Err(Stop::Refused(refusal::only_http_1(target))),
            Err(error) => error,
        };
        use AlertDescription::{BadCertificate, CertificateUnknown, UnknownCA};
        match error.get_ref().and_then(|it| it.downcast_ref()) {
            // OpenSSL may send its alert in the clear, when a cipher is due.
            Some(
                rustls::Error::AlertReceived(BadCertificate | CertificateUnknown | UnknownCA)
                | rustls::Error::DecryptError,
            ) => Err(Stop::Refused(format!(
                "a program did not trust hutch's certificate for {target}, which has a secret or a \
                 rule; have it use the file that SSL_CERT_FILE names inside"
            ))),
            _ => Err(Stop::Broken),
        }
    }

    /// An error is the line for the user.
    pub(super) async fn connect(
        &self,
        server: Stream,
        target: &Endpoint,
    ) -> Result<Stream, String> {
        let name = ServerName::try_from(target.host.to_string());
        let name = name.map_err(|_| format!("{target} is no name that TLS can verify"))?;
        let failed = |error: io::Error| match error.get_ref().and_then(|it| it.downcast_ref()) {
            Some(rustls::Error::InvalidCertificate(_)) => format!(
                "sent nothing to {target}, as it could not be verified ({error}); if it has an \
                 authority of its own, name that in your SSL_CERT_FILE"
            ),
            _ => format!("could not start TLS with {target}: {error}"),
        };
        Ok(Box::new(
            self.connector.connect(name, server).await.map_err(failed)?,
        ))
    }
}
