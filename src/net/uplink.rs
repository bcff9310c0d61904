//! A sandbox's way out: the sockets and rules inside it, and the relay that serves them. Many
//! commands never connect, so the relay starts on first use where that is safe.
//! A relay that fails or stops answering is killed, which turns the network off.

use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::{Arc, Mutex},
    thread::JoinHandle,
    time::Duration,
};

use launch::{Cannot, Error, Result, lock, spawn_thread, spec::Layer};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::de::DeserializeOwned;

use super::{
    allowlist::Allowlist,
    connections::Connections,
    divert::Diversion,
    inside::Inside,
    plan::NetworkPlan,
    program::{self, RelayProgram},
    proxy::Proxies,
    relay_warnings::RelayWarnings,
    wire::{self, RelayOrder, RelaySetup},
};
use crate::{
    helper::{Channel, HelperProcess},
    namespaces::Namespaces,
};

pub(super) const PATIENCE: Duration = Duration::from_secs(30);

/// It is empty until a host is allowed or may be asked for.
pub(super) type Slot = Arc<Mutex<Option<Uplink>>>;

/// Dropping it ends the relay.
pub(super) struct Uplink {
    pub(super) diversion: Diversion,
    /// As it is now.
    pub(super) list: Allowlist,
    /// Whether the sandbox trusts an authority of the relay's.
    pub(super) has_authority: bool,
    pub(super) warnings: Arc<RelayWarnings>,
    /// With neither this nor `relay`, the network is off for good.
    unstarted: Option<Unstarted>,
    relay: Option<HelperProcess>,
    /// Why the relay did not start when it was first needed.
    pub(super) failure: Option<String>,
    /// The thread that rules on connections and records them, if any does.
    recorder: Option<JoinHandle<()>>,
}

/// All that the relay is started with.
struct Unstarted {
    program: RelayProgram,
    opening: RelaySetup,
    inside: Arc<Inside>,
    warnings: Channel,
    connections: Option<Connections>,
}

impl Uplink {
    /// The caller holds the lock of `slot` until it has stored the result, where the new thread
    /// looks for it.
    #[inline(never)]
    pub(super) fn new(
        plan: &NetworkPlan,
        program: RelayProgram,
        namespaces: &Namespaces,
        slot: &Slot,
    ) -> Result<Self> {
        let connections = Connections::of(plan);
        let (inside, netfilter) = Inside::open(namespaces.user.as_fd(), namespaces.net.as_fd())?;
        let diversion = Diversion {
            netfilter,
            listeners: inside.addresses().collect(),
            holds_unlisted: plan.allowlist.holds_unlisted,
        };
        diversion.set(&plan.allowlist)?;
        let (watching, inside) = ("watch the network relay", Arc::new(inside));
        let (warnings, relays_end) = RelayWarnings::new().cannot(watching)?;
        // A log counts every refusal, and the queues only hold so many. The sandbox must have no
        // way to write the program meanwhile.
        let can_wait =
            connections.is_none() && !plan.writes_host && !plan.intercepts() && program.is_ours();
        let opening = RelaySetup {
            allowlist: plan.allowlist.clone(),
            proxies: Proxies::from_env(),
            has_log: connections.is_some(),
            needs_landlock: !plan.without.contains(&Layer::Landlock),
            needs_seccomp: !plan.without.contains(&Layer::Seccomp),
        };
        let mut uplink = Self {
            diversion,
            list: plan.allowlist.clone(),
            has_authority: false,
            warnings: warnings.into(),
            unstarted: Some(Unstarted {
                program,
                opening,
                inside: Arc::clone(&inside),
                warnings: relays_end,
                connections,
            }),
            relay: None,
            failure: None,
            recorder: None,
        };
        if !can_wait {
            uplink.start()?;
        }
        let (slot, warnings) = (Arc::clone(slot), Arc::clone(&uplink.warnings));
        let echo = plan.echo;
        // Only the relay may hold the sockets once it runs, so that its death closes them.
        let unused = can_wait.then_some(inside);
        let watch = move || {
            if let Some(inside) = unused {
                // The warnings wake this too if the sandbox ends first.
                let sources = inside.fds().chain([warnings.socket.as_fd()]);
                is_any_readable(sources, PollTimeout::NONE);
                lock(&slot).iter_mut().for_each(Self::start_unasked);
            }
            warnings.follow(echo);
        };
        spawn_thread(watch).cannot(watching)?;
        Ok(uplink)
    }

    /// Only the first call does anything. Its error is among the warnings too.
    fn start(&mut self) -> Result<()> {
        let Some(mut it) = self.unstarted.take() else {
            return Ok(());
        };
        let mut start = || {
            let mut relay = wire::RELAY.start_bare(&it.program.path, program::NAME)?;
            let followed = it.connections.take().map(Connections::follow).transpose();
            let log;
            (self.recorder, log) = followed.cannot("watch the connections")?.unzip();
            let mut fds = vec![it.warnings.as_fd()];
            fds.extend(log.iter().map(AsFd::as_fd).chain(it.inside.fds()));
            let error: Option<String> = relay.open(&it.opening, &fds, PATIENCE)?;
            error.map_or(Ok(relay), |error| Err(Error::setup(error)))
        };
        let relay = start().inspect_err(|error| drop(it.warnings.try_send(&error.to_string())))?;
        self.relay = Some(relay);
        Ok(())
    }

    /// For when nobody waits for an error.
    fn start_unasked(&mut self) {
        if let Err(error) = self.start() {
            self.failure = Some(error.to_string());
        }
    }

    /// A short command can end before the watching thread has seen its first packet.
    pub(super) fn relay_if_used(&mut self) -> Option<&mut HelperProcess> {
        let is_used = |it: &Unstarted| is_any_readable(it.inside.fds(), PollTimeout::ZERO);
        if self.unstarted.as_ref().is_some_and(is_used) {
            self.start_unasked();
        }
        self.relay.as_mut()
    }

    pub(super) fn flush(&mut self, patience: Duration) {
        self.relay_if_used();
        self.ask::<()>(&RelayOrder::Flush, patience);
    }

    /// `None` means that no relay runs, by now at the latest.
    pub(super) fn ask<T: DeserializeOwned>(
        &mut self,
        order: &RelayOrder,
        patience: Duration,
    ) -> Option<T> {
        let answer = self.relay.as_mut()?.call(order, &[], patience).ok();
        self.relay.take_if(|_| answer.is_none());
        answer
    }
}

impl Drop for Uplink {
    fn drop(&mut self) {
        self.warnings.stop();
        if self.recorder.is_some() {
            self.ask::<()>(&RelayOrder::Finish, PATIENCE);
        }
        self.relay = None;
        let _ = self.recorder.take().map(JoinHandle::join);
    }
}

fn is_any_readable<'a>(fds: impl Iterator<Item = BorrowedFd<'a>>, timeout: PollTimeout) -> bool {
    let mut fds = Vec::from_iter(fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN)));
    matches!(poll(&mut fds, timeout), Ok(1..))
}
