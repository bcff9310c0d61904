//! The thread that receives a sandbox's held system calls, and passes each to its handler. It has
//! the workload's rights on files. A handler with slow work takes the call to a thread of its own.

mod caller;
pub(crate) mod denials;
pub(crate) mod deputy;
pub(crate) mod filter;
mod no_namespaces;
mod owners;
pub(crate) mod plan;
mod reads;
mod renames;
mod watch;

use std::{
    collections::VecDeque,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc,
    },
};

use isolate::sys::{
    self,
    fd::Passed,
    listener::{self, Call, Response},
    privileges,
};
use launch::{Cannot, Result, cause, lock, spawn_thread, supervisor::Init};
use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::prctl,
};

pub(crate) use self::reads::Reads;
use self::{
    caller::Caller,
    deputy::{Brief, Deputy},
    filter::Hold,
    no_namespaces::HostCalls,
    owners::Owners,
    plan::HeldCalls,
    renames::Renames,
    watch::{Launch, Recorder},
};
use crate::{events::bus::EventBus, helper::LastingProgram, no_namespaces::NoNamespaces};

/// With this many calls received, more are only taken as fast as they are answered.
const MAX_RECEIVED: usize = 1024;

pub(crate) struct Dispatcher {
    /// Locked while a handler is part way through a change to the sandbox's files.
    at_work: Arc<Mutex<()>>,
    /// `None` without an image.
    deputy: Option<Arc<Deputy>>,
    judges_creations: Arc<AtomicBool>,
}

impl Dispatcher {
    /// The thread ends when the sandbox and its resources have gone.
    #[inline(never)]
    pub(crate) fn start(
        calls: HeldCalls,
        init: &Init,
        no_namespaces: Option<&NoNamespaces>,
        reads: Option<Reads>,
        bus: &EventBus,
    ) -> Result<Self> {
        const ACTION: &str = "start the thread that answers held system calls";
        let (arrivals, identity) = (calls.arrivals, &init.plan.identity);
        let user = (identity.host_uid, identity.host_gid);
        let stand_in = identity.is_stand_in.then_some(user);
        let at_work = Arc::default();
        let no_namespaces = no_namespaces.map(HostCalls::new);
        let judges_creations = calls.image.as_ref().is_some_and(|it| it.judges_creations);
        let judges_creations = Arc::new(AtomicBool::new(judges_creations));
        let mut owners = None;
        if let Some(image) = calls.image {
            let brief = Brief {
                program: LastingProgram::find(
                    image.services.as_deref(),
                    "--image",
                    image.writes_host,
                ),
                own_mounts: image.own_mounts,
                init: init.pidfd().try_clone_to_owned().cannot(ACTION)?,
                is_stand_in: identity.is_stand_in,
                bus: bus.clone(),
                written: Mutex::default(),
                trouble: Mutex::default(),
            };
            owners = Some(Owners {
                deputy: Deputy::new(brief.into()).into(),
                root: user,
                profile: image.profile,
                judges_creations: Arc::clone(&judges_creations),
                is_audited: calls.denials.is_some(),
                queue: None,
            });
        }
        let deputy = owners.as_ref().map(|it| Arc::clone(&it.deputy));
        let handlers = Handlers {
            owners,
            routes: (calls.holds.iter())
                .flat_map(|&hold| hold.calls().map(move |(number, name)| (number, name, hold)))
                .collect(),
            no_namespaces: no_namespaces.transpose().cannot(ACTION)?,
            watch: (calls.denials).map(|denials| Recorder::new(bus.clone(), denials, &calls.holds)),
            reads,
            renames: Renames::new(user, Arc::clone(&at_work)),
        };
        let bus = bus.clone();
        let (report, readiness) = mpsc::channel();

        let serve = move || {
            // The sooner a call is received, the less likely a signal is to interrupt it.
            let _ = listener::ask_for_short_turns();
            let lowered = lower_rights(stand_in, handlers.owners.is_some());
            let _ = report.send(lowered);
            // If it fails later, its listeners close, and every held call fails with ENOSYS.
            if lowered.is_ok()
                && let Err(error) = handlers.serve(arrivals.as_fd()).cannot("receive them")
            {
                bus.failed("held_calls", error);
            }
        };
        spawn_thread(serve).cannot(ACTION)?;
        (readiness.recv().unwrap_or(Err(Errno::ECHILD))).cannot(ACTION)?;
        Ok(Self {
            at_work,
            deputy,
            judges_creations,
        })
    }

