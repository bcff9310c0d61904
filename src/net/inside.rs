//! The relay's sockets in the sandbox's network namespace. That namespace keeps loopback as its
//! only interface, so without the relay nothing can leave it. The supervisor makes them, so what
//! comes before the relay runs waits in their queues.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, UdpSocket},
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use isolate::sys;
use launch::{Cannot, Error, Result};
use libc::{AF_INET, AF_INET6, AF_NETLINK, IPPROTO_TCP, SOCK_DGRAM, SOCK_RAW, SOCK_STREAM};
use nix::{
    errno::Errno,
    sys::socket::{Backlog, SockaddrStorage, bind, listen, setsockopt, sockopt},
};

use super::{
    divert::{nftables_refused, octets},
    names,
    netlink::{Attrs, Requests},
};

/// No server uses this port, and outside an image the workload can't even bind it.
const PORT: u16 = 1;
const LISTENERS: [IpAddr; 2] = [IpAddr::V4(names::FIRST), IpAddr::V6(Ipv6Addr::LOCALHOST)];
/// Where resolvers ask when there is no `resolv.conf`.
const RESOLVER: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 53);
/// With `AI_ADDRCONFIG`, glibc takes 127.0.0.1 alone to mean that there is no IPv4.
const SECOND_ADDRESS: [u8; 4] = [127, 0, 0, 2];
const LOOPBACK_INDEX: [u8; 4] = 1u32.to_ne_bytes();
/// From a raw socket, IPv4 packets come with their IP header, and IPv6 ones without.
const TCP_AT: [u32; 2] = [20, 0];

/// None of these block.
pub(crate) struct Inside {
    /// One of each for IPv4, and for IPv6 if the kernel has it.
    pub(super) listeners: Vec<TcpListener>,
    pub(super) resets: Vec<Resets>,
    pub(super) dns: Arc<UdpSocket>,
    pub(super) dns_listener: TcpListener,
}

impl Inside {
    /// This process owns the user namespace, so it may configure the sockets from outside.
    /// Also returns the netfilter socket.
    #[inline(never)]
    pub(crate) fn open(user: BorrowedFd, net: BorrowedFd) -> Result<(Self, OwnedFd)> {
        let kinds = [
            (AF_NETLINK, SOCK_RAW, libc::NETLINK_ROUTE),
            (AF_NETLINK, SOCK_RAW, libc::NETLINK_NETFILTER),
            (AF_INET, SOCK_DGRAM, 0),
            (AF_INET, SOCK_STREAM, 0),
            (AF_INET, SOCK_STREAM, 0),
            (AF_INET, SOCK_RAW, IPPROTO_TCP),
            (AF_INET6, SOCK_STREAM, 0),
            (AF_INET6, SOCK_RAW, IPPROTO_TCP),
        ];
        let [routes, netfilter, dns, dns_tcp, tcp4, raw4, tcp6, raw6] =
            sys::net::sockets_in(user, net, kinds).cannot("enter the sandbox's network")?;
        let netfilter = netfilter.map_err(nftables_refused)?;
        let open = || -> io::Result<Self> {
            let (routes, dns) = (routes?, dns?);
            add_second_address(routes.as_fd())?;
            bind_to(&dns, RESOLVER.into())?;
            let mut inside = Self {
                listeners: Vec::new(),
                resets: Vec::new(),
                dns: Arc::new(dns.into()),
                dns_listener: listen_at(dns_tcp?, RESOLVER.into())?,
            };
            let mut catch = |tcp: nix::Result<OwnedFd>, raw: nix::Result<OwnedFd>, at: IpAddr| {
                let (tcp, address) = (tcp?, SocketAddr::new(at, PORT));
                make_all_local(routes.as_fd(), at)?;
                setsockopt(&tcp, sockopt::IpTransparent, &true)?;
                inside.resets.push(Resets::watch(raw?, at)?);
                inside.listeners.push(listen_at(tcp, address)?);
                Ok(())
            };
            catch(tcp4, raw4, LISTENERS[0])?;
            match catch(tcp6, raw6, LISTENERS[1]) {
                // IPv6 is missing or switched off. Names reach IPv6 servers all the same.
                Ok(()) | Err(Errno::EAFNOSUPPORT | Errno::EINVAL | Errno::EACCES) => Ok(inside),
                Err(errno) => Err(errno.into()),
            }
        };
        let inside = match open() {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => Err(Error::invalid(format!(
                "a program in the sandbox listens on port {PORT} or {}, which the network needs; \
                 end it first",
                RESOLVER.1
            ))),
            opened => opened.cannot("set up the sandbox's network"),
        }?;
        Ok((inside, netfilter))
    }

    pub(super) fn addresses(&self) -> impl Iterator<Item = SocketAddr> {
        let open = &LISTENERS[..self.listeners.len()];
        open.iter().map(|&at| SocketAddr::new(at, PORT))
    }

