//! A host path that the sandbox may see, as the caller wrote it.

use std::{
    ffi::{OsStr, OsString},
    fmt,
    os::unix::ffi::OsStrExt,
    path::PathBuf,
};

use serde::{Deserialize, Deserializer, de};

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Grant {
    pub(crate) path: PathBuf,
    pub(crate) dest: Option<PathBuf>,
}

impl From<OsString> for Grant {
    /// Reads `PATH[:DEST]`. DEST is absolute, so any other colon belongs to the path.
    fn from(text: OsString) -> Self {
        let bytes = text.as_bytes();
        let part = |bytes| PathBuf::from(OsStr::from_bytes(bytes));
        let colon = bytes.windows(2).rposition(|pair| pair == b":/");
        Self {
            path: part(&bytes[..colon.unwrap_or(bytes.len())]),
            dest: colon.map(|colon| part(&bytes[colon + 1..])),
        }
    }
}

impl<'de> Deserialize<'de> for Grant {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(TextOrTable)
    }
}

struct TextOrTable;

impl<'de> de::Visitor<'de> for TextOrTable {
    type Value = Grant;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("\"PATH[:DEST]\" or {path, dest}")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Grant, E> {
        Ok(OsString::from(text).into())
    }

    fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<Grant, A::Error> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Table {
            path: PathBuf,
            dest: Option<PathBuf>,
        }
        let Table { path, dest } = Table::deserialize(de::value::MapAccessDeserializer::new(map))?;
        Ok(Grant { path, dest })
    }
}
