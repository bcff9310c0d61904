//! A sandbox with every feature. This is where the features plug into the crate `launch`: into its
//! plan and its root in `prepare`, around the clone here, and into its loop in `hooks`.

mod acquire;
mod describe;
mod hooks;
mod prepare;
mod template;

use std::{
    ffi::OsString,
    fmt::Display,
    fs::File,
    io::IsTerminal,
    os::fd::OwnedFd,
    sync::{Arc, atomic::AtomicBool},
    time::Instant,
};

use isolate::Request;
use launch::{
    Cannot, Error, Result,
    supervisor::{Init, RulesetState, Streams},
};

use self::hooks::FeatureHooks;
pub(crate) use self::prepare::{Features, Prepared};
use crate::{
    calls::{Dispatcher, Reads},
    files::{cow::Cow, disk},
    masks::watcher::MaskWatcher,
    policy::Authorizer,
    terminal::{Keyboard, Terminal, screen::Screen},
    vm::Line,
};

pub(crate) type Run = launch::supervisor::Run<FeatureHooks>;

/// Dropping it ends every process inside, and only then lets go of what they used.
pub(crate) struct Sandbox {
    pub(crate) init: Arc<Init>,
    pub(crate) mask_watcher: Arc<MaskWatcher>,
    pub(crate) calls: Option<Dispatcher>,
    /// Whether a workspace or a kept home has passed `--disk`, which ends the sandbox.
    pub(crate) is_over_disk: AtomicBool,
    pub(crate) features: Features,
}

impl Sandbox {
    /// Fails closed after a change that went wrong half way.
    pub(crate) fn end_because(&self, reason: impl Display, error: &Error) -> Error {
        self.init.kill();
        Error::setup(format!("the sandbox was ended, because {reason}: {error}"))
    }

    pub(crate) fn cows(&self) -> &[Cow] {
        &self.features.cows.folders
    }

    pub(crate) fn layer_home(&self, index: usize) -> Result<OwnedFd> {
        self.features.cows.home(index)
    }
}

impl Features {
    /// The authorizer, if it has a policy to go by.
    pub(crate) fn policy(&self) -> Option<&Authorizer> {
        self.authorizer.as_deref().filter(|it| it.has_policy())
    }
}

impl Prepared {
    pub(crate) fn launch(
        self: Box<Self>,
        argv: &[OsString],
        streams: [OwnedFd; 3],
        keyboard: Keyboard,
    ) -> Result<Run> {
        let (plan, command) = (&self.plan, self.toolchains.command(argv));
        let program = match &self.features.vm {
            None => plan.program(&command, &streams)?,
            Some(vm) => {
                let variables =
                    (plan.environment).for_command(streams.iter().any(OwnedFd::is_terminal));
                vm.stand_in(&command, &variables, (&plan.cwd, &plan.ids), true)?
            }
        };
        let name = command.first().cloned().unwrap_or_default();
        let deadline = self.timeout_at();
        let has_network = self.features.network.plan.starts_at_launch();
        let is_held = has_network || self.features.home.is_some();
        let mut run = self.clone_init()?;
        let (mut streams, mut transfers) = (streams.map(File::from), Vec::new());
        if streams.iter().any(File::is_terminal) {
            let joined = Terminal::join(&mut streams, run.init.new_terminal()?, keyboard)
                .cannot("connect the terminal")?;
            (run.hooks.terminal, transfers) = (Some(joined.0), joined.1);
        }
        let is_terminal = |number| (run.hooks.terminal.iter()).any(|it| it.serves(number));
        let mut streams = Streams::connect(
            streams,
            is_terminal,
            &run.init,
            RulesetState::Open,
            Screen::sink,
        )?;
        streams.transfers.extend(transfers);
        let (is_on_terminal, mut line) = (is_terminal(0), None);
        if let Some(vm) = &run.hooks.sandbox.features.vm {
            let (ours, theirs) = Line::new()?;
            streams
                .inside
                .extend([theirs].into_iter().chain(vm.saved_guest()?));
            line = Some(ours);
        }
        run.start(program, streams, is_on_terminal, is_held)?;
        let is_admitted = is_held && run.hooks.admit_home()?;
        let Sandbox { init, features, .. } = &*run.hooks.sandbox;
        if is_admitted && (!has_network || features.network.open(init)?) {
            init.ask(Request::Proceed, &[])?;
        }
        features.cows.sweep();
        (line.iter_mut())
            .try_for_each(|it| it.await_start(init, (&name, &init.plan.cwd), deadline))?;
        run.hooks.line = line;
        Ok(run)
    }

