//! The folder from which the monitor runs: QEMU with its libraries, the kernel, an initramfs and
//! hutch. With it, the sandbox needs no program of its root, which may be an image.

use std::{
    collections::BTreeMap,
    env,
    fs::{self, File, Permissions},
    hash::Hash,
    io::{self, BufReader, Read},
    os::unix::fs::{PermissionsExt, chown},
    path::{Path, PathBuf},
    process::Command,
};

use launch::{Cannot, Error, Result, cause, kernel_file, plan::Identity};
use nix::sys::stat::{Mode, SFlag, mknod, stat};

use crate::{helper::OWN_PROGRAM, plain_file::Stamp, services::image::compression::decompressed};

const QEMU: &str = "qemu-system-x86_64";
const FIRMWARE: [&str; 4] = [
    "bios-microvm.bin",
    "kvmvapic.bin",
    "linuxboot_dma.bin",
    "pvh.bin",
];
/// Some distributions keep the emulator apart, in one of these folders.
const EMULATOR: &str = "accel-tcg-x86_64.so";
const PLUGINS: [&str; 3] = [
    "../lib/x86_64-linux-gnu/qemu",
    "../lib64/qemu",
    "../lib/qemu",
];
/// One that the kernel has no file for is taken to be built in.
const MODULES: [&str; 5] = ["virtio_mmio", "virtio_net", "9pnet_virtio", "9p", "fuse"];

pub(super) struct Sources {
    qemu: PathBuf,
    kernel: PathBuf,
}

impl Sources {
    pub(super) fn find(kernel: Option<&Path>) -> Result<Self> {
        let path = env::var_os("PATH").unwrap_or_default();
        let folders = env::split_paths(&path).filter(|it| it.is_absolute());
        let qemu = (folders.chain(["/usr/bin".into()]))
            .find_map(|it| it.join(QEMU).canonicalize().ok())
            .ok_or_else(|| {
                Error::unsupported(format!(
                    "--vm needs {QEMU}; install it, as with \"sudo apt install qemu-system-x86\""
                ))
            })?;
        let release = kernel_file::read_text("/proc/sys/kernel/osrelease").unwrap_or_default();
        let own = format!("/usr/lib/modules/{}/vmlinuz", release.trim());
        let own = match Path::new(&own).exists() {
            true => own,
            false => format!("/boot/vmlinuz-{}", release.trim()),
        };
        let kernel = kernel.unwrap_or(own.as_ref());
        let readable = File::open(kernel).and_then(|file| {
            let mut start = Vec::new();
            file.take(1024).read_to_end(&mut start)?;
            // A vmlinux, or a bzImage.
            match start.starts_with(b"\x7fELF") || start.get(0x202..0x206) == Some(b"HdrS") {
                true => Ok(()),
                false => Err(io::Error::other("it is no Linux kernel for x86_64")),
            }
        });
        let kernel = readable.and(kernel.canonicalize()).map_err(|error| {
            Error::unsupported(format!(
                "cannot read the guest's kernel {}: {}; name a readable one with --vm-kernel",
                kernel.display(),
                cause(error)
            ))
        })?;
        Ok(Self { qemu, kernel })
    }

    pub(super) fn stamps(&self) -> Result<impl Hash> {
        let stamp = |path: &Path| {
            let stamp = fs::metadata(path)
                .map(Stamp::from)
                .cannot(format_args!("inspect {}", path.display()));
            stamp.map(|it| (it.id, it.changed))
        };
        let own = stamp(OWN_PROGRAM.as_ref())?;
        Ok([own, stamp(&self.qemu)?, stamp(&self.kernel)?])
    }

    pub(super) fn copy_to(&self, folder: &Path) -> Result<()> {
        let open_up = |path| fs::set_permissions(path, Permissions::from_mode(0o755));
        let mut files = self.parts_of_qemu().cannot("ask QEMU for its files")?;
        files.insert("qemu".into(), self.qemu.clone());
        files.insert("kernel".into(), self.kernel.clone());
        files.insert("hutch".into(), OWN_PROGRAM.into());
        for (name, source) in files {
            (fs::copy(&source, folder.join(&name)).and_then(|_| open_up(folder.join(&name))))
                .cannot(format_args!(
                    "copy {} to {}",
                    source.display(),
                    folder.display()
                ))?;
        }
        let path = folder.join("initramfs");
        (self.initramfs().and_then(|it| fs::write(&path, it)))
            .and_then(|()| open_up(path))
            .cannot("make the guest's initramfs")?;
        // Root's stand-in is in no group. If this fails, QEMU says that it has no KVM.
        if let (
            Identity {
                is_stand_in: true,
                host_uid,
                ..
            },
            Ok(kvm),
        ) = (Identity::of_caller()?, stat("/dev/kvm"))
        {
            let (node, mode) = (folder.join("kvm"), Mode::S_IRUSR | Mode::S_IWUSR);
            let _ = mknod(&node, SFlag::S_IFCHR, mode, kvm.st_rdev);
            let _ = chown(node, Some(host_uid), None);
        }
        Ok(())
    }

