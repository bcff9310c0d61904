//! The sandbox's `/etc`, `/var/lib` and `/var/cache`: a copy of what in the system's own holds no
//! secret, and a few files of hutch's. It fills whatever the grants have left free.

pub(crate) mod cache;
pub(crate) mod certificates;
mod packages;
mod survey;
mod trouble;

use std::{
    cell::OnceCell,
    ffi::OsStr,
    fs::{self, File},
    os::{fd::AsFd, unix::ffi::OsStrExt},
    path::{Path, PathBuf},
    time::UNIX_EPOCH,
};

use isolate::{Action, Rights, Ruleset};
use launch::{
    Cannot, Error, Result,
    plan::{Layout, system},
    spec::{Layer, Spec, Variable},
};
use nix::fcntl::OFlag;

pub(crate) use self::cache::{claim as claim_cache, folders as cache_folders};
use self::survey::{SystemFile, SystemFiles};
use crate::plain_file::{self, Stamp};

const TOPS: [&str; 3] = ["etc", "var/lib", "var/cache"];

/// It must last as long as the sandbox.
pub(crate) enum Settings {
    Cached(cache::Cached),
    /// Where no cache can be kept, each launch makes the files in its own root.
    Loose(SystemFiles),
}

fn own_file(text: impl Into<Vec<u8>>) -> SystemFile {
    SystemFile::File {
        bytes: text.into(),
        runs: false,
        original: None,
    }
}

fn with_own_files(mut entries: SystemFiles) -> SystemFiles {
    let mut own = Vec::from(system::own_files().map(|(path, text)| (path, own_file(text))));
    own.push(("etc/mtab", SystemFile::Link("/proc/self/mounts".into())));
    if let Some(SystemFile::Folder) = entries.get(Path::new("etc/chromium.d")) {
        // Chromium's own sandbox takes user namespaces, and it would rather stop than go without.
        let flags = "export CHROMIUM_FLAGS=\"$CHROMIUM_FLAGS --no-sandbox\"\n";
        own.push(("etc/chromium.d/hutch", own_file(flags)));
    }
    for (path, entry) in own {
        entries.retain(|other, _| !other.starts_with(path));
        entries.insert(path.into(), entry);
    }
    entries
}

/// The files of `--etc`, with their places inside. The last of each name counts.
pub(crate) fn named_files(spec: &Spec) -> Result<Vec<(PathBuf, Vec<u8>)>> {
    if !spec.etc.is_empty() && !spec.uses(Layer::Namespaces) {
        return Err(Error::unsupported(
            "--etc needs a mount, which --without namespaces rules out; drop one of them",
        ));
    }
    let file = |Variable { name, value }: &Variable| {
        let mut parts = name.as_bytes().split(|&byte| byte == b'/');
        match value
            .as_ref()
            .filter(|_| parts.all(|it| !matches!(it, b"" | b"." | b"..")))
        {
            Some(text) => Ok((Path::new("/etc").join(name), text.as_bytes().into())),
            None => Err(Error::invalid(
                "--etc takes a file's name below /etc and its text, as in app/app.conf=TEXT",
            )),
        }
    };
    spec.etc.iter().rev().map(file).collect()
}

/// Whether a sandbox on the host's system has a copy of `path`.
pub(crate) fn has_copy(path: &Path) -> bool {
    let is_below =
        |it: &&Path| (TOPS.iter()).any(|top| it.starts_with(top) && *it != Path::new(top));
    let cached = || cache::find(&cache::state_of("/".as_ref()).ok()?);
    let below = path.strip_prefix("/").ok().filter(is_below);
    let copy = below.and_then(|below| Some(cached()?.path.join(below)));
    copy.is_some_and(|it| it.symlink_metadata().is_ok())
}

/// Changes whenever the file does.
fn version(stamp: &Stamp) -> String {
    let changed = stamp.changed.duration_since(UNIX_EPOCH).unwrap_or_default();
    format!("{}.{}", stamp.id.1, changed.as_nanos())
}

/// The host's own entries that may stand in for the copy: a path and a version, each ended by a
/// zero byte. A folder has no version.
fn originals(entries: &SystemFiles) -> Vec<u8> {
    let mut list = Vec::new();
    for (path, entry) in entries {
        let version = match entry {
            SystemFile::File {
                original: Some(it), ..
            } => version(it),
            SystemFile::Folder if TOPS.iter().any(|top| path.parent() == Some(top.as_ref())) => {
                String::new()
            }
            _ => continue,
        };
        for field in [path.as_os_str().as_bytes(), version.as_bytes()] {
            list.extend(field.iter().chain(b"\0"));
        }
    }
    list
}

