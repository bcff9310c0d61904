//! `hutch policy`: checks a policy with the engine that a sandbox would use, or learns a config.

use std::{path::PathBuf, time::Instant};

use launch::{Error, Result, escaped};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::{print, say};
use crate::{
    events::bus::EventBus,
    policy::engine::{self, PolicyEngine, Rules},
};

#[derive(clap::Subcommand)]
pub(super) enum Job {
    /// Find the mistakes in a policy, and try inputs on it
    Check(Check),
    /// Print the least config that repeats the runs in an audit log
    Learn(Learn),
}

#[derive(clap::Args)]
#[command(after_help = r#"Examples:
  hutch policy check agent.rego
  hutch policy check agent.rego --input '{"action": "connect", "host": "pypi.org", "port": 443}'"#)]
pub(super) struct Check {
    /// A Rego file, or with --input the URL of an OPA server
    #[arg(value_name = "FILE")]
    policy: PathBuf,

    /// Show which rules hold for this input; it can be given many times
    #[arg(long, value_name = "JSON", value_parser = object)]
    input: Vec<Map<String, Value>>,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  hutch run --audit run.jsonl --audit-files --rw . --allow-net '*' -- make
  hutch policy learn run.jsonl > least.toml
  hutch run --config least.toml -- make")]
pub(super) struct Learn {
    /// The audit log of a run that you trust, best made with --audit-files
    #[arg(value_name = "FILE")]
    log: PathBuf,

    /// Print JSON, which --config takes too
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Trial {
    #[serde(flatten)]
    rules: Option<Rules>,
    error: Option<String>,
    wall_ms: f64,
}

pub(super) fn main(job: Job) -> Result<u8> {
    match job {
        Job::Check(arguments) => check(&arguments),
        Job::Learn(arguments) => learn(&arguments),
    }
}

fn learn(arguments: &Learn) -> Result<u8> {
    let mut warnings = Vec::new();
    let config = crate::learn::learn(&arguments.log, &mut warnings)?;
    warnings.iter().for_each(say);
    let text = match arguments.json {
        true => config.to_json(),
        false => config.to_toml(),
    };
    print(&text).map(|()| 0)
}

fn object(text: &str) -> Result<Map<String, Value>, String> {
    serde_json::from_str(text).map_err(|error| format!("it is not a JSON object: {error}"))
}

fn check(arguments: &Check) -> Result<u8> {
    let name = engine::shown(&arguments.policy);
    if engine::is_url(&arguments.policy) && arguments.input.is_empty() {
        return Err(Error::invalid(format!(
            "{name} is a server, which can only be tried; add --input"
        )));
    }
    let (bus, warn) = (EventBus::default(), Box::new(|_: &str| {}));
    let (engine, problems) = PolicyEngine::try_start(&arguments.policy, None, bus, warn)?;
    let trials: Vec<_> = (engine.iter())
        .flat_map(|engine| arguments.input.iter().map(|input| try_input(engine, input)))
        .collect();
    let is_ok = engine.is_some() && trials.iter().all(|trial| trial.error.is_none());
    let mut lines = Vec::new();
    if arguments.json {
        lines.push(json!({"ok": is_ok, "problems": problems, "results": trials}).to_string());
    } else {
        lines.extend(problems.iter().map(|problem| problem.in_file(&name)));
        lines.extend(trials.iter().map(Trial::in_words));
        if lines.is_empty() {
            lines.push(format!("{name}: ok"));
        }
    }
    let text: String = lines.iter().map(|line| escaped(line) + "\n").collect();
    print(&text).map(|()| u8::from(!is_ok))
}

fn try_input(engine: &PolicyEngine, input: &Map<String, Value>) -> Trial {
    let began = Instant::now();
    let result = engine.evaluate(input);
    Trial {
        wall_ms: began.elapsed().as_secs_f64() * 1e3,
        error: result.as_ref().err().cloned(),
        rules: result.ok(),
    }
}

impl Trial {
    fn in_words(&self) -> String {
        let Some(rules) = &self.rules else {
            return format!("error: {}", self.error.as_deref().unwrap_or_default());
        };
        let strongest = match rules {
            Rules { deny: true, .. } => "deny",
            Rules { ask: true, .. } => "ask",
            Rules { allow: true, .. } => "allow",
            _ => "no rule holds",
        };
        match &rules.reasons[..] {
            [] => strongest.into(),
            reasons => format!("{strongest}: {}", reasons.join("; ")),
        }
    }
}
