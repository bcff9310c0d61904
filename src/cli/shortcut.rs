//! Reads the commonest `hutch run` lines without clap, whose parser takes a twentieth of a launch
//! to build. Anything else, and anything wrong, is left to clap in `hutch-services`.

use std::ffi::OsString;

use clap::ValueEnum;

use crate::spec::{Layer, Spec};

/// The options and the command, if `words` are plain enough.
pub(super) fn read(mut words: &[OsString]) -> Option<(Spec, Vec<OsString>)> {
    let is_plain = |word: &OsString| !matches!(word.as_encoded_bytes(), [] | [b'-' | b'~', ..]);
    let mut spec = Spec::default();
    loop {
        match words {
            [dashes, command @ ..] if dashes == "--" && !command.is_empty() => {
                return Some((spec, command.into()));
            }
            [program, ..] if is_plain(program) => return Some((spec, words.into())),
            [flag, value, rest @ ..] if is_plain(value) => {
                let text = value.to_str()?;
                match flag.to_str()? {
                    "--ro" => spec.ro.push(value.clone().into()),
                    "--rw" => spec.rw.push(value.clone().into()),
                    "--cow" => spec.cow.push(value.clone().into()),
                    "--workspace" if spec.workspace.is_none() => spec.workspace = Some(text.into()),
                    "--without" if text != "namespaces" => {
                        spec.without.push(Layer::from_str(text, false).ok()?)
                    }
                    "--memory" if spec.memory.is_none() => spec.memory = Some(text.parse().ok()?),
                    "--timeout" if spec.timeout.is_none() => {
                        spec.timeout = Some(text.parse().ok()?)
                    }
                    _ => return None,
                }
                words = rest;
            }
            _ => return None,
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::{
        super::{Cli, Job},
        *,
    };

    #[test]
    fn every_line_that_it_takes_means_the_same_to_clap() {
        let vocabulary = [
            "--",
            "--ro",
            "--rw",
            "--cow",
            "--workspace",
            "--without",
            "--memory",
            "--timeout",
            "cgroup",
            "5m",
            "a:/b",
            "",
            "-x",
        ];
        let mut taken = 0;
        for number in 0..vocabulary.len().pow(4) {
            let word =
                |place: u32| vocabulary[number / vocabulary.len().pow(place) % vocabulary.len()];
            let line: Vec<OsString> = ["hutch", "run"]
                .into_iter()
                .chain((0..4).map(word))
                .chain(["true"])
                .map(Into::into)
                .collect();
            if let Some((spec, command)) = read(&line[2..]) {
                let Ok(Job::Run(clap)) = Cli::try_parse_from(&line).map(|cli| cli.job) else {
                    panic!("clap refuses {line:?}");
                };
                assert_eq!(
                    format!("{spec:?} {command:?}"),
                    format!("{:?} {:?}", clap.spec, clap.command),
                    "{line:?}"
                );
                taken += 1;
            }
        }
        assert!(taken > 1000);
    }
}
