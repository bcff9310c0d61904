//! A tree of processes as the host's `/proc` shows it. Working from outside, the supervisor needs
//! no share of a CPU quota that the workload has used up.

use std::{
    collections::HashSet,
    fs::{self, File},
    io,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
        unix::fs::OpenOptionsExt,
    },
    path::{Path, PathBuf},
    time::Duration,
};

use isolate::{EXEC_PARENT_EXIT_SIGNAL, sys};
use nix::unistd::{SysconfVar, sysconf};

use super::init::Init;
use crate::kernel_file;

/// A process, held by a descriptor so that it is never confused with a later one of its number.
pub struct Process {
    pid: i32,
    pidfd: OwnedFd,
}

/// A process, by what tells it from a later one of its number. Unlike a descriptor, this is free.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Known {
    pub(crate) pid: i32,
    start_time: u64,
}

impl Known {
    /// `None` once it has been reaped.
    pub(crate) fn open(self) -> Option<Process> {
        let (pid, pidfd) = (self.pid, sys::process::open_pidfd(self.pid).ok()?);
        let process = Process { pid, pidfd };
        (process.known_by(&Stat::of(&process.folder())?) == self).then_some(process)
    }
}

/// The fields of `/proc/PID/stat`, numbered as in proc(5).
pub struct Stat(String);

impl Stat {
    /// Of the process or thread with this folder in `/proc`.
    pub fn of(folder: &Path) -> Option<Self> {
        let bytes = fs::read(folder.join("stat")).ok()?;
        // The name, in brackets, is the workload's choice, and may hold anything.
        let rest = bytes.rsplit(|&byte| byte == b')').next()?;
        String::from_utf8(rest.into()).ok().map(Self)
    }

    pub fn parent(&self) -> i32 {
        self.field(4) as i32
    }

    pub fn session(&self) -> i32 {
        self.field(6) as i32
    }

    /// The CPU time of the descendants that it has reaped.
    pub(crate) fn childrens_time(&self) -> Duration {
        let ticks_a_second = sysconf(SysconfVar::CLK_TCK).ok().flatten().unwrap_or(100);
        Duration::from_secs(self.field(16) + self.field(17)) / ticks_a_second as u32
    }

    /// Whether it runs, or waits for a core or a disk.
    pub(crate) fn is_running(&self) -> bool {
        self.0.trim_start().starts_with(['R', 'D'])
    }

    /// For a child of init, whether it is an exec parent.
    pub fn exits_as_exec_parent(&self) -> bool {
        self.field(38) == EXEC_PARENT_EXIT_SIGNAL as u64
    }

    pub fn field(&self, number: usize) -> u64 {
        let text = self.0.split_whitespace().nth(number - 3);
        text.and_then(|text| text.parse().ok()).unwrap_or(0)
    }

    /// A zombie leader may still have threads that run.
    pub fn is_dead(&self) -> bool {
        self.0.trim_start().starts_with(['Z', 'X']) && self.field(20) <= 1
    }
}

/// The folders of a process's threads.
pub fn tasks(pid: i32) -> impl Iterator<Item = PathBuf> {
    let threads = fs::read_dir(format!("/proc/{pid}/task"));
    (threads.into_iter().flatten().flatten()).map(|thread| thread.path())
}

/// The system call that a thread sleeps in.
pub fn current_call(task: &Path) -> Option<libc::c_long> {
    if let Ok(call) = fs::read_to_string(task.join("syscall")) {
        return call.split(' ').next()?.parse().ok();
    }
    // That file is closed for another user's thread, and this one tells the calls that matter.
    let place = fs::read_to_string(task.join("wchan")).ok()?;
    let calls = [
        ("restart", libc::SYS_restart_syscall),
        ("nanosleep", libc::SYS_nanosleep),
        ("pipe_write", libc::SYS_write),
        ("clone", libc::SYS_clone),
        ("vfork", libc::SYS_clone),
    ];
    Some(calls.iter().find(|it| place.contains(it.0))?.1)
}

pub fn child_ids(pid: i32) -> Vec<i32> {
    tasks(pid)
        .flat_map(|thread| fs::read_to_string(thread.join("children")))
        .flat_map(|list| list.split(' ').flat_map(str::parse).collect::<Vec<_>>())
        .collect()
}

impl Process {
    pub fn from_pidfd(pidfd: OwnedFd) -> Option<Self> {
        let pid = kernel_file::field(format!("/proc/self/fdinfo/{}", pidfd.as_raw_fd()), "Pid:")?;
        let pid = pid.parse().ok().filter(|&pid| pid > 0)?;
        Some(Self { pid, pidfd })
    }

    /// Without namespaces, init is the child of the process that we started.
    pub fn of_init(init: &Init) -> Option<Self> {
        let started = Self::from_pidfd(init.pidfd().try_clone_to_owned().ok()?)?;
        match init.plan.has_namespaces {
            true => Some(started),
            false => started.children().next().map(|(child, _)| child),
        }
    }

