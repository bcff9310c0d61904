//! Feeds a sandbox's events to the OpenTelemetry exporter, a child `hutch-services`. The queue is a
//! socket's buffer: what does not fit is dropped and counted, so nothing here ever waits.

mod digest;
mod sampler;
mod settings;
pub(crate) mod wire;

use std::{
    os::fd::{AsFd, AsRawFd, OwnedFd},
    path::Path,
    process::{Child, Stdio},
    sync::{Mutex, PoisonError},
    thread,
    time::{SystemTime, UNIX_EPOCH},
};

use isolate::sys;
use launch::{
    error::{Cannot, Error, Result},
    mutex::lock,
    spec::Spec,
};
use nix::sys::socket::{
    AddressFamily, Shutdown, SockFlag, SockType, getsockopt, setsockopt, shutdown, socketpair,
    sockopt::SndBuf,
};
use serde::Serialize;
use serde_json::json;

pub(crate) use self::settings::{Settings, has_endpoint};
use self::wire::{Opening, Step};
use super::{Context, Event, Sink};
use crate::helper;

/// The kernel cuts this down to `net.core.wmem_max`.
const QUEUE_BYTES: usize = 1 << 20;

pub(crate) struct Trace {
    queue: Mutex<Queue>,
    exporter: Option<Child>,
}

impl Trace {
    /// `None` unless the environment asks for a trace of this sandbox. A trace protects nothing,
    /// so what stands in its way is a warning.
    pub(crate) fn start(id: &str, spec: &Spec, warnings: &mut Vec<String>) -> Option<Self> {
        if !has_endpoint() || settings::is_switched_off() || spec.dry_run {
            return None;
        }
        let services = || helper::find(spec.services.as_deref(), "tracing");
        let started = opening(id, spec, warnings).and_then(|opening| {
            opening
                .map(|opening| Self::spawn(&services()?, &opening))
                .transpose()
        });
        started.unwrap_or_else(|why| {
            warnings.push(format!("no trace is sent: {why}"));
            None
        })
    }

    fn spawn(program: &Path, opening: &Opening) -> Result<Self> {
        let (queue, exporters_end) = Queue::new().cannot("make a queue")?;
        queue.send(opening).cannot("pass on the OTEL_ variables")?;
        let exporter = helper::command(program, wire::SUBCOMMAND, exporters_end)
            .stderr(match settings::shows_failures() {
                true => Stdio::inherit(),
                false => Stdio::null(),
            })
            .spawn()
            .cannot(format_args!("start {}", program.display()))?;
        Ok(Self {
            queue: Mutex::new(queue),
            exporter: Some(exporter),
        })
    }
}

fn opening(id: &str, spec: &Spec, warnings: &mut Vec<String>) -> Result<Option<Opening>> {
    let settings = Settings::read(warnings).map_err(Error::invalid)?;
    let parent = settings::variable("TRACEPARENT").and_then(|text| Context::parse(&text));
    let trace = parent.map_or_else(sys::random, |parent| Ok(parent.trace));
    let sandbox = Context {
        trace: trace.cannot("choose a trace id")?,
        span: sys::random().cannot("choose a span id")?,
        is_sampled: true,
    };
    // A bad label ends the launch, which the span tells of.
    let labels = spec.labels().unwrap_or_default();
    let identity = json!({"sandbox": {"id": id, "name": spec.name}, "label": labels});
    let is_kept = settings::sampler(warnings).keeps(sandbox.trace, parent);
    let trace_state = parent.and_then(|_| settings::variable("TRACESTATE"));
    Ok(is_kept.then(|| Opening {
        settings,
        at_ns: now_ns(),
        sandbox,
        parent,
        trace_state: trace_state.unwrap_or_default(),
        identity: digest::flattened(json!({"hutch": identity})),
    }))
}

impl Sink for Trace {
    fn record(&self, event: &Event) -> Result<()> {
        if let Some(mut message) = digest::digest(event) {
            let mut queue = lock(&self.queue);
            message.dropped = queue.dropped;
            let sent = queue.send(&message).or_else(|error| match &message.step {
                step if step.can_flood() => Err(error),
                Step::Exit => queue.send_within(8, &message),
                _ => queue.send_within(7, &message),
            });
            queue.dropped += u64::from(sent.is_err());
        }
        Ok(())
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        let queue = self.queue.get_mut().unwrap_or_else(PoisonError::into_inner);
        // A fork of the caller may hold a copy, which would hide a plain close.
        let _ = shutdown(queue.socket.as_raw_fd(), Shutdown::Write);
        // It may still be talking to the collector, so a thread reaps it, and takes no signals.
        if let Some(mut exporter) = self.exporter.take()
            && let Ok(None) = exporter.try_wait()
            && let Ok(_blocked) = sys::signal::AllBlocked::new()
        {
            let reaper = thread::Builder::new().name("hutch-trace".into());
            let _ = reaper.spawn(move || exporter.wait());
        }
    }
}

/// A flood may fill six eighths of it. The rest is kept for commands, cells and the exit.
struct Queue {
    socket: OwnedFd,
    capacity: usize,
    dropped: u64,
}

impl Queue {
    const OPEN_EIGHTHS: usize = 6;

    fn new() -> nix::Result<(Self, OwnedFd)> {
        let (kind, flags) = (SockType::SeqPacket, SockFlag::SOCK_CLOEXEC);
        let (socket, other_end) = socketpair(AddressFamily::Unix, kind, None, flags)?;
        setsockopt(&socket, SndBuf, &QUEUE_BYTES)?;
        let queue = Self {
            // The kernel doubles what it is given.
            capacity: getsockopt(&socket, SndBuf)? / 2,
            socket,
            dropped: 0,
        };
        queue.resize(Self::OPEN_EIGHTHS)?;
        Ok((queue, other_end))
    }

    fn resize(&self, eighths: usize) -> nix::Result<()> {
        setsockopt(&self.socket, SndBuf, &(self.capacity / 8 * eighths))
    }

    fn send(&self, message: &impl Serialize) -> nix::Result<()> {
        match serde_json::to_vec(message) {
            Ok(packet) if packet.len() <= wire::MAX_PACKET => {
                sys::fd::send(self.socket.as_fd(), &packet, &[]).map(drop)
            }
            _ => Err(nix::Error::EMSGSIZE),
        }
    }

    fn send_within(&self, eighths: usize, message: &impl Serialize) -> nix::Result<()> {
        self.resize(eighths)?;
        let sent = self.send(message);
        self.resize(Self::OPEN_EIGHTHS).and(sent)
    }
}

pub(crate) fn now_ns() -> u64 {
    let now = SystemTime::now().duration_since(UNIX_EPOCH);
    now.unwrap_or_default().as_nanos() as u64
}
