//! The order in which init isolates itself. Every command inherits the result.

use std::os::fd::{AsFd, BorrowedFd};

use nix::{
    errno::Errno,
    fcntl::{OFlag, open},
    sched::{CloneFlags, unshare},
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
    // The root and the network namespace each take about a third of a launch, so they are
    // built at the same time.
    side_by_side(
        || {
            // Files can only be created by a mapped user.
            await_id_maps(channel).during(Stage::Channel)?;
            become_user(plan).during(Stage::Identity)?;
            root::build(plan)?;
            root::enter().during(Stage::Pivot)?;
            forbid_user_namespaces().during(Stage::UserNamespaces)
        },
        || {
            // The cgroup namespace is rooted where we stand, so joining comes first.
            for file in task_files {
                write(file, b"0").during(Stage::Cgroup)?;
            }
            unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWCGROUP)
                .during(Stage::Namespaces)?;
            raise_loopback().during(Stage::Network)?;
            sethostname(HOSTNAME).during(Stage::Namespaces)?;
            // No signal from the caller's terminal arrives here, and none stays ignored.
            setsid().during(Stage::Session)?;
            sys::signal::reset_dispositions().during(Stage::Session)?;
            privileges::clear_bounding_set().during(Stage::Privileges)
        },
    )?;

    become_user(plan).during(Stage::Identity)?;
    // init's memory is a copy of the caller's. This puts it out of reach of ptrace and /proc.
    prctl::set_dumpable(false).during(Stage::Privileges)?;
    privileges::clear_capabilities().during(Stage::Privileges)?;
    prctl::set_no_new_privs().during(Stage::Privileges)?;
    match &plan.ruleset {
        Some(ruleset) => sys::landlock::enforce(ruleset.as_fd()).during(Stage::Landlock),
        None => Ok(()),
    }
}

/// Runs `there` in a helper that shares init's memory, descriptors and root, while `here` runs.
fn side_by_side(there: impl Fn() -> Result<()>, here: impl FnOnce() -> Result<()>) -> Result<()> {
    let mut helpers_result = Err(Errno::ECHILD).during(Stage::Process);
    let mut job = || helpers_result = there();
    let flags = libc::CLONE_FILES | libc::CLONE_FS;
    // SAFETY: the job only makes system calls, signals are blocked, and the helper is reaped
    // before the job or the stack is touched. The two share errno, so one's failure can be given
    // the other's cause; it can't be taken for a success.
    let helper = unsafe { sys::process::share_memory(flags, &STACK, &mut job) };
    let helper = helper.during(Stage::Process)?;
    let own_result = here();
    if sys::process::reap(Some(helper), true).is_err() {
        sys::process::exit(1);
    }
    own_result.and(helpers_result)
}

/// Capabilities survive this, because no uid is root in the sandbox's namespace.
fn become_user(plan: &Plan) -> nix::Result<()> {
    if plan.identity.is_stand_in {
        privileges::clear_groups()?;
    }
    privileges::become_user(USER_ID, USER_ID)
}

fn raise_loopback() -> nix::Result<()> {
    let socket = socket(
        AddressFamily::Unix,
        SockType::Datagram,
        SockFlag::SOCK_CLOEXEC,
        None,
    )?;
    sys::net::raise_loopback(socket.as_fd())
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
