//! Resolves the granted paths on the host, and decides where and how each appears inside.

use std::{
    env,
    fs::{self, Metadata},
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    path::{Component, Path, PathBuf},
};

use isolate::{Rights, Tree, sys};

use super::{
    identity::{Identity, OwnerMaps},
    layout::c_path,
};
use crate::{
    error::{Cannot, Error, Result, cause},
    resolver,
    spec::{Grant, Spec, refuse_planted_link},
};

pub const MAX_GRANTS: usize = 256;
const COW: &str = "--cow";

#[derive(Clone)]
pub struct Granted {
    /// The real path on the host, free of links.
    pub source: PathBuf,
    pub dest: PathBuf,
    /// The caller's own spelling, if it went through a link.
    pub alias: Option<PathBuf>,
    pub writable: bool,
    /// Whether writes go to an overlay, and not to the host's files.
    pub is_cow: bool,
    /// Whether Landlock only lets it be listed, and the supervisor opens each file that is read.
    pub is_judged: bool,
    /// Whether the caller named it, unlike a part of a toolchain.
    pub is_named: bool,
    /// Whether Landlock would allow another file in its place.
    pub can_follow: bool,
    pub metadata: Metadata,
}

pub fn flag(writable: bool) -> &'static str {
    if writable { "--rw" } else { "--ro" }
}

/// The grants, each after those that contain it.
pub fn resolve(spec: &Spec) -> Result<Vec<Granted>> {
    let count = spec.ro.len() + spec.rw.len() + spec.cow.len();
    if count > MAX_GRANTS {
        return Err(Error::invalid(format!(
            "{count} grants are more than the limit of {MAX_GRANTS}; grant a common parent folder"
        )));
    }
    let mut grants: Vec<Granted> = Vec::new();
    let asked = (spec.rw.iter().map(|grant| (grant, true, false)))
        .chain(spec.cow.iter().map(|grant| (grant, true, true)))
        .chain(spec.ro.iter().map(|grant| (grant, false, false)));
    for (grant, writable, is_cow) in asked {
        let flag = if is_cow { COW } else { flag(writable) };
        refuse_planted_link(flag, &grant.path, spec)?;
        let new = Granted {
            is_cow,
            ..Granted::named_by(flag, grant, writable)?
        };
        match grants.binary_search_by(|old| old.dest.cmp(&new.dest)) {
            Err(place) => grants.insert(place, new),
            Ok(same) if (&grants[same].source, grants[same].flag()) == (&new.source, flag) => {}
            Ok(same) => {
                let old = &grants[same];
                return Err(Error::invalid(format!(
                    "{} {} and {} {} both claim {}; drop one, or give it another DEST",
                    old.flag(),
                    old.source.display(),
                    flag,
                    new.source.display(),
                    new.dest.display()
                )));
            }
        }
    }
    Ok(grants)
}

/// Drops `.` and repeated slashes. A `..` can't be dropped without looking at links.
fn normalise(path: &Path) -> Option<PathBuf> {
    let plain = |part| (part != Component::ParentDir).then_some(part);
    path.components().map(plain).collect()
}

impl Granted {
    pub fn new(grant: &Grant, writable: bool) -> Result<Self> {
        Self::named_by(flag(writable), grant, writable)
    }

    /// A layer of an overlay, whose `source` is free of links.
    pub fn layer(source: &Path) -> Result<Self> {
        let metadata = fs::metadata(source).cannot(format_args!("open {}", source.display()))?;
        Ok(Self {
            writable: true,
            is_cow: true,
            ..Self::part_of_system(source.into(), source.into(), metadata)
        })
    }

