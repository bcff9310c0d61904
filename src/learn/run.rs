//! What one sandbox of a log was allowed, and what it used of that.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use launch::{
    Error, Result,
    spec::{Layer, Spec},
};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::{
    requests::{Reached, Requests},
    uses::Uses,
};
use crate::events::{Event, FileUse};

pub(super) struct LoggedRun {
    pub(super) id: String,
    pub(super) options: Map<String, Value>,
    pub(super) cwd: PathBuf,
    pub(super) uses: Uses,
    /// As `--allow-net` takes them.
    pub(super) hosts: BTreeSet<String>,
    pub(super) requests: Requests,
    spec: Spec,
    has_ended: bool,
    /// Why the result may fall short, each as the end of a sentence about the sandbox.
    doubts: BTreeSet<String>,
}

impl LoggedRun {
    pub(super) fn new(
        id: String,
        options: Value,
        cwd: String,
        log: &Path,
        warnings: &mut Vec<String>,
    ) -> Result<Self> {
        let (Ok(mut spec), Value::Object(options)) = (Spec::deserialize(&options), options) else {
            return Err(Error::invalid(format!(
                "the options of sandbox {id} are cut short, or come from a later hutch"
            )));
        };
        for grants in [&mut spec.ro, &mut spec.rw, &mut spec.cow] {
            for gone in grants.extract_if(.., |grant| !grant.path.exists()) {
                warnings.push(format!(
                    "sandbox {id} was granted {}, which is not on this machine and is left out",
                    gone.path.display()
                ));
            }
        }
        if spec.uses(Layer::Namespaces) {
            // The sandbox could not see its own log.
            spec.hide.extend(log.canonicalize());
        }
        Ok(Self {
            id,
            options,
            cwd: cwd.into(),
            uses: Uses::new(&spec)?,
            hosts: BTreeSet::new(),
            requests: Requests::new(&spec),
            spec,
            has_ended: false,
            doubts: BTreeSet::new(),
        })
    }

    pub(super) fn note(&mut self, event: Event) {
        match event {
            Event::Exec { file, .. }
            | Event::Open { file, .. }
            | Event::FileChange { file, .. }
                if !file.path.starts_with('/') =>
            {
                self.keep_whole("has a process whose paths could not be read");
            }
            Event::Exec { file, .. } => paths(&file).for_each(|it| self.uses.execute(it)),
            Event::Open { file, write } => paths(&file).for_each(|it| self.uses.open(it, write)),
            Event::FileChange { file, change } if change == "modify" => {
                paths(&file).for_each(|it| self.uses.open(it, true));
            }
            Event::FileChange { file, change } => self.uses.change_name(&file, &change),
            Event::Connect { host, port, .. } => self.connect(&host, port),
            Event::HttpRequest(it) if it.refused.is_none() && self.requests.note(&it).is_none() => {
                self.doubts.insert(format!(
                    "sent {} a request through an approval or a later grant, which is left out",
                    it.host
                ));
            }
            Event::Grant { kind, target, .. } if kind != "allow_net" => {
                let doubt = format!("was granted {kind} {target} while it ran, which is left out");
                self.doubts.insert(doubt);
            }
            Event::Dropped { kind, .. } => match &*kind {
                "open" | "file_change" | "exec" => self.keep_whole("dropped records of files"),
                "connect" => {
                    let doubt = "dropped records of connections, so hosts may be missing";
                    self.doubts.insert(doubt.into());
                }
                _ => {}
            },
            Event::Exit(_) => self.has_ended = true,
            _ => {}
        }
    }

    fn keep_whole(&mut self, why: &str) {
        if self.uses.keep_whole() {
            self.doubts
                .insert(format!("{why}, so its grants are kept whole"));
        }
    }

    fn connect(&mut self, host: &str, port: u16) {
        let Some(host) = Reached::new(host, port).filter(|it| !self.requests.covers(it)) else {
            return;
        };
        let rule = &host.0;
        if self.spec.allow_net.iter().any(|it| host.is_allowed_by(it)) {
            self.hosts.insert(rule.to_string());
        } else {
            self.doubts.insert(format!(
                "reached {rule} through an approval or a later grant, which is left out"
            ));
        }
    }

    /// Returns the warnings about it.
    pub(super) fn conclude(&mut self) -> Vec<String> {
        if !self.spec.audit_files {
            self.keep_whole("ran without --audit-files and has no opens in the log");
        }
        if !self.spec.uses(Layer::Namespaces) {
            // With no mounts to make it up, the folder must be allowed as it is.
            self.uses.open(&self.cwd, false);
        }
        if !self.spec.preset.is_empty() {
            let doubt = "had a preset, whose env values and etc files are not in the log; copy them \
                         from \"hutch preset show\"";
            self.doubts.insert(doubt.into());
        }
        if !self.has_ended {
            let doubt = "is unfinished in the log, so it may have needed more";
            self.doubts.insert(doubt.into());
        }
        let sentence = |doubt| format!("sandbox {} {doubt}", self.id);
        self.doubts.iter().map(sentence).collect()
    }
}

fn paths(file: &FileUse) -> impl Iterator<Item = &Path> {
    file.target.iter().chain([&file.path]).map(Path::new)
}
