//! A running sandbox as other threads see it: they can start commands in it and measure it.

use std::{
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use super::{
    clocks::Clocks,
    init::Init,
    tree::{Process, Usage},
};
use crate::{
    child::Request,
    error::{Error, Result},
    event::{self, Event},
    outcome::{Enforced, Status},
    plan::{self, Plan},
    spec::Spec,
};

pub(crate) struct Live {
    pub(super) init: Arc<Init>,
    pub(super) process: Process,
    clocks: Arc<Clocks>,
    /// Whether init runs a command of its own, whose processes are then no strays.
    pub(super) has_own_command: bool,
    pub(super) cwd_is_revoked: AtomicBool,
}

/// The CPU time of all processes so far.
pub(super) fn cpu_time(init: &Init) -> Result<Duration> {
    let counted = init.plan.cgroup.as_ref().and_then(|it| it.cpu_time());
    let estimate = || Process::from_pidfd(init.pidfd().try_clone_to_owned().ok()?);
    (counted.or_else(|| Some(estimate()?.usage().cpu_time)))
        .ok_or_else(|| Error::setup("cannot read the sandbox's CPU time"))
}

impl Live {
    pub(super) fn new(init: Arc<Init>, clocks: Arc<Clocks>, has_own_command: bool) -> Result<Self> {
        let process = init
            .pidfd()
            .try_clone_to_owned()
            .ok()
            .and_then(Process::from_pidfd);
        let process = process.filter(Process::is_inspectable).ok_or_else(|| {
            Error::unsupported(
                "a live sandbox must list its processes in /proc; that takes a kernel with \
                 CONFIG_PROC_CHILDREN, and root or a /proc without hidepid",
            )
        })?;
        Ok(Self {
            process,
            init,
            clocks,
            has_own_command,
            cwd_is_revoked: false.into(),
        })
    }

    /// Where a command starts unless it says otherwise.
    pub(crate) fn cwd(&self) -> &Path {
        if self.cwd_is_revoked.load(Relaxed) {
            &self.plan().home
        } else {
            &self.plan().cwd
        }
    }

    pub(crate) fn plan(&self) -> &Plan {
        &self.init.plan
    }

    pub(crate) fn enforced(&self) -> Enforced {
        self.init.enforced()
    }

    /// Sets the limits that `spec` names. A timeout and a CPU time count from now.
    pub(crate) fn change_limits(&self, spec: &Spec) -> Result<()> {
        let (plan, mut limits) = (self.plan(), self.init.limits());
        let options = event::options(spec);
        let changes = options.as_object().into_iter().flatten();
        for (limit, value) in changes {
            plan.journal.record(|| Event::Limit {
                limit: limit.clone(),
                value: value.clone(),
                struck: false,
            })?;
        }
        plan::change_limits(plan.cgroup.as_ref(), &mut limits, spec)
            .map_err(|error| plan.journal.failed("limit", error))?;
        if spec.cpu_time.is_some() {
            let used = cpu_time(&self.init)?;
            self.clocks.ends().cpu_time = limits.cpu_time.and_then(|time| used.checked_add(time));
        }
        if spec.timeout.is_some() {
            let now = Instant::now();
            self.clocks.ends().timeout_at = limits.timeout.and_then(|time| now.checked_add(time));
        }
        self.clocks.ring();
        Ok(())
    }

    /// The time limit that has ended the whole sandbox, if one has.
    pub(super) fn time_limit_struck(&self) -> Option<Status> {
        let verdict = self.clocks.verdict.get().copied();
        verdict.filter(|verdict| matches!(verdict, Status::Timeout | Status::CpuTime))
    }

    pub(crate) fn usage(&self) -> Usage {
        let cgroup = self.plan().cgroup.as_ref();
        let counted: (Option<Duration>, _) = (
            cgroup.and_then(|cgroup| cgroup.cpu_time()),
            cgroup.and_then(|cgroup| cgroup.memory()),
        );
        let estimate = match counted {
            (Some(_), Some(_)) => Usage::default(),
            _ => self.process.usage(),
        };
        Usage {
            cpu_time: counted.0.unwrap_or(estimate.cpu_time),
            memory: counted.1.unwrap_or(estimate.memory),
        }
    }

    /// Ends the sandbox. init may be queued behind its busy processes, so those go first.
    pub(crate) fn kill(&self) {
        if !self.has_own_command {
            self.with_init(|init| init.signal_descendants(libc::SIGKILL));
        }
        // If this fails, init has gone.
        let _ = self.init.ask(Request::Finish, &[]);
    }

    pub(super) fn kill_strays(&self) -> Option<usize> {
        if self.has_own_command {
            Some(0)
        } else {
            self.with_init(Process::kill_strays)
        }
    }

    /// Without namespaces, init is the child of the process that we started.
    fn with_init(&self, action: impl FnOnce(&Process) -> Option<usize>) -> Option<usize> {
        match self.plan().fence {
            None => action(&self.process),
            Some(_) => self.process.first_child().as_ref().map_or(Some(0), action),
        }
    }

    pub(super) fn is_over_disk(&self) -> bool {
        self.init.is_over_disk.load(Relaxed)
    }

    pub(super) fn oom_kills(&self) -> u64 {
        self.plan()
            .cgroup
            .as_ref()
            .and_then(|cgroup| cgroup.oom_kills().ok())
            .unwrap_or(0)
    }
}