    /// Keeps an image's other users from owning anything in `folder` of the host. It must come
    /// before the sandbox can write there.
    pub(crate) fn expect_writes(&self, folder: &Path) {
        if let Some(deputy) = self.deputy.as_ref().filter(|it| !it.brief.is_stand_in) {
            let mut written = lock(&deputy.brief.written);
            if !written.iter().any(|it| it == folder) {
                written.push(folder.into());
            }
            self.judges_creations.store(true, SeqCst);
        }
    }

    /// Why calls have failed that the deputy should have made, if any have.
    pub(crate) fn trouble(&self) -> Option<String> {
        let error = lock(&self.deputy.as_ref()?.brief.trouble).take()?;
        Some(format!(
            "calls that concern the image's owners failed with EIO: {error}"
        ))
    }

    /// For when no process is left inside. It gives a warning, if there is cause for one.
    pub(crate) fn hand_back(&self) -> Option<String> {
        const STRAYS: &str = "that other users of the image had created in writable folders";
        match self.deputy.as_ref()?.dismiss() {
            Ok(0) => None,
            Ok(count) => Some(format!("made you the owner of the files {STRAYS}: {count}")),
            Err(error) => Some(format!("cannot look for files {STRAYS}: {}", cause(error))),
        }
    }

    /// Waits until no change to the files is half made, and holds back the next one. Work for a
    /// process that has ended stops early.
    pub(crate) fn pause(&self) -> MutexGuard<'_, ()> {
        lock(&self.at_work)
    }
}

/// Applies to the calling thread and to those that it starts. The effective user stays, because as
/// the owner of the sandbox's user namespace it may inspect the processes in there.
fn lower_rights(stand_in: Option<(u32, u32)>, has_deputy: bool) -> nix::Result<()> {
    if let Some(user) = stand_in {
        use_files_as(user)?;
    }
    match has_deputy {
        // The thread that starts the deputy takes them up again.
        true => privileges::use_capabilities(0),
        false => privileges::clear_capabilities(),
    }
}

fn use_files_as((uid, gid): (u32, u32)) -> nix::Result<()> {
    // A change of ids makes the whole process undumpable, and with it all that it forks.
    static DUMPABILITY: Mutex<()> = Mutex::new(());
    let _alone = lock(&DUMPABILITY);
    let was_dumpable = prctl::get_dumpable()?;
    privileges::clear_groups()?;
    privileges::use_files_as(uid, gid)?;
    prctl::set_dumpable(was_dumpable)
}

/// A call that waits for its answer, which any thread may give.
#[derive(Clone)]
struct Held {
    listener: Arc<OwnedFd>,
    call: Call,
    name: &'static str,
    /// `None` without an image, and in the deputy itself.
    deputy: Option<Arc<Deputy>>,
}

impl Held {
    fn caller(&self) -> Caller<'_> {
        Caller(self)
    }

    fn arguments(&self) -> [u64; 6] {
        self.call.data.args
    }

    /// Fails once the caller has gone. Until then, all that was read about it was really its own.
    fn confirm(&self) -> nix::Result<()> {
        listener::confirm(self.listener.as_fd(), &self.call)
    }

    fn answer(self, answer: Response) {
        // It only fails when the caller has been killed.
        let _ = listener::answer(self.listener.as_fd(), &self.call, answer);
    }
}

