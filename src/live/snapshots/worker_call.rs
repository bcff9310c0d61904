//! Starts a worker, hands it one order with its descriptors, and waits for the answer.

use std::{
    cell::Cell,
    io::ErrorKind,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    process::Stdio,
    time::Instant,
};

use launch::{Error, Result, supervisor::Init};
use serde::de::DeserializeOwned;

use crate::{
    files::{
        cow::Cow,
        worker::wire::{Bytes, Order, Progress, Root, Slot, Task, WORKER},
    },
    helper,
    image::{root::ImageRoot, store::LAYERS},
    live::gate::{TICK, Wanted},
    namespaces::Namespaces,
};

#[derive(Default)]
pub(super) struct WorkerCall<'a> {
    fds: Vec<BorrowedFd<'a>>,
    namespaces: Option<([Slot; 2], u32)>,
    layers: Vec<(Bytes, Slot)>,
    root: Option<Root>,
    has_committed: Option<&'a Cell<bool>>,
}

impl<'a> WorkerCall<'a> {
    /// For work as the sandbox's user, among its mounts.
    pub(super) fn inside(init: &Init, namespaces: &'a Namespaces) -> Self {
        let mut call = Self::default();
        let slots = [call.pass(&namespaces.user), call.pass(&namespaces.mount)];
        call.namespaces = Some((slots, init.plan.identity.inner_id));
        call
    }

    /// For work on the changes to `cows`, which lie in `homes`.
    pub(super) fn on_layers(cows: &[Cow], homes: &'a [OwnedFd]) -> Self {
        let mut call = Self::default();
        let layer = |(cow, home): (&Cow, _)| (Bytes::of(&cow.source), call.pass(home));
        call.layers = cows.iter().zip(homes).map(layer).collect();
        call
    }

    /// For work on the root of a sandbox in `image`, whose changes are in `upper`.
    pub(super) fn on_root(&mut self, image: &ImageRoot, upper: &'a OwnedFd) {
        self.root = Some(Root {
            upper: self.pass(upper),
            folder: Bytes::of(&image.stored.folder.join(LAYERS)),
            layers: image.stored.layers.clone(),
            made: image.made.iter().map(|path| Bytes::of(path)).collect(),
        });
    }

    /// For work that asks before it commits. The cell is set when it is told to.
    pub(super) fn committing(mut self, has_committed: &'a Cell<bool>) -> Self {
        self.has_committed = Some(has_committed);
        self
    }

    pub(super) fn pass(&mut self, fd: &'a impl AsFd) -> Slot {
        self.fds.push(fd.as_fd());
        Slot(self.fds.len() - 1)
    }

    /// The worker is killed as soon as its work is no longer `wanted`, unless it has committed.
    pub(super) fn run<T: DeserializeOwned>(self, task: Task, wanted: Wanted) -> Result<T> {
        // Only hutch-services serves the control socket.
        let mut worker = WORKER.start(helper::OWN_PROGRAM.as_ref(), Stdio::null())?;
        let order = Order {
            namespaces: self.namespaces,
            layers: self.layers,
            root: self.root,
            task,
        };
        let (mut sent, mut is_committed) = (worker.channel.send(&order, &self.fds, None), false);
        while sent.is_ok() {
            let deadline = (!is_committed).then(|| Instant::now() + TICK);
            match worker.channel.receive(deadline) {
                Ok(Progress::Done(answer)) => return Ok(answer),
                Ok(Progress::Failed(kind, message)) => return Err(Error::new(kind, message)),
                Ok(Progress::Prepared) => {
                    wanted()?;
                    is_committed = true;
                    self.has_committed.inspect(|it| it.set(true));
                    sent = worker.channel.send(&(), &[], None);
                }
                Err(error) if error.kind() == ErrorKind::TimedOut => wanted()?,
                Err(_) => break,
            }
        }
        Err(Error::setup(
            "the worker was killed, perhaps for lack of memory",
        ))
    }
}
