//! Accepts control connections, and gives each a thread, so that no client or command can hold up
//! another, or the supervisor's own loop.

use std::{
    collections::BTreeMap,
    fs::File,
    os::fd::{AsFd, BorrowedFd},
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::{self},
    time::{Duration, Instant},
};

use launch::{
    Cannot, Enforced, Error, Outcome, Result, lock, milliseconds, plan::Plan, spec::Spec,
    supervisor::ENDED,
};
use nix::sys::{
    eventfd::{EfdFlags, EventFd},
    resource::{Resource, getrlimit, setrlimit},
};

use super::{
    Connection, Info, Listeners,
    activity::{Activity, Kind},
    address,
    message::{ImageInfo, VERSION},
    notebook::Notebooks,
    session,
    shared::SharedCommands,
    store::Store,
};
use crate::{
    events::labels,
    live::{Access, Helpers, Live, Snapshots, correct_report},
    policy::engine,
    sandbox::{Features, Prepared, Sandbox},
};

pub(crate) struct Server {
    pub(super) access: Access,
    pub(super) snapshots: Snapshots,
    pub(super) notebooks: Notebooks,
    pub(super) shared: SharedCommands,
    pub(super) store: Store,
    pub(super) activity: Activity,
    pub(super) helpers: Mutex<Helpers>,
    /// What file calls execute, from the first on.
    pub(super) file_program: Mutex<Option<File>>,
    /// The policy as a workspace names it.
    pub(super) policy: Option<String>,
    name: Option<String>,
    labels: BTreeMap<String, String>,
    born: Instant,
    workspace: Option<String>,
    idle_timeout: Option<Duration>,
    /// Tells the threads that the sandbox has ended.
    closing: EventFd,
    /// Set as soon as the end is decided.
    is_ending: AtomicBool,
    /// Set when a client is about to stop the sandbox, and needs its processes running until then.
    refuses_work: AtomicBool,
    farewell: Mutex<Farewell>,
}

#[derive(Default)]
struct Farewell {
    /// The clients that wait to hear that the sandbox is gone.
    stoppers: Vec<Connection>,
    /// What the end has dropped or kept. No client may take these from the report.
    warnings: Vec<String>,
    /// The line that says where an idle end has put the changes.
    kept_changes: Option<String>,
}

impl Server {
    pub(crate) fn new(live: Live, spec: &Spec, idle_timeout: Option<Duration>) -> Result<Self> {
        let closing =
            EventFd::from_flags(EfdFlags::EFD_CLOEXEC).cannot("serve the control socket")?;
        Ok(Self {
            access: Access::new(live),
            snapshots: Snapshots::default(),
            notebooks: Notebooks::new(spec)?,
            shared: SharedCommands::default(),
            store: Store::default(),
            activity: Activity::new(),
            helpers: Mutex::default(),
            file_program: Mutex::default(),
            policy: spec.policy.as_deref().map(engine::shown),
            name: spec.name.clone(),
            labels: labels(spec)?,
            born: Instant::now(),
            workspace: spec.workspace.clone(),
            idle_timeout,
            closing,
            is_ending: false.into(),
            refuses_work: false.into(),
            farewell: Mutex::default(),
        })
    }

    /// Names the Python for cells, before any client can send one.
    pub(crate) fn use_python(&mut self, name: &str) {
        self.notebooks.use_python(name);
    }

    /// Serves while `supervise` runs. The sandbox is also asked to stop when the `owner` pidfd
    /// becomes readable, or when it is idle.
    pub(crate) fn serve_during<T>(
        &self,
        mut listeners: Listeners,
        owner: Option<BorrowedFd>,
        supervise: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        // Each command takes several descriptors. No init may inherit the higher limit.
        let (usual, most) =
            getrlimit(Resource::RLIMIT_NOFILE).cannot("serve the control socket")?;
        let _ = setrlimit(Resource::RLIMIT_NOFILE, most, most);
        let result = thread::scope(|scope| {
            if let Some(limit) = self.idle_timeout {
                let watch = move || self.end_when_idle(limit);
                (thread::Builder::new().spawn_scoped(scope, watch)).cannot("time the sandbox")?;
            }
            let accept = move || {
                let serve = |client| session::serve(self, client);
                // However this ends, nobody could reach the sandbox afterwards.
                let _ = listeners.serve(scope, [Some(self.closing()), owner], serve);
                drop(listeners);
                self.request_stop(None);
            };
            let accepting = thread::Builder::new().spawn_scoped(scope, accept);
            let result = (accepting.cannot("serve the control socket")).and_then(|_| supervise());
            self.is_ending.store(true, Relaxed);
            self.live().authorizer().inspect(|it| it.close());
            let _ = self.closing.write(1);
            result
        });
        let _ = setrlimit(Resource::RLIMIT_NOFILE, usual, most);
        result
    }

    pub(super) fn while_busy<T>(&self, work: impl FnOnce() -> T) -> T {
        let _busy = self.activity.begin(Kind::Command);
        work()
    }

    /// Cancels the work on files, which would keep the processes paused, and refuses more.
    pub(super) fn prepare_stop(&self) {
        // As activity, this also cancels the copy that an idle end makes.
        self.while_busy(|| self.refuses_work.store(true, Relaxed));
    }

