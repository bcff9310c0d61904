//! The relay process. It accepts inside the sandbox and connects from the host's network, so no
//! socket of the host ever gets in. It ends when its supervisor has gone.

use std::{
    io::{self, ErrorKind, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    os::fd::{AsFd, OwnedFd},
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use isolate::sys;
use launch::{Cannot, Error, Result, cause};
use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{
        prctl,
        resource::{Resource, getrlimit, setrlimit},
        signal::{SigSet, Signal},
    },
};

use super::{
    confine, connection,
    connection_log::ConnectionLog,
    delivery,
    dns::DnsQuery,
    firewall::{Firewall, Resolution},
    http::{self, Interceptor},
    inside::Inside,
    proxy::Proxies,
    quota::Quota,
    records,
    wire::{self, RelayOrder, RelaySetup},
};
use crate::helper::Channel;

const MOST_CONNECTIONS: u64 = 4096;
/// For the relay's own sockets, the pipes and DNS clients.
const SPARE_DESCRIPTORS: u64 = 128;
/// The client's, the server's, and one for a look-up or a second attempt.
const DESCRIPTORS_EACH: u64 = 3;
/// An intercepted connection's event loop and its sockets, and a question to the supervisor.
const FURTHER_DESCRIPTORS: u64 = 7 * http::MOST_CONNECTIONS as u64;
const STACK: usize = 256 << 10;
/// The most that is taken from one socket before the others have a turn.
const TURN: usize = 64;
/// More than a socket's queue holds.
const ALL_RESETS: usize = 4096;
const DNS_PATIENCE: Duration = Duration::from_secs(5);
const LONGEST_QUERY: usize = 1500;
/// What every client takes over UDP.
const LONGEST_DATAGRAM: usize = 512;
static DNS_CLIENTS: Quota = Quota::new(32);

struct Relay {
    inside: Inside,
    firewall: Arc<Firewall>,
    proxies: Arc<Proxies>,
    interceptor: Arc<Interceptor>,
}

pub(crate) fn main() -> Result<u8> {
    let (mut orders, opening) = wire::RELAY.take_up()?;
    let _ = prctl::set_name(c"hutch-relay");
    let relay = Relay::open(opening, std::mem::take(&mut orders.fds));
    // If the supervisor has gone, the next read says so.
    let _ = orders.send(&relay.as_ref().err().map(Error::to_string), &[], None);
    relay?.serve(orders);
    Ok(0)
}

/// Returns how many connections there is room for.
fn settle_in() -> io::Result<usize> {
    SigSet::from(Signal::SIGPIPE).thread_set_mask()?;
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let limit = hard.min(SPARE_DESCRIPTORS + DESCRIPTORS_EACH * MOST_CONNECTIONS);
    setrlimit(
        Resource::RLIMIT_NOFILE,
        hard.min(limit + FURTHER_DESCRIPTORS),
        hard,
    )?;
    Ok((limit.saturating_sub(SPARE_DESCRIPTORS) / DESCRIPTORS_EACH) as usize)
}

impl Relay {
    fn open(opening: RelaySetup, fds: Vec<OwnedFd>) -> Result<Self> {
        let capacity = settle_in().cannot("prepare the network relay")?;
        let (mut fds, missing) = (fds.into_iter(), || Error::setup("the relay lacks a socket"));
        let warnings = Channel::new(fds.next().ok_or_else(missing)?, wire::SHORT);
        let log = opening.has_log.then(|| fds.next().ok_or_else(missing));
        let log = log.transpose()?.map(ConnectionLog::new);
        sys::resolver::use_only_built_in_sources();
        confine::confine(&opening)?;
        Ok(Self {
            interceptor: Interceptor::new(&opening.allowlist.secrets).into(),
            inside: Inside::from_fds(fds).ok_or_else(missing)?,
            firewall: Firewall::new(opening.allowlist, warnings, log, capacity).into(),
            proxies: opening.proxies.into(),
        })
    }

    fn serve(&self, mut orders: Channel) {
        let inside = &self.inside;
        loop {
            let sources = [orders.as_fd()].into_iter().chain(inside.fds());
            let mut fds = Vec::from_iter(sources.map(|fd| PollFd::new(fd, PollFlags::POLLIN)));
            if poll(&mut fds, PollTimeout::NONE).is_err() {
                continue;
            }
            let ready = Vec::from_iter(fds.iter().map(|fd| fd.any() != Some(false)));
            if ready[0] && self.obey(&mut orders).is_none() {
                return;
            }
            if ready[1] {
                self.answer_queries();
            }
            if ready[2] {
                accept(&inside.dns_listener, |client| self.take_dns_client(client));
            }
            for (index, listener) in inside.listeners.iter().enumerate() {
                if ready[3 + index] {
                    accept(listener, |client| self.take_client(client));
                }
            }
            if ready[3 + inside.listeners.len()..].contains(&true) {
                self.note_resets(TURN);
            }
        }
    }

    /// Carries out the next order. `None` if that was the last.
    fn obey(&self, orders: &mut Channel) -> Option<()> {
        match orders.receive(None).ok()? {
            RelayOrder::Replace(list) => {
                // A reply is scrubbed of a secret before a request can carry it.
                self.interceptor.learn(&list.secrets);
                let cut = self.firewall.state().replace(*list);
                orders.send(&cut, &[], None).ok()
            }
            RelayOrder::MakeAuthority(roots) => {
                let made = self.interceptor.make_authority(&roots);
                orders.send(&made, &[], None).ok()
            }
            RelayOrder::Flush => {
                self.note_resets(ALL_RESETS);
                orders.send(&(), &[], None).ok()
            }
            RelayOrder::Deliver => {
                self.deliver(Channel::new(orders.fds.pop()?, wire::SHORT));
                Some(())
            }
            RelayOrder::Finish => {
                self.note_resets(ALL_RESETS);
                self.firewall.finish();
                orders.send(&(), &[], None).ok().and(None)
            }
        }
    }

    /// The wait has a thread of its own, so that a revoke still gets through.
    fn deliver(&self, supervisor: Channel) {
        self.firewall.state().is_ending = true;
        for listener in &self.inside.listeners {
            while let Ok((client, _)) = listener.accept() {
                self.take_client(client);
            }
        }
        let firewall = Arc::clone(&self.firewall);
        // If this fails the socket closes, which the supervisor takes for a loss.
        let _ = spawn(move || delivery::complete(&firewall, &supervisor));
    }

    fn note_resets(&self, most: usize) {
        for resets in &self.inside.resets {
            for destination in std::iter::from_fn(|| resets.next()).take(most) {
                self.firewall.note_reset(destination);
            }
            if let Some(log) = &self.firewall.log {
                log.count_dropped(resets.take_missed().into());
                log.offer_dropped();
            }
        }
    }

    fn answer_queries(&self) {
        let mut query = [0; LONGEST_QUERY];
        for _ in 0..TURN {
            let Ok((length, asker)) = self.inside.dns.recv_from(&mut query) else {
                return;
            };
            match self.firewall.resolve(&query[..length]) {
                // If this fails, the resolver asks again.
                Some(Resolution::Answered(answer)) => _ = self.inside.dns.send_to(&answer, asker),
                Some(Resolution::ForHost(query, name)) => self.ask_host(query, name, asker),
                None => {}
            }
        }
    }

    /// If any step fails, the resolver asks again.
    fn ask_host(&self, query: DnsQuery, name: String, asker: SocketAddr) {
        if let Some(slot) = DNS_CLIENTS.take() {
            let (firewall, socket) = (Arc::clone(&self.firewall), Arc::clone(&self.inside.dns));
            let _ = spawn(move || {
                let _slot = slot;
                let answer = records::look_up(&firewall, &query, &name, LONGEST_DATAGRAM);
                let _ = socket.send_to(&answer, asker);
            });
        }
    }

    fn take_dns_client(&self, client: TcpStream) {
        if let Some(slot) = DNS_CLIENTS.take() {
            let firewall = Arc::clone(&self.firewall);
            // If this fails, the resolver asks again.
            let _ = spawn(move || {
                let _slot = slot;
                // It ends when the client leaves, stalls or makes no sense.
                let _ = serve_dns_client(&firewall, client);
            });
        }
    }

    fn take_client(&self, client: TcpStream) {
        let client = Arc::new(client);
        let destination = connection::reset_on_close(&client, true).and(client.local_addr());
        let Ok(destination) = destination else { return };
        let Some(admission) = self.firewall.admit(&client, destination) else {
            return;
        };
        let (proxies, (hand_over, take_over)) = (Arc::clone(&self.proxies), mpsc::channel());
        let interceptor = Arc::clone(&self.interceptor);
        let serve = move |admission| connection::serve(admission, &client, &proxies, &interceptor);
        match spawn(move || take_over.recv().map_or((), serve)) {
            Ok(()) => drop(hand_over.send(admission)),
            Err(error) => admission.refuse(&format!(
                "refused a connection, because the relay cannot start a thread: {}",
                cause(error)
            )),
        }
    }
}

fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let builder = thread::Builder::new().stack_size(STACK);
    builder.spawn(work).map(drop)
}

