//! The engine process. It loads one policy and answers questions about it on standard input, within
//! a limit on its memory. The supervisor watches the time.

mod embedded;
mod holding;
mod lint;
mod rego;
mod server;
mod syntax;

use std::{
    fmt::Display,
    fs::File,
    io::{self, BufRead, BufReader, Write},
    os::{fd::AsFd, unix::net::UnixStream},
};

use isolate::sys;
use launch::error::{Cannot, Error, Result};
use nix::sys::{
    prctl,
    resource::{Resource, getrlimit, setrlimit},
    signal::{SigSet, Signal},
};
use regorus::unstable::Span;
use serde::Serialize;

use self::{embedded::Embedded, server::Server};
use crate::policy::engine::wire::{self, Loaded, Policy, Problem, Rules, Severity};

/// What regorus is told to call the policy.
const FILE: &str = "policy.rego";

pub(crate) fn main() -> Result<u8> {
    let socket = settle_in().cannot("prepare the policy engine")?;
    let mut lines = BufReader::new(&socket).lines().map_while(Result::ok);
    let policy = (lines.next()).and_then(|line| serde_json::from_str(&line).ok());
    let tell = |problems, may_deny_reads| {
        let loaded = Loaded {
            problems,
            may_deny_reads,
        };
        send(&socket, &loaded)
    };
    // Each of these only fails once the supervisor has gone.
    let _ = match policy.ok_or_else(|| Error::invalid("only hutch itself starts the engine"))? {
        Policy::Rego(text) => match Embedded::load(&text) {
            (Some(engine), problems) => tell(problems, engine.may_deny_reads())
                .and_then(|()| serve(&socket, lines, |input| engine.evaluate(input))),
            (None, problems) => tell(problems, true),
        },
        Policy::Server { url, token } => match Server::new(&url, token) {
            Ok(server) => tell(Vec::new(), true)
                .and_then(|()| serve(&socket, lines, |input| server.evaluate(input))),
            Err(message) => tell(vec![error(message)], true),
        },
    };
    Ok(0)
}

fn settle_in() -> io::Result<UnixStream> {
    // An evaluation that runs away never reads the end of the socket.
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    SigSet::all().thread_set_mask()?;
    sys::fd::replace_inherited(File::open("/dev/null")?.as_fd())?;
    let memory = getrlimit(Resource::RLIMIT_DATA)?
        .0
        .min(wire::MEMORY_MIB << 20);
    setrlimit(Resource::RLIMIT_DATA, memory, memory)?;
    setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
    Ok(io::stdin().as_fd().try_clone_to_owned()?.into())
}

fn serve(
    socket: &UnixStream,
    mut inputs: impl Iterator<Item = String>,
    mut evaluate: impl FnMut(&str) -> Result<Rules, String>,
) -> io::Result<()> {
    let mut vigil = wire::Vigil::default();
    inputs.try_for_each(|input| {
        send(socket, &evaluate(&input).map_err(holding::shortened))?;
        vigil.keep(socket);
        Ok(())
    })
}

fn send(mut socket: &UnixStream, answer: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(answer)?;
    line.push(b'\n');
    socket.write_all(&line)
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
