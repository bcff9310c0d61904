//! Advice for the flags and commands that people bring from Docker, bubblewrap and their kin.

use clap::error::{ContextKind, ErrorKind};
use launch::is_among;

const FLAGS: [(&str, &str); 13] = [
    (
        "-v --volume --mount --bind --ro-bind",
        "share a folder with --ro PATH[:DEST] or --rw PATH[:DEST], where DEST is absolute",
    ),
    ("-e --setenv", "set a variable with --env NAME=VALUE"),
    (
        "--env-file",
        "give each variable its own --env, or put them in a --config file",
    ),
    (
        "-w --workdir --chdir",
        "choose the working folder with --cwd DIR",
    ),
    ("-m", "limit the memory with --memory SIZE"),
    (
        "-p -P --expose",
        "reach a server inside with --publish [HOST_PORT:]PORT",
    ),
    (
        "--network --net --share-net",
        "the network is off but for connections out to each --allow-net HOST",
    ),
    (
        "--rm -i -t --interactive --tty",
        "leave it out: your terminal is passed on, and a run leaves nothing behind",
    ),
    (
        "-d --detach",
        "\"hutch start\" starts a sandbox in the background",
    ),
    ("-u", "choose a user of an --image with --user NAME"),
    (
        "--privileged --cap-add",
        "a command always runs with no privileges",
    ),
    (
        "--entrypoint",
        "a command after -- takes the place of an image's ENTRYPOINT and CMD",
    ),
    ("-c", "run a script with -- sh -c 'SCRIPT'"),
];

/// clap's message, with a better tip. Its own is to pass an unknown flag as the command.
pub(super) fn explain(mut error: clap::Error, subcommand: Option<&str>) -> String {
    let takes_options = subcommand.is_some_and(|it| is_among("run start exec mcp", it.as_bytes()));
    let is_misspelled = |kind| error.get(kind).is_some();
    let tip = match error.kind() {
        ErrorKind::UnknownArgument if takes_options => {
            let flag = error.get(ContextKind::InvalidArg).map(ToString::to_string);
            let flag = flag.unwrap_or_default();
            let known = FLAGS.iter().find(|it| is_among(it.0, flag.as_bytes()));
            error.remove(ContextKind::Suggested);
            known
                .map(|it| it.1)
                .inspect(|_| drop(error.remove(ContextKind::SuggestedArg)))
        }
        ErrorKind::InvalidSubcommand
            if !is_misspelled(ContextKind::SuggestedSubcommand)
                && subcommand.is_some_and(|it| {
                    !is_among("workspace policy audit preset", it.as_bytes())
                }) =>
        {
            Some("run a program with \"hutch run -- PROGRAM\"")
        }
        _ => None,
    };
    let text = error.to_string();
    match tip {
        Some(tip) => text.replacen('\n', &format!("; {tip}\n"), 1),
        None => text,
    }
}
