//! The host paths that a running sandbox sees, and changes to them. A change that could not be
//! made whole, or that would widen something else, is refused before anything happens.

mod eviction;
mod swap;
mod tools;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::Instant,
};

use launch::{
    Cannot, Error, Result,
    plan::{Granted, MAX_GRANTS, OwnerMaps},
};

pub(super) use self::tools::Tools;
use super::{EndedProcess, Live, gate::Closed};
use crate::{
    files::cow,
    namespaces::mount_id,
    policy::reads::{judged_shelf, unasked_reads},
    sandbox::{Features, Sandbox},
    shown::{LivePaths, resolve_later},
    view::overlap,
};

pub(super) struct PathGrant {
    pub(super) shown: Granted,
    pub(super) expires_at: Option<Instant>,
    /// The id of its mount, unless the launch made that.
    later_id: Option<u64>,
    /// Where it is mounted, if `shown.dest` is only a link to that.
    shelved: Option<PathBuf>,
    /// Where the folder of inner grants that stood at `shown.dest` waits meanwhile.
    displaced: Option<PathBuf>,
}

impl PathGrant {
    pub(super) fn place(&self) -> &Path {
        self.shelved.as_ref().unwrap_or(&self.shown.dest)
    }

    /// The links inside that lead to it.
    pub(super) fn links(&self) -> impl Iterator<Item = &PathBuf> {
        let own = self.shelved.as_ref().map(|_| &self.shown.dest);
        self.shown.alias.iter().chain(own)
    }
}

pub(super) struct Paths {
    sandbox: Arc<Sandbox>,
    /// In the order of mounting.
    pub(super) grants: Vec<PathGrant>,
    tools: Option<Tools>,
    /// How many have been mounted since the launch.
    pub(super) made: usize,
    /// How many paths have been revoked.
    pub(super) revokes: u64,
    /// The places of the revoked `--rw` grants, each with the count after its last revoke.
    once_writable: BTreeMap<PathBuf, u64>,
}

impl Paths {
    pub(super) fn new(sandbox: &Arc<Sandbox>) -> Self {
        let Features {
            live_paths, judged, ..
        } = &sandbox.features;
        let grant = |shown: &Granted| PathGrant {
            shown: shown.clone(),
            expires_at: None,
            later_id: None,
            shelved: (judged.as_ref().and_then(|it| it.place_of(&shown.dest)))
                .filter(|place| place.starts_with(judged_shelf())),
            displaced: None,
        };
        Self {
            sandbox: Arc::clone(sandbox),
            grants: live_paths.at_launch.iter().map(grant).collect(),
            tools: None,
            made: 0,
            revokes: 0,
            once_writable: BTreeMap::new(),
        }
    }

    pub(super) fn shown(&self) -> impl DoubleEndedIterator<Item = &Granted> + ExactSizeIterator {
        self.grants.iter().map(|it| &it.shown)
    }

    /// Fails if this sandbox's paths can't change.
    pub(super) fn tools(&mut self) -> Result<&Tools> {
        match &mut self.tools {
            Some(tools) => Ok(tools),
            none => Ok(none.insert(Tools::open(&self.sandbox)?)),
        }
    }

