//! The worker's side of `diff` and `apply`, on layers that an overlay is using.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Seek, Write},
    path::PathBuf,
};

use launch::{Cannot, Error, Result};
use nix::sys::statfs::{OVERLAYFS_SUPER_MAGIC, fstatfs};
use rustix::{
    fs::{CWD, OFlags},
    mount::{FsPickFlags, fsconfig_reconfigure, fspick},
};

use super::{
    Worker,
    wire::{Bytes, Choice, DiffTask, Slot},
};
use crate::{
    files::workspace::{
        Layer,
        apply::{self, Applied, Fingerprint, Foreseen, Verdict},
        changes,
        diff::{self, Style},
    },
    tree::{self, Mounts},
};

/// A file that takes only so many bytes.
struct Bounded {
    file: File,
    /// `None` once a write has been refused.
    room: Option<u64>,
}

impl Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.room = (self.room).and_then(|room| room.checked_sub(bytes.len() as u64));
        self.room.ok_or(io::ErrorKind::FileTooLarge)?;
        self.file.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl Choice {
    fn chosen(&self) -> Vec<PathBuf> {
        self.paths.iter().map(|it| it.as_path().into()).collect()
    }

    fn options(&self) -> apply::Options<'static> {
        apply::Options {
            skip_ignored: self.skip_ignored,
            mounted: true,
            ..Default::default()
        }
    }
}

impl Worker {
    fn layer(&self, (source, home): &(Bytes, Slot)) -> Result<Layer> {
        let home = self.fd(*home)?.try_clone().cannot("open a layer")?;
        Layer::open(source.as_path(), home)
    }

    fn layers(&self) -> Result<Vec<Layer>> {
        self.layers.iter().map(|it| self.layer(it)).collect()
    }

    pub(super) fn diff(&self, task: &DiffTask) -> Result<Option<Vec<String>>> {
        let (file, room) = (self.file(task.spool)?, Some(task.max_bytes));
        let mut spool = Bounded { file, room };
        let options = diff::Options {
            format: task.format,
            style: Style::of(&self.file(task.output)?),
            skip_ignored: task.skip_ignored,
            is_changing: false,
        };
        let written = diff::write(&self.layers()?, &[], options, &mut spool);
        spool.room.map(|_| written).transpose()
    }

    /// A layer that can't be compared counts as changed.
    pub(super) fn compare(&self) -> Vec<usize> {
        let is_changed = |&index: &usize| {
            let found = self.layer(&self.layers[index]).and_then(|it| changes(&it));
            !found.is_ok_and(|all| all.is_empty())
        };
        (0..self.layers.len()).filter(is_changed).collect()
    }

    pub(super) fn pour(&self, from: Slot, to: Slot) -> Result<()> {
        let (mut from, mut to) = (self.file(from)?, self.file(to)?);
        match from.rewind().and_then(|()| io::copy(&mut from, &mut to)) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            result => result.map(drop).cannot("write the diff"),
        }
    }

    fn file(&self, slot: Slot) -> Result<File> {
        Ok(self.fd(slot)?.try_clone().cannot("write the diff")?.into())
    }

    pub(super) fn foresee(&self, choice: &Choice) -> Result<Vec<(Bytes, Option<Fingerprint>)>> {
        let foreseen = apply::foresee(&self.layers()?, &choice.chosen(), choice.options())?;
        let by_bytes = |(path, fingerprint): Foreseen| (Bytes::of(&path), fingerprint);
        Ok(foreseen.into_iter().map(by_bytes).collect())
    }

    /// Looking ahead begins with the recovery.
    pub(super) fn recover(&self) -> Result<()> {
        apply::foresee(&self.layers()?, &[], apply::Options::default()).map(drop)
    }

    pub(super) fn apply(
        &self,
        choice: &Choice,
        verdicts: Option<BTreeMap<Bytes, Verdict>>,
    ) -> Result<Applied> {
        let by_path = |(path, verdict): (Bytes, _)| (path.as_path().into(), verdict);
        let verdicts = verdicts.map(|all| all.into_iter().map(by_path).collect());
        let options = apply::Options {
            verdicts: verdicts.as_ref(),
            confirm: Some(&|| self.ask_to_commit()),
            ..choice.options()
        };
        apply::attempt(&self.layers()?, &choice.chosen(), options)
    }
}

/// Reconfiguring a file system drops the names that it has cached, even if nothing is set.
pub(super) fn refresh(place: &Bytes) -> Result<()> {
    let (place, flags) = (place.as_path(), FsPickFlags::FSPICK_EMPTY_PATH);
    let top = tree::open(CWD, place, OFlags::PATH, Mounts::Cross).ok();
    let is_overlay =
        |top: &_| fstatfs(top).is_ok_and(|it| it.filesystem_type() == OVERLAYFS_SUPER_MAGIC);
    let top = top.filter(is_overlay).ok_or_else(|| {
        Error::invalid(format!(
            "a folder above {} was renamed; give that its name back",
            place.display()
        ))
    })?;
    (fspick(top, c"", flags).and_then(fsconfig_reconfigure))
        .cannot(format_args!("refresh {}", place.display()))
}
