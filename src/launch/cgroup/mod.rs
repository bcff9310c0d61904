//! A sandbox's cgroup, on v1 or v2: its limits, its usage and its removal.
//! Either every limit that was asked for is in force, or no cgroup is made.

mod folder;
mod hierarchy;
mod limits;
mod oom;
mod placement;
mod systemd;
#[cfg(test)]
mod tests;

use std::{
    fs::File,
    os::fd::{AsFd, BorrowedFd},
    path::PathBuf,
    time::Duration,
};

use cgroups_rs::fs::{cpu::CpuController, pid::PidController};
use isolate::CgroupFiles;
use nix::{fcntl::OFlag, poll::PollFlags};

pub(crate) use self::limits::with_init;
pub use self::{
    folder::{Folder, V1_FREEZER_STATE},
    hierarchy::Version,
};
use self::{
    hierarchy::{Membership, Node},
    oom::OomWatch,
};
use crate::{
    error::{Error, Result},
    kernel_file::{counter, read_text},
    outcome::Limits,
};

/// The cgroup of one sandbox. Dropping it removes it, so reap its processes first.
pub struct Cgroup {
    version: Version,
    /// Whether init is cloned into it, and need not enter.
    is_birthplace: bool,
    oom: Option<OomWatch>,
    /// One for each v1 hierarchy in use, or the only one of v2.
    members: Vec<Member>,
}

/// The sandbox's place in one hierarchy.
struct Member {
    controllers: Vec<&'static str>,
    /// The `tasks` file on v1, the folder itself on v2.
    entrance: File,
    /// The `tasks` file of the v1 cgroup above, if we may write it.
    exit: Option<File>,
    folder: Folder,
    anchor: Option<Folder>,
}

impl Cgroup {
    /// Makes the cgroup of sandbox `id`, a name that no other sandbox has or will have.
    ///
    /// The error is `Unsupported` when this host or login has no usable cgroup. Its message
    /// is then a clause that gives the cause and the fix.
    pub fn create(id: &str, limits: &Limits) -> Result<Self> {
        limits::check(limits)?;
        let membership = Membership::read()?;
        let version = membership.version();
        let mut members = Vec::new();
        for place in placement::choose(&membership, &limits::controllers(limits, version))? {
            let anchor = place.anchor(id)?;
            let folder = Folder::create(place.parent, id)?;
            let entrance = match version {
                Version::V1 => folder.open("tasks", OFlag::O_WRONLY)?,
                Version::V2 => folder.open("", OFlag::O_DIRECTORY)?,
            };
            let exit = (version == Version::V1).then(|| folder.open("../tasks", OFlag::O_WRONLY));
            for controller in &place.controllers {
                limits::apply(limits, controller, folder.path(), version == Version::V2)?;
            }
            members.push(Member {
                controllers: place.controllers,
                entrance,
                exit: exit.and_then(Result::ok),
                folder,
                anchor,
            });
        }
        let mut cgroup = Self {
            version,
            is_birthplace: version == Version::V2,
            oom: None,
            members,
        };
        if let Some(folder) = cgroup.folder("memory") {
            cgroup.oom = Some(OomWatch::new(folder, version)?);
        }
        Ok(cgroup)
    }

    /// Sets the one of `limits` that belongs to `controller`, on a cgroup in use. A memory limit
    /// must be above the use: v2 would kill to get below it, and v1 would fail half way.
    pub fn change(&self, controller: &str, limits: &Limits) -> Result<()> {
        let folder = self.folder(controller).ok_or_else(|| {
            Error::unsupported(format!(
                "this sandbox has no {controller} controller; set that limit at its start"
            ))
        })?;
        let v2 = self.version == Version::V2;
        if controller == "memory" && !v2 {
            limits::make_way_on_v1(limits, folder.path());
        }
        limits::apply(limits, controller, folder.path(), v2)
    }

    /// An empty cgroup in which the processes of sandbox `id` can be frozen.
    pub fn freezer(&self, id: &str) -> Result<(Folder, Version)> {
        let parent = match self.version {
            Version::V1 => {
                let membership = Membership::read()?;
                let hierarchy = membership.hierarchy("freezer").ok_or_else(|| {
                    Error::unsupported("this host's cgroup v1 has no freezer; mount it")
                })?;
                membership.open_own(hierarchy)?.0
            }
            // It has no controllers of its own, so the sandbox's limits go on to count for it.
            Version::V2 => Node::open(self.members[0].folder.path().into())?,
        };
        Ok((Folder::create(parent, id)?, self.version))
    }

