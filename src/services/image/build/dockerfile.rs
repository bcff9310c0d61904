//! What a Dockerfile asks for. All that hutch can't build is refused here, before any work starts.

use std::cell::Cell;

use launch::spec::Span;
use serde_json::{Value, json};

use super::{
    instruction::{Command, Copy, Instruction, Mount, Run, Source},
    lines::{self, Heredoc, Line, Mistake},
    words::{self, Expander},
};

const MAX_STAGES: usize = 256;

#[derive(Debug, PartialEq)]
pub(super) struct Dockerfile {
    pub(super) escape: char,
    /// The `ARG`s before the first `FROM`.
    pub(super) arguments: Vec<Step>,
    pub(super) stages: Vec<Stage>,
}

#[derive(Debug, PartialEq)]
pub(super) struct Stage {
    pub(super) line: usize,
    pub(super) base: String,
    pub(super) platform: Option<String>,
    /// In lower case.
    pub(super) name: Option<String>,
    pub(super) steps: Vec<Step>,
}

#[derive(Debug, PartialEq)]
pub(super) struct Step {
    pub(super) line: usize,
    /// For progress and the image's history.
    pub(super) text: String,
    pub(super) instruction: Instruction,
}

impl Dockerfile {
    pub(super) fn parse(text: &str) -> Result<Self, Mistake> {
        let (escape, lines) = lines::split(text)?;
        let (arguments, stages) = (Vec::new(), Vec::new());
        let mut file = Self {
            escape,
            arguments,
            stages,
        };
        for line in lines {
            file.take(&line).map_err(|why| Mistake {
                line: line.number,
                why,
            })?;
        }
        if file.stages.is_empty() {
            let why = "there is no FROM; start with FROM and an image's name".into();
            return Err(Mistake { line: 1, why });
        }
        Ok(file)
    }

    pub(super) fn stage_named(&self, name: &str) -> Option<usize> {
        let name = Some(name.to_lowercase());
        self.stages.iter().position(|it| it.name == name)
    }

    fn take(&mut self, line: &Line) -> Result<(), String> {
        let reader = Reader {
            line,
            escape: self.escape,
            room: Cell::new(0),
        };
        if line.keyword == "FROM" {
            let stage = reader.stage()?;
            if let Some(name) = &stage.name
                && self.stage_named(name).is_some()
            {
                return Err(format!("two stages are named {name}; rename one"));
            }
            if self.stages.len() == MAX_STAGES {
                return Err(format!(
                    "there are more stages than the limit of {MAX_STAGES}"
                ));
            }
            self.stages.push(stage);
            return Ok(());
        }
        let step = Step {
            line: line.number,
            text: format!("{} {}", line.keyword, line.rest),
            instruction: reader.instruction()?,
        };
        match (self.stages.last_mut(), &step.instruction) {
            (Some(stage), _) => stage.steps.push(step),
            (None, Instruction::Arg(_)) => self.arguments.push(step),
            (None, _) => {
                return Err(format!(
                    "{} comes before FROM, where only ARG may",
                    line.keyword
                ));
            }
        }
        Ok(())
    }
}

pub(super) fn refuse_url(source: &str) -> Result<(), String> {
    match ["http://", "https://", "git://", "ssh://", "git@"]
        .iter()
        .any(|it| source.starts_with(it))
    {
        true => Err(
            "only local files can be added, and no URL; download it with RUN and --allow-net"
                .into(),
        ),
        false => Ok(()),
    }
}

fn json_list(text: &str) -> Option<Vec<String>> {
    serde_json::from_str(text).ok()
}

/// Names and values.
type Flags<'a> = Vec<(&'a str, &'a str)>;

struct Reader<'a> {
    line: &'a Line,
    escape: char,
    /// Checking a word takes none.
    room: Cell<usize>,
}

