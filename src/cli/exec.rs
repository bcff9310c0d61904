//! `hutch exec`: a command in a live sandbox, with this process standing in for it.

use std::{
    env, ffi::OsString, fs::File, io::IsTerminal, os::fd::AsFd, path::PathBuf, time::Instant,
};

use isolate::Target;
use launch::{
    Cannot, Error, GRACE, Result, Status, has_passed, readable,
    spec::{Span, Variable},
    supervisor::{ENDED, Transfers},
    wait_for,
};

use super::{approve, run::inherited_streams, say};
use crate::{
    control::{self, Connection, Exec, Reply, Request},
    live::JobOutcome,
    signals::{Foreground, Signals},
    terminal::{Borrowed, Keyboard, Terminal},
};

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Set a variable, or pass on yours
    #[arg(long, value_name = "NAME[=VALUE]")]
    env: Vec<Variable>,

    /// Start in this folder of the sandbox
    #[arg(long, value_name = "DIR")]
    cwd: Option<PathBuf>,

    /// In an image, run as this user
    #[arg(long, value_name = "NAME_OR_UID[:GROUP]")]
    user: Option<String>,

    /// End the command's whole tree after this time; the sandbox goes on
    #[arg(long, value_name = "DURATION")]
    timeout: Option<Span>,

    /// The sandbox's name or id
    name: String,

    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

struct Remote {
    sandbox: Connection,
    terminal: Option<Borrowed>,
}

impl Foreground for Remote {
    fn signal(&mut self, signal: i32, target: Target) {
        // If the sandbox has gone, the next read says so.
        let _ = self.sandbox.ask(&Request::Signal { signal, target }, &[]);
    }

    fn terminal(&self) -> Option<&Terminal> {
        self.terminal.as_deref()
    }
}

pub(super) fn main(arguments: &Arguments) -> Result<u8> {
    let outcome = execute(arguments);
    Signals::release()?;
    let outcome = outcome?;
    outcome.error.iter().for_each(say);
    match (outcome.status, arguments.timeout) {
        (Status::Timeout, Some(limit)) => say(format_args!(
            "the time limit ended the command (--timeout {limit})"
        )),
        (Status::Memory, _) => say("the sandbox's memory limit ended the command (--memory)"),
        (Status::Disk, _) => say("the disk limit ended the sandbox (--disk)"),
        (Status::Output, _) => say("the sandbox's output limit ended the command (--max-output)"),
        _ => {}
    }
    // The sandbox may have ended by now, and with it the need to know.
    let notes = control::connect(&arguments.name)
        .and_then(|mut sandbox| sandbox.call(&Request::Notes, Some(GRACE)));
    if let Ok(Reply::Notes { notes }) = notes {
        notes.iter().for_each(say);
    }
    Ok(outcome.exit_status())
}

fn execute(arguments: &Arguments) -> Result<JobOutcome> {
    let mut streams = inherited_streams()?.map(File::from);
    let has_terminal = streams.iter().any(File::is_terminal);
    let exec = describe(arguments, has_terminal)?;
    let mut sandbox = control::connect(&arguments.name)?;
    let asked_at = Instant::now();
    let is_permitted = await_permit(&mut sandbox, arguments, &exec, asked_at)?;
    let waited = asked_at.elapsed();
    if !is_permitted || arguments.timeout.is_some_and(|limit| limit.0 <= waited) {
        return Ok(JobOutcome::never_started(Status::Timeout, None, waited));
    }
    let request = Request::Exec(exec);
    if has_terminal {
        sandbox.call(&Request::Terminal, arguments.timeout.map(|span| span.0))?;
    }
    let signals = Signals::catch()?;
    let (mut terminal, mut transfers) = (None, None);
    if has_terminal {
        let master = sandbox.take_fds().pop();
        let master = master.ok_or_else(|| Error::setup("the sandbox sent no terminal"))?;
        let (joined, copies) =
            Terminal::join(&mut streams, master, Keyboard::Raw).cannot("connect the terminal")?;
        terminal = Some(joined);
        transfers = Transfers::start(copies, None)?;
    }
    sandbox.ask(&request, &streams.each_ref().map(AsFd::as_fd))?;
    drop(streams);
    let mut remote = Remote { sandbox, terminal };
    let outcome = attend(&mut remote, &signals)?;
    if let Some(transfers) = transfers {
        transfers.drain(
            (outcome.status == Status::Timeout).then(|| Instant::now() + GRACE),
            [Some(signals.as_fd()), None],
        )?;
    }
    Ok(outcome)
}

