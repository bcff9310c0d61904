//! What the caller asked for. An option is declared once, in the table here, and so becomes a flag,
//! a config key, a keyword of the SDK and an entry of the audit log. Its doc comment is its help.

mod config;
mod field;
mod glob;
mod grant;
mod host;
mod planted;
mod rate;
mod secret;
mod table;
mod units;
mod variable;

use std::path::PathBuf;

use serde::Deserialize;
use serde_json::Value;

pub use self::{
    config::in_home,
    field::Unread,
    glob::{is_glob, is_name_glob},
    grant::Grant,
    host::{AddressRange, HostRule, Hosts, MAX_HOSTS},
    planted::refuse_planted_link,
    rate::Rate,
    secret::Secret,
    table::Feature,
    units::{ByteSize, Cores, Count, Limit, Span},
    variable::Variable,
};
use self::{field::Field, table::Declaration};
use crate::{
    error::{Error, Result},
    seccomp::SHIPPED,
    words::has_slash,
};

/// A protection that a sandbox can knowingly run without.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Layer {
    /// The private view of files, processes and network, for hosts that forbid it
    Namespaces,
    /// The file allowlist
    Landlock,
    /// The system call filter
    Seccomp,
    /// The memory, CPU and task limits
    Cgroup,
}

table::options! {
    None => {
        /// Read options from a TOML or JSON file; a list flag adds to it, any other replaces
        config: Option<PathBuf> = "--config" "FILE", Cli, logged: left_out;
        /// Start from a shipped config file, such as claude or pypi; see "hutch preset list"
        preset: Vec<String> = "--preset" "NAME", Presets, most: 64, delimiter: Some(',');
        /// A name for hutch exec, ps and stop
        name: Option<String> = "--name" "NAME", Live, logged: left_out;
        /// Write the outcome to this file as JSON
        report: Option<PathBuf> = "--report" "FILE", Cli, logged: left_out;
        /// Print the plan and run nothing
        dry_run: bool = "--dry-run", Cli, logged: left_out;
        /// Print no warnings
        quiet: bool = "--quiet", Core, short: Some('q'), logged: left_out;
    }
    Some("Files and environment") => {
        /// Show a host file or folder read-only, at its own path unless DEST is given
        ro: Vec<Grant> = "--ro" "PATH[:DEST]", Core;
        /// Show a host file or folder writable
        rw: Vec<Grant> = "--rw" "PATH[:DEST]", Core;
        /// Show a host folder writable, while the host's copy stays untouched
        cow: Vec<Grant> = "--cow" "PATH[:DEST]", Files;
        /// Keep the --cow changes under this name; without it they are dropped
        workspace: Option<String> = "--workspace" "NAME", Files;
        /// Keep the home folder under this name, within --disk; {project} in it makes one for each project
        home: Option<String> = "--home" "NAME", Files;
        /// Mask a file, folder or link inside a granted folder, or all that a glob matches
        hide: Vec<PathBuf> = "--hide" "PATH", Masks, is_path: |path| !is_name_glob(path);
        /// Take the system's programs from an unpacked root file system
        rootfs: Option<PathBuf> = "--rootfs" "DIR", Core;
        /// Show a program's installation read-only and put it on PATH, as for the command's own
        toolchain: Vec<PathBuf> = "--toolchain" "PROGRAM", Toolchains,
            most: 256, is_path: has_slash;
        /// Set a variable, or pass on yours
        env: Vec<Variable> = "--env" "NAME[=VALUE]", Core; // Only a variable's name is logged.
        /// Put a file with this text in the sandbox's /etc
        etc: Vec<Variable> = "--etc" "NAME=TEXT", Files, most: 64, logged: left_out;
        /// Start in this folder [default: yours if it is granted, else /home/user]
        cwd: Option<PathBuf> = "--cwd" "DIR", Core;
    }
    Some("Images") => {
        /// Run in a container image: a name, oci:DIR[:TAG], oci-archive:FILE or docker-archive:FILE
        image: Option<String> = "--image" "REF", Image;
        /// Who runs the command in the image, or root in a microVM [default: the image's USER, else root]
        user: Option<String> = "--user" "NAME_OR_UID[:GROUP]", Image;
        /// For a host with no subordinate ids: every file is root's, and a change of user fails
        single_user: bool = "--single-user", Image;
    }
    Some("A kernel of its own") => {
        /// Run the command in a microVM, whose monitor is itself in the sandbox; it needs KVM
        vm: bool = "--vm", Vm;
        /// The guest's kernel, with its modules beside it [default: the host's own]
        vm_kernel: Option<PathBuf> = "--vm-kernel" "PATH", Vm;
        /// Without KVM, accept an emulator, which is slow and is no security boundary
        vm_emulated: bool = "--vm-emulated", Vm;
    }
    Some("Network") => {
        /// Allow TCP to a name, *.name, *, an address or a range (ports 80 and 443), or localhost:PORT
        allow_net: Vec<HostRule> = "--allow-net" "HOST[:PORT]", Net, most: MAX_HOSTS;
        /// Allow only such HTTP requests to a host, as in 'GET,HEAD api.github.com/repos/acme/*'
        allow_http: Vec<String> = "--allow-http" "[METHODS ]HOST[:PORT]/PATH", Net, most: MAX_HOSTS;
        /// Give the variable a placeholder, which your value replaces in requests to these hosts
        secret: Vec<Secret> = "--secret" "NAME@HOST[:PORT][,HOST...]", Net, most: 64;
        /// Reach a server inside on the host's 127.0.0.1, or on ADDRESS; HOST_PORT 0 takes a free one
        publish: Vec<Unread> = "--publish" "[[ADDRESS:]HOST_PORT:]PORT", Net, most: 64;
        /// Let allowed names resolve into this range; otherwise they must be public
        allow_private: Vec<AddressRange> = "--allow-private" "RANGE", Net, most: MAX_HOSTS;
        /// Outgoing connections in all, or in any stretch of that length, such as 10/1s
        max_connections: Option<Limit<Rate>> = "--max-connections" "N[/DURATION]", Net;
        /// HTTP requests to the hosts of --secret and --allow-http, in all or in any such stretch
        max_requests: Option<Limit<Rate>> = "--max-requests" "N[/DURATION]", Net;
        /// Traffic, sent and received together
        max_net_bytes: Option<Limit<ByteSize>> = "--max-net-bytes" "SIZE", Net;
    }
    Some("Limits") => {
        /// Memory, swap included; "none" lifts any limit [default: 2G]
        memory: Option<Limit<ByteSize>> = "--memory" "SIZE", Core;
        /// Processes and threads [default: 1024]
        pids: Option<Limit<Count>> = "--pids" "N", Core;
        /// Space for /tmp, /dev/shm, the home folder and --cow changes [default: 1G; 10G for an image's root]
        disk: Option<Limit<ByteSize>> = "--disk" "SIZE", Core;
        /// CPU quota, such as 0.5 for half a core
        cpus: Option<Limit<Cores>> = "--cpus" "N", Core;
        /// CPU time of all processes together, such as 500ms, 30s or 5m
        cpu_time: Option<Limit<Span>> = "--cpu-time" "DURATION", Core;
        /// Wall time
        timeout: Option<Limit<Span>> = "--timeout" "DURATION", Core;
        /// Standard output and error together
        max_output: Option<Limit<ByteSize>> = "--max-output" "SIZE", Core;
        /// For hutch start: end after this long without a command [default: 1h]
        idle_timeout: Option<Limit<Span>> = "--idle-timeout" "DURATION", Live;
    }
    Some("Layers") => {
        /// System call profile: default, strict (no new processes or sockets), debug (ptrace) or a file
        seccomp: Option<PathBuf> = "--seccomp" "NAME_OR_FILE", Core,
            is_path: |profile| !SHIPPED.iter().any(|name| profile.as_os_str() == *name);
        /// Run without a layer, knowingly
        without: Vec<Layer> = "--without" "LAYER", Core, delimiter: Some(',');
    }
    Some("Policy and audit") => {
        /// Narrow the options with a Rego policy: a file, or the URL of an OPA server
        policy: Option<PathBuf> = "--policy" "FILE_OR_URL", Policy,
            is_path: |source| !source.to_string_lossy().contains("://"),
            logged: without_credentials;
        /// Hold a connection that no option allows until someone approves it
        ask: bool = "--ask", Policy;
        /// Refuse a held request after this long without an answer [default: 1m]
        ask_timeout: Option<Limit<Span>> = "--ask-timeout" "DURATION", Policy;
        /// Append what happens to this file, as hash-chained JSON lines
        audit: Option<PathBuf> = "--audit" "FILE", Events, logged: left_out;
        /// Log file opens too
        audit_files: bool = "--audit-files", Events;
        /// Your context, for the policy, the audit log and the trace
        label: Vec<Variable> = "--label" "KEY=VALUE", Events, logged: left_out;
    }
}

