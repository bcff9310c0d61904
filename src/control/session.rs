//! One client's connection to the control socket, from its first request to its last.

use std::{
    os::fd::{AsFd, BorrowedFd},
    time::Instant,
};

use launch::{Error, Result, Status, lock, readable, wait_for};

use super::{
    Connection, Exec, Reply, Request, Server, activity::Kind, answers, measure, message::resource,
    notebook,
};
use crate::{
    events::{Context, Event, JobEnd},
    live::{self, ExecParent, Job, JobEvent, JobOutcome, duration},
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
    let (access, snapshots, live) = (&server.access, &server.snapshots, server.live());
    let notebooks = &server.notebooks;
    let (mut exec_parent, mut permitted, mut cells) = (None, None, Vec::new());
    while let Some(request) = next_request(server.closing(), client)? {
        let wanted = &|| server.check_wanted(client);
        let reply = match request {
            Request::Info => Reply::Info(server.info()),
            Request::Terminal => {
                exec_parent = ExecParent::new(live, None)?;
                let master = exec_parent
                    .as_mut()
                    .map(ExecParent::new_terminal)
                    .transpose()?;
                client.reply(
                    &Reply::Terminal,
                    master.as_ref().map(AsFd::as_fd).as_slice(),
                )?;
                continue;
            }
            Request::Exec(mut exec) => {
                if exec.pip_layer {
                    server.while_busy(|| notebooks.add_pip_layer(server, &mut exec))?;
                }
                let permit = permitted.take().filter(|(argv, _)| *argv == exec.argv);
                let permit = permit.map(|(_, asked_at)| asked_at);
                let mut kind = Kind::Command;
                if exec.internal {
                    lock(&server.helpers).add(&exec.argv);
                    kind = Kind::Helper;
                }
                let _busy = server.activity.begin(kind);
                Reply::Ended(execute(server, client, exec, permit, exec_parent.take())?)
            }
            Request::Grant(grant) => {
                let warnings = access.grant(&grant.try_into()?, Some(client.as_fd()), wanted)?;
                Reply::Granted { warnings }
            }
            Request::Revoke(it) => {
                Reply::Revoked(access.revoke(&resource(it.path, it.host)?, wanted)?)
            }
            Request::Limit(limits) => {
                live.change_limits(&limits.into())?;
                Reply::Info(server.info())
            }
            Request::Measure(limits) => measure::serve(server, client, limits)?,
            Request::Usage => return Err(Error::invalid("send \"measure\" before \"usage\"")),
            Request::Notes => Reply::Notes {
                notes: access.take_notes(),
            },
            Request::Snapshot(it) => {
                let mark = server.while_busy(|| notebooks.snapshot(server, client, it))?;
                // Nobody could forget a snapshot that nobody has heard of.
                (client.reply(&Reply::Snapshot { mark }, &[]))
                    .inspect_err(|_| drop(notebooks.forget(server, mark)))?;
                continue;
            }
            Request::Rollback(it) => {
                Reply::RolledBack(server.while_busy(|| notebooks.rollback(server, client, it))?)
            }
            Request::Forget { mark, key } => {
                match (mark, key) {
                    (Some(mark), None) => notebooks.forget(server, mark)?,
                    (None, Some(key)) => notebooks.forget_key(server, &key),
                    _ => return Err(Error::invalid("name one mark or one key")),
                }
                Reply::Forgotten
            }
            Request::Diff(options) => {
                let [output] = <[_; 1]>::try_from(client.take_fds())
                    .map_err(|_| Error::invalid("attach one descriptor to write the diff to"))?;
                let wanted = &|| server.check_wanted(client);
                let warnings =
                    server.while_busy(|| live::diff(access, &options, &output, wanted))?;
                Reply::Diffed { warnings }
            }
            Request::Apply(options) => {
                let apply = || snapshots.apply(access, &options, client.as_fd(), wanted);
                let applied = server.while_busy(apply);
                notebooks.release_stale(server);
                Reply::Applied(applied?)
            }
            Request::Pending(it) => answers::list(live.authorizer(), it, client, server.closing())?,
            Request::Answer(it) => answers::answer(live.authorizer(), it, client)?,
            Request::Permit { argv } => {
                let action = || Action::RunCommand { argv: argv.clone() };
                let asked_at = Instant::now();
                require(server, action, client, true)?;
                permitted = Some((argv, asked_at));
                Reply::Permitted
            }
            Request::Cell { code, traceparent } => {
                let action = || Action::RunCode { code: code.clone() };
                require(server, action, client, false)?;
                let attended = live.attend_cell()?;
                let number = live.bus().next_number();
                let caller = traceparent.as_deref().and_then(Context::parse);
                live.bus().record(|| Event::Cell {
                    number,
                    code,
                    caller,
                })?;
                cells.push((server.activity.begin(Kind::Cell), attended));
                Reply::Cell { number }
            }
            Request::CellEnded {
                number,
                status,
                error,
            } => {
                cells.pop();
                let end = JobEnd {
                    number,
                    status,
                    exit_code: None,
                    error,
                };
                live.bus().record(|| Event::Finished(end))?;
                Reply::Noted
            }
            Request::Notebook(it) => server.while_busy(|| notebooks.set_up(server, client, it))?,
            Request::RunCell(cell) => {
                notebook::run_cell(server, client, cell)?;
                continue;
            }
            Request::Interrupt { notebook } => {
                notebooks.interrupt(&notebook).map(|()| Reply::Noted)?
            }
            Request::Restart { notebook, remove } => {
                server.while_busy(|| notebooks.restart(server, client, &notebook, remove))?;
                Reply::Noted
            }
            Request::PrepareStop => {
                server.prepare_stop();
                Reply::Noted
            }
            // These can cross the end of a command or a cell on their way.
            Request::Signal { .. } | Request::Kill => continue,
            Request::Cancel | Request::PauseTimeout | Request::ResumeTimeout => continue,
            Request::Stop { at_once } => {
                if !at_once {
                    server.prepare_stop();
                    server.let_interpreters_exit();
                }
                return Ok(true);
            }
        };
        client.reply(&reply, &[])?;
    }
    Ok(false)
}