    pub(super) fn let_interpreters_exit(&self) {
        let warning = self.notebooks.let_exit(self);
        lock(&self.farewell).warnings.extend(warning);
    }

    pub(super) fn request_stop(&self, client: Option<Connection>) {
        lock(&self.farewell).stoppers.extend(client);
        self.decide_end();
        self.live().shut_guest_down(self.closing());
        self.live().kill();
    }

    /// Cancels the work on files, and notes the processes that the end is about to take.
    pub(crate) fn decide_end(&self) {
        let mut farewell = lock(&self.farewell);
        if !self.is_ending.swap(true, Relaxed) {
            let names = lock(&self.helpers).name_others(self.live());
            let line = |names| format!("ended what was still running: {names}");
            farewell.warnings.extend(names.map(line));
        }
    }

    /// `workspace` holds the changes, if there were any to keep.
    pub(super) fn end_idle(&self, workspace: Option<&str>) {
        lock(&self.farewell).kept_changes = workspace.map(|name| {
            format!(
                "the sandbox was idle, and its changes are kept; see \"hutch workspace diff {name}\""
            )
        });
        self.request_stop(None);
    }

    pub(crate) fn kept_changes(&self) -> Option<String> {
        lock(&self.farewell).kept_changes.clone()
    }

    pub(super) fn check_alive(&self) -> Result<()> {
        match self.is_ending.load(Relaxed) {
            true => Err(Error::setup(ENDED)),
            false => Ok(()),
        }
    }

    /// Fails once nobody is left to do `client`'s request for.
    pub(super) fn check_wanted(&self, client: &Connection) -> Result<()> {
        match client.has_left() {
            true => Err(Error::setup("it was cancelled, as its client has left")),
            false => self.check_open(),
        }
    }

    /// Fails once the sandbox takes no more work.
    pub(super) fn check_open(&self) -> Result<()> {
        match self.refuses_work.load(Relaxed) {
            true => Err(Error::setup("the sandbox is ending")),
            false => self.check_alive(),
        }
    }

    pub(super) fn closing(&self) -> BorrowedFd<'_> {
        self.closing.as_fd()
    }

    /// Lets go of the sandbox, and returns the clients that wait to hear of its end. What nobody
    /// has been told yet goes into `outcome`.
    pub(crate) fn close(self, outcome: &mut Outcome) -> Vec<Connection> {
        let farewell = std::mem::take(&mut *lock(&self.farewell));
        let warnings = &mut outcome.warnings;
        correct_report(self.live(), farewell.kept_changes.is_some(), warnings);
        warnings.extend(self.access.take_notes());
        warnings.extend(farewell.kept_changes);
        warnings.extend(farewell.warnings);
        self.live().bus().end(outcome);
        farewell.stoppers
    }

    pub(crate) fn live(&self) -> &Live {
        self.access.live()
    }

    pub(crate) fn info(&self) -> Box<Info> {
        let live = self.live();
        let Sandbox { init, features, .. } = &*live.sandbox;
        let mut info = Info::new(&init.plan, &init.enforced(), features, self.name.clone());
        info.grants = self.access.list();
        info.cwd = live.cwd().to_string_lossy().into();
        info.age_ms = milliseconds(self.born.elapsed());
        info.labels = self.labels.clone();
        info.idle_timeout_ms = self.idle_timeout.map(milliseconds);
        info.ends_in_ms = live.time_left().map(milliseconds);
        info.cpu_ms = milliseconds(live.cpu_time());
        info.memory_bytes = live.memory();
        info.commands = self.activity.commands();
        info.workspace = self.workspace.clone();
        // A cell that only waits is in use too, and nothing else tells of that.
        info.watched |= live.sandbox.mask_watcher.is_needed() || self.idle_timeout.is_some();
        Box::new(info)
    }
}

impl Info {
    pub(crate) fn before_launch(prepared: &Prepared, name: Option<String>) -> Self {
        let enforced = &prepared.resources.enforced;
        Self::new(&prepared.plan, enforced, &prepared.features, name)
    }

    fn new(plan: &Plan, enforced: &Enforced, features: &Features, name: Option<String>) -> Self {
        let variable = |name| Some(plan.environment.get(name)?.to_string_lossy().into());
        Self {
            version: VERSION,
            id: plan.id.clone(),
            name,
            socket: address::by_id(&plan.id),
            pid: std::process::id(),
            home: (variable("HOME").filter(|_| plan.is_image))
                .unwrap_or_else(|| plan.home.to_string_lossy().into()),
            image: features.image.as_ref().map(|it| ImageInfo {
                name: it.stored.name.clone(),
                digest: it.stored.digest.clone(),
                user: it.default_user().into(),
                entrypoint: it.stored.entrypoint.clone(),
                cmd: it.stored.cmd.clone(),
            }),
            kept_home: features.home.as_ref().map(|it| it.name.clone()),
            tmp: variable("TMPDIR").unwrap_or("/tmp".into()),
            path: variable("PATH").unwrap_or_default(),

            cwd: plan.cwd.to_string_lossy().into(),
            warnings: plan.warnings.clone(),
            enforced: serde_json::json!(enforced),
            watched: (features.live_paths.at_launch.iter()).any(|it| it.is_named)
                || features.bus.is_on()
                || features.policy().is_some(),
            holds_requests: features.authorizer.is_some(),
            ..Self::default()
        }
    }
}
