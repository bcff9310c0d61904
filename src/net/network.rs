//! The supervisor's hold on the network relay, which only starts once a host is allowed
//! or may be asked for. A relay that fails or stops answering is killed, which turns the network off.

use std::{
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    path::PathBuf,
    process::Child,
    sync::{Arc, Mutex},
    thread::JoinHandle,
    time::{Duration, Instant},
};

use isolate::sys;
use launch::{
    error::{Cannot, Error, Result, cause},
    mutex::lock,
    spec::HostRule,
    supervisor::init::{Init, Namespaces, channel_pair},
    waiting::{GRACE, has_passed, readable, wait_for},
};
use nix::sys::socket::{Shutdown, shutdown};

use super::{connections::Connections, plan::NetworkPlan, relay_warnings::RelayWarnings, wire};
use crate::helper::{self, SERVICES};

/// The first order may have to wait for the kernel to load modules.
const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) struct Network {
    pub(crate) plan: NetworkPlan,
    relay: Mutex<Option<RelayProcess>>,
}

impl Network {
    pub(crate) fn new(plan: NetworkPlan) -> Self {
        let relay = Mutex::default();
        Self { plan, relay }
    }

    /// Puts the launch's rules in force. False if the sandbox failed first: init tells why.
    pub(crate) fn open(&self, init: &Init) -> Result<bool> {
        // The relay loads while init builds the sandbox.
        let mut relay = RelayProcess::spawn(&self.plan)?;
        let namespaces = match init.namespaces() {
            Err(_) if awaits(init.pidfd(), GRACE) => return Ok(false),
            result => result?,
        };
        relay.open(&self.plan, &namespaces)?;
        for rules in self.plan.rules.chunks(wire::RULES_PER_ORDER) {
            let rules: Vec<_> = rules.iter().map(HostRule::to_string).collect();
            relay.order(wire::ALLOW, &rules.join(" "))?;
        }
        *lock(&self.relay) = Some(relay);
        Ok(true)
    }

    /// Returns once the rule is in force. A rule that is there already is not added again.
    pub(crate) fn allow(&self, init: &Init, rule: &HostRule) -> Result<()> {
        let mut slot = lock(&self.relay);
        let relay = match &mut *slot {
            Some(relay) => relay,
            empty => {
                NetworkPlan::check_host("--allow-net", init.plan.has_namespaces)?;
                if init.resources.enforced.seccomp.as_deref() == Some("strict") {
                    return Err(Error::invalid(
                        "--allow-net contradicts --seccomp strict, which forbids sockets; start a \
                         new sandbox",
                    ));
                }
                let mut relay = RelayProcess::spawn(&self.plan)?;
                relay.open(&self.plan, &init.namespaces()?)?;
                empty.insert(relay)
            }
        };
        relay.order(wire::ALLOW, &rule.to_string()).map(drop)
    }

    /// Removes that very rule, and returns how many connections were cut for it.
    pub(crate) fn revoke(&self, rule: &HostRule) -> Result<usize> {
        let slot = lock(&self.relay);
        let Some(relay) = &*slot else { return Ok(0) };
        let answer = relay.ask(&format!("{} {rule}", wire::REVOKE), &[], PATIENCE);
        // A relay that has gone took every connection with it.
        answer.unwrap_or(Ok(0))
    }

    /// What was refused since the last call, each line once.
    pub(crate) fn take_messages(&self) -> Vec<String> {
        let slot = lock(&self.relay);
        slot.as_ref().map_or_else(Vec::new, |relay| {
            relay.ask(wire::FLUSH, &[], PATIENCE);
            relay.warnings.take_fresh()
        })
    }

    /// For when the sandbox's processes have gone: has what they sent delivered.
    pub(crate) fn deliver(&self) -> Result<Option<Uploads>> {
        let slot = lock(&self.relay);
        let Some(relay) = &*slot else { return Ok(None) };
        let (socket, relays_end) = channel_pair()?;
        // A relay that has gone took every connection with it, and that has been said.
        let sent = wire::send(relay.orders.as_fd(), wire::DELIVER, &[relays_end.as_fd()]);
        let deadline = Instant::now() + wire::DELIVERY_TIME + GRACE;
        Ok(sent.ok().map(|()| Uploads { socket, deadline }))
    }

    /// Ends the relay. Returns all that it said, and how many of those lines were echoed.
    pub(crate) fn close(&self) -> (Vec<String>, usize) {
        lock(&self.relay)
            .take()
            .map_or_else(Default::default, |relay| {
                relay.ask(wire::FLUSH, &[], GRACE);
                let warnings = Arc::clone(&relay.warnings);
                warnings.stop();
                drop(relay);
                warnings.finish()
            })
    }
}

/// What an ended sandbox sent. It is readable once that has been delivered or given up.
pub(crate) struct Uploads {
    socket: OwnedFd,
    deadline: Instant,
}

impl Uploads {
    /// When the relay should have answered.
    pub(crate) fn deadline(&self) -> Instant {
        self.deadline
    }

