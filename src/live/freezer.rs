//! A frozen cgroup that lasts for one pause, so that a launch never pays for it. Only the workload
//! is moved in: init must stay awake, to answer and to end the sandbox when its supervisor dies.

use std::{
    fs,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::mpsc::{self, RecvTimeoutError, Sender},
    thread,
    time::Duration,
};

use launch::{
    Cannot, Result,
    cgroup::{Cgroup, Folder, V1_FREEZER_STATE, Version},
    kernel_file::{counter, read_text},
};
use nix::fcntl::OFlag;

const PROCESSES: &str = "cgroup.procs";
/// How long a killed process may stay frozen on v1.
const SWEEP_PAUSE: Duration = Duration::from_millis(20);

/// Dropping it lets every process go on, in the cgroup that it came from.
pub(super) struct Freezer {
    version: Version,
    folder: Folder,
    _killer: Option<Killer>,
}

/// On v1 a frozen process ignores SIGKILL until it is thawed. This sees to it that it is.
struct Killer {
    /// Thaws all when its input closes, as it does when this process is killed.
    shell: Child,
    /// Keeps the thread going that lets the killed out.
    _sweeping: Sender<()>,
}

impl Freezer {
    /// An empty freezer for sandbox `id`.
    pub(super) fn new(cgroup: &Cgroup, id: &str) -> Result<Self> {
        let (folder, version) = cgroup.freezer(id)?;

        let killer = (version == Version::V1).then(|| Killer::start(&folder));
        let freezer = Self {
            version,
            _killer: killer.transpose()?,
            folder,
        };
        freezer.set_frozen(true).map(|()| freezer)
    }

    fn set_frozen(&self, is_frozen: bool) -> Result<()> {
        let (file, states) = match self.version {
            Version::V1 => (V1_FREEZER_STATE, ["THAWED", "FROZEN"]),
            Version::V2 => ("cgroup.freeze", ["0", "1"]),
        };
        let file = self.folder.path().join(file);
        fs::write(&file, states[usize::from(is_frozen)])
            .cannot(format_args!("write {}", file.display()))
    }

    pub(super) fn add(&self, pid: i32) -> Result<()> {
        match fs::write(self.folder.path().join(PROCESSES), pid.to_string()) {
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => Ok(()),
            moved => moved.cannot(format_args!("freeze process {pid}")),
        }
    }

    /// Whether every process that was added has come to a halt.
    pub(super) fn is_frozen(&self) -> bool {
        let read = |file| read_text(self.folder.path().join(file)).unwrap_or_default();
        match self.version {
            Version::V1 => read(V1_FREEZER_STATE) == "FROZEN\n",
            Version::V2 => counter(&read("cgroup.events"), "frozen") == Some(1),
        }
    }
}

impl Drop for Freezer {
    fn drop(&mut self) {
        // While they are frozen, none can leave a child behind. If that fails, they still go on.
        let_out(self.folder.path(), |_| true);
        let _ = self.set_frozen(false);
    }
}

/// Moves the chosen processes to the cgroup above, which thaws them.
fn let_out(freezer: &Path, is_chosen: fn(&str) -> bool) {
    let members = read_text(freezer.join(PROCESSES)).unwrap_or_default();
    for pid in members.lines().filter(|pid| is_chosen(pid)) {
        let _ = fs::write(freezer.with_file_name(PROCESSES), pid);
    }
}

fn is_killed(pid: &str) -> bool {
    let status = read_text(format!("/proc/{pid}/status")).unwrap_or_default();
    let pending = status.lines().filter_map(|line| {
        let mask = line
            .strip_prefix("SigPnd:")
            .or(line.strip_prefix("ShdPnd:"));
        u64::from_str_radix(mask?.trim(), 16).ok()
    });
    pending.fold(0, |all, mask| all | mask) & 1 << (libc::SIGKILL - 1) != 0
}

impl Killer {
    fn start(folder: &Folder) -> Result<Self> {
        let (sweeping, ended) = mpsc::channel();
        let path = PathBuf::from(folder.path());
        let sweep = move || {
            while ended.recv_timeout(SWEEP_PAUSE) == Err(RecvTimeoutError::Timeout) {
                let_out(&path, is_killed);
            }
        };
        (thread::Builder::new().spawn(sweep)).cannot("watch the freezer")?;
        let shell = Command::new("/bin/sh")
            .args(["-c", "read -r _; echo THAWED"])
            .env_clear()
            .stdin(Stdio::piped())
            .stdout(folder.open(V1_FREEZER_STATE, OFlag::O_WRONLY)?)
            .stderr(Stdio::null())
            .process_group(0)
            .spawn();
        Ok(Self {
            shell: shell.cannot("start /bin/sh to watch the freezer")?,
            _sweeping: sweeping,
        })
    }
}

impl Drop for Killer {
    fn drop(&mut self) {
        // These only fail when it has gone.
        let _ = self.shell.kill();
        let _ = self.shell.wait();
    }
}