/// Comes before the terminal is made raw and signals are caught, so that Ctrl-C withdraws a held
/// command. False if the timeout passes first.
fn await_permit(
    sandbox: &mut Connection,
    arguments: &Arguments,
    exec: &Exec,
    asked_at: Instant,
) -> Result<bool> {
    let deadline = (arguments.timeout).and_then(|span| asked_at.checked_add(span.0));
    let (argv, user) = (exec.argv.clone(), exec.user.clone());
    sandbox.ask(&Request::Permit { argv, user }, &[])?;
    loop {
        match sandbox.take_reply()? {
            Some(Reply::Held { request }) => say(approve::announcement(&arguments.name, &request)),
            Some(_) => return Ok(true),
            None if has_passed(deadline) => return Ok(false),
            None => {
                let [replied] = wait_for([Some(readable(sandbox.as_fd()))], deadline)?;
                if replied && !sandbox.fill()? {
                    return Err(Error::setup(ENDED));
                }
            }
        }
    }
}

fn attend(remote: &mut Remote, signals: &Signals) -> Result<JobOutcome> {
    loop {
        match remote.sandbox.take_reply()? {
            Some(Reply::Ended(outcome)) => return Ok(outcome),
            Some(Reply::Stopped) if remote.terminal().is_some_and(Terminal::take_suspend_wish) => {
                Signals::suspend_own_job()?;
            }
            Some(_) => {}
            None => {
                let sources =
                    [remote.sandbox.as_fd(), signals.as_fd()].map(|fd| Some(readable(fd)));
                let [replied, signalled] = wait_for(sources, None)?;
                if replied && !remote.sandbox.fill()? {
                    return Err(Error::setup("the sandbox ended while the command ran"));
                }
                if signalled {
                    signals.pass_on(remote)?;
                }
            }
        }
    }
}

fn describe(arguments: &Arguments, has_terminal: bool) -> Result<Exec> {
    let text = |text: OsString| {
        text.into_string()
            .map_err(|_| Error::invalid("the arguments and variables of hutch exec must be UTF-8"))
    };
    arguments.env.iter().try_for_each(Variable::check)?;
    if arguments.timeout.is_some_and(|span| span.0.is_zero()) {
        return Err(Error::invalid(
            "--timeout must be more than zero; leave it out for no limit",
        ));
    }
    let of_terminal = ["TERM", "COLORTERM"]
        .iter()
        .filter(|_| has_terminal)
        .map(|name| OsString::from(name).into());
    let variables =
        of_terminal
            .chain(arguments.env.iter().cloned())
            .filter_map(|Variable { name, value }| {
                let value = value.or_else(|| env::var_os(&name))?;
                Some(text(name).and_then(|name| Ok((name, text(value)?))))
            });
    let argv = arguments.command.iter().cloned().map(text);
    Ok(Exec {
        argv: argv.collect::<Result<_>>()?,
        env: Some(variables.collect::<Result<_>>()?),
        cwd: arguments.cwd.clone(),
        user: arguments.user.clone(),
        traceparent: env::var("TRACEPARENT").ok(),
        pip_layer: false,
        interpreter: false,
        timeout: arguments.timeout.map(|span| span.0.as_secs_f64()),
        ..Exec::default()
    })
}
