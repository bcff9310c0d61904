//! Keeps the masks and guards in force while the host and the sandbox change the granted folders.
//! A thread looks again whenever a mount has gone, and at intervals. Each command and cell also
//! has a look before it and after it.
//!
//! inotify would be quicker, but closing an instance takes longer than a whole launch, and a pool
//! would use up the few that a user may have.

mod activity;
mod authors;
mod checkouts;
mod covers;
mod file_grants;
mod planted;

use std::{
    fs::File,
    io::{self, PipeReader, PipeWriter, Write},
    mem::take,
    os::fd::AsFd,
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex, MutexGuard, OnceLock, Weak,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use isolate::{step::Step, sys::signal::AllBlocked};
use launch::{
    error::{Cannot, Error, Result},
    mutex::lock,
    supervisor::init::{ENDED, Init},
    waiting::{Source, has_passed, readable, wait_for},
};
use nix::poll::PollFlags;

use self::{
    activity::{Activity, Window},
    authors::Authors,
    checkouts::Checkouts,
    covers::Tree,
};
use super::{Drafts, Finder, Guarded, Guards, announce};
use crate::{
    git::portable::{self, Portable},
    shown::Shown,
};

/// A pause lasts at least so long, and so many times as long as the work before it.
const PACE: (Duration, u32) = (Duration::from_millis(20), 30);
/// The same while no command or cell runs.
const IDLE_PACE: (Duration, u32) = (Duration::from_millis(100), 500);
/// The most notes that wait for a client to fetch them.
const MAX_NOTES: usize = 100;

pub(crate) struct Guardian {
    /// Taken before `tree`. A revoke takes only that, and so never waits for a search.
    books: Mutex<Books>,
    tree: Mutex<Tree>,
    attended: Mutex<Vec<Work>>,
    is_needed: AtomicBool,
    /// Empty before the start and after the stop. Even a weak handle keeps a run from leaving early.
    init: Mutex<Weak<Init>>,
    /// A byte wakes the thread, and the pipe's end stops it.
    thread: Mutex<Option<(PipeWriter, JoinHandle<PipeReader>)>>,
    notes: Mutex<Vec<String>>,
    fault: OnceLock<String>,
}

struct Books {
    finder: Finder,
    authors: Authors,
    drafts: Drafts,
    checkouts: Checkouts,
    has_git_settings: bool,
    /// All that the last search found, whoever made it.
    guards: Guards,
    /// What the processes had done before the last look.
    activity: Activity,
    is_closed: bool,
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
    guardian: &'a Guardian,
    init: &'a Init,
    work: Option<Work>,
}

/// A later grant that has been searched, and is about to be mounted.
pub(crate) struct Admission<'a> {
    guardian: &'a Arc<Guardian>,
    books: MutexGuard<'a, Books>,
    guards: Guards,
    git: Option<Portable>,
    pub(crate) warnings: Vec<String>,
}

/// Tells when the sandbox's mounts change, and when the first look is due in any case.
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
enum Occasion {
    Meanwhile,
    AfterWork,
    /// Every process has gone.
    Last,
}

