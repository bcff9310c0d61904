//! Where a connection is meant to go.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use launch::spec::HostRule;

use super::rules::{allows_address, allows_name, host_loopback_port};

#[derive(Clone)]
pub(super) enum Host {
    Name(Arc<str>),
    Address(IpAddr),
    /// The host's own loopback.
    Localhost,
}

#[derive(Clone)]
pub(super) struct Endpoint {
    pub(super) host: Host,
    pub(super) port: u16,
}

impl Host {
    /// What a client may call it.
    pub(super) fn names(&self) -> Vec<String> {
        match self {
            Self::Localhost => ["localhost", "127.0.0.1", "::1"].map(Into::into).into(),
            _ => vec![self.to_string()],
        }
    }
}

impl Endpoint {
    pub(super) fn is_name(&self) -> bool {
        matches!(self.host, Host::Name(_))
    }

    pub(super) fn is_allowed_by(&self, rule: &HostRule) -> bool {
        match &self.host {
            Host::Name(name) => allows_name(rule, name, self.port),
            Host::Address(address) => allows_address(rule, *address, self.port),
            Host::Localhost => host_loopback_port(rule) == Some(self.port),
        }
    }

    pub(super) fn is_among<'a>(&self, rules: impl IntoIterator<Item = &'a HostRule>) -> bool {
        rules.into_iter().any(|rule| self.is_allowed_by(rule))
    }

    /// The host's loopback is only opened by a rule, since loopback is the sandbox's own.
    pub(super) fn can_be_approved(&self) -> bool {
        match &self.host {
            Host::Name(_) => true,
            Host::Address(address) => !address.is_loopback() && !address.is_unspecified(),
            Host::Localhost => false,
        }
    }

    pub(super) fn refusal(&self) -> String {
        format!("refused a connection to {self}; to allow it, add --allow-net {self}")
    }
}

/// As a policy and the log see it.
impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => f.write_str(name),
            Self::Address(address) => address.fmt(f),
            Self::Localhost => f.write_str("localhost"),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.host {
            Host::Address(address) => SocketAddr::new(*address, self.port).fmt(f),
            host => write!(f, "{host}:{}", self.port),
        }
    }
}
