//! The filter that holds calls for the supervisor. A process can have only one listener, so the
//! rules of every feature that needs one are compiled together.

use std::{borrow::Cow, env, sync::LazyLock};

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

const CREATE: u64 = libc::O_CREAT as u64;
const UNNAMED: u64 = (libc::O_TMPFILE & !libc::O_DIRECTORY) as u64;
const SETUID: u64 = libc::S_ISUID as u64;
const SETGID: u64 = libc::S_ISGID as u64;
const KIND: u64 = libc::S_IFMT as u64;
const DEVICE: u64 = libc::S_IFCHR as u64;
const WHITEOUT: u64 = libc::RENAME_WHITEOUT as u64;

/// Every launch in an image looks up dozens of names, and each would be a search through a text.
static CALLS: LazyLock<Vec<Syscall>> = LazyLock::new(|| Syscall::all().collect());

fn named(name: &str) -> Result<Syscall, String> {
    let known = CALLS.iter().find(|call| call.name == name);
    known.map_or_else(|| Syscall::named(name), |call| Ok(*call))
}

pub(crate) fn name_of(number: i32) -> Option<&'static str> {
    let arch = Arch::named(env::consts::ARCH).ok()?;
    let call = CALLS
        .iter()
        .find(|it| it.number(arch) == Some(number as u32));
    call.map(|call| call.name)
}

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
    /// In an image, a setuid or setgid bit is allowed on the sandbox's own files.
    SetIds,
    /// And so is an owner other than root, which is the caller.
    Owners,
    /// Those owners create nothing in the host's folders.
    Creations,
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
            Self::SetIds => SET_IDS,
            Self::Owners => OWNERS,
            Self::Creations => CREATIONS,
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
            .filter_map(move |name| Some((named(name).ok()?.number(arch?)?, name)))
    }
}

/// The kernel's own answer, but for good: once the supervisor's listener had closed, a new one
/// could let the denied calls through.
const ONE_LISTENER: (&str, &[Test], u32) = ("seccomp", &[has(1, NEW_LISTENER)], fail(EBUSY));

const EXECS: Rules = &[("execve execveat", &[], ASK), ONE_LISTENER];

const fn has(index: u8, bit: u64) -> Test {
    (index, bit, bit)
}

/// The calls that it holds are those that the shipped profiles refuse for their mode.
pub(crate) const SET_IDS: Rules = &[
    ("chmod fchmod creat mknod", &[has(1, SETUID)], ASK),
    ("chmod fchmod creat mknod", &[has(1, SETGID)], ASK),
    ("fchmodat fchmodat2 mknodat", &[has(2, SETUID)], ASK),
    ("fchmodat fchmodat2 mknodat", &[has(2, SETGID)], ASK),
    ("open", &[has(1, CREATE), has(2, SETUID)], ASK),
    ("open", &[has(1, CREATE), has(2, SETGID)], ASK),
    ("open", &[has(1, UNNAMED), has(2, SETUID)], ASK),
    ("open", &[has(1, UNNAMED), has(2, SETGID)], ASK),
    ("openat", &[has(2, CREATE), has(3, SETUID)], ASK),
    ("openat", &[has(2, CREATE), has(3, SETGID)], ASK),
    ("openat", &[has(2, UNNAMED), has(3, SETUID)], ASK),
    ("openat", &[has(2, UNNAMED), has(3, SETGID)], ASK),
];

/// What an image closes besides. Anyone may make a whiteout, which is a device.
const IN_IMAGE: Rules = &[
    ("mknod", &[(1, KIND, DEVICE)], fail(EPERM)),
    ("mknodat", &[(2, KIND, DEVICE)], fail(EPERM)),
    ("renameat2", &[has(4, WHITEOUT)], fail(EPERM)),
    ONE_LISTENER,
];

/// An id of all ones leaves the owner or the group as it is.
const OWNERS: Rules = &[
    (
        "chown lchown fchown",
        &[(1, WHOLE, 0), (2, WHOLE, 0)],
        ALLOW,
    ),
    (
        "chown lchown fchown",
        &[(1, WHOLE, 0), has(2, WHOLE)],
        ALLOW,
    ),
    (
        "chown lchown fchown",
        &[has(1, WHOLE), (2, WHOLE, 0)],
        ALLOW,
    ),
    ("fchownat", &[(2, WHOLE, 0), (3, WHOLE, 0)], ALLOW),
    ("fchownat", &[(2, WHOLE, 0), has(3, WHOLE)], ALLOW),
    ("fchownat", &[has(2, WHOLE), (3, WHOLE, 0)], ALLOW),
    (
        "chown lchown fchown",
        &[has(1, WHOLE), has(2, WHOLE)],
        ALLOW,
    ),
    ("fchownat", &[has(2, WHOLE), has(3, WHOLE)], ALLOW),
    ("chown lchown fchown fchownat", &[], ASK),
];

const CREATIONS: Rules = &[
    ("open", &[has(1, CREATE)], ASK),
    ("open", &[has(1, UNNAMED)], ASK),
    ("openat", &[has(2, CREATE)], ASK),
    ("openat", &[has(2, UNNAMED)], ASK),
    (
        "creat mkdir mkdirat mknod mknodat symlink symlinkat bind",
        &[],
        ASK,
    ),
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

#[inline(never)]
pub(crate) fn holding(holds: &[Hold]) -> Result<Filter, String> {
    let closed = holds.contains(&Hold::SetIds).then_some(IN_IMAGE);
    let tables = Vec::from_iter(closed.into_iter().chain(holds.iter().map(|it| it.rules())));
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
                syscall: named(name)?,
                conditions: tests.iter().map(condition).collect(),
                action,
            });
        }
    }
    let program = compiler::compile(Arch::named(env::consts::ARCH)?, &rules, ALLOW)?;
    Ok(Filter(Cow::Owned(program)))
}
