//! Makes the mount points and links that a sandbox needs in its kept home, and takes them away
//! again. init makes such entries by path, which only suits a folder that is new.

use std::{
    ffi::OsStr,
    fs::File,
    io::{self, Write},
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

use isolate::{Action, Step};
use launch::{
    Cannot, Result,
    plan::{Granted, Plan},
    quoted,
};
use rustix::{
    fs::{self, AtFlags, FileType, Mode, OFlags, RenameFlags},
    io::Errno,
};

use super::{KeptHome, Turn, below};
use crate::{
    shown::SHELF,
    tree::{self, Mounts},
};

/// Lists what hutch has made: each path, and then a link's target, both ending in a zero byte.
const MADE: &str = "made";

impl KeptHome {
    /// Takes the steps that make entries in the home out of `steps`, and does them.
    #[inline(never)]
    pub(crate) fn furnish(&self, steps: &mut Vec<Step>, plan: &mut Plan) -> Result<()> {
        let _turn = Turn::take(&self.name, &self.path, false)?;
        plan.warnings.extend(self.cut_rollback());
        let place = |step: &Step| Path::new("/").join(OsStr::from_bytes(step.path.to_bytes()));
        let makes_entry = |step: &mut Step| {
            use Action::{File, Folder, Link, Placeholder};
            matches!(step.action, Folder(_) | Placeholder | Link(_) | File(_))
                && below(&plan.home, &place(step)).is_some()
        };
        for step in steps.extract_if(.., makes_entry) {
            let place = place(&step);
            let path = below(&plan.home, &place).unwrap_or(&place);
            let aside = format!(".aside-{}", plan.id);
            let moved = self.make(path, &step.action, &aside);
            if moved.cannot(self.action(&format!("make {} in", quoted(path))))? {
                plan.warnings.push(format!(
                    "{} in the home {} was in the way, so its name now ends in {aside}",
                    quoted(path),
                    self.name
                ));
            }
        }
        Ok(())
    }

    /// Says whether it had to rename what was there, by adding `aside`.
    fn make(&self, path: &Path, action: &Action, aside: &str) -> io::Result<bool> {
        let (folder, name) = tree::open_parent(&self.files, path)?;
        let target = match action {
            Action::Link(target) => target.to_bytes(),
            _ => b"",
        };
        let found = tree::look(&folder, name)?.map(|it| tree::file_type(&it));
        match (action, found) {
            (_, None) => {}
            (Action::File(_), _) | (Action::Placeholder, Some(FileType::RegularFile)) => {
                return Ok(false);
            }
            (Action::Folder(_), Some(FileType::Directory)) => {
                return unlocked(&folder, name).map(|_| false);
            }
            (Action::Link(_), Some(FileType::Symlink))
                if fs::readlinkat(&folder, name, [])?.to_bytes() == target =>
            {
                return Ok(false);
            }
            _ => {
                let aside = tree::name_after(name, 200, aside);
                fs::renameat_with(&folder, name, &folder, aside, RenameFlags::NOREPLACE)?;
            }
        }
        if !matches!(action, Action::File(_)) {
            self.note(path, target)?;
        }
        let create = |mode| tree::create_file(&folder, name, Mode::from_raw_mode(mode));
        match action {
            Action::Folder(mode) => fs::mkdirat(&folder, name, Mode::from_raw_mode(*mode))?,
            Action::Link(_) => fs::symlinkat(target, &folder, name)?,
            Action::File(text) => create(0o644)?.write_all(text)?,
            _ => drop(create(0)?),
        }
        Ok(found.is_some())
    }

    /// Notes what a grant to the running sandbox is about to make in its `home`.
    pub(crate) fn expect(&self, grant: &Granted, home: &Path) -> Result<()> {
        let is_missing = |path: &&Path| {
            tree::status(&self.files, path).is_err_and(|it| it.kind() == io::ErrorKind::NotFound)
        };
        for place in grant.alias.iter().chain([&grant.dest]) {
            let way = below(home, place).into_iter().flat_map(Path::ancestors);
            for path in Vec::from_iter(way.take_while(is_missing)).iter().rev() {
                (self.note(path, grant.dest.as_os_str().as_bytes()))
                    .cannot(self.action("note a grant in"))?;
            }
        }
        Ok(())
    }

    fn list_of_made(&self) -> io::Result<File> {
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::APPEND | OFlags::CLOEXEC;
        Ok(fs::openat(&self.folder, MADE, flags, Mode::RUSR | Mode::WUSR)?.into())
    }

    /// It comes before the entry, so that no kill leaves one unlisted.
    fn note(&self, path: &Path, target: &[u8]) -> io::Result<()> {
        let record = [path.as_os_str().as_bytes(), b"\0", target, b"\0"].concat();
        self.list_of_made()?.write_all(&record)
    }

    /// Removes what was made for earlier sandboxes, unless they have put it to use. No sandbox may
    /// be running: it would lose what it has mounted there.
    pub(super) fn clear_furniture(&self) -> io::Result<()> {
        let (mut list, mut text) = (self.list_of_made()?, Vec::new());
        io::Read::read_to_end(&mut list, &mut text)?;
        let words = Vec::from_iter(text.split(|&byte| byte == 0));
        for [path, target] in words.as_chunks().0.iter().rev() {
            // What stays is the sandbox's own from now on.
            let _ = self.remove_unused(OsStr::from_bytes(path).as_ref(), target);
        }
        list.set_len(0)
    }

    fn remove_unused(&self, path: &Path, target: &[u8]) -> io::Result<()> {
        let (folder, name) = tree::open_parent(&self.files, path)?;
        let status = tree::look(&folder, name)?.ok_or(Errno::NOENT)?;
        let is_ours = match tree::file_type(&status) {
            FileType::Directory => return Ok(fs::unlinkat(folder, name, AtFlags::REMOVEDIR)?),
            FileType::Symlink => {
                let found = fs::readlinkat(&folder, name, [])?.into_bytes();
                found == target || found.starts_with(SHELF.as_bytes())
            }
            _ => status.st_size == 0 && status.st_mode & 0o777 == 0,
        };
        if is_ours {
            fs::unlinkat(folder, name, AtFlags::empty())?;
        }
        Ok(())
    }
}

/// Opens the folder `name`, and gives its owner back the rights that a sandbox has taken.
pub(super) fn unlocked(parent: impl AsFd, name: &OsStr) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::DIRECTORY;
    let folder = tree::open(parent, name, flags, Mounts::Refuse)?;
    let mode = Mode::from_raw_mode(fs::fstat(&folder)?.st_mode);
    if !mode.contains(Mode::RWXU) {
        // By name, this would follow a link that had just been put there.
        let path = format!("/proc/thread-self/fd/{}", folder.as_raw_fd());
        fs::chmod(path, mode | Mode::RWXU)?;
    }
    Ok(folder)
}
