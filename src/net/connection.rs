//! One admitted connection, on a thread of its own, so that a slow look-up or server stalls no
//! other. Any end but a clean one is a reset: a download that was cut must not look complete.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpStream},
    os::fd::AsFd,
    sync::{
        Arc,
        atomic::Ordering::{Relaxed, Release},
    },
    time::{Duration, Instant},
};

use isolate::sys;
use launch::{cause, readable, wait_for};
use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::socket::{setsockopt, sockopt},
};

use super::{
    delivery::{self, STALL_TIME},
    endpoint::Host,
    firewall::{Admission, Firewall},
    flow::{Flow, Stop},
    forward::{self, Forwarding},
    host_check::HostCheck,
    http::{self, Interceptor},
    proxy::{Proxies, Route},
    upstream,
};

const LOCAL_CONNECT_TIME: Duration = Duration::from_secs(10);
/// A client that is silent for this long is waiting for a server that speaks first.
const GREETING_TIME: Duration = Duration::from_secs(2);
/// An idle connection lasts as long as its peers answer probes, which start after this long.
const KEEPALIVE_SECONDS: u32 = 60;
/// What the kernel queues for a peer that does not read is the host's memory.
const MOST_UNSENT: i32 = 512 << 10;
/// A flow that has paused for this long gives its pipe back.
const REST_MILLISECONDS: u16 = 200;

/// Whether closing the socket resets it. That also holds if the relay is killed.
pub(super) fn reset_on_close(socket: &TcpStream, is_on: bool) -> io::Result<()> {
    let linger = libc::linger {
        l_onoff: is_on.into(),
        l_linger: 0,
    };
    Ok(setsockopt(socket, sockopt::Linger, &linger)?)
}

pub(super) fn serve(
    admission: Admission,
    client: &Arc<TcpStream>,
    proxies: &Proxies,
    interceptor: &Interceptor,
) {
    if !admission.clear(Some(client)) {
        return;
    }
    let admission = Arc::new(admission);
    let served = match admission.account.is_intercepted {
        true => http::serve(&admission, client, proxies, interceptor),
        false => try_to_serve(&admission, client, proxies),
    };
    if let Err(Stop::Refused(why)) = served {
        admission.refuse(&why);
    }
}

fn try_to_serve(admission: &Admission, client: &TcpStream, proxies: &Proxies) -> Result<(), Stop> {
    let is_http = || admission.account.target.port == 80 || has_sent_a_request(client);
    let route = connect(admission, proxies, &is_http).inspect_err(|_| {
        if delivery::has_message(client) {
            admission.note_loss();
        }
    });
    let (server, forwarding) = route.map_err(Stop::Refused)?;
    let server = Arc::new(server);
    reset_on_close(&server, true)?;
    if !admission.attach(&server) {
        return Err(Stop::Broken);
    }
    tune_client(client)?;
    tune(&server)?;
    let check = match &admission.account.target.host {
        Host::Name(name) => Some(HostCheck::new(name)),
        Host::Address(_) | Host::Localhost => None,
    };
    let request = forwarding.as_ref().map(Forwarding::request);
    let response = forwarding.as_ref().map(Forwarding::response);
    let mut flows = [
        Flow::new(client, &server, check, request, &admission.account.sent),
        Flow::new(&server, client, None, response, &admission.account.received),
    ];
    let carried = carry(admission, [client, &server], &mut flows);
    if !matches!(carried, Err(Stop::Refused(_))) {
        let is_sent = delivery::await_sent(&server)
            && !flows[0].holds_bytes()
            && !delivery::has_message(client);
        // A server that answers and hangs up has had its say, and often misses the client's
        // farewell.
        let has_answered =
            admission.account.received.load(Relaxed) > 0 && server.peer_addr().is_err();
        if !is_sent && !has_answered {
            admission.note_loss();
        }
    }
    carried?;
    reset_on_close(client, false)?;
    Ok(reset_on_close(&server, false)?)
}

pub(super) fn connect(
    admission: &Admission,
    proxies: &Proxies,
    is_http: &dyn Fn() -> bool,
) -> Result<Route, String> {
    let (target, port) = (&admission.account.target, admission.account.target.port);
    let private = &admission.firewall.private;
    let out = |host: &str| upstream::connect(proxies, host, port, private, is_http);
    let local = |ip: IpAddr| TcpStream::connect_timeout(&(ip, port).into(), LOCAL_CONNECT_TIME);
    match &target.host {
        Host::Name(name) => out(name),
        Host::Address(address) => out(&address.to_string()),
        Host::Localhost => local(Ipv4Addr::LOCALHOST.into())
            .or_else(|error| local(Ipv6Addr::LOCALHOST.into()).or(Err(error)))
            .map(|stream| (stream, None))
            .map_err(|error| format!("cannot connect to {target} of the host: {}", cause(error))),
    }
}

