//! The order in which init isolates itself. Every command inherits the result.

use std::{
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{
        OnceLock,
        atomic::{
            AtomicBool,
            Ordering::{Acquire, Release},
        },
    },
};

use nix::{
    errno::Errno,
    fcntl::{OFlag, open},
    sched::{CloneFlags, unshare},
    sys::{
        prctl,
        socket::{AddressFamily, SockFlag, SockType, socket},
        stat::Mode,
    },
    unistd::{sethostname, write},
};

use crate::{
    HOSTNAME, Request, Setup, Stage,
    failure::{During, Result},
    image_root, root,
    sys::{
        self,
        cores::{Cores, Pinned},
        privileges,
        process::Stack,
    },
};

/// It is static because a large stack frame is probed page by page, and each of those page faults
/// shows in the launch time.
static BUILDERS_STACK: Stack<{ 64 * 1024 }> = Stack::new();

/// Those of root in an image: CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID, SETUID and
/// NET_BIND_SERVICE. They only reach what belongs to the sandbox's own ids.
const ROOTS_CAPABILITIES: u32 = 1 | 1 << 1 | 1 << 3 | 1 << 4 | 1 << 5 | 1 << 6 | 1 << 7 | 1 << 10;

/// `meanwhile` is for work that needs no protection in place. It runs in the root builder.
/// init comes out of this pinned to its core, where the host allows that.
pub(crate) fn isolate<'a, T>(
    setup: &Setup,
    channel: BorrowedFd,
    cores: Option<&'a Cores>,
    meanwhile: impl Fn() -> Result<T>,
) -> Result<(T, Option<Pinned<'a>>)> {
    // The root and the network namespace each take about a third of a launch, so a root builder
    // that shares init's memory, descriptors and root makes the one while init makes the other.
    //
    // They share errno too, so when both fail at once, one can read the other's cause. init goes on
    // after a failure to steer between cores, and the builder after a cover's entry proves to be
    // gone. So while both run, errno may only choose a message or another try, and never excuse a
    // failure: the builder looks entries up without it, and this count, which ends on EINVAL, comes
    // first.
    let capabilities = privileges::capability_count().during(Stage::Privileges)?;
    let (network, builder_is_user) = (OnceLock::new(), AtomicBool::new(false));
    // Whoever has the smaller share raises the loopback interface.
    let has_grants = (setup.steps.iter()).any(|it| it.action.trees().next().is_some());
    // The builder is about to cover it.
    let hosts_proc = setup.image.map(|_| root::locate(root::SITE)).transpose();
    let hosts_proc = hosts_proc.during(Stage::Root)?;
    let build = || {
        let layers = setup
            .image
            .map(|it| open(&*it.folder, OFlag::O_PATH, Mode::empty()))
            .transpose();
        let layers = layers.during(Stage::Layers)?;
        // Files can only be created by a mapped user.
        await_id_maps(channel).during(Stage::Channel)?;
        become_user(setup).during(Stage::Identity)?;
        builder_is_user.store(true, Release);
        make_root(setup, layers)?;
        let prepared = meanwhile()?;
        if !has_grants {
            let socket: &Result<OwnedFd> = network.wait();
            raise_loopback(socket)?;
        }
        Ok(prepared)
    };
    let mut built = MaybeUninit::uninit();
    let mut job = || _ = built.write(build());
    let shared = libc::CLONE_FILES | libc::CLONE_FS;
    // SAFETY: the job only makes system calls, signals are blocked, the stack serves nothing else,
    // and the job is only touched once it has been reaped.
    let builder = unsafe { sys::process::share_memory(shared, &BUILDERS_STACK, &mut job) };
    let builder = builder.during(Stage::Process)?;
    cores.inspect(|cores| cores.send_elsewhere(builder));
    let socket = network.get_or_init(|| make_namespaces(&setup.cgroup.entrances));
    let raised = if has_grants {
        raise_loopback(socket)
    } else {
        Ok(())
    };
    let raised = raised.and_then(|()| match hosts_proc {
        Some(proc) if socket.is_ok() => {
            image_root::open_low_ports(&proc).during(Stage::Network)?;
            image_root::wipe_command_line(&proc).during(Stage::CommandLine)
        }
        _ => Ok(()),
    });
    let is_made = socket.is_ok() && raised.is_ok();
    // This needs the id maps, and the builder's change of user could undo it by making the shared
    // memory dumpable. On a busy host the builder may not be that far, and then it is done last.
    let confine = || confine_init(setup, capabilities);
    let confined = (is_made && builder_is_user.load(Acquire)).then(confine);
    // From here on one thing follows another, which is quickest on the core that is awake.
    let pinned = cores.and_then(Cores::pin);
    if let (Some(pinned), None) = (pinned, &confined) {
        // The builder's core is busy or slow to wake, and ours is about to be free.
        pinned.fetch(builder);
    }
    let Ok(Some((_, wait_status))) = sys::process::reap(Some(builder), true) else {
        // The builder may still be using this frame.
        sys::process::exit(1)
    };
    if wait_status != 0 {
        return Err(Errno::ECHILD).during(Stage::Process);
    }
    // SAFETY: the builder only exits with 0 after its job has returned.
    let prepared = unsafe { built.assume_init() }?;
    raised?;
    confined.unwrap_or_else(confine)?;
    if let Some(ruleset) = &setup.ruleset {
        sys::landlock::enforce(ruleset.fd.as_fd()).during(Stage::Landlock)?;
    }
    Ok((prepared, pinned))
}

