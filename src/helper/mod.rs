//! Helper processes: `hutch-relay`, or `hutch-services` in a hidden role, for the work that a
//! supervisor keeps at arm's length. A helper speaks only through the [`Channel`] on its input.

mod channel;
pub(crate) mod lasting;

use std::{
    env,
    fs::File,
    io::{self, ErrorKind},
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::process::CommandExt,
    },
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use isolate::sys;
use launch::{Cannot, Error, Result, spawn_thread};
use nix::sys::{
    prctl,
    resource::{Resource, getrlimit},
};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use serde::{Serialize, de::DeserializeOwned};

pub(crate) use self::{
    channel::{Channel, PACKET},
    lasting::LastingProgram,
};

const SERVICES: &str = "hutch-services";
/// For a helper of `hutch-services` itself. This name survives an upgrade.
pub(crate) const OWN_PROGRAM: &str = "/proc/self/exe";

/// A role's subcommand ends in our version, so a program of another version does not know it.
macro_rules! subcommand {
    ($role:literal) => {
        concat!($role, "-", env!("CARGO_PKG_VERSION"))
    };
}
pub(crate) use subcommand;

#[derive(Clone, Copy)]
pub(crate) struct HelperRole {
    /// What messages call it.
    pub(crate) name: &'static str,
    pub(crate) arguments: &'static [&'static str],
    pub(crate) longest_message: usize,
    /// Whether it is left to finish by itself once it is dropped.
    pub(crate) lingers: bool,
}

/// The `named` program, or else the installed one. `purpose` says in an error what needs it.
pub(crate) fn find(named: Option<&Path>, purpose: &str) -> Result<PathBuf> {
    named.map_or_else(|| installed(SERVICES, purpose), |it| Ok(it.into()))
}

pub(crate) fn installed(name: &str, purpose: &str) -> Result<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    // A relative entry could lead into a folder that the sandbox writes.
    let on_path = env::split_paths(&path).filter(|folder| folder.is_absolute());
    let on_path = on_path.map(|folder| folder.join(name));
    let found = beside(name)
        .into_iter()
        .chain(on_path)
        .find(|it| it.is_file());
    found.ok_or_else(|| {
        Error::setup(format!(
            "{purpose} needs the program {name}; install it beside this one or on PATH"
        ))
    })
}

/// Where a program is if it was installed with this one.
pub(crate) fn beside(name: &str) -> Option<PathBuf> {
    Some(env::current_exe().ok()?.with_file_name(name))
}

/// A copy in memory that can be executed, and that nobody can change.
pub(crate) fn sealed_copy(program: &mut File) -> io::Result<File> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let mut copy = File::from(match memfd_create(c"hutch", flags | MemfdFlags::EXEC) {
        // Before Linux 6.3, every memfd can be executed.
        Err(rustix::io::Errno::INVAL) => memfd_create(c"hutch", flags),
        made => made,
    }?);
    // To write past that limit would end this process, and with it the sandbox.
    if program.metadata()?.len() > getrlimit(Resource::RLIMIT_FSIZE)?.0 {
        return Err(io::Error::other("it is larger than \"ulimit -f\" allows"));
    }
    io::copy(program, &mut copy)?;
    let seals = SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL;
    fcntl_add_seals(&copy, seals)?;
    Ok(copy)
}

/// Dropping it ends the process, and reaps it.
pub(crate) struct HelperProcess {
    pub(crate) channel: Channel,
    role: HelperRole,
    program: PathBuf,
    /// What that should be.
    program_name: &'static str,
    child: Option<Child>,
    /// The program that embeds us may reap our children, which frees their ids.
    pidfd: Option<OwnedFd>,
}

impl HelperRole {
    pub(crate) fn start(self, program: &Path, stderr: Stdio) -> Result<HelperProcess> {
        self.spawn(Command::new(program).stderr(stderr), SERVICES)
    }

    /// Starts another program than `hutch-services`, with nothing of the caller's.
    pub(crate) fn start_bare(self, program: &Path, name: &'static str) -> Result<HelperProcess> {
        self.spawn(
            Command::new(program).env_clear().stderr(Stdio::null()),
            name,
        )
    }

    fn spawn(self, command: &mut Command, program_name: &'static str) -> Result<HelperProcess> {
        let program = PathBuf::from(command.get_program());
        let action = format!("start the {} {}", self.name, program.display());
        let (channel, theirs) = Channel::pair(self.longest_message).cannot(&action)?;
        command.arg0(program_name).args(self.arguments);
        command.stdin(theirs).stdout(Stdio::null());
        // Ctrl-C and Ctrl-Z are for the sandbox's command, and a helper outlives them.
        let child = command.process_group(0).spawn().cannot(&action)?;
        Ok(HelperProcess {
            channel,
            role: self,
            program,
            program_name,
            pidfd: sys::process::open_pidfd(child.id() as i32).ok(),
            child: Some(child),
        })
    }

    /// The helper's side: lets go of what the supervisor's own caller left open, and returns the
    /// channel with the first message.
    pub(crate) fn take_up<T: DeserializeOwned>(self) -> Result<(Channel, T)> {
        let action = format!("prepare the {}", self.name);
        // One that starts through /proc would be listed as "exe".
        let _ = prctl::set_name(c"hutch-services");
        let null = File::open("/dev/null").cannot(&action)?;
        sys::fd::replace_inherited(null.as_fd()).cannot(&action)?;
        let socket = io::stdin().as_fd().try_clone_to_owned().cannot(&action)?;
        let mut channel = Channel::new(socket, self.longest_message);
        let first = (channel.receive(None))
            .map_err(|_| Error::invalid(format!("only hutch itself starts the {}", self.name)))?;
        Ok((channel, first))
    }
}

impl HelperProcess {
    /// After an error the helper must be dropped, or a late answer could pass for the next one.
    pub(crate) fn call<T: DeserializeOwned>(
        &mut self,
        message: &impl Serialize,
        fds: &[BorrowedFd],
        patience: Duration,
    ) -> io::Result<T> {
        let deadline = Some(Instant::now() + patience);
        self.channel.send(message, fds, deadline)?;
        self.channel.receive(deadline)
    }

    /// The first call, which shows whether the program is of our version.
    pub(crate) fn open<T: DeserializeOwned>(
        &mut self,
        message: &impl Serialize,
        fds: &[BorrowedFd],
        patience: Duration,
    ) -> Result<T> {
        self.call(message, fds, patience).map_err(|error| {
            Error::setup(format!(
                "{} did not start as a {}: it {}; check that it is the {} of this version",
                self.program.display(),
                self.role.name,
                fate(&error, patience, "ended, or ran out of memory"),
                self.program_name
            ))
        })
    }
}

/// What became of a helper whose call failed, to follow "it".
pub(crate) fn fate(error: &io::Error, patience: Duration, if_gone: &str) -> String {
    match error.kind() {
        ErrorKind::TimedOut => format!("gave no answer within {}s", patience.as_secs()),
        _ => if_gone.into(),
    }
}

impl Drop for HelperProcess {
    fn drop(&mut self) {
        let Some(mut child) = self.child.take() else {
            return;
        };
        self.channel.stop_sending();
        if !self.role.lingers {
            // These only fail when it has gone.
            match &self.pidfd {
                Some(pidfd) => drop(sys::process::signal(pidfd.as_fd(), libc::SIGKILL)),
                None => drop(child.kill()),
            }
            let _ = child.wait();
        } else if let Ok(None) = child.try_wait() {
            let _ = spawn_thread(move || drop(child.wait()));
        }
    }
}
