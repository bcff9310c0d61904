//! Saves the root of a running sandbox as an image. The workload stands still while its changes
//! are packed, and runs again while they are stored.

use std::{
    ffi::OsString,
    io::ErrorKind,
    os::fd::{AsFd, BorrowedFd},
    path::{Path, PathBuf},
    process::{self, Stdio},
    time::Instant,
};

use launch::{Error, Result};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    events::Event,
    git::portable,
    helper::{self, HelperProcess},
    image::{
        commit::{Answer, COMMITTER, Order, Step},
        root::ImageRoot,
    },
    live::{
        Access,
        gate::{TICK, Wanted},
        pause::Work,
    },
};

/// Returns the digest of the new image.
pub(crate) fn commit(access: &Access, name: &str, wanted: Wanted) -> Result<String> {
    let live = access.live();
    live.refuse_in_vm("a commit")?;
    let root =
        live.sandbox.features.image.as_ref().ok_or_else(|| {
            Error::invalid("there is nothing to commit: this sandbox has no --image")
        })?;
    let order = Order {
        caller: process::id(),
        parent: root.stored.digest.clone(),
        ids: root.ids.key(),
        name: name.into(),
    };
    // Only hutch-services serves the control socket.
    let mut committer = COMMITTER.start(helper::OWN_PROGRAM.as_ref(), Stdio::null())?;
    let upper = root.changes.upper()?;
    call::<()>(&mut committer, &order, &[upper.as_fd()], wanted)?;
    Work::begin(access, wanted)?.paused(|pause| {
        let before = access.path_changes();
        let step = Step::Pack(left_out(access, root));
        // An answer that was not waited for would pass for the next attempt's.
        let packed = call::<()>(&mut committer, &step, &[], wanted);
        match access.path_changes() == before {
            true => pause.check().and(packed),
            false => Err(pause.broken_by("the grants")),
        }
    })?;
    let digest: String = call(&mut committer, &Step::Store, &[], wanted)?;
    live.bus().record(|| Event::Commit {
        image: name.into(),
        digest: digest.clone(),
    })?;
    Ok(digest)
}

/// What hutch has made in the root, at the launch and for the grants since.
fn left_out(access: &Access, root: &ImageRoot) -> Vec<OsString> {
    let live = access.live();
    let git_config = live.init().plan.scratch_home.join(portable::OWN_CONFIG);
    let is_kept = root.has_written(&git_config);
    let mut names = [access.grant_names(), live.sandbox.mask_watcher.git_files()].concat();
    names.push(git_config.clone());
    let ways = names.iter().flat_map(|name| name.ancestors());
    let made = ways.filter(|it| root.lacks(it)).map(Path::to_owned);
    (made
        .chain(root.made.iter().cloned())
        .filter(|it| !(is_kept && *it == git_config))
        .map(PathBuf::into_os_string))
    .collect()
}

fn call<T: DeserializeOwned>(
    committer: &mut HelperProcess,
    message: &impl Serialize,
    fds: &[BorrowedFd],
    wanted: Wanted,
) -> Result<T> {
    let is_sent = committer.channel.send(message, fds, None).is_ok();
    loop {
        let deadline = Some(Instant::now() + TICK);
        match committer.channel.receive::<Answer<T>>(deadline) {
            Ok(answer) => return answer.map_err(|(kind, message)| Error::new(kind, message)),
            Err(error) if is_sent && error.kind() == ErrorKind::TimedOut => wanted()?,
            Err(_) => {
                return Err(Error::setup(
                    "the helper that commits images was killed, perhaps for lack of memory",
                ));
            }
        }
    }
}
