//! The mounts of a running sandbox: reading their table, and changing it through a visitor.

use std::{
    ffi::{CString, OsString},
    fs,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::ffi::OsStringExt,
    },
    path::{Path, PathBuf},
};

use nix::errno::Errno;

use crate::{
    child::{self, Errand, Notice},
    error::{Cannot, Result},
    plan::Tree,
    supervisor::init::{Init, Namespaces, channel_pair},
    sys::{self, fd::Passed},
};

pub(super) struct Mounts {
    namespaces: Namespaces,
    table: PathBuf,
}

/// Where a mount is now. The workload can move one that lies in a folder of its own.
pub(super) struct Location {
    pub(super) path: PathBuf,
    pub(super) has_submounts: bool,
}

impl Mounts {
    pub(super) fn of(init: &Init) -> Result<Self> {
        Ok(Self {
            namespaces: init.namespaces()?,
            table: format!("/proc/{}/mountinfo", init.pid()).into(),
        })
    }

    fn visit(&self, errand: &Errand) -> nix::Result<(u64, Passed)> {
        let (ours, theirs) = channel_pair().map_err(|_| Errno::EMFILE)?;
        let namespaces = [&self.namespaces.user, &self.namespaces.mount].map(AsFd::as_fd);
        let visitor = child::send_visitor(errand, namespaces, theirs.as_fd())?;
        drop(theirs);
        sys::process::reap(Some(visitor.pid), true)?;
        match Notice::receive(ours.as_fd())? {
            Some((Notice::Mounted(id), fds)) => Ok((id, fds)),
            Some((Notice::Failed(failure), _)) => Err(failure.errno),
            _ => Err(Errno::ECHILD),
        }
    }

    /// The sandbox's root, and a writable view of its tmpfs.
    pub(super) fn roots(&self) -> Result<(OwnedFd, OwnedFd)> {
        let roots = self
            .visit(&Errand::Roots)
            .and_then(|(_, [root, writable, ..])| root.zip(writable).ok_or(Errno::EPROTO));
        roots.cannot("reach the sandbox's root")
    }

    pub(super) fn attach(&self, tree: &Tree, target: BorrowedFd) -> nix::Result<u64> {
        self.visit(&Errand::Attach(tree, target)).map(|(id, _)| id)
    }

    pub(super) fn detach(&self, id: u64, path: &Path, lazily: bool) -> nix::Result<()> {
        let c_string =
            |part: Option<&Path>| CString::new(part?.as_os_str().as_encoded_bytes()).ok();
        let parts = c_string(path.parent()).zip(c_string(path.file_name().map(Path::new)));
        let (folder, name) = &parts.ok_or(Errno::EINVAL)?;
        self.visit(&Errand::Detach {
            folder,
            name,
            id,
            lazily,
        })
        .map(drop)
    }

    pub(super) fn locate(&self, id: u64) -> Result<Option<Location>> {
        let table = fs::read(&self.table).cannot("read the sandbox's mounts")?;
        let id = id.to_string().into_bytes();
        let (mut path, mut has_submounts) = (None, false);
        for line in table.split(|&byte| byte == b'\n') {
            if let [own, parent, _, _, point, ..] =
                line.split(|&byte| byte == b' ').collect::<Vec<_>>()[..]
            {
                has_submounts |= parent == id;
                path = path.or_else(|| (own == id).then(|| unescape(point)));
            }
        }
        Ok(path.map(|path| Location {
            path,
            has_submounts,
        }))
    }
}

/// The kernel writes white space and backslashes as three octal digits.
fn unescape(field: &[u8]) -> PathBuf {
    let mut pieces = field.split(|&byte| byte == b'\\');
    let mut bytes = pieces.next().unwrap_or_default().to_vec();
    for (digits, rest) in pieces.filter_map(|piece| piece.split_at_checked(3)) {
        bytes.push(
            digits
                .iter()
                .fold(0u8, |byte, digit| (byte << 3) | (digit & 7)),
        );
        bytes.extend(rest);
    }
    OsString::from_vec(bytes).into()
}
