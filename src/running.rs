//! A sandbox that the library has started. A thread supervises it, so its limits hold whether or
//! not anyone waits, and it lives until its handle is dropped or the program ends.

use std::{
    ffi::OsString,
    fmt,
    io::{self, PipeReader, PipeWriter, Read},
    os::fd::{AsFd, OwnedFd},
    path::{self, Path},
    sync::Arc,
    thread::{self, JoinHandle},
    time::Duration,
};

use isolate::{Target, sys::signal::AllBlocked};
use launch::{
    Cannot, Error, Outcome, Result, Status, escaped,
    spec::{ByteSize, Cores, Count, Limit, Secret, Spec},
    supervisor::{ENDED, RunEvent},
};
use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::{
    live::{Access, Live, NewGrant, Resource, Revoked},
    net::grants::NetGrant,
    sandbox::Run,
};

/// A running sandbox. Unlike [`std::process::Child`], dropping it ends every process inside.
pub struct Child {
    /// The command's input, if it is [piped](crate::Stdio::piped).
    pub stdin: Option<PipeWriter>,
    /// The command's output, if it is piped.
    pub stdout: Option<PipeReader>,
    /// The command's error output, if it is piped.
    pub stderr: Option<PipeReader>,
    id: String,
    /// It keeps the sandbox from being removed, so `wait` drops it.
    access: Option<Result<Access>>,
    kill: Arc<EventFd>,
    supervisor: Option<JoinHandle<Result<Outcome>>>,
    result: Option<Result<Outcome>>,
}

/// What a finished command wrote, and how it ended. The bytes are untrusted.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Output {
    /// How it ended.
    pub status: Outcome,
    /// Its standard output.
    pub stdout: Vec<u8>,
    /// Its standard error.
    pub stderr: Vec<u8>,
}

fn supervise(mut run: Run, mut event: RunEvent, kill: &EventFd) -> Result<Outcome> {
    let mut wake = Some(kill.as_fd());
    loop {
        match event {
            RunEvent::Ended(outcome) => return Ok(*outcome),
            RunEvent::Woken => {
                wake = None;
                run.end(Status::Signaled);
            }
            RunEvent::Stopped if run.hooks.is_suspended() => {
                run.signal(libc::SIGCONT, Target::ItsGroup)
            }
            RunEvent::Started | RunEvent::Stopped => {}
        }
        event = run.next_event(wake).inspect_err(|_| run.init.kill())?;
    }
}