impl Guardian {
    /// It must come before the sandbox's first process.
    pub(crate) fn new(guarded: Guarded, has_mounts: bool) -> Self {
        let Guarded {
            finder,
            grants,
            places,
            guards,
            covers,
            drafts,
            git,
        } = guarded;
        let mut checkouts = Checkouts::default();
        checkouts.welcome(&guards, &grants, if has_mounts { &grants } else { &[] });
        let mut authors = Authors::new(has_mounts);
        authors.welcome(&guards, &grants, &grants, &finder);
        Self {
            is_needed: (!guards.found.is_empty() || grants.iter().any(|it| it.is_named)).into(),
            tree: Tree::new(grants, places, (guards.clone(), covers), &finder).into(),
            books: Mutex::new(Books {
                finder,
                authors,
                drafts,
                checkouts,
                has_git_settings: git.is_some(),
                guards,
                activity: Activity::default(),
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
    /// work, so there the caller waits on the result, and then calls `keep_watch`.
    pub(crate) fn start(
        self: &Arc<Self>,
        init: &Arc<Init>,
        has_own_command: bool,
    ) -> Result<Option<Standby>> {
        *lock(&self.init) = Arc::downgrade(init);
        if !has_own_command {
            return self.keep_watch().map(|()| None);
        }
        lock(&self.attended).push(Work {
            parent: Some(init.pid().as_raw()),
            is_busy: true,
        });
        Ok(self.is_needed().then(|| Standby::of(init)))
    }

    pub(crate) fn keep_watch(self: &Arc<Self>) -> Result<()> {
        let mut thread = lock(&self.thread);
        let init = lock(&self.init).upgrade();
        let Some(init) = init.filter(|_| self.is_needed() && thread.is_none()) else {
            return Ok(());
        };
        let own = Arc::clone(self);
        let spawn = || {
            let (_blocked, (bell, ringer)) = (AllBlocked::new()?, io::pipe()?);
            let watch = move || {
                let _ = own.heed(&init, own.watch(&init, &bell));
                // It stays open until the join, so that ringing never raises SIGPIPE.
                bell
            };
            io::Result::Ok((ringer, thread::Builder::new().spawn(watch)?))
        };
        *thread = Some(spawn().cannot("watch the granted folders")?);
        Ok(())
    }

    fn watch(&self, init: &Init, mut bell: &PipeReader) -> Result<()> {
        let is_busy = || lock(&self.attended).iter().any(|it| it.is_busy);
        let rest = |cost: Duration| {
            let (least, times) = if is_busy() { PACE } else { IDLE_PACE };
            Instant::now() + least.max(cost * times)
        };
        let timed = |work: &dyn Fn() -> Result<()>| {
            let began = activity::own_cpu_time();
            work().map(|()| activity::own_cpu_time() - began)
        };
        let (mounts, mut costs) = (Standby::of(init), [Duration::ZERO; 2]);
        // Under a running command, the first turn is due already.
        let first = if is_busy() {
            Instant::now()
        } else {
            rest(Duration::ZERO)
        };
        let [mut mend_at, mut look_at] = [first; 2];
        loop {
            let sources = [Some(readable(bell.as_fd())), mounts.changes()];
            let [rung, has_changed] = wait_for(sources, Some(mend_at.min(look_at)))?;
            if rung {
                if io::Read::read(&mut bell, &mut [0; 64]).unwrap_or(0) == 0 {
                    return Ok(());
                }
                (mend_at, look_at) = (mend_at.min(rest(costs[0])), look_at.min(rest(costs[1])));
            }
            if has_changed || has_passed(Some(mend_at)) {
                costs[0] = timed(&|| self.mend(init))?;
                mend_at = rest(costs[0]);
            }
            if has_changed || has_passed(Some(look_at)) {
                costs[1] = timed(&|| self.look(init, Occasion::Meanwhile))?;
                look_at = rest(costs[1]);
            }
        }
    }

    /// Puts back what the host's changes have taken off, without a search.
    fn mend(&self, init: &Init) -> Result<()> {
        lock(&self.tree).mend(init)
    }

    fn look(&self, init: &Init, occasion: Occasion) -> Result<()> {
        let mut books = lock(&self.books);
        match books.is_closed {
            true => Ok(()),
            false => self.look_with(&mut books, init, occasion),
        }
    }

    fn look_with(&self, books: &mut Books, init: &Init, occasion: Occasion) -> Result<()> {
        let (grants, settled) = {
            let tree = lock(&self.tree);
            let (released, is_evicted) = &tree.released;
            (
                [tree.grants(), released.clone()].concat(),
                if *is_evicted { released.len() } else { 0 },
            )
        };
        let occasion = if settled > 0 && occasion == Occasion::Meanwhile {
            Occasion::AfterWork
        } else {
            occasion
        };
        let can_write = grants.iter().any(Shown::writes_host);
        let sample = || {
            let attended = lock(&self.attended).clone();
            match occasion {
                _ if !can_write => Activity::default(),
                Occasion::Last => Activity::gone(&attended),
                _ => Activity::of(init, &attended),
            }
        };
        let before = sample();
        if occasion != Occasion::Meanwhile && can_write {
            (books.finder).follow_gitlinks(&books.guards, books.authors.began);
        }
        let is_due = occasion != Occasion::Meanwhile && books.authors.has_unfinished_business();
        let (mut notes, mut has_lost_ignore_file) = (Vec::new(), false);
        // A setting that is taken out no longer leads to the files that it named.
        for _ in 0..4 {
            if !(books.finder.is_stale() || is_due) {
                break;
            }
            let was_whole = books.finder.cut_short().is_none();
            books.guards = books.finder.find(&grants, &[])?;
            notes.extend(books.finder.cut_short().filter(|_| was_whole));
            let window = Window::between(&books.activity, &sample());
            let mut sorted = (books.authors).sort(&books.guards, &grants, &books.finder, &window);
            if books
                .authors
                .vet_configs(&books.guards, &grants, &mut notes)?
            {
                continue;
            }
            let has_ended = occasion != Occasion::Meanwhile;
            books.authors.undo_plants(&grants, has_ended, &mut notes)?;
            if occasion != Occasion::Last {
                if init.plan.has_namespaces {
                    books.drafts.adopt(&mut sorted.hosts, &grants, &grants);
                }
                sorted.hosts.has_set_aside = !notes.is_empty();
                notes.extend(announce(sorted.new_secrets.iter(), &grants));
                let is_news = !sorted.new_secrets.is_empty() || has_lost_ignore_file;
                notes.extend(sorted.hosts.unignored(&grants).filter(|_| is_news));
                let mut tree = lock(&self.tree);
                tree.want(init, sorted.hosts)?;
                // Then each repository's own list must name the masks.
                if tree.ignored.is_none() && take(&mut books.finder.has_ignore_file) {
                    has_lost_ignore_file = true;
                    books.finder.unsettle();
                    continue;
                }
            }
            break;
        }
        books
            .authors
            .remember(Window::between(&books.activity, &before));
        books.activity = before;
        // After the vetting, so that a draft shows what the config has kept.
        (books.drafts).merge(&grants, occasion != Occasion::Meanwhile, &mut notes);
        if occasion != Occasion::Meanwhile {
            books.checkouts.compare(&mut notes);
            notes.extend(books.authors.name_own_secrets());
        }
        if settled > 0 {
            lock(&self.tree).released.0.drain(..settled);
            books.finder.unsettle();
        }
        let mut kept = lock(&self.notes);
        let room = MAX_NOTES.saturating_sub(kept.len());
        kept.extend(notes.into_iter().take(room));
        Ok(())
    }

    /// A protection that can't be kept up ends the sandbox.
    fn heed<T>(&self, init: &Init, result: Result<T>) -> Result<T> {
        match result {
            Err(error) if error.to_string() != ENDED && !init.has_exited() => {
                let fault = self
                    .fault
                    .get_or_init(|| format!("the sandbox was ended: {error}"));
                init.kill();
                Err(Error::setup(fault.clone()))
            }
            result => result,
        }
    }

    /// Brings every mask up to date, before `work` begins.
    pub(crate) fn attend<'a>(&'a self, init: &'a Init, work: Work) -> Result<Attended<'a>> {
        if self.is_needed() {
            lock(&self.tree).refuse_replaced_folders()?;
            let looked = self.look(init, Occasion::Meanwhile);
            self.heed(init, looked.and_then(|()| self.mend(init)))?;
        }
        lock(&self.attended).push(work);
        if let Some((ringer, _)) = lock(&self.thread).as_mut().filter(|_| work.is_busy) {
            let _ = ringer.write(&[0]);
        }
        Ok(Attended {
            guardian: self,
            init,
            work: Some(work),
        })
    }

    pub(crate) fn admit(
        self: &Arc<Self>,
        init: &Init,
        new: &Shown,
        log: Option<PathBuf>,
    ) -> Result<Admission<'_>> {
        let mut books = lock(&self.books);
        if self.is_needed() {
            // What the sandbox has planted so far must not pass for a part of the new grant.
            self.heed(init, self.look_with(&mut books, init, Occasion::AfterWork))?;
        }
        Guards::prepare_for(new)?;
        books.finder.log = log;
        let new = std::slice::from_ref(new);
        let grants = [&lock(&self.tree).grants(), new].concat();
        let git = (!books.has_git_settings).then(|| books.finder.carry_git(new, &init.plan.home));
        books.finder.is_stale();
        let guards = books.finder.find(&grants, new);
        // The grant may yet be refused.
        books.finder.unsettle();
        let mut guards = guards?;
        books.drafts.adopt(&mut guards, &grants, new);
        let warnings = books.finder.cut_short().into_iter();
        Ok(Admission {
            warnings: (warnings.chain(announce(guards.secrets(new), new))).collect(),
            guardian: self,
            books,
            guards,
            git: git.flatten(),
        })
    }

    /// Stops guarding the grant at `dest` and those mounted on it. Returns its mount's id, if that
    /// may differ from the first.
    pub(crate) fn release(&self, dest: &Path) -> Option<u64> {
        lock(&self.tree).remove(dest)
    }

    /// No process holds a released grant any more.
    pub(crate) fn note_eviction(&self) {
        lock(&self.tree).released.1 = true;
    }

    /// `swap` mounts all at and below `place` anew, with the covers of the launch.
    pub(crate) fn while_swapping(
        &self,
        init: &Init,
        place: &Path,
        swap: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let mut tree = lock(&self.tree);
        swap().and_then(|()| tree.renew(init, place))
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
        if let Some((ringer, thread)) = thread {
            drop(ringer);
            let _ = thread.join();
        }
        lock(&self.tree).close();
    }

    /// The look after the sandbox's last process. `is_sure` says that it has been reaped.
    pub(crate) fn close(&self, init: &Init, is_sure: bool) {
        self.stop();
        let mut books = lock(&self.books);
        if self.is_needed()
            && !books.is_closed
            && lock(&self.tree).has_written()
            && let Err(error) = self.look_with(&mut books, init, Occasion::Last)
        {
            (self.fault).get_or_init(|| format!("cannot check what the sandbox has left: {error}"));
        }
        books.is_closed = is_sure;
        books.drafts = Drafts::default();
    }
}

impl Attended<'_> {
    /// Sets aside what the work has planted.
    pub(crate) fn end(&mut self) {
        let (Some(work), guardian) = (self.work.take(), self.guardian) else {
            return;
        };
        if guardian.is_needed() {
            // The sandbox's end tells of a failure.
            let _ = guardian.heed(self.init, guardian.look(self.init, Occasion::AfterWork));
        }
        let mut attended = lock(&guardian.attended);
        let index = attended.iter().position(|it| *it == work);
        index.map(|index| attended.remove(index));
    }
}

impl Drop for Attended<'_> {
    fn drop(&mut self) {
        self.end();
    }
}

impl Admission<'_> {
    /// The covers of `new` beside the `others`, with paths relative to it.
    pub(crate) fn steps(&self, new: &Shown, others: &[Shown]) -> Result<Vec<Step>> {
        self.guards.steps_for(new, others)
    }

