//! Reads the text files that people write for hutch, however their editor saved them.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use crate::error::{Error, Result, cause};

/// The largest config file or seccomp profile that is read.
pub const MAX_BYTES: u64 = 1 << 20;

/// Returns the file as UTF-8 with Unix line ends. `role` names it in errors.
pub fn read(role: &str, path: &Path) -> Result<String> {
    read_from(role, path, File::open(path))
}

pub fn read_from(role: &str, path: &Path, file: io::Result<impl Read>) -> Result<String> {
    let refuse = |why: &str| Error::invalid(format!("{role} {}: {why}", path.display()));
    let mut bytes = Vec::new();
    file.and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| refuse(&format!("{}; check the path", cause(error))))?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(refuse("it is larger than the limit of 1 MiB"));
    }
    let text = decode(bytes).map_err(|why| refuse(&format!("{why}; save it as UTF-8")))?;
    if text.contains('\0') {
        return Err(refuse(
            "it holds zero bytes, as UTF-16 without a byte-order mark does; save it as UTF-8",
        ));
    }
    let text = text.trim_start_matches('\u{feff}');
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// Only a byte-order mark makes a file UTF-16.
fn decode(bytes: Vec<u8>) -> Result<String, &'static str> {
    let unit = match bytes.as_chunks() {
        ([[0xff, 0xfe], ..], []) => u16::from_le_bytes,
        ([[0xfe, 0xff], ..], []) => u16::from_be_bytes,
        _ => return String::from_utf8(bytes).map_err(|_| "it is not Unicode text"),
    };
    let units = Vec::from_iter(bytes.as_chunks().0.iter().copied().map(unit));
    String::from_utf16(&units).map_err(|_| "it is not valid UTF-16")
}
