//! The features' share in all that comes before the clone: amending the plan, acquiring what they
//! need, and adding steps before and after the grants.

use std::{ffi::OsString, fs, path::PathBuf, sync::Arc};

use isolate::{Action, Rights};
use launch::{
    Cannot, Result,
    plan::{Granted, Layout, Plan, Resources, Root},
    spec::Spec,
};

use super::acquire::{Acquired, Acquiring, acquire};
use crate::{
    calls::plan::HeldCalls,
    etc::{self, Settings, certificates},
    events::{bus::EventBus, labels},
    files::{cow::Cows, home::KeptHome},
    git::portable,
    image::root::ImageRoot,
    masks::{Guarded, MAX_HIDDEN},
    net::{network::Network, plan::NetworkPlan, trust},
    no_namespaces::NoNamespaces,
    policy::{
        Authorizer, PolicyFile, ask_policy,
        reads::{self, Judged},
    },
    shown::LivePaths,
    toolchain::Toolchains,
    vm::Vm,
};

/// A sandbox that is ready to launch. It is boxed, as each copy on the stack would cost a page fault.
pub(crate) struct Prepared {
    pub(crate) plan: Plan,
    pub(crate) resources: Resources,
    pub(crate) features: Features,
    pub(super) toolchains: Toolchains,
    pub(crate) guarded: Guarded,
    /// `None` unless a feature needs the supervisor to see some system calls.
    pub(super) held_calls: Option<HeldCalls>,
}

/// What the features keep for as long as the sandbox lasts.
pub(crate) struct Features {
    pub(crate) network: Network,
    pub(crate) cows: Cows,
    pub(crate) home: Option<KeptHome>,
    pub(crate) image: Option<ImageRoot>,
    pub(crate) vm: Option<Vm>,
    /// Empty unless the sandbox can be changed while it runs.
    pub(crate) live_paths: LivePaths,
    pub(super) no_namespaces: Option<NoNamespaces>,
    /// Keeps the files that the steps show in `/etc` and `/var` from being cleared away.
    settings: Settings,
    pub(crate) bus: EventBus,
    /// `None` without `--policy` and `--ask`.
    pub(crate) authorizer: Option<Arc<Authorizer>>,
    /// `None` without `--policy`.
    pub(crate) judged: Option<Arc<Judged>>,
    pub(crate) policy_file: Option<PolicyFile>,
}

impl Prepared {
    /// `argv` is the first command, whose toolchain is shown. It may be empty.
    pub(crate) fn new(
        id: String,
        spec: &Spec,
        argv: &[OsString],
        bus: &EventBus,
    ) -> Result<Box<Self>> {
        Self::around(id, spec, argv, bus, &|plan| Vm::of(spec, plan))
    }

