//! Decides what may leave the sandbox, and knows every connection that did. One lock covers both,
//! so no connection slips between a revoke and its cut.

use std::{
    collections::HashMap,
    net::{Ipv4Addr, SocketAddr, TcpStream},
    os::fd::AsFd,
    sync::{
        Arc, Condvar, Mutex, MutexGuard, Once, OnceLock, PoisonError,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use isolate::sys;
use launch::{
    lock, milliseconds,
    spec::{AddressRange, HostRule},
};

use super::{
    allowlist::Allowlist,
    budget::Budget,
    connection_log::ConnectionLog,
    dns::DnsQuery,
    endpoint::{Endpoint, Host},
    names::NameTable,
    rules,
    wire::{self, Question},
};
use crate::{events::ConnectionEnd, helper::Channel};

/// How long the threads of connections that were cut may take to notice it.
const SETTLING_TIME: Duration = Duration::from_secs(2);
const ENDED: &str = "the sandbox ended before it was made";

const DNS_PORT: u16 = 53;

/// What becomes of a DNS query.
pub(super) enum Resolution {
    Answered(Vec<u8>),
    /// The host's resolver has the records. With the name whose grant covers the query.
    ForHost(DnsQuery, String),
}

/// What becomes of one connection.
pub(super) struct Account {
    pub(super) id: u64,
    pub(super) target: Endpoint,
    /// Whether the relay reads its requests, and does not just copy bytes.
    pub(super) is_intercepted: bool,
    began: Instant,
    pub(super) sent: AtomicU64,
    pub(super) received: AtomicU64,
    /// Whether all that the client sent has been passed on. Unless it is intercepted, its end too.
    pub(super) is_passed_on: AtomicBool,
    /// The first reason for which it was refused or cut.
    stopped: OnceLock<String>,
    entered: Once,
}

impl Account {
    fn stop(&self, why: &str) {
        self.stopped.get_or_init(|| wire::shorten(why));
    }

    fn enter_in(&self, log: &ConnectionLog) {
        self.entered.call_once(|| {
            log.enter(ConnectionEnd {
                number: Some(self.id),
                host: self.target.host.to_string(),
                port: Some(self.target.port),
                refused: self.stopped.get().cloned(),
                sent_bytes: self.sent.load(Relaxed),
                received_bytes: self.received.load(Relaxed),
                wall_ms: milliseconds(self.began.elapsed()),
            });
        });
    }
}

pub(super) struct OpenConnection {
    pub(super) account: Arc<Account>,
    /// `None` for a DNS query.
    pub(super) client: Option<Arc<TcpStream>>,
    pub(super) server: Option<Arc<TcpStream>>,
    pub(super) is_cut: bool,
    /// The sandbox has ended and all that it sent has gone out, so a clean close is due.
    pub(super) is_delivered: bool,
}

impl OpenConnection {
    fn cut(&mut self) {
        for socket in self.server.iter().chain(&self.client) {
            sys::net::reset(socket.as_fd());
        }
        self.is_cut = true;
    }
}

pub(super) struct FirewallState {
    pub(super) list: Arc<Allowlist>,
    pub(super) budget: Budget,
    names: NameTable,
    pub(super) connections: HashMap<u64, OpenConnection>,
    /// Whether the sandbox's processes have gone, so that none can learn of a failure.
    pub(super) is_ending: bool,
    /// The first connection that has failed since then with bytes undelivered.
    pub(super) lost: Option<Arc<Account>>,
    last_id: u64,
    /// The last refused query, until its twin for the other address family has come.
    last_refused: Option<(String, u16)>,
}

impl FirewallState {
    fn target_at(&self, destination: SocketAddr) -> Endpoint {
        let address = destination.ip().to_canonical();
        let host = match self.names.name_at(address) {
            Some(name) => Host::Name(name),
            None if address.is_loopback() => Host::Localhost,
            None => Host::Address(address),
        };
        let port = destination.port();
        Endpoint { host, port }
    }

    fn uncut(&mut self, id: u64) -> Option<&mut OpenConnection> {
        self.connections.get_mut(&id).filter(|it| !it.is_cut)
    }

    fn allows(&self, target: &Endpoint) -> bool {
        target.is_among(self.list.rules())
    }

    fn lists_name(&self, name: &str) -> bool {
        self.list.rules().any(|rule| rule.knows_name(name))
    }

    fn knows_name(&self, name: &str) -> bool {
        let any = self.list.holds_unlisted.then_some(&rules::ANY);
        (self.list.rules().chain(any)).any(|rule| rule.knows_name(name))
    }

    /// Resets the connections that must not go on under the new list, and counts them.
    pub(super) fn replace(&mut self, list: Allowlist) -> usize {
        let (old, mut count) = (std::mem::replace(&mut self.list, list.into()), 0);
        for connection in self.connections.values_mut().filter(|it| !it.is_cut) {
            if let Some(why) = reason_to_cut(&connection.account, &old, &self.list) {
                connection.account.stop(&why);
                connection.cut();
                count += 1;
            }
        }
        count
    }
}

/// A request that a rule has let through, or that has carried a secret, may last for hours.
fn reason_to_cut(account: &Account, old: &Allowlist, new: &Allowlist) -> Option<String> {
    let target = &account.target;
    let mut secrets = old.secrets.iter().filter(|it| target.is_among(&it.hosts));
    let mut requests = (old.requests.iter()).filter(|it| target.is_allowed_by(&it.host));
    let is_kept =
        |name| (new.secrets.iter()).any(|it| it.name == name && target.is_among(&it.hosts));
    let revoked = if let Some(secret) = secrets.find(|it| !is_kept(it.name.as_str())) {
        secret.to_string()
    } else if let Some(rule) = requests.find(|it| !new.requests.contains(it)) {
        rule.to_string()
    } else if !target.is_among(new.rules()) {
        let mut rules = old.rules();
        rules.find(|it| target.is_allowed_by(it))?.to_string()
    } else {
        let is_unread = !account.is_intercepted && target.is_among(new.intercepted());
        return is_unread.then(|| "its host has been given a secret or a rule".into());
    };
    Some(format!("{revoked} was revoked"))
}

pub(super) struct Firewall {
    state: Mutex<FirewallState>,
    /// A connection has gone.
    left: Condvar,
    warnings: Channel,
    pub(super) log: Option<ConnectionLog>,
    pub(super) private: Vec<AddressRange>,
    /// The most connections that may be open at once.
    capacity: usize,
}

impl Firewall {
    pub(super) fn new(
        mut list: Allowlist,
        warnings: Channel,
        log: Option<ConnectionLog>,
        capacity: usize,
    ) -> Self {
        // Without a log, nobody would be asked.
        list.holds_unlisted &= log.is_some();
        let (mut budget, private) = (Budget::default(), list.private.clone());
        (budget.connections.rate, budget.requests.rate) =
            (list.max_connections.0, list.max_requests.0);
        budget.bytes = list.max_bytes.0;
        let state = FirewallState {
            list: list.into(),
            budget,
            names: NameTable::default(),
            connections: HashMap::new(),
            is_ending: false,
            lost: None,
            last_id: 0,
            last_refused: None,
        };
        Self {
            state: state.into(),
            private,
            left: Condvar::new(),
            warnings,
            log,
            capacity,
        }
    }

    pub(super) fn state(&self) -> MutexGuard<'_, FirewallState> {
        lock(&self.state)
    }

    /// Tells the user. A flood is thinned rather than waited for.
    pub(super) fn say(&self, line: &str) {
        let _ = self.warnings.try_send(&wire::shorten(line));
    }

    fn turn_down(&self, target: &Endpoint, why: &str) {
        self.say(why);
        if let Some(log) = &self.log {
            log.enter_refusal(target.host.to_string(), Some(target.port), why);
        }
    }

    /// `None` if the packet is no DNS query.
    pub(super) fn resolve(&self, packet: &[u8]) -> Option<Resolution> {
        let query = DnsQuery::parse(packet)?;
        let mut state = self.state();
        // The grant of a name covers its services.
        let name = match query.domain() {
            domain if state.lists_name(domain) || !state.lists_name(&query.name) => domain,
            _ => &query.name,
        };
        let address = match name {
            // For resolvers that don't read /etc/hosts.
            "localhost" => Some(Ipv4Addr::LOCALHOST),
            _ if !state.knows_name(name) => None,
            _ if query.is_for_host() => {
                let name = name.into();
                return Some(Resolution::ForHost(query, name));
            }
            _ => Some(state.names.address_of(name)),
        };
        // Servers ask for the names of addresses unprompted, and no option would answer that.
        if address.is_none() && !name.ends_with(".arpa") {
            self.turn_down_query(&mut state, &query);
        } else if address.is_some() && !name.ends_with(".arpa") && query.is_unsupported() {
            self.say(&format!(
                "gave an empty answer about {name}: only A, SRV and TXT records are served"
            ));
        }
        Some(Resolution::Answered(query.answer(address)))
    }

    fn turn_down_query(&self, state: &mut FirewallState, query: &DnsQuery) {
        let (DnsQuery { name, kind, .. }, domain) = (query, query.domain());
        let mut why = format!("refused to look up {name}");
        if domain.parse::<HostRule>().is_ok() {
            why += &format!("; to allow it, add --allow-net {domain}");
            self.say(&why);
        }
        let Some(log) = &self.log else { return };
        let last = state.last_refused.take();
        if !last.is_some_and(|last| last.0 == *name && last.1 != *kind) {
            state.last_refused = Some((name.clone(), *kind));
            log.enter_refusal(name.clone(), None, &why);
        }
    }

    /// Explains a connection that the kernel turned down.
    pub(super) fn note_reset(&self, destination: SocketAddr) {
        let state = self.state();
        let target = state.target_at(destination);
        // A closed port on loopback is the sandbox's own affair.
        if !matches!(target.host, Host::Localhost) && !state.allows(&target) {
            self.turn_down(&target, &target.refusal());
        }
    }

    pub(super) fn admit(
        self: &Arc<Self>,
        client: &Arc<TcpStream>,
        destination: SocketAddr,
    ) -> Option<Admission> {
        let mut state = self.state();
        let mut target = state.target_at(destination);
        let is_localhost = destination.ip() == Ipv4Addr::LOCALHOST || destination.is_ipv6();
        if matches!(target.host, Host::Localhost) && !is_localhost {
            target.host = Host::Address(destination.ip());
            let why = format!(
                "refused a connection to {destination}, which stands for no name; look the name up again"
            );
            self.turn_down(&target, &why);
            return None;
        }
        let is_listed = state.allows(&target);
        self.enroll(&mut state, target, is_listed, Some(Arc::clone(client)))
    }

    pub(super) fn admit_query(self: &Arc<Self>, name: &str) -> Option<Admission> {
        let mut state = self.state();
        let target = Endpoint {
            host: Host::Name(name.into()),
            port: DNS_PORT,
        };
        let is_listed = state.lists_name(name);
        self.enroll(&mut state, target, is_listed, None)
    }

    fn enroll(
        self: &Arc<Self>,
        state: &mut FirewallState,
        target: Endpoint,
        is_listed: bool,
        client: Option<Arc<TcpStream>>,
    ) -> Option<Admission> {
        let checked = if !(is_listed || state.list.holds_unlisted && target.can_be_approved()) {
            Err(target.refusal())
        } else if state.connections.len() >= self.capacity {
            Err(format!(
                "refused a connection to {target}: {} are open, which is all that the relay can hold",
                self.capacity
            ))
        } else if self.log.is_some() {
            // It only counts once it is allowed.
            state.budget.check_connection(Instant::now())
        } else {
            state.budget.open_connection(Instant::now())
        };
        checked.map_err(|why| self.turn_down(&target, &why)).ok()?;
        state.last_id += 1;
        let account = Arc::new(Account {
            id: state.last_id,
            is_intercepted: client.is_some() && target.is_among(state.list.intercepted()),
            target,
            began: Instant::now(),
            sent: AtomicU64::new(0),
            received: AtomicU64::new(0),
            is_passed_on: false.into(),
            stopped: OnceLock::new(),
            entered: Once::new(),
        });
        let connection = OpenConnection {
            account: Arc::clone(&account),
            client,
            server: None,
            is_cut: false,
            is_delivered: false,
        };
        state.connections.insert(account.id, connection);
        Some(Admission {
            firewall: Arc::clone(self),
            account,
            is_listed,
        })
    }

    /// Cuts every connection that is not delivered, and returns once the log has them all.
    pub(super) fn finish(&self) {
        let Some(log) = &self.log else { return };
        let mut state = self.state();
        for connection in state.connections.values_mut().filter(|it| !it.is_delivered) {
            if connection.server.is_none() && !connection.account.is_intercepted {
                connection.account.stop(ENDED);
            }
            connection.cut();
        }
        // Those without a server may be stuck in a look-up, but their counts are final.
        let is_carrying = |it: &OpenConnection| it.server.is_some() && it.is_cut;
        let has_more = |it: &mut FirewallState| it.connections.values().any(is_carrying);
        let waited = (self.left).wait_timeout_while(state, SETTLING_TIME, has_more);
        let (state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        for connection in state.connections.values() {
            connection.account.enter_in(log);
        }
        log.finish();
    }
}

/// An admitted connection's place. Dropping it frees the place, and reports the connection.
pub(super) struct Admission {
    pub(super) firewall: Arc<Firewall>,
    pub(super) account: Arc<Account>,
    is_listed: bool,
}

impl Admission {
    /// Waits until the supervisor has allowed and recorded the connection, if it wants a say.
    pub(super) fn clear(&self, client: Option<&TcpStream>) -> bool {
        let Some(log) = &self.firewall.log else {
            return true;
        };
        let Account { id, target, .. } = &*self.account;
        let question = Question {
            id: *id,
            host: target.host.to_string(),
            port: target.port,
            is_listed: self.is_listed,
            request: None,
        };
        // The supervisor tells the user of its own refusals.
        let verdict = log.clear(question, client);
        if verdict.map_err(|why| self.account.stop(&why)).is_err() {
            return false;
        }
        let mut state = self.firewall.state();
        if state.uncut(*id).is_none() {
            return false;
        }
        let counted = state.budget.open_connection(Instant::now());
        counted.map_err(|why| self.refuse(&why)).is_ok()
    }

    /// Whether the name of a query has been revoked since. No rule has its port, so none cuts it.
    pub(super) fn has_lost_its_name(&self) -> bool {
        let name = self.account.target.host.to_string();
        self.is_listed && !self.firewall.state().lists_name(&name)
    }

    pub(super) fn refuse(&self, why: &str) {
        self.account.stop(why);
        self.firewall.say(why);
    }

    /// The connection has failed, with bytes of the client's undelivered.
    pub(super) fn note_loss(&self) {
        let mut state = self.firewall.state();
        if state.is_ending && state.uncut(self.account.id).is_some() {
            state.lost.get_or_insert_with(|| Arc::clone(&self.account));
        }
    }

    /// Puts the server's socket within a revoke's reach. False if one came first.
    pub(super) fn attach(&self, server: &Arc<TcpStream>) -> bool {
        let mut state = self.firewall.state();
        let connection = state.uncut(self.account.id);
        connection
            .map(|it| it.server = Some(Arc::clone(server)))
            .is_some()
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        if let Some(log) = &self.firewall.log {
            self.account.enter_in(log);
        }
        let connection = self.firewall.state().connections.remove(&self.account.id);
        if self.firewall.log.is_some() {
            self.firewall.left.notify_all();
        }
        // Closing sockets need not hold up the others.
        drop(connection);
    }
}