    pub fn flag(&self) -> &'static str {
        if self.is_cow {
            COW
        } else {
            flag(self.writable)
        }
    }

    pub fn writes_host(&self) -> bool {
        self.writable && !self.is_cow
    }

    fn named_by(flag: &str, grant: &Grant, writable: bool) -> Result<Self> {
        let path = &grant.path;
        let refuse = |why: &str| Error::invalid(format!("{flag} {}: {why}", path.display()));
        let no_options = "a grant takes no options such as :ro; use --ro for read-only, --rw for \
                          writable or --cow for a copy";
        if let Some(dest) = grant.dest.as_ref().filter(|_| grant.has_mount_options()) {
            return Err(Error::invalid(format!(
                "{flag} {}:{}: {no_options}, or end DEST with / if that is its name",
                path.display(),
                dest.display()
            )));
        }
        let unreachable = |error| {
            let fix = match path.to_string_lossy() {
                _ if grant.has_mount_options() => no_options,
                text if text.contains(":/") => "a grant has one DEST, and only at launch",
                text if text.contains(':') => "in PATH:DEST, DEST must be absolute",
                _ => "check the path, or create it first",
            };
            refuse(&format!("{}; {fix}", cause(error)))
        };
        let source = resolver::real_path(path).map_err(unreachable)?;
        let metadata = fs::metadata(&source).map_err(unreachable)?;
        if source.parent().is_none() || source.starts_with("/proc") {
            return Err(refuse(
                "the host's /proc is never shown; grant the folders that are needed",
            ));
        }
        if writable && source.starts_with("/sys") {
            return Err(refuse(
                "it controls the kernel and the sandbox's limits; use --ro",
            ));
        }
        let (dest, alias) = match &grant.dest {
            None => {
                let spelled = std::path::absolute(path).ok();
                let spelled = spelled.and_then(|path| normalise(&path));
                (source.clone(), spelled.filter(|spelled| *spelled != source))
            }
            Some(dest) => {
                let usable = |dest: &PathBuf| {
                    dest.is_absolute() && dest.parent().is_some() && !dest.starts_with("/proc")
                };
                let why = "DEST must be an absolute path without \"..\", other than / and /proc";
                let dest = normalise(dest).filter(usable);
                (dest.ok_or_else(|| refuse(why))?, None)
            }
        };
        Ok(Self {
            alias,
            writable,
            is_named: true,
            ..Self::part_of_system(source, dest, metadata)
        })
    }

    /// A part of a `--rootfs`, whose `source` is free of links.
    pub fn part_of_system(source: PathBuf, dest: PathBuf, metadata: Metadata) -> Self {
        Self {
            source,
            dest,
            alias: None,
            writable: false,
            is_cow: false,
            is_judged: false,
            is_named: false,
            can_follow: true,
            metadata,
        }
    }

    /// Whether the caller named a device, a socket or a folder of devices.
    pub fn is_special(&self) -> bool {
        match self.metadata.is_dir() {
            true => self.source.starts_with("/dev") && !self.source.starts_with("/dev/shm"),
            false => !self.metadata.is_file(),
        }
    }

    pub fn rights(&self) -> Rights {
        match self.writable {
            false if self.is_judged => Rights::List,
            false => Rights::ReadAndRun,
            true if self.is_special() => Rights::Operate,
            true => Rights::Own,
        }
    }

    pub fn tree(
        &self,
        identity: &Identity,
        maps: &mut OwnerMaps,
        warnings: &mut Vec<String>,
    ) -> Result<Tree> {
        let flag_if = |wanted, flag| if wanted { flag } else { 0 };
        Ok(Tree {
            source: c_path(&self.source)?,
            prepared: match identity.is_stand_in {
                true => self.lend(identity, maps, warnings)?,
                false => None,
            },
            is_folder: self.metadata.is_dir(),
            mount_id: 0.into(),
            mount_flags: libc::MOUNT_ATTR_NOSUID
                | flag_if(!self.writable, libc::MOUNT_ATTR_RDONLY)
                | flag_if(!self.is_special(), libc::MOUNT_ATTR_NODEV),
        })
    }

    /// Makes the stand-in user the owner of this tree, and of this tree only. Where the file
    /// system can't do that, the user has the rights of any stranger: never those of root.
    fn lend(
        &self,
        identity: &Identity,
        maps: &mut OwnerMaps,
        warnings: &mut Vec<String>,
    ) -> Result<Option<OwnedFd>> {
        let (flag, source) = (self.flag(), self.source.display());
        let (tree, obstacle) = if identity.can_mount()? {
            let tree = resolver::locate(&self.source)
                .and_then(|opened| sys::mount::clone_tree(opened.as_fd()))
                .cannot(format_args!("open {flag} {source}"))?;
            let map = maps.lending(self.metadata.uid(), self.metadata.gid(), identity)?;
            let shift = |submounts| sys::mount::shift_owners(tree.as_fd(), map, submounts);
            if shift(true).is_ok() {
                return Ok(Some(tree));
            }
            if shift(false).is_ok() {
                warnings.push(format!(
                    "{flag} {source}: in the mounts below it, root's command has only the rights \
                     of other users; grant them one by one"
                ));
                return Ok(Some(tree));
            }
            (Some(tree), "its file system has no id-mapped mounts")
        } else {
            (None, "root lacks CAP_SYS_ADMIN here")
        };
        let strangers_may = |bits| self.metadata.mode() & bits == bits;
        let problem = |verb| {
            format!(
                "{flag} {source}: root's command runs as an unprivileged user, who can't {verb} it \
                 because {obstacle}; run hutch as an ordinary user, or open the path to others \
                 with chmod"
            )
        };
        if self.writable && !strangers_may(0o002) {
            return Err(Error::unsupported(problem("write")));
        }
        if !strangers_may(0o004) {
            warnings.push(problem("read"));
        }
        Ok(tree)
    }
}

/// Where a real host path appears inside, if it is granted.
fn inside(host: &Path, grants: &[Granted]) -> Option<PathBuf> {
    let holders = grants
        .iter()
        .filter(|grant| host.starts_with(&grant.source));
    let grant = holders.max_by_key(|grant| grant.source.as_os_str().len())?;
    let below = host.strip_prefix(&grant.source).ok()?;
    Some(grant.dest.iter().chain(below).collect())
}

/// `asked` may be a path inside the sandbox, or a granted path of the host.
pub fn working_folder(asked: Option<&Path>, grants: &[Granted], home: &Path) -> Result<PathBuf> {
    let Some(asked) = asked else {
        let callers = env::current_dir().ok().and_then(|cwd| inside(&cwd, grants));
        return Ok(callers.unwrap_or_else(|| home.into()));
    };
    let exists_inside = [home, Path::new("/tmp")].contains(&asked)
        || grants.iter().any(|grant| asked.starts_with(&grant.dest));
    let granted = || inside(&fs::canonicalize(asked).ok()?, grants);
    match (!exists_inside).then(granted).flatten() {
        Some(path) => Ok(path),
        None if asked.is_absolute() => Ok(asked.into()),
        None => Err(Error::invalid(format!(
            "--cwd {0}: no such folder is granted; add --ro {0} or --rw {0}, or give an absolute \
             path inside the sandbox",
            asked.display()
        ))),
    }
}
