//! Turns a `Spec` into all that a launch needs. Every check and allocation happens here, so the
//! code after clone only executes.

mod calls;
mod certificates;
mod cow;
mod describe;
mod environment;
mod fence;
mod grants;
mod guards;
mod hint;
mod identity;
mod judged;
mod layout;
mod limits;
mod live_paths;
mod network;
mod program;
mod root;
mod rootfs;
mod runtimes;
mod scratch;
mod settings;
mod step;
mod system;
mod toolchain;
mod view;

use std::{
    ffi::{CString, OsString},
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::Instant,
};

pub(crate) use self::{
    calls::HeldCalls,
    cow::{Cow, SPENT},
    environment::{Environment, SYSTEM_PATH},
    fence::Fence,
    grants::MAX_GRANTS,
    guards::{
        Cover, Covered, Covers, Drafts, Finder, Guard, Guarded, Guards, Role, SET_ASIDE, StandIn,
        announce, is_written, kept_back, places, rebase, state_folder,
    },
    hint::{Failure, not_found},
    identity::{Identity, USER_ID},
    judged::{Judged, judged_shelf, unasked_reads},
    limits::change as change_limits,
    live_paths::{LivePaths, SHELF, Shown, shelf_for},
    network::NetworkPlan,
    program::Program,
    runtimes::sanitizer_hint,
    step::{Action, Home, Overlay, Step, Tree},
    system::HOSTNAME,
    toolchain::Toolchains,
    view::{View, is_system},
};
use self::{
    calls::Holding, cow::Cows, layout::Layout, limits::Enforcement, root::Root, settings::Settings,
};
use crate::{
    cgroup::Cgroup,
    error::{Cannot, Error, Result},
    extras,
    journal::Journal,
    outcome::Enforced,
    policy::{Authority, PolicyFile, engine},
    ruleset::Ruleset,
    seccomp::{self, Filter},
    spec::{Layer, Spec},
    sys,
    workspace::Workspace,
};

pub(crate) struct Plan {
    pub(crate) id: String,
    pub(crate) identity: Identity,
    /// How to build the root, in order.
    pub(crate) steps: Vec<Step>,
    /// Stands in for the steps and the namespaces, where there are none.
    pub(crate) fence: Option<Fence>,
    /// Keeps the files that the steps show in `/etc` and `/var` from being cleared away.
    _settings: Settings,
    pub(crate) ruleset: Option<Ruleset>,
    pub(crate) filter: Option<Filter>,
    /// `None` unless a feature needs the supervisor to see some system calls.
    pub(crate) held_calls: Option<HeldCalls>,
    pub(crate) cgroup: Option<Cgroup>,
    /// RLIMIT_NPROC, where it stands in for a cgroup.
    pub(crate) task_rlimit: Option<u64>,
    pub(crate) environment: Environment,
    pub(crate) toolchains: Toolchains,
    pub(crate) view: View,
    pub(crate) network: NetworkPlan,
    /// The supervisor takes it at the launch.
    pub(crate) guarded: Guarded,
    /// Empty unless the sandbox can be changed while it runs.
    pub(crate) live_paths: LivePaths,
    /// The `--cow` folders, in the order of mounting.
    pub(crate) cows: Vec<Cow>,
    /// Where their changes go, if that is on disk.
    pub(crate) workspace: Option<Workspace>,
    /// Whether their changes outlast the sandbox.
    pub(crate) keeps_changes: bool,
    pub(crate) home: PathBuf,
    pub(crate) cwd: PathBuf,
    /// The working folder, when its files are lost on exit, and how many of them the steps make.
    pub(crate) disposable_cwd: Option<(CString, u64)>,
    pub(crate) enforced: Enforced,
    pub(crate) warnings: Vec<String>,
    pub(crate) journal: Journal,
    /// The audit log, as the caller named it.
    audit: Option<PathBuf>,
    /// `None` without `--policy` and `--ask`.
    pub(crate) authority: Option<Arc<Authority>>,
    /// `None` without `--policy`.
    pub(crate) judged: Option<Arc<Judged>>,
    pub(crate) policy_file: Option<PolicyFile>,
}

pub(crate) fn new_id() -> Result<String> {
    let random = u64::from_ne_bytes(sys::random().cannot("choose a sandbox id")?);
    Ok(format!("{:012x}", random >> 16))
}

impl Plan {
    /// Whether init can do its job under the filter. It then installs it once for all commands,
    /// while the root is still being built. A listener must come before the profile.
    pub(crate) fn init_takes_filter(&self) -> bool {
        self.held_calls.is_none()
            && matches!(self.enforced.seccomp.as_deref(), Some("default" | "debug"))
    }

