//! `hutch doctor`: what this host can enforce. Each row is a real attempt, and a failed one
//! carries the error that a run would print, with its fix.

use serde::Serialize;

use super::print;
use crate::{
    cgroup::{Cgroup, Limits},
    command::Command,
    error::{Error, Result},
    host::trial,
    outcome::{Means, Outcome},
    plan,
    spec::Layer,
};

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    works: bool,
    /// What is enforced, or the cause and the fix.
    detail: String,
}

fn check(name: &'static str, result: Result<String>) -> Check {
    Check {
        name,
        works: result.is_ok(),
        detail: result.unwrap_or_else(|error| error.to_string()),
    }
}

pub(super) fn main(arguments: &Arguments) -> Result<u8> {
    let namespaces = launch(&[Layer::Landlock, Layer::Seccomp, Layer::Cgroup], |_| {});
    let can_launch = namespaces.is_ok();
    let default_limits = Limits {
        memory: Some(1 << 30),
        pids: Some(1024),
        ..Limits::default()
    };
    let quota = Limits {
        cpus: Some(1.0),
        ..Limits::default()
    };
    let default_run = launch(&[], |_| {});
    let runs = default_run.is_ok();
    let mut checks = vec![
        check(
            "namespaces",
            namespaces.map(|_| "user, mount, pid, net, ipc, uts and cgroup".into()),
        ),
        check(
            "landlock",
            trial::landlock().map(|abi| format!("ABI {abi}")),
        ),
        check(
            "seccomp",
            trial::seccomp().map(|()| "the default profile".into()),
        ),
        check(
            "cgroup",
            cgroup(default_limits, can_launch)
                .map(|version| format!("{version}, for --memory and --pids")),
        ),
        check(
            "cpu quota",
            cgroup(quota, can_launch).map(|version| format!("{version}, for --cpus")),
        ),
        check(
            "default run",
            default_run.map(|outcome| match outcome.enforced.limited_by.memory {
                Some(Means::Cgroup) => "every layer is in force".into(),
                Some(_) => {
                    "starts with no cgroup: hutch itself watches --memory and --cpu-time".into()
                }
                None => "starts, with a warning that memory is not limited".into(),
            }),
        ),
    ];
    if !can_launch {
        let weaker = launch(&[Layer::Namespaces], |_| {});
        checks.push(check(
            "weaker run",
            weaker.map(|_| "--without namespaces works here".into()),
        ));
    }
    print(&match arguments.json {
        true => format!(
            "{}\n",
            serde_json::json!({"version": 1, "ok": runs, "checks": checks})
        ),
        false => table(&checks),
    })?;
    Ok(u8::from(!runs))
}

fn launch(without: &[Layer], adjust: impl FnOnce(&mut Command)) -> Result<Outcome> {
    let mut command = Command::new("/bin/sh");
    command.args(["-c", ":"]);
    for &layer in without {
        command.without(layer);
    }
    adjust(&mut command);
    let outcome = command.output()?.status;
    match outcome.exit_status() {
        0 => Ok(outcome),
        status => Err(Error::setup(format!(
            "/bin/sh ended with status {status} in the sandbox; see why with `hutch run /bin/sh -c :`"
        ))),
    }
}

/// Makes a cgroup with these limits and, where a sandbox can start, runs one in such a cgroup.
fn cgroup(limits: Limits, can_launch: bool) -> Result<&'static str> {
    let version = Cgroup::create(&plan::new_id()?, &limits)?.version();
    if can_launch {
        launch(&[Layer::Landlock, Layer::Seccomp], |command| {
            command
                .memory(limits.memory)
                .pids(limits.pids)
                .cpus(limits.cpus);
        })?;
    }
    Ok(version)
}

fn table(checks: &[Check]) -> String {
    let mut text = format!("{:<13}{:<7}DETAIL\n", "LAYER", "WORKS");
    for (index, check) in checks.iter().enumerate() {
        let same = checks[..index]
            .iter()
            .find(|earlier| earlier.detail == check.detail);
        let detail = match same {
            Some(earlier) => format!("see {}", earlier.name),
            None => crate::error::escaped(&check.detail),
        };
        let works = if check.works { "yes" } else { "no" };
        text.push_str(&format!("{:<13}{works:<7}{detail}\n", check.name));
    }
    text
}
