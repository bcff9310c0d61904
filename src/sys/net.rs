//! Network interfaces, reached through any socket.

use std::os::fd::{AsRawFd, BorrowedFd};

use nix::Result;

use super::done;

pub(crate) fn raise_loopback(socket: BorrowedFd) -> Result<()> {
    // SAFETY: ifreq is a plain C structure, for which zero means empty.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
    request.ifr_ifru.ifru_flags = libc::IFF_UP as _;
    // SAFETY: this request reads one ifreq.
    done(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request) })
}
