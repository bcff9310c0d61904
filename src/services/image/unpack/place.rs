//! The folder that entries are being put in. The kernel resolves every way to it inside the root.

use std::{
    ffi::OsStr,
    io,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
};

use rustix::{
    fs::{self, Mode, OFlags, ResolveFlags, Timespec},
    io::Errno,
};

use super::{ACLS, Budget, remove, times};

/// As many as the kernel follows.
const MAX_LINKS: u32 = 40;

pub(super) struct Place<'a> {
    root: BorrowedFd<'a>,
    current: Option<Current>,
}

struct Current {
    /// `None` once it may lead elsewhere.
    path: Option<PathBuf>,
    folder: OwnedFd,
    /// Put back on leaving, so that no list of folders has to be kept to the end.
    modified: Timespec,
    passes_on: bool,
}

impl<'a> Place<'a> {
    pub(super) fn new(root: BorrowedFd<'a>) -> Self {
        Self {
            root,
            current: None,
        }
    }

    pub(super) fn open(&self, path: &Path) -> io::Result<OwnedFd> {
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let how = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
        loop {
            match fs::openat2(self.root, path, flags, Mode::empty(), how) {
                // Something on the host was renamed while a ".." was followed.
                Err(Errno::AGAIN) => {}
                opened => return Ok(opened?),
            }
        }
    }

    pub(super) fn enter(&mut self, path: &Path) -> io::Result<BorrowedFd<'_>> {
        if self.current.as_ref().and_then(|it| it.path.as_deref()) != Some(path) {
            self.leave()?;
            let folder = self.open(path)?;
            let status = fs::fstat(&folder)?;
            let has_default_acl = fs::fgetxattr(&folder, ACLS[1], &mut [0u8; 0]).is_ok();
            self.current = Some(Current {
                path: Some(path.into()),
                folder,
                modified: Timespec {
                    tv_sec: status.st_mtime,
                    tv_nsec: status.st_mtime_nsec as _,
                },
                passes_on: has_default_acl || status.st_mode & libc::S_ISGID != 0,
            });
        }
        self.folder()
    }

    pub(super) fn leave(&mut self) -> io::Result<()> {
        if let Some(Current {
            folder, modified, ..
        }) = self.current.take()
        {
            let status = fs::fstat(&folder)?;
            // Setting it needlessly would copy the folder up.
            if (status.st_mtime, status.st_mtime_nsec as _) != (modified.tv_sec, modified.tv_nsec) {
                fs::futimens(folder, &times(modified))?;
            }
        }
        Ok(())
    }

    /// Enters `path`, and first makes what is missing on the way, also at the far end of a link.
    pub(super) fn make(&mut self, path: &Path, budget: &mut Budget) -> io::Result<()> {
        let is_missing = |error: &io::Error| error.kind() == io::ErrorKind::NotFound;
        match self.enter(path) {
            Err(error) if is_missing(&error) => {}
            entered => return entered.map(drop),
        }
        let (mut wanted, mut links) = (vec![path.to_owned()], 0);
        while let Some(next) = wanted.pop() {
            let parent = next.parent().ok_or(Errno::NOENT)?;
            let folder = match self.enter(parent) {
                Err(error) if is_missing(&error) => {
                    wanted.extend([next.clone(), parent.into()]);
                    continue;
                }
                entered => entered?,
            };
            let Some(name) = next.file_name() else {
                continue;
            };
            budget.spend(1, 0)?;
            match fs::mkdirat(folder, name, Mode::from_raw_mode(0o755)) {
                Err(Errno::EXIST) => {
                    if let Ok(target) = fs::readlinkat(folder, name, Vec::new()) {
                        links += 1;
                        wanted.push(parent.join(OsStr::from_bytes(target.as_bytes())));
                    }
                }
                made => made?,
            }
            if links > MAX_LINKS {
                return Err(Errno::LOOP.into());
            }
        }
        self.enter(path).map(drop)
    }

    pub(super) fn folder(&self) -> io::Result<BorrowedFd<'_>> {
        Ok(self.current.as_ref().ok_or(Errno::BADF)?.folder.as_fd())
    }

    /// Whether a new entry gets a group or an ACL from the folder.
    pub(super) fn passes_on(&self) -> bool {
        self.current.as_ref().is_some_and(|it| it.passes_on)
    }

    /// To be called after a removal, as the way here may have led through what has gone.
    pub(super) fn doubt(&mut self) {
        if let Some(current) = &mut self.current {
            current.path = None;
        }
    }

    pub(super) fn clear(&mut self, name: &OsStr) -> io::Result<()> {
        self.doubt();
        remove(self.folder()?, name)
    }

    /// Has `create` make the entry `name`, in the place of any that is there.
    pub(super) fn replace<T>(
        &mut self,
        name: &OsStr,
        create: impl Fn(BorrowedFd) -> io::Result<T>,
    ) -> io::Result<T> {
        match create(self.folder()?) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => self.clear(name)?,
            created => return created,
        }
        create(self.folder()?)
    }
}
