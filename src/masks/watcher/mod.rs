//! Keeps the masks and guards in force while the host and the sandbox change the granted folders.
//! A thread scans again whenever a mount has gone, and at intervals. Each command and cell also
//! has a scan before it and after it.
//!
//! inotify would be quicker, but closing an instance takes longer than a whole launch, and a pool
//! would use up the few that a user may have.

mod activity;
mod authors;
mod checkouts;
mod covers;
mod file_grants;
mod later_grants;
mod planted;
mod reopened;

use std::{
    fs::File,
    io::{self, PipeReader, PipeWriter, Write},
    mem::take,
    os::fd::AsFd,
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex, OnceLock, Weak,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread::JoinHandle,
    time::{Duration, Instant},
};

use launch::{
    Cannot, Error, Result, Source, has_passed, lock,
    plan::Granted,
    readable, spawn_thread,
    supervisor::{ENDED, Init},
    wait_for,
};
use nix::poll::PollFlags;

use self::{
    activity::{Counters, Window},
    authors::Authors,
    checkouts::Checkouts,
    covers::GrantMounts,
};
use super::{Drafts, Finder, Guarded, Guards, announce};

/// A pause lasts at least so long, and so many times as long as the work before it.
const PACE: (Duration, u32) = (Duration::from_millis(20), 30);
/// The same while no command or cell runs.
const IDLE_PACE: (Duration, u32) = (Duration::from_millis(100), 500);
/// The most notes that wait for a client to fetch them.
const MAX_NOTES: usize = 100;

pub(crate) struct MaskWatcher {
    /// Taken before `mounts`. A revoke takes only that, and so never waits for a search.
    state: Mutex<ScanState>,
    mounts: Mutex<GrantMounts>,
    attended: Mutex<Vec<Work>>,
    is_needed: AtomicBool,
    /// Empty before the start and after the stop. Even a weak handle keeps a run from leaving
    /// early.
    init: Mutex<Weak<Init>>,
    /// A byte wakes the thread, and the pipe's end stops it.
    thread: Mutex<Option<(PipeWriter, JoinHandle<PipeReader>)>>,
    notes: Mutex<Vec<String>>,
    fault: OnceLock<String>,
}

struct ScanState {
    finder: Finder,
    authors: Authors,
    drafts: Drafts,
    checkouts: Checkouts,
    has_git_settings: bool,
    /// All that the last search found, whoever made it.
    guards: Guards,
    /// What the processes had done before the last scan.
    activity: Counters,
    is_closed: bool,
}

impl ScanState {
    /// The next search checks them against what the host had set before.
    fn doubt_new_configs(&mut self) {
        let superseded = self.authors.superseded.drain(..).rev();
        self.authors.configs.extend(superseded);
        self.finder.invalidate();
    }
}

/// A command or a cell that is under way.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Work {
    /// The process that will reap it. A cell has none.
    pub(crate) parent: Option<i32>,
    /// False for a client's helper, which only waits between its requests.
    pub(crate) is_busy: bool,
}

/// Dropping it says that the work has ended.
pub(crate) struct Attended<'a> {
    mask_watcher: &'a MaskWatcher,
    init: &'a Init,
    work: Option<Work>,
}

/// Tells when the sandbox's mounts change, and when the first scan is due in any case.
pub(crate) struct Standby {
    /// Where /proc hides it, the intervals must do.
    table: Option<File>,
    pub(crate) until: Instant,
}

impl Standby {
    fn of(init: &Init) -> Self {
        let open = || File::open(format!("/proc/{}/mountinfo", init.pid())).ok();
        Self {
            table: init.plan.has_namespaces.then(open).flatten(),
            until: Instant::now() + PACE.0,
        }
    }

