//! Network interfaces and namespaces, reached through any socket.

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use nix::Result;

use super::{done, new_fd};

pub(crate) fn raise_loopback(socket: BorrowedFd) -> Result<()> {
    // SAFETY: ifreq is a plain C structure, for which zero means empty.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
    request.ifr_ifru.ifru_flags = libc::IFF_UP as _;
    // SAFETY: this request reads one ifreq.
    done(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request) })
}

/// The network namespace that `socket` was made in.
pub(crate) fn namespace_of(socket: BorrowedFd) -> Result<OwnedFd> {
    const SIOCGSKNS: u32 = 0x894c;
    // SAFETY: this request takes no argument and returns a new descriptor.
    unsafe { new_fd(libc::ioctl(socket.as_raw_fd(), SIOCGSKNS as _)) }
}
