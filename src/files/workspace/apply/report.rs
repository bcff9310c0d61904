//! What an apply did and did not do, which is also its JSON.

use std::{fmt, path::Path};

use launch::Error;
use serde::{Deserialize, Serialize};

/// An error is one line, so it names only the first few.
const MAX_NAMED: usize = 20;

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub(crate) struct Applied {
    pub(crate) applied: Vec<PathNote>,
    pub(crate) withheld: Vec<PathNote>,
    /// If there are any, nothing was applied.
    pub(crate) conflicts: Vec<PathNote>,
    /// Host files that were set aside so as to lose nothing: the backup of a partial apply, and
    /// files whose paths were edited during one.
    pub(crate) kept: Vec<PathNote>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct PathNote {
    folder: String,
    path: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    reason: String,
}

impl PathNote {
    pub(super) fn new(folder: &Path, path: &Path, reason: &str) -> Self {
        Self {
            folder: folder.to_string_lossy().into(),
            path: path.to_string_lossy().into(),
            reason: reason.into(),
        }
    }

    pub(crate) fn host_path(&self) -> String {
        format!("{}/{}", self.folder, self.path)
    }
}

impl fmt::Display for PathNote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{} ({})", self.folder, self.path, self.reason)
    }
}

impl Applied {
    pub(crate) fn refusal(&self) -> Option<Error> {
        (!self.conflicts.is_empty()).then(|| {
            self.adding_kept_to(Error::invalid(format!(
                "nothing was applied, because of conflicts: {}; name the other paths to apply those",
                listed(&self.conflicts)
            )))
        })
    }

    pub(super) fn adding_kept_to(&self, error: Error) -> Error {
        if self.kept.is_empty() {
            return error;
        }
        let kept = listed(&self.kept);
        Error::new(error.kind(), format!("{error}; kept {kept}"))
    }
}

fn listed(notes: &[PathNote]) -> String {
    let first = notes.iter().take(MAX_NAMED);
    let mut named: Vec<_> = first.map(PathNote::to_string).collect();
    if notes.len() > MAX_NAMED {
        named.push(format!("and {} more", notes.len() - MAX_NAMED));
    }
    named.join(", ")
}
