//! Changes what a running sandbox may reach, now or when a grant expires. When a revoke can't be
//! proven, the sandbox ends. No revoke or expiry waits for work on the sandbox's files.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsStr,
    fs,
    os::fd::BorrowedFd,
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::Ordering::Relaxed,
        mpsc::{self, RecvTimeoutError},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use isolate::sys::signal::AllBlocked;
use launch::{
    error::{Cannot, Error, Result, quoted},
    mutex::lock,
    outcome::milliseconds,
    spec::HostRule,
    words,
};
use serde::{Deserialize, Serialize};

use super::{
    EndedProcess, Live,
    expiry::Timed,
    frozen::SETTLING,
    gate::{Gate, Pass, TICK, Wanted},
    hosts::Hosts,
    paths::Paths,
};
use crate::{
    events::Event,
    policy::{Action, denied_files},
    shown::Shown,
};

/// The most notes that wait for a client to fetch them.
const MAX_NOTES: usize = 100;

#[derive(Debug)]
pub(crate) enum Resource {
    Path(PathBuf),
    Host(HostRule),
}

impl Resource {
    fn granting(&self, writable: bool, lasts: Option<Duration>) -> Event {
        let (kind, target) = match self {
            Self::Host(rule) => ("allow_net", rule.to_string()),
            Self::Path(path) => (
                if writable { "rw" } else { "ro" },
                words::text(path.canonicalize().as_ref().unwrap_or(path)),
            ),
        };
        Event::Grant {
            kind: kind.into(),
            target,
            seconds: lasts.map(|time| time.as_secs_f64()),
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
    #[serde(serialize_with = "launch::error::as_escaped")]
    pub warnings: Vec<String>,
}

/// A grant, as `hutch ps --json` lists it.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Listed {
    /// `ro`, `rw`, `cow` or `allow_net`.
    kind: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    path: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    dest: Option<String>,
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
    mounted: Timed<Mounted>,
    hosts: Timed<Hosts>,
    notes: Mutex<Vec<String>>,
    gate: Gate,
}

struct Mounted {
    paths: Paths,
    /// How many paths have been revoked.
    revokes: u64,
    /// The places of the revoked `--rw` grants, each with the count after its last revoke.
    once_writable: BTreeMap<PathBuf, u64>,
}

impl Access {
    /// `hosts` are those that were allowed at launch.
    pub(crate) fn new(live: Live, hosts: &[HostRule]) -> Self {
        let shared = Shared {
            mounted: Timed::new(Mounted {
                paths: Paths::new(&live.sandbox),
                revokes: 0,
                once_writable: BTreeMap::new(),
            }),
            hosts: Timed::new(Hosts::new(hosts)),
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

    /// Returns warnings. Granting again sets a new expiry. `writable` only concerns a path.
    pub(crate) fn grant(
        &self,
        resource: &Resource,
        writable: bool,
        lasts: Option<Duration>,
    ) -> Result<Vec<String>> {
        self.grant_for(None, &|| Ok(()), resource, writable, lasts)
    }

    /// Like `grant`, but one that is held for approval is withdrawn when `client` leaves.
    pub(crate) fn grant_for(
        &self,
        client: Option<BorrowedFd>,
        wanted: Wanted,
        resource: &Resource,
        writable: bool,
        lasts: Option<Duration>,
    ) -> Result<Vec<String>> {
        if lasts.is_some_and(|time| time.is_zero()) {
            return Err(Error::invalid("a grant must last more than zero seconds"));
        }
        if lasts.is_some() {
            self.start_expirers()?;
        }
        let (sandbox, journal) = (&self.live().sandbox, self.live().journal());
        let expires_at = || lasts.and_then(|time| Instant::now().checked_add(time));
        let granted = match resource {
            Resource::Path(path) => {
                // These may wait for a server or a person, so they come before the locks.
                await_file_system(path, wanted)?;
                let asked = writable.then(|| self.ask_policy(path, client));
                let allowed = asked.transpose()?.flatten();
                let _restoring = lock(&self.restoring);
                let mut mounted = self.shared.mounted.change();
                journal.record(|| resource.granting(writable, lasts))?;
                (mounted.paths).grant(sandbox, path, writable, allowed.as_deref(), expires_at())
            }
            Resource::Host(rule) => {
                rule.check()?;
                let mut hosts = self.shared.hosts.change();
                journal.record(|| resource.granting(writable, lasts))?;
                hosts
                    .grant(sandbox, rule, expires_at())
                    .map(|()| Vec::new())
            }
        };
        granted.map_err(|error| journal.failed("grant", error))
    }

    /// Puts a writable grant to the policy, if there is one, and returns the real path.
    fn ask_policy(&self, path: &Path, client: Option<BorrowedFd>) -> Result<Option<PathBuf>> {
        let sandbox = &self.live().sandbox;
        let Some(authority) = sandbox
            .features
            .authority
            .as_ref()
            .filter(|it| it.has_policy())
        else {
            return Ok(None);
        };
        let real = fs::canonicalize(path).cannot(format_args!("grant {}", path.display()))?;
        (sandbox.features.policy_file.iter()).try_for_each(|file| file.keep_from(&real))?;
        let action = Action::Grant {
            path: real.to_string_lossy().into(),
            access: "rw".into(),
        };
        authority.require(&action, client)?;
        // A later grant has no `--hide`.
        match denied_files(authority, (&real, &real), |_| false, 0)?.first() {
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
            Resource::Host(rule) => {
                let mut hosts = self.shared.hosts.change();
                let index = hosts.find(rule).ok_or_else(|| not_granted(rule))?;
                self.shared.revoke_host(&mut hosts, index, false)
            }
            Resource::Path(path) => {
                await_file_system(path, wanted)?;
                // An expired grant may have been waiting for this one.
                let mut state = self.shared.mounted.change();
                state.paths.check_changeable(&self.shared.live.sandbox)?;
                let outer = |outer: &Shown| {
                    let (path, outer) = (path.display(), outer.source.display());
                    Error::invalid(format!(
                        "{path} lies in the grant of {outer}, and would stay in reach; revoke that"
                    ))
                };
                let Some(first) = state.paths.find(path) else {
                    return Err(state
                        .paths
                        .wider(path)
                        .map_or_else(|| not_granted(path.display()), outer));
                };
                // One path can be shown in several places.
                let source = state.paths.grants[first].shown.source.clone();
                state.paths.refuse_to_revoke_cow(&source)?;
                let mut revoked = Revoked::default();
                while let Some(index) = state
                    .paths
                    .grants
                    .iter()
                    .rposition(|it| it.shown.source == source)
                {
                    if let Some(obstacle) = state.paths.obstacle(&self.live().sandbox, index) {
                        return Err(outer(obstacle));
                    }
                    self.shared.record_revoke(&source, false);
                    self.shared.revoke_path(&mut state, index, &mut revoked)?;
                }
                Ok(revoked)
            }
        }
    }

    pub(crate) fn list(&self) -> Vec<Listed> {
        let (state, hosts) = (self.shared.mounted.lock(), self.shared.hosts.lock());
        let listed = |kind: &str, expires_at: Option<Instant>| Listed {
            kind: kind.into(),
            path: None,
            dest: None,
            host: None,
            expires_in_ms: expires_at
                .map(|at| milliseconds(at.saturating_duration_since(Instant::now()))),
        };
        let paths = state
            .paths
            .grants
            .iter()
            .filter(|it| it.shown.is_named)
            .map(|it| Listed {
                path: Some(it.shown.source.to_string_lossy().into()),
                dest: Some(it.shown.dest.to_string_lossy().into()),
                ..listed(it.shown.kind(), it.expires_at)
            });
        let hosts = hosts.0.iter().map(|(rule, expires_at)| Listed {
            host: Some(rule.to_string()),
            ..listed("allow_net", *expires_at)
        });
        paths.chain(hosts).collect()
    }

    /// What has happened since the last call that the owner should know: refused connections, and
    /// processes that an expiry ended.
    pub(crate) fn take_notes(&self) -> Vec<String> {
        let notes = std::mem::take(&mut *lock(&self.shared.notes));
        let sandbox = &self.shared.live.sandbox;
        let messages = sandbox.features.network.take_messages();
        let refusals = (sandbox.features.authority.as_deref()).map(|it| it.approvals.take_notes());
        [
            notes,
            sandbox.guardian.take_notes(),
            refusals.unwrap_or_default(),
            messages,
        ]
        .concat()
    }

    /// Keeps `note` for the next client that asks, or else for the report.
    pub(crate) fn note(&self, note: String) {
        self.shared.note(Ok(Some(note)));
    }

    /// Waits until no path is being revoked and no files are worked on, and keeps either from
    /// beginning until a command has started. Meanwhile it keeps asking whether to `give_up`.
    pub(crate) fn admit<E>(&self, give_up: impl FnMut() -> Option<E>) -> Result<Pass<'_>, E> {
        self.shared.gate.pass(give_up)
    }

    pub(super) fn gate(&self) -> &Gate {
        &self.shared.gate
    }

    /// How many paths have been revoked, once the revoke that is under way has ended.
    pub(super) fn revokes(&self) -> u64 {
        self.shared.mounted.lock().revokes
    }

    /// The places that have written straight to the host since there had been so many `revokes`.
    pub(super) fn writable_since(&self, revokes: u64) -> Vec<PathBuf> {
        let mounted = self.shared.mounted.lock();
        let granted = mounted.paths.grants.iter().map(|it| &it.shown);
        let granted = granted.filter(|it| writes_host(it)).map(|it| &it.dest);
        let revoked = mounted.once_writable.iter().filter(|it| *it.1 > revokes);
        let places: BTreeSet<_> = granted.chain(revoked.map(|it| it.0)).cloned().collect();
        places.into_iter().collect()
    }

    /// Holds new grants of paths back, and returns the links that lead to the present ones.
    pub(super) fn hold_grants(&self) -> (MutexGuard<'_, ()>, Vec<PathBuf>) {
        let (held, mounted) = (lock(&self.restoring), self.shared.mounted.lock());
        let links = mounted.paths.grants.iter().flat_map(|grant| grant.links());
        (held, links.cloned().collect())
    }

    /// Ends the sandbox, and puts the reason in its report.
    pub(super) fn end_because(&self, reason: &str, error: &Error) -> Error {
        const ENDED: &str = "the sandbox was ended";
        let message = match error.to_string() {
            whole if whole.starts_with(ENDED) => whole,
            cause => format!("{ENDED}, because {reason}: {cause}"),
        };
        lock(&self.shared.notes).push(message.clone());
        self.live().init().kill();
        Error::setup(message)
    }

    fn start_expirers(&self) -> Result<()> {
        let mut expirers = lock(&self.expirers);
        let lives: [fn(&Shared); 2] = [Shared::expire_paths, Shared::expire_hosts];
        for life in lives.into_iter().skip(expirers.len()) {
            let shared = Arc::clone(&self.shared);
            expirers.push(spawn(move || life(&shared)).cannot("time the grant")?);
        }
        Ok(())
    }
}

/// The thread takes none of the program's signals.
fn spawn(job: impl FnOnce() + Send + 'static) -> std::io::Result<JoinHandle<()>> {
    let _blocked = AllBlocked::new()?;
    thread::Builder::new().spawn(job)
}

/// Returns once the file system of `path` has answered. If it hangs, only a spare thread is lost.
fn await_file_system(path: &Path, wanted: Wanted) -> Result<()> {
    let (own, (answer, answered)) = (path.to_owned(), mpsc::channel());
    let look = move || _ = answer.send(fs::read_dir(own).is_ok_and(|mut it| it.next().is_some()));
    spawn(look).cannot(format_args!("look at {}", path.display()))?;
    while let Err(RecvTimeoutError::Timeout) = answered.recv_timeout(TICK) {
        wanted()?;
    }
    Ok(())
}

fn writes_host(grant: &Shown) -> bool {
    grant.writable && !grant.is_cow
}

fn not_granted(name: impl std::fmt::Display) -> Error {
    Error::invalid(format!(
        "{name} is not granted; \"hutch ps --json\" lists what is"
    ))
}

impl Drop for Access {
    fn drop(&mut self) {
        self.shared.mounted.close();
        self.shared.hosts.close();
        for expirer in lock(&self.expirers).drain(..) {
            let _ = expirer.join();
        }
    }
}

impl Shared {
    /// A revoke goes ahead even if this fails, which ends the sandbox.
    fn record_revoke(&self, target: impl AsRef<OsStr>, expired: bool) {
        let _ = self.live.journal().record(|| Event::Revoke {
            target: words::text(target),
            expired,
        });
    }

