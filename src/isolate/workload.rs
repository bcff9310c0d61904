//! The command's own process, from its clone to its exec.

use std::{
    convert::Infallible,
    io::IsTerminal,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use nix::{
    errno::Errno,
    fcntl::{OFlag, open},
    sys::{
        prctl,
        resource::{Resource, getrlimit, setrlimit},
        stat::Mode,
    },
    unistd::{chdir, fchown, getpid, setpgid, setsid, tcsetpgrp},
};

use crate::{
    Listener, Notice, Request, Setup, Stage,
    failure::{During, Result},
    parent::Command,
    sys::{self, cores::Pinned, fd::Passed, image::Image, process::Stack},
};

/// The command's stack until it is executed.
static STACK: Stack<{ 64 * 1024 }> = Stack::new();

/// A command that is ready to start.
pub(crate) struct Workload {
    image: Image,
    /// What `image` was mapped from.
    file: OwnedFd,
    fds: Passed,
    on_terminal: bool,
    pub(crate) held: bool,
}

impl Workload {
    /// `None` if the supervisor has no command for us.
    pub(crate) fn receive(channel: BorrowedFd) -> Result<Option<Self>> {
        loop {
            match Request::receive(channel).during(Stage::Channel)? {
                Some((Request::Terminal, _)) => send_terminal(channel).during(Stage::Terminal)?,
                Some((Request::Start { on_terminal, held }, mut fds)) => {
                    // The other descriptors become the command's.
                    let file = fds[0].take().ok_or(Errno::EPROTO).during(Stage::Channel)?;
                    let image = Image::map(file.as_fd()).during(Stage::Channel)?;
                    return Ok(Some(Self {
                        image,
                        file,
                        fds,
                        on_terminal,
                        held,
                    }));
                }
                Some((Request::Idle, _)) => return Ok(None),
                _ => return Err(Errno::EPIPE).during(Stage::Channel),
            }
        }
    }

    fn terminal(&self) -> Option<BorrowedFd<'_>> {
        self.fds[1]
            .as_ref()
            .filter(|_| self.on_terminal)
            .map(AsFd::as_fd)
    }

    pub(crate) fn start(self, setup: &Setup, pinned: Option<Pinned>) -> Result<Command> {
        // We lead the session and the command is a job in it. The kernel ignores Ctrl-Z for a
        // job whose parent is in another session.
        if let Some(terminal) = self.terminal() {
            setsid()
                .and_then(|_| sys::terminal::take_control(terminal))
                .during(Stage::Terminal)?;
        }
        // The failure comes back through memory, so a filter needs to allow nothing but execve.
        let mut failure = None;
        let mut job = || failure = become_command(setup, &self, pinned).err();
        let flags = libc::CLONE_VFORK | libc::SIGCHLD;
        // SAFETY: the job only makes system calls, it unblocks signals only with their default
        // actions in place, and CLONE_VFORK holds init until the job has executed or exited.
        let pid = unsafe { sys::process::share_memory(flags, &STACK, &mut job) };
        let pid = pid.during(Stage::Process)?;
        let on_terminal = self.on_terminal;
        failure.map_or(Ok(Command { pid, on_terminal }), Err)
    }
}

/// The terminal comes from the sandbox's own `/dev/pts`, so that programs can find its name.
fn send_terminal(channel: BorrowedFd) -> nix::Result<()> {
    let flags = OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
    let master = open(c"/dev/ptmx", flags, Mode::empty())?;
    Notice::Terminal.send(channel, &[master.as_fd()])
}

fn become_command(
    setup: &Setup,
    workload: &Workload,
    pinned: Option<Pinned>,
) -> Result<Infallible> {
    pinned
        .map_or(Ok(()), Pinned::release)
        .during(Stage::Cores)?;
    let Workload { image, fds, .. } = workload;
    match workload.terminal() {
        Some(terminal) => setpgid(getpid(), getpid()).and_then(|()| tcsetpgrp(terminal, getpid())),
        None => setsid().map(drop),
    }
    .during(Stage::Session)?;
    if let Some(&uid @ 1..) = image.ids().first() {
        // Any terminal here is the sandbox's own, and programs open theirs anew.
        let mut terminals = fds.iter().flatten().filter(|it| it.is_terminal());
        (terminals.try_for_each(|it| fchown(it, Some(uid.into()), None)))
            .during(Stage::Terminal)?;
    }
    let kept = setup
        .scratch
        .map(|_| crate::reaper::confine(setup))
        .transpose()?;
    if let Some(listener) = &setup.listener {
        hold_calls(listener, workload.file.as_fd(), kept)?;
    }
    if let Some(ceiling) = setup.ceiling {
        sys::privileges::install_filter(ceiling).during(Stage::Seccomp)?;
    }
    // SAFETY: this process has its own descriptor table, and drops nothing before exec.
    unsafe { sys::fd::renumber(fds) }.during(Stage::Streams)?;
    chdir(image.working_folder()).during(Stage::WorkingFolder)?;
    if let [uid, gid, groups @ ..] = image.ids() {
        (sys::privileges::set_groups(groups))
            .and_then(|()| sys::privileges::become_user(*uid, *gid))
            // That leaves it to the host's settings whether init's memory can be traced.
            .and_then(|()| prctl::set_dumpable(false))
            .during(Stage::User)?;
    }
    // At exactly 1 the kernel also withholds a dump from the host's crash handler.
    lower(Resource::RLIMIT_CORE, 1).during(Stage::Rlimits)?;
    if let Some(tasks) = setup.task_rlimit {
        lower(Resource::RLIMIT_NPROC, tasks).during(Stage::Rlimits)?;
    }
    sys::signal::unblock_all().during(Stage::Session)?;
    // The supervisor can't look into this process, so it can't tell the misses of its search.
    let is_seen = setup.listener.as_ref().is_some_and(|it| it.sees_execs);
    let missing = if is_seen { image.misses() } else { 0 };
    if let Some(filter) = setup.commands_filter {
        sys::privileges::install_filter(filter).during(Stage::Seccomp)?;
    }
    Err(image.execute(missing)).during(Stage::Execute)
}

/// This must come before any profile, which refuses listeners. The supervisor holds `kept` open.
fn hold_calls(calls: &Listener, image: BorrowedFd, kept: Option<OwnedFd>) -> Result<()> {
    let listener = sys::listener::install(calls.filter).during(Stage::Listener)?;
    let fds: &[_] = match &kept {
        Some(kept) => &[listener.as_fd(), image, kept.as_fd()],
        None => &[listener.as_fd(), image],
    };
    sys::fd::send(calls.channel, b"L", fds).during(Stage::Listener)?;
    Ok(())
}

fn lower(resource: Resource, limit: u64) -> nix::Result<()> {
    let limit = limit.min(getrlimit(resource)?.1);
    setrlimit(resource, limit, limit)
}
