//! Asks a sandbox's init for its namespaces and for the ids of its mounts, so that a feature can
//! work in them from outside.

use std::{
    os::fd::{AsFd, OwnedFd},
    path::Path,
    time::Instant,
};

use isolate::{Notice, Request, Step, sys::fd::Passed};
use launch::{
    Cannot, Error, GRACE, Result, readable,
    supervisor::{ENDED, Init, channel_pair},
    wait_for,
};

pub(crate) struct Namespaces {
    pub(crate) user: OwnedFd,
    pub(crate) mount: OwnedFd,
    pub(crate) net: OwnedFd,
}

impl Namespaces {
    /// Waits until the sandbox is set up. If that fails, the main channel tells why.
    pub(crate) fn of(init: &Init) -> Result<Self> {
        match query(init, Request::Namespaces)? {
            Some((Notice::Namespaces, [Some(user), Some(mount), Some(net), ..])) => {
                Ok(Self { user, mount, net })
            }
            Some((Notice::Failed(failure), _)) => {
                Err(failure.errno).cannot("open the sandbox's namespaces")
            }
            _ => Err(Error::setup(ENDED)),
        }
    }

    /// `None` if the set-up has failed.
    pub(crate) fn once_set_up(init: &Init) -> Result<Option<Self>> {
        let has_ended = || wait_for([Some(readable(init.pidfd()))], Some(Instant::now() + GRACE));
        match Self::of(init) {
            Err(_) if has_ended() == Ok([true]) => Ok(None),
            result => result.map(Some),
        }
    }
}

/// Every namespace, the user and pid ones first, and last the sandbox's `/proc`.
pub(crate) fn all(init: &Init) -> Result<[OwnedFd; 8]> {
    match query(init, Request::AllNamespaces)? {
        Some((Notice::Failed(failure), _)) => {
            Err(failure.errno).cannot("open the sandbox's namespaces")
        }
        answer => Vec::from_iter(answer.into_iter().flat_map(|it| it.1).flatten())
            .try_into()
            .map_err(|_| Error::setup(ENDED)),
    }
}

/// The id of the mount that the launch made at `dest`.
pub(crate) fn mount_id(init: &Init, dest: &Path) -> Result<u64> {
    let is_it = |step: &Step| {
        step.action.trees().next().is_some()
            && dest.as_os_str().as_encoded_bytes()[1..] == *step.path.to_bytes()
    };
    let step = init.resources.steps.iter().rposition(is_it);
    let step = step.ok_or_else(|| Error::setup(ENDED))?;
    match query(init, Request::MountId(step))? {
        Some((Notice::Mounted(id), _)) => Ok(id),
        _ => Err(Error::setup(ENDED)),
    }
}

/// Asks over a channel of its own, so that any thread may.
fn query(init: &Init, request: Request) -> Result<Option<(Notice, Passed)>> {
    let (ours, inits_end) = channel_pair()?;
    init.ask(request, &[inits_end.as_fd()])?;
    drop(inits_end);
    Notice::receive(ours.as_fd()).cannot("hear from the sandbox's init")
}
