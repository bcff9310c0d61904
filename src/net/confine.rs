//! Takes from the relay all that it does not need. It parses the sandbox's bytes and holds its
//! secrets, so whoever takes it over must gain no file, program or process of the caller's.

use std::{
    collections::BTreeMap,
    fs::File,
    os::fd::AsFd,
    path::{Path, PathBuf},
};

use isolate::sys::{self, privileges};
use launch::{Cannot, Error, Result, ruleset};
use libc::c_long;
use nix::{
    sys::{
        prctl,
        resource::{Resource, getrlimit, setrlimit},
    },
    unistd::geteuid,
};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use super::wire::RelaySetup;

/// Half of it is the stacks of the most threads, which are mostly untouched.
const MEMORY: u64 = 2 << 30;
const NOBODY: u32 = 65534;
const READ_FILE: u64 = 1 << 2;
/// The resolver reads these again when they change.
const RESOLVER_FILES: [&str; 3] = ["/etc/resolv.conf", "/etc/hosts", "/etc/nsswitch.conf"];

pub(super) fn confine(setup: &RelaySetup) -> Result<()> {
    let readable = readable();
    let lower = || {
        let memory = getrlimit(Resource::RLIMIT_DATA)?.0.min(MEMORY);
        setrlimit(Resource::RLIMIT_DATA, memory, memory)?;
        if geteuid().is_root() {
            // Root owns the secrets in /etc. Where there is no other user, it is an ordinary one.
            let _ = privileges::clear_groups().and(privileges::use_files_as(NOBODY, NOBODY));
        }
        privileges::clear_capabilities()?;
        prctl::set_dumpable(false)?;
        prctl::set_no_new_privs()
    };
    lower().cannot("confine the network relay")?;
    for (layer, is_needed) in [
        (allow_reading(&readable), setup.needs_landlock),
        (filter(), setup.needs_seccomp),
    ] {
        layer.or_else(|error| if is_needed { Err(error) } else { Ok(()) })?;
    }
    Ok(())
}

/// A rule sits on an inode, and a change of network replaces these files. So their folders get one.
fn readable() -> Vec<File> {
    let real = RESOLVER_FILES.map(|it| Path::new(it).canonicalize());
    let places = real.into_iter().flatten().map(|file| match file.parent() {
        Some(folder) if folder.starts_with("/run") && folder != Path::new("/run") => folder.into(),
        _ => file,
    });
    (places.chain([PathBuf::from("/etc")]).flat_map(File::open)).collect()
}

fn allow_reading(places: &[File]) -> Result<()> {
    let rules = ruleset::with_namespaces()?.fd;
    (places.iter())
        .try_for_each(|it| sys::landlock::allow(rules.as_fd(), it.as_fd(), READ_FILE))
        .and_then(|()| sys::landlock::enforce(rules.as_fd()))
        .cannot("put the network relay under Landlock")
}

const CALLS: &[c_long] = {
    use libc::*;
    &[
        // Memory, threads and time
        SYS_brk,
        SYS_munmap,
        SYS_mremap,
        SYS_madvise,
        SYS_futex,
        SYS_rseq,
        SYS_set_robust_list,
        SYS_sched_getaffinity,
        SYS_sched_yield,
        SYS_sigaltstack,
        SYS_rt_sigaction,
        SYS_rt_sigprocmask,
        SYS_rt_sigreturn,
        SYS_restart_syscall,
        SYS_clock_gettime,
        SYS_clock_nanosleep,
        SYS_getrandom,
        SYS_getpid,
        SYS_gettid,
        SYS_exit,
        SYS_exit_group,
        // Descriptors
        SYS_read,
        SYS_write,
        SYS_writev,
        SYS_close,
        SYS_pipe2,
        SYS_splice,
        SYS_eventfd2,
        SYS_ppoll,
        SYS_epoll_create1,
        SYS_epoll_ctl,
        SYS_epoll_pwait,
        #[cfg(target_arch = "x86_64")]
        SYS_poll,
        #[cfg(target_arch = "x86_64")]
        SYS_epoll_wait,
        // Sockets
        SYS_accept4,
        SYS_connect,
        SYS_shutdown,
        SYS_getsockname,
        SYS_getpeername,
        SYS_getsockopt,
        SYS_setsockopt,
        SYS_sendto,
        SYS_sendmsg,
        SYS_sendmmsg,
        SYS_recvfrom,
        SYS_recvmsg,
        // The resolver
        SYS_fstat,
        SYS_newfstatat,
        SYS_statx,
        SYS_lseek,
        SYS_uname,
    ]
};

/// A call, the index of an argument, a mask, and the values that the masked bits may have.
const NARROWED: &[(c_long, u8, i32, &[i32])] = {
    use libc::*;
    const THREAD: i32 = CLONE_THREAD | CLONE_VM;
    const COMMANDS: [i32; 6] = [
        F_GETFD,
        F_SETFD,
        F_GETFL,
        F_SETFL,
        F_DUPFD_CLOEXEC,
        F_SETPIPE_SZ,
    ];
    const REQUESTS: [i32; 3] = [FIONBIO as _, FIONREAD as _, SIOCOUTQNSD as _];
    &[
        (SYS_mmap, 2, PROT_EXEC, &[0]),
        (SYS_mprotect, 2, PROT_EXEC, &[0]),
        (SYS_clone, 0, THREAD | CLONE_NEWNET | CLONE_NEWNS, &[THREAD]),
        (SYS_openat, 2, O_ACCMODE | O_CREAT | O_TRUNC, &[O_RDONLY]),
        // A Unix socket could reach the caller's agents and daemons.
        (SYS_socket, 0, !0, &[AF_INET, AF_INET6]),
        (SYS_socketpair, 1, 0xf, &[SOCK_SEQPACKET]),
        (SYS_fcntl, 1, !0, &COMMANDS),
        (SYS_ioctl, 1, !0, &REQUESTS),
    ]
};

/// The C library falls back from a newer call that gives `ENOSYS`.
fn filter() -> Result<()> {
    let install = || -> Result<(), seccompiler::Error> {
        let mut rules = BTreeMap::from_iter(CALLS.iter().map(|&call| (call, Vec::new())));
        for &(call, index, mask, values) in NARROWED {
            for &value in values {
                let masked = SeccompCmpOp::MaskedEq((mask as u32).into());
                let test =
                    SeccompCondition::new(index, SeccompCmpArgLen::Dword, masked, value as u64)?;
                (rules.entry(call).or_default()).push(SeccompRule::new(vec![test])?);
            }
        }
        let filter = SeccompFilter::new(
            rules,
            SeccompAction::Errno(libc::ENOSYS as u32),
            SeccompAction::Allow,
            std::env::consts::ARCH.try_into()?,
        )?;
        seccompiler::apply_filter(&BpfProgram::try_from(filter)?)
    };
    install().map_err(|why| Error::setup(format!("cannot filter the network relay's calls: {why}")))
}
