//! Changes what a running sandbox may reach, now or when a grant expires. When a revoke can't be
//! proven, the sandbox ends. No revoke or expiry waits for work on the sandbox's files.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    fmt::Display,
    fs,
    os::fd::BorrowedFd,
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::Ordering::Relaxed,
        mpsc::{self, RecvTimeoutError},
    },
    thread::JoinHandle,
    time::{Duration, Instant},
};

use launch::{
    Cannot, Error, Result, lock, milliseconds, plan::Granted, quoted, spawn_thread, spec::Secret,
};
use serde::{Deserialize, Serialize};

use super::{
    EndedProcess, Live,
    expiry::Timed,
    frozen::SETTLING,
    gate::{Gate, TICK, Wanted},
    hosts::Hosts,
    paths::Paths,
};
use crate::{
    events::Event,
    net::{
        grants::NetGrant,
        secrets::{self, Key},
    },
    policy::{Action, denied_files},
};

/// The most notes that wait for a client to fetch them.
const MAX_NOTES: usize = 100;

#[derive(Debug)]
pub(crate) enum Resource {
    Path(PathBuf),
    Net(NetGrant),
}

/// A grant to a running sandbox.
pub(crate) struct NewGrant {
    pub(crate) resource: Resource,
    /// This only concerns a path.
    pub(crate) writable: bool,
    /// Where a secret's value was read.
    secret_file: Option<PathBuf>,
    pub(crate) lasts: Option<Duration>,
}

impl NewGrant {
    pub(crate) fn new(resource: Resource, writable: bool, lasts: Option<Duration>) -> Self {
        Self {
            resource,
            writable,
            secret_file: None,
            lasts,
        }
    }

    pub(crate) fn of_secret(mut secret: Secret, lasts: Option<Duration>) -> Result<Self> {
        secret.optional = false;
        secrets::fetch(&mut secret)?;
        let resource = Resource::Net(NetGrant::Secret(Key::new(&secret)?));
        Ok(Self {
            secret_file: secret.file.and_then(|it| it.canonicalize().ok()),
            ..Self::new(resource, false, lasts)
        })
    }

    /// The host's, once a port has been granted.
    pub(crate) fn host_port(&self) -> Option<u16> {
        match &self.resource {
            Resource::Net(NetGrant::Port(it)) => Some(it.on_host.port()),
            _ => None,
        }
    }

    fn event(&self) -> Event {
        let real = |path: &PathBuf| launch::text(path.canonicalize().as_ref().unwrap_or(path));
        let (kind, target) = match &self.resource {
            Resource::Net(grant) => (grant.kind(), grant.to_string()),
            Resource::Path(path) => (if self.writable { "rw" } else { "ro" }, real(path)),
        };
        Event::Grant {
            kind: kind.into(),
            target,
            seconds: self.lasts.map(|time| time.as_secs_f64()),
        }
    }
}

/// What a revoke had to do.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Revoked {
    /// The processes that still held the path.
    pub ended: Vec<EndedProcess>,
    /// How many connections were cut.
    pub connections: usize,
    /// What else the caller should know, such as grants that lay inside this one.
    #[serde(serialize_with = "launch::as_escaped")]
    pub warnings: Vec<String>,
}

/// A grant, as `hutch ps --json` lists it.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Listed {
    /// Its option's config key.
    kind: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    path: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    dest: Option<String>,
    /// For the network's kinds, as the option takes it.
    #[serde(skip_serializing_if = "Option::is_none")]
    host: Option<String>,
    expires_in_ms: Option<f64>,
}

pub(crate) struct Access {
    shared: Arc<Shared>,
    expirers: Mutex<Vec<JoinHandle<()>>>,
    /// Held by a rollback, which would remove the names of a path that is granted meanwhile.
    restoring: Mutex<()>,
}

struct Shared {
    live: Live,
    paths: Timed<Paths>,
    hosts: Timed<Hosts>,
    notes: Mutex<Vec<String>>,
    gate: Gate,
}

impl Access {
    pub(crate) fn new(live: Live) -> Self {
        let shared = Shared {
            paths: Timed::new(Paths::new(&live.sandbox)),
            hosts: Timed::new(Hosts::new(&live.sandbox)),
            notes: Mutex::default(),
            gate: Gate::default(),
            live,
        };
        Self {
            shared: shared.into(),
            expirers: Mutex::default(),
            restoring: Mutex::default(),
        }
    }

    pub(crate) fn live(&self) -> &Live {
        &self.shared.live
    }

