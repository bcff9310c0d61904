//! What every sandbox holds: the system's programs, a small `/dev`, and scratch space.

use std::{
    ffi::CStr,
    fs,
    fs::FileType,
    io::ErrorKind,
    path::{Path, PathBuf},
};

use isolate::{Action, HOSTNAME, Rights, USER_ID};
use nix::mount::MsFlags;

use super::{grants::Granted, layout::Layout};
use crate::{
    cgroup::Cgroup,
    error::{Cannot, Result},
};

pub const HOME: &str = "/home/user";
pub(crate) const USER_NAME: &str = "user";

pub const PROGRAM_FOLDERS: [&str; 6] = ["usr", "bin", "sbin", "lib", "lib64", "lib32"];

/// Entries of `/etc` that are taken on trust from `--rootfs`, and from a host without dpkg.
pub const PUBLIC_SETTINGS: &[&str] = &[
    "alternatives",
    "ca-certificates/extracted",
    "crypto-policies",
    "fonts",
    "ImageMagick-6",
    "ImageMagick-7",
    "java",
    "ld-musl-aarch64.path",
    "ld-musl-x86_64.path",
    "ld.so.cache",
    "localtime",
    "matplotlibrc",
    "mime.types",
    "os-release",
    "pki/ca-trust",
    "pki/java",
    "pki/tls/cert.pem",
    "pki/tls/certs",
    "pki/tls/openssl.cnf",
    "protocols",
    "R",
    "services",
    "ssl/ca-bundle.pem",
    "ssl/cert.pem",
    "ssl/certs",
    "ssl/openssl.cnf",
    "texmf",
];

/// The home folder. It moves when a grant of the host's `/home` would cover it.
pub(crate) fn home(grants: &[Granted]) -> &'static Path {
    match grants.iter().any(|grant| grant.dest == Path::new("/home")) {
        true => Path::new("/run/home"),
        false => Path::new(HOME),
    }
}

pub(crate) fn furnish(
    layout: &mut Layout,
    [home, scratch_home]: [&Path; 2],
    disk: Option<u64>,
    layer_homes: &[(PathBuf, u32)],
) -> Result<()> {
    layout.allow("/", Rights::List)?;
    if home != Path::new(HOME) {
        layout.make("/etc/passwd", Action::File(passwd(home).into()))?;
    }
    layout.allow("/etc", Rights::ReadAndRun)?;
    devices(layout)?;
    // init is a copy of the caller. Hiding it also hides the caller's command line.
    kernel_views(layout, c"hidepid=ptraceable")?;
    let folders = [
        (scratch_home, 0o755),
        shared("/dev/shm"),
        shared("/var/tmp"),
        shared("/tmp"),
    ];
    scratch(layout, &folders, disk, layer_homes)
}

/// What a root that is an image has besides. Its `/tmp` and home folders are its own.
pub(crate) fn furnish_image(
    closes_top: bool,
    disk: Option<u64>,
    layer_homes: &[(PathBuf, u32)],
) -> Result<Layout> {
    let mut layout = Layout::in_image();
    layout.allow(
        "/",
        if closes_top {
            Rights::List
        } else {
            Rights::Own
        },
    )?;
    devices(&mut layout)?;
    kernel_views(&mut layout, c"hidepid=off")?;
    scratch(&mut layout, &[shared("/dev/shm")], disk, layer_homes)?;
    Ok(layout)
}

fn shared(path: &str) -> (&Path, u32) {
    (Path::new(path), 0o1777)
}

/// Shows `path` as the host has it, and says whether that took a mount.
fn mirror(layout: &mut Layout, path: &Path) -> Result<bool> {
    let inspecting = format_args!("inspect {}", path.display());
    let kind = match fs::symlink_metadata(path) {
        Err(error) if is_out_of_reach(&error) => return Ok(false),
        result => result.cannot(inspecting)?.file_type(),
    };
    if kind.is_symlink() {
        layout.link(path, fs::read_link(path).cannot(inspecting)?)?;
        return Ok(false);
    }
    layout.system(path, path, kind.is_dir())?;
    Ok(true)
}

pub fn is_out_of_reach(error: &std::io::Error) -> bool {
    use ErrorKind::{NotADirectory, NotFound, PermissionDenied};
    matches!(error.kind(), NotFound | NotADirectory | PermissionDenied)
}

/// Shows the host's own programs.
pub(crate) fn show_hosts(layout: &mut Layout) -> Result<()> {
    for name in PROGRAM_FOLDERS {
        let path = Path::new("/").join(name);
        if mirror(layout, &path)? {
            layout.allow(&path, Rights::ReadAndRun)?;
        }
    }
    Ok(())
}

