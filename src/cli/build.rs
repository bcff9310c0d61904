//! `hutch image build`: an image from a Dockerfile.

use std::{
    collections::VecDeque,
    env,
    ffi::OsString,
    io::{self, Read, Write},
    os::fd::{AsFd, OwnedFd},
    path::PathBuf,
};

use clap::Arg;
use isolate::Target;
use launch::{
    Cannot, Error, Outcome, Result, Status, escaped_but, plan, spawn_thread, spec::Spec,
    supervisor::RunEvent,
};

use super::{print, run, say};
use crate::{
    image::reference::Reference,
    presets,
    sandbox::{Prepared, Run},
    services::image::build::Build,
    signals::{Foreground, Signals},
    stdio::Stdio,
    terminal::{Keyboard, Terminal},
};

/// A sandbox's options that a build takes. The rest are the Dockerfile's to say, or would make an
/// image that depends on this host.
const OPTIONS: &str = "config preset quiet single-user allow-net allow-http secret allow-private \
    max-connections max-requests max-net-bytes memory pids disk cpus cpu-time timeout max-output \
    seccomp without policy audit audit-files";
/// How much of a failed step's output `--quiet` shows.
const TAIL: usize = 64 << 10;

#[derive(clap::Args)]
#[command(mut_args = hide_unless_taken)]
pub(super) struct Arguments {
    /// The folder that COPY and ADD take files from
    #[arg(value_name = "DIR")]
    context: PathBuf,
    /// The image's name
    #[arg(short, long, value_name = "REF")]
    tag: String,
    /// The Dockerfile, or - for standard input [default: DIR/Dockerfile]
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// Give an ARG a value, or that of your variable
    #[arg(long, value_name = "NAME[=VALUE]")]
    build_arg: Vec<String>,
    /// More of those, as a JSON list on standard input. Other users can read a command line.
    #[arg(long, hide = true)]
    read_build_args: bool,
    /// Stop after this stage
    #[arg(long, value_name = "STAGE")]
    target: Option<String>,
    /// Take every step again
    #[arg(long)]
    no_cache: bool,
    /// Let a folder or a wildcard bring along files such as .env and id_rsa
    #[arg(long)]
    copy_secrets: bool,

    #[command(flatten)]
    spec: Spec,
}

fn is_taken(option: &str) -> bool {
    OPTIONS.split(' ').any(|it| it == option)
}

fn hide_unless_taken(flag: Arg) -> Arg {
    let is_own = [
        "tag",
        "file",
        "build-arg",
        "target",
        "no-cache",
        "copy-secrets",
    ];
    match flag.get_long() {
        Some("quiet") => flag.help("Print no progress, and only the output of a step that fails"),
        Some(name) if !is_taken(name) && !is_own.contains(&name) => flag.hide(true),
        _ => flag,
    }
}

pub(super) fn main(mut arguments: Arguments) -> Result<u8> {
    let mut spec = arguments.spec;
    spec.complete(None)?;
    presets::settle(&mut spec)?;
    if let Some((flag, _)) = spec.flags_set().find(|it| !is_taken(&it.0[2..])) {
        return Err(Error::invalid(format!(
            "{flag} is not for a build, which takes the network's options and limits; see \"hutch \
             image build --help\""
        )));
    }
    if arguments.read_build_args {
        let more = serde_json::from_reader::<_, Vec<String>>(io::stdin().lock());
        (arguments.build_arg).extend(more.map_err(io::Error::from).cannot("read the arguments")?);
    }
    let value = |text: &String| match text.split_once('=') {
        Some((name, value)) => Some((name.into(), value.into())),
        None => Some((text.clone(), env::var(text).ok()?)),
    };
    let build = Build {
        context: &arguments.context,
        file: arguments.file.as_deref(),
        name: Reference::new_name(&arguments.tag)?,
        target: arguments.target.as_deref(),
        arguments: arguments.build_arg.iter().filter_map(value).collect(),
        uses_cache: !arguments.no_cache,
        copies_secrets: arguments.copy_secrets,
        spec: &spec,
        run: &run_step,
        say: &|line| run::warn(&spec, &[line.into()]),
    };
    match build.finish() {
        Ok(image) => print(&(image.digest + "\n")).map(|()| 0),
        Err(failure) => {
            say(failure.error);
            Ok(failure.status)
        }
    }
}

