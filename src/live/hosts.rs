//! The hosts that a running sandbox may connect to, and changes to them.

use std::time::Instant;

use launch::{
    Error, Result,
    spec::{HostRule, MAX_HOSTS},
};

use super::Revoked;
use crate::sandbox::Sandbox;

/// Each rule, with its expiry.
pub(super) struct Hosts(pub(super) Vec<(HostRule, Option<Instant>)>);

impl Hosts {
    pub(super) fn new(at_launch: &[HostRule]) -> Self {
        Self(at_launch.iter().map(|rule| (rule.clone(), None)).collect())
    }

    pub(super) fn find(&self, rule: &HostRule) -> Option<usize> {
        self.0.iter().position(|(known, _)| known == rule)
    }

    pub(super) fn next_expiry(&self) -> Option<(Instant, usize)> {
        let rules = self.0.iter().enumerate();
        rules.filter_map(|(index, it)| Some((it.1?, index))).min()
    }

    pub(super) fn grant(
        &mut self,
        sandbox: &Sandbox,
        rule: &HostRule,
        expires_at: Option<Instant>,
    ) -> Result<()> {
        if let Some(index) = self.find(rule) {
            self.0[index].1 = expires_at;
        } else if self.0.len() < MAX_HOSTS {
            sandbox.features.network.allow(&sandbox.init, rule)?;
            self.0.push((rule.clone(), expires_at));
        } else {
            return Err(Error::invalid(format!(
                "the limit of {MAX_HOSTS} hosts is reached; revoke one"
            )));
        }
        Ok(())
    }

    /// An error leaves the revoke unproven.
    pub(super) fn revoke(&mut self, sandbox: &Sandbox, index: usize) -> Result<Revoked> {
        let (rule, _) = self.0.remove(index);
        let connections = sandbox.features.network.revoke(&rule)?;
        let spelled = rule.to_string();
        let name = spelled.split(':').next().unwrap_or_default();
        let wider = self.0.iter().filter(|(other, _)| other.knows_name(name));
        let warnings = wider
            .map(|(other, _)| format!("{other} is still allowed, and covers that name"))
            .collect();
        Ok(Revoked {
            connections,
            warnings,
            ..Revoked::default()
        })
    }
}
