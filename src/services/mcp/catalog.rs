//! The tools as the model sees them, and the reading of their arguments.

use std::{num::NonZeroU64, time::Duration};

use base64::{Engine, engine::general_purpose::STANDARD_PAD_INDIFFERENT};
use launch::{Error, Result};
use rmcp::model::{JsonObject, Tool, ToolAnnotations, object};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::files::FileAction;
use crate::control::MAX_BYTES;

/// Many clients give up after 60 s, and the model should hear why a call was stopped.
pub(super) const USUAL_TIMEOUT: Duration = Duration::from_secs(50);
const USUAL_LINES: u64 = 2000;

pub(super) enum ToolAction {
    Notebook(InNotebook),
    Shell { line: String, cwd: Option<String> },
    File(String, FileAction),
}

pub(super) enum InNotebook {
    Cell(String),
    Snapshot { variables: bool },
    Rollback(u64),
    Forget(u64),
}

/// The schemas keep to the keywords of Gemini's API, which refuses all tools for one that it lacks.
pub(super) fn tools(longest_call: Duration, is_online: bool) -> Vec<Tool> {
    let text = |about: &str| json!({"type": "string", "description": about});
    let count = |about: &str, default: u64| json!({"type": "integer", "minimum": 1, "default": default, "description": about});
    let timeout = json!({
        "type": "number",
        "maximum": longest_call.as_secs_f64(),
        "default": USUAL_TIMEOUT.min(longest_call).as_secs_f64(),
        "description": "Seconds after which it is stopped",
    });
    let path = text("A path in the sandbox: absolute, or relative to its starting folder");
    let snapshot = json!({"type": "integer", "description": "The number that snapshot gave"});
    let hints = |title: &str| ToolAnnotations::with_title(title).open_world(false);
    let changes = |title| hints(title).read_only(false).destructive(true);
    vec![
        tool(
            "run_python",
            "Run Python in a sandbox, as a cell of a notebook: variables, imports and files last \
             between calls. Returns what it prints and the value of its last expression. \
             Matplotlib figures and PIL images come back as images. Top-level await works, and \
             there is no standard input. Long output loses its middle.",
            json!({"code": text("The cell's source"), "timeout": timeout}),
            &["code"],
            changes("Run Python").open_world(is_online),
        ),
        tool(
            "run_command",
            "Run a shell command in the sandbox, on the same files as run_python. Each call has a \
             new shell and no standard input, so cd and export don't last. What is started with & \
             goes on afterwards. Returns the output, and the exit status unless it is 0. Long \
             output loses its middle.",
            json!({
                "command": text("A command line for bash, or for sh where there is none"),
                "cwd": text("The folder to run in; by default the starting folder"),
                "timeout": timeout,
            }),
            &["command"],
            changes("Run a shell command").open_world(is_online),
        ),
        tool(
            "read_file",
            "Read a file in the sandbox. Text comes back as it is, and if there is more, a last \
             line gives the offset to go on from. PNG, JPEG, GIF and WebP come back as images.",
            json!({
                "path": path,
                "offset": count("The first line to read, counted from 1", 1),
                "limit": count("The most lines to read", USUAL_LINES),
            }),
            &["path"],
            hints("Read a file").read_only(true),
        ),
        tool(
            "write_file",
            "Create or replace a file in the sandbox, and make its folders if need be.",
            json!({
                "path": path,
                "content": text("The whole content"),
                "encoding": {
                    "type": "string",
                    "enum": ["utf-8", "base64"],
                    "default": "utf-8",
                    "description": "With base64, the content is decoded first: for a binary file",
                },
            }),
            &["path", "content"],
            changes("Write a file").idempotent(true),
        ),
        tool(
            "list_files",
            "List a folder in the sandbox, by default the starting folder. A folder's name ends \
             in /, a file has its size, and a link its target.",
            json!({"path": path, "depth": count("How many levels of folders to list", 1)}),
            &[],
            hints("List files").read_only(true),
        ),
        tool(
            "snapshot",
            "Save the Python variables together with the files of the home folder, /tmp and the \
             copy-on-write folders, and get a number for rollback. Use it before a risky step. \
             Folders that write through to the user's files are not saved.",
            json!({"variables": {
                "type": "boolean",
                "default": true,
                "description": "False saves the files alone, which works even while threads or \
                                background commands run",
            }}),
            &[],
            hints("Take a snapshot").read_only(false).destructive(false),
        ),
        tool(
            "rollback",
            "Bring back the variables and files of a snapshot. Later changes are lost, and \
             running commands are ended. Folders that write through to the user's files stay as \
             they are. Every snapshot stays usable.",
            json!({"snapshot": snapshot}),
            &["snapshot"],
            changes("Roll back").idempotent(true),
        ),
        tool(
            "forget_snapshot",
            "Drop a snapshot, to free the memory that it holds.",
            json!({"snapshot": snapshot}),
            &["snapshot"],
            changes("Forget a snapshot").idempotent(true),
        ),
    ]
}

