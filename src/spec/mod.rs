//! What the caller asked for. Flags, config files and the Rust builder all fill one `Spec`,
//! so an option is declared here once. The doc comments are the `--help` text.

mod config;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod glob;
mod grant;
mod host;
mod label;
mod planted;
mod public;
mod rate;
mod units;
mod variable;

use std::path::PathBuf;

use serde::Deserialize;

pub(crate) use self::{
    config::in_home,
    glob::{is_glob, is_name_glob},
    grant::Grant,
    host::{AddressRange, HostRule, MAX_HOSTS},
    planted::refuse_planted_link,
    public::is_public,
    rate::Rate,
    units::{ByteSize, Cores, Count, Limit, Span},
    variable::Variable,
};
use crate::error::{Error, Result};

const MAX_TOOLCHAINS: usize = 256;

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

#[derive(Debug, Clone, Default, clap::Args, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Spec {
    /// The config file format, which only a file can name.
    #[arg(skip)]
    version: Option<u32>,

    /// Whether the caller keeps a handle on the sandbox.
    #[arg(skip)]
    #[serde(skip)]
    pub(crate) has_handle: bool,

    /// Show a host file or folder read-only, at its own path unless DEST is given
    #[arg(
        long,
        value_name = "PATH[:DEST]",
        help_heading = "Files and environment"
    )]
    pub(crate) ro: Vec<Grant>,

    /// Show a host file or folder writable
    #[arg(
        long,
        value_name = "PATH[:DEST]",
        help_heading = "Files and environment"
    )]
    pub(crate) rw: Vec<Grant>,

    /// Show a host folder writable, while the host's copy stays untouched
    #[arg(
        long,
        value_name = "PATH[:DEST]",
        help_heading = "Files and environment"
    )]
    pub(crate) cow: Vec<Grant>,

    /// Keep the --cow changes under this name; without it they are dropped
    #[arg(long, value_name = "NAME", help_heading = "Files and environment")]
    pub(crate) workspace: Option<String>,

    /// Mask a file, folder or link inside a granted folder, or all that a glob matches
    #[arg(long, value_name = "PATH", help_heading = "Files and environment")]
    pub(crate) hide: Vec<PathBuf>,

    /// Take the system's programs from an unpacked root file system
    #[arg(long, value_name = "DIR", help_heading = "Files and environment")]
    pub(crate) rootfs: Option<PathBuf>,

    /// Show a program's installation read-only and put it on PATH, as for the command's own
    #[arg(long, value_name = "PROGRAM", help_heading = "Files and environment")]
    pub(crate) toolchain: Vec<PathBuf>,

    /// Set a variable, or pass on yours
    #[arg(
        long,
        value_name = "NAME[=VALUE]",
        help_heading = "Files and environment"
    )]
    #[serde(deserialize_with = "variable::list_or_table")]
    pub(crate) env: Vec<Variable>,

    /// Start in this folder [default: yours if it is granted, else /home/user]
    #[arg(long, value_name = "DIR", help_heading = "Files and environment")]
    pub(crate) cwd: Option<PathBuf>,

    /// Allow TCP to a name, *.name, *, an address or a range (ports 80 and 443), or localhost:PORT
    #[arg(long, value_name = "HOST[:PORT]", help_heading = "Network")]
    pub(crate) allow_net: Vec<HostRule>,

    /// Let allowed names resolve into this range; otherwise they must be public
    #[arg(long, value_name = "RANGE", help_heading = "Network")]
    pub(crate) allow_private: Vec<AddressRange>,

    /// Outgoing connections in all, or in any stretch of that length, such as 10/1s
    #[arg(long, value_name = "N[/DURATION]", help_heading = "Network")]
    pub(crate) max_connections: Option<Limit<Rate>>,

    /// Traffic, sent and received together
    #[arg(long, value_name = "SIZE", help_heading = "Network")]
    pub(crate) max_net_bytes: Option<Limit<ByteSize>>,

    /// Where `hutch-services` is, which only a Rust program can say.
    #[arg(skip)]
    #[serde(skip)]
    pub(crate) services: Option<PathBuf>,

    /// Memory, swap included; "none" lifts any limit [default: 2G]
    #[arg(long, value_name = "SIZE", help_heading = "Limits")]
    pub(crate) memory: Option<Limit<ByteSize>>,

    /// Processes and threads [default: 1024]
    #[arg(long, value_name = "N", help_heading = "Limits")]
    pub(crate) pids: Option<Limit<Count>>,

    /// Space for /tmp, /dev/shm, the home folder and --cow changes [default: 1G]
    #[arg(long, value_name = "SIZE", help_heading = "Limits")]
    pub(crate) disk: Option<Limit<ByteSize>>,

    /// CPU quota, such as 0.5 for half a core
    #[arg(long, value_name = "N", help_heading = "Limits")]
    pub(crate) cpus: Option<Limit<Cores>>,

    /// CPU time of all processes together, such as 500ms, 30s or 5m
    #[arg(long, value_name = "DURATION", help_heading = "Limits")]
    pub(crate) cpu_time: Option<Limit<Span>>,

    /// Wall time
    #[arg(long, value_name = "DURATION", help_heading = "Limits")]
    pub(crate) timeout: Option<Limit<Span>>,

    /// Standard output and error together
    #[arg(long, value_name = "SIZE", help_heading = "Limits")]
    pub(crate) max_output: Option<Limit<ByteSize>>,

    /// System call profile: default, strict (no new processes or sockets), debug (ptrace) or a file
    #[arg(long, value_name = "NAME_OR_FILE", help_heading = "Layers")]
    pub(crate) seccomp: Option<PathBuf>,

    /// Run without a layer, knowingly
    #[arg(
        long,
        value_name = "LAYER",
        value_delimiter = ',',
        help_heading = "Layers"
    )]
    pub(crate) without: Vec<Layer>,

    /// Narrow the options with a Rego policy: a file, or the URL of an OPA server
    #[arg(long, value_name = "FILE_OR_URL", help_heading = "Policy and audit")]
    pub(crate) policy: Option<PathBuf>,

    /// Hold a connection that no option allows until someone approves it
    #[arg(long, help_heading = "Policy and audit")]
    pub(crate) ask: bool,

    /// Refuse a held request after this long without an answer [default: 1m]
    #[arg(long, value_name = "DURATION", help_heading = "Policy and audit")]
    pub(crate) ask_timeout: Option<Limit<Span>>,

    /// Append what happens to this file, as hash-chained JSON lines
    #[arg(long, value_name = "FILE", help_heading = "Policy and audit")]
    pub(crate) audit: Option<PathBuf>,

    /// Log file opens too
    #[arg(long, help_heading = "Policy and audit")]
    pub(crate) audit_files: bool,

    /// Your context, for the policy, the audit log and the trace
    #[arg(long, value_name = "KEY=VALUE", help_heading = "Policy and audit")]
    #[serde(deserialize_with = "variable::list_or_table")]
    pub(crate) label: Vec<Variable>,

    /// A name for hutch exec, ps and stop
    #[arg(long)]
    pub(crate) name: Option<String>,

    /// For hutch start: end after this long without a command [default: 1h]
    #[arg(long, value_name = "DURATION", help_heading = "Limits")]
    pub(crate) idle_timeout: Option<Limit<Span>>,

    /// Write the outcome to this file as JSON
    #[arg(long, value_name = "FILE")]
    pub(crate) report: Option<PathBuf>,

    /// Print the plan and run nothing
    #[arg(long)]
    pub(crate) dry_run: bool,

    /// Print no warnings
    #[arg(long, short)]
    pub(crate) quiet: bool,
}

