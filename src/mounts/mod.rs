//! The mounts of a running sandbox: reading their table, and changing it through a mount helper.

pub(crate) mod names;

use std::{
    ffi::{CString, OsStr},
    fs,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::{Path, PathBuf},
};

use isolate::{
    Covered, MountTask, Notice, Step, Tree,
    sys::{self, fd::Passed},
};
use launch::{
    Cannot, Result, kernel_file,
    supervisor::{Init, channel_pair},
};
use nix::errno::Errno;

use crate::namespaces::Namespaces;

pub(crate) struct Mounts {
    namespaces: Namespaces,
    table: PathBuf,
}

/// Where a mount is now. The workload can move one that lies in a folder of its own.
pub(crate) struct Location {
    pub(crate) path: PathBuf,
    pub(crate) has_submounts: bool,
}

impl Mounts {
    pub(crate) fn of(init: &Init) -> Result<Self> {
        Ok(Self {
            namespaces: Namespaces::of(init)?,
            table: format!("/proc/{}/mountinfo", init.pid()).into(),
        })
    }

    pub(crate) fn run(&self, task: &MountTask) -> nix::Result<(u64, Passed)> {
        let (ours, theirs) = channel_pair().map_err(|_| Errno::EMFILE)?;
        let namespaces = [&self.namespaces.user, &self.namespaces.mount].map(AsFd::as_fd);
        let helper = isolate::start_mount_helper(task, namespaces, theirs.as_fd())?;
        drop(theirs);
        sys::process::reap(Some(helper.pid), true)?;
        match Notice::receive(ours.as_fd())? {
            Some((Notice::Mounted(id), fds)) => Ok((id, fds)),
            Some((Notice::Failed(failure), _)) => Err(failure.errno),
            _ => Err(Errno::ECHILD),
        }
    }

    /// The sandbox's root, and a writable view of its tmpfs.
    pub(crate) fn roots(&self) -> Result<(OwnedFd, OwnedFd)> {
        let roots = self.run(&MountTask::Roots);
        let roots = roots.and_then(|(_, [root, tmpfs, ..])| root.zip(tmpfs).ok_or(Errno::EPROTO));
        roots.cannot("reach the sandbox's root")
    }

    pub(crate) fn attach(
        &self,
        init: &Init,
        tree: &Tree,
        guards: &[Step],
        target: BorrowedFd,
    ) -> nix::Result<u64> {
        self.run(&MountTask::Attach(&init.setup(), tree, guards, target))
            .map(|(id, _)| id)
    }

    pub(crate) fn cover(&self, init: &Init, entries: &[(OwnedFd, &Covered)]) -> nix::Result<()> {
        self.run(&MountTask::Cover(&init.setup(), entries))
            .map(drop)
    }

    /// Runs a task that makes a detached copy of a tree.
    pub(crate) fn copy(&self, task: &MountTask) -> nix::Result<OwnedFd> {
        let (_, [copy, ..]) = self.run(task)?;
        copy.ok_or(Errno::EPROTO)
    }

    pub(crate) fn detach(&self, id: u64, path: &Path, lazily: bool) -> nix::Result<()> {
        let c_string = |part: &OsStr| CString::new(part.as_encoded_bytes()).or(Err(Errno::EINVAL));
        let (folder, name) = path.parent().zip(path.file_name()).ok_or(Errno::EINVAL)?;
        let (folder, name) = (&c_string(folder.as_os_str())?, &c_string(name)?);
        let task = MountTask::Detach {
            folder,
            name,
            id,
            lazily,
        };
        self.run(&task).map(drop)
    }

    pub(crate) fn locate(&self, id: u64) -> Result<Option<Location>> {
        let table = fs::read(&self.table).cannot("read the sandbox's mounts")?;
        let id = id.to_string().into_bytes();
        let (mut path, mut has_submounts) = (None, false);
        for entry in kernel_file::mounts(&table) {
            has_submounts |= entry.parent == id;
            path = path.or_else(|| (entry.id == id).then(|| entry.point()));
        }
        Ok(path.map(|path| Location {
            path,
            has_submounts,
        }))
    }
}