/// Debian keeps the settings of `/usr/lib/jvm/java-17-openjdk-amd64` in `/etc/java-17-openjdk`.
pub(crate) fn java_settings(jvm: &Path) -> Vec<String> {
    let installed = fs::read_dir(jvm).into_iter().flatten().flatten();
    let may_be_folder = |kind: FileType| !kind.is_symlink() && !kind.is_file();
    let real = installed.filter(|entry| entry.file_type().is_ok_and(may_be_folder));
    let settings = |name: &str| Some(format!("{}-openjdk", name.split_once("-openjdk")?.0));
    real.filter_map(|entry| settings(entry.file_name().to_str()?))
        .collect()
}

fn devices(layout: &mut Layout) -> Result<()> {
    for device in [
        "/dev/null",
        "/dev/zero",
        "/dev/full",
        "/dev/urandom",
        "/dev/tty",
    ] {
        layout.device(device.as_ref(), device)?;
    }
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NOEXEC;
    // Pseudo-terminals come from one pool for the whole host, so a sandbox gets a share.
    let options = c"ptmxmode=0666,mode=0620,max=128";
    layout.kernel("/dev/pts", c"devpts", flags, options)?;
    for (link, target) in [
        // The two have been one generator since Linux 5.18, and a link is cheaper than a mount.
        ("/dev/random", "urandom"),
        ("/dev/ptmx", "pts/ptmx"),
        ("/dev/fd", "/proc/self/fd"),
        ("/dev/stdin", "/proc/self/fd/0"),
        ("/dev/stdout", "/proc/self/fd/1"),
        ("/dev/stderr", "/proc/self/fd/2"),
    ] {
        layout.link(link, target)?;
    }
    layout.allow("/dev", Rights::Operate)
}

fn kernel_views(layout: &mut Layout, proc_options: &CStr) -> Result<()> {
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    layout.kernel("/proc", c"proc", flags, proc_options)?;
    layout.allow("/proc", Rights::Update)?;
    layout.make("/sys", Action::Folder(0o755))?;
    mirror(layout, Path::new("/sys/devices/system/cpu"))?;
    layout.allow("/sys", Rights::Read)
}

/// Runtimes size their heaps and thread pools from what they read here.
#[inline(never)]
pub(crate) fn show_cgroup(layout: &mut Layout, cgroup: &Cgroup, for_java: bool) -> Result<()> {
    // Java ignores v1 unless the mount table lists these hierarchies too. They hold the host's
    // figures, so they go underneath one of the sandbox's own, where nothing can reach them.
    let mut underneath = match for_java {
        true => cgroup.callers_folders(&["cpu", "cpuacct", "cpuset"]),
        false => Vec::new(),
    };
    for (controller, folder) in cgroup.folders() {
        let path: PathBuf = Path::new("/sys/fs/cgroup")
            .join(controller)
            .components()
            .collect();
        for folder in underneath.drain(..).chain([folder]) {
            layout.system(&folder, &path, true)?;
        }
    }
    Ok(())
}

fn scratch(
    layout: &mut Layout,
    folders: &[(&Path, u32)],
    disk: Option<u64>,
    layer_homes: &[(PathBuf, u32)],
) -> Result<()> {
    // Empty files cost the kernel memory too, so their number is capped. Zero means no cap.
    let (bytes, inodes) = disk.map_or((0, 0), |bytes| (bytes, 1024 + bytes / 4096));
    let options = format!("size={bytes},nr_inodes={inodes}");
    layout.scratch(folders, layer_homes, &options)
}

/// Every host user but the caller appears as nobody.
fn passwd(home: &Path) -> String {
    let (id, user, home) = (USER_ID, USER_NAME, home.display());
    format!(
        "root:x:0:0:root:/root:/bin/sh\n{user}:x:{id}:{id}:{user}:{home}:/bin/sh\n\
         nobody:x:65534:65534:nobody:/nonexistent:/bin/false\n"
    )
}

/// The files of `/etc` that are the sandbox's own, whatever the host has.
pub fn own_files() -> [(&'static str, String); 5] {
    let group = format!("root:x:0:\n{USER_NAME}:x:{USER_ID}:\nnogroup:x:65534:\n");
    let hosts = format!("127.0.0.1 localhost\n127.0.1.1 {HOSTNAME}\n::1 localhost ip6-localhost\n");
    [
        ("etc/passwd", passwd(HOME.as_ref())),
        ("etc/group", group),
        ("etc/hosts", hosts),
        // Without this file libc asks DNS first, and returns only a name's first address.
        ("etc/nsswitch.conf", "hosts: files dns\n".into()),
        // Most resolvers ask loopback when this file is missing, but some give up.
        ("etc/resolv.conf", "nameserver 127.0.0.1\n".into()),
    ]
}
