//! Which connections one `--allow-net` lets through.

use std::net::IpAddr;

use launch::spec::{HostRule, Hosts};

use super::public::is_public;

const WEB_PORTS: [u16; 2] = [80, 443];

pub(super) const ANY: HostRule = HostRule {
    hosts: Hosts::Any,
    port: None,
};

pub(crate) fn allows_name(rule: &HostRule, name: &str, port: u16) -> bool {
    ports(rule).contains(&port) && rule.knows_name(name)
}

/// Whether a program may connect to this address without having looked up a name.
pub(crate) fn allows_address(rule: &HostRule, address: IpAddr, port: u16) -> bool {
    let address = address.to_canonical();
    ports(rule).contains(&port)
        && match &rule.hosts {
            Hosts::Any => is_public(address),
            // Both mean the host itself, which only localhost:PORT opens.
            Hosts::Range(_) if address.is_loopback() || address.is_unspecified() => false,
            Hosts::Range(range) => range.contains(address),
            _ => false,
        }
}

pub(crate) fn host_loopback_port(rule: &HostRule) -> Option<u16> {
    rule.port.filter(|_| rule.hosts == Hosts::Loopback)
}

pub(super) fn ports(rule: &HostRule) -> &[u16] {
    match rule.port {
        Some(_) => rule.port.as_slice(),
        None => &WEB_PORTS,
    }
}
