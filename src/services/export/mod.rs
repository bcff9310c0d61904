//! The OpenTelemetry exporter, a process of its own. One thread turns the supervisor's messages
//! into spans and another posts them, so a slow collector never keeps the queue from being read.

mod collector;
mod outbox;
mod spans;

use std::{
    env,
    sync::{Arc, mpsc},
    time::Instant,
};

use launch::{Cannot, Result, spawn_thread};
use nix::sys::signal::{SigSet, Signal};

use self::{collector::Collector, outbox::Outbox, spans::Spans};
use crate::events::trace::wire::{EXPORTER, Message, TraceSetup, TraceStep};

/// Ends within the timeout once the sandbox or its supervisor has.
pub(crate) fn main() -> Result<u8> {
    // The kernel sends this if the supervisor ends while this process is stopped.
    let hangup = SigSet::from(Signal::SIGHUP);
    hangup.thread_block().cannot("block SIGHUP")?;
    let (mut channel, opening) = EXPORTER.take_up::<TraceSetup>()?;
    let (timeout, delay) = (opening.settings.timeout, opening.settings.delay);
    let collector = Arc::new(Collector::new(&opening.settings)?);
    env::set_current_dir("/").cannot("leave the caller's folder")?;

    let outbox = Arc::new(Outbox::default());
    // Nothing is sent on this channel: it closes when all that holds a sender has finished.
    let (busy, idle) = mpsc::channel::<()>();
    let poster = (Arc::clone(&collector), Arc::clone(&outbox), busy.clone());
    spawn_thread(move || {
        let (collector, outbox, _busy) = poster;
        while let Some(batch) = outbox.next_batch(delay) {
            outbox.count_lost(collector.post(batch));
        }
    })
    .cannot("start a thread")?;

    let mut spans = Spans::new(opening);
    while let Ok(message) = channel.receive::<Message>(None) {
        let is_last = matches!(message.step, TraceStep::Exit);
        spans.take(message, &outbox);
        if is_last {
            break;
        }
    }

    // The last batch holds the sandbox's own span, so it does not wait behind an earlier one.
    let ended_at = Instant::now();
    let (mut batch, lost) = outbox.close();
    batch.extend(spans.finish(lost));
    spawn_thread(move || {
        collector.post(batch);
        drop(busy);
    })
    .cannot("start a thread")?;
    let _ = idle.recv_timeout(timeout.saturating_sub(ended_at.elapsed()));
    Ok(0)
}