    /// Returns warnings. Granting again sets a new expiry. A grant that is held for approval is
    /// withdrawn when `client` leaves.
    pub(crate) fn grant(
        &self,
        new: &mut NewGrant,
        client: Option<BorrowedFd>,
        wanted: Wanted,
    ) -> Result<Vec<String>> {
        let (writable, lasts) = (new.writable, new.lasts);
        if lasts.is_some_and(|time| time.is_zero()) {
            return Err(Error::invalid("a grant must last more than zero seconds"));
        }
        if lasts.is_some() {
            self.start_expirers()?;
        }
        let (sandbox, bus) = (&self.live().sandbox, self.live().bus());
        let expires_at = || lasts.and_then(|time| Instant::now().checked_add(time));
        let event = new.event();
        let granted = match &mut new.resource {
            Resource::Path(path) => {
                self.live().refuse_in_vm("a later grant of a path")?;
                // These may wait for a server or a person, so they come before the locks.
                await_file_system(path, wanted)?;
                let asked = writable.then(|| self.ask_policy(path, client));
                let allowed = asked.transpose()?.flatten();
                let _restoring = lock(&self.restoring);
                let mut paths = self.shared.paths.change();
                bus.record(|| event)?;
                if writable {
                    sandbox.features.network.expect_writes();
                }
                paths.grant(path, writable, allowed.as_deref(), expires_at())
            }
            Resource::Net(grant) => {
                if grant
                    .hosts()
                    .iter()
                    .any(|it| it.hosts == launch::spec::Hosts::Loopback)
                {
                    self.live().refuse_in_vm("a later grant of localhost")?;
                }
                grant.hosts().iter().try_for_each(|it| it.check())?;
                (new.secret_file.iter()).try_for_each(|it| self.keep_out_of_grants(it))?;
                let mut hosts = self.shared.hosts.change();
                bus.record(|| event)?;
                hosts.grant(sandbox, grant, expires_at()).map(|()| vec![])
            }
        };
        granted.map_err(|error| bus.failed("grant", error))
    }

    /// Has later grants mask the file of a secret.
    fn keep_out_of_grants(&self, file: &Path) -> Result<()> {
        let (paths, network) = (
            self.shared.paths.lock(),
            &self.live().sandbox.features.network,
        );
        let is_masked =
            (network.secret_files().iter().flat_map(fs::canonicalize)).any(|it| it == file);
        if let Some(grant) = paths
            .shown()
            .find(|it| !is_masked && file.starts_with(&it.source))
        {
            return Err(Error::invalid(format!(
                "the secret's file lies in the grant of {}; keep it elsewhere",
                quoted(&grant.source)
            )));
        }
        network.note_secret_file(file.into());
        Ok(())
    }

    /// Puts a writable grant to the policy, if there is one, and returns the real path.
    fn ask_policy(&self, path: &Path, client: Option<BorrowedFd>) -> Result<Option<PathBuf>> {
        let features = &self.live().sandbox.features;
        let Some(authorizer) = features.policy() else {
            return Ok(None);
        };
        let real = fs::canonicalize(path).cannot(format_args!("grant {}", path.display()))?;
        (features.policy_file.iter()).try_for_each(|file| file.keep_from(&real))?;
        let action = Action::Grant {
            path: real.to_string_lossy().into(),
            access: "rw".into(),
        };
        authorizer.require(&action, client)?;
        // A later grant has no `--hide`.
        match denied_files(authorizer, (&real, &real), |_| false, 0)?.first() {
            None => Ok(Some(real)),
            Some(file) => Err(Error::refused(format!(
                "cannot grant {}: the policy's deny must hide {}; grant it at launch, or use --ro",
                quoted(&real),
                quoted(file)
            ))),
        }
    }

    pub(crate) fn revoke(&self, resource: &Resource, wanted: Wanted) -> Result<Revoked> {
        match resource {
            Resource::Net(grant) => {
                let mut hosts = self.shared.hosts.change();
                let name = || match grant {
                    // In `--secret $KEY`, the name is the key.
                    NetGrant::Secret(_) => not_granted("a secret of that name"),
                    _ => not_granted(grant),
                };
                let index = hosts.find(grant).ok_or_else(name)?;
                let mut revoked = self.shared.revoke_host(&mut hosts, index, false)?;
                while let Some(index) = hosts.find(grant) {
                    let further = self.shared.revoke_host(&mut hosts, index, false)?;
                    revoked.connections += further.connections;
                }
                Ok(revoked)
            }
            Resource::Path(path) => {
                self.live().refuse_in_vm("the revoke of a path")?;
                await_file_system(path, wanted)?;
                // An expired grant may have been waiting for this one.
                let mut paths = self.shared.paths.change();
                paths.tools()?;
                let outer = |outer: &Granted| {
                    let (path, outer) = (path.display(), outer.source.display());
                    Error::invalid(format!(
                        "{path} lies in the grant of {outer}, and would stay in reach; revoke that"
                    ))
                };
                let missing =
                    || (paths.wider(path)).map_or_else(|| not_granted(path.display()), outer);
                let source = paths.find(path).ok_or_else(missing)?.source.clone();
                paths.refuse_to_revoke_cow(&source)?;
                let mut revoked = Revoked::default();
                // One path can be shown in several places.
                while let Some(index) =
                    (paths.grants.iter()).rposition(|it| it.shown.source == source)
                {
                    if let Some(obstacle) = paths.obstacle(index) {
                        return Err(outer(obstacle));
                    }
                    self.shared.record_revoke(&source, false);
                    self.shared.revoke_path(&mut paths, index, &mut revoked)?;
                }
                Ok(revoked)
            }
        }
    }

