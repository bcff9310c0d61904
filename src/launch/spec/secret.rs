//! A secret as the caller names it. No message or log gets its value, nor what may be one by a slip.

use std::{ffi::OsString, fmt, path::PathBuf};

use serde::{Deserialize, Deserializer, de};
use serde_json::{Value, json};

use super::{Spec, field::Item};

#[derive(Clone, Default)]
pub struct Secret {
    pub name: String,
    /// With commas between them.
    pub hosts: String,
    /// With neither this nor `file`, it is that of the caller's variable.
    pub value: Option<String>,
    pub file: Option<PathBuf>,
    /// Whether it is left out if the caller has no such variable.
    pub optional: bool,
    /// The config file that has its value.
    pub config: Option<PathBuf>,
}

impl Secret {
    /// In `--secret $KEY@HOST`, the name is the key.
    pub fn shown_name(&self) -> &str {
        let is_plain = |byte: u8| matches!(byte, b'A'..=b'Z' | b'0'..=b'9' | b'_');
        match self.value.is_some() || self.name.bytes().all(is_plain) {
            true => &self.name,
            false => "NAME",
        }
    }
}

impl Spec {
    /// The files that hold the values, which no grant may show.
    pub fn secret_files(&self) -> Vec<PathBuf> {
        let files = self.secret.iter().flat_map(|it| [&it.file, &it.config]);
        files.flatten().flat_map(std::path::absolute).collect()
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.shown_name())
    }
}

/// It never fails, as clap would quote the text.
impl From<OsString> for Secret {
    fn from(text: OsString) -> Self {
        let text = text.to_string_lossy();
        let (name, hosts) = text.rsplit_once('@').unwrap_or((&text, ""));
        Self {
            name: name.into(),
            hosts: hosts.into(),
            ..Self::default()
        }
    }
}

impl<'de> Deserialize<'de> for Secret {
    fn deserialize<D: Deserializer<'de>>(config: D) -> Result<Self, D::Error> {
        const FORM: &str = "a secret is \"NAME@HOST\", or a table of the texts name, hosts, and \
                            value or file, and the switch optional";
        let (mut secret, table) = match Value::deserialize(config)? {
            Value::String(text) => return Ok(OsString::from(text).into()),
            Value::Object(table) => (Self::default(), table),
            _ => return Err(de::Error::custom(FORM)),
        };
        for (key, value) in table {
            match (&*key, value) {
                ("name", Value::String(text)) => secret.name = text,
                ("hosts", Value::String(text)) => secret.hosts = text,
                ("hosts", Value::Array(hosts)) if hosts.iter().all(Value::is_string) => {
                    secret.hosts = Vec::from_iter(hosts.iter().flat_map(Value::as_str)).join(",");
                }
                ("value", Value::String(text)) => secret.value = Some(text),
                ("file", Value::String(text)) => secret.file = Some(text.into()),
                ("optional", Value::Bool(is_optional)) => secret.optional = is_optional,
                _ => return Err(de::Error::custom(FORM)),
            }
        }
        Ok(secret)
    }
}

impl Item for Secret {
    fn logged(&self) -> Value {
        json!(format!("{}@{}", self.shown_name(), self.hosts))
    }

    fn path(&mut self) -> Option<&mut PathBuf> {
        self.file.as_mut()
    }
}
