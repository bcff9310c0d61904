//! Finds the caller's own cgroups in the file system.
//! The mount table is slow to read, so it is consulted only when the usual place can't be trusted.

use std::{
    fs::File,
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use nix::sys::statfs::{CGROUP_SUPER_MAGIC, CGROUP2_SUPER_MAGIC, fstatfs};

use crate::{
    error::{Cannot, Error, Result, cause},
    kernel_file::{self, Mount, read_text},
};

const USUAL_MOUNT: &str = "/sys/fs/cgroup";
/// The kernel's `PROC_CGROUP_INIT_INO`.
const INITIAL_NAMESPACE_INODE: u64 = 0xEFFF_FFFB;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Version {
    V1,
    V2,
}

/// An open cgroup folder.
pub(super) struct Node {
    pub(crate) path: PathBuf,
    pub(crate) handle: File,
}

impl Node {
    pub(crate) fn open(path: PathBuf) -> Result<Self> {
        let mut options = File::options();
        options.read(true).custom_flags(libc::O_DIRECTORY);
        match options.open(&path) {
            Ok(handle) => Ok(Self { path, handle }),
            Err(error) => Err(Error::unsupported(format!(
                "{} can't be opened ({}); run as a user who may use it",
                path.display(),
                cause(error)
            ))),
        }
    }

    fn is(&self, version: Version) -> bool {
        let magic = match version {
            Version::V1 => CGROUP_SUPER_MAGIC,
            Version::V2 => CGROUP2_SUPER_MAGIC,
        };
        fstatfs(&self.handle).is_ok_and(|found| found.filesystem_type() == magic)
    }
}

/// The caller's cgroup in every hierarchy.
pub(super) struct Membership {
    table: String,
    /// In a cgroup namespace, the table's paths need not start where the mounts do.
    namespaced: bool,
}

/// One line of the table.
#[derive(Clone, Copy)]
pub(super) struct Hierarchy<'a> {
    /// The controllers, joined by commas. Empty for v2.
    pub(crate) name: &'a str,
    own_path: &'a str,
}

impl Membership {
    pub(crate) fn read() -> Result<Self> {
        let table = read_text("/proc/self/cgroup").map_err(|error| {
            Error::unsupported(format!(
                "/proc/self/cgroup can't be read ({}); mount /proc, on a kernel with cgroups",
                cause(error)
            ))
        })?;
        let namespace = std::fs::metadata("/proc/self/ns/cgroup");
        let namespaced = !namespace.is_ok_and(|found| found.ino() == INITIAL_NAMESPACE_INODE);
        Ok(Self { table, namespaced })
    }

    /// A host that mounts both versions keeps its controllers on v1.
    pub(crate) fn version(&self) -> Version {
        let on_v1 = |controller: &&str| self.hierarchy(controller).is_some();
        if ["memory", "pids", "cpu"].iter().any(on_v1) {
            Version::V1
        } else {
            Version::V2
        }
    }

    /// The v1 hierarchy that has `controller`, or the v2 hierarchy for "".
    pub(crate) fn hierarchy(&self, controller: &str) -> Option<Hierarchy<'_>> {
        self.table.lines().find_map(|line| {
            let (name, own_path) = line.split_once(':')?.1.split_once(':')?;
            lists(name, controller).then_some(Hierarchy { name, own_path })
        })
    }

    /// Opens the caller's cgroup. Also returns where its hierarchy is mounted.
    pub(crate) fn open_own(&self, hierarchy: Hierarchy) -> Result<(Node, PathBuf)> {
        let version = match hierarchy.name {
            "" => Version::V2,
            _ => Version::V1,
        };
        if !self.namespaced {
            let mount = join(Path::new(USUAL_MOUNT), hierarchy.name);
            let own = Node::open(join(&mount, hierarchy.own_path));
            if let Some(own) = own.ok().filter(|own| own.is(version)) {
                return Ok((own, mount));
            }
        }
        let table =
            kernel_file::read("/proc/self/mountinfo").cannot("read /proc/self/mountinfo")?;
        // Later mounts cover earlier ones.
        for mount in kernel_file::mounts(&table).rev() {
            if let Some(path) = locate(&mount, hierarchy)
                && let Ok(own) = Node::open(path)
                && own.is(version)
            {
                return Ok((own, mount.point()));
            }
        }
        let name = match version {
            Version::V1 => hierarchy.name,
            Version::V2 => "v2",
        };
        Err(Error::unsupported(format!(
            "the caller's {name} cgroup is not mounted; mount it under {USUAL_MOUNT}"
        )))
    }
}

fn lists(list: &str, wanted: &str) -> bool {
    list.split(',').any(|item| item == wanted)
}

/// Joins without leaving a trailing slash, and without letting `below` replace `base`.
fn join(base: &Path, below: &str) -> PathBuf {
    match below.trim_start_matches('/') {
        "" => base.to_owned(),
        below => base.join(below),
    }
}

/// The caller's cgroup, if this mount shows it.
fn locate(mount: &Mount, hierarchy: Hierarchy) -> Option<PathBuf> {
    let options = String::from_utf8_lossy(mount.options);
    let matches = match hierarchy.name {
        "" => mount.kind == b"cgroup2",
        name => mount.kind == b"cgroup" && name.split(',').all(|part| lists(&options, part)),
    };
    let own = Path::new(hierarchy.own_path);
    let below = own.strip_prefix(mount.root()).ok()?;
    (matches && !below.starts_with("..")).then_some(join(&mount.point(), below.to_str()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn own(line: &str, name: &str, own_path: &str) -> Option<PathBuf> {
        let mount = kernel_file::mounts(line.as_bytes()).next().unwrap();
        locate(&mount, Hierarchy { name, own_path })
    }

    #[test]
    fn a_mount_of_a_subtree_is_followed() {
        let line = r"1 2 0:3 /docker/a /my\040cg rw shared:1 - cgroup cgroup rw,cpu,cpuacct";
        let found = own(line, "cpu,cpuacct", "/docker/a/job");
        assert_eq!(found, Some("/my cg/job".into()));
        assert_eq!(own(line, "cpu,cpuacct", "/docker/ab"), None);
        assert_eq!(own(line, "memory", "/docker/a"), None);
    }

    #[test]
    fn a_mount_from_outside_the_namespace_is_not_taken_for_ours() {
        let mount = |root| format!("1 2 0:3 {root} /cg rw - cgroup2 none rw");
        assert_eq!(own(&mount("/"), "", "/"), Some("/cg".into()));
        assert_eq!(own(&mount("/../.."), "", "/"), None);
        assert_eq!(own(&mount("/"), "", "/../other"), None);
    }
}
