//! The hosts and address ranges that a sandbox may reach, as people write them. A name is kept
//! as DNS carries it: in lower-case ASCII, without a final dot.

use std::{fmt, net::IpAddr, str::FromStr};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::error::Error;

/// The most rules that a sandbox holds.
pub const MAX_HOSTS: usize = 1024;

/// One `--allow-net`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HostRule {
    pub hosts: Hosts,
    /// `None` stands for the ports of the web.
    pub port: Option<u16>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Hosts {
    /// Every name and every public address.
    Any,
    Name(String),
    /// The names below this one, at any depth, but not the name itself.
    Below(String),
    Range(AddressRange),
    Loopback,
}

impl HostRule {
    /// Refuses the words that other tools take for a whole mode. It is no part of parsing, as the
    /// stored options of an earlier run must still be read.
    pub fn check(&self) -> Result<(), Error> {
        let Hosts::Name(name) = &self.hosts else {
            return Ok(());
        };
        let fix = match name.as_str() {
            "all" | "any" | "everything" | "full" | "open" | "unrestricted" | "internet"
            | "public" | "default" | "bridge" | "true" | "yes" | "on" | "enabled" => {
                "write '*' for every public host on ports 80 and 443, or '*:PORT'"
            }
            "none" | "false" | "no" | "off" | "disabled" | "deny" => {
                "leave the option out for no network"
            }
            "host" | "local" | "loopback" => "write localhost:PORT for a port of this machine",
            "tcp" | "udp" | "http" | "https" | "port" => "write HOST:PORT or '*:PORT', for TCP",
            _ => return Ok(()),
        };
        Err(Error::invalid(format!(
            "--allow-net {self}: that would be a host named {name}; {fix}"
        )))
    }

    /// Whether the rule covers this name on some port, so that the name should resolve.
    pub fn knows_name(&self, name: &str) -> bool {
        let name = name.strip_suffix('.').unwrap_or(name).to_ascii_lowercase();
        is_name(&name)
            && match &self.hosts {
                Hosts::Any => true,
                Hosts::Name(own) => name == *own,
                Hosts::Below(parent) => name.strip_suffix(parent).is_some_and(|s| s.ends_with('.')),
                Hosts::Range(_) | Hosts::Loopback => false,
            }
    }
}

impl FromStr for HostRule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        read_rule(text.trim()).map_err(|why| format!("{text:?} is not a host: {why}"))
    }
}

fn read_rule(text: &str) -> Result<HostRule, String> {
    if let Some((_, rest)) = text.split_once("://") {
        let authority = rest.split(['/', '?', '#']).next().unwrap_or(rest);
        let host = authority.rsplit('@').next().unwrap_or(authority);
        return Err(format!("it is a URL; write {host:?}"));
    }
    if text.contains([',', ' ']) {
        return Err("give each host an --allow-net of its own".into());
    }
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if !port.contains(']') => (host, Some(port)),
        _ => (text, None),
    };
    if host.contains(':') && !host.starts_with('[') {
        return Err(
            "write HOST:PORT, with an IPv6 address in brackets, as in [2001:db8::1]:443".into(),
        );
    }
    let port = port.map(|port| port.parse().ok().filter(|&port: &u16| port != 0));
    let port = port.map(|port| port.ok_or("a port is a number from 1 to 65535"));
    let (hosts, port) = (read_hosts(host)?, port.transpose()?);
    if hosts == Hosts::Loopback && port.is_none() {
        return Err("name the port to reach, as in localhost:11434".into());
    }
    Ok(HostRule { hosts, port })
}

fn read_hosts(text: &str) -> Result<Hosts, String> {
    let numeric = |c: char| c.is_ascii_digit() || c == '.' || c == '/';
    if text == "*" {
        Ok(Hosts::Any)
    } else if let Some(parent) = text.strip_prefix("*.") {
        Ok(Hosts::Below(read_name(parent)?))
    } else if text.starts_with('[') || !text.is_empty() && text.chars().all(numeric) {
        let range: AddressRange = text.parse()?;
        match range.to_string().as_str() {
            "127.0.0.1" | "::1" => Ok(Hosts::Loopback),
            _ if range.address.is_loopback()
                || range.is_single() && range.address.is_unspecified() =>
            {
                Err("to reach a port of this machine, write localhost:PORT".into())
            }
            _ => Ok(Hosts::Range(range)),
        }
    } else {
        let name = read_name(text)?;
        Ok(if name == "localhost" {
            Hosts::Loopback
        } else {
            Hosts::Name(name)
        })
    }
}

