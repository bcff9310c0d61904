//! The diff as a patch that `git apply` takes. git knows files, links and the executable bit;
//! whatever else changed is left out, with a warning.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Read, Seek},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::{ffi::OsStrExt, fs::MetadataExt},
    },
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use launch::cause;
use similar::{Algorithm, DiffTag, capture_diff_slices_deadline, group_diff_ops};

use super::{
    Section, binary,
    page::{Colour, Page},
};
use crate::{
    files::workspace::{Change, Entry, Kind, Layer, same_contents},
    tree,
};

/// A larger file is not held in memory, and goes as a binary one.
const MAX_TEXT: u64 = 4 << 20;
/// A larger file is not read at all: a sparse one can be of any size.
const MAX_BINARY: u64 = 512 << 20;
/// After this, a file's hunks are still right, but no longer the smallest.
const PATIENCE: Duration = Duration::from_secs(2);
const CONTEXT_LINES: usize = 3;
const LINK_MODE: u32 = 0o120000;

const IN_GIT: &str = "paths that git refuses, such as those in .git";
const SPECIAL: &str = "FIFOs, sockets and devices";
const FOLDERS: &str = "empty folders";
const MODES: &str = "changes of mode other than a file's executable bit";
const GONE: &str = "files that went away while it was written";
const TOO_LARGE: &str = "the contents of files over 512M, so git will refuse it";

/// A file or a link, on one side of a change.
struct Blob {
    /// As git writes it.
    mode: u32,
    contents: Contents,
}

enum Contents {
    /// Read once, so that its id fits its bytes even if the file is being written.
    Held(Vec<u8>),
    /// With its size.
    Large(File, u64),
}

pub(super) fn write(
    sections: &[Section],
    is_changing: bool,
    page: &mut Page,
    warnings: &mut Vec<String>,
) -> io::Result<()> {
    let base = base_folder(sections);
    // For each reason: the first path, and how many more.
    let mut left_out = BTreeMap::<&str, (String, usize)>::new();
    for (layer, changes) in sections {
        let prefix = layer.source.strip_prefix(&base).unwrap_or(&layer.source);
        let upper = layer.upper().map_err(io::Error::other)?;
        for (index, change) in changes.iter().enumerate() {
            let name = prefix.join(&change.path);
            let holds_next = |next: &Change| next.path.starts_with(&change.path);
            let is_filled = changes.get(index + 1).is_some_and(holds_next);
            let written = write_change(layer, upper.as_fd(), change, &name, is_changing, page);
            let reason = written.map_err(|error| {
                let (kind, name) = (error.kind(), tree::abridged(&name));
                io::Error::new(kind, format!("at {name}: {}", cause(error)))
            })?;
            if let Some(reason) = reason.filter(|&reason| !(reason == FOLDERS && is_filled)) {
                let tally = left_out.entry(reason).and_modify(|(_, more)| *more += 1);
                tally.or_insert_with(|| (tree::abridged(&name), 0));
            }
        }
    }
    warnings.extend(left_out.iter().map(|(reason, (first, more))| match more {
        0 => format!("the patch leaves out {reason}: {first}"),
        _ => format!("the patch leaves out {reason}: {first} and {more} more"),
    }));
    Ok(())
}

/// The patch's paths are relative to this. Anywhere in a repository, `git apply` reads them from
/// its top, and skips in silence those that then lie outside the working folder.
fn base_folder(sections: &[Section]) -> PathBuf {
    let mut sources = sections.iter().map(|(layer, _)| &layer.source);
    let mut base = sources.next().cloned().unwrap_or_default();
    for source in sources {
        while !source.starts_with(&base) && base.pop() {}
    }
    // As git does, it looks no further than the file system.
    let device = |folder: &Path| folder.metadata().map(|it| it.dev()).ok();
    let is_top = |it: &&Path| it.join(".git").is_file() || it.join(".git/HEAD").exists();
    let is_near = |it: &&Path| device(it) == device(&base);
    let mut above = base.ancestors().take_while(is_near);
    above.find(is_top).unwrap_or(&base).into()
}

