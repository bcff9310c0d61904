//! Descriptors: closing them in bulk, and passing them over a socket.

use std::{
    mem::{size_of, zeroed},
    os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd},
};

use nix::{Result, errno::Errno};

use super::{done, folder};

/// The most descriptors that one message carries.
pub const MAX_PASSED: usize = 8;

pub type Passed = [Option<OwnedFd>; MAX_PASSED];

/// Closes every descriptor that is not in `keep`, which is sorted.
///
/// # Safety
/// The owners of the closed descriptors must never be used or dropped again.
pub(crate) unsafe fn close_all_except(keep: &[RawFd]) -> Result<()> {
    // SAFETY: the caller has given up these descriptors.
    let close = |first: u32, last: u32| unsafe {
        done(libc::syscall(libc::SYS_close_range, first, last, 0))
    };
    let mut first = 0;
    for &fd in keep {
        if fd as u32 > first {
            close(first, fd as u32 - 1)?;
        }
        first = fd as u32 + 1;
    }
    close(first, u32::MAX)
}

/// Makes `fds` the descriptors from 0 up, and marks every other one close-on-exec.
///
/// # Safety
/// The owners of the replaced descriptors must never be used or dropped again.
pub(crate) unsafe fn renumber(fds: &Passed) -> Result<()> {
    // A source may sit on another one's number, so all move out of the way first.
    let mut moved = [-1; MAX_PASSED];
    let mut count = 0;
    for fd in fds.iter().flatten() {
        // SAFETY: duplicating a descriptor touches no memory.
        let copy = unsafe { libc::fcntl(fd.as_raw_fd(), libc::F_DUPFD_CLOEXEC, MAX_PASSED) };
        moved[count] = Errno::result(copy)?;
        count += 1;
    }
    for (number, &fd) in moved[..count].iter().enumerate() {
        // SAFETY: the caller has given up whatever had this number.
        done(unsafe { libc::dup2(fd, number as RawFd) })?;
    }
    let flags = libc::CLOSE_RANGE_CLOEXEC;
    // SAFETY: this only sets a flag on descriptors.
    done(unsafe { libc::syscall(libc::SYS_close_range, count, u32::MAX, flags) })
}

/// Points each descriptor above 2 that came through exec at `null`, so that a process that lives
/// on holds none of its caller's pipes open. Our own are all close-on-exec.
pub fn replace_inherited(null: BorrowedFd) -> Result<()> {
    folder::each_name(c"/proc/self/fd", |name| {
        let fd = str::from_utf8(name).ok().and_then(|it| it.parse().ok());
        // SAFETY: no memory is passed, and the number stays open, so it can't come to mean another.
        unsafe {
            if let Some(fd @ 3..) = fd
                && libc::fcntl(fd, libc::F_GETFD) == 0
            {
                libc::dup2(null.as_raw_fd(), fd);
            }
        }
    })
}

/// An SCM_RIGHTS control message, laid out as on every 64-bit Linux.
#[repr(C)]
struct Rights {
    header: libc::cmsghdr,
    fds: [RawFd; MAX_PASSED],
}

const HEADER: usize = size_of::<libc::cmsghdr>();

fn blank_message() -> (libc::msghdr, Rights) {
    // SAFETY: both are plain C structures, for which zero means empty.
    unsafe { zeroed() }
}

/// Sends `bytes` with `fds` attached, and returns how many bytes went. It never blocks.
pub fn send(socket: BorrowedFd, bytes: &[u8], fds: &[BorrowedFd]) -> Result<usize> {
    if fds.len() > MAX_PASSED {
        return Err(Errno::E2BIG);
    }
    let (mut message, mut rights) = blank_message();
    let mut data = libc::iovec {
        iov_base: bytes.as_ptr().cast_mut().cast(),
        iov_len: bytes.len(),
    };
    message.msg_iov = &raw mut data;
    message.msg_iovlen = 1;
    if !fds.is_empty() {
        for (slot, fd) in rights.fds.iter_mut().zip(fds) {
            *slot = fd.as_raw_fd();
        }
        rights.header.cmsg_level = libc::SOL_SOCKET;
        rights.header.cmsg_type = libc::SCM_RIGHTS;
        rights.header.cmsg_len = (HEADER + size_of_val(fds)) as _;
        message.msg_controllen = rights.header.cmsg_len;
        message.msg_control = (&raw mut rights).cast();
    }
    let flags = libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT;
    // SAFETY: the message points at buffers that outlive the call, with their true lengths.
    Errno::result(unsafe { libc::sendmsg(socket.as_raw_fd(), &message, flags) }).map(|n| n as usize)
}

/// Receives into `bytes`. A length of zero means that the peer has gone.
pub fn receive(socket: BorrowedFd, bytes: &mut [u8]) -> Result<(usize, Passed)> {
    let (mut message, mut rights) = blank_message();
    let mut data = libc::iovec {
        iov_base: bytes.as_mut_ptr().cast(),
        iov_len: bytes.len(),
    };
    message.msg_iov = &raw mut data;
    message.msg_iovlen = 1;
    message.msg_control = (&raw mut rights).cast();
    message.msg_controllen = size_of::<Rights>() as _;
    // SAFETY: the message points at buffers that outlive the call, with their true lengths.
    let length = unsafe { libc::recvmsg(socket.as_raw_fd(), &mut message, libc::MSG_CMSG_CLOEXEC) };
    let length = Errno::result(length)? as usize;
    let mut passed = Passed::default();
    if (rights.header.cmsg_level, rights.header.cmsg_type) == (libc::SOL_SOCKET, libc::SCM_RIGHTS) {
        let header_and_fds: usize = rights.header.cmsg_len as _;
        let count = (header_and_fds - HEADER) / size_of::<RawFd>();
        for (slot, fd) in passed.iter_mut().zip(rights.fds).take(count) {
            // SAFETY: the kernel has just installed this descriptor for us.
            *slot = Some(unsafe { OwnedFd::from_raw_fd(fd) });
        }
    }
    if message.msg_flags & libc::MSG_CTRUNC != 0 {
        return Err(Errno::EMFILE);
    }
    Ok((length, passed))
}

/// Whether some process has this file open for writing, which makes the kernel refuse a read lease.
/// Only the file's owner and root are told; for anyone else this is false.
pub fn has_writer(file: BorrowedFd) -> bool {
    const F_SETSIG: i32 = 10;
    let fd = file.as_raw_fd();
    // SAFETY: no memory is passed. A writer that comes during the lease causes a signal, which is
    // set to one that is ignored by default.
    let leased = unsafe {
        done(libc::fcntl(fd, F_SETSIG, libc::SIGURG))
            .and_then(|()| done(libc::fcntl(fd, libc::F_SETLEASE, libc::F_RDLCK)))
            .and_then(|()| done(libc::fcntl(fd, libc::F_SETLEASE, libc::F_UNLCK)))
    };
    leased == Err(Errno::EAGAIN)
}
