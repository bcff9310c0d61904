//! A short-lived process that works on a running sandbox's files for its supervisor. Passing
//! files that the workload has locked takes a user namespace, which no threaded process can enter.

mod archive;
mod capture;
mod image;
mod layers;
mod restore;
pub(crate) mod wire;

use std::{
    cell::RefCell,
    env,
    fs::File,
    io,
    os::fd::{AsFd, OwnedFd},
    path::Path,
};

use isolate::sys;
use launch::{Cannot, Error, Result, cause};
use nix::{
    sched::{CloneFlags, setns},
    sys::{prctl, signal::Signal},
    unistd::{getppid, write},
};
use rustix::fs::{CWD, Mode, OFlags, RenameFlags, ftruncate, mkdirat, renameat_with};
use serde::Serialize;

use self::{
    archive::{Archive, Listing},
    image::Touched,
    restore::Restoration,
    wire::{
        Bytes, CaptureTask, Captured, Method, Order, Progress, RestoreTask, Root, Slot, Span, Task,
        Tree,
    },
};
use super::workspace::{UPPER, WORK, access, gain_rights};
use crate::{
    helper::Channel,
    tree::{self, Mounts, Walk},
};

/// How much of a path an error quotes.
const MAX_QUOTED: usize = 200;
/// Where a new upper layer is built in the work folder, and the one that it replaced is left.
const ASIDE: &str = "restored";

struct Worker {
    channel: RefCell<Channel>,
    fds: Vec<OwnedFd>,
    layers: Vec<(Bytes, Slot)>,
    /// `/proc/self/fd`, which the sandbox's own `/proc` does not show for this process.
    own_fds: File,
    /// If the task is on an image's root, that, and the image as it was at the launch.
    root: Option<Root>,
    image: Option<OwnedFd>,
}

pub(crate) fn main() -> Result<u8> {
    let supervisor = getppid();
    let (mut channel, order) = wire::WORKER.take_up::<Order>()?;
    let mut worker = Worker {
        fds: std::mem::take(&mut channel.fds),
        channel: channel.into(),
        layers: order.layers,
        own_fds: File::open("/proc/self/fd").cannot("open /proc/self/fd")?,
        root: order.root,
        image: None,
    };
    let applies = matches!(order.task, Task::Apply(..));
    let _helper = match applies.then(access::Helper::start) {
        Some(Err(error)) => return worker.answer::<()>(Err(error)),
        started => started,
    };
    let outlasts = matches!(&order.task, Task::Restore(task) if task.word.is_some());
    let signal = (!outlasts).then_some(Signal::SIGKILL);
    // A change of user clears the signal, so that comes first.
    let settled = worker
        .enter(order.namespaces)
        .and_then(|()| prctl::set_pdeathsig(signal).cannot("follow the supervisor"));
    if getppid() != supervisor {
        return Ok(125);
    }
    if let Err(error) = settled {
        return worker.answer::<()>(Err(error));
    }
    match order.task {
        Task::Capture(task) => worker.answer(worker.capture(&task)),
        Task::Restore(task) => worker.answer(worker.restore(&task)),
        Task::Weigh { archive, listing } => worker.answer(worker.weigh(archive, listing)),
        Task::Diff(task) => worker.answer(worker.diff(&task)),
        Task::Compare => worker.answer(Ok(worker.compare())),
        Task::Pour { from, to } => worker.answer(worker.pour(from, to)),
        Task::Foresee(choice) => worker.answer(worker.foresee(&choice)),
        Task::Apply(choice, verdicts) => worker.answer(worker.apply(&choice, verdicts)),
        Task::Recover => worker.answer(worker.recover()),
        Task::Refresh { places } => worker.answer(places.iter().try_for_each(layers::refresh)),
    }
}

