//! A running sandbox's hosts, rules, secrets and ports, and changes to them.

use std::time::Instant;

use launch::{Error, Result, spec::MAX_HOSTS};

use super::Revoked;
use crate::{net::grants::NetGrant, sandbox::Sandbox};

/// Of secrets, and of ports, as at launch.
const MOST_OTHERS: usize = 64;

/// Each grant, with its expiry.
pub(super) struct Hosts(pub(super) Vec<(NetGrant, Option<Instant>)>);

impl Hosts {
    pub(super) fn new(sandbox: &Sandbox) -> Self {
        let mut hosts = Self(Vec::new());
        for grant in sandbox.features.network.grants_at_launch() {
            if hosts.0.iter().all(|(known, _)| *known != grant) {
                hosts.0.push((grant, None));
            }
        }
        hosts
    }

    pub(super) fn find(&self, asked: &NetGrant) -> Option<usize> {
        self.0.iter().position(|(known, _)| asked.names(known))
    }

    pub(super) fn next_expiry(&self) -> Option<(Instant, usize)> {
        let rules = self.0.iter().enumerate();
        rules.filter_map(|(index, it)| Some((it.1?, index))).min()
    }

    /// A host's port 0 becomes the one that was free.
    pub(super) fn grant(
        &mut self,
        sandbox: &Sandbox,
        grant: &mut NetGrant,
        expires_at: Option<Instant>,
    ) -> Result<()> {
        let (most, what) = match grant {
            NetGrant::Host(_) => (MAX_HOSTS, "hosts"),
            NetGrant::Requests(_) => (MAX_HOSTS, "rules"),
            NetGrant::Secret(_) => (MOST_OTHERS, "secrets"),
            NetGrant::Port(_) => (MOST_OTHERS, "ports"),
        };
        let is_full = self
            .0
            .iter()
            .filter(|it| it.0.kind() == grant.kind())
            .count()
            >= most;
        let (network, init) = (&sandbox.features.network, &sandbox.init);
        match self.0.iter_mut().find(|(known, _)| grant.repeats(known)) {
            Some(entry) => {
                match grant {
                    NetGrant::Secret(_) => network.grant(init, grant)?,
                    _ => grant.clone_from(&entry.0),
                }
                *entry = (grant.clone(), expires_at);
            }
            None if is_full => {
                let why = format!("the limit of {most} {what} is reached; revoke one");
                return Err(Error::invalid(why));
            }
            None => {
                network.grant(init, grant)?;
                self.0.push((grant.clone(), expires_at));
            }
        }
        Ok(())
    }

    /// An error leaves the revoke unproven.
    pub(super) fn revoke(&mut self, sandbox: &Sandbox, index: usize) -> Result<Revoked> {
        let (grant, _) = self.0.remove(index);
        let connections = sandbox.features.network.revoke(&grant)?;
        let mut warnings = Vec::new();
        if let NetGrant::Host(rule) = grant {
            let spelled = rule.to_string();
            let name = spelled.split(':').next().unwrap_or_default();
            let covers = |it: &&NetGrant| it.hosts().iter().any(|it| it.knows_name(name));
            let wider = self.0.iter().map(|it| &it.0).filter(covers);
            warnings.extend(wider.map(|it| format!("{it} is still allowed, and covers that name")));
        }
        Ok(Revoked {
            connections,
            warnings,
            ..Revoked::default()
        })
    }
}
