//! The host paths that a running sandbox sees, and changes to them. A change that could not be
//! made whole, or that would widen something else, is refused before anything happens.

mod eviction;
mod swap;
mod tools;

use std::{
    fs,
    path::{Path, PathBuf},
    time::Instant,
};

use launch::{
    error::{Cannot, Error, Result},
    plan::MAX_GRANTS,
};

use self::tools::Tools;
use super::{EndedProcess, Live, gate::Closed};
use crate::{
    files::cow,
    policy::reads::{judged_shelf, unasked_reads},
    sandbox::Sandbox,
    shown::Shown,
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

fn is_scratch(sandbox: &Sandbox, path: &Path) -> bool {
    let mut mounts = sandbox.features.live_paths.own_mounts.iter().rev();
    mounts
        .find(|(mount, _)| path.starts_with(mount))
        .is_some_and(|(_, is_scratch)| *is_scratch)
}

impl Paths {
    pub(super) fn new(sandbox: &Sandbox) -> Self {
        let at_launch = &sandbox.features.live_paths.at_launch;
        let grant = |shown: &Shown| PathGrant {
            shown: shown.clone(),
            expires_at: None,
            mount: Mount::AtLaunch,
            shelved: (sandbox
                .features
                .judged
                .as_ref()
                .and_then(|it| it.place_of(&shown.dest)))
            .filter(|place| place.starts_with(judged_shelf())),
            displaced: None,
        };
        Self {
            grants: at_launch.iter().map(grant).collect(),
            tools: None,
            made: 0,
        }
    }

    fn tools(&mut self, sandbox: &Sandbox) -> Result<&Tools> {
        if !sandbox.init.plan.has_namespaces {
            return Err(Error::unsupported(
                "paths can't change under --without namespaces, since that takes a mount; start a new sandbox",
            ));
        }
        let tools = match self.tools.take() {
            Some(tools) => tools,
            None => Tools::open(sandbox)?,
        };
        Ok(self.tools.insert(tools))
    }

    /// Returns warnings. `allowed` is the real path that a policy was asked about, if one was.
    pub(super) fn grant(
        &mut self,
        sandbox: &Sandbox,
        path: &Path,
        writable: bool,
        allowed: Option<&Path>,
        expires_at: Option<Instant>,
    ) -> Result<Vec<String>> {
        self.tools(sandbox)?;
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
            &sandbox.init.plan.identity,
            &mut warnings,
        )?;
        cow::refuse_store(&shown.source)?;
        let refuse =
            |why: String| Error::invalid(format!("cannot grant {}: {why}", path.display()));

        if allowed.is_some_and(|allowed| allowed != shown.source) {
            return Err(refuse("it has moved since the policy was asked".into()));
        }
        if let Some(judged) = &sandbox.features.judged {
            let others = self.grants.iter().map(|it| &it.shown);
            shown.is_judged = !writable && judged.admit(&shown, others)?;
            warnings.extend((!shown.is_judged).then(|| unasked_reads(&shown.source)));
        }
        let mut cows = sandbox.features.cows.folders.iter();
        if let Some(cow) =
            cows.find(|it| shown.dest.starts_with(&it.dest) || it.dest.starts_with(&shown.dest))
        {
            return Err(refuse(format!(
                "it overlaps the --cow folder {}; grant it at launch",
                cow.dest.display()
            )));
        }
        let others: Vec<_> = self.grants.iter().map(|it| it.shown.clone()).collect();
        let log = sandbox.features.journal.log_path()?;
        let mut admission = sandbox.guardian.admit(&sandbox.init, &shown, log)?;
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
        self.check_place(sandbox, &shown).map_err(refuse)?;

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
        let tools = self.tools(sandbox)?;
        if shown.is_judged && is_scratch(sandbox, &shown.dest) && !tools.vacate(&shown.dest) {
            return Err(refuse(
                "the sandbox has something at that name; remove or revoke it first".into(),
            ));
        }
        let grant = tools.show(sandbox, shown, (&tree, &guards), &number);
        let grant = grant.cannot(format_args!("mount {}", path.display()))?;
        if let Some(judged) = &sandbox.features.judged {
            judged.add(grant.place(), &grant.shown.dest, grant.shown.is_judged);
        }
        warnings.append(&mut admission.warnings);
        if let Mount::Later(id) = grant.mount {
            admission.commit(&sandbox.init, &grant.shown, grant.place().into(), id)?;
        }
        self.grants.push(PathGrant {
            expires_at,
            ..grant
        });
        Ok(warnings)
    }

    fn check_place(&self, sandbox: &Sandbox, new: &Shown) -> Result<(), String> {
        if self.grants.iter().filter(|it| it.shown.is_named).count() >= MAX_GRANTS {
            return Err(format!(
                "the limit of {MAX_GRANTS} grants is reached; revoke one"
            ));
        }
        let meets = |one: &Path, other: &Path| one.starts_with(other) || other.starts_with(one);
        if let Some(hidden) = sandbox
            .features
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
        let in_scratch = is_scratch(sandbox, &new.dest);
        let mut own = sandbox
            .features
            .live_paths
            .own_mounts
            .iter()
            .map(|(mount, _)| mount);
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
    pub(super) fn obstacle(&self, sandbox: &Sandbox, index: usize) -> Option<&Shown> {
        let own = &self.grants[index].shown;
        let meets_own = |it: &PathBuf| it.starts_with(&own.source) || own.source.starts_with(it);
        let has_masks = sandbox
            .features
            .live_paths
            .hidden
            .iter()
            .any(|hidden| hidden.starts_with(&own.source))
            || sandbox.features.live_paths.secrets.iter().any(meets_own);
        // Its Landlock rule stays, and would open its files in a judged grant that holds them.
        let keeps_rule =
            (sandbox.features.judged.as_ref()).is_some_and(|it| it.keeps_rule(&own.source));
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
        let (sandbox, grant) = (&live.sandbox, self.grants.remove(index));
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
        let id = match sandbox.guardian.release(&grant.shown.dest) {
            Some(id) => id,
            None => sandbox.init.mount_id(grant.place())?,
        };
        let tools = self.tools(sandbox)?;
        // The name goes first, so that a loop that opens it stops getting in.
        if grant.shelved.is_some() {
            tools.unname(sandbox, &grant).cannot("remove its name")?;
        }
        if let Some(judged) = &sandbox.features.judged {
            judged.remove(grant.place());
        }
        let ended = eviction::evict(&tools.mounts, id, &live.process, closed)?;
        sandbox.guardian.note_eviction();
        if !is_inside_another {
            tools.tidy(sandbox, &grant);
        }
        Ok((ended, nested))
    }

    pub(super) fn check_changeable(&mut self, sandbox: &Sandbox) -> Result<()> {
        self.tools(sandbox).map(drop)
    }
}
