//! A running sandbox as other threads see it: they can start commands in it and measure it.

use std::{
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use isolate::Request;
use launch::{
    error::{Error, Result},
    outcome::{Enforced, Status},
    spec::Spec,
    supervisor::{clocks::Clocks, init::Init, tree::Process, watch::Watch},
};

use crate::{
    events::{Event, bus::Journal},
    masks::watcher::{Attended, Work},
    policy::Authority,
    sandbox::{Run, Sandbox},
};

pub(crate) struct Live {
    pub(crate) sandbox: Arc<Sandbox>,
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

impl Live {
    /// The sandbox is only removed once this is dropped too.
    pub(crate) fn of(run: &Run) -> Result<Self> {
        run.clocks.share()?;
        let process = run
            .init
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
            sandbox: Arc::clone(&run.hooks.sandbox),
            clocks: Arc::clone(&run.clocks),
            watch: Arc::clone(&run.watch),
            has_own_command: run.has_command(),
            cwd_is_revoked: false.into(),
        })
    }

    pub(crate) fn init(&self) -> &Init {
        &self.sandbox.init
    }

    pub(crate) fn journal(&self) -> &Journal {
        &self.sandbox.features.journal
    }

    pub(crate) fn authority(&self) -> Option<&Arc<Authority>> {
        self.sandbox.features.authority.as_ref()
    }

    /// Where a command starts unless it says otherwise.
    pub(crate) fn cwd(&self) -> &Path {
        if self.cwd_is_revoked.load(Relaxed) {
            &self.sandbox.init.plan.home
        } else {
            &self.sandbox.init.plan.cwd
        }
    }

    /// Whether it must hear of each cell, to keep its masks up to date.
    pub(crate) fn has_guards(&self) -> bool {
        self.sandbox.guardian.is_needed()
    }

    /// Why the sandbox was ended, if its masks could not be kept up.
    pub(crate) fn fault(&self) -> Option<String> {
        self.sandbox.guardian.fault()
    }

    /// Brings the masks up to date for a cell, which lasts until the result is dropped.
    pub(crate) fn attend_cell(&self) -> Result<Attended<'_>> {
        let work = Work {
            parent: None,
            is_busy: true,
        };
        self.sandbox.guardian.attend(&self.sandbox.init, work)
    }

    pub(crate) fn enforced(&self) -> Enforced {
        self.sandbox.init.enforced()
    }

    /// Sets the limits that `spec` names. A timeout and a CPU time count from now.
    pub(crate) fn change_limits(&self, spec: &Spec) -> Result<()> {
        let (journal, mut limits) = (&self.sandbox.features.journal, self.sandbox.init.limits());
        let options = spec.logged();
        let changes = options.as_object().into_iter().flatten();
        for (limit, value) in changes {
            journal.record(|| Event::Limit {
                limit: limit.clone(),
                value: value.clone(),
                struck: false,
            })?;
        }
        let changed =
            super::limits::change(&self.sandbox.init.resources, &mut limits, spec, || {
                self.watch.memory(&self.sandbox.init)
            });
        // The loop reads the limits once they are unlocked, and some may have changed either way.
        self.clocks.ring();
        changed.map_err(|error| journal.failed("limit", error))?;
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
        let counted = self
            .sandbox
            .init
            .resources
            .cgroup
            .as_ref()
            .and_then(|it| it.cpu_time());
        counted.unwrap_or_else(|| self.watch.cpu_time(&self.sandbox.init))
    }

    pub(crate) fn usage(&self) -> Usage {
        let counted = self
            .sandbox
            .init
            .resources
            .cgroup
            .as_ref()
            .and_then(|it| it.memory());
        Usage {
            cpu_time: self.cpu_time(),
            memory: counted.unwrap_or_else(|| self.watch.memory(&self.sandbox.init)),
        }
    }

    /// Ends the sandbox. init may be queued behind its busy processes, so those go first.
    pub(crate) fn kill(&self) {
        if !self.has_own_command {
            self.with_init(|init| init.signal_descendants(libc::SIGKILL));
        }
        // If this fails, init has gone.
        let _ = self.sandbox.init.ask(Request::Finish, &[]);
    }

    pub(super) fn kill_strays(&self) -> Option<usize> {
        if self.has_own_command {
            Some(0)
        } else {
            self.with_init(Process::kill_strays)
        }
    }

    fn with_init(&self, action: impl FnOnce(&Process) -> Option<usize>) -> Option<usize> {
        self.watch.root(&self.sandbox.init).map_or(Some(0), action)
    }

    pub(super) fn is_over_disk(&self) -> bool {
        self.sandbox.is_over_disk.load(Relaxed)
    }

    pub(super) fn oom_kills(&self) -> u64 {
        self.watch.memory_kills(&self.sandbox.init).unwrap_or(0)
    }
}