impl Child {
    /// `first` is the event that has told of the command's start, or of its end.
    pub(crate) fn supervise(
        run: Run,
        first: RunEvent,
        spec: &Spec,
        [stdin, stdout, stderr]: [Option<OwnedFd>; 3],
    ) -> Result<Self> {
        let access = || Live::of(&run).map(Access::new);
        let (id, access) = (run.init.plan.id.clone(), spec.has_handle.then(access));
        let bus = run.hooks.sandbox.features.bus.clone();
        let kill =
            Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC).cannot("supervise the sandbox")?);
        let killed = Arc::clone(&kill);
        // The thread inherits this, so it takes none of the program's signals.
        let _blocked = AllBlocked::new().cannot("supervise the sandbox")?;
        let thread = thread::Builder::new().name("hutch".into());
        let own_id = id.clone();
        let supervisor = thread.spawn(move || {
            let mut result = supervise(run, first, &killed);
            match &mut result {
                Ok(outcome) => {
                    bus.end(outcome);
                    outcome.warnings = outcome.warnings.iter().map(escaped).collect();
                }
                Err(error) => drop(bus.fail(&own_id, error)),
            }
            result
        });
        Ok(Self {
            stdin: stdin.map(Into::into),
            stdout: stdout.map(Into::into),
            stderr: stderr.map(Into::into),
            id,
            access,
            kill,
            supervisor: Some(supervisor.cannot("start the supervisor's thread")?),
            result: None,
        })
    }

    /// The sandbox's id, as in [`Outcome::id`].
    pub fn id(&self) -> &str {
        &self.id
    }

    fn access(&self) -> Result<&Access> {
        let access = self.access.as_ref().ok_or_else(|| Error::setup(ENDED))?;
        access.as_ref().map_err(Error::clone)
    }

    fn grant(
        &self,
        resource: Resource,
        writable: bool,
        lasts: Option<Duration>,
    ) -> Result<Vec<String>> {
        self.admit(&mut NewGrant::new(resource, writable, lasts))
    }

    fn admit(&self, new: &mut NewGrant) -> Result<Vec<String>> {
        self.access()?.grant(new, None, &|| Ok(()))
    }

    fn revoke(&self, grant: NetGrant) -> Result<Revoked> {
        self.access()?.revoke(&Resource::Net(grant), &|| Ok(()))
    }

    /// Shows a host path read-only under its own name, until it is revoked or `lasts` has passed.
    /// Returns warnings.
    pub fn grant_ro(
        &self,
        path: impl AsRef<Path>,
        lasts: impl Into<Option<Duration>>,
    ) -> Result<Vec<String>> {
        self.grant(path_resource(path.as_ref())?, false, lasts.into())
    }

    /// Like [`grant_ro`](Self::grant_ro), but writable.
    pub fn grant_rw(
        &self,
        path: impl AsRef<Path>,
        lasts: impl Into<Option<Duration>>,
    ) -> Result<Vec<String>> {
        self.grant(path_resource(path.as_ref())?, true, lasts.into())
    }

    /// Allows connections to `host`, which is spelled as for `--allow-net`.
    pub fn grant_net(&self, host: &str, lasts: impl Into<Option<Duration>>) -> Result<Vec<String>> {
        let host = NetGrant::Host(host.parse().map_err(Error::invalid)?);
        self.grant(Resource::Net(host), false, lasts.into())
    }

    /// Allows requests by a `rule` of `--allow-http`. Its host gets no others from then on.
    pub fn grant_http(
        &self,
        rule: &str,
        lasts: impl Into<Option<Duration>>,
    ) -> Result<Vec<String>> {
        let rule = NetGrant::Requests(rule.parse().map_err(Error::invalid)?);
        self.grant(Resource::Net(rule), false, lasts.into())
    }

    /// Gives the secret `NAME@HOST[,HOST...]` a new value. The command has no placeholder unless it
    /// started with a [secret](crate::Command::secret) of that name.
    pub fn grant_secret(
        &self,
        secret: &str,
        value: &str,
        lasts: impl Into<Option<Duration>>,
    ) -> Result<Vec<String>> {
        let mut secret = Secret::from(OsString::from(secret));
        secret.value = Some(value.into());
        self.admit(&mut NewGrant::of_secret(secret, lasts.into())?)
    }

    /// Publishes `[[ADDRESS:]HOST_PORT:]PORT`, and returns the host's port.
    pub fn publish(&self, port: &str, lasts: impl Into<Option<Duration>>) -> Result<u16> {
        let port = Resource::Net(NetGrant::Port(port.parse()?));
        let mut new = NewGrant::new(port, false, lasts.into());
        self.admit(&mut new)
            .map(|_| new.host_port().unwrap_or_default())
    }

    /// Takes a path away, whenever it was granted. Processes that still hold it are ended.
    pub fn revoke_path(&self, path: impl AsRef<Path>) -> Result<Revoked> {
        self.access()?
            .revoke(&path_resource(path.as_ref())?, &|| Ok(()))
    }

    /// Takes a host away, whenever it was granted. Its connections are cut.
    pub fn revoke_host(&self, host: &str) -> Result<Revoked> {
        self.revoke(NetGrant::Host(host.parse().map_err(Error::invalid)?))
    }

    /// Takes a rule of `--allow-http` away. Its host's connections are cut.
    pub fn revoke_http(&self, rule: &str) -> Result<Revoked> {
        self.revoke(NetGrant::Requests(rule.parse().map_err(Error::invalid)?))
    }

    /// Takes the secret with this name away. Its hosts' connections are cut.
    pub fn revoke_secret(&self, name: &str) -> Result<Revoked> {
        self.revoke(NetGrant::secret_named(name))
    }

    /// Closes every way to this port inside.
    pub fn revoke_port(&self, port: u16) -> Result<Revoked> {
        self.revoke(NetGrant::Port(port.to_string().parse()?))
    }

    /// Changes the memory limit, in bytes. `None` lifts it.
    pub fn set_memory(&self, bytes: impl Into<Option<u64>>) -> Result<()> {
        self.change_limit(|spec| spec.memory = Some(Limit(bytes.into().map(ByteSize))))
    }

    /// Changes the limit on processes and threads.
    pub fn set_pids(&self, count: impl Into<Option<u64>>) -> Result<()> {
        self.change_limit(|spec| spec.pids = Some(Limit(count.into().map(Count))))
    }

    /// Changes the CPU quota.
    pub fn set_cpus(&self, cores: impl Into<Option<f64>>) -> Result<()> {
        self.change_limit(|spec| spec.cpus = Some(Limit(cores.into().map(Cores))))
    }

    fn change_limit(&self, name_it: impl FnOnce(&mut Spec)) -> Result<()> {
        let mut spec = Spec::default();
        name_it(&mut spec);
        self.access()?.live().change_limits(&spec)
    }

    /// Ends every process in the sandbox, without waiting.
    pub fn kill(&mut self) -> Result<()> {
        self.kill.write(1).map(drop).cannot("end the sandbox")
    }

    /// Closes the command's input, and waits until the sandbox is gone.
    pub fn wait(&mut self) -> Result<Outcome> {
        self.stdin = None;
        if let Some(supervisor) = self.supervisor.take() {
            self.result = supervisor.join().ok();
            let access = self.access.take().and_then(Result::ok);
            if let (Some(Ok(outcome)), Some(access)) = (&mut self.result, access) {
                outcome.warnings.extend(access.take_notes());
            }
        }
        self.result
            .clone()
            .unwrap_or_else(|| Err(Error::setup("the supervisor's thread panicked")))
    }

    /// The outcome, if the sandbox is gone.
    pub fn try_wait(&mut self) -> Result<Option<Outcome>> {
        let is_gone = self.supervisor.as_ref().is_none_or(JoinHandle::is_finished);
        is_gone.then(|| self.wait()).transpose()
    }

    /// Closes the command's input, collects its piped output, and waits. Set
    /// [`max_output`](crate::Command::max_output) to bound what is collected.
    pub fn wait_with_output(mut self) -> Result<Output> {
        self.stdin = None;
        let (stdout, stderr) = (self.stdout.take(), self.stderr.take());
        let (stdout, stderr) = thread::scope(|scope| {
            let stderr = thread::Builder::new().spawn_scoped(scope, || collect(stderr))?;
            let stdout = collect(stdout)?;
            Ok::<_, io::Error>((stdout, stderr.join().map_err(|_| io::ErrorKind::Other)??))
        })
        .cannot("collect the command's output")?;
        Ok(Output {
            status: self.wait()?,
            stdout,
            stderr,
        })
    }
}

impl fmt::Debug for Child {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Child")
            .field("id", &self.id)
            .finish_non_exhaustive()
    }
}

fn path_resource(path: &Path) -> Result<Resource> {
    (path::absolute(path).map(Resource::Path)).cannot(format_args!("resolve {path:?}"))
}

fn collect(pipe: Option<PipeReader>) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    pipe.map_or(Ok(0), |mut pipe| pipe.read_to_end(&mut bytes))?;
    Ok(bytes)
}

impl Drop for Child {
    fn drop(&mut self) {
        (self.stdout, self.stderr) = (None, None);
        if self.kill().is_ok() {
            let _ = self.wait();
        }
    }
}
