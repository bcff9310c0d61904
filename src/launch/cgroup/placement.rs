//! Where a sandbox's cgroup goes: below the caller's own where the kernel allows it, and else as
//! near as can be. On v2, a cgroup that holds processes can't give its children controllers.

use std::{
    fs,
    io::{ErrorKind as IoKind, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use nix::{
    fcntl::{AT_FDCWD, AtFlags, OFlag},
    unistd::{AccessFlags, faccessat},
};

use super::{
    folder::{Folder, not_writable},
    hierarchy::{Membership, Node, Version},
    systemd,
};
use crate::{
    error::{Cannot, Error, Result, cause},
    host,
    kernel_file::read_text,
};

/// Where the processes of a cgroup are moved so that it can have sandboxes as children.
const CALLERS: &str = "hutch-callers";

/// A cgroup to make the sandbox's in, and the controllers that it provides.
pub(super) struct Place {
    pub(crate) parent: Node,
    pub(crate) controllers: Vec<&'static str>,
    /// Whether systemd may try to take the controllers back.
    pub(crate) contested: bool,
}

impl Place {
    /// Keeps the controllers of a contested place enabled for as long as the result lives.
    ///
    /// systemd disables those that none of its units use, which would lift the sandbox's limits.
    /// The kernel refuses that while any child passes them on, so we make an empty one that does.
    pub(crate) fn anchor(&self, id: &str) -> Result<Option<Folder>> {
        if !self.contested || self.controllers.is_empty() {
            return Ok(None);
        }
        let parent = Node::open(self.parent.path.clone())?;
        let anchor = Folder::create(parent, &format!("{id}-anchor"))?;
        anchor
            .open("cgroup.subtree_control", OFlag::O_WRONLY)?
            .write_all(enabling(self.controllers.iter()).as_bytes())
            .cannot(format_args!(
                "enable controllers in {}",
                anchor.path().display()
            ))?;
        Ok(Some(anchor))
    }
}

/// One place for each hierarchy that `controllers` need. On v2 there is always exactly one.
pub(super) fn choose(membership: &Membership, controllers: &[&'static str]) -> Result<Vec<Place>> {
    if membership.version() == Version::V1 {
        return below_own(membership, controllers);
    }
    Ok(vec![unified_place(membership, controllers)?])
}

fn below_own(membership: &Membership, controllers: &[&'static str]) -> Result<Vec<Place>> {
    let mut places: Vec<Place> = Vec::new();
    let mut names = Vec::new();
    for &controller in controllers {
        let hierarchy = membership.hierarchy(controller).ok_or_else(|| {
            Error::unsupported(format!(
                "this host's cgroup v1 has no {controller} controller; \
                 mount it, or boot with cgroup v2"
            ))
        })?;
        // Controllers that are mounted together, as cpu and cpuacct often are, share a folder.
        if let Some(shared) = names.iter().position(|name| *name == hierarchy.name) {
            places[shared].controllers.push(controller);
            continue;
        }
        names.push(hierarchy.name);
        places.push(Place {
            parent: membership.open_own(hierarchy)?.0,
            controllers: vec![controller],
            contested: false,
        });
    }
    Ok(places)
}

fn unified_place(membership: &Membership, controllers: &[&'static str]) -> Result<Place> {
    let hierarchy = membership.hierarchy("").ok_or_else(|| {
        Error::unsupported("this host has no cgroups mounted; mount cgroup2 on /sys/fs/cgroup")
    })?;
    let (own, mount) = membership.open_own(hierarchy)?;
    // Without lingering, a logout would stop the manager, and a service that had moved there.
    let has_manager =
        || may_manage(&systemd::user_manager(&mount)).is_ok() && host::caller_lingers();
    let (parent, contested) = match site(&own.path, &mount) {
        Site::Within(top) => (nearest_parent(&own.path, top), false),
        Site::AmongUnits(parent) => (parent.to_owned(), true),
        Site::ForeignUnit(unit) if !has_manager() => {
            return Err(Error::unsupported(format!(
                "{} is not delegated; set Delegate=yes on that unit, or run `loginctl enable-linger` \
                 for its user",
                unit.display()
            )));
        }
        Site::Login | Site::ForeignUnit(_) => {
            systemd::enter_own_scope()?;
            return unified_place(&Membership::read()?, controllers);
        }
    };
    may_manage(&parent).map_err(|errno| not_writable(&parent, errno))?;
    // Only the true root, which has no type, may have both processes and controlled children.
    let occupied = parent == own.path && parent.join("cgroup.type").exists();
    provide(&parent, controllers, occupied)?;
    Ok(Place {
        parent: if parent == own.path {
            own
        } else {
            Node::open(parent)?
        },
        controllers: controllers.to_vec(),
        contested,
    })
}

/// The part of the v2 tree that is open to the caller.
enum Site<'a> {
    /// A subtree that systemd leaves alone, or a whole tree without systemd.
    Within(&'a Path),
    /// The top cgroup of a service manager, where a sandbox stands beside the slices.
    AmongUnits(&'a Path),
    /// None, until the caller has left its login's scope.
    Login,
    /// None, unless the user has a manager to give the caller a scope.
    ForeignUnit(&'a Path),
}

fn site<'a>(own: &'a Path, mount: &'a Path) -> Site<'a> {
    let ancestors = own.ancestors().take_while(|cgroup| *cgroup != mount);
    let mut units = ancestors.filter(|cgroup| systemd::is_unit(cgroup));
    let Some(unit) = units.clone().next() else {
        return Site::Within(mount);
    };
    let ours = |cgroup: &Path| may_manage(cgroup).is_ok();
    // Before it had the mark, systemd showed delegation only by giving the unit to its user.
    let delegated = || systemd::is_marked_delegated(unit) || !unit.parent().is_some_and(ours);
    if !systemd::is_user_manager(unit) && ours(unit) && delegated() {
        return Site::Within(unit);
    }
    match units.find(|unit| systemd::is_user_manager(unit)) {
        Some(manager) => Site::AmongUnits(manager),
        None if ours(mount) => Site::AmongUnits(mount),
        None if systemd::is_login(unit) => Site::Login,
        None => Site::ForeignUnit(unit),
    }
}

/// The cgroup above the caller's if that is the caller's to manage, as nothing need move then.
fn nearest_parent(own: &Path, top: &Path) -> PathBuf {
    let above = own
        .parent()
        .filter(|above| own != top && may_manage(above).is_ok());
    above.unwrap_or(own).to_owned()
}

/// Starting a process in another cgroup takes write access to the `cgroup.procs` of the nearest
/// cgroup that holds both.
fn may_manage(cgroup: &Path) -> nix::Result<()> {
    let procs = cgroup.join("cgroup.procs");
    faccessat(AT_FDCWD, &procs, AccessFlags::W_OK, AtFlags::AT_EACCESS)
}

/// Sees to it that the children of `parent` have `controllers`.
fn provide(parent: &Path, controllers: &[&str], occupied: bool) -> Result<()> {
    let read = |file| {
        read_text(parent.join(file)).cannot(format_args!("read {}/{file}", parent.display()))
    };
    let has = |list: &str, wanted: &str| list.split_ascii_whitespace().any(|item| item == wanted);
    let enabled = read("cgroup.subtree_control")?;
    let Some(missing) = controllers.iter().find(|wanted| !has(&enabled, wanted)) else {
        return Ok(());
    };
    let available = read("cgroup.controllers")?;
    if let Some(absent) = controllers.iter().find(|wanted| !has(&available, wanted)) {
        return Err(Error::unsupported(format!(
            "the {absent} controller is not available in {}; delegate it to that cgroup",
            parent.display()
        )));
    }
    // Given only pids or cpu, a cgroup that holds processes silently turns threaded, and then no
    // process can enter its children. With memory in the same request, the kernel says "busy".
    let guard = has(&available, "memory").then_some(&"memory");
    let request = enabling(controllers.iter().chain(guard));
    // A process that is forking while we move it can leave a child behind.
    let mut attempts = if occupied { 20 } else { 1 };
    loop {
        if occupied {
            vacate(parent)?;
        }
        attempts -= 1;
        let Err(error) = fs::write(parent.join("cgroup.subtree_control"), &request) else {
            return Ok(());
        };
        let fix = match error.kind() {
            IoKind::ResourceBusy if attempts > 0 => {
                std::thread::sleep(std::time::Duration::from_millis(1));
                continue;
            }
            IoKind::ResourceBusy => "move its processes into a child cgroup",
            _ => "enable it in cgroup.subtree_control there",
        };
        return Err(Error::unsupported(format!(
            "the {missing} controller can't be enabled below {} ({}); {fix}",
            parent.display(),
            cause(error)
        )));
    }
}

/// What to write to `cgroup.subtree_control`.
fn enabling<'a>(controllers: impl Iterator<Item = &'a &'a str>) -> String {
    controllers.flat_map(|name| ["+", name, " "]).collect()
}

/// Moves the processes of `cgroup` into a child, where all the limits of `cgroup` still bind them.
fn vacate(cgroup: &Path) -> Result<()> {
    let leaf = cgroup.join(CALLERS);
    match fs::create_dir(&leaf) {
        Err(error) if error.kind() == IoKind::AlreadyExists => {}
        made => made
            .and_then(|()| fs::set_permissions(&leaf, PermissionsExt::from_mode(0o755)))
            .cannot(format_args!("make the cgroup {}", leaf.display()))?,
    }
    let processes = read_text(cgroup.join("cgroup.procs"))
        .cannot(format_args!("list the processes of {}", cgroup.display()))?;
    for process in processes.lines() {
        match fs::write(leaf.join("cgroup.procs"), process) {
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
            moved => moved.cannot(format_args!("move process {process} to {}", leaf.display()))?,
        }
    }
    Ok(())
}
