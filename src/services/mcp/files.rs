//! The file tools. The sandbox's server does each call inside, with the sandbox's view and rights,
//! and these put a bounded part of the answer into words.

use std::{
    io::{self, BufRead, Cursor, Read},
    path::{Path, PathBuf},
};

use launch::{Error, Result, escaped};

use super::{
    answer::ToolResult,
    sandbox::{LiveSandbox, Replies, ToolCall},
    scaler,
};
use crate::control::{
    Reply, Request,
    files::wire::{Call, Entry, EntryKind, FileCall},
};

/// For a page of a file, or a listing.
const MAX_TEXT: usize = 30_000;
/// How much of a file's start shows what it is.
const START: u64 = 8192;

pub(super) enum FileAction {
    Read { offset: u64, limit: u64 },
    Write(Vec<u8>),
    List { depth: u64 },
}

pub(super) fn perform(
    sandbox: &LiveSandbox,
    path: &str,
    action: &FileAction,
    call: &ToolCall,
) -> Result<ToolResult> {
    let (verb, kind, depth, bytes) = match action {
        FileAction::Read { .. } => ("read", Call::Read, None, &[][..]),
        FileAction::Write(content) => ("write", Call::Write, None, &content[..]),
        FileAction::List { depth } => ("list", Call::List, Some(*depth as usize), &[][..]),
    };
    let request = FileCall {
        call: kind,
        path: path.into(),
        timeout: call.seconds(),
        depth,
        ..FileCall::default()
    };
    let mut answers = Answers::new(sandbox.send(&Request::File(request), bytes, call)?);
    let answer = match *action {
        FileAction::Read { offset, limit } => read(answers, offset, limit),
        FileAction::List { .. } => list(answers).map(ToolResult::saying),
        FileAction::Write(_) => answers.next().map(|_| {
            let path = absolute(sandbox, path);
            ToolResult::saying(format!("Wrote {} bytes to {}", bytes.len(), path.display()))
        }),
    };
    let failure = |why| Error::invalid(format!("cannot {verb} {}: {why}", escaped(path)));
    Ok(sandbox.with_notes(answer.map_err(failure).unwrap_or_else(ToolResult::failure)))
}

pub(super) fn absolute(sandbox: &LiveSandbox, path: &str) -> PathBuf {
    let whole = match Path::new(path).strip_prefix("~") {
        Ok(rest) => Path::new(&sandbox.info.home).join(rest),
        Err(_) => Path::new(&sandbox.info.cwd).join(path),
    };
    whole.components().collect()
}

pub(super) fn is_program(sandbox: &LiveSandbox, path: &str, call: &ToolCall) -> bool {
    let request = FileCall {
        call: Call::Stat,
        path: path.into(),
        timeout: call.seconds(),
        follow: true,
        ..FileCall::default()
    };
    let reply = (sandbox.send(&Request::File(request), &[], call)).and_then(|mut it| it.next());
    matches!(reply, Ok((Reply::Entry(entry), _)) if entry.mode & 0o111 != 0)
}

/// The replies to a file call. As a reader, it gives the file's content.
struct Answers<'a> {
    /// `None` after the last.
    replies: Option<Replies<'a>>,
    unread: Cursor<Vec<u8>>,
}

impl<'a> Answers<'a> {
    fn new(replies: Replies<'a>) -> Self {
        Self {
            replies: Some(replies),
            unread: Cursor::default(),
        }
    }

    fn next(&mut self) -> io::Result<Option<(Reply, Vec<u8>)>> {
        let reply = self.replies.as_mut().map(Replies::next).transpose();
        match reply.map_err(|why| io::Error::other(why.to_string()))? {
            Some((Reply::FileDone { error }, _)) => {
                self.replies = None;
                let word = |why: String| match &*why {
                    "Is a directory" => "it is a folder".into(),
                    "Not a regular file" => "it is not a regular file".into(),
                    _ => why,
                };
                error.map_or(Ok(None), |it| Err(io::Error::other(word(it.message))))
            }
            reply => Ok(reply),
        }
    }
}

impl Read for Answers<'_> {
    fn read(&mut self, to: &mut [u8]) -> io::Result<usize> {
        while self.unread.fill_buf()?.is_empty()
            && let Some((_, bytes)) = self.next()?
        {
            self.unread = Cursor::new(bytes);
        }
        self.unread.read(to)
    }
}

