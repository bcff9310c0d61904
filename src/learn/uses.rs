//! Turns the paths that a sandbox named into the files and folders of its grants that it needs.
//! Links are followed as they are inside, so none of them is ever needed by its own name.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    fs,
    io::ErrorKind,
    os::unix::{ffi::OsStrExt, fs::FileTypeExt},
    path::{Path, PathBuf},
};

use isolate::Cover;
use launch::{Result, plan::Granted, resolver, spec::Spec};

use crate::{events::FileUse, masks, plain_file, view::rebase};

/// The kernel's own limit.
const FIRST_LINE: u64 = 256;

pub(super) struct Uses {
    /// Each after those that contain it.
    pub(super) grants: Vec<Granted>,
    /// The host's paths that the grants masked or kept read-only.
    pub(super) kept_back: Vec<(PathBuf, Cover)>,
    pub(super) hidden: Vec<PathBuf>,
    /// Paths inside, and whether each was written.
    pub(super) needs: BTreeMap<PathBuf, bool>,
    /// The folder that the last rename or link started from.
    origin: Option<PathBuf>,
}

impl Uses {
    pub(super) fn new(spec: &Spec) -> Result<Self> {
        let (grants, kept_back) = masks::kept_back(spec)?;
        let mut uses = Self {
            grants,
            kept_back,
            hidden: Vec::new(),
            needs: BTreeMap::new(),
            origin: None,
        };
        for path in &spec.hide {
            let path = uses.on_host(path).unwrap_or_else(|| path.clone());
            let folder = path.parent().and_then(|it| fs::canonicalize(it).ok());
            let own = folder.zip(path.file_name()).map(|(it, name)| it.join(name));
            uses.hidden
                .extend(own.into_iter().chain(fs::canonicalize(&path)));
        }
        uses.hidden.retain(|path| path.symlink_metadata().is_ok());
        // Nothing in the log tells whether a socket was used, or what a workspace holds.
        for grant in &uses.grants {
            let is_socket = fs::metadata(&grant.source).is_ok_and(|it| it.file_type().is_socket());
            if is_socket || (grant.is_cow && spec.workspace.is_some()) {
                uses.needs.insert(grant.dest.clone(), grant.writable);
            }
        }
        Ok(uses)
    }

    /// Says whether there are any grants.
    pub(super) fn keep_whole(&mut self) -> bool {
        let whole = self.grants.iter().map(|it| (it.dest.clone(), it.writable));
        self.needs.extend(whole);
        !self.grants.is_empty()
    }

    pub(super) fn holder(&self, inside: &Path) -> Option<&Granted> {
        self.grants.iter().rfind(|it| inside.starts_with(&it.dest))
    }

    fn on_host(&self, inside: &Path) -> Option<PathBuf> {
        let grant = self.holder(inside)?;
        rebase(inside, &grant.dest, &grant.source)
    }

    pub(super) fn open(&mut self, path: &Path, write: bool) {
        if let Some(real) = self.follow(path) {
            self.need(&real, write);
        }
    }

    /// The kernel opens a script's interpreter without a call that could be logged.
    pub(super) fn execute(&mut self, path: &Path) {
        let Some(real) = self.follow(path) else {
            return;
        };
        self.need(&real, false);
        if let Some(interpreter) = self.on_host(&real).and_then(|it| interpreter_of(&it)) {
            self.open(&interpreter, false);
        }
    }

    pub(super) fn change_name(&mut self, file: &FileUse, change: &str) {
        let (path, target) = (Path::new(&file.path), file.target.as_deref().map(Path::new));
        let folder = path.parent().and_then(|it| self.follow(it));
        let folder = target.map_or(folder, |it| self.follow(it.parent()?));
        let Some(folder) = folder else { return };
        self.need(&folder, true);
        // A file can only be renamed or linked within one mount.
        if change.ends_with("_from") {
            self.origin = Some(folder);
        } else if let Some(origin) = self.origin.take()
            && let Some(common) = folder.ancestors().find(|it| origin.starts_with(it))
            && let Some(grant) = self.holder(common).map(|it| &it.dest)
            && [&origin, &folder].map(|it| self.holder(it).map(|it| &it.dest)) == [Some(grant); 2]
        {
            self.need(common, true);
        }
    }

    /// The path without the links of the grants. The folder of each such link is needed.
    fn follow(&mut self, path: &Path) -> Option<PathBuf> {
        let read_link = |entry: &Path, _| {
            // The log has `\xff` for a byte that is not UTF-8, and a config can't spell such a
            // name, so its folder stands for it.
            let name = entry.file_name().unwrap_or_default().to_string_lossy();
            let is_absent = |path: PathBuf| path.symlink_metadata().is_err();
            if name.contains(r"\x") && self.on_host(entry).is_some_and(is_absent) {
                return Err(ErrorKind::InvalidFilename.into());
            }
            if let Some(link) = self.on_host(entry).and_then(|it| fs::read_link(it).ok()) {
                self.need(entry.parent().unwrap_or(entry), false);
                return Ok(Some(link));
            }
            let aliased = (self.grants.iter()).find(|it| it.alias.as_deref() == Some(entry));
            Ok(aliased
                .map(|grant| grant.dest.clone())
                .filter(|dest| dest != entry))
        };
        match resolver::resolve(Path::new("/"), PathBuf::new(), path, read_link) {
            Ok(end) => Some(end),
            Err(stop) => (stop.error.kind() == ErrorKind::InvalidFilename).then_some(stop.folder),
        }
    }

    /// `inside` must be free of links.
    fn need(&mut self, inside: &Path, write: bool) {
        let (Some(grant), Some(host)) = (self.holder(inside), self.on_host(inside)) else {
            return;
        };
        let covers = self.kept_back.iter().filter(|(entry, _)| {
            host.starts_with(entry) && entry.starts_with(&grant.source) && *entry != grant.source
        });
        let covers: Vec<_> = covers.map(|(_, cover)| *cover).collect();
        if covers.contains(&Cover::Mask) || self.hidden.iter().any(|it| host.starts_with(it)) {
            return;
        }
        let write = write && grant.writable && (grant.is_cow || covers.is_empty());
        let Some(absent) = host.ancestors().position(Path::exists) else {
            return;
        };
        let place = match (write, absent) {
            // An overlay takes writes as a whole.
            (true, _) if grant.is_cow => Some(&*grant.dest),
            (true, _) | (_, 0) => inside.ancestors().nth(absent),
            // The run made it and removed it, and then its folder is needed anyway.
            _ => None,
        };
        if let Some(place) = place.filter(|it| it.starts_with(&grant.dest)) {
            *self.needs.entry(place.to_owned()).or_default() |= write;
        }
    }
}

fn interpreter_of(script: &Path) -> Option<PathBuf> {
    let script = Some(script).filter(|it| it.is_file())?;
    let start = plain_file::read_start(script, FIRST_LINE).ok()?;
    let line = start.strip_prefix(b"#!")?.trim_ascii_start();
    let word = line.split(u8::is_ascii_whitespace).next()?;
    Some(PathBuf::from(OsStr::from_bytes(word))).filter(|path| path.is_absolute())
}
