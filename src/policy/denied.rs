//! Finds the files of a grant that the policy denies reading. Opens below a writable grant are not
//! judged one by one, so the policy is asked about each file once, when the grant is made.

use std::{
    ffi::OsStr,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use launch::{Error, Result, cause, quoted};
use nix::fcntl::OFlag;
use rustix::fs::FileType;

use super::Authorizer;
use crate::{plain_file, tree};

const MAX_ENTRIES: usize = 500_000;
const MAX_TIME: Duration = Duration::from_secs(30);

/// What must be hidden in the host's `source`, which shows at `dest`, as the sandbox spells it.
/// That includes each folder that can't be listed, since a name in it could still be opened.
/// The search follows no link, leaves out what `is_covered` inside, and ends once it has over
/// `most`.
#[inline(never)]
pub(crate) fn denied_files(
    authorizer: &Authorizer,
    (source, dest): (&Path, &Path),
    is_covered: impl Fn(&Path) -> bool,
    most: usize,
) -> Result<Vec<PathBuf>> {
    if !authorizer.may_deny_reads() {
        return Ok(Vec::new());
    }
    let unchecked = |why: String| {
        Error::invalid(format!(
            "cannot find what the policy denies reading in {}: {why}; grant a smaller folder, or \
             use --ro",
            quoted(source)
        ))
    };
    let deadline = Instant::now() + MAX_TIME;
    let in_time = || match Instant::now() < deadline {
        true => Ok(()),
        false => Err(unchecked(format!("it takes over {}s", MAX_TIME.as_secs()))),
    };
    // All is listed first, so that too large a grant is refused before any question.
    let (mut folders, mut files, mut denied) = (Vec::new(), Vec::new(), Vec::new());
    match source.is_dir() {
        true => folders.push((source.to_owned(), dest.to_owned())),
        false => files.push(dest.to_owned()),
    }
    let mut count = 0;
    while let Some((folder, inside)) = folders.pop() {
        in_time()?;
        let note = |name: &OsStr, kind, _| {
            match (kind, inside.join(name)) {
                (_, place) if kind == FileType::Symlink || is_covered(&place) => {}
                (FileType::Directory, place) => folders.push((folder.join(name), place)),
                (_, place) => files.push(place),
            }
            count += 1;
            count <= MAX_ENTRIES
        };
        let opened = plain_file::open_with(&folder, OFlag::O_DIRECTORY);
        match opened.and_then(|opened| tree::list(opened, note)) {
            Ok(true) => {}
            Ok(false) => return Err(unchecked(format!("it has over {MAX_ENTRIES} entries"))),
            Err(error) => match error.raw_os_error() {
                // It has gone since its parent was listed.
                Some(libc::ENOENT | libc::ENOTDIR | libc::ELOOP) => {}
                Some(libc::EACCES) => denied.push(inside),
                _ => return Err(unchecked(format!("{}: {}", quoted(&folder), cause(error)))),
            },
        }
    }
    for file in files {
        in_time()?;
        if denied.len() > most {
            break;
        } else if authorizer.denies_read(&file)? {
            denied.push(file);
        }
    }
    denied.sort();
    Ok(denied)
}