    /// The two for DNS, the listeners and the raw sockets. Each is readable once it is in use.
    pub(crate) fn fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        ([self.dns.as_fd(), self.dns_listener.as_fd()].into_iter())
            .chain(self.listeners.iter().map(AsFd::as_fd))
            .chain(self.resets.iter().map(|it| it.socket.as_fd()))
    }

    /// Puts together again what `fds` gave in the supervisor.
    pub(super) fn from_fds(mut fds: impl ExactSizeIterator<Item = OwnedFd>) -> Option<Self> {
        let (dns, dns_listener) = (Arc::new(fds.next()?.into()), fds.next()?.into());
        let families = fds.len() / 2;
        let listeners = fds.by_ref().take(families).map(Into::into).collect();
        let watch = |(raw, at): (OwnedFd, _)| Resets::new(raw.into(), at).ok();
        Some(Self {
            listeners,
            resets: fds.zip(TCP_AT).map(watch).collect::<Option<_>>()?,
            dns,
            dns_listener,
        })
    }
}

fn bind_to(socket: &OwnedFd, address: SocketAddr) -> nix::Result<()> {
    bind(socket.as_raw_fd(), &SockaddrStorage::from(address))
}

fn listen_at(socket: OwnedFd, address: SocketAddr) -> nix::Result<TcpListener> {
    bind_to(&socket, address)?;
    listen(&socket, Backlog::MAXALLOWABLE)?;
    Ok(socket.into())
}

fn add_second_address(routes: BorrowedFd) -> nix::Result<()> {
    let head = [[AF_INET as u8, 8, 0, libc::RT_SCOPE_HOST], LOOPBACK_INDEX].concat();
    let fields = Attrs::default().bytes(libc::IFA_LOCAL, &SECOND_ADDRESS);
    create(routes, libc::RTM_NEWADDR, &head, fields)
}

/// Routes every address of a family to loopback, where the rules and `Resets` can see it.
fn make_all_local(routes: BorrowedFd, like: IpAddr) -> nix::Result<()> {
    let (family, source): (_, IpAddr) = match like {
        IpAddr::V4(_) => (AF_INET, Ipv4Addr::LOCALHOST.into()),
        IpAddr::V6(_) => (AF_INET6, Ipv6Addr::LOCALHOST.into()),
    };
    let kind = [
        libc::RT_TABLE_LOCAL,
        libc::RTPROT_STATIC,
        libc::RT_SCOPE_HOST,
        libc::RTN_LOCAL,
    ];
    let head = [[family as u8, 0, 0, 0], kind, [0; 4]].concat();
    let fields = Attrs::default()
        .bytes(libc::RTA_OIF, &LOOPBACK_INDEX)
        .bytes(libc::RTA_PREFSRC, &octets(source));
    create(routes, libc::RTM_NEWROUTE, &head, fields)
}

fn create(routes: BorrowedFd, kind: u16, head: &[u8], fields: Attrs) -> nix::Result<()> {
    let mut request = Requests::default();
    request.add(kind.into(), libc::NLM_F_CREATE, head, fields);
    // An earlier try may have come this far.
    request
        .send(routes)
        .or_else(|errno| (errno == Errno::EEXIST).then_some(()).ok_or(errno))
}

/// Overhears the resets with which the kernel turns down a connection that no rule diverts. That
/// way `connect` itself fails, and the user still learns where it was aimed.
pub(super) struct Resets {
    /// A raw socket, which is read like a UDP one.
    socket: UdpSocket,
    tcp_at: usize,
    /// The kernel's count of dropped packets, as it was last read.
    dropped: AtomicU32,
}

impl Resets {
    fn watch(socket: OwnedFd, like: IpAddr) -> nix::Result<Self> {
        use libc::{BPF_ABS, BPF_B, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
        const RESET_AND_ACK: u32 = 0x14;
        let tcp_at = TCP_AT[usize::from(like.is_ipv6())];
        let step = |code: u32, k, jf| libc::sock_filter {
            code: code as u16,
            jt: 0,
            jf,
            k,
        };
        // Only the answer to a first packet has sequence number zero.
        let filter = [
            step(BPF_LD | BPF_B | BPF_ABS, tcp_at + 13, 0),
            step(BPF_JMP | BPF_JEQ, RESET_AND_ACK, 3),
            step(BPF_LD | BPF_W | BPF_ABS, tcp_at + 4, 0),
            step(BPF_JMP | BPF_JEQ, 0, 1),
            step(BPF_RET, u32::MAX, 0),
            step(BPF_RET, 0, 0),
        ];
        sys::net::attach_filter(socket.as_fd(), &filter)?;
        let socket = UdpSocket::from(socket);
        // In a running sandbox, other packets may have come before the filter.
        while socket.recv(&mut [0]).is_ok() {}
        Self::new(socket, tcp_at)
    }

    fn new(socket: UdpSocket, tcp_at: u32) -> nix::Result<Self> {
        Ok(Self {
            dropped: sys::net::dropped_packets(socket.as_fd())?.into(),
            socket,
            tcp_at: tcp_at as usize,
        })
    }

    /// How many were missed since the last call, at most: a full queue counts any packet.
    pub(super) fn take_missed(&self) -> u32 {
        sys::net::dropped_packets(self.socket.as_fd())
            .map_or(0, |now| now.wrapping_sub(self.dropped.swap(now, Relaxed)))
    }

    /// The destination of the next connection that was turned down.
    pub(super) fn next(&self) -> Option<SocketAddr> {
        let mut packet = [0; 24];
        let (_, from) = self.socket.recv_from(&mut packet).ok()?;
        let port = u16::from_be_bytes([packet[self.tcp_at], packet[self.tcp_at + 1]]);
        Some(SocketAddr::new(from.ip(), port))
    }
}