/// For what says nothing about the sandbox, or is logged in a place of its own.
fn left_out(_: Value) -> Value {
    Value::Null
}

fn without_credentials(source: Value) -> Value {
    let Some((scheme, rest)) = source.as_str().and_then(|it| it.split_once("://")) else {
        return source;
    };
    let (address, query) = rest.split_once(['?', '#']).unwrap_or((rest, ""));
    // Then either part could be a password.
    let address = if query.contains('@') { "" } else { address };
    let host_and_path = address.rsplit('@').next().unwrap_or_default();
    format!("{scheme}://{host_and_path}").into()
}

pub const NO_USER: &str = "the user's name is empty; give NAME_OR_UID[:GROUP]";

/// Such a `--user`, as from a variable that is not set, would pass for root.
pub fn names_no_user(asked: &str) -> bool {
    asked.is_empty() || asked.starts_with(':')
}

impl Spec {
    /// Refuses slips, and lists that would slow a launch, before any work is spent on them.
    pub fn check(&self) -> Result<()> {
        for (option, field) in self.fields() {
            let (flag, count, limit) = (option.flag, field.count(), option.settings.most);
            if count > limit {
                return Err(Error::invalid(format!(
                    "{flag} is given {count} times, more than the limit of {limit}; drop some"
                )));
            }
        }
        if matches!(self.idle_timeout, Some(Limit(Some(Span(time)))) if time.is_zero()) {
            return Err(Error::invalid(
                "--idle-timeout must be more than zero; write \"none\" to lift the limit",
            ));
        }
        self.check_system()?;
        self.allow_net.iter().try_for_each(HostRule::check)
    }

