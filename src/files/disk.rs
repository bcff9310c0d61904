//! Holds `--cow` changes on disk to `--disk`. No quota can be set there without privileges, so the
//! layers are measured: at once when the file system's free space says that they may have passed
//! the limit, and otherwise now and then.

use std::{
    collections::BTreeMap,
    fs,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    time::{Duration, Instant},
};

use isolate::sys::{self, process::Forked};
use launch::{
    Cannot, Error, Result, has_passed,
    supervisor::{Init, Process, channel_pair},
};
use nix::sys::{
    statfs::{OVERLAYFS_SUPER_MAGIC, statfs},
    statvfs::fstatvfs,
};

use super::cow::Cows;
use crate::namespaces::Namespaces;

/// The fastest writing that the pauses allow for.
const BYTES_A_SECOND: f64 = 4e9;
const SHORTEST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// Others may free space as fast as the workload takes it, so the free space alone proves nothing.
const ROUTINE_PAUSE: Duration = Duration::from_millis(500);
/// Long enough that the shortest runs need no measurement.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// How many measurements in a row may fail before the sandbox is ended.
const MAX_FAILURES: u32 = 20;
/// The most descriptors that are checked for deleted files in one measurement.
const MAX_DESCRIPTORS: usize = 20_000;

pub(crate) struct DiskLimit {
    limit: u64,
    file_system: OwnedFd,
    /// What the last measurement found, and the free bytes as it began.
    used: u64,
    free: u64,
    look_at: Instant,
    routine_at: Instant,
    failures: u32,
    /// Root reads everything as it is, and would lose that in the sandbox's user namespace.
    user: Option<OwnedFd>,
    measurement: Option<Measurement>,
}

struct Measurement {
    process: Forked,
    channel: OwnedFd,
    began: Instant,
}

impl Drop for Measurement {
    fn drop(&mut self) {
        let _ = self.process.signal(libc::SIGKILL);
        let _ = sys::process::reap(Some(self.process.pid), true);
    }
}

impl DiskLimit {
    /// `None` if nothing needs watching.
    pub(crate) fn of(cows: &Cows, limit: Option<u64>) -> Result<Option<Self>> {
        let (Some(workspace), Some(limit)) = (&cows.workspace, limit) else {
            return Ok(None);
        };
        let file_system = workspace.folder.try_clone().cannot("watch the workspace")?;
        let now = Instant::now();
        Ok(Some(Self {
            limit,
            used: 0,
            free: free_bytes(&file_system)?,
            file_system,
            look_at: now,
            // Earlier runs may have used most of the limit.
            routine_at: now + FIRST_PAUSE,
            failures: 0,
            user: None,
            measurement: None,
        }))
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.measurement.is_none().then_some(self.look_at)
    }

    /// Readable when a measurement is done.
    pub(crate) fn news(&self) -> Option<BorrowedFd<'_>> {
        Some(self.measurement.as_ref()?.channel.as_fd())
    }

    /// Does what is due, and says whether the limit is passed.
    pub(crate) fn is_passed(&mut self, init: &Init, cows: &Cows, has_news: bool) -> Result<bool> {
        if let Some(measurement) = self.measurement.take_if(|_| has_news) {
            self.hear(&measurement, init)?;
        } else if has_passed(self.deadline()) {
            self.look(init, cows)?;
        }
        Ok(self.used > self.limit)
    }

    fn look(&mut self, init: &Init, cows: &Cows) -> Result<()> {
        let (now, free) = (Instant::now(), free_bytes(&self.file_system)?);
        let at_most = self.used.saturating_add(self.free.saturating_sub(free));
        let room = self.limit.saturating_sub(at_most);
        let pause = Duration::from_secs_f64(room as f64 / BYTES_A_SECOND);
        self.look_at = now + pause.clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        if room > 0 && now < self.routine_at {
            return Ok(());
        }
        self.free = free;
        match self.begin(init, cows) {
            Ok(measurement) => self.measurement = Some(measurement),
            Err(error) => self.count_failure(error)?,
        }
        Ok(())
    }

    fn begin(&mut self, init: &Init, cows: &Cows) -> Result<Measurement> {
        if self.user.is_none() && !init.plan.identity.is_stand_in {
            self.user = Some(Namespaces::of(init)?.user);
        }
        let uppers = (0..cows.folders.len()).map(|index| cows.upper(index));
        let uppers = uppers.collect::<Result<Vec<_>>>()?;
        let (channel, theirs) = channel_pair()?;
        let user = self.user.as_ref().map(AsFd::as_fd);
        let process = isolate::measure_disk(&uppers, self.limit, user, theirs.as_fd());
        Ok(Measurement {
            process: process.cannot("start a process")?,
            channel,
            began: Instant::now(),
        })
    }

    fn hear(&mut self, measurement: &Measurement, init: &Init) -> Result<()> {
        let mut bytes = [0; 8];
        let Ok((8, _)) = sys::fd::receive(measurement.channel.as_fd(), &mut bytes) else {
            return self.count_failure(Error::setup("its folders keep moving, or nest too deeply"));
        };
        self.used = u64::from_ne_bytes(bytes).saturating_add(held_after_deletion(init));
        self.failures = 0;
        // Routine measurements get a twentieth of a core at most.
        self.routine_at = Instant::now() + ROUTINE_PAUSE.max(measurement.began.elapsed() * 20);
        Ok(())
    }

    fn count_failure(&mut self, error: Error) -> Result<()> {
        self.failures += 1;
        self.routine_at = Instant::now();
        match self.failures < MAX_FAILURES {
            true => Ok(()),
            false => Err(error),
        }
    }
}

fn free_bytes(file_system: &OwnedFd) -> Result<u64> {
    let space = fstatvfs(file_system).cannot("read the free space")?;
    Ok(space.blocks_free().saturating_mul(space.fragment_size()))
}

/// The bytes in overlays' files that have no name left and are still open.
fn held_after_deletion(init: &Init) -> u64 {
    let pidfd = init.pidfd().try_clone_to_owned().ok();
    let (mut files, mut budget) = (BTreeMap::new(), MAX_DESCRIPTORS);
    let note = |process: &Process| {
        let open = fs::read_dir(process.folder().join("fd")).into_iter();
        for link in open.flatten().flatten().take(budget).map(|it| it.path()) {
            budget -= 1;
            if let Ok(file) = fs::metadata(&link)
                && file.nlink() == 0
                && statfs(&link).is_ok_and(|it| it.filesystem_type() == OVERLAYFS_SUPER_MAGIC)
            {
                files.insert((file.dev(), file.ino()), file.blocks() * 512);
            }
        }
    };
    if let Some(init) = pidfd.and_then(Process::from_pidfd) {
        init.each_of_workload(note);
    }
    files.values().sum()
}