/// Only letter case is folded. The rest of IDNA's mapping needs tables that would add 150 KB to
/// `hutch`, and a name that depends on it matches nothing.
fn read_name(text: &str) -> Result<String, String> {
    if text.contains('*') {
        return Err("a star stands alone or first, as in *.example.com".into());
    }
    if text.contains('/') {
        return Err("leave out the path; a host is allowed as a whole".into());
    }
    let mut name = String::new();
    for label in text.strip_suffix('.').unwrap_or(text).split(['.', '。']) {
        let label: String = label.chars().flat_map(char::to_lowercase).collect();
        if label.is_ascii() || label.len() > 252 {
            name += &label;
        } else {
            name += "xn--";
            name += &punycode::encode(&label).map_err(|()| "write it in its xn-- form")?;
        }
        name.push('.');
    }
    name.pop();
    if !is_name(&name) {
        return Err("write a name such as pypi.org or *.example.com, or an address".into());
    }
    Ok(name)
}

/// A name ends in a label that is no number: resolvers read `0x7f.1` as an address.
fn is_name(name: &str) -> bool {
    let letter = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_';
    let label = |label: &str| (1..=63).contains(&label.len()) && label.bytes().all(letter);
    let last = name.rsplit('.').next().unwrap_or(name);
    let number = match last.strip_prefix("0x") {
        Some(digits) => digits.bytes().all(|byte| byte.is_ascii_hexdigit()),
        None => last.bytes().all(|byte| byte.is_ascii_digit()),
    };
    name.len() <= 253 && name.split('.').all(label) && !number
}

impl fmt::Display for HostRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.hosts {
            Hosts::Any => f.write_str("*"),
            Hosts::Name(name) => f.write_str(name),
            Hosts::Below(parent) => write!(f, "*.{parent}"),
            Hosts::Range(range) if range.address.is_ipv6() => write!(f, "[{range}]"),
            Hosts::Range(range) => range.fmt(f),
            Hosts::Loopback => f.write_str("localhost"),
        }?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

impl Serialize for HostRule {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for HostRule {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        String::deserialize(from)?
            .parse()
            .map_err(de::Error::custom)
    }
}

/// An address or a CIDR range.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct AddressRange {
    address: IpAddr,
    prefix: u8,
}

/// The address at the top of 128 bits, so that one mask serves both families.
fn leading_bits(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => u128::from(address.to_bits()) << 96,
        IpAddr::V6(address) => address.to_bits(),
    }
}

fn width(address: IpAddr) -> u8 {
    if address.is_ipv4() { 32 } else { 128 }
}

impl AddressRange {
    pub fn address(&self) -> IpAddr {
        self.address
    }

    pub fn prefix(&self) -> u8 {
        self.prefix
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        let address = address.to_canonical();
        let same = (leading_bits(address) ^ leading_bits(self.address)).leading_zeros();
        address.is_ipv4() == self.address.is_ipv4() && same >= self.prefix.into()
    }

    pub fn is_single(&self) -> bool {
        self.prefix == width(self.address)
    }
}

impl FromStr for AddressRange {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wrong =
            || format!("{text:?} is not an address or a range, such as 10.1.2.3 or 10.0.0.0/8");
        let bare = match text.strip_prefix('[') {
            Some(rest) => rest
                .split_once(']')
                .map(|(a, b)| [a, b].concat())
                .ok_or_else(wrong)?,
            None => text.to_owned(),
        };
        let (address, prefix) = bare
            .split_once('/')
            .map_or((&*bare, None), |(a, p)| (a, Some(p)));
        let address: IpAddr = address.parse().map_err(|_| wrong())?;
        let prefix = prefix
            .map_or(Ok(width(address)), str::parse)
            .map_err(|_| wrong())?;
        if prefix > width(address) {
            return Err(wrong());
        }
        let canonical = address.to_canonical();
        if address != canonical {
            return Err(format!("write {text:?} as IPv4, {canonical}"));
        }
        // 10.1.2.3/8 may be a slip for one address, so it must not open sixteen million.
        let host_bits = leading_bits(address).checked_shl(prefix.into());
        if host_bits.is_some_and(|bits| bits != 0) {
            return Err(format!(
                "{text:?} is not the start of its range; write the range's first address, or leave out /{prefix}"
            ));
        }
        Ok(Self { address, prefix })
    }
}

impl fmt::Display for AddressRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_single() {
            write!(f, "{}", self.address)
        } else {
            write!(f, "{}/{}", self.address, self.prefix)
        }
    }
}

impl Serialize for AddressRange {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for AddressRange {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        String::deserialize(from)?
            .parse()
            .map_err(de::Error::custom)
    }
}
