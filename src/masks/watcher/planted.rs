//! Puts out of use what a sandbox has left for the host to run. Nothing is deleted, and every path
//! is opened through no link.

use std::{
    ffi::{OsStr, OsString},
    fs::{self, File, Permissions},
    io::{self, Write},
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::fs::{FileExt, MetadataExt, PermissionsExt, chown},
    },
    path::{Path, PathBuf},
};

use isolate::sys;
use launch::{Cannot, Result, plan::Granted, quoted};
use nix::{
    errno::Errno,
    fcntl::{OFlag, RenameFlags, renameat2},
    sys::stat::{Mode, mkdirat},
};
use rustix::fs::OFlags;

use super::authors::{Authors, key, risky};
use crate::{
    git::config::{self, Setting},
    masks::{Guard, Guards, Role, SET_ASIDE, is_written},
    plain_file::{self, Stamp},
    tree,
};

impl Authors {
    /// Takes the risky settings that are not the host's out of git's configs, and says whether
    /// there were any. Includes wait their turn, as they may go with the setting that names them.
    pub(super) fn check_configs(
        &mut self,
        guards: &Guards,
        grants: &[Granted],
        notes: &mut Vec<String>,
    ) -> Result<bool> {
        for includes in [false, true] {
            let count = notes.len();
            for guard in guards.in_force(grants) {
                if let Role::GitConfig {
                    is_submodule,
                    is_included,
                } = guard.role
                    && is_included == includes
                {
                    let note = unless_gone(self.check_config(guard, is_submodule, grants));
                    notes.extend(note.cannot(format_args!("check {}", quoted(&guard.origin)))?);
                }
            }
            if notes.len() > count {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn check_config(
        &self,
        guard: &Guard,
        is_submodule: bool,
        grants: &[Granted],
    ) -> io::Result<Option<String>> {
        let (Some(key), Ok(stamp)) = (key(&guard.origin), Stamp::of(&guard.entry)) else {
            return Ok(None);
        };
        let known = self.configs.get(&key);
        let covered = known.and_then(|it| it.covered);
        if covered.is_some_and(|it| it.born.is_some() && it.is_same_file(&stamp)) {
            return Ok(None);
        }
        let is_plain = stamp.is(libc::S_IFREG) && is_written(&guard.entry, grants);
        let mut settings = match config::read(&guard.entry) {
            Ok(settings) if is_plain => settings,
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Err(error),
            _ if !is_written(&guard.origin, grants) || (known.is_some() && !is_plain) => {
                return Ok(None);
            }
            _ => return set_aside(guard),
        };
        let mut added = risky(&settings, is_submodule);
        added.retain(|it| known.is_none_or(|known| !known.accepted.contains(it)));
        if added.is_empty() {
            return Ok(None);
        }
        settings.retain(|it| !added.contains(it));
        let (folder, name) = open_folder_of(&guard.entry)?;
        let create = |name: &OsString| tree::create_file(&folder, name, 0o600.into());
        let (mut spare, spare_name) = with_spare_name(&name, create)?;
        spare.write_all(&config::write(&added))?;
        give_away(&spare, &folder)?;
        allow(&plain_file::open_with(&guard.entry, OFlag::O_PATH)?, 0o200);
        // In place, as a new file would not be covered. git on the host may be copying it just now,
        // so there is one write, and the file gets no shorter.
        let flags = OFlags::RDWR | OFlags::NONBLOCK;
        let file = File::from(tree::open(&folder, &name, flags, tree::Mounts::Cross)?);
        let old = plain_file::read_from(&file, config::MAX_BYTES)?;
        let mut text = config::edit(&old, &added, &[]).unwrap_or_else(|| config::write(&settings));
        text.resize(text.len().max(old.len()), b'\n');
        file.write_all_at(&text, 0)?;
        let name_of = |it: &Setting| format!("{}.{}", it.section, it.key);
        Ok(Some(format!(
            "moved {}{} from {} to {}, as git on the host would obey it; to let the sandbox make \
             such settings, add --rw {2}",
            name_of(&added[0]),
            if added.len() > 1 { " and more" } else { "" },
            quoted(&guard.entry),
            quoted(spare_name.as_ref()),
        )))
    }

    /// `has_ended` says that a command has.
    pub(super) fn undo_plants(
        &mut self,
        grants: &[Granted],
        has_ended: bool,
        notes: &mut Vec<String>,
    ) -> Result<()> {
        let is_due =
            |it: &Guard| it.role == Role::Urgent || (it.role == Role::Autorun && has_ended);
        let due = (self.planted).extract_if(.., |_, it| it.as_ref().is_some_and(is_due));
        for guard in due.flat_map(|it| it.1) {
            if is_written(&guard.origin, grants) {
                let action = format_args!("set {} aside", quoted(&guard.origin));
                notes.extend(unless_gone(set_aside(&guard)).cannot(action)?);
            }
        }
        if !has_ended {
            return Ok(());
        }
        for (id, secret) in self.strayed.drain(..) {
            let Some((folder, _)) = self.held.get(&id) else {
                continue;
            };
            let now = fs::read_link(path_of(folder)).unwrap_or_default();
            if !(is_written(&now, grants) && is_written(&secret, grants)) {
                continue;
            }
            let left = path_of(folder).join(secret.file_name().unwrap_or_default());
            let is_gone = || Stamp::of(&left).is_err_and(|it| it.kind() == io::ErrorKind::NotFound);
            let from = quoted(&now);
            match move_back(folder, &secret) {
                Ok(secret) => notes.push(format!(
                    "moved {} back from {from}, where the next sandbox would not have masked it",
                    quoted(&secret)
                )),
                // The host may have removed it just now.
                Err(_) if is_gone() => {}
                Err(error) => {
                    Err(error).cannot(format_args!("move {} back from {from}", quoted(&secret)))?
                }
            }
        }
        Ok(())
    }
}

pub(super) fn path_of(held: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", held.as_raw_fd()).into()
}

/// Gives a new entry to its folder's owner. Only root can, and only root needs to.
fn give_away(new: &impl AsRawFd, folder: &OwnedFd) -> io::Result<()> {
    let owner = fs::metadata(path_of(folder))?;
    let _ = chown(path_of(new), Some(owner.uid()), Some(owner.gid()));
    Ok(())
}

/// The sandbox may have taken the owner's rights away. If this fails, so does what needs them.
fn allow(held: &OwnedFd, rights: u32) {
    let mode = fs::metadata(path_of(held)).map_or(rights, |it| it.mode());
    if mode & rights != rights {
        let _ = fs::set_permissions(path_of(held), Permissions::from_mode(mode | rights));
    }
}

fn split(path: &Path) -> nix::Result<(&Path, &OsStr)> {
    path.parent().zip(path.file_name()).ok_or(Errno::EINVAL)
}

fn open_folder_of(path: &Path) -> io::Result<(OwnedFd, OsString)> {
    let (folder, name) = split(path)?;
    let folder = plain_file::open_with(folder, OFlag::O_PATH | OFlag::O_DIRECTORY)?;
    allow(&folder, 0o300);
    Ok((folder, name.into()))
}

fn with_spare_name<T>(
    name: &OsString,
    make: impl Fn(&OsString) -> io::Result<T>,
) -> io::Result<(T, OsString)> {
    let attempt = |middle: String| {
        let mut spare = name.clone();
        spare.push(middle + SET_ASIDE);
        make(&spare).map(|made| (made, spare))
    };
    match attempt(String::new()) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            attempt(format!(".{:08x}", u32::from_ne_bytes(sys::random()?)))
        }
        result => result,
    }
}

/// The next scan finds an entry wherever it has gone.
fn unless_gone(result: io::Result<Option<String>>) -> io::Result<Option<String>> {
    match result.as_ref().map_err(io::Error::raw_os_error) {
        Err(Some(libc::ENOENT | libc::ELOOP | libc::ENOTDIR)) => Ok(None),
        _ => result,
    }
}

fn move_entry(from: &OwnedFd, name: &OsStr, to: &OwnedFd, new: &OsStr) -> io::Result<()> {
    renameat2(from, name, to, new, RenameFlags::RENAME_NOREPLACE).map_err(Into::into)
}

fn set_aside(guard: &Guard) -> io::Result<Option<String>> {
    let (folder, name) = open_folder_of(&guard.origin)?;
    let rename = |spare: &OsString| move_entry(&folder, &name, &folder, spare);
    Ok(Some(format!(
        "set the new {} aside as {} ({}); read it, and give it its name back to use it",
        quoted(&guard.origin),
        quoted(with_spare_name(&name, rename)?.1.as_ref()),
        guard.why
    )))
}

/// Returns where it is now. If its name has been taken, it gets another that is masked.
fn move_back(from: &OwnedFd, secret: &Path) -> io::Result<PathBuf> {
    fn make(folder: &Path) -> io::Result<OwnedFd> {
        match plain_file::open_with(folder, OFlag::O_PATH | OFlag::O_DIRECTORY) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let above = make(folder.parent().ok_or(Errno::ENOENT)?)?;
                let name = folder.file_name().ok_or(Errno::EINVAL)?;
                allow(&above, 0o300);
                mkdirat(&above, name, Mode::from_bits_truncate(0o755))?;
                let made = make(folder)?;
                give_away(&made, &above).map(|()| made)
            }
            opened => opened,
        }
    }
    let (folder, name) = split(secret)?;
    let to = make(folder)?;
    [from, &to].into_iter().for_each(|it| allow(it, 0o300));
    let rename = |new: &OsString| move_entry(from, name, &to, new);
    let mut spare = name.to_owned();
    spare.push(".secret");
    Ok(match rename(&name.into()) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            folder.join(with_spare_name(&spare, rename)?.1)
        }
        moved => moved.map(|()| secret.into())?,
    })
}