/// Returns why some or all of the change was left out, if it was.
fn write_change(
    layer: &Layer,
    upper: BorrowedFd,
    change: &Change,
    name: &Path,
    is_changing: bool,
    page: &mut Page,
) -> io::Result<Option<&'static str>> {
    let (before, after) = (change.before.as_ref(), change.after.as_ref());
    let is = |entry: Option<&Entry>, kind| entry.is_some_and(|entry| entry.kind == kind);
    let is_special = |entry: Option<&Entry>| {
        entry.is_some_and(|it| matches!(it.kind, Kind::Fifo | Kind::Socket | Kind::Device))
    };
    if git_refuses(name, is(before, Kind::Link) || is(after, Kind::Link)) {
        return Ok(Some(IN_GIT));
    }
    if is_special(before) {
        return Ok(Some(SPECIAL));
    }
    let old = Blob::read(layer.lower.as_fd(), &change.path, before)?;
    let new = match Blob::read(upper, &change.path, after) {
        Err(_) if is_changing => return Ok(Some(GONE)),
        new => new?,
    };
    let whole = match (&old, &new) {
        (Some(old), Some(new)) if (old.mode == LINK_MODE) != (new.mode == LINK_MODE) => {
            write_file(name, Some(old), None, page)? & write_file(name, None, Some(new), page)?
        }
        (None, None) => true,
        _ => write_file(name, old.as_ref(), new.as_ref(), page)?,
    };
    let other_bits = |(old, new): (&Entry, &Entry)| {
        let is_shown = new.kind == Kind::File && (old.mode ^ new.mode) & 0o100 != 0;
        let shown = if is_shown { 0o111 } else { 0 };
        old.kind == new.kind && (old.mode ^ new.mode) & !shown != 0
    };
    let reasons = [
        (!whole, TOO_LARGE),
        (is_special(after), SPECIAL),
        (before.zip(after).is_some_and(other_bits), MODES),
        (is(before, Kind::Folder) != is(after, Kind::Folder), FOLDERS),
    ];
    Ok(reasons.iter().find(|(applies, _)| *applies).map(|it| it.1))
}

/// One such path would make git refuse the whole patch. It also guards Windows' spellings.
fn git_refuses(path: &Path, is_link: bool) -> bool {
    let path = path.as_os_str().as_bytes().to_ascii_lowercase();
    path.split(|byte| b"/\\".contains(byte)).any(|name| {
        let mut name = name.split(|&byte| byte == b':').next().unwrap_or(name);
        while let [rest @ .., b' ' | b'.'] = name {
            name = rest;
        }
        matches!(name, b".git" | b"git~1") || is_link && name == b".gitmodules"
    })
}

impl Blob {
    fn read(top: BorrowedFd, path: &Path, entry: Option<&Entry>) -> io::Result<Option<Self>> {
        let (mode, contents) = match entry {
            Some(Entry {
                target: Some(target),
                ..
            }) => (LINK_MODE, Contents::Held(target.as_bytes().into())),
            Some(entry) if entry.kind == Kind::File => {
                let runs = entry.mode & 0o100 != 0;
                let mode = if runs { 0o100755 } else { 0o100644 };
                (mode, Contents::read(tree::open_file(top, path)?)?)
            }
            _ => return Ok(None),
        };
        Ok(Some(Self { mode, contents }))
    }

    fn size(&self) -> u64 {
        match &self.contents {
            Contents::Held(text) => text.len() as u64,
            Contents::Large(_, size) => *size,
        }
    }

    fn reader(&self) -> io::Result<Box<dyn Read + '_>> {
        match &self.contents {
            Contents::Held(text) => Ok(Box::new(&text[..])),
            Contents::Large(file, size) => {
                (&*file).rewind()?;
                Ok(Box::new(file.take(*size)))
            }
        }
    }

    fn equals(&self, other: &Self) -> io::Result<bool> {
        match (&self.contents, &other.contents) {
            (Contents::Held(ours), Contents::Held(theirs)) => Ok(ours == theirs),
            (Contents::Large(ours, _), Contents::Large(theirs, _)) => same_contents(ours, theirs),
            _ => Ok(false),
        }
    }
}

impl Contents {
    fn read(file: File) -> io::Result<Self> {
        let size = file.metadata()?.len();
        if size > MAX_TEXT {
            return Ok(Self::Large(file, size));
        }
        let mut text = Vec::new();
        (&file).take(size).read_to_end(&mut text)?;
        Ok(Self::Held(text))
    }
}

