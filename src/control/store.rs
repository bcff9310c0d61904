//! Texts that a sandbox's clients keep for each other. Nothing inside can reach them.

use std::{collections::BTreeMap, sync::Mutex};

use launch::{Error, Result, lock};
use serde::{Deserialize, Serialize};

use super::Reply;

const MAX_KEYS: usize = 64;
const MAX_ENTRY: usize = 1 << 20;

/// Reads a key. With a `value` it sets it first, if it still holds what that `replaces`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Access {
    key: String,
    value: Option<String>,
    replaces: Option<String>,
}

#[derive(Default)]
pub(super) struct Store(Mutex<BTreeMap<String, String>>);

impl Store {
    pub(super) fn access(&self, access: Access) -> Result<Reply> {
        let mut texts = lock(&self.0);
        let old = texts.get(&access.key).cloned();
        let value = access.value.filter(|_| old == access.replaces);
        let changed = value.is_some();
        if let Some(value) = value.clone() {
            let is_full = old.is_none() && texts.len() >= MAX_KEYS;
            if is_full || access.key.len() + value.len() > MAX_ENTRY {
                return Err(Error::invalid(format!(
                    "a sandbox stores at most {MAX_KEYS} keys, each of 1 MiB with its value"
                )));
            }
            texts.insert(access.key, value);
        }
        let value = value.or(old);
        Ok(Reply::Stored { value, changed })
    }
}
