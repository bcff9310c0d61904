//! `hutch pending`, `approve` and `deny`: the requests that a sandbox holds for a person.
//! A request's text comes from the sandbox, so it is only ever printed with escapes.

use std::fmt::Write;

use launch::{Result, spec::Span};
use serde::Deserialize;
use serde_json::Value;

use super::print;
use crate::{
    control::{self, Reply, Request},
    policy::{Action, HeldRequest},
};

#[derive(clap::Args)]
pub(super) struct Pending {
    /// The sandbox's name or id
    name: String,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub(super) struct AnswerArguments {
    /// The sandbox's name or id
    name: String,

    /// The request's number, as "hutch pending" lists it
    id: u64,

    /// Answer equal requests the same way for this long
    #[arg(long = "for", value_name = "DURATION")]
    lasts: Option<Span>,
}

pub(super) fn pending(arguments: &Pending) -> Result<u8> {
    let mut all = Vec::new();
    each_held(&arguments.name, false, |request| all.push(request))?;
    print(&match arguments.json {
        true => ascii_json(&serde_json::json!(all)) + "\n",
        false => table(&all),
    })?;
    Ok(0)
}

/// Visits the requests that a sandbox holds and, with `wait`, those that it holds later.
pub(super) fn each_held(name: &str, wait: bool, mut visit: impl FnMut(HeldRequest)) -> Result<()> {
    let (mut sandbox, mut after) = (control::connect(name)?, 0);
    while let Reply::Pending { requests } =
        sandbox.call(&Request::Pending(control::Pending { wait, after }), None)?
        && let Some(last) = requests.last()
    {
        after = last.id;
        requests.into_iter().for_each(&mut visit);
    }
    Ok(())
}

pub(super) fn answer(arguments: &AnswerArguments, approve: bool) -> Result<u8> {
    let request = Request::Answer(control::AnswerRequest {
        id: arguments.id,
        approve,
        seconds: arguments.lasts.map(|span| span.0.as_secs_f64()),
    });
    control::call(&arguments.name, &request).map(|_| 0)
}

/// One line on what is held, and how to approve it.
pub(super) fn announcement(name: &str, request: &HeldRequest) -> String {
    let (id, risk) = (request.id, risk(request));
    let what =
        Action::deserialize(&request.input).map_or("do something".into(), |it| it.to_string());
    format!(
        "holding a request to {what} ({risk} risk); to allow it, run: hutch approve {name} {id}"
    )
}

fn risk(request: &HeldRequest) -> &str {
    request.input["risk"].as_str().unwrap_or("unknown")
}

/// Whoever approves must see all of it, so nothing is cut short.
fn table(requests: &[HeldRequest]) -> String {
    let mut text = format!("{:<5}{:<8}{:<9}REQUEST\n", "ID", "RISK", "EXPIRES");
    for request in requests {
        let expires = (request.expires_in_ms).map_or("-".into(), |ms| format!("{:.0}s", ms / 1e3));
        let what = match Action::deserialize(&request.input) {
            Ok(Action::RunCommand { argv, user }) => {
                let user = user.map(|it| format!(" as {it:?}"));
                format!("run {argv:?}{}", user.unwrap_or_default())
            }
            Ok(Action::RunCode { code }) => format!("run the cell {code:?}"),
            Ok(action) => action.to_string(),
            Err(_) => ascii_json(&request.input),
        };
        let (id, risk) = (request.id, risk(request));
        let _ = writeln!(text, "{id:<4} {risk:<8}{expires:<8} {what}");
        for reason in &request.reasons {
            let _ = writeln!(text, "{:22}because {reason:?}", "");
        }
    }
    text
}

/// JSON leaves DEL, the C1 controls and the marks that reverse text as they are.
fn ascii_json(value: &Value) -> String {
    let mut text = String::new();
    for unit in value.to_string().encode_utf16() {
        let _ = match unit {
            ..0x7f => text.write_char(char::from(unit as u8)),
            _ => write!(text, "\\u{unit:04x}"),
        };
    }
    text
}
