//! Checks each sandbox's chain. Only the end of each unfinished chain is kept, and every list is
//! bounded, so no log can use up the memory.

use std::{
    collections::{HashMap, HashSet},
    hash::BuildHasher,
    path::Path,
};

use launch::{Error, Result};
use serde::{Deserialize, Serialize};

use super::{
    reader::{Flaw, Line, Reader},
    record::{self, HASH_DIGITS},
};

const MAX_LISTED: usize = 100;
const MAX_UNFINISHED: usize = 100_000;
/// So many finished sandboxes are remembered, to notice a second chain under the same id.
const MAX_FINISHED: usize = 400_000;
const MAX_ID: usize = 64;

#[derive(Clone, Copy, Default, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Verdict {
    #[default]
    Intact,
    /// All that is there is intact, but a sandbox has no exit record, or a line is torn.
    Unfinished,
    Tampered,
}

/// This is also the JSON of `hutch audit verify`.
#[derive(Default, Serialize)]
pub(crate) struct Findings {
    pub(crate) status: Verdict,
    pub(crate) records: u64,
    pub(crate) sandboxes: u64,
    pub(crate) tampered: Problems,
    pub(crate) unfinished: Problems,
}

#[derive(Default, Serialize)]
pub(crate) struct Problems {
    pub(crate) count: usize,
    pub(crate) first: Vec<Problem>,
}

#[derive(Serialize)]
pub(crate) struct Problem {
    pub(crate) line: Option<u64>,
    pub(crate) sandbox: Option<String>,
    pub(crate) problem: String,
}

impl Problems {
    fn add(&mut self, line: Option<u64>, sandbox: Option<&str>, problem: impl Into<String>) {
        self.count += 1;
        if self.first.len() < MAX_LISTED {
            self.first.push(Problem {
                line,
                sandbox: sandbox.map(Into::into),
                problem: problem.into(),
            });
        }
    }
}

/// The part of a record that chains it, which is the same for every event.
#[derive(Deserialize)]
struct ChainLink {
    sandbox: String,
    seq: u64,
    event: String,
    prev: Option<String>,
    hash: String,
}

/// The last record so far of a sandbox.
struct Tip {
    line: u64,
    seq: u64,
    hash: String,
}

#[derive(Default)]
struct Verifier<'a> {
    only: Option<&'a str>,
    /// The wanted last hashes, and whether each has been seen.
    heads: HashMap<&'a str, bool>,
    open: HashMap<String, Tip>,
    finished: HashSet<u64>,
    findings: Findings,
}

/// Each of `heads` must end a chain. `only` narrows the check to one sandbox.
pub(crate) fn verify(path: &Path, heads: &[String], only: Option<&str>) -> Result<Findings> {
    let mut check = Verifier {
        only,
        heads: heads.iter().map(|head| (&**head, false)).collect(),
        ..Verifier::default()
    };
    let mut reader = Reader::open(path)?;
    while let Some(line) = reader.next_line()? {
        check.line(&line)?;
    }
    Ok(check.conclude())
}

/// Reads a `--head`.
pub(crate) fn head(text: &str) -> Result<String, String> {
    match text.len() == HASH_DIGITS && text.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        true => Ok(text.to_ascii_lowercase()),
        false => Err(format!(
            "a hash is {HASH_DIGITS} hex digits; take audit_head from the sandbox's report"
        )),
    }
}

