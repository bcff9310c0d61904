//! The tools that are one command each: the shell, and the file tools. Those run inside too, so
//! they have the sandbox's view and rights and no more.

use std::path::Path;

use launch::{Result, Status, milliseconds};
use nix::sys::signal::Signal;

use super::{
    answer::{Excerpt, MAX_TEXT, ToolResult},
    sandbox::{LiveSandbox, ToolCall},
    scaler,
    wire::inside,
};
use crate::{control::Exec, live::JobOutcome};

pub(super) fn shell(
    sandbox: &LiveSandbox,
    line: &str,
    cwd: Option<String>,
    call: &ToolCall,
) -> Result<ToolResult> {
    sandbox.prepare_pip(line);
    let from_home = |folder: String| match Path::new(&folder).strip_prefix("~") {
        Ok(rest) => Path::new(&sandbox.info.home).join(rest),
        Err(_) => folder.into(),
    };
    let exec = Exec {
        cwd: cwd.map(from_home),
        ..sandbox.helper(&[&sandbox.shell, "-c", line])
    };
    let (mut answer, mut output) = (ToolResult::default(), Default::default());
    let ending = sandbox.complete(exec, &[], &mut output, call)?;
    answer.streams(&output);
    if let Some(why) = failure(&ending, call) {
        answer.fail(&format!("[the command {why}]"));
    }
    Ok(sandbox.with_notes(answer))
}

pub(super) fn files(
    sandbox: &LiveSandbox,
    words: Vec<String>,
    input: &[u8],
    call: &ToolCall,
) -> Result<ToolResult> {
    let mut exec = sandbox.script(inside!("mcp_files.py"), &[]);
    exec.argv.extend(words);
    let mut output = [
        Excerpt::with_room(scaler::MAX_INPUT + 1),
        Excerpt::default(),
    ];
    let ending = sandbox.complete(exec, input, &mut output, call)?;
    let mut answer = ToolResult::default();
    match (failure(&ending, call), output[0].whole()) {
        (Some(why), _) => match output[1].text() {
            said if said.is_empty() => answer.fail(&format!("the tool {why}")),
            said => answer.fail(said.trim_end()),
        },
        (None, Some([b'I', image @ ..])) if scaler::is_image(image) => answer.images.add(image),
        (None, Some([b'T', text @ ..])) if text.len() <= 2 * MAX_TEXT => {
            answer.say(&String::from_utf8_lossy(text));
        }
        _ => answer.fail("the tool's answer is garbled"),
    }
    Ok(sandbox.with_notes(answer))
}

fn failure(ending: &JobOutcome, call: &ToolCall) -> Option<String> {
    match (ending.status, ending.exit_code) {
        (Status::Exited, Some(0)) => None,
        (Status::Timeout, _) if ending.wall_ms >= milliseconds(call.timeout) => Some(format!(
            "ran past its timeout of {} s, and was ended",
            call.timeout.as_secs_f64()
        )),
        _ => Some(how_it_ended(ending)),
    }
}

/// Completes a sentence whose subject is the program.
pub(super) fn how_it_ended(ending: &JobOutcome) -> String {
    let signal = ending.signal.and_then(|it| Signal::try_from(it).ok());
    match (ending.status, ending.exit_code, signal) {
        (Status::Memory, ..) => "was ended because the sandbox ran out of memory".into(),
        (Status::Output, ..) => "was ended by the output limit".into(),
        (Status::Disk, ..) => "was ended by the disk limit".into(),
        (Status::CpuTime, ..) => "was ended with the sandbox, whose CPU time ran out".into(),
        (Status::Timeout, ..) => "was ended with the sandbox, whose time ran out".into(),
        (_, _, Some(signal)) => format!("was ended by {signal}"),
        (_, Some(code), _) => format!("exited with status {code}"),
        _ => "was ended".into(),
    }
}
