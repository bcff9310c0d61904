//! The plan as `--dry-run` prints it. Variables are named without their values.

use std::{ffi::OsString, fmt::Display, path::Path};

use isolate::Action;
use launch::{
    escaped,
    plan::describe,
    spec::{ByteSize, Span, Spec},
};

use super::Prepared;

fn or_none(value: Option<impl Display>) -> String {
    value.map_or("none".into(), |value| value.to_string())
}

fn list(values: &[impl Display]) -> String {
    let words: Vec<_> = values.iter().map(ToString::to_string).collect();
    or_none((!words.is_empty()).then(|| words.join(" ")))
}

impl Prepared {
    #[inline(never)]
    pub(crate) fn describe(&self, spec: &Spec, argv: &[OsString]) -> String {
        let (enforced, limits) = (&self.resources.enforced, &self.resources.enforced.limits);
        let network = &self.features.network.plan.allowlist;
        let names: Vec<_> = self
            .plan
            .environment
            .iter()
            .map(|(name, _)| name.to_string_lossy())
            .collect();
        let facts = [
            ("command", format!("{:?}", self.toolchains.command(argv))),
            ("folder", self.plan.cwd.display().to_string()),
            ("variables", names.join(" ")),
            (
                "user",
                match self.features.no_namespaces {
                    None if self.plan.is_image => match self.plan.ids[..] {
                        [uid, gid, ..] => format!("uid {uid} and gid {gid} of the image"),
                        _ => "root, the image's only user".into(),
                    },
                    None => format!(
                        "uid {}, which is {} on the host",
                        self.plan.identity.inner_id, self.plan.identity.host_uid
                    ),
                    Some(_) => format!("uid {}", self.plan.identity.host_uid),
                },
            ),
            (
                "namespaces",
                or_none(
                    enforced
                        .namespaces
                        .then_some("user mount net pid ipc uts cgroup"),
                ),
            ),
            (
                "landlock",
                or_none(enforced.landlock_abi.map(|abi| format!("ABI {abi}"))),
            ),
            ("seccomp", or_none(enforced.seccomp.as_ref())),
            ("cgroup", or_none(enforced.cgroup)),
            ("memory", or_none(limits.memory.map(ByteSize))),
            ("pids", or_none(limits.pids)),
            ("disk", or_none(limits.disk.map(ByteSize))),
            ("cpus", or_none(limits.cpus)),
            ("cpu-time", or_none(limits.cpu_time.map(Span))),
            ("timeout", or_none(limits.timeout.map(Span))),
            ("max-output", or_none(limits.max_output.map(ByteSize))),
            ("allow-net", list(&network.hosts)),
            (
                "allow-http",
                list(&Vec::from_iter(
                    network.requests.iter().map(|it| format!("'{it}'")),
                )),
            ),
            ("secret", list(&network.secrets)),
            ("publish", list(&self.features.network.plan.ports)),
            ("private", list(&network.private)),
            ("connections", network.max_connections.to_string()),
            ("requests", network.max_requests.to_string()),
            ("net-bytes", network.max_bytes.to_string()),
            ("audit", or_none(spec.audit.as_deref().map(Path::display))),
        ];
        let mut text: String = facts
            .iter()
            .map(|(name, fact)| format!("{name:<12}{}\n", escaped(fact)))
            .collect();
        if let Some(image) = &self.features.image {
            let (name, digest) = (escaped(&image.stored.name), &image.stored.digest);
            text.push_str(&format!("image       {name} ({digest})\n"));
        }
        text.extend(enforced.vm.map(|kind| format!("vm          {kind}\n")));
        text.push_str(&self.toolchains.describe());
        if let Some(no_namespaces) = &self.features.no_namespaces {
            return text + "\nOn the host's own files:\n" + &no_namespaces.describe();
        }
        text.push_str("\nIn a new tmpfs root:\n");
        for step in &self.resources.steps {
            let is_shown = match &step.action {
                Action::Folder(_) | Action::Placeholder => false,
                Action::Ensure(entry) => {
                    !matches!(**entry, Action::Folder(_) | Action::Placeholder)
                }
                Action::Allow { .. } => self.resources.ruleset.is_some(),
                _ => true,
            };
            if is_shown {
                text.push_str(&format!("  {}\n", escaped(describe(step))));
            }
        }
        text
    }
}