fn quoted(path: &Path) -> String {
    let path = path.as_os_str().as_encoded_bytes();
    let rest = if path.len() > MAX_QUOTED { "…" } else { "" };
    let start = String::from_utf8_lossy(&path[..path.len().min(MAX_QUOTED)]);
    format!("{start:?}{rest}")
}

/// Adds the path to an error.
fn at(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {}", quoted(path), cause(error)))
}

impl Worker {
    fn fd(&self, slot: Slot) -> Result<&OwnedFd> {
        (self.fds.get(slot.0)).ok_or_else(|| Error::setup("the order lacks a descriptor"))
    }

    fn answer<T: Serialize>(&self, result: Result<T>) -> Result<u8> {
        let failed = |error: Error| Progress::Failed(error.kind(), error.to_string());
        let answer = result.map_or_else(failed, Progress::Done);
        let sent = self.channel.borrow().send(&answer, &[], None);
        sent.cannot("answer").map(|()| 0)
    }

    fn ask_to_commit(&self) -> Result<()> {
        let mut channel = self.channel.borrow_mut();
        let asked = channel.send(&Progress::<()>::Prepared, &[], None);
        (asked.and_then(|()| channel.receive(None))).cannot("ask the supervisor")
    }

    /// Becomes the sandbox's user, with capabilities over the files of its users alone. In the
    /// sandbox's mount namespace, the kernel also refuses to remove what a grant is mounted on.
    fn enter(&mut self, namespaces: Option<([Slot; 2], u32)>) -> Result<()> {
        let Some(([user, mount], id)) = namespaces else {
            return gain_rights();
        };
        let entering = "enter the sandbox";
        // Only root may, and only root's groups are more than the sandbox has.
        let _ = sys::privileges::clear_groups();
        if let Some(root) = &self.root {
            // The sandbox's user may not be able to get there.
            env::set_current_dir(root.folder.as_path()).cannot("open the image")?;
        }
        setns(self.fd(user)?, CloneFlags::CLONE_NEWUSER).cannot(entering)?;
        if let Some(root) = &self.root {
            self.image = image::open_image(&root.layers).cannot("open the image")?;
        }
        setns(self.fd(mount)?, CloneFlags::CLONE_NEWNS).cannot(entering)?;
        sys::privileges::become_user(id, id).cannot(entering)
    }

    fn archive(&self, slot: Slot, free: Span) -> Result<Archive> {
        let file = self.fd(slot)?.try_clone().cannot("open the marks")?.into();
        let image = self.image.as_ref().map(OwnedFd::try_clone);
        let image = image.transpose().cannot("open the image")?;
        Ok(Archive { file, free, image })
    }

