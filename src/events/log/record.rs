//! How an event becomes a line. The line ends in `,"hash":"…"}`, which is the SHA-256 of all the
//! bytes before that, and those include the hash of the sandbox's previous line.

use std::{collections::BTreeMap, io, time::SystemTime};

use jiff::Timestamp;
use launch::escaped;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::events::Event;

pub(super) const VERSION: u32 = 1;
/// How every line starts.
pub(super) const OPENING: &str = r#"{"version":"#;
const HASH_KEY: &str = r#","hash":""#;
const CLOSING: &str = r#""}"#;
pub(super) const HASH_DIGITS: usize = 64;

/// The text in one field, if it comes from the workload and if it comes from the caller.
const MAX_INSIDE_FIELD: isize = 16 << 10;
const MAX_FIELD: isize = 64 << 10;
/// A field that is full still gets the short members of its objects, such as a decision's `risk`.
const SHORT_TEXT: isize = 256;
const OVERDRAFT: isize = 4096;

pub(super) struct Chain {
    /// The members that name the sandbox.
    owner: String,
    length: u64,
    head: Option<String>,
}

impl Chain {
    pub(super) fn new(id: &str, labels: &BTreeMap<String, String>) -> Self {
        let owner = format!(r#""sandbox":{},"labels":{}"#, json!(id), json!(labels));
        Self {
            owner: escaped(owner),
            length: 0,
            head: None,
        }
    }

    pub(super) fn head(&self) -> Option<&str> {
        self.head.as_deref()
    }

    /// At most how much a line holds besides the event's fields.
    pub(super) fn overhead(&self) -> usize {
        self.owner.len() + 256
    }

    /// The chain only grows if `store` succeeds.
    pub(super) fn extend(
        &mut self,
        fields: &str,
        store: impl FnOnce(&[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        // `Timestamp::now` panics instead, and so links 90 KB of the library's error messages.
        let now = Timestamp::try_from(SystemTime::now()).map_err(|_| io::ErrorKind::InvalidData)?;
        let (owner, seq) = (&self.owner, self.length + 1);
        let mut line = format!(
            r#"{OPENING}{VERSION},"timestamp":"{now:.6}",{owner},"seq":{seq},{fields},"prev":{}"#,
            json!(self.head)
        );
        let hash = digest(line.as_bytes());
        line.extend([HASH_KEY, &hash, CLOSING, "\n"]);
        store(line.as_bytes())?;
        (self.length, self.head) = (seq, Some(hash));
        Ok(())
    }
}

fn digest(bytes: &[u8]) -> String {
    let nibbles = Sha256::digest(bytes).into_iter();
    let nibbles = nibbles.flat_map(|byte| [byte >> 4, byte & 15]);
    (nibbles.map(|nibble| char::from(b"0123456789abcdef"[usize::from(nibble)]))).collect()
}

/// Whether a line, without its line break, ends in its own hash.
pub(super) fn is_sealed(line: &[u8]) -> bool {
    let sealed = || {
        let rest = line.strip_suffix(CLOSING.as_bytes())?;
        let (rest, hash) = rest.split_last_chunk::<HASH_DIGITS>()?;
        Some(digest(rest.strip_suffix(HASH_KEY.as_bytes())?).as_bytes() == hash)
    };
    sealed() == Some(true)
}

/// The event's members as JSON, without the braces. `cut` names those that were too long.
pub(super) fn fields(event: &Event, is_from_inside: bool) -> io::Result<String> {
    let limit = match is_from_inside {
        true => MAX_INSIDE_FIELD,
        false => MAX_FIELD,
    };
    let mut text = serde_json::to_string(event)?;
    if text.len() > limit as usize
        && let Value::Object(mut members) = serde_json::to_value(event)?
    {
        let cut: Vec<_> = (members.iter_mut())
            .filter_map(|(name, value)| shorten(value, &mut { limit }).then(|| name.clone()))
            .collect();
        if !cut.is_empty() {
            members.insert("cut".into(), cut.into());
            text = serde_json::to_string(&members)?;
        }
    }
    text.pop();
    text.remove(0);
    Ok(escaped(text))
}

/// Returns whether anything was left out.
fn shorten(value: &mut Value, room: &mut isize) -> bool {
    // Even an empty value takes its quotes and a comma.
    *room -= 3;
    let mut is_cut = false;
    match value {
        Value::String(text) => {
            let length = text.floor_char_boundary((*room).max(SHORT_TEXT) as usize);
            is_cut = length < text.len();
            text.truncate(length);
            *room -= length as isize;
        }
        Value::Array(items) => items.retain_mut(|item| {
            let fits = *room > 0;
            is_cut |= !fits || shorten(item, room);
            fits
        }),
        Value::Object(members) => members.retain(|name, member| {
            *room -= name.len() as isize;
            let fits = *room > -OVERDRAFT;
            is_cut |= !fits || shorten(member, room);
            fits
        }),
        _ => {}
    }
    is_cut
}
