//! A process for one task on the store's trees, whose files belong to the ids of a map. It is root
//! of that map in namespaces of its own, and has no other power, whoever the caller is.

use std::{
    env,
    fs::{self, File},
    io,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
        unix::{fs::chroot, process::parent_id},
    },
    path::{Path, PathBuf},
    process::{self, Stdio},
};

use isolate::sys;
use launch::{Cannot, Error, ErrorKind, Result, cause};
use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
    sys::{
        prctl,
        signal::Signal,
        stat::{Mode, umask},
    },
    unistd::Pid,
};
use rustix::fs::{CWD, StatVfsMountFlags};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{build::FileTask, pack, store::seals::fingerprint, unpack, unpack::Budget};
use crate::{
    helper::{self, Channel, HelperProcess, HelperRole},
    image::ids::IdMap,
    tree,
};

/// Under `hutch image`.
pub(crate) const SUBCOMMAND: &str = helper::subcommand!("worker");
const WORKER: HelperRole = HelperRole {
    name: "worker on images",
    arguments: &["image", SUBCOMMAND],
    longest_message: 16 << 20,
    lingers: false,
};

/// What a worker makes its `/`. The paths start at the folder of the map.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Root {
    /// From the lowest up.
    pub(crate) lowers: Vec<PathBuf>,
    /// It takes the changes, and lies in a draft.
    pub(crate) upper: PathBuf,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Task {
    /// Applies the layer in the first descriptor to the root, whose upper folder is the second.
    /// Answers with the layer's diff id, that folder's fingerprint, and what is left.
    Unpack(Budget),
    /// Answers with that of the folder in the descriptor.
    Fingerprint,
    /// Writes the upper folder in the first descriptor to the second. Answers with `Packed`.
    Pack { left_out: Vec<PathBuf> },
    /// Removes these trees from the folder of the map.
    Remove(Vec<PathBuf>),
    /// Answers with `Placed`.
    Build(FileTask),
}

#[derive(Serialize, Deserialize)]
struct Order {
    caller: u32,
    folder: std::ffi::OsString,
    has_owners: bool,
    root: Option<Root>,
    task: Task,
}

type Answer<T> = Result<T, (ErrorKind, String)>;

/// It ends when it is dropped, or with the thread that started it.
pub(crate) struct Worker(HelperProcess);

impl Worker {
    /// `folder` is that of the map. Without a `root`, it is where the task starts.
    pub(crate) fn start(
        folder: &Path,
        ids: &IdMap,
        root: Option<&Root>,
        task: Task,
        fds: &[BorrowedFd],
    ) -> Result<Self> {
        let mut worker = Self(WORKER.start(helper::OWN_PROGRAM.as_ref(), Stdio::inherit())?);
        let (caller, has_owners) = (process::id(), !ids.is_single());
        let order = Order {
            caller,
            folder: folder.into(),
            has_owners,
            root: root.cloned(),
            task,
        };
        (worker.0.channel.send(&order, fds, None)).cannot("start the worker on images")?;
        ids.write(Pid::from_raw(worker.hear()?))?;
        (worker.0.channel.send(&(), &[], None)).cannot("start the worker on images")?;
        Ok(worker)
    }

    /// Waits for the task's answer.
    pub(crate) fn finish<T: DeserializeOwned>(mut self) -> Result<T> {
        self.hear()
    }

    fn hear<T: DeserializeOwned>(&mut self) -> Result<T> {
        match self.0.channel.receive::<Answer<T>>(None) {
            Ok(answer) => answer.map_err(|(kind, message)| Error::new(kind, message)),
            Err(_) => Err(Error::setup(
                "the worker on images ended early, or ran out of memory",
            )),
        }
    }
}

pub(crate) fn main() -> Result<u8> {
    let (mut channel, order) = WORKER.take_up::<Order>()?;
    let fds = std::mem::take(&mut channel.fds);
    let result = enter(&mut channel, &order).and_then(|()| perform(order, fds));
    let answer: Answer<Value> = result.map_err(|error| (error.kind(), error.to_string()));
    // If it can't be sent, the caller has gone.
    Ok(channel.send(&answer, &[], None).map_or(125, |()| 0))
}

