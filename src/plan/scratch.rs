//! The scratch space of a sandbox without namespaces: a private folder of the host. The sandbox
//! owns the two folders in it, and never the folder itself, which keeps other users out.

use std::{
    env,
    ffi::CString,
    fs::{self, DirBuilder},
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::fs::DirBuilderExt,
    },
    path::{Path, PathBuf},
};

use nix::{
    fcntl::{AT_FDCWD, OFlag, open},
    sys::stat::Mode,
    unistd::{UnlinkatFlags, unlinkat},
};

use super::step::c_path;
use crate::{
    error::{Cannot, Error, Result, cause},
    sys,
};

pub(crate) struct Scratch {
    pub(super) home: PathBuf,
    pub(super) tmp: PathBuf,
    path: CString,
    folder: OwnedFd,
}

impl Scratch {
    pub(super) fn new(id: &str) -> Result<Self> {
        let refuse = |error| {
            Error::setup(format!(
                "cannot make scratch space in {}: {}; set TMPDIR to a folder that you can write",
                env::temp_dir().display(),
                cause(error)
            ))
        };
        let make = |path: &Path| DirBuilder::new().mode(0o700).create(path).map_err(refuse);
        let base = fs::canonicalize(env::temp_dir())
            .map_err(refuse)?
            .join(format!("hutch-{id}"));
        let path = c_path(&base)?;
        make(&base)?;
        let flags = OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
        let folder = open(&base, flags, Mode::empty()).inspect_err(|_| _ = fs::remove_dir(&base));
        let scratch = Self {
            home: base.join("home"),
            tmp: base.join("tmp"),
            folder: folder.cannot("open the scratch space")?,
            path,
        };
        make(&scratch.home)?;
        make(&scratch.tmp)?;
        Ok(scratch)
    }

    /// It does not allocate, and may be repeated.
    pub(crate) fn remove(&self) {
        let _ = sys::folder::empty(self.folder.as_fd());
        let _ = unlinkat(AT_FDCWD, &*self.path, UnlinkatFlags::RemoveDir);
    }
}

impl AsFd for Scratch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.folder.as_fd()
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        self.remove();
    }
}
