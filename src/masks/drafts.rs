//! Lets git inside write a repository's config, and saves only which branch tracks which.
//!
//! git replaces the file, which a cover rules out, but it follows a link first. So the cover is a
//! link to a draft beside the config, which git on the host never reads. The link is relative, so
//! that a copy of the folder is still a repository.

use std::{
    collections::{HashMap, HashSet},
    fs::{File, Metadata, Permissions},
    io,
    os::{
        fd::OwnedFd,
        unix::fs::{FileExt, MetadataExt, PermissionsExt, fchown},
    },
    path::{Path, PathBuf},
    process,
};

use isolate::{Cover, StandIn, sys};
use launch::{plan::Granted, quoted};
use nix::{
    errno::Errno,
    fcntl::{OFlag, openat, renameat},
    sys::{signal::kill, stat::Mode},
    unistd::{Pid, UnlinkatFlags, unlinkat},
};

use super::{Guard, Guards, Role, grants::outermost_first, is_granted, is_written};
use crate::{
    git::{
        config::{self, MAX_BYTES, Setting},
        settings::without_logins,
    },
    plain_file::{self, FileId, Stamp},
    tree,
};

pub(super) const DRAFTED: &str = "git's config, of which only tracking is saved";
const CONFIG: &str = "config";
pub(super) const PREFIX: &str = "config.hutch-";
/// The configs of any further repositories are read-only.
const MAX_DRAFTS: usize = 32;

/// By the folder of each.
#[derive(Default)]
pub(crate) struct Drafts(HashMap<FileId, Draft>);

struct Draft {
    folder: OwnedFd,
    config: PathBuf,
    name: String,
    /// The host's settings without their logins, as the draft last had them.
    base: Vec<Setting>,
    /// The config and the draft, when the two last agreed.
    texts: [Option<Vec<u8>>; 2],
    /// The changes that only hold inside, and whether the caller has heard of them.
    unsaved: (Vec<Setting>, bool),
}

/// git's own way to have a file to itself.
struct Lock<'a> {
    folder: &'a OwnedFd,
    name: String,
    file: File,
}

impl Drafts {
    /// Turns the covers on the host's configs `within` some of the `grants` into links. A config
    /// that gets no draft stays read-only.
    pub(crate) fn adopt(&mut self, guards: &mut Guards, grants: &[Granted], within: &[Granted]) {
        let is_config = |it: &&Guard| {
            it.role.is_own_config()
                && it.origin == it.entry
                && it.entry.ends_with(CONFIG)
                && is_granted(&it.entry, within)
                && !grants.iter().any(|grant| grant.source == it.entry)
        };
        let configs = guards.found.iter().filter(is_config);
        for config in outermost_first(configs) {
            let Some(draft) = self.draft_of(&config) else {
                continue;
            };
            let stand_in = StandIn {
                contents: draft.name.clone().into(),
                mode: libc::S_IFLNK | 0o777,
                ..StandIn::default()
            };
            let masks = guards.found.iter_mut().filter(|it| it.cover == Cover::Mask);
            let logins = masks.filter(|it| it.entry == config && !it.stand_in.is_closed());
            logins.for_each(|it| it.stand_in = stand_in.clone());
            guards.found.push(Guard {
                stand_in,
                ..Guard::new(&config, Cover::Mask, Role::Fixed, DRAFTED)
            });
        }
    }

    fn draft_of(&mut self, config: &Path) -> Option<&Draft> {
        let folder = config.parent()?;
        let id = Stamp::of(folder).ok()?.id;
        if !self.0.contains_key(&id) && self.0.len() < MAX_DRAFTS {
            let unique = u32::from_ne_bytes(sys::random().ok()?);
            let mut draft = Draft {
                folder: plain_file::open_with(folder, OFlag::O_DIRECTORY).ok()?,
                config: config.into(),
                name: format!("{PREFIX}{}-{unique:08x}", process::id()),
                base: Vec::new(),
                texts: [None, None],
                unsaved: (Vec::new(), true),
            };
            draft.sweep();
            draft.merge().ok()?;
            self.0.insert(id, draft);
        }
        self.0.get(&id)
    }

    /// Carries changes both ways. Once a command `has_ended`, it says what was not saved.
    pub(crate) fn merge(&mut self, grants: &[Granted], has_ended: bool, notes: &mut Vec<String>) {
        self.0.retain(|_, draft| {
            // git may hold a lock just now. The next scan tries again.
            let failure = draft.merge().err().filter(|_| has_ended);
            let config = quoted(&draft.config);
            notes.extend(failure.map(|it| format!("cannot save git's settings in {config}: {it}")));
            if let ([first, rest @ ..], is_told @ false) = (&*draft.unsaved.0, &mut draft.unsaved.1)
                && has_ended
            {
                *is_told = true;
                notes.push(format!(
                    "the change to {}.{}{} only holds in this sandbox; to save such settings, add --rw {config}",
                    first.section,
                    first.key,
                    if rest.is_empty() { "" } else { " and more" }
                ));
            }
            is_written(&draft.config, grants)
        });
    }
}

/// Those of `these` that are not among `those`.
fn without(these: &[Setting], those: &[Setting]) -> Vec<Setting> {
    let those: HashSet<_> = those.iter().collect();
    let others = these.iter().filter(|it| !those.contains(it));
    others.cloned().collect()
}

/// A branch's remote may also be a URL, and then the host's next push would go there.
fn is_tracking(setting: &Setting, hosts: &[Setting]) -> bool {
    let is_remote = |it: &Setting| {
        it.section == "remote" && it.subsection.is_some() && it.subsection == setting.value
    };
    match (&*setting.section, &*setting.key) {
        _ if setting.subsection.is_none() => false,
        ("branch", "remote" | "pushremote") => {
            setting.value.as_deref() == Some(b".") || hosts.iter().any(is_remote)
        }
        ("branch", "merge" | "rebase" | "description") => true,
        ("branch", "vscode-merge-base" | "gh-merge-base") => true,
        _ => false,
    }
}

