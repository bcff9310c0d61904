//! The host paths that a running sandbox sees, and changes to them. A change that could not be
//! made whole, or that would widen something else, is refused before anything happens.

mod eviction;
mod mounts;
mod names;
mod swap;
mod tools;

use std::{
    fs,
    path::{Path, PathBuf},
    time::Instant,
};

use self::tools::Tools;
pub(super) use self::{mounts::Mounts, names::Names};
use super::{EndedProcess, Live, gate::Closed, init::Init};
use crate::{
    error::{Cannot, Error, Result},
    plan::{MAX_GRANTS, Plan, Shown, judged_shelf, unasked_reads},
};

pub(super) struct PathGrant {
    pub(super) shown: Shown,
    pub(super) expires_at: Option<Instant>,
    mount: Mount,
    /// Where it is mounted, if `shown.dest` is only a link to that.
    shelved: Option<PathBuf>,
    /// Where the folder of inner grants that stood at `shown.dest` waits meanwhile.
    displaced: Option<PathBuf>,
}

impl PathGrant {
    fn place(&self) -> &Path {
        self.shelved.as_ref().unwrap_or(&self.shown.dest)
    }

    /// The links inside that lead to it.
    pub(super) fn links(&self) -> impl Iterator<Item = &PathBuf> {
        let own = self.shelved.as_ref().map(|_| &self.shown.dest);
        self.shown.alias.iter().chain(own)
    }
}

#[derive(Clone, Copy)]
enum Mount {
    AtLaunch,
    Later(u64),
}

pub(super) struct Paths {
    /// In the order of mounting.
    pub(super) grants: Vec<PathGrant>,
    tools: Option<Tools>,
    made: usize,
}

fn is_scratch(plan: &Plan, path: &Path) -> bool {
    let mut mounts = plan.live_paths.own_mounts.iter().rev();
    mounts
        .find(|(mount, _)| path.starts_with(mount))
        .is_some_and(|(_, is_scratch)| *is_scratch)
}

impl Paths {
    pub(super) fn new(plan: &Plan) -> Self {
        let at_launch = &plan.live_paths.at_launch;
        let grant = |shown: &Shown| PathGrant {
            shown: shown.clone(),
            expires_at: None,
            mount: Mount::AtLaunch,
            shelved: (plan.judged.as_ref().and_then(|it| it.place_of(&shown.dest)))
                .filter(|place| place.starts_with(judged_shelf())),
            displaced: None,
        };
        Self {
            grants: at_launch.iter().map(grant).collect(),
            tools: None,
            made: 0,
        }
    }

    fn tools(&mut self, init: &Init) -> Result<&Tools> {
        if init.plan.fence.is_some() {
            return Err(Error::unsupported(
                "paths can't change under --without namespaces, since that takes a mount; start a new sandbox",
            ));
        }
        let tools = match self.tools.take() {
            Some(tools) => tools,
            None => Tools::open(init)?,
        };
        Ok(self.tools.insert(tools))
    }

