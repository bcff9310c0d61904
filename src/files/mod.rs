//! Copy-on-write folders: their layers, the workspaces that keep them, and the worker that reads
//! and restores a running sandbox's files.

pub(crate) mod cow;
pub(crate) mod disk;
pub(crate) mod worker;
pub(crate) mod workspace;