    /// `argv` is the first command, whose toolchain is shown. It may be empty.
    pub(crate) fn new(
        id: String,
        spec: &Spec,
        argv: &[OsString],
        journal: &Journal,
    ) -> Result<Self> {
        spec.check()?;
        let mut warnings = first_warnings(spec, journal)?;
        let wanted = limits::wanted(spec)?;
        let authority = Authority::new(&id, spec, journal)?;
        let network = NetworkPlan::new(spec)?;
        let (profile, mut filter) = choose_filter(spec)?.unzip();

        let rootfs = rootfs::resolve(spec)?;
        let settings = Settings::of(rootfs.as_deref())?;
        let mut grants = grants::resolve(spec)?;
        let policy_file = grants::ask_policy(spec, &grants, authority.as_deref())?;
        let mut judged = Judged::choose(spec, &mut grants, &mut warnings)?;
        let denied = judged::denied_paths(spec, &grants, authority.as_deref(), &mut warnings)?;

        let mut fence = Fence::new(&id, spec, &grants)?;
        let scratch = fence.as_ref().map(|fence| &fence.scratch);
        let own_home = scratch.map(|scratch| scratch.home.clone());
        let home = own_home.as_deref().unwrap_or(system::home(&grants));
        let cwd = grants::working_folder(spec.cwd.as_deref(), &grants, home)?;
        let mut environment = Environment::new(spec, home, scratch.map(|scratch| &*scratch.tmp))?;
        runtimes::advise(&mut environment, spec);
        let read_only = grants.iter().filter(|grant| !grant.writable);
        let read_only: Vec<_> = read_only.map(|grant| grant.dest.clone()).collect();
        let toolchains = Toolchains::expose(
            spec,
            argv,
            (home, &cwd),
            &mut grants,
            &mut environment,
            &mut warnings,
        )?;
        judged.iter_mut().try_for_each(|it| it.check(&grants))?;

        let (identity, ruleset) = choose_confinement(spec, fence.is_some())?;
        let Enforcement {
            limits,
            cgroup,
            task_rlimit,
        } = limits::enforce(&id, spec, wanted, &mut warnings)?;

        let mut cows = Cows::new(&id, spec, &grants)?;
        let mut live_paths = LivePaths::default();
        if spec.is_changeable() {
            extras::require()?;
            live_paths.note(spec, &grants);
        }
        let mut guarded = Guarded::at_launch(
            (spec, &denied),
            (&grants, &toolchains),
            (home, &environment),
            ruleset.as_ref(),
            &mut warnings,
        )?;
        (live_paths.secrets, live_paths.hidden) = (guarded.secrets(), guarded.hidden());

        let mut layout = Layout::default();
        if let (Some(fence), Some(ruleset)) = (&mut fence, &ruleset) {
            extras::require()?;
            fence.allow(ruleset, &settings, &grants, cgroup.as_ref(), &cwd)?;
            toolchains.link_in(&fence.scratch.home)?;
            for (path, text) in guarded.git_files(home) {
                let made = path.parent().map_or(Ok(()), fs::create_dir_all);
                (made.and_then(|()| fs::write(path, text))).cannot("copy git's settings")?;
            }
        } else {
            let mut root = Root::new(spec, &grants, &identity, rootfs, &mut layout, &mut warnings);
            root.furnish(home, limits.disk, &cows)?;
            root.show_system(&network, &mut environment)?;
            root.show_cgroup(cgroup.as_ref(), argv)?;
            root.allow_changes(&mut live_paths, &mut cows, &read_only)?;
            root.show_grants(&mut guarded, judged.as_ref(), &mut cows)?;
            root.link(&toolchains)?;
            guarded.cover(&mut layout)?;
            for (path, text) in guarded.git_files(home) {
                layout.make(path, Action::File(text))?;
            }
            let earlier = layout.mounts().count();
            settings.fill(&mut layout, spec.is_changeable())?;
            if spec.is_changeable() {
                live_paths.own_mounts.extend(layout.mounts().skip(earlier));
            }
        }

        let holding = HeldCalls::plan(spec, &mut filter, fence.as_mut(), &mut warnings)?;
        if identity.is_stand_in && (!spec.rw.is_empty() || cows.workspace.is_some()) {
            warn_of_setuid_files(profile.as_deref(), &mut warnings);
        }
        if let Some(authority) = &authority {
            extras::require()?;
            authority.require_first_command(argv)?;
        }

        Ok(Self {
            disposable_cwd: match layout.is_scratch(&cwd) || (fence.is_some() && cwd == home) {
                true => Some((step::c_path(&cwd)?, layout.visible_entries(&cwd))),
                false => None,
            },
            steps: layout.into_steps(),
            enforced: Enforced {
                namespaces: fence.is_none(),
                landlock_abi: ruleset.as_ref().map(Ruleset::abi),
                seccomp: profile,
                held_calls: matches!(holding, Holding::Impossible).then_some(false),
                cgroup: cgroup.as_ref().map(Cgroup::version),
                policy: authority
                    .as_ref()
                    .and(spec.policy.as_deref())
                    .map(engine::shown),
                limited_by: limits::means(&limits, cgroup.as_ref(), task_rlimit),
                limits,
            },
            held_calls: match holding {
                Holding::Ready(calls) => Some(calls),
                Holding::Needless | Holding::Impossible => None,
            },
            home: home.into(),
            id,
            identity,
            fence,
            _settings: settings,
            ruleset,
            filter,
            cgroup,
            task_rlimit,
            environment,
            toolchains,
            network,
            view: View::of(&grants),
            guarded,
            live_paths,
            cows: cows.folders,
            workspace: cows.workspace,
            keeps_changes: spec.workspace.is_some(),
            cwd,
            warnings,
            journal: journal.clone(),
            audit: spec.audit.clone(),
            authority,
            judged: judged.map(Arc::new),
            policy_file,
        })
    }

