//! The workload's environment. It starts empty: nothing of the caller's gets in unless named.

use std::{
    collections::BTreeSet,
    env,
    ffi::{OsStr, OsString},
    path::Path,
};

use super::system::USER_NAME;
use crate::{
    error::Result,
    spec::{Spec, Variable},
};

pub const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(Clone, Default)]
pub struct Environment(Vec<(OsString, OsString)>);

impl Environment {
    pub(crate) fn new(spec: &Spec, home: &Path, tmp: Option<&Path>) -> Result<Self> {
        let mut environment = Self::default();
        environment.set("PATH", SYSTEM_PATH);
        environment.set("HOME", home);
        environment.set("LANG", "C.UTF-8");
        environment.set("USER", USER_NAME);
        if let Some(tmp) = tmp {
            environment.set("TMPDIR", tmp);
            // The host's /etc/gitconfig then exists and is closed, which git takes for an error.
            environment.set("GIT_CONFIG_NOSYSTEM", "1");
        }
        environment.apply(&spec.env)?;
        Ok(environment)
    }

    /// On a terminal, a command also learns what kind it is.
    pub fn for_command(&self, has_terminal: bool) -> Self {
        let mut environment = self.clone();
        for name in ["TERM", "COLORTERM"] {
            if has_terminal
                && self.get(name).is_none()
                && let Some(value) = env::var_os(name)
            {
                environment.set(name, value);
            }
        }
        environment
    }

    pub fn apply(&mut self, variables: &[Variable]) -> Result<()> {
        if variables.is_empty() {
            return Ok(());
        }
        let mut set = Vec::new();
        for variable @ Variable { name, value } in variables {
            variable.check()?;
            // Passing on a variable that the caller lacks leaves it unset, as it is outside.
            if let Some(value) = value.clone().or_else(|| env::var_os(name)) {
                set.push((name.clone(), value));
            }
        }
        self.extend(set);
        Ok(())
    }

    /// The last of each name counts. `set` would go through all of them for each one.
    pub fn extend(&mut self, variables: Vec<(OsString, OsString)>) {
        self.0.extend(variables);
        let mut seen = BTreeSet::new();
        self.0.reverse();
        self.0.retain(|(name, _)| seen.insert(name.clone()));
        self.0.reverse();
    }

    pub fn set(&mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) {
        self.0.retain(|(old, _)| old != name.as_ref());
        self.0.push((name.as_ref().into(), value.as_ref().into()));
    }

    pub fn get(&self, name: &str) -> Option<&OsStr> {
        self.iter()
            .find_map(|(known, value)| (known == name).then_some(value))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&OsStr, &OsStr)> {
        self.0.iter().map(|(name, value)| (&**name, &**value))
    }
}
