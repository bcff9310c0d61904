//! Changes to a running sandbox's network.

use std::{fmt, path::PathBuf};

use launch::{Error, Result, lock, spec::HostRule, supervisor::Init};

use super::{
    allowlist::Allowlist,
    http_rule::HttpRule,
    network::{Network, relay_gone},
    plan::{check_layers, keep_apart},
    program::{RelayProgram, Sighting},
    publish::{Publication, Published},
    secrets::Key,
    trust,
    uplink::{PATIENCE, Uplink},
    wire::RelayOrder,
};
use crate::namespaces::Namespaces;

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum NetGrant {
    Host(HostRule),
    Requests(HttpRule),
    Secret(Key),
    Port(Publication),
}

/// As its option takes it.
impl fmt::Display for NetGrant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host(it) => it.fmt(f),
            Self::Requests(it) => it.fmt(f),
            Self::Secret(it) => it.fmt(f),
            Self::Port(it) => it.fmt(f),
        }
    }
}

impl NetGrant {
    /// For a revoke, which goes by the name alone. What follows an `@` is left out.
    pub(crate) fn secret_named(text: &str) -> Self {
        Self::Secret(Key {
            name: text.split('@').next().unwrap_or(text).into(),
            ..Key::default()
        })
    }

    /// Its option's config key.
    pub(crate) fn kind(&self) -> &'static str {
        match self {
            Self::Host(_) => "allow_net",
            Self::Requests(_) => "allow_http",
            Self::Secret(_) => "secret",
            Self::Port(_) => "publish",
        }
    }

    /// Whether to grant this only renews `known`, or gives its secret another value.
    pub(crate) fn repeats(&self, known: &Self) -> bool {
        match (self, known) {
            (Self::Secret(new), Self::Secret(known)) => new.name == known.name,
            (Self::Port(new), Self::Port(known)) if new.on_host.port() == 0 => {
                (new.on_host.ip(), new.port) == (known.on_host.ip(), known.port)
                    && !known.is_on_demand
            }
            _ => self == known,
        }
    }

    /// Whether to revoke this takes `known` away. A bare port stands for every way to it.
    pub(crate) fn names(&self, known: &Self) -> bool {
        match (self, known) {
            (Self::Port(asked), Self::Port(known)) if asked.port == known.port => {
                [0, asked.port].contains(&asked.on_host.port()) || asked.on_host == known.on_host
            }
            _ => self.repeats(known),
        }
    }

    pub(crate) fn hosts(&self) -> &[HostRule] {
        match self {
            Self::Host(host) | Self::Requests(HttpRule { host, .. }) => std::slice::from_ref(host),
            Self::Secret(key) => &key.hosts,
            Self::Port(_) => &[],
        }
    }
}

/// What commands that start from now on get, and what must be kept from them.
#[derive(Default)]
pub(super) struct Later {
    variables: Vec<(String, String)>,
    secrets: Vec<Key>,
    secret_files: Vec<PathBuf>,
    /// Set once the sandbox can write to the host.
    sighting: Option<Sighting>,
}

impl Network {
    pub(crate) fn grants_at_launch(&self) -> Vec<NetGrant> {
        let list = &self.plan.allowlist;
        (list.hosts.iter().cloned().map(NetGrant::Host))
            .chain(list.requests.iter().cloned().map(NetGrant::Requests))
            .chain(list.secrets.iter().cloned().map(NetGrant::Secret))
            .chain(self.plan.ports.iter().copied().map(NetGrant::Port))
            .collect()
    }

    /// It must come before a live sandbox can write to the host.
    pub(crate) fn expect_writes(&self) {
        let services = self.plan.services.as_deref();
        (lock(&self.later).sighting).get_or_insert_with(|| Sighting::now(services));
    }

    /// The placeholders and the trust that have been granted since the launch.
    pub(crate) fn later_variables(&self) -> Vec<(String, String)> {
        lock(&self.later).variables.clone()
    }

    /// Refuses text for the sandbox that has the value of a secret. `place` names it in the error.
    pub(crate) fn keep_secrets_from(&self, place: &str, text: &[u8]) -> Result<()> {
        let later = lock(&self.later);
        let mut secrets = self.plan.allowlist.secrets.iter().chain(&later.secrets);
        secrets.try_for_each(|it| it.keep_from(place, text))
    }

    /// The files that its secrets were read from.
    pub(crate) fn secret_files(&self) -> Vec<PathBuf> {
        [&self.plan.secret_files[..], &lock(&self.later).secret_files].concat()
    }

    pub(crate) fn note_secret_file(&self, file: PathBuf) {
        lock(&self.later).secret_files.push(file);
    }