impl<'a> Reader<'a> {
    fn instruction(&self) -> Result<Instruction, String> {
        let (keyword, rest) = (&*self.line.keyword, &*self.line.rest);
        let command = || json_list(rest).map_or_else(|| Command::Shell(rest.into()), Command::Exec);
        let instruction = match keyword {
            "RUN" => Instruction::Run(self.run()?),
            "COPY" | "ADD" => Instruction::Copy(self.copy()?),
            "WORKDIR" => Instruction::Workdir(self.word(rest)?),
            "ARG" => Instruction::Arg(self.assignments()?),
            "ENV" => Instruction::Env(self.pairs()?),
            "LABEL" => Instruction::Label(self.pairs()?),
            "USER" => Instruction::User(self.only_word()?),
            "STOPSIGNAL" => Instruction::StopSignal(self.only_word()?),
            "CMD" => Instruction::Cmd(command()),
            "ENTRYPOINT" => Instruction::Entrypoint(command()),
            "SHELL" => Instruction::Shell(
                (json_list(rest).filter(|it| !it.is_empty()))
                    .ok_or("SHELL takes a JSON list, such as [\"/bin/bash\", \"-c\"]")?,
            ),
            "EXPOSE" => Instruction::Expose(self.list(rest)?),
            "VOLUME" => Instruction::Volume(self.list(rest)?),
            "MAINTAINER" => Instruction::Maintainer(rest.into()),
            "HEALTHCHECK" => Instruction::Healthcheck(self.healthcheck()?),
            "ONBUILD" => {
                return Err(
                    "ONBUILD is not supported; put its instruction in the Dockerfile that \
                     builds on this image"
                        .into(),
                );
            }
            _ => {
                let keyword = String::from_iter(keyword.chars().take(40));
                return Err(format!(
                    "{keyword} is not an instruction; if it goes on from the line before, end \
                     that with {}",
                    self.escape
                ));
            }
        };
        match rest.is_empty() {
            true => Err(format!("{keyword} needs an argument")),
            false => Ok(instruction),
        }
    }

    /// Checks its quotes and variables.
    fn word(&self, text: &str) -> Result<String, String> {
        self.checker().word(text).map(|_| text.into())
    }

