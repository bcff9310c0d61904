//! Reads a git repository that a sandbox may have written, without running git.

pub(crate) mod config;
pub(crate) mod settings;
