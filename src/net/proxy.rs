//! The host's own HTTP proxy, as its environment names it. A proxy that is set but can't be used
//! is never bypassed, and its password appears in no message.

use std::{
    env, fmt,
    io::{self, Read, Write},
    net::{IpAddr, TcpStream, ToSocketAddrs},
    time::Instant,
};

use base64::{Engine, engine::general_purpose::STANDARD};
use launch::spec::AddressRange;
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

use super::{
    forward::{Forwarding, login_line},
    upstream::{PATIENCE, connect_to_any},
};

const LONGEST_REPLY: usize = 16 * 1024;

/// A connection, and how to speak on it if it ends at a proxy that gave no tunnel.
pub(crate) type Route = (TcpStream, Option<Forwarding>);

#[derive(Serialize, Deserialize)]
pub(crate) struct Proxies {
    plain: Option<Proxy>,
    other: Option<Proxy>,
    exceptions: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Proxy {
    pub(super) variable: String,
    url: String,
}

impl fmt::Debug for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.variable)
    }
}

impl Proxies {
    pub(crate) fn from_env() -> Self {
        Self::read(|name| env::var(name).ok())
    }

    pub(super) fn read(variable: impl Fn(&str) -> Option<String>) -> Self {
        let set = |name: &str| {
            let value = variable(name).filter(|value| !value.trim().is_empty())?;
            Some((name.to_owned(), value))
        };
        let either_case = |name: &str| set(&name.to_ascii_lowercase()).or_else(|| set(name));
        let (_, exceptions) = either_case("NO_PROXY").unwrap_or_default();
        let proxy = |name| {
            let (variable, url) = either_case(name).or_else(|| either_case("ALL_PROXY"))?;
            Some(Proxy { variable, url })
        };
        Self {
            plain: proxy("HTTP_PROXY"),
            other: proxy("HTTPS_PROXY"),
            exceptions: exceptions.to_ascii_lowercase(),
        }
    }

    pub(crate) fn choose(&self, host: &str, port: u16, is_plain: bool) -> Option<&Proxy> {
        // To a proxy these would mean its own machine.
        let is_loopback = host.parse().is_ok_and(|it: IpAddr| it.is_loopback());
        let local = is_loopback || host == "localhost" || host.ends_with(".localhost");
        let mut exceptions = self.exceptions.split([',', ' ']);
        let excepted = exceptions.any(|entry| excepts(entry, host, port));
        let proxy = if is_plain { &self.plain } else { &self.other };
        proxy.as_ref().filter(|_| !local && !excepted)
    }
}

fn excepts(entry: &str, host: &str, port: u16) -> bool {
    let entry = match entry.parse::<AddressRange>() {
        Ok(_) => entry,
        Err(_) => entry.strip_suffix(&format!(":{port}")).unwrap_or(entry),
    };
    if entry == "*" {
        return true;
    }
    if let Ok(address) = host.parse() {
        let range = entry.parse::<AddressRange>();
        return range.is_ok_and(|it| it.contains(address));
    }
    let domain = entry.trim_start_matches('*').trim_matches('.');
    let rest = host.strip_suffix(domain);
    !domain.is_empty() && rest.is_some_and(|it| it.is_empty() || it.ends_with('.'))
}

impl Proxy {
    /// Asks for a tunnel. If the proxy gives none and the client `speaks_http`, it is to forward.
    pub(crate) fn reach(
        &self,
        host: &str,
        port: u16,
        speaks_http: &dyn Fn() -> bool,
    ) -> Result<Route, String> {
        let target = match host.contains(':') {
            true => format!("[{host}]:{port}"),
            false => format!("{host}:{port}"),
        };
        let variable = &self.variable;
        let failure = format!("could not reach {target} through the proxy in {variable}");
        let attempt = || {
            let (mut stream, login) = self.connect()?;
            let line = login_line(login.as_deref());
            let request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{line}\r\n");
            stream.write_all(request.as_bytes())?;
            match read_status(&mut stream)? {
                200..300 => Ok((stream, None)),
                400 | 403 | 405 | 501 if speaks_http() => {
                    drop(stream);
                    let forwarding = Forwarding {
                        authority: target.strip_suffix(":80").unwrap_or(&target).into(),
                        login,
                        failure: failure.clone(),
                    };
                    Ok((self.connect()?.0, Some(forwarding)))
                }
                status => Err(io::Error::other(declined(status))),
            }
        };
        attempt().map_err(|why| {
            format!("{failure}: {why}; correct that variable, or list the host in NO_PROXY")
        })
    }

    /// Also returns the header's value that logs in, if there is a login.
    fn connect(&self) -> io::Result<(TcpStream, Option<String>)> {
        let url = self.url.trim();
        let (scheme, rest) = url.split_once("://").unwrap_or(("http", url));
        if !scheme.eq_ignore_ascii_case("http") {
            return Err(io::Error::other("only http:// proxies are supported"));
        }
        let (login, place) = rest.rsplit_once('@').unwrap_or(("", rest));
        let place = place.split('/').next().unwrap_or(place);
        let (host, port) = match place.rsplit_once(':') {
            Some((host, port)) if !port.ends_with(']') => (host, port),
            _ => (place, "80"),
        };
        let not_a_number = |_| io::Error::other("its port is not a number");
        let port = port.parse().map_err(not_a_number)?;
        let found = (host.trim_matches(['[', ']']), port).to_socket_addrs()?;
        let addresses: Vec<_> = found.map(|address| address.ip()).collect();
        let mut header = None;
        if !login.is_empty() {
            let mut pair: Vec<u8> = percent_decode_str(login).collect();
            pair.extend((!login.contains(':')).then_some(b':'));
            header = Some(format!("Basic {}", STANDARD.encode(pair)));
        }
        Ok((connect_to_any(&addresses, port)?, header))
    }
}

pub(super) fn declined(status: u16) -> String {
    match status {
        407 => "it wants another user name or password (407)".into(),
        _ => format!("it answered {status}"),
    }
}

/// Reads byte by byte, because what follows the reply belongs to a server that speaks first.
fn read_status(stream: &mut TcpStream) -> io::Result<u16> {
    let deadline = Instant::now() + PATIENCE;
    stream.set_read_timeout(Some(PATIENCE))?;
    let mut reply = Vec::new();
    while !reply.ends_with(b"\n\r\n") && !reply.ends_with(b"\n\n") {
        let mut byte = [0];
        if reply.len() == LONGEST_REPLY
            || Instant::now() > deadline
            || stream.read_exact(&mut byte).is_err()
        {
            return Err(io::Error::other("it gave no complete answer"));
        }
        reply.extend(byte);
    }
    stream.set_read_timeout(None)?;
    // Only the status counts, and it is known before the first header is turned down.
    let mut response = httparse::Response::new(&mut []);
    let _ = response.parse(&reply);
    (response.code).ok_or_else(|| io::Error::other("its answer is not HTTP"))
}
