//! Answers held requests with a function of the program that uses the library.

use std::{
    fmt,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use launch::{Cannot, Result, spawn_thread};

use super::{Answer, Approvals, HeldRequest};

pub(crate) struct Callback(pub(crate) Arc<dyn Fn(&HeldRequest) -> Answer + Send + Sync>);

impl Callback {
    /// Calls it for one request after another, on a thread that ends after the sandbox.
    pub(crate) fn attend(&self, approvals: &Arc<Approvals>) -> Result<()> {
        let (function, watch) = (Arc::clone(&self.0), approvals.watch()?);
        let approvals = Arc::clone(approvals);
        let by = format!("uid {}, pid {}", nix::unistd::geteuid(), std::process::id());
        let attend = move || {
            loop {
                while let Some(request) = approvals.pending(0).first() {
                    let answer = catch_unwind(AssertUnwindSafe(|| function(request)));
                    // If this fails, the request has been refused.
                    let _ = approvals.answer(request.id, answer.unwrap_or(Answer::Deny), &by);
                }
                if approvals.is_closed() || watch.wait([None; 2]).is_err() {
                    return;
                }
            }
        };
        let thread = spawn_thread(attend);
        (thread.map(drop)).cannot("start the thread that answers requests")
    }
}

impl fmt::Debug for Callback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Callback")
    }
}