/// Returns false if the contents were too large to write.
fn write_file(
    name: &Path,
    old: Option<&Blob>,
    new: Option<&Blob>,
    page: &mut Page,
) -> io::Result<bool> {
    let (old_name, new_name) = (quoted("a/", name), quoted("b/", name));
    let (modes, same) = match (old, new) {
        (Some(old), Some(new)) if old.mode == new.mode => (vec![], old.equals(new)?),
        (Some(old), Some(new)) => (vec![("old", old.mode), ("new", new.mode)], old.equals(new)?),
        (Some(old), None) => (vec![("deleted file", old.mode)], old.size() == 0),
        (None, Some(new)) => (vec![("new file", new.mode)], new.size() == 0),
        (None, None) => (vec![], true),
    };
    if same && modes.is_empty() {
        return Ok(true);
    }
    page.line(Colour::Bold, format!("diff --git {old_name} {new_name}"))?;
    for (which, mode) in &modes {
        page.line(Colour::Bold, format!("{which} mode {mode:o}"))?;
    }
    if same {
        return Ok(true);
    }
    let old_name = old.map_or("/dev/null", |_| &old_name);
    let new_name = new.map_or("/dev/null", |_| &new_name);
    if old.into_iter().chain(new).any(|it| it.size() > MAX_BINARY) {
        let line = format!("Binary files {old_name} and {new_name} differ");
        // Without an index line, git would take this for a change of nothing.
        page.line(Colour::Bold, "index 0000000..0000001")?;
        return page.line(Colour::Plain, line).map(|()| false);
    }
    let id = |blob: Option<&Blob>| match blob {
        Some(blob) => binary::blob_id(blob.size(), blob.reader()?),
        None => Ok(binary::NO_ID.into()),
    };
    let kept = old.filter(|_| modes.is_empty());
    let kept = kept.map_or(String::new(), |old| format!(" {:o}", old.mode));
    let line = format!("index {}..{}{kept}", id(old)?, id(new)?);
    page.line(Colour::Bold, line)?;
    if let (Some(old), Some(new)) = (text(old), text(new)) {
        page.line(Colour::Bold, format!("--- {old_name}"))?;
        page.line(Colour::Bold, format!("+++ {new_name}"))?;
        return write_hunks(old, new, page).map(|()| true);
    }
    page.line(Colour::Plain, "GIT binary patch")?;
    // The second is for `git apply --reverse`.
    for blob in [new, old] {
        match blob {
            Some(blob) => binary::write_literal(blob.size(), blob.reader()?, page)?,
            None => binary::write_literal(0, io::empty(), page)?,
        }
    }
    Ok(true)
}

fn text(blob: Option<&Blob>) -> Option<&[u8]> {
    match blob.map(|blob| &blob.contents) {
        None => Some(b""),
        Some(Contents::Held(text)) if !text.contains(&0) => Some(text),
        Some(_) => None,
    }
}

fn write_hunks(old: &[u8], new: &[u8], page: &mut Page) -> io::Result<()> {
    let [old, new]: [Vec<_>; 2] =
        [old, new].map(|it| it.split_inclusive(|&byte| byte == b'\n').collect());
    let deadline = Some(Instant::now() + PATIENCE);
    let steps = capture_diff_slices_deadline(Algorithm::Myers, &old, &new, deadline);
    // How many more lines the new side has before the hunk.
    let mut growth = 0;
    for hunk in group_diff_ops(steps, CONTEXT_LINES) {
        let old_count: usize = hunk.iter().map(|step| step.old_range().len()).sum();
        let new_count: usize = hunk.iter().map(|step| step.new_range().len()).sum();
        let mut ranges = hunk.iter().map(|step| step.old_range());
        let old_start = ranges.find(|it| !it.is_empty()).map_or(0, |it| it.start);
        let new_start = old_start.saturating_add_signed(growth);
        growth += new_count as isize - old_count as isize;
        let (from, to) = (span(old_start, old_count), span(new_start, new_count));
        page.line(Colour::Cyan, format!("@@ -{from} +{to} @@"))?;
        for (tag, removed, added) in hunk.iter().map(|step| step.as_tag_tuple()) {
            if tag == DiffTag::Equal {
                write_lines(Colour::Plain, b" ", &old[removed], page)?;
            } else {
                write_lines(Colour::Red, b"-", &old[removed], page)?;
                write_lines(Colour::Green, b"+", &new[added], page)?;
            }
        }
    }
    Ok(())
}

/// Lines count from 1, and an empty range names the line before it.
fn span(start: usize, count: usize) -> String {
    format!("{},{count}", start + usize::from(count > 0))
}

fn write_lines(colour: Colour, sign: &[u8], lines: &[&[u8]], page: &mut Page) -> io::Result<()> {
    for line in lines {
        let ended = line.strip_suffix(b"\n");
        page.line(colour, [sign, ended.unwrap_or(line)].concat())?;
        if ended.is_none() {
            page.line(Colour::Plain, "\\ No newline at end of file")?;
        }
    }
    Ok(())
}

/// A name as git reads it: in C's quotes, unless it is all plain ASCII.
fn quoted(prefix: &str, path: &Path) -> String {
    let bytes = path.as_os_str().as_bytes();
    let is_plain = |byte: &u8| byte.is_ascii_graphic() && !b"\"\\".contains(byte);
    if bytes.iter().all(is_plain) {
        return format!("{prefix}{}", path.display());
    }
    let spell = |byte: &u8| match is_plain(byte) || *byte == b' ' {
        true => char::from(*byte).to_string(),
        false => format!("\\{byte:03o}"),
    };
    let spelled: String = bytes.iter().map(spell).collect();
    format!("\"{prefix}{spelled}\"")
}
