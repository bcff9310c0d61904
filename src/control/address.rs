//! Where a live sandbox listens, and who may talk to it. The sockets are abstract: they belong to
//! the host's network namespace and have no file, so no grant shows them and none is left behind.

use std::{
    collections::BTreeSet,
    fs::{self, DirBuilder},
    io,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd},
        linux::net::SocketAddrExt,
        unix::{
            fs::DirBuilderExt,
            net::{SocketAddr, UnixListener, UnixStream},
        },
    },
    path::{Path, PathBuf},
    sync::OnceLock,
    thread,
    thread::Scope,
    time::Duration,
};

use launch::{Cannot, Error, Result, kernel_file, readable, wait_for};
use nix::{
    sys::{
        socket::{
            self, AddressFamily, SockFlag, SockType, UnixAddr, getsockopt, setsockopt, sockopt,
        },
        time::TimeVal,
    },
    unistd::geteuid,
};

use super::{Connection, Reply, Request};
use crate::masks::state_folder;

const MAX_NAME: usize = 64;
const CAUSES_LAST: Duration = Duration::from_secs(7 * 24 * 3600);
/// The pause after a failure to accept, which usually means that descriptors have run out.
const BACK_OFF: Duration = Duration::from_millis(20);

pub(super) fn by_id(id: &str) -> String {
    format!("hutch/{}/{id}", geteuid())
}

fn by_name(name: &str) -> String {
    by_id(&format!("name/{name}"))
}

fn check_name(name: &str) -> Result<()> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    if name.len() <= MAX_NAME
        && name.starts_with(char::is_alphanumeric)
        && name.chars().all(is_plain)
    {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "{name:?} can't be a sandbox's name; use up to {MAX_NAME} letters, digits, dots, dashes and \
         underscores, starting with a letter or digit"
    )))
}

/// The sockets for a sandbox's id, and for its name if it has one.
pub(crate) struct Listeners {
    sockets: [Option<UnixListener>; 2],
    /// Those that came while the launch waited for approval.
    pub(super) early_clients: Vec<Connection>,
}

impl Listeners {
    pub(crate) fn bind(id: &str, name: Option<&str>) -> Result<Self> {
        let listen = |address: String| {
            let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(address)?)?;
            listener.set_nonblocking(true).map(|()| listener)
        };
        name.map(check_name).transpose()?;
        let _ = name.and_then(|name| fs::remove_file(causes()?.join(name)).ok());
        let named = name.map(|name| match listen(by_name(name)) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => Err(Error::invalid(format!(
                "--name {name} is taken; choose another, or run \"hutch stop {name}\""
            ))),
            listener => listener.cannot("open the control socket"),
        });
        Ok(Self {
            sockets: [
                Some(listen(by_id(id)).cannot("open the control socket")?),
                named.transpose()?,
            ],
            early_clients: Vec::new(),
        })
    }

    /// Gives each client a thread, until one of `ends` is readable.
    pub(super) fn serve<'scope>(
        &mut self,
        scope: &'scope Scope<'scope, '_>,
        ends: [Option<BorrowedFd>; 2],
        serve: impl Fn(Connection) + Copy + Send + 'scope,
    ) -> Result<()> {
        // Without a thread the connection closes, which the client reports.
        let spawn =
            |client| drop(thread::Builder::new().spawn_scoped(scope, move || serve(client)));
        self.early_clients.drain(..).for_each(spawn);
        let [by_id, by_name] = (self.sockets.each_ref()).map(|it| it.as_ref().map(AsFd::as_fd));
        let sources = [ends[0], ends[1], by_id, by_name].map(|fd| fd.map(readable));
        while let [false, false, ..] = wait_for(sources, None)? {
            self.sockets
                .iter()
                .flatten()
                .flat_map(accept)
                .for_each(spawn);
        }
        Ok(())
    }
}

/// The next client, if there is one and it may talk to us.
fn accept(socket: &UnixListener) -> Option<Connection> {
    match socket.accept() {
        Ok((stream, _)) => is_owner(&stream).then(|| Connection::to_client(stream)),
        Err(error) => {
            if error.kind() != io::ErrorKind::WouldBlock {
                thread::sleep(BACK_OFF);
            }
            None
        }
    }
}

