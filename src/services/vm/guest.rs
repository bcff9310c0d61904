//! The guest's system: what is done before it is saved, and what makes it one sandbox's afterwards.

use std::{
    fs::{self, File},
    io,
    net::{Ipv4Addr, TcpStream},
    os::{
        fd::AsFd,
        unix::fs::{chroot, symlink},
    },
    path::Path,
    process::Command,
};

use isolate::{HOSTNAME, sys};
use launch::{Cannot, Error, Result, kernel_file};
use nix::{
    kmod::{ModuleInitFlags, finit_module},
    mount::{MsFlags, mount},
    net::if_::if_nametoindex,
    sys::socket::{AddressFamily, SockFlag, SockProtocol, SockType, socket},
    unistd::{Pid, sethostname},
};

use super::{GATEWAY, GUEST, Setup, fuse};
use crate::{
    net::{
        names,
        netlink::{Attrs, Requests},
    },
    vm::wire::SUBCOMMAND,
};

/// For the system's files, which are read-only and so stay cached.
const SYSTEM_OPTIONS: &str = "trans=virtio,version=9p2000.L,msize=512000,cache=loose";
/// The cgroup that holds one for each command.
pub(super) const WORK: &str = "/sys/fs/cgroup/work";
/// Of the guest's memory, so much is kept from the commands.
const AGENTS_SHARE: u64 = 32 << 20;
/// With less than this left for their code, the commands only read that in again and again.
const LEAST_CACHE: u64 = 16 << 20;

/// The agent waits for its own children, so this process takes the orphans.
pub(super) fn init() -> Result<u8> {
    let agent = Command::new("/init").args([SUBCOMMAND, "agent"]).spawn();
    let agent = Pid::from_raw(agent.cannot("start the guest's agent")?.id() as i32);
    while !matches!(sys::process::reap(None, true), Ok(Some((pid, _))) if pid == agent) {}
    Ok(125)
}

fn new_mount(kind: &str, source: &str, place: impl AsRef<Path>, options: &str) -> Result<()> {
    let (place, flags) = (place.as_ref(), MsFlags::MS_NOSUID);
    let _ = fs::create_dir(place);
    mount(Some(source), place, Some(kind), flags, Some(options))
        .cannot(format_args!("mount {kind} at {}", place.display()))
}

fn bind(source: impl AsRef<Path>, place: impl AsRef<Path>) -> Result<()> {
    let (place, none) = (place.as_ref(), None::<&str>);
    mount(
        Some(source.as_ref()),
        place,
        none,
        MsFlags::MS_BIND | MsFlags::MS_REC,
        none,
    )
    .cannot(format_args!("mount {}", place.display()))
}

fn set(path: impl AsRef<Path>, value: impl AsRef<[u8]>) -> Result<()> {
    fs::write(&path, value).cannot(format_args!("write {}", path.as_ref().display()))
}