struct Handlers {
    /// Each held call's number and name, and why it is held.
    routes: Vec<(u32, &'static str, Hold)>,
    no_namespaces: Option<HostCalls>,
    /// In an image, it sees each call before the other handlers.
    owners: Option<Owners>,
    reads: Option<Reads>,
    renames: Renames,
    /// Sees each call first, for the audit log.
    watch: Option<Recorder>,
}

/// A command whose calls are held.
struct Listening {
    listener: Arc<OwnedFd>,
    launch: Option<Arc<Launch>>,
    /// What must stay open for as long.
    _kept: Passed,
}

impl Handlers {
    fn serve(mut self, arrivals: BorrowedFd) -> nix::Result<()> {
        let mut commands: Vec<Listening> = Vec::new();
        // A signal interrupts a call until it is received, so all are received before any work.
        let mut received = VecDeque::new();
        loop {
            let sources = commands.iter().map(|it| it.listener.as_fd());
            let mut sources: Vec<_> = (sources.chain([arrivals]))
                .map(|fd| PollFd::new(fd, PollFlags::POLLIN))
                .collect();
            let patience = match received.is_empty() {
                true => PollTimeout::NONE,
                false => PollTimeout::ZERO,
            };
            match poll(&mut sources, patience) {
                Err(Errno::EINTR) => continue,
                result => result?,
            };
            let heard = |fd: &PollFd| fd.revents().unwrap_or(PollFlags::POLLERR);
            let mut events = Vec::from_iter(sources.iter().map(heard)).into_iter();
            let waiting = received.len();
            commands.retain(|command| match events.next() {
                Some(events) if events.contains(PollFlags::POLLIN) => {
                    // It only fails when the caller has been interrupted or killed.
                    if let Ok(call) = listener::receive(command.listener.as_fd()) {
                        let (listener, launch) = (command.listener.clone(), command.launch.clone());
                        received.push_back((listener, launch, call));
                    }
                    true
                }
                events => !events.is_some_and(|events| events.contains(PollFlags::POLLHUP)),
            });
            if events.any(|events| !events.is_empty()) {
                match sys::fd::receive(arrivals, &mut [0]) {
                    Ok((0, _)) => return Ok(()),
                    Ok((_, fds)) => commands.extend(self.admit(fds)),
                    // That command has lost its listener and fails. The others go on.
                    Err(Errno::EMFILE) => {}
                    Err(errno) => return Err(errno),
                }
            }
            // Callers that are killed while they wait could fill the queue for ever.
            if (received.len() == waiting || waiting >= MAX_RECEIVED)
                && let Some((listener, launch, call)) = received.pop_front()
            {
                self.dispatch(listener, launch.as_deref(), call);
            }
        }
    }

    fn admit(&self, mut fds: Passed) -> Option<Listening> {
        let (listener, image) = (fds[0].take()?, fds[1].take()?);
        // An older kernel is only slower.
        let _ = listener::wake_in_step(listener.as_fd());
        Some(Listening {
            listener: listener.into(),
            launch: (self.watch.as_ref()).and_then(|_| Launch::read(image).map(Arc::new)),
            _kept: fds,
        })
    }

    fn dispatch(&mut self, listener: Arc<OwnedFd>, launch: Option<&Launch>, call: Call) {
        let number = call.data.nr as u32;
        let route = self.routes.iter().find(|route| route.0 == number);
        let held = Held {
            listener,
            call,
            name: route.map_or("", |route| route.1),
            deputy: self.owners.as_ref().map(|it| Arc::clone(&it.deputy)),
        };
        if let Some(errno) = self.watch.as_mut().and_then(|it| it.see(&held, launch)) {
            return held.answer(Response::Deny(errno));
        }
        let unclaimed = match &mut self.owners {
            Some(owners) => owners.handle(held),
            None => Some(held),
        };
        let Some(held) = unclaimed else { return };
        match (route.map(|route| route.2), &self.no_namespaces) {
            (Some(Hold::NoNamespaces), Some(no_namespaces)) => no_namespaces.handle(held),
            (Some(Hold::Renames), _) => self.renames.handle(held),
            (Some(Hold::Opens), _) => match &mut self.reads {
                Some(reads) => reads.handle(held),
                None => held.answer(Response::Proceed),
            },
            (Some(Hold::Execs | Hold::Changes | Hold::SetIds | Hold::Creations), _) => {
                held.answer(Response::Proceed)
            }
            _ => held.answer(Response::Return(Err(Errno::ENOSYS))),
        }
    }
}

/// A path that leads to the open file and no further, even if that is a link.
fn by_descriptor(fd: BorrowedFd) -> PathBuf {
    format!("/proc/thread-self/fd/{}", fd.as_raw_fd()).into()
}