impl Draft {
    fn open(&self, name: &str, access: OFlag) -> io::Result<(File, Vec<u8>)> {
        let flags = access | OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK | OFlag::O_CLOEXEC;
        let file = File::from(openat(&self.folder, name, flags, Mode::empty())?);
        let metadata = file.metadata()?;
        if !metadata.is_file() || metadata.len() > MAX_BYTES {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let text = plain_file::read_from(&file, metadata.len())?;
        Ok((file, text))
    }

    /// Removes the drafts of supervisors that were killed. A draft that goes too soon is made
    /// again.
    fn sweep(&self) {
        let mut left = 256;
        let _ = tree::list(&self.folder, |name, _, _| {
            let rest = name.to_str().and_then(|it| it.strip_prefix(PREFIX));
            let pid = rest.and_then(|it| it.split_once('-')?.0.parse().ok());
            if pid.is_some_and(|pid| kill(Pid::from_raw(pid), None) == Err(Errno::ESRCH)) {
                let _ = unlinkat(&self.folder, name, UnlinkatFlags::NoRemoveDir);
            }
            left -= 1;
            left > 0
        });
    }

    fn read(&self, name: &str) -> Option<Vec<u8>> {
        self.open(name, OFlag::O_RDONLY).ok().map(|it| it.1)
    }

    fn merge(&mut self) -> io::Result<()> {
        let is_first = self.texts[0].is_none();
        if self.texts[1].is_some() && self.texts == [CONFIG, &self.name].map(|it| self.read(it)) {
            return Ok(());
        }
        let parse = |text: &[u8]| config::parse(text).ok_or(io::ErrorKind::InvalidData);
        let mut draft = self.read(&self.name);
        let drafted = draft.as_deref().and_then(config::parse);
        let now = drafted.as_ref().unwrap_or(&self.base);
        let (added, removed) = (without(now, &self.base), without(&self.base, now));
        let (mut file, mut text) = self.open(CONFIG, OFlag::O_RDONLY)?;
        let hosts = parse(&text)?;
        let (saved, mut added): (Vec<_>, Vec<_>) =
            added.into_iter().partition(|it| is_tracking(it, &hosts));
        let (dropped, removed): (Vec<_>, Vec<_>) =
            removed.into_iter().partition(|it| is_tracking(it, &hosts));
        if !(saved.is_empty() && dropped.is_empty()) {
            let _hosts = Lock::take(&self.folder, CONFIG)?;
            (file, text) = self.open(CONFIG, OFlag::O_RDWR)?;
            let saved = without(&saved, &parse(&text)?);
            text = config::edit(&text, &dropped, &saved).ok_or(io::ErrorKind::FileTooLarge)?;
            // In place, as a new file would not be covered.
            file.write_all_at(&text, 0)?;
            file.set_len(text.len() as u64)?;
        }
        let (real, text) = (text.clone(), without_logins(&text).unwrap_or(text));
        let base = parse(&text)?;
        added = without(&added, &base);
        let wanted = [without(&base, &removed), added.clone()].concat();
        if drafted.is_none_or(|it| {
            !(without(&it, &wanted).is_empty() && without(&wanted, &it).is_empty())
        }) {
            let text = config::edit(&text, &removed, &added).ok_or(io::ErrorKind::FileTooLarge)?;
            let like = file.metadata()?;
            if is_first {
                // Nobody knows its name yet.
                fill(&create(&self.folder, &self.name)?, &text, &like)?;
            } else {
                // Only now, as git gives up at once on a lock that is taken.
                let lock = Lock::take(&self.folder, &self.name)?;
                if self.read(&self.name) != draft {
                    return Err(io::ErrorKind::ResourceBusy.into());
                }
                let new = Lock::take(&self.folder, &lock.name)?;
                fill(&new.file, &text, &like)?;
                renameat(&self.folder, &*new.name, &self.folder, &*self.name)?;
            }
            draft = Some(text);
        }
        let texts = [Some(real), draft];
        let unsaved = [added, removed].concat();
        self.unsaved.1 &= without(&unsaved, &self.unsaved.0).is_empty();
        (self.base, self.texts, self.unsaved.0) = (base, texts, unsaved);
        Ok(())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        for name in [self.name.clone(), format!("{}.lock", self.name)] {
            let _ = unlinkat(&self.folder, &*name, UnlinkatFlags::NoRemoveDir);
        }
    }
}

impl<'a> Lock<'a> {
    fn take(folder: &'a OwnedFd, name: &str) -> io::Result<Self> {
        let name = format!("{name}.lock");
        let file = create(folder, &name)?;
        Ok(Self { folder, name, file })
    }
}

fn create(folder: &OwnedFd, name: &str) -> io::Result<File> {
    tree::create_file(folder, name.as_ref(), 0o600.into())
}

/// It gets the owner and mode of `like` too.
fn fill(file: &File, text: &[u8], like: &Metadata) -> io::Result<()> {
    file.write_all_at(text, 0)?;
    // Only root can give a file away, and only root needs to.
    let _ = fchown(file, Some(like.uid()), Some(like.gid()));
    file.set_permissions(Permissions::from_mode(like.mode() & 0o666))
}

impl Drop for Lock<'_> {
    fn drop(&mut self) {
        let _ = unlinkat(self.folder, &*self.name, UnlinkatFlags::NoRemoveDir);
    }
}
