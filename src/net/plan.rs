//! What a sandbox's network is to be at its launch.

use std::{
    ffi::OsString,
    net::TcpListener,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use launch::{
    Error, Result,
    plan::Plan,
    spec::{HostRule, Hosts, Layer, Limit, Spec},
};

use super::{allowlist::Allowlist, publish::Publication, secrets::Key, trust};
use crate::{events::bus::EventBus, policy::Authorizer};

pub(crate) struct NetworkPlan {
    pub(crate) allowlist: Allowlist,
    pub(crate) ports: Vec<Publication>,
    /// For each of those, until it is served.
    pub(super) listeners: Mutex<Vec<Option<TcpListener>>>,
    /// The files inside whose certificates were trusted before the sandbox's own authority.
    pub(super) trusted: Vec<PathBuf>,
    /// Those that hold its secrets.
    pub(super) secret_files: Vec<PathBuf>,
    pub(super) services: Option<PathBuf>,
    /// Whether the sandbox can write to the host, now or after a later grant.
    pub(super) writes_host: bool,
    pub(super) without: Vec<Layer>,
    /// Shows a refusal as it happens. It may block.
    pub(crate) echo: Option<fn(&str)>,
    pub(super) bus: EventBus,
    pub(super) authorizer: Option<Arc<Authorizer>>,
}

impl NetworkPlan {
    /// The secrets of `spec` have been fetched.
    pub(crate) fn new(
        spec: &Spec,
        plan: &mut Plan,
        bus: &EventBus,
        authorizer: Option<Arc<Authorizer>>,
    ) -> Result<Self> {
        let options = [
            ("--ask", spec.ask),
            ("--allow-net", !spec.allow_net.is_empty()),
            ("--allow-http", !spec.allow_http.is_empty()),
            ("--secret", !spec.secret.is_empty()),
            ("--publish", !spec.publish.is_empty()),
        ];
        if let Some((option, _)) = options.into_iter().find(|it| it.1) {
            let is_strict = spec.seccomp.as_deref() == Some(Path::new("strict"));
            check_layers(option, spec.uses(Layer::Namespaces), is_strict)?;
        }
        let allowlist = allowlist(spec)?;
        let (mut ports, mut listeners) = (Vec::new(), Vec::new());
        for entry in &spec.publish {
            let asked = Publication::read(&entry.0)?;
            let mut port = asked;
            keep_apart(&allowlist, &[port])?;
            // A preset may have it too.
            if !ports.contains(&port) {
                listeners.push(if spec.dry_run { None } else { port.listen()? });
                ports.push(port);
            }
            if port != asked {
                let line = format!("port {} is published at {}", port.port, port.on_host);
                plan.warnings.push(line);
            }
        }
        Ok(Self {
            allowlist,
            ports,
            listeners: listeners.into(),
            trusted: Vec::new(),
            secret_files: spec.secret_files(),
            services: spec.services.clone(),
            writes_host: spec.may_write_host(),
            without: spec.without.clone(),
            echo: None,
            bus: bus.clone(),
            authorizer,
        })
    }

    pub(crate) fn has_relay(&self) -> bool {
        self.allowlist.rules().next().is_some() || self.allowlist.holds_unlisted
    }

    pub(crate) fn starts_at_launch(&self) -> bool {
        self.has_relay() || !self.ports.is_empty()
    }

    pub(crate) fn intercepts(&self) -> bool {
        self.allowlist.intercepted().next().is_some()
    }

    /// Sets the placeholders, and has programs trust the relay. It must follow all other variables.
    pub(crate) fn furnish(&mut self, plan: &mut Plan, argv: &[OsString]) -> Result<()> {
        if !self.intercepts() {
            return Ok(());
        }
        let environment = &mut plan.environment;
        self.trusted = trust::trusted_in(environment);
        for (name, value) in trust::variables(environment) {
            environment.set(name, value);
        }
        for key in &self.allowlist.secrets {
            environment.set(&key.name, &key.placeholder);
        }
        for key in &self.allowlist.secrets {
            for (name, value) in environment.iter() {
                let place = format!("the variable {}", name.display());
                key.keep_from(&place, value.as_encoded_bytes())?;
            }
            (argv.iter()).try_for_each(|it| key.keep_from("the command", it.as_encoded_bytes()))?;
        }
        Ok(())
    }
}

fn allowlist(spec: &Spec) -> Result<Allowlist> {
    let mut list = Allowlist {
        hosts: spec.allow_net.clone(),
        requests: Vec::new(),
        narrowed: Vec::new(),
        secrets: Vec::new(),
        holds_unlisted: spec.ask,
        has_policy: spec.policy.is_some(),
        private: spec.allow_private.clone(),
        max_connections: spec.max_connections.unwrap_or(Limit(None)),
        max_requests: spec.max_requests.unwrap_or(Limit(None)),
        max_bytes: spec.max_net_bytes.unwrap_or(Limit(None)),
    };
    for rule in &spec.allow_http {
        list.add_request(rule.parse().map_err(Error::invalid)?);
    }
    for secret in &spec.secret {
        let (key, name) = (Key::new(secret)?, &secret.name);
        if spec.env.iter().any(|it| it.name == **name) {
            return Err(Error::invalid(format!(
                "--secret and --env both set {name}; drop the --env"
            )));
        }
        let mut texts = spec.etc.iter().flat_map(|it| &it.value);
        texts.try_for_each(|it| key.keep_from("a file of --etc", it.as_encoded_bytes()))?;
        match list.secrets.iter_mut().find(|it| it.name == *name) {
            Some(same) if same.value == key.value => same.hosts.extend(key.hosts),
            Some(_) => {
                return Err(Error::invalid(format!(
                    "--secret {name} has two values; give each a name of its own"
                )));
            }
            None => list.secrets.push(key),
        }
    }
    if list.max_requests.0.is_some() && list.intercepted().next().is_none() && !spec.is_changeable()
    {
        return Err(Error::invalid(
            "--max-requests only counts requests to the hosts of --secret and --allow-http, and \
             there are none; add --allow-http 'HOST/*'",
        ));
    }
    Ok(list)
}

pub(super) fn check_layers(option: &str, has_namespaces: bool, is_strict: bool) -> Result<()> {
    if !has_namespaces {
        return Err(Error::unsupported(format!(
            "{option} needs a network namespace, so it can't go with --without namespaces; drop \
             one of them"
        )));
    }
    match is_strict {
        false => Ok(()),
        true => Err(Error::invalid(format!(
            "{option} contradicts --seccomp strict, which forbids sockets; drop one of them"
        ))),
    }
}

/// Inside, such a port leads to the host's, which would then be published or lead to itself.
pub(super) fn keep_apart(list: &Allowlist, ports: &[Publication]) -> Result<()> {
    let is_published = |rule: &&HostRule| {
        rule.hosts == Hosts::Loopback && ports.iter().any(|it| rule.port == Some(it.port))
    };
    list.rules().find(is_published).map_or(Ok(()), |rule| {
        Err(Error::invalid(format!(
            "{rule} is the host's port inside, so --publish can't reach a server there; use \
             another port for one of them"
        )))
    })
}
