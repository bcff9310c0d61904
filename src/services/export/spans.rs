//! Builds spans from the supervisor's messages, and keeps those that have not ended.

use std::collections::BTreeMap;

use isolate::sys;
use opentelemetry_proto::tonic::{
    common::v1::{AnyValue, KeyValue, any_value},
    trace::v1::{
        Span, SpanFlags, Status,
        span::{Event, Link, SpanKind},
        status::StatusCode,
    },
};
use serde_json::Value;

use super::outbox::Outbox;
use crate::events::{
    Context,
    trace::{
        now_ns,
        wire::{Attributes, Message, TraceSetup, TraceStep},
    },
};

const MAX_EVENTS: usize = 128;
const MAX_OPEN: usize = 4096;
const SAMPLED_LOCAL: u32 = 1 | SpanFlags::ContextHasIsRemoteMask as u32;
const SAMPLED_REMOTE: u32 = SAMPLED_LOCAL | SpanFlags::ContextIsRemoteMask as u32;

pub(super) struct Spans {
    opening: TraceSetup,
    sandbox: Span,
    /// The commands and cells that are running, by number.
    jobs: BTreeMap<u64, Span>,
    dropped_by_supervisor: u64,
}

impl Spans {
    pub(super) fn new(opening: TraceSetup) -> Self {
        let mut sandbox = below_sandbox(&opening, "hutch.sandbox".into(), opening.at_ns);
        sandbox.span_id = opening.sandbox.span.into();
        sandbox.parent_span_id.clear();
        if let Some(parent) = opening.parent {
            (sandbox.parent_span_id, sandbox.flags) = (parent.span.into(), SAMPLED_REMOTE);
        }
        Self {
            opening,
            sandbox,
            jobs: BTreeMap::new(),
            dropped_by_supervisor: 0,
        }
    }

    pub(super) fn take(&mut self, message: Message, outbox: &Outbox) {
        let (at_ns, attributes) = (message.at_ns, key_values(message.attributes));
        self.dropped_by_supervisor = message.dropped;
        match message.step {
            TraceStep::Describe => self.sandbox.attributes.extend(attributes),
            TraceStep::Begin {
                number,
                name,
                caller,
            } => {
                let mut span = below_sandbox(&self.opening, name, at_ns);
                span.attributes.extend(attributes);
                self.jobs
                    .extend(self.place(span, caller).map(|span| (number, span)));
                // Only ends that never came can add up to this.
                if self.jobs.len() > MAX_OPEN {
                    self.jobs.pop_first();
                    outbox.count_lost(1);
                }
            }
            TraceStep::End { number } => {
                if let Some(mut span) = self.jobs.remove(&number) {
                    end(&mut span, at_ns, attributes, message.error);
                    outbox.add(span, true);
                }
            }
            TraceStep::Span {
                name,
                lasted_ns,
                is_client,
            } => {
                let mut span = below_sandbox(&self.opening, name, at_ns.saturating_sub(lasted_ns));
                if is_client {
                    span.set_kind(SpanKind::Client);
                }
                end(&mut span, at_ns, attributes, message.error);
                outbox.add(span, false);
            }
            TraceStep::Moment { name } if self.sandbox.events.len() < MAX_EVENTS => {
                self.sandbox.events.push(Event {
                    time_unix_nano: at_ns,
                    name,
                    attributes,
                    ..Event::default()
                });
            }
            TraceStep::Moment { .. } => {
                let count = &mut self.sandbox.dropped_events_count;
                *count = count.saturating_add(1);
            }
            TraceStep::Exit => end(&mut self.sandbox, at_ns, attributes, message.error),
        }
    }

    /// A job that another trace asked for belongs to that trace, as in a pool's sandbox. Whichever
    /// of the caller and the sandbox is not the parent is a link.
    fn place(&self, mut span: Span, caller: Option<Context>) -> Option<Span> {
        let sandbox = self.opening.sandbox;
        let (linked, flags) = match caller.filter(|it| Some(*it) != self.opening.parent) {
            None => return Some(span),
            Some(caller) if caller.trace == sandbox.trace => (caller, SAMPLED_REMOTE),
            Some(caller) if !caller.is_sampled => return None,
            Some(caller) => {
                (span.trace_id, span.parent_span_id) = (caller.trace.into(), caller.span.into());
                (span.trace_state, span.flags) = (String::new(), SAMPLED_REMOTE);
                (sandbox, SAMPLED_LOCAL)
            }
        };
        span.links.push(Link {
            trace_id: linked.trace.into(),
            span_id: linked.span.into(),
            flags,
            ..Link::default()
        });
        Some(span)
    }

    /// Ends what is still open, as an error.
    pub(super) fn finish(mut self, lost: u64) -> impl Iterator<Item = Span> {
        let mut why = "the sandbox ended first";
        if self.sandbox.end_time_unix_nano == 0 {
            why = "the sandbox's supervisor ended without a report";
            end(&mut self.sandbox, now_ns(), Vec::new(), Some(why.into()));
        }
        let at_ns = self.sandbox.end_time_unix_nano;
        for span in self.jobs.values_mut() {
            end(span, at_ns, Vec::new(), Some(why.into()));
        }
        let dropped = lost + self.dropped_by_supervisor;
        let dropped = [("hutch.dropped_spans".into(), dropped.into())];
        self.sandbox.attributes.extend(key_values(dropped.into()));
        self.jobs.into_values().chain([self.sandbox])
    }
}

fn below_sandbox(opening: &TraceSetup, name: String, start_ns: u64) -> Span {
    Span {
        trace_id: opening.sandbox.trace.into(),
        span_id: sys::random().unwrap_or(now_ns().to_be_bytes()).into(),
        parent_span_id: opening.sandbox.span.into(),
        trace_state: opening.trace_state.clone(),
        flags: SAMPLED_LOCAL,
        name,
        kind: SpanKind::Internal.into(),
        start_time_unix_nano: start_ns,
        attributes: key_values(opening.identity.clone()),
        ..Span::default()
    }
}

fn end(span: &mut Span, at_ns: u64, attributes: Vec<KeyValue>, error: Option<String>) {
    // The clock may have been set back.
    span.end_time_unix_nano = at_ns.max(span.start_time_unix_nano);
    span.attributes.extend(attributes);
    span.status = error.map(|message| Status {
        message,
        code: StatusCode::Error.into(),
    });
}

pub(super) fn key_values(attributes: Attributes) -> Vec<KeyValue> {
    let convert = |(key, value)| {
        let value = match value {
            Value::Bool(flag) => any_value::Value::BoolValue(flag),
            Value::String(text) => any_value::Value::StringValue(text),
            number => match number.as_i64() {
                Some(whole) => any_value::Value::IntValue(whole),
                None => any_value::Value::DoubleValue(number.as_f64()?),
            },
        };
        Some(KeyValue {
            key,
            value: Some(AnyValue { value: Some(value) }),
            ..KeyValue::default()
        })
    };
    attributes.into_iter().filter_map(convert).collect()
}
