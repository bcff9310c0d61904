//! What must hold for any command line.

use std::{
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
};

use clap::Parser;

use super::{Cli, Job, run};

/// Takes a word on each line, and says whether they make a command line.
pub fn options(bytes: &[u8]) -> bool {
    let words = bytes.split(|byte| b"\n\0".contains(byte));
    let words = words.map(|word| OsStr::from_bytes(word).into());
    let line: Vec<OsString> = ["hutch".into()].into_iter().chain(words).collect();
    let parsed = Cli::try_parse_from(&line).map(|cli| cli.job);
    if line[1] == "run" {
        let meaning = |it: &run::Arguments| {
            let variables = [it.spec.env.clone(), it.spec.label.clone()];
            (format!("{:?}", it.spec), variables, it.command.clone())
        };
        let with_all_flags = match &parsed {
            Ok(Job::Run(arguments)) => Some(meaning(arguments)),
            _ => None,
        };
        let with_named_flags = run::parse_named_flags(&line[1..]).ok();
        assert_eq!(with_named_flags.as_ref().map(meaning), with_all_flags);
    }
    parsed.is_ok()
}
