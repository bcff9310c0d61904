//! Holds a kept home, an image's root and the `--cow` changes on disk to `--disk`. No quota can be set
//! without privileges, so they are measured: at once when the file system's free space says that they may
//! have passed the limit, and otherwise now and then.

use std::{
    collections::HashMap,
    fs,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    path::Path,
    time::{Duration, Instant},
};

use isolate::sys::{self, process::Forked};
use launch::{
    Cannot, Error, Result,
    cgroup::Cgroup,
    has_passed,
    spec::ByteSize,
    supervisor::{Init, Process, Watch, channel_pair},
};
use nix::sys::{
    statfs::{OVERLAYFS_SUPER_MAGIC, statfs},
    statvfs::fstatvfs,
};
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};

use super::{cow::Cows, home::KeptHome};
use crate::namespaces::{Namespaces, mount_id};

/// The fastest writing that the pauses allow for.
const BYTES_A_SECOND: f64 = 4e9;
const SHORTEST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// Others may free space as fast as the workload takes it, so the free space alone proves nothing.
const ROUTINE_PAUSE: Duration = Duration::from_millis(500);
/// A sandbox that has used no CPU time has written nothing, so it is measured this seldom.
const IDLE_PAUSE: Duration = Duration::from_secs(60);
/// Long enough that the shortest runs need no measurement.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// How many measurements in a row may fail before the sandbox is ended.
const MAX_FAILURES: u32 = 20;
/// The most descriptors that are checked for deleted files in one measurement.
const MAX_DESCRIPTORS: usize = 20_000;
const LOST: &str = "its folders keep moving, or nest too deeply";

pub(crate) struct DiskLimit {
    limit: u64,
    file_system: OwnedFd,
    /// The files of a kept home, and the id of their mount once that is known.
    home: Option<OwnedFd>,
    home_mount: Option<u64>,
    /// The changes to an image.
    root: Option<OwnedFd>,
    /// What the last measurement found, and the free bytes as it began.
    used: u64,
    free: u64,
    look_at: Instant,
    routine_at: Instant,
    /// The CPU time when the last measurement began, and until when that stands for no change.
    activity: Option<(Duration, Instant)>,
    processes: Watch,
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
    pub(crate) fn of(
        cows: &Cows,
        home: Option<&KeptHome>,
        root: Option<&OwnedFd>,
        limit: Option<u64>,
    ) -> Result<Option<Self>> {
        let (home, workspace) = (home.map(|it| &it.files), cows.workspace.as_ref());
        let (Some(folder), Some(limit)) = (root.or(home).or(workspace.map(|it| &it.folder)), limit)
        else {
            return Ok(None);
        };
        let file_system = copy(folder)?;
        let now = Instant::now();
        Ok(Some(Self {
            limit,
            used: 0,
            free: free_bytes(&file_system)?,
            file_system,
            home: home.map(copy).transpose()?,
            home_mount: None,
            root: root.map(copy).transpose()?,
            look_at: now,
            // Earlier runs may have used most of the limit.
            routine_at: now + FIRST_PAUSE,
            activity: None,
            processes: Watch::default(),
            failures: 0,
            user: None,
            measurement: None,
        }))
    }

    /// Measures before any command runs, or short runs could fill a home past its limit one by one.
    /// False if the set-up has failed.
    pub(crate) fn admit(&mut self, init: &Init, cows: &Cows, home: &str) -> Result<bool> {
        let Some(namespaces) = Namespaces::once_set_up(init)? else {
            return Ok(false);
        };
        self.user = (!init.plan.identity.is_stand_in).then_some(namespaces.user);
        let fix = format!("or run \"hutch home discard {home}\"");
        while !self.take_figure(&self.begin(cows)?) {
            self.count_failure(Error::setup(format!(
                "cannot hold the home {home} to --disk: {LOST}; mend that under --disk none, {fix}"
            )))?;
        }
        if self.used <= self.limit {
            return Ok(true);
        }
        let changes = cows
            .workspace
            .as_ref()
            .map_or("", |_| ", with the --cow changes,");
        Err(Error::invalid(format!(
            "the home {home}{changes} holds more than --disk {}; remove files under a larger \
             --disk, {fix}",
            ByteSize(self.limit)
        )))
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
        let counted = init.cgroup().and_then(Cgroup::cpu_time);
        let cpu_time = counted.unwrap_or_else(|| self.processes.cpu_time(init));
        if room > 0 && (self.activity).is_some_and(|(last, until)| last == cpu_time && now < until)
        {
            self.routine_at = now + ROUTINE_PAUSE;
            return Ok(());
        }
        (self.free, self.activity) = (free, Some((cpu_time, now + IDLE_PAUSE)));
        match self.enter(init).and_then(|()| self.begin(cows)) {
            Ok(measurement) => self.measurement = Some(measurement),
            Err(error) => self.count_failure(error)?,
        }
        Ok(())
    }

