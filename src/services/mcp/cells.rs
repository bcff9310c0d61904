//! The tools on the sandbox's notebook: cells and snapshots.

use std::{collections::BTreeMap, time::Instant};

use launch::{Error, ErrorKind, Result, plan};

use super::{
    answer::{Excerpt, ToolResult, Values},
    catalog::USUAL_TIMEOUT,
    commands,
    sandbox::{LiveSandbox, ToolCall, ended, unexpected},
};
use crate::control::{Exec, NotebookOptions, Pending, Reply, Request, Rollback, RunCell, Snapshot};

const VERSION_PROBE: &str = "\
import sys
if sys.version_info<(3,9):sys.exit('cells need Python 3.9 or later')
print('%d.%d'%sys.version_info[:2])";

/// Gives the notebook the Python that is `named`, and returns the version of the one that it has.
pub(super) fn set_up(
    sandbox: &LiveSandbox,
    named: Option<&str>,
    call: &ToolCall,
) -> Result<Option<String>> {
    let options = NotebookOptions {
        python: named.map(Into::into),
        ..NotebookOptions::default()
    };
    let advise = |why: &str| Error::invalid(format!("{}; see --python", why.trim()));
    let python = match sandbox.ask(&Request::Notebook(options)) {
        Ok(Reply::Notebook { python, .. }) => python,
        Err(why) if why.kind() == ErrorKind::NotFound => return Err(advise(&why.to_string())),
        other => return Err(other.err().unwrap_or_else(unexpected)),
    };
    let probe = |python: String| {
        let exec = Exec {
            argv: [&python, "-ISc", VERSION_PROBE].map(Into::into).into(),
            cwd: Some("/".into()),
            internal: true,
            ..Exec::default()
        };
        let (ending, [version, errors]) = commands::complete(sandbox, exec, call)?;
        let (version, errors) = (version.text(), errors.text());
        match ending.exit_code == Some(0) && version.starts_with("3.") {
            true => Ok(format!("{:.10}", version.trim())),
            false if errors.is_empty() => {
                Err(advise(&format!("{python} does not answer as Python")))
            }
            false => Err(advise(&format!("cannot use {python}: {errors}"))),
        }
    };
    python.map(probe).transpose()
}

pub(super) fn run(sandbox: &LiveSandbox, code: &str, call: &ToolCall) -> Result<ToolResult> {
    let cell = RunCell {
        timeout: call.seconds(),
        ..RunCell::default()
    };
    let mut replies = sandbox.send(&Request::RunCell(cell), code.as_bytes(), call)?;
    let (mut streams, mut values) = (<[Excerpt; 2]>::default(), Values::default());
    // The cell's own clock runs once it has begun, and these two until then.
    let [mut approve_by, mut begin_by] =
        [call.timeout, call.timeout.max(USUAL_TIMEOUT)].map(|it| Instant::now().checked_add(it));
    let done = loop {
        let Some((reply, bytes)) = replies.next_before(approve_by.or(begin_by))? else {
            if is_held(sandbox, code) {
                return Err(Error::refused("nobody approved it within its timeout"));
            }
            match approve_by.take() {
                Some(_) => continue,
                None => return Err(Error::setup(BUSY)),
            }
        };
        match reply {
            Reply::CellStarted => (approve_by, begin_by) = (None, None),
            Reply::CellTimedOut => {}
            Reply::Output { stream } => streams[stream as usize].add(&bytes),
            Reply::Result { forms, .. } => {
                let mut rest = &bytes[..];
                let forms = (forms.iter()).map_while(|(media_type, size)| {
                    Some((&**media_type, rest.split_off(..*size)?))
                });
                values.add(&Vec::from_iter(forms));
            }
            Reply::CellDone(done) => break Ok(done),
            Reply::LimitReached { status } => break Err(commands::limit_that_ended(status)),
            _ => return Err(unexpected()),
        }
    };
    let ([output, errors], mut answer) = (streams, ToolResult::default());
    answer.say(&output.text());
    answer.say(&values.text.text());
    answer.streams(&[Excerpt::default(), errors]);
    answer.images = values.images;
    match done.map(|done| done.error) {
        Ok(None) => {}
        Ok(Some(it)) if it.traceback.is_empty() => {
            answer.fail(&format!("{}: {}", it.name, it.value))
        }
        Ok(Some(it)) => answer.fail(&it.traceback),
        Err(why) => {
            answer.fail(&why.map_or(ended().to_string(), |why| format!("[the cell {why}]")))
        }
    }
    Ok(sandbox.with_notes(answer))
}

