//! The command's own process, from its clone to its exec.

use std::{convert::Infallible, os::fd::AsFd};

use nix::{
    errno::Errno,
    sys::resource::{Resource, getrlimit, setrlimit},
    unistd::{Pid, chdir, setsid},
};

use super::{
    STACK, Stage,
    failure::{During, Result},
};
use crate::{
    plan::Plan,
    sys::{self, fd::Passed, image::Image},
};

/// A command that is ready to start.
pub(super) struct Workload {
    image: Image,
    fds: Passed,
}

impl Workload {
    /// The first of `fds` is the command's image. The others become its descriptors.
    pub(super) fn new(mut fds: Passed) -> Result<Self> {
        let image = fds[0]
            .take()
            .ok_or(Errno::EPROTO)
            .and_then(|file| Image::map(file.as_fd()));
        Ok(Self {
            image: image.during(Stage::Channel)?,
            fds,
        })
    }

    pub(super) fn start(self, plan: &Plan) -> Result<Pid> {
        // The failure comes back through memory, so a filter needs to allow nothing but execve.
        let mut failure = None;
        let mut job = || failure = become_command(plan, &self.image, &self.fds).err();
        let flags = libc::CLONE_VFORK | libc::SIGCHLD;
        // SAFETY: the job only makes system calls, it unblocks signals only with their default
        // actions in place, and CLONE_VFORK holds init until the job has executed or exited.
        let pid = unsafe { sys::process::share_memory(flags, &STACK, &mut job) };
        let pid = pid.during(Stage::Process)?;
        failure.map_or(Ok(pid), Err)
    }
}

fn become_command(plan: &Plan, image: &Image, fds: &Passed) -> Result<Infallible> {
    setsid().during(Stage::Session)?;
    // SAFETY: this process has its own descriptor table, and drops nothing before exec.
    unsafe { sys::fd::renumber(fds) }.during(Stage::Streams)?;
    chdir(image.working_folder()).during(Stage::WorkingFolder)?;
    // At exactly 1 the kernel also withholds a dump from the host's crash handler.
    lower(Resource::RLIMIT_CORE, 1).during(Stage::Rlimits)?;
    if let Some(tasks) = plan.task_rlimit {
        lower(Resource::RLIMIT_NPROC, tasks).during(Stage::Rlimits)?;
    }
    sys::signal::unblock_all().during(Stage::Session)?;
    if let Some(filter) = &plan.filter {
        sys::privileges::install_filter(filter.program()).during(Stage::Seccomp)?;
    }
    Err(image.execute()).during(Stage::Execute)
}

fn lower(resource: Resource, limit: u64) -> nix::Result<()> {
    let limit = limit.min(getrlimit(resource)?.1);
    setrlimit(resource, limit, limit)
}