    fn touched(&self) -> Result<Option<Touched<'_>>> {
        let Some(Root { upper, made, .. }) = &self.root else {
            return Ok(None);
        };
        self.fd(*upper).map(|upper| Some(Touched { upper, made }))
    }

    /// All that a rollback to the listing at `span` has to see to.
    fn wanted(archive: &Archive, span: Span, touched: Option<&Touched>) -> Result<Listing> {
        let mut listing = archive.listing(span).cannot("read the mark")?;
        if let Some(touched) = touched {
            (touched.complete(&mut listing, archive.image.as_ref())).cannot("read the image")?;
        }
        Ok(listing)
    }

    fn weigh(&self, archive: Slot, listing: Span) -> Result<u64> {
        let archive = self.archive(archive, Span::default())?;
        Self::wanted(&archive, listing, self.touched()?.as_ref()).map(|it| image::size(&it))
    }

    /// `layer` is where an upper layer lies in its home.
    fn root(&self, tree: &Tree, layer: &str) -> Result<OwnedFd> {
        if self.root.is_some() {
            return image::bare_root().cannot("open the sandbox's root");
        }
        let (folder, path) = match tree.home {
            Some(home) => (self.fd(home)?.as_fd(), layer.as_ref()),
            None => (CWD, tree.path.as_path()),
        };
        tree::open(folder, path, OFlags::DIRECTORY, Mounts::Cross)
            .cannot(format_args!("open {}", tree.path.as_path().display()))
    }

    fn capture(&self, task: &CaptureTask) -> Result<Option<Vec<Captured>>> {
        let (mut archive, mut all) = (self.archive(task.archive, task.free)?, Vec::new());
        let touched = self.touched()?;
        for (tree, earlier) in &task.trees {
            let (path, root) = (tree.path.as_path().display(), self.root(tree, UPPER)?);
            match capture::capture(
                &mut archive,
                &root,
                *earlier,
                task.has_owners,
                touched.as_ref(),
            ) {
                Err(error) if error.kind() == io::ErrorKind::FileTooLarge => return Ok(None),
                result => all.push(result.cannot(format_args!("copy {path}"))?),
            }
        }
        Ok(Some(all))
    }

    fn restore(&self, task: &RestoreTask) -> Result<Vec<String>> {
        let (trees, method) = (&task.trees, task.method);
        let archive = self.archive(task.archive, Span::default())?;
        let restoring = |tree: &Tree| format!("restore {}", tree.path.as_path().display());
        let aside = format!("{WORK}/{ASIDE}");
        let mut replaced = Vec::new();
        for (tree, _) in trees.iter().filter(|_| method == Method::Replace) {
            if let Some(home) = tree.home.map(|home| self.fd(home)).transpose()? {
                // If an earlier one stays, the next line fails.
                let _ = tree::open_folder(home, WORK).and_then(|work| {
                    let mut walk = Walk::over(work, vec![ASIDE.into()])?;
                    walk.next_name()?;
                    restore::remove(&mut walk, ASIDE.as_ref(), &[])
                });
                mkdirat(home, &aside, Mode::RWXU).cannot(restoring(tree))?;
                replaced.push((tree, home));
            }
        }
        let layer = if replaced.is_empty() { UPPER } else { &aside };
        let roots = trees.iter().map(|(tree, _)| self.root(tree, layer));
        let roots = roots.collect::<Result<Vec<_>>>()?;
        let word = task.word.map(|word| self.fd(word)).transpose()?;
        let set_half_done = |is_so: bool| {
            (word.map_or(Ok(()), |word| ftruncate(word, is_so.into()))).cannot("note the rollback")
        };
        set_half_done(true)?;
        // The trees share one limit, so all are pruned before any is filled.
        let (mut pruned, touched) = (Vec::new(), self.touched()?);
        for ((tree, listing), root) in trees.iter().zip(&roots) {
            let inside = |link: &Bytes| {
                link.as_path()
                    .strip_prefix(tree.path.as_path())
                    .map(Bytes::of)
            };
            let kept: Vec<_> = task.kept.iter().flat_map(inside).collect();
            let listing = Self::wanted(&archive, *listing, touched.as_ref())?;
            let restoration = Restoration::prune(&archive, root, listing, &kept, touched.as_ref());
            pruned.push(restoration.cannot(restoring(tree))?);
        }
        let mut warnings = Vec::new();
        if method == Method::Prune {
            return Ok(warnings);
        }
        // A page counts against the cgroup of whoever wrote it.
        for &entrance in &task.cgroup {
            if let Err(errno) = write(self.fd(entrance)?, b"0") {
                warnings.push(format!(
                    "the restored files don't count against --memory: {}",
                    cause(errno)
                ));
            }
        }
        for ((tree, _), pruned) in trees.iter().zip(pruned) {
            for (path, what) in pruned.fill(&self.own_fds).cannot(restoring(tree))? {
                let path = quoted(&tree.path.as_path().join(path));
                warnings.push(format!("{path} {what}"));
            }
        }
        for (tree, home) in replaced {
            renameat_with(home, &aside, home, UPPER, RenameFlags::EXCHANGE)
                .cannot(restoring(tree))?;
        }
        set_half_done(false).map(|()| warnings)
    }
}
