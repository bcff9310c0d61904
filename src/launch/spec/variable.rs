//! An environment variable that the caller sets or passes on.

use std::{
    env,
    ffi::{OsStr, OsString},
    fmt,
    os::unix::ffi::OsStrExt,
};

use serde::{Deserialize, Deserializer, de};
use serde_json::{Value, json};

use super::field::Item;
use crate::{
    error::{Error, Result},
    words::text,
};

#[derive(Clone, PartialEq, Eq)]
pub struct Variable {
    pub name: OsString,
    /// `None` passes on the caller's own value.
    pub value: Option<OsString>,
}

impl Variable {
    /// Refuses a name that is a slip, such as `A:1`, `AWS_*`, `.env` or `export A=1`. A name with a
    /// value has more leeway: .NET reads `Logging:Level`, and npm `npm_config_@scope:registry`.
    pub fn check(&self) -> Result<()> {
        let name = self.name.as_bytes();
        let is_word = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'_';
        let is_fine = match (name, &self.value) {
            ([], _) | ([b'$', ..] | [.., b':' | b'+'], Some(_)) => false,
            (_, Some(_)) => !name.iter().any(|byte| b"= \t\r\n,*\"'".contains(byte)),
            (_, None) => name.iter().all(is_word),
        };
        if is_fine || !name.contains(&b'=') && env::var_os(&self.name).is_some() {
            return Ok(());
        }
        // What follows the first odd sign may be a secret.
        let shown = name.split_inclusive(|byte| !is_word(byte)).next();
        let shown = shown.unwrap_or_default();
        Err(Error::invalid(format!(
            "--env \"{}{}\": that is not a variable's name; write NAME=VALUE, or NAME to pass on \
             yours, with one --env for each and no patterns or files",
            shown.escape_ascii(),
            if shown == name { "" } else { "…" }
        )))
    }
}

/// Values are often secrets, so they stay out of logs.
impl fmt::Debug for Variable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(f)
    }
}

impl From<OsString> for Variable {
    /// Reads `NAME[=VALUE]`.
    fn from(text: OsString) -> Self {
        let parts = text.as_bytes().splitn(2, |&byte| byte == b'=');
        let mut parts = parts.map(|part| OsStr::from_bytes(part).to_owned());
        Self {
            name: parts.next().unwrap_or_default(),
            value: parts.next(),
        }
    }
}

impl<'de> Deserialize<'de> for Variable {
    fn deserialize<D: Deserializer<'de>>(config: D) -> Result<Self, D::Error> {
        String::deserialize(config).map(|text| OsString::from(text).into())
    }
}

impl Item for Variable {
    /// Never the value, nor a name that is refused: `TOKEN:abc` holds a value.
    fn logged(&self) -> Value {
        json!(self.check().ok().map(|()| text(&self.name)))
    }

    fn read_list<'de, D: Deserializer<'de>>(config: D) -> Result<Vec<Self>, D::Error> {
        config.deserialize_any(ListOrTable)
    }
}

struct ListOrTable;

impl<'de> de::Visitor<'de> for ListOrTable {
    type Value = Vec<Variable>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list of \"NAME[=VALUE]\", or a table of strings")
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, list: A) -> Result<Self::Value, A::Error> {
        Vec::deserialize(de::value::SeqAccessDeserializer::new(list))
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut table: A) -> Result<Self::Value, A::Error> {
        let mut variables = Vec::new();
        while let Some((name, value)) = table.next_entry::<String, String>()? {
            let (name, value) = (name.into(), Some(value.into()));
            variables.push(Variable { name, value });
        }
        Ok(variables)
    }
}
