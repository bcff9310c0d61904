//! Makes the host's side of a connection that the allowlist has let through. A name is resolved
//! once, and the connection goes to the very address that was checked.

use std::{
    fs, io,
    net::{IpAddr, SocketAddr, TcpStream, ToSocketAddrs},
    time::{Duration, Instant},
};

use launch::spec::AddressRange;

use super::{
    proxy::{Proxies, Route},
    public::is_public,
};

pub(super) const PATIENCE: Duration = Duration::from_secs(20);
/// How long one address may take while another is still to be tried.
const PATIENCE_WITH_OTHERS_LEFT: Duration = Duration::from_secs(3);

/// Blocks. An address is taken as it is, since a rule has allowed that very address. An error is a
/// sentence for the user.
pub(super) fn connect(
    proxies: &Proxies,
    host: &str,
    port: u16,
    allow_private: &[AddressRange],
    speaks_http: &dyn Fn() -> bool,
) -> Result<Route, String> {
    if let Some(proxy) = proxies.choose(host, port, port == 80) {
        return proxy.reach(host, port, speaks_http);
    }
    let addresses = match host.parse() {
        Ok(address) => vec![address],
        Err(_) => {
            let found = resolve(host).map_err(|why| format!("could not resolve {host}: {why}"))?;
            permitted(host, &found, allow_private)?
        }
    };
    connect_to_any(&addresses, port)
        .map(|stream| (stream, None))
        .map_err(|why| format!("could not connect to {host}:{port}: {why}"))
}

/// The final dot keeps the resolver from trying search domains, which would ask for names that
/// nobody allowed. It also keeps glibc from matching /etc/hosts, so that is read here.
fn resolve(name: &str) -> io::Result<Vec<IpAddr>> {
    let listed = in_hosts_file(&fs::read("/etc/hosts").unwrap_or_default(), name);
    if !listed.is_empty() {
        return Ok(listed);
    }
    let found = (format!("{name}."), 0).to_socket_addrs()?;
    Ok(found.map(|address| address.ip()).collect())
}

pub(super) fn in_hosts_file(file: &[u8], name: &str) -> Vec<IpAddr> {
    let entry = |line: &str| {
        let mut words = line.split('#').next()?.split_ascii_whitespace();
        let address = words.next()?.parse().ok()?;
        let is_named = words.any(|word| word.eq_ignore_ascii_case(name));
        is_named.then_some(address)
    };
    let text = String::from_utf8_lossy(file);
    text.lines().filter_map(entry).collect()
}

pub(super) fn permitted(
    name: &str,
    found: &[IpAddr],
    allow_private: &[AddressRange],
) -> Result<Vec<IpAddr>, String> {
    let open = |&address: &IpAddr| {
        is_public(address) || allow_private.iter().any(|range| range.contains(address))
    };
    let found = found.iter().map(IpAddr::to_canonical);
    match found.partition::<Vec<_>, _>(open) {
        (open, closed) if open.is_empty() && !closed.is_empty() => Err(format!(
            "{name} resolves to {0}, which is not a public address; --allow-private {0} would allow it",
            closed[0]
        )),
        (open, _) => Ok(open),
    }
}

/// Takes the families in turn, so that a dead IPv6 route costs one short wait.
pub(super) fn connect_to_any(addresses: &[IpAddr], port: u16) -> io::Result<TcpStream> {
    let mut left = addresses.to_vec();
    let deadline = Instant::now() + PATIENCE;
    let mut failure = io::Error::other("it has no address");
    let mut next = 0;
    while !left.is_empty() && Instant::now() < deadline {
        let address = left.remove(next);
        let most = match left.is_empty() {
            true => PATIENCE,
            false => PATIENCE_WITH_OTHERS_LEFT,
        };
        let rest = deadline.saturating_duration_since(Instant::now());
        let wait = rest.clamp(Duration::from_millis(1), most);
        match TcpStream::connect_timeout(&SocketAddr::new(address, port), wait) {
            Ok(stream) => return Ok(stream),
            Err(error) => failure = error,
        }
        let is_of_other_family = |it: &IpAddr| it.is_ipv4() != address.is_ipv4();
        next = left.iter().position(is_of_other_family).unwrap_or(0);
    }
    Err(failure)
}
