//! `hutch run`: one command in a disposable sandbox.

use std::{
    ffi::OsString,
    io::{self, IsTerminal, Write},
    os::fd::{AsFd, OwnedFd},
    sync::Mutex,
};

use clap::{Arg, ArgAction, Args, Command, FromArgMatches, value_parser};
use launch::{
    Cannot, Error, Outcome, Result, Status, lock, plan,
    spec::{ByteSize, Span, Spec},
    supervisor::RunEvent,
};
use nix::poll::{PollFd, PollFlags, poll};

use super::{hand_over, print, report::Report, say};
use crate::{
    events::bus::EventBus,
    hint,
    image::root::default_command,
    presets,
    sandbox::{Prepared, Run},
    signals::Signals,
    stdio::Stdio,
    terminal::{Keyboard, screen::is_full_screen},
    view::View,
};

pub(super) const EXAMPLES: &str = "\
Examples:
  hutch run -- python3 -c 'print(6*7)'
  hutch run --ro . --rw out -- python3 plot.py
  hutch run --rw . --memory 512M --timeout 30s -- make test
  hutch run --preset claude --rw . -- claude
  hutch run --image debian:13 --allow-net deb.debian.org -- apt-get update
  hutch run --config sandbox.toml --report outcome.json -- ./job

Exit status: the command's own, or 128 + signal; 137 for the memory, CPU, output or disk limit;
124 for --timeout; 125 if hutch failed; 126 if it is refused or can't be executed; 127 if not found.";

/// Run a command in a disposable sandbox
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Arguments {
    /// The program and its arguments [default with --image: its ENTRYPOINT and CMD]
    #[arg(required_unless_present_any = ["image", "config"], trailing_var_arg = true)]
    pub(super) command: Vec<OsString>,

    #[command(flatten)]
    pub(super) spec: Spec,
}

/// Lines that came while a full-screen program ran. Their sources bound their number.
static PUT_OFF: Mutex<Vec<String>> = Mutex::new(Vec::new());

pub(super) type Launcher = fn(Box<Prepared>, &Spec, &[OsString]) -> Result<Outcome>;

/// Reads a line that starts with `run`. Only a mistake, or a wish for help, needs every flag.
pub(super) fn parse(line: &[OsString]) -> clap::error::Result<Arguments> {
    parse_named_flags(line).or_else(|_| {
        let parser = Arguments::augment_args(Command::new("run").bin_name("hutch run"));
        Arguments::from_arg_matches_mut(&mut parser.try_get_matches_from(line)?)
    })
}

pub(super) fn parse_named_flags(line: &[OsString]) -> clap::error::Result<Arguments> {
    let command = Arg::new("command").required(true).trailing_var_arg(true);
    let command = command.action(ArgAction::Append).num_args(1..);
    let parser = Command::new("run")
        .disable_help_flag(true)
        .arg(command.value_parser(value_parser!(OsString)))
        .args(Spec::flags_among(line));
    Arguments::from_arg_matches_mut(&mut parser.try_get_matches_from(line)?)
}

/// `hutch` passes no `serve`, and hands over a run that others can reach: its control server is an
/// eighth of the program, and such a run starts threads and helpers anyway.
pub(super) fn main(arguments: Arguments, line: &[OsString], serve: Option<Launcher>) -> Result<u8> {
    let mut spec = arguments.spec;
    // A config in a pipe can only be read once.
    if serve.is_none() && spec.config.as_ref().is_some_and(|it| !it.is_file()) {
        return Err(hand_over::to_services(line));
    }
    let config_error = (spec
        .complete(None)
        .and_then(|()| presets::settle(&mut spec)))
    .err();
    if spec.idle_timeout.is_some() {
        return Err(Error::invalid(
            "--idle-timeout is for hutch start; a run ends with its command",
        ));
    }
    let launch = match spec.is_changeable() {
        false => launch,
        true => serve.ok_or_else(|| hand_over::to_services(line))?,
    };
    let id = plan::new_id()?;
    let command = match arguments.command.is_empty() && config_error.is_none() {
        true => default_command(&spec),
        false => Ok(arguments.command),
    };
    let argv = command.as_deref().unwrap_or_default();
    if spec.dry_run && config_error.is_none() && command.is_ok() {
        let prepared = Prepared::new(id, &spec, argv, &EventBus::default())?;
        warn(&spec, &prepared.plan.warnings);
        return print(&prepared.describe(&spec, argv)).map(|()| 0);
    }
    let result = recorded(&id, &spec, argv, |bus| match config_error {
        None => run(&id, &spec, &command.clone()?, bus, launch),
        Some(error) => {
            // The message may quote the value of a variable.
            bus.fail(&id, &Error::invalid("the config file can't be used"));
            Err(error)
        }
    });
    conclude(&spec, result)
}

/// Supervises a sandbox with its event bus and its report, which both tell of a failure too.
pub(super) fn recorded<T>(
    id: &str,
    spec: &Spec,
    argv: &[OsString],
    supervise: impl FnOnce(&EventBus) -> Result<(Outcome, T)>,
) -> Result<(Outcome, T)> {
    let opened = EventBus::open(id, spec, argv);
    let bus = opened.clone().unwrap_or_default();
    let report = spec.report.as_deref().map(|it| Report::create(it, spec));
    let report = (report.transpose()).inspect_err(|error| drop(bus.fail(id, error)))?;
    let result = opened.and_then(|bus| supervise(&bus));
    let outcome = match &result {
        Ok((outcome, _)) => outcome.clone(),
        Err(error) => bus.fail(id, error),
    };
    report.map_or(Ok(()), |report| report.write(&outcome))?;
    result
}

