//! Forked pools. A template is a live sandbox whose interpreter takes orders on a socket. Each job's
//! sandbox is nested in it, and gets a fork of that interpreter in place of its first one.
//!
//! The way in passes through two processes that share the template's memory. So it is only taken
//! once, before the pool hands the sandbox out and any of a job's code has run there.

use std::{
    fs::{self, File},
    io::{self, IoSlice, Read},
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    path::Path,
    sync::{Arc, LazyLock, Mutex},
    time::{Duration, Instant},
};

use isolate::Request;
use launch::{
    Cannot, Error, Result,
    kernel_file::read_text,
    lock,
    plan::{Environment, limits::MAX_PIDS, runtimes},
    spec::{Count, Layer, Limit, Spec, Variable},
    supervisor::{Init, Process, channel_pair},
    wait_for,
};
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};

use super::{Live, fork_order::ForkOrder};
use crate::namespaces;

const PATIENCE: Duration = Duration::from_secs(60);
/// In the order in which init sends them.
const NAMESPACES: [&str; 7] = ["user", "pid", "mnt", "net", "ipc", "uts", "cgroup"];
const CAPABILITY_SETS: [&str; 5] = ["CapInh:", "CapPrm:", "CapEff:", "CapBnd:", "CapAmb:"];
const MAX_REPORT: u64 = 2000;
const TEMPLATE_GONE: &str = "the pool's template has ended";

/// A template, as the supervisors of its jobs hold it.
#[derive(Clone)]
pub(crate) struct Template {
    orders: Arc<OwnedFd>,
    pub(crate) nest: Arc<[OwnedFd; 3]>,
}

/// A sandbox's part in a forked pool.
#[derive(Default)]
pub(super) struct Forking {
    /// In a template: the socket's end for its jobs' supervisors, and that for its interpreter.
    offered: Option<OwnedFd>,
    pub(super) inside: Mutex<Option<OwnedFd>>,
    /// In a job's sandbox: the template until it has forked, and then the fork until it has ended.
    pub(super) source: Mutex<Option<Template>>,
    pub(super) fork: Mutex<Option<i32>>,
}

impl Template {
    /// Turns a pool's options into its template's, which lasts and runs none of the jobs.
    pub(crate) fn adapt(spec: &mut Spec) -> Result<()> {
        let unseen = "the template's imports and setup would go unseen by it";
        let obstacles = [
            ("policy=", spec.policy.is_some(), unseen),
            ("ask=", spec.ask, "nobody could answer for the template"),
            ("audit=", spec.audit.is_some(), unseen),
            (
                "image=",
                spec.image.is_some(),
                "a fork can't move into a root of its own with the image's users",
            ),
            ("vm=", spec.vm, "a fork can't move to another kernel"),
            ("name=", spec.name.is_some(), "it names one sandbox"),
            (
                "without=\"namespaces\"",
                !spec.uses(Layer::Namespaces),
                "only they keep the jobs from the template",
            ),
        ];
        if let Some((option, _, why)) = obstacles.into_iter().find(|it| it.1) {
            return Err(Error::unsupported(format!(
                "fork=True can't be combined with {option}, as {why}; drop one of them"
            )));
        }
        // The jobs get its variables and its libraries' threads, so those must suit their limits.
        let mut advice = Environment::default();
        runtimes::advise(&mut advice, spec);
        let advice = advice.iter().map(|(name, value)| Variable {
            name: name.into(),
            value: Some(value.into()),
        });
        spec.env.splice(..0, advice);
        (spec.cpus, spec.cpu_time, spec.timeout) = (None, None, None);
        (spec.max_output, spec.report, spec.publish) = (None, None, Vec::new());
        // Without a cgroup, every job's tasks count against the template's limit too.
        if !matches!(spec.pids, Some(Limit(None))) {
            spec.pids = Some(Limit(Some(Count(MAX_PIDS))));
        }
        Ok(())
    }

    /// From what [`Live::offer_template`] gave.
    pub(crate) fn from_fds(fds: Vec<OwnedFd>) -> Result<Self> {
        let [orders, nest @ ..]: [_; 4] =
            fds.try_into().map_err(|_| Error::setup(TEMPLATE_GONE))?;
        Ok(Self {
            orders: orders.into(),
            nest: nest.into(),
        })
    }

    /// Returns the fork once it is known to be confined. init tells of its end on `channel`.
    pub(super) fn fork_into(
        &self,
        live: &Live,
        streams: [BorrowedFd; 3],
        channel: BorrowedFd,
    ) -> Result<Process> {
        let init = live.init();
        let [namespaces @ .., _] = namespaces::all(init)?;
        let (report, reporter) = io::pipe().cannot("make a pipe for the fork")?;
        let filters = {
            let entrances = namespaces.each_ref().map(AsFd::as_fd);
            let order = ForkOrder::new(&init.setup(), &entrances, streams, reporter.as_fd());
            self.send(order.cannot("prepare the fork")?)?
        };
        drop(reporter);
        await_report(report)?;
        let mut children = live.process.children();
        let (fork, _) = (children.find(|(_, stat)| !stat.exits_as_exec_parent()))
            .ok_or_else(|| Error::setup("the template's fork ended at once"))?;
        let inner_pid = check_confined(&fork, init, namespaces.map(File::from), filters)?;
        *lock(&live.forking.fork) = Some(fork.pid());
        init.ask(Request::Adopt(inner_pid), &[channel])?;
        Ok(fork)
    }

