//! Making, signalling and reaping processes without libc's fork handlers or SIGCHLD.

use std::{
    cell::UnsafeCell,
    ffi::c_void,
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
    time::Duration,
};

use nix::{Result, errno::Errno, time::clock_getcpuclockid, unistd::Pid};

use super::{done, new_fd};

/// A child that sends no SIGCHLD, so that the embedding program's handlers and `wait` calls
/// never see it.
pub struct Forked {
    pub pid: Pid,
    pidfd: OwnedFd,
}

impl Forked {
    pub fn signal(&self, signal: i32) -> Result<()> {
        self::signal(self.pidfd.as_fd(), signal)
    }
}

impl AsFd for Forked {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }
}

/// Forks with clone's `flags`, which name new namespaces or an exit signal, and into a v2 `cgroup`.
/// Returns `None` in the child. `ENOTTY`, which clone never gives, means that the kernel has no
/// pidfds.
///
/// # Safety
/// Other threads may hold locks, so the child must not allocate, lock or return to the caller's
/// code: it ends in exec or [`exit`].
pub(crate) unsafe fn fork(flags: i32, cgroup: Option<BorrowedFd>) -> Result<Option<Forked>> {
    const CLONE_INTO_CGROUP: u64 = 1 << 33;
    let flags = (flags | libc::CLONE_PIDFD) as u64;
    let mut pidfd: libc::c_int = -1;
    let pid = match cgroup {
        // Container runtimes commonly hide clone3, so it is used only where it is needed.
        // SAFETY: without a stack this is a fork, and the kernel writes one int to `pidfd`.
        None => unsafe {
            libc::syscall(libc::SYS_clone, flags, 0usize, &mut pidfd, 0usize, 0usize)
        },
        Some(cgroup) => {
            // SAFETY: clone_args is a plain C structure, for which zero means unused.
            let mut arguments: libc::clone_args = unsafe { std::mem::zeroed() };
            arguments.flags = flags | CLONE_INTO_CGROUP;
            arguments.pidfd = (&raw mut pidfd).expose_provenance() as u64;
            arguments.cgroup = cgroup.as_raw_fd() as u64;
            // SAFETY: as above; the arguments are passed with their size.
            unsafe { libc::syscall(libc::SYS_clone3, &arguments, size_of_val(&arguments)) }
        }
    };
    let pid = Pid::from_raw(Errno::result(pid)? as i32);
    if pid.as_raw() != 0 && pidfd < 0 {
        // gVisor can ignore the flag, as Linux did before 5.2.
        nix::sys::signal::kill(pid, nix::sys::signal::SIGKILL)?;
        reap(Some(pid), true)?;
        return Err(Errno::ENOTTY);
    }
    Ok((pid.as_raw() != 0).then(|| Forked {
        pid,
        // SAFETY: the kernel has just made this descriptor for the parent.
        pidfd: unsafe { OwnedFd::from_raw_fd(pidfd) },
    }))
}

/// The stack of a process that shares its parent's memory.
#[repr(C, align(16))]
pub(crate) struct Stack<const BYTES: usize>(UnsafeCell<[u8; BYTES]>);

// SAFETY: only `share_memory` reaches the bytes, and its caller promises exclusive use.
unsafe impl<const BYTES: usize> Sync for Stack<BYTES> {}

impl<const BYTES: usize> Stack<BYTES> {
    pub(crate) const fn new() -> Self {
        Self(UnsafeCell::new([0; BYTES]))
    }
}

/// Runs `job` in a new process that shares this one's memory, which saves copying page tables.
///
/// # Safety
/// `job` must not allocate, lock or panic, and all signals must be blocked. `job` and `stack`
/// must stay untouched until the process has exited or executed a program. Both
/// processes have one errno, which matters unless `CLONE_VFORK` holds this one meanwhile.
pub(crate) unsafe fn share_memory<F: FnMut(), const BYTES: usize>(
    flags: i32,
    stack: &Stack<BYTES>,
    job: &mut F,
) -> Result<Pid> {
    extern "C" fn enter<F: FnMut()>(job: *mut c_void) -> libc::c_int {
        // SAFETY: this is the `job` that was passed to clone, and its owner leaves it alone.
        unsafe { (*job.cast::<F>())() };
        0
    }
    let (top, job) = (stack.0.get().wrapping_add(1).cast(), (&raw mut *job).cast());
    // SAFETY: the stack is aligned, grows down from its top, and belongs to the new process.
    let pid = unsafe { libc::clone(enter::<F>, top, flags | libc::CLONE_VM, job) };
    Errno::result(pid).map(Pid::from_raw)
}

