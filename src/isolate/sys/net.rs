//! Sockets, and the network interfaces that are reached through them.

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use nix::{
    Result,
    errno::Errno,
    sched::{CloneFlags, setns},
};

use super::{
    done, new_fd,
    process::{self, Stack},
    signal::AllBlocked,
};

pub(crate) fn raise_loopback(socket: BorrowedFd) -> Result<()> {
    // SAFETY: ifreq is a plain C structure, for which zero means empty.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
    request.ifr_ifru.ifru_flags = libc::IFF_UP as _;
    // SAFETY: this request reads one ifreq.
    done(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request) })
}

/// Makes non-blocking sockets, by family, type and protocol, in another network namespace.
/// Joining its user namespace can't be undone, so a short-lived process does that.
// Inlined, its stack would be in the frame of every launch, and cost a fault for each page.
#[inline(never)]
pub fn sockets_in<const N: usize>(
    user: BorrowedFd,
    net: BorrowedFd,
    kinds: [(i32, i32, i32); N],
) -> Result<[Result<OwnedFd>; N]> {
    let mut made = Err(Errno::ECHILD);
    let mut job = || {
        let joined = setns(user, CloneFlags::CLONE_NEWUSER)
            .and_then(|()| setns(net, CloneFlags::CLONE_NEWNET));
        made = joined.map(|()| {
            kinds.map(|(family, kind, protocol)| {
                let kind = kind | libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
                // SAFETY: no memory is passed, and the call returns a new descriptor.
                unsafe { new_fd(libc::socket(family, kind, protocol)) }
            })
        });
    };
    let _blocked = AllBlocked::new()?;
    let flags = libc::CLONE_VFORK | libc::CLONE_FILES;
    // SAFETY: the job only makes system calls, signals are blocked, and CLONE_VFORK waits for it.
    let child = unsafe { process::share_memory(flags, &Stack::<{ 16 * 1024 }>::new(), &mut job) }?;
    process::reap(Some(child), true)?;
    made
}

/// # Safety
/// `value` must be what the kernel expects for this option.
unsafe fn set_option<T>(socket: BorrowedFd, level: i32, name: i32, value: &T) -> Result<()> {
    let (value, size) = ((&raw const *value).cast(), size_of::<T>() as _);
    // SAFETY: the value is passed with its size.
    done(unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, value, size) })
}

pub fn attach_filter(socket: BorrowedFd, filter: &[libc::sock_filter]) -> Result<()> {
    let program = libc::sock_fprog {
        len: filter.len() as u16,
        filter: filter.as_ptr().cast_mut(),
    };
    // SAFETY: the kernel copies the program, and no more steps than it has.
    unsafe { set_option(socket, libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, &program) }
}

/// Makes a TCP socket count as writable only while less than `bytes` wait to be sent.
pub fn limit_unsent(socket: BorrowedFd, bytes: i32) -> Result<()> {
    // SAFETY: this option is an int.
    unsafe { set_option(socket, libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT, &bytes) }
}

/// How many bytes of a TCP socket have not been sent yet. Its end counts as one.
pub fn unsent(socket: BorrowedFd) -> Result<u64> {
    let mut bytes: libc::c_int = 0;
    // SAFETY: this request writes one int.
    done(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCOUTQNSD as _, &mut bytes) })?;
    Ok(bytes as u64)
}

/// How many packets found the socket's queue full.
pub fn dropped_packets(socket: BorrowedFd) -> Result<u32> {
    let mut figures = [0u32; libc::SK_MEMINFO_DROPS as usize + 1];
    let (fd, mut size) = (socket.as_raw_fd(), size_of_val(&figures) as libc::socklen_t);
    let into = figures.as_mut_ptr().cast();
    // SAFETY: the array is passed with its size, and the kernel writes no more than that.
    done(unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_MEMINFO, into, &mut size) })?;
    Ok(figures[libc::SK_MEMINFO_DROPS as usize])
}

/// Resets a TCP connection, drops what is queued and wakes whoever polls it. Unlike closing, that
/// is safe while another thread uses the descriptor.
pub fn reset(socket: BorrowedFd) {
    let nowhere = libc::sockaddr {
        sa_family: libc::AF_UNSPEC as _,
        sa_data: [0; 14],
    };
    let fd = socket.as_raw_fd();
    // SAFETY: the address is passed with its size.
    if unsafe { libc::connect(fd, &nowhere, size_of_val(&nowhere) as _) } != 0 {
        // Some kernels refuse while a call is under way. This too stops all traffic.
        // SAFETY: no memory is passed.
        unsafe { libc::shutdown(fd, libc::SHUT_RDWR) };
    }
}
