//! All that a sandbox may reach. The supervisor keeps it, and sends the relay each new version.

use launch::spec::{AddressRange, ByteSize, HostRule, Limit, Rate};
use serde::{Deserialize, Serialize};

use super::{http_rule::HttpRule, secrets::Key};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Allowlist {
    /// Those of `--allow-net`.
    pub(crate) hosts: Vec<HostRule>,
    pub(crate) requests: Vec<HttpRule>,
    /// The hosts that have had such a rule. Revoking the last one must not open them wider.
    pub(crate) narrowed: Vec<HostRule>,
    pub(crate) secrets: Vec<Key>,
    /// Whether a connection or a request that no rule allows is held for approval.
    pub(crate) holds_unlisted: bool,
    pub(crate) has_policy: bool,
    /// The ranges that a name may lead into although they are not public.
    pub(crate) private: Vec<AddressRange>,
    pub(crate) max_connections: Limit<Rate>,
    pub(crate) max_requests: Limit<Rate>,
    pub(crate) max_bytes: Limit<ByteSize>,
}

impl Allowlist {
    /// All that a connection may be made to.
    pub(crate) fn rules(&self) -> impl Iterator<Item = &HostRule> {
        let of_requests = self.requests.iter().map(|it| &it.host);
        (self.hosts.iter().chain(of_requests)).chain(self.secrets.iter().flat_map(|it| &it.hosts))
    }

    /// Those whose requests the relay reads, through TLS too.
    pub(crate) fn intercepted(&self) -> impl Iterator<Item = &HostRule> {
        (self.narrowed.iter()).chain(self.secrets.iter().flat_map(|it| &it.hosts))
    }

    pub(crate) fn add_request(&mut self, rule: HttpRule) {
        if !self.narrowed.contains(&rule.host) {
            self.narrowed.push(rule.host.clone());
        }
        if !self.requests.contains(&rule) {
            self.requests.push(rule);
        }
    }
}
