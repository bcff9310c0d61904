//! What must hold for any line that a client sends, and for any stream of messages.

use std::{
    collections::HashSet,
    io::Write,
    os::unix::net::UnixStream,
    path::{Component, PathBuf},
    time::Duration,
};

use serde_json::{Value, json};

use super::{
    Connection, Reply, Request,
    files::{FileCall, answers::Answers, wire::EntryKind},
    message::{Fields, parse_line},
};
use crate::live::{NewGrant, Resource, duration};

/// Says whether the bytes are a request.
pub fn control(bytes: &[u8]) -> bool {
    let Ok(request) = Request::parse(bytes) else {
        return false;
    };
    let line = serde_json::to_string(&request.versioned()).unwrap();
    assert!(!line.contains('\n'));
    let again = Request::parse(line.as_bytes()).unwrap_or_else(|why| panic!("{line}: {why}"));
    assert_eq!(without_times(&request), without_times(&again));
    match request {
        Request::Exec(exec) => {
            if let Ok(timeout) = duration(exec.timeout, "it") {
                assert_ne!(timeout, Some(Duration::ZERO));
            }
        }
        Request::Grant(grant) => {
            if let Ok(new) = NewGrant::try_from(grant) {
                assert!(!matches!(new.resource, Resource::Path(path) if path.is_relative()));
                assert_ne!(new.lasts, Some(Duration::ZERO));
            }
        }
        _ => {}
    }
    true
}

/// Reading a fraction may change its last digit.
fn without_times(request: &Request) -> Value {
    let mut members = json!(request);
    (members["seconds"], members["timeout"]) = (Value::Null, Value::Null);
    members["modified"] = Value::Null;
    members
}

type Messages = Vec<(Fields, Vec<u8>)>;

/// Says whether the bytes are whole messages. If the first is a file call, the rest answer it.
pub fn frames(bytes: &[u8]) -> bool {
    let (mut messages, mut rest) = (Messages::new(), bytes);
    while let Some(end) = rest.iter().position(|&byte| byte == b'\n')
        && let Ok((fields, size)) = parse_line(&rest[..end])
        && let Some((raw, after)) = rest[end + 1..].split_at_checked(size)
    {
        messages.push((fields, raw.into()));
        rest = after;
    }
    for piece in [4096, 1 + bytes.len() % 61] {
        assert_eq!(received_in_pieces(bytes, piece), messages);
    }
    if let Some(((first, _), replies)) = messages.split_first()
        && let Ok(Request::File(call)) = Request::from_fields(first.clone())
    {
        check_answers(&call, replies);
    }
    rest.is_empty()
}

fn received_in_pieces(bytes: &[u8], size: usize) -> Messages {
    let (mut sender, socket) = UnixStream::pair().unwrap();
    let (mut connection, mut messages) = (Connection::to_client(socket), Messages::new());
    for piece in bytes.chunks(size) {
        sender.write_all(piece).unwrap();
        assert_eq!(connection.fill(), Ok(true));
        while let Some(message) = connection.take_message().transpose() {
            let Ok(fields) = message else {
                return messages;
            };
            messages.push((fields, connection.take_bytes()));
        }
    }
    messages
}

/// A client that writes what is passed on stays below its target, and within its bounds.
fn check_answers(call: &FileCall, replies: &[(Fields, Vec<u8>)]) {
    let (mut answers, mut total) = (Answers::to(call), 0);
    let (mut seen, mut folders) = (HashSet::new(), HashSet::from([PathBuf::new()]));
    for (fields, raw) in replies {
        let reply = serde_json::from_value(fields.clone().into()).ok();
        let Some(Ok(Some(reply))) = reply.map(|it| answers.check(it, raw.len())) else {
            return;
        };
        total += raw.len() as u64;
        assert!((call.max_bytes.iter().chain(&call.length)).all(|&most| total <= most));
        if let Reply::Entry(entry) = reply {
            let path = entry.path.0;
            assert!((path.components()).all(|it| matches!(it, Component::Normal(_))));
            assert!(path.parent().is_none_or(|it| folders.contains(it)));
            assert!(seen.insert(path.clone()));
            assert!((call.max_entries).is_none_or(|most| seen.len() as u64 - 1 <= most));
            match entry.kind {
                EntryKind::Folder => folders.insert(path),
                _ => folders.remove(&path),
            };
        }
    }
}
