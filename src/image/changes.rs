//! The folder that takes the changes to an image's root. It is locked for as long as it is in use,
//! and a sweeper removes it afterwards.

use std::{
    ffi::CString,
    fs::File,
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    path::{Path, PathBuf},
    sync::OnceLock,
};

use isolate::{
    Sweep,
    sys::{self, process::Forked},
};
use launch::{
    Cannot, Error, Result,
    plan::{Identity, Plan, c_path},
    supervisor::{ENDED, Init, channel_pair},
};
use nix::{
    sys::socket::{Shutdown, shutdown},
    unistd::read,
};
use rustix::fs::{self, AtFlags, FlockOperation, Gid, Mode, OFlags, Uid};

pub(crate) struct Changes {
    /// init makes `upper` and `work` in it.
    pub(crate) folder: OwnedFd,
    #[cfg_attr(not(feature = "services"), expect(dead_code))]
    pub(crate) path: PathBuf,
    roots: File,
    name: CString,
    user_namespace: OnceLock<File>,
    sweeper: OnceLock<(Forked, OwnedFd)>,
}

fn make_locked(roots: &File, name: &CString, owner: &Identity) -> io::Result<OwnedFd> {
    loop {
        fs::mkdirat(roots, name, Mode::RWXU)?;
        // Until it is locked, a sweeper may take it for a dead sandbox's.
        let folder = match fs::openat(
            roots,
            name,
            OFlags::DIRECTORY | OFlags::CLOEXEC,
            Mode::empty(),
        ) {
            Err(rustix::io::Errno::NOENT) => continue,
            folder => folder?,
        };
        fs::flock(&folder, FlockOperation::LockExclusive)?;
        if fs::fstat(&folder)?.st_nlink == 0 {
            continue;
        }
        if owner.is_stand_in {
            let (uid, gid) = (Uid::from_raw(owner.host_uid), Gid::from_raw(owner.host_gid));
            fs::fchown(&folder, Some(uid), Some(gid))?;
        }
        return Ok(folder);
    }
}

impl Changes {
    pub(super) fn new(roots: &Path, plan: &Plan) -> Result<Self> {
        let (path, name) = (roots.join(&plan.id), c_path(&plan.id)?);
        let action = format_args!(
            "make a folder for the root's changes in {}",
            roots.display()
        );
        let roots = File::open(roots).cannot(action)?;
        Ok(Self {
            folder: make_locked(&roots, &name, &plan.identity).cannot(action)?,
            path,
            roots,
            name,
            user_namespace: OnceLock::new(),
            sweeper: OnceLock::new(),
        })
    }

    /// It is known once the sandbox has started, and its top may be closed to the caller.
    pub(crate) fn upper(&self) -> Result<OwnedFd> {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        fs::openat(&self.folder, c"upper", flags, Mode::empty()).cannot("open the root's changes")
    }

    /// It must come before init goes on, and puts itself out of reach.
    pub(super) fn note_namespace(&self, init: &Init) -> Result<()> {
        let opened = File::open(format!("/proc/{}/ns/user", init.pid()));
        let _ = (self.user_namespace).set(opened.cannot("open the sandbox's user namespace")?);
        Ok(())
    }

    /// The sandbox's, in which every owner of these files is mapped.
    pub(crate) fn user_namespace(&self) -> Result<BorrowedFd<'_>> {
        (self.user_namespace.get().map(AsFd::as_fd)).ok_or_else(|| Error::setup(ENDED))
    }

    /// It is best called while init builds the root. `init` is its pidfd, or `None` once it has
    /// exited.
    pub(crate) fn start_sweeper(&self, init: Option<BorrowedFd>) -> Result<()> {
        let (ours, theirs) = channel_pair()?;
        let sweep = Sweep {
            roots: self.roots.as_fd(),
            name: &self.name,
            root: self.folder.as_fd(),
            user: self.user_namespace()?,
            channel: theirs.as_fd(),
            init: init.unwrap_or(theirs.as_fd()),
        };
        let _ = self
            .sweeper
            .set((sweep.start().cannot("start a process")?, ours));
        Ok(())
    }

    /// For a supervisor that is about to exit, and leaves the sweeper to finish. That must not
    /// still hold the supervisor's locks.
    pub(crate) fn release(&self) {
        self.sweeper.get().inspect(|it| _ = read(&it.1, &mut [0]));
    }
}

impl Drop for Changes {
    fn drop(&mut self) {
        if self.sweeper.get().is_none()
            && fs::unlinkat(&self.roots, &self.name, AtFlags::REMOVEDIR).is_err()
        {
            // Failing that, the next sandbox's sweeper removes it.
            let _ = self.start_sweeper(None);
        }
        if let Some((sweeper, channel)) = self.sweeper.get() {
            let _ = shutdown(channel.as_raw_fd(), Shutdown::Write);
            let _ = sys::process::reap(Some(sweeper.pid), true);
        }
    }
}
