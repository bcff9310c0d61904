//! Reads a log line by line in bounded memory. The file may be cut, damaged or forged.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::{Path, PathBuf},
};

use launch::{Error, Result, cause};
use serde::Deserialize;

use super::record::{self, OPENING, VERSION};
use crate::events::Event;

/// More than the longest line that hutch writes.
const MAX_LINE: usize = 4 << 20;
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

#[derive(Deserialize)]
pub(crate) struct Record {
    pub(crate) timestamp: String,
    pub(crate) sandbox: String,
    pub(crate) labels: BTreeMap<String, String>,
    /// The fields that were too long, and are not whole.
    #[serde(default)]
    pub(crate) cut: Vec<String>,
    #[serde(flatten)]
    pub(crate) event: Event,
}

/// Why a line is no record.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Flaw {
    /// It is the start of one, as a crash or a full disk leaves it.
    Torn,
    Foreign,
}

pub(crate) struct Line<'a> {
    /// From 1.
    pub(crate) number: u64,
    /// Without the line break. Of an overlong line, only the start.
    pub(crate) bytes: &'a [u8],
}

pub(crate) struct Reader {
    path: PathBuf,
    input: BufReader<File>,
    line: Vec<u8>,
    number: u64,
}

impl Reader {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).map_err(|error| unreadable(path, error))?;
        Ok(Self {
            path: path.into(),
            input: BufReader::with_capacity(64 << 10, file),
            line: Vec::new(),
            number: 0,
        })
    }

    /// The next line that is not empty. A byte-order mark and carriage returns are dropped.
    pub(crate) fn next_line(&mut self) -> Result<Option<Line<'_>>> {
        while self.fill().map_err(|error| unreadable(&self.path, error))? {
            self.number += 1;
            if self.number == 1 && matches!(self.line[..], [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) {
                return Err(Error::invalid(format!(
                    "{} was saved as UTF-16; convert it back with iconv -f UTF-16 -t UTF-8",
                    self.path.display()
                )));
            }
            if self.line.starts_with(BYTE_ORDER_MARK) {
                self.line.drain(..BYTE_ORDER_MARK.len());
            }
            while self.line.pop_if(|last| b"\r\n".contains(last)).is_some() {}
            if !self.line.is_empty() {
                return Ok(Some(Line {
                    number: self.number,
                    bytes: &self.line,
                }));
            }
        }
        Ok(None)
    }

    fn fill(&mut self) -> io::Result<bool> {
        self.line.clear();
        let length =
            (self.input.by_ref().take(MAX_LINE as u64)).read_until(b'\n', &mut self.line)?;
        if length == MAX_LINE && !self.line.ends_with(b"\n") {
            if !self.input.get_ref().metadata()?.is_file() {
                return Err(io::Error::other("a line is longer than any record"));
            }
            self.input.skip_until(b'\n')?;
        }
        Ok(length > 0)
    }
}

fn unreadable(path: &Path, error: io::Error) -> Error {
    let path = path.display();
    Error::invalid(format!(
        "cannot read the audit log {path}: {}",
        cause(error)
    ))
}

impl Line<'_> {
    /// The outer error is for a log of a later format.
    pub(crate) fn record(&self) -> Result<Result<Record, Flaw>> {
        self.parse()
    }

    pub(super) fn parse<T: for<'a> Deserialize<'a>>(&self) -> Result<Result<T, Flaw>> {
        let version = self.bytes.strip_prefix(OPENING.as_bytes());
        let version = version.and_then(|rest| rest.split(|&byte| byte == b',').next());
        let version = version.and_then(|digits| str::from_utf8(digits).ok()?.parse::<u32>().ok());
        if let Some(version) = version.filter(|&it| it > VERSION && record::is_sealed(self.bytes)) {
            return Err(Error::invalid(format!(
                "line {} has version {version}, and this hutch reads version {VERSION}; upgrade hutch",
                self.number
            )));
        }
        Ok(serde_json::from_slice(self.bytes).map_err(|_| self.flaw()))
    }

    fn flaw(&self) -> Flaw {
        // A power cut can leave zeros in place of what had not reached the disk.
        let written = self.bytes.iter().rposition(|&byte| byte != 0);
        let written = &self.bytes[..written.map_or(0, |last| last + 1)];
        let opening = OPENING.as_bytes();
        let is_torn = self.bytes.len() < MAX_LINE
            && (written.starts_with(opening) || opening.starts_with(written))
            && serde_json::from_slice::<serde::de::IgnoredAny>(written)
                .is_err_and(|it| it.is_eof());
        if is_torn { Flaw::Torn } else { Flaw::Foreign }
    }
}
