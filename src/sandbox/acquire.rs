//! Makes the cgroup and finds `/etc` on a second core, while the first searches the granted
//! folders.

use std::thread::JoinHandle;

use isolate::sys::cores::Cores;
use launch::{
    Cannot, Error, Result,
    plan::{Plan, Resources},
    spawn_thread,
    spec::Spec,
};
use nix::sched::sched_getcpu;

use crate::etc::Settings;

/// With the warnings that it adds.
type Acquired = Result<(Resources, Settings, Vec<String>)>;

/// Dropping it waits for the thread, so that an error elsewhere leaves no cgroup behind.
pub(super) struct Acquiring {
    thread: Option<JoinHandle<Acquired>>,
    acquired: Option<Acquired>,
    /// How many warnings the plan had at the start.
    earlier: usize,
}

impl Acquiring {
    /// Until `finish`, the plan may change in all but its limits, its layers and its identity.
    pub(super) fn start(plan: &Plan, spec: &Spec) -> Result<Self> {
        let earlier = plan.warnings.len();
        // A thread only pays where there is a folder to search. A workspace would outlast a launch
        // that is refused here, so it must wait for the answer.
        let has_folder = plan.grants.iter().any(|it| it.metadata.is_dir());
        let is_early = has_folder && spec.workspace.is_none();
        let (mut plan, spec) = (plan.clone(), spec.clone());
        let mut acquire = move || {
            let resources = plan.acquire(&spec)?;
            let settings = Settings::of(plan.rootfs.as_deref())?;
            Ok((resources, settings, plan.warnings.split_off(earlier)))
        };
        let (thread, acquired) = match Cores::allowed().filter(|it| is_early && it.count() > 1) {
            Some(cores) => {
                let ours = sched_getcpu();
                let thread = spawn_thread(move || {
                    cores.make_way(ours);
                    acquire()
                });
                let thread = thread.cannot("start a thread for the cgroup")?;
                cores.send_thread_elsewhere(&thread);
                (Some(thread), None)
            }
            None => (None, Some(Ok(acquire()?))),
        };
        Ok(Self {
            thread,
            acquired,
            earlier,
        })
    }

    pub(super) fn finish(mut self, plan: &mut Plan) -> Result<(Resources, Settings)> {
        let joined = self.thread.take().and_then(|it| it.join().ok());
        let acquired = joined.or(self.acquired.take());
        let (resources, settings, warnings) =
            acquired.ok_or_else(|| Error::setup("the thread for the cgroup panicked"))??;
        plan.warnings.splice(self.earlier..self.earlier, warnings);
        Ok((resources, settings))
    }
}

impl Drop for Acquiring {
    fn drop(&mut self) {
        self.thread.take().map(JoinHandle::join);
    }
}
