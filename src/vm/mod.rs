//! `--vm`. The sandbox is an ordinary one, in which QEMU runs with the root as the guest's. Each
//! command there is a stand-in for the real one in the guest, so the supervisor treats both alike.

mod line;
pub(crate) mod wire;

use std::{
    env,
    ffi::OsString,
    fs::File,
    num::NonZero,
    os::fd::OwnedFd,
    path::{self, Path, PathBuf},
    process::Stdio,
    thread,
    time::Duration,
};

use isolate::{Action, Rights, USER_ID};
use launch::{
    Cannot, Error, Result, kernel_file,
    plan::{Environment, Layout, Plan, Program, limits},
    quoted,
    spec::{ByteSize, HostRule, Hosts, Layer, Limit, Spec},
};

pub(crate) use self::line::{End, Line};
use self::wire::{FOLDER, Furnishing, Machine, Order, SUBCOMMAND, SUPPLIER, Wish};
use crate::{etc, helper};

/// Of `--memory`, this is left for QEMU, the stand-ins and what is written outside the guest.
const MONITORS_SHARE: u64 = 192 << 20;
const LEAST_MEMORY: u64 = 384 << 20;
const MOST_CORES: usize = 8;
/// For a first boot, or for another launch's.
const PATIENCE: Duration = Duration::from_secs(300);

pub(crate) struct Vm {
    files: PathBuf,
    machine: Machine,
    /// The saved guest, and the lock on the files. Without them, a guest is to be saved.
    supplies: Option<[OwnedFd; 2]>,
    furnishing: Furnishing,
    /// For a command that has no user of an image.
    id: u32,
}

/// For what a running sandbox is asked to do.
pub(crate) fn refusal(what: &str) -> Error {
    Error::unsupported(format!("{what} can't go with --vm; drop one of them"))
}

#[inline(never)]
fn check(spec: &Spec, plan: &Plan) -> Result<()> {
    let obstacles = [
        (
            "--seccomp, which would filter QEMU,",
            spec.seccomp.is_some(),
        ),
        ("--without namespaces", !spec.uses(Layer::Namespaces)),
        ("--audit-files", spec.audit_files),
        (
            "a grant of a device or a socket",
            plan.grants.iter().any(|it| it.is_special()),
        ),
        ("a host other than x86_64", env::consts::ARCH != "x86_64"),
    ];
    let obstacle = obstacles.into_iter().find(|it| it.1);
    obstacle.map_or(Ok(()), |(what, _)| Err(refusal(what)))
}

#[inline(never)]
fn machine(spec: &Spec) -> Result<Machine> {
    let limits = limits::wanted(spec)?;
    let half_of_host = || {
        let total = kernel_file::field("/proc/meminfo", "MemTotal:")?;
        Some(total.trim_end_matches(" kB").parse::<u64>().ok()? << 9)
    };
    let memory = limits.memory.or_else(half_of_host).unwrap_or_default();
    if memory < LEAST_MEMORY {
        return Err(Error::invalid(format!(
            "--vm needs a --memory of {} or more",
            ByteSize(LEAST_MEMORY)
        )));
    }
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    let quota = limits.cpus.map_or(MOST_CORES, |it| it.ceil() as usize);
    Ok(Machine {
        megabytes: (memory - MONITORS_SHARE) >> 20,
        cores: cores.min(quota).min(MOST_CORES),
        is_emulated: spec.vm_emulated,
    })
}

impl Vm {
    pub(crate) fn of(spec: &Spec, plan: &Plan) -> Result<Option<Self>> {
        if !spec.vm {
            return Ok(None);
        }
        check(spec, plan)?;
        let [cache, _] = etc::cache_folders();
        let mut vm = Self::to_save(cache, machine(spec)?);
        vm.id = USER_ID * u32::from(spec.user.is_none() && !plan.is_image);
        // The host's limit is higher, as QEMU needs threads.
        let pids = spec.pids.map(|Limit(count)| count.map(|it| it.0));
        vm.furnishing.pids = pids.unwrap_or(limits::wanted(spec)?.pids);
        vm.furnishing.disk = limits::wanted(spec)?.disk;
        if !spec.dry_run {
            vm.fetch(spec)?;
        }
        Ok(Some(vm))
    }

