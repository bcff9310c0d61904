//! A client's `exec`, from the policy's verdict to the last reply.

use std::{
    fs::File,
    os::fd::{AsFd, BorrowedFd},
    time::Instant,
};

use isolate::{Ending, Target};
use launch::{Error, Result, Source, Status, readable, wait_for};
use nix::poll::PollFlags;

use super::{Connection, Exec, Reply, Request, Server, answers, streams::Streams};
use crate::live::{ExecParent, Job, JobEvent, JobOutcome, duration};

/// Leaves its last replies in the outbox. `permit` is when this command was asked about, if it has been cleared already.
pub(super) fn execute<'a>(
    server: &'a Server,
    client: &mut Connection,
    mut exec: Exec,
    permit: Option<Instant>,
    mut exec_parent: Option<ExecParent<'a>>,
) -> Result<JobOutcome> {
    let is_cleared = exec.internal || permit.is_some();
    let asked_at = permit.unwrap_or_else(Instant::now);
    let timeout = duration(exec.timeout, "the timeout")?;
    let mut fds: Vec<File> = client.take_fds().into_iter().map(Into::into).collect();
    let input = client.take_bytes();
    let has_input = exec.more || !input.is_empty();
    exec.has_own_streams = fds.is_empty();
    if !exec.has_own_streams && (has_input || exec.terminal.is_some()) {
        return Err(Error::invalid(
            "a command with descriptors takes no \"bytes\", \"more\" or \"terminal\"",
        ));
    }
    // These were for a command that never started.
    client.take_deferred();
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
    let action = || server.live().action(&exec.argv, exec.user.as_deref());
    if let Some(end) = answers::clear(authorizer, action, client, deadline, false)? {
        return never_started(client, end);
    }
    let give_up = || answers::given_up(client, deadline).transpose();
    let pass = match server.access.gate().pass(give_up) {
        Ok(pass) => pass,
        Err(end) => return never_started(client, end?),
    };
    if exec_parent.is_none() {
        exec_parent = ExecParent::of(server.live(), &exec, deadline)?;
    }
    let Some(mut exec_parent) = exec_parent else {
        return never_started(client, (Status::Timeout, None));
    };
    let mut streams = Streams::default();
    if exec.has_own_streams {
        let budget = server.live().init().resources.enforced.limits.max_output;
        let master = exec.terminal.map(|_| exec_parent.new_terminal());
        (streams, fds) = Streams::open(exec.terminal.zip(master.transpose()?), has_input, budget)?;
        streams.add_input(&input)?;
        if !exec.more {
            streams.close_input();
        }
    }
    drop(input);
    let mut job = exec_parent.start(exec, fds, asked_at, deadline, server.closing())?;
    let outcome = attend(client, &mut job, &mut streams, pass)?;
    streams.discard_from_now_on();
    Ok(outcome)
}

/// A command, in the sandbox or in a microVM's guest. [`Job`] describes the methods.
pub(crate) trait Attended {
    fn next_event(&mut self, sources: [Option<Source>; 5]) -> Result<JobEvent>;
    fn signal(&mut self, signal: i32, target: Target);
    fn kill(&mut self, verdict: Status) -> Result<JobOutcome>;
    fn deliver(
        &mut self,
        ending: Ending,
        verdict: Option<Status>,
        wake: BorrowedFd,
    ) -> Result<JobOutcome>;
}

impl Attended for Job<'_> {
    fn next_event(&mut self, sources: [Option<Source>; 5]) -> Result<JobEvent> {
        self.next_event(sources)
    }

    fn signal(&mut self, signal: i32, target: Target) {
        self.signal(signal, target);
    }

    fn kill(&mut self, verdict: Status) -> Result<JobOutcome> {
        self.kill(verdict)
    }

    fn deliver(
        &mut self,
        ending: Ending,
        verdict: Option<Status>,
        wake: BorrowedFd,
    ) -> Result<JobOutcome> {
        self.deliver(ending, verdict, wake)
    }
}

