//! Loads a policy's text, in whichever version of Rego it is written, and evaluates it.

use std::num::NonZero;

use launch::text_file;
use regorus::{
    Engine, PolicyLengthConfig, Value,
    unstable::{Module, Ref},
};

use super::{
    FILE, error,
    holding::{self, RULES},
    lint, locate,
    rego::Program,
    syntax,
};
use crate::policy::engine::wire::{Problem, Rules};

/// There is a program unless one of the problems is an error.
pub(super) fn load(text: &str) -> (Option<Program>, Vec<Problem>) {
    let module = match parse(text) {
        Ok(module) => module,
        Err(problem) => return (None, vec![problem]),
    };
    let mut problems = lint::check(&module);
    if !(module.policy.iter()).any(|rule| RULES.contains(&syntax::root(rule))) {
        problems.push(error("it has no rule named allow, ask or deny"));
    }
    let mut loaded = None;
    if !problems.iter().any(Problem::is_error) {
        match Program::compile(&module, &RULES) {
            Ok(program) => loaded = Some(program),
            Err(errors) => problems.extend(errors),
        }
    }
    problems.sort();
    (loaded, problems)
}

pub(super) fn may_deny_reads(program: &Program) -> bool {
    program.may_hold("deny", "read_file", &["path", "risk", "sandbox"])
}

pub(super) fn evaluate(program: &Program, input: &str) -> Result<Rules, String> {
    let input = Value::from_json_str(input).map_err(locate);
    let values = (input.and_then(|input| program.evaluate(input))).map_err(|problem| {
        let Problem { line, message, .. } = problem;
        line.map_or(message.clone(), |line| format!("line {line}: {message}"))
    })?;
    let mut document = serde_json::Map::new();
    for (rule, value) in values {
        let value = serde_json::to_value(value).map_err(|error| error.to_string())?;
        document.insert(rule.into(), value);
    }
    holding::read(document)
}

fn parse(text: &str) -> Result<Ref<Module>, Problem> {
    if text.trim().is_empty() {
        return Err(error("it is empty"));
    }
    let new = match parse_as(text, false) {
        Ok(module) => return Ok(module),
        Err(problem) => problem,
    };
    match parse_as(text, true) {
        // To the old syntax, `allow if { .. }` is an `allow` with no condition and a rule `if`.
        Ok(module) => match lint::has_keyword_as_rule(&module) {
            true => Err(new),
            false => Ok(module),
        },
        // The version that it is written in gets further.
        Err(old) if (old.line, old.column) > (new.line, new.column) => Err(old),
        Err(_) => Err(new),
    }
}

fn parse_as(text: &str, is_old: bool) -> Result<Ref<Module>, Problem> {
    let mut engine = Engine::new();
    engine.set_rego_v0(is_old);
    // The file's size is limit enough: a generated list may be one long line.
    let most = NonZero::new(text_file::MAX_BYTES as u32 * 4).unwrap_or(NonZero::<u32>::MAX);
    let length = most.try_into().unwrap_or(NonZero::<usize>::MAX);
    engine.set_policy_length_config(PolicyLengthConfig {
        max_col: most,
        max_file_bytes: length,
        max_lines: length,
    });
    let added = engine.add_policy(FILE.into(), text.into());
    added.map_err(locate)?;
    Ok(engine.get_modules()[0].clone())
}