/// Makes a user namespace with no living process in it. Its id maps can be written through the
/// returned zombie, which the caller must reap.
pub fn empty_user_namespace() -> Result<Pid> {
    let _blocked = super::signal::AllBlocked::new()?;
    let flags = libc::CLONE_NEWUSER | libc::CLONE_VFORK | libc::CLONE_FILES;
    // SAFETY: the job does nothing, signals are blocked, and CLONE_VFORK waits for its exit.
    unsafe { share_memory(flags, &Stack::<2048>::new(), &mut || ()) }
}

/// Reaps `pid`, or any child for `None`, and returns its raw wait status. Without `block` the
/// result is `None` when no such child has ended yet.
pub fn reap(pid: Option<Pid>, block: bool) -> Result<Option<(Pid, i32)>> {
    let flags = libc::__WALL | if block { 0 } else { libc::WNOHANG };
    let mut status = 0;
    loop {
        // SAFETY: the kernel writes one int to `status`.
        match Errno::result(unsafe {
            libc::waitpid(pid.map_or(-1, Pid::as_raw), &mut status, flags)
        }) {
            Err(Errno::EINTR) => {}
            result => return result.map(|pid| (pid != 0).then_some((Pid::from_raw(pid), status))),
        }
    }
}

/// Signals the process behind a pidfd or an open folder of `/proc`.
pub fn signal(process: BorrowedFd, signal: i32) -> Result<()> {
    let process = process.as_raw_fd();
    // SAFETY: no memory is passed.
    done(unsafe { libc::syscall(libc::SYS_pidfd_send_signal, process, signal, 0usize, 0) })
}

/// Whether `pid`, or any process for `None`, is a child that has not been reaped.
pub(crate) fn has_child(pid: Option<Pid>) -> bool {
    let (kind, id) = pid.map_or((libc::P_ALL, 0), |pid| (libc::P_PID, pid.as_raw()));
    let flags = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT | libc::__WALL;
    // SAFETY: the kernel writes nothing through null pointers.
    unsafe { libc::syscall(libc::SYS_waitid, kind, id, 0usize, flags, 0usize) == 0 }
}

/// Signals every other process of the pid namespace that the caller is the init of. From any
/// other process that would reach the host's, so it is refused.
pub(crate) fn kill_namespace(signal: i32) -> Result<()> {
    if nix::unistd::getpid().as_raw() != 1 {
        return Err(Errno::EPERM);
    }
    // SAFETY: no memory is passed.
    done(unsafe { libc::kill(-1, signal) })
}

/// Like kill(2), for real-time signals too, but only for one named process or group.
pub fn kill(target: i32, signal: i32) -> Result<()> {
    if (-1..=0).contains(&target) {
        return Err(Errno::EINVAL);
    }
    // SAFETY: no memory is passed.
    done(unsafe { libc::kill(target, signal) })
}

/// Ends the process without running destructors or exit handlers.
pub fn exit(status: i32) -> ! {
    // SAFETY: _exit is always safe to call.
    unsafe { libc::_exit(status) }
}

/// Has all threads allocate from one heap. Each further heap is more for a fork to copy.
pub fn use_one_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: no memory is passed.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

/// The CPU time of all of a process's threads, those that have exited too.
pub fn cpu_time(pid: i32) -> Result<Duration> {
    let clock = clock_getcpuclockid(Pid::from_raw(pid))?;
    clock.now().map(Duration::from)
}

/// Whether two processes are known to have the same address space.
pub fn share_one_memory(one: i32, other: i32) -> bool {
    const KCMP_VM: i32 = 1;
    // SAFETY: no memory is passed.
    unsafe { libc::syscall(libc::SYS_kcmp, one, other, KCMP_VM, 0usize, 0usize) == 0 }
}

/// A copy of a descriptor of the process behind a pidfd.
pub fn copy_fd(process: BorrowedFd, number: i32) -> Result<OwnedFd> {
    let process = process.as_raw_fd();
    // SAFETY: no memory is passed, and the call returns a new descriptor.
    unsafe { new_fd(libc::syscall(libc::SYS_pidfd_getfd, process, number, 0)) }
}

pub fn open_pidfd(pid: i32) -> Result<OwnedFd> {
    // SAFETY: no memory is passed, and the call returns a new descriptor.
    unsafe { new_fd(libc::syscall(libc::SYS_pidfd_open, pid, 0)) }
}
