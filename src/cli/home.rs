//! `hutch home`: list and remove the home folders that `--home` keeps.

use launch::{Result, spec::Span};

use super::{print, print_json, say};
use crate::files::{
    home::{self, Listed},
    workspace::gain_rights,
};

#[derive(clap::Subcommand)]
pub(super) enum Job {
    /// List your kept homes
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Delete a home with all its files
    Discard {
        /// The home
        name: String,
    },
    /// Delete the homes that no sandbox has used for a while, and print their names
    Prune {
        /// How long a home must have been unused, such as 30d
        #[arg(long, value_name = "DURATION")]
        older_than: Span,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

pub(super) fn main(job: Job) -> Result<u8> {
    // Without them, a folder that a sandbox has locked can be removed, but not looked into.
    let _ = gain_rights();
    match job {
        Job::List { json: true } => print_json(&home::list()?),
        Job::List { json: false } => {
            let homes = home::list()?;
            homes.iter().flat_map(|it| &it.error).for_each(say);
            print(&table(&homes))
        }
        Job::Discard { name } => home::discard(&name),
        Job::Prune { older_than, json } => {
            let (names, errors) = home::prune(older_than.0)?;
            errors.iter().for_each(say);
            match json {
                true => print_json(&names)?,
                false => print(&String::from_iter(names.into_iter().map(|it| it + "\n")))?,
            };
            return Ok(if errors.is_empty() { 0 } else { 125 });
        }
    }
    .map(|()| 0)
}

fn table(homes: &[Listed]) -> String {
    let width = homes.iter().map(|it| it.name.len()).fold(4, usize::max);
    let line = |name: &str, size: &str, used: &str| format!("{name:<width$}  {size:>8}  {used}\n");
    let row = |home: &Listed| {
        let size = |bytes| format!("{:.1}M", bytes as f64 / f64::from(1 << 20));
        let used = match home.idle_seconds {
            _ if home.in_use => "in use".into(),
            Some(seconds @ ..60) => format!("{seconds}s ago"),
            Some(seconds @ ..3600) => format!("{}m ago", seconds / 60),
            Some(seconds @ ..86400) => format!("{}h ago", seconds / 3600),
            Some(seconds) => format!("{}d ago", seconds / 86400),
            None => "?".into(),
        };
        line(&home.name, &home.size_bytes.map_or("?".into(), size), &used)
    };
    line("NAME", "SIZE", "LAST USED") + &String::from_iter(homes.iter().map(row))
}
