//! How the sandboxes of a forked pool differ from others: the template, and those that it forks into.

use std::{os::fd::OwnedFd, sync::Arc};

use launch::{Error, Result, ruleset, seccomp::Filter, spec::Spec};

use super::Prepared;
use crate::calls::denials;

impl Prepared {
    /// A fork inherits each layer that can't be left. So a template has no Landlock rules, which
    /// could not name its jobs' scratch space, and no listener, of which a process has only one.
    pub(crate) fn make_template(&mut self, spec: &Spec) -> Result<()> {
        let resources = &mut self.resources;
        (resources.ruleset, resources.enforced.landlock_abi) = (None, None);
        (resources.listener, self.held_calls) = (None, None);
        resources.is_template = true;
        let Some(name) = &mut resources.enforced.seccomp else {
            return Ok(());
        };
        // That one forbids a fork.
        if name == "strict" {
            *name = "default".into();
        }
        let from_file = || Filter::from_file(spec.seccomp.as_deref().unwrap_or(name.as_ref()));
        let profile = Filter::shipped(name).map_or_else(from_file, Ok)?;
        resources.filter = Some(denials::for_template(&profile).map_err(Error::setup)?);
        Ok(())
    }

    /// `nest` is a template's user and pid namespaces, and its `/proc`.
    pub(crate) fn nest_in(&mut self, nest: Arc<[OwnedFd; 3]>) -> Result<()> {
        self.resources.nest = Some(nest);
        // Its rules are added after the clone.
        let abi = self.resources.ruleset.as_ref().map(|it| it.abi);
        self.resources.ruleset = abi.map(ruleset::without_scopes).transpose()?;
        (self.resources.cgroup.as_mut()).map_or(Ok(()), |it| it.enter_by_file())
    }
}
