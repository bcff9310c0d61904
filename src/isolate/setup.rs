//! All that init is told, as data. It only borrows, so nothing has to be freed after the clone.

use std::{
    ffi::CStr,
    os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd},
};

use seccompiler::sock_filter;

use crate::{image_root::ImageLayers, ruleset::Ruleset, scratch::Scratch, step::Step};

/// The uid and gid inside a sandbox, unless it has an image.
pub const USER_ID: u32 = 1000;
pub const HOSTNAME: &str = "hutch";

pub struct Setup<'a> {
    /// How to build the root, in order.
    pub steps: &'a [Step],
    /// With this, init is root inside, and keeps the capabilities that an image's programs need.
    pub image: Option<&'a ImageLayers>,
    /// A sandbox that has this gets no namespaces, and no root of its own.
    pub scratch: Option<&'a Scratch>,
    /// Where its namespaces are made, for a sandbox that a template forks into.
    pub nest: Option<Nest<'a>>,
    /// Whether other sandboxes are nested in it.
    pub is_template: bool,
    /// Only a caller who maps another user's ids may drop the groups.
    pub clears_groups: bool,
    pub cgroup: CgroupFiles<'a>,
    pub ruleset: Option<&'a Ruleset>,
    /// A filter that init can do its job under. It is installed once for all commands, while the
    /// root is still being built.
    pub inits_filter: Option<&'a [sock_filter]>,
    /// Each command installs this, then the ceiling, then its own filter.
    pub listener: Option<Listener<'a>>,
    pub ceiling: Option<&'a [sock_filter]>,
    pub commands_filter: Option<&'a [sock_filter]>,
    /// RLIMIT_NPROC, where it stands in for a cgroup.
    pub task_rlimit: Option<u64>,
    /// The working folder, if its files are lost on exit, and how many of them the steps make.
    pub disposable_cwd: Option<(&'a CStr, u64)>,
    pub has_disk_limit: bool,
    /// Whether no cgroup counts the memory, so that the largest process is worth reporting.
    pub reports_memory: bool,
}

/// A template's user and pid namespaces, and its `/proc`.
pub struct Nest<'a> {
    pub user: BorrowedFd<'a>,
    pub pid: BorrowedFd<'a>,
    pub proc: BorrowedFd<'a>,
}

#[derive(Default)]
pub struct CgroupFiles<'a> {
    /// The v2 folder, for `CLONE_INTO_CGROUP`.
    pub folder: Option<BorrowedFd<'a>>,
    /// The files that init writes "0" to, first to enter and in the end to leave. On v2 only a
    /// nested sandbox has one.
    pub entrances: Vec<BorrowedFd<'a>>,
    pub exits: Vec<BorrowedFd<'a>>,
}

/// A filter that holds system calls for the supervisor.
pub struct Listener<'a> {
    pub filter: &'a [sock_filter],
    /// Each command sends its filter's listener through here.
    pub channel: BorrowedFd<'a>,
    /// Whether every execve is seen, so that the misses of a search on PATH must be skipped.
    pub sees_execs: bool,
}

impl Setup<'_> {
    /// init's uid and gid.
    pub(crate) fn user_id(&self) -> u32 {
        self.image.map_or(USER_ID, |_| 0)
    }

    pub(crate) fn has_namespaces(&self) -> bool {
        self.scratch.is_none()
    }

    /// The descriptors that init keeps, sorted.
    pub(crate) fn descriptors(&self, channel: BorrowedFd) -> Vec<RawFd> {
        let trees = self.steps.iter().flat_map(|step| step.action.trees());
        let trees = trees.filter_map(|tree| tree.prepared.as_ref().map(AsFd::as_fd));
        let cgroup = self.cgroup.entrances.iter().chain(&self.cgroup.exits);
        let mut keep: Vec<_> = (trees.chain([channel]).chain(cgroup.copied()))
            .chain(self.cgroup.folder.filter(|_| !self.has_namespaces()))
            .chain(self.ruleset.map(|it| it.fd.as_fd()))
            .chain(self.scratch.map(|it| it.folder.as_fd()))
            .chain(self.listener.as_ref().map(|it| it.channel))
            .map(|fd| fd.as_raw_fd())
            .collect();
        keep.sort_unstable();
        keep
    }
}
