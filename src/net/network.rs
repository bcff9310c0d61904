//! The supervisor's hold on a sandbox's network, from its launch to its end: the way out, and the
//! ports that lead in.

use std::{
    os::fd::AsFd,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Instant,
};

use launch::{Cannot, Error, GRACE, Result, lock, supervisor::Init};

use super::{
    grants::Later,
    plan::NetworkPlan,
    program::RelayProgram,
    publish::Published,
    trust,
    uplink::{PATIENCE, Slot, Uplink},
    wire::{self, RelayOrder},
};
use crate::{etc::certificates, helper::Channel, namespaces::Namespaces};

pub(crate) struct Network {
    pub(crate) plan: NetworkPlan,
    pub(super) uplink: Slot,
    pub(super) ports: Mutex<Vec<Published>>,
    pub(super) later: Mutex<Later>,
}

pub(super) fn relay_gone() -> Error {
    Error::setup("the network relay has ended, so the network stays off; start a new sandbox")
}

impl Network {
    pub(crate) fn new(plan: NetworkPlan) -> Self {
        Self {
            plan,
            uplink: Arc::default(),
            ports: Mutex::default(),
            later: Mutex::default(),
        }
    }

    /// Puts the launch's rules in force. False if the sandbox failed first: init tells why.
    pub(crate) fn open(&self, init: &Init) -> Result<bool> {
        let plan = &self.plan;
        let program = (plan.has_relay()).then(|| RelayProgram::find(plan.services.as_deref()));
        let program = program.transpose()?;
        let Some(namespaces) = Namespaces::once_set_up(init)? else {
            return Ok(false);
        };
        if let Some(program) = program {
            let mut slot = lock(&self.uplink);
            let uplink = slot.insert(Uplink::new(plan, program, &namespaces, &self.uplink)?);
            if plan.intercepts() {
                Self::add_authority(init, uplink, &plan.trusted)?;
            }
        }
        for (port, listener) in plan.ports.iter().zip(lock(&plan.listeners).drain(..)) {
            let published = Published::start(*port, listener, init, plan.echo)?;
            lock(&self.ports).push(published);
        }
        Ok(true)
    }

    /// An image may have no certificates yet, so it gets the host's with the relay's own.
    #[inline(never)]
    pub(super) fn add_authority(
        init: &Init,
        uplink: &mut Uplink,
        trusted: &[PathBuf],
    ) -> Result<()> {
        let roots = certificates::of_host();
        let order = RelayOrder::MakeAuthority(roots.clone());
        let made: Result<String, String> = uplink.ask(&order, PATIENCE).ok_or_else(relay_gone)?;
        trust::install(init, &[&made.map_err(Error::setup)?, &roots], trusted)?;
        uplink.has_authority = true;
        Ok(())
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
        lock(&self.ports)
            .drain(..)
            .for_each(|it| it.await_answers());
        let uplink = lock(&self.uplink).take();
        uplink.map_or_else(Default::default, |mut uplink| {
            // A relay that is late is killed, with what it had yet to say.
            uplink.flush(5 * GRACE);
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
