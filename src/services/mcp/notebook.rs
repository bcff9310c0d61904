//! Runs cells, stops them, and replaces the kernel when it is lost. However a cell ends, the next
//! one can run.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use launch::{Error, Result, Status, has_passed};

use super::{
    answer::{Excerpt, ToolResult},
    kernel::{Kernel, Response, STAND_IN},
    process::PATIENCE,
    sandbox::{LiveSandbox, ToolCall},
    snapshots::Saved,
};
use crate::control::{Reply, Request};

pub(super) const LOST: &str = "Python starts afresh: variables are lost, and files are kept";
/// With the worst of escaping, this fits a message of the control protocol.
const MAX_CODE: usize = 512 << 10;
const EXIT_TIME: Duration = Duration::from_secs(2);

pub(super) struct Notebook {
    pub(super) sandbox: Arc<LiveSandbox>,
    pub(super) kernel: Option<Kernel>,
    /// Why the last kernel was lost, if the model has not been told.
    pub(super) unreported: Option<String>,
    pub(super) saved: BTreeMap<u64, Saved>,
}

/// How a cell ended, for the audit log. An exception's message may quote data, so it has no part.
type Ending = (Status, Option<String>);

impl Notebook {
    pub(super) fn new(sandbox: Arc<LiveSandbox>) -> Self {
        Self {
            sandbox,
            kernel: None,
            unreported: None,
            saved: BTreeMap::new(),
        }
    }

    /// Runs a cell if the policy lets it, and has it recorded.
    pub(super) fn run(&mut self, code: &str, call: &ToolCall) -> Result<ToolResult> {
        if code.len() > MAX_CODE {
            let why = "the code exceeds 512 KiB; put data in a file";
            return Err(Error::invalid(why));
        }
        let request = Request::Cell {
            code: code.into(),
            traceparent: None,
        };
        // Even if it was not watched at the start: `hutch grant` may have added a folder since.
        let (mut control, leave) = self.sandbox.ask_leave(&request, call)?;
        let mut ending = (Status::Signaled, Some("the cell was given up".into()));
        let result = self.execute(code, call, &mut ending);
        if let Reply::Cell { number } = leave {
            let (status, error) = ending;
            let ended = Request::CellEnded {
                number,
                status,
                error,
            };
            // A sandbox that has ended has recorded that for its cells.
            let _ = control.call(&ended, Some(PATIENCE));
        }
        result
    }

    fn execute(&mut self, code: &str, call: &ToolCall, ending: &mut Ending) -> Result<ToolResult> {
        self.sandbox.prepare_pip(code);
        self.notice_loss();
        let kernel = match &mut self.kernel {
            Some(kernel) => kernel,
            none => none.insert(Kernel::launch(&self.sandbox)?),
        };
        call.check()?;
        kernel.send_cell(code);
        let mut response = Response::default();
        let (status, has_stopped) = attend(kernel, &mut response, call)?;
        let loss = match has_stopped {
            true => kernel.loss().filter(|_| !response.is_complete()),
            false => Some("the code could not be interrupted".into()),
        };
        if loss.is_some() {
            self.drop_kernel(!has_stopped);
            self.sandbox.request(&Request::Info)?;
        }
        let name = response.fields.get("name");
        let name = name.map(|name| String::from_utf8_lossy(&name[..name.len().min(200)]).into());
        let error = name.or(loss.as_ref().map(|_| "InterpreterExit".into()));
        *ending = (status, error);
        // Nobody reads the answer to a cancelled call, so the next one has the news.
        if let Err(cancelled) = call.check() {
            self.unreported = loss.or(self.unreported.take());
            return Err(cancelled);
        }
        let mut answer = ToolResult::default();
        answer.note((self.unreported.take()).map(|why| format!("before this cell, {why}; {LOST}")));
        describe(response, &mut answer);
        if status == Status::Timeout {
            let seconds = call.timeout.as_secs_f64();
            let kept = loss.as_ref().map_or("; variables are kept", |_| "");
            let why = format!("[the cell ran past its timeout of {seconds} s{kept}]");
            answer.fail(&why);
        }
        if let Some(why) = loss {
            answer.fail(&format!("[{why}; {LOST}]"));
        }
        Ok(self.sandbox.with_notes(answer))
    }

    /// Lets the kernel end as a script does, which closes its files. Warns if it had to be hurried.
    pub(super) fn exit(&mut self) -> Option<String> {
        let kernel = self.kernel.as_mut()?;
        // Work on the files would keep it paused.
        self.sandbox.request(&Request::PrepareStop).ok()?;
        kernel.send_exit();
        let grace = ToolCall::new(EXIT_TIME, || false);
        let (status, _) = attend(kernel, &mut Response::default(), &grace).ok()?;
        (status == Status::Timeout).then(|| {
            format!(
                "Python had not exited after {} s, so a thread or an exit handler was cut short",
                EXIT_TIME.as_secs()
            )
        })
    }

    pub(super) fn notice_loss(&mut self) {
        if let Some(why) = self.kernel.as_mut().and_then(Kernel::loss) {
            self.unreported = Some(why);
            self.drop_kernel(false);
        }
    }

    /// With `and_its_children`, all that it started ends too, but for the parked forks.
    pub(super) fn drop_kernel(&mut self, and_its_children: bool) {
        let Some(kernel) = self.kernel.take() else {
            return;
        };
        let keeper = kernel.keeper.filter(|_| and_its_children);
        kernel.end();
        if let Some(keeper) = keeper {
            let pids = [keeper].into_iter().chain(self.parked_pids());
            let pids: Vec<_> = pids.map(|pid| pid.to_string()).collect();
            let mut words = vec!["sweep"];
            words.extend(pids.iter().map(String::as_str));
            // It fails when the strays have used up the pids, and a rollback then ends them.
            let _ = self.sandbox.run_script(STAND_IN, &words);
        }
    }
}

/// Waits for a cell, and interrupts it when its time has come. False if it runs on regardless.
fn attend(kernel: &mut Kernel, response: &mut Response, call: &ToolCall) -> Result<(Status, bool)> {
    let deadline = call.deadline();
    while kernel.listen(response)? {
        if call.check().is_err() {
            return Ok((Status::Signaled, kernel.interrupt(response)?));
        }
        if has_passed(deadline) {
            return Ok((Status::Timeout, kernel.interrupt(response)?));
        }
    }
    Ok((Status::Exited, true))
}

fn describe(mut response: Response, answer: &mut ToolResult) {
    let fields = std::mem::take(&mut response.fields);
    response.show(&fields);
    let [output, errors] = response.streams;
    answer.say(&output.text());
    answer.say(&response.values.text.text());
    answer.streams(&[Excerpt::default(), errors]);
    answer.images = response.values.images;
    let field = |name| fields.get(name).map(|it| String::from_utf8_lossy(it));
    if let Some(name) = field("name") {
        let brief = || format!("{name}: {}", field("value").unwrap_or_default()).into();
        let traceback = field("traceback").filter(|it| !it.is_empty());
        answer.fail(&traceback.unwrap_or_else(brief));
    }
}
