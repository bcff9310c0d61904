//! The rules and secrets that repeat a sandbox's requests to the hosts whose requests were read.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use launch::spec::{HostRule, Spec};

use crate::{
    events::HttpRequest,
    net::{
        http_rule::{HttpRule, readings},
        rules::{allows_address, allows_name, host_loopback_port},
    },
};

/// With more requests under one rule, that rule stays as it was.
const MOST_LISTED: usize = 32;

/// A host and a port from the log.
pub(super) struct Reached(pub(super) HostRule, String, u16);

impl Reached {
    pub(super) fn new(host: &str, port: u16) -> Option<Self> {
        let host = host.trim_matches(['[', ']']);
        let spelled = match host.contains(':') {
            true => format!("[{host}]:{port}"),
            false => format!("{host}:{port}"),
        };
        Some(Self(spelled.parse().ok()?, host.into(), port))
    }

    pub(super) fn is_allowed_by(&self, logged: &HostRule) -> bool {
        match (host_loopback_port(&self.0), self.1.parse::<IpAddr>()) {
            (Some(port), _) => host_loopback_port(logged) == Some(port),
            (None, Ok(address)) => allows_address(logged, address, self.2),
            (None, Err(_)) => allows_name(logged, &self.1, self.2),
        }
    }
}

#[derive(Default)]
pub(super) struct Requests {
    logged_rules: Vec<HttpRule>,
    logged_secrets: Vec<(String, HostRule)>,
    /// By the rule that allowed them. `None` once they can't be listed.
    made: BTreeMap<String, Option<BTreeSet<String>>>,
    /// As `--secret` takes them.
    pub(super) secrets: BTreeSet<String>,
}

impl Requests {
    pub(super) fn new(spec: &Spec) -> Self {
        let mut requests = Self::default();
        (requests.logged_rules).extend(spec.allow_http.iter().flat_map(|it| it.parse()));
        for secret in &spec.secret {
            let hosts = secret.hosts.split(',').flat_map(str::parse);
            (requests.logged_secrets).extend(hosts.map(|it| (secret.name.clone(), it)));
        }
        requests
    }

    /// Whether its requests were read from the start. `--allow-net` would let all of them through.
    pub(super) fn covers(&self, host: &Reached) -> bool {
        let of_rules = self.logged_rules.iter().map(|it| &it.host);
        let mut all = of_rules.chain(self.logged_secrets.iter().map(|it| &it.1));
        all.any(|it| host.is_allowed_by(it))
    }

    /// `None` if the logged options did not allow it.
    pub(super) fn note(&mut self, request: &HttpRequest) -> Option<()> {
        let host = Reached::new(&request.host, request.port).filter(|it| self.covers(it))?;
        let (method, path) = (&request.method, &request.path);
        let read = readings(path).ok()?;
        let rules = Vec::from_iter(
            self.logged_rules
                .iter()
                .filter(|it| host.is_allowed_by(&it.host)),
        );
        let wide = match rules.is_empty() {
            true => format!("{}/*", host.0),
            false => {
                let mut rule = rules
                    .into_iter()
                    .find(|it| it.allows(method, &read))?
                    .clone();
                rule.host = host.0.clone();
                rule.to_string()
            }
        };
        let made = self.made.entry(wide).or_insert(Some(BTreeSet::new()));
        made.as_mut()
            .map(|it| it.insert(format!("{method} {}{path}", host.0)));
        // In a rule, a star would stand for more than itself.
        made.take_if(|it| it.len() > MOST_LISTED || read.iter().any(|it| it.contains('*')));
        for (name, logged) in &self.logged_secrets {
            if request.secrets.contains(name) && host.is_allowed_by(logged) {
                self.secrets.insert(format!("{name}@{}", host.0));
            }
        }
        Some(())
    }

    /// As `--allow-http` takes them.
    pub(super) fn rules(&self) -> Vec<&String> {
        let listed = self.made.iter().map(|(wide, made)| match made {
            Some(each) => Vec::from_iter(each),
            None => vec![wide],
        });
        listed.flatten().collect()
    }
}
