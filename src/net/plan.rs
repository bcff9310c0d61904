//! What the network relay is to enforce, if it is ever started.

use std::{
    fs::Metadata,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use launch::{
    Error, Result,
    spec::{AddressRange, ByteSize, HostRule, Layer, Rate, Spec},
};

use crate::{events::bus::EventBus, helper, policy::Authorizer};

pub(crate) struct NetworkPlan {
    /// The hosts that are allowed at launch.
    pub(crate) rules: Vec<HostRule>,
    /// Whether a connection to any other is held for approval.
    pub(crate) holds_unlisted: bool,
    pub(crate) private: Vec<AddressRange>,
    pub(crate) max_connections: Option<Rate>,
    pub(crate) max_bytes: Option<ByteSize>,
    pub(crate) services: Option<PathBuf>,
    /// Whether the sandbox can write to the host, now or after a later grant.
    writes_host: bool,
    /// Shows a refusal as it happens. It may block.
    pub(crate) echo: Option<fn(&str)>,
    pub(super) bus: EventBus,
    pub(super) authorizer: Option<Arc<Authorizer>>,
}

impl NetworkPlan {
    pub(crate) fn new(
        spec: &Spec,
        bus: &EventBus,
        authorizer: Option<Arc<Authorizer>>,
    ) -> Result<Self> {
        if !spec.allow_net.is_empty() || spec.ask {
            let option = if spec.ask { "--ask" } else { "--allow-net" };
            Self::check_host(option, spec.uses(Layer::Namespaces))?;
            if spec.seccomp.as_deref() == Some(Path::new("strict")) {
                return Err(Error::invalid(format!(
                    "{option} contradicts --seccomp strict, which forbids sockets; drop one of them"
                )));
            }
        }
        Ok(Self {
            rules: spec.allow_net.clone(),
            holds_unlisted: spec.ask,
            private: spec.allow_private.clone(),
            max_connections: spec.max_connections.and_then(|limit| limit.0),
            max_bytes: spec.max_net_bytes.and_then(|limit| limit.0),
            services: spec.services.clone(),
            writes_host: spec.is_changeable() || !spec.rw.is_empty(),
            echo: None,
            bus: bus.clone(),
            authorizer,
        })
    }

    pub(crate) fn starts_at_launch(&self) -> bool {
        !self.rules.is_empty() || self.holds_unlisted
    }

    /// Whether `program` can wait to be started until the network is used. It must be the one that
    /// was installed with us, as its version is not checked before then. The sandbox must have no
    /// way to write it meanwhile, and a mount or a link can put it in any grant.
    pub(crate) fn can_start_later(&self, program: &Path) -> bool {
        let can_run = |file: Metadata| file.is_file() && file.mode() & 0o111 == 0o111;
        !self.writes_host
            && helper::beside().as_deref() == Some(program)
            && program.symlink_metadata().is_ok_and(can_run)
    }

    pub(crate) fn check_host(option: &str, has_namespaces: bool) -> Result<()> {
        match has_namespaces {
            true => Ok(()),
            false => Err(Error::unsupported(format!(
                "{option} needs a network namespace, so it can't go with --without namespaces; \
                 drop one of them"
            ))),
        }
    }
}
