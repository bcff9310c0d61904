//! Copy-on-write folders with the workspaces that keep their changes, kept homes, and the worker
//! that reads and restores a running sandbox's files.

pub(crate) mod cow;
pub(crate) mod disk;
pub(crate) mod home;
pub(crate) mod worker;
pub(crate) mod workspace;