fn enter(channel: &mut Channel, order: &Order) -> Result<()> {
    // Root of the map may not be able to get here.
    env::set_current_dir(&order.folder).cannot("enter the store of images")?;
    // Only root may, and only root's groups are more than a sandbox has.
    let _ = sys::privileges::clear_groups();
    unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNS).map_err(|errno| {
        Error::unsupported(format!(
            "cannot make the user namespace that an image takes: {}; run \"hutch doctor\"",
            cause(errno)
        ))
    })?;
    let asked = channel.send(&Answer::Ok(process::id()), &[], None);
    (asked.and_then(|()| channel.receive::<()>(None))).cannot("wait for the id map")?;
    sys::privileges::become_user(0, 0).cannot("become the image's root")?;
    // A change of user clears the signal, so that comes first.
    prctl::set_pdeathsig(Signal::SIGKILL).cannot("follow the caller")?;
    if parent_id() != order.caller {
        return Err(Error::setup("the caller has gone"));
    }
    umask(Mode::empty());
    if let Some(root) = &order.root {
        let merged = merge(root).map_err(|error| {
            Error::unsupported(format!(
                "cannot mount an image's layers in {}: {}; set XDG_STATE_HOME to a folder on a \
                 local disk, such as ext4, XFS or Btrfs, and not on an overlay or NFS",
                order.folder.display(),
                cause(error)
            ))
        })?;
        (chroot(merged).and_then(|()| env::set_current_dir("/"))).cannot("enter the image")?;
    }
    Ok(())
}

/// Returns the folder that shows the layers as one tree.
fn merge(root: &Root) -> io::Result<PathBuf> {
    if root.lowers.is_empty() {
        return Ok(root.upper.clone());
    }
    // A volatile overlay leaves its work folder unfit for another.
    let id = launch::plan::new_id().map_err(io::Error::other)?;
    let (work, merged) = (root.upper.with_extension(id), root.upper.clone());
    fs::create_dir(&work)?;
    // By descriptor, the most layers fit the page that mount(2) takes.
    let lowers = root
        .lowers
        .iter()
        .rev()
        .map(File::open)
        .collect::<io::Result<Vec<_>>>()?;
    let names = Vec::from_iter(
        lowers
            .iter()
            .map(|it| format!("/proc/self/fd/{}", it.as_raw_fd())),
    );
    let (names, upper, work) = (names.join(":"), root.upper.display(), work.display());
    let options = format!("lowerdir={names},upperdir={upper},workdir={work},userxattr,volatile");
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    mount(
        Some("hutch-image"),
        &merged,
        Some("overlay"),
        flags,
        Some(&*options),
    )?;
    // Where the kernel can't use its work folder, it falls back to read-only and succeeds.
    match rustix::fs::statvfs(&merged)?
        .f_flag
        .contains(StatVfsMountFlags::RDONLY)
    {
        true => Err(io::ErrorKind::ReadOnlyFilesystem.into()),
        false => Ok(merged),
    }
}

fn perform(order: Order, fds: Vec<OwnedFd>) -> Result<Value> {
    let mut fds = fds.into_iter().map(File::from);
    let mut next_fd = || {
        fds.next()
            .ok_or_else(|| Error::setup("the order lacks a descriptor"))
    };
    match order.task {
        Task::Unpack(mut budget) => {
            let root = tree::open_folder(CWD, "/").cannot("open the image")?;
            let unpacked = unpack::layer(next_fd()?, root.as_fd(), order.has_owners, &mut budget);
            let diff_id = unpacked.map_err(|why| Error::invalid(why.to_string()))?;
            answer((
                diff_id,
                fingerprint(next_fd()?.as_fd()).cannot("read a layer")?,
                budget,
            ))
        }
        Task::Fingerprint => answer(fingerprint(next_fd()?.as_fd()).cannot("read a layer")?),
        Task::Pack { left_out } => {
            let (upper, to) = (next_fd()?, next_fd()?);
            let packed = pack::layer(upper.as_fd(), &left_out, to);
            answer(packed.map_err(|why| Error::invalid(format!("cannot save the layer: {why}")))?)
        }
        Task::Build(task) => answer(task.perform(next_fd().ok(), order.has_owners)?),
        Task::Remove(paths) => answer(paths.iter().try_for_each(|path| {
            tree::remove_tree(CWD, path).cannot(format_args!("remove {}", path.display()))
        })?),
    }
}

fn answer(value: impl Serialize) -> Result<Value> {
    serde_json::to_value(value).cannot("answer")
}
