//! `hutch-services` for a helper that starts while the sandbox runs. By then the sandbox may have
//! changed what its path leads to, as a mount or a link can put it in any writable grant. But the
//! kernel lets nobody write to a program that is running, so such helpers start from one that is.

use std::{
    fs::File,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    path::{Path, PathBuf},
    process::Stdio,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use launch::{Cannot, Error, Result};

use super::{HelperProcess, HelperRole, OWN_PROGRAM, PACKET, find};

pub(crate) const SUBCOMMAND: &str = super::subcommand!("keeper");

/// It answers with its folder in `/proc`, and then does nothing.
const KEEPER: HelperRole = HelperRole {
    name: "helper",
    arguments: &[SUBCOMMAND],
    longest_message: PACKET,
    lingers: false,
};
const PATIENCE: Duration = Duration::from_secs(60);

/// Whether this process is `hutch-services`.
pub(crate) static IS_SERVICES: AtomicBool = AtomicBool::new(false);

/// As [`find`], but in `hutch-services` it is the running program.
fn find_own(named: Option<&Path>, purpose: &str) -> Result<PathBuf> {
    match named.is_none() && IS_SERVICES.load(Relaxed) {
        true => Ok(OWN_PROGRAM.into()),
        false => find(named, purpose),
    }
}

pub(crate) struct LastingProgram {
    pub(crate) path: PathBuf,
    /// Once it has gone, `path` leads nowhere.
    _keeper: Option<(HelperProcess, OwnedFd)>,
}

impl LastingProgram {
    /// As [`find`]. It must come before the first command.
    pub(crate) fn find(named: Option<&Path>, purpose: &str, writes_host: bool) -> Result<Self> {
        let (mut path, mut _keeper) = (find_own(named, purpose)?, None);
        if writes_host && path.as_os_str() != OWN_PROGRAM {
            let mut keeper = KEEPER.start(&path, Stdio::null())?;
            keeper.open::<()>(&(), &[], PATIENCE)?;
            let folder = keeper.channel.fds.pop();
            let folder = folder.ok_or_else(|| Error::setup("cannot hear from a helper"))?;
            path = format!("/proc/self/fd/{}/exe", folder.as_raw_fd()).into();
            _keeper = Some((keeper, folder));
        }
        Ok(Self { path, _keeper })
    }
}

pub(crate) fn main() -> Result<u8> {
    let (mut channel, ()) = KEEPER.take_up()?;
    let folder = File::open("/proc/self").cannot("open /proc/self")?;
    (channel.send(&(), &[folder.as_fd()], None)).cannot("answer the supervisor")?;
    let _ = channel.receive::<()>(None);
    Ok(0)
}