    /// Returns warnings. `allowed` is the real path that a policy was asked about, if one was.
    pub(super) fn grant(
        &mut self,
        init: &Init,
        path: &Path,
        writable: bool,
        allowed: Option<&Path>,
        expires_at: Option<Instant>,
    ) -> Result<Vec<String>> {
        self.tools(init)?;
        let mut warnings = Vec::new();
        let writable_now = self
            .grants
            .iter()
            .filter(|it| it.shown.writable)
            .map(|it| &*it.shown.source);
        let (mut shown, tree) = Shown::resolve(
            path,
            writable,
            writable_now,
            &init.plan.identity,
            &mut warnings,
        )?;
        let refuse =
            |why: String| Error::invalid(format!("cannot grant {}: {why}", path.display()));

        if allowed.is_some_and(|allowed| allowed != shown.source) {
            return Err(refuse("it has moved since the policy was asked".into()));
        }
        if let Some(judged) = &init.plan.judged {
            let others = self.grants.iter().map(|it| &it.shown);
            shown.is_judged = !writable && judged.admit(&shown, others)?;
            warnings.extend((!shown.is_judged).then(|| unasked_reads(&shown.source)));
        }
        let mut cows = init.plan.cows.iter();
        if let Some(cow) =
            cows.find(|it| shown.dest.starts_with(&it.dest) || it.dest.starts_with(&shown.dest))
        {
            return Err(refuse(format!(
                "it overlaps the --cow folder {}; grant it at launch",
                cow.dest.display()
            )));
        }
        let others: Vec<_> = self.grants.iter().map(|it| it.shown.clone()).collect();
        let mut admission = init.guardian.admit(init, &shown)?;
        let guards = admission.steps(&shown, &others)?;
        // A mask that an inner grant lifts would stay off after that grant's time is up.
        let ends_sooner = |it: &PathGrant| {
            it.shown.source.starts_with(&shown.source)
                && it.shown.source != shown.source
                && (it.expires_at).is_some_and(|own| expires_at.is_none_or(|new| own < new))
        };
        if let Some(timed) = self.grants.iter().find(|it| ends_sooner(it)) {
            let lasting = self.grants.iter().filter(|it| !ends_sooner(it));
            let lasting: Vec<_> = lasting.map(|it| it.shown.clone()).collect();
            let later = admission.steps(&shown, &lasting)?;
            if !(later.iter().map(|it| &it.path)).eq(guards.iter().map(|it| &it.path)) {
                return Err(refuse(format!(
                    "it would keep {} open after that grant expires; give this one a shorter \
                     --for, or that one none",
                    timed.shown.source.display()
                )));
            }
        }

        if let Some(outer) = self
            .grants
            .iter_mut()
            .rev()
            .find(|it| shown.dest.starts_with(&it.shown.dest))
        {
            let (name, is_same) = (
                outer.shown.source.display(),
                outer.shown.source == shown.source,
            );
            if outer.shown.source != outer.shown.dest || outer.shown.writable != writable {
                return Err(refuse(format!(
                    "the grant of {name} holds that place; revoke it first"
                )));
            }
            if is_same && matches!(outer.mount, Mount::Later(_)) {
                outer.expires_at = expires_at;
            } else {
                warnings.push(format!(
                    "{} is granted already, for as long as {name} is",
                    path.display()
                ));
            }
            return Ok(warnings);
        }
        self.check_place(&init.plan, &shown).map_err(refuse)?;

        let covers = |it: &&PathGrant| {
            writable && !it.shown.writable && it.shown.dest.starts_with(&shown.dest)
        };
        let toolchain = self
            .grants
            .iter()
            .find(covers)
            .map(|it| it.shown.source.display());
        warnings
            .extend(toolchain.map(|part| format!("the toolchain in {part} is now writable too")));

        self.made += 1;
        let number = self.made.to_string();
        let tools = self.tools(init)?;
        if shown.is_judged && is_scratch(&init.plan, &shown.dest) && !tools.vacate(&shown.dest) {
            return Err(refuse(
                "the sandbox has something at that name; remove or revoke it first".into(),
            ));
        }
        let grant = tools.show(&init.plan, shown, (&tree, &guards), &number);
        let grant = grant.cannot(format_args!("mount {}", path.display()))?;
        if let Some(judged) = &init.plan.judged {
            judged.add(grant.place(), &grant.shown.dest, grant.shown.is_judged);
        }
        warnings.append(&mut admission.warnings);
        if let Mount::Later(id) = grant.mount {
            admission.commit(init, &grant.shown, grant.place().into(), id)?;
        }
        self.grants.push(PathGrant {
            expires_at,
            ..grant
        });
        Ok(warnings)
    }

    fn check_place(&self, plan: &Plan, new: &Shown) -> Result<(), String> {
        if self.grants.iter().filter(|it| it.shown.is_named).count() >= MAX_GRANTS {
            return Err(format!(
                "the limit of {MAX_GRANTS} grants is reached; revoke one"
            ));
        }
        let meets = |one: &Path, other: &Path| one.starts_with(other) || other.starts_with(one);
        if let Some(hidden) = plan
            .live_paths
            .hidden
            .iter()
            .find(|hidden| meets(hidden, &new.source))
        {
            return Err(format!(
                "it would show {}, which is hidden",
                hidden.display()
            ));
        }
        let in_scratch = is_scratch(plan, &new.dest);
        let mut own = plan.live_paths.own_mounts.iter().map(|(mount, _)| mount);
        if let Some(own) =
            own.find(|own| own.starts_with(&new.dest) || (!in_scratch && new.dest.starts_with(own)))
        {
            return Err(format!(
                "the sandbox has its own {}; grant it at launch, with a DEST",
                own.display()
            ));
        }
        let mut inner = self
            .grants
            .iter()
            .map(|it| &it.shown)
            .filter(|it| it.dest.starts_with(&new.dest));
        match inner.find(|inner| {
            inner.source != inner.dest || (inner.is_named && inner.writable != new.writable)
        }) {
            Some(inner) => Err(format!(
                "it would cover the grant of {}; revoke that first",
                inner.source.display()
            )),
            None => Ok(()),
        }
    }

