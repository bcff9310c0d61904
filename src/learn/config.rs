//! A config file in the making, and its text.

use std::fmt::Write;

use launch::{escaped, is_unseen};
use serde_json::{Value, json};

/// Keys and values, in the order of writing.
pub(crate) struct Config(Vec<(String, Value)>);

impl Default for Config {
    fn default() -> Self {
        Self(vec![("version".into(), json!(1))])
    }
}

impl Config {
    pub(super) fn set(&mut self, key: &str, value: Value) {
        self.0.push((key.into(), value));
    }

    /// Adds to a list what is not yet in it.
    pub(super) fn add(&mut self, key: &str, item: Value) {
        match self.0.iter_mut().find(|(known, _)| known == key) {
            Some((_, Value::Array(list))) if !list.contains(&item) => list.push(item),
            Some(_) => {}
            None => self.set(key, json!([item])),
        }
    }

    pub(crate) fn to_json(&self) -> String {
        escaped(Value::from_iter(self.0.iter().cloned()).to_string()) + "\n"
    }

    pub(crate) fn to_toml(&self) -> String {
        let line = |(key, value): &(String, Value)| format!("{key} = {}\n", toml(value));
        self.0.iter().map(line).collect()
    }
}

fn toml(value: &Value) -> String {
    match value {
        Value::String(text) => quoted(text),
        Value::Array(items) => match &items[..] {
            [only] => format!("[{}]", toml(only)),
            _ => {
                let lines = items.iter().map(|item| format!("  {},\n", toml(item)));
                format!("[\n{}]", lines.collect::<String>())
            }
        },
        Value::Object(members) => {
            let members = members
                .iter()
                .map(|(key, it)| format!("{key} = {}", toml(it)));
            format!("{{ {} }}", members.collect::<Vec<_>>().join(", "))
        }
        plain => plain.to_string(),
    }
}

fn quoted(text: &str) -> String {
    let mut quoted = String::from('"');
    for character in text.chars() {
        match character {
            '"' | '\\' => quoted.extend(['\\', character]),
            _ if is_unseen(character) => _ = write!(quoted, "\\U{:08x}", u32::from(character)),
            _ => quoted.push(character),
        }
    }
    quoted + "\""
}
