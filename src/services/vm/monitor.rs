//! QEMU: its command line, and all that is asked of it. Another monitor would replace this file.

use std::{
    io::{self, Read},
    os::{
        fd::AsRawFd,
        unix::{net::UnixListener, process::CommandExt},
    },
    process::{Child, Command, Stdio},
    sync::{Arc, Mutex},
    thread,
    time::{Duration, Instant},
};

use isolate::sys;
use launch::{Cannot, Error, Result, has_passed, holds, lock, spawn_thread};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use serde_json::{Value, json};

use super::{BOOTED, GUEST, NETWORK, SHARE_PORT};
use crate::{
    helper::Channel,
    vm::wire::{COMMAND_PORT, DIAL_PORT, DOOR, FOLDER, Machine, SUBCOMMAND},
};

/// With KVM a boot takes a second or two, or else never ends.
const BOOT_TIME: Duration = Duration::from_secs(8);
const PATIENCE: Duration = Duration::from_secs(90);
const PAUSE: Duration = Duration::from_millis(2);
/// So much of the end of the console is kept, to explain a failure.
const LAST_WORDS: usize = 8192;
/// The descriptor on which a stand-in has the saved guest.
const SAVED: &str = "fd:4";
const SAVING: &str = "/tmp/guest";

/// Dropping it ends the guest.
pub(super) struct Monitor {
    qemu: Child,
    orders: Channel,
    console: Arc<Mutex<Vec<u8>>>,
}

/// The emulator's clock is the host's count of cycles. `/proc/cpuinfo` has the speed of the moment.
fn cycles_in_a_millisecond() -> u64 {
    let sample = |_| {
        let (before, at, after) = (sys::guest::cycles(), Instant::now(), sys::guest::cycles());
        (after.wrapping_sub(before), before, at)
    };
    // The quickest was not interrupted.
    let read = || (0..20).map(sample).fold(sample(0), Ord::min);
    let (_, first, began) = read();
    thread::sleep(Duration::from_millis(50));
    let (_, last, ended) = read();
    (last.wrapping_sub(first) as f64 / (ended - began).as_secs_f64() / 1000.0).round() as u64
}

fn command_line(machine: Machine, orders: i32, is_new: bool) -> Command {
    let mut kernel =
        "console=ttyS0 earlyprintk=ttyS0 quiet panic=-1 reboot=t cryptomgr.notests".to_owned();
    let processor = match machine.is_emulated {
        // Five-level page tables, SMAP and "fast" string copies cost the emulator time. The kernel
        // does not set up the old interrupt controller, and takes a tick of that for a divide error.
        true => "-M pic=off -accel tcg,tb-size=64 -cpu max,la57=off,smap=off,erms=off,fsrm=off",
        false => "-accel kvm -cpu host",
    };
    if machine.is_emulated && is_new {
        // On a busy host the kernel fails to measure an emulated clock, and hangs.
        let khz = cycles_in_a_millisecond();
        kernel += &format!(" no_timer_check tsc=reliable tsc_early_khz={khz}");
    }
    let Machine {
        megabytes, cores, ..
    } = machine;
    let forward = |port| format!("hostfwd=tcp:{DOOR}:{port}-{GUEST}:{port}");
    let words = [
        format!("--inhibit-cache --library-path {FOLDER} {FOLDER}/qemu -L {FOLDER}"),
        format!(
            "-M microvm,rtc=on {processor} -m {megabytes} -smp {cores} -kernel {FOLDER}/kernel"
        ),
        "-nodefaults -no-user-config -display none -no-reboot -serial stdio".into(),
        format!("-chardev socket,id=orders,fd={orders} -mon orders,mode=control"),
        "-fsdev local,id=system,path=/,security_model=none,multidevs=remap,readonly=on".into(),
        "-device virtio-9p-device,fsdev=system,mount_tag=system".into(),
        format!(
            "-netdev user,id=net,ipv6=off,net={NETWORK}/24,{}",
            [COMMAND_PORT, DIAL_PORT, SHARE_PORT].map(forward).join(",")
        ),
        "-device virtio-net-device,netdev=net".into(),
        match is_new {
            true => format!("-initrd {FOLDER}/initramfs"),
            false => format!("-incoming {SAVED}"),
        },
    ];
    let mut command = Command::new(format!("{FOLDER}/loader"));
    command.args(words.iter().flat_map(|it| it.split(' ')));
    command.args(["-append", &format!("{kernel} -- {SUBCOMMAND} init")]);
    command.env_clear().env("QEMU_MODULE_DIR", FOLDER);
    command
}