impl Spec {
    /// Refuses slips, and lists that would slow a launch, before any work is spent on them.
    pub(crate) fn check(&self) -> Result<()> {
        for (flag, count, limit) in [
            ("--allow-net", self.allow_net.len(), MAX_HOSTS),
            ("--allow-private", self.allow_private.len(), MAX_HOSTS),
            ("--toolchain", self.toolchain.len(), MAX_TOOLCHAINS),
        ] {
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
        self.allow_net.iter().try_for_each(HostRule::check)
    }

    pub(crate) fn uses(&self, layer: Layer) -> bool {
        !self.without.contains(&layer)
    }

    /// Whether grants and limits can change while it runs, which costs a little at launch.
    pub(crate) fn is_changeable(&self) -> bool {
        self.has_handle || self.name.is_some() || self.can_hold_requests()
    }

    pub(crate) fn can_hold_requests(&self) -> bool {
        self.policy.is_some() || self.ask
    }

    /// Scratch files count as memory and outlast their command. If they could fill it all, a live
    /// sandbox would have no room left to run anything, so by default they get half at most.
    pub(crate) fn for_live_use(mut self) -> Self {
        if let Some(Limit(Some(ByteSize(memory @ ..0x8000_0000)))) = self.memory
            && self.uses(Layer::Namespaces)
        {
            self.disk.get_or_insert(Limit(Some(ByteSize(memory / 2))));
        }
        Self {
            has_handle: true,
            ..self
        }
    }

    /// Lays these options over `base`: a list adds to it, and anything else replaces.
    pub(crate) fn over(self, base: Self) -> Self {
        Self {
            version: base.version,
            has_handle: self.has_handle,
            ro: [base.ro, self.ro].concat(),
            rw: [base.rw, self.rw].concat(),
            cow: [base.cow, self.cow].concat(),
            workspace: self.workspace.or(base.workspace),
            hide: [base.hide, self.hide].concat(),
            rootfs: self.rootfs.or(base.rootfs),
            toolchain: [base.toolchain, self.toolchain].concat(),
            env: [base.env, self.env].concat(),
            cwd: self.cwd.or(base.cwd),
            allow_net: [base.allow_net, self.allow_net].concat(),
            allow_private: [base.allow_private, self.allow_private].concat(),
            max_connections: self.max_connections.or(base.max_connections),
            max_net_bytes: self.max_net_bytes.or(base.max_net_bytes),
            services: self.services.or(base.services),
            memory: self.memory.or(base.memory),
            pids: self.pids.or(base.pids),
            disk: self.disk.or(base.disk),
            cpus: self.cpus.or(base.cpus),
            cpu_time: self.cpu_time.or(base.cpu_time),
            timeout: self.timeout.or(base.timeout),
            max_output: self.max_output.or(base.max_output),
            seccomp: self.seccomp.or(base.seccomp),
            without: [base.without, self.without].concat(),
            policy: self.policy.or(base.policy),
            ask: self.ask || base.ask,
            ask_timeout: self.ask_timeout.or(base.ask_timeout),
            audit: self.audit.or(base.audit),
            audit_files: self.audit_files || base.audit_files,
            label: [base.label, self.label].concat(),
            name: self.name.or(base.name),
            idle_timeout: self.idle_timeout.or(base.idle_timeout),
            report: self.report.or(base.report),
            dry_run: self.dry_run || base.dry_run,
            quiet: self.quiet || base.quiet,
        }
    }
}
