//! The supervisor's hold on a sandbox's network: the sockets and rules inside it, and the relay
//! that serves them. Many commands never connect, so the relay starts on first use where that is
//! safe.
//! A relay that fails or stops answering is killed, which turns the network off.

use std::{
    os::fd::{AsFd, BorrowedFd},
    path::PathBuf,
    process::Stdio,
    sync::{Arc, Mutex},
    thread::JoinHandle,
    time::{Duration, Instant},
};

use launch::{Cannot, Error, GRACE, Result, lock, spawn_thread, spec::HostRule, supervisor::Init};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::{
    connections::Connections,
    divert::Diversion,
    inside::Inside,
    plan::NetworkPlan,
    proxy::Proxies,
    relay_warnings::RelayWarnings,
    wire::{self, RelayOrder, RelaySetup},
};
use crate::{
    helper::{self, Channel, HelperProcess},
    namespaces::Namespaces,
};

const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) struct Network {
    pub(crate) plan: NetworkPlan,
    /// It is empty until a host is allowed or may be asked for.
    uplink: Arc<Mutex<Option<Uplink>>>,
}

impl Network {
    pub(crate) fn new(plan: NetworkPlan) -> Self {
        let uplink = Arc::default();
        Self { plan, uplink }
    }

    /// Puts the launch's rules in force. False if the sandbox failed first: init tells why.
    pub(crate) fn open(&self, init: &Init) -> Result<bool> {
        let program = helper::find(self.plan.services.as_deref(), "--allow-net")?;
        let Some(namespaces) = Namespaces::once_set_up(init)? else {
            return Ok(false);
        };
        let mut slot = lock(&self.uplink);
        *slot = Some(self.connect(program, &namespaces)?);
        Ok(true)
    }

    /// The caller holds the lock until it has stored the result, where the new thread looks for it.
    fn connect(&self, program: PathBuf, namespaces: &Namespaces) -> Result<Uplink> {
        let (connections, plan) = (Connections::of(&self.plan), &self.plan);
        let (inside, netfilter) = Inside::open(namespaces.user.as_fd(), namespaces.net.as_fd())?;
        let diversion = Diversion {
            netfilter,
            listeners: inside.addresses().collect(),
            holds_unlisted: plan.allowlist.holds_unlisted,
        };
        diversion.set(&plan.allowlist.rules)?;
        let (watching, inside) = ("watch the network relay", Arc::new(inside));
        let (warnings, relays_end) = RelayWarnings::new().cannot(watching)?;
        // A log counts every refusal, and the queues only hold so many.
        let can_wait = connections.is_none() && plan.can_start_later(&program);
        let opening = RelaySetup {
            allowlist: plan.allowlist.clone(),
            proxies: Proxies::from_env(),
            has_log: connections.is_some(),
        };
        let mut uplink = Uplink {
            diversion,
            rules: plan.allowlist.rules.clone(),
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
        let (slot, warnings) = (Arc::clone(&self.uplink), Arc::clone(&uplink.warnings));
        let echo = plan.echo;
        // Only the relay may hold the sockets once it runs, so that its death closes them.
        let unused = can_wait.then_some(inside);
        let watch = move || {
            if let Some(inside) = unused {
                // The warnings wake this too if the sandbox ends first.
                let sources = inside.fds().chain([warnings.socket.as_fd()]);
                is_any_readable(sources, PollTimeout::NONE);
                lock(&slot).iter_mut().for_each(Uplink::start_unasked);
            }
            warnings.follow(echo);
        };
        spawn_thread(watch).cannot(watching)?;
        Ok(uplink)
    }

    /// Returns once the rule is in force. A rule that is there already is not added again.
    pub(crate) fn allow(&self, init: &Init, rule: &HostRule) -> Result<()> {
        let mut slot = lock(&self.uplink);
        let uplink = match &mut *slot {
            Some(uplink) => uplink,
            empty => {
                NetworkPlan::check_host("--allow-net", init.plan.has_namespaces)?;
                if init.resources.enforced.seccomp.as_deref() == Some("strict") {
                    return Err(Error::invalid(
                        "--allow-net contradicts --seccomp strict, which forbids sockets; start a \
                         new sandbox",
                    ));
                }
                let services = self.plan.services.as_deref();
                let program = helper::find_own(services, "--allow-net")?;
                empty.insert(self.connect(program, &Namespaces::of(init)?)?)
            }
        };
        if uplink.rules.contains(rule) {
            return Ok(());
        }
        uplink.start()?;
        let rules = [&uplink.rules[..], std::slice::from_ref(rule)].concat();
        uplink.diversion.set(&rules)?;
        let answer = uplink.ask(&RelayOrder::Allow(rule.clone()), PATIENCE);
        answer.map(|_| uplink.rules = rules).ok_or_else(|| {
            Error::setup(
                "the network relay has ended, so the network stays off; start a new sandbox",
            )
        })
    }

    /// Removes that very rule, and returns how many connections were cut for it.
    pub(crate) fn revoke(&self, rule: &HostRule) -> Result<usize> {
        let Some(uplink) = &mut *lock(&self.uplink) else {
            return Ok(0);
        };
        uplink.start_unasked();
        uplink.rules.retain(|other| other != rule);
        // A relay that has gone took every connection with it.
        let cut = uplink.ask(&RelayOrder::Revoke(rule.clone()), PATIENCE);
        uplink.diversion.set(&uplink.rules)?;
        Ok(cut.unwrap_or(0))
    }

    /// What was refused since the last call, each line once.
    pub(crate) fn take_messages(&self) -> Vec<String> {
        lock(&self.uplink).as_mut().map_or_else(Vec::new, |uplink| {
            uplink.flush(PATIENCE);
            uplink.warnings.take_fresh()
        })
    }

    /// For when the sandbox's processes have gone: has what they sent delivered.
    pub(crate) fn deliver(&self) -> Result<Option<Uploads>> {
        let mut slot = lock(&self.uplink);
        let Some(relay) = slot.as_mut().and_then(Uplink::relay_if_used) else {
            return Ok(None);
        };
        let (channel, relays_end) = Channel::pair(wire::SHORT).cannot("reach the network relay")?;
        // A relay that has gone took every connection with it, and that has been said.
        let (order, now) = (RelayOrder::Deliver, Instant::now());
        let sent = relay.channel.send(&order, &[relays_end.as_fd()], Some(now));
        let deadline = now + wire::DELIVERY_TIME + GRACE;
        Ok(sent.ok().map(|()| Uploads { channel, deadline }))
    }

    /// The kernel accepts a connection for a relay that has not started, so a command can take what
    /// it sent for delivered.
    pub(crate) fn failure(&self) -> Option<String> {
        let mut slot = lock(&self.uplink);
        slot.as_mut()?.relay_if_used();
        let why = slot.as_ref()?.failure.as_ref()?;
        Some(format!("what the sandbox sent was lost: {why}"))
    }

    /// Ends the relay. Returns all that it said, and how many of those lines were echoed.
    pub(crate) fn close(&self) -> (Vec<String>, usize) {
        let uplink = lock(&self.uplink).take();
        uplink.map_or_else(Default::default, |mut uplink| {
            uplink.flush(GRACE);
            let warnings = Arc::clone(&uplink.warnings);
            drop(uplink);
            warnings.finish()
        })
    }
}

/// The watching thread shares the uplink, and must not keep it.
impl Drop for Network {
    fn drop(&mut self) {
        lock(&self.uplink).take();
    }
}

/// What an ended sandbox sent. Its channel is readable once that has been delivered or given up.
pub(crate) struct Uploads {
    pub(crate) channel: Channel,
    /// When the relay should have answered.
    pub(crate) deadline: Instant,
}

impl Uploads {
    /// Has the relay answer at once.
    pub(crate) fn hurry(&self) {
        self.channel.stop_sending();
    }

