//! One client's connection to the control socket, from its first request to its last.

use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
    time::Instant,
};

use launch::{
    error::{Error, Result},
    mutex::lock,
    outcome::Status,
    waiting::{readable, wait_for},
};

use super::{
    Connection, Exec, Reply, Request, Server,
    activity::Kind,
    answers::{self, Clearance},
    message::{Apply, Revoke, Rollback, Snapshot, resource},
};
use crate::{
    events::{Context, Event, JobEnd},
    live::{Job, JobEvent, JobOutcome, Keeper},
    policy::Action,
};

pub(super) fn serve(server: &Server, mut client: Connection) {
    match converse(server, &mut client) {
        Ok(true) => server.request_stop(Some(client)),
        Ok(false) => {}
        Err(error) => {
            let error = server.live().fault().map_or(error, Error::setup);
            // A client that can't be told has left.
            drop(client.reply(&error.into(), &[]))
        }
    }
}

/// Says whether the client has asked for the stop.
fn converse(server: &Server, client: &mut Connection) -> Result<bool> {
    let (access, marks, mut keeper) = (&server.access, &server.marks, None);
    let sandbox = &server.live().sandbox;
    let (authority, mut permitted, mut cells) =
        (sandbox.features.authority.as_deref(), None, Vec::new());
    while let Some(request) = next_request(server.closing(), client)? {
        let wanted = &|| server.check_wanted(client);
        match request {
            Request::Info => client.reply(&Reply::Info(server.info()), &[])?,
            Request::Terminal => {
                keeper = Keeper::new(server.live(), None)?;
                let master = keeper.as_mut().map(Keeper::new_terminal).transpose()?;
                let master = master.as_ref().map(AsFd::as_fd);
                client.reply(&Reply::Terminal, master.as_slice())?;
            }
            Request::Exec(exec) => {
                let permit = permitted.take().filter(|(argv, _)| *argv == exec.argv);
                let permit = permit.map(|(_, asked_at)| asked_at);
                let mut kind = Kind::Command;
                if exec.internal {
                    lock(&server.helpers).add(&exec.argv);
                    kind = Kind::Helper;
                }
                let busy = server.activity.begin(kind);
                let outcome = execute(server, client, exec, permit, keeper.take())?;
                drop(busy);
                client.reply(&Reply::Ended(outcome), &[])?;
            }
            Request::Grant(grant) => {
                let (resource, writable, lasts) = grant.into_parts()?;
                let warnings =
                    access.grant_for(Some(client.as_fd()), wanted, &resource, writable, lasts)?;
                client.reply(&Reply::Granted { warnings }, &[])?;
            }
            Request::Revoke(Revoke { path, host }) => {
                let revoked = access.revoke(&resource(path, host)?, wanted)?;
                client.reply(&Reply::Revoked(revoked), &[])?;
            }
            Request::Limit(limits) => {
                server.live().change_limits(&limits.into())?;
                client.reply(&Reply::Info(server.info()), &[])?;
            }
            Request::Notes => {
                let notes = server.access.take_notes();
                client.reply(&Reply::Notes { notes }, &[])?;
            }
            Request::Snapshot(Snapshot { spare, alone }) => {
                let mark = server.while_busy(|| marks.snapshot(access, &spare, alone, wanted))?;
                // Nobody could forget a mark that nobody has heard of.
                (client.reply(&Reply::Snapshot { mark }, &[]))
                    .inspect_err(|_| drop(marks.forget(server.live(), mark)))?;
            }
            Request::Rollback(Rollback { mark, spare }) => {
                let alive = &|| server.check_alive();
                let done =
                    server.while_busy(|| marks.rollback(access, mark, &spare, [wanted, alive]))?;
                client.reply(&Reply::RolledBack(done), &[])?;
            }
            Request::Forget { mark } => {
                marks.forget(server.live(), mark)?;
                client.reply(&Reply::Forgotten, &[])?;
            }
            Request::Diff {
                format,
                max_bytes,
                skip_ignored,
            } => {
                let [output] = <[_; 1]>::try_from(client.take_fds())
                    .map_err(|_| Error::invalid("attach one descriptor to write the diff to"))?;
                let wanted = &|| server.check_wanted(client);
                let warnings = server.while_busy(|| {
                    marks.diff(access, format, skip_ignored, max_bytes, &output, wanted)
                })?;
                drop(output);
                client.reply(&Reply::Diffed { warnings }, &[])?;
            }
            Request::Apply(Apply {
                paths,
                skip_ignored,
            }) => {
                let paths = paths.unwrap_or_default();
                let applied = server.while_busy(|| {
                    marks.apply(access, &paths, skip_ignored, client.as_fd(), wanted)
                })?;
                client.reply(&Reply::Applied(applied), &[])?;
            }
            Request::Pending(it) => answers::list(authority, it, client, server.closing())?,
            Request::Answer(it) => answers::answer(authority, it, client)?,
            Request::Permit { argv } => {
                let action = || Action::RunCommand { argv: argv.clone() };
                let asked_at = Instant::now();
                require(server, action, client, true)?;
                permitted = Some((argv, asked_at));
                client.reply(&Reply::Permitted, &[])?;
            }
            Request::Cell { code, traceparent } => {
                let action = || Action::RunCode { code: code.clone() };
                require(server, action, client, false)?;
                let attended = server.live().attend_cell()?;
                let number = sandbox.features.journal.next_number();
                let caller = traceparent.as_deref().and_then(Context::parse);
                sandbox.features.journal.record(|| Event::Cell {
                    number,
                    code,
                    caller,
                })?;
                cells.push((server.activity.begin(Kind::Cell), attended));
                client.reply(&Reply::Cell { number }, &[])?;
            }
            Request::CellEnded {
                number,
                status,
                error,
            } => {
                cells.pop();
                sandbox.features.journal.record(|| {
                    Event::Finished(JobEnd {
                        number,
                        status,
                        exit_code: None,
                        error,
                    })
                })?;
                client.reply(&Reply::Noted, &[])?;
            }
            Request::PrepareStop => {
                server.prepare_stop();
                client.reply(&Reply::Noted, &[])?;
            }
            // These can cross a command's end on their way.
            Request::Signal { .. } | Request::Kill => {}
            Request::Stop => return Ok(true),
        }
    }
    Ok(false)
}

