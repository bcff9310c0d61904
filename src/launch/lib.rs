//! The core of hutch: the options, a plan, and the supervisor of one command.
//!
//! Data flows one way. A [`spec::Spec`] becomes a [`plan::Plan`], which changes nothing on the
//! host. That acquires its [`plan::Resources`], [`supervisor::Init`] starts the sandbox, and a
//! [`supervisor::Run`] sees it to its [`Outcome`]. [`run`] takes these steps with nothing between
//! them. The crate `hutchbox` plugs its features in between, and into [`supervisor::Hooks`].
//!
//! Apart from `run`, `Spec` and `Outcome`, this interface may change in any release.

pub mod cgroup;
mod error;
pub mod host;
pub mod kernel_file;
mod mutex;
mod outcome;
pub mod plan;
pub mod resolver;
pub mod ruleset;
pub mod seccomp;
pub mod spec;
pub mod supervisor;
pub mod text_file;
mod waiting;
mod words;

use std::{ffi::OsString, fs::File, io::IsTerminal, os::fd::OwnedFd, sync::Arc, time::Instant};

pub use self::{
    error::{
        Cannot, Error, ErrorKind, Result, as_escaped, cause, escaped, escaped_but, is_unseen,
        quoted,
    },
    mutex::lock,
    outcome::{
        Enforced, LimitedBy, Limits, Means, Outcome, Status, decode, exit_status, milliseconds,
    },
    waiting::{GRACE, Source, has_passed, readable, spawn_thread, wait_for},
    words::{has_slash, holds, is_among, text},
};
use self::{
    plan::{Plan, Root},
    spec::{Feature, Spec},
    supervisor::{Init, RulesetState, Run, RunEvent, Streams},
};

/// Runs `argv` under every layer and limit, on the three standard `streams`.
///
/// An option that needs a feature is refused, and so is a terminal. There are no masks either, so a
/// granted folder shows all that it holds, and `/etc` has only the files that name the sandbox's
/// user and host.
pub fn run(spec: &Spec, argv: &[OsString], streams: [OwnedFd; 3]) -> Result<Outcome> {
    if let Some((flag, _)) = spec
        .flags_set()
        .find(|(_, feature)| *feature != Feature::Core)
    {
        return Err(Error::unsupported(format!(
            "{flag} needs a feature of the crate hutchbox; use its Command, or drop the option"
        )));
    }
    if streams.iter().any(OwnedFd::is_terminal) {
        return Err(Error::unsupported(
            "a terminal needs a feature of the crate hutchbox; use its Command, or pass pipes",
        ));
    }
    let mut plan = Plan::new(plan::new_id()?, spec)?;
    let mut resources = plan.acquire(spec)?;
    let mut root = Root::new(&mut plan, &resources, spec, argv, &[])?;
    root.fill(&mut plan)?;
    root.finish(&plan, &mut resources)?;

    let (launched, program) = (Instant::now(), plan.program(argv, &streams)?);
    let init = Init::launch(plan, resources)?;
    let streams = streams.map(File::from);
    let streams = Streams::connect(
        streams,
        |_| false,
        &init,
        RulesetState::Open,
        |it| Arc::new(it),
    )?;
    let mut run = Run::new(init.into(), (), launched, launched);
    run.start(program, streams, false, false)?;
    loop {
        if let RunEvent::Ended(outcome) = run.next_event(None)? {
            return Ok(*outcome);
        }
    }
}