    /// A sandbox with no command of its own.
    pub(crate) fn launch_idle(self: Box<Self>) -> Result<Run> {
        if self.features.vm.is_some() {
            let null = || File::options().read(true).write(true).open("/dev/null");
            let null = || null().map(OwnedFd::from).cannot("open /dev/null");
            return self.launch(&[], [null()?, null()?, null()?], Keyboard::Lines);
        }
        let mut run = self.clone_init()?;
        run.idle()?;
        run.hooks.admit_home()?;
        let Sandbox { init, features, .. } = &*run.hooks.sandbox;
        if features.network.plan.starts_at_launch() {
            features.network.open(init)?;
        }
        features.cows.sweep();
        Ok(run)
    }

    fn clone_init(self: Box<Self>) -> Result<Run> {
        let launched = Instant::now();
        let Features {
            cows, home, image, ..
        } = &self.features;
        let root = image.as_ref().map(|it| &it.changes.folder);
        let disk = disk::DiskLimit::of(
            cows,
            home.as_ref(),
            root,
            self.resources.enforced.limits.disk,
        )?;
        (self.features.bus).begin(&self.plan.cwd, &self.resources.enforced)?;
        self.await_approval()?;
        let timed_from = self.timed_from(launched);
        let mask_watcher = MaskWatcher::new(self.guarded, self.plan.has_namespaces);
        let init = Arc::new(match image {
            Some(image) => image.launch(self.plan, self.resources)?,
            None => Init::launch(self.plan, self.resources)?,
        });
        let mut sandbox = Sandbox {
            init: Arc::clone(&init),
            mask_watcher: mask_watcher.into(),
            calls: None,
            is_over_disk: false.into(),
            features: self.features,
        };
        if let Some(image) = &sandbox.features.image {
            image.changes.start_sweeper(Some(init.pidfd()))?;
        }
        if let Some(workspace) = &sandbox.features.cows.workspace {
            workspace.note_sandbox(init.pid())?;
        }
        if let Some(calls) = self.held_calls {
            let Features {
                no_namespaces,
                bus,
                judged,
                authorizer,
                policy_file,
                cows,
                home,
                ..
            } = &sandbox.features;
            let user = (init.plan.identity.host_uid, init.plan.identity.host_gid);
            let reads = (judged.clone().zip(authorizer.clone())).map(|(judged, authorizer)| {
                Reads::new(judged, authorizer, policy_file.is_none(), user)
            });
            let calls = Dispatcher::start(calls, &init, no_namespaces.as_ref(), reads, bus)?;
            let grants = init.plan.grants.iter().filter(|it| it.writes_host());
            (grants.map(|it| &it.source))
                .chain(cows.folders.iter().flat_map(|it| &it.home))
                .chain(home.iter().map(|it| &it.path))
                .for_each(|folder| calls.expect_writes(folder));
            sandbox.calls = Some(calls);
        }
        let hooks = FeatureHooks::new(sandbox.into(), disk);
        Ok(Run::new(init, hooks, launched, timed_from))
    }

    /// A wait for approval before the launch counts against `--timeout`.
    fn timed_from(&self, launched: Instant) -> Instant {
        let authorizer = self.features.authorizer.as_deref();
        (authorizer.and_then(Authorizer::launch_held_at)).unwrap_or(launched)
    }

    /// When `--timeout` passes, if the launch were now.
    pub(crate) fn timeout_at(&self) -> Option<Instant> {
        (self.timed_from(Instant::now())).checked_add(self.resources.enforced.limits.timeout?)
    }

    fn await_approval(&self) -> Result<()> {
        let Some(authorizer) = &self.features.authorizer else {
            return Ok(());
        };
        match authorizer.await_launch([None; 2], self.timeout_at())? {
            true => Ok(()),
            false => Err(Error::refused(
                "the timeout passed while the launch waited for approval",
            )),
        }
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        self.init.kill();
        self.features.authorizer.as_ref().inspect(|it| it.close());
        self.init.kill_and_reap();
        self.calls.as_ref().and_then(Dispatcher::hand_back);
        drop(self.calls.as_ref().map(Dispatcher::pause));
        self.mask_watcher.close(&self.init, true);
    }
}
