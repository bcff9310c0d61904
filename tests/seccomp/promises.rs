//! What the shipped profiles mean, said again with libc's constants: agreement with seccompiler
//! can't catch a wrong number in a profile.

use launch::seccomp::{
    SHIPPED, compiler,
    profile::{self, SHIPPED_TEXTS},
    syscall::{Arch, Syscall},
};
use libc::*;
use seccompiler::BpfProgram;

use super::{ARCHES, interpreter::Call};

const ALLOWED: c_int = 0;

/// One shipped profile on both architectures.
struct Shipped([(Arch, BpfProgram); 2]);

impl Shipped {
    fn named(name: &str) -> Self {
        let text = SHIPPED_TEXTS[SHIPPED.iter().position(|known| *known == name).unwrap()];
        Self(ARCHES.map(|arch| (arch, profile::compile(arch, text).unwrap())))
    }

    /// The kernel ignores the high half of these arguments, so the filter must too.
    #[track_caller]
    fn gives(&self, errno: c_int, name: &str, given: &[c_int]) {
        let expected = match errno {
            ALLOWED => SECCOMP_RET_ALLOW,
            _ => SECCOMP_RET_ERRNO | errno as u32,
        };
        for (arch, program) in &self.0 {
            let Some(number) = Syscall::named(name).unwrap().number(*arch) else {
                continue;
            };
            for high_half in [0, 1 << 32, u64::MAX << 32] {
                let mut args = [high_half; 6];
                for (arg, low_half) in args.iter_mut().zip(given) {
                    *arg |= u64::from(*low_half as u32);
                }
                let verdict = Call::new(*arch, number, args).run(program).verdict;
                assert_eq!(verdict, expected, "{name}{args:x?} on {arch:?}");
            }
        }
    }
}

#[test]
fn no_call_sets_a_setuid_or_setgid_bit() {
    for profile in SHIPPED.map(Shipped::named) {
        for (mode, errno) in [(0o1777, ALLOWED), (0o4755, EPERM), (0o2755, EPERM)] {
            for name in ["chmod", "fchmod", "creat", "mknod"] {
                profile.gives(errno, name, &[0, mode]);
            }
            for name in ["fchmodat", "fchmodat2", "mknodat"] {
                profile.gives(errno, name, &[0, 0, mode]);
            }
            for (flags, errno) in [(O_CREAT, errno), (O_TMPFILE, errno), (O_DIRECTORY, ALLOWED)] {
                profile.gives(errno, "open", &[0, flags, mode]);
                profile.gives(errno, "openat", &[0, 0, flags, mode]);
            }
        }
        profile.gives(ENOSYS, "openat2", &[]);
        profile.gives(ENOSYS, "io_uring_setup", &[]);
    }
}

#[test]
fn no_call_makes_or_joins_a_namespace() {
    for profile in SHIPPED.map(Shipped::named) {
        for flag in [
            CLONE_NEWNS,
            CLONE_NEWCGROUP,
            CLONE_NEWUTS,
            CLONE_NEWIPC,
            CLONE_NEWUSER,
            CLONE_NEWPID,
            CLONE_NEWNET,
        ] {
            profile.gives(EPERM, "clone", &[flag | SIGCHLD]);
            profile.gives(EPERM, "clone", &[flag | CLONE_THREAD]);
            profile.gives(EPERM, "unshare", &[flag]);
        }
        profile.gives(EPERM, "unshare", &[CLONE_NEWTIME]);
        profile.gives(EPERM, "setns", &[]);
        profile.gives(ENOSYS, "clone3", &[]);
        profile.gives(ALLOWED, "clone", &[CLONE_VM | CLONE_SIGHAND | CLONE_THREAD]);
        profile.gives(ALLOWED, "unshare", &[CLONE_FILES | CLONE_FS]);
    }
}

#[test]
fn only_ordinary_sockets_open() {
    let default = Shipped::named("default");
    for (errno, family, kind, protocol) in [
        (ALLOWED, AF_UNIX, SOCK_SEQPACKET, 0),
        (ALLOWED, AF_INET, SOCK_STREAM, 0),
        (ALLOWED, AF_INET, SOCK_DGRAM, IPPROTO_UDP),
        (ALLOWED, AF_INET6, SOCK_STREAM, IPPROTO_TCP),
        (ALLOWED, AF_INET6, SOCK_DGRAM, 0),
        (ALLOWED, AF_NETLINK, SOCK_RAW, NETLINK_ROUTE),
        (EPERM, AF_INET, SOCK_RAW, IPPROTO_TCP),
        (EPERM, AF_PACKET, SOCK_DGRAM, 0),
        (EPROTONOSUPPORT, AF_INET, SOCK_STREAM, IPPROTO_MPTCP),
        (EPROTONOSUPPORT, AF_INET6, SOCK_SEQPACKET, 0),
        (EPROTONOSUPPORT, AF_NETLINK, SOCK_RAW, NETLINK_NETFILTER),
        (EAFNOSUPPORT, AF_VSOCK, SOCK_STREAM, 0),
        (EAFNOSUPPORT, AF_ALG, SOCK_SEQPACKET, 0),
    ] {
        for flags in [0, SOCK_CLOEXEC | SOCK_NONBLOCK] {
            default.gives(errno, "socket", &[family, kind | flags, protocol]);
        }
    }
    default.gives(ALLOWED, "socketpair", &[AF_UNIX, SOCK_DGRAM]);
    default.gives(EOPNOTSUPP, "socketpair", &[AF_TIPC, SOCK_STREAM]);
    default.gives(ALLOWED, "setsockopt", &[3, IPPROTO_TCP, TCP_NODELAY]);
    default.gives(ENOENT, "setsockopt", &[3, IPPROTO_TCP, TCP_ULP]);
}

