//! Keeps a survey's result as a tree of files, so that a launch only mounts it. A tree never
//! changes: a new state of the system gets a new one, and a lock keeps those in use.

use std::{
    fs::{self, DirBuilder, File, Permissions},
    hash::{DefaultHasher, Hash, Hasher},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, symlink},
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant, UNIX_EPOCH},
};

use launch::Result;
use nix::{fcntl::OFlag, sys::statvfs::statvfs, unistd::geteuid};

use super::{
    originals,
    packages::DPKG_STATUS,
    survey::{SystemFile, SystemFiles},
    trouble::Trouble,
};
use crate::plain_file::{self, Stamp};

/// Raise it whenever a survey would come out differently.
const FORMAT: u32 = 1;
/// One of these changes when packages, alternatives, libraries, authorities or the time zone do.
const WATCHED: [&str; 15] = [
    DPKG_STATUS,
    "var/lib/pacman/local",
    "var/lib/rpm/rpmdb.sqlite",
    "var/lib/rpm/Packages.db",
    "var/lib/ca-certificates",
    "var/lib/texmf/ls-R",
    "etc/alternatives",
    "etc/fonts/conf.d",
    "etc/ld.so.cache",
    "etc/localtime",
    "etc/pki/ca-trust/extracted/pem",
    "etc/ssl/certs",
    "etc/ssl/certs/ca-certificates.crt",
    "etc/ssl/certs/java/cacerts",
    "etc/ssl/openssl.cnf",
];
/// Others may pass through, as root's stand-in must, but can't open a folder to hold its lock.
const PASSABLE: u32 = 0o711;
/// Callers that share a cache can see different systems, as with `--rootfs`.
const SPARE_TREES: usize = 3;
/// For another launch's survey, which may have been stopped.
const PATIENCE: Duration = Duration::from_secs(20);
/// How the names of inner caches start, which are no trees.
const INNER: &str = "vm-";
pub(super) const ORIGINALS: &str = "originals";

pub(crate) struct Cached {
    pub(crate) path: PathBuf,
    #[cfg_attr(not(feature = "services"), expect(dead_code))]
    pub(crate) lock: File,
}

/// The caller's cache folders, the best first. No sandbox may write to either.
pub(crate) fn folders() -> [PathBuf; 2] {
    let user = geteuid();
    ["/var/tmp", "/dev/shm"].map(|top| format!("{top}/hutch-system-{user}").into())
}

/// Two caches inside the first: for a monitor's files, and for saved guests.
#[cfg(feature = "services")]
pub(crate) fn for_vm() -> io::Result<[PathBuf; 2]> {
    let [top, _] = folders();
    claim(&top)?;
    Ok(["files", "guests"].map(|name| top.join(format!("{INNER}{name}"))))
}

/// Makes `folder` if need be, and opens it if nobody else can write there.
pub(crate) fn claim(folder: &Path) -> io::Result<File> {
    let _ = DirBuilder::new().mode(PASSABLE).create(folder);
    let (claimed, _) = open_own(folder)?;
    // The umask may have taken some of it.
    claimed.set_permissions(Permissions::from_mode(PASSABLE))?;
    Ok(claimed)
}

fn open_own(folder: &Path) -> io::Result<(File, Stamp)> {
    let file = File::from(plain_file::open_with(folder, OFlag::O_DIRECTORY)?);
    match file.metadata()? {
        it if it.uid() == geteuid().as_raw() && it.mode() & 0o022 == 0 => Ok((file, it.into())),
        _ => Err(io::ErrorKind::PermissionDenied.into()),
    }
}

/// Names the present state of the system at `root`. A new day catches what is not watched, and
/// comes before cleaners of old files do. A new boot drops what a crash left half written.
pub(super) fn state_of(root: &Path) -> Result<String> {
    let (mut state, trouble) = (DefaultHasher::new(), Trouble::default());
    let day = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() / 86_400;
    let mut boot = [0; 36];
    let id = File::open("/proc/sys/kernel/random/boot_id");
    trouble.note(id.and_then(|mut file| io::Read::read(&mut file, &mut boot)));
    let stamp = |name| trouble.note(Stamp::of(&root.join(name)));
    let etc = stamp("etc").map(|it| it.id);
    (FORMAT, env!("CARGO_PKG_VERSION"), day, boot, etc).hash(&mut state);
    for name in WATCHED {
        stamp(name).map(|it| (it.id, it.changed)).hash(&mut state);
    }
    trouble.unless_met(format!("{:016x}", state.finish()))
}