    /// `new` has been mounted at `place`, with its steps.
    pub(crate) fn commit(
        mut self,
        init: &Init,
        new: &Shown,
        place: PathBuf,
        id: u64,
    ) -> Result<()> {
        let (guardian, books) = (self.guardian, &mut *self.books);
        let mut tree = lock(&guardian.tree);
        let grants = [tree.grants(), vec![new.clone()]].concat();
        let new = &grants[grants.len() - 1..];
        let hosts = (books.authors).welcome(&self.guards, &grants, new, &books.finder);
        books.checkouts.welcome(&hosts, &grants, new);
        books.has_git_settings |= self.git.is_some();
        let mut is_carried = true;
        for (name, text) in self.git.iter().flat_map(|it| &it.files) {
            is_carried &= guardian.heed(init, tree.add_git_file(init, name, text))?;
        }
        if !is_carried && books.finder.has_ignore_file {
            lock(&guardian.notes).push(format!(
                "git inside lacks your settings, as ~/{} in the sandbox can't be written",
                portable::FOLDER
            ));
        }
        guardian.is_needed.store(true, SeqCst);
        let added = tree.add(init, &new[0], (place, id), hosts);
        drop(tree);
        guardian.heed(init, added.and_then(|()| guardian.keep_watch()))
    }
}
