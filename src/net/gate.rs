//! Decides what may leave the sandbox, and knows every connection that did. One lock covers both,
//! so no connection slips between a revoke and its cut.

use std::{
    collections::HashMap,
    fmt,
    net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream},
    os::fd::{AsFd, OwnedFd},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Instant,
};

use super::{budget::Budget, dns::Query, names::Names, wire};
use crate::{
    spec::{AddressRange, HostRule},
    sys,
};

#[derive(Clone)]
pub(super) enum Host {
    Name(Arc<str>),
    Address(IpAddr),
    /// The host's own loopback.
    Localhost,
}

#[derive(Clone)]
pub(super) struct Target {
    pub(super) host: Host,
    pub(super) port: u16,
}

impl Target {
    fn is_allowed_by(&self, rule: &HostRule) -> bool {
        match &self.host {
            Host::Name(name) => rule.allows_name(name, self.port),
            Host::Address(address) => rule.allows_address(*address, self.port),
            Host::Localhost => rule.host_loopback_port() == Some(self.port),
        }
    }

    fn refusal(&self) -> String {
        format!("refused a connection to {self}; to allow it, add --allow-net {self}")
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.host {
            Host::Name(name) => write!(f, "{name}:{}", self.port),
            Host::Address(address) => SocketAddr::new(*address, self.port).fmt(f),
            Host::Localhost => write!(f, "localhost:{}", self.port),
        }
    }
}

struct Connection {
    target: Target,
    /// The client's, and the server's once it has answered.
    sockets: Vec<Arc<TcpStream>>,
    is_cut: bool,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) rules: Vec<HostRule>,
    pub(super) private: Vec<AddressRange>,
    pub(super) budget: Budget,
    names: Names,
    connections: HashMap<u64, Connection>,
    last_id: u64,
}

impl State {
    fn target_at(&self, destination: SocketAddr) -> Target {
        let host = match self.names.name_at(destination.ip()) {
            Some(name) => Host::Name(name),
            None if destination.ip().is_loopback() => Host::Localhost,
            None => Host::Address(destination.ip()),
        };
        let port = destination.port();
        Target { host, port }
    }

    fn allows(&self, target: &Target) -> bool {
        self.rules.iter().any(|rule| target.is_allowed_by(rule))
    }

    /// Resets the connections that no rule allows any more, and counts them.
    pub(super) fn cut_forbidden(&mut self) -> usize {
        let mut count = 0;
        for connection in self.connections.values_mut() {
            let mut rules = self.rules.iter();
            if !connection.is_cut && !rules.any(|rule| connection.target.is_allowed_by(rule)) {
                for socket in &connection.sockets {
                    sys::net::reset(socket.as_fd());
                }
                connection.is_cut = true;
                count += 1;
            }
        }
        count
    }
}

pub(super) struct Gate {
    state: Mutex<State>,
    news: OwnedFd,
    /// The most connections that may be open at once.
    capacity: usize,
}

impl Gate {
    pub(super) fn new(news: OwnedFd, capacity: usize) -> Self {
        Self {
            state: Mutex::default(),
            news,
            capacity,
        }
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Tells the user. A flood is thinned rather than waited for.
    pub(super) fn say(&self, line: &str) {
        let _ = wire::send(self.news.as_fd(), line, &[]);
    }

    /// The answer to a DNS query, if it is one.
    pub(super) fn resolve(&self, packet: &[u8]) -> Option<Vec<u8>> {
        let query = Query::parse(packet)?;
        let name: &str = &query.name;
        let mut state = self.state();
        let address = match name {
            // For resolvers that don't read /etc/hosts.
            "localhost" => Some(Ipv4Addr::LOCALHOST),
            _ if state.rules.iter().any(|rule| rule.knows_name(name)) => {
                Some(state.names.address_of(name))
            }
            _ => None,
        };
        // Servers ask for the names of addresses unprompted, and no option would answer that.
        if address.is_none() && !name.ends_with(".arpa") && name.parse::<HostRule>().is_ok() {
            self.say(&format!(
                "refused to look up {name}; to allow it, add --allow-net {name}"
            ));
        }
        Some(query.answer(address))
    }

    /// Explains a connection that the kernel turned down.
    pub(super) fn note_reset(&self, destination: SocketAddr) {
        let state = self.state();
        let target = state.target_at(destination);
        // A closed port on loopback is the sandbox's own affair.
        if !matches!(target.host, Host::Localhost) && !state.allows(&target) {
            self.say(&target.refusal());
        }
    }

    pub(super) fn admit(
        self: &Arc<Self>,
        client: &Arc<TcpStream>,
        destination: SocketAddr,
    ) -> Result<Ticket, String> {
        let mut state = self.state();
        let target = state.target_at(destination);
        let is_localhost = destination.ip() == Ipv4Addr::LOCALHOST || destination.is_ipv6();
        if matches!(target.host, Host::Localhost) && !is_localhost {
            return Err(format!(
                "refused a connection to {destination}, which stands for no name; look the name up again"
            ));
        }
        if !state.allows(&target) {
            return Err(target.refusal());
        }
        if state.connections.len() >= self.capacity {
            return Err(format!(
                "refused a connection to {target}: {} are open, which is all that the relay can hold",
                self.capacity
            ));
        }
        state.budget.open_connection(Instant::now())?;
        let private = state.private.clone();
        state.last_id += 1;
        let id = state.last_id;
        let connection = Connection {
            target: target.clone(),
            sockets: vec![Arc::clone(client)],
            is_cut: false,
        };
        state.connections.insert(id, connection);
        Ok(Ticket {
            gate: Arc::clone(self),
            id,
            target,
            private,
        })
    }
}

/// An admitted connection's place. Dropping it frees the place.
pub(super) struct Ticket {
    pub(super) gate: Arc<Gate>,
    id: u64,
    pub(super) target: Target,
    /// The ranges that it may lead into although they are not public.
    pub(super) private: Vec<AddressRange>,
}

impl Ticket {
    /// Puts the server's socket within a revoke's reach. False if one came first.
    pub(super) fn attach(&self, server: &Arc<TcpStream>) -> bool {
        let mut state = self.gate.state();
        let connection = state.connections.get_mut(&self.id);
        connection
            .filter(|connection| !connection.is_cut)
            .map(|connection| connection.sockets.push(Arc::clone(server)))
            .is_some()
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let connection = self.gate.state().connections.remove(&self.id);
        // Closing sockets need not hold up the others.
        drop(connection);
    }
}
