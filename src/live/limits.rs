//! Changes the limits of a running sandbox.

use std::time::{Duration, Instant};

use launch::{Error, Limits, Result, plan::limits::wanted, spec::Spec};

use super::Live;
use crate::events::Event;

impl Live {
    /// Sets the limits that `spec` names. A timeout and a CPU time count from now.
    pub(crate) fn change_limits(&self, spec: &Spec) -> Result<()> {
        if spec.memory.is_some() || spec.pids.is_some() {
            self.refuse_in_vm("a later limit on memory or tasks")?;
        }
        let (bus, mut limits) = (self.bus(), self.init().limits());
        for (limit, value) in spec.logged().as_object().into_iter().flatten() {
            bus.record(|| Event::Limit {
                limit: limit.clone(),
                value: value.clone(),
                struck: false,
            })?;
        }
        let changed = self.enforce(spec, &mut limits);
        // The loop reads the limits once they are unlocked, and some may have changed either way.
        self.clocks.ring();
        changed.map_err(|error| bus.failed("limit", error))
    }

    /// Until its timeout, if it has one.
    pub(crate) fn time_left(&self) -> Option<Duration> {
        let end = self.clocks.ends().timeout_at?;
        Some(end.saturating_duration_since(Instant::now()))
    }

    /// `limits` follows each change that is made.
    fn enforce(&self, spec: &Spec, limits: &mut Limits) -> Result<()> {
        let new = wanted(spec)?;
        let missing =
            "this sandbox has no cgroup, so --pids and --cpus can't change; run \"hutch doctor\"";
        let cgroup = || (self.sandbox.init.cgroup()).ok_or_else(|| Error::unsupported(missing));
        if spec.pids.is_some() || spec.cpus.is_some() {
            cgroup()?;
        }
        if spec.memory.is_some() {
            let used = self.memory();
            if new.memory.is_some_and(|bytes| bytes < used) {
                return Err(Error::invalid(format!(
                    "the sandbox uses {} MiB of memory, which is more than that; free some first",
                    used.div_ceil(1 << 20)
                )));
            }
            if self.init().resources.counts_memory() {
                cgroup()?.change("memory", &new)?;
            }
            limits.memory = new.memory;
        }
        if spec.pids.is_some() {
            cgroup()?.change("pids", &new)?;
            limits.pids = new.pids;
        }
        if spec.cpus.is_some() {
            cgroup()?.change("cpu", &new)?;
            limits.cpus = new.cpus;
        }
        if spec.cpu_time.is_some() {
            let used = self.cpu_time();
            limits.cpu_time = new.cpu_time;
            self.clocks.ends().cpu_time = new.cpu_time.and_then(|time| used.checked_add(time));
        }
        if spec.timeout.is_some() {
            let now = Instant::now();
            limits.timeout = new.timeout;
            self.clocks.ends().timeout_at = new.timeout.and_then(|time| now.checked_add(time));
        }
        Ok(())
    }
}
