//! Finds or makes a saved guest. Only the first launch after a change of hutch, QEMU, the kernel or
//! the machine's size has to boot one.

use std::{
    fs::File,
    hash::{DefaultHasher, Hash, Hasher},
    io,
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
    time::Duration,
};

use launch::{
    Cannot, Error, Result, cause, kernel_file,
    plan::new_id,
    spec::{ByteSize, Limit, Spec},
    supervisor::RunEvent,
};

use super::files::Sources;
use crate::{
    etc::cache::{self, Cached},
    events::bus::EventBus,
    sandbox::Prepared,
    stdio::Stdio,
    terminal::Keyboard,
    vm::{
        Vm,
        wire::{Machine, SUPPLIER, Wish},
    },
};

const SAVED: &str = "guest";
/// For another launch's boot.
const PATIENCE: Duration = Duration::from_secs(200);
const INSTEAD: &str = "or pass --vm-emulated, which is slow and no security boundary";

pub(super) fn main() -> Result<u8> {
    let (channel, wish) = SUPPLIER.take_up()?;
    let sent = match supply(&wish) {
        Ok((files, machine, saved)) => {
            let answer = Ok::<_, ()>((&files.path, machine));
            channel.send(&answer, &[saved.as_fd(), files.lock.as_fd()], None)
        }
        Err(error) => channel.send(&Err::<(), _>(error.to_string()), &[], None),
    };
    sent.cannot("answer the supervisor").map(|()| 0)
}

fn name_of(parts: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    parts.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

fn supply(wish: &Wish) -> Result<(Cached, Machine, File)> {
    let real = Machine {
        is_emulated: false,
        ..wish.machine
    };
    // A second core only slows the emulator down.
    let emulated = Machine {
        cores: 1,
        ..wish.machine
    };
    let kvm = File::options().read(true).write(true).open("/dev/kvm");
    let machines = match (kvm, wish.machine.is_emulated) {
        (Ok(_), true) => vec![real, emulated],
        (Ok(_), false) => vec![real],
        (Err(_), true) => vec![emulated],
        (Err(error), false) => {
            return Err(Error::unsupported(format!(
                "--vm needs KVM, and /dev/kvm can't be opened ({}); turn on virtualization and \
                 join the group kvm, {INSTEAD}",
                cause(error)
            )));
        }
    };
    let sources = Sources::find(wish.kernel.as_deref())?;
    // A saved guest has this processor's features, and a crash may leave files half written.
    let boot = kernel_file::read("/proc/sys/kernel/random/boot_id").ok();
    let name = name_of((sources.stamps()?, boot));
    let [files, guests] = cache::for_vm().cannot("make the cache for --vm in /var/tmp")?;
    let files = kept(&files, &name, |draft| sources.copy_to(draft))?;

    let name = |machine: &Machine| name_of((&name, machine));
    let known = |it: &Machine| Some((*it, cache::tree_in(&guests, &name(it)).ok()?));
    let make = |it: &Machine| {
        kept(&guests, &name(it), |draft| save(&files.path, *it, draft)).map(|made| (*it, made))
    };
    let (machine, saved) = match machines.iter().find_map(known) {
        Some(known) => known,
        None => make(&machines[0]).or_else(|error| machines.get(1).map_or(Err(error), make))?,
    };
    let saved = File::open(saved.path.join(SAVED)).cannot("open the saved guest")?;
    Ok((files, machine, saved))
}

fn kept(folder: &Path, name: &str, write: impl Fn(&Path) -> Result<()>) -> Result<Cached> {
    let write = |draft: &Path| {
        cache::claim(draft)?;
        write(draft).map_err(io::Error::other)
    };
    let made = cache::tree_in(folder, name);
    let made = made.or_else(|_| cache::make_in(folder, name, PATIENCE, write));
    made.or_else(|error| match error.downcast::<Error>() {
        Ok(ours) => Err(ours),
        Err(error) => Err(error).cannot(format_args!("write to {}", folder.display())),
    })
}

/// The kernel may be a stranger's, so this boot has a sandbox too.
fn save(files: &Path, machine: Machine, folder: &Path) -> Result<()> {
    let mut spec = Spec::default();
    spec.memory = Some(Limit(Some(ByteSize((machine.megabytes + 512) << 20))));
    spec.max_output = spec.memory;
    let vm = |_: &_| Ok(Some(Vm::to_save(PathBuf::from(files), machine)));
    let prepared = Prepared::around(new_id()?, &spec, &[], &EventBus::default(), &vm)?;
    let streams = || -> io::Result<[OwnedFd; 3]> {
        let null = |number| Stdio::null().open(number).map(|it| it.0);
        Ok([null(0)?, File::create(folder.join(SAVED))?.into(), null(2)?])
    };
    let streams = streams().cannot("save the guest")?;
    let mut run = (prepared.launch(&[], streams, Keyboard::Lines)).map_err(
        |error| match machine.is_emulated {
            true => Error::setup(format!(
                "{error}; check the kernel, which --vm-kernel names"
            )),
            false => Error::unsupported(format!(
                "/dev/kvm opens, but {error}; this is common inside another virtual machine, so \
                 use a host with working KVM, {INSTEAD}"
            )),
        },
    )?;
    loop {
        match run.next_event(None)? {
            RunEvent::Ended(outcome) if outcome.success() => return Ok(()),
            RunEvent::Ended(outcome) => {
                let why = outcome.error.unwrap_or(format!("{:?}", outcome.status));
                return Err(Error::setup(format!("cannot save the guest: {why}")));
            }
            _ => {}
        }
    }
}
