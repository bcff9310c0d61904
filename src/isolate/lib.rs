//! The part of hutch that runs between clone and exec, and all of its `unsafe` code.
//!
//! The caller may have threads that held locks at the clone, so nothing after it allocates, locks
//! or panics: it executes a finished [`Setup`]. This crate serves `hutchbox-launch`, and may change
//! in any release.

#[cfg(not(all(
    target_os = "linux",
    any(target_arch = "x86_64", target_arch = "aarch64")
)))]
compile_error!("hutch runs on Linux, on x86_64 and aarch64");

mod cover;
mod disk_meter;
mod exec_parent;
mod failure;
mod image_root;
mod init;
mod message;
mod mount_helper;
mod namespaces;
mod nested;
mod overlay;
mod parent;
mod processes;
mod reaper;
mod root;
mod ruleset;
mod scratch;
mod setup;
mod step;
mod sweeper;
pub mod sys;
mod workload;

use std::os::fd::{BorrowedFd, RawFd};

use self::sys::{cores::Cores, process::Forked};
pub use self::{
    disk_meter::measure_disk,
    failure::{Failure, Stage},
    image_root::ImageLayers,
    message::{Ending, Notice, Request, Target},
    mount_helper::{MountTask, start_mount_helper},
    parent::{EXEC_PARENT_EXIT_SIGNAL, INTERRUPTS, is_kill},
    reaper::END_SIGNAL,
    ruleset::{Rights, Ruleset},
    scratch::Scratch,
    setup::{CgroupFiles, HOSTNAME, Listener, Nest, Setup, USER_ID},
    step::{Action, Cover, Covered, Home, Overlay, StandIn, Step, Tree},
    sweeper::Sweep,
};

/// The others follow in `namespaces`.
const NAMESPACES: i32 = libc::CLONE_NEWUSER | libc::CLONE_NEWNS | libc::CLONE_NEWPID;

/// Starts the sandbox's init, which lives until the other end of `channel` closes.
pub fn spawn(setup: &Setup, channel: BorrowedFd) -> nix::Result<Forked> {
    // Without namespaces our child is the reaper, which stays out of the cgroup and forks init.
    let (namespaces, cgroup) = match setup.has_namespaces() {
        true => (NAMESPACES, setup.cgroup.folder),
        false => (0, None),
    };
    let keep = setup.descriptors(channel);
    let (cores, ours) = (Cores::allowed(), nix::sched::sched_getcpu());
    // The caller's signal handlers must never run in init.
    let _blocked = sys::signal::AllBlocked::new()?;
    if let Some(nest) = &setup.nest {
        // A pool keeps every core busy, so there is none to steer to.
        return nested::spawn(setup, nest, || be_init(setup, channel, &keep, None));
    }
    // SAFETY: the child only runs this crate's code, and ends in `exit` even if that panics.
    if let Some(init) = unsafe { sys::process::fork(namespaces, cgroup) }? {
        // The supervisor has work left on this core.
        cores.inspect(|cores| cores.send_elsewhere(init.pid));
        return Ok(init);
    }
    cores.inspect(|cores| cores.make_way(ours));
    be_init(setup, channel, &keep, cores.as_ref())
}

fn be_init(setup: &Setup, channel: BorrowedFd, keep: &[RawFd], cores: Option<&Cores>) -> ! {
    let _never_unwind = ExitOnDrop;
    // This comes first: while init holds the supervisor's end, it can't notice its death.
    // SAFETY: init uses only the kept descriptors, and never returns to the others' owners.
    let outcome = unsafe { sys::fd::close_all_except(keep) }
        .map_err(Stage::Descriptors.failed())
        .and_then(|()| match setup.scratch {
            Some(scratch) => reaper::keep(setup, scratch, channel),
            None => {
                let prepare = || init::prepare(channel);
                let (prepared, pinned) = namespaces::isolate(setup, channel, cores, prepare)?;
                init::serve(setup, channel, prepared, pinned)
            }
        });
    if let Err(failure) = outcome {
        let _ = Notice::Failed(failure).send(channel, &[]);
    }
    sys::process::exit(0)
}

struct ExitOnDrop;

impl Drop for ExitOnDrop {
    fn drop(&mut self) {
        sys::process::exit(1)
    }
}
