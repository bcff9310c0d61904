//! The life of one cgroup folder: claimed, made, removed, and cleared up if its owner is killed.
//!
//! A claim is a read lock on one byte of the parent folder, picked by the name. It is taken before
//! the folder exists and the kernel drops it with its owner, so an unclaimed folder is stale. It
//! involves no process id, and nobody can block it, as a folder can't be locked for writing.

use std::{
    fs::File,
    mem::MaybeUninit,
    path::{Path, PathBuf},
    thread::sleep,
    time::Duration,
};

use nix::{
    errno::Errno,
    fcntl::{FcntlArg, OFlag, fcntl, openat},
    sys::stat::{FchmodatFlags, Mode, fchmodat, fstat, mkdirat},
    unistd::{UnlinkatFlags, Whence, lseek, unlinkat, write},
};
use rustix::fs::RawDir;

use super::hierarchy::Node;
use crate::error::{Cannot, Error, Result, cause};

pub const V1_FREEZER_STATE: &str = "freezer.state";
const PREFIX: &str = "hutch-";
const SUFFIX: &str = ".sandbox";
/// With more cgroups than this side by side, a launch checks only a sample for staleness.
const CROWD: libc::nlink_t = 32;
const SAMPLE: usize = 4;

/// A cgroup folder that this process made and will remove.
pub struct Folder {
    /// Holds the claim.
    parent: File,
    name: String,
    path: PathBuf,
}

impl Folder {
    pub(super) fn create(parent: Node, id: &str) -> Result<Self> {
        if id.contains('/') {
            return Err(Error::setup(format!("cannot name a cgroup after {id:?}")));
        }
        let name = [PREFIX, id, SUFFIX].concat();
        let path = parent.path.join(&name);
        let claim = claim_of(&name, libc::F_RDLCK);
        fcntl(&parent.handle, FcntlArg::F_OFD_SETLK(&claim))
            .cannot(format_args!("lock {}", parent.path.display()))?;
        let mode = Mode::from_bits_truncate(0o755);
        let made = mkdirat(&parent.handle, name.as_str(), mode);
        if let Err(errno @ (Errno::EACCES | Errno::EPERM | Errno::EROFS)) = made {
            return Err(not_writable(&parent.path, errno));
        }
        // Also after a failure: stale cgroups may be what used up the allowed number.
        clear_stale(&parent.handle, &name, made.is_ok());
        made.cannot(format_args!("make the cgroup {}", path.display()))?;
        let parent = parent.handle;
        let folder = Self { parent, name, path };
        // Undoes the umask: runtimes inside read their limits from here.
        let follow = FchmodatFlags::FollowSymlink;
        fchmodat(&folder.parent, folder.name.as_str(), mode, follow)
            .cannot(format_args!("make {} readable", folder.path.display()))?;
        Ok(folder)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Opens one of the cgroup's files, or the folder itself for "".
    pub fn open(&self, file: &str, flags: OFlag) -> Result<File> {
        let below = [&self.name, "/", file].concat();
        let flags = flags | OFlag::O_CLOEXEC;
        openat(&self.parent, below.as_str(), flags, Mode::empty())
            .map(File::from)
            .cannot(format_args!("open {}/{file}", self.path.display()))
    }

    pub(crate) fn remove(&self) {
        // A process can still count as a member for a moment after it is reaped.
        // What outlasts the quarter second of retries is left to a later launch.
        let mut pause = Duration::from_micros(30);
        while remove(&self.parent, &self.name) == Err(Errno::EBUSY) && pause.as_millis() < 200 {
            sleep(pause);
            pause *= 2;
        }
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        self.remove();
    }
}

/// The refusal for a cgroup that the caller may not make children in.
pub(super) fn not_writable(cgroup: &Path, errno: Errno) -> Error {
    let fix = match errno {
        Errno::EROFS => "mount the cgroup file system writable",
        _ => "run as root or in a delegated cgroup",
    };
    let (cgroup, cause) = (cgroup.display(), cause(errno));
    Error::unsupported(format!("none can be made in {cgroup} ({cause}); {fix}"))
}

fn remove(parent: &File, name: &str) -> nix::Result<()> {
    unlinkat(parent, name, UnlinkatFlags::RemoveDir)
}

/// Like `remove`, for a supervisor that may have been killed during a pause.
fn remove_stale(parent: &File, name: &str) -> nix::Result<()> {
    match remove(parent, name) {
        Err(Errno::EBUSY) => {}
        result => return result,
    }
    // On v2 its freezer lies inside. On v1 this may be the freezer, whose processes can't die yet.
    let _ = remove(parent, &format!("{name}/{name}"));
    let state = format!("{name}/{V1_FREEZER_STATE}");
    let flags = OFlag::O_WRONLY | OFlag::O_CLOEXEC;
    let _ = openat(parent, &*state, flags, Mode::empty()).and_then(|it| write(it, b"THAWED"));
    remove(parent, name)
}

/// FNV-1a. Versions of hutch that differed here would clear each other's new cgroups, so a
/// change needs a new `SUFFIX`.
fn hash(name: &str) -> u64 {
    name.bytes().fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    })
}