fn require(
    server: &Server,
    action: impl FnOnce() -> Action,
    client: &mut Connection,
    tells: bool,
) -> Result<()> {
    let authority = server.live().authority().map(Arc::as_ref);
    match server.while_busy(|| answers::clear(authority, action, client, None, tells))? {
        Clearance::Given => Ok(()),
        _ => Err(Error::refused("the request was withdrawn")),
    }
}

pub(super) fn next_request(
    closing: BorrowedFd,
    client: &mut Connection,
) -> Result<Option<Request>> {
    loop {
        if let Some(request) = client.take_request()? {
            return Ok(Some(request));
        }
        let [closing, asked] =
            wait_for([closing, client.as_fd()].map(|fd| Some(readable(fd))), None)?;
        if closing || (asked && !client.fill()?) {
            return Ok(None);
        }
    }
}

/// `permit` is when this command was asked about, if it has been cleared already.
fn execute<'a>(
    server: &'a Server,
    client: &mut Connection,
    exec: Exec,
    permit: Option<Instant>,
    keeper: Option<Keeper<'a>>,
) -> Result<JobOutcome> {
    let argv = exec.argv.clone();
    let is_cleared = exec.internal || permit.is_some();
    let (asked_at, order) = (permit.unwrap_or_else(Instant::now), exec.into_order()?);
    let fds = client.take_fds().into_iter().map(Into::into).collect();
    let deadline = order
        .timeout
        .and_then(|timeout| asked_at.checked_add(timeout));
    let never_started = |client: &Connection, status, signal| {
        client.reply(&Reply::Started, &[])?;
        let waited = asked_at.elapsed();
        Ok(JobOutcome::never_started(status, signal, waited))
    };
    let authority = server
        .live()
        .authority()
        .map(Arc::as_ref)
        .filter(|_| !is_cleared);
    let action = || Action::RunCommand { argv };
    let admitted = match answers::clear(authority, action, client, deadline, false)? {
        Clearance::Given => {
            (server.access).admit(|| answers::given_up(client, deadline).transpose())
        }
        end => Err(Ok(end)),
    };
    let mut pass = match admitted {
        Ok(pass) => Some(pass),
        Err(end) => match end? {
            Clearance::Withdrawn(by) => return never_started(client, Status::Signaled, Some(by)),
            _ => return never_started(client, Status::Timeout, None),
        },
    };
    let Some(keeper) = keeper.map_or_else(
        || Keeper::new(server.live(), deadline),
        |keeper| Ok(Some(keeper)),
    )?
    else {
        return never_started(client, Status::Timeout, None);
    };
    let mut job = keeper.start(&order, fds, asked_at, server.closing())?;
    let outcome = loop {
        if let Some(outcome) = obey(client, &mut job)? {
            break outcome;
        }
        match job.next_event(client.as_fd())? {
            JobEvent::Started => {
                pass = None;
                client.reply(&Reply::Started, &[])?;
            }
            JobEvent::Stopped => client.reply(&Reply::Stopped, &[])?,
            JobEvent::Woken if client.fill()? => {}
            JobEvent::Woken => return job.kill(Status::Signaled),
            JobEvent::Ended(outcome) => break outcome,
        }
    };
    // Clients can count on this order, even when the end came first.
    if pass.take().is_some() {
        client.reply(&Reply::Started, &[])?;
    }
    Ok(outcome)
}

/// Carries out the requests that have come for a running command.
fn obey(client: &mut Connection, job: &mut Job) -> Result<Option<JobOutcome>> {
    while let Some(request) = client.take_request()? {
        match request {
            Request::Signal {
                signal: signal @ 1..=64,
                target,
            } => job.signal(signal, target),
            Request::Kill => return job.kill(Status::Signaled).map(Some),
            _ => {
                return Err(Error::invalid(
                    "a running command takes only kill, and signals from 1 to 64",
                ));
            }
        }
    }
    Ok(None)
}