pub(super) fn find(state: &str) -> Option<Cached> {
    folders().iter().find_map(|it| tree_in(it, state).ok())
}

pub(crate) fn tree_in(folder: &Path, state: &str) -> io::Result<Cached> {
    open_own(folder)?;
    let path = folder.join(state);
    let (lock, locked) = open_own(&path)?;
    lock.try_lock_shared()?;
    // It may have been swept away before the lock was taken.
    match Stamp::of(&path)?.id == locked.id {
        true => Ok(Cached { path, lock }),
        false => Err(io::ErrorKind::NotFound.into()),
    }
}

/// Of launches that come together, one surveys and the others wait for it.
#[inline(never)]
pub(super) fn make<'a>(
    state: &str,
    survey: impl Fn() -> Option<&'a SystemFiles>,
) -> Option<Cached> {
    let fill = |draft: &Path| write(draft, survey().ok_or(io::ErrorKind::Other)?);
    (folders().iter()).find_map(|folder| make_in(folder, state, PATIENCE, fill).ok())
}

/// `fill` makes the folder that it is given.
pub(crate) fn make_in(
    folder: &Path,
    state: &str,
    patience: Duration,
    fill: impl Fn(&Path) -> io::Result<()>,
) -> io::Result<Cached> {
    let (turn, began) = (claim(folder)?, Instant::now());
    while let Err(busy) = turn.try_lock() {
        if matches!(busy, fs::TryLockError::Error(_)) || began.elapsed() > patience {
            return Err(busy.into());
        }
        thread::sleep(Duration::from_millis(10));
    }
    // A process that the caller forks meanwhile would keep a lock that is only closed.
    let tree = tree_in(folder, state).or_else(|_| {
        let draft = folder.join("draft");
        sweep(folder, &draft);
        let written = fill(&draft).and_then(|()| fs::rename(&draft, folder.join(state)));
        written.inspect_err(|_| _ = fs::remove_dir_all(&draft))?;
        tree_in(folder, state)
    });
    turn.unlock().and(tree)
}

/// Removes the older trees that no sandbox uses. Each loses its name before its first file.
fn sweep(folder: &Path, draft: &Path) {
    let _ = fs::remove_dir_all(draft);
    let listing = fs::read_dir(folder).into_iter().flatten().flatten();
    let listing = listing.filter(|it| !it.file_name().to_string_lossy().starts_with(INNER));
    let dated = |entry: fs::DirEntry| Some((Stamp::of(&entry.path()).ok()?.changed, entry.path()));
    let mut trees: Vec<_> = listing.filter_map(dated).collect();
    trees.sort();
    for (_, tree) in trees.iter().rev().skip(SPARE_TREES) {
        if let Ok((lock, _)) = open_own(tree)
            && lock.try_lock().is_ok()
        {
            let _ = fs::rename(tree, draft).and_then(|()| fs::remove_dir_all(draft));
        }
    }
}

fn write(top: &Path, entries: &SystemFiles) -> io::Result<()> {
    let set_mode = |path: &Path, mode| fs::set_permissions(path, Permissions::from_mode(mode));
    // Other programs need the room, above all in a container's small `/dev/shm`.
    let size = |entry: &SystemFile| match entry {
        SystemFile::File { bytes, .. } => bytes.len() as u64,
        _ => 0,
    };
    let space = statvfs(top.parent().unwrap_or(top))?;
    let room = space.blocks_available() * space.fragment_size() / 2;
    if entries.values().map(size).sum::<u64>() > room {
        return Err(io::ErrorKind::StorageFull.into());
    }
    // Nobody else gets in until every mode is right, whatever the umask.
    DirBuilder::new().mode(0o700).create(top)?;
    for (path, entry) in entries {
        let path = top.join(path);
        match entry {
            SystemFile::Folder => fs::create_dir(&path).and_then(|()| set_mode(&path, 0o755))?,
            SystemFile::Link(target) => symlink(target, &path)?,
            SystemFile::File {
                bytes,
                runs,
                original,
            } => {
                let mut file = File::create_new(&path)?;
                io::Write::write_all(&mut file, bytes)?;
                file.set_permissions(Permissions::from_mode(if *runs { 0o755 } else { 0o644 }))?;
                // Programs compare an index's time with those of its sources.
                original.map_or(Ok(()), |it| file.set_modified(it.modified))?;
            }
        }
    }
    fs::write(top.join(ORIGINALS), originals(entries))?;
    set_mode(&top.join(ORIGINALS), 0o600)?;
    set_mode(top, PASSABLE)
}