    /// Returns warnings. `allowed` is the real path that a policy was asked about, if one was.
    pub(super) fn grant(
        &mut self,
        path: &Path,
        writable: bool,
        allowed: Option<&Path>,
        expires_at: Option<Instant>,
    ) -> Result<Vec<String>> {
        self.tools()?;
        let (sandbox, mut warnings) = (Arc::clone(&self.sandbox), Vec::new());
        let identity = &sandbox.init.plan.identity;
        let mut shown = resolve_later(path, writable, self.shown())?;
        let tree = shown.tree(identity, &mut OwnerMaps::default(), &mut warnings)?;
        cow::refuse_store(&shown.source)?;
        let refuse =
            |why: String| Error::invalid(format!("cannot grant {}: {why}", path.display()));

        if allowed.is_some_and(|allowed| allowed != shown.source) {
            return Err(refuse("it has moved since the policy was asked".into()));
        }
        if let Some(judged) = &sandbox.features.judged {
            shown.is_judged = !writable && judged.admit(&shown, self.shown())?;
            warnings.extend((!shown.is_judged).then(|| unasked_reads(&shown.source)));
        }
        let cows = sandbox.cows();
        if let Some(cow) = cows.iter().find(|it| overlap(&it.dest, &shown.dest)) {
            return Err(refuse(format!(
                "it overlaps the --cow folder {}; grant it at launch",
                cow.dest.display()
            )));
        }
        let others: Vec<_> = self.shown().cloned().collect();
        let log = sandbox.features.bus.log_path()?;
        let secrets = sandbox.features.network.secret_files();
        let mut admission = (sandbox.mask_watcher).admit(&sandbox.init, &shown, log, secrets)?;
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

        let holds_it = |it: &&mut PathGrant| shown.dest.starts_with(&it.shown.dest);
        if let Some(outer) = self.grants.iter_mut().rfind(holds_it) {
            let name = outer.shown.source.display();
            if outer.shown.source != outer.shown.dest || outer.shown.writable != writable {
                return Err(refuse(format!(
                    "the grant of {name} holds that place; revoke it first"
                )));
            }
            if outer.shown.source == shown.source && outer.later_id.is_some() {
                outer.expires_at = expires_at;
            } else {
                warnings.push(format!(
                    "{} is granted already, for as long as {name} is",
                    path.display()
                ));
            }
            return Ok(warnings);
        }
        self.check_place(&shown).map_err(refuse)?;

        let covers = |it: &&Granted| writable && !it.writable && it.dest.starts_with(&shown.dest);
        if let Some(part) = self.shown().find(covers) {
            let part = part.source.display();
            warnings.push(format!("the toolchain in {part} is now writable too"));
        }

        let image = sandbox.features.image.as_ref().filter(|_| writable);
        if image.is_some_and(|it| it.resolve_user(None).is_ok_and(|user| !user.is_root())) {
            warnings.push(format!(
                "in an image only root can write {}; run such commands with --user root",
                path.display()
            ));
        }
        if let Some(home) = &sandbox.features.home {
            home.expect(&shown, &sandbox.init.plan.home)?;
        }
        if let Some(calls) = sandbox.calls.as_ref().filter(|_| writable) {
            calls.expect_writes(&shown.source);
        }
        self.made += 1;
        let number = self.made.to_string();
        let tools = self.tools()?;
        let is_linked = tools.shelf_of(&shown).is_some() && tools.is_scratch(&shown.dest);
        if is_linked && !tools.vacate(&shown.dest) {
            return Err(refuse(
                "the sandbox has something at that name; remove or revoke it first".into(),
            ));
        }
        tools.expect(&shown).map_err(refuse)?;
        let grant = tools.show(shown, &tree, &guards, &number);
        let mut grant = grant.cannot(format_args!("mount {}", path.display()))?;
        if let Some(judged) = &sandbox.features.judged {
            judged.add(grant.place(), &grant.shown.dest, grant.shown.is_judged);
        }
        warnings.append(&mut admission.warnings);
        if let Some(id) = grant.later_id {
            admission.commit(&sandbox.init, &grant.shown, grant.place().into(), id)?;
        }
        grant.expires_at = expires_at;
        self.grants.push(grant);
        Ok(warnings)
    }

    fn check_place(&self, new: &Granted) -> Result<(), String> {
        let paths = &self.sandbox.features.live_paths;
        if self.shown().filter(|it| it.is_named).count() >= MAX_GRANTS {
            return Err(format!(
                "the limit of {MAX_GRANTS} grants is reached; revoke one"
            ));
        }
        if let Some(hidden) = paths.hidden.iter().find(|it| overlap(it, &new.source)) {
            let hidden = hidden.display();
            return Err(format!("it would show {hidden}, which is hidden"));
        }
        let in_scratch = paths.is_scratch(&new.dest);
        let clashes =
            |own: &Path| own.starts_with(&new.dest) || (!in_scratch && new.dest.starts_with(own));
        if let Some((own, _)) = paths.own_mounts.iter().find(|it| clashes(&it.0)) {
            return Err(format!(
                "the sandbox has its own {}; grant it at launch, with a DEST",
                own.display()
            ));
        }
        let mut inner = self.shown().filter(|it| it.dest.starts_with(&new.dest));
        match inner.find(|it| it.source != it.dest || (it.is_named && it.writable != new.writable))
        {
            Some(inner) => Err(format!(
                "it would cover the grant of {}; revoke that first",
                inner.source.display()
            )),
            None => Ok(()),
        }
    }

