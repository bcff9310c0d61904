//! The caller's labels. Every audit record repeats them, so they are few and short.

use std::collections::BTreeMap;

use launch::{Error, Result, spec::Spec};

const MAX_LABELS: usize = 32;
const MAX_KEY: usize = 64;
const MAX_VALUE: usize = 256;

/// Of two labels with one key, the later counts.
pub(crate) fn labels(spec: &Spec) -> Result<BTreeMap<String, String>> {
    let mut labels = BTreeMap::new();
    for label in &spec.label {
        let key = label.name.to_string_lossy();
        let shown = &key[..key.floor_char_boundary(MAX_KEY)];
        let refuse = |why: &str| Error::invalid(format!("--label {shown}: {why}"));
        let value = label.value.as_ref().filter(|_| !key.is_empty());
        let value = value.ok_or_else(|| refuse("write KEY=VALUE, such as user=ada"))?;
        let (Some(key), Some(value)) = (label.name.to_str(), value.to_str()) else {
            return Err(refuse("a label must be UTF-8"));
        };
        if key.len() > MAX_KEY || value.len() > MAX_VALUE {
            return Err(refuse(&format!(
                "a key takes at most {MAX_KEY} bytes and a value {MAX_VALUE}; shorten it"
            )));
        }
        labels.insert(key.into(), value.into());
    }
    match labels.len() {
        ..=MAX_LABELS => Ok(labels),
        count => Err(Error::invalid(format!(
            "{count} labels are more than the limit of {MAX_LABELS}; drop some"
        ))),
    }
}
