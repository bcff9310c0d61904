//! git's config files. The reader must see every setting that git would, so it refuses whatever
//! git refuses, and zero bytes, at which git would cut a name short.

use std::{collections::HashSet, io, iter::Peekable, path::Path};

use crate::plain_file;

pub(crate) const MAX_BYTES: u64 = 1 << 20;
/// Each setting holds a copy of its header, so memory could grow faster than the file.
const MAX_HEADER_COPIES: usize = 8 << 20;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Setting {
    /// In lower case, as is `key`.
    pub(crate) section: String,
    pub(crate) subsection: Option<Vec<u8>>,
    pub(crate) key: String,
    /// A key alone means true.
    pub(crate) value: Option<Vec<u8>>,
}

impl Setting {
    /// The value, which is empty for a key alone.
    pub(crate) fn text(&self) -> &[u8] {
        self.value.as_deref().unwrap_or_default()
    }
}

pub(crate) fn read(path: &Path) -> io::Result<Vec<Setting>> {
    parse(&plain_file::read(path, MAX_BYTES)?).ok_or(io::ErrorKind::InvalidData.into())
}

/// The value in force of a setting that has no subsection.
pub(crate) fn last<'a>(settings: &'a [Setting], section: &str, key: &str) -> Option<&'a [u8]> {
    let is_it = |it: &&Setting| it.section == section && it.subsection.is_none() && it.key == key;
    settings.iter().rfind(is_it)?.value.as_deref()
}

pub(crate) fn parse(text: &[u8]) -> Option<Vec<Setting>> {
    (!text.contains(&0)).then_some(())?;
    let text = text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text);
    let bytes = text.iter().copied().enumerate();
    let bytes = bytes.filter(|&(at, byte)| byte != b'\r' || text.get(at + 1) != Some(&b'\n'));
    let bytes = &mut bytes.map(|(_, byte)| byte).chain([b'\n']).peekable();
    let (mut settings, mut header, mut room) = (Vec::new(), None, MAX_HEADER_COPIES);
    while let Some(&byte) = bytes.peek() {
        match byte {
            b' ' | b'\t' | b'\r' | b'\n' => _ = bytes.next(),
            b'#' | b';' => _ = bytes.find(|&byte| byte == b'\n'),
            b'[' => header = Some(read_header(bytes)?),
            _ if byte.is_ascii_alphabetic() => {
                let ((section, subsection), key) = (header.clone()?, read_name(bytes, b"-"));
                room = room.checked_sub(section.len() + subsection.as_ref().map_or(0, Vec::len))?;
                let value = match bytes.find(|byte| !b" \t".contains(byte))? {
                    b'\n' => None,
                    b'=' => Some(read_value(bytes)?),
                    _ => return None,
                };
                settings.push(Setting {
                    section,
                    subsection,
                    key,
                    value,
                });
            }
            _ => return None,
        }
    }
    Some(settings)
}

fn read_name(bytes: &mut Peekable<impl Iterator<Item = u8>>, signs: &[u8]) -> String {
    let next = || bytes.next_if(|byte| byte.is_ascii_alphanumeric() || signs.contains(byte));
    let letters = std::iter::from_fn(next);
    letters.map(|it| it.to_ascii_lowercase() as char).collect()
}

fn read_header(
    bytes: &mut Peekable<impl Iterator<Item = u8>>,
) -> Option<(String, Option<Vec<u8>>)> {
    bytes.next();
    let mut name = read_name(bytes, b"-.").into_bytes();
    if bytes.next_if(|byte| b" \t\r".contains(byte)).is_some() {
        (bytes.find(|byte| !b" \t\r".contains(byte))? == b'"').then_some(())?;
        name.push(b'.');
        while let Some(byte) = bytes.next().filter(|&byte| byte != b'"') {
            let byte = if byte == b'\\' { bytes.next()? } else { byte };
            name.push(Some(byte).filter(|&byte| byte != b'\n')?);
        }
    }
    (bytes.next()? == b']' && !name.is_empty()).then_some(())?;
    let mut parts = name.splitn(2, |&byte| byte == b'.');
    let section = String::from_utf8(parts.next()?.into()).ok()?;
    Some((section, parts.next().map(Into::into)))
}