    fn check_system(&self) -> Result<()> {
        Err(Error::invalid(match self.image.is_some() {
            _ if !self.vm && (self.vm_emulated || self.vm_kernel.is_some()) => {
                "--vm-kernel and --vm-emulated are for a microVM; add --vm"
            }
            false if self.vm && matches!(self.user.as_deref(), Some("root" | "0")) => return Ok(()),
            false if self.user.is_some() => "--user names a user of an image; add --image REF",
            false if self.single_user => "--single-user is for an image; add --image REF",
            true if self.user.as_deref().is_some_and(names_no_user) => NO_USER,
            true if self.rootfs.is_some() => "--image and --rootfs both give the system; drop one",
            true if !self.toolchain.is_empty() => {
                "--toolchain shows the host's programs, and --image replaces them; drop one"
            }
            true if !self.uses(Layer::Namespaces) => {
                "--image needs a mount, which --without namespaces rules out; drop one"
            }
            _ => return Ok(()),
        }))
    }

    pub fn uses(&self, layer: Layer) -> bool {
        !self.without.contains(&layer)
    }

    /// Whether grants and limits can change while it runs, which costs a little at launch.
    pub fn is_changeable(&self) -> bool {
        self.has_handle || self.name.is_some() || self.can_hold_requests()
    }

    /// Whether it has, or can get, a `--rw` grant.
    pub fn may_write_host(&self) -> bool {
        self.is_changeable() || !self.rw.is_empty()
    }

    pub fn has_hosts(&self) -> bool {
        !(self.allow_net.is_empty() && self.allow_http.is_empty() && self.secret.is_empty())
    }

    pub fn can_hold_requests(&self) -> bool {
        self.policy.is_some() || self.ask
    }
}
