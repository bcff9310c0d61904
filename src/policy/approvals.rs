//! The requests that wait for a person. Anything but an approval that was recorded in time is a
//! refusal, and all that a workload can make this hold is bounded.

use std::{
    collections::HashMap,
    os::fd::{AsFd, BorrowedFd},
    sync::{Arc, Mutex, MutexGuard, OnceLock, Weak},
    time::{Duration, Instant},
};

use launch::{
    Cannot, Error, Result, has_passed, lock, milliseconds, readable, spec::Span, wait_for,
};
use nix::sys::eventfd::{EfdFlags, EventFd};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Action, Ruling, notes::Notes};
use crate::events::{Approval, Event, bus::EventBus};

const MOST_ENTRIES: usize = 64;
/// Each waiter costs a thread.
const MOST_WAITERS: usize = 256;
/// In bytes of JSON. One request fits a message of the control protocol, as does a page of them.
const LARGEST_REQUEST: usize = 1 << 20;
const LARGEST_PAGE: usize = 3 << 20;
const WITHDRAWN: &str = "the request was withdrawn";

/// A request that waits for an answer. Its text comes from the sandbox, and is untrusted.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct HeldRequest {
    /// Its number in this sandbox, from 1.
    pub id: u64,
    /// What the policy was asked: `action`, that action's fields, `risk` and `sandbox`.
    pub input: Value,
    /// Why it is held.
    pub reasons: Vec<String>,
    /// Milliseconds until it is refused, unless it may wait for ever.
    pub expires_in_ms: Option<f64>,
}

/// An answer to a [`HeldRequest`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Answer {
    /// Lets it go ahead.
    Approve,
    /// Lets it go ahead, and equal requests too for this long.
    ApproveFor(Duration),
    /// Refuses it.
    Deny,
    /// Refuses it, and equal requests too for this long.
    DenyFor(Duration),
}

pub(crate) struct Approvals {
    patience: Option<Duration>,
    bus: EventBus,
    state: Mutex<HeldQueue>,
}

#[derive(Default)]
struct HeldQueue {
    /// Oldest first, each with its number of waiters.
    held: Vec<(Arc<HeldEntry>, usize)>,
    last_id: u64,
    /// The answers for a time, and until when they hold.
    standing: HashMap<Action, (Approval, Option<Instant>)>,
    /// Why nothing can be held any more.
    closed: Option<&'static str>,
    watchers: Vec<Weak<EventFd>>,
    notes: Notes,
}

struct HeldEntry {
    id: u64,
    action: Action,
    input: Value,
    reasons: Vec<String>,
    size: usize,
    expires_at: Option<Instant>,
    verdict: OnceLock<Result<(), String>>,
    /// Readable once there is a verdict.
    settled: EventFd,
}

impl HeldEntry {
    fn request(&self) -> HeldRequest {
        let left = |at: Instant| milliseconds(at.saturating_duration_since(Instant::now()));
        HeldRequest {
            id: self.id,
            input: self.input.clone(),
            reasons: self.reasons.clone(),
            expires_in_ms: self.expires_at.map(left),
        }
    }

    fn unanswered(&self) -> Approval {
        Approval {
            request: self.id,
            input: self.input.clone(),
            ..Approval::default()
        }
    }
}

fn new_bell() -> Result<EventFd> {
    EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK).cannot("hold a request")
}

fn verdict(answer: &Approval) -> Result<(), String> {
    match answer.approved {
        true => Ok(()),
        false => Err(format!("request {} was denied", answer.request)),
    }
}

impl HeldQueue {
    fn ring(&mut self) {
        self.watchers
            .retain(|bell| bell.upgrade().map(|bell| bell.write(1)).is_some());
    }

    fn take(&mut self, id: u64) -> Option<Arc<HeldEntry>> {
        let index = self.held.iter().position(|(entry, _)| entry.id == id)?;
        Some(self.held.remove(index).0)
    }

    /// The sandbox only sees an errno for these, while any other refusal is its caller's error.
    fn refuse(&mut self, action: &Action, why: &str) -> String {
        let line = format!("refused to {action}: {why}");
        if matches!(
            action,
            Action::ReadFile { .. } | Action::Connect { .. } | Action::HttpRequest { .. }
        ) && self.notes.add(&line, false)
        {
            self.ring();
        }
        line
    }

    fn settle(&mut self, entry: &HeldEntry, verdict: Result<(), String>) {
        let verdict = verdict.map_err(|why| self.refuse(&entry.action, &why));
        entry.verdict.get_or_init(|| verdict);
        // A counter that is written once can't overflow.
        let _ = entry.settled.write(1);
    }
}

impl Approvals {
    pub(super) fn new(patience: Option<Duration>, bus: EventBus) -> Arc<Self> {
        Arc::new(Self {
            patience,
            bus,
            state: Mutex::default(),
        })
    }

