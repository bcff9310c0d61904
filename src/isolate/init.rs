//! PID 1 of a sandbox: it starts the command or exec parents, and reaps. When it exits, the
//! kernel ends every other process, so it exits as soon as the supervisor is gone.

use std::{
    ffi::CStr,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::atomic::Ordering::Relaxed,
};

use nix::{
    errno::Errno,
    fcntl::{OFlag, open},
    poll::poll,
    sys::{
        resource::{UsageWho, getrusage},
        signalfd::SignalFd,
        stat::Mode,
        statfs::statfs,
    },
    unistd::{Pid, write},
};

use crate::{
    Ending, Notice, Request, Setup, Stage, Target, exec_parent,
    failure::{During, Result},
    overlay,
    parent::{self, Command, Turn},
    processes,
    step::{Action, Step},
    sys::{self, cores::Pinned},
    workload::Workload,
};

/// How long init stays on the core where the command started. One that ends sooner wakes it there.
const STAY_MILLISECONDS: u8 = 10;

const ALL_NAMESPACES: [&CStr; 8] = [
    c"/proc/self/ns/user",
    c"/proc/self/ns/pid",
    c"/proc/self/ns/mnt",
    c"/proc/self/ns/net",
    c"/proc/self/ns/ipc",
    c"/proc/self/ns/uts",
    c"/proc/self/ns/cgroup",
    c"/proc",
];

pub(crate) struct Ready {
    children: SignalFd,
    workload: Option<Workload>,
}

pub(crate) fn prepare(channel: BorrowedFd) -> Result<Ready> {
    Ok(Ready {
        children: parent::watch_children()?,
        workload: Workload::receive(channel)?,
    })
}

pub(crate) fn serve(
    setup: &Setup,
    channel: BorrowedFd,
    prepared: Ready,
    pinned: Option<Pinned>,
) -> Result<()> {
    let Ready { children, workload } = prepared;
    if workload.as_ref().is_some_and(|workload| workload.held) {
        loop {
            match Request::receive(channel).during(Stage::Channel)? {
                Some((Request::Namespaces, [Some(asker), ..])) => send_namespaces(asker.as_fd()),
                Some((Request::Proceed, _)) => break,
                _ => return Ok(()),
            }
        }
    }
    let mut command = workload
        .map(|workload| workload.start(setup, pinned))
        .transpose()?;
    Notice::Started
        .send(channel, overlay::homes().as_slice())
        .during(Stage::Channel)?;
    if let Some(pinned) = pinned {
        // Whatever ends this wait, the loop below sees it too.
        let _ = poll(&mut parent::sources(channel, &children), STAY_MILLISECONDS);
        pinned.release().during(Stage::Cores)?;
    }

    // An adopted command ends as an exec parent's does, and the sandbox goes on.
    let (mut wait_status, mut adopter) = (None, None::<OwnedFd>);
    loop {
        match parent::next_turn(channel, &children, command)? {
            Turn::Exited { wait_status, .. } if adopter.is_some() => {
                let ended = Notice::Ended(Ending {
                    largest_process: largest_process(),
                    ..Ending::of(wait_status)
                });
                (adopter.take()).inspect(|it| _ = ended.send(it.as_fd(), &[]));
                command = None;
            }
            Turn::Exited {
                wait_status: status,
                lingers,
            } => {
                (command, wait_status) = (None, Some(status));
                if !lingers {
                    break;
                }
                Notice::LeftRunning
                    .send(channel, &[])
                    .during(Stage::Channel)?;
            }
            Turn::Alone if wait_status.is_some() => break,
            Turn::Asked(Request::Finish, _) => break,
            Turn::Asked(Request::Gauges, _) => {
                send_gauges(setup, channel).during(Stage::Channel)?
            }
            Turn::Asked(Request::Signal(signal, Target::Everything), _) => {
                processes::signal_all(setup, signal)
            }
            Turn::Asked(Request::ExecParent, [Some(its_channel), ..]) => {
                exec_parent::spawn(setup, its_channel, channel, &children)
            }
            Turn::Asked(Request::Namespaces, [Some(asker), ..]) => send_namespaces(asker.as_fd()),
            Turn::Asked(Request::AllNamespaces, [Some(asker), ..]) => {
                send_opened(asker.as_fd(), ALL_NAMESPACES)
            }
            Turn::Asked(Request::Adopt(pid), [Some(asker), ..]) if command.is_none() => {
                let (pid, on_terminal) = (Pid::from_raw(pid), false);
                if sys::process::has_child(Some(pid)) {
                    let _ = Notice::Started.send(asker.as_fd(), &[]);
                    (command, adopter) = (Some(Command { pid, on_terminal }), Some(asker));
                }
            }
            Turn::Asked(Request::MountId(step), [Some(asker), ..]) => {
                let step = setup.steps.get(step);
                if let Some(tree) = step.and_then(|it| it.action.trees().next()) {
                    let _ = Notice::Mounted(tree.mount_id.load(Relaxed)).send(asker.as_fd(), &[]);
                }
            }
            Turn::Asked(..) | Turn::Alone => {}
            Turn::Abandoned => return Ok(()),
        }
    }

    processes::end_all(setup, |pid, status| {
        if adopter.is_none() && command.is_some_and(|command| command.pid == pid) {
            wait_status.get_or_insert(status);
        }
    });
    drop(adopter);
    let new_entries = |(folder, planned)| visible_entries(folder).saturating_sub(planned);
    let ending = Ending {
        dropped_entries: setup.disposable_cwd.map_or(0, new_entries),
        scratch_is_full: setup.has_disk_limit && scratch_is_full(),
        largest_process: setup.reports_memory.then(largest_process).unwrap_or(0),
        ..Ending::of(wait_status.unwrap_or(libc::SIGKILL))
    };
    for exit in &setup.cgroup.exits {
        write(exit, b"0").during(Stage::Cgroup)?;
    }
    Notice::Ended(ending)
        .send(channel, &[])
        .during(Stage::Channel)?;
    // Exiting keeps a core busy, so it waits until the supervisor has finished.
    while let Ok(Some(_)) = Request::receive(channel) {}
    Ok(())
}

