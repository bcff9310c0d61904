//! The mounts of a running sandbox: reading their table, and changing it through a mount helper.

pub(crate) mod names;

use std::{
    fs, io,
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

use self::names::{Names, c_string};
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

    /// The sandbox's tree as the workload sees it, and a writable view of the tmpfs at `top`.
    pub(crate) fn names(&self, init: &Init, top: &'static str) -> Result<[Names; 2]> {
        let (top, identity) = (Path::new(top), &init.plan.identity);
        let fetch = || -> io::Result<_> {
            let (_, fds) = self.run(&MountTask::Folder(&c_string(top.as_os_str())?))?;
            let [Some(seen), Some(writable), ..] = fds else {
                return Err(Errno::EPROTO.into());
            };
            let names = |root| -> io::Result<_> {
                let user = init.plan.is_image.then(|| self.namespaces.user.try_clone());
                Ok(Names {
                    root,
                    top,
                    owner: (identity.host_uid.into(), identity.host_gid.into()),
                    user_namespace: user.transpose()?,
                })
            };
            Ok([names(seen)?, names(writable)?])
        };
        fetch().cannot("reach the sandbox's root")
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

    /// The ids of the mounts at and below a path, as `/proc` spells them.
    pub(crate) fn ids_below(&self, path: &Path) -> Result<Vec<Vec<u8>>> {
        let table = fs::read(&self.table).cannot("read the sandbox's mounts")?;
        let below = kernel_file::mounts(&table).filter(|it| it.point().starts_with(path));
        Ok(below.map(|it| it.id.into()).collect())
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