    fn enter(&mut self, init: &Init) -> Result<()> {
        if self.user.is_none() && !init.plan.identity.is_stand_in {
            self.user = Some(Namespaces::of(init)?.user);
        }
        if self.home.is_some() && self.home_mount.is_none() {
            self.home_mount = Some(mount_id(init, &init.plan.home)?);
        }
        Ok(())
    }

    fn begin(&self, cows: &Cows) -> Result<Measurement> {
        let on_disk = cows.workspace.as_ref().map_or(0, |_| cows.folders.len());
        let uppers = (0..on_disk).map(|index| cows.upper(index));
        let folders = uppers
            .chain(self.home.iter().chain(&self.root).map(copy))
            .collect::<Result<Vec<_>>>()?;
        let (channel, theirs) = channel_pair()?;
        let user = self.user.as_ref().map(AsFd::as_fd);
        let process = isolate::measure_disk(&folders, self.limit, user, theirs.as_fd());
        Ok(Measurement {
            process: process.cannot("start a process")?,
            channel,
            began: Instant::now(),
        })
    }

    fn hear(&mut self, measurement: &Measurement, init: &Init) -> Result<()> {
        if !self.take_figure(measurement) {
            return self.count_failure(Error::setup(LOST));
        }
        self.used = (self.used).saturating_add(held_after_deletion(init, self.home_mount));
        Ok(())
    }

    /// Waits for the measurement. False if it has lost its way.
    fn take_figure(&mut self, measurement: &Measurement) -> bool {
        let mut bytes = [0; 8];
        let Ok((8, _)) = sys::fd::receive(measurement.channel.as_fd(), &mut bytes) else {
            return false;
        };
        self.used = u64::from_ne_bytes(bytes);
        self.failures = 0;
        // Routine measurements get a twentieth of a core at most.
        self.routine_at = Instant::now() + ROUTINE_PAUSE.max(measurement.began.elapsed() * 20);
        true
    }

    fn count_failure(&mut self, error: Error) -> Result<()> {
        self.failures += 1;
        (self.routine_at, self.activity) = (Instant::now(), None);
        match self.failures < MAX_FAILURES {
            true => Ok(()),
            false => Err(error),
        }
    }
}

fn copy(folder: &OwnedFd) -> Result<OwnedFd> {
    folder.try_clone().cannot("watch the files on disk")
}

fn free_bytes(file_system: &OwnedFd) -> Result<u64> {
    let space = fstatvfs(file_system).cannot("read the free space")?;
    Ok(space.blocks_free().saturating_mul(space.fragment_size()))
}

/// The bytes in files that have no name left and are still open, in overlays and on the mount `home`.
fn held_after_deletion(init: &Init, home: Option<u64>) -> u64 {
    let counts = |link: &Path| {
        let mount = statx(CWD, link, AtFlags::empty(), StatxFlags::MNT_ID);
        mount.is_ok_and(|it| Some(it.stx_mnt_id) == home)
            || statfs(link).is_ok_and(|it| it.filesystem_type() == OVERLAYFS_SUPER_MAGIC)
    };
    let pidfd = init.pidfd().try_clone_to_owned().ok();
    let (mut files, mut budget) = (HashMap::new(), MAX_DESCRIPTORS);
    let note = |process: &Process| {
        process.each_open(&process.folder(), budget, &mut |link| {
            budget -= 1;
            if let Ok(file) = fs::metadata(&link)
                && file.nlink() == 0
                && counts(&link)
            {
                files.insert((file.dev(), file.ino()), file.blocks() * 512);
            }
        })
    };
    if let Some(init) = pidfd.and_then(Process::from_pidfd) {
        init.each_of_workload(note);
    }
    files.values().sum()
}
