//! The supervisor's hold on a sandbox. Dropping it ends every process inside, and then removes
//! the cgroup.

use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::Path,
    sync::{LazyLock, Mutex, MutexGuard, OnceLock, atomic::AtomicBool},
    time::Instant,
};

use nix::{
    errno::Errno,
    sys::socket::{AddressFamily, SockFlag, SockType, socketpair},
    unistd::Pid,
};

use super::{calls::Dispatcher, explain, guardian::Guardian, network::Network};
use crate::{
    cgroup::{Cgroup, Entry},
    child::{self, Notice, Request},
    error::{Cannot, Error, Result},
    host,
    mutex::lock,
    outcome::{Enforced, Limits},
    plan::{Plan, Step},
    sys::{self, fd::Passed, process::Forked},
    waiting::{readable, wait_for},
};

pub(super) const ENDED: &str = "the sandbox has ended";

pub(super) struct Init {
    process: Forked,
    channel: OwnedFd,
    pub(super) network: Network,
    pub(super) guardian: Guardian,
    pub(super) calls: Option<Dispatcher>,
    /// The limits as they are now. The plan has those of the launch.
    limits: Mutex<Limits>,
    /// The folder of the layer homes in scratch space, once init has started.
    pub(super) homes: OnceLock<OwnedFd>,
    /// Whether a workspace has passed `--disk`, which ends the sandbox.
    pub(super) is_over_disk: AtomicBool,
    pub(super) plan: Plan,
}

pub(super) struct Namespaces {
    pub(super) user: OwnedFd,
    pub(super) mount: OwnedFd,
    pub(super) net: OwnedFd,
}

pub(super) fn channel_pair() -> Result<(OwnedFd, OwnedFd)> {
    socketpair(
        AddressFamily::Unix,
        SockType::SeqPacket,
        None,
        SockFlag::SOCK_CLOEXEC,
    )
    .cannot("make a channel into the sandbox")
}

impl Init {
    pub(super) fn launch(mut plan: Plan) -> Result<Self> {
        plan.journal.begin(&plan.cwd, &plan.enforced)?;
        plan.await_approval()?;
        let guardian = Guardian::new(std::mem::take(&mut plan.guarded), plan.fence.is_none());
        let (channel, inits_end) = channel_pair()?;
        let enters_cgroup = matches!(
            plan.cgroup.as_ref().map(Cgroup::entry),
            Some(Entry::Clone(_))
        );
        let process = child::spawn(&plan, inits_end.as_fd())
            .map_err(|errno| host::clone_refused(errno, enters_cgroup))?;
        drop(inits_end);
        let mut init = Self {
            process,
            channel,
            network: Network::default(),
            guardian,
            calls: None,
            limits: plan.enforced.limits.into(),
            homes: OnceLock::new(),
            is_over_disk: false.into(),
            plan,
        };
        // Our descriptors for the granted mounts would keep them from ever being revoked.
        for step in &mut init.plan.steps {
            step.action.let_go();
        }
        // init waits for this, and no command runs before the rest is done too.
        if init.plan.fence.is_none() {
            let mapped = init.plan.identity.map_into(init.process.pid);
            mapped.map_err(|error| {
                let errno = Errno::try_from(error).unwrap_or(Errno::EIO);
                host::set_up_refused("map the sandbox's user", errno)
            })?;
            init.ask(Request::Proceed, &[])?;
        }
        if let Some(workspace) = &init.plan.workspace {
            workspace.note_sandbox(init.process.pid)?;
        }
        init.calls = Dispatcher::start(&mut init.plan)?;
        Ok(init)
    }

    pub(super) fn ask(&self, request: Request, fds: &[BorrowedFd]) -> Result<()> {
        match request.send(self.channel.as_fd(), fds) {
            // init has gone, and its last notice says why.
            Err(Errno::EPIPE | Errno::ECONNRESET) => Ok(()),
            result => result.cannot("reach the sandbox's init"),
        }
    }

    /// The master of a new pseudo-terminal.
    pub(super) fn new_terminal(&self) -> Result<OwnedFd> {
        self.ask(Request::Terminal, &[])?;
        match self.hear()? {
            Some((Notice::Terminal, [Some(master), ..])) => Ok(master),
            Some((Notice::Failed(failure), _)) => Err(explain::failure(failure, &self.plan, None)),
            _ => Err(Error::setup(
                "the sandbox was killed while it was being set up",
            )),
        }
    }