fn require(
    server: &Server,
    action: impl FnOnce() -> Action,
    client: &mut Connection,
    tells: bool,
) -> Result<()> {
    let authorizer = server.live().authorizer();
    match server.while_busy(|| answers::clear(authorizer, action, client, None, tells))? {
        None => Ok(()),
        Some(_) => Err(Error::refused("the request was withdrawn")),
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
    mut exec_parent: Option<ExecParent<'a>>,
) -> Result<JobOutcome> {
    let is_cleared = exec.internal || permit.is_some();
    let asked_at = permit.unwrap_or_else(Instant::now);
    let timeout = duration(exec.timeout, "the timeout")?;
    let fds = client.take_fds().into_iter().map(Into::into).collect();
    let deadline = timeout.and_then(|time| asked_at.checked_add(time));
    let never_started = |client: &Connection, (status, signal)| {
        client.reply(&Reply::Started, &[])?;
        Ok(JobOutcome::never_started(
            status,
            signal,
            asked_at.elapsed(),
        ))
    };
    let authorizer = server.live().authorizer().filter(|_| !is_cleared);
    let action = || Action::RunCommand {
        argv: exec.argv.clone(),
    };
    if let Some(end) = answers::clear(authorizer, action, client, deadline, false)? {
        return never_started(client, end);
    }
    let give_up = || answers::given_up(client, deadline).transpose();
    let mut pass = match server.access.gate().pass(give_up) {
        Ok(pass) => Some(pass),
        Err(end) => return never_started(client, end?),
    };
    if exec_parent.is_none() {
        exec_parent = ExecParent::new(server.live(), deadline)?;
    }
    let Some(exec_parent) = exec_parent else {
        return never_started(client, (Status::Timeout, None));
    };
    let mut job = exec_parent.start(exec, fds, asked_at, deadline, server.closing())?;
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
            Request::Signal { signal, target } if (1..=64).contains(&signal) => {
                job.signal(signal, target)
            }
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
