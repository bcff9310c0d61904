//! A process that outlasts a sandbox in an image, to remove its root's changes. So nobody has to
//! wait for that, and it is done even if the supervisor is killed.

use std::{
    ffi::CStr,
    os::fd::{AsFd, AsRawFd, BorrowedFd},
};

use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sched::{CloneFlags, setns},
    unistd::setpgid,
};
use rustix::fs::{self, AtFlags, FlockOperation, Mode, OFlags};

use crate::{
    ExitOnDrop,
    sys::{self, process::Forked},
};

pub struct Sweep<'a> {
    /// The folder of all roots, each of which is locked while it is in use.
    pub roots: BorrowedFd<'a>,
    pub name: &'a CStr,
    /// That root, with its lock.
    pub root: BorrowedFd<'a>,
    /// The user namespace in which its owners are mapped.
    pub user: BorrowedFd<'a>,
    /// The work begins when the supervisor's end of this has closed, and `init` has exited.
    pub channel: BorrowedFd<'a>,
    pub init: BorrowedFd<'a>,
}

impl Sweep<'_> {
    /// Forks the sweeper. It sends a byte once it holds no other descriptor of the caller's.
    pub fn start(&self) -> nix::Result<Forked> {
        let keep = [self.roots, self.root, self.user, self.channel, self.init];
        let mut keep = keep.map(|fd| fd.as_raw_fd());
        keep.sort_unstable();
        let _blocked = sys::signal::AllBlocked::new()?;
        // SAFETY: the child only runs this module's code, and ends in `exit` even if that panics.
        if let Some(child) = unsafe { sys::process::fork(0, None) }? {
            // Whoever kills the caller's job must miss it. That only fails if it has gone.
            let _ = setpgid(child.pid, child.pid);
            return Ok(child);
        }
        let _never_return = ExitOnDrop;
        // SAFETY: it uses only the kept descriptors, and never returns to the others' owners.
        unsafe { sys::fd::close_all_except(&keep) }.unwrap_or_else(|_| sys::process::exit(1));
        let _ = sys::fd::send(self.channel, b".", &[]);
        for event in [self.channel, self.init] {
            while poll(
                &mut [PollFd::new(event, PollFlags::POLLIN)],
                PollTimeout::NONE,
            )
            .is_err()
            {}
        }
        if setns(self.user, CloneFlags::CLONE_NEWUSER).is_ok() {
            let _ = self.remove(self.root, self.name);
            // Those whose sweeper was killed too, as at a reboot.
            let _ = sys::folder::find(self.roots, |entry| {
                let _ = self.remove_if_dead(entry.file_name());
                None::<()>
            });
        }
        sys::process::exit(0)
    }

    fn remove_if_dead(&self, name: &CStr) -> rustix::io::Result<()> {
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW;
        let root = fs::openat(self.roots, name, flags, Mode::empty())?;
        fs::flock(&root, FlockOperation::NonBlockingLockExclusive)?;
        match fs::fstat(&root)?.st_nlink {
            // Its name may be another's by now.
            0 => Ok(()),
            _ => self.remove(root.as_fd(), name),
        }
    }

    fn remove(&self, root: BorrowedFd, name: &CStr) -> rustix::io::Result<()> {
        let _ = sys::folder::empty(root);
        fs::unlinkat(self.roots, name, AtFlags::REMOVEDIR)
    }
}
