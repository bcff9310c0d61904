//! One call on an entry of a folder, which can also be made as root of an image. Its owner has every
//! capability there, but they only open other users' files to a process that is inside.

use std::{
    ffi::CStr,
    os::fd::{BorrowedFd, OwnedFd},
};

use nix::{
    Result,
    errno::Errno,
    fcntl::{OpenHow, openat2},
    sched::{CloneFlags, setns},
    sys::stat::{Mode, SFlag, mkdirat, mknodat},
    unistd::{UnlinkatFlags, symlinkat, unlinkat},
};

use super::{
    privileges,
    process::{self, Stack},
    signal::AllBlocked,
};

#[derive(Clone, Copy)]
pub enum Errand<'a> {
    Open(OpenHow),
    MakeFolder,
    MakeFile,
    Link(&'a CStr),
    Remove(UnlinkatFlags),
}

impl Errand<'_> {
    /// Returns what it has opened.
    pub fn run(self, folder: BorrowedFd, name: &CStr) -> Result<Option<OwnedFd>> {
        match self {
            Self::Open(how) => return openat2(folder, name, how).map(Some),
            Self::MakeFolder => mkdirat(folder, name, Mode::from_bits_truncate(0o755)),
            Self::MakeFile => mknodat(folder, name, SFlag::S_IFREG, Mode::empty(), 0),
            Self::Link(target) => symlinkat(target, folder, name),
            Self::Remove(flags) => unlinkat(folder, name, flags),
        }
        .map(|()| None)
    }

    /// Like `run`, in a short-lived process that joins the namespace `user`.
    #[inline(never)] // Its stack would be in every caller's frame.
    pub fn run_as_root(
        self,
        user: BorrowedFd,
        folder: BorrowedFd,
        name: &CStr,
    ) -> Result<Option<OwnedFd>> {
        let mut done = Err(Errno::ECHILD);
        let mut job = || {
            done = setns(user, CloneFlags::CLONE_NEWUSER)
                .and_then(|()| privileges::become_user(0, 0))
                .and_then(|()| self.run(folder, name))
        };
        let (_blocked, flags) = (AllBlocked::new()?, libc::CLONE_VFORK | libc::CLONE_FILES);
        // SAFETY: the job only makes system calls, signals are blocked, and CLONE_VFORK waits for it.
        let child =
            unsafe { process::share_memory(flags, &Stack::<{ 32 * 1024 }>::new(), &mut job) }?;
        process::reap(Some(child), true)?;
        done
    }
}
