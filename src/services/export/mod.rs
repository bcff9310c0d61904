//! The OpenTelemetry exporter, a process of its own. One thread turns the supervisor's messages
//! into spans and another posts them, so a slow collector never keeps the queue from being read.

mod collector;
mod outbox;
mod route;
mod spans;

use std::{
    env,
    fs::File,
    io,
    os::fd::{AsFd, AsRawFd},
    sync::{Arc, mpsc},
    thread,
    time::Instant,
};

use isolate::sys;
use launch::error::{Cannot, Error, Result};
use nix::sys::{
    signal::{SigSet, Signal},
    socket::{MsgFlags, recv},
};
use serde::de::DeserializeOwned;

use self::{collector::Collector, outbox::Outbox, spans::Spans};
use crate::events::trace::wire::{MAX_PACKET, Message, Opening, Step};

/// Ends within the timeout once the sandbox or its supervisor has.
pub(crate) fn main() -> Result<u8> {
    // The kernel sends this if the supervisor ends while this process is stopped.
    let hangup = SigSet::from(Signal::SIGHUP);
    hangup.thread_block().cannot("block SIGHUP")?;
    let null = File::open("/dev/null").cannot("open /dev/null")?;
    sys::fd::replace_inherited(null.as_fd()).cannot("close the caller's descriptors")?;
    let mut packet = vec![0; MAX_PACKET];
    let opening: Opening =
        receive(&mut packet).ok_or_else(|| Error::invalid("only hutch can start its exporter"))?;
    let (timeout, delay) = (opening.settings.timeout, opening.settings.delay);
    let collector = Arc::new(Collector::new(&opening.settings)?);
    env::set_current_dir("/").cannot("leave the caller's folder")?;

    let outbox = Arc::new(Outbox::default());
    // Nothing is sent on this channel: it closes when all that holds a sender has finished.
    let (busy, idle) = mpsc::channel::<()>();
    let poster = (Arc::clone(&collector), Arc::clone(&outbox), busy.clone());
    in_background(move || {
        let (collector, outbox, _busy) = poster;
        while let Some(batch) = outbox.next_batch(delay) {
            outbox.count_lost(collector.post(batch));
        }
    })?;

    let mut spans = Spans::new(opening);
    while let Some(message) = receive::<Message>(&mut packet) {
        let is_last = matches!(message.step, Step::Exit);
        spans.take(message, &outbox);
        if is_last {
            break;
        }
    }

    // The last batch holds the sandbox's own span, so it does not wait behind an earlier one.
    let ended_at = Instant::now();
    let (mut batch, lost) = outbox.close();
    batch.extend(spans.finish(lost));
    in_background(move || {
        collector.post(batch);
        drop(busy);
    })?;
    let _ = idle.recv_timeout(timeout.saturating_sub(ended_at.elapsed()));
    Ok(0)
}

fn in_background(work: impl FnOnce() + Send + 'static) -> Result<()> {
    let thread = thread::Builder::new().spawn(work);
    thread.map(drop).cannot("start a thread")
}

/// `None` once the supervisor has gone.
fn receive<T: DeserializeOwned>(packet: &mut [u8]) -> Option<T> {
    loop {
        match recv(io::stdin().as_raw_fd(), packet, MsgFlags::empty()) {
            Err(nix::Error::EINTR) => {}
            length => return serde_json::from_slice(&packet[..length.ok()?]).ok(),
        }
    }
}
