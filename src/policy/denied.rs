//! Finds the files of a grant that the policy denies reading. Opens below a writable grant are not
//! judged one by one, so the policy is asked about each file once, when the grant is made.

use std::{
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use rustix::{
    fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, ResolveFlags, openat2, statat},
    io::Errno,
};

use super::Authority;
use crate::error::{Error, Result, cause, quoted};

const MAX_ENTRIES: usize = 500_000;
const MAX_TIME: Duration = Duration::from_secs(30);

/// What must be hidden in the host's `source`, which shows at `dest`, as the sandbox spells it.
/// That includes each folder that can't be listed, since a name in it could still be opened.
/// The search follows no link, leaves out what `is_covered` inside, and ends once it has over `most`.
pub(crate) fn denied_files(
    authority: &Authority,
    (source, dest): (&Path, &Path),
    is_covered: impl Fn(&Path) -> bool,
    most: usize,
) -> Result<Vec<PathBuf>> {
    if !authority.may_deny_reads() {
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
    let mut left = MAX_ENTRIES;
    while let Some((folder, inside)) = folders.pop() {
        in_time()?;
        let listed = list(&folder, &mut left, |name, kind| {
            match (kind, inside.join(name)) {
                (_, place) if kind == FileType::Symlink || is_covered(&place) => {}
                (FileType::Directory, place) => folders.push((folder.join(name), place)),
                (_, place) => files.push(place),
            }
        });
        match listed {
            // It has gone since its parent was listed.
            Ok(()) | Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => {}
            Err(Errno::ACCESS) => denied.push(inside),
            Err(Errno::TOOBIG) => {
                return Err(unchecked(format!("it has over {MAX_ENTRIES} entries")));
            }
            Err(errno) => return Err(unchecked(format!("{}: {}", quoted(&folder), cause(errno)))),
        }
    }
    for file in files {
        in_time()?;
        if denied.len() > most {
            break;
        } else if authority.denies_read(&file)? {
            denied.push(file);
        }
    }
    denied.sort();
    Ok(denied)
}

/// Fails with `E2BIG` when no entry is `left`.
fn list(
    folder: &Path,
    left: &mut usize,
    mut found: impl FnMut(&OsStr, FileType),
) -> Result<(), Errno> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let opened = openat2(CWD, folder, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?;
    for entry in Dir::read_from(&opened)? {
        let entry = entry?;
        let kind = match (entry.file_name().to_bytes(), entry.file_type()) {
            (b"." | b"..", _) => continue,
            (name, FileType::Unknown) => match statat(&opened, name, AtFlags::SYMLINK_NOFOLLOW) {
                Err(Errno::NOENT) => continue,
                status => FileType::from_raw_mode(status?.st_mode),
            },
            (_, kind) => kind,
        };
        *left = left.checked_sub(1).ok_or(Errno::TOOBIG)?;
        found(OsStr::from_bytes(entry.file_name().to_bytes()), kind);
    }
    Ok(())
}
