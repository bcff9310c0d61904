//! `hutch ps`: this user's live sandboxes.

use std::time::Duration;

use launch::Result;

use super::{print, print_json, say};
use crate::control::{self, Info, Reply, Request};

/// A supervisor that was stopped with Ctrl-Z never answers.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(super) fn main(arguments: &Arguments) -> Result<u8> {
    let mut sandboxes = Vec::new();
    for id in control::live_ids()? {
        // One that can't be connected to has ended since the listing, or was never ours.
        match control::connect(&id).map(|mut it| it.call(&Request::Info, Some(PATIENCE))) {
            Ok(Ok(Reply::Info(info))) => sandboxes.push(*info),
            Ok(_) if control::connect(&id).is_ok() => {
                say(format_args!("sandbox {id} does not answer"))
            }
            _ => {}
        }
    }
    sandboxes.sort_by(|a, b| b.age_ms.total_cmp(&a.age_ms));
    match arguments.json {
        true => print_json(&serde_json::json!(sandboxes))?,
        false => print(&table(&sandboxes))?,
    }
    Ok(0)
}

fn table(sandboxes: &[Info]) -> String {
    let header = ["ID", "MEMORY", "CPU", "AGE", "COMMANDS", "NAME"].map(String::from);
    let rows = sandboxes.iter().map(|info| {
        [
            info.id.clone(),
            format!("{:.1}M", info.memory_bytes as f64 / f64::from(1 << 20)),
            format!("{:.2}s", info.cpu_ms / 1000.0),
            age((info.age_ms / 1000.0) as u64),
            info.commands.to_string(),
            info.name.clone().unwrap_or("-".into()),
        ]
    });
    let line = |[id, memory, cpu, age, commands, name]: [String; 6]| {
        format!("{id:<12}{memory:>10}{cpu:>10}{age:>9}{commands:>10}  {name}\n")
    };
    [header].into_iter().chain(rows).map(line).collect()
}

fn age(seconds: u64) -> String {
    match seconds {
        0..60 => format!("{seconds}s"),
        60..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        _ => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
    }
}
