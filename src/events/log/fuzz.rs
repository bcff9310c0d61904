//! What must hold for any file that is read as a log.

use std::{
    collections::BTreeMap,
    fs::File,
    io::Write,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
};

use rustix::fs::{MemfdFlags, memfd_create};

use super::{
    reader::Reader,
    record::{self, Chain},
    timeline,
    verify::{Verdict, verify},
};
use crate::{events::Event, learn::learn};

/// Says whether the bytes hold nothing but records.
pub fn audit(bytes: &[u8]) -> bool {
    let (mut file, path) = in_memory();
    file.write_all(bytes).unwrap();
    let Ok(findings) = verify(&path, &[], None) else {
        return false;
    };
    let (mut reader, mut events, mut lines) = (Reader::open(&path).unwrap(), Vec::new(), 0);
    while let Some(line) = reader.next_line().unwrap() {
        lines += 1;
        assert!(findings.status != Verdict::Intact || record::is_sealed(line.bytes));
        if let Ok(record) = line.record().unwrap() {
            assert!(!timeline::line(&record).contains(launch::is_unseen));
            events.push(record.event);
        }
    }
    assert!(findings.status != Verdict::Intact || findings.records == lines);
    check_written(&events);
    events.len() as u64 == lines
}

/// Whatever the events hold, the log that hutch makes of them verifies, and can be learnt from.
fn check_written(events: &[Event]) {
    let mut runs = events.split_inclusive(|event| matches!(event, Event::Exit(_)));
    let events = runs.next().unwrap_or_default();
    let (mut file, path) = in_memory();
    let mut chain = Chain::new("box", &BTreeMap::new());
    for event in events {
        let fields = record::fields(event, true).unwrap();
        chain.extend(&fields, |line| file.write_all(line)).unwrap();
    }
    let heads = Vec::from_iter(chain.head().map(String::from));
    let findings = verify(&path, &heads, None).unwrap();
    assert_eq!(findings.tampered.count, 0);
    assert_eq!(findings.records, events.len() as u64);
    // It may refuse, but not panic.
    let _ = learn(&path, &mut Vec::new());
}

fn in_memory() -> (File, PathBuf) {
    let file = File::from(memfd_create("log", MemfdFlags::CLOEXEC).unwrap());
    let path = Path::new("/proc/self/fd").join(file.as_raw_fd().to_string());
    (file, path)
}
