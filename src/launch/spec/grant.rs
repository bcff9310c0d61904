//! A host path that the sandbox may see, as the caller wrote it.

use std::{
    ffi::{OsStr, OsString},
    fmt,
    os::unix::ffi::OsStrExt,
    path::PathBuf,
};

use serde::{Deserialize, Deserializer, de};
use serde_json::{Value, json};

use super::field::Item;
use crate::words::text;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Grant {
    pub path: PathBuf,
    pub dest: Option<PathBuf>,
}

/// What Docker, Podman and `mount` take after a destination.
const MOUNT_OPTIONS: &str = "r w ro rw rx rwx readonly read-only readwrite read-write writable cow \
    o z u cached delegated consistent nocopy noexec nosuid nodev bind rbind private rprivate \
    shared rshared slave rslave idmap";

impl Grant {
    /// Whether it ends as `a:/b:ro` does. A final slash tells that such a name is meant.
    pub(crate) fn has_mount_options(&self) -> bool {
        let text = self.dest.as_ref().unwrap_or(&self.path).to_string_lossy();
        let name = text.rsplit('/').next().unwrap_or_default();
        let mut options = name.split([':', ',']).skip(1);
        options.any(|option| {
            let key = option.split('=').next().unwrap_or(option).trim();
            (MOUNT_OPTIONS.split(' ')).any(|known| key.eq_ignore_ascii_case(known))
        })
    }

    /// As a config file has it. A folder whose name ends in a colon must not pass for the start
    /// of a DEST, so such a grant is a table.
    pub fn spelled(&self) -> Value {
        let (path, dest) = (text(&self.path), self.dest.as_ref().map(text));
        let is_ambiguous = dest.iter().chain([&path]).any(|part| part.contains(":/"));
        match (dest, is_ambiguous) {
            (None, false) => json!(path),
            (Some(dest), false) => json!(format!("{path}:{dest}")),
            (None, true) => json!({"path": path}),
            (Some(dest), true) => json!({"path": path, "dest": dest}),
        }
    }
}

impl Item for Grant {
    fn logged(&self) -> Value {
        self.spelled()
    }

    fn path(&mut self) -> Option<&mut PathBuf> {
        Some(&mut self.path)
    }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_grant_reads_back_as_itself_whatever_its_colons() {
        for (path, dest) in [
            ("/a", None),
            ("/a", Some("/b")),
            ("/a:/b", None),
            ("/a", Some("/b:/c")),
        ] {
            let (path, dest) = (path.into(), dest.map(Into::into));
            let grant = Grant { path, dest };
            assert_eq!(Grant::deserialize(grant.spelled()).unwrap(), grant);
        }
    }
}