fn run_step(spec: &Spec, argv: &[OsString]) -> Result<(Outcome, Run)> {
    let signals = Signals::catch()?;
    let output = if spec.quiet {
        Stdio::piped()
    } else {
        Stdio::inherit()
    };
    let (output, ours) = output.open(2).cannot("open the step's output")?;
    let errors = output.try_clone().cannot("open the step's output")?;
    let (input, _) = Stdio::null().open(0).cannot("open /dev/null")?;
    let reader = ours
        .map(|it| spawn_thread(move || tail(it)))
        .transpose()
        .cannot("start a thread")?;
    let id = plan::new_id()?;
    let result = run::recorded(&id, spec, argv, |bus| {
        let mut prepared = Prepared::new(id.clone(), spec, argv, bus)?;
        if let Some(authorizer) = &prepared.features.authorizer {
            authorizer
                .approvals
                .close("it needs approval, which nobody can give in a build");
        }
        prepared.features.network.plan.echo = (!spec.quiet).then_some(run::say_meanwhile);
        run::warn(spec, &std::mem::take(&mut prepared.plan.warnings));
        let mut sandbox = prepared.launch(argv, [input, output, errors], Keyboard::Lines)?;
        let mut outcome = attend(&mut sandbox, &signals)?;
        bus.end(&mut outcome);
        Ok((outcome, sandbox))
    });
    Signals::release()?;
    let (outcome, sandbox) = result?;
    if outcome.exit_status() != 0 {
        let tail = reader.and_then(|it| it.join().ok()).unwrap_or_default();
        let _ = io::stderr().write_all(escaped_but("\n\t", &tail).as_bytes());
    }
    run::conclude(spec, Ok((outcome.clone(), outcome.echoed)))?;
    Ok((outcome, sandbox))
}

/// A command that took a signal and then exited with 0 would leave half a step in the cache, so a
/// signal that ends the build is not passed on.
struct Interruptible<'a> {
    sandbox: &'a mut Run,
    ended_by: Option<i32>,
}

impl Foreground for Interruptible<'_> {
    fn signal(&mut self, signal: i32, target: Target) {
        if [libc::SIGSTOP, libc::SIGCONT, libc::SIGWINCH].contains(&signal) {
            return self.sandbox.signal(signal, target);
        }
        self.ended_by = Some(signal);
        self.sandbox.end(Status::Signaled);
    }

    fn terminal(&self) -> Option<&Terminal> {
        self.sandbox.terminal()
    }
}

fn attend(sandbox: &mut Run, signals: &Signals) -> Result<Outcome> {
    let mut step = Interruptible {
        sandbox,
        ended_by: None,
    };
    loop {
        match step.sandbox.next_event(Some(signals.as_fd()))? {
            RunEvent::Started | RunEvent::Stopped => {}
            RunEvent::Woken => signals.pass_on(&mut step)?,
            RunEvent::Ended(mut outcome) => {
                if step.ended_by.is_some() {
                    (outcome.status, outcome.exit_code, outcome.signal) =
                        (Status::Signaled, None, step.ended_by);
                }
                return Ok(*outcome);
            }
        }
    }
}

fn tail(output: OwnedFd) -> Vec<u8> {
    let (mut output, mut piece, mut tail) =
        (io::PipeReader::from(output), [0; 4096], VecDeque::new());
    while let Ok(length @ 1..) = output.read(&mut piece) {
        tail.extend(&piece[..length]);
        tail.drain(..tail.len().saturating_sub(TAIL));
    }
    tail.into()
}