impl Verifier<'_> {
    fn line(&mut self, line: &Line) -> Result<()> {
        let (at, findings) = (Some(line.number), &mut self.findings);
        let link = match line.parse::<ChainLink>()? {
            Ok(link) if link.sandbox.len() <= MAX_ID && link.hash.len() == HASH_DIGITS => link,
            // If it is the chosen sandbox's, its chain will tell.
            Err(Flaw::Torn) if self.only.is_some() => return Ok(()),
            Err(Flaw::Torn) => {
                findings.unfinished.add(at, None, "the line is cut short");
                return Ok(());
            }
            _ => {
                findings.tampered.add(at, None, "this is no record");
                return Ok(());
            }
        };
        if self.only.is_some_and(|id| id != link.sandbox) {
            return Ok(());
        }
        let problem = match record::is_sealed(line.bytes) {
            true => self.misfit(&link),
            false => Some("the record was edited".into()),
        };
        if let Some(problem) = problem {
            (self.findings.tampered).add(at, Some(&link.sandbox), problem);
        }
        self.advance(link, line.number)
    }

    fn is_finished(&self, id: &str) -> bool {
        self.finished.contains(&self.finished.hasher().hash_one(id))
    }

    /// Why a record does not follow from the one before it.
    fn misfit(&self, link: &ChainLink) -> Option<String> {
        let (tip, seq) = (self.open.get(&link.sandbox), link.seq);
        let (last, hash) = (tip.map_or(0, |it| it.seq), tip.map(|it| &it.hash));
        Some(if self.is_finished(&link.sandbox) {
            format!("record {seq} comes after the exit; it was moved or added")
        } else if seq <= last {
            format!("record {seq} comes after record {last}; it was moved or repeated")
        } else if seq - last == 2 {
            format!("record {} was removed or moved", seq - 1)
        } else if seq - last > 2 {
            format!("records {} to {} were removed or moved", last + 1, seq - 1)
        } else if link.prev.as_ref() != hash {
            format!("record {seq} does not follow from the one before; one of them was rewritten")
        } else if hash.is_some_and(|hash| self.heads.contains_key(&**hash)) {
            format!("record {seq} comes after the head; it was added")
        } else {
            return None;
        })
    }

    fn advance(&mut self, link: ChainLink, line: u64) -> Result<()> {
        self.findings.records += 1;
        if let Some(is_seen) = self.heads.get_mut(&*link.hash) {
            *is_seen = true;
        }
        match self.open.get(&link.sandbox) {
            // Going back would blame the next record too.
            Some(tip) if link.seq <= tip.seq => return Ok(()),
            None if self.is_finished(&link.sandbox) => return Ok(()),
            Some(_) => {}
            None => self.findings.sandboxes += 1,
        }
        let ChainLink {
            sandbox, seq, hash, ..
        } = link;
        if link.event != "exit" {
            self.open.insert(sandbox, Tip { line, seq, hash });
        } else {
            self.open.remove(&sandbox);
            if self.finished.len() < MAX_FINISHED {
                self.finished
                    .insert(self.finished.hasher().hash_one(&*sandbox));
            }
        }
        match self.open.len() {
            ..=MAX_UNFINISHED => Ok(()),
            _ => Err(Error::invalid(format!(
                "by line {line}, over {MAX_UNFINISHED} sandboxes have no exit record; check one at \
                 a time with --sandbox ID"
            ))),
        }
    }

    fn conclude(self) -> Findings {
        let mut findings = self.findings;
        for (head, _) in self.heads.iter().filter(|(_, is_seen)| !**is_seen) {
            let problem = format!("no record has the hash {head}; the log was cut or rewritten");
            findings.tampered.add(None, None, problem);
        }
        let mut open: Vec<_> = self.open.iter().collect();
        open.sort_unstable_by_key(|(_, tip)| tip.line);
        for (id, Tip { line, seq, .. }) in open {
            let problem = format!(
                "no exit follows record {seq}; it still runs, was killed, or the log was cut"
            );
            findings.unfinished.add(Some(*line), Some(id), problem);
        }
        if findings.records == 0 {
            (findings.unfinished).add(None, self.only, "there are no records");
        }
        findings.status = match (findings.tampered.count, findings.unfinished.count) {
            (0, 0) => Verdict::Intact,
            (0, _) => Verdict::Unfinished,
            _ => Verdict::Tampered,
        };
        findings
    }
}
