//! What it means that a rule holds. The embedded engine's values and a server's are both read
//! here, as JSON, so that the two can't differ in it.

use serde_json::{Map, Value};

use crate::policy::engine::Rules;

pub(super) const RULES: [&str; 3] = ["allow", "ask", "deny"];
const MOST_REASONS: usize = 10;
const LONGEST_TEXT: usize = 500;

/// Reads the package's document, in which an undefined rule is absent.
pub(super) fn read(mut document: Map<String, Value>) -> Result<Rules, String> {
    let [allow, ask, deny] = RULES.map(|rule| members(rule, document.remove(rule)));
    let (allow, ask, deny) = (allow?, ask?, deny?);
    let strongest = if deny.is_empty() { &ask } else { &deny };
    let mut reasons: Vec<_> = strongest.iter().filter_map(Value::as_str).collect();
    reasons.sort_unstable();
    reasons.truncate(MOST_REASONS);
    Ok(Rules {
        allow: allow.contains(&Value::Bool(true)),
        ask: !ask.is_empty(),
        deny: !deny.is_empty(),
        reasons: reasons.iter().map(|&it| shortened(it.into())).collect(),
        revision: None,
    })
}

/// A rule's value as a set.
fn members(rule: &str, value: Option<Value>) -> Result<Vec<Value>, String> {
    let kind = match value {
        None | Some(Value::Bool(false)) => return Ok(Vec::new()),
        Some(Value::Bool(true)) => return Ok(vec![true.into()]),
        Some(Value::Array(members)) => return Ok(members),
        // With `if`, the old form of a set rule, `deny[reason]`, maps each member to true.
        Some(Value::Object(map)) if map.values().all(|value| *value == true) => {
            let member = |(key, _): (String, _)| match &*key {
                "true" => Value::Bool(true),
                _ => Value::String(key),
            };
            return Ok(map.into_iter().map(member).collect());
        }
        Some(Value::Object(_)) => "an object",
        Some(Value::String(_)) => "a string",
        Some(Value::Number(_)) => "a number",
        Some(Value::Null) => "null",
    };
    Err(format!("`{rule}` is {kind}; make it true, false or a set"))
}

/// A reason or an error may quote an input of any length.
pub(super) fn shortened(mut text: String) -> String {
    if text.len() > LONGEST_TEXT {
        text.truncate(text.floor_char_boundary(LONGEST_TEXT));
        text.push('…');
    }
    text
}
