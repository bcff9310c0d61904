//! Config files: the options as TOML or JSON, with paths relative to the file.

use std::{
    any::Any,
    fmt,
    os::unix::fs::FileTypeExt,
    path::{Path, PathBuf},
};

use serde::{
    Deserialize, Deserializer,
    de::{self, DeserializeOwned, DeserializeSeed},
};
use serde_json::Value;

use super::{
    Grant, KEYS, Spec,
    field::{Field, Item},
};
use crate::{
    error::{Error, Result},
    text_file,
};

const VERSION: u64 = 1;

/// A shell leaves the `~` in `--ro=~/x`, and an MCP client runs no shell. A folder that has that
/// very name still means itself.
pub fn in_home(path: &Path) -> PathBuf {
    match path.starts_with("~") && Path::new("~").symlink_metadata().is_err() {
        true => anchored(Path::new(""), path),
        false => path.into(),
    }
}

fn anchored(folder: &Path, path: &Path) -> PathBuf {
    match (path.strip_prefix("~"), std::env::var_os("HOME")) {
        (Ok(rest), Some(home)) => Path::new(&home).join(rest),
        _ => folder.join(path),
    }
}

impl Spec {
    /// Finishes a command line's options, and lays them over those of its config file.
    pub fn complete(&mut self, config_folder: Option<&Path>) -> Result<()> {
        self.map_paths(&in_home);
        if let Some(config) = self.config.take() {
            let file = Self::from_file(&config, config_folder)?;
            *self = std::mem::take(self).over(file);
        }
        Ok(())
    }

    /// Its paths start at `folder`, or else at its own.
    pub fn from_file(path: &Path, folder: Option<&Path>) -> Result<Self> {
        let text = text_file::read("config file", path)?;
        let refuse = |why: &str| Error::invalid(format!("config file {}: {why}", path.display()));
        // Its writer has failed or was killed, and did not mean a sandbox with every default.
        if text.is_empty() && path.metadata().is_ok_and(|it| it.file_type().is_fifo()) {
            return Err(refuse("the pipe gave nothing; write {} for no options"));
        }
        let mut spec = Self::from_text(&text).map_err(|why| refuse(&why))?;
        let folder = folder.or(path.parent()).unwrap_or(Path::new(""));
        spec.map_paths(&|it| anchored(folder, it));
        for secret in spec.secret.iter_mut().filter(|it| it.value.is_some()) {
            secret.config = path.canonicalize().ok().filter(|it| it.is_file());
        }
        Ok(spec)
    }

    pub fn from_text(text: &str) -> Result<Self, String> {
        // The version goes first, so that a later one is not reported as an unknown key.
        match parse::<Value>(text).map(|it| it["version"].as_u64()) {
            Ok(Some(other)) if other != VERSION => Err(format!(
                "it has version {other}, and this hutch reads version {VERSION}; upgrade hutch"
            )),
            _ => parse(text),
        }
    }
}

/// Goes by the table of options, as a derived reader takes 80 KB.
impl<'de> Deserialize<'de> for Spec {
    fn deserialize<D: Deserializer<'de>>(config: D) -> Result<Self, D::Error> {
        config.deserialize_map(Options)
    }
}

struct Options;

impl<'de> de::Visitor<'de> for Options {
    type Value = Spec;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a table of options")
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut table: A) -> Result<Spec, A::Error> {
        let (mut spec, mut seen) = (Spec::default(), Vec::new());
        while let Some(Key(key)) = table.next_key()? {
            if seen.contains(&key) {
                return Err(de::Error::duplicate_field(key));
            }
            seen.push(key);
            match spec.fields_mut().find(|(option, _)| option.key == key) {
                Some((_, field)) => table.next_value_seed(field)?,
                None => _ = table.next_value::<Option<u32>>()?,
            }
        }
        Ok(spec)
    }
}

struct Key(&'static str);

impl<'de> Deserialize<'de> for Key {
    fn deserialize<D: Deserializer<'de>>(config: D) -> Result<Self, D::Error> {
        let name = String::deserialize(config)?;
        let known = KEYS.iter().find(|it| **it == name).map(|it| Self(it));
        known.ok_or_else(|| de::Error::unknown_field(&name, KEYS))
    }
}

impl<'de> DeserializeSeed<'de> for &mut dyn Field {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, config: D) -> Result<(), D::Error> {
        // A grant may be a table, in which a `Value` would hide a key that is repeated.
        if let Some(grants) = (self as &mut dyn Any).downcast_mut() {
            return Grant::read_list(config).map(|read| *grants = read);
        }
        match Option::deserialize(config)? {
            // This is what TOML's `inf` and `nan` become.
            Some(Value::Null) => Err(de::Error::custom("write a finite number, or \"none\"")),
            value => (self.set(value.unwrap_or_default())).map_err(de::Error::custom),
        }
    }
}

fn parse<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    // No TOML document starts with a brace, so the content decides, whatever the file's name.
    if text.trim_start().starts_with('{') {
        serde_json::from_str(text).map_err(|error| error.to_string())
    } else if text.trim_start().starts_with(['/', '`']) {
        Err("it starts with a // comment or a code fence; leave that out".into())
    } else if is_yaml(text) {
        Err(
            "it looks like YAML, and hutch reads TOML or JSON; write lines such as rw = [\".\"]"
                .into(),
        )
    } else {
        toml::from_str(text).map_err(|error| locate(text, &error))
    }
}

/// No TOML document starts with `key:`, `- ` or `---` alone.
fn is_yaml(text: &str) -> bool {
    let mut lines = text.lines().map(str::trim);
    let first = lines.find(|line| !line.is_empty() && !line.starts_with('#'));
    first.is_some_and(|line| {
        let rest = line.trim_start_matches(|it: char| it.is_alphanumeric() || "_- ".contains(it));
        rest.starts_with(':') || line.starts_with('-')
    })
}

/// Names the line and its key, but no value: the line may hold a secret.
fn locate(text: &str, error: &toml::de::Error) -> String {
    let message = error.message();
    let Some(before) = error.span().and_then(|span| text.get(..span.start)) else {
        return message.to_owned();
    };
    let line = before.matches('\n').count() + 1;
    let start = before.rsplit('\n').next();
    match start.and_then(|start| start.split_once('=')) {
        Some((key, _)) => format!("line {line} ({}): {message}", key.trim()),
        None => format!("line {line}: {message}"),
    }
}
