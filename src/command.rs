//! The builder that Rust programs use to describe and start a sandbox.

use std::{
    ffi::{OsStr, OsString},
    path::Path,
    str::FromStr,
    sync::Arc,
    time::Duration,
};

use clap::{Args, FromArgMatches};
use launch::{
    Cannot, Error, Outcome, Result, plan,
    spec::{
        AddressRange, ByteSize, Cores, Count, Feature, Grant, HostRule, Layer, Limit, Rate, Secret,
        Span, Spec, Variable,
    },
};

use crate::{
    events::bus::EventBus,
    image::root::default_command,
    policy::{Answer, Callback, HeldRequest},
    presets,
    running::{Child, Output},
    sandbox::Prepared,
    stdio::Stdio,
    terminal::Keyboard,
};

/// The most that [`Command::output`] collects unless [`Command::max_output`] says otherwise.
const COLLECTED_OUTPUT: u64 = 64 << 20;

/// A command to run in a new sandbox. It reads like [`std::process::Command`], and works from any
/// thread.
///
/// With no options the command sees the system's programs, private scratch folders and a clean
/// environment, and has no network. For each limit, `None` lifts it.
///
/// ```
/// use std::time::Duration;
///
/// let output = hutchbox::Command::new("/bin/sh")
///     .args(["-c", "echo $((6 * 7))"])
///     .timeout(Duration::from_secs(30))
///     .output()?;
/// assert!(output.status.success());
/// assert_eq!(output.stdout, b"42\n");
/// # Ok::<(), hutchbox::Error>(())
/// ```
#[derive(Debug)]
pub struct Command {
    argv: Vec<OsString>,
    spec: Spec,
    streams: [Option<Stdio>; 3],
    /// The first option that could not be read. Starting reports it.
    mistake: Option<String>,
    callback: Option<Callback>,
}

fn grant(path: impl AsRef<Path>, dest: Option<&Path>) -> Grant {
    Grant {
        path: path.as_ref().into(),
        dest: dest.map(Into::into),
    }
}

