//! `hutch start`: a live sandbox. Its supervisor is this process, or a detached copy of it.

use std::{
    ffi::OsString,
    fs::File,
    io::{self, BufRead, BufReader},
    os::fd::{AsFd, OwnedFd},
    path::PathBuf,
    process::Stdio,
    time::Duration,
};

use isolate::sys;
use launch::{
    Cannot, Error, Outcome, Result, Status, plan,
    spec::{ByteSize, Layer, Limit, Span, Spec},
    supervisor::RunEvent,
};
use nix::unistd::{dup2_stderr, dup2_stdin, dup2_stdout, setsid};

use super::{
    admission::{ApprovalNotices, await_approval},
    forked, hand_over, print, print_json,
    run::{recorded, warn},
    say,
};
use crate::{
    control::{Connection, Info, Listeners, Reply, Server, leave_cause},
    events::bus::EventBus,
    image,
    live::{Live, Template},
    policy::Authorizer,
    presets,
    sandbox::Prepared,
    signals::Signals,
};

const DEFAULT_IDLE_TIMEOUT: Duration = Duration::from_secs(3600);
const LAUNCH_HELD: &str = r#"{"event":"launch_held","#;

#[derive(Default, clap::Args)]
#[command(after_help = "\
Examples:
  hutch start --name work --rw project --memory 1G
  hutch exec work -- make test
  hutch stop work")]
pub(super) struct Arguments {
    /// Stay in the foreground as the supervisor, and end when this process does
    #[arg(long, value_name = "PID")]
    owner: Option<i32>,

    /// Print all about the sandbox as JSON, instead of its id
    #[arg(long)]
    json: bool,

    /// Where the config's paths start. The SDK's config comes through a pipe, which has no folder.
    #[arg(long, hide = true)]
    config_folder: Option<PathBuf>,

    /// The SDK's `python=`
    #[arg(long, hide = true)]
    python: Option<String>,

    #[arg(long, hide = true)]
    detached: bool,

    /// The parts of the SDK's forked pool: its template, and a supervisor of its jobs.
    #[arg(long, hide = true, requires = "owner")]
    template: bool,
    #[arg(long, hide = true, requires = "owner")]
    forked: bool,

    /// Only store the image. The SDK can give up on this, which it can't on a detached launch.
    #[arg(long, hide = true, requires = "owner")]
    fetch: bool,

    #[command(flatten)]
    spec: Spec,
}

pub(super) fn main(mut arguments: Arguments, command_line: &[OsString]) -> Result<u8> {
    if arguments.owner.is_none() && !arguments.detached {
        return detach(command_line);
    }
    (arguments.spec).complete(arguments.config_folder.as_deref())?;
    presets::settle(&mut arguments.spec)?;
    let mut spec = for_live_use(std::mem::take(&mut arguments.spec));
    if let Some(owner) = arguments.owner.filter(|_| arguments.forked) {
        spec.is_forked = true;
        return forked::main(
            &spec,
            arguments.python.as_deref(),
            watch_owner(owner)?.as_fd(),
        );
    }
    if arguments.template {
        Template::adapt(&mut spec)?;
    }
    let id = plan::new_id()?;
    if spec.dry_run {
        let prepared = Prepared::new(id, &spec, &[], &EventBus::default())?;
        return print(&prepared.describe(&spec, &[])).map(|()| 0);
    }
    // A pull can take long, so it comes while Ctrl-C still reaches this process.
    let fetched = match arguments.detached || arguments.fetch {
        true => image::root::fetch(&spec),
        false => Ok(()),
    };
    if arguments.fetch && fetched.is_ok() {
        return print("{\"event\":\"fetched\"}\n").map(|()| 0);
    }
    if arguments.detached {
        setsid().cannot("leave the caller's session")?;
    }
    let (outcome, stoppers) = recorded(&id, &spec, &[], |bus| {
        fetched.and_then(|()| supervise(&id, &spec, bus, &arguments))
    })?;
    bid_farewell(&stoppers, &outcome);
    match outcome.status {
        Status::Signaled => Ok(0),
        _ => Ok(outcome.exit_status()),
    }
}

/// Does what `hutch start --json --owner PID` does.
#[cfg(feature = "services")]
pub(super) fn for_owner(pid: i32, spec: Spec) -> Result<u8> {
    let arguments = Arguments {
        owner: Some(pid),
        json: true,
        spec,
        ..Default::default()
    };
    main(arguments, &[])
}

/// Tells the clients that asked for the stop that it is done.
pub(super) fn bid_farewell(stoppers: &[Connection], outcome: &Outcome) {
    let farewell = Reply::StoppedSandbox {
        report: serde_json::json!(outcome),
    };
    for client in stoppers {
        // One that has left is no longer waiting.
        let _ = client.reply(&farewell, &[]);
    }
}