/// `pass` is held until the command has started.
pub(crate) fn attend<P>(
    client: &mut Connection,
    job: &mut dyn Attended,
    streams: &mut Streams,
    pass: P,
) -> Result<JobOutcome> {
    let mut pass = Some(pass);
    for (request, bytes) in client.take_deferred() {
        obey(request, &bytes, job, streams)?;
    }
    let outcome = 'running: loop {
        while let Some(request) = client.take_request()? {
            if let Some(outcome) = obey(request, &client.take_bytes(), job, streams)? {
                break 'running outcome;
            }
        }
        streams.feed();
        let has_started = pass.is_none();
        if has_started && client.flush()? {
            streams.acknowledge(client);
        }
        let is_read = client.flush()?;
        // A hang-up is seen either way.
        let mut interest = PollFlags::empty();
        interest.set(PollFlags::POLLIN, streams.has_room());
        let [out, err, input] = streams.sources(has_started && is_read);
        let room = (!is_read).then_some((client.as_fd(), PollFlags::POLLOUT));
        match job.next_event([Some((client.as_fd(), interest)), out, err, input, room])? {
            JobEvent::Ready([asked, out, err, ..]) => {
                if asked && !client.fill()? {
                    break job.kill(Status::Signaled)?;
                }
                for index in (0..2).filter(|&index| [out, err][index]) {
                    streams.pass_on(index, client);
                }
                if streams.is_flooding {
                    break job.kill(Status::Output)?;
                }
            }
            JobEvent::Exited(ending) => {
                streams.pass_on_the_rest(client);
                let verdict = streams.is_flooding.then_some(Status::Output);
                return job.deliver(ending, verdict, client.as_fd());
            }
            JobEvent::Started => {
                pass = None;
                client.queue(&Reply::Started, &[]);
            }
            // The workload could fill the outbox with these.
            JobEvent::Stopped if is_read => client.queue(&Reply::Stopped, &[]),
            JobEvent::Ended(outcome) => break outcome,
            JobEvent::Stopped => {}
        }
    };
    // Clients can count on this order, even when the end came first.
    if pass.take().is_some() {
        client.queue(&Reply::Started, &[]);
    }
    streams.pass_on_the_rest(client);
    Ok(outcome)
}

/// Carries out a request that has come for a running command.
fn obey(
    request: Request,
    bytes: &[u8],
    job: &mut dyn Attended,
    streams: &mut Streams,
) -> Result<Option<JobOutcome>> {
    match request {
        Request::Signal { signal, target } if (1..=64).contains(&signal) => {
            job.signal(signal, target)
        }
        Request::Kill => return job.kill(Status::Signaled).map(Some),
        Request::Input => streams.add_input(bytes)?,
        Request::CloseInput => streams.close_input(),
        Request::CloseOutput { stream } => streams.close_output(stream),
        Request::Resize(size) => streams.resize(size)?,
        _ => {
            return Err(Error::invalid(
                "a running command takes only kill, signals from 1 to 64, input, close_input, \
                 close_output and resize",
            ));
        }
    }
    Ok(None)
}

/// Empties the outbox. The client may not read before it has sent all of its input, so what it
/// sends meanwhile is dropped.
pub(super) fn drain(server: &Server, client: &mut Connection) -> Result<()> {
    while !client.flush()? {
        let room = (client.as_fd(), PollFlags::POLLOUT);
        let sources = [readable(server.closing()), readable(client.as_fd()), room];
        let [closing, asked, _] = wait_for(sources.map(Some), None)?;
        if closing || (asked && !client.fill()?) {
            break;
        }
        while let Some(request) = client.take_request()? {
            if !request.is_follow_up() {
                return Err(Error::invalid("wait for ended before the next request"));
            }
        }
    }
    client.drain(Some(server.closing()))
}
