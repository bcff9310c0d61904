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
    guardian::{Attended, Work},
    init::Init,
    tree::Process,
    watch::Watch,
};
use crate::{
    child::Request,
    error::{Error, Result},
    event::Event,
    outcome::{Enforced, Status},
    plan::{self, Plan},
    spec::Spec,
};

pub(crate) struct Live {
    pub(super) init: Arc<Init>,
    pub(super) process: Process,
    clocks: Arc<Clocks>,
    watch: Arc<Watch>,
    /// Whether init runs a command of its own, whose processes are then no strays.
    pub(super) has_own_command: bool,
    pub(super) cwd_is_revoked: AtomicBool,
}

pub(crate) struct Usage {
    pub(crate) cpu_time: Duration,
    pub(crate) memory: u64,
}

/// The protections that are in force now.
pub(super) fn enforced(init: &Init) -> Enforced {
    let mut enforced = init.enforced();
    enforced.limited_by = init.plan.means(&enforced.limits);
    enforced
}

/// How many processes have been killed for want of memory.
pub(super) fn memory_kills(init: &Init, watch: &Watch) -> Result<u64> {
    let cgroup = init.plan.cgroup.as_ref();
    Ok(cgroup.map_or(Ok(0), |cgroup| cgroup.oom_kills())? + watch.kills())
}

impl Live {
    pub(super) fn new(
        init: Arc<Init>,
        clocks: Arc<Clocks>,
        watch: Arc<Watch>,
        has_own_command: bool,
    ) -> Result<Self> {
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
            watch,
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

    /// Whether it must hear of each cell, to keep its masks up to date.
    pub(crate) fn has_guards(&self) -> bool {
        self.init.guardian.is_needed()
    }

    /// Why the sandbox was ended, if its masks could not be kept up.
    pub(crate) fn fault(&self) -> Option<String> {
        self.init.guardian.fault()
    }

    /// Brings the masks up to date for a cell, which lasts until the result is dropped.
    pub(crate) fn attend_cell(&self) -> Result<Attended<'_>> {
        let work = Work {
            parent: None,
            is_busy: true,
        };
        self.init.guardian.attend(&self.init, work)
    }

    pub(crate) fn enforced(&self) -> Enforced {
        enforced(&self.init)
    }

    /// Sets the limits that `spec` names. A timeout and a CPU time count from now.
    pub(crate) fn change_limits(&self, spec: &Spec) -> Result<()> {
        let (plan, mut limits) = (self.plan(), self.init.limits());
        let options = spec.logged();
        let changes = options.as_object().into_iter().flatten();
        for (limit, value) in changes {
            plan.journal.record(|| Event::Limit {
                limit: limit.clone(),
                value: value.clone(),
                struck: false,
            })?;
        }
        let changed =
            plan::change_limits(plan, &mut limits, spec, || self.watch.memory(&self.init));
        // The loop reads the limits once they are unlocked, and some may have changed either way.
        self.clocks.ring();
        changed.map_err(|error| plan.journal.failed("limit", error))?;
        if spec.cpu_time.is_some() {
            let used = self.cpu_time();
            self.clocks.ends().cpu_time = limits.cpu_time.and_then(|time| used.checked_add(time));
        }
        if spec.timeout.is_some() {
            let now = Instant::now();
            self.clocks.ends().timeout_at = limits.timeout.and_then(|time| now.checked_add(time));
        }
        Ok(())
    }

    /// The time limit that has ended the whole sandbox, if one has.
    pub(super) fn time_limit_struck(&self) -> Option<Status> {
        let verdict = self.clocks.verdict.get().copied();
        verdict.filter(|verdict| matches!(verdict, Status::Timeout | Status::CpuTime))
    }

    fn cpu_time(&self) -> Duration {
        let counted = self.plan().cgroup.as_ref().and_then(|it| it.cpu_time());
        counted.unwrap_or_else(|| self.watch.cpu_time(&self.init))
    }

    pub(crate) fn usage(&self) -> Usage {
        let counted = self.plan().cgroup.as_ref().and_then(|it| it.memory());
        Usage {
            cpu_time: self.cpu_time(),
            memory: counted.unwrap_or_else(|| self.watch.memory(&self.init)),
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

    fn with_init(&self, action: impl FnOnce(&Process) -> Option<usize>) -> Option<usize> {
        self.watch.root(&self.init).map_or(Some(0), action)
    }

    pub(super) fn is_over_disk(&self) -> bool {
        self.init.is_over_disk.load(Relaxed)
    }

    pub(super) fn oom_kills(&self) -> u64 {
        memory_kills(&self.init, &self.watch).unwrap_or(0)
    }
}
