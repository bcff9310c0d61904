//! `--publish`: ports of the host that lead to servers inside. Each connection is made anew on the
//! sandbox's loopback, so no socket of the host gets in, and nothing inside can start one.

use std::{
    fmt,
    io::{self, Read, Write},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream},
    os::fd::{AsFd, AsRawFd},
    str::FromStr,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use isolate::sys;
use launch::{
    Cannot, Error, GRACE, Result, cause, has_passed, lock, readable, spawn_thread,
    supervisor::Init, wait_for,
};
use nix::{
    errno::Errno,
    sys::{
        eventfd::{EfdFlags, EventFd},
        socket::{SockaddrStorage, bind, connect, setsockopt, sockopt},
    },
};
use serde_json::Value;

use crate::{
    namespaces::Namespaces,
    vm::wire::{DIAL_PORT, DOOR},
};

/// For each port. One takes two descriptors and two threads of the supervisor's.
const MOST_CONNECTIONS: usize = 256;
const CONNECT_TIME: Duration = Duration::from_secs(10);
const LOOK_EVERY: Duration = Duration::from_millis(250);
/// A server on "localhost" may have either.
const LOOPBACKS: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::LOCALHOST),
    IpAddr::V6(Ipv6Addr::LOCALHOST),
];

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Publication {
    pub(crate) on_host: SocketAddr,
    pub(crate) port: u16,
    /// Whether the host's port is only taken while a program inside listens.
    pub(crate) is_on_demand: bool,
}

impl FromStr for Publication {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let read = || {
            let mut parts = text.trim().trim_end_matches("/tcp").rsplitn(3, ':');
            let port = parts.next()?.parse().ok().filter(|&port| port != 0)?;
            let on_host = parts.next().map_or(Ok(port), str::parse).ok()?;
            let address = match parts.next() {
                None | Some("localhost") => LOOPBACKS[0],
                Some(address) => address.trim_matches(['[', ']']).parse().ok()?,
            };
            Some(Self {
                on_host: (address, on_host).into(),
                port,
                is_on_demand: false,
            })
        };
        read().ok_or_else(|| {
            Error::invalid(format!(
                "--publish {text:?}: write a TCP port, as in 8000, 0:8000 or 0.0.0.0:8080:8000"
            ))
        })
    }
}

impl fmt::Display for Publication {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.on_host, self.port)
    }
}

impl Publication {
    /// As a config file has it.
    #[inline(never)]
    pub(crate) fn read(entry: &Value) -> Result<Self> {
        let (spelled, is_on_demand) = match (entry.as_object(), &entry["on_demand"]) {
            (Some(table), &Value::Bool(wanted)) if table.len() == 2 => (&entry["port"], wanted),
            _ => (entry, false),
        };
        let read: Self = match spelled.as_str() {
            Some(text) => text.parse(),
            None => spelled.to_string().parse(),
        }?;
        match is_on_demand && read.on_host.port() == 0 {
            true => Err(Error::invalid("a port on demand needs a fixed HOST_PORT")),
            false => Ok(Self {
                is_on_demand,
                ..read
            }),
        }
    }

    /// Takes the host's port, unless that is on demand. A port 0 becomes the one that was free.
    #[inline(never)]
    pub(crate) fn listen(&mut self) -> Result<Option<TcpListener>> {
        (!self.is_on_demand).then(|| self.bind()).transpose()
    }

    fn bind(&mut self) -> Result<TcpListener> {
        let listen = |address| {
            let listener = TcpListener::bind(address)?;
            listener.set_nonblocking(true)?;
            io::Result::Ok((listener.local_addr()?, listener))
        };
        let listener;
        (self.on_host, listener) = listen(self.on_host).map_err(|error| {
            Error::invalid(format!(
                "cannot listen on {} of the host: {}; choose another, or take a free port with \
                 --publish 0:{}",
                self.on_host,
                cause(error),
                self.port
            ))
        })?;
        Ok(listener)
    }
}

/// Dropping it frees the host's port, and resets its connections.
pub(crate) struct Published {
    pub(crate) publication: Publication,
    port: Arc<Port>,
    accepting: Option<JoinHandle<()>>,
}

struct Port {
    namespaces: Namespaces,
    /// Whether the server is in a microVM.
    is_in_guest: bool,
    number: u16,
    closing: EventFd,
    links: Mutex<Vec<Weak<Link>>>,
}

struct Link {
    client: TcpStream,
    server: TcpStream,
    /// Whether all that the server sent has been passed on.
    is_answered: AtomicBool,
}