    fn checker(&self) -> Expander<'_> {
        Expander {
            escape: self.escape,
            variables: None,
            room: &self.room,
        }
    }

    fn only_word(&self) -> Result<String, String> {
        match words::split(&self.line.rest, self.escape)[..] {
            [word] => self.word(word),
            _ => Err(format!(
                "{} takes one word, and no comment after it",
                self.line.keyword
            )),
        }
    }

    fn list(&self, text: &str) -> Result<Vec<String>, String> {
        match json_list(text) {
            Some(list) => list.iter().map(|it| self.word(it)).collect(),
            None => words::split(text, self.escape)
                .iter()
                .map(|it| self.word(it))
                .collect(),
        }
    }

    /// Returns what follows them too.
    fn flags(&self, known: &[&str]) -> Result<(Flags<'a>, &'a str), String> {
        let (mut flags, mut rest) = (Flags::new(), &*self.line.rest);
        for word in words::split(rest, self.escape) {
            let Some(flag) = word.strip_prefix("--") else {
                break;
            };
            let (name, value) = flag.split_once('=').unwrap_or((flag, ""));
            let flag = format!("{} --{name}", self.line.keyword);
            if !known.contains(&name) {
                return Err(format!(
                    "{flag} is not supported; hutch has --{}",
                    known.join(", --")
                ));
            } else if value.is_empty() && name != "link" {
                return Err(format!("{flag} needs a value; write --{name}=VALUE"));
            } else if name != "mount" && flags.iter().any(|it| it.0 == name) {
                return Err(format!("{flag} is given twice"));
            }
            self.word(value)?;
            flags.push((name, value));
            rest = rest[word.len()..].trim_start();
        }
        Ok((flags, rest))
    }

    fn stage(&self) -> Result<Stage, String> {
        let (flags, rest) = self.flags(&["platform"])?;
        let (base, name) = match words::split(rest, self.escape)[..] {
            [base] => (base, None),
            [base, word, name] if word.eq_ignore_ascii_case("as") => {
                (base, Some(name.to_lowercase()))
            }
            _ => {
                return Err(
                    "write FROM IMAGE or FROM IMAGE AS NAME, with no comment after it".into(),
                );
            }
        };
        let fits = |it: char| it.is_ascii_alphanumeric() || "-_.".contains(it);
        if let Some(name) = &name
            && !(name.starts_with(char::is_alphabetic) && name.chars().all(fits))
        {
            return Err(format!(
                "{name} can't name a stage; start with a letter, and go on with letters, \
                 digits and -_."
            ));
        }
        Ok(Stage {
            line: self.line.number,
            base: self.word(base)?,
            platform: flags.first().map(|it| it.1.into()),
            name,
            steps: Vec::new(),
        })
    }

    fn assignments(&self) -> Result<Vec<(String, Option<String>)>, String> {
        let assignment = |word: &str| match word.split_once('=') {
            Some(("", _)) => {
                Err("a name is missing before =; write NAME=VALUE with no spaces".into())
            }
            Some((name, value)) => Ok((self.word(name)?, Some(self.word(value)?))),
            None => Ok((self.word(word)?, None)),
        };
        // Docker takes a comment after ARG for more names, which does no harm there.
        let words = words::split(&self.line.rest, self.escape).into_iter();
        let is_comment = |word: &&str| self.line.keyword == "ARG" && word.starts_with('#');
        words
            .take_while(|it| !is_comment(it))
            .map(assignment)
            .collect()
    }

    /// `NAME=VALUE...`, or the older `NAME VALUE`.
    fn pairs(&self) -> Result<Vec<(String, String)>, String> {
        let keyword = &self.line.keyword;
        let words = words::split(&self.line.rest, self.escape);
        if let [name, _, ..] = words[..]
            && !name.contains('=')
        {
            let value = self.line.rest[name.len()..].trim_start();
            return Ok(vec![(self.word(name)?, self.word(value)?)]);
        }
        let pair = |(name, value): (String, Option<String>)| match value {
            Some(value) => Ok((name, value)),
            None => Err(format!(
                "{name} has no value; write {keyword} NAME=VALUE, with quotes around spaces \
                 and no comment after it"
            )),
        };
        self.assignments()?.into_iter().map(pair).collect()
    }

    fn run(&self) -> Result<Run, String> {
        let (flags, rest) = self.flags(&["mount", "network"])?;
        let (mut mounts, mut is_offline) = (Vec::new(), false);
        for flag in flags {
            match flag {
                ("mount", fields) => mounts.push(mount(fields)?),
                (_, "none") => is_offline = true,
                (_, "default") => {}
                (_, other) => {
                    return Err(format!(
                        "RUN --network={other} is not supported; allow hosts with --allow-net"
                    ));
                }
            }
        }
        let is_only_marker = match words::split(rest, '\\')[..] {
            [marker] => marker.starts_with("<<") && !marker.contains([';', '|', '&', '>']),
            [arrows, _] => matches!(arrows, "<<" | "<<-"),
            _ => false,
        };
        let command = match (json_list(rest), &self.line.heredocs[..]) {
            (Some(list), _) if !list.is_empty() => Command::Exec(list),
            (list, _) if list.is_some() || rest.is_empty() => {
                return Err("RUN needs a command".into());
            }
            (_, [Heredoc { body, .. }]) if is_only_marker => match body.starts_with("#!") {
                true => Command::Script(body.clone()),
                false => Command::Shell(body.clone()),
            },
            (_, heredocs) => {
                let bodies = heredocs.iter().flat_map(|it| ["\n", &it.body, &it.name]);
                Command::Shell([rest].into_iter().chain(bodies).collect())
            }
        };
        Ok(Run {
            command,
            mounts,
            is_offline,
        })
    }

    fn copy(&self) -> Result<Copy, String> {
        let keyword = &self.line.keyword;
        let is_add = keyword == "ADD";
        // --link only lets Docker keep a layer when those below it change.
        let (flags, rest) =
            self.flags(&["from", "chown", "chmod", "link"][usize::from(is_add)..])?;
        let flag = |name| {
            flags
                .iter()
                .find(|it| it.0 == name)
                .map(|it| it.1.to_owned())
        };
        let (mut words, mut heredocs) = (self.list(rest)?, self.line.heredocs.iter().peekable());
        if json_list(rest).is_none() && words.iter().any(|it| it.starts_with('#')) {
            return Err(format!(
                "{keyword} takes no comment; move it to a line of its own"
            ));
        }
        let dest = words.pop().filter(|it| lines::after_arrows(it).is_none());
        let (mut words, mut sources) = (words.into_iter(), Vec::new());
        while let Some(word) = words.next() {
            let marker = lines::after_arrows(&word);
            let Some(heredoc) = heredocs.next_if(|_| marker.is_some()) else {
                refuse_url(&word)?;
                sources.push(Source::Path(word));
                continue;
            };
            if matches!(marker, Some("" | "-")) {
                words.next();
            }
            if heredoc.expands {
                self.checker().heredoc(&heredoc.body)?;
            }
            sources.push(Source::Heredoc(heredoc.clone()));
        }
        Ok(Copy {
            dest: (dest.filter(|_| !sources.is_empty()))
                .ok_or_else(|| format!("{keyword} needs a source and a destination"))?,
            sources,
            from: flag("from"),
            chown: flag("chown"),
            chmod: flag("chmod"),
            is_add,
        })
    }

    fn healthcheck(&self) -> Result<Value, String> {
        const FLAGS: [&str; 5] = [
            "interval",
            "timeout",
            "start-period",
            "start-interval",
            "retries",
        ];
        let (flags, rest) = self.flags(&FLAGS)?;
        let (kind, command) = words::first(rest);
        let test = match (&*kind.to_ascii_uppercase(), json_list(command)) {
            ("NONE", _) if command.is_empty() => vec!["NONE".into()],
            ("CMD", Some(list)) => [vec!["CMD".into()], list].concat(),
            ("CMD", None) if !command.is_empty() => vec!["CMD-SHELL".into(), command.to_owned()],
            _ => return Err("write HEALTHCHECK CMD COMMAND, or HEALTHCHECK NONE".into()),
        };
        let mut check = json!({ "Test": test });
        for (name, value) in flags {
            let (key, number) = match name {
                "interval" => ("Interval", nanoseconds(value)),
                "timeout" => ("Timeout", nanoseconds(value)),
                "start-period" => ("StartPeriod", nanoseconds(value)),
                "start-interval" => ("StartInterval", nanoseconds(value)),
                _ => ("Retries", value.parse().ok()),
            };
            let number = number.ok_or_else(|| format!("HEALTHCHECK --{name} can't be {value}"));
            check[key] = number?.into();
        }
        Ok(check)
    }
}

