//! Picks what a trace shows of each event. A trace goes to a third party, so every text is cut
//! short, and a cell's source is left out.

use launch::Status;
use serde_json::{Value, json};

use super::wire::{Attributes, Message, TraceStep};
use crate::events::{Context, Event};

const MAX_CHARACTERS: usize = 256;

/// `None` for what is too fine for a trace, such as each program and file inside.
pub(super) fn digest(event: &Event) -> Option<Message> {
    let (step, attributes, error) = match event {
        Event::Start { argv, enforced, .. } => {
            let mut enforced = enforced.clone();
            let mut take = |name| enforced.as_object_mut()?.remove(name);
            // A policy's address may hold a password.
            take("policy");
            let limits = take("limits");
            let facts = json!({
                "process.command_line": command_line(argv),
                "hutch": {"enforced": enforced, "limit": limits},
            });
            (TraceStep::Describe, facts, None)
        }
        Event::Command {
            number,
            argv,
            user,
            internal: false,
            caller,
        } => {
            let facts = json!({
                "process.command_line": command_line(argv),
                "hutch": {"number": number, "user": user},
            });
            (begin(*number, "command", *caller), facts, None)
        }
        Event::Cell {
            number,
            code,
            caller,
        } => {
            let facts = json!({"hutch": {"number": number, "cell.bytes": code.len()}});
            (begin(*number, "cell", *caller), facts, None)
        }
        Event::Finished(it) => (
            TraceStep::End { number: it.number },
            json!({"hutch.status": it.status, "process.exit.code": it.exit_code}),
            it.error.clone().or(failure(it.status, it.exit_code)),
        ),
        Event::Connection(it) => {
            let facts = json!({
                "server": {"address": it.host, "port": it.port},
                "hutch": {"sent_bytes": it.sent_bytes, "received_bytes": it.received_bytes},
            });
            let step = span("connection", (it.wall_ms * 1e6) as u64, true);
            (step, facts, it.refused.clone())
        }
        Event::HttpRequest(it) => {
            let facts = json!({
                "server": {"address": it.host, "port": it.port},
                "http.request.method": it.method,
                "url.path": it.path,
                "hutch.secrets": it.secrets,
            });
            (span("http_request", 0, true), facts, it.refused.clone())
        }
        Event::Decision(it) => {
            let timers = it.metrics.as_object().into_iter().flatten();
            let timers = timers.filter(|(name, _)| name.ends_with("_ns"));
            let lasted = timers.filter_map(|(_, time)| time.as_u64()).max();
            let facts = json!({
                "hutch": {"request": request(&it.input), "decision": it.result},
                "hutch.decision.id": it.decision_id,
            });
            let step = span("decision", lasted.unwrap_or(0), false);
            (step, facts, it.error.clone())
        }
        Event::Approval(it) => {
            let answer = json!({"approved": it.approved, "by": it.by, "seconds": it.seconds});
            let facts = json!({"hutch": {"request": request(&it.input), "approval": answer}});
            (span("approval", 0, false), facts, None)
        }
        Event::Policy { .. }
        | Event::Grant { .. }
        | Event::Revoke { .. }
        | Event::Snapshot { .. }
        | Event::Rollback { .. }
        | Event::Commit { .. }
        | Event::Apply { .. }
        | Event::Limit { .. }
        | Event::Dropped { .. } => {
            let mut facts = json!(event);
            let fields = facts.as_object_mut()?;
            fields.remove("source");
            let name = format!("hutch.{}", fields.remove("event")?.as_str()?);
            (TraceStep::Moment { name }, facts, None)
        }
        Event::Exit(it) => {
            let facts = json!({
                "process.exit.code": it.exit_code,
                "hutch": {"status": it.status, "signal": it.signal, "cpu_ms": it.cpu_ms},
                "hutch.peak_memory_bytes": it.peak_memory_bytes,
            });
            let error = it.error.clone().or(failure(it.status, it.exit_code));
            (TraceStep::Exit, facts, error)
        }
        _ => return None,
    };
    Some(Message {
        at_ns: super::now_ns(),
        dropped: 0,
        step,
        attributes: flattened(attributes),
        error: error.as_deref().map(cut),
    })
}

fn begin(number: u64, kind: &str, caller: Option<Context>) -> TraceStep {
    TraceStep::Begin {
        number,
        name: format!("hutch.{kind}"),
        caller,
    }
}

fn span(kind: &str, lasted_ns: u64, is_client: bool) -> TraceStep {
    TraceStep::Span {
        name: format!("hutch.{kind}"),
        lasted_ns,
        is_client,
    }
}

fn failure(status: Status, exit_code: Option<i32>) -> Option<String> {
    match (status, exit_code) {
        (Status::Exited, None | Some(0)) => None,
        (Status::Exited, Some(code)) => Some(format!("exit code {code}")),
        _ => json!(status).as_str().map(Into::into),
    }
}

fn command_line(argv: &[String]) -> Option<String> {
    (!argv.is_empty()).then(|| argv.join(" "))
}

fn request(input: &Value) -> Value {
    let shown = [
        "action", "risk", "path", "access", "host", "port", "method", "argv", "user",
    ];
    let field = |name: &str| Some((name.to_owned(), input.get(name)?.clone()));
    let mut fields = serde_json::Map::new();
    fields.extend(shown.into_iter().filter_map(field));
    fields.into()
}

/// Nested keys are joined by dots, a list becomes one text, and nulls are left out.
pub(super) fn flattened(facts: Value) -> Attributes {
    fn add(all: &mut Attributes, key: String, value: Value) {
        let value = match value {
            Value::Null => return,
            Value::Array(items) if items.is_empty() => return,
            Value::Object(fields) => {
                let dot = if key.is_empty() { "" } else { "." };
                return (fields.into_iter())
                    .for_each(|(name, value)| add(all, format!("{key}{dot}{name}"), value));
            }
            Value::Array(items) => {
                let words = items.iter().filter_map(Value::as_str).take(MAX_CHARACTERS);
                cut(&words.collect::<Vec<_>>().join(" ")).into()
            }
            Value::String(text) => cut(&text).into(),
            other => other,
        };
        all.insert(cut(&key), value);
    }
    let mut all = Attributes::new();
    add(&mut all, String::new(), facts);
    all
}

fn cut(text: &str) -> String {
    match text.char_indices().nth(MAX_CHARACTERS) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.into(),
    }
}