    pub fn known_by(&self, stat: &Stat) -> Known {
        Known {
            pid: self.pid,
            start_time: stat.field(22),
        }
    }

    pub fn signal(&self, signal: i32) -> bool {
        sys::process::signal(self.pidfd.as_fd(), signal).is_ok()
    }

    pub fn children(&self) -> impl Iterator<Item = (Self, Stat)> {
        child_ids(self.pid).into_iter().filter_map(|pid| {
            let child = Self {
                pid,
                pidfd: sys::process::open_pidfd(pid).ok()?,
            };
            // Both still exist after the reading, so both numbers still meant them.
            let stat = Stat::of(&child.folder()).filter(|stat| stat.parent() == self.pid)?;
            (child.signal(0) && self.signal(0)).then_some((child, stat))
        })
    }

    /// Whether its children can be listed. A walk takes a list that it can't read for empty.
    pub fn is_inspectable(&self) -> bool {
        fs::read(format!("/proc/{0}/task/{0}/children", self.pid)).is_ok() || !self.signal(0)
    }

    /// For init, which has one thread: a quicker way to learn that a walk would meet nothing.
    pub fn is_alone(&self) -> bool {
        let children = format!("/proc/{0}/task/{0}/children", self.pid);
        kernel_file::read_text(children).is_ok_and(|list| list.is_empty())
    }

    pub fn pid(&self) -> i32 {
        self.pid
    }

    /// What its descriptor stands for. Those of another user's process can only be borrowed.
    pub(crate) fn file(&self, number: i32) -> io::Result<File> {
        let link = self.folder().join(format!("fd/{number}"));
        match File::options()
            .read(true)
            .custom_flags(libc::O_PATH)
            .open(link)
        {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                Ok(sys::process::copy_fd(self.as_fd(), number)?.into())
            }
            opened => opened,
        }
    }

    pub fn folder(&self) -> PathBuf {
        format!("/proc/{}", self.pid).into()
    }

    /// Shows `visit` a link in `/proc` for each of the first `most` descriptors of its thread `task`.
    pub fn each_open(&self, task: &Path, most: usize, visit: &mut dyn FnMut(PathBuf)) {
        match fs::read_dir(task.join("fd")) {
            Ok(links) => links.flatten().take(most).for_each(|it| visit(it.path())),
            // That folder is closed if the process is undumpable, or another user's. The owner of
            // its user namespace may still borrow its descriptors.
            Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => {
                let open = fs::read_dir(task.join("fdinfo")).into_iter();
                let numbers = (open.flatten().flatten().take(most))
                    .flat_map(|it| it.file_name().to_str()?.parse().ok());
                for copy in numbers.flat_map(|it| sys::process::copy_fd(self.as_fd(), it)) {
                    visit(format!("/proc/self/fd/{}", copy.as_raw_fd()).into());
                }
            }
            Err(_) => {}
        }
    }

    /// For init: visits every living process but the exec parents. False if it may have missed one.
    pub fn each_of_workload(&self, mut visit: impl FnMut(&Self)) -> bool {
        self.each_with_stat(|process, _| visit(process))
    }

    pub(crate) fn each_with_stat(&self, mut visit: impl FnMut(&Self, &Stat)) -> bool {
        self.each_with_zombies(|process, stat| {
            if !stat.is_dead() {
                visit(process, stat);
            }
        })
    }

    pub fn each_with_zombies(&self, mut visit: impl FnMut(&Self, &Stat)) -> bool {
        self.walk_whole(&mut |process, stat| {
            if stat.parent() != self.pid || !stat.exits_as_exec_parent() {
                visit(process, stat);
            }
        })
    }

    /// Visits every descendant, parents first. The tree may be deeper than there are descriptors,
    /// so those that wait their turn hold none.
    pub fn walk(&self, visit: &mut dyn FnMut(&Self, &Stat)) {
        let mut waiting = Vec::new();
        let mut expand = |parent: &Self, waiting: &mut Vec<_>| {
            for (child, stat) in parent.children() {
                visit(&child, &stat);
                waiting.push(child.known_by(&stat));
            }
        };
        expand(self, &mut waiting);
        while let Some(known) = waiting.pop() {
            known.open().inspect(|it| expand(it, &mut waiting));
        }
    }

    /// Like `walk`, and says whether it met them all. A process that keeps forking and exiting
    /// can stay ahead of a walk, but its latest child is then listed below one that was met.
    pub fn walk_whole(&self, visit: &mut dyn FnMut(&Self, &Stat)) -> bool {
        let mut met = HashSet::from([self.pid]);
        self.walk(&mut |process, stat| {
            met.insert(process.pid);
            visit(process, stat);
        });
        (met.iter().flat_map(|&pid| child_ids(pid))).all(|pid| met.contains(&pid))
    }
}

impl AsFd for Process {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }
}