    /// Waits until the sandbox is set up. If that fails, the main channel tells why.
    pub(super) fn namespaces(&self) -> Result<Namespaces> {
        match self.query(Request::Namespaces)? {
            Some((Notice::Namespaces, [Some(user), Some(mount), Some(net), ..])) => {
                Ok(Namespaces { user, mount, net })
            }
            Some((Notice::Failed(failure), _)) => {
                Err(failure.errno).cannot("open the sandbox's namespaces")
            }
            _ => Err(Error::setup(ENDED)),
        }
    }

    /// The id of the mount that the launch made at `dest`.
    pub(super) fn mount_id(&self, dest: &Path) -> Result<u64> {
        let is_it = |step: &Step| {
            step.action.trees().next().is_some()
                && dest.as_os_str().as_encoded_bytes()[1..] == *step.path.to_bytes()
        };
        let step = self.plan.steps.iter().rposition(is_it);
        match step
            .map(|step| self.query(Request::MountId(step)))
            .transpose()?
        {
            Some(Some((Notice::Mounted(id), _))) => Ok(id),
            _ => Err(Error::setup(ENDED)),
        }
    }

    /// Asks over a channel of its own, so that any thread may.
    fn query(&self, request: Request) -> Result<Option<(Notice, Passed)>> {
        let (ours, inits_end) = channel_pair()?;
        self.ask(request, &[inits_end.as_fd()])?;
        drop(inits_end);
        Notice::receive(ours.as_fd()).cannot("hear from the sandbox's init")
    }

    pub(super) fn pid(&self) -> Pid {
        self.process.pid
    }

    pub(super) fn limits(&self) -> MutexGuard<'_, Limits> {
        lock(&self.limits)
    }

    pub(super) fn enforced(&self) -> Enforced {
        Enforced {
            limits: *self.limits(),
            ..self.plan.enforced.clone()
        }
    }

    /// The next notice, or `None` once init has gone.
    pub(super) fn hear(&self) -> Result<Option<(Notice, Passed)>> {
        Notice::receive(self.channel.as_fd()).cannot("hear from the sandbox's init")
    }

    /// The answer is kept, so that asking while the command runs makes the exit quicker.
    pub(super) fn can_be_released(&self) -> bool {
        static REAPS_ORPHANS: LazyLock<bool> = LazyLock::new(host::reaps_orphans);
        // A temporary workspace can't be removed under its overlays. Whoever next opens a kept one
        // waits for init's end.
        self.plan.fence.is_none()
            && (self.plan.workspace.is_none() || self.plan.keeps_changes)
            && self.plan.cgroup.as_ref().is_none_or(Cgroup::can_be_left)
            && *REAPS_ORPHANS
    }

    /// Lets an init that has reported its end take the namespaces apart without being waited
    /// for. The host reaps it after this process exits.
    /// If this returns true, the cgroup is gone and `self` must not be dropped: init starts when
    /// the channel closes, which is to be when we exit.
    pub(super) fn release(&mut self) -> bool {
        let is_released = self.can_be_released();
        if is_released {
            drop(self.calls.as_ref().map(Dispatcher::pause));
            self.plan.cgroup = None;
            self.plan.workspace = None;
        }
        is_released
    }

    pub(super) fn pidfd(&self) -> BorrowedFd<'_> {
        self.process.as_fd()
    }

    pub(super) fn has_exited(&self) -> bool {
        wait_for([Some(readable(self.pidfd()))], Some(Instant::now())).is_ok_and(|[it]| it)
    }

    pub(super) fn kill(&self) {
        // Without namespaces the process is init's warden, which must live to end the others.
        let signal = match self.plan.fence {
            None => libc::SIGKILL,
            Some(_) => child::END_SIGNAL as i32,
        };
        // It only fails when init has already gone.
        let _ = self.process.signal(signal);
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
        self.kill();
        self.plan.authority().inspect(|it| it.close());
        let _ = sys::process::reap(Some(self.process.pid), true);
        drop(self.calls.as_ref().map(Dispatcher::pause));
        self.guardian.close(self, true);
    }
}
