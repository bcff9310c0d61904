//! All that runs between clone and exec. The caller may have threads that held locks at the clone,
//! so nothing below this module allocates, locks or panics: it executes a finished `Plan`.
#![allow(unsafe_code)]

mod failure;
mod fenced;
mod guard;
mod init;
mod keeper;
mod message;
mod overlay;
mod parent;
mod root;
mod setup;
mod surveyor;
mod tree;
mod visitor;
mod workload;

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

pub(crate) use self::{
    failure::{Failure, Stage},
    fenced::END_SIGNAL,
    message::{Ending, Notice, Request, Target},
    parent::KEEPER_EXIT_SIGNAL,
    surveyor::send as send_surveyor,
    visitor::{MountTask, send as send_visitor},
};
use crate::{
    cgroup::{Cgroup, Entry},
    extras,
    plan::Plan,
    sys::{self, cores::Cores, process::Forked},
};

/// The other namespaces follow in `setup`.
const NAMESPACES: i32 = libc::CLONE_NEWUSER | libc::CLONE_NEWNS | libc::CLONE_NEWPID;

/// Starts the sandbox's init, which lives until the other end of `channel` closes.
pub(crate) fn spawn(plan: &Plan, channel: BorrowedFd) -> nix::Result<Forked> {
    let (clone_into, task_files) = match plan.cgroup.as_ref().map(|cgroup| cgroup.entry()) {
        Some(Entry::Clone(folder)) => (Some(folder), Vec::new()),
        Some(Entry::Tasks(files)) => (None, files),
        None => (None, Vec::new()),
    };
    // Without namespaces our child is the warden, which stays out of the cgroup and forks init.
    let (namespaces, cgroup, inits_cgroup) = match plan.fence {
        None => (NAMESPACES, clone_into, None),
        Some(_) => (0, None, clone_into),
    };
    let keep = needed_descriptors(
        plan,
        channel,
        &[&task_files, inits_cgroup.as_slice()].concat(),
    );
    let cores = Cores::allowed();
    // The caller's signal handlers must never run in init.
    let _blocked = sys::signal::AllBlocked::new()?;
    // SAFETY: the child only runs this module's code, and ends in `exit` even if that panics.
    if let Some(init) = unsafe { sys::process::fork(namespaces, cgroup) }? {
        // The supervisor has work left on this core.
        cores.inspect(|cores| cores.send_elsewhere(init.pid));
        return Ok(init);
    }
    let _never_unwind = ExitOnDrop;
    // This comes first: while init holds the supervisor's end, it can't notice its death.
    // SAFETY: init uses only the kept descriptors, and never returns to the others' owners.
    let outcome = unsafe { sys::fd::close_all_except(&keep) }
        .map_err(Stage::Descriptors.failed())
        .and_then(|()| match &plan.fence {
            Some(_) if !extras::are_enabled() => sys::process::exit(1),
            Some(fence) => fenced::keep(plan, fence, channel, inits_cgroup, &task_files),
            None => {
                let prepare = || init::prepare(channel);
                let (prepared, pinned) =
                    setup::isolate(plan, channel, &task_files, cores.as_ref(), prepare)?;
                init::serve(plan, channel, prepared, pinned)
            }
        });
    if let Err(failure) = outcome {
        let _ = Notice::Failed(failure).send(channel, &[]);
    }
    sys::process::exit(0)
}

fn needed_descriptors(plan: &Plan, channel: BorrowedFd, entrances: &[BorrowedFd]) -> Vec<RawFd> {
    let trees = plan.steps.iter().flat_map(|step| step.action.trees());
    let trees = trees.filter_map(|tree| tree.prepared.as_ref().map(AsFd::as_fd));
    let mut keep: Vec<_> = (trees.chain([channel]).chain(entrances.iter().copied()))
        .chain(plan.cgroup.iter().flat_map(Cgroup::exits))
        .chain(plan.ruleset.as_ref().map(AsFd::as_fd))
        .chain(plan.fence.as_ref().map(|fence| fence.scratch.as_fd()))
        .chain(
            plan.held_calls
                .as_ref()
                .map(|calls| calls.to_dispatcher.as_fd()),
        )
        .map(|fd| fd.as_raw_fd())
        .collect();
    keep.sort_unstable();
    keep
}

struct ExitOnDrop;

impl Drop for ExitOnDrop {
    fn drop(&mut self) {
        sys::process::exit(1)
    }
}
