//! What a plan takes from the host before the clone. Dropping it gives all of that back.

use std::{
    ffi::CString,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
};

use isolate::{ImageLayers, Nest, Ruleset, Scratch, Setup, Step};

use super::{
    Plan,
    limits::{self, Enforcement},
};
use crate::{
    cgroup::Cgroup,
    error::Result,
    outcome::Enforced,
    ruleset,
    seccomp::{self, Filter},
    spec::{Layer, Spec},
};

/// Apart from `enforced`, [`Setup`] describes the fields.
pub struct Resources {
    pub steps: Vec<Step>,
    pub image: Option<ImageLayers>,
    pub scratch: Option<Scratch>,
    pub nest: Option<Arc<[OwnedFd; 3]>>,
    pub is_template: bool,
    pub ruleset: Option<Ruleset>,
    pub listener: Option<Listener>,
    pub ceiling: Option<Filter>,
    pub filter: Option<Filter>,
    pub cgroup: Option<Cgroup>,
    pub task_rlimit: Option<u64>,
    pub disposable_cwd: Option<(CString, u64)>,

    /// The protections at the launch.
    pub enforced: Enforced,
}

pub struct Listener {
    pub filter: Filter,
    pub channel: OwnedFd,
    pub sees_execs: bool,
}

impl Plan {
    /// Makes the Landlock ruleset and the cgroup. A [`Root`](super::Root) adds the steps.
    pub fn acquire(&mut self, spec: &Spec) -> Result<Resources> {
        let ruleset = match self.has_namespaces {
            true => (spec.uses(Layer::Landlock).then(ruleset::with_namespaces)).transpose()?,
            false => Some(ruleset::standing_alone()?),
        };
        let Enforcement {
            limits,
            cgroup,
            task_rlimit,
        } = limits::enforce(&self.id, spec, self.limits, &mut self.warnings)?;
        let (profile, filter) = self.profile.clone().unzip();
        let is_shipped = (seccomp::SHIPPED.iter()).any(|name| profile.as_deref() == Some(name));
        let writes_host = !spec.rw.is_empty() || spec.workspace.is_some() || spec.home.is_some();
        if self.identity.is_stand_in && writes_host && !is_shipped {
            self.warnings.push(
                "only the shipped seccomp profiles are sure to stop a root caller's command from \
                 leaving setuid files in --rw folders, workspaces or kept homes"
                    .into(),
            );
        }
        Ok(Resources {
            enforced: Enforced {
                namespaces: self.has_namespaces,
                landlock_abi: ruleset.as_ref().map(|it| it.abi as u32),
                seccomp: profile,
                cgroup: cgroup.as_ref().map(Cgroup::version),
                limited_by: limits::means(&limits, cgroup.as_ref(), task_rlimit),
                limits,
                ..Enforced::default()
            },
            steps: Vec::new(),
            image: None,
            scratch: None,
            nest: None,
            is_template: false,
            ruleset,
            listener: None,
            ceiling: None,
            filter,
            cgroup,
            task_rlimit,
            disposable_cwd: None,
        })
    }
}

impl Resources {
    pub fn setup(&self, plan: &Plan) -> Setup<'_> {
        let filter = self.filter.as_ref().map(Filter::program);
        // A listener must come before the profile, and other profiles may deny what init needs.
        let is_for_init = self.listener.is_none()
            && matches!(self.enforced.seccomp.as_deref(), Some("default" | "debug"));
        let nest = (self.nest.as_deref()).map(|it| it.each_ref().map(AsFd::as_fd));
        Setup {
            nest: nest.map(|[user, pid, proc]| Nest { user, pid, proc }),
            is_template: self.is_template,
            steps: &self.steps,
            image: self.image.as_ref(),
            scratch: self.scratch.as_ref(),
            clears_groups: plan.identity.is_stand_in,
            cgroup: self.cgroup.as_ref().map(Cgroup::files).unwrap_or_default(),
            ruleset: self.ruleset.as_ref(),
            inits_filter: filter.filter(|_| is_for_init),
            listener: self.listener.as_ref().map(|it| isolate::Listener {
                filter: it.filter.program(),
                channel: it.channel.as_fd(),
                sees_execs: it.sees_execs,
            }),
            ceiling: self.ceiling.as_ref().map(Filter::program),
            commands_filter: filter.filter(|_| !is_for_init),
            task_rlimit: self.task_rlimit,
            disposable_cwd: (self.disposable_cwd.as_ref()).map(|(path, made)| (&**path, *made)),
            has_disk_limit: self.enforced.limits.disk.is_some(),
            reports_memory: !self.counts_memory(),
        }
    }
}
