//! The profile file format. Whatever would not do what it seems to say is refused, with its place:
//! a filter that is quietly weaker than its text is worse than an error.

use std::{collections::HashMap, fmt};

use seccompiler::{SeccompAction, SeccompCmpArgLen, SeccompCmpOp, sock_filter};
use serde::{Deserialize, Deserializer, de};

use super::{
    compiler::{self, Condition, Rule},
    syscall::{Arch, Syscall},
};

/// The names of the profiles that are built in.
pub const SHIPPED: [&str; 3] = ["default", "strict", "debug"];

pub const SHIPPED_TEXTS: [&str; SHIPPED.len()] = [
    include_str!("profiles/default.json"),
    include_str!("profiles/strict.json"),
    include_str!("profiles/debug.json"),
];

const VERSION: u64 = 1;

/// Bounds the compiler's recursion.
const MAX_CONDITIONS: usize = 32;

/// What a call without a rule gets. Programs fall back from it as they do on an older kernel.
const ENOSYS: u32 = 38;

/// The numbers are the same on both architectures.
const ERRNOS: [(&str, u32); 11] = [
    ("EPERM", 1),
    ("ENOENT", 2),
    ("EAGAIN", 11),
    ("EACCES", 13),
    ("EINVAL", 22),
    ("ENOTTY", 25),
    ("EROFS", 30),
    ("ENOSYS", ENOSYS),
    ("EPROTONOSUPPORT", 93),
    ("EOPNOTSUPP", 95),
    ("EAFNOSUPPORT", 97),
];

/// Read first, so that a file in another format is not reported key by key.
#[derive(Deserialize)]
#[serde(expecting = "an object with \"version\" and \"groups\"")]
struct Header {
    version: Option<u64>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Profile {
    #[serde(rename = "version")]
    _version: u64,
    #[serde(rename = "description")]
    _description: Option<String>,
    extends: Option<String>,
    groups: Vec<Group>,
}

#[derive(Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "a group with \"reason\" and \"action\""
)]
struct Group {
    reason: String,
    action: Action,
    #[serde(default)]
    syscalls: Vec<Syscall>,
    #[serde(default)]
    rules: Vec<WrittenRule>,
}

#[derive(Deserialize, Clone, Copy)]
#[serde(rename_all = "snake_case")]
enum Action {
    Allow,
    Errno(#[serde(deserialize_with = "errno")] u32),
    KillProcess,
}

/// A rule as seccompiler's JSON writes it; its own type for this is private.
#[derive(Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "a rule with \"syscall\" and \"args\""
)]
struct WrittenRule {
    syscall: Syscall,
    args: Option<Vec<WrittenCondition>>,
    #[serde(rename = "comment")]
    _comment: Option<String>,
}

#[derive(Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "a condition with \"index\", \"type\", \"op\" and \"val\""
)]
struct WrittenCondition {
    index: u8,
    #[serde(rename = "type")]
    width: SeccompCmpArgLen,
    op: SeccompCmpOp,
    val: u64,
    #[serde(rename = "comment")]
    _comment: Option<String>,
}

/// Compiles a profile's text. An error gives the place, the fault and the fix.
pub fn compile(arch: Arch, text: &str) -> Result<Vec<sock_filter>, String> {
    let rules = parse(text)?;
    for (name, purpose) in [
        ("execve", "start the command"),
        ("exit_group", "exit if the command can't be started"),
    ] {
        let of_call = rules.iter().filter(|rule| rule.syscall.name == name);
        let mut allowing =
            of_call.take_while(|rule| rule.action == u32::from(SeccompAction::Allow));
        if !allowing.any(|rule| rule.conditions.is_empty()) {
            return Err(format!(
                "it does not always allow {name}, which hutch needs to {purpose}; \
                 list {name:?} under \"syscalls\" in a group whose action is \"allow\""
            ));
        }
    }
    compiler::compile(arch, &rules, SeccompAction::Errno(ENOSYS).into())
}

/// A profile's own rules in order, then those of the profile that it extends.
pub fn parse(text: &str) -> Result<Vec<Rule>, String> {
    let header: Header = serde_json::from_str(text).map_err(locate)?;
    match header.version {
        Some(VERSION) => {}
        Some(other) => {
            return Err(format!(
                "it has version {other} and this hutch reads version {VERSION}; \
                 correct the version or upgrade hutch"
            ));
        }
        None => {
            return Err(format!(
                "it has no \"version\"; a hutch profile looks like \
                 {{\"version\": {VERSION}, \"extends\": \"default\", \"groups\": []}}"
            ));
        }
    }
    let profile: Profile = serde_json::from_str(text).map_err(locate)?;

    let mut rules = Vec::new();
    let mut settled = HashMap::new();
    for (number, group) in (1..).zip(profile.groups) {
        let place = |why| format!("group {number}: {why}");
        for rule in group.into_rules().map_err(place)? {
            let name = rule.syscall.name;
            match settled.get(name) {
                Some(&(earlier, action)) if action != rule.action => {
                    return Err(format!(
                        "group {number}: its rule for {name} never applies, because group \
                         {earlier} matches every {name} call first; reorder them or remove one"
                    ));
                }
                None if rule.conditions.is_empty() => {
                    settled.insert(name, (number, rule.action));
                }
                _ => {}
            }
            rules.push(rule);
        }
    }
    if let Some(base) = profile.extends {
        let Some(index) = SHIPPED.iter().position(|name| *name == base) else {
            let shipped = SHIPPED.join(", ");
            return Err(format!("\"extends\" names {base:?}; use one of {shipped}"));
        };
        rules.extend(parse(SHIPPED_TEXTS[index])?);
    }
    Ok(rules)
}