    pub(crate) fn list(&self) -> Vec<Listed> {
        let (paths, hosts) = (self.shared.paths.lock(), self.shared.hosts.lock());
        let listed = |kind: &str, expires_at: Option<Instant>| Listed {
            kind: kind.into(),
            expires_in_ms: expires_at.map(|at| milliseconds(at - Instant::now())),
            ..Listed::default()
        };
        let named = paths.grants.iter().filter(|it| it.shown.is_named);
        let paths = named.map(|it| Listed {
            path: Some(it.shown.source.to_string_lossy().into()),
            dest: Some(it.shown.dest.to_string_lossy().into()),
            ..listed(it.shown.flag().trim_start_matches('-'), it.expires_at)
        });
        let hosts = hosts.0.iter().map(|(rule, expires_at)| Listed {
            host: Some(rule.to_string()),
            ..listed(rule.kind(), *expires_at)
        });
        paths.chain(hosts).collect()
    }

    /// What has happened since the last call that the owner should know: refused connections, and
    /// processes that an expiry ended.
    pub(crate) fn take_notes(&self) -> Vec<String> {
        let live = self.live();
        let mut notes = std::mem::take(&mut *lock(&self.shared.notes));
        notes.extend(live.sandbox.mask_watcher.take_notes());
        notes.extend((live.authorizer().iter()).flat_map(|it| it.approvals.take_notes()));
        notes.extend(live.sandbox.features.network.take_messages());
        notes
    }

    /// Keeps `note` for the next client that asks, or else for the report.
    pub(crate) fn note(&self, note: String) {
        self.shared.note(Ok(Some(note)));
    }

    pub(crate) fn gate(&self) -> &Gate {
        &self.shared.gate
    }

    /// How many paths have been revoked, once the revoke that is under way has ended.
    pub(super) fn revokes(&self) -> u64 {
        self.shared.paths.lock().revokes
    }

    /// Differs once a path has been granted or revoked. It waits for one that is under way.
    pub(super) fn path_changes(&self) -> (usize, u64) {
        let paths = self.shared.paths.lock();
        (paths.made, paths.revokes)
    }

    /// The places that have written straight to the host since there had been so many `revokes`.
    pub(super) fn writable_since(&self, revokes: u64) -> BTreeSet<PathBuf> {
        self.shared.paths.lock().writable_since(revokes)
    }

    /// Where the grants were mounted.
    pub(super) fn grant_places(&self) -> Vec<PathBuf> {
        let paths = self.shared.paths.lock();
        paths.grants.iter().map(|it| it.place().into()).collect()
    }

    /// The paths inside that lead to the grants.
    pub(super) fn grant_names(&self) -> Vec<PathBuf> {
        let paths = self.shared.paths.lock();
        let shown = paths.grants.iter().map(|grant| &grant.shown);
        shown
            .flat_map(|it| it.alias.iter().chain([&it.dest]))
            .cloned()
            .collect()
    }

    /// Holds new grants of paths back, and returns the links that lead to the present ones.
    pub(super) fn hold_grants(&self) -> (MutexGuard<'_, ()>, Vec<PathBuf>) {
        let (held, paths) = (lock(&self.restoring), self.shared.paths.lock());
        let links = paths.grants.iter().flat_map(|grant| grant.links());
        (held, links.cloned().collect())
    }

    /// Ends the sandbox, unless `error` has, and puts the reason in its report.
    pub(super) fn end_because(&self, reason: &str, error: &Error) -> Error {
        let error = match error.to_string().starts_with("the sandbox was ended") {
            true => error.clone(),
            false => self.live().sandbox.end_because(reason, error),
        };
        lock(&self.shared.notes).push(error.to_string());
        error
    }

    fn start_expirers(&self) -> Result<()> {
        let mut expirers = lock(&self.expirers);
        let lives: [fn(&Shared); 2] = [Shared::expire_paths, Shared::expire_hosts];
        for life in lives.into_iter().skip(expirers.len()) {
            let shared = Arc::clone(&self.shared);
            expirers.push(spawn_thread(move || life(&shared)).cannot("time the grant")?);
        }
        Ok(())
    }
}

