//! The relay process. It accepts inside the sandbox and connects from the host's network, so no
//! socket of the host ever gets in. It takes orders on standard input, and ends when that closes.

use std::{
    fs::File,
    io::{self, ErrorKind, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    str::FromStr,
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use isolate::sys;
use launch::{
    error::{Cannot, Error, Result, cause},
    spec::HostRule,
};
use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{
        resource::{Resource, getrlimit, setrlimit},
        signal::{SigSet, Signal},
    },
};

use super::{
    connection,
    connection_log::ConnectionLog,
    delivery,
    dns::Query,
    firewall::{Firewall, Resolution},
    inside::Inside,
    records,
    slots::Slots,
    upstream::Upstream,
    wire,
};

const MOST_CONNECTIONS: u64 = 4096;
/// For the relay's own sockets, the pipes and DNS clients.
const SPARE_DESCRIPTORS: u64 = 128;
/// The client's, the server's, and one for a look-up or a second attempt.
const DESCRIPTORS_EACH: u64 = 3;
const STACK: usize = 256 << 10;
/// The most that is taken from one socket before the others have a turn.
const TURN: usize = 64;
/// More than a socket's queue holds.
const ALL_RESETS: usize = 4096;
const DNS_PATIENCE: Duration = Duration::from_secs(5);
const LONGEST_QUERY: usize = 1500;
/// What every client takes over UDP.
const LONGEST_DATAGRAM: usize = 512;
static DNS_CLIENTS: Slots = Slots::new(32);

struct Relay {
    inside: Inside,
    firewall: Arc<Firewall>,
    upstream: Arc<Upstream>,
}

pub(crate) fn main() -> Result<u8> {
    let stdin = io::stdin();
    let orders = stdin.as_fd();
    let Some((_, [Some(warnings), Some(user), Some(net), log, ..])) = wire::receive(orders) else {
        return Err(Error::invalid("only hutch itself starts the relay"));
    };
    let relay = Relay::open(warnings, user, net, log);
    answer(orders, relay.as_ref().map(|_| 0).map_err(Clone::clone));
    relay?.serve(orders);
    Ok(0)
}

fn answer(orders: BorrowedFd, result: Result<usize>) {
    let text = result.map_or_else(|error| error.to_string(), |number| number.to_string());
    // If the supervisor has gone, the next read says so.
    let _ = wire::send(orders, &text, &[]);
}

fn parse<T: FromStr<Err = String>>(text: &str) -> Result<T> {
    text.parse().map_err(Error::invalid)
}

/// Lets go of what the supervisor's own caller left behind, and returns the connection capacity.
fn settle_in() -> io::Result<usize> {
    SigSet::from(Signal::SIGPIPE).thread_set_mask()?;
    sys::fd::replace_inherited(File::open("/dev/null")?.as_fd())?;
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let limit = hard.min(SPARE_DESCRIPTORS + DESCRIPTORS_EACH * MOST_CONNECTIONS);
    setrlimit(Resource::RLIMIT_NOFILE, limit, hard)?;
    Ok((limit.saturating_sub(SPARE_DESCRIPTORS) / DESCRIPTORS_EACH) as usize)
}

impl Relay {
    fn open(warnings: OwnedFd, user: OwnedFd, net: OwnedFd, log: Option<OwnedFd>) -> Result<Self> {
        let capacity = settle_in().cannot("prepare the network relay")?;
        Ok(Self {
            inside: Inside::open(user.as_fd(), net.as_fd())?,
            firewall: Firewall::new(warnings, log.map(ConnectionLog::new), capacity).into(),
            upstream: Upstream::from_env().into(),
        })
    }

    fn serve(&self, orders: BorrowedFd) {
        let inside = &self.inside;
        let mut fds: Vec<_> = [orders, inside.dns.as_fd(), inside.dns_listener.as_fd()]
            .into_iter()
            .chain(inside.listeners.iter().map(AsFd::as_fd))
            .chain(inside.resets.iter().map(AsFd::as_fd))
            .map(|fd| PollFd::new(fd, PollFlags::POLLIN))
            .collect();
        loop {
            if poll(&mut fds, PollTimeout::NONE).is_err() {
                continue;
            }
            let is_ready = |index: usize| fds[index].any() != Some(false);
            if is_ready(0) {
                let Some((order, [attached, ..])) = wire::receive(orders) else {
                    return;
                };
                match attached {
                    Some(socket) if order == wire::DELIVER => self.deliver(socket),
                    _ => answer(orders, self.obey(&order)),
                }
                if order == wire::FINISH {
                    return;
                }
            }
            if is_ready(1) {
                self.answer_queries();
            }
            if is_ready(2) {
                accept(&inside.dns_listener, |client| self.take_dns_client(client));
            }
            for (index, listener) in inside.listeners.iter().enumerate() {
                if is_ready(3 + index) {
                    accept(listener, |client| self.take_client(client));
                }
            }
            if (3 + inside.listeners.len()..fds.len()).any(is_ready) {
                self.note_resets(TURN);
            }
        }
    }

    fn obey(&self, order: &str) -> Result<usize> {
        let (verb, rest) = order.split_once(' ').unwrap_or((order, ""));
        match verb {
            wire::ALLOW => {
                let mut rules = self.firewall.state().rules.clone();
                for rule in rest.split(' ').map(parse::<HostRule>) {
                    let rule = rule?;
                    if !rules.contains(&rule) {
                        rules.push(rule);
                    }
                }
                let holds_unlisted = self.firewall.state().holds_unlisted;
                self.inside.divert(&rules, holds_unlisted)?;
                self.firewall.state().rules = rules;
            }
            wire::REVOKE => {
                let revoked: HostRule = parse(rest)?;
                let mut state = self.firewall.state();
                let count = state.revoke(&revoked);
                self.inside.divert(&state.rules, state.holds_unlisted)?;
                return Ok(count);
            }
            // Without a log, nobody would be asked.
            wire::HOLD if self.firewall.log.is_some() => {
                let mut state = self.firewall.state();
                self.inside.divert(&state.rules, true)?;
                state.holds_unlisted = true;
            }
            wire::PRIVATE => self.firewall.state().private.push(parse(rest)?),
            wire::CONNECTIONS => self.firewall.state().budget.connections = Some(parse(rest)?),
            wire::BYTES => self.firewall.state().budget.bytes = Some(parse(rest)?),
            wire::FLUSH => self.note_resets(ALL_RESETS),
            wire::FINISH => {
                self.note_resets(ALL_RESETS);
                self.firewall.finish();
            }
            _ => return Err(Error::setup(format!("the relay has no order {verb:?}"))),
        }
        Ok(0)
    }

    /// The wait has a thread of its own, so that a revoke still gets through.
    fn deliver(&self, supervisor: OwnedFd) {
        self.firewall.state().is_ending = true;
        for listener in &self.inside.listeners {
            while let Ok((client, _)) = listener.accept() {
                self.take_client(client);
            }
        }
        let firewall = Arc::clone(&self.firewall);
        // If this fails the socket closes, which the supervisor takes for a loss.
        let _ = spawn(move || delivery::complete(&firewall, supervisor.as_fd()));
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
    fn ask_host(&self, query: Query, name: String, asker: SocketAddr) {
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
        let Some(ticket) = self.firewall.admit(&client, destination) else {
            return;
        };
        let (upstream, (hand_over, take_over)) = (Arc::clone(&self.upstream), mpsc::channel());
        let serve = move |ticket| connection::serve(&ticket, &client, &upstream);
        match spawn(move || take_over.recv().map_or((), serve)) {
            Ok(()) => drop(hand_over.send(ticket)),
            Err(error) => ticket.refuse(&format!(
                "refused a connection, because the relay cannot start a thread: {}",
                cause(error)
            )),
        }
    }
}

fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new()
        .stack_size(STACK)
        .spawn(work)
        .map(drop)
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