fn read(mut file: impl Read, offset: u64, limit: u64) -> io::Result<ToolResult> {
    let mut start = Vec::new();
    file.by_ref().take(START).read_to_end(&mut start)?;
    // A text may begin as a GIF does, and no image is all text.
    let is_binary = start.contains(&0) || str::from_utf8(&start).is_err();
    if is_binary && scaler::is_image(&start) {
        (file.take(scaler::MAX_INPUT as u64)).read_to_end(&mut start)?;
        if start.len() > scaler::MAX_INPUT {
            let most = scaler::MAX_INPUT >> 20;
            let why = format!("the image exceeds {most} MiB; scale it down first");
            return Err(io::Error::other(why));
        }
        let mut answer = ToolResult::default();
        answer.images.add(&start);
        return Ok(answer);
    }
    if start.contains(&0) {
        let why = "it is neither text nor an image; use run_python or run_command";
        return Err(io::Error::other(why));
    }
    page(io::BufReader::new(start.chain(file)), offset, limit).map(ToolResult::saying)
}

/// Up to `limit` lines from the one numbered `offset`, and a note on what follows them.
fn page(mut file: impl BufRead, offset: u64, limit: u64) -> io::Result<String> {
    let (mut text, mut number, mut line) = (String::new(), 0, Vec::new());
    while (file.by_ref().take(MAX_TEXT as u64)).read_until(b'\n', &mut line)? > 0 {
        number += 1;
        let is_full = !text.is_empty() && text.len() + line.len() > MAX_TEXT;
        if is_full || number >= offset.saturating_add(limit) {
            return Ok(format!(
                "{text}[hutch: there is more; go on with offset={number}]"
            ));
        }
        let cut = match line.ends_with(b"\n") {
            true => 0,
            false => file.skip_until(b'\n')?,
        };
        if number >= offset {
            text += &as_text(number, &line, cut)?;
        }
        line.clear();
    }
    if offset > number.max(1) {
        let why = format!("the offset is past its last line, which is {number}");
        return Err(io::Error::other(why));
    }
    Ok(or_else_note(text, "the file is empty"))
}

/// A model would write back whatever stood in for a byte, so none does.
fn as_text(number: u64, line: &[u8], cut: usize) -> io::Result<String> {
    let whole = match str::from_utf8(line).map_err(|it| (it.valid_up_to(), it.error_len())) {
        Ok(_) => line.len(),
        Err((valid, None)) if cut > 0 => valid,
        Err((valid, _)) => {
            return Err(io::Error::other(format!(
                "line {number} is not UTF-8 (its byte {} is {:#04x}); use run_python or run_command",
                valid + 1,
                line[valid]
            )));
        }
    };
    let text = String::from_utf8_lossy(&line[..whole]);
    Ok(match cut + line.len() - whole {
        0 => text.into(),
        cut => format!("{text}[hutch: {cut} more bytes in this line]\n"),
    })
}

fn list(mut answers: Answers) -> io::Result<String> {
    let mut text = String::new();
    while let Some((Reply::Entry(entry), _)) = answers.next()? {
        let line = describe(&entry);
        if text.len() + line.len() > MAX_TEXT {
            return Ok(text + "[hutch: there is more; list less, or use run_command]");
        }
        text += &line;
    }
    Ok(or_else_note(text, "the folder is empty"))
}

fn describe(entry: &Entry) -> String {
    let shown = |path: &Path| escaped(path.as_os_str().as_encoded_bytes());
    let facts = match (&entry.target, entry.kind) {
        (Some(target), _) => format!(" -> {}", shown(target)),
        (_, EntryKind::Folder) => "/".into(),
        _ => format!(" ({} bytes)", entry.size),
    };
    let error = (entry.error.as_ref()).map(|why| format!(" [{}]", escaped(why)));
    format!(
        "{}{facts}{}\n",
        shown(&entry.path),
        error.unwrap_or_default()
    )
}

fn or_else_note(text: String, note: &str) -> String {
    match text.is_empty() {
        true => format!("[hutch: {note}]"),
        false => text,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn following_the_offsets_gives_back_any_text() {
        let mut seed = 1_u64;
        let mut below = |bound: u64| {
            seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (seed >> 33) % bound
        };
        for _ in 0..50 {
            let lines = (0..=below(40)).map(|_| "é\r".repeat(below(3000) as usize) + "\n");
            let whole = String::from_iter(lines) + ["", "no end"][below(2) as usize];
            let (mut joined, mut offset) = (String::new(), Some(1));
            while let Some(first) = offset {
                let said = page(whole.as_bytes(), first, 1 + below(20)).unwrap();
                let more = said.split_once("[hutch: there is more; go on with offset=");
                let text = more.map_or(&*said, |(text, _)| text);
                assert!(text.len() <= MAX_TEXT);
                joined += text;
                offset = more.map(|(_, next)| next.trim_end_matches(']').parse().unwrap());
            }
            assert_eq!(joined, whole);
        }
    }
}