/// A container that shares the host's network can have our uid, but not our pid namespace.
fn is_owner(peer: &UnixStream) -> bool {
    let Ok(credentials) = getsockopt(peer, sockopt::PeerCredentials) else {
        return false;
    };
    // A peer that we can see at all is in our namespace or below it, with one more id for each.
    let depth = |process: &str| {
        let ids = kernel_file::field(Path::new("/proc").join(process).join("status"), "NSpid:")?;
        Some(ids.split_whitespace().count())
    };
    static OUR_DEPTH: OnceLock<usize> = OnceLock::new();
    let ours = || {
        OUR_DEPTH
            .get()
            .or_else(|| depth("self").map(|it| OUR_DEPTH.get_or_init(|| it)))
    };
    let is_beside_us = |pid: i32| ours().is_some_and(|&ours| Some(ours) == depth(&pid.to_string()));
    credentials.uid() == geteuid().as_raw()
        && (credentials.pid() as u32 == std::process::id() || is_beside_us(credentials.pid()))
}

fn dial(address: &str) -> nix::Result<UnixStream> {
    let (family, flags) = (AddressFamily::Unix, SockFlag::SOCK_CLOEXEC);
    let stream = socket::socket(family, SockType::Stream, flags, None)?;
    // Connecting waits while the listener's queue is full.
    setsockopt(&stream, sockopt::SendTimeout, &TimeVal::new(5, 0))?;
    let address = UnixAddr::new_abstract(address.as_bytes())?;
    socket::connect(stream.as_raw_fd(), &address)?;
    Ok(stream.into())
}

/// Connects to the sandbox with this id or name.
pub(crate) fn connect(name: &str) -> Result<Connection> {
    check_name(name)?;
    let stream = dial(&by_id(name))
        .or_else(|_| dial(&by_name(name)))
        .map_err(|_| {
            let cause = causes().and_then(|it| fs::read_to_string(it.join(name)).ok());
            let cause = cause.as_deref().unwrap_or("\"hutch ps\" lists them");
            Error::invalid(format!("no live sandbox is called {name}; {cause}"))
        })?;
    // Anyone can take a free name, and would be sent our standard streams.
    match is_owner(&stream) {
        true => Ok(Connection::to_server(stream)),
        false => Err(Error::invalid(format!(
            "the name {name} is held by another user or container"
        ))),
    }
}

/// Makes one request on a connection of its own, and waits as long as it takes.
pub(crate) fn call(name: &str, request: &Request) -> Result<Reply> {
    connect(name)?.call(request, None)
}

/// A file for each id and name whose sandbox has failed.
fn causes() -> Option<PathBuf> {
    Some(state_folder()?.join("ended"))
}

/// A detached supervisor has nobody to tell, so it leaves the cause for the next `connect`.
pub(crate) fn leave_cause(id: &str, name: Option<&str>, cause: &str) -> io::Result<()> {
    let folder = causes().ok_or(io::ErrorKind::NotFound)?;
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&folder)?;
    for old in fs::read_dir(&folder)?.flatten() {
        let written = old.metadata().and_then(|it| it.modified());
        if written.is_ok_and(|it| it.elapsed().is_ok_and(|age| age > CAUSES_LAST)) {
            let _ = fs::remove_file(old.path());
        }
    }
    [id].into_iter()
        .chain(name)
        .try_for_each(|it| fs::write(folder.join(it), cause))
}

/// The ids under which something listens for this user.
pub(crate) fn live_ids() -> Result<BTreeSet<String>> {
    let table = fs::read("/proc/net/unix").cannot("list the host's sockets")?;
    let (table, prefix) = (String::from_utf8_lossy(&table), format!(" @{}", by_id("")));
    let ids = table
        .lines()
        .filter_map(|line| Some(line.split_once(&prefix)?.1));
    Ok(ids.filter(|id| !id.contains('/')).map(Into::into).collect())
}
