//! What a policy is asked about. The serialised form is the core of its `input`.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "action", rename_all = "snake_case")]
pub(crate) enum Action {
    ReadFile {
        path: String,
    },
    Grant {
        path: String,
        access: String,
    },
    ApplyChange {
        path: String,
    },
    Connect {
        host: String,
        port: u16,
    },
    HttpRequest {
        host: String,
        port: u16,
        method: String,
        path: String,
    },
    RunCommand {
        argv: Vec<String>,
        /// Only in an image, and spelled as the caller or the image has it.
        #[serde(skip_serializing_if = "Option::is_none")]
        user: Option<String>,
    },
    RunCode {
        code: String,
    },
}

/// The most characters of a command or cell that a message quotes.
const LONGEST_QUOTE: usize = 200;

/// Completes "refused to …". Text from the sandbox is quoted and escaped.
impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let quote = |text: &str| match text.char_indices().nth(LONGEST_QUOTE) {
            Some((end, _)) => format!("{:?}…", &text[..end]),
            None => format!("{text:?}"),
        };
        match self {
            Self::ReadFile { path } => write!(f, "read {path:?}"),
            Self::Grant { path, access } => write!(f, "grant {path:?} ({access})"),
            Self::ApplyChange { path } => write!(f, "apply the change to {path:?}"),
            Self::Connect { host, port } => write!(f, "connect to {}:{port}", host.escape_debug()),
            Self::HttpRequest {
                host,
                port,
                method,
                path,
            } => {
                write!(f, "send {:?}", format!("{method} {host}:{port}{path}"))
            }
            Self::RunCommand { argv, user } => {
                write!(f, "run {}", quote(&argv.join(" ")))?;
                user.iter()
                    .try_for_each(|it| write!(f, " as {}", quote(it)))
            }
            Self::RunCode { code } => write!(f, "run the cell {}", quote(code)),
        }
    }
}
