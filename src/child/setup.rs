//! The order in which init isolates itself. Every command inherits the result.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::{
    errno::Errno,
    fcntl::{OFlag, open},
    sched::{CloneFlags, setns, unshare},
    sys::{
        prctl,
        socket::{AddressFamily, SockFlag, SockType, socket},
        stat::Mode,
    },
    unistd::{sethostname, setsid, write},
};

use super::{
    Request, STACK, Stage,
    failure::{During, Result},
    root,
};
use crate::{
    plan::{HOSTNAME, Plan, USER_ID},
    sys::{self, privileges},
};

pub(super) fn isolate(plan: &Plan, channel: BorrowedFd, task_files: &[BorrowedFd]) -> Result<()> {
    with_new_network(|| {
        // No signal from the caller's terminal arrives here, and none is ignored by inheritance.
        setsid().during(Stage::Session)?;
        sys::signal::reset_dispositions().during(Stage::Session)?;

        // The cgroup namespace is rooted where we stand, so joining comes first.
        for file in task_files {
            write(file, b"0").during(Stage::Cgroup)?;
        }
        unshare(CloneFlags::CLONE_NEWCGROUP).during(Stage::Namespaces)?;
        sethostname(HOSTNAME).during(Stage::Namespaces)?;
        privileges::clear_bounding_set().during(Stage::Privileges)?;

        // Files can only be created by a mapped user. Capabilities survive the change of uid,
        // because no uid is root in this namespace.
        await_id_maps(channel).during(Stage::Channel)?;
        if plan.identity.is_stand_in {
            privileges::clear_groups().during(Stage::Identity)?;
        }
        privileges::become_user(USER_ID, USER_ID).during(Stage::Identity)?;

        root::build(plan)?;
        root::enter().during(Stage::Pivot)?;
        forbid_user_namespaces().during(Stage::UserNamespaces)
    })?;

    // init's memory is a copy of the caller's. This puts it out of reach of ptrace and /proc.
    prctl::set_dumpable(false).during(Stage::Privileges)?;
    privileges::clear_capabilities().during(Stage::Privileges)?;
    prctl::set_no_new_privs().during(Stage::Privileges)?;
    match &plan.ruleset {
        Some(ruleset) => sys::landlock::enforce(ruleset.as_fd()).during(Stage::Landlock),
        None => Ok(()),
    }
}

/// Joins a new network namespace. Making one is the slowest step of a launch, so a helper does
/// it on another core while `meanwhile` runs.
fn with_new_network(meanwhile: impl FnOnce() -> Result<()>) -> Result<()> {
    let mut made = Err(Errno::ECHILD);
    let mut job = || made = make_network();
    // SAFETY: the job only makes system calls, signals are blocked, and the helper is reaped
    // before the job or the stack is touched. The two share errno, but neither sets it unless
    // it fails, apart from the last call in `clear_bounding_set`; a failure is fatal either way.
    let helper = unsafe { sys::process::share_memory(libc::CLONE_FILES, &STACK, &mut job) };
    let helper = helper.during(Stage::Process)?;
    let outcome = meanwhile();
    if sys::process::reap(Some(helper), true).is_err() {
        sys::process::exit(1);
    }
    outcome?;
    made.and_then(|network| setns(network, CloneFlags::CLONE_NEWNET))
        .during(Stage::Network)
}

fn make_network() -> nix::Result<OwnedFd> {
    unshare(CloneFlags::CLONE_NEWNET)?;
    let socket = socket(
        AddressFamily::Unix,
        SockType::Datagram,
        SockFlag::SOCK_CLOEXEC,
        None,
    )?;
    sys::net::raise_loopback(socket.as_fd())?;
    sys::net::namespace_of(socket.as_fd())
}

fn await_id_maps(channel: BorrowedFd) -> nix::Result<()> {
    match Request::receive(channel)? {
        Some((Request::Proceed, _)) => Ok(()),
        _ => Err(Errno::EPIPE),
    }
}

/// This holds without seccomp too, and raising it again takes a capability.
fn forbid_user_namespaces() -> nix::Result<()> {
    let limit = open(
        c"/proc/sys/user/max_user_namespaces",
        OFlag::O_WRONLY,
        Mode::empty(),
    )?;
    write(limit, b"0").map(drop)
}