/// Returns once the file system of `path` has answered. If it hangs, only a spare thread is lost.
fn await_file_system(path: &Path, wanted: Wanted) -> Result<()> {
    let (own, (answer, answered)) = (path.to_owned(), mpsc::channel());
    let look = move || _ = answer.send(fs::read_dir(own).is_ok_and(|mut it| it.next().is_some()));
    spawn_thread(look).cannot(format_args!("look at {}", path.display()))?;
    while let Err(RecvTimeoutError::Timeout) = answered.recv_timeout(TICK) {
        wanted()?;
    }
    Ok(())
}

fn not_granted(name: impl Display) -> Error {
    Error::invalid(format!(
        "{name} is not granted; \"hutch ps --json\" lists what is"
    ))
}

impl Drop for Access {
    fn drop(&mut self) {
        self.shared.paths.close();
        self.shared.hosts.close();
        for expirer in lock(&self.expirers).drain(..) {
            let _ = expirer.join();
        }
    }
}

impl Shared {
    /// A revoke goes ahead even if this fails, which ends the sandbox.
    fn record_revoke(&self, target: impl AsRef<OsStr>, expired: bool) {
        let _ = self.live.bus().record(|| Event::Revoke {
            target: launch::text(target),
            expired,
        });
    }

    fn fail_closed(&self, name: impl Display, error: &Error) -> Error {
        (self.live.sandbox).end_because(format_args!("revoking {name} failed"), error)
    }

    fn note(&self, outcome: Result<Option<String>>) {
        let note = outcome.unwrap_or_else(|error| Some(error.to_string()));
        let mut notes = lock(&self.notes);
        let has_room = notes.len() < MAX_NOTES;
        notes.extend(note.filter(|_| has_room));
    }

    fn revoke_host(&self, hosts: &mut Hosts, index: usize, expired: bool) -> Result<Revoked> {
        let rule = hosts.0[index].0.to_string();
        self.record_revoke(&rule, expired);
        (hosts.revoke(&self.live.sandbox, index)).map_err(|error| self.fail_closed(&rule, &error))
    }

    fn revoke_path(&self, paths: &mut Paths, index: usize, revoked: &mut Revoked) -> Result<()> {
        let Granted { source, dest, .. } = paths.grants[index].shown.clone();
        // Until the end, so that a command that waited starts in a folder that is still there.
        let closed = self.gate.close(SETTLING);
        let (ended, nested) = (paths.revoke(&self.live, &closed, index))
            .map_err(|error| self.fail_closed(source.display(), &error))?;
        revoked.ended.extend(ended);
        let (cwd, warnings) = (self.live.cwd(), &mut revoked.warnings);
        if cwd.starts_with(dest) && !paths.shown().any(|it| cwd.starts_with(&it.dest)) {
            self.live.cwd_is_revoked.store(true, Relaxed);
            let home = self.live.cwd().display();
            warnings.push(format!("commands now start in {home}"));
        }
        for inner in nested.iter().filter(|it| it.is_named) {
            self.record_revoke(&inner.source, false);
            let inner = inner.source.display();
            warnings.push(format!("{inner} lay inside it, and is revoked too"));
        }
        if let Some(wider) = paths.wider(&source).map(|it| it.source.display()) {
            warnings.push(format!(
                "it can still be reached through the grant of {wider}"
            ));
        }
        Ok(())
    }

    fn expire_hosts(&self) {
        self.hosts.watch(Hosts::next_expiry, |hosts, index| {
            let rule = hosts.0[index].0.clone();
            let cut = (self.revoke_host(hosts, index, true)).map(|it| it.connections);
            let note = |cut| format!("the grant of {rule} expired; connections cut: {cut}");
            self.note(cut.map(|cut| (cut > 0).then(|| note(cut))));
        });
    }

    fn expire_paths(&self) {
        let next = |paths: &Paths| {
            let timed = paths.grants.iter().enumerate();
            (timed.filter_map(|(index, it)| Some((it.expires_at?, index))))
                // A covered grant gives nothing that the one above it does not, and goes after it.
                .filter(|&(_, index)| paths.obstacle(index).is_none())
                .min()
        };
        let expire = |paths: &mut Paths, index| self.note(self.expire_path(paths, index));
        self.paths.watch(next, expire);
    }

    fn expire_path(&self, paths: &mut Paths, index: usize) -> Result<Option<String>> {
        let source = paths.grants[index].shown.source.clone();
        let mut revoked = Revoked::default();
        self.record_revoke(&source, true);
        self.revoke_path(paths, index, &mut revoked)?;
        let ended: Vec<_> = revoked.ended.iter().map(EndedProcess::label).collect();
        let ended = (!ended.is_empty()).then(|| format!("which ended {}", ended.join(", ")));
        let effects: Vec<_> = ended.into_iter().chain(revoked.warnings).collect();
        let (source, effects) = (source.display(), effects.join("; "));
        Ok((!effects.is_empty()).then(|| format!("the grant of {source} expired, {effects}")))
    }
}