fn send_namespaces(asker: BorrowedFd) {
    let [user, _, mount, net, ..] = ALL_NAMESPACES;
    send_opened(asker, [user, mount, net]);
}

/// init is out of ptrace's reach, so not even the supervisor can open its namespaces by itself.
fn send_opened<const N: usize>(asker: BorrowedFd, paths: [&CStr; N]) {
    let opened = paths.map(|path| open(path, OFlag::O_CLOEXEC, Mode::empty()));
    let _ = match opened.iter().find_map(|it| it.as_ref().err()) {
        Some(&errno) => Notice::Failed(Stage::Namespaces.failed()(errno)).send(asker, &[]),
        None => {
            let fds = (opened.each_ref()).map(|it| it.as_ref().map_or(asker, AsFd::as_fd));
            Notice::Namespaces.send(asker, &fds)
        }
    };
}

/// A table of `/proc/sysvipc` shows the namespace of whoever opened it.
fn send_gauges(setup: &Setup, channel: BorrowedFd) -> nix::Result<()> {
    if !setup.has_namespaces() {
        return Notice::Gauges.send(channel, &[]);
    }
    let flags = OFlag::O_PATH | OFlag::O_CLOEXEC;
    let folder = uncovered_scratch(setup).unwrap_or(c"/proc");
    let scratch = open(folder, flags, Mode::empty())?;
    let scratch = overlay::homes().unwrap_or(scratch.as_fd());
    let tables = [
        c"/proc/sysvipc/shm",
        c"/proc/sysvipc/msg",
        c"/proc/sysvipc/sem",
    ];
    match tables.map(|path| open(path, OFlag::O_CLOEXEC, Mode::empty())) {
        [Ok(shm), Ok(msg), Ok(sem)] => {
            Notice::Gauges.send(channel, &[scratch, shm.as_fd(), msg.as_fd(), sem.as_fd()])
        }
        // The kernel has no such IPC.
        [Err(Errno::ENOENT), ..] => Notice::Gauges.send(channel, &[scratch]),
        [Err(errno), ..] | [_, Err(errno), _] | [.., Err(errno)] => Err(errno),
    }
}

/// A scratch folder that no grant has taken the place of. Without one, nothing can be stored.
fn uncovered_scratch<'a>(setup: &Setup<'a>) -> Option<&'a CStr> {
    let is_scratch = |step: &&Step| match &step.action {
        Action::Bind(source) => !source.to_bytes().starts_with(b"/"),
        _ => false,
    };
    let is_uncovered = |scratch: &&Step| {
        let mut grants = (setup.steps.iter()).filter(|step| step.action.trees().next().is_some());
        let rest = |grant: &Step| scratch.path.to_bytes().strip_prefix(grant.path.to_bytes());
        !grants.any(|grant| matches!(rest(grant), Some([] | [b'/', ..])))
    };
    let found = setup.steps.iter().filter(is_scratch).find(is_uncovered);
    found.map(|step| &*step.path)
}

/// A command's peak is at least init's, whose memory it shared until it was executed.
pub(crate) fn largest_process() -> u64 {
    let peak = |who| getrusage(who).map_or(0, |usage| usage.max_rss() as u64 * 1024);
    let largest = peak(UsageWho::RUSAGE_CHILDREN);
    if largest > peak(UsageWho::RUSAGE_SELF) {
        largest
    } else {
        0
    }
}

/// Caches and settings start with a dot, and nobody misses those.
fn visible_entries(folder: &CStr) -> u64 {
    let mut count = 0;
    let _ = sys::folder::each_name(folder, |name| count += u64::from(!name.starts_with(b".")));
    count
}

fn scratch_is_full() -> bool {
    statfs(c"/dev/shm").is_ok_and(|space| {
        space.blocks() > 0 && (space.blocks_free() == 0 || space.files_free() == 0)
    })
}
