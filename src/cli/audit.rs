//! `hutch audit`: reads a log as a timeline, or checks its chains.

use std::{
    io::{self, BufWriter, Write},
    path::PathBuf,
};

use jiff::{Timestamp, civil::DateTime, tz::Offset};
use launch::{Cannot, Error, Result, escaped, spec::Span};
use serde_json::json;

use super::{print, print_json, say};
use crate::events::{
    Event,
    log::{
        reader::{Reader, Record},
        timeline,
        verify::{self, Findings, Verdict},
    },
};

#[derive(clap::Subcommand)]
pub(super) enum Job {
    /// Print a log as a timeline, with times in UTC
    Show(Show),
    /// Find an edited, removed or reordered record, or an unfinished log
    #[command(after_help = "Exit status: 0 intact, 1 tampered, 2 unfinished, 125 if hutch failed.")]
    Verify(Verify),
}

#[derive(clap::Args)]
pub(super) struct Show {
    /// Only this sandbox
    #[arg(long, value_name = "ID")]
    sandbox: Option<String>,

    /// Only these events, such as exec,connection
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = event_name)]
    event: Vec<String>,

    /// Only sandboxes with this label
    #[arg(long, value_name = "KEY=VALUE", value_parser = label)]
    label: Vec<(String, String)>,

    /// From this time on: 2026-01-31, 2026-01-31T14:00, or a duration ago such as 10m
    #[arg(long, value_name = "TIME", value_parser = time)]
    since: Option<Timestamp>,

    /// Before this time
    #[arg(long, value_name = "TIME", value_parser = time)]
    until: Option<Timestamp>,

    /// Only what was refused
    #[arg(long)]
    refused: bool,

    /// Print the records themselves, one on each line
    #[arg(long)]
    json: bool,

    /// The log
    file: PathBuf,
}

#[derive(clap::Args)]
pub(super) struct Verify {
    /// A sandbox's last hash, from its report; this also finds a cut or rewritten log
    #[arg(long, value_name = "HASH", value_parser = verify::head)]
    head: Vec<String>,

    /// Check only this sandbox's records
    #[arg(long, value_name = "ID")]
    sandbox: Option<String>,

    /// Print the findings as JSON
    #[arg(long)]
    json: bool,

    /// The log
    file: PathBuf,
}

fn event_name(name: &str) -> Result<String, String> {
    let tried = serde_json::from_value::<Event>(json!({ "event": name }));
    let complaint = tried.err().map(|it| it.to_string()).unwrap_or_default();
    match complaint.split_once("expected one of ") {
        Some((_, names)) => Err(format!("the events are {}", names.replace('`', ""))),
        None => Ok(name.into()),
    }
}

fn label(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("write KEY=VALUE")?;
    Ok((key.into(), value.into()))
}

fn time(text: &str) -> Result<Timestamp, &'static str> {
    let in_utc = || (Offset::UTC.to_timestamp(text.parse::<DateTime>().ok()?)).ok();
    // A bare number could be meant as a year or a Unix time.
    let has_unit = text.ends_with(['s', 'm', 'n', 'h']);
    let span = text.parse::<Span>().ok().filter(|_| has_unit);
    let ago = || Timestamp::now().checked_sub(span?.0).ok();
    (text.parse().ok().or_else(in_utc).or_else(ago))
        .ok_or("write a date such as 2026-01-31, a time such as 2026-01-31T14:00, or 10m or 2h for so long ago")
}

pub(super) fn main(job: Job) -> Result<u8> {
    match job {
        Job::Show(show) => show.print().map(|()| 0),
        Job::Verify(it) => {
            let findings = verify::verify(&it.file, &it.head, it.sandbox.as_deref())?;
            match it.json {
                true => print_json(&findings)?,
                false => print(&describe(&findings))?,
            }
            Ok(match findings.status {
                Verdict::Intact => 0,
                Verdict::Tampered => 1,
                Verdict::Unfinished => 2,
            })
        }
    }
}

fn describe(findings: &Findings) -> String {
    let mut lines = Vec::new();
    for notes in [&findings.tampered, &findings.unfinished] {
        for note in &notes.first {
            let line = note.line.map(|line| format!("line {line}"));
            let sandbox = note.sandbox.as_ref().map(|id| format!("sandbox {id}"));
            let parts = [line, sandbox, Some(note.problem.clone())];
            lines.push(parts.into_iter().flatten().collect::<Vec<_>>().join(": "));
        }
        let rest = notes.count - notes.first.len();
        lines.extend((rest > 0).then(|| format!("and {rest} more")));
    }
    let (records, sandboxes) = (findings.records, findings.sandboxes);
    let read = format!(
        "{records} record{} of {sandboxes} sandbox{}",
        if records == 1 { "" } else { "s" },
        if sandboxes == 1 { "" } else { "es" }
    );
    lines.push(match findings.status {
        Verdict::Intact => format!("intact: {read}"),
        Verdict::Unfinished => format!("unfinished: verified {read}, up to the cut"),
        Verdict::Tampered => format!("tampered: read {read}"),
    });
    lines.into_iter().map(|line| escaped(line) + "\n").collect()
}

impl Show {
    fn print(&self) -> Result<()> {
        let mut reader = Reader::open(&self.file)?;
        let mut output = BufWriter::new(io::stdout().lock());
        let (mut has_records, mut skipped, mut first_skipped) = (false, 0u64, None);
        let mut written = Ok(());
        while written.is_ok()
            && let Some(line) = reader.next_line()?
        {
            let Ok(record) = line.record()? else {
                skipped += 1;
                first_skipped.get_or_insert(line.number);
                continue;
            };
            has_records = true;
            if self.chooses(&record) {
                let text = match self.json {
                    true => escaped(line.bytes),
                    false => timeline::line(&record),
                };
                written = writeln!(output, "{text}");
            }
        }
        match written.and_then(|()| output.flush()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(()),
            result => result.cannot("write to standard output")?,
        }
        match first_skipped {
            None => {}
            Some(_) if !has_records => {
                let file = self.file.display();
                return Err(Error::invalid(format!(
                    "{file} has no audit records; name a file that --audit wrote"
                )));
            }
            Some(first) => say(format_args!(
                "lines that are not whole records were left out: {skipped}, first line {first}; \
                 run \"hutch audit verify\""
            )),
        }
        Ok(())
    }

    fn chooses(&self, record: &Record) -> bool {
        let time = || record.timestamp.parse::<Timestamp>().ok();
        (self.sandbox.as_ref()).is_none_or(|id| *id == record.sandbox)
            && (self.label.iter()).all(|(key, value)| record.labels.get(key) == Some(value))
            && (self.since).is_none_or(|since| time().is_none_or(|time| time >= since))
            && (self.until).is_none_or(|until| time().is_none_or(|time| time < until))
            && (!self.refused || timeline::is_refusal(&record.event))
            && (self.event.is_empty() || self.event.contains(&timeline::name(&record.event)))
    }
}
