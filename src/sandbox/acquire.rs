//! What a launch takes from the host without regard to its toolchains and masks. A second core can
//! do that while the first searches the granted folders.

use std::{ffi::OsString, thread::JoinHandle};

use isolate::sys::cores::Cores;
use launch::{
    Cannot, Error, Result,
    kernel_file::read_text,
    plan::{Plan, Resources, Root},
    spawn_thread,
    spec::Spec,
};
use nix::sched::sched_getcpu;

use crate::{calls::plan::HeldCalls, etc::Settings, files::cow::Cows, policy::engine};

pub(super) struct Acquired {
    pub(super) resources: Resources,
    pub(super) settings: Settings,
    pub(super) cows: Cows,
    /// `None` without namespaces.
    pub(super) root: Option<Root>,
    pub(super) held_calls: Option<HeldCalls>,
}

pub(super) fn acquire(plan: &mut Plan, spec: &Spec, argv: &[OsString]) -> Result<Acquired> {
    let mut resources = plan.acquire(spec)?;
    let policy = spec.policy.as_deref().map(engine::shown);
    let held_calls = HeldCalls::plan(spec, &mut resources, plan)?;
    let settings = match plan.is_image {
        true => Settings::Loose(Default::default()),
        false => Settings::of(plan.rootfs.as_deref())?,
    };
    let cows = Cows::new(&plan.id, spec, &plan.grants, policy.as_deref())?;
    resources.enforced.policy = policy;
    let layer_homes = cows.scratch_folders(&plan.grants);
    let root = (plan.has_namespaces).then(|| Root::new(plan, &resources, spec, argv, &layer_homes));
    Ok(Acquired {
        root: root.transpose()?,
        resources,
        settings,
        cows,
        held_calls,
    })
}

/// The warnings are those that the plan had at the start, and the thread's own.
type WithWarnings = Result<(Acquired, Vec<String>)>;

/// Dropping it waits for the thread, so that an error elsewhere leaves no cgroup behind.
pub(super) struct Acquiring {
    thread: Option<JoinHandle<WithWarnings>>,
    /// How many warnings the plan had at the start.
    earlier: usize,
}

impl Acquiring {
    /// `None` if a thread would not pay. Until `finish`, the plan may gain grants, variables and
    /// warnings.
    pub(super) fn start(plan: &Plan, spec: &Spec, argv: &[OsString]) -> Result<Option<Self>> {
        // A workspace must exist before the search that masks it.
        if !plan.grants.iter().any(|it| it.metadata.is_dir()) || Cows::needs_workspace(spec) {
            return Ok(None);
        }
        let Some(cores) = Cores::allowed().filter(|it| has_idle_core(it.count())) else {
            return Ok(None);
        };
        let (earlier, ours) = (plan.warnings.len(), sched_getcpu());
        let (mut plan, spec, argv) = (plan.clone(), spec.clone(), argv.to_vec());
        let thread = spawn_thread(move || {
            cores.make_way(ours);
            Ok((acquire(&mut plan, &spec, &argv)?, plan.warnings))
        });
        let thread = thread.cannot("start a thread for the cgroup")?;
        cores.send_thread_elsewhere(&thread);
        let thread = Some(thread);
        Ok(Some(Self { thread, earlier }))
    }

    pub(super) fn finish(mut self, plan: &mut Plan) -> Result<Acquired> {
        let joined = self.thread.take().and_then(|it| it.join().ok());
        let (acquired, warnings) =
            joined.ok_or_else(|| Error::setup("the thread for the cgroup panicked"))??;
        plan.warnings.splice(..self.earlier, warnings);
        Ok(acquired)
    }
}

impl Drop for Acquiring {
    fn drop(&mut self) {
        self.thread.take().map(JoinHandle::join);
    }
}

/// On a busy machine the thread would wait for its turn, and the launch with it.
fn has_idle_core(cores: usize) -> bool {
    let load = read_text("/proc/loadavg").unwrap_or_default();
    // The line ends in "RUNNABLE/ALL LAST_PID". It counts this process, and often its parent, which
    // has only just gone to sleep.
    let runnable = load.split([' ', '/']).nth(3).and_then(|it| it.parse().ok());
    cores > 1 && runnable.is_some_and(|tasks: usize| tasks <= cores)
}