    /// The grant of `path`, which may no longer exist on the host.
    pub(super) fn find(&self, path: &Path) -> Option<&Granted> {
        let real = fs::canonicalize(path).ok();
        let is_called = |it: &&Granted| {
            it.source == path || it.dest == path || it.alias.as_deref() == Some(path)
        };
        // The name comes first: a link on the host may since have been pointed elsewhere.
        (self.shown().rfind(is_called))
            .or_else(|| self.shown().rfind(|it| Some(&it.source) == real.as_ref()))
    }

    /// A `--cow` folder stays, because snapshots and `apply` count on it.
    pub(super) fn refuse_to_revoke_cow(&self, source: &Path) -> Result<()> {
        let goes = |place: &Path| {
            self.shown()
                .any(|it| it.source == source && place.starts_with(&it.dest))
        };
        match self.shown().find(|it| it.is_cow && goes(&it.dest)) {
            None => Ok(()),
            Some(cow) => Err(Error::invalid(format!(
                "cannot revoke {}: the --cow folder {} stays for as long as the sandbox; stop that",
                source.display(),
                cow.source.display()
            ))),
        }
    }

    /// A wider grant through which `path` stays in reach.
    pub(super) fn wider(&self, path: &Path) -> Option<&Granted> {
        self.shown()
            .find(|it| path.starts_with(&it.source) && path != it.source)
    }

    /// The grant that has to go before the one at `index` can. Without a grant that lies in
    /// another, the outer one shows through, and that must not be more.
    pub(super) fn obstacle(&self, index: usize) -> Option<&Granted> {
        let (own, features) = (&self.grants[index].shown, &self.sandbox.features);
        let LivePaths {
            hidden, secrets, ..
        } = &features.live_paths;
        let has_masks = hidden.iter().any(|it| it.starts_with(&own.source))
            || secrets.iter().any(|it| overlap(it, &own.source));
        // Its Landlock rule stays, and would open its files in a judged grant that holds them.
        let keeps_rule = (features.judged.as_ref()).is_some_and(|it| it.keeps_rule(&own.source));
        let holds_it = |it: &&Granted| it.is_judged && own.source.starts_with(&it.source);
        if keeps_rule && let Some(holder) = self.shown().find(holds_it) {
            return Some(holder);
        }
        let mut others = self.shown().enumerate().filter(|it| it.0 != index);
        let found = others.find(|&(other, it)| {
            own.dest.starts_with(&it.dest)
                && (other > index || it.writable || !own.writable || has_masks)
        });
        found.map(|(_, it)| it)
    }

    /// Takes a grant away, with those that are mounted on it. An error leaves that unproven.
    pub(super) fn revoke(
        &mut self,
        live: &Live,
        closed: &Closed,
        index: usize,
    ) -> Result<(Vec<EndedProcess>, Vec<Granted>)> {
        self.revokes += 1;
        let (sandbox, grant) = (&live.sandbox, self.grants.remove(index));
        let is_nested = |it: &mut PathGrant| it.shown.dest.starts_with(&grant.shown.dest);
        let nested = self.grants.extract_if(index.., is_nested);
        let nested: Vec<_> = nested.map(|it| it.shown).collect();
        for gone in nested
            .iter()
            .chain([&grant.shown])
            .filter(|it| it.writes_host())
        {
            self.once_writable.insert(gone.dest.clone(), self.revokes);
        }
        let is_inside_another = (self.shown()).any(|it| grant.shown.dest.starts_with(&it.dest));
        let id = match sandbox.mask_watcher.release(&grant.shown.dest) {
            Some(id) => id,
            None => mount_id(&sandbox.init, grant.place())?,
        };
        let tools = self.tools()?;
        // The name goes first, so that a loop that opens it stops getting in.
        if grant.shelved.is_some() {
            tools.unname(&grant).cannot("remove its name")?;
        }
        if let Some(judged) = &sandbox.features.judged {
            judged.remove(grant.place());
        }
        let ended = eviction::evict(&tools.mounts, id, &live.process, closed)?;
        sandbox.mask_watcher.note_eviction();
        if !is_inside_another {
            tools.tidy(&grant);
        }
        Ok((ended, nested))
    }

    /// The places that have written straight to the host since there had been so many `revokes`.
    pub(super) fn writable_since(&self, revokes: u64) -> BTreeSet<PathBuf> {
        let granted = self.shown().filter(|it| it.writes_host());
        let revoked = self.once_writable.iter().filter(|it| *it.1 > revokes);
        let places = granted.map(|it| &it.dest).chain(revoked.map(|it| it.0));
        places.cloned().collect()
    }
}