fn confine_init(setup: &Setup, capabilities: usize) -> Result<()> {
    // A signal that the caller ignores would stay ignored across exec.
    sys::signal::reset_dispositions().during(Stage::Session)?;
    become_user(setup).during(Stage::Identity)?;
    let kept = setup.image.map_or(0, |_| ROOTS_CAPABILITIES);
    drop_privileges(capabilities, kept).during(Stage::Privileges)?;
    match setup.inits_filter {
        Some(filter) => privileges::install_filter(filter).during(Stage::Seccomp),
        None => Ok(()),
    }
}

fn make_root(setup: &Setup, layers: Option<OwnedFd>) -> Result<()> {
    root::build(setup, layers)?;
    match setup.is_template {
        true => skip_low_pids().during(Stage::Pids)?,
        false => forbid_user_namespaces().during(Stage::UserNamespaces)?,
    }
    if setup.image.is_some() {
        image_root::lock_kernel_settings().during(Stage::Root)?;
    }
    root::enter(setup).during(Stage::Pivot)
}

fn make_namespaces(task_files: &[BorrowedFd]) -> Result<OwnedFd> {
    // The cgroup namespace is rooted where we stand, so joining comes first.
    for file in task_files {
        write(file, b"0").during(Stage::Cgroup)?;
    }
    let rest = CloneFlags::CLONE_NEWNET
        | CloneFlags::CLONE_NEWCGROUP
        | CloneFlags::CLONE_NEWUTS
        | CloneFlags::CLONE_NEWIPC;
    unshare(rest).during(Stage::Namespaces)?;
    sethostname(HOSTNAME).during(Stage::Namespaces)?;
    let (family, kind) = (AddressFamily::Unix, SockType::Datagram);
    socket(family, kind, SockFlag::SOCK_CLOEXEC, None).during(Stage::Network)
}

fn drop_privileges(capabilities: usize, kept: u32) -> nix::Result<()> {
    // init's memory is a copy of the caller's. This puts it out of reach of ptrace and /proc.
    prctl::set_dumpable(false)?;
    privileges::narrow_bounding_set(capabilities, kept)?;
    privileges::set_capabilities(kept)?;
    prctl::set_no_new_privs()
}

/// Capabilities survive this, because nobody stops being root of the sandbox's namespace.
pub(crate) fn become_user(setup: &Setup) -> nix::Result<()> {
    if setup.clears_groups {
        privileges::clear_groups()?;
    }
    privileges::become_user(setup.user_id(), setup.user_id())
}

fn await_id_maps(channel: BorrowedFd) -> nix::Result<()> {
    match Request::receive(channel)? {
        Some((Request::Proceed, _)) => Ok(()),
        _ => Err(Errno::EPIPE),
    }
}

/// This holds without seccomp too, and raising it again takes a capability.
fn forbid_user_namespaces() -> nix::Result<()> {
    let path = c"proc/sys/user/max_user_namespaces";
    let limit = open(path, OFlag::O_WRONLY, Mode::empty())?;
    write(limit, b"0").map(drop)
}

/// OpenSSL, `tempfile` and others reseed when their pid has changed. So a template must not have
/// one of the low numbers that its forks get in their own namespaces.
fn skip_low_pids() -> nix::Result<()> {
    let path = c"proc/sys/kernel/ns_last_pid";
    let last = open(path, OFlag::O_WRONLY, Mode::empty())?;
    write(last, b"30000").map(drop)
}

/// Any socket leads to the new network's interfaces.
fn raise_loopback(socket: &Result<OwnedFd>) -> Result<()> {
    let socket = socket.as_ref().map_err(|failure| *failure)?;
    sys::net::raise_loopback(socket.as_fd()).during(Stage::Network)
}