#[test]
fn terminals_work_but_take_no_typing() {
    for profile in SHIPPED.map(Shipped::named) {
        for request in [
            TIOCSTI,
            TIOCLINUX,
            TIOCCONS,
            TIOCSETD,
            TIOCSSERIAL,
            TIOCVHANGUP,
        ] {
            profile.gives(EPERM, "ioctl", &[0, request as c_int]);
        }
        for request in [
            TCGETS,
            TCGETS2,
            TIOCGWINSZ,
            TIOCSCTTY,
            TIOCGPTN,
            TIOCGPTPEER,
            FIONREAD,
        ] {
            profile.gives(ALLOWED, "ioctl", &[0, request as c_int]);
        }
    }
}

#[test]
fn file_system_requests_only_read_or_copy() {
    let default = Shipped::named("default");
    for request in [FICLONE, FICLONERANGE, FS_IOC_GETFLAGS, FS_IOC_GETVERSION] {
        default.gives(ALLOWED, "ioctl", &[3, request as c_int]);
    }
    let enable_verity = _IOW::<[u8; 128]>(b'f'.into(), 133);
    let set_encryption_policy = _IOR::<[u8; 12]>(b'f'.into(), 19);
    for request in [FS_IOC_SETFLAGS, enable_verity, set_encryption_policy] {
        default.gives(ENOTTY, "ioctl", &[3, request as c_int]);
    }
}

#[test]
fn a_program_may_confine_itself_but_not_listen() {
    let default = Shipped::named("default");
    default.gives(ALLOWED, "landlock_restrict_self", &[]);
    default.gives(ALLOWED, "seccomp", &[1, SECCOMP_FILTER_FLAG_TSYNC as c_int]);
    default.gives(
        EPERM,
        "seccomp",
        &[1, SECCOMP_FILTER_FLAG_NEW_LISTENER as c_int],
    );
}

#[test]
fn strict_has_no_processes_and_only_connected_pairs() {
    let [default, strict] = ["default", "strict"].map(Shipped::named);
    for (errno, name, args) in [
        (EPERM, "fork", &[][..]),
        (EPERM, "vfork", &[]),
        (EPERM, "clone", &[CLONE_VM | CLONE_VFORK | SIGCHLD]),
        (EACCES, "socket", &[AF_UNIX, SOCK_STREAM]),
        (EACCES, "socketpair", &[AF_UNIX, SOCK_DGRAM]),
        (EACCES, "connect", &[]),
        (
            ALLOWED,
            "socketpair",
            &[AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC],
        ),
    ] {
        default.gives(ALLOWED, name, args);
        strict.gives(errno, name, args);
    }
}

#[test]
fn only_debug_can_trace() {
    let [default, strict, debug] = SHIPPED.map(Shipped::named);
    for name in [
        "ptrace",
        "process_vm_readv",
        "process_vm_writev",
        "personality",
    ] {
        default.gives(EPERM, name, &[ADDR_NO_RANDOMIZE]);
        strict.gives(EPERM, name, &[ADDR_NO_RANDOMIZE]);
        debug.gives(ALLOWED, name, &[ADDR_NO_RANDOMIZE]);
    }
}

#[test]
fn filters_are_short_and_the_kernel_can_cache_plain_allows() {
    let filtered = "open openat creat chmod fchmod fchmodat fchmodat2 mknod mknodat clone unshare \
                    personality socket socketpair setsockopt ioctl seccomp prlimit64";
    for (arch, program) in SHIPPED.into_iter().flat_map(|name| Shipped::named(name).0) {
        assert!(program.len() < 256, "{} instructions", program.len());
        for syscall in
            Syscall::all().filter(|call| !filtered.split(' ').any(|name| name == call.name))
        {
            let Some(number) = syscall.number(arch) else {
                continue;
            };
            let run = Call::new(arch, number, [0; 6]).run(&program);
            assert!(!run.read_arguments && run.steps <= 12, "{}", syscall.name);
        }
    }
}

#[test]
fn rules_in_code_can_notify_over_a_default_of_allow() {
    let syscall = Syscall::named("connect").unwrap();
    let rules = [compiler::Rule {
        syscall,
        conditions: Vec::new(),
        action: SECCOMP_RET_USER_NOTIF,
    }];
    for arch in ARCHES {
        let program = compiler::compile(arch, &rules, SECCOMP_RET_ALLOW).unwrap();
        for number in 0..1024 {
            let notified = syscall.number(arch) == Some(number);
            let expected = if notified {
                SECCOMP_RET_USER_NOTIF
            } else {
                SECCOMP_RET_ALLOW
            };
            assert_eq!(
                Call::new(arch, number, [0; 6]).run(&program).verdict,
                expected
            );
        }
    }
}