/// Starts the supervisor, and passes on what it prints until it closes its output.
fn detach(command_line: &[OsString]) -> Result<u8> {
    let mut supervisor = hand_over::again(command_line, "--detached")?
        .stdout(Stdio::piped())
        .spawn()
        .cannot("start the supervisor")?;
    let mut is_ready = false;
    for line in (supervisor.stdout.take().into_iter()).flat_map(|it| BufReader::new(it).lines()) {
        let line = line.cannot("hear from the supervisor")?;
        is_ready = !line.starts_with(LAUNCH_HELD);
        print(&(line + "\n"))?;
    }
    if is_ready {
        return Ok(0);
    }
    // It has said why on our standard error.
    let status = supervisor.wait().cannot("wait for the supervisor")?;
    Ok(match status.code() {
        Some(code @ (124 | 126)) => code as u8,
        _ => 125,
    })
}

fn supervise(
    id: &str,
    spec: &Spec,
    bus: &EventBus,
    arguments: &Arguments,
) -> Result<(Outcome, Vec<Connection>)> {
    let owner = arguments.owner.map(watch_owner).transpose()?;
    let mut listeners = Listeners::bind(id, spec.name.as_deref())?;
    let mut prepared = Prepared::new(id.into(), spec, &[], bus)?;
    if arguments.template {
        prepared.make_template(spec)?;
    }
    warn(spec, &prepared.plan.warnings);
    let signals = Signals::catch()?;
    if (prepared.features.authorizer.as_deref()).is_some_and(Authorizer::holds_launch) {
        let is_sdk = arguments.config_folder.is_some();
        let is_for_program = arguments.json && (owner.is_some() || is_sdk);
        let _notices = match is_for_program {
            true => announce_hold(&prepared).map(|()| None)?,
            false => ApprovalNotices::start(&prepared, spec)?,
        };
        // The pipe to the process that detached us reports an error once that has gone.
        let output = io::stdout();
        let caller = owner.as_ref().map_or(output.as_fd(), AsFd::as_fd);
        if let Some(ended) =
            await_approval(&prepared, spec, &mut listeners, &signals, Some(caller))?
        {
            say("the sandbox was ended while it waited for approval to start");
            return Ok(ended);
        }
    }
    let mut run = prepared.launch_idle()?;
    let default = Limit(owner.is_none().then_some(Span(DEFAULT_IDLE_TIMEOUT)));
    let idle_timeout = spec.idle_timeout.unwrap_or(default).0.map(|span| span.0);
    let mut live = Live::of(&run)?;
    if arguments.template {
        live.become_template()?;
    }
    let mut server = Server::new(live, spec, idle_timeout)?;
    if let Some(name) = &arguments.python {
        server.use_python(name);
    }

    let mut outcome = server.serve_during(listeners, owner.as_ref().map(AsFd::as_fd), || {
        loop {
            match run.next_event(Some(signals.as_fd()))? {
                RunEvent::Started => announce(&server, id, arguments.json)?,
                RunEvent::Woken if signals.next_fatal()?.is_some() => {
                    server.decide_end();
                    run.end(Status::Signaled);
                }
                RunEvent::Ended(outcome) => {
                    let cause = outcome.error.clone().or_else(|| server.kept_changes());
                    if let Some(cause) = cause.filter(|_| arguments.detached) {
                        // The report and the audit log have it too.
                        let _ = leave_cause(id, spec.name.as_deref(), &cause);
                    }
                    return Ok(*outcome);
                }
                RunEvent::Woken | RunEvent::Stopped => {}
            }
        }
    })?;
    let stoppers = server.close(&mut outcome);
    Ok((outcome, stoppers))
}

fn watch_owner(pid: i32) -> Result<OwnedFd> {
    sys::process::open_pidfd(pid)
        .map_err(|_| Error::invalid(format!("--owner {pid}: there is no such process")))
}

/// Tells a program where to answer the requests that hold up the launch.
fn announce_hold(prepared: &Prepared) -> Result<()> {
    let Info { id, socket, .. } = Info::before_launch(prepared, None);
    print(&format!(
        "{LAUNCH_HELD}\"id\":\"{id}\",\"socket\":\"{socket}\"}}\n"
    ))
}

/// Says that the sandbox is ready, and lets go of all that the caller might wait on.
fn announce(server: &Server, id: &str, json: bool) -> Result<()> {
    match json {
        true => print_json(&Reply::Info(server.info()))?,
        false => print(&format!("{id}\n"))?,
    }
    let let_go = || -> io::Result<()> {
        let null = File::options().read(true).write(true).open("/dev/null")?;
        dup2_stdin(&null)?;
        dup2_stdout(&null)?;
        dup2_stderr(&null)?;
        Ok(sys::fd::replace_inherited(null.as_fd())?)
    };
    let_go().cannot("close the caller's descriptors")
}

/// Scratch files count as memory and outlast their command. If they could fill it all, a live
/// sandbox would have no room left to run anything, so by default they get half at most.
fn for_live_use(mut spec: Spec) -> Spec {
    if let Some(Limit(Some(ByteSize(memory @ ..0x8000_0000)))) = spec.memory
        && spec.uses(Layer::Namespaces)
        && spec.disk.is_none()
    {
        // What is kept on disk takes no memory, and must still fit as it did in other sandboxes.
        match spec.home.is_some() || spec.workspace.is_some() || spec.image.is_some() {
            true => spec.scratch_limit = Some(memory / 2),
            false => spec.disk = Some(Limit(Some(ByteSize(memory / 2)))),
        }
    }
    spec.has_handle = true;
    spec
}