    /// Returns once it is in force. A secret replaces that of its name, and keeps its placeholder.
    /// A host's port 0 becomes the one that was free.
    pub(crate) fn grant(&self, init: &Init, grant: &mut NetGrant) -> Result<()> {
        let is_strict = init.resources.enforced.seccomp.as_deref() == Some("strict");
        let option = format!("--{}", grant.kind().replace('_', "-"));
        check_layers(&option, init.plan.has_namespaces, is_strict)?;
        let mut slot = lock(&self.uplink);
        let mut list = (slot.as_ref().map_or(&self.plan.allowlist, |it| &it.list)).clone();
        let mut ports = Vec::from_iter(lock(&self.ports).iter().map(|it| it.publication));
        match grant {
            NetGrant::Host(rule) => list.hosts.push(rule.clone()),
            NetGrant::Requests(rule) => list.add_request(rule.clone()),
            NetGrant::Secret(key) => {
                self.keep_placeholder(init, key)?;
                list.secrets.retain(|it| it.name != key.name);
                list.secrets.push(key.clone());
            }
            NetGrant::Port(port) => ports.push(*port),
        }
        keep_apart(&list, &ports)?;
        if let NetGrant::Port(port) = grant {
            let listener = port.listen()?;
            let published = Published::start(*port, listener, init, None)?;
            lock(&self.ports).push(published);
            return Ok(());
        }
        let uplink = match &mut *slot {
            Some(uplink) => uplink,
            empty => {
                let program = match &lock(&self.later).sighting {
                    Some(sighting) => sighting.program(),
                    None => RelayProgram::find(self.plan.services.as_deref()),
                }?;
                let namespaces = Namespaces::of(init)?;
                empty.insert(Uplink::new(&self.plan, program, &namespaces, &self.uplink)?)
            }
        };
        let environment = &init.plan.environment;
        if !uplink.has_authority && list.intercepted().next().is_some() {
            Self::add_authority(init, uplink, &trust::trusted_in(environment))?;
            (lock(&self.later).variables).extend(trust::variables(environment));
        }
        uplink.diversion.set(&list)?;
        replace(uplink, list).ok_or_else(relay_gone)?;
        if let NetGrant::Secret(key) = grant {
            let Later {
                variables, secrets, ..
            } = &mut *lock(&self.later);
            secrets.retain(|it| it.name != key.name);
            secrets.push(key.clone());
            variables.retain(|it| it.0 != key.name);
            variables.push((key.name.clone(), key.placeholder.clone()));
        }
        Ok(())
    }

    /// Running programs have the placeholder that this name had first.
    fn keep_placeholder(&self, init: &Init, key: &mut Key) -> Result<()> {
        for (name, value) in init.plan.environment.iter() {
            if launch::holds(value.as_encoded_bytes(), &key.value) {
                return Err(Error::invalid(format!(
                    "the sandbox has read the value of the secret {} in its variable {}; start a \
                     new one without that --env",
                    key.name,
                    name.display()
                )));
            }
        }
        let (later, secrets) = (self.later_variables(), &self.plan.allowlist.secrets);
        let first = secrets.iter().map(|it| (&it.name, &it.placeholder));
        let mut known = first.chain(later.iter().map(|it| (&it.0, &it.1)));
        if let Some((_, placeholder)) = known.find(|it| *it.0 == key.name) {
            key.placeholder.clone_from(placeholder);
        }
        Ok(())
    }

    /// Removes that very grant, and returns how many connections were cut for it.
    pub(crate) fn revoke(&self, grant: &NetGrant) -> Result<usize> {
        if let NetGrant::Port(port) = grant {
            let mut ports = lock(&self.ports);
            let gone = ports.extract_if(.., |it| it.publication == *port);
            return Ok(gone.map(|mut it| it.close()).sum());
        }
        let Some(uplink) = &mut *lock(&self.uplink) else {
            return Ok(0);
        };
        let mut list = uplink.list.clone();
        (list.hosts).retain(|it| !matches!(grant, NetGrant::Host(own) if own == it));
        (list.requests).retain(|it| !matches!(grant, NetGrant::Requests(own) if own == it));
        (list.secrets).retain(|it| !matches!(grant, NetGrant::Secret(own) if own.name == it.name));
        // A relay that has gone took every connection with it.
        let cut = replace(uplink, list.clone()).unwrap_or(0);
        uplink.diversion.set(&list).map(|()| cut)
    }
}

/// A sandbox that can be changed has started its relay.
fn replace(uplink: &mut Uplink, list: Allowlist) -> Option<usize> {
    let cut = uplink.ask(&RelayOrder::Replace(list.clone().into()), PATIENCE)?;
    uplink.list = list;
    Some(cut)
}
