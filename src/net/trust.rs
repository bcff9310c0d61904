//! Has a sandbox's programs trust the authority that its relay has made. One file has that and all
//! that they trusted before, and the variables of the common clients name it.

use std::{
    collections::BTreeSet,
    fs::{self, File, Permissions},
    io::{self, Read, Write},
    os::{fd::AsRawFd, unix::fs::PermissionsExt},
    path::{Path, PathBuf},
};

use isolate::{Action, Rights};
use launch::{
    Cannot, Result,
    plan::{Environment, Layout},
    supervisor::Init,
};
use nix::{
    fcntl::{OFlag, OpenHow, ResolveFlag, openat, openat2},
    sys::stat::{Mode, fchmod},
};

use crate::{
    etc::certificates::{self, MOST_BYTES, SYSTEM_BUNDLES},
    mounts::{Mounts, names::Names},
    shown::SHELF,
};

/// It lies where a later grant would, so a live sandbox needs no more to get it.
const FOLDER: &str = "/.hutch/ro/trust";
const BUNDLE: &str = "authorities.pem";
/// The clients that have no variable for a bundle: one for a file of settings, its name and text.
const SETTINGS: [(&str, &str, [&str; 2]); 2] = [
    (
        "APT_CONFIG",
        "apt.conf",
        ["Acquire::https::CAInfo \"", "\";"],
    ),
    ("SYSTEM_WGETRC", "wgetrc", ["ca_certificate = ", ""]),
];

/// For a sandbox that can't be changed, and so has no rule for `FOLDER` yet.
#[inline(never)]
pub(crate) fn make_room(layout: &mut Layout) -> Result<()> {
    layout.make(FOLDER, Action::Folder(0o755))?;
    layout.allow(FOLDER, Rights::ReadAndRun)
}

/// The files inside that programs would have gone by.
#[inline(never)]
pub(crate) fn trusted_in(environment: &Environment) -> Vec<PathBuf> {
    let named = certificates::bundle_variables().flat_map(|it| environment.get(it));
    let mut files = Vec::from_iter(named.map(PathBuf::from));
    files.extend(SYSTEM_BUNDLES.map(PathBuf::from));
    files
}

#[inline(never)]
pub(crate) fn variables(environment: &Environment) -> Vec<(String, String)> {
    let bundles = certificates::bundle_variables().map(|name| (name, BUNDLE));
    // One that the caller or an image has set holds more than this.
    let is_free = |name| (environment.get(name)).is_none_or(|it| Path::new(it).starts_with(SHELF));
    let settings = SETTINGS.iter().filter(|it| is_free(it.0));
    (bundles.chain(settings.map(|it| (it.0, it.1))))
        .map(|(name, file)| (name.into(), format!("{FOLDER}/{file}")))
        .collect()
}

/// `ours` is PEM text, and `trusted` is from [`trusted_in`].
pub(crate) fn install(init: &Init, ours: &[&str], trusted: &[PathBuf]) -> Result<()> {
    let mounts = Mounts::of(init)?;
    let [tree, mut writable] = mounts.names(init, "/")?;
    if init.plan.is_image {
        [_, writable] = mounts.names(init, SHELF)?;
    }
    let mut texts = Vec::from_iter(ours.iter().map(|it| it.as_bytes().to_vec()));
    let files = BTreeSet::from_iter(trusted);
    // The program that names a file which can't be read trusted nothing for it.
    texts.extend(files.into_iter().flat_map(|it| read_inside(&tree, it)));
    let bundle = certificates::joined(&texts);
    let write_all = || -> io::Result<()> {
        writable.make(FOLDER.as_ref(), true)?;
        let folder = writable.open(FOLDER.as_ref())?;
        let path = format!("/proc/self/fd/{}", folder.as_raw_fd());
        fs::set_permissions(path, Permissions::from_mode(0o755))?;
        write(&writable, BUNDLE, bundle.as_bytes())?;
        SETTINGS.iter().try_for_each(|(_, name, [start, end])| {
            let line = format!("{start}{FOLDER}/{BUNDLE}{end}\n");
            write(&writable, name, line.as_bytes())
        })
    };
    write_all().cannot("give the sandbox its certificate authority")
}

fn read_inside(tree: &Names, path: &Path) -> io::Result<Vec<u8>> {
    let how = OpenHow::new().flags(OFlag::O_PATH | OFlag::O_CLOEXEC);
    let inside = ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_MAGICLINKS;
    let found = File::from(openat2(&tree.root, path, how.resolve(inside))?);
    let mut text = Vec::new();
    // A file of /proc has no size, and may never end.
    if let Ok(size @ 1..=MOST_BYTES) = found
        .metadata()
        .map(|it| it.len() * u64::from(it.is_file()))
    {
        let file = File::open(format!("/proc/self/fd/{}", found.as_raw_fd()))?;
        file.take(size).read_to_end(&mut text)?;
    }
    Ok(text)
}

fn write(writable: &Names, name: &str, text: &[u8]) -> io::Result<()> {
    let (folder, mode) = (
        writable.open(FOLDER.as_ref())?,
        Mode::from_bits_retain(0o644),
    );
    let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_TRUNC | OFlag::O_NOFOLLOW;
    let file = writable.as_owner(|| {
        let file = openat(&folder, name, flags | OFlag::O_CLOEXEC, mode)?;
        // Whatever the caller's umask is, every user of an image must read it.
        fchmod(&file, mode).map(|()| file)
    })?;
    File::from(file).write_all(text)
}