    pub(crate) fn loss(mut self) -> Option<String> {
        let failed =
            |_| Some("what the sandbox sent may be lost: the network relay has failed".into());
        (self.channel.receive(Some(Instant::now()))).unwrap_or_else(failed)
    }
}

/// A sandbox's way out. Dropping it ends the relay.
struct Uplink {
    diversion: Diversion,
    rules: Vec<HostRule>,
    warnings: Arc<RelayWarnings>,
    /// With neither this nor `relay`, the network is off for good.
    unstarted: Option<Unstarted>,
    relay: Option<HelperProcess>,
    /// Why the relay did not start when it was first needed.
    failure: Option<String>,
    /// The thread that rules on connections and records them, if any does.
    recorder: Option<JoinHandle<()>>,
}

/// All that the relay is started with.
struct Unstarted {
    program: PathBuf,
    opening: RelaySetup,
    inside: Arc<Inside>,
    warnings: Channel,
    connections: Option<Connections>,
}

impl Uplink {
    /// Only the first call does anything. Its error is among the warnings too.
    fn start(&mut self) -> Result<()> {
        let Some(mut it) = self.unstarted.take() else {
            return Ok(());
        };
        let mut start = || {
            let mut relay = wire::RELAY.start(&it.program, Stdio::null())?;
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
    fn relay_if_used(&mut self) -> Option<&mut HelperProcess> {
        let is_used = |it: &Unstarted| is_any_readable(it.inside.fds(), PollTimeout::ZERO);
        if self.unstarted.as_ref().is_some_and(is_used) {
            self.start_unasked();
        }
        self.relay.as_mut()
    }

    fn flush(&mut self, patience: Duration) {
        self.relay_if_used();
        self.ask(&RelayOrder::Flush, patience);
    }

    /// `None` means that no relay runs, by now at the latest.
    fn ask(&mut self, order: &RelayOrder, patience: Duration) -> Option<usize> {
        let answer = self.relay.as_mut()?.call(order, &[], patience).ok();
        self.relay.take_if(|_| answer.is_none());
        answer
    }
}

impl Drop for Uplink {
    fn drop(&mut self) {
        self.warnings.stop();
        if self.recorder.is_some() {
            self.ask(&RelayOrder::Finish, PATIENCE);
        }
        self.relay = None;
        let _ = self.recorder.take().map(JoinHandle::join);
    }
}

fn is_any_readable<'a>(fds: impl Iterator<Item = BorrowedFd<'a>>, timeout: PollTimeout) -> bool {
    let mut fds = Vec::from_iter(fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN)));
    matches!(poll(&mut fds, timeout), Ok(1..))
}
