//! The finished spans that wait for their batch. What does not fit is dropped and counted.

use std::{
    mem,
    sync::{Condvar, Mutex},
    time::Duration,
};

use launch::lock;
use opentelemetry_proto::tonic::trace::v1::Span;

/// So many are posted without further delay.
const BATCH: usize = 512;
const CAPACITY: usize = 2048;
/// More room, for commands and cells alone.
const RESERVE: usize = 1024;

#[derive(Default)]
pub(super) struct Outbox {
    state: Mutex<Waiting>,
    changed: Condvar,
}

#[derive(Default)]
struct Waiting {
    spans: Vec<Span>,
    lost: u64,
    is_closed: bool,
}

impl Outbox {
    pub(super) fn add(&self, span: Span, is_job: bool) {
        let mut state = lock(&self.state);
        match state.spans.len() < CAPACITY + if is_job { RESERVE } else { 0 } {
            true => state.spans.push(span),
            false => state.lost += 1,
        }
        if matches!(state.spans.len(), 1 | BATCH) {
            self.changed.notify_one();
        }
    }

    pub(super) fn count_lost(&self, spans: u64) {
        lock(&self.state).lost += spans;
    }

    /// Waits for a span, and then up to `delay` for more. `None` once it is closed.
    pub(super) fn next_batch(&self, delay: Duration) -> Option<Vec<Span>> {
        let below =
            |count| move |state: &mut Waiting| !state.is_closed && state.spans.len() < count;
        let state = self.changed.wait_while(lock(&self.state), below(1)).ok()?;
        let waited = self.changed.wait_timeout_while(state, delay, below(BATCH));
        let (mut state, _) = waited.ok()?;
        (!state.is_closed).then(|| mem::take(&mut state.spans))
    }

    /// Returns what is left, and how many spans were lost.
    pub(super) fn close(&self) -> (Vec<Span>, u64) {
        let mut state = lock(&self.state);
        state.is_closed = true;
        self.changed.notify_one();
        (mem::take(&mut state.spans), state.lost)
    }
}