impl Monitor {
    fn start(machine: Machine, is_new: bool) -> Result<Self> {
        let start = || {
            let (orders, theirs) = Channel::pair(1 << 20)?;
            fcntl(&theirs, FcntlArg::F_SETFD(FdFlag::empty()))?;
            let (mut output, writer) = io::pipe()?;
            let mut command = command_line(machine, theirs.as_raw_fd(), is_new);
            command.stdin(Stdio::null()).stdout(writer.try_clone()?);
            // Ctrl-C is for the command.
            let qemu = command.stderr(writer).process_group(0).spawn()?;
            let console = Arc::<Mutex<Vec<u8>>>::default();
            let (kept, mut buffer) = (Arc::clone(&console), [0; 4096]);
            spawn_thread(move || {
                while let Ok(count @ 1..) = output.read(&mut buffer) {
                    let kept = &mut *lock(&kept);
                    kept.extend(&buffer[..count]);
                    kept.drain(..kept.len().saturating_sub(LAST_WORDS));
                }
            })?;
            io::Result::Ok(Self {
                qemu,
                orders,
                console,
            })
        };
        let mut monitor = start().cannot("start QEMU")?;
        monitor.ask("qmp_capabilities", json!({}))?;
        Ok(monitor)
    }

    /// Returns once the guest waits for its setup.
    pub(super) fn boot(machine: Machine) -> Result<Self> {
        let time = [BOOT_TIME, PATIENCE][usize::from(machine.is_emulated)];
        let late = format!("no guest booted within {}s", time.as_secs());
        let mut monitor = Self::start(machine, true)?;
        monitor.wait(time, &late, |it| Ok(holds(&lock(&it.console), BOOTED)))?;
        Ok(monitor)
    }

    pub(super) fn restore(machine: Machine) -> Result<Self> {
        let mut monitor = Self::start(machine, false)?;
        let runs = |it: &mut Self| Ok(it.ask("query-status", json!({}))?["running"] == true);
        monitor.wait(PATIENCE, "the saved guest did not start", runs)?;
        Ok(monitor)
    }

    /// Writes the guest to the standard output.
    pub(super) fn save(&mut self) -> Result<()> {
        let listener = UnixListener::bind(SAVING).cannot("save the guest")?;
        self.ask(
            "migrate-set-parameters",
            json!({"max-bandwidth": 1u64 << 40}),
        )?;
        self.ask("migrate", json!({"uri": format!("unix:{SAVING}")}))?;
        let copy = |(mut from, _)| io::copy(&mut from, &mut io::stdout().lock());
        let copied = listener.accept().and_then(copy);
        (copied.and_then(|_| io::Write::flush(&mut io::stdout()))).cannot("save the guest")?;
        let is_done =
            |it: &mut Self| Ok(it.ask("query-migrate", json!({}))?["status"] == "completed");
        self.wait(BOOT_TIME, "QEMU could not save the guest", is_done)
    }

    /// Returns once QEMU holds no more of what the guest has sent.
    pub(super) fn await_sent(&mut self, patience: Duration) -> Result<()> {
        let is_sent = |it: &mut Self| {
            let table = it.ask(
                "human-monitor-command",
                json!({"command-line": "info usernet"}),
            )?;
            let mut rows = table.as_str().unwrap_or_default().lines();
            // The last two columns count what waits for the host, and for the guest.
            Ok(!rows
                .any(|it| it.contains("TCP[") && it.split_whitespace().nth_back(1) != Some("0")))
        };
        self.wait(patience, super::job::LOST, is_sent)
    }

    fn wait(
        &mut self,
        time: Duration,
        late: &str,
        is_done: impl Fn(&mut Self) -> Result<bool>,
    ) -> Result<()> {
        let deadline = Some(Instant::now() + time);
        while !is_done(self)? {
            if has_passed(deadline) {
                return Err(Error::setup(late));
            } else if !matches!(self.qemu.try_wait(), Ok(None)) {
                return Err(self.explain("the guest stopped"));
            }
            thread::sleep(PAUSE);
        }
        Ok(())
    }

    fn ask(&mut self, order: &str, arguments: Value) -> Result<Value> {
        let deadline = Some(Instant::now() + PATIENCE);
        let mut ask = || {
            let message = json!({"execute": order, "arguments": arguments});
            self.orders.send(&message, &[], deadline)?;
            loop {
                let reply: Value = self.orders.receive(deadline)?;
                if let Some(value) = reply.get("return").or(reply.get("error")) {
                    return io::Result::Ok((value.clone(), reply.get("error").is_some()));
                }
            }
        };
        match ask() {
            Ok((value, false)) => Ok(value),
            Ok((why, true)) => Err(Error::setup(format!(
                "QEMU refused {order}: {}",
                why["desc"]
            ))),
            Err(_) => Err(self.explain("QEMU stopped")),
        }
    }

    /// Adds the most telling line of the console.
    pub(super) fn explain(&self, what: &str) -> Error {
        // The line may still be on its way.
        thread::sleep(PAUSE * 25);
        let console = String::from_utf8_lossy(&lock(&self.console)).into_owned();
        let lines = || console.lines().map(str::trim).filter(|it| !it.is_empty());
        let with = |sign| {
            lines().find(|it| it.contains(sign) && *it != BOOTED && !it.contains("warning:"))
        };
        let line = with("hutch: ")
            .or(with("Kernel panic"))
            .or(with("PANIC"))
            .or(with("qemu: "));
        let line = line.map(|it| format!(": {:.300}", it.replace("hutch: ", "")));
        Error::setup(format!("{what}{}", line.unwrap_or_default()))
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        let _ = self.qemu.kill().and_then(|()| self.qemu.wait());
    }
}
