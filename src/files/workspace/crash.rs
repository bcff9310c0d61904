//! Keeps a machine's crash from passing for a finished run. An overlay here never syncs, so a run's
//! end does, and a run that an earlier boot left unfinished marks its layer as suspect.

use std::{
    fs::File,
    io::{self, Read},
    os::fd::{AsFd, BorrowedFd},
    path::PathBuf,
};

use launch::{Cannot, Error, Result};
use rustix::fs::{self, FileType, Mode, OFlags};

use super::{
    first_changes::{RUN, Time},
    layer::Layer,
};
use crate::tree::{self, Walk};

/// An empty file in the layer home.
const SUSPECT: &str = "suspect";
/// Past either of these, one sync of the whole file system is the quicker way.
const MAX_FILES: usize = 64;
const MAX_ENTRIES: usize = 10_000;

/// What a run writes in its marker.
pub(super) fn boot() -> io::Result<Vec<u8>> {
    std::fs::read("/proc/sys/kernel/random/boot_id")
}

/// A marker that never reached the disk is empty, and so it is another boot's too.
fn was_cut_short(home: BorrowedFd) -> io::Result<bool> {
    let mut noted = Vec::new();
    match tree::open_file(home, RUN) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
        marker => marker?.read_to_end(&mut noted)?,
    };
    Ok(noted != boot()?)
}

/// Must come before the run's marker is removed.
pub(super) fn settle(home: BorrowedFd) -> io::Result<()> {
    if was_cut_short(home)? {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::CLOEXEC;
        File::from(fs::openat(home, SUSPECT, flags, Mode::RUSR | Mode::WUSR)?).sync_all()?;
    }
    let start = tree::look(home, RUN)?.map(|marker| Time::changed(&marker));
    flush(home, start.unwrap_or_default())
}

/// Writes out the contents of the files below `top` that changed at or after `start`. The file
/// system's own journal keeps names and modes in order.
pub(super) fn flush(top: BorrowedFd, start: Time) -> io::Result<()> {
    match few_files(top, start) {
        Ok(Some(files)) => files.iter().try_for_each(File::sync_data),
        // Also for a file that is closed to this process.
        _ => Ok(fs::syncfs(tree::open_folder(top, ".")?)?),
    }
}

fn few_files(top: BorrowedFd, start: Time) -> io::Result<Option<Vec<File>>> {
    let mut names = tree::names(top)?;
    names.retain(|name| name != RUN && name != super::WORK);
    let (mut walk, mut files) = (Walk::over(top, names)?, Vec::new());
    for _ in 0..MAX_ENTRIES {
        let Some((name, status)) = walk.next_entry()? else {
            return Ok(Some(files));
        };
        match tree::file_type(&status) {
            FileType::Directory => walk.enter(tree::open_folder(&walk.folder, &name)?)?,
            FileType::RegularFile if status.st_size > 0 && Time::changed(&status) >= start => {
                if files.len() == MAX_FILES {
                    break;
                }
                let file = tree::open_file(&walk.folder, &name)?;
                // This starts the writing, so that the files share one wait.
                let _ = fs::fadvise(&file, 0, None, fs::Advice::DontNeed);
                files.push(file);
            }
            _ => {}
        }
    }
    Ok(None)
}

/// Says why the layer's files may be incomplete, if they may.
pub(super) fn doubt(layer: &Layer) -> Result<Option<String>> {
    let (home, source) = (layer.home.as_fd(), layer.source.display());
    let action = format!("read the records of {source}");
    let is_suspect = tree::look(home, SUSPECT).cannot(&action)?.is_some()
        || was_cut_short(home).cannot(&action)?;
    Ok(is_suspect.then(|| {
        format!(
            "the machine went down before a run's changes to {source} were known to be on disk, \
             so files may be empty or incomplete"
        )
    }))
}

/// Only paths that the owner has named are applied from a suspect layer.
pub(super) fn check_apply(layer: &Layer, chosen: &[PathBuf]) -> Result<()> {
    match doubt(layer)?.filter(|_| chosen.is_empty()) {
        None => Ok(()),
        Some(doubt) => Err(Error::invalid(format!(
            "nothing was applied: {doubt}; read the diff, then name the paths to apply, or the \
             folder for all"
        ))),
    }
}

/// For a layer that is not mounted, and has no change left.
pub(super) fn absolve(layer: &Layer) -> io::Result<()> {
    tree::remove_tree(&layer.home, RUN)?;
    tree::remove_tree(&layer.home, SUSPECT)
}