/// Moves the place to the front, so that a message ends with its fix.
fn locate(error: serde_json::Error) -> String {
    let (line, column) = (error.line(), error.column());
    let text = error.to_string();
    let fault = text.trim_end_matches(&format!(" at line {line} column {column}"));
    // serde quotes unknown keys as they are, terminal controls included.
    let fault = fault.replace(char::is_control, "\u{fffd}");
    let fix = if error.is_data() {
        ""
    } else {
        "; write plain JSON, with decimal numbers and no comments"
    };
    format!("line {line}, column {column}: {fault}{fix}")
}

impl Group {
    fn into_rules(self) -> Result<Vec<Rule>, String> {
        if self.reason.trim().is_empty() {
            return Err("\"reason\" is empty; say why the group is there".into());
        }
        if self.syscalls.is_empty() && self.rules.is_empty() {
            return Err("it names no system call; add \"syscalls\" or \"rules\"".into());
        }
        let action = u32::from(match self.action {
            Action::Allow => SeccompAction::Allow,
            Action::Errno(errno) => SeccompAction::Errno(errno),
            Action::KillProcess => SeccompAction::KillProcess,
        });
        let rule = |syscall, conditions| Rule {
            syscall,
            conditions,
            action,
        };
        let mut rules = Vec::from_iter(self.syscalls.iter().map(|&call| rule(call, Vec::new())));
        for (number, written) in (1..).zip(self.rules) {
            let syscall = written.syscall;
            let place = |why| format!("rule {number} ({}): {why}", syscall.name);
            rules.push(rule(syscall, written.into_conditions().map_err(place)?));
        }
        Ok(rules)
    }
}

impl WrittenRule {
    fn into_conditions(self) -> Result<Vec<Condition>, String> {
        match self.args {
            None => Ok(Vec::new()),
            Some(args) if (1..=MAX_CONDITIONS).contains(&args.len()) => {
                args.into_iter().map(WrittenCondition::check).collect()
            }
            Some(args) => Err(format!(
                "\"args\" has {} conditions; give 1 to {MAX_CONDITIONS}, \
                 or leave it out to match every call",
                args.len()
            )),
        }
    }
}

impl WrittenCondition {
    fn check(self) -> Result<Condition, String> {
        let (index, width, op, value) = (self.index, self.width, self.op, self.val);
        if index > 5 {
            return Err(format!(
                "there is no argument {index}; use an index from 0 to 5"
            ));
        }
        let mut widest = value;
        if let SeccompCmpOp::MaskedEq(mask) = op {
            if value & !mask != 0 {
                return Err(format!(
                    "the value {value} has bits outside the mask {mask}; clear them or widen the mask"
                ));
            }
            widest = mask;
        }
        if width == SeccompCmpArgLen::Dword && u32::try_from(widest).is_err() {
            return Err(format!(
                "{widest} does not fit a \"dword\"; use \"qword\" if the argument has 64 bits"
            ));
        }
        Ok(Condition {
            index,
            width,
            op,
            value,
        })
    }
}

fn errno<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u32, D::Error> {
    struct NameOrNumber;

    impl de::Visitor<'_> for NameOrNumber {
        type Value = u32;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            let names = ERRNOS.map(|(name, _)| name).join(", ");
            write!(f, "an errno from 1 to 4095 or one of {names}")
        }

        fn visit_u64<E: de::Error>(self, number: u64) -> Result<u32, E> {
            match number {
                1..=4095 => Ok(number as u32),
                _ => Err(E::invalid_value(de::Unexpected::Unsigned(number), &self)),
            }
        }

        fn visit_str<E: de::Error>(self, name: &str) -> Result<u32, E> {
            let known = ERRNOS.iter().find(|(known, _)| *known == name);
            let unknown = || E::invalid_value(de::Unexpected::Str(name), &self);
            known.map(|(_, number)| *number).ok_or_else(unknown)
        }
    }

    deserializer.deserialize_any(NameOrNumber)
}
