//! A running sandbox as other threads see it: they can start commands in it and measure it.

use std::{
    ffi::CStr,
    fs::File,
    io::{self, Write},
    os::fd::{AsFd, BorrowedFd},
    path::Path,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use isolate::{Request, Target, sys::errand::Errand};
use launch::{
    Error, Result, Status,
    cgroup::Cgroup,
    lock,
    plan::Environment,
    readable,
    spec::{NO_USER, names_no_user},
    supervisor::{Clocks, Init, Process, Watch},
    wait_for,
};
use nix::{
    errno::Errno,
    fcntl::{OFlag, OpenHow},
};

use super::{
    fork::Forking,
    sweep::{kill_strays, signal_descendants},
    usage::ProcessPeaks,
};
use crate::{
    events::bus::EventBus,
    image::root::User,
    masks::watcher::{Attended, Work},
    net::wire::DELIVERY_TIME,
    policy::{Action, Authorizer},
    sandbox::{Run, Sandbox},
    vm::wire::SHUT_DOWN,
};

pub(crate) struct Live {
    pub(crate) sandbox: Arc<Sandbox>,
    pub(super) process: Process,
    pub(super) clocks: Arc<Clocks>,
    pub(super) watch: Arc<Watch>,
    /// Whether init runs a command of its own, whose processes are then no strays.
    pub(super) has_own_command: bool,
    pub(super) cwd_is_revoked: AtomicBool,
    pub(super) forking: Forking,
    /// Set while a job is measured.
    pub(super) process_peaks: Mutex<Option<ProcessPeaks>>,
}

impl Live {
    /// The sandbox is only removed once this is dropped too.
    pub(crate) fn of(run: &Run) -> Result<Self> {
        run.clocks.share()?;
        let pidfd = run.init.pidfd().try_clone_to_owned().ok();
        let process = pidfd.and_then(Process::from_pidfd);
        let process = process.filter(Process::is_inspectable).ok_or_else(|| {
            Error::unsupported(
                "a live sandbox must list its processes in /proc; that takes a kernel with \
                 CONFIG_PROC_CHILDREN, and root or a /proc without hidepid",
            )
        })?;
        Ok(Self {
            process,
            sandbox: Arc::clone(&run.hooks.sandbox),
            clocks: Arc::clone(&run.clocks),
            watch: Arc::clone(&run.watch),
            has_own_command: run.has_command(),
            cwd_is_revoked: false.into(),
            forking: Forking::default(),
            process_peaks: Mutex::default(),
        })
    }

    pub(crate) fn init(&self) -> &Init {
        &self.sandbox.init
    }

    pub(crate) fn has_vm(&self) -> bool {
        self.sandbox.features.vm.is_some()
    }

    /// For what needs to see or hold the processes, which a guest keeps to itself.
    pub(crate) fn refuse_in_vm(&self, what: &str) -> Result<()> {
        match self.has_vm() {
            true => Err(crate::vm::refusal(what)),
            false => Ok(()),
        }
    }

    pub(crate) fn bus(&self) -> &EventBus {
        &self.sandbox.features.bus
    }

    pub(crate) fn authorizer(&self) -> Option<&Authorizer> {
        self.sandbox.features.authorizer.as_deref()
    }

    /// Where a command starts unless it says otherwise.
    pub(crate) fn cwd(&self) -> &Path {
        match self.cwd_is_revoked.load(Relaxed) {
            // An image's home folder need not exist.
            true if self.init().plan.is_image => "/".as_ref(),
            true => &self.init().plan.home,
            false => &self.init().plan.cwd,
        }
    }

    /// Who `asked` is now, and the variables of their commands. `None` is the sandbox's own user,
    /// and outside an image there is no other.
    pub(crate) fn user(&self, asked: Option<&str>) -> Result<(Option<User>, Environment)> {
        let mut environment = self.init().plan.environment.clone();
        for (name, value) in self.sandbox.features.network.later_variables() {
            environment.set(name, value);
        }
        let user = match (&self.sandbox.features.image, asked) {
            (None, None) => None,
            (None, Some(_)) => {
                return Err(Error::invalid(
                    "only a sandbox in an image has users to choose from; leave the user out, or \
                     start the sandbox with --image",
                ));
            }
            (_, Some(name)) if names_no_user(name) => return Err(Error::invalid(NO_USER)),
            (Some(image), _) => {
                let user = image.resolve_user(asked)?;
                image.set_user_variables(&user, &mut environment);
                Some(user)
            }
        };
        Ok((user, environment))
    }

    /// Refuses a command or a cell that would carry a secret in, or into the log.
    pub(crate) fn keep_secrets_from(
        &self,
        place: &str,
        texts: impl IntoIterator<Item = impl AsRef<[u8]>>,
    ) -> Result<()> {
        let network = &self.sandbox.features.network;
        (texts.into_iter()).try_for_each(|it| network.keep_secrets_from(place, it.as_ref()))
    }

    /// What a policy is asked about a command.
    pub(crate) fn action(&self, argv: &[String], user: Option<&str>) -> Action {
        let image = self.sandbox.features.image.as_ref();
        Action::RunCommand {
            argv: argv.into(),
            user: image.map(|it| it.user_to_judge(user).into()),
        }
    }

    /// Writes a setting of a process in `/proc`, whichever user's it is.
    pub(super) fn adjust(&self, process: &Process, name: &CStr, value: &str) -> io::Result<()> {
        let folder = File::open(process.folder())?;
        let open = Errand::Open(OpenHow::new().flags(OFlag::O_WRONLY | OFlag::O_CLOEXEC));
        let image = self.sandbox.features.image.as_ref();
        let user = image.and_then(|it| it.changes.user_namespace().ok());
        let file = match (open.run(folder.as_fd(), name), user) {
            (Err(Errno::EACCES), Some(user)) => open.run_as_root(user, folder.as_fd(), name),
            (opened, _) => opened,
        };
        File::from(file?.ok_or(Errno::EPROTO)?).write_all(value.as_bytes())
    }

    /// Why the sandbox was ended, if its masks could not be kept up.
    pub(crate) fn fault(&self) -> Option<String> {
        self.sandbox.mask_watcher.fault()
    }

    /// Brings the masks up to date for a cell, which lasts until the result is dropped.
    pub(crate) fn attend_cell(&self) -> Result<Attended<'_>> {
        let work = Work {
            parent: None,
            is_busy: true,
        };
        self.sandbox.mask_watcher.attend(self.init(), work)
    }

    /// The time limit that has ended the whole sandbox, if one has.
    pub(crate) fn time_limit_struck(&self) -> Option<Status> {
        let verdict = self.clocks.verdict.get().copied();
        verdict.filter(|verdict| matches!(verdict, Status::Timeout | Status::CpuTime))
    }

    pub(crate) fn cpu_time(&self) -> Duration {
        let counted = self.sandbox.init.cgroup().and_then(Cgroup::cpu_time);
        counted.unwrap_or_else(|| self.watch.cpu_time(self.init()))
    }

    pub(crate) fn memory(&self) -> u64 {
        let counted = self.sandbox.init.cgroup().and_then(Cgroup::memory);
        counted.unwrap_or_else(|| self.watch.memory(self.init()))
    }

    /// Lets a guest send what it still holds, which ends the sandbox and makes `ended` readable.
    pub(crate) fn shut_guest_down(&self, ended: BorrowedFd) {
        let signal = Request::Signal(SHUT_DOWN as i32, Target::Command);
        if self.has_vm() && self.init().ask(signal, &[]).is_ok() {
            // The stand-in keeps to less, unless the monitor has been taken over.
            let _ = wait_for(
                [Some(readable(ended))],
                Some(Instant::now() + DELIVERY_TIME),
            );
        }
    }

    /// Ends the sandbox. init may be queued behind its busy processes, so those go first.
    pub(crate) fn kill(&self) {
        if !self.process.is_alone() {
            self.sweep(|init| signal_descendants(init, libc::SIGKILL));
        }
        // If this fails, init has gone.
        let _ = self.sandbox.init.ask(Request::Finish, &[]);
    }

    pub(super) fn kill_strays(&self) -> Option<usize> {
        let fork = *lock(&self.forking.fork);
        self.sweep(|init| kill_strays(init, fork))
    }

    /// Returns how many processes `kill` found alive below init. Its own command's are left alone.
    fn sweep(&self, kill: impl FnOnce(&Process) -> Option<usize>) -> Option<usize> {
        match self.has_own_command {
            true => Some(0),
            false => self.watch.root(self.init()).map_or(Some(0), kill),
        }
    }

    pub(super) fn oom_kills(&self) -> u64 {
        self.watch.memory_kills(self.init()).unwrap_or(0)
    }
}
