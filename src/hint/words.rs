//! Splits a command line, and the scripts in it, well enough for a guess.

use std::{ffi::OsString, path::Path};

/// Enough for any command that a person wrote, and a bound for one that a glob wrote.
pub(super) const MAX_WORDS: usize = 256;

/// The command itself, then each simple command of a script such as that of `sh -c`.
pub(super) fn commands(argv: &[OsString]) -> Vec<Vec<&str>> {
    let words = argv.iter().take(MAX_WORDS).filter_map(|word| word.to_str());
    let mut all = vec![Vec::from_iter(words)];
    let is_script = |pair: &&[OsString]| {
        let flag = pair[0].as_encoded_bytes();
        matches!(flag, [b'-', b'c' | b'e'] | [b'-', b'a'..=b'z', .., b'c'])
    };
    let scripts = argv.windows(2).filter(is_script);
    let scripts = scripts.filter_map(|pair| pair[1].to_str()).take(1);
    let parts = scripts.flat_map(|script| script.split([';', '&', '|', '(', ')', '`', '\n']));
    let mut left = MAX_WORDS;
    for part in parts.take(MAX_WORDS) {
        let words = part.split([' ', '\t', '"', '\'', ',', '<']);
        let words = words.filter(|word| !word.is_empty()).take(left);
        let words = Vec::from_iter(words);
        left -= words.len();
        all.push(words);
    }
    all
}

/// The name of the program that a simple command runs, and its arguments.
pub(super) fn program<'a>(command: &'a [&'a str]) -> Option<(&'a str, &'a [&'a str])> {
    let is_prefix = |word: &&str| {
        word.contains('=')
            || word.starts_with(|first: char| first.is_ascii_digit())
            || ["exec", "env", "time", "timeout", "nice", "nohup"].contains(word)
    };
    let (name, arguments) =
        command[command.iter().position(|it| !is_prefix(it))?..].split_first()?;
    Some((Path::new(name).file_name()?.to_str()?, arguments))
}

/// The paths that a simple command is plainly meant to write.
pub(super) fn written<'a>(command: &'a [&'a str]) -> Vec<&'a str> {
    let mut paths = match program(command) {
        Some(("touch" | "mkdir" | "rm" | "rmdir" | "mv" | "tee", all)) => all.to_vec(),
        Some(("cp" | "ln", [.., last])) => vec![*last],
        _ => Vec::new(),
    };
    for (at, word) in command.iter().enumerate() {
        match word.trim_start_matches(['1', '2']).strip_prefix('>') {
            Some("" | ">") => paths.extend(command.get(at + 1)),
            Some(path) => paths.push(path.trim_start_matches('>')),
            None => {}
        }
    }
    paths.retain(|path| !path.starts_with('-') && !path.contains(['>', '$', '~']));
    paths
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_script_yields_a_bounded_number_of_its_own_words() {
        let pieces = [
            " ", ";", ">", ">>", "2>", "'", "é", "rm", "env", "A=1", "/", "-",
        ];
        let mut dice = crate::fuzz::dice::Dice::new();
        for length in 0..1500 {
            let script = String::from_iter((0..length).map(|_| dice.pick(&pieces)));
            let argv = ["sh", "-c", &script].map(OsString::from);
            let commands = commands(&argv);
            assert!(commands[1..].concat().len() <= MAX_WORDS);
            for path in commands[1..].iter().flat_map(|command| written(command)) {
                assert!(script.contains(path) && !path.contains([' ', ';', '>']));
            }
        }
    }
}
