//! Plans the `--cow` folders. Each is an overlay on the host's folder, whose changes go to a layer
//! home: in a workspace on disk, or in a part of the scratch space that the workload can't see.

use std::{
    fs::{self, File},
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    path::{Path, PathBuf},
    sync::OnceLock,
};

use isolate::{Action, Home, Overlay, Rights, Tree, sys};
use launch::{
    Cannot, Error, Result, kernel_file,
    plan::{Granted, Layout, c_path},
    spec::Spec,
};
use rustix::{
    fs::{CWD, MemfdFlags, OFlags, fgetxattr, memfd_create, renameat},
    io::Errno,
};

use super::workspace::{self, Staged, UPPER, WORK, Workspace};
use crate::{
    shown::{SHELF, shelf_for},
    tree::{self, Mounts},
    view::overlap,
};

/// What the last overlay left in a layer home's `work`, once it has been moved out of the way.
const SPENT: &str = "spent";

/// One `--cow` folder.
pub(crate) struct Cow {
    /// The real path on the host.
    pub(crate) source: PathBuf,
    pub(crate) dest: PathBuf,
    /// Where it is mounted. That is `dest`, unless `dest` is a link to a shelf.
    pub(crate) place: PathBuf,
    /// Its layer home, unless that lies in scratch space.
    pub(crate) home: Option<PathBuf>,
    /// Whether Landlock would allow a new overlay at `place`. A rule sits on an inode, so that
    /// takes one on a folder above.
    pub(crate) is_swappable: bool,
    /// For a live sandbox's `apply`. A named workspace keeps its own.
    pub(crate) staged: Staged,
}

#[derive(Default)]
pub(crate) struct Cows {
    pub(crate) folders: Vec<Cow>,
    /// Where their changes go, if that is on disk.
    pub(crate) workspace: Option<Workspace>,
    /// Whether their changes outlast the sandbox.
    pub(crate) keeps_changes: bool,
    /// The folder of the layer homes in scratch space, once init has started.
    pub(crate) homes: OnceLock<OwnedFd>,
}

impl Cows {
    /// Checks the `--cow` folders among `grants`, and locks their workspace.
    pub(crate) fn new(
        id: &str,
        spec: &Spec,
        grants: &[Granted],
        policy: Option<&str>,
    ) -> Result<Self> {
        if spec.cow.is_empty() && spec.workspace.is_none() {
            return Ok(Self::default());
        }
        let asked: Vec<_> = grants.iter().filter(|grant| grant.is_cow).collect();
        check_folders(&asked)?;
        let sources: Vec<_> = asked.iter().map(|grant| &*grant.source).collect();
        let workspace = match &spec.workspace {
            Some(name) if sources.is_empty() => {
                return Err(Error::invalid(format!(
                    "--workspace {name} keeps the changes to --cow folders, and none is given; \
                     add --cow DIR (\"hutch workspace list\" shows each workspace's folders)"
                )));
            }
            Some(name) if spec.dry_run => {
                workspace::check_name("workspace", name).map(|()| None)?
            }
            Some(name) => Some(Workspace::for_run(name, &sources)?),
            None if spec.dry_run || scratch_holds_layers() => None,
            None => Some(Workspace::temporary(id, &sources)?),
        };
        if let Some((workspace, policy)) = workspace.as_ref().zip(policy) {
            workspace.note_policy(policy)?;
        }
        let mut folders = Vec::new();
        for grant in asked {
            let home = match (&workspace, &spec.workspace) {
                (Some(kept), _) => Some(ready_home(&kept.home_of(&grant.source))?),
                (None, Some(name)) => Some(workspace::store()?.join(name)),
                (None, None) => None,
            };
            folders.push(Cow {
                source: grant.source.clone(),
                dest: grant.dest.clone(),
                place: grant.dest.clone(),
                home,
                is_swappable: false,
                staged: match spec.workspace.is_none() && spec.is_changeable() {
                    true => Staged::now(&grant.source),
                    false => Staged::default(),
                },
            });
        }
        Ok(Self {
            folders,
            workspace,
            keeps_changes: spec.workspace.is_some(),
            homes: OnceLock::new(),
        })
    }

    /// Whether `new` would make anything on disk.
    pub(crate) fn needs_workspace(spec: &Spec) -> bool {
        spec.workspace.is_some() || !spec.cow.is_empty() && !scratch_holds_layers()
    }

