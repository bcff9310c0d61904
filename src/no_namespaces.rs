//! Plans a sandbox without namespaces: the usual allowlist as Landlock rules on the host's own
//! paths. What only a mount or a namespace could enforce is refused.

use std::{
    env,
    fs::{self, DirBuilder, File},
    os::{
        fd::AsFd,
        unix::fs::{DirBuilderExt, MetadataExt},
    },
    path::{Path, PathBuf},
    process,
};

use isolate::{Rights, Ruleset, Scratch};
use launch::{
    Cannot, Error, Result, cause,
    cgroup::Cgroup,
    plan::{Granted, Plan, Resources, c_path, system},
    resolver,
    spec::{Layer, Spec},
};
use nix::{
    errno::Errno,
    fcntl::{OFlag, open},
    sys::stat::Mode,
    unistd::{getegid, geteuid},
};

use crate::etc::Settings;

/// What stands in for the generated files of `/etc`, and the parts of `/proc` and `/sys` that say
/// nothing of any process.
const PUBLIC_FACTS: &str = "/etc/passwd /etc/group /etc/nsswitch.conf /proc/cpuinfo \
    /proc/filesystems /proc/loadavg /proc/meminfo /proc/stat /proc/uptime /proc/version \
    /proc/sys/kernel/osrelease /proc/sys/kernel/pid_max /proc/sys/vm/overcommit_memory \
    /sys/devices/system/cpu";
/// pip takes a release file that exists and can't be read for an error.
const RELEASE_FILES: &str = "/etc/debian_version /etc/lsb-release /etc/redhat-release";
const DEVICES: &str = "/dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty";

/// All that takes the place of the namespaces.
pub(crate) struct NoNamespaces {
    /// A private folder of the host. The sandbox owns `home` and `tmp` in it, and never the folder
    /// itself, which keeps other users out.
    scratch: PathBuf,
    pub(crate) places: Vec<Place>,
    /// How many entries of `/etc` and `/var` have a rule too.
    settings: usize,
}

/// A path with a Landlock rule. It is held open, because /proc forgets a file that nobody holds,
/// and the rule with it.
pub(crate) struct Place {
    pub(crate) path: PathBuf,
    pub(crate) file: File,
    pub(crate) rights: Rights,
}

fn needs_mount(what: impl std::fmt::Display, fix: &str) -> Error {
    Error::invalid(format!(
        "{what} needs a mount, which --without namespaces rules out; {fix}"
    ))
}

fn refuse_options(spec: &Spec) -> Result<()> {
    for (layer, name) in [(Layer::Landlock, "landlock"), (Layer::Seccomp, "seccomp")] {
        if !spec.uses(layer) {
            return Err(Error::invalid(format!(
                "--without namespaces and --without {name} together leave no sandbox; drop one"
            )));
        }
    }
    let mounting = [
        ("--disk", spec.disk.is_some_and(|limit| limit.0.is_some())),
        ("--cow", !spec.cow.is_empty()),
        ("--home", spec.home.is_some()),
        ("--hide", !spec.hide.is_empty()),
        ("--rootfs", spec.rootfs.is_some()),
    ];
    match mounting.iter().find(|(_, is_set)| *is_set) {
        Some((flag, _)) => Err(needs_mount(flag, "drop it")),
        None => Ok(()),
    }
}

fn refuse_grants(grants: &[Granted]) -> Result<()> {
    for grant in grants {
        let (source, metadata) = (grant.source.display(), &grant.metadata);
        if grant.dest != grant.source
            && fs::canonicalize(&grant.dest).ok().as_ref() != Some(&grant.source)
        {
            let what = format!("showing {source} at {}", grant.dest.display());
            return Err(needs_mount(what, "drop DEST"));
        }
        let covers = |outer: &&Granted| outer.writable && grant.source.starts_with(&outer.source);
        if let Some(outer) = grants.iter().find(covers).filter(|_| !grant.writable) {
            let what = format!("--ro {source} inside --rw {}", outer.source.display());
            return Err(needs_mount(what, "grant the writable parts one by one"));
        }
        let is_our_group = metadata.gid() == getegid().as_raw();
        let write_bits = if is_our_group { 0o022 } else { 0o002 };
        let is_closed = metadata.uid() != 0 && metadata.mode() & write_bits == 0;
        if grant.writable && is_closed && geteuid().is_root() {
            return Err(Error::unsupported(format!(
                "--rw {source}: with --without namespaces root's command has no capabilities, so \
                 it can't write what uid {} owns; run hutch as that user",
                metadata.uid()
            )));
        }
    }
    Ok(())
}

