//! What init does for a command, for a process that a template forks into a sandbox. The template
//! is not our program, so it is sent the system calls as data, and makes them in order
//! (`_inside/kernel_fork.py`). If one fails, that process goes no further.

use std::os::fd::{AsFd, BorrowedFd};

use isolate::{Setup, sys};
use nix::{
    Result,
    sys::resource::{Resource, getrlimit},
};
use seccompiler::sock_filter;
use serde::Serialize;

/// The template moves the order's descriptors to this number and those after it.
const FIRST_FD: i64 = 32;
/// The lowest free number, once only the streams and the order's descriptors are open.
const LISTENER_FD: i64 = 3;

/// A call's number or argument, or a word of the memory that one points to.
#[derive(Clone, Serialize)]
#[serde(untagged)]
pub(super) enum Word {
    Number(i64),
    Pointer(Vec<Word>),
}

use Word::{Number, Pointer};

#[derive(Default)]
pub(super) struct ForkOrder<'a> {
    /// For a first go-between, for a second that is born in the sandbox, and for its fork. The
    /// second then exits, which makes the fork a child of init.
    pub(super) calls: [Vec<Vec<Word>>; 3],
    /// The first is for the fork's report, and is the only one left open beside its streams.
    pub(super) fds: Vec<BorrowedFd<'a>>,
    /// How many seccomp filters the calls install.
    pub(super) filters: usize,
}

fn words(numbers: &[i64]) -> Vec<Word> {
    numbers.iter().copied().map(Number).collect()
}

impl<'a> ForkOrder<'a> {
    /// The user namespace must be the first of `namespaces`.
    pub(super) fn new(
        setup: &Setup<'a>,
        namespaces: &[BorrowedFd<'a>],
        streams: [BorrowedFd<'a>; 3],
        report: BorrowedFd<'a>,
    ) -> Result<Self> {
        let mut order = Self::default();
        order.pass(report);
        let join = |&it| words(&[libc::SYS_setns, order.pass(it), 0]);
        let joining = namespaces.iter().map(join).collect();
        let confining = [order.confine(setup)?, order.connect(setup, streams)].concat();
        order.calls = [joining, confining, order.restrict(setup)?];
        Ok(order)
    }

    fn pass(&mut self, fd: BorrowedFd<'a>) -> i64 {
        self.fds.push(fd);
        FIRST_FD + self.fds.len() as i64 - 1
    }

    fn confine(&mut self, setup: &Setup<'a>) -> Result<Vec<Vec<Word>>> {
        let mut calls = Vec::new();
        for &entrance in &setup.cgroup.entrances {
            let (file, itself) = (self.pass(entrance), Pointer(words(&[b'0'.into()])));
            calls.push(vec![
                Number(libc::SYS_write),
                Number(file),
                itself,
                Number(1),
            ]);
        }
        let prctl = |option: i32, value| words(&[libc::SYS_prctl, option.into(), value, 0, 0, 0]);
        let capabilities = 0..sys::privileges::capability_count()? as i64;
        calls.extend(capabilities.map(|it| prctl(libc::PR_CAPBSET_DROP, it)));
        let header = Pointer(words(&[sys::privileges::CAPABILITY_VERSION.into()]));
        calls.push(vec![
            Number(libc::SYS_capset),
            header,
            Pointer(words(&[0; 3])),
        ]);
        calls.push(prctl(libc::PR_SET_NO_NEW_PRIVS, 1));
        if let Some(ruleset) = setup.ruleset {
            let ruleset = self.pass(ruleset.fd.as_fd());
            calls.push(words(&[libc::SYS_landlock_restrict_self, ruleset, 0]));
        }
        Ok(calls)
    }

    fn connect(&mut self, setup: &Setup<'a>, streams: [BorrowedFd<'a>; 3]) -> Vec<Vec<Word>> {
        let close = |first, last| words(&[libc::SYS_close_range, first, last, 0]);
        let mut calls = Vec::new();
        for (number, stream) in (0..).zip(streams) {
            calls.push(words(&[libc::SYS_dup3, self.pass(stream), number, 0]));
        }
        calls.push(close(3, FIRST_FD - 1));
        if let Some(listener) = &setup.listener {
            calls.push(self.install(listener.filter, sys::listener::best_flags() as i64));
            calls.push(send_listener(self.pass(listener.channel)));
            calls.push(close(LISTENER_FD, LISTENER_FD));
        }
        calls.push(close(FIRST_FD + 1, u32::MAX.into()));
        calls.extend(setup.inits_filter.map(|it| self.install(it, 0)));
        calls
    }

    /// These could forbid the fork, and so come after it.
    fn restrict(&mut self, setup: &Setup) -> Result<Vec<Vec<Word>>> {
        let mut calls = Vec::new();
        if let Some(tasks) = setup.task_rlimit {
            let most = tasks.min(getrlimit(Resource::RLIMIT_NPROC)?.1) as i64;
            let mut call = words(&[libc::SYS_prlimit64, 0, libc::RLIMIT_NPROC as i64]);
            call.extend([Pointer(words(&[most, most])), Number(0)]);
            calls.push(call);
        }
        let filters = [setup.ceiling, setup.commands_filter];
        calls.extend(filters.into_iter().flatten().map(|it| self.install(it, 0)));
        Ok(calls)
    }

    fn install(&mut self, filter: &[sock_filter], flags: i64) -> Vec<Word> {
        self.filters += 1;
        // Both architectures are little-endian.
        let packed = |it: &sock_filter| {
            let jumps = i64::from(it.jt) | i64::from(it.jf) << 8;
            Number(i64::from(it.code) | jumps << 16 | i64::from(it.k) << 32)
        };
        let program = Pointer(filter.iter().map(packed).collect());
        let mut call = words(&[
            libc::SYS_seccomp,
            libc::SECCOMP_SET_MODE_FILTER.into(),
            flags,
        ]);
        call.push(Pointer(vec![Number(filter.len() as i64), program]));
        call
    }
}

/// As a command sends it. The second descriptor stands for a command line, which a fork lacks.
fn send_listener(channel: i64) -> Vec<Word> {
    let data = Pointer(vec![Pointer(words(&[b'L'.into()])), Number(1)]);
    let kind = i64::from(libc::SOL_SOCKET) | i64::from(libc::SCM_RIGHTS) << 32;
    let rights = Pointer(words(&[24, kind, LISTENER_FD | LISTENER_FD << 32]));
    let [none, one, size] = [0, 1, 24].map(Number);
    let message = vec![
        none.clone(),
        none.clone(),
        data,
        one,
        rights,
        size,
        none.clone(),
    ];
    vec![
        Number(libc::SYS_sendmsg),
        Number(channel),
        Pointer(message),
        none,
    ]
}
