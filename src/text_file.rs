//! Reads the text files that people write for hutch, however their editor saved them.

use std::{fs::File, io::Read, path::Path};

use crate::error::{Error, Result, cause};

/// The largest config file or seccomp profile that is read.
pub(crate) const MAX_BYTES: u64 = 1 << 20;

/// Returns the file as UTF-8 with Unix line ends. `role` names it in errors.
pub(crate) fn read(role: &str, path: &Path) -> Result<String> {
    let refuse = |why: &str| Error::invalid(format!("{role} {}: {why}", path.display()));
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| refuse(&format!("{}; check the path", cause(error))))?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(refuse("it is larger than the limit of 1 MiB"));
    }
    let text = decode(bytes).ok_or_else(|| refuse("it is not Unicode text; save it as UTF-8"))?;
    let text = text.trim_start_matches('\u{feff}');
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

fn decode(bytes: Vec<u8>) -> Option<String> {
    // Without a byte-order mark, the zero half of an ASCII character gives UTF-16 away.
    let unit = match bytes[..] {
        [0xff, 0xfe, ..] | [1..=255, 0, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] | [0, 1..=255, ..] => u16::from_be_bytes,
        _ => return String::from_utf8(bytes).ok(),
    };
    let (pairs, []) = bytes.as_chunks() else {
        return None;
    };
    let text: Result<String, _> = char::decode_utf16(pairs.iter().copied().map(unit)).collect();
    text.ok().filter(|text| !text.contains('\0'))
}