impl NoNamespaces {
    /// `None` for a sandbox with namespaces.
    pub(crate) fn new(spec: &Spec, plan: &mut Plan) -> Result<Option<Self>> {
        if spec.uses(Layer::Namespaces) {
            return Ok(None);
        }
        refuse_options(spec)?;
        refuse_grants(&plan.grants)?;
        if fs::read_link("/proc/self").ok() != Some(process::id().to_string().into()) {
            return Err(Error::unsupported(
                "--without namespaces finds its processes in /proc, which is missing or belongs \
                 to another pid namespace; mount a new /proc",
            ));
        }
        let temporary = fs::canonicalize(env::temp_dir()).map_err(no_scratch)?;
        let scratch = temporary.join(format!("hutch-{}", plan.id));
        plan.set_home(spec, &scratch.join("home"), Some(&scratch.join("tmp")))?;
        Ok(Some(Self {
            scratch,
            places: Vec::new(),
            settings: 0,
        }))
    }

    /// Makes the scratch space, fills the ruleset, and makes sure that the working folder lies in
    /// an allowed place.
    #[inline(never)]
    pub(crate) fn confine(
        &mut self,
        plan: &Plan,
        resources: &mut Resources,
        settings: &Settings,
    ) -> Result<()> {
        let Plan { grants, cwd, .. } = plan;
        resources.scratch = Some(make_scratch(&self.scratch)?);
        if *cwd == plan.home {
            resources.disposable_cwd = Some((c_path(cwd)?, 0));
        }

        let ruleset = resources.ruleset.as_ref().ok_or(Errno::ENOSYS);
        let ruleset = ruleset.cannot("use Landlock")?;
        let cgroup = resources.cgroup.as_ref();
        self.settings = settings.allow_originals(ruleset)?;
        let programs = system::PROGRAM_FOLDERS.map(|name| Path::new("/").join(name));
        let cgroups = cgroup.map(Cgroup::folders).unwrap_or_default();
        let paths = |list: &'static str| list.split(' ').map(PathBuf::from);
        let facts = paths(PUBLIC_FACTS)
            .chain(paths(RELEASE_FILES))
            .chain(cgroups.into_iter().map(|(_, folder)| folder));
        let system = (programs.into_iter().map(|path| (path, Rights::ReadAndRun)))
            .chain(facts.map(|path| (path, Rights::Read)))
            .chain(paths(DEVICES).map(|path| (path, Rights::Operate)));
        for (path, rights) in system {
            match self.add(ruleset, &path, rights) {
                // As with mounts, a link only works if what it leads to is allowed.
                Err(Errno::ENOENT | Errno::ENOTDIR | Errno::EACCES | Errno::ELOOP) => {}
                result => result.cannot(format_args!("allow {}", path.display()))?,
            }
        }
        let scratch = ["home", "tmp"].map(|name| (self.scratch.join(name), Rights::Own));
        let granted = grants.iter().map(|it| (it.source.clone(), it.rights()));
        for (path, rights) in scratch.into_iter().chain(granted) {
            self.add(ruleset, &path, rights)
                .cannot(format_args!("allow {}", path.display()))?;
        }
        let real = fs::canonicalize(cwd).unwrap_or_else(|_| cwd.into());
        if !self.places.iter().any(|it| real.starts_with(&it.path)) {
            return Err(Error::invalid(format!(
                "--cwd {0}: with --without namespaces that is the host's folder; add --ro {0} or \
                 --rw {0}",
                cwd.display()
            )));
        }
        Ok(())
    }

    fn add(&mut self, ruleset: &Ruleset, path: &Path, rights: Rights) -> nix::Result<()> {
        let file = File::from(resolver::locate(path)?);
        let is_folder = file.metadata().is_ok_and(|metadata| metadata.is_dir());
        ruleset.allow(file.as_fd(), is_folder, rights)?;
        let path = path.into();
        self.places.push(Place { path, file, rights });
        Ok(())
    }

    /// The rules, for `--dry-run`.
    pub(crate) fn describe(&self) -> String {
        let line = |Place { path, rights, .. }: &Place| {
            let path = launch::escaped(path.as_os_str().as_encoded_bytes());
            format!("  allow {} {path} in Landlock\n", rights.wording())
        };
        let settings = format!(
            "  allow reading {} public entries of /etc and /var in Landlock\n",
            self.settings
        );
        self.places.iter().map(line).chain([settings]).collect()
    }
}

fn no_scratch(error: std::io::Error) -> Error {
    Error::setup(format!(
        "cannot make scratch space in {}: {}; set TMPDIR to a folder that you can write",
        env::temp_dir().display(),
        cause(error)
    ))
}

fn make_scratch(base: &Path) -> Result<Scratch> {
    let make = |path: &Path| DirBuilder::new().mode(0o700).create(path);
    let path = c_path(base)?;
    make(base).map_err(no_scratch)?;
    let flags = OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
    let folder = open(base, flags, Mode::empty()).inspect_err(|_| _ = fs::remove_dir(base));
    let scratch = Scratch {
        folder: folder.cannot("open the scratch space")?,
        path,
    };
    make(&base.join("home")).map_err(no_scratch)?;
    make(&base.join("tmp")).map_err(no_scratch)?;
    Ok(scratch)
}
