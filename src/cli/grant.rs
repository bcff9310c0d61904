//! `hutch grant`, `revoke` and `limit`: changes to a running sandbox.

use std::path::{self, PathBuf};

use launch::{
    Error, Result, cause,
    spec::{ByteSize, Cores, Count, HostRule, Limit, Secret, Span},
};
use serde_json::json;

use super::{print, print_json, say};
use crate::{
    control::{self, Reply, Request},
    net::secrets,
};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("what").required(true))]
pub(super) struct Grant {
    /// The sandbox's name or id
    name: String,

    /// Show a host file or folder read-only, under its own name
    #[arg(long, value_name = "PATH", group = "what")]
    ro: Option<PathBuf>,

    /// Show a host file or folder writable
    #[arg(long, value_name = "PATH", group = "what")]
    rw: Option<PathBuf>,

    /// Allow connections to a host
    #[arg(long, value_name = "HOST[:PORT]", group = "what")]
    allow_net: Option<HostRule>,

    /// Allow only such HTTP requests to a host
    #[arg(long, value_name = "[METHODS ]HOST[:PORT]/PATH", group = "what")]
    allow_http: Option<String>,

    /// Add or replace a secret, with the value of your variable
    #[arg(long, value_name = "NAME@HOST[:PORT][,HOST...]", group = "what")]
    secret: Option<Secret>,

    /// Reach a server inside from the host, and print the host's port
    #[arg(long, value_name = "[[ADDRESS:]HOST_PORT:]PORT", group = "what")]
    publish: Option<String>,

    /// Revoke it after this time
    #[arg(long = "for", value_name = "DURATION")]
    lasts: Option<Span>,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("what").required(true))]
pub(super) struct Revoke {
    /// The sandbox's name or id
    name: String,

    /// A granted path; processes that still hold it are ended
    #[arg(long, group = "what")]
    path: Option<PathBuf>,

    /// An allowed host, as it was granted; its connections are cut
    #[arg(long, value_name = "HOST[:PORT]", group = "what")]
    host: Option<HostRule>,

    /// A rule, as it was granted; its host's connections are cut
    #[arg(long, value_name = "RULE", group = "what")]
    allow_http: Option<String>,

    /// A secret; its hosts' connections are cut
    #[arg(long, value_name = "NAME", group = "what")]
    secret: Option<String>,

    /// A published port, by its number inside; its connections are cut
    #[arg(long, value_name = "PORT", group = "what")]
    publish: Option<String>,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("what").required(true).multiple(true))]
pub(super) struct Limits {
    /// The sandbox's name or id
    name: String,

    /// Memory, swap included; "none" lifts any limit
    #[arg(long, value_name = "SIZE", group = "what")]
    memory: Option<Limit<ByteSize>>,

    /// Processes and threads
    #[arg(long, value_name = "N", group = "what")]
    pids: Option<Limit<Count>>,

    /// CPU quota, such as 0.5 for half a core
    #[arg(long, value_name = "N", group = "what")]
    cpus: Option<Limit<Cores>>,
}

/// The supervisor stands in another folder.
fn absolute(path: Option<PathBuf>) -> Result<Option<PathBuf>> {
    let Some(path) = path.as_deref().map(launch::spec::in_home) else {
        return Ok(None);
    };
    (path::absolute(&path).map(Some))
        .map_err(|error| Error::invalid(format!("{path:?}: {}", cause(error))))
}

pub(super) fn grant(arguments: Grant) -> Result<u8> {
    let with_value = |mut it: Secret| {
        secrets::fetch(&mut it)
            .map(|_| json!({"name": it.name, "hosts": it.hosts, "value": it.value}))
    };
    let request = Request::Grant(control::Grant {
        ro: absolute(arguments.ro)?,
        rw: absolute(arguments.rw)?,
        allow_net: arguments.allow_net.map(|rule| rule.to_string()),
        allow_http: arguments.allow_http,
        secret: arguments.secret.map(with_value).transpose()?,
        publish: arguments.publish.map(Into::into),
        seconds: arguments.lasts.map(|span| span.0.as_secs_f64()),
    });
    if let Reply::Granted { warnings, port } = control::call(&arguments.name, &request)? {
        warnings.iter().for_each(say);
        port.map_or(Ok(()), |port| print(&format!("{port}\n")))?;
    }
    Ok(0)
}

pub(super) fn revoke(arguments: Revoke) -> Result<u8> {
    let request = Request::Revoke(control::Revoke {
        path: absolute(arguments.path)?,
        host: arguments.host.map(|rule| rule.to_string()),
        allow_http: arguments.allow_http,
        secret: arguments.secret,
        publish: arguments.publish.map(Into::into),
    });
    let Reply::Revoked(revoked) = control::call(&arguments.name, &request)? else {
        return Err(Error::setup("the sandbox did not confirm the revoke"));
    };
    if arguments.json {
        return print_json(&json!(revoked)).map(|()| 0);
    }
    revoked.warnings.iter().for_each(say);
    for process in &revoked.ended {
        say(format_args!("ended {}, which held it", process.label()));
    }
    if revoked.connections > 0 {
        say(format_args!("connections cut: {}", revoked.connections));
    }
    Ok(0)
}

pub(super) fn limit(arguments: &Limits) -> Result<u8> {
    let request = Request::Limit(control::NewLimits {
        memory: arguments.memory,
        pids: arguments.pids,
        cpus: arguments.cpus,
        ..Default::default()
    });
    control::call(&arguments.name, &request).map(|_| 0)
}
