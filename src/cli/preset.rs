//! `hutch preset`: lists and prints the shipped config files.

use launch::Result;
use serde_json::{Value, json};

use super::{print, print_json};
use crate::presets::{self, PRESETS};

#[derive(clap::Subcommand)]
pub(super) enum Job {
    /// List the presets
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print a preset, to read or to copy as a --config file
    Show {
        /// The preset
        name: String,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

pub(super) fn main(job: Job) -> Result<u8> {
    // A preset's first line says what it is for.
    let about = |text: &'static str| text.lines().next().unwrap_or(text).trim_start_matches("# ");
    match job {
        Job::List { json: true } => {
            print_json(&PRESETS.map(|(name, text)| json!({"name": name, "about": about(text)})))
        }
        Job::List { json: false } => print(
            &PRESETS
                .map(|(name, text)| format!("{name:<10}{}\n", about(text)))
                .concat(),
        ),
        Job::Show { name, json: true } => {
            let table = toml::from_str::<Value>(presets::text(&name)?);
            print_json(&table.map_err(|why| launch::Error::setup(why.to_string()))?)
        }
        Job::Show { name, json: false } => print(presets::text(&name)?),
    }
    .map(|()| 0)
}
