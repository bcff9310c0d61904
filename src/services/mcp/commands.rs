//! The tool that runs a line in a shell.

use launch::{Result, Status, milliseconds};
use nix::sys::signal::Signal;

use super::{
    answer::{Excerpt, ToolResult},
    files,
    sandbox::{LiveSandbox, ToolCall},
};
use crate::{
    control::{Exec, Reply, Request},
    live::JobOutcome,
};

pub(super) fn find_shell(sandbox: &LiveSandbox, call: &ToolCall) -> &'static str {
    match files::is_program(sandbox, "/bin/bash", call) {
        true => "/bin/bash",
        false => "/bin/sh",
    }
}

pub(super) fn run(
    sandbox: &LiveSandbox,
    argv: [&str; 3],
    cwd: Option<&str>,
    call: &ToolCall,
) -> Result<ToolResult> {
    let exec = Exec {
        argv: argv.map(Into::into).into(),
        cwd: cwd.map(|folder| files::absolute(sandbox, folder)),
        pip_layer: true,
        ..Exec::default()
    };
    let (mut answer, (ending, output)) = (ToolResult::default(), complete(sandbox, exec, call)?);
    answer.streams(&output);
    if let Some(why) = failure(&ending, call) {
        answer.fail(&format!("[the command {why}]"));
    }
    Ok(sandbox.with_notes(answer))
}

/// Runs a command to its end. Its timeout, or a cancellation, ends its whole tree.
pub(super) fn complete(
    sandbox: &LiveSandbox,
    exec: Exec,
    call: &ToolCall,
) -> Result<(JobOutcome, [Excerpt; 2])> {
    let (timeout, mut output) = (call.seconds(), <[Excerpt; 2]>::default());
    let mut replies = sandbox.send(&Request::Exec(Exec { timeout, ..exec }), &[], call)?;
    loop {
        match replies.next()? {
            (Reply::Output { stream }, bytes) => output[stream as usize].add(&bytes),
            (Reply::Ended(ending), _) => return Ok((ending, output)),
            _ => {}
        }
    }
}

/// Completes a sentence whose subject is the command.
fn failure(ending: &JobOutcome, call: &ToolCall) -> Option<String> {
    let signal = ending.signal.and_then(|it| Signal::try_from(it).ok());
    let limit = limit_that_ended(ending.status);
    Some(match (ending.status, limit, ending.exit_code, signal) {
        (Status::Exited, _, Some(0), _) => return None,
        (Status::Timeout, ..) if ending.wall_ms >= milliseconds(call.timeout) => format!(
            "ran past its timeout of {} s, and was ended",
            call.timeout.as_secs_f64()
        ),
        (_, Some(limit), ..) => limit.into(),
        (.., Some(signal)) => format!("was ended by {signal}"),
        (.., Some(code), _) => format!("exited with status {code}"),
        _ => "was ended".into(),
    })
}

pub(super) fn limit_that_ended(status: Status) -> Option<&'static str> {
    Some(match status {
        Status::Memory => "was ended because the sandbox ran out of memory",
        Status::Output => "was ended by the output limit",
        Status::Disk => "was ended by the disk limit",
        Status::CpuTime => "was ended with the sandbox, whose CPU time ran out",
        Status::Timeout => "was ended with the sandbox, whose time ran out",
        _ => return None,
    })
}