    fn state(&self) -> MutexGuard<'_, HeldQueue> {
        lock(&self.state)
    }

    pub(super) fn refuse(&self, action: &Action, why: &str) -> Ruling {
        Ruling::Refused(self.state().refuse(action, why))
    }

    pub(super) fn hold(
        self: &Arc<Self>,
        action: &Action,
        input: Value,
        reasons: Vec<String>,
    ) -> Ruling {
        match self.join(action, input, reasons) {
            Ok(Some(entry)) => Ruling::Held(Ticket {
                approvals: Arc::clone(self),
                entry,
            }),
            Ok(None) => Ruling::Allowed,
            Err(why) => self.refuse(action, &why),
        }
    }

    /// The entry to wait for, or `None` if an earlier approval covers the request.
    fn join(
        &self,
        action: &Action,
        input: Value,
        reasons: Vec<String>,
    ) -> Result<Option<Arc<HeldEntry>>, String> {
        let mut state = self.state();
        if let Some(why) = state.closed {
            return Err(why.into());
        }
        state.standing.retain(|_, (_, until)| !has_passed(*until));
        if let Some((earlier, _)) = state.standing.get(action) {
            let repeat = Approval {
                input,
                seconds: None,
                repeated: true,
                ..earlier.clone()
            };
            self.record(repeat).map_err(|it| it.to_string())?;
            return verdict(earlier).map(|()| None);
        }
        let too_many = || Err("too many requests wait for approval".into());
        if state.held.iter().map(|it| it.1).sum::<usize>() >= MOST_WAITERS {
            return too_many();
        }
        if let Some((entry, waiters)) = state.held.iter_mut().find(|it| it.0.action == *action) {
            *waiters += 1;
            return Ok(Some(Arc::clone(entry)));
        }
        if state.held.len() >= MOST_ENTRIES {
            return too_many();
        }
        let size = serde_json::json!([input, reasons]).to_string().len();
        if size > LARGEST_REQUEST {
            return Err("a request of more than 1 MiB can't be held for approval".into());
        }
        state.last_id += 1;
        let entry = Arc::new(HeldEntry {
            id: state.last_id,
            action: action.clone(),
            input,
            reasons,
            size,
            expires_at: (self.patience).and_then(|time| Instant::now().checked_add(time)),
            verdict: OnceLock::new(),
            settled: new_bell().map_err(|error| error.to_string())?,
        });
        state.held.push((Arc::clone(&entry), 1));
        state.ring();
        Ok(Some(entry))
    }

    fn record(&self, approval: Approval) -> Result<()> {
        self.bus.record(|| Event::Approval(approval))
    }

    /// Refuses a request that nobody has answered, if it is still held.
    fn give_up(&self, state: &mut HeldQueue, id: u64, why: &str) {
        if let Some(entry) = state.take(id) {
            // It is refused, whether or not that can be recorded.
            let _ = self.record(entry.unanswered());
            state.settle(&entry, Err(why.into()));
        }
    }

    fn expire(&self, state: &mut HeldQueue) {
        while let Some((oldest, _)) = state.held.first().filter(|it| has_passed(it.0.expires_at)) {
            let (id, time) = (oldest.id, Span(self.patience.unwrap_or_default()));
            let why = format!("nobody approved it in time (--ask-timeout {time})");
            self.give_up(state, id, &why);
        }
    }

    /// The oldest requests with an id above `after`, as many as fit one message.
    pub(crate) fn pending(&self, after: u64) -> Vec<HeldRequest> {
        let (mut state, mut size) = (self.state(), 0);
        self.expire(&mut state);
        (state.held.iter().map(|it| &it.0))
            .filter(|entry| entry.id > after)
            .take_while(|entry| {
                size += entry.size;
                size <= LARGEST_PAGE
            })
            .map(|entry| entry.request())
            .collect()
    }

    pub(crate) fn answer(&self, id: u64, answer: Answer, by: &str) -> Result<()> {
        let (approved, lasts) = match answer {
            Answer::Approve => (true, None),
            Answer::ApproveFor(time) => (true, Some(time)),
            Answer::Deny => (false, None),
            Answer::DenyFor(time) => (false, Some(time)),
        };
        let mut state = self.state();
        self.expire(&mut state);
        let entry = state.take(id).ok_or_else(|| {
            Error::invalid(format!(
                "no request {id} is held; \"hutch pending\" lists those that are"
            ))
        })?;
        let approval = Approval {
            approved,
            by: Some(by.into()),
            seconds: lasts.map(|time| time.as_secs_f64()),
            ..entry.unanswered()
        };
        if let Err(error) = self.record(approval.clone()) {
            state.settle(&entry, Err(error.to_string()));
            return Err(error);
        }
        state.settle(&entry, verdict(&approval));
        if let Some(time) = lasts {
            let standing = (approval, Instant::now().checked_add(time));
            state.standing.insert(entry.action.clone(), standing);
        }
        Ok(())
    }

    /// Refuses all that is held, and all that would be from now on.
    pub(crate) fn close(&self, why: &'static str) {
        let mut state = self.state();
        state.closed.get_or_insert(why);
        while let Some(id) = state.held.first().map(|it| it.0.id) {
            self.give_up(&mut state, id, why);
        }
        state.ring();
    }

    pub(super) fn is_closed(&self) -> bool {
        self.state().closed.is_some()
    }

    /// Hears of each request or note that comes after this call, and of the closing.
    pub(crate) fn watch(&self) -> Result<Subscription> {
        let (bell, mut state) = (Arc::new(new_bell()?), self.state());
        state.watchers.retain(|bell| bell.strong_count() > 0);
        state.watchers.push(Arc::downgrade(&bell));
        Ok(Subscription(bell))
    }

    pub(super) fn warn(&self, line: &str) {
        let mut state = self.state();
        if state.notes.add(line, true) {
            state.ring();
        }
    }

    /// What was refused since the last call, each line once.
    pub(crate) fn take_notes(&self) -> Vec<String> {
        self.state().notes.take_fresh()
    }

    pub(crate) fn next_note_to_echo(&self) -> Option<String> {
        self.state().notes.next_to_echo()
    }

    /// Every note: those that were echoed, and the others.
    pub(crate) fn finish_notes(&self) -> (Vec<String>, Vec<String>) {
        self.state().notes.finish()
    }
}

