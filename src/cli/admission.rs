//! Holds a launch until what it needs is approved, and tells the user what is held and refused.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
    sync::{Arc, mpsc},
    time::Instant,
};

use launch::{
    Cannot, GRACE, Outcome, Result, Status, has_passed, milliseconds, readable, spawn_thread,
    spec::Spec, wait_for,
};

use super::{
    approve,
    run::{say_at_once, say_meanwhile},
};
use crate::{
    control::{self, Connection, Listeners},
    policy::Authorizer,
    sandbox::Prepared,
    signals::Signals,
};

/// Returns `None` when the launch may go ahead, or how it ended instead and who waits to hear that.
/// It ends when `owner` becomes readable.
pub(super) fn await_approval(
    prepared: &Prepared,
    spec: &Spec,
    listeners: &mut Listeners,
    signals: &Signals,
    owner: Option<BorrowedFd>,
) -> Result<Option<(Outcome, Vec<Connection>)>> {
    let Prepared { plan, features, .. } = prepared;
    let Some(authorizer) = features
        .authorizer
        .as_deref()
        .filter(|it| it.holds_launch())
    else {
        return Ok(None);
    };
    (features.bus).begin(&plan.cwd, &prepared.resources.enforced)?;
    let (began, deadline) = (Instant::now(), prepared.timeout_at());
    let wait = || {
        while !authorizer.await_launch([Some(signals.as_fd()), owner], deadline)? {
            if has_passed(deadline) {
                return Ok(Some((Status::Timeout, None)));
            }
            let is_orphan = wait_for([owner.map(readable)], Some(Instant::now()))? == [true];
            if let Some(signal) = signals.next_fatal()?.or(is_orphan.then_some(libc::SIGKILL)) {
                return Ok(Some((Status::Signaled, Some(signal))));
            }
        }
        Ok(None)
    };
    let (ending, stoppers): (Result<_>, _) =
        control::serve_prelaunch(prepared, spec, authorizer, listeners, wait)?;
    let ending = match stoppers.is_empty() {
        true => ending?,
        false => Some((Status::Signaled, Some(libc::SIGKILL))),
    };
    Ok(ending.map(|(status, signal)| {
        let mut outcome = Outcome::new(plan.id.clone(), status);
        outcome.signal = signal;
        outcome.wall_ms = milliseconds(began.elapsed());
        outcome.warnings = plan.warnings.clone();
        outcome.enforced = prepared.resources.enforced.clone();
        authorizer.close();
        features.bus.end(&mut outcome);
        (outcome, stoppers)
    }))
}

/// Prints each held request, and each refusal, from a thread of its own: a full standard error must
/// not hold up the supervisor. Dropping it waits a little for the line that is being printed.
pub(super) struct ApprovalNotices {
    /// The thread ends when this closes.
    presence: Option<io::PipeWriter>,
    finished: mpsc::Receiver<()>,
}

impl ApprovalNotices {
    pub(super) fn start(prepared: &Prepared, spec: &Spec) -> Result<Option<Self>> {
        let Some(Authorizer { approvals, .. }) = prepared.features.authorizer.as_deref() else {
            return Ok(None);
        };
        let starting = "announce held requests";
        let (watch, approvals) = (approvals.watch()?, Arc::clone(approvals));
        let name = spec.name.clone().unwrap_or(prepared.plan.id.clone());
        let is_quiet = spec.quiet;
        let (absence, presence) = io::pipe().cannot(starting)?;
        let (running, finished) = mpsc::channel();
        let announce = move || {
            let (_running, mut after) = (running, 0);
            loop {
                while let requests @ [.., last] = &approvals.pending(after)[..] {
                    after = last.id;
                    for request in requests {
                        // It needs an answer, so it can't wait for the end.
                        say_at_once(&approve::announcement(&name, request));
                    }
                }
                while !is_quiet && let Some(line) = approvals.next_note_to_echo() {
                    say_meanwhile(&line);
                }
                if watch.wait([Some(absence.as_fd()), None]) != Ok(true) {
                    return;
                }
            }
        };
        spawn_thread(announce).cannot(starting)?;
        let presence = Some(presence);
        Ok(Some(Self { presence, finished }))
    }
}

impl Drop for ApprovalNotices {
    fn drop(&mut self) {
        self.presence = None;
        let _ = self.finished.recv_timeout(GRACE);
    }
}
