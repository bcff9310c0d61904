//! Serves the control socket while a launch waits for approval. There is no sandbox yet, so it can
//! only be described, answered and stopped. Its clients then move on to the `Server`.

use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::{Mutex, PoisonError},
    thread::{self, Scope},
};

use launch::{
    error::{Cannot, Error, Result},
    spec::Spec,
    waiting::{readable, wait_for},
};
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::{Connection, Info, Listeners, Reply, Request, answers, session::next_request};
use crate::{policy::Authority, sandbox::Prepared};

struct PrelaunchServer<'a> {
    prepared: &'a Prepared,
    spec: &'a Spec,
    authority: &'a Authority,
    closing: EventFd,
    /// The clients that are still there, and whether each has asked for a stop.
    staying: Mutex<Vec<(Connection, bool)>>,
}

/// Serves while `wait` runs. Also returns the clients that asked for a stop, which refuses all
/// that is held.
pub(crate) fn serve_prelaunch<T>(
    (prepared, spec, authority): (&Prepared, &Spec, &Authority),
    listeners: &mut Listeners,
    wait: impl FnOnce() -> T,
) -> Result<(T, Vec<Connection>)> {
    let serving = "serve the control socket";
    let server = PrelaunchServer {
        prepared,
        spec,
        authority,
        closing: EventFd::from_flags(EfdFlags::EFD_CLOEXEC).cannot(serving)?,
        staying: Mutex::default(),
    };
    let result = thread::scope(|scope| {
        let accept = || server.accept(scope, listeners);
        let accepting = thread::Builder::new().spawn_scoped(scope, accept);
        let result = accepting.map(|_| wait());
        let _ = server.closing.write(1);
        result.cannot(serving)
    })?;
    let mut stoppers = Vec::new();
    for (client, stops) in (server.staying.into_inner()).unwrap_or_else(PoisonError::into_inner) {
        match stops {
            true => stoppers.push(client),
            false => listeners.early_clients.push(client),
        }
    }
    Ok((result, stoppers))
}

impl PrelaunchServer<'_> {
    fn closing(&self) -> BorrowedFd<'_> {
        self.closing.as_fd()
    }

    fn accept<'scope>(&'scope self, scope: &'scope Scope<'scope, '_>, listeners: &Listeners) {
        let [by_id, by_name] = listeners.fds();
        let sources = [Some(self.closing()), by_id, by_name].map(|fd| fd.map(readable));
        while let Ok([false, ..]) = wait_for(sources, None) {
            for client in listeners.accept() {
                // Without a thread the connection closes, which the client reports.
                let _ = thread::Builder::new().spawn_scoped(scope, move || self.serve(client));
            }
        }
    }

    fn serve(&self, mut client: Connection) {
        match self.converse(&mut client) {
            Ok(None) => {}
            Ok(Some(stops)) => (self.staying.lock())
                .unwrap_or_else(PoisonError::into_inner)
                .push((client, stops)),
            // A client that can't be told has left.
            Err(error) => drop(client.reply(&error.into(), &[])),
        }
    }

    /// Whether the client asks for a stop, or `None` if it has left.
    fn converse(&self, client: &mut Connection) -> Result<Option<bool>> {
        let authority = Some(self.authority);
        while let Some(request) = next_request(self.closing(), client)? {
            match request {
                Request::Info => {
                    let info = Info::before_launch(self.prepared, self.spec.name.clone());
                    client.reply(&Reply::Info(info.into()), &[])?;
                }
                Request::Pending(it) => answers::list(authority, it, client, self.closing())?,
                Request::Answer(it) => answers::answer(authority, it, client)?,
                Request::Stop => {
                    self.authority.approvals.close("the sandbox was stopped");
                    return Ok(Some(true));
                }
                _ => {
                    return Err(Error::invalid(format!(
                        "the sandbox waits for approval to start; run \"hutch pending {}\"",
                        self.prepared.plan.id
                    )));
                }
            }
        }
        let now = Some(std::time::Instant::now());
        let [is_closing] = wait_for([Some(readable(self.closing()))], now)?;
        Ok(is_closing.then_some(false))
    }
}