fn has_sent_a_request(client: &TcpStream) -> bool {
    let (mut start, deadline) = ([0; 1024], Instant::now() + GREETING_TIME);
    wait_for([Some(readable(client.as_fd()))], Some(deadline)) == Ok([true])
        && (client.peek(&mut start))
            .is_ok_and(|count| forward::starts_like_a_request(&start[..count]))
}

pub(super) fn tune_client(client: &TcpStream) -> io::Result<()> {
    // The way in is loopback, where a host's default of BBR only spends time on pacing timers.
    let _ = setsockopt(client, sockopt::TcpCongestion, &"reno".into());
    tune(client)
}

pub(super) fn tune(socket: &TcpStream) -> io::Result<()> {
    socket.set_nonblocking(true)?;
    // The peers have already decided what to send together.
    socket.set_nodelay(true)?;
    sys::net::limit_unsent(socket.as_fd(), MOST_UNSENT)?;
    setsockopt(socket, sockopt::KeepAlive, &true)?;
    setsockopt(socket, sockopt::TcpKeepIdle, &KEEPALIVE_SECONDS).map_err(Into::into)
}

/// Each flow reads the socket with its own index, and writes the other.
fn carry(
    admission: &Admission,
    sockets: [&TcpStream; 2],
    flows: &mut [Flow; 2],
) -> Result<(), Stop> {
    let firewall = &*admission.firewall;
    loop {
        (admission.account.is_passed_on).store(flows[0].has_ended(), Release);
        if flows.iter().all(Flow::has_ended) {
            return Ok(());
        }
        let mut fds = Vec::with_capacity(2);
        for side in 0..2 {
            let mut wanted = PollFlags::empty();
            wanted.set(PollFlags::POLLIN, flows[side].wants_to_read());
            wanted.set(PollFlags::POLLOUT, flows[1 - side].wants_to_write());
            // A socket that we have shut reports its peer's clean end as a hang-up, without pause.
            if !wanted.is_empty() || !flows[1 - side].has_ended() {
                fds.push((side, PollFd::new(sockets[side].as_fd(), wanted)));
            }
        }
        let (sides, mut fds): (Vec<_>, Vec<_>) = fds.into_iter().unzip();
        let has_pipe = flows.iter().any(Flow::has_spare_pipe);
        let timeout = PollTimeout::from(has_pipe.then_some(REST_MILLISECONDS));
        if poll(&mut fds, timeout) == Ok(0) {
            flows.iter_mut().for_each(Flow::rest);
        }
        for (side, fd) in sides.into_iter().zip(fds) {
            let events = fd.revents().unwrap_or(PollFlags::POLLERR);
            let is_dead = events.contains(PollFlags::POLLERR)
                || (events.contains(PollFlags::POLLHUP) && !flows[1 - side].has_ended());
            if is_dead {
                deliver_last_words(firewall, &mut flows[side], sockets[1 - side])?;
                return Err(Stop::Broken);
            }
            let readable = PollFlags::POLLIN | PollFlags::POLLHUP;
            for (index, on) in [(side, readable), (1 - side, PollFlags::POLLOUT)] {
                if events.intersects(on)
                    && let Err(stop) = flows[index].advance(firewall)
                {
                    // A write can meet the reset before poll does.
                    if matches!(stop, Stop::Broken) && flows[index].wants_to_write() {
                        deliver_last_words(firewall, &mut flows[1 - index], sockets[index])?;
                    }
                    return Err(stop);
                }
            }
        }
    }
}

/// A server may answer and then reset, as when it turns down an upload. The answer must arrive.
fn deliver_last_words(firewall: &Firewall, flow: &mut Flow, to: &TcpStream) -> Result<(), Stop> {
    // The socket now only counts as writable once all that it was given has been sent.
    sys::net::limit_unsent(to.as_fd(), 1).map_err(io::Error::from)?;
    loop {
        let mut fds = [PollFd::new(to.as_fd(), PollFlags::POLLOUT)];
        let is_sent = poll(&mut fds, STALL_TIME.as_millis() as u16) == Ok(1);
        if !is_sent || flow.has_ended() {
            return Ok(());
        }
        flow.advance(firewall)?;
    }
}