    /// What to make in the hidden part of the scratch space, with its modes.
    pub(crate) fn scratch_folders(&self, grants: &[Granted]) -> Vec<(PathBuf, u32)> {
        let granted = grants.iter().filter(|grant| grant.is_cow);
        let mut folders = Vec::new();
        for (index, (cow, grant)) in self.folders.iter().zip(granted).enumerate() {
            if cow.home.is_none() {
                let home = PathBuf::from(index.to_string());
                folders.extend([
                    (home.clone(), 0o700),
                    (home.join(UPPER), grant.metadata.mode() & 0o7777),
                    (home.join(WORK), 0o700),
                ]);
            }
        }
        folders
    }

    /// Gives each folder a place where its overlay can be replaced, if there is one. `layout` has
    /// no grants yet, and `read_only` are the places of those that the caller named with `--ro`.
    #[inline(never)]
    pub(crate) fn allow_swaps(
        &mut self,
        layout: &mut Layout,
        grants: &[Granted],
        read_only: &[PathBuf],
    ) -> Result<()> {
        let own: Vec<_> = layout.mounts().collect();
        let system = own.iter().filter(|(_, is_scratch)| !is_scratch);
        let system: Vec<_> = (system.map(|(path, _)| &**path))
            .chain(["/etc", "/dev", "/sys", SHELF].map(Path::new))
            .collect();
        for (index, cow) in self.folders.iter_mut().enumerate() {
            let parent = cow.dest.parent().unwrap_or(&cow.dest);
            let outer = || grants.iter().filter(|it| parent.starts_with(&it.dest));
            let mut guarded = (system.iter().copied()).chain(read_only.iter().map(|it| &**it));
            cow.is_swappable = if own.iter().any(|it| it.1 && parent.starts_with(&it.0))
                || outer().any(|it| it.rights() == Rights::Own)
            {
                true
            } else if outer().next().is_some() || system.iter().any(|it| parent.starts_with(it)) {
                false
            } else if !guarded.any(|it| it.starts_with(parent) && !it.starts_with(&cow.dest)) {
                layout.make(parent, Action::Folder(0o755))?;
                layout.allow(parent, Rights::Own)?;
                true
            } else {
                let place = shelf_for(true).join(format!("cow{index}"));
                let place = place.join(cow.dest.file_name().unwrap_or_default());
                let is_shelved = layout.shelve(&cow.dest, &place, true)?;
                if is_shelved {
                    cow.place = place;
                }
                is_shelved
            };
        }
        Ok(())
    }

    /// The overlay for `grant`. `tree` prepares a host folder for mounting.
    pub(crate) fn overlay(
        &self,
        grant: &Granted,
        mut tree: impl FnMut(&Granted) -> Result<Tree>,
    ) -> Result<Overlay> {
        let others = self.folders.iter().take_while(|it| it.dest != grant.dest);
        let index = others.count();
        let home = match (&self.folders[index].home, &self.workspace) {
            (None, _) => Home::Scratch(c_path(index.to_string())?),
            (Some(home), Some(_)) => Home::Disk(tree(&Granted::layer(home)?)?),
            // A dry run has made no home.
            (Some(home), None) => Home::Disk(Tree::folder(c_path(home)?, None)),
        };
        let lower = tree(grant)?;
        Ok(Overlay { lower, home })
    }

    /// The layer home of `folders[index]`. One in scratch space only takes files of the sandbox's
    /// user, and is known once the sandbox has started.
    pub(crate) fn home(&self, index: usize) -> Result<OwnedFd> {
        let cow = &self.folders[index];
        let home = match (&cow.home, self.homes.get()) {
            (Some(home), _) => tree::open_folder(CWD, home),
            (None, Some(homes)) => tree::open_folder(homes, index.to_string()),
            (None, None) => Err(Errno::AGAIN.into()),
        };
        home.cannot(format_args!("open the changes to {}", cow.source.display()))
    }

    pub(crate) fn upper(&self, index: usize) -> Result<OwnedFd> {
        let flags = OFlags::PATH | OFlags::DIRECTORY;
        tree::open(self.home(index)?, UPPER, flags, Mounts::Cross).cannot("open an upper layer")
    }

    /// Removes what earlier overlays left. If that fails, the next launch does it.
    pub(crate) fn sweep(&self) {
        if self.workspace.is_none() {
            return;
        }
        for home in (0..self.folders.len()).flat_map(|index| self.home(index)) {
            let _ = tree::open_folder(home, WORK).and_then(|work| tree::remove_tree(work, SPENT));
        }
    }