    pub(crate) fn around(
        id: String,
        spec: &Spec,
        argv: &[OsString],
        bus: &EventBus,
        vm: &dyn Fn(&Plan) -> Result<Option<Vm>>,
    ) -> Result<Box<Self>> {
        labels(spec)?;
        let mut plan = Plan::new(id, spec)?;
        let vm = vm(&plan)?;
        plan.warnings.clone_from(&bus.warnings);
        let image = ImageRoot::of(spec, &mut plan)?;

        let authorizer = Authorizer::new(&plan.id, spec, bus)?;
        let network = NetworkPlan::new(spec, &mut plan, bus, authorizer.clone())?;
        let in_etc = etc::named_files(spec)?;
        let policy_file = ask_policy(spec, &plan.grants, authorizer.as_deref())?;
        let mut judged = Judged::choose(spec, &mut plan)?;
        let denied = reads::denied_paths(spec, &mut plan, authorizer.as_deref(), MAX_HIDDEN)?;
        let no_namespaces = NoNamespaces::new(spec, &mut plan)?;
        // The store must exist before the search that masks it.
        let home = KeptHome::of(spec, &plan)?;
        let read_only = plan.grants.iter().filter(|grant| !grant.writable);
        let read_only: Vec<_> = read_only.map(|grant| grant.dest.clone()).collect();
        let acquiring = Acquiring::start(&plan, spec, argv)?;
        let toolchains = Toolchains::expose(spec, argv, &mut plan)?;
        (judged.iter_mut()).try_for_each(|it| it.check(&plan.grants))?;
        let search = |plan: &mut Plan| Guarded::at_launch(spec, plan, &denied, &toolchains);
        let (mut guarded, acquired) = match acquiring {
            Some(thread) => (search(&mut plan)?, thread.finish(&mut plan)?),
            None => {
                let acquired = acquire(&mut plan, spec, argv)?;
                (search(&mut plan)?, acquired)
            }
        };
        let Acquired {
            mut resources,
            settings,
            cows,
            root,
            held_calls,
        } = acquired;
        let mut features = Features {
            network: Network::new(network),
            cows,
            home,
            image,
            vm,
            live_paths: LivePaths::default(),
            no_namespaces,
            settings,
            bus: bus.clone(),
            authorizer,
            judged: judged.map(Arc::new),
            policy_file,
        };
        if spec.is_changeable() {
            features.live_paths.note(spec, &plan.grants);
            features.live_paths.secrets = guarded.secrets();
            features.live_paths.hidden = guarded.hidden();
            if !spec.rw.is_empty() {
                features.network.expect_writes();
            }
        }

        if let Some(no_namespaces) = &mut features.no_namespaces {
            no_namespaces.confine(&plan, &mut resources, &features.settings)?;
            toolchains.link_in(&plan.home)?;
            for (path, text) in guarded.git_files(&plan.home) {
                let made = path.parent().map_or(Ok(()), fs::create_dir_all);
                (made.and_then(|()| fs::write(path, text))).cannot("copy git's settings")?;
            }
        }
        if let Some(mut root) = root {
            (features.image.iter_mut()).try_for_each(|it| it.furnish(&mut root.layout))?;
            KeptHome::mount(features.home.as_ref(), spec, &mut plan, &mut root)?;
            features.before_grants(&mut root.layout, &mut plan, spec, &read_only)?;
            features.mount_grants(&mut root, &mut plan, &mut guarded)?;
            toolchains.link(&mut root.layout)?;
            for (path, text) in in_etc {
                root.layout.make(path, Action::File(text))?;
            }
            features.after_grants(&mut root.layout, &plan, spec, &guarded)?;
            if let Some(vm) = &mut features.vm {
                resources.enforced.vm = Some(vm.kind());
                vm.furnish(
                    &mut root.layout,
                    &plan,
                    features.network.plan.allowlist.rules(),
                )?;
            }
            root.finish(&plan, &mut resources)?;
            (features.image.iter_mut()).try_for_each(|it| it.finish(&plan, &mut resources))?;
        }
        if let Some(home) = &features.home {
            home.furnish(&mut resources.steps, &mut plan)?;
            (resources.disposable_cwd).take_if(|_| plan.cwd.starts_with(&plan.home));
        }
        features.network.plan.furnish(&mut plan, argv)?;
        if let Some(authorizer) = &features.authorizer {
            let user = features.image.as_ref().map(|it| it.user_to_judge(None));
            authorizer.require_first_command(argv, user)?;
        }
        Ok(Box::new(Self {
            plan,
            resources,
            features,
            toolchains,
            guarded,
            held_calls,
        }))
    }
}

impl Features {
    /// `read_only` are the places of the grants that the caller named with `--ro`.
    fn before_grants(
        &mut self,
        layout: &mut Layout,
        plan: &mut Plan,
        spec: &Spec,
        read_only: &[PathBuf],
    ) -> Result<()> {
        if spec.is_changeable() || self.network.plan.has_relay() {
            certificates::carry_in(layout, plan, spec.is_forked)?;
        }
        if spec.is_changeable() {
            self.live_paths.prepare(layout)?;
            self.cows.allow_swaps(layout, &plan.grants, read_only)?;
        } else if self.network.plan.intercepts() {
            trust::make_room(layout)?;
        }
        Ok(())
    }