    /// "v1" or "v2".
    pub fn version(&self) -> &'static str {
        match self.version {
            Version::V1 => "v1",
            Version::V2 => "v2",
        }
    }

    /// The ways in and out. A process that has left on v1 no longer holds up the cgroup's removal
    /// while the kernel takes its namespaces apart. Every descriptor is close-on-exec.
    pub fn files(&self) -> CgroupFiles<'_> {
        let mut entrances = self.members.iter().map(|member| member.entrance.as_fd());
        let exits = self.members.iter().flat_map(|member| &member.exit);
        CgroupFiles {
            folder: self.is_birthplace.then(|| entrances.next()).flatten(),
            entrances: entrances.collect(),
            exits: exits.map(AsFd::as_fd).collect(),
        }
    }

    /// Has processes enter through a file on v2 too, for those that may not clone into it.
    pub fn enter_by_file(&mut self) -> Result<()> {
        if std::mem::take(&mut self.is_birthplace) {
            let only = &mut self.members[0];
            only.entrance = only.folder.open("cgroup.procs", OFlag::O_WRONLY)?;
        }
        Ok(())
    }

    /// Whether init has a way out of every hierarchy.
    pub(crate) fn can_be_left(&self) -> bool {
        self.members.iter().all(|member| member.exit.is_some())
    }

    /// Does now what dropping it would, for a caller that will never drop it.
    pub(crate) fn remove(&self) {
        let folders =
            (self.members.iter()).flat_map(|it| [&it.folder].into_iter().chain(&it.anchor));
        folders.for_each(Folder::remove);
    }

    /// The world-readable folders, each with its controller's name on v1 and with "" on v2.
    pub fn folders(&self) -> Vec<(&'static str, PathBuf)> {
        let mut folders = Vec::new();
        for member in &self.members {
            let names = match self.version {
                Version::V1 => member.controllers.as_slice(),
                Version::V2 => &[""],
            };
            for name in names {
                folders.push((*name, member.folder.path().to_owned()));
            }
        }
        folders
    }

    /// The caller's own cgroup in each v1 hierarchy that has one of `controllers` and that the
    /// sandbox has no cgroup in. Those that are not mounted are left out.
    pub(crate) fn callers_folders(&self, controllers: &[&str]) -> Vec<PathBuf> {
        let Some(Ok(membership)) = (self.version == Version::V1).then(Membership::read) else {
            return Vec::new();
        };
        let is_unused = |name| self.folder(name).is_none();
        let mut folders: Vec<_> = (controllers.iter())
            .filter_map(|controller| membership.hierarchy(controller))
            .filter(|hierarchy| hierarchy.name.split(',').all(is_unused))
            .filter_map(|hierarchy| Some(membership.open_own(hierarchy).ok()?.0.path))
            .collect();
        folders.dedup();
        folders
    }

    /// What to poll for a sign that [`Self::oom_kills`] may have risen.
    pub(crate) fn oom_watch(&self) -> Option<(BorrowedFd<'_>, PollFlags)> {
        self.oom.as_ref().map(OomWatch::readiness)
    }

    /// How many of the sandbox's processes the kernel killed for want of memory, whichever
    /// limit it was serving. Also re-arms the watch.
    pub(crate) fn oom_kills(&self) -> Result<u64> {
        self.oom.as_ref().map_or(Ok(0), OomWatch::kills)
    }

    /// The CPU time of all processes so far. On v1 it needs a limit on that.
    pub fn cpu_time(&self) -> Option<Duration> {
        match self.version {
            Version::V1 => (self.number("cpuacct", "cpuacct.usage")).map(Duration::from_nanos),
            Version::V2 => {
                let path = self.members[0].folder.path().to_owned();
                let stat = CpuController::new(path, PathBuf::new(), true).cpu().stat;
                counter(&stat, "usage_usec").map(Duration::from_micros)
            }
        }
    }

    /// The memory in use now, in bytes. It needs a memory limit.
    pub fn memory(&self) -> Option<u64> {
        match self.version {
            Version::V1 => self.number("memory", "memory.usage_in_bytes"),
            Version::V2 => self.number("memory", "memory.current"),
        }
    }

    /// The most memory in use at once, in bytes. It needs a memory limit.
    pub(crate) fn peak_memory(&self) -> Option<u64> {
        match self.version {
            Version::V1 => self.number("memory", "memory.max_usage_in_bytes"),
            Version::V2 => self.number("memory", "memory.peak"),
        }
    }

    /// How many new processes and threads the task limit refused.
    pub(crate) fn refused_forks(&self) -> u64 {
        let events = self.folder("pids").and_then(|folder| {
            let v2 = self.version == Version::V2;
            let pids = PidController::new(folder.path().to_owned(), PathBuf::new(), v2);
            pids.get_pid_events().ok()
        });
        events.unwrap_or(0)
    }

    fn number(&self, controller: &str, file: &str) -> Option<u64> {
        let text = read_text(self.folder(controller)?.path().join(file));
        text.ok()?.trim_end().parse().ok()
    }

    fn folder(&self, controller: &str) -> Option<&Folder> {
        let mut members = self.members.iter();
        let member = members.find(|member| member.controllers.contains(&controller))?;
        Some(&member.folder)
    }
}
