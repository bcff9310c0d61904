//! Steering a launch's processes between cores. The kernel prefers an idle core for a process that
//! wakes, but in a virtual machine that core can take longer to wake than the process has to run.

use std::{os::unix::thread::JoinHandleExt, thread::JoinHandle};

use nix::{
    Result,
    errno::Errno,
    sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity},
    unistd::Pid,
};

const OURSELVES: Pid = Pid::from_raw(0);

/// The cores that the caller may run on, and so the command too.
#[derive(Clone, Copy)]
pub struct Cores(CpuSet);

/// Proof that this process, and each child that it starts, is held on one core.
#[derive(Clone, Copy)]
pub(crate) struct Pinned<'a>(&'a Cores);

impl Cores {
    /// `None` on a host with more cores than a `CpuSet` holds.
    pub fn allowed() -> Option<Self> {
        sched_getaffinity(OURSELVES).ok().map(Self)
    }

    pub fn count(&self) -> usize {
        (0..CpuSet::count())
            .filter(|&core| self.0.is_set(core) == Ok(true))
            .count()
    }

    /// A new process may be queued behind its parent while another core idles. This only nudges
    /// it, and leaves it free to run on all.
    pub(crate) fn send_elsewhere(&self, process: Pid) {
        self.nudge(|cores| sched_setaffinity(process, cores).is_ok());
    }

    /// The same for a new thread.
    pub fn send_thread_elsewhere<T>(&self, thread: &JoinHandle<T>) {
        self.nudge(|cores| {
            let (thread, cores) = (thread.as_pthread_t(), (&raw const *cores).cast());
            // SAFETY: the handle keeps the thread's id valid, and a `CpuSet` is a `cpu_set_t`.
            unsafe { libc::pthread_setaffinity_np(thread, size_of::<CpuSet>(), cores) == 0 }
        });
    }

    /// For a new process or thread that may instead have gone ahead of its parent, which was on `core`.
    pub fn make_way(&self, core: Result<usize>) {
        if sched_getcpu() == core {
            self.send_elsewhere(OURSELVES);
        }
    }

    fn nudge(&self, allow: impl Fn(&CpuSet) -> bool) {
        let mut others = self.0;
        if sched_getcpu().and_then(|ours| others.unset(ours)).is_ok() && allow(&others) {
            allow(&self.0);
        }
    }

    /// `None` if the host refuses, which only costs time.
    pub(crate) fn pin(&self) -> Option<Pinned<'_>> {
        hold_on_our_core(OURSELVES).ok().map(|()| Pinned(self))
    }
}

impl Pinned<'_> {
    /// Brings a short-lived process over to our core, for good.
    pub(crate) fn fetch(self, process: Pid) {
        let _ = hold_on_our_core(process);
    }

    /// Lets the calling process run on all the caller's cores again.
    pub(crate) fn release(self) -> Result<()> {
        match sched_setaffinity(OURSELVES, &self.0.0) {
            // The cpuset has moved to other cores, and the kernel has given us all of those.
            Err(Errno::EINVAL) => Ok(()),
            result => result,
        }
    }
}

fn hold_on_our_core(process: Pid) -> Result<()> {
    let mut core = CpuSet::new();
    core.set(sched_getcpu()?)?;
    sched_setaffinity(process, &core)
}