    pub(crate) fn changes(&self) -> Option<Source<'_>> {
        Some((self.table.as_ref()?.as_fd(), PollFlags::POLLPRI))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Trigger {
    Meanwhile,
    AfterWork,
    /// Every process has gone.
    Last,
}

impl MaskWatcher {
    /// It must come before the sandbox's first process.
    pub(crate) fn new(guarded: Guarded, has_mounts: bool) -> Self {
        let (finder, grants, guards) = (&guarded.finder, &guarded.grants, &guarded.guards);
        let mut checkouts = Checkouts::default();
        checkouts.add_grants(guards, grants, if has_mounts { grants } else { &[] });
        let mut authors = Authors::new(has_mounts);
        authors.add_grants(guards, grants, grants, finder);
        let can_show_guard = !guards.found.is_empty() && !finder.views(grants).is_empty();
        Self {
            is_needed: (can_show_guard || grants.iter().any(|it| it.is_named)).into(),
            mounts: GrantMounts::new(&guarded).into(),
            state: Mutex::new(ScanState {
                finder: guarded.finder,
                authors,
                drafts: guarded.drafts,
                checkouts,
                has_git_settings: guarded.git.is_some(),
                guards: guarded.guards,
                activity: Counters::default(),
                is_closed: false,
            }),
            attended: Mutex::default(),
            init: Mutex::default(),
            thread: Mutex::default(),
            notes: Mutex::default(),
            fault: OnceLock::new(),
        }
    }

    pub(crate) fn is_needed(&self) -> bool {
        self.is_needed.load(SeqCst)
    }

    /// Call it once the sandbox is set up. A run's command may end before a thread would have any
    /// work, so there the caller waits on the result, and then calls `start_thread`.
    pub(crate) fn start(
        self: &Arc<Self>,
        init: &Arc<Init>,
        has_own_command: bool,
    ) -> Result<Option<Standby>> {
        *lock(&self.init) = Arc::downgrade(init);
        if !has_own_command {
            return self.start_thread().map(|()| None);
        }
        lock(&self.attended).push(Work {
            parent: Some(init.pid().as_raw()),
            is_busy: true,
        });
        Ok(self.is_needed().then(|| Standby::of(init)))
    }

    pub(crate) fn start_thread(self: &Arc<Self>) -> Result<()> {
        let mut thread = lock(&self.thread);
        let init = lock(&self.init).upgrade();
        let Some(init) = init.filter(|_| self.is_needed() && thread.is_none()) else {
            return Ok(());
        };
        let own = Arc::clone(self);
        let spawn = || {
            let (wakes, waker) = io::pipe()?;
            let watch = move || {
                let _ = own.end_on_error(&init, own.watch(&init, &wakes));
                // It stays open until the join, so that a wake-up never raises SIGPIPE.
                wakes
            };
            io::Result::Ok((waker, spawn_thread(watch)?))
        };
        *thread = Some(spawn().cannot("watch the granted folders")?);
        Ok(())
    }

    fn watch(&self, init: &Init, mut wakes: &PipeReader) -> Result<()> {
        let is_busy = || lock(&self.attended).iter().any(|it| it.is_busy);
        let rest = |cost: Duration| {
            let (least, times) = if is_busy() { PACE } else { IDLE_PACE };
            Instant::now() + least.max(cost * times)
        };
        let timed = |work: &dyn Fn() -> Result<()>| {
            let began = activity::own_cpu_time();
            work().map(|()| activity::own_cpu_time() - began)
        };
        let (standby, mut costs) = (Standby::of(init), [Duration::ZERO; 2]);
        // Under a running command, the first turn is due already.
        let first = is_busy().then(Instant::now);
        let [mut remount_at, mut scan_at] = [first.unwrap_or_else(|| rest(Duration::ZERO)); 2];
        loop {
            let sources = [Some(readable(wakes.as_fd())), standby.changes()];
            let [woken, has_changed] = wait_for(sources, Some(remount_at.min(scan_at)))?;
            if woken {
                if io::Read::read(&mut wakes, &mut [0; 64]).unwrap_or(0) == 0 {
                    return Ok(());
                }
                (remount_at, scan_at) =
                    (remount_at.min(rest(costs[0])), scan_at.min(rest(costs[1])));
            }
            if has_changed || has_passed(Some(remount_at)) {
                costs[0] = timed(&|| self.remount(init))?;
                remount_at = rest(costs[0]);
            }
            if has_changed || has_passed(Some(scan_at)) {
                costs[1] = timed(&|| self.scan(init, Trigger::Meanwhile))?;
                scan_at = rest(costs[1]);
            }
        }
    }

    /// Puts back what the host's changes have taken off, without a search.
    fn remount(&self, init: &Init) -> Result<()> {
        lock(&self.mounts).remount(init)
    }

