//! Takes a mount away for good. An open file, a mapping or a working folder outlives a lazy
//! unmount, so whoever holds one is ended. The kernel's refusal to unmount is the proof.

use std::{
    fs,
    io::ErrorKind,
    path::Path,
    thread::sleep,
    time::{Duration, Instant},
};

use launch::{
    Cannot, Error, Result,
    supervisor::{Process, tasks},
};
use nix::errno::Errno;

use crate::{
    live::{
        frozen::{EndedProcess, Frozen, PAUSE, SETTLING, end_each, has_any, is_dying},
        gate::Closed,
    },
    mounts::Mounts,
};

/// How long a file that is only open for a moment gets to be closed.
const BENEFIT_OF_DOUBT: Duration = Duration::from_millis(30);
const LONGEST_EXIT: Duration = Duration::from_secs(5);

/// How sure it is that a process holds the mount.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Hold {
    Unlikely,
    /// It can't be inspected, or has descriptors parked in a socket.
    Possible,
    Certain,
}

pub(super) fn evict(
    mounts: &Mounts,
    id: u64,
    init: &Process,
    closed: &Closed,
) -> Result<Vec<EndedProcess>> {
    let mut ended = Vec::new();
    if unmount_within(BENEFIT_OF_DOUBT, mounts, id)? {
        return Ok(ended);
    }
    // Signals are of no use in the freezer, and no process leaves it.
    let mut frozen = (!*closed.is_frozen).then(|| Frozen::new(init));
    let Some(place) = mounts.locate(id)? else {
        return Ok(ended);
    };
    let detach = || mounts.detach(id, &place.path, true).cannot("unmount it");
    let ids = mounts.ids_below(&place.path)?;
    let mut end_from =
        |least| end_each(init, &mut ended, |it| hold(it, &place.path, &ids) >= least);
    let outrun = || Error::setup("a process kept forking, and could not be stopped");
    if place.has_submounts {
        // Mounts below make the kernel refuse in any case, and removing a mask first would bare
        // what it hides. So the proof is that the rest held nothing, and has not run since.
        end_from(Hold::Possible);
        // A death can wake others, as when it orphans their group. So the proof starts here.
        frozen.iter_mut().for_each(Frozen::settle);
        let is_whole = end_from(Hold::Possible);
        detach()?;
        // One that woke or started may have handed an open file to any other.
        let is_proven = is_whole && closed.is_clear && frozen.iter().all(Frozen::is_unbroken);
        let has_run = |process: &Process| frozen.iter().any(|it| it.has_run(process));
        let is_whole = end_each(init, &mut ended, |it| !is_proven || has_run(it));
        return is_whole.then_some(ended).ok_or_else(outrun);
    }
    let (mut is_whole, deadline) = (false, Instant::now() + LONGEST_EXIT);
    for least in [Hold::Certain, Hold::Possible, Hold::Unlikely] {
        is_whole = end_from(least);
        // One that is killed lets go only late in its exit, and no other is to be ended for that.
        let mut is_early = true;
        while is_early {
            is_early = Instant::now() < deadline && has_any(init, is_dying);
            if unmount_within(SETTLING / 4, mounts, id)? {
                return Ok(ended);
            }
        }
    }
    if !is_whole {
        return Err(outrun());
    }
    // No process is left, so what still holds it is outside, or waits for the kernel's clean-up.
    detach().map(|()| ended)
}

fn unmount_within(time: Duration, mounts: &Mounts, id: u64) -> Result<bool> {
    let deadline = Instant::now() + time;
    loop {
        let is_late = Instant::now() > deadline;
        match mounts.locate(id)? {
            None => return Ok(true),
            Some(place) if place.has_submounts => return Ok(false),
            Some(place) => match mounts.detach(id, &place.path, false) {
                Ok(()) => return Ok(true),
                // The last three mean that it has just been moved.
                Err(Errno::EBUSY | Errno::ESTALE | Errno::ENOENT | Errno::ELOOP) => {}
                Err(errno) => return Err(errno).cannot("unmount it"),
            },
        }
        if is_late {
            return Ok(false);
        }
        sleep(PAUSE);
    }
}

fn hold(process: &Process, mount: &Path, ids: &[Vec<u8>]) -> Hold {
    let mount = mount.as_os_str().as_encoded_bytes();
    let is_below = |path: &[u8]| {
        matches!(
            path.strip_prefix(mount),
            Some([] | [b'/', ..] | b" (deleted)")
        )
    };
    let mut hold = Hold::Unlikely;
    // Threads can each have a working folder and a descriptor table.
    for task in tasks(process.pid()) {
        let fds = fs::read_dir(task.join("fd"));
        if fds
            .as_ref()
            .is_err_and(|it| it.kind() != ErrorKind::NotFound)
        {
            match hold_of_closed(&task, ids) {
                Hold::Certain => return Hold::Certain,
                Hold::Possible => hold = Hold::Possible,
                Hold::Unlikely => {}
            }
        }
        let fds = fds.into_iter().flatten().flatten().map(|fd| fd.path());
        for link in [task.join("cwd"), task.join("exe")].into_iter().chain(fds) {
            match fs::read_link(&link).map(|target| target.into_os_string().into_encoded_bytes()) {
                Ok(target) if is_below(&target) => return Hold::Certain,
                Ok(target) if target.starts_with(b"socket:") && has_parked(&task, &link) => {
                    hold = Hold::Possible
                }
                Err(error) if error.kind() != ErrorKind::NotFound => hold = Hold::Possible,
                _ => {}
            }
        }
        let maps = fs::read(task.join("maps")).unwrap_or_default();
        let mut files = maps
            .split(|&byte| byte == b'\n')
            .filter_map(|line| Some(&line[line.iter().position(|&byte| byte == b'/')?..]));
        // A newline in a name is spelled out here, so such a name can't be compared.
        if files.any(|file| is_below(file) || (mount.contains(&b'\n') && file.contains(&b'\\'))) {
            return Hold::Certain;
        }
    }
    hold
}

/// For a thread whose `fd` is closed to us, as another user's is. `fdinfo` still names the mounts.
fn hold_of_closed(task: &Path, ids: &[Vec<u8>]) -> Hold {
    let Ok(entries) = fs::read_dir(task.join("fdinfo")) else {
        return Hold::Possible;
    };
    let mut hold = Hold::Unlikely;
    for entry in entries {
        match entry.and_then(|it| fs::read_to_string(it.path())) {
            Ok(info) => {
                let id = info.lines().find_map(|it| it.strip_prefix("mnt_id:"));
                if id.is_some_and(|id| ids.iter().any(|it| it == id.trim().as_bytes())) {
                    return Hold::Certain;
                } else if counts_parked(&info) {
                    hold = Hold::Possible;
                }
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(_) => hold = Hold::Possible,
        }
    }
    hold
}

fn has_parked(task: &Path, fd: &Path) -> bool {
    let info = task.join("fdinfo").join(fd.file_name().unwrap_or_default());
    counts_parked(&fs::read_to_string(info).unwrap_or_default())
}

fn counts_parked(info: &str) -> bool {
    let mut counts = info.lines().filter_map(|it| it.strip_prefix("scm_fds:"));
    counts.any(|count| count.trim() != "0")
}