fn claim_of(name: &str, kind: libc::c_int) -> libc::flock {
    libc::flock {
        l_type: kind as libc::c_short,
        l_whence: libc::SEEK_SET as libc::c_short,
        l_start: (hash(name) >> 2) as libc::off_t,
        l_len: 1,
        l_pid: 0,
    }
}

fn is_stale(parent: &File, name: &str) -> bool {
    let mut probe = claim_of(name, libc::F_WRLCK);
    fcntl(parent, FcntlArg::F_OFD_GETLK(&mut probe)).is_ok()
        && probe.l_type == libc::F_UNLCK as libc::c_short
}

/// Removes the cgroups of killed supervisors. A failure here is no reason to refuse a launch:
/// the kernel keeps a cgroup whose processes are still ending, and a later launch tries again.
fn clear_stale(parent: &File, own: &str, own_exists: bool) {
    // A folder has two links, and one more for each folder in it.
    let cgroups = fstat(parent).map_or(0, |stat| stat.st_nlink.saturating_sub(2));
    if cgroups <= own_exists.into() {
        return;
    }
    let clear = |names: Vec<String>| {
        // Our own claim is the one that a probe through this descriptor does not see.
        let stale = names
            .iter()
            .filter(|name| *name != own && is_stale(parent, name));
        // One that another launch removed first counts too: there may be more.
        stale
            .filter(|name| matches!(remove_stale(parent, name), Ok(()) | Err(Errno::ENOENT)))
            .count()
    };
    if cgroups <= CROWD || clear(sample(parent, hash(own))) > 0 {
        clear(sandboxes(parent, 0, usize::MAX));
    }
}

fn sample(parent: &File, seed: u64) -> Vec<String> {
    // The kernel lists a cgroup folder in the order of a 31-bit hash, which is also the offset.
    let mut names = sandboxes(parent, (seed & 0x7fff_ffff) as libc::off_t, SAMPLE);
    if names.len() < SAMPLE {
        names.extend(sandboxes(parent, 0, SAMPLE - names.len()));
    }
    names
}

/// The names of the sandboxes' cgroups in `parent`, from offset `start` of its listing.
fn sandboxes(parent: &File, start: libc::off_t, at_most: usize) -> Vec<String> {
    let mut names = Vec::new();
    if lseek(parent, start, Whence::SeekSet).is_err() {
        return names;
    }
    // libc's `readdir` would have the kernel list hundreds of entries when we want a few.
    let mut buffer = [MaybeUninit::uninit(); 1024];
    let mut listing = RawDir::new(parent, &mut buffer);
    while names.len() < at_most
        && let Some(Ok(entry)) = listing.next()
    {
        let name = entry.file_name().to_str().unwrap_or_default();
        if name.starts_with(PREFIX) && name.ends_with(SUFFIX) {
            names.push(name.to_owned());
        }
    }
    names
}
