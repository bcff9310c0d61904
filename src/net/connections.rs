//! Rules on the connections and requests that the network relay asks about, and records them. The relay only
//! hears that one is allowed once its beginning is on record.

use std::{
    collections::HashMap,
    io::{self, ErrorKind},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{Arc, Condvar, Mutex, PoisonError},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use launch::{cause, has_passed, lock, readable, spawn_thread, wait_for};

use super::{
    plan::NetworkPlan,
    wire::{self, Clearance, ConnectionReport, Question, RequestHead},
};
use crate::{
    events::{ConnectionEnd, Event, HttpRequest, bus::EventBus},
    helper::Channel,
    policy::{Action, Authorizer, Ruling},
};

/// So many are before the policy at once, and the others wait in the relay. Held ones don't count.
const MOST_DECIDING: usize = 16;
/// No record of an allowed connection is left out, so a flood of them is slowed instead: after the
/// burst, to one for each step.
const BURST: u32 = 10_000;
const STEP: Duration = Duration::from_millis(2);
/// How often the count of refusals that the relay could not report is written down.
const COUNT_EVERY: Duration = Duration::from_secs(1);
const WITHDRAWN: &str = "it was withdrawn";

pub(crate) struct Connections {
    bus: EventBus,
    authorizer: Option<Arc<Authorizer>>,
    state: Mutex<OpenQuestions>,
    decided: Condvar,
}

#[derive(Default)]
struct OpenQuestions {
    /// By the relay's id, each with its number once it is allowed.
    open: HashMap<u64, Option<u64>>,
    allowed: u64,
    deciding: usize,
}

impl Connections {
    /// `None` if nothing wants to know of them.
    pub(crate) fn of(plan: &NetworkPlan) -> Option<Self> {
        (plan.authorizer.is_some() || plan.bus.is_on()).then(|| Self {
            bus: plan.bus.clone(),
            authorizer: plan.authorizer.clone(),
            state: Mutex::default(),
            decided: Condvar::new(),
        })
    }

    /// Also returns the relay's end of the channel. The thread ends when the relay has gone, and
    /// all that it said is recorded.
    pub(crate) fn follow(self) -> io::Result<(JoinHandle<()>, OwnedFd)> {
        let (log, relays_end) = Channel::pair(wire::SHORT)?;
        Ok((spawn_thread(move || self.listen(log))?, relays_end))
    }

    fn listen(&self, mut log: Channel) {
        thread::scope(move |scope| {
            let (has_log, mut paid_until) = (self.bus.log_path() != Ok(None), Instant::now());
            let (mut dropped, mut count_at) = (0, None);
            loop {
                if count_at.take_if(|at| has_passed(Some(*at))).is_some() {
                    self.count_dropped(std::mem::take(&mut dropped));
                }
                match (log.receive(count_at), log.fds.pop()) {
                    (Ok(ConnectionReport::Question(question)), Some(asker)) => {
                        if has_log {
                            pace(&mut paid_until, asker.as_fd());
                        }
                        self.take_question(scope, question, Channel::new(asker, wire::SHORT));
                    }
                    (Ok(ConnectionReport::Ended(end)), _) => self.end(end),
                    // A record that fails stops the sandbox by itself.
                    (Ok(ConnectionReport::Refused(request)), _) => _ = self.record(request),
                    (Ok(ConnectionReport::Dropped(count)), _) => {
                        dropped += count;
                        count_at.get_or_insert(Instant::now() + COUNT_EVERY);
                    }
                    (Err(error), _) if error.kind() == ErrorKind::TimedOut => {}
                    // A question that lost its socket is refused for that.
                    (Err(error), _) if error.raw_os_error() == Some(libc::EMFILE) => {}
                    _ => return self.count_dropped(dropped),
                }
            }
        });
    }

    fn take_question<'scope>(
        &'scope self,
        scope: &'scope thread::Scope<'scope, '_>,
        question: Question,
        asker: Channel,
    ) {
        if question.request.is_none() {
            lock(&self.state).open.insert(question.id, None);
        }
        let needs_ruling = |it: &&Authorizer| it.has_policy() || !question.is_listed;
        let Some(authorizer) = self.authorizer.as_deref().filter(needs_ruling) else {
            let verdict = match question.is_listed {
                true => Ok(()),
                false => Err("no --allow-net covers it".into()),
            };
            return self.answer(question, &asker, verdict);
        };
        let is_busy = |state: &mut OpenQuestions| state.deciding >= MOST_DECIDING;
        let waited = self.decided.wait_while(lock(&self.state), is_busy);
        drop(waited.unwrap_or_else(PoisonError::into_inner));
        if wait_for([Some(readable(asker.as_fd()))], Some(Instant::now())) == Ok([true]) {
            return;
        }
        lock(&self.state).deciding += 1;
        let asker = Arc::new(asker);
        let threads_asker = Arc::clone(&asker);
        let spawned = thread::Builder::new().spawn_scoped(scope, move || {
            let verdict = self.rule(authorizer, &question, &threads_asker);
            self.answer(question, &threads_asker, verdict);
        });
        if let Err(error) = spawned {
            lock(&self.state).deciding -= 1;
            let why = format!("cannot start a thread to rule on it: {}", cause(error));
            tell(&asker, &Clearance::Refused(why));
        }
    }

    fn rule(
        &self,
        authorizer: &Authorizer,
        question: &Question,
        asker: &Channel,
    ) -> Result<(), String> {
        let (host, port) = (&question.host, question.port);
        let of_request = |RequestHead { method, paths, .. }: &RequestHead| {
            Vec::from_iter(paths.iter().map(|path| Action::HttpRequest {
                host: host.clone(),
                port,
                method: method.clone(),
                path: path.clone(),
            }))
        };
        let host = host.clone();
        let actions = (question.request.as_ref())
            .map_or_else(|| vec![Action::Connect { host, port }], of_request);
        // A person is asked about the normal reading of an unlisted path, and the policy about both.
        let decide = |(index, action)| match question.is_listed || index > 0 {
            true => authorizer.decide(action),
            false => authorizer.unlisted(action),
        };
        let (mut tickets, mut refusal) = (Vec::new(), None);
        for ruling in actions.iter().enumerate().map(decide) {
            match ruling {
                Ruling::Allowed => {}
                Ruling::Held(ticket) => tickets.push(ticket),
                Ruling::Refused(why) => _ = refusal.get_or_insert(why),
            }
        }
        lock(&self.state).deciding -= 1;
        self.decided.notify_one();
        refusal.map_or(Ok(()), Err)?;
        tickets.iter().try_for_each(|ticket| {
            tell(asker, &Clearance::Held);
            // The relay closes the socket on a revoke, or when the client has gone.
            let verdict = ticket.wait_unless([Some(asker.as_fd()), None], None);
            verdict.unwrap_or_else(|| Err(WITHDRAWN.into()))
        })
    }

    fn answer(&self, mut question: Question, asker: &Channel, verdict: Result<(), String>) {
        let verdict = match question.request.take() {
            None => verdict.and_then(|()| self.begin(question)),
            Some(head) => {
                let recorded = self.record(HttpRequest {
                    number: Some(question.id),
                    host: question.host,
                    port: question.port,
                    method: head.method,
                    path: head.paths.into_iter().next().unwrap_or_default(),
                    secrets: head.secrets,
                    refused: verdict.clone().err(),
                });
                verdict.and(recorded)
            }
        };
        match verdict {
            Ok(()) => tell(asker, &Clearance::Allowed),
            Err(why) => tell(asker, &Clearance::Refused(wire::shorten(&why))),
        }
    }

    /// The lock keeps a connection's beginning from being recorded after its end.
    fn begin(&self, Question { id, host, port, .. }: Question) -> Result<(), String> {
        let state = &mut *lock(&self.state);
        let slot = state.open.get_mut(&id).ok_or(WITHDRAWN)?;
        let number = state.allowed + 1;
        let event = || Event::Connect { number, host, port };
        self.bus.record(event).map_err(|it| it.to_string())?;
        (*slot, state.allowed) = (Some(number), number);
        Ok(())
    }

    /// Its `number` is still the relay's id.
    fn record(&self, mut request: HttpRequest) -> Result<(), String> {
        let state = lock(&self.state);
        request.number = request.number.and_then(|id| *state.open.get(&id)?);
        (self.bus.record(|| Event::HttpRequest(request))).map_err(|it| it.to_string())
    }

    fn count_dropped(&self, count: u64) {
        if count > 0 {
            let kind = "connection".into();
            let _ = self.bus.record(|| Event::Dropped { kind, count });
        }
    }

    /// A record that fails stops the sandbox by itself.
    fn end(&self, mut end: ConnectionEnd) {
        end.number = end
            .number
            .and_then(|id| lock(&self.state).open.remove(&id)?);
        let _ = self.bus.record(|| Event::Connection(end));
    }
}

/// Waits for a question's turn, unless it is withdrawn.
fn pace(paid_until: &mut Instant, asker: BorrowedFd) {
    let now = Instant::now();
    *paid_until = now.max(*paid_until) + STEP;
    if let Some(wait) = (*paid_until - now).checked_sub(STEP * BURST) {
        let _ = wait_for([Some(readable(asker))], Some(now + wait));
    }
}

/// If it does not arrive, the connection is refused.
fn tell(asker: &Channel, verdict: &Clearance) {
    let _ = asker.try_send(verdict);
}
