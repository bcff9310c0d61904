//! The instructions of a stage. Variables are left in their words, as the values depend on the base
//! image.

use serde_json::Value;

use super::lines::Heredoc;

#[derive(Debug, PartialEq)]
pub(super) enum Instruction {
    Run(Run),
    Copy(Copy),
    Workdir(String),
    Arg(Vec<(String, Option<String>)>),
    Env(Vec<(String, String)>),
    Label(Vec<(String, String)>),
    User(String),
    Cmd(Command),
    Entrypoint(Command),
    Shell(Vec<String>),
    Expose(Vec<String>),
    Volume(Vec<String>),
    StopSignal(String),
    Maintainer(String),
    Healthcheck(Value),
}

#[derive(Debug, PartialEq)]
pub(super) enum Command {
    Shell(String),
    Exec(Vec<String>),
    /// A heredoc that starts with `#!`.
    Script(String),
}

#[derive(Debug, PartialEq)]
pub(super) struct Run {
    pub(super) command: Command,
    pub(super) mounts: Vec<Mount>,
    pub(super) is_offline: bool,
}

#[derive(Debug, Default, PartialEq)]
pub(super) struct Mount {
    pub(super) target: String,
    /// The path that a bind mount shows. The other types are empty folders.
    pub(super) source: Option<String>,
    pub(super) from: Option<String>,
    pub(super) uid: Option<String>,
    pub(super) gid: Option<String>,
    pub(super) mode: Option<String>,
}

#[derive(Debug, Default, PartialEq)]
pub(super) struct Copy {
    pub(super) sources: Vec<Source>,
    pub(super) dest: String,
    pub(super) from: Option<String>,
    pub(super) chown: Option<String>,
    pub(super) chmod: Option<String>,
    /// Whether it is `ADD`, which unpacks archives.
    pub(super) is_add: bool,
}

#[derive(Debug, PartialEq)]
pub(super) enum Source {
    Path(String),
    Heredoc(Heredoc),
}

impl Instruction {
    /// The stages or images that it takes files from.
    pub(super) fn origins(&self) -> Vec<&str> {
        match self {
            Self::Copy(copy) => copy.from.as_deref().into_iter().collect(),
            Self::Run(run) => run
                .mounts
                .iter()
                .filter_map(|it| it.from.as_deref())
                .collect(),
            _ => Vec::new(),
        }
    }
}
