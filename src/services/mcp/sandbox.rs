//! The live sandbox as the tools use it: requests, commands, and the interpreter that is in it.

use std::{
    collections::BTreeMap,
    os::fd::AsFd,
    time::{Duration, Instant},
};

use launch::{Error, Result, has_passed, is_among, plan::SYSTEM_PATH, readable, wait_for};

use super::{
    answer::{Excerpt, ToolResult},
    process::{self, PATIENCE, Process, TICK},
    wire::inside,
};
use crate::{
    control::{self, Connection, Exec, Info, Reply, Request},
    live::JobOutcome,
};

const PROBE: &str = "\
import os,sys
if sys.version_info<(3,9):sys.exit('cells need Python 3.9 or later')
facts=[sys.executable,'%d.%d'%sys.version_info[:2],os.getenv('PYTHONPATH',''),
 '/bin/bash' if os.access('/bin/bash',os.X_OK) else '/bin/sh',' '.join(os.environ)]
os.write(1,os.fsencode('\\0'.join(facts)))";

/// What ends a tool call early.
pub(super) struct ToolCall {
    pub(super) timeout: Duration,
    is_cancelled: Box<dyn Fn() -> bool + Send + Sync>,
}

impl ToolCall {
    pub(super) fn new(
        timeout: Duration,
        is_cancelled: impl Fn() -> bool + Send + Sync + 'static,
    ) -> Self {
        let is_cancelled = Box::new(is_cancelled);
        Self {
            timeout,
            is_cancelled,
        }
    }

    pub(super) fn check(&self) -> Result<()> {
        match (self.is_cancelled)() {
            true => Err(Error::setup("the call was cancelled")),
            false => Ok(()),
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        Instant::now().checked_add(self.timeout)
    }
}

pub(super) struct LiveSandbox {
    pub(super) info: Info,
    pub(super) python: String,
    pub(super) python_version: String,
    pub(super) shell: String,
    /// The variables that let cells and commands share what pip installs.
    env: BTreeMap<String, String>,
}

impl LiveSandbox {
    /// Asks the interpreter about itself, which also shows that it runs.
    pub(super) fn new(info: Info, python: &str) -> Result<Self> {
        let mut sandbox = Self {
            info,
            python: python.into(),
            python_version: String::new(),
            shell: String::new(),
            env: BTreeMap::new(),
        };
        let unusable = |why: &str| {
            Error::invalid(format!(
                "cannot run {python} in the sandbox: {}; name a Python with --python",
                why.trim()
            ))
        };
        let [facts, errors] =
            (sandbox.run_script(PROBE, &[])).map_err(|it| unusable(&it.to_string()))?;
        let facts = facts.text();
        let [path, version, theirs, shell, chosen] = facts.split('\0').collect::<Vec<_>>()[..]
        else {
            return Err(unusable(&format!("it did not answer. {}", errors.text())));
        };
        let layer = format!("{}/.local", sandbox.info.home);
        let own = path.rsplit_once('/').map_or("/", |(folder, _)| folder);
        let mut folders: Vec<_> = sandbox.info.path.split(':').collect();
        // In front, a folder of the system would shadow every toolchain.
        let is_system = |folder: &&str| SYSTEM_PATH.split(':').any(|it| it == *folder);
        let place = (folders.iter().position(is_system)).filter(|_| is_system(&own));
        folders.insert(place.unwrap_or(0), own);
        let programs = format!("{layer}/bin:{layer}/local/bin:{}", folders.join(":"));
        let library = format!("lib/python{version}");
        // As in any Python, the user's PYTHONPATH comes before what pip installed.
        let modules = format!(
            "{theirs}:{layer}/{library}/site-packages:{layer}/local/{library}/dist-packages"
        );
        let defaults = [
            ("PIP_PREFIX", &*layer),
            ("HUTCH_PYTHON", path),
            ("PIP_DISABLE_PIP_VERSION_CHECK", "1"),
        ];
        sandbox.env = (defaults.into_iter())
            .filter(|(name, _)| !is_among(chosen, name.as_bytes()))
            .chain([
                ("PATH", &*programs),
                ("PYTHONPATH", modules.trim_start_matches(':')),
            ])
            .map(|(name, value)| (name.into(), value.into()))
            .collect();
        (sandbox.python, sandbox.shell) = (path.into(), shell.into());
        sandbox.python_version = version.into();
        Ok(sandbox)
    }

