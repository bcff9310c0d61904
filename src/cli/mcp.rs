//! `hutch mcp`: this process speaks MCP, and a copy of it supervises the sandbox. The copy ends
//! with this process, however that ends. With `--connect` there is no copy, and nothing ends.

use std::{
    env,
    ffi::OsString,
    io::{self, BufRead, BufReader, PipeReader, Read},
    path, process, thread,
};

use launch::{
    Cannot, Error, Result,
    spec::{Span, Spec},
};
use serde::Deserialize;
use serde_json::Value;

use super::{approve, hand_over, print, print_json, say, start};
use crate::{
    control::{self, Info, Reply, Request},
    services::mcp::{self, LastWarnings, Settings},
};

#[derive(clap::Args)]
#[command(after_help = "\
The options are the ceiling: no tool can widen them.

Examples:
  hutch mcp --ro data --python .venv/bin/python
  hutch mcp --cow . --workspace agent --allow-net pypi.org --allow-net files.pythonhosted.org
  hutch mcp --image python:3.13 --allow-net deb.debian.org
  hutch mcp --connect work")]
pub(super) struct Arguments {
    /// Serve this live sandbox, with the options that it has, and leave it running
    #[arg(long, value_name = "NAME_OR_ID")]
    connect: Option<String>,

    /// The interpreter for cells, which is shown read-only with its packages, or is the image's [default: python3]
    #[arg(long, value_name = "PROGRAM")]
    python: Option<String>,

    /// The longest timeout that a tool call may ask for
    #[arg(long, value_name = "DURATION", default_value = "10m")]
    call_timeout: Span,

    #[arg(long, hide = true)]
    supervise_for: Option<i32>,

    #[command(flatten)]
    spec: Spec,
}

pub(super) fn main(arguments: Arguments, command_line: &[OsString]) -> Result<u8> {
    let python = arguments.python.as_deref().map(interpreter).transpose()?;
    let settings = Settings {
        python: python.as_deref(),
        longest_call: arguments.call_timeout.0,
        is_shared: arguments.connect.is_some(),
    };
    if let Some(name) = &arguments.connect {
        let given = arguments.spec.flags_set().map(|(flag, _)| flag);
        if let Some(flag) = given.chain(python.as_ref().map(|_| "--python")).next() {
            return Err(Error::invalid(format!(
                "--connect serves a sandbox as it is, so {flag} can't apply; choose that where \
                 the sandbox is started"
            )));
        }
        return serve_shared(name, &settings).map(|()| 0);
    }
    if let Some(owner) = arguments.supervise_for {
        let mut spec = arguments.spec;
        spec.complete(None)?;
        // Another root file system brings its own.
        if spec.rootfs.is_none() && spec.image.is_none() {
            spec.toolchain
                .extend(python.or_else(usual_python).map(Into::into));
        }
        // Only this process reads the config, which may be a pipe.
        print_json(&spec.quiet)?;
        // That is how the server hears of an end that it did not ask for.
        spec.report.get_or_insert("/dev/stdout".into());
        return start::for_owner(owner, spec);
    }
    let (output, supervisors_end) = io::pipe().cannot("make a pipe")?;
    let mut supervisor =
        hand_over::again(command_line, &format!("--supervise-for={}", process::id()))?
            .stdout(supervisors_end)
            .spawn()
            .cannot("start the supervisor")?;
    let (mut output, mut served) = (BufReader::new(output), Ok(()));
    if let Some(ready) = await_sandbox(&mut output)? {
        served = serve_own(ready, output, &settings);
    }
    let status = supervisor.wait().cannot("wait for the supervisor")?;
    served.map(|()| status.code().map_or(125, |code| code as u8))
}

fn serve_shared(name: &str, settings: &Settings) -> Result<()> {
    let Reply::Info(info) = control::call(name, &Request::Info)? else {
        return Err(Error::setup("the sandbox gave an unexpected reply"));
    };
    announce_held(&info)?;
    mcp::serve(*info, settings, LastWarnings::default())
}

/// Clients keep standard error as the server's log.
fn announce_held(info: &Info) -> Result<()> {
    if info.holds_requests {
        let name = info.name.clone().unwrap_or_else(|| info.id.clone());
        let announce =
            move || approve::each_held(&name, true, |it| say(approve::announcement(&name, &it)));
        let notices = thread::Builder::new().spawn(announce);
        notices.cannot("announce held requests")?;
    }
    Ok(())
}

/// Serves the client, stops the sandbox, and says what its end dropped or kept.
fn serve_own(
    (quiet, info): (bool, Info),
    output: BufReader<PipeReader>,
    settings: &Settings,
) -> Result<()> {
    announce_held(&info)?;
    let id = info.id.clone();
    let last_warnings = LastWarnings::default();
    let (heard, said_at_start) = (last_warnings.clone(), info.warnings.clone());
    let hear_end = move |report: Value| {
        heard.get_or_init(|| {
            let mut warnings = Vec::deserialize(&report["warnings"]).unwrap_or_default();
            warnings.retain(|warning| !said_at_start.contains(warning));
            warnings.extend(report["error"].as_str().map(String::from));
            warnings.iter().filter(|_| !quiet).for_each(say);
            warnings
        });
    };
    let hear_report = hear_end.clone();
    let listener = thread::Builder::new()
        .spawn(move || serde_json::from_reader(output).map(hear_report))
        .cannot("hear from the supervisor")?;
    let served = mcp::serve(info, settings, last_warnings);
    // It may have ended by itself.
    if let Ok(Reply::StoppedSandbox { report }) =
        control::call(&id, &Request::Stop { at_once: false })
    {
        hear_end(report);
    }
    let _ = listener.join();
    served
}

/// On a host without it, commands and the file tools are served all the same.
fn usual_python() -> Option<String> {
    let path = env::var_os("PATH").unwrap_or_default();
    let is_there = env::split_paths(&path).any(|folder| folder.join("python3").is_file());
    is_there.then(|| "python3".into())
}

/// Links are left as they are, because a venv works only through its own path.
fn interpreter(name: &str) -> Result<String> {
    if !name.contains('/') {
        return Ok(name.into());
    }
    let path = path::absolute(name).cannot(format_args!("find --python {name}"))?;
    (path.into_os_string().into_string())
        .map_err(|_| Error::invalid("the path of --python must be UTF-8"))
}

/// Whether `--quiet` is set, and the sandbox.
/// `None` if the supervisor ends instead. It has then said why on our standard error.
fn await_sandbox(output: &mut BufReader<PipeReader>) -> Result<Option<(bool, Info)>> {
    let (hearing, mut line) = ("hear from the supervisor", String::new());
    output.read_line(&mut line).cannot(hearing)?;
    let Ok(quiet) = serde_json::from_str(&line) else {
        return Ok(None);
    };
    loop {
        line.clear();
        output.read_line(&mut line).cannot(hearing)?;
        let Ok(news) = serde_json::from_str::<Value>(&line) else {
            // Nothing, or the plan of --dry-run.
            output.read_to_string(&mut line).cannot(hearing)?;
            return print(&line).map(|()| None);
        };
        if news["event"] == "info" {
            let info = serde_json::from_value(news).map_err(io::Error::from);
            return Ok(Some((quiet, info.cannot(hearing)?)));
        }
        if news["event"] != "launch_held" {
            return Ok(None); // The report of a launch that failed.
        }
        let id = news["id"].as_str().unwrap_or_default();
        say(format_args!(
            "the sandbox waits for approval to start; see \"hutch pending {id}\""
        ));
    }
}
