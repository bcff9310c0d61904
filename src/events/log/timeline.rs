//! A record as one line for people. Every word may be the workload's, so none can break the line,
//! act on the terminal, or pass for a word of ours.

use launch::{Status, escaped};
use serde_json::{Value, json};

use super::reader::Record;
use crate::events::{Event, FileUse};

/// How much of a cell's code is shown.
const MAX_CODE: usize = 200;

pub(crate) fn line(record: &Record) -> String {
    let time = record.timestamp.get(..23).unwrap_or_default();
    let mut words = vec![summary(&record.event)];
    if matches!(record.event, Event::Start { .. }) {
        let labels = record.labels.iter();
        words.extend(labels.map(|(key, value)| format!("[{}={}]", word(key), word(value))));
    }
    words.extend((!record.cut.is_empty()).then(|| "(cut)".into()));
    escaped(format!(
        "{}  {}  {:<14}  {}",
        time.replace('T', " "),
        record.sandbox,
        name(&record.event),
        words.join(" ").trim()
    ))
}

pub(crate) fn name(event: &Event) -> String {
    json!(event)["event"].as_str().unwrap_or_default().into()
}

pub(crate) fn is_refusal(event: &Event) -> bool {
    match event {
        Event::DeniedSyscall { .. } | Event::Failed { .. } => true,
        Event::Connection(it) => it.refused.is_some(),
        Event::HttpRequest(it) => it.refused.is_some(),
        Event::Decision(it) => verdict(&it.result) == "refused",
        Event::Approval(it) => !it.approved,
        _ => false,
    }
}

fn verdict(result: &Value) -> &str {
    result["verdict"].as_str().unwrap_or("refused")
}

fn summary(event: &Event) -> String {
    let because = |why: &Option<String>| after(": ", why.as_ref());
    let lasting = |seconds: &Option<f64>| after(" for ", seconds.map(|it| format!("{it}s")));
    match event {
        Event::Start { name, argv, .. } => {
            words(argv) + &after(" named ", name.as_deref().map(word))
        }
        Event::Command {
            number, argv, user, ..
        } => format!("#{number} {}", words(argv)) + &after(" as ", user.as_deref().map(word)),
        Event::Cell { number, code, .. } => {
            let start = &code[..code.floor_char_boundary(MAX_CODE)];
            let rest = if start.len() < code.len() { "…" } else { "" };
            format!("#{number} {}{rest}", json!(start))
        }
        Event::Finished(it) => {
            let ending = ending(it.status, it.exit_code);
            format!("#{} {ending}{}", it.number, because(&it.error))
        }
        Event::Exec { file, argv } => {
            let arguments = words(argv.get(1..).unwrap_or_default());
            format!("pid {}: {} {arguments}", file.pid, path(file))
        }
        Event::Open { file, write } => {
            let access = if *write { "write" } else { "read" };
            format!("pid {}: {access} {}", file.pid, path(file))
        }
        Event::FileChange { file, change } => format!("pid {}: {change} {}", file.pid, path(file)),
        Event::DeniedSyscall {
            pid,
            syscall,
            errno,
            count,
        } => {
            let times = after(", times: ", Some(count).filter(|count| **count > 1));
            format!("pid {pid}: {syscall} refused with {errno}{times}")
        }
        Event::Connect { host, port, .. } => format!("{}:{port}", word(host)),
        Event::Connection(it) => {
            let (sent, received) = (it.sent_bytes, it.received_bytes);
            let traffic = format!("sent {sent} bytes, received {received}");
            let what = match &it.refused {
                Some(why) if (sent, received) == (0, 0) => format!("refused: {why}"),
                Some(why) => format!("{traffic}, and was cut: {why}"),
                None => traffic,
            };
            format!("{}{} {what}", word(&it.host), after(":", it.port))
        }
        Event::HttpRequest(it) => {
            let place = word(&format!("{}:{}{}", it.host, it.port, it.path));
            let secrets = after(
                " with ",
                (!it.secrets.is_empty()).then(|| words(&it.secrets)),
            );
            let refusal = after(" refused: ", it.refused.as_ref());
            format!("{} {place}{secrets}{refusal}", word(&it.method))
        }
        Event::Decision(it) => {
            let reasons = it.result["reasons"].as_array().into_iter().flatten();
            let reasons: String = reasons.map(|it| format!(" ({})", plain(it))).collect();
            let (verdict, request) = (verdict(&it.result), request(&it.input));
            format!("{verdict} {request}{reasons}{}", because(&it.error))
        }
        Event::Policy { source, error, .. } => match error {
            Some(why) => format!("rejected {}: {why}", word(source)),
            None => format!("loaded {}", word(source)),
        },
        Event::Approval(it) => {
            let answer = match &it.by {
                None => "not answered".into(),
                Some(by) if it.approved => format!("approved by {by}"),
                Some(by) => format!("denied by {by}"),
            };
            format!("{answer}{}: {}", lasting(&it.seconds), request(&it.input))
        }
        Event::Grant {
            kind,
            target,
            seconds,
        } => format!("{kind} {}{}", word(target), lasting(seconds)),
        Event::Revoke { target, expired } => word(target) + if *expired { " expired" } else { "" },
        Event::Snapshot { mark } | Event::Rollback { mark } => format!("mark {mark}"),
        Event::Commit { image, digest } => format!("{} {}", word(image), word(digest)),
        Event::Applying { paths } if paths.is_empty() => "all changes".into(),
        Event::Apply { paths, error } if paths.is_empty() => format!("nothing{}", because(error)),
        Event::Applying { paths } | Event::Apply { paths, .. } => words(paths),
        Event::Failed { action, error } => format!("{action}: {error}"),
        Event::Limit {
            limit,
            value,
            struck,
        } => {
            let verb = if *struck { "struck at" } else { "set to" };
            format!("{limit} {verb} {}", plain(value))
        }
        Event::Dropped { kind, count } => format!("{count} {kind} records"),
        Event::Exit(it) => {
            let ending = ending(it.status, it.exit_code) + &after(" by signal ", it.signal);
            let seconds = it.wall_ms / 1000.0;
            format!("{ending} after {seconds:.3}s{}", because(&it.error))
        }
    }
}

fn ending(status: Status, exit_code: Option<i32>) -> String {
    plain(&json!(status)) + &after(" with ", exit_code)
}

fn path(file: &FileUse) -> String {
    word(&file.path) + &after(" -> ", file.target.as_deref().map(word))
}

/// What a policy or a person was asked about.
fn request(input: &Value) -> String {
    let members = [
        "action", "access", "method", "host", "port", "path", "argv", "code",
    ];
    let values = members.iter().filter_map(|name| input.get(name));
    let values = values.flat_map(|it| it.as_array().map_or(std::slice::from_ref(it), |all| all));
    words(&values.map(plain).collect::<Vec<_>>())
}

fn after(joint: &str, value: Option<impl std::fmt::Display>) -> String {
    value.map_or(String::new(), |value| format!("{joint}{value}"))
}

fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}

fn word(text: &str) -> String {
    let is_plain = |it: char| it.is_alphanumeric() || "/._-+=:,@%*".contains(it);
    match !text.is_empty() && text.chars().all(is_plain) {
        true => text.into(),
        false => json!(text).to_string(),
    }
}

fn words(all: &[String]) -> String {
    all.iter().map(|it| word(it)).collect::<Vec<_>>().join(" ")
}
