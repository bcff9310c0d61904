//! Serves the control socket while a launch waits for approval. There is no sandbox yet, so it can
//! only be described, answered and stopped. Its clients then move on to the `Server`.

use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::Mutex,
    thread,
    time::Instant,
};

use launch::{Cannot, Error, Result, lock, readable, spec::Spec, wait_for};
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::{Connection, Info, Listeners, Reply, Request, answers, session::next_request};
use crate::{policy::Authorizer, sandbox::Prepared};

/// Serves while `wait` runs. Also returns the clients that asked for a stop, which refuses all
/// that is held.
pub(crate) fn serve_prelaunch<T>(
    prepared: &Prepared,
    spec: &Spec,
    authorizer: &Authorizer,
    listeners: &mut Listeners,
    wait: impl FnOnce() -> T,
) -> Result<(T, Vec<Connection>)> {
    let serving = "serve the control socket";
    let closing = EventFd::from_flags(EfdFlags::EFD_CLOEXEC).cannot(serving)?;
    let (stoppers, staying) = (Mutex::new(Vec::new()), Mutex::new(Vec::new()));
    let is_over =
        || wait_for([Some(readable(closing.as_fd()))], Some(Instant::now())) == Ok([true]);
    let serve =
        |mut client| match converse(prepared, spec, authorizer, closing.as_fd(), &mut client) {
            Ok(true) => lock(&stoppers).push(client),
            Ok(false) if is_over() => lock(&staying).push(client),
            Ok(false) => {}
            // A client that can't be told has left.
            Err(error) => drop(client.reply(&error.into(), &[])),
        };
    let result = thread::scope(|scope| {
        let accept = || listeners.serve(scope, [Some(closing.as_fd()), None], serve);
        let accepting = thread::Builder::new().spawn_scoped(scope, accept);
        let result = accepting.map(|_| wait());
        let _ = closing.write(1);
        result.cannot(serving)
    })?;
    listeners.early_clients.append(&mut lock(&staying));
    Ok((result, std::mem::take(&mut *lock(&stoppers))))
}

/// Says whether the client has asked for a stop.
fn converse(
    prepared: &Prepared,
    spec: &Spec,
    authorizer: &Authorizer,
    closing: BorrowedFd,
    client: &mut Connection,
) -> Result<bool> {
    while let Some(request) = next_request(closing, client)? {
        let reply = match request {
            Request::Info => Reply::Info(Info::before_launch(prepared, spec.name.clone()).into()),
            Request::Pending(it) => answers::list(Some(authorizer), it, client, closing)?,
            Request::Answer(it) => answers::answer(Some(authorizer), it, client)?,
            Request::Stop { .. } => {
                authorizer.approvals.close("the sandbox was stopped");
                return Ok(true);
            }
            _ => {
                return Err(Error::invalid(format!(
                    "the sandbox waits for approval to start; run \"hutch pending {}\"",
                    prepared.plan.id
                )));
            }
        };
        client.reply(&reply, &[])?;
    }
    Ok(false)
}
