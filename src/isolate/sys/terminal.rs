//! Pseudo-terminals, their size, and their place in a session.

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use nix::Result;

use super::{done, new_fd};

/// Unlocks and opens the other end of `master`, without going through any path.
pub fn open_peer(master: BorrowedFd) -> Result<OwnedFd> {
    let flags = libc::O_RDWR | libc::O_NOCTTY | libc::O_CLOEXEC;
    // SAFETY: the first request reads one int, and the second returns a new descriptor.
    unsafe {
        done(libc::ioctl(master.as_raw_fd(), libc::TIOCSPTLCK, &0))?;
        new_fd(libc::ioctl(master.as_raw_fd(), libc::TIOCGPTPEER, flags))
    }
}

/// The rows, the columns, and both in pixels.
pub fn size(terminal: BorrowedFd) -> Result<[u16; 4]> {
    let mut size = [0; 4];
    // SAFETY: a winsize is four shorts, which the request writes.
    done(unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCGWINSZ, &mut size) }).map(|()| size)
}

pub fn copy_size(from: BorrowedFd, to: BorrowedFd) -> Result<()> {
    // SAFETY: a winsize is four shorts, which the request reads.
    done(unsafe { libc::ioctl(to.as_raw_fd(), libc::TIOCSWINSZ, &size(from)?) })
}

pub fn set_size(terminal: BorrowedFd, rows: u16, columns: u16) -> Result<()> {
    let size = [rows, columns, 0, 0];
    // SAFETY: a winsize is four shorts, which the request reads.
    done(unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCSWINSZ, &size) })
}

/// Makes `terminal` the controlling terminal of the session that the caller leads.
pub(crate) fn take_control(terminal: BorrowedFd) -> Result<()> {
    // SAFETY: the argument is a plain int.
    done(unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCSCTTY, 0) })
}
