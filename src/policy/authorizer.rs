//! Rules on a request: deny beats ask, which beats allow, which beats the action's default.
//! An evaluation that fails, or a decision that can't be recorded, is a refusal.

use std::{
    ffi::OsString,
    os::fd::BorrowedFd,
    path::Path,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use launch::{Error, Result, lock, spec::Spec};
use serde_json::{Value, json};

use super::{Action, Approvals, PolicyEngine, Rules, Ticket, risk};
use crate::events::{Decision, Event, bus::EventBus, labels};

const DEFAULT_ASK_TIMEOUT: Duration = Duration::from_secs(60);
/// The policy's package, as OPA's decision log spells it.
const PATH: &str = "agent/sandbox";

pub(crate) enum Ruling {
    Allowed,
    /// A whole line: "refused to read /a: …". That of a read or a connection is also among the
    /// sandbox's warnings and notes already.
    Refused(String),
    Held(Ticket),
}

pub(crate) struct Authorizer {
    engine: Option<PolicyEngine>,
    holds_unlisted: bool,
    id: String,
    /// The input's `sandbox`.
    sandbox: Value,
    bus: EventBus,
    decisions: AtomicU64,
    pub(crate) approvals: Arc<Approvals>,
    /// What must be approved before anything runs.
    for_launch: Mutex<Vec<Ticket>>,
    launch_held_at: OnceLock<Instant>,
}

enum Verdict {
    Allow,
    Hold,
    Refuse(String),
}

impl Authorizer {
    /// `None` without `--policy` and `--ask`.
    pub(crate) fn new(id: &str, spec: &Spec, bus: &EventBus) -> Result<Option<Arc<Self>>> {
        if !spec.can_hold_requests() {
            return match spec.ask_timeout {
                None => Ok(None),
                Some(_) => Err(Error::invalid("--ask-timeout needs --policy or --ask")),
            };
        }
        let patience = (spec.ask_timeout).map_or(Some(DEFAULT_ASK_TIMEOUT), |limit| {
            limit.0.map(|span| span.0)
        });
        let approvals = Approvals::new(patience, bus.clone());
        let start = |source| {
            let approvals = Arc::clone(&approvals);
            let warn = Box::new(move |line: &str| approvals.warn(line));
            PolicyEngine::start(source, spec.services.as_deref(), bus.clone(), warn)
        };
        Ok(Some(Arc::new(Self {
            engine: spec.policy.as_deref().map(start).transpose()?,
            holds_unlisted: spec.ask,
            id: id.into(),
            sandbox: json!({"id": id, "name": spec.name, "labels": labels(spec)?}),
            bus: bus.clone(),
            decisions: 0.into(),
            approvals,
            for_launch: Mutex::default(),
            launch_held_at: OnceLock::new(),
        })))
    }

    pub(crate) fn has_policy(&self) -> bool {
        self.engine.is_some()
    }

    /// Rules on something that the options allow. It never waits for a person.
    pub(crate) fn decide(&self, action: &Action) -> Ruling {
        match self.has_policy() {
            true => self.rule(action, false),
            false => Ruling::Allowed,
        }
    }

    /// Rules on a connection or a request that no option allows. Only a person can let it through.
    pub(crate) fn unlisted(&self, action: &Action) -> Ruling {
        match self.holds_unlisted {
            true => self.rule(action, true),
            false => self.approvals.refuse(action, unlisted(action)),
        }
    }

    /// Decides, and waits for a person if need be, unless `client` leaves.
    pub(crate) fn require(&self, action: &Action, client: Option<BorrowedFd>) -> Result<()> {
        match self.decide(action) {
            Ruling::Allowed => Ok(()),
            Ruling::Refused(line) => Err(Error::refused(line)),
            Ruling::Held(ticket) => ticket.wait(client).map_err(Error::refused),
        }
    }

    /// For `Plan::new`, when nobody can answer yet: a refusal is an error now, and a request that
    /// is held holds up the launch.
    pub(crate) fn require_for_launch(&self, action: &Action) -> Result<()> {
        match self.decide(action) {
            Ruling::Allowed => {}
            Ruling::Refused(line) => return Err(Error::refused(line)),
            Ruling::Held(ticket) => {
                self.launch_held_at.get_or_init(Instant::now);
                lock(&self.for_launch).push(ticket);
            }
        }
        Ok(())
    }

    /// Like `require_for_launch`, for the first command if there is one.
    pub(crate) fn require_first_command(
        &self,
        argv: &[OsString],
        user: Option<&str>,
    ) -> Result<()> {
        if argv.is_empty() {
            return Ok(());
        }
        let argv = argv.iter().map(|it| it.to_string_lossy().into()).collect();
        let user = user.map(Into::into);
        self.require_for_launch(&Action::RunCommand { argv, user })
    }

    pub(crate) fn holds_launch(&self) -> bool {
        !lock(&self.for_launch).is_empty()
    }

    pub(crate) fn launch_held_at(&self) -> Option<Instant> {
        self.launch_held_at.get().copied()
    }

    /// Refuses all that is held, and all that would be from now on.
    pub(crate) fn close(&self) {
        self.approvals.close("the sandbox has ended");
    }

    /// Waits until all that the launch needs is approved. False once one of `others` is readable
    /// or `deadline` has passed.
    pub(crate) fn await_launch(
        &self,
        others: [Option<BorrowedFd>; 2],
        deadline: Option<Instant>,
    ) -> Result<bool> {
        let tickets = &mut *lock(&self.for_launch);
        while let Some((index, verdict)) = Ticket::wait_for_any(tickets, others, deadline) {
            verdict.map_err(Error::refused)?;
            tickets.remove(index);
        }
        Ok(tickets.is_empty())
    }

    pub(super) fn may_deny_reads(&self) -> bool {
        self.engine.iter().any(PolicyEngine::may_deny_reads)
    }

    /// Whether `deny` holds for a file that nothing is reading yet. Only a refusal is recorded.
    pub(super) fn denies_read(&self, path: &Path) -> Result<bool> {
        let path = path.to_string_lossy().into();
        let action = Action::ReadFile { path };
        let (input, began) = (self.input(&action), Instant::now());
        let rules = match self.engine.as_ref().map(|engine| engine.evaluate(&input)) {
            None | Some(Ok(Rules { deny: false, .. })) => return Ok(false),
            Some(rules) => rules,
        };
        let refusal = Verdict::Refuse(String::new());
        self.record(&input, &rules, &refusal, began.elapsed())?;
        let failed =
            |why| Error::refused(format!("cannot tell if it is allowed to {action}: {why}"));
        rules.map(|_| true).map_err(failed)
    }

    fn input(&self, action: &Action) -> Value {
        let mut input = json!(action);
        input["risk"] = json!(risk::of(action));
        input["sandbox"] = self.sandbox.clone();
        input
    }

    fn rule(&self, action: &Action, is_unlisted: bool) -> Ruling {
        let input = self.input(action);
        let began = Instant::now();
        let rules = (self.engine.as_ref()).map(|engine| engine.evaluate(&input));
        let took = began.elapsed();
        let verdict = match &rules {
            None => Verdict::Hold,
            Some(Ok(rules)) => weigh(rules, action, is_unlisted),
            Some(Err(error)) => Verdict::Refuse(error.clone()),
        };
        let mut reasons = Vec::new();
        if let Some(rules) = rules {
            if let Err(error) = self.record(&input, &rules, &verdict, took) {
                return self.approvals.refuse(action, &error.to_string());
            }
            reasons.extend(rules.into_iter().flat_map(|rules| rules.reasons));
        }
        reasons.extend(is_unlisted.then(|| unlisted(action).into()));
        match verdict {
            Verdict::Allow => Ruling::Allowed,
            Verdict::Hold => self.approvals.hold(action, input, reasons),
            Verdict::Refuse(why) => self.approvals.refuse(action, &why),
        }
    }

    fn record(
        &self,
        input: &Value,
        rules: &Result<Rules, String>,
        verdict: &Verdict,
        took: Duration,
    ) -> Result<()> {
        self.bus.record(|| {
            let mut result = rules.as_ref().map_or(json!({}), |rules| {
                json!({
                    "allow": rules.allow, "ask": rules.ask, "deny": rules.deny,
                    "reasons": rules.reasons, "revision": rules.revision,
                })
            });
            result["verdict"] = json!(match verdict {
                Verdict::Allow => "allowed",
                Verdict::Hold => "held",
                Verdict::Refuse(_) => "refused",
            });
            let number = self.decisions.fetch_add(1, Relaxed) + 1;
            Event::Decision(Decision {
                decision_id: format!("{}-{number}", self.id),
                path: PATH.into(),
                input: input.clone(),
                result,
                metrics: json!({"timer_rego_query_eval_ns": took.as_nanos() as u64}),
                error: rules.as_ref().err().cloned(),
            })
        })
    }
}

impl Drop for Authorizer {
    fn drop(&mut self) {
        self.close();
    }
}

fn unlisted(action: &Action) -> &'static str {
    match action {
        Action::HttpRequest { .. } => "no --allow-http covers it",
        _ => "no --allow-net covers it",
    }
}

fn weigh(rules: &Rules, action: &Action, is_unlisted: bool) -> Verdict {
    // A request's connection has been allowed already.
    let is_allowed_by_default = matches!(
        action,
        Action::RunCommand { .. } | Action::RunCode { .. } | Action::HttpRequest { .. }
    );
    if rules.deny {
        Verdict::Refuse(match &rules.reasons[..] {
            [] => "the policy denies it".into(),
            reasons => format!("the policy denies it ({})", reasons.join("; ")),
        })
    } else if rules.ask || is_unlisted {
        Verdict::Hold
    } else if rules.allow || is_allowed_by_default {
        Verdict::Allow
    } else {
        Verdict::Refuse("no rule of the policy allows it".into())
    }
}
