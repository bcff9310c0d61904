//! One client's connection to the control socket, from its first request to its last.

use std::{
    io::Read,
    os::fd::{AsFd, BorrowedFd},
    time::Instant,
};

use launch::{Cannot, Error, Result, lock, readable, wait_for};

use super::{
    Connection, Reply, Request, Server,
    activity::Kind,
    answers,
    commands::{drain, execute},
    files, measure, notebook,
};
use crate::{
    events::{Context, Event, JobEnd},
    live::{self, DiffOptions, ExecParent, NewGrant},
    policy::Action,
};

pub(super) fn serve(server: &Server, mut client: Connection) {
    match converse(server, &mut client) {
        Ok(true) => server.request_stop(Some(client)),
        Ok(false) => {}
        Err(error) => {
            let error = server.live().fault().map_or(error, Error::setup);
            client.queue(&Reply::from(error), &[]);
            // A client that can't be told has left.
            drop(drain(server, &mut client))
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
        live.keep_secrets_from("the command", request.texts_for_inside())?;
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
            Request::Exec(exec) if exec.shared.is_some() => {
                return server.shared.run(server, client, exec).map(|()| false);
            }
            Request::Follow { shared } => {
                return server.shared.follow(client, &shared).map(|()| false);
            }
            Request::Order { shared, order } => {
                server.shared.order(server, client, &shared, order)?;
                Reply::Noted
            }
            Request::Shared => server.shared.list(),
            Request::Store(access) => server.store.access(access)?,
            Request::Exec(mut exec) => {
                if exec.pip_layer {
                    server.while_busy(|| notebooks.add_pip_layer(server, &mut exec))?;
                }
                let permit = permitted
                    .take()
                    .filter(|(argv, user, _)| (argv, user) == (&exec.argv, &exec.user));
                let permit = permit.map(|(.., asked_at)| asked_at);
                let mut kind = Kind::Command;
                if exec.internal {
                    lock(&server.helpers).add(&exec.argv);
                    kind = Kind::Helper;
                }
                let busy = server.activity.begin(kind);
                let outcome = execute(server, client, exec, permit, exec_parent.take())?;
                drop(busy);
                client.queue(&Reply::Ended(outcome), &[]);
                drain(server, client)?;
                continue;
            }
            Request::Template => {
                let fds = live.offer_template()?;
                client.reply(&Reply::Noted, &fds.each_ref().map(AsFd::as_fd))?;
                continue;
            }
            Request::Grant(grant) => {
                let mut grant = NewGrant::try_from(grant)?;
                let warnings = access.grant(&mut grant, Some(client.as_fd()), wanted)?;
                let port = grant.host_port();
                Reply::Granted { warnings, port }
            }
            Request::Revoke(it) => Reply::Revoked(access.revoke(&it.try_into()?, wanted)?),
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
            Request::Commit { image } => Reply::Committed {
                digest: server.while_busy(|| live::commit(access, &image, wanted))?,
            },
            Request::Diff(options) => server.while_busy(|| diff(server, client, &options))?,
            Request::File(call) => {
                files::serve(server, client, &call)?;
                continue;
            }
            Request::Apply(options) => {
                let apply = || snapshots.apply(access, &options, client.as_fd(), wanted);
                let applied = server.while_busy(|| notebooks.between_cells(server, client, apply));
                notebooks.release_stale(server);
                Reply::Applied(applied?)
            }
            Request::Pending(it) => answers::list(live.authorizer(), it, client, server.closing())?,
            Request::Answer(it) => answers::answer(live.authorizer(), it, client)?,
            Request::Permit { argv, user } => {
                let action = || live.action(&argv, user.as_deref());
                let asked_at = Instant::now();
                require(server, action, client, true)?;
                permitted = Some((argv, user, asked_at));
                Reply::Permitted
            }
            Request::User { user } => {
                let (user, environment) = live.user(user.as_deref())?;
                let user = user.ok_or_else(|| Error::invalid("this sandbox has no image"))?;
                let home = environment.get("HOME").unwrap_or_default();
                Reply::User {
                    uid: user.uid,
                    gid: user.gid,
                    home: home.to_string_lossy().into(),
                }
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
                    advisory: false,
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
            // These can cross the end of what they were for.
            Request::Signal { .. } | Request::Kill | Request::Resize(_) => continue,
            Request::CloseOutput { .. } => continue,
            Request::Input | Request::Entry(_) | Request::CloseInput => continue,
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

fn diff(server: &Server, client: &mut Connection, options: &DiffOptions) -> Result<Reply> {
    let fds = client.take_fds();
    if fds.len() > 1 {
        return Err(Error::invalid("attach one descriptor to write the diff to"));
    }
    let wanted = &|| server.check_wanted(client);
    let (warnings, unsent) = live::diff(&server.access, options, fds.first(), wanted)?;
    let mut buffer = vec![0; 256 << 10];
    while let Some(mut file) = unsent.as_ref()
        && let size @ 1.. = file.read(&mut buffer).cannot("read the diff")?
    {
        client.queue(&Reply::Data, &buffer[..size]);
        client.drain(Some(server.closing()))?;
    }
    Ok(Reply::Diffed { warnings })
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
