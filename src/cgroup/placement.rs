//! Where a sandbox's cgroup goes: below the caller's own where the kernel allows it, and else as
//! near as can be. On v2, a cgroup that holds processes can't give its children controllers.

use std::fs;
use std::io::ErrorKind as IoKind;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use nix::fcntl::{AT_FDCWD, AtFlags};
use nix::unistd::{AccessFlags, faccessat};

use super::folder::not_writable;
use super::hierarchy::{Membership, Node, Version};
use super::read_text;
use crate::error::{Cannot, Error, Result, cause};

/// Where the processes of a cgroup are moved so that it can have sandboxes as children.
const CALLERS: &str = "hutch-callers";

/// A cgroup to make the sandbox's in, and the controllers that it provides.
pub(super) struct Place {
    pub parent: Node,
    pub controllers: Vec<&'static str>,
}

/// One place for each hierarchy that `controllers` need. On v2 there is always exactly one.
pub(super) fn choose(membership: &Membership, controllers: &[&'static str]) -> Result<Vec<Place>> {
    if membership.version() == Version::V1 {
        return below_own(membership, controllers);
    }
    Ok(vec![Place {
        parent: unified_parent(membership, controllers)?,
        controllers: controllers.to_vec(),
    }])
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
        });
    }
    Ok(places)
}

fn unified_parent(membership: &Membership, controllers: &[&str]) -> Result<Node> {
    let hierarchy = membership.hierarchy("").ok_or_else(|| {
        Error::unsupported("this host has no cgroups mounted; mount cgroup2 on /sys/fs/cgroup")
    })?;
    let (own, mount) = membership.open_own(hierarchy)?;
    let parent = nearest_parent(&own.path, &mount);
    may_manage(&parent).map_err(|errno| not_writable(&parent, errno))?;
    // Only the true root, which has no type, may have both processes and controlled children.
    let occupied = parent == own.path && parent.join("cgroup.type").exists();
    provide(&parent, controllers, occupied)?;
    match parent == own.path {
        true => Ok(own),
        false => Node::open(parent),
    }
}

/// The cgroup above the caller's if that is the caller's to manage, as nothing need move then.
fn nearest_parent(own: &Path, mount: &Path) -> PathBuf {
    let above = own
        .parent()
        .filter(|above| own != mount && may_manage(above).is_ok());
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
    let mut request = String::new();
    let guard = has(&available, "memory").then_some(&"memory");
    for controller in controllers.iter().chain(guard) {
        request.extend(["+", controller, " "]);
    }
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
