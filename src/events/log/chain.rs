//! One sandbox's chain of records. After a failed write it takes no more, so a log never has a
//! hole that looks like a quiet spell.

use std::{
    path::{Path, PathBuf},
    sync::Mutex,
    time::Instant,
};

use launch::{Cannot, Error, Result, cause, lock, spec::Spec};

use super::{
    file::LogFile,
    flood::{FloodKind, Floods},
    record::{self, Chain},
};
use crate::events::{Event, labels};

pub(crate) struct Log {
    path: PathBuf,
    writer: Mutex<Writer>,
}

struct Writer {
    file: LogFile,
    chain: Chain,
    floods: Floods,
    failure: Option<String>,
}

impl Log {
    #[inline(never)]
    pub(crate) fn open(path: &Path, id: &str, spec: &Spec) -> Result<Self> {
        let writer = Writer {
            file: LogFile::open(path, spec)?,
            // The plan refuses bad labels, and that is to be logged too.
            chain: Chain::new(id, &labels(spec).unwrap_or_default()),
            floods: Floods::default(),
            failure: None,
        };
        Ok(Self {
            path: path.into(),
            writer: writer.into(),
        })
    }

    /// The hash of the last record that was written.
    pub(crate) fn head(&self) -> Option<String> {
        lock(&self.writer).chain.head().map(Into::into)
    }

    pub(crate) fn real_path(&self) -> Result<PathBuf> {
        lock(&self.writer)
            .file
            .real_path()
            .cannot("find the audit log")
    }

    /// An error means that the event is lost, and the sandbox must stop.
    pub(crate) fn record(&self, event: &Event) -> Result<()> {
        let writer = &mut *lock(&self.writer);
        if writer.failure.is_none() {
            writer.failure = writer.record(event).err().map(cause);
        }
        match &writer.failure {
            None => Ok(()),
            Some(why) => Err(Error::setup(format!(
                "stopped, because the audit log {} can't be written: {why}",
                self.path.display()
            ))),
        }
    }
}

impl Writer {
    fn record(&mut self, event: &Event) -> std::io::Result<()> {
        let (kind, now) = (FloodKind::of(event), Instant::now());
        let fields = record::fields(event, kind.is_some())?;
        let bytes = fields.len() + self.chain.overhead();
        let is_admitted = kind.is_none_or(|kind| self.floods.admit(kind, bytes, now));
        for count in self.floods.take_counts(kind.is_none(), now) {
            self.write(&record::fields(&count, false)?)?;
        }
        match is_admitted {
            true => self.write(&fields),
            false => Ok(()),
        }
    }

    fn write(&mut self, fields: &str) -> std::io::Result<()> {
        self.chain.extend(fields, |line| self.file.append(line))
    }
}
