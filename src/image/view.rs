//! Looks up paths in a stack of layers as an overlay would, without mounting one. The layers are
//! untrusted and the top one may be changing, so the kernel is never left to follow a link.

use std::{
    cell::Cell,
    fs::{File, Metadata},
    io::{self, ErrorKind},
    os::{
        fd::{AsRawFd, BorrowedFd, OwnedFd},
        unix::{
            ffi::OsStringExt,
            fs::{FileTypeExt, MetadataExt},
        },
    },
    path::{Path, PathBuf},
};

use launch::resolver::{self, DeadEnd};
use rustix::{
    fs::{Mode, OFlags, ResolveFlags, fgetxattr, openat2, readlinkat},
    io::Errno,
};

use crate::plain_file;

/// A folder, and the layer's name in it.
type Layer<'a> = (BorrowedFd<'a>, &'a str);

/// What all lookups may cost together, in bytes of paths. Links and depth could make it hours.
const BUDGET: usize = 64 << 20;
const COST_OF_A_CALL: usize = 64;

pub(super) struct View<'a> {
    layers: Vec<Layer<'a>>,
    budget: Cell<usize>,
}

impl<'a> View<'a> {
    /// `layers` go from the top down.
    pub(super) fn new(layers: Vec<Layer<'a>>) -> Self {
        let budget = BUDGET.into();
        Self { layers, budget }
    }

    fn open(&self, (folder, layer): Layer, path: &Path, flags: OFlags) -> Result<OwnedFd, Errno> {
        let cost = COST_OF_A_CALL + path.as_os_str().len();
        (self.budget).set(
            self.budget
                .get()
                .checked_sub(cost)
                .ok_or(Errno::NAMETOOLONG)?,
        );
        let path = Path::new(layer).join(path.strip_prefix("/").unwrap_or(path));
        let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        openat2(
            folder,
            path,
            flags,
            Mode::empty(),
            ResolveFlags::NO_SYMLINKS,
        )
    }

    /// Whether a folder on the way to `path` takes the place of those in lower layers.
    fn hides_lower(&self, layer: Layer, path: &Path) -> io::Result<bool> {
        let mut way = PathBuf::new();
        for name in path.parent().into_iter().flatten().skip(1) {
            way.push(name);
            let folder = match self.open(layer, &way, OFlags::DIRECTORY) {
                Err(Errno::NOENT) => break,
                folder => folder?,
            };
            let mut mark = [0];
            if fgetxattr(folder, c"user.overlay.opaque", &mut mark[..]).is_ok() && mark == *b"y" {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The entry at a path whose folders are real. The caller can't see into a closed folder of
    /// another user, which gives `PermissionDenied`.
    pub(super) fn look(&self, path: &Path) -> io::Result<(File, Metadata)> {
        for (index, &layer) in self.layers.iter().enumerate() {
            let entry = match self.open(layer, path, OFlags::PATH) {
                Err(Errno::NOENT)
                    if index + 1 < self.layers.len() && !self.hides_lower(layer, path)? =>
                {
                    continue;
                }
                Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => break,
                entry => File::from(entry?),
            };
            let found = entry.metadata()?;
            if found.file_type().is_char_device() && found.rdev() == 0 {
                // A whiteout.
                break;
            }
            return Ok((entry, found));
        }
        Err(Errno::NOENT.into())
    }

    pub(super) fn lacks(&self, path: &Path) -> bool {
        self.look(path)
            .is_err_and(|it| it.kind() == ErrorKind::NotFound)
    }

    /// Where `path` leads inside. What is missing, can't be seen or `is_covered` is no link.
    pub(super) fn resolve(
        &self,
        path: &Path,
        is_covered: &dyn Fn(&Path) -> bool,
    ) -> io::Result<PathBuf> {
        let read_link = |entry: &Path, _| match (!is_covered(entry)).then(|| self.look(entry)) {
            Some(Ok((link, found))) if found.is_symlink() => {
                let target = readlinkat(link, c"", [])?.into_bytes();
                Ok(Some(std::ffi::OsString::from_vec(target).into()))
            }
            _ => Ok(None),
        };
        resolver::resolve("/".as_ref(), "/".into(), path, read_link)
            .map_err(|DeadEnd { error, .. }| error)
    }

    /// All of a regular file of at most `limit` bytes.
    pub(super) fn read(&self, path: &Path, limit: u64) -> io::Result<Vec<u8>> {
        let (entry, found) = match self.look(path) {
            Ok(plain) if !plain.1.is_symlink() => plain,
            _ => self.look(&self.resolve(path, &|_| false)?)?,
        };
        if !found.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        if found.len() > limit {
            return Err(ErrorKind::FileTooLarge.into());
        }
        // Without this flag, a lease of the sandbox's would hold us up.
        let flags = OFlags::NONBLOCK | OFlags::CLOEXEC;
        let again = format!("/proc/self/fd/{}", entry.as_raw_fd());
        plain_file::read_from(
            &rustix::fs::open(again, flags, Mode::empty())?.into(),
            found.len(),
        )
    }
}
