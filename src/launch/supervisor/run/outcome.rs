//! What a run reports once every process has gone.

use isolate::Ending;

use super::Run;
use crate::{
    outcome::{Outcome, Status, decode, milliseconds},
    spec::ByteSize,
    supervisor::{Hooks, Transfers},
};

impl<H: Hooks> Run<H> {
    pub(super) fn outcome(&mut self, ending: Option<Ending>) -> Outcome {
        let plan = &self.init.plan;
        let wait_status = ending.map_or(libc::SIGKILL, |ending| ending.wait_status);
        let (exit_code, signal) = decode(wait_status);
        let by_itself = exit_code.map_or(Status::Signaled, |_| Status::Exited);
        let transfers = self.transfers.as_deref();
        let flooded = transfers.is_some_and(Transfers::is_over_budget);
        // A kill that came too late changed nothing.
        let verdict = self.verdict().filter(|it| *it != Status::Signaled);
        let status = verdict.unwrap_or(if flooded { Status::Output } else { by_itself });

        let mut outcome = Outcome::new(plan.id.clone(), status);
        outcome.exit_code = exit_code;
        outcome.signal = signal;
        outcome.wall_ms = milliseconds(self.wall_time);
        let cgroup = self.init.cgroup();
        let seen = ending.map(|ending| ending.cpu_time.max(self.watch.cpu_time_seen()));
        outcome.cpu_ms = (cgroup.and_then(|cgroup| cgroup.cpu_time()).or(seen)).map(milliseconds);
        let seen = (self.watch.peak_memory()).max(ending.map_or(0, |it| it.largest_process));
        outcome.peak_memory_bytes =
            (cgroup.and_then(|cgroup| cgroup.peak_memory())).or((seen > 0).then_some(seen));
        outcome.error = self.fault.clone().or_else(|| transfers?.loss());
        if let Some(transfers) = transfers.filter(|_| exit_code != Some(0)) {
            outcome.last_output = transfers.last_output();
        }
        outcome.enforced = self.init.enforced();
        let mut strikes = Vec::new();
        outcome.warnings = self.closing_warnings(ending, &mut strikes);
        self.hooks.report(&mut outcome, &strikes);
        outcome.warnings.splice(..0, plan.warnings.clone());
        outcome
    }

    fn closing_warnings(
        &self,
        ending: Option<Ending>,
        strikes: &mut Vec<(&str, String)>,
    ) -> Vec<String> {
        let limits = *self.init.limits();
        let mut warnings = Vec::from_iter(self.cut_short.clone());
        if let (Some(cgroup), Some(pids)) = (self.init.cgroup(), limits.pids)
            && cgroup.refused_forks() > 0
        {
            strikes.push(("pids", pids.to_string()));
            warnings.push(format!(
                "the task limit refused a new process or thread (--pids {pids})"
            ));
        }
        if let Some(disk) = self.init.plan.scratch_limit.or(limits.disk).map(ByteSize)
            && ending.is_some_and(|ending| ending.scratch_is_full)
        {
            strikes.push(("disk", disk.to_string()));
            warnings.push(format!("the scratch space ran full (--disk {disk})"));
        }
        if let Some(count @ 1..) = ending.map(|ending| ending.dropped_entries) {
            let (files, them) = if count == 1 {
                ("file", "it")
            } else {
                ("files", "them")
            };
            warnings.push(format!(
                "dropped {count} {files} that the command left in {}; to keep {them}, work in a \
                 folder granted with --rw",
                self.init.plan.cwd.display()
            ));
        }
        warnings
    }
}
