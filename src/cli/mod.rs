//! The `hutch` command: parses the command line and hands over to one file for each subcommand.

mod bench;
mod report;
mod run;
mod signals;

use std::{
    fmt::Display,
    io::{self, Write},
};

use clap::{Parser, Subcommand};

use crate::error::{Cannot, Result};

/// A sandbox for code that AI agents write
#[derive(Parser)]
#[command(name = "hutch", version, after_help = run::EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    job: Job,
}

#[derive(Subcommand)]
enum Job {
    /// Run a command in a disposable sandbox
    Run(Box<run::Arguments>),
    /// Measure what each layer costs on this host
    Bench(bench::Arguments),
}

/// Runs the `hutch` command, and returns its exit status.
pub fn main() -> u8 {
    let job = match Cli::try_parse() {
        Ok(cli) => cli.job,
        Err(error) => return usage(&error),
    };
    let result = match job {
        Job::Run(arguments) => run::main(*arguments),
        Job::Bench(arguments) => bench::main(&arguments),
    };
    result.unwrap_or_else(|error| {
        say(&error);
        error.exit_status()
    })
}

fn usage(error: &clap::Error) -> u8 {
    let text = error.to_string();
    if !error.use_stderr() {
        return print(&text).map_or(125, |()| 0);
    }
    let text = text
        .strip_prefix("error: ")
        .map_or_else(|| format!("name a command\n\n{text}"), Into::into);
    let _ = io::stderr().write_all(format!("hutch: {text}").as_bytes());
    125
}

/// Prints one line of hutch's own on standard error. Paths may come from a sandbox, so control
/// characters are spelled out.
fn say(message: impl Display) {
    let mut line = String::from("hutch: ");
    for character in message.to_string().chars() {
        match character.is_control() {
            true => line.extend(character.escape_default()),
            false => line.push(character),
        }
    }
    line.push('\n');
    let _ = io::stderr().write_all(line.as_bytes());
}

fn print(text: &str) -> Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.cannot("write to standard output"),
    }
}