    fn scan(&self, init: &Init, trigger: Trigger) -> Result<()> {
        let mut state = lock(&self.state);
        match state.is_closed {
            true => Ok(()),
            false => self.scan_with(&mut state, init, trigger),
        }
    }

    /// The sandbox's end can cut a scan short, and no later one would tell of what it has done.
    fn scan_with(&self, state: &mut ScanState, init: &Init, trigger: Trigger) -> Result<()> {
        let mut notes = Vec::new();
        state.authors.superseded.clear();
        let result = self.scan_noting(state, init, trigger, &mut notes);
        // A scan that stopped early has not covered them.
        if trigger != Trigger::Last && !state.authors.superseded.is_empty() {
            state.doubt_new_configs();
        }
        let mut kept = lock(&self.notes);
        let room = MAX_NOTES.saturating_sub(kept.len());
        kept.extend(notes.into_iter().take(room));
        result
    }

    fn scan_noting(
        &self,
        state: &mut ScanState,
        init: &Init,
        trigger: Trigger,
        notes: &mut Vec<String>,
    ) -> Result<()> {
        let mounts = lock(&self.mounts);
        let grants = [mounts.grants(), mounts.released.clone()].concat();
        let settled = match mounts.is_evicted {
            true => mounts.released.len(),
            false => 0,
        };
        drop(mounts);
        let has_ended = trigger != Trigger::Meanwhile || settled > 0;
        let can_write = grants.iter().any(Granted::writes_host);
        let sample = |last: &Counters| {
            let attended = lock(&self.attended).clone();
            match trigger {
                _ if !can_write => Counters::default(),
                Trigger::Last => Counters::gone(&attended),
                _ => Counters::of(init, &attended, last),
            }
        };
        let before = sample(&state.activity);
        let window_now = |then: &Counters| Window::between(then, &sample(&before));
        if has_ended && can_write {
            (state.finder).follow_gitlinks(&state.guards, state.authors.began);
        }
        let is_last = trigger == Trigger::Last;
        let is_due = has_ended && state.authors.has_pending_work()
            || is_last && !state.finder.closed.is_empty();
        let mut reopened = reopened::Reopened::default();
        let mut has_lost_ignore_file = false;
        // A setting that is taken out no longer leads to the files that it named.
        for _ in 0..4 {
            if !(state.finder.is_stale() || is_due) {
                break;
            }
            let was_whole = state.finder.cut_short().is_none();
            state.guards = state.finder.find(&grants, &[])?;
            let mut window = window_now(&state.activity);
            if is_last && let Some(all) = reopened.search(&mut state.finder, &grants)? {
                // What shows only now may have been made at any time.
                (state.guards, window.has_run) = (all, true);
            }
            notes.extend(state.finder.cut_short().filter(|_| was_whole));
            let (authors, guards) = (&mut state.authors, &state.guards);
            let (mut hosts, new_secrets) = authors.sort(guards, &grants, &state.finder, &window);
            if authors.check_configs(guards, &grants, notes)? {
                continue;
            }
            authors.undo_plants(&grants, has_ended, notes)?;
            if !is_last {
                if init.plan.has_namespaces {
                    state.drafts.adopt(&mut hosts, &grants, &grants);
                }
                hosts.has_set_aside = !notes.is_empty();
                notes.extend(announce(new_secrets.iter(), &grants));
                let is_news = !new_secrets.is_empty() || has_lost_ignore_file;
                notes.extend(hosts.unignored(&grants).filter(|_| is_news));
                let mut mounts = lock(&self.mounts);
                mounts.want(init, hosts)?;
                // A process that woke before a new config's cover was on may have written to it.
                if !state.authors.superseded.is_empty() && window_now(&state.activity).has_run {
                    state.doubt_new_configs();
                    continue;
                }
                state.authors.superseded.clear();
                // Then each repository's own list must name the masks.
                if mounts.ignored.is_none() && take(&mut state.finder.has_ignore_file) {
                    has_lost_ignore_file = true;
                    state.finder.invalidate();
                    continue;
                }
            }
            break;
        }
        let window = Window::between(&state.activity, &before);
        state.authors.remember(window);
        state.activity = before;
        // After the check, so that a draft shows what the config has kept.
        state.drafts.merge(&grants, has_ended, notes);
        if has_ended {
            state.checkouts.compare(notes);
            notes.extend(state.authors.name_own_secrets());
        }
        if settled > 0 {
            lock(&self.mounts).released.drain(..settled);
            state.finder.invalidate();
        }
        Ok(())
    }