/// All that is the same for every sandbox.
pub(super) fn boot() -> Result<()> {
    for (kind, place, options) in [
        ("proc", "/proc", ""),
        ("sysfs", "/sys", ""),
        ("cgroup2", "/sys/fs/cgroup", ""),
        ("devtmpfs", "/dev", ""),
        ("devpts", "/dev/pts", "ptmxmode=0666,mode=0620"),
    ] {
        new_mount(kind, kind, place, options)?;
    }
    for (name, number) in [("fd", ""), ("stdin", "0"), ("stdout", "1"), ("stderr", "2")] {
        symlink(format!("/proc/self/fd/{number}"), format!("/dev/{name}")).cannot("fill /dev")?;
    }
    for path in (0..).map(|index| format!("/{index:02}.ko")) {
        let Ok(module) = File::open(&path) else { break };
        finit_module(module, c"", ModuleInitFlags::empty())
            .cannot("load a module; check that those beside the kernel are its own")?;
        let _ = fs::remove_file(path);
    }
    let known = kernel_file::read_text("/proc/filesystems").unwrap_or_default();
    let can_mount = known.contains("\t9p\n") && known.contains("\tfuse\n");
    let (true, Ok(card)) = (can_mount, if_nametoindex("eth0")) else {
        return Err(Error::unsupported(
            "the kernel lacks virtio-mmio, virtio-net, 9p or FUSE; put its modules in a folder \
             \"modules\" beside it, or name another with --vm-kernel",
        ));
    };
    // The relay's names have addresses of loopback.
    set("/proc/sys/net/ipv4/conf/eth0/route_localnet", "1")?;
    let _ = set("/proc/sys/net/ipv6/conf/eth0/disable_ipv6", "1");
    connect(card)
        .and(sethostname(HOSTNAME))
        .cannot("set up the network")?;
    set("/resolv.conf", format!("nameserver {GATEWAY}\n"))?;
    let _ = fs::create_dir(WORK);
    // With its own share of the processor, the agent outlasts a flood of processes.
    set(
        "/sys/fs/cgroup/cgroup.subtree_control",
        "+cpu +memory +pids",
    )?;
    set(format!("{WORK}/cgroup.subtree_control"), "+memory")?;
    let free = kernel_file::field("/proc/meminfo", "MemAvailable:").unwrap_or_default();
    let free = free
        .trim_end_matches(" kB")
        .parse::<u64>()
        .unwrap_or_default()
        << 10;
    set(
        format!("{WORK}/memory.max"),
        free.saturating_sub(AGENTS_SHARE).to_string(),
    )
}

fn connect(card: u32) -> nix::Result<()> {
    let (family, mut requests) = (libc::AF_INET as u8, Requests::default());
    let mut add = |kind: u16, head: &[[u8; 4]], fields| {
        requests.add(kind.into(), libc::NLM_F_CREATE, &head.concat(), fields);
    };
    for link in [1, card] {
        let up = libc::IFF_UP.to_ne_bytes();
        add(
            libc::RTM_SETLINK,
            &[[0; 4], link.to_ne_bytes(), up, up],
            Attrs::default(),
        );
    }
    let address = Attrs::default().bytes(libc::IFA_LOCAL, &GUEST.octets());
    add(
        libc::RTM_NEWADDR,
        &[[family, 24, 0, 0], card.to_ne_bytes()],
        address,
    );
    for (table, range, prefix) in [
        (libc::RT_TABLE_MAIN, Ipv4Addr::UNSPECIFIED, 0),
        (libc::RT_TABLE_LOCAL, names::FIRST, names::PREFIX),
    ] {
        let range = range.to_bits() & u32::MAX.unbounded_shl(32 - u32::from(prefix));
        let kind = [table, libc::RTPROT_STATIC, 0, libc::RTN_UNICAST];
        let fields = Attrs::default().bytes(libc::RTA_DST, &range.to_be_bytes());
        let fields = fields.bytes(libc::RTA_GATEWAY, &GATEWAY.octets());
        add(
            libc::RTM_NEWROUTE,
            &[[family, prefix, 0, 0], kind, [0; 4]],
            fields,
        );
    }
    let (netlink, flags) = (AddressFamily::Netlink, SockFlag::SOCK_CLOEXEC);
    requests.send(socket(netlink, SockType::Raw, flags, SockProtocol::NetlinkRoute)?.as_fd())
}