/// Makes a method for each limit, named like its field of `Spec`.
macro_rules! limits {
    ($($(#[$doc:meta])* $name:ident($value:ident: $plain:ty) as $unit:ident;)*) => {$(
        $(#[$doc])*
        pub fn $name(&mut self, $value: impl Into<Option<$plain>>) -> &mut Self {
            self.with(|spec| spec.$name = Some(Limit($value.into().map($unit))))
        }
    )*};
}

impl Command {
    /// A command that runs `program`, which is looked up in `PATH` unless it holds a slash.
    pub fn new(program: impl AsRef<OsStr>) -> Self {
        Self {
            argv: vec![program.as_ref().into()],
            spec: Spec::default(),
            streams: Default::default(),
            mistake: None,
            callback: None,
        }
    }

    /// A command that runs the `ENTRYPOINT` and `CMD` of an [image](Self::image). Arguments take the
    /// place of both.
    pub fn from_image(reference: impl AsRef<str>) -> Self {
        let mut command = Self::new("");
        command.image(reference).argv.clear();
        command
    }

    fn with(&mut self, change: impl FnOnce(&mut Spec)) -> &mut Self {
        change(&mut self.spec);
        self
    }

    /// Adds an argument.
    pub fn arg(&mut self, argument: impl AsRef<OsStr>) -> &mut Self {
        self.args([argument])
    }

    /// Adds arguments.
    pub fn args(&mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> &mut Self {
        (self.argv).extend(arguments.into_iter().map(|it| it.as_ref().into()));
        self
    }

    /// Sets a variable. None of the caller's own is passed on.
    pub fn env(&mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> &mut Self {
        let (name, value) = (name.as_ref().into(), Some(value.as_ref().into()));
        self.with(|spec| spec.env.push(Variable { name, value }))
    }

    /// Chooses the starting folder: a path inside the sandbox, or a granted path of the host.
    #[doc(alias = "cwd")]
    pub fn current_dir(&mut self, folder: impl AsRef<Path>) -> &mut Self {
        self.with(|spec| spec.cwd = Some(folder.as_ref().into()))
    }

    /// Shows a host file or folder read-only, at its own path.
    pub fn ro(&mut self, path: impl AsRef<Path>) -> &mut Self {
        self.with(|spec| spec.ro.push(grant(path, None)))
    }

    /// Shows a host file or folder read-only, at `dest`.
    pub fn ro_at(&mut self, path: impl AsRef<Path>, dest: impl AsRef<Path>) -> &mut Self {
        self.with(|spec| spec.ro.push(grant(path, Some(dest.as_ref()))))
    }

    /// Shows a host file or folder writable, at its own path.
    pub fn rw(&mut self, path: impl AsRef<Path>) -> &mut Self {
        self.with(|spec| spec.rw.push(grant(path, None)))
    }

    /// Shows a host file or folder writable, at `dest`.
    pub fn rw_at(&mut self, path: impl AsRef<Path>, dest: impl AsRef<Path>) -> &mut Self {
        self.with(|spec| spec.rw.push(grant(path, Some(dest.as_ref()))))
    }

    /// Shows a host folder writable, at its own path, while the host's copy stays untouched. The
    /// changes are dropped at the end, unless a [workspace](Self::workspace) keeps them.
    pub fn cow(&mut self, folder: impl AsRef<Path>) -> &mut Self {
        self.with(|spec| spec.cow.push(grant(folder, None)))
    }

    /// Like [`cow`](Self::cow), at `dest`.
    pub fn cow_at(&mut self, folder: impl AsRef<Path>, dest: impl AsRef<Path>) -> &mut Self {
        self.with(|spec| spec.cow.push(grant(folder, Some(dest.as_ref()))))
    }

    /// Keeps the changes to [`cow`](Self::cow) folders under `name`, for a later run to continue
    /// from and for `hutch workspace` to review and apply.
    pub fn workspace(&mut self, name: impl AsRef<str>) -> &mut Self {
        self.with(|spec| spec.workspace = Some(name.as_ref().into()))
    }

    /// Keeps the home folder on disk under `name`, within [`disk`](Self::disk), for every sandbox
    /// that names it.
    pub fn home(&mut self, name: impl AsRef<str>) -> &mut Self {
        self.with(|spec| spec.home = Some(name.as_ref().into()))
    }

    /// Masks a file, folder or link inside a granted folder, or all that a glob matches.
    pub fn hide(&mut self, path: impl AsRef<Path>) -> &mut Self {
        self.with(|spec| spec.hide.push(path.as_ref().into()))
    }

    /// Takes the system's programs from an unpacked root file system.
    pub fn rootfs(&mut self, folder: impl AsRef<Path>) -> &mut Self {
        self.with(|spec| spec.rootfs = Some(folder.as_ref().into()))
    }

    /// Runs in a container image, which is the root: writable, and dropped at the end. `reference`
    /// is a name as Docker spells it, `oci:DIR[:TAG]`, `oci-archive:FILE` or `docker-archive:FILE`.
    /// Storing a missing image needs the [services](Self::services) program.
    pub fn image(&mut self, reference: impl AsRef<str>) -> &mut Self {
        self.with(|spec| spec.image = Some(reference.as_ref().into()))
    }

    /// Chooses who runs the command in an [image](Self::image), as `NAME_OR_UID[:GROUP]`.
    pub fn user(&mut self, user: impl AsRef<str>) -> &mut Self {
        self.with(|spec| spec.user = Some(user.as_ref().into()))
    }

    /// Runs an [image](Self::image) without subordinate ids: every file is root's, and a change of
    /// user fails.
    pub fn single_user(&mut self, wanted: bool) -> &mut Self {
        self.with(|spec| spec.single_user = wanted)
    }

    /// Runs the command in a microVM, whose monitor is itself in the sandbox. It needs KVM.
    pub fn vm(&mut self, wanted: bool) -> &mut Self {
        self.with(|spec| spec.vm = wanted)
    }

    /// Names the kernel of the [microVM](Self::vm), which has its modules beside it.
    pub fn vm_kernel(&mut self, path: impl AsRef<Path>) -> &mut Self {
        self.with(|spec| spec.vm_kernel = Some(path.as_ref().into()))
    }

    /// Without KVM, accepts an emulator for the [microVM](Self::vm). It is slow, and is no security
    /// boundary.
    pub fn vm_emulated(&mut self, wanted: bool) -> &mut Self {
        self.with(|spec| spec.vm_emulated = wanted)
    }

    /// Shows the installation of `program` read-only and puts it on `PATH`, as is done for the
    /// command's own. `program` is a name on the caller's `PATH`, or a path.
    pub fn toolchain(&mut self, program: impl AsRef<Path>) -> &mut Self {
        self.with(|spec| spec.toolchain.push(program.as_ref().into()))
    }

    /// Allows TCP connections to `HOST[:PORT]`: a name, `*.name`, `*`, an address, a CIDR range or
    /// `localhost:PORT`. Without a port, 80 and 443. This needs the [services](Self::services)
    /// program. What is refused is named in [`Outcome::warnings`].
    pub fn allow_net(&mut self, host: impl AsRef<str>) -> &mut Self {
        let rule = self.read::<HostRule>(host.as_ref());
        self.with(|spec| spec.allow_net.extend(rule))
    }

    /// Allows only such HTTP requests to a host, as in `GET,HEAD api.github.com/repos/acme/*`.
    pub fn allow_http(&mut self, rule: impl AsRef<str>) -> &mut Self {
        self.with(|spec| spec.allow_http.push(rule.as_ref().into()))
    }

    /// With `NAME@HOST[:PORT][,HOST...]`, the variable is a placeholder inside. The value of this
    /// program's own variable replaces it in requests to those hosts, which it allows.
    pub fn secret(&mut self, secret: impl AsRef<OsStr>) -> &mut Self {
        self.with(|spec| spec.secret.push(secret.as_ref().to_owned().into()))
    }

    /// Like [`secret`](Self::secret), with this value.
    pub fn secret_value(&mut self, secret: impl AsRef<OsStr>, value: impl AsRef<str>) -> &mut Self {
        let mut secret = Secret::from(secret.as_ref().to_owned());
        secret.value = Some(value.as_ref().into());
        self.with(|spec| spec.secret.push(secret))
    }

    /// Leads a port of the host to a server inside, as `[[ADDRESS:]HOST_PORT:]PORT`.
    /// [`Child::publish`] also tells which port was free.
    pub fn publish(&mut self, port: impl AsRef<str>) -> &mut Self {
        self.with(|spec| spec.publish.push(String::from(port.as_ref()).into()))
    }

    /// Starts from a shipped config file, which `hutch preset list` names.
    pub fn preset(&mut self, name: impl AsRef<str>) -> &mut Self {
        self.with(|spec| spec.preset.push(name.as_ref().into()))
    }

    /// Puts a file with this text at `name` below the sandbox's `/etc`.
    pub fn etc(&mut self, name: impl AsRef<OsStr>, text: impl AsRef<OsStr>) -> &mut Self {
        let (name, value) = (name.as_ref().into(), Some(text.as_ref().into()));
        self.with(|spec| spec.etc.push(Variable { name, value }))
    }

    /// Limits the HTTP requests to the hosts of secrets and rules, in all.
    pub fn max_requests(&mut self, count: impl Into<Option<u64>>) -> &mut Self {
        let rate = count.into().and_then(|count| self.read(&count.to_string()));
        self.with(|spec| spec.max_requests = Some(Limit(rate)))
    }

    /// Limits those requests in any stretch of `period`, instead of in all.
    pub fn max_requests_per(&mut self, count: u64, period: Duration) -> &mut Self {
        let rate = self.read(&format!("{count}/{}", Span(period)));
        self.with(|spec| spec.max_requests = Some(Limit(rate)))
    }

    /// Lets allowed names resolve into a range such as `10.0.0.0/8`. Otherwise they must be public.
    pub fn allow_private(&mut self, range: impl AsRef<str>) -> &mut Self {
        let range = self.read::<AddressRange>(range.as_ref());
        self.with(|spec| spec.allow_private.extend(range))
    }

    fn read<T: FromStr<Err = String>>(&mut self, text: &str) -> Option<T> {
        text.parse()
            .map_err(|why| _ = self.mistake.get_or_insert(why))
            .ok()
    }

    /// Limits the outgoing connections in all.
    pub fn max_connections(&mut self, count: impl Into<Option<u64>>) -> &mut Self {
        let rate = count.into().map(|count| Rate {
            count,
            period: None,
        });
        self.with(|spec| spec.max_connections = Some(Limit(rate)))
    }

    /// Limits the outgoing connections in any stretch of `period`, instead of in all.
    pub fn max_connections_per(&mut self, count: u64, period: Duration) -> &mut Self {
        let rate = self.read(&format!("{count}/{}", Span(period)));
        self.with(|spec| spec.max_connections = Some(Limit(rate)))
    }

    /// Names the `hutch-services` program. The network needs `hutch-relay` beside it. By default
    /// each is looked for beside the current program, and then on `PATH`.
    pub fn services(&mut self, program: impl AsRef<Path>) -> &mut Self {
        self.with(|spec| spec.services = Some(program.as_ref().into()))
    }

    limits! {
        /// Limits memory and swap, in bytes. The default is 2 GiB.
        memory(bytes: u64) as ByteSize;
        /// Limits processes and threads. The default is 1024.
        pids(count: u64) as Count;
        /// Limits the scratch folders together, in bytes. The default is 1 GiB.
        disk(bytes: u64) as ByteSize;
        /// Sets a CPU quota, such as 0.5 for half a core.
        cpus(cores: f64) as Cores;
        /// Limits the CPU time of all processes together.
        cpu_time(time: Duration) as Span;
        /// Limits the wall time.
        timeout(time: Duration) as Span;
        /// Limits standard output and error together, in bytes.
        max_output(bytes: u64) as ByteSize;
        /// Limits the traffic, sent and received together, in bytes.
        max_net_bytes(bytes: u64) as ByteSize;
        /// Refuses a held request after this long without an answer. The default is a minute.
        ask_timeout(time: Duration) as Span;
    }

    /// Chooses the seccomp profile: `default`, `strict`, `debug` or the path of a profile file.
    pub fn seccomp(&mut self, profile: impl AsRef<Path>) -> &mut Self {
        self.with(|spec| spec.seccomp = Some(profile.as_ref().into()))
    }

    /// Runs without a layer, knowingly.
    pub fn without(&mut self, layer: Layer) -> &mut Self {
        self.with(|spec| spec.without.push(layer))
    }

    /// Appends what happens to `file`, as hash-chained JSON lines that the sandbox can't reach.
    /// The last hash is [`Outcome::audit_head`]. If the log can't be written, the sandbox stops.
    pub fn audit(&mut self, file: impl AsRef<Path>) -> &mut Self {
        self.with(|spec| spec.audit = Some(file.as_ref().into()))
    }

    /// Chooses whether the [audit log](Self::audit) records file opens too.
    pub fn audit_files(&mut self, wanted: bool) -> &mut Self {
        self.with(|spec| spec.audit_files = wanted)
    }

    /// Adds the caller's context, for the policy, the audit log and the trace.
    pub fn label(&mut self, key: impl AsRef<str>, value: impl AsRef<str>) -> &mut Self {
        let (name, value) = (key.as_ref().into(), Some(value.as_ref().into()));
        self.with(|spec| spec.label.push(Variable { name, value }))
    }

    /// Narrows the options with a Rego policy: a file, or the URL of an OPA server. This needs the
    /// [services](Self::services) program. A command that it refuses is an error of the kind
    /// [`Refused`](crate::ErrorKind::Refused).
    pub fn policy(&mut self, source: impl AsRef<Path>) -> &mut Self {
        self.with(|spec| spec.policy = Some(source.as_ref().into()))
    }

    /// Holds a connection that no option allows, for [`on_request`](Self::on_request) to answer.
    pub fn ask(&mut self, holds: bool) -> &mut Self {
        self.with(|spec| spec.ask = holds)
    }

    /// Answers the requests that [`policy`](Self::policy) or [`ask`](Self::ask) holds, one at a
    /// time and on a thread of the sandbox's own. Without it they are refused, as they are if it
    /// panics or is too late.
    pub fn on_request(
        &mut self,
        answer: impl Fn(&HeldRequest) -> Answer + Send + Sync + 'static,
    ) -> &mut Self {
        self.callback = Some(Callback(Arc::new(answer)));
        self
    }

    /// Reads options from a TOML or JSON config file. The other methods add to it or override it.
    pub fn config(&mut self, path: impl AsRef<Path>) -> Result<&mut Self> {
        let file = Spec::from_file(path.as_ref(), None)?;
        Ok(self.with(|spec| *spec = std::mem::take(spec).over(file)))
    }

    /// Sets options as `hutch run` takes them, such as `["--memory", "512M"]`. This reaches the
    /// options that have no method too.
    pub fn flags(
        &mut self,
        words: impl IntoIterator<Item = impl AsRef<OsStr>>,
    ) -> Result<&mut Self> {
        let parser = clap::Command::new("hutch").disable_help_flag(true);
        let mut flags = Spec::augment_args(parser.no_binary_name(true))
            .try_get_matches_from(words.into_iter().map(|word| word.as_ref().to_owned()))
            .and_then(|matches| Spec::from_arg_matches(&matches))
            .map_err(|error| {
                let text = error.to_string();
                let line = text.lines().next().unwrap_or_default();
                Error::invalid(line.trim_start_matches("error: "))
            })?;
        flags.complete(None)?;
        Ok(self.with(|spec| *spec = flags.over(std::mem::take(spec))))
    }

    /// Sets standard input.
    pub fn stdin(&mut self, stream: impl Into<Stdio>) -> &mut Self {
        self.streams[0] = Some(stream.into());
        self
    }

    /// Sets standard output.
    pub fn stdout(&mut self, stream: impl Into<Stdio>) -> &mut Self {
        self.streams[1] = Some(stream.into());
        self
    }

    /// Sets standard error.
    pub fn stderr(&mut self, stream: impl Into<Stdio>) -> &mut Self {
        self.streams[2] = Some(stream.into());
        self
    }

    /// Starts the command, and returns once it has been executed. Streams default to the caller's.
    pub fn spawn(&mut self) -> Result<Child> {
        let mut spec = self.spec.clone();
        spec.has_handle = true;
        self.start(spec, [(); 3].map(|()| Stdio::inherit()))
    }

    /// Runs the command to its end. Streams default to the caller's.
    pub fn status(&mut self) -> Result<Outcome> {
        self.start(self.spec.clone(), [(); 3].map(|()| Stdio::inherit()))?
            .wait()
    }

    /// Runs the command to its end with no input, and collects its output. Untrusted output needs
    /// a bound, so [`max_output`](Self::max_output) defaults to 64 MiB here.
    pub fn output(&mut self) -> Result<Output> {
        let mut spec = self.spec.clone();
        spec.max_output
            .get_or_insert(Limit(Some(ByteSize(COLLECTED_OUTPUT))));
        self.start(spec, [Stdio::null(), Stdio::piped(), Stdio::piped()])?
            .wait_with_output()
    }

    fn start(&self, mut spec: Spec, defaults: [Stdio; 3]) -> Result<Child> {
        if let Some(mistake) = &self.mistake {
            return Err(Error::invalid(mistake));
        }
        presets::settle(&mut spec)?;
        let spec = &spec;
        let is_for_program = |(flag, feature): &(&str, Feature)| {
            *feature == Feature::Live || ["--dry-run", "--report"].contains(flag)
        };
        if let Some((flag, _)) = spec.flags_set().find(is_for_program) {
            let key = flag[2..].replace('-', "_");
            return Err(Error::invalid(format!(
                "the option {key} is for the hutch command; remove it"
            )));
        }
        let open = |number: usize| {
            let stream = self.streams[number].as_ref().unwrap_or(&defaults[number]);
            stream.open(number).cannot("open a standard stream")
        };
        let [(stdin, ours_in), (stdout, ours_out), (stderr, ours_err)] =
            [open(0)?, open(1)?, open(2)?];
        let id = plan::new_id()?;
        let argv = match self.argv.is_empty() {
            true => &default_command(spec)?,
            false => &self.argv,
        };
        let bus = EventBus::open(&id, spec, argv)?;
        let launch = || {
            let prepared = Prepared::new(id.clone(), spec, argv, &bus)?;
            match (prepared.features.authorizer.as_deref(), &self.callback) {
                (Some(authorizer), Some(callback)) => callback.attend(&authorizer.approvals)?,
                (Some(authorizer), None) => (authorizer.approvals)
                    .close("it needs approval, and no Command::on_request is set to give it"),
                (None, _) => {}
            }
            let mut run = prepared.launch(argv, [stdin, stdout, stderr], Keyboard::Lines)?;
            Ok((run.next_event(None)?, run))
        };
        let (first, run) = launch().inspect_err(|error| drop(bus.fail(&id, error)))?;
        Child::supervise(run, first, spec, [ours_in, ours_out, ours_err])
    }
}
