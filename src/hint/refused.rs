//! Guesses which system call or connection a failed command was refused. The kernel tells nobody of
//! a filter's errno, and to listen for one would slow every launch.

use std::path::Path;

use launch::{holds, is_among, spec::Layer};

use super::{Failure, words};

const DEBUG: &str = "add --seccomp debug";
const OUTSIDE: &str = "run it outside the sandbox";
const OWN: &str = "give --seccomp a profile that allows it";

/// Programs and functions, what they need, and how to get it.
const NEEDS: [(&str, &str, &str); 6] = [
    ("strace ltrace gdb lldb py-spy ptrace", "ptrace", DEBUG),
    ("setarch", "personality", DEBUG),
    (
        "unshare nsenter bwrap firejail podman buildah setns",
        "namespaces",
        OUTSIDE,
    ),
    (
        "mount umount chroot fusermount fusermount3",
        "mounts or a new root",
        OUTSIDE,
    ),
    ("ping traceroute tcpdump", "raw sockets", OUTSIDE),
    ("perf bpftrace", "perf_event_open or bpf", OWN),
];

pub(super) fn call(failure: &Failure, commands: &[Vec<&str>]) -> Option<String> {
    let spec = Some(failure.spec).filter(|spec| spec.uses(Layer::Seccomp))?;
    let profile = spec.seccomp.as_deref().unwrap_or(Path::new("default"));
    if i32::from(failure.exit_status) == 128 + libc::SIGSYS {
        return Some(
            "the system call filter ends a process with SIGSYS if it is a 32-bit program, or makes \
             a call that a --seccomp profile kills; --without seccomp lifts the filter"
                .into(),
        );
    }
    // A function, as in `libc.ptrace(`, ends a part of a script.
    let scripts = commands[1..].iter();
    let functions = scripts.filter_map(|it| it.last()?.rsplit_once('.'));
    let functions = functions.filter(|(owner, _)| is_among("os libc", owner.as_bytes()));
    let programs = commands.iter().filter_map(|it| words::program(it));
    let mut names = (programs.map(|it| it.0)).chain(functions.map(|it| it.1));
    let known = names.find_map(|name| {
        let (_, need, fix) = NEEDS.iter().find(|it| is_among(it.0, name.as_bytes()))?;
        let is_refused = match profile.to_str()? {
            "default" | "strict" => true,
            "debug" => *fix != DEBUG,
            _ => false,
        };
        is_refused
            .then(|| format!("{name} needs {need}, which the system call filter refuses; {fix}"))
    });
    let is_said = failure.said(&["Operation not permitted", "Function not implemented"]);
    if known.is_none() && profile == Path::new("strict") {
        let starts_more = |word: &&str| {
            let name = word.rsplit('/').next().unwrap_or(word);
            let signs = ["fork", "subprocess", "system", "popen", "socket"];
            is_among("sh bash make", name.as_bytes()) || signs.iter().any(|it| word.contains(it))
        };
        return (is_said || commands[0].iter().any(starts_more)).then(|| {
            "--seccomp strict refuses new processes and sockets; if the command needs them, use \
             --seccomp default"
                .into()
        });
    }
    known.or_else(|| {
        (is_said && spec.audit.is_none()).then(|| {
            "the system call filter may have refused a call; --audit FILE records each one".into()
        })
    })
}

/// With any host allowed, the relay itself names each refusal.
pub(super) fn network(failure: &Failure, commands: &[Vec<&str>]) -> Option<String> {
    let fetches = |command: &Vec<&str>| {
        let Some((name, arguments)) = words::program(command) else {
            return false;
        };
        let is_remote = |word: &&str| holds(word.as_bytes(), "://") && !word.starts_with("file:");
        let installs =
            |word: &&str| is_among("install ci add sync download fetch", word.as_bytes());
        match name {
            "curl" | "wget" => true,
            "apt" | "apt-get" | "apk" | "dnf" | "yum" if failure.spec.image.is_some() => {
                arguments.iter().any(|it| installs(it) || *it == "update")
            }
            "git" => arguments.iter().any(is_remote),
            "pip" | "pip3" | "uv" | "npm" | "pnpm" | "yarn" | "cargo" => {
                arguments.iter().take(2).any(installs)
            }
            _ => false,
        }
    };
    let signs = [
        "in name resolution",
        "not resolve host",
        "Network is unreachable",
        "EAI_AGAIN",
        "Temporary failure resolving",
    ];
    let is_wanted = || failure.said(&signs) || commands.iter().any(fetches);
    (!failure.spec.has_hosts() && !failure.spec.ask && is_wanted())
        .then(|| "the sandbox has no network; to reach a host, add --allow-net HOST".into())
}
