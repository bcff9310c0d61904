//! hutch in the guest. It runs what the stand-ins ask for, and joins ports. Nothing on the host
//! counts on it.

use std::{
    io::{self, Read, Write},
    net::{Ipv4Addr, Ipv6Addr, TcpListener, TcpStream},
    thread,
    time::Instant,
};

use launch::{Cannot, Error, Result, spawn_thread};
use nix::sys::{
    resource::{Resource, setrlimit},
    signal::{SigSet, Signal},
};
use nix::time::ClockId;
use serde::de::DeserializeOwned;

use super::{BOOTED, GATEWAY, GUEST, PULSE, SHARE_PORT, Setup, Told, guest, job};
use crate::{
    control::Connection,
    net::publish::join,
    vm::wire::{COMMAND_PORT, DIAL_PORT, Notice},
};

const MOST_FILES: u64 = 1 << 16;

pub(super) fn main() -> Result<u8> {
    SigSet::from(Signal::SIGPIPE)
        .thread_block()
        .cannot("block a signal")?;
    setrlimit(Resource::RLIMIT_NOFILE, MOST_FILES, MOST_FILES).cannot("raise a limit")?;
    guest::boot()?;
    let listen = |port| TcpListener::bind((GUEST, port)).cannot("listen for the monitor");
    let (commands, dials) = (listen(COMMAND_PORT)?, listen(DIAL_PORT)?);
    let shares = listen(SHARE_PORT)?;
    println!("{BOOTED}");

    let (monitor, _) = commands.accept().cannot("hear from the monitor")?;
    let mut monitor = Connection::to_client(monitor);
    let greeted_at = Instant::now();
    tell(&mut monitor, Notice::Started)?;
    let served = opening(&mut monitor).and_then(|setup: Setup| {
        // The stand-in has read its clock since the greeting. Ours must not be behind that, or
        // `make` finds files from the future.
        (ClockId::CLOCK_REALTIME.set_time((setup.now + greeted_at.elapsed()).into()))
            .cannot("set the clock")?;
        guest::furnish(&setup, move || from_host(shares.accept()?.0))?;
        every_pulse(guest::relieve_memory)?;
        for &port in &setup.furnishing.host_ports {
            // Two rules may name one port.
            if let Ok(listener) = TcpListener::bind((Ipv4Addr::LOCALHOST, port)) {
                serve(listener, move |it| {
                    join(it, TcpStream::connect((GATEWAY, port))?)
                })?;
            }
        }
        serve(dials, |it| from_host(it).and_then(dial))?;
        serve(commands, |it| from_host(it).and_then(run))
    });
    loop {
        let fault = served.as_ref().err().map(Error::to_string);
        tell(&mut monitor, fault.map_or(Notice::Started, Notice::Fault))?;
        thread::sleep(PULSE);
    }
}

fn every_pulse(chore: impl Fn() + Send + 'static) -> Result<()> {
    let repeat = move || loop {
        thread::sleep(PULSE);
        chore();
    };
    spawn_thread::<()>(repeat)
        .map(drop)
        .cannot("start a thread")
}

/// Gives each client a thread. One that can't be served sees its connection end.
fn serve(
    listener: TcpListener,
    attend: impl Fn(TcpStream) -> io::Result<()> + Clone + Send + 'static,
) -> Result<()> {
    let accept = move || {
        for client in listener.incoming().flatten() {
            let attend = attend.clone();
            let _ = spawn_thread(move || attend(client));
        }
    };
    spawn_thread(accept).map(drop).cannot("start a thread")
}

/// A command could otherwise ask for another that runs as root.
fn from_host(client: TcpStream) -> io::Result<TcpStream> {
    client.set_nodelay(true)?;
    match client.peer_addr()?.ip() == GATEWAY {
        true => Ok(client),
        false => Err(io::ErrorKind::PermissionDenied.into()),
    }
}

fn opening<T: DeserializeOwned>(client: &mut Connection) -> Result<T> {
    loop {
        if let Some(message) = client.take_opening()? {
            return Ok(message);
        }
        if !client.fill()? {
            return Err(Error::setup("the stand-in has left"));
        }
    }
}

pub(super) fn tell(client: &mut Connection, notice: Notice) -> Result<()> {
    client.queue(&Told { notice }, &[]);
    client.drain(None)
}

fn run(socket: TcpStream) -> io::Result<()> {
    let mut client = Connection::to_client(socket.try_clone()?);
    if let Err(error) = opening(&mut client).and_then(|it| job::run(&it, &mut client)) {
        let _ = tell(&mut client, Notice::Fault(error.to_string()));
    }
    // To close on unread input would reset the connection, and lose the last output.
    io::copy(&mut &socket, &mut io::sink()).map(drop)
}

fn dial(mut client: TcpStream) -> io::Result<()> {
    let mut wish = [0; 3];
    client.read_exact(&mut wish)?;
    let (port, only_asks) = (u16::from_be_bytes([wish[0], wish[1]]), wish[2] != 0);
    let places = [
        (Ipv4Addr::LOCALHOST, port).into(),
        (Ipv6Addr::LOCALHOST, port).into(),
    ];
    let places: [std::net::SocketAddr; 2] = places;
    if only_asks {
        let is_taken =
            |it| TcpListener::bind(it).is_err_and(|it| it.kind() == io::ErrorKind::AddrInUse);
        return client.write_all(&[1][..places.into_iter().any(is_taken).into()]);
    }
    let server = TcpStream::connect(&places[..])?;
    client.write_all(&[1])?;
    join(client, server)
}
