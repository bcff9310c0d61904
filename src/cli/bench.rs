//! `hutch bench`: what each layer adds to a command's time on this host.

use std::{
    ffi::OsString,
    process::{Command, Stdio},
    time::Instant,
};

use launch::{
    Cannot, Error, Result, milliseconds, plan,
    spec::{Layer, Spec},
};
use serde::Serialize;
use serde_json::json;

use super::{hand_over, print, print_json};
use crate::sandbox::Prepared;

const WARM_UP_ROUNDS: u32 = 3;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// How often to run each variant
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..=100_000))]
    runs: u32,

    /// Print JSON
    #[arg(long)]
    json: bool,

    /// The command to time. It also runs outside the sandbox, so you must trust it
    #[arg(trailing_var_arg = true, default_value = "/bin/true")]
    command: Vec<OsString>,
}

/// One layer, on top of those before it.
#[derive(Default, Serialize)]
struct Row {
    layer: &'static str,
    median_ms: Option<f64>,
    added_ms: Option<f64>,
    /// Why this host can't measure it.
    unavailable: Option<String>,
    #[serde(skip)]
    command: Option<Command>,
    #[serde(skip)]
    times: Vec<f64>,
}

pub(super) fn main(arguments: &Arguments) -> Result<u8> {
    let mut rows = variants(&arguments.command)?;
    // Interleaving spreads the machine's noise evenly over the variants.
    for round in 0..WARM_UP_ROUNDS + arguments.runs {
        for row in &mut rows {
            if let Some(command) = &mut row.command {
                let time = time_once(command, row.layer)?;
                row.times.extend((round >= WARM_UP_ROUNDS).then_some(time));
            }
        }
    }
    let mut before = None;
    for row in rows.iter_mut().filter(|row| !row.times.is_empty()) {
        row.times.sort_unstable_by(f64::total_cmp);
        let median = row.times[row.times.len() / 2];
        row.median_ms = Some(median);
        row.added_ms = before.replace(median).map(|before| median - before);
    }
    match arguments.json {
        true => print_json(&json!({"version": 1, "runs": arguments.runs, "layers": rows}))?,
        false => print(&table(&rows, arguments.runs))?,
    }
    Ok(0)
}

fn variants(argv: &[OsString]) -> Result<Vec<Row>> {
    let row = |layer, command| Row {
        layer,
        command,
        ..Row::default()
    };
    let mut bare = Command::new(&argv[0]);
    bare.args(&argv[1..]);
    let mut rows = vec![row("bare", Some(bare))];

    let hutch = hand_over::sibling("hutch")?;
    if !hutch.is_file() {
        return Err(Error::setup(format!(
            "this measures {}, which is missing; install it beside hutch-services",
            hutch.display()
        )));
    }
    let layers = [
        ("landlock", Layer::Landlock),
        ("seccomp", Layer::Seccomp),
        ("cgroup", Layer::Cgroup),
    ];
    let sandboxed = |without: &[(&str, Layer)]| {
        let mut command = Command::new(&hutch);
        command.args(["run", "--quiet"]);
        command.args(without.iter().flat_map(|(name, _)| ["--without", name]));
        command.arg("--").args(argv);
        command
    };
    let mut without = layers.to_vec();
    rows.push(row("namespaces", Some(sandboxed(&without))));
    for (name, layer) in layers {
        let mut rest = without.clone();
        rest.retain(|&(_, other)| other != layer);
        let mut spec = Spec::default();
        spec.without.extend(rest.iter().map(|&(_, layer)| layer));
        // A default limit that can't be enforced shows up as a warning.
        let obstacle = match Prepared::new(plan::new_id()?, &spec, argv, &Default::default()) {
            Ok(prepared) => prepared.plan.warnings.first().cloned(),
            Err(error) => Some(error.to_string()),
        };
        let mut row = row(name, obstacle.is_none().then(|| sandboxed(&rest)));
        if obstacle.is_none() {
            without = rest;
        }
        row.unavailable = obstacle;
        rows.push(row);
    }
    Ok(rows)
}

fn time_once(command: &mut Command, layer: &str) -> Result<f64> {
    let start = Instant::now();
    let status = command.stdin(Stdio::null()).stdout(Stdio::null()).status();
    let time = milliseconds(start.elapsed());
    match status.cannot(format_args!("run {}", command.get_program().display()))? {
        status if status.success() => Ok(time),
        status => Err(Error::setup(format!(
            "the command failed in the {layer} variant ({status}); choose one that succeeds with no grants"
        ))),
    }
}

fn table(rows: &[Row], runs: u32) -> String {
    let mut text = format!("{:<14}{:>12}{:>12}\n", "layer", "median", "added");
    for row in rows {
        let plus = if row.layer == "bare" { "" } else { "+ " };
        let layer = format!("{plus}{}", row.layer);
        let obstacle = row.unavailable.as_deref().unwrap_or_default();
        let figures = match (row.median_ms, row.added_ms) {
            (Some(median), Some(added)) => format!("{median:>9.2} ms{added:>+9.2} ms"),
            (Some(median), None) => format!("{median:>9.2} ms"),
            _ => format!("not measured: {obstacle}"),
        };
        text.push_str(&format!("{layer:<14}{figures}\n"));
    }
    text + &format!(
        "\nWhole-process times of {runs} interleaved runs. Each row includes those above it.\n"
    )
}
