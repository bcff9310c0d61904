//! Finds `hutch-relay`. It is a program of its own so that it can have a random load address, which
//! would cost `hutch-services` 70,000 relocations at each start.

use std::{
    fs::{File, Metadata},
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
};

use launch::{Cannot, Error, Result};

use crate::{helper, plain_file::Stamp};

pub(super) const NAME: &str = "hutch-relay";

pub(super) struct RelayProgram {
    pub(super) path: PathBuf,
    /// The copy that `path` leads to, if it is one.
    _copy: Option<File>,
}

/// The program as it was when the sandbox could first write to the host. A mount or a link can put
/// it in any writable grant.
pub(super) struct Sighting(Result<(PathBuf, Stamp)>);

/// It lies beside the `services` program, if the caller has named that.
fn find(services: Option<&Path>) -> Result<PathBuf> {
    match services {
        Some(program) => Ok(program.with_file_name(NAME)),
        None => helper::installed(NAME, "the network"),
    }
}

impl RelayProgram {
    pub(super) fn find(services: Option<&Path>) -> Result<Self> {
        find(services).map(|path| Self { path, _copy: None })
    }

    /// Whether it was installed with us. Another's version is not checked before it has started.
    pub(super) fn is_ours(&self) -> bool {
        let can_run = |file: Metadata| file.is_file() && file.mode() & 0o111 == 0o111;
        helper::beside(NAME).as_ref() == Some(&self.path)
            && self.path.symlink_metadata().is_ok_and(can_run)
    }
}

impl Sighting {
    pub(super) fn now(services: Option<&Path>) -> Self {
        Self(find(services).and_then(|path| {
            let found = path.metadata();
            let stamp = found.cannot(format_args!("find {}", path.display()))?;
            Ok((path, stamp.into()))
        }))
    }

    /// A copy that nobody can change, if the program is still as it was.
    pub(super) fn program(&self) -> Result<RelayProgram> {
        let (path, then) = self.0.as_ref().map_err(Error::clone)?;
        let action = format!("copy {} into memory", path.display());
        let mut file = File::open(path).cannot(&action)?;
        let is_same = |file: &File| file.metadata().is_ok_and(|now| Stamp::from(now) == *then);
        let copy = is_same(&file).then(|| helper::sealed_copy(&mut file));
        match copy.transpose().cannot(&action)? {
            Some(copy) if is_same(&file) => Ok(RelayProgram {
                path: format!("/proc/self/fd/{}", copy.as_raw_fd()).into(),
                _copy: Some(copy),
            }),
            _ => Err(Error::setup(format!(
                "{} has changed since the sandbox could first write to the host, so it is not \
                 started; start a new sandbox",
                path.display()
            ))),
        }
    }
}