const BUSY: &str = "the cell did not run, as Python is busy with another client's cell or its \
                    own start; try again later";

fn is_held(sandbox: &LiveSandbox, code: &str) -> bool {
    match sandbox.ask(&Request::Pending(Pending::default())) {
        Ok(Reply::Pending { requests }) => requests.iter().any(|it| it.input["code"] == code),
        _ => false,
    }
}

/// The snapshots that the model has taken, and whether each has the variables. It gets no others:
/// another client may count on one to undo the model's work.
#[derive(Default)]
pub(super) struct Snapshots(BTreeMap<u64, bool>);

impl Snapshots {
    pub(super) fn take(
        &mut self,
        sandbox: &LiveSandbox,
        variables: bool,
        call: &ToolCall,
    ) -> Result<ToolResult> {
        let key = Some(plan::new_id()?);
        let request = Request::Snapshot(Snapshot {
            variables: Some(variables),
            key: key.clone(),
            ..Snapshot::default()
        });
        let reply = sandbox.send(&request, &[], call)?.next();
        let Ok((Reply::Snapshot { mark }, _)) = reply else {
            // A cancellation may have crossed the reply.
            let _ = sandbox.ask(&Request::Forget { mark: None, key });
            return Err(reply.err().unwrap_or_else(unexpected));
        };
        self.0.insert(mark, variables);
        let text = format!("Snapshot {mark} holds the {}.", scope(variables));
        Ok(ToolResult::saying(text))
    }

    pub(super) fn roll_back(
        &self,
        sandbox: &LiveSandbox,
        mark: u64,
        call: &ToolCall,
    ) -> Result<ToolResult> {
        let (what, spare) = (scope(self.find(mark)?), Vec::new());
        let request = Request::Rollback(Rollback { mark, spare });
        let (Reply::RolledBack(done), _) = sandbox.send(&request, &[], call)?.next()? else {
            return Err(unexpected());
        };
        let mut answer = ToolResult::saying(format!("The {what} are as at snapshot {mark}."));
        answer.note(done.warnings);
        Ok(answer)
    }

    pub(super) fn forget(&mut self, sandbox: &LiveSandbox, mark: u64) -> Result<ToolResult> {
        self.find(mark)?;
        self.0.remove(&mark);
        let text = format!("Snapshot {mark} is forgotten.");
        let (mark, key) = (Some(mark), None);
        (sandbox.ask(&Request::Forget { mark, key })).map(|_| ToolResult::saying(text))
    }

    /// For a sandbox that outlasts the server, in which nobody else knows of them.
    pub(super) fn forget_all(&mut self, sandbox: &LiveSandbox) {
        while let Some((&mark, _)) = self.0.first_key_value() {
            // An apply or the sandbox's end may have taken it.
            let _ = self.forget(sandbox, mark);
        }
    }

    fn find(&self, mark: u64) -> Result<bool> {
        self.0.get(&mark).copied().ok_or_else(|| {
            let known = Vec::from_iter(self.0.keys());
            Error::invalid(format!("there is no snapshot {mark}; there are {known:?}"))
        })
    }
}

/// Never just "files": those of a writable grant are no part of a snapshot.
fn scope(variables: bool) -> &'static str {
    match variables {
        true => "variables, scratch folders and copy-on-write folders",
        false => "scratch folders and copy-on-write folders",
    }
}
