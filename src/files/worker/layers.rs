//! The worker's side of `diff` and `apply`, on layers that an overlay is using.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Seek, Write},
};

use launch::{Cannot, Error, Result};
use nix::sys::statfs::{OVERLAYFS_SUPER_MAGIC, fstatfs};
use rustix::{
    fs::{CWD, OFlags},
    mount::{FsPickFlags, fsconfig_reconfigure, fspick},
};

use super::{
    Worker,
    wire::{Bytes, DiffFormat, Slot},
};
use crate::{
    files::workspace::{
        Layer,
        apply::{self, Applied, Fingerprint, Verdict},
        changes,
        diff::{self, Format, Style},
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

impl Worker {
    fn layers(&self, layers: &[(Bytes, Slot)]) -> Result<Vec<Layer>> {
        let open = |(source, home): &(Bytes, Slot)| {
            let home = self.fd(*home)?.try_clone().cannot("open a layer")?;
            Layer::open(source.as_path(), home)
        };
        layers.iter().map(open).collect()
    }

    pub(super) fn diff(
        &self,
        layers: &[(Bytes, Slot)],
        format: DiffFormat,
        skip_ignored: bool,
        output: Slot,
        spool: Slot,
        max_bytes: u64,
    ) -> Result<Option<Vec<String>>> {
        let format = match format {
            DiffFormat::Json => Format::Json,
            DiffFormat::Patch => Format::Patch,
        };
        let (file, room) = (self.file(spool)?, Some(max_bytes));
        let mut spool = Bounded { file, room };
        let written = diff::write(
            &self.layers(layers)?,
            &[],
            diff::Options {
                format,
                style: Style::of(&self.file(output)?),
                skip_ignored,
                is_changing: false,
            },
            &mut spool,
        );
        spool.room.map(|_| written).transpose()
    }

    /// A layer that can't be compared counts as changed.
    pub(super) fn compare(&self, layers: &[(Bytes, Slot)]) -> Vec<usize> {
        let is_same = |index: usize| {
            let opened = self.layers(&layers[index..=index]);
            (opened.and_then(|opened| changes(&opened[0]))).is_ok_and(|all| all.is_empty())
        };
        (0..layers.len()).filter(|&index| !is_same(index)).collect()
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

    pub(super) fn foresee(
        &self,
        layers: &[(Bytes, Slot)],
        chosen: &[Bytes],
        skip_ignored: bool,
    ) -> Result<Vec<(Bytes, Option<Fingerprint>)>> {
        let chosen: Vec<_> = chosen.iter().map(|path| path.as_path().into()).collect();
        let options = apply::Options {
            skip_ignored,
            mounted: true,
            ..Default::default()
        };
        let foreseen = apply::foresee(&self.layers(layers)?, &chosen, options)?.into_iter();
        Ok((foreseen.map(|(path, fingerprint)| (Bytes::of(&path), fingerprint))).collect())
    }

    /// Looking ahead begins with the recovery.
    pub(super) fn recover(&self, layers: &[(Bytes, Slot)]) -> Result<()> {
        apply::foresee(&self.layers(layers)?, &[], apply::Options::default()).map(drop)
    }

    pub(super) fn apply(
        &self,
        layers: &[(Bytes, Slot)],
        chosen: &[Bytes],
        skip_ignored: bool,
        verdicts: Option<BTreeMap<Bytes, Verdict>>,
    ) -> Result<Applied> {
        let by_path = |(path, verdict): (Bytes, _)| (path.as_path().into(), verdict);
        let verdicts = verdicts.map(|all| all.into_iter().map(by_path).collect());
        let chosen: Vec<_> = chosen.iter().map(|path| path.as_path().into()).collect();
        apply::attempt(
            &self.layers(layers)?,
            &chosen,
            apply::Options {
                verdicts: verdicts.as_ref(),
                skip_ignored,
                mounted: true,
                confirm: Some(&|| self.ask_to_commit()),
            },
        )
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
