//! `hutch workspace apply`: writes a workspace's changes to the host, and tells what stayed behind.

use std::{
    collections::BTreeSet,
    env,
    path::{Component, Path, PathBuf},
    time::Instant,
};

use launch::{
    Error, Outcome, Result, Status, milliseconds, plan,
    spec::{Spec, Variable},
};

use super::{print, print_json, say};
use crate::{
    events::{bus::EventBus, labels},
    files::workspace::{
        Layer, Workspace, access,
        apply::{self, Verdicts},
        gain_rights,
    },
    policy::{Authorizer, PolicyFile, judge_changes},
};

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Print what was applied, withheld and in conflict as JSON
    #[arg(long)]
    json: bool,

    /// Leave what git ignores on the host in the workspace
    #[arg(long)]
    skip_ignored: bool,

    /// Apply only the changes that this Rego policy allows: a file, or the URL of an OPA server
    #[arg(long, value_name = "FILE_OR_URL")]
    policy: Option<PathBuf>,

    /// Append the apply to this audit log
    #[arg(long, value_name = "FILE")]
    audit: Option<PathBuf>,

    /// Your context, for the policy and the audit log
    #[arg(long, value_name = "KEY=VALUE")]
    label: Vec<Variable>,

    /// The workspace's name
    name: String,

    /// Apply only the changes at and below these paths
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
}

impl Arguments {
    fn options(&self) -> apply::Options<'static> {
        apply::Options {
            skip_ignored: self.skip_ignored,
            ..Default::default()
        }
    }
}

pub(super) fn main(arguments: &Arguments) -> Result<()> {
    let spec = Spec {
        workspace: Some(arguments.name.clone()),
        audit: arguments.audit.clone(),
        label: arguments.label.clone(),
        ..Spec::default()
    };
    labels(&spec)?;
    let (id, started) = (plan::new_id()?, Instant::now());
    let argv = ["hutch", "workspace", "apply", &arguments.name].map(Into::into);
    let bus = EventBus::open(&id, &spec, &argv)?;
    let result = (bus.begin_on_host()).and_then(|()| write(arguments, &id, &bus));
    let mut outcome = Outcome::new(id, Status::Exited);
    let exit_status = result.as_ref().map_or_else(Error::exit_status, |()| 0);
    outcome.exit_code = Some(exit_status.into());
    outcome.error = result.as_ref().err().map(Error::to_string);
    outcome.wall_ms = milliseconds(started.elapsed());
    bus.end(&mut outcome);
    result.and(outcome.error.map_or(Ok(()), |why| Err(Error::setup(why))))
}

fn write(arguments: &Arguments, id: &str, bus: &EventBus) -> Result<()> {
    let name = &arguments.name;
    let _helper = access::Helper::start()?;
    let workspace = Workspace::open(name)?;
    let locate = |path: &PathBuf| locate(path, &workspace.sources);
    let chosen: Vec<_> = arguments.paths.iter().map(locate).collect();
    gain_rights()?;
    let layers = workspace.layers()?;
    let verdicts = judge(arguments, id, bus, &layers, &chosen)?;
    if verdicts.is_none() {
        workspace.refuse_unjudged()?;
    }
    let options = apply::Options {
        verdicts: verdicts.as_ref(),
        ..arguments.options()
    };
    let report = bus.apply(&chosen, || apply::attempt(&layers, &chosen, options))?;
    if arguments.json {
        print_json(&report)?;
    }
    for kept in &report.kept {
        say(format_args!("kept {kept}"));
    }
    for conflict in &report.conflicts {
        say(format_args!("conflict: {conflict}"));
    }
    if !report.conflicts.is_empty() {
        return Err(Error::invalid(format!(
            "nothing was applied; apply other paths with \"hutch workspace apply {name} PATH...\", \
             or drop the changes with \"hutch workspace discard {name}\""
        )));
    }
    if !arguments.json {
        for withheld in &report.withheld {
            say(format_args!("withheld {withheld}"));
        }
        print(&match report.applied.len() {
            1 => "applied 1 change\n".into(),
            count => format!("applied {count} changes\n"),
        })?;
    }
    Ok(())
}

/// What the policy, if one is given, says of the changes. The caller approves one that it would
/// hold by naming it.
fn judge(
    arguments: &Arguments,
    id: &str,
    bus: &EventBus,
    layers: &[Layer],
    chosen: &[PathBuf],
) -> Result<Option<Verdicts>> {
    let mut spec = Spec::default();
    (spec.policy, spec.label) = (arguments.policy.clone(), arguments.label.clone());
    let authorizer = Authorizer::new(id, &spec, bus)?;
    let Some((authorizer, source)) = authorizer.zip(spec.policy) else {
        return Ok(None);
    };
    let named: BTreeSet<_> = (layers.iter())
        .flat_map(|layer| chosen.iter().map(|path| layer.source.join(path)))
        .collect();
    let settle = |path: &PathBuf, _| match named.contains(path) {
        true => Ok(()),
        false => Err("the policy asks for approval; name it to apply it".into()),
    };
    let file = PolicyFile::at(&source)?;
    let changed = apply::foresee(layers, chosen, arguments.options())?;
    let verdicts = judge_changes(&authorizer, file.as_ref(), changed, settle);
    Ok(Some(verdicts))
}

/// Reads `path` from the working folder if that leads into one of `sources`. The host need not
/// have it, so no link is resolved.
fn locate(path: &Path, sources: &[PathBuf]) -> PathBuf {
    let mut whole = env::current_dir().unwrap_or_default();
    for part in path.components() {
        match part {
            Component::ParentDir => drop(whole.pop()),
            Component::CurDir => {}
            part => whole.push(part),
        }
    }
    match sources.iter().any(|source| whole.starts_with(source)) {
        true => whole,
        false => path.into(),
    }
}
