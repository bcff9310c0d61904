//! The policy engine's process. It loads one policy and answers questions about it, within a
//! limit on its memory. The supervisor watches the time.

mod embedded;
mod holding;
mod lint;
mod rego;
mod server;
mod syntax;

use std::{fmt::Display, io};

use launch::{Cannot, Result};
use nix::sys::{
    prctl,
    resource::{Resource, getrlimit, setrlimit},
    signal::{SigSet, Signal},
};
use regorus::unstable::Span;

use self::server::OpaClient;
use crate::{
    helper::Channel,
    policy::engine::wire::{self, Loaded, Policy, Problem, Rules, Severity},
};

/// What regorus is told to call the policy.
const FILE: &str = "policy.rego";

pub(crate) fn main() -> Result<u8> {
    settle_in().cannot("prepare the policy engine")?;
    let (mut channel, policy) = wire::ENGINE.take_up()?;
    let tell = |problems, may_deny_reads| {
        let loaded = Loaded {
            problems,
            may_deny_reads,
        };
        channel.send(&loaded, &[], None)
    };
    // Each of these only fails once the supervisor has gone.
    let _ = match policy {
        Policy::Rego(text) => match embedded::load(&text) {
            (Some(program), problems) => tell(problems, embedded::may_deny_reads(&program))
                .and_then(|()| serve(&mut channel, |input| embedded::evaluate(&program, input))),
            (None, problems) => tell(problems, true),
        },
        Policy::Server { url, token } => match OpaClient::new(&url, token) {
            Ok(server) => tell(Vec::new(), true)
                .and_then(|()| serve(&mut channel, |input| server.evaluate(input))),
            Err(message) => tell(vec![error(message)], true),
        },
    };
    Ok(0)
}

fn settle_in() -> nix::Result<()> {
    // An evaluation that runs away never reads the end of the socket.
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    SigSet::all().thread_set_mask()?;
    let (most, _) = getrlimit(Resource::RLIMIT_DATA)?;
    let memory = most.min(wire::MEMORY_MIB << 20);
    setrlimit(Resource::RLIMIT_DATA, memory, memory)?;
    setrlimit(Resource::RLIMIT_CORE, 0, 0)
}

fn serve(
    channel: &mut Channel,
    evaluate: impl Fn(&str) -> Result<Rules, String>,
) -> io::Result<()> {
    let mut vigil = wire::Vigil::default();
    loop {
        // Each engine has its own reader of JSON.
        let input = channel.receive_line(None)?;
        let answer = evaluate(String::from_utf8_lossy(&input).trim_end());
        channel.send(&answer.map_err(holding::shortened), &[], None)?;
        vigil.keep(channel);
    }
}

/// An error of the policy as a whole.
fn error(message: impl Into<String>) -> Problem {
    Problem {
        line: None,
        column: None,
        severity: Severity::Error,
        message: message.into(),
    }
}

fn error_at(span: &Span, message: impl Into<String>) -> Problem {
    Problem {
        line: Some(span.line),
        column: Some(span.col),
        ..error(holding::shortened(message.into()))
    }
}

/// regorus only has its errors as text: `--> FILE:LINE:COLUMN`, an excerpt, and `error: MESSAGE`.
fn locate(failure: impl Display) -> Problem {
    let text = format!("{failure:#}");
    let place = text.split_once(&format!("--> {FILE}:"));
    let place = place.and_then(|(_, rest)| rest.lines().next()?.split_once(':'));
    let mut messages = text.lines().filter_map(|line| line.strip_prefix("error: "));
    let message = messages.find(|message| !message.trim().is_empty());
    let words: Vec<_> = message.unwrap_or(&text).split_whitespace().collect();
    Problem {
        line: place.and_then(|(line, _)| line.parse().ok()),
        column: place.and_then(|(_, column)| column.parse().ok()),
        ..error(holding::shortened(words.join(" ")))
    }
}
