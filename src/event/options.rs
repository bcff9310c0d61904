//! The options as a config file would spell them, for the audit log. Paths are made absolute, and
//! what may be a secret is left out: the values of variables, and a policy server's credentials.

use std::path::{self, Path};

use clap::ValueEnum;
use serde_json::{Value, json};

use super::text;
use crate::{
    seccomp,
    spec::{Grant, Spec, is_name_glob},
};

fn absolute(path: impl AsRef<Path>) -> String {
    let path = path.as_ref();
    text(path::absolute(path).as_deref().unwrap_or(path))
}

fn grant(grant: &Grant) -> Value {
    let path = absolute(&grant.path).into();
    let dest = grant.dest.as_ref().map(|dest| text(dest).into());
    Grant { path, dest }.spelled()
}

fn program(program: &Path) -> String {
    match program.as_os_str().as_encoded_bytes().contains(&b'/') {
        true => absolute(program),
        false => text(program),
    }
}

fn profile(profile: &Path) -> String {
    match seccomp::SHIPPED.iter().any(|name| profile == *name) {
        true => text(profile),
        false => absolute(profile),
    }
}

fn policy(source: &Path) -> String {
    let spelled = text(source);
    let Some((scheme, rest)) = spelled.split_once("://") else {
        return absolute(source);
    };
    let (address, query) = rest.split_once(['?', '#']).unwrap_or((rest, ""));
    // Then either part could be a password.
    let address = if query.contains('@') { "" } else { address };
    format!(
        "{scheme}://{}",
        address.rsplit('@').next().unwrap_or_default()
    )
}

fn each<T, S: Into<Value>>(list: &[T], spell: impl Fn(&T) -> S) -> Value {
    list.iter().map(spell).collect()
}

/// Only the options that are set. The name and the labels have their own places in a record.
pub(crate) fn options(spec: &Spec) -> Value {
    // A name that is refused, such as `TOKEN:abc`, may hold a value.
    let variables = spec.env.iter().filter(|it| it.check().is_ok());
    let layers = spec.without.iter().flat_map(ValueEnum::to_possible_value);
    let options = [
        ("ro", each(&spec.ro, grant)),
        ("rw", each(&spec.rw, grant)),
        ("cow", each(&spec.cow, grant)),
        ("workspace", json!(spec.workspace)),
        (
            "hide",
            each(&spec.hide, |path| {
                if is_name_glob(path) {
                    text(path)
                } else {
                    absolute(path)
                }
            }),
        ),
        ("rootfs", json!(spec.rootfs.as_ref().map(absolute))),
        ("toolchain", each(&spec.toolchain, |it| program(it))),
        ("env", variables.map(|it| text(&it.name)).collect()),
        ("cwd", json!(spec.cwd.as_ref().map(absolute))),
        ("allow_net", each(&spec.allow_net, ToString::to_string)),
        (
            "allow_private",
            each(&spec.allow_private, ToString::to_string),
        ),
        ("max_connections", json!(spec.max_connections)),
        ("max_net_bytes", json!(spec.max_net_bytes)),
        ("memory", json!(spec.memory)),
        ("pids", json!(spec.pids)),
        ("disk", json!(spec.disk)),
        ("cpus", json!(spec.cpus)),
        ("cpu_time", json!(spec.cpu_time)),
        ("timeout", json!(spec.timeout)),
        ("max_output", json!(spec.max_output)),
        ("idle_timeout", json!(spec.idle_timeout)),
        ("seccomp", json!(spec.seccomp.as_deref().map(profile))),
        ("without", layers.map(|it| json!(it.get_name())).collect()),
        ("policy", json!(spec.policy.as_deref().map(policy))),
        ("ask", json!(spec.ask)),
        ("ask_timeout", json!(spec.ask_timeout)),
        ("audit_files", json!(spec.audit_files)),
    ];
    let unset = [Value::Null, json!(false), json!([])];
    (options.into_iter().filter(|it| !unset.contains(&it.1))).collect()
}