    /// Returns how many filters the fork is to install.
    fn send(&self, order: ForkOrder) -> Result<usize> {
        let calls = serde_json::to_vec(&order.calls).cannot("prepare the fork")?;
        let fds = Vec::from_iter(order.fds.iter().map(AsRawFd::as_raw_fd));
        let (data, attached) = ([IoSlice::new(&calls)], [ControlMessage::ScmRights(&fds)]);
        let (socket, flags) = (self.orders.as_raw_fd(), MsgFlags::MSG_NOSIGNAL);
        sendmsg::<()>(socket, &data, &attached, flags, None).cannot("reach the pool's template")?;
        Ok(order.filters)
    }
}

impl Live {
    pub(crate) fn become_template(&mut self) -> Result<()> {
        let (offered, inside) = channel_pair()?;
        (self.forking.offered, self.forking.inside) = (Some(offered), Some(inside).into());
        Ok(())
    }

    /// What a job's supervisor needs of this template.
    pub(crate) fn offer_template(&self) -> Result<[OwnedFd; 4]> {
        let orders = self.forking.offered.as_ref();
        let orders = orders.ok_or_else(|| Error::invalid("this sandbox is no template"))?;
        let [user, pid, .., proc] = namespaces::all(self.init())?;
        Ok([
            orders.try_clone().cannot("offer the template")?,
            user,
            pid,
            proc,
        ])
    }

    pub(crate) fn fork_from(&mut self, template: Template) {
        self.forking.source = Some(template).into();
    }

    /// Whether its next interpreter is a template's fork.
    pub(crate) fn awaits_fork(&self) -> bool {
        lock(&self.forking.source).is_some()
    }
}

/// The pipe closes once the go-betweens have gone, which leaves the fork to init.
fn await_report(mut pipe: io::PipeReader) -> Result<()> {
    let (mut said, deadline) = (Vec::new(), Instant::now() + PATIENCE);
    // Only a hang-up ends this wait.
    let closed = Some((pipe.as_fd(), nix::poll::PollFlags::empty()));
    while wait_for([closed], Some(deadline))? == [false] {
        if Instant::now() >= deadline {
            return Err(Error::setup("the pool's template does not answer"));
        }
    }
    (pipe.by_ref().take(MAX_REPORT).read_to_end(&mut said)).cannot("hear from the fork")?;
    match &said[..] {
        b"ready" => Ok(()),
        b"" => Err(Error::setup("the pool's template or its fork was killed")),
        why => Err(Error::setup(format!(
            "the template cannot fork into the sandbox: {}",
            String::from_utf8_lossy(why)
        ))),
    }
}

fn filter_count(status: &str) -> Option<usize> {
    field(status, "Seccomp_filters:")?.parse().ok()
}

fn field<'a>(status: &'a str, name: &str) -> Option<&'a str> {
    let mut lines = status.lines();
    lines.find_map(|line| Some(line.strip_prefix(name)?.trim()))
}

/// Looks from outside at all that the kernel shows, which is all but Landlock. Returns the fork's
/// id inside.
fn check_confined(
    fork: &Process,
    init: &Init,
    namespaces: [File; 7],
    filters: usize,
) -> Result<i32> {
    static OUR_FILTERS: LazyLock<Option<usize>> =
        LazyLock::new(|| filter_count(&read_text("/proc/self/status").ok()?));
    let folder = fork.folder();
    let status = fs::read(folder.join("status")).cannot("inspect the template's fork")?;
    let status = String::from_utf8_lossy(&status);
    let is_empty = |set| field(&status, set).is_some_and(|it| u64::from_str_radix(it, 16) == Ok(0));
    let has_joined = |(name, wanted): (&str, File)| {
        let found = fs::read_link(folder.join("ns").join(name)).ok();
        let wanted = wanted.metadata().map(|it| format!("{name}:[{}]", it.ino()));
        wanted.is_ok_and(|wanted| found.as_deref() == Some(Path::new(&wanted)))
    };
    let cgroups = |folder: &Path| read_text(folder.join("cgroup")).ok();
    let has_entered = || {
        let ours = cgroups(format!("/proc/{}", init.pid()).as_ref()).unwrap_or_default();
        let theirs = cgroups(&folder).unwrap_or_default();
        let mut made = ours
            .lines()
            .filter(|line| line.contains(&init.plan.id))
            .peekable();
        made.peek().is_some() && made.all(|line| theirs.lines().any(|it| it == line))
    };
    // The template has a filter if its jobs have any.
    let wanted_filters = OUR_FILTERS.map(|ours| ours + filters.min(1) + filters);
    let layers = [
        (
            "namespaces",
            NAMESPACES.into_iter().zip(namespaces).all(has_joined),
        ),
        ("capabilities", CAPABILITY_SETS.into_iter().all(is_empty)),
        ("no_new_privs", field(&status, "NoNewPrivs:") == Some("1")),
        ("seccomp filter", filter_count(&status) >= wanted_filters),
        ("cgroup", init.cgroup().is_none() || has_entered()),
    ];
    let inner_pid = field(&status, "NSpid:").and_then(|it| it.rsplit('\t').next()?.parse().ok());
    match (layers.into_iter().find(|it| !it.1), inner_pid) {
        (None, Some(pid)) => Ok(pid),
        (gap, _) => Err(Error::setup(format!(
            "the template's fork is not confined as ordered (its {}), so it gets no job",
            gap.map_or("id", |it| it.0)
        ))),
    }
}
