//! The filter that holds calls for the supervisor. A process can have only one listener, so the
//! rules of every feature that needs one are compiled together.

use std::{borrow::Cow, env};

use launch::seccomp::{
    Filter,
    compiler::{self, Condition, Rule},
    syscall::{Arch, Syscall},
};
use libc::{EACCES, EBUSY, ENOSYS, ENOTTY, EOPNOTSUPP, EPERM};
use seccompiler::{SeccompCmpArgLen, SeccompCmpOp};

pub(crate) const ALLOW: u32 = libc::SECCOMP_RET_ALLOW;
pub(crate) const ASK: u32 = libc::SECCOMP_RET_USER_NOTIF;
pub(crate) const WHOLE: u64 = u32::MAX as u64;
const NEW_LISTENER: u64 = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
const SCHEDULING: &str =
    "prlimit64 sched_setaffinity sched_setparam sched_setscheduler sched_setattr";

pub(crate) const fn fail(errno: i32) -> u32 {
    libc::SECCOMP_RET_ERRNO | errno as u32
}

/// An argument's index, a mask, and the value of the masked bits.
type Test = (u8, u64, u64);

/// Names of calls, tests and an action. The first match decides.
pub(crate) type Rules = &'static [(&'static str, &'static [Test], u32)];

/// A reason to hold calls.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Hold {
    /// Closes what the profiles leave to the namespaces, and holds the calls whose target decides.
    NoNamespaces,
    /// An overlay can't rename every folder by itself.
    Renames,
    /// The audit log records them, or a policy decides them.
    Opens,
    /// The audit log records them.
    Execs,
    /// The audit log records what changes a file or folder without opening it.
    Changes,
}

impl Hold {
    fn rules(self) -> Rules {
        match self {
            Self::NoNamespaces => NO_NAMESPACES,
            Self::Renames => &[("rename renameat renameat2", &[], ASK)],
            Self::Opens => &[("open openat openat2 creat", &[], ASK)],
            Self::Execs => EXECS,
            Self::Changes => &[(
                "mkdir mkdirat mknod mknodat symlink symlinkat link linkat rename renameat \
                 renameat2 unlink unlinkat rmdir truncate chmod fchmodat fchmodat2",
                &[],
                ASK,
            )],
        }
    }

    /// The numbers and names of the calls that may be held for this reason.
    pub(crate) fn calls(self) -> impl Iterator<Item = (u32, &'static str)> {
        let arch = Arch::named(env::consts::ARCH).ok();
        let held = self.rules().iter().filter(|rule| rule.2 == ASK);
        held.flat_map(|rule| rule.0.split(' '))
            .filter_map(move |name| Some((Syscall::named(name).ok()?.number(arch?)?, name)))
    }
}

const EXECS: Rules = &[
    ("execve execveat", &[], ASK),
    // The kernel's own answer, but for good: once the supervisor's listener had
    // closed, a new one could let the denied calls through.
    ("seccomp", &[(1, NEW_LISTENER, NEW_LISTENER)], fail(EBUSY)),
];

const NO_NAMESPACES: Rules = &[
    // A connected pair of these two types can't be aimed at any other socket.
    ("socketpair", &[(1, 0xf, libc::SOCK_STREAM as u64)], ALLOW),
    (
        "socketpair",
        &[(1, 0xf, libc::SOCK_SEQPACKET as u64)],
        ALLOW,
    ),
    ("socket socketpair bind connect listen", &[], fail(EACCES)),
    // Any socket answers these, with the host's interfaces.
    ("ioctl", &[(1, 0xff00, 0x8900)], fail(ENOTTY)),
    (SCHEDULING, &[(0, WHOLE, 0)], ALLOW),
    (SCHEDULING, &[], ASK),
    // The first argument chooses one process, rather than a group or all of a user's.
    ("setpriority", &[(0, WHOLE, 0), (1, WHOLE, 0)], ALLOW),
    ("setpriority", &[(0, WHOLE, 0)], ASK),
    ("ioprio_set", &[(0, WHOLE, 1), (1, WHOLE, 0)], ALLOW),
    ("ioprio_set", &[(0, WHOLE, 1)], ASK),
    ("setpriority ioprio_set", &[], fail(EPERM)),
    (
        "chmod fchmod fchmodat fchmodat2 chown lchown fchown fchownat utime utimes futimesat \
         utimensat",
        &[],
        ASK,
    ),
    // Copying tools take this for a file system without extended attributes, and go on.
    (
        "setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr getxattr lgetxattr \
         listxattr llistxattr",
        &[],
        fail(EOPNOTSUPP),
    ),
    (
        "shmget shmat shmctl semget semop semtimedop semctl msgget msgsnd msgrcv msgctl mq_open \
         mq_unlink inotify_init inotify_init1 inotify_add_watch",
        &[],
        fail(ENOSYS),
    ),
];

pub(crate) fn holding(holds: &[Hold]) -> Result<Filter, String> {
    let tables: Vec<_> = holds.iter().map(|hold| hold.rules()).collect();
    from_tables(&tables)
}

/// What no rule matches is allowed.
pub(crate) fn from_tables(tables: &[Rules]) -> Result<Filter, String> {
    let mut rules = Vec::new();
    for &(names, tests, action) in tables.iter().copied().flatten() {
        let condition = |&(index, mask, value): &Test| Condition {
            index,
            width: SeccompCmpArgLen::Dword,
            op: SeccompCmpOp::MaskedEq(mask),
            value,
        };
        for name in names.split(' ') {
            rules.push(Rule {
                syscall: Syscall::named(name)?,
                conditions: tests.iter().map(condition).collect(),
                action,
            });
        }
    }
    let program = compiler::compile(Arch::named(env::consts::ARCH)?, &rules, ALLOW)?;
    Ok(Filter(Cow::Owned(program)))
}
