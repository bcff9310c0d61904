//! A sandbox for code that AI agents write.

mod cgroup;
mod error;
mod seccomp;
mod text_file;

pub use error::{Error, ErrorKind};
