//! Builds the new entries on the host, under names that nothing else uses yet.

use std::{
    collections::{BTreeSet, HashMap},
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::{Path, PathBuf},
};

use rustix::{
    fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Stat, Uid},
    io::Errno,
};

use super::{
    hazards::Hazards,
    report::PathNote,
    select::{PRIVILEGED, Selection},
    stamp,
};
use crate::{
    files::workspace::{Entry, Layer, UPPER, access, copy, layer::was_copied_up},
    tree::{self, Mounts, identity},
};

/// Up to this many changes are flushed one by one. For more, flushing the file system is faster.
const FEW: usize = 200;
const NARROWED: &str = "other users' access only, as its group or its ACL could not be kept";

pub(super) struct Staging<'a> {
    layer: &'a Layer,
    upper: OwnedFd,
    selection: &'a Selection<'a>,
    hazards: Hazards<'a>,
    /// Whom new entries belong to, if the caller is root and so can give them away.
    owner: Option<(u32, u32)>,
    /// Where the host has each file of the layer that has several names.
    linked: HashMap<(u64, u64), PathBuf>,
    /// Folders whose attributes are still to be set, with their places on the host.
    folders: Vec<(Incoming<'a>, PathBuf)>,
    narrowed: Vec<PathNote>,
}

/// An entry of the layer.
#[derive(Clone, Copy)]
pub(super) struct Incoming<'a> {
    pub(super) path: &'a Path,
    /// As it was judged.
    pub(super) entry: &'a Entry,
    /// No diff shows hard links or extended attributes, so a person has approved neither.
    pub(super) is_approved: bool,
}

pub(super) fn flushes_each(selection: &Selection) -> bool {
    selection.taken.len() <= FEW
}

impl<'a> Staging<'a> {
    pub(super) fn new(
        layer: &'a Layer,
        selection: &'a Selection<'a>,
        has_policy: bool,
    ) -> io::Result<Self> {
        let top = fs::fstat(&layer.lower)?;
        let hazards = Hazards::new(layer, &[], &[]).map_err(io::Error::other)?;
        let changes = selection.taken.iter().chain(&selection.left);
        let changed: BTreeSet<_> = changes.map(|it| it.path.as_path()).collect();
        // A file that only got a second name is no change itself, so the host's gets that name. But
        // writing to that would change a file on which no policy has ruled.
        let mut linked = HashMap::new();
        stamp::survey(layer.home.as_fd(), UPPER.as_ref(), |path, status| {
            if tree::file_type(status) == FileType::RegularFile
                && status.st_nlink > 1
                && status.st_mode & PRIVILEGED == 0
                && !has_policy
                && !changed.contains(path)
                && hazards.at(path, false).is_none()
            {
                linked.insert(identity(status), path.to_owned());
            }
        })?;
        Ok(Self {
            layer,
            upper: tree::open_folder(&layer.home, UPPER)?,
            selection,
            hazards,
            owner: (nix::unistd::geteuid().is_root()).then_some((top.st_uid, top.st_gid)),
            linked,
            folders: Vec::new(),
            narrowed: Vec::new(),
        })
    }

    /// Copies an entry to the host's `place`. A folder is made empty.
    pub(super) fn copy(&mut self, staged: Incoming<'a>, place: &Path) -> io::Result<()> {
        let (path, lower) = (staged.path, self.layer.lower.as_fd());
        let (from, name) = tree::open_parent(self.upper.as_fd(), path)?;
        let (to, new_name) = tree::open_parent(lower, place)?;
        let status = tree::look(&from, name)?.ok_or(Errno::NOENT)?;
        // A live sandbox must not slip in a link where a file or a folder was judged.
        if Entry::read(from.as_fd(), name, &status)?.kind != staged.entry.kind {
            return Err(io::Error::other("it changed meanwhile"));
        }
        let kind = tree::file_type(&status);
        // A second name would be a way round whatever guards the first.
        let is_linked = kind != FileType::Directory
            && status.st_nlink > 1
            && !staged.is_approved
            && self.hazards.at(path, false).is_none();
        if let Some(first) = self.linked.get(&identity(&status)).filter(|_| is_linked) {
            let (folder, first) = tree::open_parent(lower, first)?;
            return Ok(fs::linkat(folder, first, to, new_name, AtFlags::empty())?);
        }
        let (private, flags) = (Mode::RUSR | Mode::WUSR, OFlags::NOFOLLOW | OFlags::CLOEXEC);
        match kind {
            FileType::Directory => {
                self.folders.push((staged, place.into()));
                fs::mkdirat(to, new_name, Mode::RWXU)?;
            }
            FileType::RegularFile => {
                let original = tree::open_file(from, name)?;
                let file = tree::create_file(to, new_name, private)?;
                copy::copy_contents(&original, &file)?;
                self.complete(staged, original.as_fd(), file.as_fd())?;
            }
            FileType::Fifo => {
                fs::mknodat(&to, new_name, FileType::Fifo, private, 0)?;
                let fifo = fs::openat(to, new_name, flags | OFlags::NONBLOCK, Mode::empty())?;
                self.set_attributes(staged, &status, None, fifo.as_fd())?;
            }
            FileType::Symlink => {
                fs::symlinkat(fs::readlinkat(from, name, Vec::new())?, &to, new_name)?;
                let itself = AtFlags::SYMLINK_NOFOLLOW;
                if let Some((user, group)) = self.owner_at(path) {
                    fs::chownat(&to, new_name, Some(user), Some(group), itself)?;
                }
                fs::utimensat(to, new_name, &copy::times(&status), itself)?;
            }
            _ => return Err(io::Error::other("it is a device or a socket")),
        }
        if is_linked {
            self.linked.insert(identity(&status), place.into());
        }
        Ok(())
    }

