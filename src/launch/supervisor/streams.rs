//! Decides how each standard stream reaches the command. A descriptor is a right on the host, so
//! one is handed in only where that is harmless; the others go through a pipe.

use std::{
    fs::{File, Metadata, Permissions},
    io::{self, IsTerminal},
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::{FileTypeExt, MetadataExt, PermissionsExt},
    },
    sync::Arc,
};

use isolate::Rights;
use nix::{
    fcntl::{FcntlArg, OFlag, fcntl},
    sys::statfs::{FsType, fstatfs},
};

use super::{
    init::Init,
    transfer::{Sink, Transfer},
};
use crate::error::{Cannot, Error, Result};

const NAMES: [&str; 3] = ["standard input", "standard output", "standard error"];
const PIPEFS: FsType = FsType(0x5049_5045);

/// Whether Landlock can still be told to let a stream be reopened. init enforces the ruleset once
/// it has its command.
#[derive(Clone, Copy, PartialEq)]
pub enum RulesetState {
    Open,
    Enforced,
}

pub struct Streams {
    pub inside: Vec<File>,
    pub transfers: Vec<Transfer>,
}

impl Streams {
    /// The streams for which `is_own_terminal` holds are a terminal of the sandbox. `sink` takes
    /// each output that goes through a pipe.
    pub fn connect(
        host: [File; 3],
        is_own_terminal: impl Fn(usize) -> bool,
        init: &Init,
        ruleset: RulesetState,
        sink: fn(File) -> Arc<dyn Sink>,
    ) -> Result<Self> {
        let mut streams = Self {
            inside: Vec::new(),
            transfers: Vec::new(),
        };
        let mut piped_output = None;
        for (number, host) in host.into_iter().enumerate() {
            let connecting = format_args!("connect {}", NAMES[number]);
            let metadata = host.metadata().cannot(connecting)?;
            if metadata.is_dir() {
                return Err(Error::invalid(format!(
                    "{} is a folder, which would open a way to the host; grant it with --ro",
                    NAMES[number]
                )));
            }
            let (is_input, file) = (number == 0, (metadata.dev(), metadata.ino()));
            let inside = if piped_output == Some(file) {
                // One pipe for both keeps their lines in order.
                streams.inside[1].try_clone()
            } else if is_own_terminal(number)
                || (can_hand_in(&host, &metadata, is_input, init)
                    && (ruleset == RulesetState::Open || !metadata.is_file()))
            {
                Ok(host)
            } else {
                piped_output = (!is_input).then_some(file);
                streams.pipe(host, is_input, sink)
            };
            let inside = inside.cannot(connecting)?;
            allow_reopening(&inside, is_input, init, ruleset).cannot(connecting)?;
            streams.inside.push(inside);
        }
        Ok(streams)
    }

    fn pipe(
        &mut self,
        host: File,
        is_input: bool,
        sink: fn(File) -> Arc<dyn Sink>,
    ) -> io::Result<File> {
        let (reader, writer) = io::pipe()?;
        let (reader, writer) = (OwnedFd::from(reader).into(), OwnedFd::from(writer).into());
        let (transfer, inside) = match is_input {
            true => (Transfer::Input { host, pipe: writer }, reader),
            false => (
                Transfer::Output {
                    pipe: reader,
                    host: sink(host),
                },
                writer,
            ),
        };
        self.transfers.push(transfer);
        Ok(inside)
    }
}

pub fn is_anonymous_pipe(fd: impl AsFd) -> bool {
    fstatfs(fd).is_ok_and(|fs| fs.filesystem_type() == PIPEFS)
}

fn access_mode(file: &File) -> nix::Result<OFlag> {
    Ok(OFlag::from_bits_truncate(fcntl(file, FcntlArg::F_GETFL)?) & OFlag::O_ACCMODE)
}

fn can_hand_in(host: &File, metadata: &Metadata, is_input: bool, init: &Init) -> bool {
    let kind = metadata.file_type();
    if !is_input && init.resources.enforced.limits.max_output.is_some() {
        return false;
    }
    if kind.is_fifo() && is_anonymous_pipe(host.as_fd()) {
        // Another user's pipe can't be reopened as /dev/stdout. Copying input would read ahead.
        return is_input
            || init.plan.identity.is_stand_in
            || metadata.uid() == init.plan.identity.host_uid;
    }
    if kind.is_char_device() && !host.is_terminal() {
        return true;
    }
    // A socket belongs to the host's network and could be connected anew. An output file could
    // be cut short or read back. An input file stays seekable, if the workload may reopen it.
    let is_read_only = access_mode(host) == Ok(OFlag::O_RDONLY);
    let is_caller = !init.plan.identity.is_stand_in && matches!(init.plan.ids[..], [] | [0, ..]);
    is_input
        && kind.is_file()
        && is_read_only
        // Landlock would not keep a memfd from being reopened for writing.
        && metadata.nlink() > 0
        && (is_caller || metadata.mode() & 0o004 != 0)
}

/// Makes `/dev/stdin` and its kin work. They open the stream's file anew, with a fresh check.
fn allow_reopening(
    stream: &File,
    is_input: bool,
    init: &Init,
    state: RulesetState,
) -> io::Result<()> {
    let metadata = stream.metadata()?;
    if metadata.file_type().is_fifo() {
        // Only a holder of an anonymous pipe can reach it, so this opens it to nobody new.
        let bit = if is_input { 0o044 } else { 0o022 };
        if init.plan.identity.is_stand_in || metadata.uid() == init.plan.identity.host_uid {
            let _ = stream.set_permissions(Permissions::from_mode(metadata.mode() | bit));
        }
        return Ok(());
    }
    let (Some(ruleset), RulesetState::Open) = (&init.resources.ruleset, state) else {
        return Ok(());
    };
    let rights = match access_mode(stream)? {
        OFlag::O_RDONLY => Rights::Read,
        OFlag::O_RDWR => Rights::Operate,
        // Reading is not implied, and the devices that are useful here have rules already.
        _ => return Ok(()),
    };
    match ruleset.allow(stream.as_fd(), false, rights) {
        // Landlock does not govern files without a place, such as a memfd.
        Err(nix::errno::Errno::EBADFD) => Ok(()),
        result => Ok(result?),
    }
}