    /// Has the relay answer at once.
    pub(crate) fn hurry(&self) {
        let _ = shutdown(self.socket.as_raw_fd(), Shutdown::Write);
    }

    pub(crate) fn loss(self) -> Option<String> {
        let is_answered = awaits(self.as_fd(), Duration::ZERO);
        match is_answered.then(|| wire::receive(self.as_fd())).flatten() {
            Some((answer, _)) => (answer != wire::DELIVERED).then_some(answer),
            None => Some("what the sandbox sent may be lost: the network relay has failed".into()),
        }
    }
}

impl AsFd for Uploads {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Dropping it ends the process.
struct RelayProcess {
    program: PathBuf,
    process: Child,
    /// The program that embeds us may reap our children, which frees their ids.
    pidfd: Option<OwnedFd>,
    orders: OwnedFd,
    warnings: Arc<RelayWarnings>,
    /// The thread that rules on connections and records them, if any does.
    recorder: Option<JoinHandle<()>>,
}

impl RelayProcess {
    fn spawn(plan: &NetworkPlan) -> Result<Self> {
        let program = helper::find(plan.services.as_deref(), "--allow-net")?;
        let (orders, relays_end) = channel_pair()?;
        let warnings = RelayWarnings::new()?.into();
        let process = helper::command(&program, wire::SUBCOMMAND, relays_end)
            .spawn()
            .map_err(|error| {
                let (program, why) = (program.display(), cause(error));
                Error::setup(format!("cannot start the network relay {program}: {why}"))
            })?;
        Ok(Self {
            pidfd: sys::process::open_pidfd(process.id() as i32).ok(),
            program,
            process,
            orders,
            warnings,
            recorder: None,
        })
    }

    fn open(&mut self, plan: &NetworkPlan, namespaces: &Namespaces) -> Result<()> {
        let mut log = None;
        if Connections::are_watched(plan) {
            let (ours, relays_end) = channel_pair()?;
            self.recorder = Some(Connections::follow(plan, ours).cannot("watch the connections")?);
            log = Some(relays_end);
        }
        let writer = self.warnings.take_writer();
        let fds: Vec<_> = (writer.iter().chain([&namespaces.user, &namespaces.net]))
            .chain(&log)
            .map(AsFd::as_fd)
            .collect();
        self.ask(wire::OPEN, &fds, PATIENCE).unwrap_or_else(|| {
            Err(Error::setup(format!(
                "{} did not start as a network relay; install the {SERVICES} of this version",
                self.program.display()
            )))
        })?;
        for range in &plan.private {
            self.order(wire::PRIVATE, &range.to_string())?;
        }
        if let Some(rate) = plan.max_connections {
            self.order(wire::CONNECTIONS, &rate.to_string())?;
        }
        if let Some(bytes) = plan.max_bytes {
            self.order(wire::BYTES, &bytes.to_string())?;
        }
        if plan.holds_unlisted {
            self.order(wire::HOLD, "")?;
        }
        self.warnings
            .follow(plan.echo)
            .cannot("watch the network relay")
    }

    fn order(&self, verb: &str, what: &str) -> Result<usize> {
        self.ask(&format!("{verb} {what}"), &[], PATIENCE)
            .unwrap_or_else(|| {
                Err(Error::setup(
                    "the network relay has ended, so the network stays off; start a new sandbox",
                ))
            })
    }

    /// `None` means that the relay has gone, by now at the latest.
    fn ask(&self, order: &str, fds: &[BorrowedFd], patience: Duration) -> Option<Result<usize>> {
        let orders = self.orders.as_fd();
        let is_answered = wire::send(orders, order, fds).is_ok() && awaits(orders, patience);
        let Some((answer, _)) = is_answered.then(|| wire::receive(orders)).flatten() else {
            self.kill();
            return None;
        };
        Some(answer.parse().map_err(|_| Error::setup(answer)))
    }

    fn kill(&self) {
        // Either of these ends it, and they only fail when it has gone.
        let _ = shutdown(self.orders.as_raw_fd(), Shutdown::Both);
        if let Some(pidfd) = &self.pidfd {
            let _ = sys::process::signal(pidfd.as_fd(), libc::SIGKILL);
            awaits(pidfd.as_fd(), PATIENCE);
        }
    }
}

impl Drop for RelayProcess {
    fn drop(&mut self) {
        self.warnings.stop();
        if self.recorder.is_some() {
            self.ask(wire::FINISH, &[], PATIENCE);
        }
        self.kill();
        let _ = self.process.wait();
        let _ = self.recorder.take().map(JoinHandle::join);
    }
}

/// Whether `fd` becomes readable in time.
fn awaits(fd: BorrowedFd, patience: Duration) -> bool {
    let deadline = Some(Instant::now() + patience);
    loop {
        match wait_for([Some(readable(fd))], deadline) {
            Ok([false]) if !has_passed(deadline) => {}
            result => return result == Ok([true]),
        }
    }
}