fn tool(
    name: &'static str,
    description: &'static str,
    properties: Value,
    required: &[&str],
    hints: ToolAnnotations,
) -> Tool {
    let schema = json!({
        "type": "object",
        "properties": properties,
        "required": required,
    });
    Tool::new(name, description, object(schema)).annotate(hints)
}

/// What to do, and within what time. `None` if there is no such tool.
pub(super) fn parse(
    name: &str,
    values: JsonObject,
    longest_call: Duration,
) -> Option<Result<(ToolAction, Duration)>> {
    let mut given = Arguments {
        values,
        known: Vec::new(),
        longest_call,
        timeout: USUAL_TIMEOUT.min(longest_call),
    };
    let action = given.action(name).transpose()?;
    Some(action.and_then(|action| match given.values.keys().next() {
        None => Ok((action, given.timeout)),
        Some(other) => Err(Error::invalid(format!(
            "{name} has no argument {other:?}; it takes {}",
            given.known.join(", ")
        ))),
    }))
}

fn sendable<T: AsRef<[u8]>>(bytes: T) -> Result<T> {
    match bytes.as_ref().len() {
        ..=MAX_BYTES => Ok(bytes),
        _ => Err(Error::invalid(
            "a call takes 64 MiB at most; send it in parts",
        )),
    }
}

struct Arguments {
    /// Those that have not been read yet.
    values: JsonObject,
    known: Vec<&'static str>,
    longest_call: Duration,
    timeout: Duration,
}

impl Arguments {
    fn action(&mut self, tool: &str) -> Result<Option<ToolAction>> {
        Ok(Some(match tool {
            "run_python" => {
                self.read_timeout()?;
                ToolAction::Notebook(InNotebook::Cell(sendable(self.required("code")?)?))
            }
            "run_command" => {
                self.read_timeout()?;
                let (line, cwd) = (self.required("command")?, self.optional("cwd")?);
                ToolAction::Shell { line, cwd }
            }
            "read_file" => {
                let path = self.required("path")?;
                let (offset, limit) = (self.count("offset", 1)?, self.count("limit", USUAL_LINES)?);
                ToolAction::File(path, FileAction::Read { offset, limit })
            }
            "write_file" => {
                let (path, content) = (self.required("path")?, self.content()?);
                ToolAction::File(path, FileAction::Write(sendable(content)?))
            }
            "list_files" => {
                let path = self.optional("path")?.unwrap_or_else(|| ".".into());
                let depth = self.count("depth", 1)?;
                ToolAction::File(path, FileAction::List { depth })
            }
            "snapshot" => ToolAction::Notebook(InNotebook::Snapshot {
                variables: self.optional("variables")?.unwrap_or(true),
            }),
            "rollback" => ToolAction::Notebook(InNotebook::Rollback(self.required("snapshot")?)),
            "forget_snapshot" => {
                ToolAction::Notebook(InNotebook::Forget(self.required("snapshot")?))
            }
            _ => return Ok(None),
        }))
    }

    fn optional<T: DeserializeOwned>(&mut self, name: &'static str) -> Result<Option<T>> {
        self.known.push(name);
        let mut value = self.values.remove(name).unwrap_or_default();
        // To JSON Schema 2.0 is an integer, and some clients send every number that way.
        if let Some(whole) = value
            .as_f64()
            .filter(|it| value.is_f64() && it.fract() == 0.0)
        {
            value = json!(whole as i64);
        }
        serde_json::from_value(value)
            .map_err(|why| Error::invalid(format!("the argument {name:?} is wrong: {why}")))
    }

    fn required<T: DeserializeOwned>(&mut self, name: &'static str) -> Result<T> {
        (self.optional(name)?)
            .ok_or_else(|| Error::invalid(format!("the argument {name:?} is missing")))
    }

    fn content(&mut self) -> Result<Vec<u8>> {
        let mut content = self.required::<String>("content")?.into_bytes();
        match self.optional::<String>("encoding")?.as_deref() {
            None | Some("utf-8") => Ok(content),
            Some("base64") => {
                content.retain(|byte| !byte.is_ascii_whitespace());
                (STANDARD_PAD_INDIFFERENT.decode(content))
                    .map_err(|why| Error::invalid(format!("the content is not base64: {why}")))
            }
            Some(_) => Err(Error::invalid("the encoding is \"utf-8\" or \"base64\"")),
        }
    }

    fn count(&mut self, name: &'static str, default: u64) -> Result<u64> {
        Ok(self.optional(name)?.map_or(default, NonZeroU64::get))
    }

    fn read_timeout(&mut self) -> Result<()> {
        let Some(seconds) = self.optional("timeout")? else {
            return Ok(());
        };
        let time = Duration::try_from_secs_f64(seconds).ok();
        let allowed = time.filter(|time| !time.is_zero() && *time <= self.longest_call);
        self.timeout = allowed.ok_or_else(|| {
            let most = self.longest_call.as_secs_f64();
            Error::invalid(format!(
                "the timeout is in seconds: more than 0, and at most {most}"
            ))
        })?;
        Ok(())
    }
}
