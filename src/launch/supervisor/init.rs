//! The supervisor's hold on a sandbox. Dropping it ends every process inside, and then removes
//! the cgroup.

use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{LazyLock, Mutex, MutexGuard, Once},
    time::Instant,
};

use isolate::{
    Notice, Request, Setup,
    sys::{self, fd::Passed, process::Forked},
};
use nix::{
    errno::Errno,
    sys::socket::{AddressFamily, SockFlag, SockType, socketpair},
    unistd::Pid,
};

use super::explain;
use crate::{
    cgroup::Cgroup,
    error::{Cannot, Error, Result},
    host,
    mutex::lock,
    outcome::{Enforced, Limits},
    plan::{Plan, Resources},
    waiting::{readable, wait_for},
};

pub const ENDED: &str = "the sandbox has ended";
pub(super) const KILLED_EARLY: &str = "the sandbox was killed while it was being set up";

pub struct Init {
    process: Forked,
    reaped: Once,
    channel: OwnedFd,
    /// The limits as they are now.
    limits: Mutex<Limits>,
    pub plan: Plan,
    pub resources: Resources,
}

pub fn channel_pair() -> Result<(OwnedFd, OwnedFd)> {
    let (family, kind) = (AddressFamily::Unix, SockType::SeqPacket);
    socketpair(family, kind, None, SockFlag::SOCK_CLOEXEC).cannot("make a channel into the sandbox")
}

impl Init {
    pub fn launch(plan: Plan, resources: Resources) -> Result<Self> {
        Self::launch_with(plan, resources, &|init| {
            (init.plan.identity.map_into(init.pid())).map_err(|error| {
                let errno = Errno::try_from(error).unwrap_or(Errno::EIO);
                host::set_up_refused("map the sandbox's user", errno)
            })
        })
    }

    /// `map_ids` writes the id maps of init's user namespace.
    pub fn launch_with(
        plan: Plan,
        mut resources: Resources,
        map_ids: &dyn Fn(&Self) -> Result<()>,
    ) -> Result<Self> {
        // What a plan without namespaces lacks, a feature must have put in their place.
        if plan.has_namespaces == resources.scratch.is_some() {
            return Err(Error::unsupported("nothing stands in for the namespaces"));
        }
        let (channel, inits_end) = channel_pair()?;
        let setup = resources.setup(&plan);
        let process = isolate::spawn(&setup, inits_end.as_fd())
            .map_err(|errno| host::clone_refused(errno, setup.cgroup.folder.is_some()))?;
        drop(inits_end);
        // Our descriptors for the granted mounts would keep them from ever being revoked.
        for step in &mut resources.steps {
            step.action.let_go();
        }
        let init = Self {
            process,
            reaped: Once::new(),
            channel,
            limits: resources.enforced.limits.into(),
            plan,
            resources,
        };
        // init waits for this, and no command runs before the rest is done too.
        if init.plan.has_namespaces {
            if init.resources.nest.is_none() {
                map_ids(&init)?;
            }
            init.ask(Request::Proceed, &[])?;
        }
        Ok(init)
    }

    /// What init was told, for a mount helper that carries on its work.
    pub fn setup(&self) -> Setup<'_> {
        self.resources.setup(&self.plan)
    }

    pub fn ask(&self, request: Request, fds: &[BorrowedFd]) -> Result<()> {
        match request.send(self.channel.as_fd(), fds) {
            // init has gone, and its last notice says why.
            Err(Errno::EPIPE | Errno::ECONNRESET) => Ok(()),
            result => result.cannot("reach the sandbox's init"),
        }
    }

    /// The master of a new pseudo-terminal.
    pub fn new_terminal(&self) -> Result<OwnedFd> {
        self.ask(Request::Terminal, &[])?;
        match self.hear()? {
            Some((Notice::Terminal, [Some(master), ..])) => Ok(master),
            Some((Notice::Failed(failure), _)) => Err(explain::failure(failure, self, None)),
            _ => Err(Error::setup(KILLED_EARLY)),
        }
    }

    pub fn cgroup(&self) -> Option<&Cgroup> {
        self.resources.cgroup.as_ref()
    }

    pub fn pid(&self) -> Pid {
        self.process.pid
    }

    pub fn limits(&self) -> MutexGuard<'_, Limits> {
        lock(&self.limits)
    }

    /// The protections that are in force now.
    pub fn enforced(&self) -> Enforced {
        let limits = *self.limits();
        Enforced {
            limited_by: self.resources.means(&limits),
            limits,
            ..self.resources.enforced.clone()
        }
    }

    /// The next notice, or `None` once init has gone.
    pub(crate) fn hear(&self) -> Result<Option<(Notice, Passed)>> {
        Notice::receive(self.channel.as_fd()).cannot("hear from the sandbox's init")
    }

    /// Whether init may take the namespaces apart without being waited for, and be reaped by the
    /// host. The answer is kept, so that asking while the command runs makes the exit quicker.
    pub(super) fn can_be_released(&self) -> bool {
        static REAPS_ORPHANS: LazyLock<bool> = LazyLock::new(host::reaps_orphans);
        self.plan.has_namespaces && self.cgroup().is_none_or(Cgroup::can_be_left) && *REAPS_ORPHANS
    }

    pub fn pidfd(&self) -> BorrowedFd<'_> {
        self.process.as_fd()
    }

    pub fn has_exited(&self) -> bool {
        wait_for([Some(readable(self.pidfd()))], Some(Instant::now())).is_ok_and(|[it]| it)
    }

    pub fn kill(&self) {
        // Without namespaces the process is init's reaper, which must live to end the others.
        let signal = match self.plan.has_namespaces {
            true => libc::SIGKILL,
            false => isolate::END_SIGNAL as i32,
        };
        // It only fails when init has already gone.
        let _ = self.process.signal(signal);
    }

    /// Returns once every process has gone.
    pub fn kill_and_reap(&self) {
        self.reaped.call_once(|| {
            self.kill();
            let _ = sys::process::reap(Some(self.process.pid), true);
        });
    }
}

/// Readable when there is a notice.
impl AsFd for Init {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

impl Drop for Init {
    fn drop(&mut self) {
        self.kill_and_reap();
    }
}
