//! An image's config as the instructions change it. It stays JSON, so that what a base image has
//! beyond the standard is passed on.

use std::{cell::Cell, path::Path};

use serde_json::{Value, json};

use super::{
    instruction::{Command, Instruction},
    patterns::clean,
    words::{Expander, MAX_FILLED_IN, Variables},
};

const MAX_VARIABLES: usize = 4096;

#[derive(Clone)]
pub(super) struct Settings {
    /// The object that a config has under "config".
    pub(super) config: Value,
    /// Of an `ENV` and an `ARG` with one name, the later counts.
    pub(super) variables: Variables,
    /// Whether this stage has had a `CMD`.
    pub(super) has_cmd: bool,
    escape: char,
    room: Cell<usize>,
}

impl Settings {
    pub(super) fn new(config: Value, escape: char) -> Self {
        let mut settings = Self {
            config: if config.is_object() {
                config
            } else {
                json!({})
            },
            variables: Variables::new(),
            has_cmd: false,
            escape,
            room: MAX_FILLED_IN.into(),
        };
        let env = settings.list("Env");
        let pairs = env.iter().filter_map(|it| it.split_once('='));
        settings
            .variables
            .extend(pairs.map(|(name, value)| (name.into(), value.into())));
        if !settings.variables.contains_key("PATH") {
            settings.set_env("PATH".into(), launch::plan::SYSTEM_PATH.into());
        }
        settings
    }