    /// For the sandbox in which a guest is first booted.
    pub(crate) fn to_save(files: PathBuf, machine: Machine) -> Self {
        Self {
            files,
            machine,
            supplies: None,
            furnishing: Furnishing::default(),
            id: 0,
        }
    }

    #[inline(never)]
    fn fetch(&mut self, spec: &Spec) -> Result<()> {
        let kernel = spec.vm_kernel.as_ref().map(path::absolute).transpose();
        let wish = Wish {
            kernel: kernel.cannot("find --vm-kernel")?,
            machine: self.machine,
        };
        let program = helper::find(spec.services.as_deref(), "--vm")?;
        let mut supplier = SUPPLIER.start(&program, Stdio::null())?;
        let answer: Result<_, String> = supplier.open(&wish, &[], PATIENCE)?;
        (self.files, self.machine) = answer.map_err(Error::unsupported)?;
        let supplies = std::mem::take(&mut supplier.channel.fds).try_into();
        self.supplies = Some(supplies.map_err(|_| Error::setup("cannot hear from a helper"))?);
        Ok(())
    }

    /// As the report names it.
    pub(crate) fn kind(&self) -> &'static str {
        match self.machine.is_emulated {
            true => "emulated",
            false => "kvm",
        }
    }

    /// It must follow every other mount.
    #[inline(never)]
    pub(crate) fn furnish<'a>(
        &mut self,
        layout: &mut Layout,
        plan: &Plan,
        hosts: impl Iterator<Item = &'a HostRule>,
    ) -> Result<()> {
        layout.system(&self.files, FOLDER.as_ref(), true)?;
        layout.allow(FOLDER, Rights::ReadAndRun)?;
        if !self.machine.is_emulated {
            // Root's stand-in has a node of its own.
            let own = Some(self.files.join("kvm")).filter(|_| plan.identity.is_stand_in);
            layout.device(own.as_deref().unwrap_or("/dev/kvm".as_ref()), "/dev/kvm")?;
        }
        // The guest reaches all that is mounted here. It must neither plant a library for QEMU, nor
        // write to its memory.
        layout.then(
            "/".as_ref(),
            Action::RunOnly(launch::plan::c_path(&FOLDER[1..])?),
        )?;

        let grants = plan.grants.iter().filter(|it| it.is_named);
        let shared = grants.map(|it| &it.dest).chain([&plan.home]).cloned();
        self.furnishing.shared = shared.chain(["/.hutch".into()]).collect();
        self.furnishing.is_writable = plan.is_image;
        let local = hosts.filter(|it| it.hosts == Hosts::Loopback);
        self.furnishing.host_ports = local.flat_map(|it| it.port).collect();
        Ok(())
    }

    /// What runs in place of `argv`. The sandbox's own command has the `monitor`, and may be empty.
    #[inline(never)]
    pub(crate) fn stand_in(
        &self,
        argv: &[OsString],
        environment: &Environment,
        (cwd, ids): (&Path, &[u32]),
        has_monitor: bool,
    ) -> Result<Program> {
        let order = Order {
            machine: has_monitor.then_some(self.machine),
            furnishing: (has_monitor && self.supplies.is_some()).then(|| self.furnishing.clone()),
            cwd: cwd.into(),
            ids: if ids.is_empty() {
                vec![self.id; 2]
            } else {
                ids.into()
            },
        };
        let order = serde_json::to_string(&order).map_err(|_| {
            let paths = self.furnishing.shared.iter().map(PathBuf::as_path);
            let odd = paths.chain([cwd]).find(|it| it.to_str().is_none());
            refusal(&format!(
                "{}, which is not UTF-8,",
                quoted(odd.unwrap_or(cwd))
            ))
        })?;
        let head = [format!("{FOLDER}/hutch"), SUBCOMMAND.into(), order].map(OsString::from);
        Program::new(&[&head, argv].concat(), environment, "/".as_ref(), &[])
    }

    /// The monitor's fifth descriptor.
    pub(crate) fn saved_guest(&self) -> Result<Option<File>> {
        let copy = self.supplies.as_ref().map(|[saved, _]| saved.try_clone());
        Ok(copy
            .transpose()
            .cannot("open the saved guest")?
            .map(Into::into))
    }
}
