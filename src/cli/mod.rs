//! The `hutch` command: parses the command line and hands over to one file for each subcommand.

mod admission;
mod apply;
mod approve;
mod audit;
mod bench;
#[cfg(feature = "services")]
mod build;
mod connect;
mod doctor;
mod exec;
mod forked;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod grant;
mod habits;
mod hand_over;
mod home;
#[cfg(feature = "services")]
mod image;
mod manual;
#[cfg(feature = "services")]
mod mcp;
mod named;
mod policy;
mod preset;
mod ps;
mod report;
mod run;
mod start;
mod stop;
mod workspace;

use std::{
    ffi::OsString,
    fmt::Display,
    io::{self, Write},
    os::fd::AsFd,
    sync::atomic::Ordering::Relaxed,
};

use clap::{Parser, Subcommand};
use launch::{Cannot, Result, escaped, escaped_but};
use nix::{
    fcntl::{FcntlArg, OFlag, fcntl, open},
    sys::{
        signal::{SigSet, Signal},
        stat::Mode,
    },
};

use crate::{calls::deputy, control::files::inside, files::worker, helper::lasting};

/// A sandbox for code that AI agents write
#[derive(Parser)]
#[command(name = "hutch", bin_name = "hutch", version, after_help = run::EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    job: Job,
}

#[derive(Subcommand)]
enum Job {
    Run(Box<run::Arguments>),
    /// Start a live sandbox, and print its id
    Start(Box<start::Arguments>),
    /// Run a command in a live sandbox
    Exec(exec::Arguments),
    /// Speak the control protocol with a live sandbox, on the standard streams
    Connect(connect::Arguments),
    /// List your live sandboxes
    Ps(ps::Arguments),
    /// End a live sandbox
    Stop(stop::Arguments),
    /// Let a running sandbox reach a path or a host, use a secret or publish a port
    Grant(grant::Grant),
    /// Take a grant back, whether it was made at launch or later
    Revoke(grant::Revoke),
    /// Change a running sandbox's memory, task or CPU limit
    Limit(grant::Limits),
    /// List the requests that a sandbox holds for approval
    Pending(approve::Pending),
    /// Let a held request go ahead
    Approve(approve::AnswerArguments),
    /// Refuse a held request
    Deny(approve::AnswerArguments),
    /// Review, apply or drop the changes that --workspace kept
    #[command(subcommand)]
    Workspace(workspace::Job),
    /// List or delete the home folders that --home kept
    #[command(subcommand)]
    Home(home::Job),
    /// List or print the config files that --preset names
    #[command(subcommand)]
    Preset(preset::Job),
    /// Pull, build, list or delete the images that --image runs
    #[cfg(feature = "services")]
    #[command(subcommand)]
    Image(image::Job),
    /// Check a policy, or write the least config that a run needed
    #[command(subcommand)]
    Policy(policy::Job),
    /// Read an audit log, or check that it is whole
    #[command(subcommand)]
    Audit(audit::Job),
    /// Serve a sandbox to an MCP client, on the standard streams
    #[cfg(feature = "services")]
    Mcp(Box<mcp::Arguments>),
    /// Measure what each layer costs on this host
    Bench(bench::Arguments),
    /// Try each layer on this host, and print the fix for each gap
    Doctor(doctor::Arguments),
    /// Print a shell's completion script
    Completions {
        shell: clap_complete::Shell,
    },
    /// Print the manual page, for "man -l -"
    Manual,
    #[command(name = worker::wire::SUBCOMMAND, hide = true)]
    Worker,
    #[command(name = deputy::SUBCOMMAND, hide = true)]
    Deputy,
    #[cfg(feature = "services")]
    #[command(name = crate::policy::engine::wire::SUBCOMMAND, hide = true)]
    PolicyEngine,
    #[cfg(feature = "services")]
    #[command(name = crate::events::trace::wire::SUBCOMMAND, hide = true)]
    Export,
    #[cfg(feature = "services")]
    #[command(name = crate::services::mcp::scaler::SUBCOMMAND, hide = true)]
    Scale,
}

/// Runs the `hutch` command, and returns its exit status. It serves `run` itself, and what that
/// does not need stays out of the binary.
pub fn main(arguments: Vec<OsString>) -> u8 {
    match arguments.get(1).and_then(|name| name.to_str()) {
        Some("run") => run_with(&arguments, None),
        Some("--version" | "-V") => {
            conclude(print(concat!("hutch ", env!("CARGO_PKG_VERSION"), "\n")).map(|()| 0))
        }
        _ => conclude(Err(hand_over::to_services(&arguments))),
    }
}