    pub(super) fn expander(&self) -> Expander<'_> {
        Expander {
            escape: self.escape,
            variables: Some(&self.variables),
            room: &self.room,
        }
    }

    pub(super) fn word(&self, text: &str) -> Result<String, String> {
        self.expander().word(text)
    }

    pub(super) fn optional(&self, text: &Option<String>) -> Result<Option<String>, String> {
        let word = text.as_deref().map(|it| self.word(it)).transpose()?;
        Ok(word.filter(|it| !it.is_empty()))
    }

    pub(super) fn text(&self, key: &str) -> Option<&str> {
        self.config[key].as_str().filter(|it| !it.is_empty())
    }

    pub(super) fn list(&self, key: &str) -> Vec<String> {
        serde_json::from_value(self.config[key].clone()).unwrap_or_default()
    }

    /// The absolute path that a word names from the working folder.
    pub(super) fn path(&self, word: &str) -> String {
        let path = Path::new(self.text("WorkingDir").unwrap_or("/")).join(word);
        format!("/{}", clean(path).display())
    }

    pub(super) fn argv(&self, command: &Command) -> Vec<String> {
        let shell = Some(self.list("Shell")).filter(|it| !it.is_empty());
        let shell = shell.unwrap_or_else(|| vec!["/bin/sh".into(), "-c".into()]);
        match command {
            Command::Exec(argv) => argv.clone(),
            Command::Shell(text) | Command::Script(text) => [shell, vec![text.clone()]].concat(),
        }
    }

    /// The variables that `ARG` has set, which `RUN` gets and the image does not.
    pub(super) fn arguments(&self) -> Variables {
        let mut arguments = self.variables.clone();
        for (name, value) in self.list("Env").iter().filter_map(|it| it.split_once('=')) {
            if arguments.get(name).is_some_and(|it| it == value) {
                arguments.remove(name);
            }
        }
        arguments
    }

    /// Records what `instruction` sets. `given` has the values of `--build-arg`, and `global` those
    /// of the `ARG`s before the first `FROM`.
    pub(super) fn apply(
        &mut self,
        instruction: &Instruction,
        given: &Variables,
        global: &Variables,
    ) -> Result<(), String> {
        match instruction {
            Instruction::Run(_) | Instruction::Copy(_) | Instruction::Maintainer(_) => {}
            Instruction::Arg(arguments) => {
                for (name, default) in arguments {
                    let name = self.word(name)?;
                    let value = match (given.get(&name), default) {
                        (None, Some(default)) => Some(self.word(default)?),
                        (value, _) => value.or(global.get(&name)).cloned(),
                    };
                    self.variables.extend(value.map(|value| (name, value)));
                }
            }
            Instruction::Env(pairs) => {
                for (name, value) in self.pairs(pairs)? {
                    self.set_env(name, value);
                }
            }
            Instruction::Label(pairs) => {
                for (name, value) in self.pairs(pairs)? {
                    self.insert("Labels", name, value.into());
                }
            }
            Instruction::Workdir(path) => {
                self.config["WorkingDir"] = self.path(&self.word(path)?).into()
            }
            Instruction::User(user) => self.config["User"] = self.word(user)?.into(),
            Instruction::StopSignal(signal) => {
                self.config["StopSignal"] = self.word(signal)?.into()
            }
            Instruction::Shell(shell) => self.config["Shell"] = json!(shell),
            Instruction::Healthcheck(check) => self.config["Healthcheck"] = check.clone(),
            Instruction::Cmd(command) => {
                (self.config["Cmd"], self.has_cmd) = (self.argv(command).into(), true);
            }
            Instruction::Entrypoint(command) => {
                self.config["Entrypoint"] = self.argv(command).into();
                // The base image's arguments were meant for its own program.
                if !self.has_cmd {
                    self.config.as_object_mut().map(|it| it.remove("Cmd"));
                }
            }
            Instruction::Volume(paths) => {
                for path in paths {
                    self.insert("Volumes", self.word(path)?, json!({}));
                }
            }
            Instruction::Expose(words) => {
                for word in self.word(&words.join(" "))?.split_whitespace() {
                    for port in ports(word).ok_or_else(|| {
                        format!("{word} is not a port; write 80, 53/udp or 8000-8010")
                    })? {
                        self.expander().spend(port.len())?;
                        self.insert("ExposedPorts", port, json!({}));
                    }
                }
            }
        }
        match self.variables.len() > MAX_VARIABLES {
            true => Err(format!(
                "there are more variables than the limit of {MAX_VARIABLES}"
            )),
            false => Ok(()),
        }
    }

    /// No pair sees another of its line.
    fn pairs(&self, pairs: &[(String, String)]) -> Result<Vec<(String, String)>, String> {
        let expand = |(name, value): &(String, String)| match self.word(name)? {
            name if name.is_empty() => Err("a name is empty".into()),
            name => Ok((name, self.word(value)?)),
        };
        pairs.iter().map(expand).collect()
    }

    fn set_env(&mut self, name: String, value: String) {
        let (start, entry) = (format!("{name}="), json!(format!("{name}={value}")));
        let has_name = |it: &&mut Value| it.as_str().is_some_and(|it| it.starts_with(&start));
        let is_known = self.variables.insert(name, value).is_some();
        match &mut self.config["Env"] {
            Value::Array(env) => match is_known.then(|| env.iter_mut().rfind(has_name)).flatten() {
                Some(old) => *old = entry,
                None => env.push(entry),
            },
            other => *other = json!([entry]),
        }
    }

    fn insert(&mut self, key: &str, name: String, value: Value) {
        match &mut self.config[key] {
            Value::Object(map) => drop(map.insert(name, value)),
            other => *other = json!({ name: value }),
        }
    }
}

/// Docker takes `8080:80` too, and records the part that is inside.
fn ports(word: &str) -> Option<impl Iterator<Item = String>> {
    let word = word.rsplit(':').next()?;
    let (range, protocol) = word.split_once('/').unwrap_or((word, "tcp"));
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    let (range, protocol) = (
        first.parse::<u16>().ok()?..=last.parse().ok()?,
        protocol.to_lowercase(),
    );
    let is_sound = !range.is_empty() && ["tcp", "udp", "sctp"].contains(&&*protocol);
    is_sound.then(|| range.map(move |port| format!("{port}/{protocol}")))
}
