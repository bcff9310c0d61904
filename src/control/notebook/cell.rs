//! One cell, from its request to its last reply. However it ends, the next one can run.

use std::{collections::BTreeMap, sync::atomic::Ordering::Relaxed, time::Instant};

use launch::{Error, Result, Status, spec::Variable};
use serde::{Deserialize, Serialize};

use super::{
    Notebook, TICK,
    caller::Caller,
    interpreter::{Interpreter, LOST},
    kernel::{Loss, Response, Restart},
    wire::Fields,
};
use crate::{
    control::{Connection, Reply, Server, activity::Kind, connection::MAX_LINE},
    events::{Context, Event, JobEnd},
    live::duration,
    policy::{Action, Ruling},
};

/// How much of an exception's name is recorded. Its message may quote the data, and never is.
const MAX_RECORDED: usize = 200;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct RunCell {
    pub(crate) notebook: String,
    /// Without it, the code is the request's bytes.
    pub(crate) code: Option<String>,
    /// In seconds.
    pub(crate) timeout: Option<f64>,
    pub(crate) env: BTreeMap<String, String>,
    /// The cell is a whole program, whose threads and exit handlers are part of it.
    pub(crate) exit: bool,
    pub(crate) traceparent: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum CellStatus {
    Ok,
    Error,
    Timeout,
    Interrupted,
    Refused,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct CellError {
    pub(crate) name: String,
    pub(crate) value: String,
    pub(crate) traceback: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct CellDone {
    pub(crate) status: CellStatus,
    pub(crate) error: Option<CellError>,
    pub(crate) restarted: Option<Restart>,
    pub(crate) truncated: bool,
}

impl CellError {
    fn new(name: &str, value: String) -> Self {
        Self {
            name: name.into(),
            value,
            traceback: String::new(),
        }
    }

    pub(super) fn of(fields: &Fields) -> Option<Self> {
        Some(Self {
            name: fields.text("name")?,
            value: fields.text("value").unwrap_or_default(),
            traceback: fields.text("traceback").unwrap_or_default(),
        })
    }

    pub(super) fn summary(&self) -> String {
        let summary = format!("{}: {}", self.name, self.value);
        summary.chars().take(10 * MAX_RECORDED).collect()
    }

    /// For a cell that did not end of its own accord, with the line where it `raised`.
    fn stopped(
        status: CellStatus,
        timeout: f64,
        loss: Option<&Loss>,
        raised: Option<Self>,
    ) -> Self {
        let (name, cause) = match (status, loss.map(|it| it.restart)) {
            (CellStatus::Timeout, _) => (
                "TimeoutError",
                format!("the cell ran past its timeout of {timeout} s; "),
            ),
            (CellStatus::Interrupted, _) => {
                ("KeyboardInterrupt", "the cell was interrupted; ".into())
            }
            (_, Some(Restart::Memory)) => ("MemoryError", String::new()),
            _ => ("InterpreterExit", String::new()),
        };
        let fate = loss.map_or("variables are kept".into(), |it| {
            format!("{}; {LOST}", it.why)
        });
        let mut error = Self::new(name, cause + &fate);
        if let Some(Self { traceback, .. }) = raised
            && let place = traceback
                .strip_suffix("KeyboardInterrupt\n")
                .unwrap_or(&traceback)
            && !place.is_empty()
        {
            error.traceback = format!("{place}{name}: {}\n", error.value);
        }
        error
    }
}

impl CellDone {
    fn never_began(status: CellStatus, error: CellError) -> Self {
        Self {
            status,
            error: Some(error),
            restarted: None,
            truncated: false,
        }
    }

    fn withdrawn() -> Self {
        let status = CellStatus::Interrupted;
        Self::never_began(status, CellError::stopped(status, 0.0, None, None))
    }

    fn recorded(&self) -> (Status, Option<String>) {
        let name = self.error.as_ref().map(|it| &it.name[..]);
        let status = match (self.status, self.restarted, name) {
            (_, Some(Restart::Memory), Some("MemoryError")) => Status::Memory,
            (CellStatus::Timeout, ..) => Status::Timeout,
            (CellStatus::Interrupted, ..) => Status::Signaled,
            _ => Status::Exited,
        };
        (
            status,
            name.map(|it| it.chars().take(MAX_RECORDED).collect()),
        )
    }
}

/// Sends every reply but an error.
pub(in crate::control) fn run_cell(
    server: &Server,
    client: &mut Connection,
    mut cell: RunCell,
) -> Result<()> {
    let code = match (cell.code.take(), client.take_bytes()) {
        (None, bytes) => bytes,
        (Some(code), bytes) if bytes.is_empty() => code.into(),
        _ => {
            return Err(Error::invalid(
                "send the code as \"code\" or as bytes, not as both",
            ));
        }
    };
    duration(cell.timeout, "a cell's timeout")?;
    for (name, value) in &cell.env {
        Variable::from(std::ffi::OsString::from(format!("{name}={value}"))).check()?;
        if name.contains(['=', '\0']) || value.contains('\0') {
            return Err(Error::invalid(format!(
                "the variable {name:?} has a null byte, or an equals sign in its name"
            )));
        }
    }
    let texts = cell.env.values().map(String::as_bytes).chain([&code[..]]);
    server.live().keep_secrets_from("the cell", texts)?;
    // The interpreter may have started before these were granted.
    for (name, value) in server.live().sandbox.features.network.later_variables() {
        cell.env.entry(name).or_insert(value);
    }
    let notebook = server.notebooks.get(&cell.notebook)?;
    let busy = server.activity.begin(Kind::Cell);
    let mut caller = Caller::new(server, &notebook, Some(client));
    // The turn is over before the client hears of the end, or is waited for.
    let last = match notebook.take_turn(&mut || caller.gives_up())? {
        None => Ok(Reply::CellDone(CellDone::withdrawn())),
        Some(mut turn) => {
            let done = run(server, &notebook, &mut turn, &mut caller, &cell, &code);
            notebook.runs_cell.store(false, Relaxed);
            match (
                done,
                turn.struck_limit.or(server.live().time_limit_struck()),
            ) {
                (Err(_), Some(status)) => Ok(Reply::LimitReached { status }),
                (done, _) => done.map(Reply::CellDone),
            }
        }
    };
    let last = caller.mistake.map_or(last, Err);
    drop(busy);
    last.iter().for_each(|reply| client.queue(reply, &[]));
    client.drain(Some(server.closing()))?;
    last.map(drop)
}

/// Runs a cell if the policy lets it, and records it.
fn run(
    server: &Server,
    notebook: &Notebook,
    interpreter: &mut Interpreter,
    caller: &mut Caller,
    cell: &RunCell,
    code: &[u8],
) -> Result<CellDone> {
    caller.heed_interrupts();
    if caller.gives_up()? {
        return Ok(CellDone::withdrawn());
    }
    let (live, text) = (server.live(), String::from_utf8_lossy(code));
    // An escape takes up to six bytes.
    let is_large =
        text.len() > MAX_LINE / 6 && serde_json::json!(text).to_string().len() > MAX_LINE;
    if is_large && server.notebooks.keeps_code {
        return Err(Error::invalid(
            "the cell exceeds 4 MiB, the most that a policy or a log takes; put data in a file",
        ));
    }
    let shown = || String::from(if is_large { "" } else { &text });
    let refused =
        |line| CellDone::never_began(CellStatus::Refused, CellError::new("PermissionError", line));
    match live
        .authorizer()
        .map(|it| it.decide(&Action::RunCode { code: shown() }))
    {
        None | Some(Ruling::Allowed) => {}
        Some(Ruling::Refused(line)) => return Ok(refused(line)),
        Some(Ruling::Held(ticket)) => loop {
            if caller.gives_up()? {
                return Ok(CellDone::withdrawn());
            }
            match ticket.wait_unless([caller.socket(), None], Some(Instant::now() + TICK)) {
                Some(Ok(())) => break,
                Some(Err(line)) => return Ok(refused(line)),
                None => {}
            }
        },
    }
    let _attended = live.attend_cell()?;
    let number = live.bus().next_number();
    live.bus().record(|| Event::Cell {
        number,
        code: shown(),
        caller: cell.traceparent.as_deref().and_then(Context::parse),
    })?;
    let done = (notebook.require_python(server))
        .map(|python| python.prepare_pip(server, &text))
        .and_then(|()| execute(server, notebook, interpreter, caller, cell, code));
    let (status, error) = match &done {
        Ok(done) => done.recorded(),
        // The sandbox's end records that of its cells.
        Err(_) if interpreter.struck_limit.is_some() || server.check_alive().is_err() => {
            return done;
        }
        Err(_) => (Status::SetupFailed, Some("the interpreter failed".into())),
    };
    let end = JobEnd {
        advisory: false,
        number,
        status,
        exit_code: None,
        error,
    };
    live.bus().record(|| Event::Finished(end)).and(done)
}

fn execute(
    server: &Server,
    notebook: &Notebook,
    interpreter: &mut Interpreter,
    caller: &mut Caller,
    cell: &RunCell,
    code: &[u8],
) -> Result<CellDone> {
    let (mut earlier, mut response, mut is_first_try) = (None, Response::default(), true);
    let (status, loss) = loop {
        let is_ready = (interpreter.ready(server, notebook, &mut || caller.gives_up())?).is_some();
        let Some(mut kernel) = interpreter.kernel.take_if(|_| is_ready) else {
            return Ok(CellDone::withdrawn());
        };
        kernel.send_cell(code, &cell.env);
        caller.start_clock(duration(cell.timeout, "it")?);
        if is_first_try && cell.timeout.is_some() {
            caller.tell(&Reply::CellStarted, &[]);
        }
        if let Some(loss) = interpreter.unreported.take() {
            caller.note(&format!("before this cell, {}; {LOST}", loss.why));
            earlier = Some(loss);
        }
        (interpreter.early_output.drain(..)).for_each(|it| caller.show(it));
        notebook.runs_cell.store(true, Relaxed);
        let mut end = caller.attend(&mut kernel, &mut response)?;
        let was_missed = end.0 == CellStatus::Ok && kernel.missed_request();
        if cell.exit && matches!(end, (CellStatus::Ok, None)) {
            end = caller.attend_exit(&mut kernel)?;
        } else if end.1.is_none() {
            interpreter.kernel = Some(kernel);
            break end;
        }
        interpreter.bury(server, kernel)?;
        // News of a kill, as by a revoke, can be slower than the next cell.
        if !(was_missed && std::mem::take(&mut is_first_try)) {
            break end;
        }
        (interpreter.unreported, response) = (end.1, Response::default());
    };
    let mut error = CellError::of(&response.fields);
    if error.is_none() && !response.fields.0.is_empty() {
        caller.show_value(response.fields, true);
    }
    if loss.is_some() || status != CellStatus::Ok {
        let timeout = cell.timeout.unwrap_or_default();
        error = Some(CellError::stopped(status, timeout, loss.as_ref(), error));
    }
    let loss = loss.or(earlier);
    let done = CellDone {
        status: match status {
            CellStatus::Ok if error.is_some() => CellStatus::Error,
            status => status,
        },
        error,
        restarted: loss.as_ref().map(|it| it.restart),
        truncated: caller.note_cuts(),
    };
    interpreter.unreported = loss.filter(|_| caller.has_left);
    Ok(done)
}