    /// A protection that can't be kept up ends the sandbox.
    fn end_on_error<T>(&self, init: &Init, result: Result<T>) -> Result<T> {
        match result {
            Err(error) if error.to_string() != ENDED && !init.has_exited() => {
                let fault = (self.fault).get_or_init(|| format!("the sandbox was ended: {error}"));
                init.kill();
                Err(Error::setup(fault.clone()))
            }
            result => result,
        }
    }

    /// Brings every mask up to date, before `work` begins.
    pub(crate) fn attend<'a>(&'a self, init: &'a Init, work: Work) -> Result<Attended<'a>> {
        if self.is_needed() {
            lock(&self.mounts).refuse_replaced_folders()?;
            let scanned = self.scan(init, Trigger::Meanwhile);
            self.end_on_error(init, scanned.and_then(|()| self.remount(init)))?;
        }
        lock(&self.attended).push(work);
        if let Some((waker, _)) = lock(&self.thread).as_mut().filter(|_| work.is_busy) {
            let _ = waker.write(&[0]);
        }
        Ok(Attended {
            mask_watcher: self,
            init,
            work: Some(work),
        })
    }

    /// Stops guarding the grant at `dest` and those mounted on it. Returns its mount's id, if that
    /// may differ from the first.
    pub(crate) fn release(&self, dest: &Path) -> Option<u64> {
        lock(&self.mounts).remove(dest)
    }

    /// What has been written of the caller's git settings, and of the masks, since the launch.
    pub(crate) fn git_files(&self) -> Vec<PathBuf> {
        lock(&self.mounts).git_files.clone()
    }

    /// No process holds a released grant any more.
    pub(crate) fn note_eviction(&self) {
        lock(&self.mounts).is_evicted = true;
    }

    /// `swap` mounts all at and below `place` anew, with the covers of the launch.
    pub(crate) fn while_swapping(
        &self,
        init: &Init,
        place: &Path,
        swap: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let mut mounts = lock(&self.mounts);
        swap().and_then(|()| mounts.renew(init, place))
    }

    pub(crate) fn take_notes(&self) -> Vec<String> {
        take(&mut lock(&self.notes))
    }

    /// Why it has ended the sandbox, if it has.
    pub(crate) fn fault(&self) -> Option<String> {
        self.fault.get().cloned()
    }

    /// Ends the thread, and lets go of the sandbox's mounts.
    pub(crate) fn stop(&self) {
        *lock(&self.init) = Weak::new();
        let thread = lock(&self.thread).take();
        if let Some((waker, thread)) = thread {
            drop(waker);
            let _ = thread.join();
        }
        lock(&self.mounts).close();
    }

    /// The scan after the sandbox's last process. `is_sure` says that it has been reaped.
    pub(crate) fn close(&self, init: &Init, is_sure: bool) {
        self.stop();
        let mut state = lock(&self.state);
        if self.is_needed()
            && !state.is_closed
            && lock(&self.mounts).has_written()
            && let Err(error) = self.scan_with(&mut state, init, Trigger::Last)
        {
            (self.fault).get_or_init(|| format!("cannot check what the sandbox has left: {error}"));
        }
        state.is_closed = is_sure;
        state.drafts = Drafts::default();
    }
}

impl Attended<'_> {
    /// Sets aside what the work has planted.
    pub(crate) fn end(&mut self) {
        let (Some(work), mask_watcher) = (self.work.take(), self.mask_watcher) else {
            return;
        };
        if mask_watcher.is_needed() {
            // The sandbox's end tells of a failure.
            let scanned = mask_watcher.scan(self.init, Trigger::AfterWork);
            let _ = mask_watcher.end_on_error(self.init, scanned);
        }
        let mut attended = lock(&mask_watcher.attended);
        let index = attended.iter().position(|it| *it == work);
        index.map(|index| attended.remove(index));
    }
}

impl Drop for Attended<'_> {
    fn drop(&mut self) {
        self.end();
    }
}