fn read_value(bytes: &mut impl Iterator<Item = u8>) -> Option<Vec<u8>> {
    let (mut value, mut kept, mut is_quoted) = (Vec::new(), 0, false);
    while let Some(byte) = bytes.next() {
        match byte {
            b'\n' => break,
            b'#' | b';' if !is_quoted => {
                bytes.find(|&byte| byte == b'\n');
                break;
            }
            b' ' | b'\t' | b'\r' if !is_quoted => {
                value.extend((!value.is_empty()).then_some(byte));
                continue;
            }
            b'"' => is_quoted = !is_quoted,
            b'\\' => match bytes.next()? {
                b'\n' => {}
                b'n' => value.push(b'\n'),
                b't' => value.push(b'\t'),
                b'b' => value.push(8),
                plain @ (b'"' | b'\\') => value.push(plain),
                _ => return None,
            },
            _ => value.push(byte),
        }
        kept = value.len();
    }
    value.truncate(kept);
    (!is_quoted).then_some(value)
}

/// `text` without the settings that are `removed`, and with those `added` at its end. Comments and
/// layout stay, unless a setting spans lines or shares one.
pub(crate) fn edit(text: &[u8], removed: &[Setting], added: &[Setting]) -> Option<Vec<u8>> {
    let removed: HashSet<_> = removed.iter().collect();
    let mut wanted = parse(text)?;
    wanted.retain(|it| !removed.contains(it));
    wanted.extend_from_slice(added);
    let (mut sections, mut header) = (vec![(Vec::new(), false)], &text[..0]);
    for line in text.split_inclusive(|&byte| byte == b'\n') {
        if line.trim_ascii_start().starts_with(b"[") {
            header = line;
            sections.push((Vec::new(), false));
        }
        let own =
            (!removed.is_empty() && header.len() < 1024).then(|| parse(&[header, line].concat()));
        let (lines, has_lost) = sections.last_mut()?;
        match own.flatten().as_deref() {
            Some([it]) if removed.contains(it) => *has_lost = true,
            _ => lines.push(line),
        }
    }
    sections.retain(|(lines, has_lost)| !has_lost || lines.len() > 1);
    let mut edited: Vec<u8> = sections.iter().flat_map(|it| it.0.concat()).collect();
    edited.extend((!edited.is_empty() && !edited.ends_with(b"\n")).then_some(b'\n'));
    edited.extend(write(added));
    if parse(&edited).as_ref() != Some(&wanted) {
        edited = write(&wanted);
    }
    (edited.len() as u64 <= MAX_BYTES).then_some(edited)
}

/// A file that git reads as these settings.
pub(crate) fn write(settings: &[Setting]) -> Vec<u8> {
    let (mut text, mut header) = (Vec::new(), None);
    for it in settings {
        if header.replace((&it.section, &it.subsection)) != Some((&it.section, &it.subsection)) {
            text.extend(format!("[{}", it.section).bytes());
            text.extend(it.subsection.iter().flat_map(|name| quoted(b" ", name)));
            text.extend(b"]\n");
        }
        text.extend(format!("\t{}", it.key).bytes());
        let is_plain = |it: &u8| it.is_ascii_alphanumeric() || b"/._-".contains(it);
        match it.value.as_deref() {
            Some(plain @ [_, ..]) if plain.iter().all(is_plain) => {
                text.extend([b" = ", plain].concat())
            }
            value => text.extend(value.iter().flat_map(|value| quoted(b" = ", value))),
        }
        text.push(b'\n');
    }
    text
}

fn quoted(lead: &[u8], bytes: &[u8]) -> Vec<u8> {
    let mut text = [lead, b"\""].concat();
    for &byte in bytes {
        match byte {
            b'\n' => text.extend(b"\\n"),
            b'"' | b'\\' => text.extend([b'\\', byte]),
            _ => text.push(byte),
        }
    }
    text.push(b'"');
    text
}