    pub(super) fn connect(&self) -> Result<Connection> {
        control::connect(&self.info.id).map_err(|_| process::ended())
    }

    pub(super) fn request(&self, request: &Request) -> Result<Reply> {
        self.connect()?.call(request, None)
    }

    /// Sends a request that a policy may hold. Dropping the connection withdraws it.
    pub(super) fn ask_leave(
        &self,
        request: &Request,
        call: &ToolCall,
    ) -> Result<(Connection, Reply)> {
        let (mut control, deadline) = (self.connect()?, call.deadline());
        control.ask(request, &[])?;
        loop {
            if let Some(reply) = control.take_reply()? {
                return Ok((control, reply));
            }
            call.check()?;
            if has_passed(deadline) {
                return Err(Error::refused("nobody approved it within its timeout"));
            }
            let source = [Some(readable(control.as_fd()))];
            if wait_for(source, Some(Instant::now() + TICK))? == [true] && !control.fill()? {
                return Err(process::ended());
            }
        }
    }

    /// A helper of our own, which is not put to the policy.
    pub(super) fn helper(&self, argv: &[&str]) -> Exec {
        Exec {
            argv: argv.iter().map(|&word| word.into()).collect(),
            env: Some(self.env.clone()),
            internal: true,
            ..Exec::default()
        }
    }

    pub(super) fn script(&self, source: &str, arguments: &[&str]) -> Exec {
        self.helper(&[&[&self.python, "-ISc", source], arguments].concat())
    }

    /// Runs a command to its end, or ends its whole tree at the timeout or on a cancellation.
    pub(super) fn complete(
        &self,
        exec: Exec,
        input: &[u8],
        output: &mut [Excerpt; 2],
        call: &ToolCall,
    ) -> Result<JobOutcome> {
        call.check()?;
        let timeout = Some(call.timeout.as_secs_f64());
        let mut process = Process::start(self.connect()?, Exec { timeout, ..exec })?;
        process.send(input);
        loop {
            process.close_input_if_sent();
            process.pump([true; 2], TICK)?;
            for (excerpt, unread) in output.iter_mut().zip(&mut process.unread) {
                excerpt.add(&std::mem::take(unread));
            }
            if let Some(ending) = process.ending.take() {
                process.leave_running();
                return Ok(ending);
            }
            call.check()?;
        }
    }

    pub(super) fn run_script(&self, source: &str, arguments: &[&str]) -> Result<[Excerpt; 2]> {
        let (mut exec, mut output) = (self.script(source, arguments), Default::default());
        exec.cwd = Some("/".into());
        self.complete(exec, &[], &mut output, &ToolCall::new(PATIENCE, || false))?;
        Ok(output)
    }

    /// Completes pip's private layer, if the code that is about to run mentions pip.
    pub(super) fn prepare_pip(&self, upcoming: &str) {
        const HOOK: &str = inside!("kernel_pip.py");
        let mut words = upcoming.split(|letter: char| !letter.is_alphanumeric());
        if words.any(|word| matches!(word, "pip" | "pip3" | "mpip")) {
            // If it fails, as on a full disk, so will pip, which says why.
            let _ = self.run_script(HOOK, &[HOOK]);
        }
    }

    /// Adds what the sandbox has refused since the last call, which code often reports badly.
    pub(super) fn with_notes(&self, mut answer: ToolResult) -> ToolResult {
        if let Ok(Reply::Notes { notes }) = self.request(&Request::Notes) {
            answer.note(notes);
        }
        answer
    }
}
