//! What the network relay is to enforce, if it is ever started.

use std::{
    fs::Metadata,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use launch::{
    Error, Result,
    spec::{AddressRange, ByteSize, HostRule, Layer, Limit, Rate, Spec},
};
use serde::{Deserialize, Serialize};

use crate::{events::bus::EventBus, helper, policy::Authorizer};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Allowlist {
    pub(crate) rules: Vec<HostRule>,
    /// Whether a connection that no rule allows is held for approval.
    pub(crate) holds_unlisted: bool,
    /// The ranges that a name may lead into although they are not public.
    pub(crate) private: Vec<AddressRange>,
    pub(crate) max_connections: Limit<Rate>,
    pub(crate) max_bytes: Limit<ByteSize>,
}

pub(crate) struct NetworkPlan {
    /// As it is at launch.
    pub(crate) allowlist: Allowlist,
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
            allowlist: Allowlist {
                rules: spec.allow_net.clone(),
                holds_unlisted: spec.ask,
                private: spec.allow_private.clone(),
                max_connections: spec.max_connections.unwrap_or(Limit(None)),
                max_bytes: spec.max_net_bytes.unwrap_or(Limit(None)),
            },
            services: spec.services.clone(),
            writes_host: spec.may_write_host(),
            echo: None,
            bus: bus.clone(),
            authorizer,
        })
    }

    pub(crate) fn starts_at_launch(&self) -> bool {
        !self.allowlist.rules.is_empty() || self.allowlist.holds_unlisted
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