fn accept(listener: &TcpListener, mut take: impl FnMut(TcpStream)) {
    for _ in 0..TURN {
        match listener.accept() {
            Ok((client, _)) => take(client),
            Err(error) if error.kind() == ErrorKind::WouldBlock => return,
            // The host is short of something, and the listener stays ready meanwhile.
            Err(_) => return thread::sleep(Duration::from_millis(10)),
        }
    }
}

fn serve_dns_client(firewall: &Arc<Firewall>, mut client: TcpStream) -> io::Result<()> {
    client.set_read_timeout(Some(DNS_PATIENCE))?;
    client.set_write_timeout(Some(DNS_PATIENCE))?;
    let (mut length, mut buffer) = ([0; 2], [0; LONGEST_QUERY]);
    loop {
        client.read_exact(&mut length)?;
        let query = buffer.get_mut(..u16::from_be_bytes(length).into());
        let query = query.ok_or(ErrorKind::InvalidData)?;
        client.read_exact(query)?;
        let answer = match firewall.resolve(query).ok_or(ErrorKind::InvalidData)? {
            Resolution::Answered(answer) => answer,
            Resolution::ForHost(query, name) => {
                records::look_up(firewall, &query, &name, u16::MAX.into())
            }
        };
        client.write_all(&[&(answer.len() as u16).to_be_bytes(), &answer[..]].concat())?;
    }
}