    /// By their names in the folder.
    fn parts_of_qemu(&self) -> io::Result<BTreeMap<String, PathBuf>> {
        let ask = |variables: &[(&str, &str)]| {
            let mut qemu = Command::new(&self.qemu);
            let said = qemu
                .args(["-L", "help"])
                .envs(variables.to_vec())
                .output()?;
            String::from_utf8(said.stdout).map_err(io::Error::other)
        };
        let mut parts = BTreeMap::new();
        for line in ask(&[("LD_TRACE_LOADED_OBJECTS", "1")])?.lines() {
            let entry = line.trim().rsplit_once(" (").map_or("", |it| it.0);
            let (name, path) = entry.split_once(" => ").unwrap_or(("loader", entry));
            if path.starts_with('/') {
                let name = if name.starts_with('/') {
                    "loader"
                } else {
                    name
                };
                parts.insert(name.into(), path.into());
            }
        }
        let mut folders = Vec::from_iter(ask(&[])?.lines().map(PathBuf::from));
        folders.extend(PLUGINS.map(|it| self.qemu.with_file_name(it)));
        for name in FIRMWARE.into_iter().chain([EMULATOR]) {
            let found = folders
                .iter()
                .map(|it| it.join(name))
                .find(|it| it.exists());
            parts.extend(found.map(|path| (name.into(), path)));
        }
        Ok(parts)
    }

    /// As `/boot`, an unpacked package or a kernel's own folder have them.
    fn folder_of_modules(&self) -> Option<PathBuf> {
        let name = self.kernel.file_name()?.to_string_lossy();
        let release = name.split_once('-').map_or("", |it| it.1);
        let places = ["modules", "../lib/modules", "../usr/lib/modules"];
        let places = places.map(|it| format!("{it}/{release}"));
        let places = places.iter().take(if release.is_empty() { 1 } else { 3 });
        let mut places =
            (places.map(String::as_str).chain(["kernel"])).map(|it| self.kernel.with_file_name(it));
        places.find(|it| it.is_dir())
    }

    /// hutch, and the modules in the order to load them.
    fn initramfs(&self) -> io::Result<Vec<u8>> {
        let mut known = BTreeMap::new();
        if let Some(folder) = self.folder_of_modules() {
            list_modules(&folder, &mut known)?;
        }
        let (mut archive, mut modules) = (Vec::new(), Vec::new());
        for name in MODULES {
            add_module(name, &mut known, &mut modules)?;
        }
        for (index, module) in modules.iter().enumerate() {
            add_file(&mut archive, &format!("{index:02}.ko"), module);
        }
        add_file(&mut archive, "init", &fs::read(OWN_PROGRAM)?);
        add_file(&mut archive, "TRAILER!!!", &[]);
        // Unless it fills whole pages, QEMU may load its end over the ACPI tables.
        archive.resize(archive.len().next_multiple_of(4096), 0);
        Ok(archive)
    }
}

fn list_modules(folder: &Path, known: &mut BTreeMap<String, PathBuf>) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            list_modules(&entry.path(), known)?;
        } else if let Some((name, _)) = entry.file_name().to_string_lossy().split_once(".ko") {
            known.insert(name.replace('-', "_"), entry.path());
        }
    }
    Ok(())
}

/// Each module names those that it needs, so an unpacked package will do without `depmod`.
fn add_module(
    name: &str,
    known: &mut BTreeMap<String, PathBuf>,
    modules: &mut Vec<Vec<u8>>,
) -> io::Result<()> {
    let Some(path) = known.remove(&name.replace('-', "_")) else {
        return Ok(());
    };
    let (file, mut module) = (BufReader::new(File::open(&path)?), Vec::new());
    match path.extension().is_some_and(|it| it == "xz") {
        true => lzma_rust2::XzReader::new(file, true).read_to_end(&mut module),
        false => decompressed(file)?.read_to_end(&mut module),
    }?;
    let mut texts = module.split(|&byte| byte == 0);
    let needs = texts.find_map(|it| it.strip_prefix(b"depends="));
    for name in String::from_utf8_lossy(needs.unwrap_or_default()).split(',') {
        add_module(name, known, modules)?;
    }
    modules.push(module);
    Ok(())
}

/// In cpio's "newc" format.
fn add_file(archive: &mut Vec<u8>, name: &str, bytes: &[u8]) {
    let (mode, size) = (libc::S_IFREG as usize | 0o755, bytes.len());
    let fields = [0, mode, 0, 0, 1, 0, size, 0, 0, 0, 0, name.len() + 1, 0];
    let head = format!(
        "070701{}{name}\0",
        fields.map(|it| format!("{it:08x}")).concat()
    );
    for part in [head.as_bytes(), bytes] {
        archive.extend(part);
        archive.resize(archive.len().next_multiple_of(4), 0);
    }
}