    /// The line that says which changes end with the sandbox, if any do.
    pub(crate) fn dropped_changes(&self) -> Option<String> {
        if self.keeps_changes || self.folders.is_empty() {
            return None;
        }
        let is_changed = |index: &usize| self.home(*index).is_ok_and(has_changes);
        self.say_dropped((0..self.folders.len()).filter(is_changed))
    }

    /// That line, for the `--cow` folders with these indexes.
    pub(crate) fn say_dropped(&self, changed: impl IntoIterator<Item = usize>) -> Option<String> {
        let source = |index: usize| self.folders[index].source.to_string_lossy();
        let changed: Vec<_> = changed.into_iter().map(source).collect();
        (!changed.is_empty()).then(|| {
            format!(
                "dropped the changes to {}; to keep them, add --workspace NAME",
                changed.join(" and ")
            )
        })
    }
}

fn has_changes(home: OwnedFd) -> bool {
    let upper = tree::open_folder(home, UPPER);
    let listed = upper.and_then(|upper| tree::list(upper, |_, _, _| false));
    !listed.is_ok_and(|is_empty| is_empty)
}

fn check_folders(asked: &[&Granted]) -> Result<()> {
    let table = kernel_file::read("/proc/self/mountinfo").cannot("read the host's mounts")?;
    for (index, grant) in asked.iter().enumerate() {
        let source = &grant.source;
        let refuse = |why| Err(Error::invalid(format!("--cow {}: {why}", source.display())));
        if !grant.metadata.is_dir() || grant.is_special() {
            return refuse("it is not a plain folder; name the folder that holds it".into());
        }
        let mut earlier = asked[..index].iter();
        if let Some(other) =
            earlier.find(|it| overlap(&it.source, source) || overlap(&it.dest, &grant.dest))
        {
            let other = other.source.display();
            return refuse(format!("it overlaps --cow {other}; drop one of them"));
        }
        let mut points = kernel_file::mounts(&table).map(|entry| entry.point());
        if let Some(inner) = points.find(|it| it.starts_with(source) && it != source) {
            return refuse(format!(
                "a file system is mounted at {}, and an overlay can't span two; name the folders \
                 beside it, or unmount it",
                inner.display()
            ));
        }
    }
    Ok(())
}

/// An overlay marks replaced folders with user attributes.
fn has_user_attributes(file: impl AsFd) -> bool {
    fgetxattr(file, c"user.overlay.opaque", &mut [0u8; 0][..]) != Err(Errno::OPNOTSUPP)
}

/// A tmpfs has user attributes since Linux 6.6, and a memfd is a file in one.
fn scratch_holds_layers() -> bool {
    memfd_create(c"probe", MemfdFlags::CLOEXEC).is_ok_and(has_user_attributes)
}

/// Checks and clears a layer home on disk, and returns its real path.
fn ready_home(home: &Path) -> Result<PathBuf> {
    let action = format!("prepare {}", home.display());
    let work = File::open(home.join(WORK)).cannot(&action)?;
    // The kernel would mount it all the same, and fail at the first removal of a folder.
    if !has_user_attributes(&work) {
        return Err(Error::unsupported(format!(
            "cannot keep --cow changes in {}: its file system has no user attributes; set \
             XDG_STATE_HOME to a folder on ext4, XFS or Btrfs",
            home.display()
        )));
    }
    // The last overlay's mark in `work/work` would make the kernel refuse the next. Removing
    // folders can take milliseconds, so the supervisor does that while init is busy.
    match renameat(&work, c"work", &work, SPENT) {
        Ok(()) | Err(Errno::NOENT) => {}
        Err(_) => sys::folder::empty(work.as_fd()).cannot(&action)?,
    }
    fs::canonicalize(home).cannot(action)
}

/// The folder of the workspaces and of the journals of `apply`, if it exists.
fn real_store() -> Option<PathBuf> {
    let store = workspace::store().ok().filter(|store| store.exists())?;
    fs::canonicalize(store.parent()?).ok()
}

/// Refuses a later grant of `source` that would show any part of the workspaces.
pub(crate) fn refuse_store(source: &Path) -> Result<()> {
    match real_store().filter(|store| overlap(store, source)) {
        Some(store) => Err(would_show(source, &store)),
        None => Ok(()),
    }
}

fn would_show(source: &Path, store: &Path) -> Error {
    Error::invalid(format!(
        "cannot grant {}: hutch keeps its workspaces in {}; grant a folder beside that",
        source.display(),
        store.display()
    ))
}
