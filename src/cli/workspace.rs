//! `hutch workspace`: review, keep or drop the changes that runs made to `--cow` folders.

use std::{io, path::PathBuf};

use launch::Result;

use super::{apply, print, print_json, say};
use crate::files::workspace::{
    Listed, Workspace, access,
    diff::{self, Format, Style, escaped},
    gain_rights, list,
};

#[derive(clap::Subcommand)]
pub(super) enum Job {
    /// List your workspaces
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show how a workspace differs from the host
    Diff(Diff),
    /// Write a workspace's changes to the host
    Apply(apply::Arguments),
    /// Drop a workspace, with its changes and snapshots
    Discard {
        /// The workspace
        name: String,
    },
    /// Mark a workspace's present state
    Snapshot(Tagged),
    /// Put a workspace back to a marked state
    Rollback(Tagged),
    /// Drop a snapshot
    Forget(Tagged),
    #[command(name = access::SUBCOMMAND, hide = true)]
    CopyAccess,
}

#[derive(clap::Args)]
pub(super) struct Diff {
    /// The workspace
    name: String,
    /// Show only these, each absolute or relative to the --cow folder
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Print a patch for "git apply"
    #[arg(long, conflicts_with = "json")]
    patch: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Leave out what git ignores on the host
    #[arg(long)]
    skip_ignored: bool,
}

#[derive(clap::Args)]
pub(super) struct Tagged {
    /// The workspace
    name: String,
    /// The snapshot's name
    tag: String,
}

pub(super) fn main(job: Job) -> Result<u8> {
    match job {
        Job::List { json } => show_list(json)?,
        Job::Diff(arguments) => show_diff(&arguments)?,
        Job::Apply(arguments) => apply::main(&arguments)?,
        Job::Discard { name } => Workspace::open(&name)?.discard()?,
        Job::Snapshot(Tagged { name, tag }) => copying(&name, |it| it.snapshot(&tag))?,
        Job::Rollback(Tagged { name, tag }) => copying(&name, |it| it.rollback(&tag))?,
        Job::Forget(Tagged { name, tag }) => open_with_rights(&name)?.forget(&tag)?,
        Job::CopyAccess => access::serve()?,
    }
    Ok(0)
}

fn open_with_rights(name: &str) -> Result<Workspace> {
    let workspace = Workspace::open(name)?;
    gain_rights()?;
    Ok(workspace)
}

fn copying(name: &str, work: impl FnOnce(Workspace) -> Result<()>) -> Result<()> {
    let _helper = access::Helper::start()?;
    work(open_with_rights(name)?)
}

fn show_diff(arguments: &Diff) -> Result<()> {
    let format = match (arguments.patch, arguments.json) {
        (true, _) => Format::Patch,
        (_, true) => Format::Json,
        _ => Format::Summary,
    };
    let (name, mut out, mut workspace) = (&arguments.name, io::stdout(), None);
    let in_use = Workspace::layers_if_in_use(name)?;
    let options = diff::Options {
        format,
        style: Style::of(&out),
        skip_ignored: arguments.skip_ignored,
        is_changing: in_use.is_some(),
    };
    let layers = match in_use {
        Some(layers) => gain_rights().map(|()| layers)?,
        None => workspace.insert(open_with_rights(name)?).layers()?,
    };
    let mut warnings = diff::write(&layers, &arguments.paths, options, &mut out)?;
    warnings.extend(options.is_changing.then(|| {
        format!("workspace {name} is in use, so a file may be half written, and more may change")
    }));
    warnings.iter().for_each(say);
    Ok(())
}

fn show_list(json: bool) -> Result<()> {
    // Without them, a size may show as unknown.
    let _ = gain_rights();
    let workspaces = list()?;
    if json {
        return print_json(&serde_json::json!(workspaces));
    }
    workspaces.iter().flat_map(|it| &it.error).for_each(say);
    print(&table(&workspaces))
}

fn table(workspaces: &[Listed]) -> String {
    let joined = |items: &[String]| match items {
        [] => "-".into(),
        _ => escaped(items.join(", ")),
    };
    let mut rows = vec![["NAME", "SIZE", "IN USE", "SNAPSHOTS", "FOLDERS"].map(String::from)];
    rows.extend(workspaces.iter().map(|it| {
        let size = |bytes| format!("{:.1}M", bytes as f64 / f64::from(1 << 20));
        [
            it.name.clone(),
            it.size_bytes.map_or("?".into(), size),
            if it.in_use { "yes" } else { "no" }.into(),
            joined(&it.snapshots),
            joined(&it.folders),
        ]
    }));
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let (names, sizes, tags) = (width(0), width(1), width(3));
    let line = |[name, size, in_use, snapshots, folders]: &[String; 5]| {
        format!("{name:<names$}  {size:>sizes$}  {in_use:<6}  {snapshots:<tags$}  {folders}\n")
    };
    rows.iter().map(line).collect()
}
