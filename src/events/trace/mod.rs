//! Feeds a sandbox's events to the OpenTelemetry exporter, a child `hutch-services`. The queue is a
//! socket's buffer: what does not fit is dropped and counted, so nothing here ever waits.

mod digest;
mod settings;
pub(crate) mod wire;

use std::{io, process::Stdio, sync::Mutex, time::UNIX_EPOCH};

use isolate::sys;
use launch::{Cannot, Error, Result, lock, spec::Spec};
use nix::sys::socket::{getsockopt, setsockopt, sockopt::SndBuf};
use serde_json::json;

pub(crate) use self::settings::{OtlpSettings, has_endpoint};
use self::wire::{Message, TraceSetup, TraceStep};
use super::{Context, Event, labels};
use crate::helper::{self, HelperProcess};

/// The kernel cuts this down to `net.core.wmem_max`.
const QUEUE_BYTES: usize = 1 << 20;

pub(crate) struct Trace(Mutex<Queue>);

impl Trace {
    /// `None` unless the environment asks for a trace of this sandbox. A trace protects nothing,
    /// so what stands in its way is a warning.
    pub(crate) fn start(id: &str, spec: &Spec, warnings: &mut Vec<String>) -> Option<Self> {
        if !has_endpoint() || settings::is_switched_off() || spec.dry_run {
            return None;
        }
        Self::spawn(id, spec, warnings).unwrap_or_else(|why| {
            warnings.push(format!("no trace is sent: {why}"));
            None
        })
    }

    #[inline(never)]
    fn spawn(id: &str, spec: &Spec, warnings: &mut Vec<String>) -> Result<Option<Self>> {
        let Some(opening) = opening(id, spec, warnings)? else {
            return Ok(None);
        };
        let program = helper::find(spec.services.as_deref(), "tracing")?;
        let stderr = match settings::shows_failures() {
            true => Stdio::inherit(),
            false => Stdio::null(),
        };
        let queue = Queue::to(wire::EXPORTER.start(&program, stderr)?).cannot("make a queue")?;
        (queue.exporter.channel.try_send(&opening)).cannot("pass on the OTEL_ variables")?;
        Ok(Some(Self(queue.into())))
    }

    pub(super) fn record(&self, event: &Event) {
        let Some(mut message) = digest::digest(event) else {
            return;
        };
        let mut queue = lock(&self.0);
        message.dropped = queue.dropped;
        let sent = queue.exporter.channel.try_send(&message);
        let sent = sent.or_else(|error| match message.step {
            // The workload can make any number of these, so they are the first to be dropped.
            TraceStep::Span { .. } | TraceStep::Moment { .. } => Err(error),
            TraceStep::Exit => queue.send_within(8, &message),
            _ => queue.send_within(7, &message),
        });
        queue.dropped += u64::from(sent.is_err());
    }
}

fn opening(id: &str, spec: &Spec, warnings: &mut Vec<String>) -> Result<Option<TraceSetup>> {
    let settings = OtlpSettings::read(warnings).map_err(Error::invalid)?;
    let parent = settings::variable("TRACEPARENT").and_then(|text| Context::parse(&text));
    let trace = parent.map_or_else(sys::random, |parent| Ok(parent.trace));
    let sandbox = Context {
        trace: trace.cannot("choose a trace id")?,
        span: sys::random().cannot("choose a span id")?,
        is_sampled: true,
    };
    // A bad label ends the launch, which the span tells of.
    let labels = labels(spec).unwrap_or_default();
    let identity = json!({"sandbox": {"id": id, "name": spec.name}, "label": labels});
    let is_kept = settings::is_sampled(sandbox.trace, parent, warnings);
    let trace_state = parent.and_then(|_| settings::variable("TRACESTATE"));
    Ok(is_kept.then(|| TraceSetup {
        settings,
        at_ns: now_ns(),
        sandbox,
        parent,
        trace_state: trace_state.unwrap_or_default(),
        identity: digest::flattened(json!({"hutch": identity})),
    }))
}

/// A flood may fill six eighths of it. The rest is kept for commands, cells and the exit.
struct Queue {
    exporter: HelperProcess,
    capacity: usize,
    dropped: u64,
}

impl Queue {
    const OPEN_EIGHTHS: usize = 6;

    fn to(exporter: HelperProcess) -> io::Result<Self> {
        setsockopt(&exporter.channel, SndBuf, &QUEUE_BYTES)?;
        // The kernel doubles what it is given.
        let capacity = getsockopt(&exporter.channel, SndBuf)? / 2;
        let queue = Self {
            exporter,
            capacity,
            dropped: 0,
        };
        queue.resize(Self::OPEN_EIGHTHS).map(|()| queue)
    }

    fn resize(&self, eighths: usize) -> io::Result<()> {
        let bytes = self.capacity / 8 * eighths;
        Ok(setsockopt(&self.exporter.channel, SndBuf, &bytes)?)
    }

    fn send_within(&self, eighths: usize, message: &Message) -> io::Result<()> {
        self.resize(eighths)?;
        let sent = self.exporter.channel.try_send(message);
        self.resize(Self::OPEN_EIGHTHS).and(sent)
    }
}

pub(crate) fn now_ns() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64
}