    /// Comes last, as filling a folder changes its times. Returns what had to be left out.
    pub(super) fn complete_folders(mut self) -> io::Result<Vec<PathNote>> {
        while let Some((staged, place)) = self.folders.pop() {
            let from = tree::open_below(self.upper.as_fd(), staged.path)?;
            let to = tree::open_below(self.layer.lower.as_fd(), &place)?;
            self.complete(staged, from.as_fd(), to.as_fd())?;
        }
        Ok(self.narrowed)
    }

    /// What replaces an entry keeps its owner.
    fn owner_at(&self, path: &Path) -> Option<(Uid, Gid)> {
        let folders = self.owner?;
        let old = tree::status(&self.layer.lower, path);
        let (uid, gid) = old.map_or(folders, |old| (old.st_uid, old.st_gid));
        Some((Uid::from_raw(uid), Gid::from_raw(gid)))
    }

    /// The host's entry that this one was moved from or replaces, if it is of the same kind.
    fn predecessor(&self, path: &Path, status: &Stat) -> io::Result<Option<OwnedFd>> {
        let Some(&(layer, path)) = self.selection.predecessors.get(path) else {
            return Ok(None);
        };
        let flags = OFlags::PATH | OFlags::NOFOLLOW;
        let old = tree::open(&layer.lower, path, flags, Mounts::Cross)?;
        Ok((tree::file_type(&fs::fstat(&old)?) == tree::file_type(status)).then_some(old))
    }

    fn complete(&mut self, staged: Incoming, from: BorrowedFd, to: BorrowedFd) -> io::Result<()> {
        let is_own = |name: &[u8]| {
            !staged.is_approved && name.starts_with(b"user.") && !name.starts_with(b"user.overlay.")
        };
        match tree::copy_attributes(from, to, is_own) {
            Err(error) if error.kind() == io::ErrorKind::Unsupported => {}
            result => result?,
        }
        // A file that was moved and edited has no known predecessor, but has brought its ACL along.
        let copied_up = was_copied_up(from).then_some(from);
        self.set_attributes(staged, &fs::fstat(from)?, copied_up, to)?;
        if flushes_each(self.selection) {
            fs::fsync(to)?;
        }
        Ok(())
    }

    /// With an ACL, the mode's group bits are its mask. Without that ACL, with an inherited one or
    /// with another group, the same bits would let others in.
    fn set_attributes(
        &mut self,
        staged: Incoming,
        status: &Stat,
        copied_up: Option<BorrowedFd>,
        to: BorrowedFd,
    ) -> io::Result<()> {
        let mut mode = match tree::file_type(status) {
            FileType::Directory => staged.entry.mode,
            _ => staged.entry.mode & !PRIVILEGED,
        };
        let old = self.predecessor(staged.path, status)?;
        if let Some(model) = old.as_ref().map(AsFd::as_fd).or(copied_up)
            && let Err(error) = access::copy(model, to)
        {
            let Some(Errno::PERM | Errno::INVAL | Errno::NOTSUP) = Errno::from_io_error(&error)
            else {
                return Err(error);
            };
            let narrow = access::narrow(model, to, mode)?;
            if std::mem::replace(&mut mode, narrow) != narrow {
                (self.narrowed).push(PathNote::new(&self.layer.source, staged.path, NARROWED));
            }
        }
        if let Some((user, group)) = self.owner_at(staged.path) {
            fs::fchown(to, Some(user), old.is_none().then_some(group))?;
        }
        fs::fchmod(to, Mode::from_raw_mode(mode))?;
        Ok(fs::futimens(to, &copy::times(status))?)
    }
}