impl Settings {
    /// `rootfs` is `None` for the host's system.
    pub(crate) fn of(rootfs: Option<&Path>) -> Result<Self> {
        let has_records = |root: &Path| plain_file::open(&root.join(packages::DPKG_STATUS)).is_ok();
        if rootfs.is_some_and(|root| !has_records(root)) {
            return Ok(Self::Loose(with_own_files(SystemFiles::new())));
        }
        let root = rootfs.unwrap_or("/".as_ref());
        let state = cache::state_of(root)?;
        let (surveyed, survey) = (OnceCell::new(), || survey::of(root).map(with_own_files));
        let entries = || surveyed.get_or_init(survey).as_ref().ok();
        match cache::find(&state).or_else(|| cache::make(&state, entries)) {
            Some(tree) => Ok(Self::Cached(tree)),
            None => Ok(Self::Loose(surveyed.into_inner().unwrap_or_else(survey)?)),
        }
    }

    /// It must come after all else. `is_changeable` leaves room for later grants in `/var`.
    pub(crate) fn fill(&self, layout: &mut Layout, is_changeable: bool) -> Result<()> {
        match self {
            Self::Cached(tree) => TOPS.iter().try_for_each(|top| {
                let place = Path::new("/").join(top);
                if is_changeable && *top != "etc" && layout.can_fill(&place) {
                    layout.make(&place, Action::Folder(0o755))?;
                }
                mount(layout, &tree.path.join(top), &place, true)
            }),
            Self::Loose(entries) => entries.iter().try_for_each(|(path, entry)| {
                let place = Path::new("/").join(path);
                if !layout.can_fill(&place) || layout.is_made(&place) {
                    return Ok(());
                }
                match entry {
                    SystemFile::Folder => layout.make(&place, Action::Folder(0o755)),
                    SystemFile::Link(target) => layout.link(&place, target),
                    SystemFile::File { bytes, .. } => {
                        layout.make(&place, Action::File(bytes.clone()))?;
                        allow(layout, &place, false)
                    }
                }
            }),
        }
    }

    /// Without mounts: gives Landlock rules to the host's own files, where they are still the ones
    /// that were judged. Returns how many.
    pub(crate) fn allow_originals(&self, ruleset: &Ruleset) -> Result<usize> {
        let list = match self {
            Self::Cached(tree) => fs::read(tree.path.join(cache::ORIGINALS))
                .cannot(format_args!("read {}; remove it", tree.path.display()))?,
            Self::Loose(entries) => originals(entries),
        };
        let (mut fields, mut count) = (list.split(|&byte| byte == 0), 0);
        while let (Some(path), Some(judged)) = (fields.next(), fields.next()) {
            let path = Path::new("/").join(OsStr::from_bytes(path));
            let Ok(file) = plain_file::open_with(&path, OFlag::O_PATH).map(File::from) else {
                continue;
            };
            let rights = match file.metadata().map(Stamp::from) {
                Ok(it) if it.is(libc::S_IFDIR) && judged.is_empty() => Rights::List,
                Ok(it) if it.is(libc::S_IFREG) && version(&it).as_bytes() == judged => {
                    Rights::ReadAndRun
                }
                _ => continue,
            };
            (ruleset.allow(file.as_fd(), rights == Rights::List, rights))
                .cannot(format_args!("allow {}", path.display()))?;
            count += 1;
        }
        Ok(count)
    }
}

/// One mount, unless something else lies below `place`. Then each entry gets its own.
fn mount(layout: &mut Layout, copy: &Path, place: &Path, is_folder: bool) -> Result<()> {
    if !layout.can_fill(place) {
        return Ok(());
    }
    if !layout.is_made(place) {
        layout.system(copy, place, is_folder)?;
        return allow(layout, place, is_folder);
    }
    if !is_folder {
        return Ok(());
    }
    layout.make(place, Action::Folder(0o755))?;
    let listing = format_args!("list {}", copy.display());
    for entry in fs::read_dir(copy).cannot(listing)? {
        let entry = entry.cannot(listing)?;
        let kind = entry.file_type().cannot(listing)?;
        let place = place.join(entry.file_name());
        if !kind.is_symlink() {
            mount(layout, &entry.path(), &place, kind.is_dir())?;
        } else {
            layout.link(&place, fs::read_link(entry.path()).cannot(listing)?)?;
        }
    }
    Ok(())
}

/// `/etc` has one rule for all. `/var` can't, as grants that a policy judges may lie there.
fn allow(layout: &mut Layout, place: &Path, is_folder: bool) -> Result<()> {
    match place.starts_with("/etc") {
        true => Ok(()),
        false => layout.allow_entry(place, is_folder, Rights::ReadAndRun),
    }
}

/// Whether every sandbox has something of its own at `path`.
pub(crate) fn has_own(path: &Path) -> bool {
    let folders = ["/", "/etc", "/home", "/tmp", "/var/tmp"].map(Path::new);
    let trees = ["/dev", "/proc", "/sys"];
    folders.contains(&path) || trees.iter().any(|it| path.starts_with(it)) || has_copy(path)
}