/// Moves into the sandbox's root. `share` gives a connection on which that is served.
pub(super) fn furnish(setup: &Setup, share: impl Fn() -> io::Result<TcpStream>) -> Result<()> {
    // Every guest starts from the same memory.
    sys::guest::reseed(&setup.seed).cannot("seed the generator of random numbers")?;
    let wanted = &setup.furnishing;
    let pids = wanted.pids.map_or("max".into(), |it| it.to_string());
    set(format!("{WORK}/pids.max"), pids)?;
    let attach = |place, is_cached| {
        (share().and_then(|host| fuse::attach(place, host, is_cached, wanted.is_writable)))
            .cannot("mount the sandbox's files")
    };
    match wanted.is_writable {
        true => attach("/cached", true),
        false => new_mount("9p", "system", "/cached", SYSTEM_OPTIONS),
    }?;
    attach("/shared", false)?;
    let below =
        |top: &str, path: &Path| Path::new(top).join(path.strip_prefix("/").unwrap_or(path));
    for path in &wanted.shared {
        bind(below("/shared", path), below("/cached", path))?;
    }
    // In memory they are quicker, and can be mapped.
    let most = number(WORK, "memory.max") / 2;
    let size = format!("size={}", wanted.disk.map_or(most, |it| it.min(most)));
    new_mount("tmpfs", "scratch", "/scratch", &size)?;
    for place in ["/dev/shm", "/cached/tmp", "/cached/var/tmp"] {
        let is_shared = |it: &_| Path::new(place).starts_with(below("/cached", it));
        let _ = fs::create_dir("/dev/shm");
        // What an image has there must stay free to be moved and removed.
        let is_filled = || fs::read_dir(place).is_ok_and(|mut it| it.next().is_some());
        let stays =
            wanted.shared.iter().any(|it| is_shared(it)) || wanted.is_writable && is_filled();
        if !stays && is_folder(place) {
            let own = Path::new("/scratch").join(place.replace('/', "-"));
            mirror(place.replace("/cached", "/shared").as_ref(), &own)?;
            bind(own, place)?;
        }
    }
    for place in ["/proc", "/sys", "/dev"] {
        bind(place, format!("/cached{place}"))?;
    }
    bind("/resolv.conf", "/cached/etc/resolv.conf")?;
    let enter = || {
        std::env::set_current_dir("/cached")?;
        // Below a mere chroot, nobody could make a user namespace.
        mount(Some("."), "/", None::<&str>, MsFlags::MS_MOVE, None::<&str>)?;
        chroot(".")
    };
    enter().cannot("enter the root")
}

fn is_folder(path: &str) -> bool {
    fs::symlink_metadata(path).is_ok_and(|it| it.is_dir())
}

/// Makes the folder `own`, which shows all that `place` has, such as the way to a grant.
fn mirror(place: &Path, own: &Path) -> Result<()> {
    let action = format_args!("show {}", place.display());
    let make = || {
        fs::create_dir(own)?;
        fs::set_permissions(own, std::os::unix::fs::PermissionsExt::from_mode(0o1777))?;
        fs::read_dir(place)?.collect::<io::Result<Vec<_>>>()
    };
    for entry in make().cannot(action)? {
        let (source, point) = (entry.path(), own.join(entry.file_name()));
        match fs::read_link(&source) {
            Ok(target) => symlink(target, point).cannot(action)?,
            Err(_) => {
                let made = match source.is_dir() {
                    true => fs::create_dir(&point),
                    false => fs::write(&point, ""),
                };
                made.cannot(action).and_then(|()| bind(source, point))?;
            }
        }
    }
    Ok(())
}

fn number(cgroup: impl AsRef<Path>, file: &str) -> u64 {
    let text = kernel_file::read_text(cgroup.as_ref().join(file)).unwrap_or_default();
    text.trim().parse().unwrap_or_default()
}

pub(super) fn counter(cgroup: impl AsRef<Path>, file: &str, key: &str) -> u64 {
    let text = kernel_file::read_text(cgroup.as_ref().join(file)).unwrap_or_default();
    kernel_file::counter(&text, key).unwrap_or_default()
}

/// Ends the largest command once memory is as good as full. The kernel waits for the last page of
/// cache to go, which over 9p can take for ever.
pub(super) fn relieve_memory() {
    let cache = ["active_file", "inactive_file"].map(|key| counter(WORK, "memory.stat", key));
    let taken = number(WORK, "memory.current").saturating_sub(cache.iter().sum());
    if taken + LEAST_CACHE > number(WORK, "memory.max") {
        let jobs = fs::read_dir(WORK).into_iter().flatten().flatten();
        let largest = jobs.max_by_key(|it| counter(it.path(), "memory.stat", "anon"));
        if let Some(limit) = largest.map(|it| it.path().join("memory.max")) {
            // The kernel kills what does not fit, and counts that.
            let _ = fs::write(&limit, "0").and(fs::write(&limit, "max"));
        }
    }
}