pub(super) fn conclude(spec: &Spec, result: Result<(Outcome, usize)>) -> Result<u8> {
    // Standard error may block, so signals act again, and a timeout does not wait for it.
    Signals::release()?;
    let put_off = std::mem::take(&mut *lock(&PUT_OFF));
    let (outcome, already_said) = result.inspect_err(|_| warn(spec, &put_off))?;
    if outcome.status != Status::Timeout || stderr_has_room() {
        warn(spec, &put_off);
        warn(spec, &outcome.warnings[already_said..]);
        outcome.error.iter().for_each(say);
        name_the_limit(&outcome);
    }
    Ok(outcome.exit_status())
}

fn stderr_has_room() -> bool {
    let stderr = io::stderr();
    let room = PollFd::new(stderr.as_fd(), PollFlags::POLLOUT);
    poll(&mut [room], 1000u16) != Ok(0)
}

pub(super) fn warn(spec: &Spec, warnings: &[String]) {
    warnings.iter().filter(|_| !spec.quiet).for_each(say);
}

/// Returns the outcome, and how many of its warnings were printed before the command started.
fn run(
    id: &str,
    spec: &Spec,
    argv: &[OsString],
    bus: &EventBus,
    launch: Launcher,
) -> Result<(Outcome, usize)> {
    let mut prepared = Prepared::new(id.into(), spec, argv, bus)?;
    prepared.features.network.plan.echo = (!spec.quiet).then_some(say_meanwhile);
    let (view, cwd) = (View::of(&prepared.plan.grants), prepared.plan.cwd.clone());
    let obstacles = prepared.guarded.obstacles();
    warn(spec, &prepared.plan.warnings);
    let already_said = prepared.plan.warnings.len();
    let mut outcome = launch(prepared, spec, argv)?;
    bus.end(&mut outcome);
    let is_filtered = outcome.status == Status::Signaled && outcome.signal == Some(libc::SIGSYS);
    if is_filtered || outcome.status == Status::Exited && outcome.exit_status() != 0 {
        let failure = hint::Failure {
            argv,
            exit_status: outcome.exit_status(),
            last_output: &outcome.last_output,
            spec,
            view: &view,
            cwd: &cwd,
        };
        let hint = obstacles.hint(argv, &cwd).or_else(|| failure.hint());
        outcome.warnings.extend(hint);
        outcome.warnings.extend(failure.sanitizer_hint());
    }
    let already_said = already_said + outcome.echoed;
    Ok((outcome, already_said))
}

/// Says a line while the command runs, or at its end if a full-screen program has the terminal.
pub(super) fn say_meanwhile(line: &str) {
    match is_full_screen() && io::stderr().is_terminal() {
        true => lock(&PUT_OFF).push(line.into()),
        false => say_at_once(line),
    }
}

/// While the command runs, the terminal may be raw, where a new line does not return the cursor.
pub(super) fn say_at_once(line: &str) {
    say(line);
    if io::stderr().is_terminal() {
        let _ = io::stderr().write_all(b"\r");
    }
}

fn launch(prepared: Box<Prepared>, _: &Spec, argv: &[OsString]) -> Result<Outcome> {
    let signals = Signals::catch()?;
    let mut run = start(prepared, argv)?;
    let outcome = attend(&mut run, &signals)?;
    run.leave();
    Ok(outcome)
}

pub(super) fn inherited_streams() -> Result<[OwnedFd; 3]> {
    let inherit = |number| {
        Stdio::inherit()
            .open(number)
            .map(|ends| ends.0)
            .cannot("pass on a standard stream")
    };
    Ok([inherit(0)?, inherit(1)?, inherit(2)?])
}

pub(super) fn start(prepared: Box<Prepared>, argv: &[OsString]) -> Result<Run> {
    prepared.launch(argv, inherited_streams()?, Keyboard::Raw)
}

pub(super) fn attend(run: &mut Run, signals: &Signals) -> Result<Outcome> {
    loop {
        match run.next_event(Some(signals.as_fd()))? {
            RunEvent::Stopped if run.hooks.is_suspended() => Signals::suspend_own_job()?,
            RunEvent::Started | RunEvent::Stopped => {}
            RunEvent::Woken => signals.pass_on(run)?,
            RunEvent::Ended(outcome) => return Ok(*outcome),
        }
    }
}

fn name_the_limit(outcome: &Outcome) {
    let limits = &outcome.enforced.limits;
    let size = |bytes: Option<u64>| ByteSize(bytes.unwrap_or_default()).to_string();
    let time = |time: Option<_>| Span(time.unwrap_or_default()).to_string();
    let (limit, flag, value) = match outcome.status {
        Status::Timeout => ("time", "--timeout", time(limits.timeout)),
        Status::CpuTime => ("CPU time", "--cpu-time", time(limits.cpu_time)),
        Status::Memory => ("memory", "--memory", size(limits.memory)),
        Status::Output => ("output", "--max-output", size(limits.max_output)),
        Status::Disk => ("disk", "--disk", size(limits.disk)),
        _ => return,
    };
    say(format_args!(
        "the {limit} limit ended the command ({flag} {value})"
    ));
}
