//! Starts a worker, hands it one order with its descriptors, and waits for the answer.

use std::{
    cell::Cell,
    io::{Read, Write},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::{net::UnixStream, process::CommandExt},
    },
    path::Path,
    time::Instant,
};

use isolate::sys::{self, fd::MAX_PASSED};
use launch::{
    error::{Cannot, Error, Result},
    supervisor::init::Namespaces,
    waiting::{readable, wait_for},
};
use serde::de::DeserializeOwned;

use crate::{
    files::worker::wire::{CARRIER, COMMIT, Finished, Order, SUBCOMMAND, Slot, Task},
    helper,
    live::gate::{TICK, Wanted},
};

#[derive(Default)]
pub(super) struct WorkerCall<'a> {
    fds: Vec<BorrowedFd<'a>>,
    namespaces: Option<[Slot; 2]>,
    has_committed: Option<&'a Cell<bool>>,
}

impl<'a> WorkerCall<'a> {
    /// For work as the sandbox's user, among its mounts.
    pub(super) fn inside(namespaces: &'a Namespaces) -> Self {
        let mut call = Self::default();
        call.namespaces = Some([call.pass(&namespaces.user), call.pass(&namespaces.mount)]);
        call
    }

    /// For work that asks before it commits. The cell is set when it is told to.
    pub(super) fn committing(has_committed: &'a Cell<bool>) -> Self {
        Self {
            has_committed: Some(has_committed),
            ..Self::default()
        }
    }

    pub(super) fn pass(&mut self, fd: &'a impl AsFd) -> Slot {
        self.fds.push(fd.as_fd());
        Slot(self.fds.len() - 1)
    }

    /// The worker is killed as soon as its work is no longer `wanted`, unless it has committed.
    pub(super) fn run<T: DeserializeOwned>(self, task: Task, wanted: Wanted) -> Result<T> {
        let (socket, workers_end) = UnixStream::pair().cannot("start a worker")?;
        // Only hutch-services serves the control socket. This name survives an upgrade.
        let mut worker = helper::command(Path::new("/proc/self/exe"), SUBCOMMAND, workers_end)
            .arg0(helper::SERVICES)
            .spawn()
            .cannot("start a worker")?;
        let text = self.converse(&socket, task, wanted);
        // It has nothing left to do, and these only fail when it has gone.
        let _ = worker.kill();
        let _ = worker.wait();
        let answer: Finished<T> = serde_json::from_slice(&text?)
            .map_err(|_| Error::setup("the worker was killed, perhaps for lack of memory"))?;
        answer.map_err(|(kind, message)| Error::new(kind, message))
    }

    fn converse(self, mut socket: &UnixStream, task: Task, wanted: Wanted) -> Result<Vec<u8>> {
        let (namespaces, asking) = (self.namespaces, "reach the worker");
        for fds in self.fds.chunks(MAX_PASSED).chain([&[][..]]) {
            sys::fd::send(socket.as_fd(), &[CARRIER], fds).cannot(asking)?;
        }
        let order = serde_json::to_vec(&Order { namespaces, task }).cannot(asking)?;
        socket.write_all(&order).cannot(asking)?;
        while wait_for(
            [Some(readable(socket.as_fd()))],
            Some(Instant::now() + TICK),
        )? == [false]
        {
            wanted()?;
        }
        let mut text = Vec::new();
        socket.take(1).read_to_end(&mut text).cannot(asking)?;
        if text.pop_if(|first| *first == COMMIT).is_some() {
            wanted()?;
            self.has_committed.inspect(|it| it.set(true));
            socket.write_all(&[COMMIT]).cannot(asking)?;
        }
        socket.read_to_end(&mut text).cannot(asking).map(|_| text)
    }
}
