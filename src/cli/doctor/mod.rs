//! `hutch doctor`: which layers and features work here. Each row is a real attempt, and a failed
//! one carries the error that a run would print, with its fix.

#[cfg(feature = "services")]
mod image;
mod trial;

use std::{env, fs, os::unix::fs::DirBuilderExt, path::Path};

use launch::{Cannot, Error, Limits, Means, Outcome, Result, cgroup::Cgroup, plan, spec::Layer};
use serde::Serialize;

use super::{print, print_json};
use crate::{command::Command, tree};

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
    let (mut default_limits, mut quota) = (Limits::default(), Limits::default());
    default_limits.memory = Some(1 << 30);
    default_limits.pids = Some(1024);
    quota.cpus = Some(1.0);
    let default_run = launch(&[], |_| {});
    let runs = default_run.is_ok();
    let namespaces = namespaces.map(|_| "user, mount, pid, net, ipc, uts and cgroup".into());
    let default_run = default_run.map(|outcome| match outcome.enforced.limited_by.memory {
        Some(Means::Cgroup) => "every layer is in force",
        Some(_) => "starts with no cgroup: hutch itself watches --memory and --cpu-time",
        None => "starts, with a warning that memory is not limited",
    });
    let cgroup = |limits, flags| cgroup(limits, can_launch).map(|it| format!("{it}, for {flags}"));
    let mut checks = vec![
        check("namespaces", namespaces),
        check("landlock", trial::landlock()),
        check("seccomp", trial::seccomp()),
        check("cgroup", cgroup(default_limits, "--memory and --pids")),
        check("cpu quota", cgroup(quota, "--cpus")),
        check("default run", default_run.map(Into::into)),
    ];
    // A layer that is missing has its own row, and the features are tried without it.
    let missing: Vec<_> = [("landlock", Layer::Landlock), ("seccomp", Layer::Seccomp)]
        .into_iter()
        .filter(|(name, _)| checks.iter().any(|it| it.name == *name && !it.works))
        .map(|(_, layer)| layer)
        .chain([Layer::Cgroup])
        .collect();
    let in_tmp = |attempt: fn(&[Layer], &Path) -> Result<String>| {
        in_new_folder(&env::temp_dir(), "TMPDIR", |folder| {
            attempt(&missing, folder)
        })
    };
    checks.extend([
        check("cow", in_tmp(cow)),
        check("network", network(&missing)),
        check("held calls", in_tmp(held_calls)),
    ]);
    #[cfg(feature = "services")]
    {
        let images = check("images", image::attempt(&missing, false));
        let single = (!images.works).then(|| check("single user", image::attempt(&missing, true)));
        checks.extend([images].into_iter().chain(single));
        let vm = launch(&missing, |command| _ = command.vm(true));
        checks.push(check(
            "vm",
            vm.map(|_| "a guest boots with KVM, for --vm".into()),
        ));
    }
    if !can_launch {
        let weaker = launch(&[Layer::Namespaces], |_| {});
        let weaker = weaker.map(|_| "--without namespaces works here".into());
        checks.push(check("weaker run", weaker));
    }
    match arguments.json {
        true => print_json(&serde_json::json!({"version": 1, "ok": runs, "checks": checks}))?,
        false => print(&table(&checks))?,
    }
    Ok(u8::from(!runs))
}

fn launch(without: &[Layer], adjust: impl FnOnce(&mut Command)) -> Result<Outcome> {
    run_script(":", without, adjust)
}

fn run_script(
    script: &str,
    without: &[Layer],
    adjust: impl FnOnce(&mut Command),
) -> Result<Outcome> {
    let mut command = Command::new("/bin/sh");
    command.args(["-c", script]);
    for &layer in without {
        command.without(layer);
    }
    adjust(&mut command);
    let output = command.output()?;
    match output.status.exit_status() {
        0 => Ok(output.status),
        status => Err(Error::setup(format!(
            "`/bin/sh -c '{script}'` ended with status {status} in the sandbox: {}",
            String::from_utf8_lossy(&output.stderr).trim()
        ))),
    }
}

/// `variable` is what leads to `parent`.
fn in_new_folder(
    parent: &Path,
    variable: &str,
    attempt: impl FnOnce(&Path) -> Result<String>,
) -> Result<String> {
    let folder = parent.join(format!("hutch-doctor-{}", plan::new_id()?));
    let made = fs::DirBuilder::new().mode(0o700).create(&folder);
    made.cannot(format_args!("make {} (see {variable})", folder.display()))?;
    let result = attempt(&folder);
    let _ = tree::remove_tree(rustix::fs::CWD, &folder);
    result
}

fn cow(without: &[Layer], folder: &Path) -> Result<String> {
    let file = folder.join("file");
    fs::write(&file, "old\n").cannot("write a file to try --cow on")?;
    let script =
        r#"read old <file && echo "$old new" >file && read both <file && [ "$both" = "old new" ]"#;
    let outcome = run_script(script, without, |command| {
        command.cow_at(folder, "/project").current_dir("/project");
    })?;
    if fs::read(&file).cannot("read the file again")? != b"old\n" {
        return Err(Error::unsupported(
            "a change under --cow reached the host; use a stock kernel",
        ));
    }
    Ok(match outcome.enforced.held_calls {
        Some(false) => "--cow works, but renaming a folder of the host needs held calls",
        _ => "--cow keeps changes from the host",
    }
    .into())
}

/// No connection is made, so this holds offline too.
fn network(without: &[Layer]) -> Result<String> {
    launch(without, |command| _ = command.allow_net("doctor.invalid"))?;
    Ok("the relay starts and the kernel takes its rules, for --allow-net and --ask".into())
}

fn held_calls(without: &[Layer], folder: &Path) -> Result<String> {
    let log = folder.join("audit.jsonl");
    launch(without, |command| _ = command.audit(&log).audit_files(true))?;
    Ok("for --audit, a policy's reads, and renames under --cow".into())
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
    let mut text = format!("{:<13}{:<7}DETAIL\n", "CHECK", "WORKS");
    for (index, check) in checks.iter().enumerate() {
        let detail = match checks[..index].iter().find(|it| it.detail == check.detail) {
            Some(earlier) => format!("see {}", earlier.name),
            None => launch::escaped(&check.detail),
        };
        let works = if check.works { "yes" } else { "no" };
        text.push_str(&format!("{:<13}{works:<7}{detail}\n", check.name));
    }
    text
}