    /// The authority, in a way that leaves its code out of a plain launch.
    #[inline(always)]
    pub(crate) fn authority(&self) -> Option<&Authority> {
        self.authority.as_deref().filter(|_| extras::are_enabled())
    }

    /// When `--timeout` passes. A wait for approval before the launch counts.
    pub(crate) fn timeout_at(&self, launched: Instant) -> Option<Instant> {
        let began = self.authority().and_then(Authority::launch_held_at);
        (began.unwrap_or(launched)).checked_add(self.enforced.limits.timeout?)
    }

    /// Nothing may be launched until this has returned.
    pub(crate) fn await_approval(&self) -> Result<()> {
        let Some(authority) = self.authority() else {
            return Ok(());
        };
        match authority.await_launch([None; 2], self.timeout_at(Instant::now()))? {
            true => Ok(()),
            false => Err(Error::refused(
                "the timeout passed while the launch waited for approval",
            )),
        }
    }
}

#[inline(always)]
fn first_warnings(spec: &Spec, journal: &Journal) -> Result<Vec<String>> {
    if !extras::are_enabled() {
        return Ok(Vec::new());
    }
    spec.labels()?;
    Ok(journal.warnings.clone())
}

/// Behind a fence there is no user namespace, and Landlock stands alone.
#[inline(always)]
fn choose_confinement(spec: &Spec, is_fenced: bool) -> Result<(Identity, Option<Ruleset>)> {
    Ok(match is_fenced {
        false => (
            Identity::of_caller()?,
            spec.uses(Layer::Landlock).then(Ruleset::new).transpose()?,
        ),
        true => (Identity::unchanged(), Some(Ruleset::standing_alone()?)),
    })
}

/// For a root caller whose command can write to the host.
fn warn_of_setuid_files(profile: Option<&str>, warnings: &mut Vec<String>) {
    if !seccomp::SHIPPED.iter().any(|name| profile == Some(name)) {
        warnings.push(
            "only the shipped seccomp profiles are sure to stop a root caller's command from \
             leaving setuid files in --rw folders or workspaces"
                .into(),
        );
    }
}

fn choose_filter(spec: &Spec) -> Result<Option<(String, Filter)>> {
    let choice = match (&spec.seccomp, spec.uses(Layer::Seccomp)) {
        (None, false) => return Ok(None),
        (Some(_), false) => {
            return Err(Error::invalid(
                "--seccomp contradicts --without seccomp; drop one of them",
            ));
        }
        (choice, true) => choice.as_deref().unwrap_or(Path::new("default")),
    };
    let name = choice.to_string_lossy().into_owned();
    let filter = match Filter::shipped(&name) {
        Some(filter) => filter,
        None if !name.contains(['/', '.']) && !choice.exists() => {
            let shipped = seccomp::SHIPPED.join(", ");
            return Err(Error::invalid(format!(
                "--seccomp {name}: no such profile; use {shipped} or the path of a profile file"
            )));
        }
        None => Filter::from_file(choice)?,
    };
    Ok(Some((name, filter)))
}