    /// The grant of `path`, which may no longer exist on the host.
    pub(super) fn find(&self, path: &Path) -> Option<usize> {
        let real = fs::canonicalize(path).ok();
        let is_called = |shown: &Shown| {
            [Some(&shown.source), Some(&shown.dest), shown.alias.as_ref()]
                .into_iter()
                .flatten()
                .any(|name| name == path)
        };
        // The name comes first: a link on the host may since have been pointed elsewhere.
        (self.grants.iter().rposition(|it| is_called(&it.shown))).or_else(|| {
            self.grants
                .iter()
                .rposition(|it| Some(&it.shown.source) == real.as_ref())
        })
    }

    /// A `--cow` folder stays, because snapshots and `apply` count on it.
    pub(super) fn refuse_to_revoke_cow(&self, source: &Path) -> Result<()> {
        let shown = || self.grants.iter().map(|it| &it.shown);
        let would_go = |cow: &&Shown| {
            cow.is_cow && shown().any(|it| it.source == source && cow.dest.starts_with(&it.dest))
        };
        match shown().find(would_go) {
            None => Ok(()),
            Some(cow) => Err(Error::invalid(format!(
                "cannot revoke {}: the --cow folder {} stays for as long as the sandbox; stop that",
                source.display(),
                cow.source.display()
            ))),
        }
    }

    /// A wider grant through which `path` stays in reach.
    pub(super) fn wider(&self, path: &Path) -> Option<&Shown> {
        self.grants
            .iter()
            .map(|it| &it.shown)
            .find(|it| path.starts_with(&it.source) && path != it.source)
    }

    /// The grant that has to go before the one at `index` can. Without a grant that lies in
    /// another, the outer one shows through, and that must not be more.
    pub(super) fn obstacle(&self, plan: &Plan, index: usize) -> Option<&Shown> {
        let own = &self.grants[index].shown;
        let meets_own = |it: &PathBuf| it.starts_with(&own.source) || own.source.starts_with(it);
        let has_masks = plan
            .live_paths
            .hidden
            .iter()
            .any(|hidden| hidden.starts_with(&own.source))
            || plan.live_paths.secrets.iter().any(meets_own);
        // Its Landlock rule stays, and would open its files in a judged grant that holds them.
        let keeps_rule = (plan.judged.as_ref()).is_some_and(|it| it.keeps_rule(&own.source));
        let mut judged = self
            .grants
            .iter()
            .filter(|it| keeps_rule && it.shown.is_judged);
        if let Some(holder) = judged.find(|it| own.source.starts_with(&it.shown.source)) {
            return Some(&holder.shown);
        }
        let mut outer = self
            .grants
            .iter()
            .enumerate()
            .filter(|(other, it)| *other != index && own.dest.starts_with(&it.shown.dest));
        outer
            .find(|(other, it)| *other > index || it.shown.writable || !own.writable || has_masks)
            .map(|(_, it)| &it.shown)
    }

    /// Takes a grant away, with those that are mounted on it. An error leaves that unproven.
    pub(super) fn revoke(
        &mut self,
        live: &Live,
        closed: &Closed,
        index: usize,
    ) -> Result<(Vec<EndedProcess>, Vec<Shown>)> {
        let (init, grant) = (&live.init, self.grants.remove(index));
        let is_nested = |it: &mut PathGrant| it.shown.dest.starts_with(&grant.shown.dest);
        let nested: Vec<_> = self
            .grants
            .extract_if(index.., is_nested)
            .map(|it| it.shown)
            .collect();
        let is_inside_another = self
            .grants
            .iter()
            .any(|it| grant.shown.dest.starts_with(&it.shown.dest));
        let id = match init.guardian.release(&grant.shown.dest) {
            Some(id) => id,
            None => init.mount_id(grant.place())?,
        };
        let tools = self.tools(init)?;
        // The name goes first, so that a loop that opens it stops getting in.
        if grant.shelved.is_some() {
            tools.unname(&init.plan, &grant).cannot("remove its name")?;
        }
        if let Some(judged) = &init.plan.judged {
            judged.remove(grant.place());
        }
        let ended = eviction::evict(&tools.mounts, id, &live.process, closed)?;
        init.guardian.note_eviction();
        if !is_inside_another {
            tools.tidy(&init.plan, &grant);
        }
        Ok((ended, nested))
    }

    pub(super) fn check_changeable(&mut self, init: &Init) -> Result<()> {
        self.tools(init).map(drop)
    }
}