fn nanoseconds(text: &str) -> Option<u64> {
    text.parse::<Span>().ok()?.0.as_nanos().try_into().ok()
}

fn mount(fields: &str) -> Result<Mount, String> {
    let (mut mount, mut kind) = (Mount::default(), "bind");
    let fields = fields
        .strip_prefix('"')
        .and_then(|it| it.strip_suffix('"'))
        .unwrap_or(fields);
    let fields = fields
        .split(',')
        .map(|it| it.split_once('=').unwrap_or((it, "")));
    let mut unknown = None;
    for (name, value) in fields {
        match &*name.to_ascii_lowercase() {
            "type" => kind = value,
            "target" | "dst" | "destination" => mount.target = value.into(),
            "source" | "src" => mount.source = Some(value.into()),
            "from" => mount.from = Some(value.into()),
            "uid" => mount.uid = Some(value.into()),
            "gid" => mount.gid = Some(value.into()),
            "mode" => mount.mode = Some(value.into()),
            // Each mount is the step's own, and what is written there is dropped.
            "id" | "sharing" | "size" | "ro" | "readonly" | "rw" | "readwrite" => {}
            _ => unknown = Some(name),
        }
    }
    match kind {
        "cache" if mount.from.is_none() => mount.source = None,
        "bind" | "cache" => drop(mount.source.get_or_insert_default()),
        "tmpfs" => (mount.source, mount.from, mount.mode) = (None, None, Some("1777".into())),
        _ => {
            return Err(format!(
                "RUN --mount=type={kind} is not supported; hutch has bind, cache and tmpfs"
            ));
        }
    }
    match unknown {
        Some(name) => Err(format!("RUN --mount has no field {name}")),
        None if mount.target.is_empty() => Err("RUN --mount needs target=PATH".into()),
        None => Ok(mount),
    }
}