    fn mount_grants(
        &mut self,
        root: &mut Root,
        plan: &mut Plan,
        guarded: &mut Guarded,
    ) -> Result<()> {
        let (grants, judged) = (plan.grants.clone(), self.judged.as_deref());
        for (index, grant) in grants.iter().enumerate() {
            if !guarded.needs_mount(index) {
                guarded.places.push(None);
                continue;
            }
            (judged.iter()).try_for_each(|it| it.make_room(&mut root.layout, grant))?;
            if grant.is_cow {
                let overlay = self.cows.overlay(grant, |part| root.tree(plan, part))?;
                root.layout.overlay(&grant.dest, overlay)?;
            } else {
                root.mount(plan, grant)?;
            }
            guarded.places.push(Some(root.layout.place_of(&grant.dest)));
            let shown = &mut guarded.grants[index];
            if shown.is_named && grant.metadata.is_file() && !grant.is_judged {
                shown.can_follow =
                    allow_successors(&mut root.layout, grant, &grants, judged.is_some())?;
            }
        }
        root.link_aliases(plan)?;
        (judged.iter()).try_for_each(|it| it.settle(&mut root.layout, &mut self.cows.folders))
    }

    fn after_grants(
        &mut self,
        layout: &mut Layout,
        plan: &Plan,
        spec: &Spec,
        guarded: &Guarded,
    ) -> Result<()> {
        guarded.cover(layout)?;
        if spec.home.is_some() {
            KeptHome::link_git(layout, plan)?;
        }
        for (path, text) in guarded.git_files(&plan.scratch_home) {
            if let Some(image) = (self.image.as_ref()).filter(|_| path.ends_with(portable::CONFIG))
            {
                image.make_git_config(layout, plan)?;
            }
            layout.make(path, Action::File(text))?;
        }
        (self.image.iter()).try_for_each(|it| it.make_working_folder(layout, plan))?;
        if plan.closes_top() {
            layout.then("/".as_ref(), Action::AllowEntries)?;
            // A new overlay there would have no rule.
            let in_top = self
                .cows
                .folders
                .iter_mut()
                .filter(|it| it.place.iter().count() == 2);
            in_top.for_each(|it| it.is_swappable = false);
        }
        let earlier = layout.mounts().count();
        self.settings
            .fill(layout, spec.is_changeable() && !spec.is_forked)?;
        if spec.is_changeable() {
            (self.live_paths.own_mounts).extend(layout.mounts().skip(earlier));
        }
        Ok(())
    }
}

/// A Landlock rule sits on an inode, so a file that the host saves under a granted name needs one
/// on the folder. The mounts still keep the rest there read-only. Says whether there is such a
/// rule.
fn allow_successors(
    layout: &mut Layout,
    file: &Granted,
    grants: &[Granted],
    has_policy: bool,
) -> Result<bool> {
    let folder = file.dest.parent().unwrap_or(&file.dest);
    let mut outer = grants.iter().filter(|it| folder.starts_with(&it.dest));
    if layout.is_scratch(folder) || outer.any(|it| it.writable || !(file.writable || it.is_judged))
    {
        return Ok(true);
    }
    // Only Landlock keeps these from being read, or written.
    let needs_landlock =
        |it: &Granted| it.is_judged || (file.writable && !it.writable && it.is_special());
    let meets = |it: &&Granted| it.dest.starts_with(folder) || folder.starts_with(&it.dest);
    if (folder.parent().is_none() && (file.writable || has_policy))
        || grants.iter().filter(meets).any(needs_landlock)
    {
        return Ok(false);
    }
    layout.allow(folder, Rights::ReadAndRun)?;
    if file.writable {
        layout.allow(folder, Rights::Update)?;
    }
    Ok(true)
}
