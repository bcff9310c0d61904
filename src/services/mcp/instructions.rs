//! Tells the model what its sandbox has: folders, network and limits.

use launch::plan::limits::VM_OVERHEAD;
use serde_json::{Value, json};

use crate::control::Info;

fn granted(info: &Info, kind: &str, field: &str) -> Vec<String> {
    let grants = info.grants.iter().map(|grant| json!(grant));
    (grants.filter(|grant| grant["kind"] == kind))
        .filter_map(|grant| grant[field].as_str().map(Into::into))
        .collect()
}

fn hosts(info: &Info) -> Vec<String> {
    let secrets = granted(info, "secret", "host");
    let of_secrets = secrets
        .iter()
        .flat_map(|it| Some(it.split_once('@')?.1.into()));
    let named = ["allow_net", "allow_http"].map(|kind| granted(info, kind, "host"));
    named.concat().into_iter().chain(of_secrets).collect()
}

pub(super) fn has_hosts(info: &Info) -> bool {
    !hosts(info).is_empty()
}

pub(super) fn write(info: &Info, python: Option<&str>, is_shared: bool) -> String {
    let python = python.map_or("no Python".into(), |version| format!("Python {version}"));
    let end = if is_shared {
        "the sandbox ends"
    } else {
        "the server ends"
    };
    let mut lines = vec![format!(
        "These tools share one Linux sandbox with {python}. It starts in {}.",
        info.cwd
    )];
    if is_shared {
        lines.push(
            "It was running already, and goes on after this server. Others use its variables and \
             files too, so a rollback also undoes their work."
                .into(),
        );
    }
    let (home, tmp) = (&info.home, &info.tmp);
    lines.push(match (&info.image, &info.kept_home) {
        (Some(image), kept_home) => {
            let kept = kept_home
                .as_ref()
                .map(|_| format!(", but for those in {home}"));
            format!(
                "Its system is the container image {}, and commands run as {}. Changes to the \
                 image's files are in snapshots, and are lost when {end}{}. sudo does not work \
                 for a user other than root.",
                image.name,
                image.user,
                kept.unwrap_or_default()
            )
        }
        (None, None) => format!("Scratch folders, lost when {end}: {home}, {tmp}"),
        (None, Some(_)) => format!(
            "Scratch folders: {home} is kept for later sandboxes, with what pip installs, and may \
             hold earlier work.\n{tmp} and the variables are lost when {end}."
        ),
    });
    for (kind, meaning) in [
        ("ro", "Read-only"),
        (
            "rw",
            "Writable, straight to the user's files, with no rollback",
        ),
        ("cow", "Copy-on-write, so the user's files stay untouched"),
    ] {
        if let paths @ [_, ..] = &granted(info, kind, "dest")[..] {
            lines.push(format!("{meaning}: {}", paths.join(", ")));
        }
    }
    if !granted(info, "cow", "dest").is_empty() {
        lines.push(match &info.workspace {
            Some(name) => format!(
                "Changes to copy-on-write folders are kept in the workspace {name}. The user \
                 applies them with \"hutch workspace apply {name}\"."
            ),
            None if is_shared => "Changes to copy-on-write folders are dropped when the sandbox \
                                  ends, unless its owner applies them. No tool does that."
                .into(),
            None => "Changes to copy-on-write folders are dropped when the server ends, and no \
                     tool applies them. If the user wants to keep your work, say so first: the \
                     server needs --workspace NAME."
                .into(),
        });
    }
    lines.push(format!("Background commands are ended when {end}."));
    lines.push(match &hosts(info)[..] {
        [] => "Network: no host is allowed, so packages can't be downloaded.".into(),
        hosts => format!("Network: only {}", hosts.join(", ")),
    });
    for (kind, meaning) in [
        (
            "secret",
            "Variables that work as keys in HTTP headers, each for its hosts",
        ),
        (
            "publish",
            "The user's addresses for servers, each with the port inside",
        ),
    ] {
        if let all @ [_, ..] = &granted(info, kind, "host")[..] {
            lines.push(format!("{meaning}: {}", all.join(" ")));
        }
    }
    if let limits @ [_, ..] = &limits(&info.enforced)[..] {
        lines.push(format!("Limits: {}", limits.join(", ")));
    }
    if info.enforced["policy"].is_string() {
        lines.push("A policy may refuse a call, or hold it for the user's approval.".into());
    }
    lines.push("No tool can widen any of this. If the task needs more, tell the user.".into());
    lines.join("\n")
}

fn limits(enforced: &Value) -> Vec<String> {
    const MIB: f64 = 1_048_576.0;
    let described = [
        ("memory", MIB, "MiB of memory"),
        ("disk", MIB, "MiB of scratch files"),
        ("pids", 1.0, "processes and threads"),
        ("cpus", 1.0, "CPU cores"),
        ("cpu_time_ms", 1000.0, "s of CPU time in all"),
        ("timeout_ms", 1000.0, "s until the sandbox ends"),
        ("max_output", 1.0, "bytes of output"),
    ];
    let describe = |(key, unit, what): (&str, f64, &str)| {
        let overhead = VM_OVERHEAD * u64::from(key == "memory" && enforced["vm"].is_string());
        let left = enforced["limits"][key].as_f64()? - overhead as f64;
        Some(format!("{} {what}", left / unit))
    };
    described.into_iter().filter_map(describe).collect()
}
