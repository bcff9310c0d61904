//! Orders the steps that build the root, and knows what each path lies on, so that a mount point
//! is never created in a host folder.

use std::{
    ffi::{CStr, CString, OsStr},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use isolate::{Action, Overlay, Rights, Step, Tree};
use nix::mount::MsFlags;

use crate::error::{Error, Result};

/// What is hutch's own in a root that is an image.
pub const OWN_FOLDERS: [&str; 4] = ["/dev", "/proc", "/sys", "/.hutch"];

#[derive(Clone, Copy, PartialEq)]
enum Ground {
    /// The root's own tmpfs, which is read-only once sealed.
    Root,
    Scratch,
    /// A writable root that has entries already.
    Image,
    /// A host folder or a kernel file system, where nothing may be created.
    Foreign,
}

impl Ground {
    fn is_scratch(self) -> bool {
        matches!(self, Self::Scratch | Self::Image)
    }
}

#[derive(Default)]
pub struct Layout {
    before_seal: Vec<Step>,
    after_seal: Vec<Step>,
    mounts: Vec<(PathBuf, Ground)>,
    /// The folders, files and links that the steps create.
    made: Vec<PathBuf>,
    links: Vec<PathBuf>,
    /// Links that stand for a mount, each with the mount's real place.
    shelved: Vec<(PathBuf, PathBuf)>,
}

impl Layout {
    /// For a root that is an image. Only a few folders stay those of the tmpfs.
    pub(crate) fn in_image() -> Self {
        let own = OWN_FOLDERS.map(|path| (path.into(), Ground::Root));
        Self {
            mounts: [("/".into(), Ground::Image)]
                .into_iter()
                .chain(own)
                .collect(),
            after_seal: vec![Step {
                path: c".".into(),
                action: Action::Image,
            }],
            ..Self::default()
        }
    }

    /// Makes an entry in the tmpfs, where it hides an image's own.
    pub fn overlie(&mut self, path: &str, action: Action) -> Result<()> {
        self.made.push(path.into());
        step_at(path.as_ref(), action).map(|step| self.before_seal.push(step))
    }

    /// The last mount at or above a path hides the earlier ones.
    fn ground(&self, path: &Path) -> Ground {
        let mut mounts = self.mounts.iter().rev();
        let mount = mounts.find(|(point, _)| is_within(path, point));
        mount.map_or(Ground::Root, |&(_, ground)| ground)
    }

    fn link_above(&self, path: &Path) -> Option<&PathBuf> {
        self.links.iter().find(|link| is_within(path, link))
    }

    pub fn is_scratch(&self, path: &Path) -> bool {
        self.ground(path).is_scratch()
    }

    /// Whether an entry can be made at `path`.
    pub fn is_own(&self, path: &Path) -> bool {
        self.ground(path) != Ground::Foreign
    }

    /// The mounts so far, and whether each is scratch space.
    pub fn mounts(&self) -> impl Iterator<Item = (PathBuf, bool)> {
        self.mounts
            .iter()
            .map(|(path, ground)| (path.clone(), ground.is_scratch()))
    }

    /// How many entries the steps make in `folder`, apart from those that start with a dot.
    pub(crate) fn visible_entries(&self, folder: &Path) -> u64 {
        let is_inside = |made: &&PathBuf| is_within(made, folder) && made.parent() == Some(folder);
        let is_visible = |name: &&OsStr| !name.as_encoded_bytes().starts_with(b".");
        let inside = self.made.iter().filter(is_inside);
        let names = inside.filter_map(|made| made.file_name());
        names.filter(is_visible).count() as u64
    }

    /// Whether `path` lies in the root's own tmpfs, with no mount or link at or above it.
    pub fn can_fill(&self, path: &Path) -> bool {
        self.ground(path) == Ground::Root && self.link_above(path).is_none()
    }

    pub fn is_made(&self, path: &Path) -> bool {
        self.made
            .iter()
            .any(|made| made.as_os_str() == path.as_os_str())
    }

    /// Creates `path` and its parents, unless it exists or would lie in a foreign folder.
    pub fn make(&mut self, path: impl AsRef<Path>, action: Action) -> Result<()> {
        let path = path.as_ref();
        if path.as_os_str() == "/" || self.is_made(path) {
            return Ok(());
        }
        let (Some(parent), ground @ (Ground::Root | Ground::Scratch | Ground::Image)) =
            (path.parent(), self.ground(path))
        else {
            return Ok(());
        };
        self.make(parent, Action::Folder(0o755))?;
        self.made.push(path.into());
        if matches!(action, Action::Link(_)) {
            self.links.push(path.into());
        }
        let (steps, action) = match ground {
            Ground::Root => (&mut self.before_seal, action),
            Ground::Image => (&mut self.after_seal, Action::Ensure(action.into())),
            _ => (&mut self.after_seal, action),
        };
        steps.push(step_at(path, action)?);
        Ok(())
    }

    pub fn link(&mut self, path: impl AsRef<Path>, target: impl AsRef<Path>) -> Result<()> {
        self.make(path, Action::Link(c_path(target)?))
    }

    fn mount_point(&mut self, path: &Path, is_folder: bool, ground: Ground) -> Result<()> {
        let placeholder = match is_folder {
            true => Action::Folder(0o755),
            false => Action::Placeholder,
        };
        self.make(path, placeholder)?;
        self.mounts.push((path.into(), ground));
        Ok(())
    }

    fn on_shelf(&self, path: &Path) -> Option<PathBuf> {
        self.shelved.iter().find_map(|(link, place)| {
            let below = path.strip_prefix(link).ok()?;
            Some(place.iter().chain(below).collect())
        })
    }

    /// Where a mount at `dest` really goes.
    pub fn place_of(&self, dest: &Path) -> PathBuf {
        self.on_shelf(dest).unwrap_or_else(|| dest.into())
    }

    /// A folder at or above `place` whose Landlock rule lets files be read.
    pub fn rule_above(&self, place: &Path) -> Option<PathBuf> {
        let gives_reading = |step: &&Step| match step.action {
            Action::Allow { rights, .. } => rights != Rights::List,
            _ => false,
        };
        (self.after_seal.iter().rev().filter(gives_reading))
            .map(|step| Path::new("/").join(OsStr::from_bytes(step.path.to_bytes())))
            .find(|ruled| place.starts_with(ruled))
    }

    /// A step on an entry that exists already.
    pub fn then(&mut self, path: &Path, action: Action) -> Result<()> {
        let step = step_at(self.on_shelf(path).as_deref().unwrap_or(path), action)?;
        self.after_seal.push(step);
        Ok(())
    }

    /// Links `dest` to `place`, where all that is mounted at or below `dest` then goes. It says
    /// whether that name was free.
    pub fn shelve(&mut self, dest: &Path, place: &Path, is_folder: bool) -> Result<bool> {
        if self.is_made(dest) || self.link_above(dest).is_some() {
            return Ok(false);
        }
        self.link(dest, place)?;
        self.mount_point(place, is_folder, Ground::Foreign)?;
        self.mounts.push((dest.into(), Ground::Foreign));
        self.shelved.push((dest.into(), place.into()));
        Ok(true)
    }

    /// Shows a part of the host's system read-only.
    pub fn system(&mut self, source: &Path, path: &Path, is_folder: bool) -> Result<()> {
        self.mount_point(path, is_folder, Ground::Foreign)?;
        self.before_seal
            .push(step_at(path, Action::Bind(c_path(source)?))?);
        Ok(())
    }

    /// Shows one of the host's devices. It comes after the seal, which switches devices off.
    pub fn device(&mut self, source: &Path, path: &str) -> Result<()> {
        self.mount_point(path.as_ref(), false, Ground::Foreign)?;
        self.then(path.as_ref(), Action::Bind(c_path(source)?))
    }

    pub(crate) fn kernel(
        &mut self,
        path: &str,
        kind: &'static CStr,
        flags: MsFlags,
        options: &CStr,
    ) -> Result<()> {
        self.mount_point(path.as_ref(), true, Ground::Foreign)?;
        let mount = Action::Mount {
            kind,
            flags,
            options: options.into(),
        };
        self.then(path.as_ref(), mount)
    }

    /// Spreads one tmpfs over `folders`, so that they share its size limit. It is mounted on the
    /// last of them, whose own share then covers it, and with it the layer `homes`.
    pub(crate) fn scratch(
        &mut self,
        folders: &[(&Path, u32)],
        homes: &[(PathBuf, u32)],
        options: &str,
    ) -> Result<()> {
        let Some(&(base, _)) = folders.last() else {
            return Ok(());
        };
        let mount = Action::Mount {
            kind: c"tmpfs",
            flags: MsFlags::MS_NOSUID | MsFlags::MS_NODEV,
            options: c_path(options)?,
        };
        self.then(base, mount)?;
        if !homes.is_empty() {
            let top = base.join("homes");
            self.then(&top, Action::Folder(0o700))?;
            for (path, mode) in homes {
                self.then(&top.join(path), Action::Folder(*mode))?;
            }
            self.then(&top, Action::HoldHomes)?;
        }
        for (index, &(path, mode)) in folders.iter().enumerate() {
            let share = step_at(&base.join(index.to_string()), Action::Folder(mode))?;
            let source = share.path.clone();
            self.after_seal.push(share);
            self.mount_point(path, true, Ground::Scratch)?;
            self.then(path, Action::Bind(source))?;
            self.allow(path, Rights::Own)?;
        }
        Ok(())
    }

    /// Mounts a host folder that serves as scratch space. It is not empty, so the caller must take
    /// over the steps that make entries in it: init would follow the links there.
    pub fn keep(&mut self, path: &Path, tree: Tree) -> Result<()> {
        self.mount_point(path, true, Ground::Scratch)?;
        self.then(path, Action::Grant(tree))?;
        self.allow(path, Rights::Own)
    }

    pub fn allow(&mut self, folder: impl AsRef<Path>, rights: Rights) -> Result<()> {
        self.allow_entry(folder.as_ref(), true, rights)
    }

    pub fn allow_entry(&mut self, path: &Path, is_folder: bool, rights: Rights) -> Result<()> {
        self.then(path, Action::Allow { rights, is_folder })
    }

    /// Mounts a granted tree. Outer grants must come before those inside them.
    pub(crate) fn grant(&mut self, dest: &Path, tree: Tree, rights: Rights) -> Result<()> {
        self.show(dest, tree.is_folder, Action::Grant(tree), rights)
    }

    pub fn overlay(&mut self, dest: &Path, overlay: Overlay) -> Result<()> {
        self.show(dest, true, Action::Overlay(overlay), Rights::Own)
    }

    fn show(&mut self, dest: &Path, is_folder: bool, mount: Action, rights: Rights) -> Result<()> {
        let link = self.link_above(dest);
        if let Some(link) = link.filter(|_| self.ground(dest) != Ground::Foreign) {
            return Err(Error::invalid(format!(
                "cannot mount at {}: {} is a link inside the sandbox; name its target as DEST",
                dest.display(),
                link.display()
            )));
        }
        self.mount_point(dest, is_folder, Ground::Foreign)?;
        self.then(dest, mount)?;
        match rights {
            // The root's rule gives that.
            Rights::List => Ok(()),
            _ => self.then(dest, Action::Allow { rights, is_folder }),
        }
    }

    /// Lets a grant be reached by the name that the caller used, where that name is still free.
    pub fn alias(&mut self, alias: Option<&Path>, dest: &Path) -> Result<()> {
        match alias {
            Some(alias) if self.link_above(alias).is_none() => self.link(alias, dest),
            _ => Ok(()),
        }
    }

    pub(crate) fn into_steps(mut self) -> Vec<Step> {
        self.before_seal.push(Step {
            path: c".".into(),
            action: Action::Seal,
        });
        self.before_seal.append(&mut self.after_seal);
        self.before_seal
    }
}

/// `Path::starts_with` for normalised paths, several times faster: a launch asks this a lot.
fn is_within(path: &Path, folder: &Path) -> bool {
    let path = path.as_os_str().as_encoded_bytes();
    let rest = path.strip_prefix(folder.as_os_str().as_encoded_bytes());
    // The second case is the root.
    rest.is_some_and(|rest| {
        matches!(rest.first(), None | Some(b'/')) || rest.len() + 1 == path.len()
    })
}

pub fn c_path(path: impl AsRef<Path>) -> Result<CString> {
    let path = path.as_ref();
    CString::new(path.as_os_str().as_bytes())
        .map_err(|_| Error::invalid(format!("the path {path:?} holds a zero byte")))
}

/// `path` is absolute, as the sandbox spells it.
pub fn step_at(path: &Path, action: Action) -> Result<Step> {
    let path = match path.as_os_str().as_bytes() {
        b"/" => c".".into(),
        [b'/', below @ ..] | below => c_path(OsStr::from_bytes(below))?,
    };
    Ok(Step { path, action })
}