/// Runs `hutch-services`, which takes the same command lines and can do every job.
pub fn services_main(arguments: Vec<OsString>) -> u8 {
    lasting::IS_SERVICES.store(true, Relaxed);
    if arguments.get(1).is_some_and(|name| name == "run") {
        return run_with(&arguments, Some(named::launch));
    }
    // Each file call pays for this start.
    if arguments.get(1).is_some_and(|it| it == inside::SUBCOMMAND) {
        return inside::main();
    }
    // And a launch for this one.
    if arguments.get(1).is_some_and(|it| it == lasting::SUBCOMMAND) {
        return conclude(lasting::main());
    }
    #[cfg(feature = "services")]
    if (arguments.get(1)).is_some_and(|it| it == crate::vm::wire::SUBCOMMAND) {
        return conclude(crate::services::vm::main(&arguments[2..]));
    }
    let parse = |line: &[OsString]| Cli::try_parse_from(line).map(|cli| cli.job);
    with_job(&arguments, parse, |job| match job {
        Job::Run(run) => run::main(*run, &arguments, Some(named::launch)),
        Job::Start(start) => start::main(*start, &arguments),
        Job::Exec(exec) => exec::main(&exec),
        Job::Connect(connect) => connect::main(&connect),
        Job::Ps(ps) => ps::main(&ps),
        Job::Grant(grant) => grant::grant(grant),
        Job::Revoke(revoke) => grant::revoke(revoke),
        Job::Limit(limits) => grant::limit(&limits),
        Job::Pending(pending) => approve::pending(&pending),
        Job::Approve(answer) => approve::answer(&answer, true),
        Job::Deny(answer) => approve::answer(&answer, false),
        Job::Stop(stop) => stop::main(&stop),
        Job::Workspace(job) => workspace::main(job),
        Job::Home(job) => home::main(job),
        Job::Preset(job) => preset::main(job),
        #[cfg(feature = "services")]
        Job::Image(job) => image::main(job),
        Job::Policy(job) => policy::main(job),
        Job::Audit(job) => audit::main(job),
        #[cfg(feature = "services")]
        Job::Mcp(mcp) => mcp::main(*mcp, &arguments),
        Job::Bench(bench) => bench::main(&bench),
        Job::Doctor(doctor) => doctor::main(&doctor),
        Job::Completions { shell } => manual::completions(shell),
        Job::Manual => manual::page(),
        Job::Deputy => deputy::serve::main(),
        Job::Worker => worker::main(),
        #[cfg(feature = "services")]
        Job::PolicyEngine => crate::services::engine::main(),
        #[cfg(feature = "services")]
        Job::Export => crate::services::export::main(),
        #[cfg(feature = "services")]
        Job::Scale => crate::services::mcp::scaler::main(),
    })
}

/// Runs `hutch-relay`.
#[cfg(feature = "services")]
pub fn relay_main(arguments: Vec<OsString>) -> u8 {
    use crate::net::{relay, wire};
    conclude(
        match arguments.get(1).is_some_and(|it| it == wire::SUBCOMMAND) {
            true => relay::main(),
            false => Err(launch::Error::invalid(
                "only hutch itself starts the network relay",
            )),
        },
    )
}

fn run_with(line: &[OsString], serve: Option<run::Launcher>) -> u8 {
    with_job(
        line,
        |line| run::parse(&line[1..]),
        |run| run::main(run, line, serve),
    )
}

fn with_job<T>(
    line: &[OsString],
    parse: impl FnOnce(&[OsString]) -> clap::error::Result<T>,
    work: impl FnOnce(T) -> Result<u8>,
) -> u8 {
    conclude(settle_in().and_then(|()| parse(line).map_or_else(|why| Ok(usage(why, line)), work)))
}

fn conclude(result: Result<u8>) -> u8 {
    result.unwrap_or_else(|error| {
        say(&error);
        error.exit_status()
    })
}

/// Makes a broken pipe an error instead of a death, and keeps files that we open from being
/// taken for a standard stream that the caller closed.
fn settle_in() -> Result<()> {
    SigSet::from(Signal::SIGPIPE)
        .thread_block()
        .cannot("block SIGPIPE")?;
    let (input, output, errors) = (io::stdin(), io::stdout(), io::stderr());
    for stream in [input.as_fd(), output.as_fd(), errors.as_fd()] {
        if fcntl(stream, FcntlArg::F_GETFD).is_err() {
            let null = open(c"/dev/null", OFlag::O_RDWR, Mode::empty()).cannot("open /dev/null")?;
            std::mem::forget(null);
        }
    }
    Ok(())
}

fn usage(error: clap::Error, arguments: &[OsString]) -> u8 {
    let is_help = !error.use_stderr();
    let subcommand = arguments.get(1).and_then(|it| it.to_str());
    let text = escaped_but("\n", habits::explain(error, subcommand).as_bytes());
    if is_help {
        return print(&text).map_or(125, |()| 0);
    }
    let text = text
        .strip_prefix("error: ")
        .map_or_else(|| format!("name a command\n\n{text}"), Into::into);
    let _ = io::stderr().write_all(format!("hutch: {text}").as_bytes());
    125
}

/// Prints one line of hutch's own on standard error. Paths in it may come from a sandbox.
fn say(message: impl Display) {
    let line = format!("hutch: {}\n", escaped(message.to_string()));
    let _ = io::stderr().write_all(line.as_bytes());
}

fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(&(serde_json::to_string(value).cannot("write JSON")? + "\n"))
}

/// Only line ends and tabs stay as they are, so a name within a line is for the caller to escape.
fn print(text: &str) -> Result<()> {
    let text = escaped_but("\n\t", text.as_bytes());
    let mut stdout = io::stdout();
    match stdout
        .write_all(text.as_bytes())
        .and_then(|()| stdout.flush())
    {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.cannot("write to standard output"),
    }
}
