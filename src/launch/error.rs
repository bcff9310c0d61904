//! The one error type. It means that the sandbox failed, never that the program did.
//! A message says what was tried, on what, why it failed and what to do.

use std::{
    fmt::{self, Write},
    io,
    path::Path,
};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a sandbox could not be made or its command could not be started.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Error(Box<Cause>);

/// It is boxed, so that a `Result` fits in registers and passing one on takes little code.
#[derive(Debug, Clone, PartialEq, Eq)]
struct Cause {
    kind: ErrorKind,
    message: String,
}

/// The class of an [`Error`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// An option, or a file that it names, is wrong.
    InvalidInput,
    /// This host can't enforce a protection that was asked for.
    Unsupported,
    /// A step of building or supervising the sandbox failed.
    Setup,
    /// The command exists inside the sandbox but can't be executed.
    NotExecutable,
    /// The command does not exist inside the sandbox.
    NotFound,
    /// The policy or a person refused it, or nobody approved it in time.
    Refused,
}

impl Error {
    #[doc(hidden)]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let message = escaped(message.into());
        Self(Box::new(Cause { kind, message }))
    }

    #[doc(hidden)]
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    #[doc(hidden)]
    pub fn unsupported(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unsupported, message)
    }

    #[doc(hidden)]
    pub fn setup(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Setup, message)
    }

    #[doc(hidden)]
    pub fn refused(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Refused, message)
    }

    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The status that the `hutch` command exits with: 125, 126 or 127.
    pub fn exit_status(&self) -> u8 {
        match self.0.kind {
            ErrorKind::NotExecutable | ErrorKind::Refused => 126,
            ErrorKind::NotFound => 127,
            _ => 125,
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl std::error::Error for Error {}

/// The cause of an I/O error as it reads in the middle of a sentence.
pub fn cause(error: impl Into<io::Error>) -> String {
    let text = error.into().to_string();
    let text = text.split(" (os error").next().unwrap_or_default();
    let mut letters = text.chars();
    let first = letters.next().map(|first| first.to_ascii_lowercase());
    first.into_iter().chain(letters).collect()
}

/// Whether a terminal or an editor would act on this character, or show nothing for it.
pub fn is_unseen(character: char) -> bool {
    character.is_control()
        || matches!(character,
            '\u{ad}' | '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}'
            | '\u{2060}'..='\u{206f}' | '\u{feff}' | '\u{fff9}'..='\u{fffb}'
            | '\u{e0000}'..='\u{e007f}')
}

/// One line that is safe to show. Unseen characters become JSON's escapes, so compact JSON keeps
/// its meaning, and a second pass changes nothing. A byte that is not UTF-8 becomes `\xff`.
pub fn escaped(text: impl AsRef<[u8]>) -> String {
    escaped_but("", text.as_ref())
}

/// As [`escaped`], for text that is laid out with the characters in `kept`.
pub fn escaped_but(kept: &str, text: &[u8]) -> String {
    let mut safe = String::with_capacity(text.len());
    for chunk in text.utf8_chunks() {
        for character in chunk.valid().chars() {
            match character {
                _ if !is_unseen(character) || kept.contains(character) => safe.push(character),
                '\n' | '\r' | '\t' => safe.extend(character.escape_default()),
                _ => {
                    for unit in character.encode_utf16(&mut [0; 2]) {
                        let _ = write!(safe, "\\u{unit:04x}");
                    }
                }
            }
        }
        for byte in chunk.invalid() {
            let _ = write!(safe, "\\x{byte:02x}");
        }
    }
    safe
}

/// Serializes warnings, which their reader will show once it has parsed them.
pub fn as_escaped<S: serde::Serializer>(lines: &[String], to: S) -> Result<S::Ok, S::Error> {
    to.collect_seq(lines.iter().map(escaped))
}

/// The path as one word that is safe to print and to paste into a shell.
pub fn quoted(path: &Path) -> String {
    let is_plain = |letter: char| letter.is_alphanumeric() || "/._-+@,".contains(letter);
    if let Some(text) = path.to_str().filter(|text| !text.contains(is_unseen)) {
        return match text.chars().all(is_plain) {
            true => text.into(),
            false => format!("'{}'", text.replace('\'', r"'\''")),
        };
    }
    // In a shell that lacks $'…', a \' would end the word.
    let mut inner = Vec::new();
    for &byte in path.as_os_str().as_encoded_bytes() {
        match byte {
            b'\'' => inner.extend(br"\x27"),
            b'\\' => inner.extend(br"\\"),
            _ => inner.push(byte),
        }
    }
    format!("$'{}'", escaped(inner))
}

/// Turns a failed system call into "cannot ACTION: cause".
pub trait Cannot<T> {
    fn cannot(self, action: impl fmt::Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Cannot<T> for Result<T, E> {
    fn cannot(self, action: impl fmt::Display) -> Result<T> {
        #[cold]
        #[inline(never)]
        fn failed(action: &dyn fmt::Display, error: io::Error) -> Error {
            Error::setup(format!("cannot {action}: {}", cause(error)))
        }
        self.map_err(|error| failed(&action, error.into()))
    }
}

#[cfg(test)]
mod tests {
    use std::{ffi::OsStr, os::unix::ffi::OsStrExt, process::Command};

    use super::*;

    #[test]
    fn escaped_json_keeps_its_meaning() {
        let all = String::from_iter(('\0'..'\u{2100}').chain('\u{e0000}'..'\u{e0100}'));
        let safe = escaped(serde_json::to_string(&all).unwrap());
        assert!(!safe.contains(is_unseen));
        assert_eq!(serde_json::from_str::<String>(&safe).unwrap(), all);
        assert_eq!(escaped(&safe), safe);
    }

    #[test]
    fn bash_reads_a_quoted_path_back() {
        let odd = "a\u{202e}1\u{9b}\n\t'b\\n$x".as_bytes();
        for name in [b"plain", &b"it's $x"[..], b"\xffa", odd] {
            let word = quoted(OsStr::from_bytes(name).as_ref());
            assert!(!word.contains(is_unseen));
            let mut bash = Command::new("bash");
            bash.env("LC_ALL", "C.UTF-8");
            bash.args(["-c", &format!("printf %s {word}")]);
            assert_eq!(bash.output().unwrap().stdout, name);
        }
    }
}