impl Published {
    /// `listener` is from [`Publication::listen`]. `echo` hears why a port on demand is not there.
    pub(crate) fn start(
        publication: Publication,
        listener: Option<TcpListener>,
        init: &Init,
        echo: Option<fn(&str)>,
    ) -> Result<Self> {
        let port = Arc::new(Port {
            namespaces: Namespaces::of(init)?,
            is_in_guest: init.resources.enforced.vm.is_some(),
            number: publication.port,
            closing: EventFd::from_flags(EfdFlags::EFD_CLOEXEC).cannot("publish a port")?,
            links: Mutex::default(),
        });
        let own = Arc::clone(&port);
        let accepting = spawn_thread(move || own.serve(publication, listener, echo));
        Ok(Self {
            publication,
            port,
            accepting: Some(accepting.cannot("publish a port")?),
        })
    }

    /// For when the sandbox's processes have gone: a server may answer and exit at once.
    pub(crate) fn await_answers(&self) {
        let deadline = Some(Instant::now() + GRACE);
        while !has_passed(deadline) && !self.port.unanswered().is_empty() {
            thread::sleep(Duration::from_millis(1));
        }
    }

    /// Returns how many connections it has cut.
    pub(crate) fn close(&mut self) -> usize {
        // It can't overflow.
        let _ = self.port.closing.write(1);
        self.accepting.take().map(JoinHandle::join);
        let cut = self.port.unanswered();
        cut.iter().for_each(|link| link.reset());
        for link in lock(&self.port.links).drain(..).flat_map(|it| it.upgrade()) {
            let _ = link.client.shutdown(Shutdown::Read);
            sys::net::reset(link.server.as_fd());
        }
        cut.len()
    }
}

impl Drop for Published {
    fn drop(&mut self) {
        self.close();
    }
}

impl Port {
    fn serve(
        &self,
        mut publication: Publication,
        mut listener: Option<TcpListener>,
        mut echo: Option<fn(&str)>,
    ) {
        loop {
            if publication.is_on_demand {
                let is_wanted = match self.is_in_guest {
                    true => self.dial(true).is_ok(),
                    false => LOOPBACKS.iter().any(|it| self.is_listening(*it)),
                };
                listener.take_if(|_| !is_wanted);
                if is_wanted && listener.is_none() {
                    let tell = |error: Error| echo.take().inspect(|it| it(&error.to_string()));
                    listener = publication.bind().map_err(tell).ok();
                }
            }
            let look_at = (publication.is_on_demand).then(|| Instant::now() + LOOK_EVERY);
            let sources = [
                Some(self.closing.as_fd()),
                listener.as_ref().map(AsFd::as_fd),
            ];
            let Ok([false, is_called]) = wait_for(sources.map(|it| it.map(readable)), look_at)
            else {
                return;
            };
            match listener
                .as_ref()
                .filter(|_| is_called)
                .map(TcpListener::accept)
            {
                // A client that can't be served sees its connection end.
                Some(Ok((client, _))) => drop(self.take(client)),
                // The host may be short of something, and the listener stays ready meanwhile.
                Some(Err(_)) => thread::sleep(Duration::from_millis(10)),
                None => {}
            }
        }
    }

    fn socket(&self, like: IpAddr) -> nix::Result<TcpStream> {
        let family = [libc::AF_INET, libc::AF_INET6][usize::from(like.is_ipv6())];
        let Namespaces { user, net, .. } = &self.namespaces;
        let kind = (family, libc::SOCK_STREAM, 0);
        let [made] = sys::net::sockets_in(user.as_fd(), net.as_fd(), [kind])?;
        made.map(Into::into)
    }

    /// With this option, only a socket that listens is in the way of a bind.
    fn is_listening(&self, address: IpAddr) -> bool {
        let try_it = |socket: TcpStream| {
            setsockopt(&socket, sockopt::ReuseAddr, &true)?;
            bind(socket.as_raw_fd(), &self.at(address))
        };
        self.socket(address).and_then(try_it) == Err(Errno::EADDRINUSE)
    }

    fn at(&self, address: IpAddr) -> SockaddrStorage {
        SocketAddr::new(address, self.number).into()
    }

