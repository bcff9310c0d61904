//! Puts the changes that an apply would make to the policy, before any is made.

use std::path::PathBuf;

use super::{Action, Authorizer, PolicyFile, Ruling, Ticket};
use crate::files::workspace::apply::{Fingerprint, Foreseen, Verdicts};

/// How many changes wait for a person at once. It leaves room for the workload's own requests.
const HELD_AT_ONCE: usize = 32;

/// `settle` gets the answer to each request that is held. A policy rules on the path alone, but a
/// person may have read the diff, so an approval is bound to the fingerprint.
pub(crate) fn judge_changes(
    authorizer: &Authorizer,
    file: Option<&PolicyFile>,
    changed: Vec<Foreseen>,
    settle: impl Fn(&PathBuf, Ticket) -> Result<(), String>,
) -> Verdicts {
    let mut own = file.map(PolicyFile::way).unwrap_or_default();
    // A folder can't go without what it holds.
    own.retain(|entry| entry.is_symlink() || !entry.is_dir());
    let (mut verdicts, mut held) = (Verdicts::new(), Vec::new());
    let settled = |(path, fingerprint, ticket): (_, Option<Fingerprint>, _)| {
        let verdict = settle(&path, ticket).map(|()| fingerprint);
        (path, verdict)
    };
    for (path, fingerprint) in changed {
        if own.contains(&path) {
            verdicts.insert(path, Err("it would change the policy".into()));
            continue;
        }
        let text = path.to_string_lossy().into();
        match authorizer.decide(&Action::ApplyChange { path: text }) {
            Ruling::Allowed => drop(verdicts.insert(path, Ok(None))),
            Ruling::Refused(line) => drop(verdicts.insert(path, Err(line))),
            Ruling::Held(ticket) => held.push((path, fingerprint, ticket)),
        }
        if held.len() == HELD_AT_ONCE {
            verdicts.extend(held.drain(..).map(settled));
        }
    }
    verdicts.extend(held.into_iter().map(settled));
    verdicts
}
