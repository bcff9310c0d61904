//! Follows a path link by link, as a process whose root is a given folder would.
//! No link and no `..` leads out of that folder.

use std::{
    ffi::OsString,
    fs, io,
    os::fd::OwnedFd,
    path::{Component, Path, PathBuf},
};

use nix::{
    errno::Errno,
    fcntl::{AT_FDCWD, OFlag, OpenHow, ResolveFlag, openat2},
};

/// The kernel gives up after as many.
const MAX_LINKS: usize = 40;

/// Where a path could not be followed further.
pub struct DeadEnd {
    pub error: io::Error,
    /// The last folder that was reached, and what was left of the path there.
    pub folder: PathBuf,
    pub rest: PathBuf,
}

/// Where `path` leads from the folder `here`. `read_link` is asked about each entry on the way, and
/// is told whether it is the last.
pub fn resolve(
    root: &Path,
    mut here: PathBuf,
    path: &Path,
    mut read_link: impl FnMut(&Path, bool) -> io::Result<Option<PathBuf>>,
) -> Result<PathBuf, DeadEnd> {
    let names = |path: &Path| Vec::from_iter(path.iter().rev().map(OsString::from));
    let (mut ahead, mut links) = (names(path), 0);
    while let Some(name) = ahead.pop() {
        match name.as_encoded_bytes() {
            b"/" => root.clone_into(&mut here),
            b".." if here != root => _ = here.pop(),
            b"." | b".." => {}
            _ => {
                here.push(&name);
                let error = match read_link(&here, ahead.is_empty()) {
                    Ok(None) => continue,
                    Ok(Some(target)) if links < MAX_LINKS => {
                        links += 1;
                        here.pop();
                        ahead.extend(names(&target));
                        continue;
                    }
                    Ok(Some(_)) => io::Error::from_raw_os_error(libc::ELOOP),
                    Err(error) => error,
                };
                here.pop();
                ahead.push(name);
                let (folder, rest) = (here, ahead.iter().rev().collect());
                return Err(DeadEnd {
                    error,
                    folder,
                    rest,
                });
            }
        }
    }
    Ok(here)
}

/// Whether the absolute `path` exists, with no link and no `..` in it. The kernel tells that in
/// one call, where `realpath` makes one for each name.
pub fn is_real(path: &Path) -> bool {
    open_without_links(path).is_ok()
}

fn open_without_links(path: &Path) -> nix::Result<OwnedFd> {
    if !path.is_absolute() || path.components().any(|part| part == Component::ParentDir) {
        return Err(Errno::EINVAL);
    }
    locate(path)
}

/// Opens `path` with `O_PATH`, unless a link is on the way.
pub fn locate(path: &Path) -> nix::Result<OwnedFd> {
    let how = OpenHow::new().flags(OFlag::O_PATH | OFlag::O_CLOEXEC);
    let how = how.resolve(ResolveFlag::RESOLVE_NO_SYMLINKS);
    openat2(AT_FDCWD, path, how)
}

/// As `fs::canonicalize`, and quicker for a path that is real already.
pub fn real_path(path: &Path) -> io::Result<PathBuf> {
    match open_without_links(path) {
        Ok(_) => Ok(path.components().collect()),
        // No link came before the name that is missing.
        Err(Errno::ENOENT) => Err(Errno::ENOENT.into()),
        Err(_) => fs::canonicalize(path),
    }
}

#[derive(Clone, PartialEq)]
pub struct Link {
    /// Where the link is. The folders on this path are real.
    pub place: PathBuf,
    pub target: PathBuf,
}

/// The way that a path takes. Each entry is a host path whose parents are real folders.
pub struct PathResolver {
    root: PathBuf,
    /// How far the way has come.
    pub end: PathBuf,
    /// Every folder and link on the way.
    pub passed: Vec<PathBuf>,
    pub links: Vec<Link>,
}

impl PathResolver {
    /// Starts at `root`, which must be free of links.
    pub fn new(root: &Path) -> Self {
        Self {
            root: root.into(),
            end: root.into(),
            passed: Vec::new(),
            links: Vec::new(),
        }
    }

    /// The way of an absolute path of the host, if it leads anywhere.
    pub fn of(path: &Path) -> Option<Self> {
        let mut resolver = Self::new(Path::new("/"));
        resolver.follow(path).ok().map(|()| resolver)
    }

    pub fn follow(&mut self, path: &Path) -> io::Result<()> {
        let whole = match path.strip_prefix("/") {
            Ok(below) => self.root.join(below),
            Err(_) => self.end.join(path),
        };
        let has_no_link = path.iter().nth(2).is_some() && is_real(&whole);
        let read_link = |entry: &Path, _| {
            let target = match (!has_no_link).then(|| fs::read_link(entry)).transpose() {
                Err(error) if error.raw_os_error() == Some(libc::EINVAL) => None,
                result => result?,
            };
            self.passed.push(entry.into());
            self.links.extend(target.clone().map(|target| Link {
                place: entry.into(),
                target,
            }));
            Ok(target)
        };
        let result;
        (self.end, result) = match resolve(&self.root, self.end.clone(), path, read_link) {
            Ok(end) => (end, Ok(())),
            Err(DeadEnd { error, folder, .. }) => (folder, Err(error)),
        };
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_ends_where_the_kernel_does() {
        let scratch = tempfile::tempdir().unwrap();
        // No path climbs out of the scratch folder, to where anything may lie.
        let top = scratch.path().canonicalize().unwrap().join("1/2/3");
        fs::create_dir_all(top.join("a/a/a")).unwrap();
        let links = [
            ("up", "..".into()),
            ("top", top.clone()),
            ("loop", "loop".into()),
        ];
        for (name, target) in links {
            std::os::unix::fs::symlink(target, top.join("a").join(name)).unwrap();
        }
        let names = ["a", "..", ".", "up", "top", "loop", "gone"];
        for seed in 0..names.len().pow(4) {
            let name = |place| names[seed / names.len().pow(place) % names.len()];
            let path = top.join("a").join((0..4).map(name).collect::<PathBuf>());
            let real = path.canonicalize().ok();
            assert_eq!(PathResolver::of(&path).map(|it| it.end), real, "{path:?}");
            assert_eq!(real_path(&path).ok(), real, "{path:?}");
        }
    }
}
