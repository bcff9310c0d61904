//! Finds the least options that repeat the runs in a log. The workload chose the paths and hosts in
//! there, so they only ever select among what the logged options allowed.

mod config;
mod grants;
mod requests;
mod run;
mod uses;

use std::{collections::BTreeMap, path::Path};

use launch::{Error, Result, is_among};
use serde_json::{Value, json};

pub(crate) use self::config::Config;
use self::{grants::Entry, run::LoggedRun};
use crate::events::{
    Event,
    log::{reader::Reader, verify::verify},
};

/// Lists to which each sandbox adds.
const JOINED: [&str; 3] = ["toolchain", "env", "allow_private"];
/// These are worked out anew, or would let a run reach more than it did, or belong to the log.
const NOT_COPIED: &str = "ro rw cow hide cwd preset allow_net allow_http secret ask audit_files";

pub(crate) fn learn(log: &Path, warnings: &mut Vec<String>) -> Result<Config> {
    if let Some(note) = verify(log, &[], None)?.tampered.first.first() {
        return Err(Error::invalid(format!(
            "{0} is broken at line {1}: {2}; see hutch audit verify {0}",
            log.display(),
            note.line.unwrap_or_default(),
            note.problem
        )));
    }
    let runs = read(log, warnings)?;
    if runs.is_empty() {
        return Err(Error::invalid(format!(
            "{} records no sandbox; make a log with hutch run --audit FILE --audit-files",
            log.display()
        )));
    }
    let entries = grants::least(&runs)?;
    let mut config = Config::default();
    for entry in &entries {
        config.add(entry.kind.key(), entry.grant().spelled());
    }
    let mut settings = Vec::new();
    for run in &runs {
        let hidden = run.uses.hidden.iter();
        for path in hidden.filter(|it| grants::shows(&entries, it)) {
            config.add("hide", json!(path));
        }
        for host in &run.hosts {
            config.add("allow_net", json!(host));
        }
        let rules = run.requests.rules();
        rules
            .iter()
            .for_each(|it| config.add("allow_http", json!(it)));
        (run.requests.secrets.iter()).for_each(|it| config.add("secret", json!(it)));
        let mut own: BTreeMap<_, _> = run.options.clone().into_iter().collect();
        own.retain(|key, _| !is_among(NOT_COPIED, key.as_bytes()));
        own.extend(working_folder(run, &entries, warnings).map(|it| ("cwd".into(), it)));
        if rules.is_empty() {
            own.remove("max_requests");
        }
        if run.hosts.is_empty() && rules.is_empty() {
            own.remove("allow_private");
        }
        for key in JOINED {
            let items = own.remove(key).unwrap_or_default();
            (items.as_array().into_iter().flatten()).for_each(|it| config.add(key, it.clone()));
        }
        settings.push(own);
    }
    settle(&settings, &mut config, warnings);
    Ok(config)
}

fn read(log: &Path, warnings: &mut Vec<String>) -> Result<Vec<LoggedRun>> {
    let (mut runs, mut places) = (Vec::new(), BTreeMap::new());
    let mut reader = Reader::open(log)?;
    while let Some(line) = reader.next_line()? {
        let Ok(record) = line.record()? else { continue };
        match record.event {
            // Work on the host, such as an apply, had no sandbox.
            Event::Start { enforced, .. } if enforced.is_null() => {}
            Event::Start { options, cwd, .. } => {
                let is_cut = record.cut.iter().any(|field| field == "options");
                let options = if is_cut { Value::Null } else { options };
                places.insert(record.sandbox.clone(), runs.len());
                runs.push(LoggedRun::new(record.sandbox, options, cwd, log, warnings)?);
            }
            event => {
                if let Some(&place) = places.get(&record.sandbox) {
                    runs[place].note(event);
                }
            }
        }
    }
    warnings.extend(runs.iter_mut().flat_map(LoggedRun::conclude));
    Ok(runs)
}

/// A granted folder is only there if it leads to what was used.
fn working_folder(run: &LoggedRun, entries: &[Entry], warnings: &mut Vec<String>) -> Option<Value> {
    let cwd = &run.cwd;
    if run.uses.holder(cwd).is_none() {
        return run.options.get("cwd").cloned();
    }
    if (entries.iter()).any(|it| it.dest.starts_with(cwd) || cwd.starts_with(&it.dest)) {
        return Some(json!(cwd));
    }
    warnings.push(format!(
        "sandbox {} used nothing in its working folder {}, so the config leaves that out",
        run.id,
        cwd.display()
    ));
    None
}

/// Where sandboxes differ in a setting, the first that has it wins. A layer is only left out if all
/// of them ran without it.
fn settle(settings: &[BTreeMap<String, Value>], config: &mut Config, warnings: &mut Vec<String>) {
    let firsts: BTreeMap<_, _> = settings.iter().rev().flatten().collect();
    for (key, value) in firsts {
        if settings.iter().all(|own| own.get(key) == Some(value)) {
            config.set(key, value.clone());
        } else if key == "without" {
            warnings.push("the sandboxes differ in without, so the config has every layer".into());
        } else {
            warnings.push(format!(
                "the sandboxes differ in {key}; the config has {value}"
            ));
            config.set(key, value.clone());
        }
    }
}
