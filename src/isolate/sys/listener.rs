//! Seccomp user notification: a filter that holds calls, and the descriptor that answers them.

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use nix::{Result, errno::Errno};
use seccompiler::sock_filter;

use super::{done, new_fd, privileges::install_filter_with};

/// Without it, before Linux 5.19, a signal also interrupts a call that has been received. To a
/// handler, that looks like a caller that was killed.
const WAIT_KILLABLE_RECV: libc::c_ulong = libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
/// Without it, a signal that comes before a call is received can make the call fail with EINTR.
/// Linux 7.3 does not have it yet.
const RESTART_BEFORE_RECV: libc::c_ulong = 1 << 6;
const WISHES: [libc::c_ulong; 2] = [WAIT_KILLABLE_RECV | RESTART_BEFORE_RECV, WAIT_KILLABLE_RECV];

/// A system call that waits for its answer.
pub type Call = libc::seccomp_notif;

pub enum Response {
    /// The call returns this, and the kernel does nothing.
    Return(Result<()>),
    /// The call fails with this number, which may be no errno that has a name.
    Deny(i32),
    /// The kernel makes the call. No refusal may rest on the caller's memory, which can change.
    Proceed,
}

/// Installs `program` for the calling thread, and returns its listener.
pub fn install(program: &[sock_filter]) -> Result<OwnedFd> {
    let install = |wishes: libc::c_ulong| {
        let made = install_filter_with(libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | wishes, program)?;
        // SAFETY: with this flag the call returns a new descriptor.
        unsafe { new_fd(made) }
    };
    WISHES
        .into_iter()
        .map(install)
        .find(|result| !matches!(result, Err(Errno::EINVAL)))
        .unwrap_or_else(|| install(0))
}

/// The flags that `install` ends up with, for a process that gets one try.
pub fn best_flags() -> libc::c_ulong {
    let listener = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
    let mut choices = WISHES.into_iter().map(|wishes| listener | wishes);
    choices.find(|&flags| are_known(flags)).unwrap_or(listener)
}

fn are_known(flags: libc::c_ulong) -> bool {
    let mode = libc::SECCOMP_SET_MODE_FILTER;
    // SAFETY: no memory is passed. The kernel checks the flags before it misses the program.
    done(unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, 0usize) }) == Err(Errno::EFAULT)
}

/// Whether the kernel has listeners, and this thread no filter that could have taken the only one.
pub fn is_surely_available() -> bool {
    // SAFETY: no memory is passed.
    let is_unfiltered = unsafe { libc::prctl(libc::PR_GET_SECCOMP) } == 0;
    is_unfiltered && are_known(libc::SECCOMP_FILTER_FLAG_NEW_LISTENER)
}

/// Gives the calling thread a filter that holds nothing, and closes its listener.
pub fn try_one() -> Result<()> {
    let allow = sock_filter {
        code: libc::BPF_RET as u16,
        jt: 0,
        jf: 0,
        k: libc::SECCOMP_RET_ALLOW,
    };
    install(&[allow]).map(drop)
}

/// Has the scheduler run the calling thread soon after it wakes, with no larger share of the CPU.
/// It does nothing before Linux 6.12.
pub fn ask_for_short_turns() -> Result<()> {
    const SHORTEST_NANOSECONDS: u64 = 100_000;
    // SAFETY: this is a plain C structure, and the kernel is told its size.
    unsafe {
        let mut own: libc::sched_attr = std::mem::zeroed();
        let size = size_of_val(&own);
        done(libc::syscall(libc::SYS_sched_getattr, 0, &mut own, size, 0))?;
        own.sched_runtime = SHORTEST_NANOSECONDS;
        done(libc::syscall(libc::SYS_sched_setattr, 0, &own, 0))
    }
}

/// Makes a held call and its answer hand the core straight over. It fails before Linux 6.6.
pub fn wake_in_step(listener: BorrowedFd) -> Result<()> {
    const SYNC_WAKE_UP: libc::c_ulong = 1;
    let request = libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS;
    // SAFETY: the flags are passed by value.
    done(unsafe { libc::ioctl(listener.as_raw_fd(), request, SYNC_WAKE_UP) })
}

pub fn receive(listener: BorrowedFd) -> Result<Call> {
    // SAFETY: this is a plain C structure, which the kernel wants zeroed and then fills.
    unsafe {
        let mut call: Call = std::mem::zeroed();
        let request = libc::SECCOMP_IOCTL_NOTIF_RECV;
        done(libc::ioctl(listener.as_raw_fd(), request, &mut call)).map(|()| call)
    }
}

/// Fails once the caller has gone, after which its id may be another process's.
pub fn confirm(listener: BorrowedFd, call: &Call) -> Result<()> {
    let request = libc::SECCOMP_IOCTL_NOTIF_ID_VALID;
    // SAFETY: the kernel reads one u64.
    done(unsafe { libc::ioctl(listener.as_raw_fd(), request, &call.id) })
}

pub fn answer(listener: BorrowedFd, call: &Call, answer: Response) -> Result<()> {
    let (error, flags) = match answer {
        Response::Return(result) => (result.err().map_or(0, |errno| -(errno as i32)), 0),
        Response::Deny(errno) => (-errno, 0),
        Response::Proceed => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
    };
    let response = libc::seccomp_notif_resp {
        id: call.id,
        val: 0,
        error,
        flags,
    };
    let request = libc::SECCOMP_IOCTL_NOTIF_SEND;
    // SAFETY: the kernel reads the response, which has its layout.
    done(unsafe { libc::ioctl(listener.as_raw_fd(), request, &response) })
}

/// Gives the caller a copy of `file`, whose number the call returns. If this fails, the call is
/// still to be answered.
pub fn answer_with(
    listener: BorrowedFd,
    call: &Call,
    file: BorrowedFd,
    closes_on_exec: bool,
) -> Result<()> {
    let addition = libc::seccomp_notif_addfd {
        id: call.id,
        flags: libc::SECCOMP_ADDFD_FLAG_SEND as u32,
        srcfd: file.as_raw_fd() as u32,
        newfd: 0,
        newfd_flags: if closes_on_exec { libc::O_CLOEXEC } else { 0 } as u32,
    };
    let request = libc::SECCOMP_IOCTL_NOTIF_ADDFD;
    // SAFETY: the kernel reads the addition, which has its layout.
    done(unsafe { libc::ioctl(listener.as_raw_fd(), request, &addition) })
}