pub(crate) struct Subscription(Arc<EventFd>);

impl Subscription {
    /// Waits for news. False if one of `others` is readable.
    pub(crate) fn wait(&self, [first, second]: [Option<BorrowedFd>; 2]) -> Result<bool> {
        let sources = [Some(self.0.as_fd()), first, second].map(|fd| fd.map(readable));
        let woken = wait_for(sources, None)?;
        // It only fails when it has not rung.
        let _ = self.0.read();
        Ok(matches!(woken, [_, false, false]))
    }
}

/// A share in a held request. When the last one is dropped, the request is withdrawn.
pub(crate) struct Ticket {
    approvals: Arc<Approvals>,
    entry: Arc<HeldEntry>,
}

impl Ticket {
    pub(crate) fn request(&self) -> HeldRequest {
        self.entry.request()
    }

    /// Ends with an answer, the `--ask-timeout`, the sandbox, or a client whose socket becomes
    /// readable as it leaves. A refusal is a whole line.
    pub(crate) fn wait(&self, client: Option<BorrowedFd>) -> Result<(), String> {
        let withdrawn = || Err(format!("refused to {}: {WITHDRAWN}", self.entry.action));
        (self.wait_unless([client, None], None)).unwrap_or_else(withdrawn)
    }

    /// Like `wait`, but `None` once one of `others` is readable or `deadline` has passed.
    pub(crate) fn wait_unless(
        &self,
        others: [Option<BorrowedFd>; 2],
        deadline: Option<Instant>,
    ) -> Option<Result<(), String>> {
        Self::wait_for_any(std::slice::from_ref(self), others, deadline).map(|it| it.1)
    }

    /// Like `wait_unless`, for the first of `tickets` to get a verdict, with its index.
    pub(super) fn wait_for_any(
        tickets: &[Self],
        others: [Option<BorrowedFd>; 2],
        deadline: Option<Instant>,
    ) -> Option<(usize, Result<(), String>)> {
        let approvals = &tickets.first()?.approvals;
        let entries = || tickets.iter().map(|ticket| &ticket.entry);
        let mut sources = [None; MOST_WAITERS + 2];
        let bells = entries().map(|entry| Some(entry.settled.as_fd()));
        for (source, fd) in sources.iter_mut().zip(others.into_iter().chain(bells)) {
            *source = fd.map(readable);
        }
        let wake_at = entries().flat_map(|it| it.expires_at).chain(deadline).min();
        loop {
            let woken = wait_for(sources, wake_at);
            let mut state = approvals.state();
            approvals.expire(&mut state);
            if let Err(why) = &woken {
                approvals.give_up(&mut state, tickets[0].entry.id, &why.to_string());
            }
            let settled = (entries().enumerate())
                .find_map(|(index, entry)| Some((index, entry.verdict.get()?.clone())));
            if settled.is_some() || has_passed(deadline) || woken.is_ok_and(|it| it[0] || it[1]) {
                return settled;
            }
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let (mut state, id) = (self.approvals.state(), self.entry.id);
        match state.held.iter_mut().find(|it| it.0.id == id) {
            Some((_, waiters @ 2..)) => *waiters -= 1,
            Some(_) => self.approvals.give_up(&mut state, id, WITHDRAWN),
            None => {}
        }
    }
}