    /// Has the guest's agent find the server.
    fn dial(&self, only_asks: bool) -> io::Result<TcpStream> {
        let mut agent = self.connect((DOOR, DIAL_PORT).into())?;
        let [high, low] = self.number.to_be_bytes();
        agent.write_all(&[high, low, only_asks.into()])?;
        let sources = [agent.as_fd(), self.closing.as_fd()].map(|it| Some(readable(it)));
        match wait_for(sources, Some(Instant::now() + CONNECT_TIME)) {
            Ok([true, _]) => agent.read_exact(&mut [0]).map(|()| agent),
            _ => Err(io::ErrorKind::TimedOut.into()),
        }
    }

    fn connect(&self, address: SocketAddr) -> io::Result<TcpStream> {
        let server = self.socket(address.ip())?;
        if connect(server.as_raw_fd(), &SockaddrStorage::from(address)) == Err(Errno::EINPROGRESS) {
            let made = (server.as_fd(), nix::poll::PollFlags::POLLOUT);
            let sources = [Some(made), Some(readable(self.closing.as_fd()))];
            let _ = wait_for(sources, Some(Instant::now() + CONNECT_TIME));
        }
        server.set_nonblocking(false)?;
        // With nobody at a port that is also a source port, a socket can connect to itself.
        match server.peer_addr()? == server.local_addr()? {
            true => Err(Errno::ECONNREFUSED.into()),
            false => Ok(server),
        }
    }

    fn take(&self, client: TcpStream) -> io::Result<()> {
        let mut links = lock(&self.links);
        links.retain(|it| it.strong_count() > 0);
        let has_room = links.len() < MOST_CONNECTIONS;
        drop(links);
        let connect = |it: &IpAddr| self.connect((*it, self.number).into());
        let server = match (has_room, self.is_in_guest) {
            (false, _) => None,
            (true, true) => self.dial(false).ok(),
            (true, false) => LOOPBACKS.iter().flat_map(connect).next(),
        };
        let Some(server) = server else {
            sys::net::reset(client.as_fd());
            return Ok(());
        };
        let mut links = lock(&self.links);
        Link::start(client, server).map(|link| links.push(link))
    }

    fn unanswered(&self) -> Vec<Arc<Link>> {
        let links = lock(&self.links);
        let open = links.iter().flat_map(Weak::upgrade);
        open.filter(|it| !it.is_answered.load(Relaxed)).collect()
    }
}

/// Carries each one's bytes to the other, until both have ended.
#[cfg(feature = "services")]
pub(crate) fn join(client: TcpStream, server: TcpStream) -> io::Result<()> {
    Link::start(client, server).map(drop)
}

impl Link {
    fn start(client: TcpStream, server: TcpStream) -> io::Result<Weak<Self>> {
        let link = Arc::new(Self {
            client,
            server,
            is_answered: false.into(),
        });
        for is_answer in [true, false] {
            let own = Arc::clone(&link);
            spawn_thread(move || own.carry(is_answer)).inspect_err(|_| link.reset())?;
        }
        Ok(Arc::downgrade(&link))
    }

    fn carry(&self, is_answer: bool) {
        let (mut from, mut to) = match is_answer {
            true => (&self.server, &self.client),
            false => (&self.client, &self.server),
        };
        let mut buffer = vec![0; 64 << 10];
        // The peers have already decided what to send together.
        let _ = to.set_nodelay(true);
        loop {
            match from.read(&mut buffer) {
                Ok(0) => break drop(to.shutdown(Shutdown::Write)),
                Ok(count) if to.write_all(&buffer[..count]).is_ok() => {}
                // A server that has stopped reading may still have its answer under way.
                Ok(_) if !is_answer => break,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                _ => break self.reset(),
            }
        }
        self.is_answered.fetch_or(is_answer, Relaxed);
    }

    /// A download that was cut must not look complete.
    fn reset(&self) {
        sys::net::reset(self.client.as_fd());
        sys::net::reset(self.server.as_fd());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz::dice::Dice;

    #[test]
    fn a_port_is_only_open_to_others_if_its_address_is_written_out() {
        let pieces = "80 0 8000 65536 : : :: 0.0.0.0 [::] [::1] localhost /tcp -".split(' ');
        let (pieces, mut dice, mut read) = (Vec::from_iter(pieces), Dice::new(), 0);
        for _ in 0..20_000 {
            let text = String::from_iter((0..dice.below(6)).map(|_| dice.pick(&pieces)));
            let Ok(it) = text.parse::<Publication>() else {
                continue;
            };
            read += 1;
            assert_eq!(it.to_string().parse(), Ok(it));
            let is_written = text.contains("0.0.0.0") || text.contains("::");
            assert!(it.port != 0 && (it.on_host.ip().is_loopback() || is_written));
        }
        assert!(read > 500, "{read}");
    }
}
