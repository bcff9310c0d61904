//! Names and text that need not be UTF-8.

use std::{ffi::OsStr, fmt::Write, path::Path};

/// A name or an argument as a JSON string can hold it. A byte that is not UTF-8 is spelled `\xff`.
pub fn text(bytes: impl AsRef<OsStr>) -> String {
    let mut text = String::new();
    for chunk in bytes.as_ref().as_encoded_bytes().utf8_chunks() {
        text.push_str(chunk.valid());
        for byte in chunk.invalid() {
            let _ = write!(text, "\\x{byte:02x}");
        }
    }
    text
}

/// `list` is words with a space between each two, which costs a launch no relocations.
pub fn is_among(list: &str, name: &[u8]) -> bool {
    // A search of a tree asks this about every file, and most fail the cheap test.
    let is_in_it = |at: usize| {
        list.as_bytes()[at..].starts_with(name)
            && (at == 0 || list.as_bytes()[at - 1] == b' ')
            && matches!(list.as_bytes().get(at + name.len()), None | Some(b' '))
    };
    let mut starts = list.bytes().enumerate();
    !name.contains(&b' ') && starts.any(|(at, it)| Some(&it) == name.first() && is_in_it(at))
}

pub fn holds(text: &[u8], part: &str) -> bool {
    text.windows(part.len()).any(|it| it == part.as_bytes())
}

pub fn has_slash(name: &Path) -> bool {
    name.as_os_str().as_encoded_bytes().contains(&b'/')
}