    fn fail_closed(&self, name: impl std::fmt::Display, error: &Error) -> Error {
        self.live.init().kill();
        Error::setup(format!(
            "the sandbox was ended, because revoking {name} failed: {error}"
        ))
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

    fn revoke_path(&self, state: &mut Mounted, index: usize, revoked: &mut Revoked) -> Result<()> {
        let own = state.paths.grants[index].shown.clone();
        let (source, dest) = (&own.source, &own.dest);
        state.revokes += 1;
        // Until the end, so that a command that waited starts in a folder that is still there.
        let closed = self.gate.close(SETTLING);
        let (ended, nested) = (state.paths.revoke(&self.live, &closed, index))
            .map_err(|error| self.fail_closed(source.display(), &error))?;
        revoked.ended.extend(ended);
        let writable = nested.iter().chain([&own]).filter(|it| writes_host(it));
        (state.once_writable).extend(writable.map(|it| (it.dest.clone(), state.revokes)));
        let cwd = self.live.cwd();
        if cwd.starts_with(dest)
            && !state
                .paths
                .grants
                .iter()
                .any(|it| cwd.starts_with(&it.shown.dest))
        {
            self.live.cwd_is_revoked.store(true, Relaxed);
            revoked.warnings.push(format!(
                "commands now start in {}",
                self.live.cwd().display()
            ));
        }
        let went_too = nested.iter().filter(|it| it.is_named);
        (went_too.clone()).for_each(|it| self.record_revoke(&it.source, false));
        revoked.warnings.extend(
            went_too.map(|it| format!("{} lay inside it, and is revoked too", it.source.display())),
        );
        let wider = state.paths.wider(source);
        revoked.warnings.extend(wider.map(|it| {
            format!(
                "it can still be reached through the grant of {}",
                it.source.display()
            )
        }));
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
        let next = |Mounted { paths, .. }: &Mounted| {
            let timed = paths.grants.iter().enumerate();
            (timed.filter_map(|(index, it)| Some((it.expires_at?, index))))
                // A covered grant gives nothing that the one above it does not, and goes after it.
                .filter(|&(_, index)| paths.obstacle(&self.live.sandbox, index).is_none())
                .min()
        };
        (self.mounted).watch(next, |state, index| {
            self.note(self.expire_path(state, index))
        });
    }

    fn expire_path(&self, state: &mut Mounted, index: usize) -> Result<Option<String>> {
        let (source, mut revoked) = (
            state.paths.grants[index].shown.source.clone(),
            Revoked::default(),
        );
        self.record_revoke(&source, true);
        self.revoke_path(state, index, &mut revoked)?;
        let ended: Vec<_> = revoked
            .ended
            .iter()
            .map(|it| format!("{:?} (pid {})", it.name, it.pid))
            .collect();
        let ended = (!ended.is_empty()).then(|| format!("which ended {}", ended.join(", ")));
        let effects: Vec<_> = ended.into_iter().chain(revoked.warnings).collect();
        let note = format!(
            "the grant of {} expired, {}",
            source.display(),
            effects.join("; ")
        );
        Ok((!effects.is_empty()).then_some(note))
    }
}
